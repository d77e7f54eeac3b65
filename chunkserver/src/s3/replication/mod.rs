//! Sending buckets to another site. [`model::replication`](super::model::replication) has the records.

mod destination;
mod remotes;
mod report;
mod scan;
mod session;
mod supervisor;
mod sweep;

pub(crate) use remotes::RemoteAdmin;
pub use report::{BucketReplication, RemoteInfo};
pub(crate) use report::{replication_advice, replication_report};
pub(super) use supervisor::run;
