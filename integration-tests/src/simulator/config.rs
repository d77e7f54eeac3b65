//! What a seed decides before the run starts.

use std::time::Duration;

use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{Fill, Spread, StoreOptions};

use super::dice::Dice;

const KIB: usize = 1024;
pub(super) const IO_TIMEOUT: Duration = Duration::from_secs(2);
/// Shorter than a quiet spell.
const STANDBY_TIMER: Duration = Duration::from_secs(65);
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// No run comes near this `index_limit`. The default would depend on the machine.
pub(super) const AMPLE_INDEX_BYTES: u64 = 1 << 30;
/// Each request costs so much with these codes that few seeds have one, and with fewer calls.
const LONG_CODES: [(usize, usize); 5] = [(8, 3), (10, 4), (12, 2), (17, 3), (20, 4)];

#[derive(Debug)]
pub(super) struct Config {
    pub data_shards: usize,
    pub parity_shards: usize,
    /// The code that the operator changes to, and back from, now and then.
    pub other_code: Option<(usize, usize)>,
    pub drives: usize,
    /// The failure domains that the drives are dealt to in turn, or 0.
    pub shelves: usize,
    /// It is left to its default if the code changes.
    pub min_write_shards: Option<usize>,
    pub zones: u32,
    pub zone_bytes: usize,
    pub shard_bytes_max: usize,
    pub active_zones_max: Option<u32>,
    pub timing: Timing,
    pub rotational: bool,
    pub tears_sectors: bool,
    /// The pool has the segments for a cleaner's reserve above its least, and chunks to match.
    pub is_deep: bool,
    pub clients: usize,
    /// How much of the pool's capacity the clients would like to hold.
    pub fill: f64,
    /// About how many calls they make in the run.
    pub calls: usize,
    /// One key in this many is 1 KiB long. Many such keys make a checkpoint of several stripes.
    pub long_key_spacing: usize,
    pub lives: usize,
    /// How many edits there are to a hundred other changes.
    pub edit_weight: usize,
    /// How many of the puts are as long as the chunk that they replace.
    pub same_length_share: f64,
    /// Whether some lives have an `index_limit` that puts the index on the drives.
    pub limits_index: bool,
    pub clock_jumps: bool,
    /// Whether the store stops idle drives, and whether they stop by themselves.
    pub stops_drives: bool,
    pub has_standby_timers: bool,
    /// Whether the later lives have more faults than the store promises to survive.
    pub reckless: bool,
}

impl Config {
    pub fn draw(dice: &Dice) -> Self {
        let (zone_kib, shard_kib) = match dice.below(150) {
            0 => (512, 128),
            1 => (256, 32),
            2..6 => (128, 96),
            6..14 => (128, 16),
            _ => (64, dice.pick(&[8, 16, 16])),
        };
        let codes = [
            (2, 1),
            (3, 2),
            (3, 2),
            (3, 1),
            (2, 1),
            (3, 2),
            (4, 2),
            (4, 3),
            (6, 2),
            (6, 2),
        ];
        // A wide pool has the drives for several of the cleaner's lanes, and the calls to fill them.
        let is_wide = zone_kib == 64 && dice.chance(0.06);
        let is_deep = is_wide && dice.chance(0.04);
        let has_long_code = zone_kib == 64 && !is_wide && dice.chance(0.02);
        let (k, m) = dice.pick(if is_deep {
            &codes[..1]
        } else if has_long_code {
            &LONG_CODES
        } else if shard_kib > 16 || is_wide {
            &codes[..3]
        } else {
            &codes
        });
        let converts =
            zone_kib == 64 && !is_deep && dice.chance(if has_long_code { 0.5 } else { 0.2 });
        let other_code = converts
            .then(|| dice.pick(&codes))
            .filter(|&other| other != (k, m));
        // Half of the pools grow into their long code.
        let ((k, m), other_code) = match other_code {
            Some(other) if dice.chance(0.5) => (other, Some((k, m))),
            _ => ((k, m), other_code),
        };
        let needed = usize::div_ceil(k + m, m);
        let shelves = dice.pick(&[0, 0, 0, 0, 0, needed - 1, needed, needed, needed + 1]);
        let drives = if is_deep {
            40
        } else if is_wide {
            (k + m) * dice.pick(&[2, 2, 3]) + dice.below(2)
        } else if zone_kib == 64 && !has_long_code && dice.chance(0.02) {
            20 + dice.below(21)
        } else if shelves >= needed && dice.chance(0.5) {
            shelves * (m + 1)
        } else {
            k + m + dice.pick(&[0, 0, 0, 0, 1, 1, 2, 4])
        };
        let random = |max_ms| Timing::Random {
            min: Duration::ZERO,
            max: Duration::from_millis(max_ms),
        };
        Self {
            data_shards: k,
            parity_shards: m,
            other_code,
            drives: drives.max(other_code.map_or(0, |(k, m)| k + m + dice.below(3))),
            shelves,
            is_deep,
            tears_sectors: dice.chance(0.1),
            min_write_shards: other_code
                .is_none()
                .then(|| k + dice.pick(&[0, 1, 1, 1, 1, m])),
            zones: if is_deep {
                50
            } else {
                dice.pick(&[24, 24, 26, 32])
            },
            zone_bytes: zone_kib * KIB,
            shard_bytes_max: shard_kib * KIB,
            active_zones_max: dice.pick(&[None, Some(6), Some(7), Some(14)]),
            timing: dice.pick(&[Timing::Instant, random(3), random(20), Timing::Epmr]),
            rotational: dice.chance(0.5),
            clients: dice.pick(&[1, 2, 4, 4, 8, 16]),
            fill: dice.pick(&[0.2, 0.5, 0.8, 0.8, 1.0, 1.5]),
            calls: if has_long_code {
                80
            } else if is_wide && !is_deep {
                600
            } else {
                200
            },
            long_key_spacing: dice.pick(&[16, 16, 16, 1]),
            lives: 2 + dice.below(4),
            reckless: dice.chance(0.08),
            edit_weight: dice.pick(&[0, 30, 30, 150]),
            same_length_share: dice.pick(&[0.0, 0.1, 0.1, 0.8]),
            limits_index: dice.chance(0.5),
            clock_jumps: dice.chance(0.3),
            stops_drives: dice.chance(0.2),
            has_standby_timers: dice.chance(0.1),
        }
    }

    /// The codes that the pool may have.
    pub fn codes(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        [(self.data_shards, self.parity_shards)]
            .into_iter()
            .chain(self.other_code)
    }

    /// How much longer a call may take because drives rest: the index, the log and a root may each
    /// wait for a spin-up.
    pub fn waking_time(&self) -> Duration {
        u32::from(self.stops_drives || self.has_standby_timers) * Duration::from_secs(90)
    }

    /// The least parity that any data may have.
    pub fn parity_min(&self) -> usize {
        self.codes().map(|(_, m)| m).fold(usize::MAX, usize::min)
    }

    /// How many members a stripe can lose while it is written, whatever its code.
    pub fn spare_shards(&self) -> usize {
        match self.min_write_shards {
            Some(shards) => self.data_shards + self.parity_shards - shards,
            None => self.parity_min() - 1,
        }
    }

    /// The drives of one pool differ a little.
    pub fn spec(&self, dice: &Dice) -> SimSpec {
        let conventional = dice.pick(&[0, 0, 0, 2]);
        let zones = self.zones + conventional + dice.pick(&[0, 0, 0, 5]);
        let mut spec = SimSpec::new(zones, self.zone_bytes as u64)
            .conventional_zones(conventional)
            .rotational(self.rotational)
            .forgets_pointers(dice.chance(0.25))
            .tears_sectors(self.tears_sectors)
            .standby_timer((self.has_standby_timers && self.rotational).then_some(STANDBY_TIMER))
            .timing(self.timing);
        if dice.chance(0.15) {
            spec = spec.last_zone_bytes(self.zone_bytes as u64 / 2);
        }
        match self.active_zones_max {
            Some(zones) => spec.active_zones_max(zones),
            None => spec,
        }
    }

    /// Every life has its own options.
    pub fn options(&self, dice: &Dice) -> StoreOptions {
        let shard_bytes = self.shard_bytes_max / dice.pick(&[1, 1, 1, 2]);
        let shards = self.codes().map(|(k, m)| k + m).fold(0, usize::max);
        let stripe_bytes = shards * (shard_bytes + 4096);
        let budget = stripe_bytes * dice.pick(&[32, 48, 256]) * (self.drives / shards);
        let checkpoint_interval = shards * self.zone_bytes * dice.pick(&[1, 4, 1000]);
        let commit_ms = dice.pick(&[1, 20, 500]);
        let grace_seconds = dice.pick(&[1, 600]);
        let scrub_seconds = dice.pick(&[None, None, None, Some(120)]);
        let defragment_ms = dice.pick(&[50, 2000, 300_000]);
        let spread = dice.chance(0.4);
        let standby_seconds = self.stops_drives.then(|| dice.pick(&[1, 10]));
        tracing::info!(
            shard_bytes,
            budget,
            checkpoint_interval,
            commit_ms,
            grace_seconds,
            scrub_seconds,
            defragment_ms,
            spread,
            standby_seconds
        );
        let options = StoreOptions::new()
            .seed(dice.seed())
            .shard_bytes(shard_bytes)
            .standby_after(standby_seconds.map(Duration::from_secs))
            .memory_budget(budget as u64)
            .index_limit(AMPLE_INDEX_BYTES)
            .checkpoint_interval(checkpoint_interval as u64)
            .commit_interval(Duration::from_millis(commit_ms))
            .io_timeout(IO_TIMEOUT)
            .stall_timeout(STALL_TIMEOUT)
            .rebuild_grace(Duration::from_secs(grace_seconds))
            .defragment_after(Some(Duration::from_millis(defragment_ms)))
            .scrub_interval(scrub_seconds.map(Duration::from_secs));
        let options = self
            .min_write_shards
            .into_iter()
            .fold(options, StoreOptions::min_write_shards);
        if spread {
            options.allocator(Spread::default())
        } else {
            options.allocator(Fill::default())
        }
    }
}
