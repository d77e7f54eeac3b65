//! Simulation, process-level, real-kernel and compatibility tests.
