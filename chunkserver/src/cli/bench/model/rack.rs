//! A pool of modelled drives, and the media rate of the zones that it uses.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use chunkserver::device::BLOCK_BYTES;
use chunkserver::device::sim::{SimCounters, SimDrive, SimRack, SimSpec, Timing};
use chunkserver::limits::ZONES_MAX;
use chunkserver::{Store, StoreOptions};
use clap::{ValueEnum, value_parser};
use indicatif::BinaryBytes;

use crate::cli::bench::load::{flag_word, positive_size};
use crate::cli::bench::payload::Payload;
use crate::cli::bench::pool::{FULL_ZONE_BYTES, FULL_ZONES, PoolArgs};
use crate::cli::bench::row::{DriveTime, ratio};
use crate::cli::config::AllocatorName;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Kind {
    Epmr,
    Hamr,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct Model {
    /// The kind of 30 TB drive
    #[arg(long, default_value = "epmr")]
    drive: Kind,
    #[command(flatten)]
    pub pool: PoolArgs,
    /// Give each drive this many zones, along the same curve of rates [default: 111760]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=ZONES_MAX as i64))]
    pub zones: Option<u32>,
    /// Give each zone this size; rates and seek times stay as they are [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = zone_size)]
    zone_size: Option<u64>,
    /// Make finishing a zone take as long as writing the rest of it, instead of 2 ms
    #[arg(long)]
    finish_pads: bool,
    /// Deal the drives out to this many shelves, each of which is a failure domain
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    shelves: Option<u64>,
}

fn zone_size(text: &str) -> Result<u64> {
    let bytes = positive_size(text)?;
    ensure!(
        bytes.is_multiple_of(BLOCK_BYTES as u64) && bytes <= 4 << 30,
        "a zone is a multiple of 4KiB, up to 4GiB"
    );
    Ok(bytes)
}

impl Model {
    pub fn drive_name(&self) -> String {
        flag_word(self.drive)
    }

    pub fn zone_bytes(&self) -> u64 {
        self.zone_size.unwrap_or(FULL_ZONE_BYTES)
    }

    fn is_full_size(&self) -> bool {
        self.zones.unwrap_or(FULL_ZONES) == FULL_ZONES && self.zone_bytes() == FULL_ZONE_BYTES
    }

    pub fn spec(&self) -> SimSpec {
        let layout = if self.is_full_size() {
            SimSpec::smr_30tb()
        } else {
            SimSpec::new(self.zones.unwrap_or(FULL_ZONES), self.zone_bytes()).open_zones_max(128)
        };
        let layout = layout.finish_pads(self.finish_pads);
        layout.deduplicate(true).timing(match self.drive {
            Kind::Epmr => Timing::Epmr,
            Kind::Hamr => Timing::Hamr,
        })
    }

    /// Formats a rack of new drives.
    pub async fn format(&self, seed: u64) -> Result<SimRack> {
        let rack = SimRack::new(seed);
        let mut options = self.pool.format_options()?.seed(seed);
        for number in 0..self.pool.drives {
            let name = format!("drive{number}");
            if let Some(shelves) = self.shelves {
                options = options.domain(&name, format!("shelf{}", number % shelves));
            }
            rack.add(name, self.spec());
        }
        Store::format(rack.clone(), options).await?;
        Ok(rack)
    }

    pub fn options(&self, allocator: AllocatorName, seed: u64) -> StoreOptions {
        self.pool.options(allocator).seed(seed)
    }

    pub fn subject(&self) -> String {
        let pool = &self.pool;
        format!(
            "{} modelled {} drives at {}+{}",
            pool.drives,
            self.drive_name(),
            pool.data_shards(),
            pool.parity_shards()
        )
    }

    /// What a reader of the figures must know about the model.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = vec![
            "Modelled, not measured on hardware: the real store runs on a drive model in virtual \
             time, where CPU time does not count."
                .into(),
            format!(
                "The payload is random bytes that repeat every {} bytes, and the drives deduplicate it \
                 to fit in memory. Every byte is timed; headers, parity and metadata are real.",
                Payload::repeating().turn_bytes()
            ),
        ];
        if !self.is_full_size() {
            notes.push(format!(
                "The drives are not full size: {} zones of {}, with the same rates and seek times.",
                self.zones.unwrap_or(FULL_ZONES),
                BinaryBytes(self.zone_bytes())
            ));
        }
        if self.finish_pads {
            notes.push("Finishing a zone takes as long as writing the rest of it.".into());
        }
        if let Some(shelves) = self.shelves {
            notes.push(format!("Shelves, each a failure domain: {shelves}."));
        }
        notes
    }
}

/// A figure from a run that broke a zone rule is worth nothing.
pub fn check_zone_rules(rack: &SimRack) -> Result<()> {
    match rack.violations().first() {
        Some(first) => bail!("a modelled drive rejected a request: {first}"),
        None => Ok(()),
    }
}

/// Counts what drives do from the moment that it is made.
pub struct Meter(Vec<(SimDrive, SimCounters)>);

impl Meter {
    pub fn start(rack: &SimRack) -> Self {
        let start = |drive: &SimDrive| (drive.clone(), drive.counters());
        Self(rack.drives().iter().map(start).collect())
    }

    pub fn count(&self, counter: fn(&SimCounters) -> u64) -> u64 {
        let each = self.0.iter();
        each.map(|(drive, start)| counter(&drive.counters()) - counter(start))
            .sum()
    }

    /// What the drives have done with the time `elapsed`.
    pub fn drive_time(&self, elapsed: Duration) -> DriveTime {
        let seconds = elapsed.as_secs_f64() * self.0.len() as f64;
        let share = |nanos: fn(&SimCounters) -> u64| ratio(self.count(nanos) as f64 / 1e9, seconds);
        let busy = share(|counters| counters.busy_time.as_nanos() as u64);
        let reading = share(|counters| counters.read_media_time.as_nanos() as u64);
        let writing = share(|counters| counters.write_media_time.as_nanos() as u64);
        DriveTime {
            reading,
            writing,
            seeking_and_flushing: busy - reading - writing,
            idle: 1.0 - busy,
        }
    }

    /// The energy that all drives have used, if `elapsed` has passed.
    pub fn joules(&self, elapsed: Duration) -> f64 {
        let each = self
            .0
            .iter()
            .map(|(drive, start)| drive.counters().joules_since(start, elapsed));
        each.sum()
    }

    /// One drive's media rate in the zones that were read, in bytes a second.
    pub fn read_rate(&self) -> f64 {
        let seconds = self.count(|c| c.read_media_time.as_nanos() as u64) as f64 / 1e9;
        ratio(self.count(|c| c.read_bytes) as f64, seconds)
    }

    /// The same for the zones that were written.
    pub fn write_rate(&self) -> f64 {
        let seconds = self.count(|c| c.write_media_time.as_nanos() as u64) as f64 / 1e9;
        ratio(self.count(|c| c.write_bytes) as f64, seconds)
    }
}
