//! The values that `Store` and `Client` both take and return.

mod advice;
mod batch;
mod calls;
mod chunk;
pub(crate) mod clock;
mod condition;
mod drive_change;
mod error;
pub(crate) mod index;
pub mod limits;
mod loss;
mod namespace;
mod options;
mod salvage;
mod status;
mod usage;

pub use advice::Advice;
pub use batch::{Batch, Compose, Source};
pub(crate) use batch::{Operation, Part, Priority};
pub use calls::{ChunkDownload, ChunkUpload, Chunks, Private};
pub use chunk::{Attributes, ChunkInfo, Deletion, FlushToken, Page, Receipt, Version};
pub use clock::Clocks;
pub use condition::{Basis, Condition};
pub use drive_change::DriveChange;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{invalid, no_such_key, ruled_out};
pub use loss::OnLoss;
pub(crate) use namespace::{Namespace, attribute_bytes};
pub(crate) use options::Position;
pub use options::{DeleteOptions, GetOptions, Lifetime, ListOptions, PutOptions};
pub use salvage::Salvageable;
pub use status::{
    DriveId, DriveState, DriveStatus, Health, NewPool, PoolId, PoolInfo, Progress, RequestStats,
    ScrubReport, Status, WorkerState, WorkerStatus, ZoneUse,
};
pub use usage::{BucketUsage, Quota, S3Usage};
