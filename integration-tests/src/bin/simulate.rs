//! Runs the fault simulator over a range of seeds, or replays one.

use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use integration_tests::simulator::{self, Run, run_seeds_of};
use lexopt::{Arg, ValueExt};
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

const USAGE: &str = "\
usage: simulate --seeds A..B [--threads N]    run seeds A to B-1, and sum their counters
       simulate --seed N [--verbose]...       replay one; log its steps, then its requests too
option: --world node|s3|cluster|sites         a store's own calls (the default), S3 on a store,
                                              a cluster with either, or copies between two stores";

enum Job {
    Many(Range<u64>),
    One(u64),
}

struct Arguments {
    run_seed: fn(u64) -> Run,
    job: Job,
    threads: usize,
    verbosity: u8,
}

fn parse() -> Result<Arguments> {
    let (mut job, mut verbosity) = (None, 0);
    let mut threads = std::thread::available_parallelism()?;
    let mut run_seed: fn(u64) -> Run = simulator::run_seed;
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Arg::Long("seed") => job = Some(Job::One(parser.value()?.parse()?)),
            Arg::Long("seeds") => {
                let text = parser.value()?.string()?;
                let (start, end) = text.split_once("..").context("--seeds takes A..B")?;
                let seeds = start.parse()?..end.parse()?;
                if seeds.is_empty() {
                    bail!("{text} holds no seed");
                }
                job = Some(Job::Many(seeds));
            }
            Arg::Long("world") => {
                run_seed = match &*parser.value()?.string()? {
                    "node" => simulator::run_seed,
                    #[cfg(feature = "daemon")]
                    "s3" => simulator::s3::run,
                    #[cfg(feature = "daemon")]
                    "cluster" => simulator::cluster::run_seed,
                    #[cfg(feature = "daemon")]
                    "sites" => simulator::sites::run_seed,
                    other => {
                        bail!(
                            "this build has no world {other:?}; all but node need the feature daemon"
                        )
                    }
                }
            }
            Arg::Long("threads") => threads = parser.value()?.parse()?,
            Arg::Long("verbose") | Arg::Short('v') => verbosity += 1,
            other => bail!(other.unexpected()),
        }
    }
    Ok(Arguments {
        run_seed,
        job: job.context("no seed was given")?,
        threads: threads.get(),
        verbosity,
    })
}

/// Each life of the store has its own clock, so only times within one compare.
struct VirtualTime(Instant);

impl FormatTime for VirtualTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> std::fmt::Result {
        let elapsed = tokio::time::Instant::now().into_std() - self.0;
        write!(writer, "{:9.3}", elapsed.as_secs_f64())
    }
}

fn replay(run_seed: fn(u64) -> Run, seed: u64, verbosity: u8) -> bool {
    if verbosity > 0 {
        let level = [Level::DEBUG, Level::TRACE][usize::from(verbosity > 1)];
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_timer(VirtualTime(Instant::now()))
            .with_target(false)
            .with_ansi(false)
            .init();
    }
    let run = run_seed(seed);
    let verdict = run.failure.as_deref().unwrap_or("ok");
    println!("seed {seed} (trace {:016x}): {verdict}", run.trace_hash);
    run.failure.is_none()
}

fn sweep(run_seed: fn(u64) -> Run, seeds: Range<u64>, threads: usize) -> bool {
    let start = Instant::now();
    let summary = run_seeds_of(run_seed, seeds, threads, |seed, failure| {
        println!("seed {seed}: {failure}");
    });
    for (name, count) in &summary.counters {
        println!("{count:>12}  {name}");
    }
    let (failed, seconds) = (summary.failures.len(), start.elapsed().as_secs_f64());
    println!("{} seeds, {failed} failed, {seconds:.1} s", summary.seeds);
    failed == 0
}

fn main() -> ExitCode {
    let arguments = match parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            eprintln!("simulate: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let passed = match arguments.job {
        Job::One(seed) => replay(arguments.run_seed, seed, arguments.verbosity),
        Job::Many(seeds) => sweep(arguments.run_seed, seeds, arguments.threads),
    };
    ExitCode::from(u8::from(!passed))
}
