//! The gRPC server and client, on loopback.
#![cfg(feature = "daemon")]

mod access;
mod admin;
mod bounds;
mod chunks;
mod crowd;
mod damage;
mod harness;
mod monitor;
mod protocol;
mod refusals;
mod tls;
