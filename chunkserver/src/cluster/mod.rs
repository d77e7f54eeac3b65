//! Many nodes as one store, with parity across hosts and the catalog in PostgreSQL.
//!
//! ```no_run
//! use chunkserver::{Chunks, Cluster, ClusterOptions, PutOptions};
//!
//! # async fn example() -> chunkserver::Result<()> {
//! let cluster = Cluster::connect(ClusterOptions::new("postgresql://catalog/chunks")).await?;
//! cluster.put("greeting", "hello".into(), PutOptions::new()).await?;
//! # Ok(())
//! # }
//! ```
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// From the bottom up. Each module imports only from the groups above its own.
mod format;
mod loopback;

mod bucket_sizes;
mod catalog;

mod clock;
mod leases;
mod memory;
mod nodes;

mod log_watch;
mod options;

mod migration;

mod shared;

mod blobs;
mod survey;

mod commit;
mod download;
mod log;

mod guard;
mod salvage;
mod status;
mod tasks;
mod upload;
mod watched;

mod handle;

mod admin;
mod restore;
#[cfg(feature = "testing")]
pub(crate) mod testing;
mod unclaimed;

pub use format::names::NodeId;
pub use handle::Cluster;
pub use options::ClusterOptions;
pub use restore::{RestoreOptions, Restored};
pub use salvage::Salvage;
pub use status::{ClusterStatus, NodeState, NodeStatus};
pub use unclaimed::UnclaimedBlobs;
