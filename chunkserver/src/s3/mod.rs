//! The S3 front. [`ServerOptions::s3`](crate::server::ServerOptions::s3) turns it on.
//!
//! Buckets, objects and uploads are chunks whose keys no other call can change. This module's
//! public items name those chunks for people, put objects together after a salvage, describe
//! keys and remotes, import buckets from other servers, and rewind a bucket.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// From the bottom up: `model` keeps buckets and objects in chunks, `access` decides who may use
// them, `calls` answers each S3 call, and `http` screens requests and passes them through the `s3s` crate.
// `client` calls other servers, for `import`, `replication` and `rewind`.
#[macro_use]
mod error;

mod bucket_pattern;
mod checksum;
mod cipher;
mod keys;
mod md5;
mod model;
mod pacer;
mod streamed;

mod access;
mod calls;
mod client;
mod clock;
mod encryption;
mod http;
mod import;
mod reconcile;
#[cfg(any(test, feature = "testing"))]
mod recount;
mod replication;
mod rewind;
mod salvage;
mod salvage_reader;
#[cfg(test)]
mod tests;
mod usage;

pub use bucket_pattern::check_bucket_pattern;
#[cfg(feature = "testing")]
pub(crate) use cipher::SIMULATED_RANDOM;
pub use client::S3Access;
pub(crate) use client::connect;
#[cfg(feature = "testing")]
pub(crate) use client::{Connect, Transport};
pub(crate) use clock::accept_clock;
pub(crate) use encryption::{KeyFile, KeySource};
pub(crate) use http::{Front, Link, OnFieldsRead, Resources};
pub use import::{Finding, FindingKind, ImportTotals, Importer, Pass};
pub(crate) use keys::{FileKeys, KeyAdmin, Keys};
pub use keys::{KeyInfo, KeyRole, KeyState, KeyTerms, NewKey, check_key_lifetime, check_key_name};
#[cfg(feature = "testing")]
pub(crate) use model::import::IDENTITY_HEADER;
pub use model::names::describe;
pub(crate) use reconcile::repair;
#[cfg(any(test, feature = "testing"))]
pub(crate) use recount::check_usage;
pub use replication::{BucketReplication, RemoteInfo};
pub(crate) use replication::{RemoteAdmin, replication_advice, replication_report};
pub use rewind::{RewindTotals, Rewinder, Rewound};
pub use salvage::{Salvaged, for_each_salvaged};
pub use salvage_reader::SalvageReader;
#[cfg(feature = "testing")]
pub(crate) use streamed::streamed;
pub(crate) use usage::{set_quota, usage};

/// The start of the keys of the store key's records.
#[cfg(feature = "testing")]
pub(crate) fn store_key_prefix() -> String {
    model::names::Kind::StoreKey.prefix()
}
