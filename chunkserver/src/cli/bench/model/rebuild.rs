//! `bench rebuild`: how fast an idle pool of modelled drives makes up for a lost one.

use anyhow::{Context, Result, ensure};
use chunkserver::alloc::{
    self, Buffer, Placement, SegmentRequest, ZoneAddress, ZoneRequest, pick_zones,
};
use chunkserver::device::sim::SimRack;
use chunkserver::{DriveId, Fill, FormatOptions, Health, Store, ZoneUse};
use clap::value_parser;
use futures::{TryStreamExt, stream};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use serde::Serialize;
use tokio::time::Instant;

use super::in_virtual_time;
use super::rack::{Meter, Model, check_zone_rules};
use crate::cli::bench::chunks::{Chunk, OwnChunks, Place, Writer};
use crate::cli::bench::payload::Payload;
use crate::cli::bench::printing::print_figures;
use crate::cli::bench::row::ratio;
use crate::cli::config::AllocatorName;
use crate::cli::output::Format;
use crate::cli::{progress, units};

const LOST: DriveId = 0;
const SPARE: &str = "spare";
const CHUNK_BYTES: u64 = 64 << 20;
const CHUNKS_VERIFIED: usize = 16;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The zones of data on the drive that is lost
    #[arg(long, default_value_t = 200, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..=10_000))]
    lost_zones: u64,
    /// Instead fill this share of the whole pool with chunks; keep --zones small
    #[arg(long, value_name = "PERCENT", requires = "zones")]
    #[arg(conflicts_with = "lost_zones")]
    #[arg(value_parser = value_parser!(u64).range(1..100))]
    fill_percent: Option<u64>,
    /// Then age the pool, with as many random overwrites as this share of its chunks
    #[arg(long, default_value_t = 0, value_name = "PERCENT")]
    #[arg(requires = "fill_percent", value_parser = value_parser!(u64).range(..=10_000))]
    overwrite_percent: u64,
    /// Decides the members of segments
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    model: Model,
}

#[derive(Serialize)]
struct Figures {
    modelled: bool,
    drives: u64,
    lost_zones: u64,
    lost_bytes: u64,
    seconds: f64,
    mb_per_s: f64,
    /// Of one drive, in the slower of the zones read and the zones written.
    media_mb_per_s: f64,
    efficiency: f64,
    read_bytes: u64,
    write_bytes: u64,
    seeks: u64,
}

pub fn run(args: Args) -> Result<()> {
    let figures = in_virtual_time(measure(&args))?;
    let mut notes = args.model.notes();
    notes.push(if args.model.pool.drives == args.model.pool.width() {
        "The idle pool rebuilds onto a replacement.".into()
    } else {
        "The idle pool rebuilds onto its other drives.".into()
    });
    notes.push(match args.fill_percent {
        Some(percent) => format!(
            "It was filled to {percent}% of its capacity, and then had random overwrites of {}% \
             of that.",
            args.overwrite_percent
        ),
        None => "Only the segments that have a member on the lost drive were written; their \
                 other members were picked as usual."
            .into(),
    });
    let text = format!(
        "{} lost zones ({}) protected again in {:.1} s: {:.1} MB/s, {:.2} times one drive's \
         media rate of {:.1} MB/s. The drives read {}, wrote {} and made {} seeks.",
        figures.lost_zones,
        units::size(figures.lost_bytes),
        figures.seconds,
        figures.mb_per_s,
        figures.efficiency,
        figures.media_mb_per_s,
        units::size(figures.read_bytes),
        units::size(figures.write_bytes),
        figures.seeks,
    );
    let title = format!("Rebuild on {}", args.model.subject());
    print_figures(args.format, &title, &notes, &figures, &text)
}

async fn measure(args: &Args) -> Result<Figures> {
    let rack = args.model.format(args.seed).await?;
    let written = match args.fill_percent {
        Some(percent) => fill_and_age(args, &rack, percent).await?,
        None => load(args, &rack).await?,
    };
    let options = args.model.options(AllocatorName::Fill, args.seed);
    let store = Store::open(rack.clone(), options).await?;
    let (name, lost_zones, lost_bytes) = data_on_lost_drive(&store, &rack).await?;
    let replace = args.model.pool.drives == args.model.pool.width();
    if replace {
        rack.add(SPARE, args.model.spec());
        Store::format_spare(rack.only([SPARE]), FormatOptions::new().seed(!args.seed)).await?;
    }

    let _spinner = progress::spinner("rebuilding");
    rack.drive(&name).vanish();
    let meter = Meter::start(&rack);
    let started = Instant::now();
    store.fail_drive(LOST).await?;
    if replace {
        store.replace_drive(LOST, SPARE).await?;
    }
    store.wait_for_rebuild().await?;
    let seconds = started.elapsed().as_secs_f64();
    let mb_per_s = ratio(lost_bytes as f64 / 1e6, seconds);
    let media_mb_per_s = meter.read_rate().min(meter.write_rate()) / 1e6;
    let figures = Figures {
        modelled: true,
        drives: args.model.pool.drives,
        lost_zones,
        lost_bytes,
        seconds,
        mb_per_s,
        media_mb_per_s,
        efficiency: ratio(mb_per_s, media_mb_per_s),
        read_bytes: meter.count(|counters| counters.read_bytes),
        write_bytes: meter.count(|counters| counters.write_bytes),
        seeks: meter.count(|counters| counters.seeks),
    };
    verify(store, &rack, written).await?;
    Ok(figures)
}

/// Writes enough chunks to fill the zones that will be lost, and returns how many.
async fn load(args: &Args, rack: &SimRack) -> Result<u64> {
    let options = args.model.options(AllocatorName::Fill, args.seed);
    let store = Store::open(rack.clone(), options.allocator(OnLostDrive::default())).await?;
    let chunks = OwnChunks::new(store.clone(), "bench/", Payload::repeating());
    let segment_bytes = args.model.zone_bytes() * args.model.pool.data_shards();
    let chunk_bytes = CHUNK_BYTES.min(segment_bytes / 4);
    let bar = progress::count("loading", args.lost_zones);
    for segment in 1..=args.lost_zones {
        // Headers take 0.4% of a zone.
        let bytes = segment * (segment_bytes - segment_bytes / 250);
        let count = bytes / chunk_bytes - chunks.named();
        chunks.put_many(count, chunk_bytes, 4).await?;
        // Only a checkpoint offers the allocator more of the one drive that it insists on.
        store.checkpoint().await?;
        bar.inc(1);
    }
    store.close().await?;
    Ok(chunks.named())
}

/// Fills a share of the pool with 24 chunks a segment, and overwrites some. Returns how many there are.
async fn fill_and_age(args: &Args, rack: &SimRack, percent: u64) -> Result<u64> {
    let _spinner = progress::spinner("filling the pool");
    let options = args.model.options(AllocatorName::Fill, args.seed);
    let store = Store::open(rack.clone(), options).await?;
    let chunks = OwnChunks::new(store.clone(), "bench/", Payload::repeating());
    let chunk_bytes = args.model.zone_bytes() / 4;
    let jobs = args.model.pool.drives as usize;
    let count = (store.status().await?.capacity_bytes / 100 * percent / chunk_bytes).max(1);
    chunks.put_many(count, chunk_bytes, jobs).await?;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(args.seed);
    let ids = (0..count * args.overwrite_percent / 100).map(|_| Ok(random.random_range(0..count)));
    let overwrite = |id| {
        let chunk = Chunk { id, seed: id };
        chunks.write(chunk, Place::Whole, chunk_bytes, Writer::FASTEST)
    };
    stream::iter(ids)
        .try_for_each_concurrent(jobs, overwrite)
        .await?;
    store.close().await?;
    Ok(count)
}

/// The name of the drive that will be lost, its zones of chunk data, and their bytes.
async fn data_on_lost_drive(store: &Store, rack: &SimRack) -> Result<(String, u64, u64)> {
    let mut drives = store.status().await?.drives.into_iter();
    let drive = drives.find(|drive| drive.id == LOST);
    let name = drive.context("the pool has no drive 0")?.path;
    let uses = store.zone_map(LOST).await?;
    let mut zones = rack.drive(&name).used_zones();
    zones.retain(|&(zone, _)| matches!(uses[zone as usize], ZoneUse::Data { .. } | ZoneUse::Open));
    let bytes = zones.iter().map(|&(_, bytes)| bytes).sum();
    Ok((name, zones.len() as u64, bytes))
}

/// Shows that the rebuild was real: the chunks outlive m more drives.
async fn verify(store: Store, rack: &SimRack, written: u64) -> Result<()> {
    let status = store.status().await?;
    ensure!(
        status.health == Health::Ok,
        "the pool is {:?} after its rebuild",
        status.health
    );
    for drive in &status.drives[..status.parity_shards] {
        rack.drive(&drive.path).vanish();
    }
    let chunks = OwnChunks::new(store, "bench/", Payload::repeating());
    let found = chunks.verify_some(CHUNKS_VERIFIED).await? as u64;
    ensure!(found == written, "{found} of {written} chunks are left");
    check_zone_rules(rack)
}

/// Fill, one segment at a time, each with a member on the drive that will be lost. In a pool of
/// 102 drives that saves writing the twelve times as much that its rebuild would never touch.
#[derive(Default)]
struct OnLostDrive(Fill);

impl alloc::Allocator for OnLostDrive {
    fn name(&self) -> &str {
        "on-lost-drive"
    }

    fn choose_zones(&mut self, request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
        let mut zones = pick_zones(request);
        let mut candidates = request.candidates.iter();
        if let Some(lost) = candidates.find(|candidate| candidate.drive == LOST)
            && zones.iter().all(|zone| zone.drive != LOST)
        {
            let member = request.seed as usize % zones.len();
            zones[member] = ZoneAddress {
                drive: LOST,
                zone: lost.offered_zones[0],
            };
        }
        zones
    }

    fn choose_segment(&mut self, _: &SegmentRequest<'_>) -> Placement {
        Placement::Segment(0)
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        self.0.write_now(buffer)
    }
}
