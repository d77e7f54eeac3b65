//! The `chunkserver` command: the daemon, its client and its tools.
#![allow(dead_code)]

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
