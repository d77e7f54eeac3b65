//! The gRPC server and client, on loopback.
#![cfg(feature = "daemon")]

mod access;
mod admin;
mod bounds;
mod chunks;
mod cluster_keys;
mod conformance;
mod crowd;
mod damage;
mod edits;
mod harness;
mod mixed_releases;
mod monitor;
mod protocol;
mod refusals;
mod tls;
