//! Capacity, admission, and the reserves that keep a full pool working.
//!
//! Free space is counted in segments that can be placed on the drives in use. From the bottom:
//! checkpoints have a reserve of their own, the cleaner and deletes may take all but that, and
//! clients and repairs leave the cleaner its share too.

use prost::Message;
use zone_alloc::placeable_segments;

use super::{Drive, State};
use crate::format::{Chunk, HEADER_BYTES, ROOT_AREA_BYTES, Role};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::extents::EXTENT_ENCODED_BYTES_MAX;
use crate::{Attributes, Error, ErrorKind, Result};

/// Segments outside the capacity, besides the cleaner's reserve: two checkpoints, the cleaner's
/// three open segments, and two for writes in flight.
const SPARE_SEGMENTS: u64 = 7;
/// A full pool leaves this much of each segment dead on average, so that cleaning always gains.
const SLACK: f64 = 0.01;

/// What a chunk's record is taken to need, before it is known where the chunk will lie.
fn nominal_record_bytes(key: &str, attributes: &Attributes, length: u64) -> u64 {
    let attributes: usize = attributes
        .iter()
        .map(|(name, value)| name.len() + value.len() + 8)
        .sum();
    (128 + key.len() + attributes) as u64 + length / 65536
}

impl State {
    /// The drives that new segments go to: slow and draining ones only if there are too few others.
    pub(in crate::store) fn eligible_drives(&self) -> Vec<&Drive> {
        let reluctance = |drive: &Drive| (drive.role() == Role::Draining, drive.slow);
        let mut drives: Vec<_> = self
            .drives
            .values()
            .filter(|drive| drive.writable && !drive.leaving)
            .collect();
        drives.sort_by_key(|drive| reluctance(drive));
        let willing = drives.partition_point(|drive| reluctance(drive) == (false, false));
        drives.truncate(willing.max(self.shape.min_write_shards));
        drives
    }

    fn placeable(&self, zones: &[u64]) -> u64 {
        placeable_segments(zones, self.shape.width().min(zones.len()))
    }

    /// How many segments fit, by some count of each eligible drive's zones.
    pub(in crate::store) fn placeable_by(&self, zones: impl Fn(&Drive) -> u64) -> u64 {
        self.placeable(
            &self
                .eligible_drives()
                .into_iter()
                .map(zones)
                .collect::<Vec<_>>(),
        )
    }

    pub(in crate::store) fn free_segments(&self) -> u64 {
        self.placeable_by(|drive| drive.free.count())
    }

    /// How many segments the pool holds. Drives on their way out count only to make up k+m.
    fn total_segments(&self) -> u64 {
        let mut drives: Vec<_> = self
            .drives
            .values()
            .map(|drive| (drive.role() != Role::Active, drive.zones()))
            .collect();
        drives.sort_unstable();
        let active = drives.partition_point(|&(leaving, _)| !leaving);
        let zones: Vec<u64> = drives
            .iter()
            .take(active.max(self.shape.width()))
            .map(|&(_, zones)| zones)
            .collect();
        self.placeable(&zones)
    }

    pub(in crate::store) fn zone_bytes(&self) -> u64 {
        self.drives
            .values()
            .map(|drive| drive.record.zone_bytes)
            .min()
            .unwrap_or(0)
    }

    /// The chunk bytes that each member of a segment is sure to take, after headers and padding.
    fn member_payload_bytes(&self) -> u64 {
        let overhead = 2 * HEADER_BYTES as u64;
        let shard_bytes = self.shape.settings.shard_bytes as u64;
        let zone_bytes = self.zone_bytes().saturating_sub(2 * overhead);
        (zone_bytes / (shard_bytes + overhead) * shard_bytes
            + (zone_bytes % (shard_bytes + overhead)).saturating_sub(overhead))
        .max(1)
    }

    pub(in crate::store) fn segment_payload_bytes(&self) -> u64 {
        self.member_payload_bytes() * self.shape.k as u64
    }

    /// A segment is worth cleaning if less than this of it is live.
    pub(in crate::store) fn worth_cleaning_bytes(&self) -> u64 {
        (self.segment_payload_bytes() as f64 * (1.0 - SLACK / 2.0)) as u64
    }

    pub(in crate::store) fn capacity_bytes(&self) -> u64 {
        let segments = self
            .total_segments()
            .saturating_sub(self.cleaner_reserve() + SPARE_SEGMENTS);
        ((segments * self.segment_payload_bytes()) as f64 * (1.0 - SLACK)) as u64
    }

    pub(in crate::store) fn writable_bytes(&self) -> u64 {
        self.capacity_bytes()
            .saturating_sub(self.catalog.used_bytes + self.log.reserved_bytes)
    }

    pub(in crate::store) fn cleaner_reserve(&self) -> u64 {
        (self.total_segments() / 200).clamp(2, 256)
    }

    /// The next checkpoint's size, roughly and not less.
    pub(in crate::store) fn checkpoint_bytes(&self) -> u64 {
        let index = &self.catalog.index;
        let table = self.segments.len() * (48 + 16 * self.shape.width())
            + 16 * self.segments.holes.segments().len()
            + 24 * self.log.lost.len();
        index.record_bytes()
            + 8 * index.chunks()
            + self.log.entry_bytes
            + table as u64
            + self
                .drives
                .values()
                .map(|drive| 16 + 3 * drive.zones().min(330))
                .sum::<u64>()
    }

    /// What one segment of the narrowest checkpoint holds.
    fn checkpoint_segment_bytes(&self) -> u64 {
        self.member_payload_bytes() * (self.shape.k - self.shape.m) as u64
    }

    /// The free segments that let one checkpoint after another be written.
    pub(in crate::store) fn checkpoint_reserve(&self) -> u64 {
        self.reserve_for(self.checkpoint_bytes())
    }

    /// What that reserve will be when the index has grown a little. Clients go by this, so that the
    /// cleaner makes room before the reserve takes what it needs to do so.
    pub(in crate::store) fn coming_reserve(&self) -> u64 {
        let bytes = self.checkpoint_bytes();
        self.reserve_for(bytes + (bytes + self.checkpoint_segment_bytes()) / 8)
    }

    fn reserve_for(&self, checkpoint_bytes: u64) -> u64 {
        let each = checkpoint_bytes.div_ceil(self.checkpoint_segment_bytes());
        (2 * each)
            .saturating_sub(self.segments.checkpoint_count)
            .max(each)
    }

    /// Clients open a segment only if more than this many are free.
    pub(in crate::store) fn client_floor(&self) -> u64 {
        self.coming_reserve() + self.cleaner_reserve()
    }

    /// How many times a chunk's record is stored: by the cleaner, and in two narrow checkpoints.
    fn record_copies(&self) -> u64 {
        1 + (2 * self.shape.k).div_ceil(self.shape.k - self.shape.m) as u64
    }

    /// What a chunk of this description will count against the capacity.
    pub(in crate::store) fn charge(&self, key: &str, attributes: &Attributes, length: u64) -> u64 {
        length + self.record_copies() * nominal_record_bytes(key, attributes, length)
    }

    pub(in crate::store) fn charge_of(&self, chunk: &Chunk) -> u64 {
        let nominal = nominal_record_bytes(&chunk.key, &chunk.attributes, chunk.length);
        chunk.length + self.record_copies() * nominal.max(chunk.encoded_len() as u64 + 8)
    }

    /// The most extents that a chunk may have, so that its entry fits a stripe.
    pub(in crate::store) fn extents_max(&self) -> usize {
        let shard_bytes = (self.zone_bytes() as usize - HEADER_BYTES).min(SHARD_BYTES_MAX);
        ((self.shape.k * shard_bytes - (20 << 10)) / EXTENT_ENCODED_BYTES_MAX / 2).min(8192)
    }

    /// The index's limit: the setting, or what a root can list the checkpoint of.
    pub(in crate::store) fn index_bytes_max(&self) -> u64 {
        let listable =
            ROOT_AREA_BYTES.min(self.zone_bytes()) / 4 / (48 + 16 * self.shape.width() as u64);
        self.shape
            .index_limit
            .min(listable.saturating_mul(self.checkpoint_segment_bytes()))
    }

    /// Checks that `old` can be replaced with `new`, of which `reserved_bytes` are set aside
    /// already. Returns how much the pool would grow.
    pub(in crate::store) fn admit(
        &self,
        old: Option<&Chunk>,
        new: &Chunk,
        reserved_bytes: u64,
    ) -> Result<u64> {
        let record_bytes =
            |chunk: &Chunk| nominal_record_bytes(&chunk.key, &chunk.attributes, chunk.length);
        let index_bytes = self.catalog.index.memory_bytes() + self.log.entry_bytes;
        if old.is_none_or(|old| record_bytes(new) > record_bytes(old))
            && index_bytes >= self.index_bytes_max()
        {
            let limit = self.index_bytes_max();
            let message = format!(
                "the index has reached its limit of {limit} bytes; delete chunks, or raise \
                 index_limit"
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        let charge = self.charge(&new.key, &new.attributes, new.length);
        let growth = charge.saturating_sub(old.map_or(0, |old| self.charge_of(old)));
        if growth > reserved_bytes && growth - reserved_bytes > self.writable_bytes() {
            let (left, capacity) = (
                self.writable_bytes() + reserved_bytes,
                self.capacity_bytes(),
            );
            let message = format!(
                "the pool is full: the write needs {growth} bytes, and {left} of {capacity} are \
                 left; delete chunks, or add a drive"
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        Ok(growth)
    }
}
