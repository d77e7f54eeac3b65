//! The values that `Store` and `Client` both take and return.

mod batch;
mod calls;
mod chunk;
pub(crate) mod clock;
mod drive_change;
mod error;
pub(crate) mod index;
pub mod limits;
mod loss;
mod namespace;
mod options;
mod private;
mod salvage;
mod status;

pub use batch::{Batch, Compose, Source};
pub(crate) use batch::{Operation, Part, Priority};
pub use calls::{ChunkDownload, ChunkUpload, Chunks};
pub use chunk::{Attributes, ChunkInfo, Deletion, FlushToken, Page, Receipt, Version};
pub use clock::Clocks;
pub use drive_change::DriveChange;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{invalid, no_such_key, ruled_out};
pub use loss::OnLoss;
pub(crate) use loss::name_chunks;
pub(crate) use namespace::Namespace;
pub(crate) use options::Position;
pub use options::{Condition, DeleteOptions, GetOptions, Lifetime, ListOptions, PutOptions};
#[cfg(feature = "cluster")]
pub(crate) use private::Location;
pub use private::{Basis, Found, Hold, Lookup, Private, PrivateChunks, PrivateUpload, Purpose};
pub use salvage::Salvageable;
pub use status::{
    Advice, DriveId, DriveState, DriveStatus, Health, PoolId, PoolInfo, Progress, RequestStats,
    ScrubReport, Status, WorkerState, WorkerStatus, ZoneUse,
};
