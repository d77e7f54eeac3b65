//! The values that `Store` and `Client` both take and return.

mod chunk;
mod error;
pub mod limits;
mod options;
mod status;

pub use chunk::{Attributes, ChunkInfo, FlushToken, Page, Receipt, Version};
pub use error::{Error, ErrorKind, Result};
pub use options::{Condition, DeleteOptions, GetOptions, Lifetime, ListOptions, PutOptions};
pub use status::{
    Advice, DriveId, DriveState, DriveStatus, Health, PoolId, PoolInfo, Progress, RequestStats,
    ScrubReport, Status, ZoneUse,
};
