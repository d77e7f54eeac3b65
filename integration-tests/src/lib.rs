//! Simulation, process-level, real-kernel and compatibility tests.

pub mod payload;
pub mod simulator;
