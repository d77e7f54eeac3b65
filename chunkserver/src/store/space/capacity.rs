//! Capacity, and the reserves that keep a full pool working.
//!
//! Free space is counted in segments that can be placed on the drives in use. From the bottom:
//! checkpoints have a reserve of their own, the cleaner and deletes may take all but that, and
//! clients and repairs leave the cleaner its share too.

use crate::DriveId;
use crate::format::{Code, DriveRole, HEADER_BYTES, ROOT_AREA_BYTES};
use crate::limits::{BATCH_BYTES_MAX, SHARD_BYTES_MAX};
use crate::store::chunk::{EXTENT_ENCODED_BYTES_MAX, ExtentLimits};
use crate::store::config::PoolConfig;
use crate::store::drives::Drives;
use crate::store::segments::Segments;
use crate::store::target::Target;

/// Segments outside the capacity, besides the cleaner's reserve: two checkpoints, the cleaner's
/// three open segments, and two for writes in flight.
const SPARE_SEGMENTS: u64 = 7;
/// A full pool leaves this much of each segment dead on average, so that cleaning always gains.
const SLACK: f64 = 0.01;

/// The free space and its reserves at one moment. Counts are of segments.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub free: u64,
    /// What a base of the present state takes, in the narrowest segments.
    pub base_segments: u64,
    /// What lets one base after another be written.
    pub checkpoint_reserve: u64,
    /// What the checkpoint reserve will be when the index has grown a little. Clients go by this,
    /// so that the cleaner makes room before that reserve takes what the cleaner needs.
    pub coming_reserve: u64,
    pub cleaner_reserve: u64,
    /// What the copies of one victim may take. It is more than 1 while a wider code is converted.
    pub victim_segments: u64,
    /// What the next run and the next slice of a merge need. Only clients have to leave it free.
    pub index_reserve: u64,
    /// The chunk bytes that a new segment is sure to take. It is less while segments narrow.
    pub segment_bytes: u64,
    /// The members of a new segment.
    pub width: u64,
}

impl Space {
    /// Clients open a segment only if more than this many are free.
    pub fn client_floor(&self) -> u64 {
        self.repair_floor() + self.index_reserve
    }

    fn repair_floor(&self) -> u64 {
        self.coming_reserve + self.cleaner_reserve
    }

    /// A run, or a checkpoint beyond its reserve, takes a segment only if more than this many are free.
    pub fn index_floor(&self) -> u64 {
        self.checkpoint_reserve + (self.cleaner_reserve / 2).max(self.victim_segments + 1)
    }

    pub fn has_room_for_clients(&self) -> bool {
        self.free > self.client_floor()
    }

    /// Whether the pool can afford another segment beside the `open` ones. Their room cannot be cleaned.
    pub fn has_plenty(&self, open: usize) -> bool {
        self.free > self.client_floor() + self.cleaner_reserve + open as u64
    }

    /// Cleaning a segment of `width` gains space only if less than this of it is live.
    pub fn worth_cleaning_bytes(&self) -> u64 {
        (self.segment_bytes as f64 * (1.0 - SLACK / 2.0)) as u64
    }

    /// The chunk bytes that so many zones take in new segments.
    pub fn bytes_in(&self, zones: u64) -> u64 {
        self.segment_bytes * zones / self.width
    }
}

fn cleaner_reserve(total_segments: u64) -> u64 {
    (total_segments / 200).clamp(2, 256)
}

/// The chunk bytes that each member of a segment is sure to take, after headers and padding.
fn member_payload_bytes(zone_bytes: u64, shard_bytes: usize) -> u64 {
    let overhead = 2 * HEADER_BYTES as u64;
    let shard_bytes = shard_bytes as u64;
    let zone_bytes = zone_bytes.saturating_sub(2 * overhead);
    let stripes = zone_bytes / (shard_bytes + overhead);
    let rest = zone_bytes % (shard_bytes + overhead);
    (stripes * shard_bytes + rest.saturating_sub(overhead)).max(1)
}

/// The capacity of a pool that holds `total` segments with `k` data shards.
pub fn capacity_bytes(total: u64, k: usize, zone_bytes: u64, shard_bytes: usize) -> u64 {
    let segments = total.saturating_sub(cleaner_reserve(total) + SPARE_SEGMENTS);
    let bytes = segments * k as u64 * member_payload_bytes(zone_bytes, shard_bytes);
    (bytes as f64 * (1.0 - SLACK)) as u64
}

/// Works out sizes and free space from the drives and the segments as they are now.
#[derive(Clone, Copy)]
pub struct Capacity<'a> {
    config: &'a PoolConfig,
    target: Target,
    drives: &'a Drives,
    segments: &'a Segments,
}

impl<'a> Capacity<'a> {
    pub fn new(drives: &'a Drives, segments: &'a Segments) -> Self {
        Self {
            config: drives.config(),
            target: drives.config().target(),
            drives,
            segments,
        }
    }

    /// The sizes that the pool would have with another code.
    pub fn under(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// The space now, if a base of the checkpoint would take `base_bytes`.
    pub fn space(&self, base_bytes: u64) -> Space {
        let free = self.drives.placeable_by(|drive| drive.free().count());
        self.space_of(base_bytes, self.drives.total_segments(), free)
    }

    /// The same, if `free` of `total` segments were free.
    pub fn space_of(&self, base_bytes: u64, total: u64, free: u64) -> Space {
        let data_shards = self.drives.data_shards();
        let widest = self
            .segments
            .codes()
            .iter()
            .map(|code| code.data_shards)
            .max();
        let victim_segments = widest.map_or(1, |widest| widest.div_ceil(self.target.k)) as u64;
        let narrow_bytes = self.narrow_segment_bytes();
        let reserve_for = |bytes: u64| {
            let each = bytes.div_ceil(narrow_bytes);
            (2 * each)
                .saturating_sub(self.segments.checkpoint_segments().len() as u64)
                .max(each)
        };
        Space {
            total,
            free,
            base_segments: base_bytes.div_ceil(narrow_bytes),
            checkpoint_reserve: reserve_for(base_bytes),
            coming_reserve: reserve_for(base_bytes + (base_bytes + narrow_bytes) / 8),
            cleaner_reserve: cleaner_reserve(total).max(victim_segments + 1),
            victim_segments,
            index_reserve: 0,
            segment_bytes: self.member_payload_bytes() * data_shards as u64,
            width: (data_shards + self.target.m) as u64,
        }
    }

    /// The chunk bytes that each data member of a segment is sure to take.
    pub fn member_payload_bytes(&self) -> u64 {
        member_payload_bytes(self.drives.zone_bytes(), self.target.shard_bytes)
    }

    /// The chunk bytes that a segment which is opened now takes for each of its zones.
    pub fn new_zone_bytes(&self) -> u64 {
        let data_shards = self.drives.data_shards();
        self.member_payload_bytes() * data_shards as u64 / (data_shards + self.target.m) as u64
    }

    /// The chunk bytes that a segment of full width is sure to take.
    pub fn segment_bytes(&self) -> u64 {
        self.member_payload_bytes() * self.target.k as u64
    }

    /// What a segment of the narrowest checkpoint or run holds.
    pub fn narrow_segment_bytes(&self) -> u64 {
        let code = self.drives.index_code(self.target.k, self.target.m);
        self.member_payload_bytes() * code.data_shards as u64
    }

    /// The capacity, less what the outdated segments hold fewer than new ones in their zones would.
    pub fn bytes(&self) -> u64 {
        let Target { k, .. } = self.target;
        let width = self.target.width();
        let lacking =
            |code: Code| (code.width() * k).saturating_sub(code.data_shards * width) as u64;
        let outdated = self.segments.codes().outdated_counts(self.target.code());
        let members: u64 = outdated.map(|(code, count)| lacking(code) * count).sum();
        let unconverted = members * self.member_payload_bytes() / width as u64;
        self.bytes_of(self.drives.total_segments())
            .saturating_sub(unconverted)
    }

    /// The capacity of a pool that holds `total` segments like these.
    pub fn bytes_of(&self, total: u64) -> u64 {
        capacity_bytes(
            total,
            self.target.k,
            self.drives.zone_bytes(),
            self.target.shard_bytes,
        )
    }

    /// How much more fits beside `used_bytes`, in segments as narrow as missing drives make them.
    pub fn writable_bytes(&self, used_bytes: u64) -> u64 {
        let k = self.target.k;
        let capacity = self.bytes();
        let present = self.drives.iter().filter(|drive| drive.is_present());
        let data_shards = self.drives.width_on(present).saturating_sub(self.target.m);
        let narrowed = |bytes: u64| (u128::from(bytes) * data_shards as u128 / k as u128) as u64;
        let lost_bytes =
            self.segments.codes().narrowing(self.target.code()) * self.member_payload_bytes();
        // Either all data is narrow in the end, or what is wide now stays so.
        let beside_wide = narrowed(capacity.saturating_sub(used_bytes + lost_bytes));
        narrowed(capacity)
            .saturating_sub(used_bytes)
            .max(beside_wide)
    }

    fn segment_record_bytes_max(&self) -> u64 {
        let widths = self.segments.codes().iter().map(Code::width);
        48 + 16 * widths.fold(self.target.width(), usize::max) as u64
    }

    /// What the segment table and the listed zones take in a checkpoint, at most.
    pub fn base_bytes(&self) -> u64 {
        let lists = self
            .drives
            .iter()
            .map(|drive| 16 + 3 * drive.zones().min(330));
        self.segments.count() as u64 * self.segment_record_bytes_max()
            + 16 * self.segments.holes().segment_count() as u64
            + lists.sum::<u64>()
    }

    /// How many segments fill a quarter of the room that a root has.
    pub fn root_segments_max(&self) -> u64 {
        ROOT_AREA_BYTES.min(self.drives.zone_bytes()) / 4 / self.segment_record_bytes_max()
    }

    fn shard_bytes_max(&self) -> usize {
        (self.drives.zone_bytes() as usize - HEADER_BYTES).min(SHARD_BYTES_MAX)
    }

    fn small_data_shards(&self) -> usize {
        self.target.small_width() - self.target.m
    }

    /// The most that the entries of one transaction may take: a stripe of a new segment.
    pub fn transaction_bytes_max(&self) -> usize {
        let data_shards = self.drives.data_shards().min(self.small_data_shards());
        (data_shards * self.shard_bytes_max()).min(BATCH_BYTES_MAX)
    }

    pub fn extent_limits(&self) -> ExtentLimits {
        let room = self.small_data_shards() * self.shard_bytes_max() - (20 << 10);
        ExtentLimits {
            segment_bytes: self.segment_bytes(),
            extents_max: (room / EXTENT_ENCODED_BYTES_MAX / 2).min(8192),
            window_bytes: self.config.run_bytes().min(self.segment_bytes()),
        }
    }

    /// How many segments can be written side by side, each on drives of its own.
    pub fn parallel_segments(&self) -> usize {
        (self.drives.eligible().len() / self.target.width()).max(1)
    }

    /// The free segments that would let the fullest drive be rebuilt onto the others at once.
    /// It is 0 in a pool of k+m drives, and while a rebuild is using them.
    pub fn rebuild_segments(&self) -> u64 {
        let members = self.drives.iter().map(|drive| drive.members().count());
        let is_rebuilding = self
            .drives
            .iter()
            .any(|drive| drive.is_given_up() && drive.members().count() > 0);
        if is_rebuilding || self.drives.count() <= self.target.width() {
            return 0;
        }
        members
            .max()
            .unwrap_or(0)
            .div_ceil(self.target.width() as u64)
    }

    /// The drives that are so short of zones that new segments have to narrow around them.
    pub fn exhausted_drives(&self, space: &Space) -> Vec<DriveId> {
        if space.free > space.checkpoint_reserve {
            return Vec::new();
        }
        let drives = self.drives.eligible();
        let width = self.drives.width_on(drives.iter().copied());
        let (others, exhausted): (Vec<_>, Vec<_>) = drives
            .into_iter()
            .partition(|drive| drive.free().count() > space.checkpoint_reserve);
        if self.drives.width_on(others) < width {
            exhausted.into_iter().map(|drive| drive.id()).collect()
        } else {
            Vec::new()
        }
    }

    /// The drives that a repair may take a zone from, without eating into the reserves.
    pub fn repair_destinations(&self, space: &Space) -> Vec<DriveId> {
        let leaves_as_many_segments = |id: DriveId| {
            let after = self.drives.placeable_by(|drive| {
                drive
                    .free()
                    .count()
                    .saturating_sub(u64::from(drive.id() == id))
            });
            after >= space.free
        };
        let usable = self.drives.iter().filter(|drive| {
            drive.takes_segments() && drive.role() == DriveRole::Active && drive.free().count() > 0
        });
        // Where no whole segment fits any more, a narrow checkpoint still must.
        let can_spare = usable.filter(|drive| {
            space.free >= space.repair_floor()
                || (drive.free().count() > space.checkpoint_reserve
                    && leaves_as_many_segments(drive.id()))
        });
        can_spare.map(|drive| drive.id()).collect()
    }
}
