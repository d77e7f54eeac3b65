//! Reed-Solomon chunk storage on zoned drives.

// The private calls, and what serves them, have no caller without S3.
#![cfg_attr(not(feature = "s3"), allow(dead_code))]

mod api;
#[cfg(feature = "grpc")]
mod audit;
#[cfg(feature = "cluster")]
pub mod cluster;
#[cfg(feature = "grpc")]
mod daemon;
pub mod device;
mod format;
#[cfg(feature = "grpc")]
mod grpc;
mod meta;
mod naming;
mod private;
mod queue;
mod runtime;
#[cfg(feature = "s3")]
pub mod s3;
#[cfg(feature = "grpc")]
pub mod server;
mod store;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use api::{
    Advice, Attributes, Batch, BucketUsage, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks,
    Compose, Condition, DeleteOptions, Deletion, DriveChange, DriveId, DriveState, DriveStatus,
    Error, ErrorKind, FlushToken, GetOptions, Health, Lifetime, ListOptions, NewPool, OnLoss, Page,
    PoolId, PoolInfo, Progress, PutOptions, Quota, Receipt, RequestStats, Result, S3Usage,
    Salvageable, ScrubReport, Source, Status, Version, WorkerState, WorkerStatus, ZoneUse, limits,
};
#[cfg(feature = "cluster")]
pub use cluster::{Cluster, ClusterOptions};
#[cfg(feature = "grpc")]
pub use grpc::client::{self, Client, ClientOptions};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use store::synthetic;
pub use store::{Download, FormatOptions, Store, StoreOptions, Upload, offline};
pub use zone_alloc::{self as alloc, Fill, Spread};
