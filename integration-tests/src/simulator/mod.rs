//! Seeded fault simulators: of one store here, and of S3, clusters and two sites in their own modules.
//!
//! A seed fixes a pool, a few lives of a store on it, what its clients do and what goes wrong.
//! Every answer is checked against a model.
//! `docs/internals/testing.md` lists the faults and the checks.

mod aftermath;
mod batches;
mod client;
#[cfg(feature = "daemon")]
pub mod cluster;
mod config;
mod dice;
mod doubts;
mod faults;
mod forks;
mod heal;
mod host_clock;
mod index_limit;
mod life;
mod model;
mod opening;
mod reader;
mod recode;
#[cfg(feature = "daemon")]
mod record;
mod reshape;
mod runner;
#[cfg(feature = "daemon")]
pub mod s3;
#[cfg(feature = "daemon")]
pub mod sites;
mod slips;
mod trouble;
mod witnesses;
mod world;
mod writer;

pub use runner::{Counters, Run, Summary, run_seed, run_seeds, run_seeds_of};
