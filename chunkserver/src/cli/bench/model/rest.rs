//! `bench rest`: how much of the time the drives of an idle pool spend in standby.

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use serde::Serialize;
use tokio::time::sleep;

use super::filled::Filling;
use super::in_virtual_time;
use super::rack::Meter;
use crate::cli::bench::printing::print_figures;
use crate::cli::bench::row::ratio;
use crate::cli::output::Format;

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// How long the pool is left idle
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    hours: u32,
    /// The store's standby_after, or 0 for never
    #[arg(long, default_value_t = 10, value_name = "N")]
    standby_minutes: u32,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filling: Filling,
}

#[derive(Serialize)]
struct Figures {
    modelled: bool,
    drives: u64,
    hours: u32,
    /// Of the time in which the drives did not read for the scrub.
    standby_share: f64,
    /// Of the mean drive.
    starts_per_day: f64,
    watts: f64,
    scrubbed_bytes: u64,
}

pub fn run(args: Args) -> Result<()> {
    let figures = in_virtual_time(measure(&args))?;
    let text = format!(
        "In {} idle hours, less the scrub's reading, the drives were in standby for {:.1}% of the \
         time. Each started {:.1} times a day, and drew {:.2} W.",
        figures.hours,
        100.0 * figures.standby_share,
        figures.starts_per_day,
        figures.watts,
    );
    let title = format!("Rest of {}", args.filling.model.subject());
    print_figures(args.format, &title, &args.filling.notes(), &figures, &text)
}

async fn measure(args: &Args) -> Result<Figures> {
    let delay = Some(MINUTE * args.standby_minutes).filter(|delay| !delay.is_zero());
    let pool = args
        .filling
        .run(|options| options.standby_after(delay))
        .await?;
    let meter = Meter::start(&pool.rack);
    let minutes = 60 * args.hours;
    // A monitor asks for the status meanwhile.
    for _ in 0..minutes {
        sleep(MINUTE).await;
        pool.store.status().await?;
    }

    let drives = args.filling.model.pool.drives;
    let elapsed = MINUTE * minutes;
    let drive_seconds = elapsed.as_secs_f64() * drives as f64;
    let standby = meter.count(|counters| counters.standby_time.as_millis() as u64);
    let reading = meter.count(|counters| counters.read_media_time.as_millis() as u64);
    let figures = Figures {
        modelled: true,
        drives,
        hours: args.hours,
        standby_share: ratio(standby as f64 / 1e3, drive_seconds - reading as f64 / 1e3),
        starts_per_day: ratio(
            meter.count(|counters| counters.starts) as f64,
            drive_seconds / 86_400.0,
        ),
        watts: ratio(meter.joules(elapsed), drive_seconds),
        scrubbed_bytes: meter.count(|counters| counters.read_bytes),
    };
    pool.verify().await?;
    Ok(figures)
}
