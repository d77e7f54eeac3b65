//! The gRPC protocol.

pub mod client;
pub(crate) mod messages;
pub(crate) mod server;
