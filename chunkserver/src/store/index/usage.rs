//! How much of each segment is kept alive, by chunks or by the index's own pages.

use std::collections::{BTreeMap, BTreeSet};

use super::record::Listings;
use crate::format::UsageRecord;
use crate::store::ids::SegmentId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentUsage {
    pub of_chunks: UsageRecord,
    /// The length of the part of a run that lies in it. Such a segment holds no chunks.
    pub page_bytes: u64,
    /// How many members it has.
    width: u8,
}

/// Orders segments by how cheaply they are freed. Those that the cleaner cannot free come last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_immovable: bool,
    /// For each of its members, so that segments of any code compare.
    live_bytes: u64,
    segment: SegmentId,
}

impl SegmentUsage {
    pub fn live_bytes(&self) -> u64 {
        self.of_chunks.live_bytes + self.page_bytes
    }

    fn unreferenced_zones(&self) -> u64 {
        u64::from(self.live_bytes() == 0) * u64::from(self.width)
    }

    fn rank(&self) -> Rank {
        Rank {
            is_immovable: self.of_chunks.lost_chunks > 0 || self.page_bytes > 0,
            live_bytes: self.live_bytes().div_ceil(self.width.into()),
            segment: SegmentId(self.of_chunks.segment),
        }
    }
}

/// The usage of every segment outside the checkpoint. References to other segments are ignored.
#[derive(Default)]
pub struct Usage {
    segments: BTreeMap<SegmentId, SegmentUsage>,
    ranks: BTreeSet<Rank>,
    unreferenced: u64,
    unreferenced_zones: u64,
    /// The segments whose live bytes have changed since `take_resized` last gave them.
    resized: BTreeSet<SegmentId>,
    /// The records that have changed since a checkpoint last took them.
    pub changed: BTreeMap<SegmentId, UsageRecord>,
}

impl Usage {
    /// Takes each segment with its width. One that has no record holds no chunk.
    pub fn new(
        segments: impl Iterator<Item = (SegmentId, usize)>,
        records: &BTreeMap<SegmentId, UsageRecord>,
    ) -> Self {
        let segments = BTreeMap::from_iter(segments.map(|(id, width)| {
            let mut usage = SegmentUsage {
                of_chunks: records.get(&id).copied().unwrap_or_default(),
                page_bytes: 0,
                width: width as u8,
            };
            usage.of_chunks.segment = id.0;
            (id, usage)
        }));
        let unreferenced = segments.values().filter(|usage| usage.live_bytes() == 0);
        Self {
            ranks: segments.values().map(SegmentUsage::rank).collect(),
            unreferenced: unreferenced.count() as u64,
            unreferenced_zones: segments
                .values()
                .map(SegmentUsage::unreferenced_zones)
                .sum(),
            resized: segments.keys().copied().collect(),
            changed: BTreeMap::new(),
            segments,
        }
    }

    pub fn get(&self, id: SegmentId) -> Option<&SegmentUsage> {
        self.segments.get(&id)
    }

    pub fn segments(&self) -> impl ExactSizeIterator<Item = SegmentId> {
        self.segments.keys().copied()
    }

    pub fn add_segment(&mut self, id: SegmentId, width: usize) {
        let mut usage = SegmentUsage {
            width: width as u8,
            ..SegmentUsage::default()
        };
        usage.of_chunks.segment = id.0;
        self.ranks.insert(usage.rank());
        self.unreferenced += 1;
        self.unreferenced_zones += usage.unreferenced_zones();
        assert!(
            self.segments.insert(id, usage).is_none(),
            "{id:?} is added twice"
        );
    }

    pub fn remove_segment(&mut self, id: SegmentId) {
        if let Some(usage) = self.segments.remove(&id) {
            assert!(
                usage.live_bytes() == 0,
                "{id:?} is freed while it is in use"
            );
            self.ranks.remove(&usage.rank());
            self.resized.remove(&id);
            self.changed.remove(&id);
            self.unreferenced -= 1;
            self.unreferenced_zones -= usage.unreferenced_zones();
        }
    }

    /// Adds a chunk if `sign` is 1, and takes it out if that is -1.
    pub fn count(&mut self, listings: &Listings, sign: i64) {
        let add = |sum: &mut u64, part: u64| *sum = sum.strict_add_signed(sign * part as i64);
        for reference in &listings.references {
            let id = SegmentId(reference.slot.group);
            let edited = self.edit(id, |SegmentUsage { of_chunks, .. }| {
                add(&mut of_chunks.live_bytes, reference.bytes);
                add(&mut of_chunks.chunks, 1);
                add(&mut of_chunks.lost_chunks, listings.is_lost.into());
            });
            self.changed.extend(edited.map(|record| (id, record)));
        }
    }

    /// Returns false if there is no such segment.
    pub fn set_page_bytes(&mut self, id: SegmentId, bytes: u64) -> bool {
        self.edit(id, |usage| usage.page_bytes = bytes).is_some()
    }

    fn edit(&mut self, id: SegmentId, edit: impl FnOnce(&mut SegmentUsage)) -> Option<UsageRecord> {
        let usage = self.segments.get_mut(&id)?;
        self.ranks.remove(&usage.rank());
        self.unreferenced -= u64::from(usage.live_bytes() == 0);
        self.unreferenced_zones -= usage.unreferenced_zones();
        edit(usage);
        self.unreferenced_zones += usage.unreferenced_zones();
        self.unreferenced += u64::from(usage.live_bytes() == 0);
        self.ranks.insert(usage.rank());
        self.resized.insert(id);
        Some(usage.of_chunks)
    }

    pub fn unreferenced_count(&self) -> u64 {
        self.unreferenced
    }

    pub fn unreferenced_zones(&self) -> u64 {
        self.unreferenced_zones
    }

    /// The segments that the cleaner can free and that have at least `live_bytes` for each member,
    /// emptiest first.
    pub fn emptiest(&self, live_bytes: u64) -> impl Iterator<Item = (SegmentId, u64)> {
        let ranks = self.ranks.range(
            Rank {
                live_bytes,
                ..Rank::default()
            }..,
        );
        let ranks = ranks.take_while(|rank| !rank.is_immovable);
        ranks.map(|rank| (rank.segment, rank.live_bytes))
    }

    pub fn take_resized(&mut self) -> Option<(SegmentId, u64)> {
        let id = self.resized.pop_first()?;
        Some((id, self.segments[&id].live_bytes()))
    }

    /// Whether each segment's chunks sum to its record here.
    pub fn agrees_with(&self, recounted: &BTreeMap<SegmentId, UsageRecord>) -> bool {
        self.segments.iter().all(|(id, usage)| {
            let empty = UsageRecord {
                segment: id.0,
                ..UsageRecord::default()
            };
            usage.of_chunks == *recounted.get(id).unwrap_or(&empty)
        })
    }

    pub fn assert_invariants(&self) {
        let all = || self.segments.values();
        assert_eq!(self.ranks, all().map(SegmentUsage::rank).collect());
        let unreferenced = all().filter(|usage| usage.live_bytes() == 0);
        assert_eq!(self.unreferenced, unreferenced.count() as u64);
        let zones: u64 = all().map(SegmentUsage::unreferenced_zones).sum();
        assert_eq!(self.unreferenced_zones, zones);
    }
}
