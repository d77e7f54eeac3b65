//! The command line. `commands`, `bench` and `doctor` use the other modules, which use none of them.

mod bench;
mod builder;
mod commands;
mod config;
mod connection;
mod doctor;
mod output;
mod process;
mod progress;
mod units;
mod usage;

pub(crate) use commands::main;
