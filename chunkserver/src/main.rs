//! The `chunkserver` command: the daemon, its client and its tools.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
