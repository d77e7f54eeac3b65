//! `bench restart`: the drive time of opening a pool that crashed just before a checkpoint.

use anyhow::{Result, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::{PutOptions, Store};
use clap::value_parser;
use serde::Serialize;
use tokio::time::Instant;

use super::in_virtual_time;
use super::rack::{Meter, Model, check_zone_rules};
use crate::cli::bench::chunks::OwnChunks;
use crate::cli::bench::payload::Payload;
use crate::cli::bench::printing::print_figures;
use crate::cli::bench::row::checkpoints_written;
use crate::cli::config::AllocatorName;
use crate::cli::output::Format;
use crate::cli::{progress, units};

const CHUNK_BYTES: u64 = 64 << 20;
const CHUNKS_VERIFIED: usize = 8;
const SEED: u64 = 1;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The chunks in the synthesised index
    #[arg(long, default_value_t = 2_500_000, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..=100_000_000))]
    chunks: u64,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    model: Model,
}

/// A pool that has crashed.
struct Crashed {
    rack: SimRack,
    chunks: u64,
    interval_bytes: u64,
    replayed_bytes: u64,
}

#[derive(Serialize)]
struct Figures {
    modelled: bool,
    chunks: u64,
    index_bytes: u64,
    /// Chunk bytes from the end of one checkpoint to the end of the next.
    interval_bytes: u64,
    /// Chunk bytes from the end of the last checkpoint to the crash.
    replayed_bytes: u64,
    seconds: f64,
    read_bytes: u64,
    write_bytes: u64,
    seeks: u64,
}

pub fn run(args: Args) -> Result<()> {
    let crashed = in_virtual_time(run_up_to_a_checkpoint(&args))?;
    crashed.rack.power_loss();
    let figures = in_virtual_time(reopen(&args, crashed))?;
    let mut notes = args.model.notes();
    notes.push("The index is synthesised from chunks of 16 bytes with keys of 22.".into());
    let text = format!(
        "{} chunks, and {} written since the last checkpoint (one comes every {}): opened in \
         {:.1} s of drive time. The drives read {}, wrote {} and made {} seeks.",
        figures.chunks,
        units::size(figures.replayed_bytes),
        units::size(figures.interval_bytes),
        figures.seconds,
        units::size(figures.read_bytes),
        units::size(figures.write_bytes),
        figures.seeks,
    );
    let title = format!("Restart after a crash on {}", args.model.subject());
    print_figures(args.format, &title, &notes, &figures, &text)
}

async fn run_up_to_a_checkpoint(args: &Args) -> Result<Crashed> {
    let rack = args.model.format(SEED).await?;
    let store = Store::open(rack.clone(), args.model.options(AllocatorName::Fill, SEED)).await?;
    synthesise_index(&store, args.chunks).await?;

    // One interval to learn its length, then others until one stops short of its checkpoint.
    let chunks = OwnChunks::new(store.clone(), "bench/", Payload::repeating());
    let interval = write_until_checkpoint(&chunks, u64::MAX).await?;
    let mut limit = interval;
    let replayed = loop {
        limit = limit.saturating_sub(limit.div_ceil(50));
        store.checkpoint().await?;
        let before = checkpoints_written(&store.status().await?);
        let written = write_until_checkpoint(&chunks, limit).await?;
        if checkpoints_written(&store.status().await?) == before {
            break written;
        }
        limit = written;
    };
    Ok(Crashed {
        rack,
        chunks: args.chunks + chunks.named(),
        interval_bytes: interval * CHUNK_BYTES,
        replayed_bytes: replayed * CHUNK_BYTES,
    })
}

async fn synthesise_index(store: &Store, chunks: u64) -> Result<()> {
    let bar = progress::count("synthesising the index", chunks);
    let payload = Payload::repeating();
    for number in 0..chunks {
        // Scattered like hashes, which share no long prefixes.
        let key = format!("index/{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let options = PutOptions::new().buffered(true);
        let data = payload.piece(number, 0, 16);
        store.put(&key, data, options).await?;
        bar.inc(1);
    }
    store.flush(None).await?;
    Ok(store.checkpoint().await?)
}

/// Writes up to `limit` chunks, or until the store has written a checkpoint. Returns how many.
/// Each is flushed, so that no buffer blurs the count.
async fn write_until_checkpoint(chunks: &OwnChunks<Store>, limit: u64) -> Result<u64> {
    let bar = progress::bytes("writing up to a checkpoint", None);
    let store = &chunks.target;
    let before = checkpoints_written(&store.status().await?);
    let mut written = 0;
    while written < limit && checkpoints_written(&store.status().await?) == before {
        chunks.put_many(1, CHUNK_BYTES, 1).await?;
        store.flush(None).await?;
        bar.inc(CHUNK_BYTES);
        written += 1;
    }
    Ok(written)
}

async fn reopen(args: &Args, crashed: Crashed) -> Result<Figures> {
    let _spinner = progress::spinner("opening");
    let rack = crashed.rack;
    let meter = Meter::start(&rack);
    let started = Instant::now();
    let options = args.model.options(AllocatorName::Fill, SEED + 1);
    let store = Store::open(rack.clone(), options).await?;
    let seconds = started.elapsed().as_secs_f64();
    let status = store.status().await?;
    let figures = Figures {
        modelled: true,
        chunks: status.chunks,
        index_bytes: status.index_bytes,
        interval_bytes: crashed.interval_bytes,
        replayed_bytes: crashed.replayed_bytes,
        seconds,
        read_bytes: meter.count(|counters| counters.read_bytes),
        write_bytes: meter.count(|counters| counters.write_bytes),
        seeks: meter.count(|counters| counters.seeks),
    };
    ensure!(
        status.chunks == crashed.chunks,
        "{} of {} flushed chunks are left",
        status.chunks,
        crashed.chunks
    );
    let chunks = OwnChunks::new(store, "bench/", Payload::repeating());
    chunks.verify_some(CHUNKS_VERIFIED).await?;
    check_zone_rules(&rack)?;
    Ok(figures)
}
