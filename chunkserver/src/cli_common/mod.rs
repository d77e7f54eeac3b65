//! What the binary's commands share. `cli`, `bench` and `doctor` use it, and it uses none of them.

pub(crate) mod config;
pub(crate) mod connection;
pub(crate) mod output;
pub(crate) mod process;
pub(crate) mod progress;
pub(crate) mod units;
pub(crate) mod usage;
