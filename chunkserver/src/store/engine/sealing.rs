//! Sealing stripes, closing segments, and what a failed member means for the writes in them.

use prost::Message;

use super::state::Engine;
use crate::format::Log;
use crate::store::chunk::{Entry, Extent};
use crate::store::ids::{SegmentId, SegmentOffset};
use crate::store::segments::{Logged, OpenSegment};
use crate::store::space::unfit_open_segments;

fn gathers_log(open: &OpenSegment) -> bool {
    open.lane().is_log() && open.gathered_bytes() > 0
}

impl Engine {
    /// Ends what a segment has gathered, and sends it on its way.
    pub(super) fn seal(&mut self, id: SegmentId) {
        self.seal_with(id, &mut []);
    }

    /// The same, and completes gathered `extents` that no entry has.
    pub(super) fn seal_with(&mut self, id: SegmentId, extents: &mut [Extent]) {
        let Some((mut stripe, logged)) = self.segments.cut_stripe(id) else {
            return;
        };
        let k = self.config.first_k;
        for extent in extents {
            *extent = extent.sealed_as(stripe.first(), stripe.rows.len());
        }
        let end = stripe.end();
        let mut log = Log::default();
        for (logged, extents) in logged {
            match logged {
                Logged::Transaction(first) => {
                    let is_wanted = self.journal.is_wanted(first);
                    let (entries, needs) = self.journal.seal(first, &extents, end, k);
                    log.entries.extend(entries.iter().map(Entry::to_record));
                    needs
                        .iter()
                        .filter(|_| is_wanted)
                        .for_each(|&end| self.segments.want_flushed(end));
                }
                Logged::Note(moving, index) => {
                    let note = self.moves.seal_note(moving, index, &extents, id.at(end), k);
                    log.entries.push(note.to_record());
                }
            }
        }
        stripe.complete(log.encode_to_vec(), self.journal.watermark());
        self.checkpoints.bytes_since += stripe.member_bytes() * stripe.first().data_shards as u64;
        if stripe.rows.len() > 1 {
            self.events.count("block_written");
        }
        self.effects.stripes.push(stripe);
        if self.segments.gathering(id).room(false).data_bytes == 0 {
            self.segments.close(id);
        }
    }

    /// Seals every stripe that holds a client's entry.
    pub fn seal_all(&mut self) {
        for id in self.segments.open_where(gathers_log) {
            self.seal(id);
        }
    }

    /// Asks the allocator whether to write each gathered stripe now.
    pub fn offer_gathered_stripes(&mut self, hinted: bool) {
        for id in self.segments.open_where(gathers_log) {
            let open = self.segments.gathering(id);
            let mut buffer = zone_alloc::Buffer::default();
            buffer.bytes = open.gathered_bytes() as u64;
            buffer.bytes_max = self.config.stripe_bytes() as u64;
            buffer.shared = true;
            buffer.hinted = hinted;
            buffer.awaited = matches!(open.logged().next(), Some(Logged::Transaction(first)) if self.journal.is_wanted(first));
            buffer.drives_busy = open.is_busy();
            if self.placer.should_write(&buffer) {
                self.seal(id);
            }
        }
    }

    /// Stops a segment from taking more stripes.
    pub(super) fn close(&mut self, id: SegmentId) {
        self.seal(id);
        self.segments.close(id);
    }

    pub fn close_and_flush(&mut self, id: SegmentId) {
        self.close(id);
        self.segments.want_all_flushed(id);
    }

    /// Closes and flushes the open segments that pass a test. Returns whether there were any.
    pub fn close_where(&mut self, test: impl Fn(&OpenSegment) -> bool) -> bool {
        let ids = self.segments.open_where(test);
        ids.iter().for_each(|&id| self.close_and_flush(id));
        !ids.is_empty()
    }

    /// Closes the segments that are worse than a new one would be.
    pub fn close_unfit_segments(&mut self) {
        for id in unfit_open_segments(&self.drives, &self.segments, &self.space()) {
            self.close_and_flush(id);
        }
    }

    /// Takes in flushes, and ends the members whose drives have failed a request.
    pub(super) fn observe_open_segments(&mut self) {
        for id in self.segments.with_failed_members() {
            self.close_and_flush(id);
            let is_log = self
                .segments
                .get_open(id)
                .is_some_and(|open| open.lane().is_log());
            let ended = self.segments.end_failed_members(&self.drives, id);
            if ended.lost_stripes && is_log {
                // Recovery takes a member that lacks a stripe as proof that it was never acknowledged.
                self.bar_commits();
            }
            if let Some(standing) = ended.cut_at {
                self.fail_writes_past(standing);
            }
        }
        self.segments.observe_flushes(&mut self.drives);
    }

    /// Fails whatever needs stripes that too few members hold.
    fn fail_writes_past(&mut self, standing: SegmentOffset) {
        self.events.count("stripe_fell");
        let error = self.drives.unavailable("too few drives took the write");
        self.void_past(standing, &error);
        self.uploads
            .fail_past(standing, self.config.first_k, &error);
        self.moves.fail_writers_of(standing.segment);
    }

    /// Settles the segments that are closed and wholly durable, entries included.
    pub(super) fn settle_open_segments(&mut self) {
        let is_done = |open: &OpenSegment| {
            !open.is_accepting()
                && open.is_flushed()
                && self.journal.first_offset_in(open.id()).is_none()
        };
        for id in self.segments.open_where(is_done) {
            self.segments.settle(&self.drives, id);
        }
    }
}
