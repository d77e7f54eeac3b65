//! The catalog: which chunks there are, where their shards lie, and what work is due.
//!
//! It is an interface of whole operations. [`postgres`] is the one that is deployed, and holds all
//! SQL. `memory` is for simulations, and `suite` is what both must pass.

mod changes;
mod errors;
mod gate;
mod interface;
mod log;
#[cfg(feature = "testing")]
pub mod memory;
pub mod postgres;
mod records;
#[cfg(feature = "testing")]
pub mod suite;

pub use changes::{AddedBlob, ChunkChanges, Count, NewRecord, Rewrite};
pub use errors::*;
pub use gate::Gate;
pub use interface::*;
pub use log::*;
pub use records::*;
