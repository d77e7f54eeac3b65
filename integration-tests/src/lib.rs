//! Simulation, process-level, real-kernel and compatibility tests.

pub mod payload;
pub mod simulator;
#[cfg(feature = "daemon")]
pub mod trial;
