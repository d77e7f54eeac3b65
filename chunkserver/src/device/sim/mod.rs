//! Simulated drives: in memory, with a volatile cache, faults and a timing model.
//!
//! They take time from tokio and randomness from the rack's seed, and start no tasks or threads.
//! On a paused single-threaded runtime the same calls therefore give the same run, in virtual time.
//! They reject whatever a real drive may reject, and remember it: see [`SimRack::violations`].
//!
//! ```
//! use bytes::Bytes;
//! use chunkserver::device::sim::{SimRack, SimSpec};
//! use chunkserver::device::{Access, DriveSource};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), chunkserver::device::DeviceError> {
//! let rack = SimRack::new(1);
//! rack.add("a", SimSpec::new(64, 1 << 20));
//! let drive = rack.open("a", Access::ReadWrite).await?;
//! drive.write(0, 0, vec![Bytes::from(vec![7; 4096])]).await?;
//! drive.flush().await?;
//!
//! rack.power_loss();
//! let drive = rack.open("a", Access::ReadOnly).await?;
//! assert_eq!(drive.read(0, 0, 4096).await?, vec![7; 4096]);
//! # Ok(())
//! # }
//! ```

mod blocks;
mod controls;
mod counters;
mod drive;
mod faults;
mod handle;
mod medium;
mod motor;
mod rack;
mod rack_state;
mod request;
mod spec;
#[cfg(test)]
mod tests;
mod timing;

pub use controls::SimDrive;
pub use counters::SimCounters;
pub use faults::Fault;
pub use rack::SimRack;
pub use spec::{SimSpec, Timing};

type Rng = rand_xoshiro::Xoshiro256PlusPlus;
