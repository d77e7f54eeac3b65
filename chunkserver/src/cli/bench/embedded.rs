//! `bench embedded`: the store in this process, on emulated or free drives, in real time.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use chunkserver::Store;
use chunkserver::device::{DriveSource, Emulation, Paths};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::chunks::OwnChunks;
use super::free_drives::FreeDrives;
use super::generator::Generator;
use super::load::{Load, Step, Work, flag_word};
use super::payload::Payload;
use super::pool::PoolArgs;
use super::printing::Output;
use super::results::Results;
use super::row::ratio;
use super::signals::cancel_on_interrupt;
use crate::cli::config::AllocatorName;
use crate::cli::process::block_on;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to make the drives' files, which are removed afterwards [default: $TMPDIR]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Use drives that take no time and no processor work, and that hold in memory what is to be read
    #[arg(long, conflicts_with = "dir")]
    free_drives: bool,
    /// The allocators to run, each on pools of its own
    #[arg(long, value_delimiter = ',', default_value = "fill")]
    allocator: Vec<AllocatorName>,
    #[command(flatten)]
    pool: PoolArgs,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let steps = args.load.steps()?;
    let dir = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let drives = match args.free_drives {
        true => "drives that cost nothing".into(),
        false => format!("emulated drives in {}", dir.display()),
    };
    let notes = vec![
        args.load.describe(),
        format!(
            "Real time, incompressible bytes. {} {drives}. Cores: {}.",
            args.pool.drives,
            std::thread::available_parallelism()?
        ),
    ];
    let results = Results::new("Benchmark of the embedded store", notes);
    args.output.collect(results, |results| {
        block_on(async {
            let stop = CancellationToken::new();
            let _interrupts = cancel_on_interrupt(stop.clone())?;
            for &allocator in &args.allocator {
                let mut sweep = Sweep {
                    args: &args,
                    allocator,
                    stop: &stop,
                    results,
                };
                if args.free_drives {
                    sweep.on_free_drives(&steps).await?;
                } else {
                    sweep.on_files(&steps, &dir).await?;
                }
            }
            Ok(())
        })
    })
}

/// The rows of one allocator.
struct Sweep<'a> {
    args: &'a Args,
    allocator: AllocatorName,
    stop: &'a CancellationToken,
    results: &'a mut Results,
}

impl Sweep<'_> {
    async fn on_files(&mut self, steps: &[Step], dir: &Path) -> Result<()> {
        for steps in Step::by_pool(steps) {
            let files = TempDir::with_prefix_in("chunkserver-bench-", dir)
                .with_context(|| format!("cannot make drives in {}", dir.display()))?;
            let names = (0..self.args.pool.drives).map(|n| files.path().join(format!("drive{n}")));
            let paths = Paths::new(names);
            paths.prepare(Some(Emulation::new()), false).await?;
            self.measure(self.open(paths).await?, steps).await?;
        }
        Ok(())
    }

    /// A row of `write` has a pool to itself, which keeps nothing. The other rows load their own.
    async fn on_free_drives(&mut self, steps: &[Step]) -> Result<()> {
        for steps in steps.chunk_by(|step, next| step.work != Work::Write && !next.work.creates()) {
            let drives = FreeDrives::new(self.args.pool.drives);
            let store = self.open(drives.clone()).await?;
            if steps[0].work == Work::Write {
                drives.discard_writes();
            }
            self.measure(store, steps).await?;
        }
        Ok(())
    }

    async fn open(&self, drives: impl DriveSource + Clone) -> Result<Store> {
        Store::format(drives.clone(), self.args.pool.format_options()?).await?;
        Ok(Store::open(drives, self.args.pool.options(self.allocator)).await?)
    }

    async fn measure(&mut self, store: Store, steps: &[Step]) -> Result<()> {
        let chunks = OwnChunks::new(store.clone(), "bench/", Payload::incompressible());
        let generator = Generator::new(chunks, &self.args.load, self.stop.clone());
        for &step in steps {
            generator.prepare(step).await?;
            let lock_before = store.lock_time();
            let mut row = generator.measure(step).await?;
            let lock_ms = (store.lock_time() - lock_before).as_secs_f64() * 1e3;
            row.lock_ms_per_gb = Some(ratio(lock_ms, row.bytes as f64 / 1e9));
            row.allocator = Some(flag_word(self.allocator));
            self.results.rows.push(row);
        }
        Ok(store.close().await?)
    }
}
