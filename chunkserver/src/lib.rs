//! Reed-Solomon chunk storage on zoned drives.

mod api;
pub mod device;
mod store;

pub use api::{
    Attributes, ChunkInfo, Condition, DeleteOptions, DriveId, DriveState, DriveStatus, Error,
    ErrorKind, FlushToken, GetOptions, Health, Lifetime, ListOptions, Page, PoolId, PoolInfo,
    Progress, PutOptions, Receipt, RequestStats, Result, ScrubReport, Status, Version, ZoneUse,
    limits,
};
pub use store::{Download, FormatOptions, Store, StoreOptions, Upload, offline};
pub use zone_alloc::{self as alloc, Fill, Spread};
