//! Benchmarks: one load generator, run against a server, an embedded store or modelled drives.

mod chunks;
mod embedded;
mod free_drives;
mod generator;
mod load;
mod model;
mod payload;
mod pool;
mod printing;
mod raw;
mod remote;
mod report;
mod results;
mod row;
mod signals;
mod stalled;
mod target;
#[cfg(test)]
mod tests;

use anyhow::Result;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Load a running server, under keys of its own that it deletes afterwards
    Run(Box<remote::Args>),
    /// Load the store on modelled drives, in virtual time
    Model(Box<model::sweep::Args>),
    /// Load the store in this process, on temporary emulated drives
    Embedded(Box<embedded::Args>),
    /// Measure blank drives with no store on them, and leave them blank
    Raw(raw::Args),
    /// Time the rebuild of a lost drive, on modelled drives
    Rebuild(model::rebuild::Args),
    /// Time the conversion of a pool to another code, on modelled drives
    Convert(model::convert::Args),
    /// Measure the standby and the power of an idle pool, on modelled drives
    Rest(model::rest::Args),
    /// Time a restart after a crash just before a checkpoint, on modelled drives
    Restart(model::restart::Args),
    /// Measure the index of a pool of many small objects, on modelled drives
    Index(model::index::Args),
}

/// Builds the runtime that the benchmark needs, so it must be called outside any.
pub(crate) fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Run(args) => remote::run(*args),
        Command::Model(args) => model::sweep::run(*args),
        Command::Embedded(args) => embedded::run(*args),
        Command::Raw(args) => raw::run(args),
        Command::Rebuild(args) => model::rebuild::run(args),
        Command::Convert(args) => model::convert::run(args),
        Command::Rest(args) => model::rest::run(args),
        Command::Restart(args) => model::restart::run(args),
        Command::Index(args) => model::index::run(args),
    }
}
