//! `bench raw`: what blank drives do with no store in the way.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::device::{Access, BLOCK_BYTES, DriveSource, Paths, ZoneState, ZonedDevice};
use clap::value_parser;
use futures::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::load::{Work, positive_size};
use super::payload::{PIECE_BYTES_MAX, Payload};
use super::printing::Output;
use super::results::Results;
use super::row::{Row, Tally};
use super::signals::cancel_on_interrupt;
use crate::cli::process::block_on;
use crate::cli::{progress, units};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Zoned drives on which nothing is written; all are run at once
    #[arg(required = true, value_name = "DRIVE")]
    drives: Vec<PathBuf>,
    /// The numbers of jobs on each drive to sweep over; each job has zones of its own
    #[arg(long, value_delimiter = ',', default_value = "1", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..=128))]
    jobs: Vec<u64>,
    /// How much each row moves on each drive, from its first zones
    #[arg(long, default_value = "4GiB", value_name = "SIZE", value_parser = positive_size)]
    size_per_drive: u64,
    #[command(flatten)]
    output: Output,
}

/// A drive that was found blank, with the number and capacity of each zone that can be written.
struct Blank {
    name: String,
    device: Arc<dyn ZonedDevice>,
    zones: Vec<(u32, u64)>,
}

/// The zones of one job, each with the bytes to move from its start.
struct Job<'a> {
    drive: &'a Blank,
    zones: Vec<(u32, u64)>,
}

pub fn run(args: Args) -> Result<()> {
    let notes = vec![format!(
        "Real time. {} a drive in 1 MiB requests, writes timed through a flush, reads verified. \
         Jobs are per drive, and rates are the sum over all drives. \
         A 6+2 pool's raw write rate is 6/8 of the one-job write rate here.",
        units::size(args.size_per_drive)
    )];
    let results = Results::new("Raw rate of blank drives", notes);
    args.output.collect(results, |results| {
        block_on(async {
            let stop = CancellationToken::new();
            let _interrupts = cancel_on_interrupt(stop.clone())?;
            let paths = Paths::new(&args.drives);
            sweep(&paths, &args.jobs, args.size_per_drive, &stop, results).await
        })
    })
}

pub async fn sweep(
    source: &impl DriveSource,
    job_counts: &[u64],
    bytes_per_drive: u64,
    stop: &CancellationToken,
    results: &mut Results,
) -> Result<()> {
    let names = source.names();
    ensure!(!names.is_empty(), "no drive matches; name some");
    let drives = try_join_all(names.iter().map(|name| Blank::open(source, name))).await?;
    results.title = format!("Raw rate of {} blank drives", drives.len());
    let mut plans = Vec::new();
    for &count in job_counts {
        let mut jobs = Vec::new();
        for drive in &drives {
            jobs.extend(drive.share(count, bytes_per_drive)?);
        }
        plans.push((count, jobs));
    }
    let payload = Payload::incompressible();
    for (count, jobs) in plans {
        let measured = async {
            for work in [Work::Write, Work::Read] {
                let row = measure(&drives, &jobs, work, count, &payload, stop).await?;
                results.rows.push(row);
            }
            anyhow::Ok(())
        }
        .await;
        let reset = join_all(jobs.iter().map(Job::reset)).await;
        reset.into_iter().collect::<Result<()>>()?;
        measured?;
    }
    Ok(())
}

async fn measure(
    drives: &[Blank],
    jobs: &[Job<'_>],
    work: Work,
    jobs_per_drive: u64,
    payload: &Payload,
    stop: &CancellationToken,
) -> Result<Row> {
    let zones = jobs.iter().flat_map(|job| &job.zones);
    let total = zones.map(|&(_, bytes)| bytes).sum();
    let bar = progress::bytes(&format!("{work}, {jobs_per_drive} jobs"), Some(total));
    let started = Instant::now();
    let mut tally = Tally::default();
    // No job is dropped half-way: a zone cannot be reset while a write to it is in flight.
    for done in join_all(jobs.iter().map(|job| job.run(work, payload, &bar, stop))).await {
        tally.add(done?);
    }
    if work.writes() {
        try_join_all(drives.iter().map(Blank::flush)).await?;
    }
    Ok(Row::new(work, jobs_per_drive, tally, started.elapsed()))
}

impl Blank {
    async fn open(source: &impl DriveSource, name: &str) -> Result<Self> {
        let named = || name.to_owned();
        let opened = source.open(name, Access::ReadWrite).await;
        let device = opened.with_context(named)?;
        let report = device.report_zones().await.with_context(named)?;
        let mut zones = Vec::new();
        for (number, zone) in (0..).zip(report) {
            let holds_data = match zone.state {
                ZoneState::Empty => {
                    zones.push((number, zone.capacity));
                    false
                }
                // Partition tables and filesystems have their labels at the start.
                ZoneState::Conventional if number == 0 => {
                    let length = zone.capacity.min(PIECE_BYTES_MAX as u64) as usize;
                    let start = device.read(0, 0, length).await.with_context(named)?;
                    start.iter().any(|&byte| byte != start[0])
                }
                ZoneState::Conventional | ZoneState::Offline => false,
                _ => true,
            };
            ensure!(
                !holds_data,
                "{name} is not blank: zone {number} holds data; \
                 bench raw runs only on drives that hold none, so nothing was written"
            );
        }
        Ok(Self {
            name: named(),
            device,
            zones,
        })
    }

    /// Shares out the first zones.
    fn share(&self, jobs: u64, bytes: u64) -> Result<Vec<Job<'_>>> {
        let name = &self.name;
        if let Some(limit) = self.device.info().active_zones_max {
            ensure!(
                jobs <= limit.into(),
                "{name} can write {limit} zones at once; lower --jobs from {jobs}"
            );
        }
        let mut unused = self.zones.iter();
        let job = |_| {
            let mut zones = Vec::new();
            let mut blocks = bytes.div_ceil(jobs * BLOCK_BYTES as u64);
            while blocks > 0 {
                let Some(&(zone, capacity)) = unused.next() else {
                    bail!("{name} is too small for {jobs} jobs; lower --size-per-drive");
                };
                let taken = blocks.min(capacity / BLOCK_BYTES as u64);
                zones.push((zone, taken * BLOCK_BYTES as u64));
                blocks -= taken;
            }
            Ok(Job { drive: self, zones })
        };
        (0..jobs).map(job).collect()
    }

    async fn flush(&self) -> Result<()> {
        let flushed = self.device.flush().await;
        flushed.with_context(|| format!("flushing {}", self.name))
    }
}

impl Job<'_> {
    async fn run(
        &self,
        work: Work,
        payload: &Payload,
        bar: &ProgressBar,
        stop: &CancellationToken,
    ) -> Result<Tally> {
        let Blank { name, device, .. } = self.drive;
        let mut tally = Tally::default();
        for &(zone, bytes) in &self.zones {
            for offset in (0..bytes).step_by(PIECE_BYTES_MAX) {
                ensure!(!stop.is_cancelled(), "interrupted");
                let piece = payload.piece(zone.into(), offset, bytes - offset);
                let length = piece.len();
                let request = async {
                    if work.writes() {
                        return Ok(device.write(zone, offset, vec![piece]).await?);
                    }
                    let found = device.read(zone, offset, length).await?;
                    ensure!(found == piece, "other bytes came back than were written");
                    Ok(())
                };
                let done = tally.time(length as u64, request).await;
                done.with_context(|| format!("{name}: {work} in zone {zone} at {offset}"))?;
                bar.inc(length as u64);
            }
        }
        Ok(tally)
    }

    async fn reset(&self) -> Result<()> {
        let Blank { name, device, .. } = self.drive;
        for &(zone, _) in &self.zones {
            let reset = device.reset(zone).await;
            reset.with_context(|| format!("{name} is not blank again: resetting zone {zone}"))?;
        }
        self.drive.flush().await
    }
}
