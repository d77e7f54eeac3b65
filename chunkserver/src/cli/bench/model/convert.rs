//! `bench convert`: how fast an idle pool of modelled drives takes on another code.

use anyhow::Result;
use chunkserver::OnLoss;
use serde::Serialize;
use tokio::time::Instant;

use super::filled::Filling;
use super::in_virtual_time;
use super::rack::Meter;
use crate::cli::bench::printing::print_figures;
use crate::cli::bench::row::{DriveTime, ratio};
use crate::cli::output::Format;
use crate::cli::{progress, units};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The data shards of the new code
    #[arg(long, default_value_t = 20, value_name = "K")]
    to_data: u8,
    /// Its parity shards
    #[arg(long, default_value_t = 4, value_name = "M")]
    to_parity: u8,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filling: Filling,
}

#[derive(Serialize)]
struct Figures {
    modelled: bool,
    drives: u64,
    live_bytes: u64,
    seconds: f64,
    mb_per_s: f64,
    /// If all drives did nothing but read the data once, and write it with its new parity.
    ideal_mb_per_s: f64,
    share_of_ideal: f64,
    drive_time: DriveTime,
    read_bytes: u64,
    write_bytes: u64,
    seeks: u64,
}

pub fn run(args: Args) -> Result<()> {
    let figures = in_virtual_time(measure(&args))?;
    let text = format!(
        "{} converted to {}+{} in {:.1} s: {:.0} MB/s, {:.1}% of the {:.0} MB/s that reading and \
         writing it once allows. The drives read {}, wrote {} and made {} seeks.",
        units::size(figures.live_bytes),
        args.to_data,
        args.to_parity,
        figures.seconds,
        figures.mb_per_s,
        100.0 * figures.share_of_ideal,
        figures.ideal_mb_per_s,
        units::size(figures.read_bytes),
        units::size(figures.write_bytes),
        figures.seeks,
    );
    let title = format!("Conversion of {}", args.filling.model.subject());
    print_figures(args.format, &title, &args.filling.notes(), &figures, &text)
}

async fn measure(args: &Args) -> Result<Figures> {
    let pool = args.filling.run(|options| options).await?;
    let k = usize::from(args.to_data);
    let m = usize::from(args.to_parity);
    let _spinner = progress::spinner("converting");
    let meter = Meter::start(&pool.rack);
    let started = Instant::now();
    pool.store.set_code(k, m, OnLoss::Refuse).await?;
    pool.store.wait_for_conversion().await?;
    let seconds = started.elapsed().as_secs_f64();

    let live_bytes = pool.store.status().await?.live_bytes;
    let drives = args.filling.model.pool.drives;
    let seconds_per_byte =
        ratio(1.0, meter.read_rate()) + ratio((k + m) as f64 / k as f64, meter.write_rate());
    let mb_per_s = ratio(live_bytes as f64 / 1e6, seconds);
    let ideal_mb_per_s = ratio(drives as f64 / 1e6, seconds_per_byte);
    let figures = Figures {
        modelled: true,
        drives,
        live_bytes,
        seconds,
        mb_per_s,
        ideal_mb_per_s,
        share_of_ideal: ratio(mb_per_s, ideal_mb_per_s),
        drive_time: meter.drive_time(started.elapsed()),
        read_bytes: meter.count(|counters| counters.read_bytes),
        write_bytes: meter.count(|counters| counters.write_bytes),
        seeks: meter.count(|counters| counters.seeks),
    };
    pool.rack.drives()[..m]
        .iter()
        .for_each(|drive| drive.vanish());
    pool.verify().await?;
    Ok(figures)
}
