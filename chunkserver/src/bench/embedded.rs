//! `bench embedded`: the store in this process, on emulated drives, in real time.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use chunkserver::device::{Emulation, Paths};
use chunkserver::{FormatOptions, Store};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::chunks::OwnChunks;
use super::generator::Generator;
use super::load::{Load, Step};
use super::payload::Payload;
use super::pool::{Allocator, Pool};
use super::results::{Output, Results};
use super::signals::Interrupts;
use crate::cli_common::process::block_on;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to make the drives' files, which are removed afterwards [default: $TMPDIR]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The allocators to run, each on pools of its own
    #[arg(long, value_delimiter = ',', default_value = "fill")]
    allocator: Vec<Allocator>,
    #[command(flatten)]
    pool: Pool,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let steps = args.load.steps()?;
    let dir = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let notes = vec![
        args.load.describe(),
        format!(
            "Real time, incompressible bytes. {} emulated drives in {}. Cores: {}.",
            args.pool.drives,
            dir.display(),
            std::thread::available_parallelism()?
        ),
    ];
    let results = Results::new("Benchmark of the embedded store", notes);
    args.output.collect(results, |results| {
        block_on(async {
            let stop = CancellationToken::new();
            let _interrupts = Interrupts::cancel(stop.clone())?;
            for &allocator in &args.allocator {
                for steps in Step::by_pool(&steps) {
                    let files = TempDir::with_prefix_in("chunkserver-bench-", &dir)
                        .with_context(|| format!("cannot make drives in {}", dir.display()))?;
                    let store = open(&args.pool, allocator, &files).await?;
                    let chunks = OwnChunks::new(store.clone(), "bench/", Payload::incompressible());
                    let generator = Generator::new(chunks, &args.load, stop.clone());
                    sweep(&generator, steps, allocator, results).await?;
                    store.close().await?;
                }
            }
            Ok(())
        })
    })
}

async fn open(pool: &Pool, allocator: Allocator, files: &TempDir) -> Result<Store> {
    let paths = Paths::new((0..pool.drives).map(|n| files.path().join(format!("drive{n}"))));
    paths.prepare(Some(Emulation::new()), false).await?;
    Store::format(paths.clone(), FormatOptions::new()).await?;
    Ok(Store::open(paths, pool.options(allocator)).await?)
}

async fn sweep(
    generator: &Arc<Generator<Store>>,
    steps: &[Step],
    allocator: Allocator,
    results: &mut Results,
) -> Result<()> {
    for &step in steps {
        generator.prepare(step).await?;
        let mut row = generator.measure(step).await?;
        row.allocator = Some(allocator.to_string());
        results.rows.push(row);
    }
    Ok(())
}
