//! The list of commands, and how each one starts and ends.

mod admin;
mod bucket;
mod clock;
mod cluster;
mod conditions;
mod demo;
mod drive;
mod edit;
mod format;
mod get;
mod input;
mod keys;
mod logs;
mod manual;
mod offline;
mod pool;
mod put;
mod record;
mod remote;
mod remove;
mod s3_access;
mod s3_import;
mod s3_key;
mod s3_key_flags;
mod s3_rewind;
mod salvage;
mod serve;
mod status;
mod stored_keys;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use rustix::process::Resource;

use crate::cli::config::{Daemon, LogFormat, LogLevel};
use crate::cli::output;
use crate::cli::process::{self, block_on};
use crate::cli::usage::Usage;

/// Reed-Solomon chunk storage on zoned drives
#[derive(Parser)]
#[command(name = "chunkserver", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a temporary pool, serve and load it, lose 2 drives, and read everything back
    Demo(demo::Args),
    /// Make a pool of blank drives, or label spares
    Format(format::Args),
    /// Serve a pool over gRPC and S3
    #[command(mut_args = |flag| Daemon::Node.adapt(flag))]
    Serve(Box<serve::Args>),
    /// Serve a cluster of nodes over gRPC and S3
    #[command(mut_args = |flag| Daemon::Gateway.adapt(flag))]
    Gateway(Box<serve::Args>),
    /// Make, change and inspect a cluster of nodes
    Cluster(cluster::Args),
    /// Create, list and revoke the keys that sign S3 requests
    Key(stored_keys::Args),
    /// Print a new entry for the file of S3 keys
    #[command(name = "s3-key")]
    S3Key(s3_key::Args),
    /// Show what S3's buckets hold, and set their quotas
    Bucket(bucket::Args),
    /// Add, list and remove the servers that buckets are replicated to
    Remote(remote::Args),
    /// Copy buckets from any S3 server, with their versions, dates and locks
    #[command(name = "s3-import")]
    S3Import(s3_import::Args),
    /// Give each key of a bucket the object that it had at an earlier time
    #[command(name = "s3-rewind")]
    S3Rewind(s3_rewind::Args),
    /// Store a file or stdin as a chunk
    Put(put::WriteArgs),
    /// Add a file or stdin to the end of a chunk
    Append(put::AppendArgs),
    /// Overwrite part of a chunk with a file or stdin
    Write(put::OverwriteArgs),
    /// Shrink a chunk, or grow it with zeros
    Truncate(edit::TruncateArgs),
    /// Rename a chunk, atomically
    Mv(edit::MoveArgs),
    /// Copy a chunk, or join several, without moving their bytes
    Cp(edit::CopyArgs),
    /// Set and remove a chunk's attributes
    Attr(edit::AttributeArgs),
    /// Read a chunk, or a range of it
    Get(get::Args),
    /// Describe a chunk
    Stat(keys::StatArgs),
    /// List keys, in byte order
    Ls(keys::ListArgs),
    /// Delete chunks
    Rm(remove::Args),
    /// Make buffered writes durable
    Flush(keys::FlushArgs),
    /// Show the pool's health, space and drives
    Status(status::Args),
    /// Verify all data and parity now, and repair what is damaged
    Scrub(admin::ScrubArgs),
    /// Add, replace, drain or fail a drive
    Drive(drive::Args),
    /// Change the pool's code
    Pool(pool::Args),
    /// Show the store's clock, by which S3 locks end, or set it to the server's time
    Clock(clock::Args),
    /// Verify a stopped pool, changing nothing; exit 1 if anything is damaged
    Check(offline::CheckArgs),
    /// Copy every readable chunk out of a stopped pool, changing nothing
    Salvage(salvage::Args),
    /// List what a stopped pool has lost, and let it open without that
    Recover(offline::RecoverArgs),
    /// Find what in the host slows a pool down; exit 1 on a failed check
    Doctor(crate::cli::doctor::Args),
    /// Measure a server, blank drives, or the store on modelled drives
    Bench(crate::cli::bench::Args),
    /// Print a completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, as roff
    Man,
}

/// Runs outside any runtime, so that a command may build its own.
fn run(command: Command) -> Result<ExitCode> {
    // A pool may have more drives than the usual soft limit allows files.
    process::raise_limit(Resource::Nofile);
    if matches!(
        command,
        Command::Format(_) | Command::Check(_) | Command::Salvage(_) | Command::Recover(_)
    ) {
        logs::Logs::start(LogLevel::Warn, LogFormat::Text, || {});
    }
    match command {
        Command::Demo(args) => block_on(demo::run(args))?,
        Command::Format(args) => block_on(format::run(args))?,
        Command::Serve(args) => block_on(serve::run(*args, Daemon::Node))?,
        Command::Gateway(args) => block_on(serve::run(*args, Daemon::Gateway))?,
        Command::Cluster(args) => block_on(cluster::run(args))?,
        Command::Key(args) => block_on(stored_keys::run(args))?,
        Command::S3Key(args) => s3_key::run(args)?,
        Command::Bucket(args) => block_on(bucket::run(args))?,
        Command::Remote(args) => block_on(remote::run(args))?,
        Command::S3Import(args) => block_on(s3_import::run(args))?,
        Command::S3Rewind(args) => block_on(s3_rewind::run(args))?,
        Command::Put(args) => block_on(put::put(args))?,
        Command::Append(args) => block_on(put::append(args))?,
        Command::Write(args) => block_on(put::overwrite(args))?,
        Command::Truncate(args) => block_on(edit::truncate(args))?,
        Command::Mv(args) => block_on(edit::rename(args))?,
        Command::Cp(args) => block_on(edit::copy(args))?,
        Command::Attr(args) => block_on(edit::attributes(args))?,
        Command::Get(args) => block_on(get::run(args))?,
        Command::Stat(args) => block_on(keys::stat(args))?,
        Command::Ls(args) => block_on(keys::list(args))?,
        Command::Rm(args) => block_on(remove::run(args))?,
        Command::Flush(args) => block_on(keys::flush(args))?,
        Command::Status(args) => block_on(status::run(args))?,
        Command::Scrub(args) => block_on(admin::scrub(args))?,
        Command::Drive(args) => block_on(drive::run(args))?,
        Command::Pool(args) => block_on(pool::run(args))?,
        Command::Clock(args) => block_on(clock::run(args))?,
        Command::Check(args) => block_on(offline::check(args))?,
        Command::Salvage(args) => block_on(salvage::run(args))?,
        Command::Recover(args) => block_on(offline::recover(args))?,
        Command::Doctor(args) => return block_on(crate::cli::doctor::run(args)),
        Command::Bench(args) => crate::cli::bench::run(args)?,
        Command::Completions(args) => manual::completions(args)?,
        Command::Man => manual::man()?,
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn main() -> ExitCode {
    process::tune_malloc();
    match run(Cli::parse().command) {
        Ok(status) => status,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) if error.is::<Reported>() => ExitCode::FAILURE,
        Err(error) => {
            output::note(format_args!("error: {}", output::describe(&error)));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

/// A failure that is already on stderr.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
struct Reported;

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn argument_definitions_agree_with_each_other() {
        super::Cli::command().debug_assert();
    }
}
