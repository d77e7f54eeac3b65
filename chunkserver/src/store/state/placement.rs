//! Cutting a writer's bytes into stripes, and choosing the segment for each.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use prost::Message;
use zone_alloc::{Allocator, Fill, OpenSegment, Placement, SegmentRequest};

use super::log::Pending;
use super::tail::Rider;
use super::{Blocked, Lane, State};
use crate::format::{Change, Entry, Extent};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::extents::{EXTENT_ENCODED_BYTES_MAX, extend};
use crate::store::write::Piece;

/// The room that a stripe keeps for an entry's frame, numbers and extents, one of them still to come.
pub(super) fn entry_allowance_bytes(extents: usize) -> usize {
    48 + (extents + 1) * EXTENT_ENCODED_BYTES_MAX
}

/// One writer's bytes on their way into segments. A call that is blocked keeps what it has done.
pub(in crate::store) struct Run<'a> {
    pub writer: u64,
    pub lane: Lane,
    pub pieces: &'a mut VecDeque<Piece>,
    pub extents: &'a mut Vec<Extent>,
    /// The segment that the writer last used.
    pub segment: &'a mut Option<u64>,
}

/// Room for an entry in a gathered stripe.
struct Seat {
    segment: u64,
    /// The writer's bytes in that stripe.
    drafts: Vec<Extent>,
    entry_bytes: usize,
}

impl Run<'_> {
    fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.data.len()).sum()
    }

    /// How many of the next bytes may share a stripe. A client's pieces are stripe-sized
    /// buffers, which go to the drives without a copy if each is kept apart.
    fn joinable_bytes(&self) -> usize {
        match self.pieces.front() {
            Some(first) if self.lane.is_log() => first.data.len(),
            _ => self.bytes(),
        }
    }

    /// How often a piece does not continue the one before.
    fn gaps(&self) -> usize {
        let pairs = self.pieces.iter().zip(self.pieces.iter().skip(1));
        pairs
            .filter(|(piece, next)| piece.at + piece.data.len() as u64 != next.at)
            .count()
    }
}

impl State {
    /// Places the run's pieces. The cleaner keeps back what would not fill a stripe.
    pub(in crate::store) fn place(&mut self, run: &mut Run<'_>) -> Result<(), Blocked> {
        while !run.pieces.is_empty() {
            let id = self.segment_for(run, false)?;
            if !run.lane.is_log() && run.bytes() < self.room(id) {
                break;
            }
            self.place_stripe(run, id, false);
        }
        Ok(())
    }

    /// Places the rest of a run, then gives its entry the next number.
    pub(in crate::store) fn commit(
        &mut self,
        run: &mut Run<'_>,
        mut entry: Entry,
        buffered: bool,
        reserved_bytes: u64,
    ) -> Result<u64, Blocked> {
        let is_large = !run.extents.is_empty() || run.bytes() >= self.shape.stripe_bytes() / 2;
        if is_large {
            // Earlier entries must not queue behind this run, which would wait for them.
            self.seal_all();
        }
        let seat = self.seat(run, &entry, !is_large)?;
        let number = self.log.last + 1;
        entry.number = number;
        if let Some(Change::Commit(chunk)) = &mut entry.change {
            chunk.version = number;
            chunk.extents = std::mem::take(run.extents);
        }
        let tail = self.tails.get_mut(&seat.segment).expect("just seated");
        tail.gathered
            .entries
            .push((Rider::Pending(number), seat.drafts));
        self.log.push(Pending {
            entry,
            buffered,
            reserved_bytes,
            stripe: (seat.segment, tail.end),
            needs: Vec::new(),
            entry_bytes: seat.entry_bytes as u64,
            waiters: Vec::new(),
            dispatched: tail.gathered.dispatched.clone(),
        });
        if is_large || self.room(seat.segment) == 0 {
            self.seal(seat.segment);
        }
        Ok(number)
    }

    /// Places the rest of the cleaner's run, and a note that will hold its extents.
    pub(in crate::store) fn place_note(
        &mut self,
        run: &mut Run<'_>,
        mut note: Entry,
    ) -> Result<(), Blocked> {
        let seat = self.seat(run, &note, false)?;
        if let Some(chunk) = note.chunk_mut() {
            chunk.extents = std::mem::take(run.extents);
        }
        let tail = self.tails.get_mut(&seat.segment).expect("just seated");
        tail.gathered
            .entries
            .push((Rider::Note(Box::new(note)), seat.drafts));
        if self.room(seat.segment) == 0 {
            self.seal(seat.segment);
        }
        Ok(())
    }

    /// Places stripes until the rest of the run fits one stripe together with its entry.
    fn seat(&mut self, run: &mut Run<'_>, entry: &Entry, small: bool) -> Result<Seat, Blocked> {
        let bare_bytes = entry.encoded_len();
        loop {
            let id = self.segment_for(run, small)?;
            let entry_bytes = bare_bytes + entry_allowance_bytes(run.extents.len() + run.gaps());
            let (bytes, tail) = (run.bytes(), &self.tails[&id]);
            let is_alone = bytes == 0 && tail.gathered.bytes() == 0;
            // An entry on its own may have a larger shard than the setting allows.
            let room = if is_alone {
                tail.payload_room(SHARD_BYTES_MAX)
            } else {
                self.room(id)
            };
            if bytes + entry_bytes <= room && bytes == run.joinable_bytes() {
                let drafts = self.gather(run, id, bytes);
                let tail = self.tails.get_mut(&id).expect("just chosen");
                tail.gathered.log_bytes += entry_bytes;
                return Ok(Seat {
                    segment: id,
                    drafts,
                    entry_bytes,
                });
            } else if is_alone && tail.end == 0 {
                let message = "the chunk has too many extents for zones of this size";
                return Err(crate::store::shape::invalid(message.into()).into());
            } else if is_alone {
                self.close_tail(id);
            } else if bytes == 0 {
                self.seal(id);
            } else {
                self.place_stripe(run, id, small);
            }
        }
    }

    /// What the gathered stripe can still take.
    fn room(&self, id: u64) -> usize {
        let tail = &self.tails[&id];
        tail.payload_room(self.shape.settings.shard_bytes)
            .saturating_sub(tail.gathered.bytes())
    }

    /// Seals one stripe. The cleaner and small chunks top up what is gathered there, so that
    /// segments are full. A large run leaves it alone, to keep its buffers whole.
    fn place_stripe(&mut self, run: &mut Run<'_>, id: u64, small: bool) {
        let shares = small || !run.lane.is_log() || self.tails[&id].gathered.bytes() == 0;
        let bytes = if shares {
            run.joinable_bytes().min(self.room(id))
        } else {
            0
        };
        let drafts = self.gather(run, id, bytes);
        let shard_blocks = self.seal(id);
        for draft in drafts {
            extend(
                run.extents,
                Extent {
                    shard_blocks,
                    ..draft
                },
                self.shape.k,
            );
        }
    }

    /// Moves the run's next `bytes` into a segment's gathered stripe.
    fn gather(&mut self, run: &mut Run<'_>, id: u64, mut bytes: usize) -> Vec<Extent> {
        let tail = self.tails.get_mut(&id).expect("a chosen segment");
        if tail.gathered.bytes() == 0 && tail.last_writer != run.writer {
            let header = &mut tail.header;
            header.rotation = (header.rotation + self.shape.m) % header.members.len();
        }
        if bytes > 0 {
            tail.last_writer = run.writer;
        }
        let mut drafts: Vec<Extent> = Vec::new();
        while bytes > 0 {
            let front = run.pieces.front_mut().expect("the bytes were counted");
            let piece = if front.data.len() > bytes {
                front.split_to(bytes)
            } else {
                run.pieces.pop_front().expect("it is the front")
            };
            bytes -= piece.data.len();
            let extent = tail.gather(piece);
            match drafts.last_mut() {
                Some(last) if last.range().end == extent.at => last.length += extent.length,
                _ => drafts.push(extent),
            }
        }
        drafts
    }

    fn segment_for(&mut self, run: &mut Run<'_>, small: bool) -> Result<u64, Blocked> {
        let lane = run.lane;
        let mut open = self.tails_where(|tail| {
            tail.accepting && (tail.lane == lane || (lane == Lane::Deletes && tail.lane.is_log()))
        });
        let id = match lane {
            _ if open.is_empty() => self.open_segment(lane)?,
            Lane::Client(_) => {
                self.check_index_room(&open)?;
                let id = self.ask_allocator(run, &open, small);
                id.or_else(|| self.open_segment(lane).ok())
                    .unwrap_or(open[0])
            }
            Lane::Deletes | Lane::Cleaner(_) => {
                open.sort_by_key(|id| self.tails[id].gathered.bytes() == 0);
                open[0]
            }
        };
        if !lane.is_log() {
            self.cleaner.outputs.insert(id);
        }
        *run.segment = Some(id);
        Ok(id)
    }

    /// One of the `open` segments, or `None` for a new one.
    fn ask_allocator(&mut self, run: &Run<'_>, open: &[u64], small: bool) -> Option<u64> {
        let mut segments = vec![OpenSegment::default(); open.len()];
        for (segment, id) in segments.iter_mut().zip(open) {
            let tail = &self.tails[id];
            segment.backlog_bytes = tail
                .live_writers()
                .map(|writer| writer.queue().backlog_bytes())
                .max()
                .unwrap_or(0);
            segment.unwritten_bytes = tail.unwritten.load(Ordering::Relaxed);
            segment.gathered_bytes = tail.gathered.bytes() as u64;
        }
        let index_of = |id: Option<u64>| open.binary_search(&id?).ok();
        for index in self
            .writers
            .values()
            .filter_map(|writer| index_of(writer.segment))
        {
            segments[index].writers += 1;
        }
        let mut request = SegmentRequest::default();
        request.segments = &segments;
        request.previous = index_of(*run.segment);
        request.small = small;
        (request.can_open, request.drives_idle) = self.room_for_another(run.lane);
        let is_allowed = |placement| match placement {
            Placement::Segment(index) => index < open.len(),
            Placement::NewSegment => request.can_open,
            _ => false,
        };
        let mut placement = self.allocator.choose_segment(&request);
        if !is_allowed(placement) {
            self.count("allocator_overruled");
            placement = Fill::default().choose_segment(&request);
        }
        if let Placement::Segment(index) = placement {
            Some(open[index])
        } else {
            None
        }
    }
}
