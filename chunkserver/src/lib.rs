//! Reed-Solomon chunk storage on zoned drives.

mod api;
#[cfg(feature = "grpc")]
pub mod client;
#[cfg(feature = "cluster")]
pub mod cluster;
pub mod device;
mod format;
mod queue;
#[cfg(feature = "s3")]
pub mod s3;
#[cfg(feature = "grpc")]
pub mod server;
mod store;
#[cfg(feature = "grpc")]
mod wire;

pub use api::{
    Advice, Attributes, Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, Compose,
    Condition, DeleteOptions, Deletion, DriveChange, DriveId, DriveState, DriveStatus, Error,
    ErrorKind, FlushToken, GetOptions, Health, Lifetime, ListOptions, OnLoss, Page, PoolId,
    PoolInfo, Progress, PutOptions, Receipt, RequestStats, Result, Salvageable, ScrubReport,
    Source, Status, Version, ZoneUse, limits,
};
#[cfg(feature = "grpc")]
pub use client::{Client, ClientOptions};
#[cfg(feature = "cluster")]
pub use cluster::{Cluster, ClusterOptions};
pub use store::{Download, FormatOptions, Store, StoreOptions, Upload, offline};
pub use zone_alloc::{self as alloc, Fill, Spread};
