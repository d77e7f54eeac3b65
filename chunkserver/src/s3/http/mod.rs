//! From an HTTP request to a call, and back. `s3s` routes, checks signatures and speaks XML. This
//! module refuses what `s3s` would let through, and bounds what it would hold in memory.

mod access;
mod admission;
mod audit;
mod body;
mod cors;
mod exchange;
mod form;
mod framing;
mod front;
mod gate;
mod health;
mod raw;
mod reply;
mod revocation;
mod rule;
mod signed;
mod upkeep;

#[cfg(test)]
pub(super) use access::operations;
pub(crate) use exchange::{Link, Resources};
pub(crate) use form::OnFieldsRead;
pub(crate) use front::Front;
