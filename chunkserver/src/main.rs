//! The `chunkserver` command: the daemon, its client and its tools.

mod bench;
mod cli;
mod cli_common;
mod doctor;

fn main() -> std::process::ExitCode {
    cli::main()
}
