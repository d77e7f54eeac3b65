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

// From the bottom up. Each module imports only from the groups above its own.
mod extents;
mod layout;
mod names;
mod options;

mod catalog;
mod node;
mod plan;

mod clock;
mod leases;
mod reader;
mod view;

mod shared;

mod intent;

mod writer;

mod transaction;

mod commit;
mod download;

mod guard;
mod status;
mod tasks;
mod upload;

mod admin;
mod handle;
mod salvage;

pub use handle::Cluster;
pub use names::NodeId;
pub use options::ClusterOptions;
pub use salvage::Salvage;
pub use status::{ClusterStatus, NodeState, NodeStatus};
