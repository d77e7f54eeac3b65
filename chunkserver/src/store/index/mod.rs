//! The durable chunks: by key, by the segment that they lie in, and as changes to checkpoint.
//!
//! The index holds only what is durable, so a checkpoint can copy it at any moment and a failed
//! write has nothing to undo. It knows no drives.

mod changes;
mod charge;
mod chunks;
mod load;
mod page;
mod sorted;
#[cfg(test)]
mod tests;
mod usage;

pub use changes::ChunkChanges;
pub use charge::Charges;
pub use chunks::{ChunkIndex, Encoded};
pub use load::IndexLoader;
pub use page::ChunkId;
