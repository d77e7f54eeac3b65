//! The verdict on what follows the checkpoint: which entries took effect.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::load::Loaded;
use super::scan::{ScannedTail, find_new_segments, scan_tail};
use crate::format::{Chunk, Entry, Extent};
use crate::limits::{CHUNK_BYTES_MAX, SHARD_BYTES_MAX};
use crate::store::shared::Shared;
use crate::store::state::State;
use crate::{Error, ErrorKind, Result};

/// What to do about entries that are lost, or may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Strictness {
    Refuse,
    AcceptLoss,
}

/// Whether a chunk from the drives is safe to compute with.
pub(in crate::store) fn is_well_formed(chunk: &Chunk) -> bool {
    let is_sane = |extent: &Extent| {
        (1..=CHUNK_BYTES_MAX).contains(&extent.length)
            && extent.at.max(extent.skip) <= 2 * CHUNK_BYTES_MAX
            && (1..=SHARD_BYTES_MAX / crate::device::BLOCK_BYTES)
                .contains(&(extent.shard_blocks as usize))
    };
    !chunk.key.is_empty() && chunk.length <= CHUNK_BYTES_MAX && chunk.extents.iter().all(is_sane)
}

/// An entry, and the segment and end of its stripe.
type Located = (Entry, u64, u64);

/// What a replay that accepts loss could not do.
pub(in crate::store) struct Losses {
    /// How many acknowledged entries are gone.
    pub entries: u64,
    /// The last writes could not be read, and may have been acknowledged.
    pub is_undecided: bool,
}

/// Scans what follows the checkpoint, and replays it.
pub(in crate::store) async fn replay(
    shared: &Arc<Shared>,
    loaded: Loaded,
    strictness: Strictness,
) -> Result<Losses> {
    let (new, unsearched) = find_new_segments(shared, &loaded).await;
    let at_once = 2 * shared.state().drives.len() / shared.shape.width();
    let starts = loaded
        .unsettled
        .iter()
        .copied()
        .chain(new.into_iter().map(|id| (id, 0)));
    let scans = futures::stream::iter(starts.collect::<Vec<_>>())
        .map(|(id, from)| scan_tail(shared, id, from));
    let mut tails: BTreeMap<u64, ScannedTail> = scans
        .buffered(at_once.clamp(1, 16))
        .map(|tail| (tail.segment, tail))
        .collect()
        .await;

    shared.step(|state| {
        let is_undecided = unsearched >= state.shape.k.max(state.shape.m + 1)
            || tails.values().any(|tail| tail.is_undecided);
        if is_undecided && strictness == Strictness::Refuse {
            let what = "read errors or absent drives leave it open which of the last writes were \
                        acknowledged; nothing was changed. Try again, or see recover \
                        --accept-loss";
            return Err(state.drive_error(ErrorKind::Unavailable, what));
        }
        let mut entries = BTreeMap::new();
        for tail in tails.values_mut() {
            let usable = tail
                .entries
                .drain(..)
                .filter(|(entry, _)| entry.chunk().is_none_or(is_well_formed));
            entries.extend(usable.map(|(entry, end)| (entry.number, (entry, tail.segment, end))));
        }
        let watermark = tails.values().map(|tail| tail.watermark).max().unwrap_or(0);
        let lost_entries = state.replay_entries(entries, &tails, watermark);
        if lost_entries > 0 && strictness == Strictness::Refuse {
            let message = format!(
                "{lost_entries} acknowledged commits or deletes cannot be read; nothing was \
                 changed. If no absent drive can be brought back, see recover --accept-loss"
            );
            return Err(Error::new(ErrorKind::DataLoss, message));
        }
        for tail in tails.values() {
            state.adopt_tail(tail);
        }
        Ok(Losses {
            entries: lost_entries,
            is_undecided,
        })
    })
}

impl State {
    /// Applies the gapless run of entries, and whatever is left of those up to `watermark`.
    fn replay_entries(
        &mut self,
        mut entries: BTreeMap<u64, Located>,
        tails: &BTreeMap<u64, ScannedTail>,
        watermark: u64,
    ) -> u64 {
        let (mut number, mut lost_entries) = (self.log.watermark, 0);
        let mut group: Vec<Located> = Vec::new();
        loop {
            number += 1;
            if let Some(last) = self.log.lost_until(number) {
                number = last;
                continue;
            }
            let was_durable = number <= watermark;
            match entries
                .remove(&number)
                .filter(|(entry, ..)| was_durable || self.can_replay(entry, tails))
            {
                Some(located) => {
                    let is_complete = !located.0.group_continues;
                    group.push(located);
                    if is_complete {
                        group
                            .drain(..)
                            .for_each(|located| self.replay_entry(&located, tails));
                        self.log.watermark = number;
                    }
                }
                None if was_durable => {
                    let next = entries
                        .range(number..)
                        .next()
                        .map_or(u64::MAX, |(&next, _)| next)
                        .min(watermark + 1);
                    self.log.mark_lost_within(number, next - 1);
                    (lost_entries, number) = (lost_entries + next - number, next - 1);
                    self.log.watermark = number;
                    group.clear();
                }
                None => break,
            }
        }
        if entries.range(number..).next().is_some() {
            self.count("recovery_discarded_entries");
        }
        lost_entries
    }

    fn holds(&self, extent: &Extent, tails: &BTreeMap<u64, ScannedTail>) -> bool {
        let Some(segment) = self.segments.get(extent.segment) else {
            return false;
        };
        let range = extent.zone_range(segment.layout.data_shards);
        match tails.get(&extent.segment) {
            Some(tail) => {
                range.end <= tail.end
                    && tail
                        .broken
                        .iter()
                        .all(|broken| broken.end <= range.start || range.end <= broken.start)
            }
            None => range.end <= segment.length,
        }
    }

    fn has_base(&self, entry: &Entry) -> bool {
        entry.base == 0
            || self
                .catalog
                .index
                .get(entry.key())
                .is_some_and(|base| base.version == entry.base)
    }

    fn can_replay(&self, entry: &Entry, tails: &BTreeMap<u64, ScannedTail>) -> bool {
        self.has_base(entry)
            && entry
                .extents()
                .iter()
                .all(|extent| self.holds(extent, tails))
    }

    fn replay_entry(
        &mut self,
        (entry, segment, end): &Located,
        tails: &BTreeMap<u64, ScannedTail>,
    ) {
        let is_whole = self.can_replay(entry, tails);
        let k = self.shape.k;
        let ends = entry
            .extents()
            .iter()
            .map(|extent| (extent.segment, extent.zone_range(k).end));
        for (id, end) in ends.chain([(*segment, *end)]) {
            self.segments
                .get_mut(id)
                .into_iter()
                .for_each(|segment| segment.length = segment.length.max(end));
        }
        self.apply(entry, *segment);
        self.count("entry_replayed");
        if let Some(chunk) = entry.chunk().filter(|_| !is_whole) {
            self.set_lost(chunk, true);
            chunk
                .extents
                .iter()
                .for_each(|extent| self.note_suspect(extent.segment));
        }
    }

    /// Records how much of the stripes that took effect each member holds.
    fn adopt_tail(&mut self, tail: &ScannedTail) {
        let segment = self.segments.get_mut(tail.segment).expect("it was scanned");
        let length = segment.length;
        segment.edit(|members| {
            members
                .iter_mut()
                .zip(&tail.valid)
                .filter(|(_, valid)| **valid < length)
                .for_each(|(member, &valid)| member.valid = valid)
        });
        if tail.valid.iter().any(|&valid| valid < length) {
            self.count("recovery_found_short_member");
        }
        // Only an entry that is known to have been durable is replayed over a broken stripe.
        if self.segments.suspect.contains(&tail.segment) {
            for broken in &tail.broken {
                self.note_hole(tail.segment, broken.clone());
            }
        }
        self.assess(tail.segment);
    }

    /// Ends the recovered epoch, and numbers what follows from `start`.
    pub(super) fn begin_epoch(&mut self, start: u64) {
        self.log.mark_lost(self.log.watermark + 1, start);
        (self.log.watermark, self.log.last) = (start, start);
        (self.segments.last_id, self.checkpoints.root_number) = (start, start);
        self.rng = Xoshiro256PlusPlus::seed_from_u64(self.rng.random::<u64>() ^ start);
        if self.scrub.scrubbed_micros == 0 {
            self.scrub.scrubbed_micros = self.shape.now_micros();
        }
    }
}
