//! The server's side of the protocol, from an open connection to the calls on a back end.

mod audit;
mod backend;
mod batch;
#[cfg(feature = "s3")]
mod buckets;
mod call;
mod codes;
mod connection;
mod inbound;
#[cfg(feature = "s3")]
mod keys;
mod memory;
mod method;
mod outbound;
mod protocol;
mod read;
mod relay;
#[cfg(feature = "s3")]
mod remotes;
mod role;
mod routes;
mod service;
mod write;

pub(crate) use backend::Backend;
pub(crate) use call::Caller;
pub(crate) use connection::{HANDSHAKE_TIMEOUT, Io, serve_connection};
pub use role::Role;
pub(crate) use service::Service;
