//! The errors that every catalog gives.

use crate::api::ruled_out;
use crate::cluster::format::names::BlobId;
use crate::{Error, ErrorKind};

pub fn catalog_unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("the catalog is not available: {cause}"),
    )
}

pub fn write_given_up() -> Error {
    let message = "the write was given up, because its gateway was silent for too long or a node \
        has left; start it again";
    Error::new(ErrorKind::Aborted, message)
}

pub fn blob_is_missing() -> Error {
    Error::new(
        ErrorKind::DataLoss,
        "the catalog lacks a blob that a chunk names",
    )
}

pub fn domain_is_taken(blob: BlobId) -> Error {
    let message = format!("a repair would leave two shards of blob {blob} in one domain");
    Error::new(ErrorKind::Unavailable, message)
}

pub fn no_catalog() -> Error {
    catalog_unavailable(
        "the database holds no catalog; run `chunkserver cluster restore` if the cluster's catalog \
         is lost, or `chunkserver cluster init` for a new cluster",
    )
}

pub fn has_catalog() -> Error {
    ruled_out("the database holds a catalog already; name an empty one, or drop this one if `cluster init` made it by mistake".into())
}

pub fn has_restarted() -> Error {
    catalog_unavailable("it has restarted, or failed over")
}

pub fn read_only() -> Error {
    let message = "this gateway runs with --read-only, and changes nothing";
    Error::new(ErrorKind::PermissionDenied, message)
}
