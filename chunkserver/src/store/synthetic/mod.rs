//! A real store on simulated drives, which also holds segments and chunks that were never written.
//!
//! Writing a full pool takes days, so benchmarks make its records up. They go through the real index.

mod drives;
mod pool;

pub use pool::{IndexMemory, SyntheticChunk, SyntheticPool};
