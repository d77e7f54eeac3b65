//! When a checkpoint is due, what goes into it, and what its being durable changes.
//!
//! Checkpoints are counted from 1 in each epoch. One that fails keeps its count, and the next
//! does all that it would have.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Index, Layout, State};
use crate::format::{DriveRecord, Listed, LostNumbers, SegmentRecord, Span, Summary};
use crate::{DriveId, Error, Lifetime};

/// A checkpoint is due after this many times its own size has been written.
const SPACING: u64 = 100;

#[derive(Default)]
pub(in crate::store) struct Checkpoints {
    pub wanted: u64,
    pub started: u64,
    pub durable: u64,
    /// Nothing is acknowledged until this one is durable.
    barrier: u64,
    /// Why none can be written at present.
    pub stuck: Option<Error>,
    /// The number of the last root.
    pub root_number: u64,
    /// The drive table of the last durable root.
    pub drive_table: Vec<DriveRecord>,
    /// The least margin of what has been mended in memory only, and the checkpoint that saves it.
    pub unsaved_margin: Option<(i8, u64)>,
    pub bytes_since: u64,
    pub entry_bytes_since: u64,
    /// How many segments fitted the zones that the last one listed.
    listed_segments: u64,
}

impl Checkpoints {
    pub(in crate::store) fn bars_commits(&self) -> bool {
        self.barrier > self.durable
    }

    pub(in crate::store) fn is_pending(&self) -> bool {
        self.wanted > self.durable
    }
}

/// A segment's record, before it is written out.
pub(in crate::store) struct SegmentSnapshot {
    layout: Arc<Layout>,
    lifetime: Lifetime,
    durable_length: u64,
    scan_from: Option<u64>,
    holes: Option<Span>,
}

impl SegmentSnapshot {
    pub(in crate::store) fn to_record(&self) -> SegmentRecord {
        SegmentRecord {
            scan_from: self.scan_from,
            holes: self.holes,
            ..self.layout.to_record(self.lifetime, self.durable_length)
        }
    }
}

/// The state at one entry number.
pub(in crate::store) struct Snapshot {
    pub count: u64,
    pub summary: Summary,
    pub lost: Vec<LostNumbers>,
    pub listed: Vec<Listed>,
    pub segments: Vec<SegmentSnapshot>,
    pub index: Index,
    pub drive_table: Vec<DriveRecord>,
    pub next_drive: DriveId,
}

impl State {
    /// Asks for a checkpoint of the present state, and returns its count.
    pub(in crate::store) fn want_checkpoint(&mut self) -> u64 {
        let checkpoints = &mut self.checkpoints;
        self.changed |= checkpoints.wanted <= checkpoints.started;
        checkpoints.wanted = checkpoints.started + 1;
        checkpoints.wanted
    }

    /// Acknowledges nothing more until a checkpoint has recorded the present state.
    pub(in crate::store) fn bar_commits(&mut self) {
        self.checkpoints.barrier = self.want_checkpoint();
    }

    /// The bytes to write between checkpoints. The setting is for k+m drives: more drives
    /// write it, and replay it, that much faster.
    fn checkpoint_interval(&self) -> u64 {
        let setting = self.shape.settings.checkpoint_interval;
        let scaled = setting.saturating_mul(self.drives.len() as u64) / self.shape.width() as u64;
        scaled.max(SPACING * self.catalog.index.record_bytes())
    }

    pub(in crate::store) fn checkpoint_if_due(&mut self) {
        if self.checkpoints.is_pending() {
            return;
        }
        // Recovery holds all the entries in memory.
        let entry_bytes_max = (self.shape.memory_budget / 4).max(self.catalog.index.record_bytes());
        let checkpoints = &self.checkpoints;
        if checkpoints.bytes_since >= self.checkpoint_interval()
            || checkpoints.entry_bytes_since >= entry_bytes_max
        {
            self.want_checkpoint();
        }
    }

    /// Asks for a checkpoint before writers have to wait for one to list more zones.
    pub(super) fn checkpoint_if_list_runs_out(&mut self) {
        let listed = self.placeable_by(|drive| drive.free.listed_count());
        let is_low = listed < self.checkpoints.listed_segments / 4
            && self.free_segments() > listed + self.client_floor();
        if is_low && !self.checkpoints.is_pending() {
            self.want_checkpoint();
        }
    }

    pub(in crate::store) fn set_stuck(&mut self, error: Error) {
        if self.checkpoints.bars_commits() {
            self.release_waiters(&error);
        }
        self.changed |= self.checkpoints.stuck.replace(error).is_none();
    }

    /// Starts a checkpoint. Segments that nothing refers to leave the table with it.
    pub(in crate::store) fn snapshot(&mut self) -> Snapshot {
        self.progress();
        let count = self.checkpoints.started + 1;
        for id in self.dead_segments() {
            self.retire(id, count);
            self.count("segment_freed");
        }
        let checkpoints = &mut self.checkpoints;
        (
            checkpoints.started,
            checkpoints.bytes_since,
            checkpoints.entry_bytes_since,
        ) = (count, 0, 0);
        checkpoints.wanted = checkpoints.wanted.max(count);

        let mut first_entry = BTreeMap::new();
        for pending in self.log.pending.values() {
            first_entry
                .entry(pending.stripe.0)
                .or_insert(pending.stripe.1);
        }
        let segments = self
            .segments
            .iter()
            .filter(|(_, segment)| !segment.is_checkpoint)
            .map(|(id, segment)| {
                let tail = self.tails.get(&id);
                let length = tail.map_or(segment.length, |tail| tail.durable);
                let scan_from = tail.filter(|tail| tail.lane.is_log()).map(|_| {
                    first_entry
                        .get(&id)
                        .map_or(length, |&first| first.min(length))
                });
                SegmentSnapshot {
                    layout: segment.layout.clone(),
                    lifetime: segment.lifetime,
                    durable_length: length,
                    scan_from,
                    holes: self.segments.holes.span(id),
                }
            });
        Snapshot {
            count,
            segments: segments.collect(),
            summary: Summary {
                number: self.log.watermark,
                next_segment: self.segments.last_id + 1,
                chunks: self.catalog.index.chunks(),
                scrub_next: self.scrub.next,
                scrubbed_micros: self.scrub.scrubbed_micros,
                scrub_demanded: self.scrub.demanded,
            },
            lost: self
                .log
                .lost
                .iter()
                .map(|(&first, &last)| LostNumbers { first, last })
                .collect(),
            listed: self.propose_lists(),
            index: self.catalog.index.clone(),
            drive_table: self.drive_table(),
            next_drive: self.next_drive,
        }
    }

    /// Lists enough free zones to last for two intervals, with every open slot in use.
    fn propose_lists(&mut self) -> Vec<Listed> {
        let segments = self.checkpoint_interval() / (self.zone_bytes() * self.shape.k as u64) + 1;
        let per_drive =
            (2 * segments * self.shape.width() as u64 / self.drives.len() as u64).min(200) + 2;
        let mut freed: BTreeMap<DriveId, Vec<u32>> = BTreeMap::new();
        for (place, _) in self.segments.limbo().filter(|&(_, pinned)| !pinned) {
            freed.entry(place.drive).or_default().push(place.zone);
        }
        // A listed zone that cannot be read leaves the next open in doubt, so none is known to be so.
        let lists = self.drives.iter_mut().map(|(&id, drive)| {
            let count = per_drive + drive.slots().0 as u64;
            let geometry = drive.geometry.as_ref().filter(|_| !drive.is_failed());
            let zones = geometry.map_or_else(Vec::new, |geometry| {
                let freed = freed.remove(&id).unwrap_or_default().into_iter();
                let freed = freed.filter(|&zone| geometry.usable.contains(zone));
                drive.free.propose_list(freed, count)
            });
            Listed { drive: id, zones }
        });
        lists.collect()
    }

    /// The checkpoint in `segments` has a durable root.
    pub(in crate::store) fn checkpoint_is_durable(
        &mut self,
        count: u64,
        segments: &[u64],
        listed: Vec<Listed>,
        table: Vec<DriveRecord>,
    ) {
        let checkpoints = &mut self.checkpoints;
        (checkpoints.durable, checkpoints.stuck) = (count, None);
        checkpoints
            .unsaved_margin
            .take_if(|&mut (_, saved_by)| saved_by <= count);
        let older = self
            .segments
            .iter()
            .filter(|(id, segment)| segment.is_checkpoint && !segments.contains(id));
        older
            .map(|(id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.retire(id, count));
        self.release_limbo();
        for list in listed {
            self.drives
                .entry(list.drive)
                .and_modify(|drive| drive.free.set_listed(list.zones));
        }
        self.drives.retain(|&id, drive| {
            drive.fault.take_if(|_| drive.writable);
            let has_left = drive.leaving && table.iter().all(|record| record.id != id);
            if has_left {
                tracing::info!(drive = id, path = ?drive.name, "a drive has left the pool");
                drive.detach();
            }
            !has_left
        });
        self.checkpoints.drive_table = table;
        self.checkpoints.listed_segments = self.placeable_by(|drive| drive.free.listed_count());
        self.segments.unexamined = self.segments.needy.clone();
        self.close_short_tails();
        self.count("checkpoint_written");
        self.changed = true;
        self.progress();
    }
}
