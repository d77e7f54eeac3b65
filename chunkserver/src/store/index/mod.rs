//! The durable chunks, by key and by the segment that they lie in.
//!
//! The recent changes are in *tables* in memory, and the rest in *runs* on the drives. This module
//! does no I/O: `pages` reads the runs, and hands in what it finds as pins and stretches.
//!
//! The index holds only what is durable, so a checkpoint can copy its tables at any moment and a
//! failed write has nothing to undo.

mod cache;
mod changes;
mod charge;
mod chunks;
mod fetched;
mod load;
mod pins;
mod policy;
mod record;
mod runs;
mod table;
#[cfg(test)]
mod tests;
mod totals;
mod usage;

pub use cache::{BlockKind, Cache};
pub use changes::IndexChanges;
pub use charge::Charges;
pub use chunks::ChunkIndex;
pub use fetched::{Fetched, Stretch, Unread};
pub use load::IndexLoader;
pub use pins::KeyPin;
pub use policy::{Merge, MergeNeeds};
pub use record::{Encoded, Listed};
pub use runs::{Home, Part, Run, Runs};
pub use table::Table;
pub use totals::{CLUSTER_MARKER, Recount, cluster_prefix};
