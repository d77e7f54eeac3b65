//! Benchmarks of the real store on modelled drives, in virtual time.

pub mod convert;
mod filled;
pub mod index;
mod rack;
pub mod rebuild;
pub mod rest;
pub mod restart;
pub mod sweep;

use anyhow::Result;

/// Runs on a clock that moves only while every task waits, so CPU time does not count.
/// Whatever `run` spawned is gone when this returns, as after a crash.
fn in_virtual_time<T>(run: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build()?;
    runtime.block_on(run)
}
