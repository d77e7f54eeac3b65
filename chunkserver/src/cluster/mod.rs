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

mod catalog;

mod clock;
mod leases;
mod nodes;

mod options;

mod shared;

mod blobs;

mod commit;
mod download;

mod guard;
mod status;
mod tasks;
mod upload;

mod handle;

mod admin;
mod salvage;
#[cfg(feature = "testing")]
pub(crate) mod testing;

pub use format::names::NodeId;
pub use handle::Cluster;
pub use options::ClusterOptions;
pub use salvage::Salvage;
pub use status::{ClusterStatus, NodeState, NodeStatus};
