//! The fixed properties of a simulated drive.

use std::time::Duration;

use crate::device::BLOCK_BYTES;

/// Describes a simulated drive. Zones cost memory only once they are written.
#[derive(Clone, Debug)]
pub struct SimSpec {
    pub(super) zones: u32,
    pub(super) zone_bytes: u64,
    pub(super) last_zone_bytes: u64,
    pub(super) conventional_zones: u32,
    pub(super) active_zones_max: Option<u32>,
    pub(super) closes_zones: bool,
    pub(super) finish_pads: bool,
    pub(super) rotational: bool,
    pub(super) forgets_pointers: bool,
    pub(super) tears_sectors: bool,
    pub(super) standby_timer: Option<Duration>,
    pub(super) deduplicate: bool,
    pub(super) timing: Timing,
    pub(super) media_rate_divisor: u32,
}

impl SimSpec {
    /// A drive of equal sequential zones with no zone limit, whose requests take no time.
    ///
    /// # Panics
    /// Unless there is a zone, and `zone_bytes` is a positive multiple of [`BLOCK_BYTES`].
    pub fn new(zones: u32, zone_bytes: u64) -> Self {
        assert!(zones > 0, "a drive needs a zone");
        assert_whole_blocks(zone_bytes);
        Self {
            zones,
            zone_bytes,
            last_zone_bytes: zone_bytes,
            conventional_zones: 0,
            active_zones_max: None,
            closes_zones: false,
            finish_pads: false,
            rotational: false,
            forgets_pointers: false,
            tears_sectors: false,
            standby_timer: None,
            deduplicate: false,
            timing: Timing::Instant,
            media_rate_divisor: 1,
        }
    }

    /// The layout of a 30 TB SMR drive: 111,760 zones of 256 MiB, of which the first 1,118 are
    /// conventional and 128 may be open.
    pub fn smr_30tb() -> Self {
        Self::new(111_760, 256 << 20)
            .conventional_zones(1118)
            .open_zones_max(128)
            .rotational(true)
    }

    /// Limits how many zones may be partly written at once.
    pub fn active_zones_max(mut self, zones: u32) -> Self {
        self.active_zones_max = Some(zones);
        self.closes_zones = false;
        self
    }

    /// Limits only the open zones, as an SMR drive does. The drive states the limit, and closes a
    /// zone by itself to open another, so any number may be partly written.
    pub fn open_zones_max(mut self, zones: u32) -> Self {
        self.active_zones_max = Some(zones);
        self.closes_zones = true;
        self
    }

    /// Makes a modelled drive take as long to finish a zone as to write the rest of it.
    pub fn finish_pads(mut self, pads: bool) -> Self {
        self.finish_pads = pads;
        self
    }

    /// Makes the first `zones` zones conventional. They can only be read.
    pub fn conventional_zones(mut self, zones: u32) -> Self {
        self.conventional_zones = zones;
        self
    }

    /// Makes the last zone smaller than the others.
    ///
    /// # Panics
    /// Unless `bytes` is a positive multiple of [`BLOCK_BYTES`], and at most the others' size.
    pub fn last_zone_bytes(mut self, bytes: u64) -> Self {
        assert_whole_blocks(bytes);
        assert!(bytes <= self.zone_bytes, "the last zone cannot be larger");
        self.last_zone_bytes = bytes;
        self
    }

    /// Sets what the drive says about itself. Only [`timing`](Self::timing) makes seeks cost time.
    pub fn rotational(mut self, rotational: bool) -> Self {
        self.rotational = rotational;
        self
    }

    /// Reports each zone that was used before the drive was opened as full, as emulated drives do.
    pub fn forgets_pointers(mut self, forgets: bool) -> Self {
        self.forgets_pointers = forgets;
        self
    }

    /// Lets a loss of power leave one of a zone's unflushed blocks unreadable until the zone is
    /// reset, as a sector that was being written may be.
    pub fn tears_sectors(mut self, tears: bool) -> Self {
        self.tears_sectors = tears;
        self
    }

    /// Lets the drive go into standby by itself when it has had no request for this long. Its next
    /// request takes 20 s longer.
    pub fn standby_timer(mut self, timer: Option<Duration>) -> Self {
        self.standby_timer = timer;
        self
    }

    /// Stores equal 4 KiB blocks once for the whole rack, so that a repetitive load takes 8 bytes
    /// of memory a block. Reads still return exactly what was written.
    pub fn deduplicate(mut self, deduplicate: bool) -> Self {
        self.deduplicate = deduplicate;
        self
    }

    /// Sets how long requests take. The hard-drive models also make the drive rotational.
    pub fn timing(mut self, timing: Timing) -> Self {
        self.rotational |= timing.model().is_some();
        self.timing = timing;
        self
    }

    /// Divides a model's media rates, and leaves its other times alone. With zones, shards and
    /// chunks as many times smaller, a run takes the same virtual time and moves fewer bytes.
    pub fn media_rate_divisor(mut self, divisor: u32) -> Self {
        assert!(divisor > 0, "cannot divide a rate by 0");
        self.media_rate_divisor = divisor;
        self
    }

    /// How many zones may be partly written.
    pub(super) fn active_slots(&self) -> Option<u32> {
        self.active_zones_max.filter(|_| !self.closes_zones)
    }

    pub(super) fn capacity(&self, zone: u32) -> u64 {
        if zone + 1 == self.zones {
            self.last_zone_bytes
        } else {
            self.zone_bytes
        }
    }
}

fn assert_whole_blocks(bytes: u64) {
    assert!(
        bytes > 0 && bytes.is_multiple_of(BLOCK_BYTES as u64),
        "a zone of {bytes} bytes is not a whole number of {BLOCK_BYTES}-byte blocks"
    );
}

/// How long a simulated drive takes over its requests.
///
/// The hard-drive models do one thing at a time, in the order of arrival:
///
/// | | `Epmr` | `Hamr` |
/// |---|---|---|
/// | Media rate, falling linearly from the first zone to the last | 260 to 170 MB/s | 275 to 187 MB/s |
/// | A write that does not continue the previous request | 4.5 ms | 0.9 ms |
/// | A read that does not; a forward gap costs its media time if that is less | 4.16 ms + seek | same |
/// | A seek over a fraction d of the drive | 0.3 + 13.3 √d ms | same |
/// | A flush of a dirty cache, which does not break a run of writes | 8.33 ms | same |
/// | A reset or a finish, which does | 2 ms | same |
/// | A finish with [`SimSpec::finish_pads`] | the media time of the zone's unwritten rest, if that is more | same |
/// | A zone report | 25 µs a zone | same |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// No time at all, though other tasks run while a request is in flight.
    Instant,
    /// Each request takes its own random time, so that they overlap and overtake each other.
    Random {
        /// The shortest.
        min: Duration,
        /// The longest.
        max: Duration,
    },
    /// The model of a 30 TB ePMR drive.
    Epmr,
    /// The model of a 30 TB HAMR drive.
    Hamr,
}
