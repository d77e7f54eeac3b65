//! Tests of the `chunkserver` binary, on emulated drives in temporary directories.

mod access;
mod bench;
mod chunks;
mod codes;
mod commands;
mod crashes;
mod crowds;
mod daemon;
mod doctor;
mod doubt;
mod drives;
mod edits;
mod format;
mod harness;
mod host_limits;
mod keys;
mod load;
mod offline;
mod slips;
