//! A client of other S3 servers, for imports and replication.

mod access;
mod describing;
mod documents;
mod endpoint;
mod failure;
mod listing;
mod sending;
mod transport;

pub use access::S3Access;
pub(super) use documents::{Document, escape, outline, tags_document};
pub(super) use endpoint::{Call, Endpoint, FarBucket, Reply};
pub(super) use failure::{Failure, Outcome, insist};
pub(super) use listing::{Entry, Lister, Listing};
pub(super) use sending::{Outgoing, Piece, lock_date};
pub(crate) use transport::{Connect, Transport, connect};
