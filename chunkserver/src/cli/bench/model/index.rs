//! `bench index`: what the index costs in a pool of many small objects.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::device::sim::SimCounters;
use chunkserver::synthetic::{SyntheticChunk, SyntheticPool};
use chunkserver::{
    Attributes, DeleteOptions, ErrorKind, ListOptions, PutOptions, Store, StoreOptions,
};
use clap::value_parser;
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use tokio::time::Instant;

use super::in_virtual_time;
use super::rack::{Meter, Model, check_zone_rules};
use crate::cli::bench::load::positive_size;
use crate::cli::bench::payload::Payload;
use crate::cli::bench::pool::FULL_ZONES;
use crate::cli::bench::printing::print_figures;
use crate::cli::config::AllocatorName;
use crate::cli::output::{self, Format};
use crate::cli::progress;

const OBJECT_BYTES: u64 = 512 << 10;
const PREFIXES: u64 = 1000;
const BATCH_RECORDS: u64 = 256;
const JOBS: usize = 2048;
const LOOKUPS: u64 = 20_000;
const LISTINGS: u64 = 200;
const PAGE_KEYS: usize = 1000;
/// The cleaned segment has lost one object in this many.
const DELETED_PARTS: u64 = 5;
const SEED: u64 = 1;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The objects in the pool
    #[arg(long, default_value_t = 10_000_000, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(10_000..=100_000_000))]
    records: u64,
    /// The most memory for the index
    #[arg(long, default_value = "128MiB", value_name = "SIZE", value_parser = positive_size)]
    index_limit: u64,
    /// The puts that are timed [default: a hundredth of the records, and at least 20000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000))]
    puts: Option<u64>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    model: Model,
}

#[derive(Default, Serialize)]
struct Figures {
    modelled: bool,
    records: u64,
    runs: usize,
    /// The most that `status` showed.
    index_bytes: u64,
    index_drive_bytes: u64,
    /// The list of runs, with all directories and filters that lookups use.
    memory_bytes_per_object: f64,
    reads_per_present_key: f64,
    reads_per_absent_key: f64,
    reads_per_page: f64,
    written_bytes_per_put: f64,
    /// The drives' time for a segment, over that with the segment's pages in the cache.
    cleaning_ratio: f64,
    empty_put_rate: f64,
    put_rate: f64,
    open_read_bytes_per_object: f64,
    open_cpu_micros_per_object: f64,
}

/// Makes the same object from the same number every time.
fn rng_of(number: u64) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(number)
}

/// 200 bytes: one of the prefixes, and 32 random digits.
fn key_of(number: u64) -> String {
    let mut rng = rng_of(number);
    let mut of_prefix = rng_of(u64::MAX - rng.random_range(0..PREFIXES));
    let [client, job, disk]: [u128; 3] = of_prefix.random();
    let name: u128 = rng.random();
    format!(
        "o/repository/Backup/Archive/Client/{client:032x}/{job:032x}/CloudStg/Data/{disk:032x}/blocks/checkpoint/1/{name:032x}"
    )
}

/// What S3 keeps of a locked version.
fn attributes_of(number: u64) -> Attributes {
    let (etag, salt): (u128, u32) = rng_of(!number - PREFIXES).random();
    let micros = 1_800_000_000_000_000 + 200 * number;
    let until = (micros / 1_000_000 + 30 * 86_400) * 1_000_000;
    let id = format!("{:016x}{salt:08x}", !micros);
    let record = format!(
        r#"{{"_":1,"i":"{id}","v":true,"e":"{etag:032x}","h":{{"content-type":"application/octet-stream"}},"r":{{"mode":"compliance","until":{until}}}}}"#
    );
    [("s3".into(), record)].into()
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

pub fn run(args: Args) -> Result<()> {
    let figures = in_virtual_time(measure(&args))?;
    let mut notes = args.model.notes();
    notes.push(
        "The records are locked S3 versions of 512 KiB with keys of 200 bytes. They go through the \
         real index, and their bytes are not written. The timed puts and the cleaned segments are real."
            .into(),
    );
    let rows = [
        ("runs", figures.runs.to_string()),
        (
            "most memory of the index, MB",
            format!("{:.1}", figures.index_bytes as f64 / 1e6),
        ),
        (
            "index on the drives, bytes an object",
            (figures.index_drive_bytes / figures.records).to_string(),
        ),
        (
            "directories and filters, bytes an object",
            format!("{:.2}", figures.memory_bytes_per_object),
        ),
        (
            "reads for a key that exists",
            format!("{:.3}", figures.reads_per_present_key),
        ),
        (
            "reads for a key that does not",
            format!("{:.4}", figures.reads_per_absent_key),
        ),
        (
            "reads for a page of 1,000 keys",
            format!("{:.1}", figures.reads_per_page),
        ),
        (
            "index bytes written for a put",
            format!("{:.0}", figures.written_bytes_per_put),
        ),
        (
            "cleaning, over that with cached pages",
            format!("{:.3}", figures.cleaning_ratio),
        ),
        ("puts, MB/s", format!("{:.0}", figures.put_rate / 1e6)),
        (
            "puts to an empty pool, MB/s",
            format!("{:.0}", figures.empty_put_rate / 1e6),
        ),
        (
            "opening, bytes read an object",
            format!("{:.2}", figures.open_read_bytes_per_object),
        ),
        (
            "opening, µs of CPU an object",
            format!("{:.4}", figures.open_cpu_micros_per_object),
        ),
    ];
    let rows = rows
        .into_iter()
        .map(|(name, value)| vec![name.into(), value]);
    let text = output::table(&["figure", ">value"], rows).to_string();
    let title = format!(
        "An index of {} objects on {}",
        figures.records,
        args.model.subject()
    );
    print_figures(args.format, &title, &notes, &figures, &text)
}

struct Bench<'a> {
    args: &'a Args,
    pool: SyntheticPool,
    /// Objects are numbered from 0, in the order in which they were added.
    objects: u64,
}

async fn measure(args: &Args) -> Result<Figures> {
    let puts = args.puts.unwrap_or((args.records / 100).max(20_000));
    let mut figures = Figures {
        modelled: true,
        records: args.records,
        ..Figures::default()
    };
    let mut empty = Bench::open(args).await?;
    let (empty_bytes, empty_cpu) = empty.reopen().await?;
    figures.empty_put_rate = empty.put(puts).await?;
    empty.pool.store.close().await?;
    drop(empty);

    let mut bench = Bench::open(args).await?;
    // The segments to clean are written first, so that their records are in the oldest run.
    bench
        .put(16 * bench.pool.segment_bytes() / OBJECT_BYTES)
        .await?;
    let victims = bench.prepare_victims().await?;
    bench.fill(&mut figures).await?;
    let records = args.records as f64;
    let (open_bytes, open_cpu) = bench.reopen().await?;
    figures.open_read_bytes_per_object = open_bytes.saturating_sub(empty_bytes) as f64 / records;
    figures.open_cpu_micros_per_object =
        open_cpu.saturating_sub(empty_cpu).as_secs_f64() * 1e6 / records;

    let cold = bench.clean(victims[0], false).await?;
    figures.cleaning_ratio = cold / bench.clean(victims[1], true).await?;
    bench.look_up(&mut figures).await?;
    figures.put_rate = bench.put(puts).await?;
    check_zone_rules(bench.pool.rack())?;
    Ok(figures)
}

impl<'a> Bench<'a> {
    fn options(args: &Args) -> StoreOptions {
        (args.model.options(AllocatorName::Fill, SEED)).index_limit(args.index_limit)
    }

    async fn open(args: &'a Args) -> Result<Self> {
        let rack = args.model.format(SEED).await?;
        let zones = args.model.zones.unwrap_or(FULL_ZONES);
        let pool = SyntheticPool::open(rack, zones, zones / 8, Self::options(args)).await?;
        let objects = 0;
        Ok(Self {
            args,
            pool,
            objects,
        })
    }

    fn store(&self) -> &Store {
        &self.pool.store
    }

    /// Stops and starts the store. Returns the bytes and the CPU time that the start took.
    async fn reopen(&mut self) -> Result<(u64, Duration)> {
        // Any pool that has served has up to 2 MiB of old roots on each drive. Two starts clear them.
        for _ in 0..2 {
            self.store().close().await?;
            self.pool.reopen(Self::options(self.args)).await?;
        }
        self.store().close().await?;
        let meter = Meter::start(self.pool.rack());
        let started = cpu_time();
        let _closed = self.pool.reopen(Self::options(self.args)).await?;
        Ok((
            meter.count(|counters| counters.read_bytes),
            cpu_time() - started,
        ))
    }

    /// Puts real objects durably, and returns the bytes a second.
    async fn put(&mut self, count: u64) -> Result<f64> {
        let bar = progress::count("putting objects", count);
        let payload = Payload::repeating();
        let numbers = RefCell::new(self.objects..self.objects + count);
        let next = || numbers.borrow_mut().next();
        let job = async |_| {
            while let Some(number) = next() {
                let mut options = PutOptions::new();
                for (name, value) in attributes_of(number) {
                    options = options.attribute(name, value);
                }
                let data = payload.piece(0, 0, OBJECT_BYTES);
                self.store().put(&key_of(number), data, options).await?;
                bar.inc(1);
            }
            anyhow::Ok(())
        };
        let started = Instant::now();
        try_join_all((0..JOBS).map(job)).await?;
        self.objects += count;
        Ok((count * OBJECT_BYTES) as f64 / started.elapsed().as_secs_f64())
    }

    /// Picks the two fullest segments, and deletes a share of their objects.
    async fn prepare_victims(&mut self) -> Result<[u64; 2]> {
        let mut by_segment = std::collections::BTreeMap::<_, Vec<_>>::new();
        for number in 0..self.objects {
            let segment = self.pool.segment_of(&key_of(number)).await?;
            by_segment
                .entry(segment.context("an object is gone")?)
                .or_default()
                .push(number);
        }
        let mut segments = Vec::from_iter(by_segment);
        segments.sort_by_key(|(_, numbers)| std::cmp::Reverse(numbers.len()));
        for (_, numbers) in &segments[..2] {
            let deleted = numbers.iter().filter(|&number| number % DELETED_PARTS == 0);
            let delete = async |&number| {
                self.store()
                    .delete(&key_of(number), DeleteOptions::new())
                    .await
            };
            try_join_all(deleted.map(delete)).await?;
        }
        Ok([segments[0].0, segments[1].0])
    }

    /// Adds the records, and counts what the index writes for them.
    async fn fill(&mut self, figures: &mut Figures) -> Result<()> {
        let bar = progress::count("adding records", self.args.records);
        let per_segment = self.pool.segment_bytes() / OBJECT_BYTES;
        ensure!(per_segment > 0, "a segment must hold an object of 512 KiB");
        let meter = Meter::start(self.pool.rack());
        let first = self.objects;
        let end = first + self.args.records;
        while self.objects < end {
            let numbers = self.objects..end.min(self.objects + BATCH_RECORDS);
            self.objects = numbers.end;
            bar.inc(numbers.end - numbers.start);
            let chunks = numbers.map(|number| {
                let start = (number - first) % per_segment * OBJECT_BYTES;
                SyntheticChunk {
                    key: key_of(number),
                    attributes: attributes_of(number),
                    length: OBJECT_BYTES,
                    segment: (number - first) / per_segment,
                    extent: start..start + OBJECT_BYTES,
                }
            });
            self.pool.add(chunks.collect()).await?;
            let memory = self.pool.memory();
            figures.index_bytes =
                (figures.index_bytes).max(memory.tables + memory.directories + memory.pages);
        }
        self.pool.settle().await;
        figures.runs = self.pool.runs();
        figures.index_drive_bytes = self.store().status().await?.index_drive_bytes;
        figures.written_bytes_per_put =
            meter.count(|counters| counters.write_bytes) as f64 / self.args.records as f64;
        Ok(())
    }

    /// The seconds of the drives' time that cleaning a segment takes, for each byte that it copies.
    async fn clean(&self, segment: u64, is_cached: bool) -> Result<f64> {
        let _spinner = progress::spinner("cleaning");
        self.pool.settle().await;
        if is_cached {
            self.pool.list_segment(segment).await?;
        }
        let before = self.store().status().await?.cleaned_bytes;
        let meter = Meter::start(self.pool.rack());
        ensure!(self.pool.clean(segment).await, "a segment was not emptied");
        let seconds = meter.count(|counters| counters.busy_time.as_micros() as u64) as f64 / 1e6;
        Ok(seconds / (self.store().status().await?.cleaned_bytes - before) as f64)
    }

    /// Counts the reads of lookups and listings, once a first round has brought the directories in.
    async fn look_up(&self, figures: &mut Figures) -> Result<()> {
        let _spinner = progress::spinner("looking keys up");
        let mut rng = rng_of(SEED);
        let store = self.store();
        let reads = |counters: &SimCounters| counters.reads;
        let synthesised = self.objects - self.args.records..self.objects;
        let mut lookups = async |is_present: bool| {
            let meter = Meter::start(self.pool.rack());
            for _ in 0..LOOKUPS {
                let number = match is_present {
                    true => rng.random_range(synthesised.clone()),
                    false => rng.random_range(1 << 40..1 << 41),
                };
                match store.stat(&key_of(number)).await {
                    Err(error) if !is_present && error.kind() == ErrorKind::NotFound => {}
                    found => ensure!(is_present && found?.attributes == attributes_of(number)),
                }
            }
            Ok(meter.count(reads) as f64 / LOOKUPS as f64)
        };
        self.pool.settle().await;
        lookups(false).await?;
        figures.reads_per_absent_key = lookups(false).await?;
        figures.reads_per_present_key = lookups(true).await?;
        figures.memory_bytes_per_object =
            self.pool.memory().directories as f64 / self.args.records as f64;

        let meter = Meter::start(self.pool.rack());
        let mut keys = 0;
        for _ in 0..LISTINGS {
            let start = key_of(rng.random_range(synthesised.clone()));
            keys += store
                .list(ListOptions::new().start_after(start).limit(PAGE_KEYS))
                .await?
                .chunks
                .len();
        }
        figures.reads_per_page = meter.count(reads) as f64 * PAGE_KEYS as f64 / keys as f64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn keys_have_200_bytes_and_one_of_1000_prefixes() {
        let keys = Vec::from_iter((0..20_000).map(key_of));
        assert!(keys.iter().all(|key| key.len() == 200), "{}", keys[0].len());
        assert_eq!(
            BTreeSet::from_iter(keys.iter().map(|key| &key[..168])).len(),
            1000
        );
    }
}
