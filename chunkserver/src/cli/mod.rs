//! The command line: the list of commands, and how each one starts and ends.

pub(crate) mod config;
pub(crate) mod connection;
mod manual;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod units;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

/// Reed-Solomon chunk storage on zoned drives
#[derive(Parser)]
#[command(name = "chunkserver", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, as roff
    Man,
}

/// Runs outside any runtime, so that a command may build its own.
fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Completions(args) => manual::completions(args)?,
        Command::Man => manual::man()?,
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(status) => status,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

/// A mistake in the arguments that the parser could not see. It gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub String);

/// Runs a command on a runtime of its own.
pub(crate) fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start worker threads")?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for a read of stdin, or of a hung drive.
    runtime.shutdown_background();
    result
}
