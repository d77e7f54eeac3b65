//! Rebuilding the members that are damaged, or that lie on drives which the pool has given up.

mod balance;
mod destinations;
mod rebuild;
mod task;

pub use task::run;
