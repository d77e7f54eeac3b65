//! `bench model`: the load generator on modelled drives.

use anyhow::{Result, ensure};
use chunkserver::Store;
use chunkserver::device::sim::SimRack;
use clap::value_parser;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::in_virtual_time;
use super::rack::{Meter, Model, check_zone_rules};
use crate::cli::bench::chunks::OwnChunks;
use crate::cli::bench::generator::Generator;
use crate::cli::bench::load::{Load, Step, flag_word};
use crate::cli::bench::payload::Payload;
use crate::cli::bench::pool::PoolArgs;
use crate::cli::bench::printing::Output;
use crate::cli::bench::results::Results;
use crate::cli::bench::row::{Cleaning, Modelled, Row, ratio};
use crate::cli::config::AllocatorName;
use crate::cli::usage::Usage;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// The allocators to run, each on pools of its own
    #[arg(long, value_delimiter = ',', default_value = "fill")]
    allocator: Vec<AllocatorName>,
    /// First fill this share of the pool with chunks, which rows then read and overwrite too
    ///
    /// All rows run on that one pool. Its bytes really are written, so keep --zones small.
    #[arg(long, value_name = "PERCENT", requires = "zones")]
    #[arg(value_parser = value_parser!(u64).range(1..100))]
    fill_percent: Option<u64>,
    /// Pull this many drives once the chunks that a row needs are there
    #[arg(long, default_value_t = 0, value_name = "N")]
    drives_gone: u8,
    /// Make one drive this many times slower, from the same moment
    #[arg(long, value_name = "TIMES", value_parser = value_parser!(u16).range(1..=1000))]
    slow_drive: Option<u16>,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    output: Output,
    /// Accepted so that the flags of `bench run` carry over; there is no network here.
    #[arg(long, hide = true)]
    connections: Option<u16>,
}

pub fn run(args: Args) -> Result<()> {
    let steps = args.load.steps()?;
    let pool = &args.model.pool;
    let gone = u64::from(args.drives_gone);
    ensure!(
        gone <= pool.parity_shards(),
        Usage("--drives-gone is more than --parity".into())
    );
    ensure!(
        gone == 0
            || pool.drives > pool.data_shards() + gone
            || !args.load.rw.iter().any(|work| work.writes()),
        Usage("too few drives would be left for writes; use --rw read or more --drives".into())
    );
    let title = format!("Benchmark on {}", args.model.subject());
    let results = Results::new(title, args.notes());
    args.output.collect(results, |results| {
        let pools: Vec<&[Step]> = match args.fill_percent {
            Some(_) => vec![&steps],
            None => Step::by_pool(&steps).collect(),
        };
        for &allocator in &args.allocator {
            for steps in &pools {
                in_virtual_time(args.run_on_one_pool(allocator, steps, &mut results.rows))?;
            }
        }
        Ok(())
    })
}

impl Args {
    fn notes(&self) -> Vec<String> {
        let mut notes = self.model.notes();
        notes.push(self.load.describe());
        notes.push(match self.fill_percent {
            Some(percent) => format!("The pool was first filled to {percent}% of its capacity."),
            None => "Each write or append row starts on a fresh pool.".into(),
        });
        notes.push(
            "Raw is the media rate of the zones in use, times the drives, less parity for writes."
                .into(),
        );
        if self.fill_percent.is_some() {
            notes.push(
                "Ideal also counts what the cleaner reads and writes, at the row's write \
                 amplification."
                    .into(),
            );
        }
        if self.drives_gone > 0 {
            let gone = self.drives_gone;
            notes.push(format!("Drives gone: {gone}. Raw still counts them."));
        }
        if let Some(times) = self.slow_drive {
            notes.push(format!(
                "One drive is {times} times slower. Raw is as if it were not."
            ));
        }
        notes
    }

    async fn run_on_one_pool(
        &self,
        allocator: AllocatorName,
        steps: &[Step],
        rows: &mut Vec<Row>,
    ) -> Result<()> {
        let seed = self.load.seed;
        let rack = self.model.format(seed).await?;
        let store = Store::open(rack.clone(), self.model.options(allocator, seed)).await?;
        let status = store.status().await?;

        let chunks = OwnChunks::new(store, "bench/", Payload::repeating());
        let generator = Generator::new(chunks, &self.load, CancellationToken::new());
        if let Some(percent) = self.fill_percent {
            let chunks = status.capacity_bytes / 100 * percent / self.load.chunk_size;
            generator.fill(chunks, self.model.pool.drives).await?;
        }
        for (number, &step) in steps.iter().enumerate() {
            generator.prepare(step).await?;
            if number == 0 {
                self.harm(&rack);
            }
            let meter = Meter::start(&rack);
            let started = Instant::now();
            let mut row = generator.measure(step).await?;
            check_zone_rules(&rack)?;
            let raw_mb_per_s = raw_mb_per_s(&row, &meter, &self.model.pool);
            row.allocator = Some(flag_word(allocator));
            row.cpu_s_per_gb = None;
            row.model = Some(Modelled {
                modelled: true,
                drive: self.model.drive_name(),
                drives: self.model.pool.drives,
                memory_budget_bytes: status.memory_budget_bytes,
                raw_mb_per_s,
                efficiency: ratio(row.mb_per_s, raw_mb_per_s),
                drive_time: meter.drive_time(started.elapsed()),
                cleaning: cleaning(&row, &meter, &self.model.pool),
            });
            rows.push(row);
        }
        Ok(())
    }

    fn harm(&self, rack: &SimRack) {
        let drives = rack.drives();
        let (gone, left) = drives.split_at(self.drives_gone.into());
        gone.iter().for_each(|drive| drive.vanish());
        if let Some(times) = self.slow_drive {
            left[0].slow_down(times.into());
        }
    }
}

/// The row's rate if all drives had done nothing but move its bytes, and parity for those written.
fn raw_mb_per_s(row: &Row, meter: &Meter, pool: &PoolArgs) -> f64 {
    mb_per_s_at_media_rate(row, meter, pool, 0.0)
}

fn cleaning(row: &Row, meter: &Meter, pool: &PoolArgs) -> Option<Cleaning> {
    let amplification = row.amplification()?;
    let cleaned_bytes = row.written_bytes as f64 * (amplification - 1.0);
    let ideal_mb_per_s = mb_per_s_at_media_rate(row, meter, pool, cleaned_bytes);
    Some(Cleaning {
        ideal_mb_per_s,
        share_of_ideal: ratio(row.mb_per_s, ideal_mb_per_s),
    })
}

/// The row's rate with no seeks, flushes or idle drives, if the cleaner copies `cleaned_bytes`.
fn mb_per_s_at_media_rate(row: &Row, meter: &Meter, pool: &PoolArgs, cleaned_bytes: f64) -> f64 {
    let written = (row.written_bytes as f64 + cleaned_bytes) * pool.width() as f64
        / pool.data_shards() as f64;
    let read = (row.bytes - row.written_bytes) as f64 + cleaned_bytes;
    let drive_seconds = ratio(written, meter.write_rate()) + ratio(read, meter.read_rate());
    ratio(row.bytes as f64 / 1e6, drive_seconds / pool.drives as f64)
}
