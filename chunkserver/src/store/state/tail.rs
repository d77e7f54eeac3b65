//! The end of a segment that is being written: gathering a stripe, sealing it, following it to
//! the drives, and ending the members that fail.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use prost::Message;
use tokio::time::Instant;
use zone_alloc::Buffer;

use super::State;
use crate::device::BLOCK_BYTES;
use crate::format::{Entry, Extent, HEADER_BYTES, Header, Log};
use crate::queue::ZoneWriter;
use crate::store::extents::extend;
use crate::store::write::{Piece, SealedStripe};
use crate::{ErrorKind, Lifetime};

/// Who writes to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) enum Lane {
    Client(Lifetime),
    /// Deletes, when no client segment is open. They may narrow, and use the cleaner's reserve.
    Deletes,
    Cleaner(Lifetime),
}

impl Lane {
    /// Whether recovery replays its segments.
    pub(in crate::store) fn is_log(self) -> bool {
        !matches!(self, Self::Cleaner(_))
    }

    pub(super) fn lifetime(self) -> Lifetime {
        match self {
            Self::Client(lifetime) | Self::Cleaner(lifetime) => lifetime,
            Self::Deletes => Lifetime::Short,
        }
    }
}

pub(in crate::store) struct Tail {
    pub lane: Lane,
    pub accepting: bool,
    /// The members that have not been ended.
    pub writers: Vec<Option<Arc<ZoneWriter>>>,
    /// How far each of the others is flushed.
    pub(super) ended_at: Vec<u64>,
    /// A stripe stands if this many members hold it.
    pub shards_min: usize,
    /// What all its stripes' headers say.
    pub(super) header: Header,
    pub(super) capacity: u64,
    /// The end of its last sealed stripe.
    pub end: u64,
    /// How far all members that have not been ended are flushed.
    pub durable: u64,
    /// The furthest flush that was asked for.
    pub(super) wanted: u64,
    /// The bytes of each member that are sealed and not yet written.
    pub(super) unwritten: Arc<AtomicU64>,
    /// Whose bytes came last.
    pub(super) last_writer: u64,
    /// The zones that checkpoints needed when it was opened.
    pub(super) reserve: u64,
    pub(super) gathered: Gathered,
}

/// The stripe that will be sealed next.
#[derive(Default)]
pub(super) struct Gathered {
    pub pieces: Vec<Piece>,
    pub data_bytes: usize,
    /// The entries' encoded size, at most.
    pub log_bytes: usize,
    /// Each entry, with the extents in this stripe that it is yet to be given.
    pub entries: Vec<(Rider, Vec<Extent>)>,
    pub dispatched: Arc<OnceLock<Instant>>,
}

/// An entry that waits for its stripe.
pub(super) enum Rider {
    Pending(u64),
    Note(Box<Entry>),
}

impl Gathered {
    pub(super) fn bytes(&self) -> usize {
        self.data_bytes + self.log_bytes
    }
}

impl Tail {
    /// The payload of a stripe with shards of up to `shard_bytes` that the zones still have room for.
    pub(super) fn payload_room(&self, shard_bytes: usize) -> usize {
        let left = (self.capacity - self.end).saturating_sub(HEADER_BYTES as u64);
        self.header.data_shards * left.min(shard_bytes as u64) as usize
    }

    pub(in crate::store) fn live_writers(&self) -> impl Iterator<Item = &Arc<ZoneWriter>> {
        self.writers.iter().flatten()
    }

    /// Adds a piece to the gathered stripe. The extent lacks its shard size until the seal.
    pub(super) fn gather(&mut self, piece: Piece) -> Extent {
        let extent = Extent {
            at: piece.at,
            length: piece.data.len() as u64,
            segment: self.header.segment,
            stripe_block: (self.end / BLOCK_BYTES as u64) as u32,
            rotation: self.header.rotation as u32,
            skip: self.gathered.data_bytes as u64,
            ..Extent::default()
        };
        self.gathered.data_bytes += piece.data.len();
        self.gathered.pieces.push(piece);
        extent
    }
}

impl State {
    /// Closes the gathered stripe and sends it on its way. Returns its shard size in blocks.
    pub(in crate::store) fn seal(&mut self, id: u64) -> u32 {
        let Some(tail) = self
            .tails
            .get_mut(&id)
            .filter(|tail| tail.gathered.bytes() > 0)
        else {
            return 0;
        };
        let gathered = std::mem::take(&mut tail.gathered);
        let k = tail.header.data_shards;
        let shard_blocks = gathered.bytes().div_ceil(k * BLOCK_BYTES) as u32;
        let mut header = Header {
            offset: tail.end,
            watermark: self.log.watermark,
            shard_bytes: shard_blocks as usize * BLOCK_BYTES,
            ..tail.header.clone()
        };
        let end = header.end();
        tail.unwritten.fetch_add(end - tail.end, Ordering::Relaxed);
        tail.end = end;
        tail.live_writers().for_each(|writer| writer.announce(end));
        let (writers, unwritten) = (tail.writers.clone(), tail.unwritten.clone());
        let (is_log, is_full) = (tail.lane.is_log(), tail.payload_room(BLOCK_BYTES) == 0);
        self.segments.get_mut(id).expect("a tail's segment").length = end;

        let entries = gathered.entries.into_iter().map(|(rider, mut last)| {
            last.iter_mut()
                .for_each(|extent| extent.shard_blocks = shard_blocks);
            self.complete_entry(rider, &last, id, end)
        });
        let log = Log {
            entries: entries.collect(),
        }
        .encode_to_vec();
        (header.log_bytes, header.payload_bytes) = (log.len(), gathered.data_bytes + log.len());
        self.checkpoints.bytes_since += (end - header.offset) * k as u64;
        self.sealed.push(SealedStripe {
            header,
            pieces: gathered.pieces,
            log,
            writers,
            is_log,
            unwritten,
            dispatched: gathered.dispatched,
        });
        if is_full {
            self.close_tail(id);
        }
        shard_blocks
    }

    /// Gives an entry its last extents, now that its stripe in `segment` is known to end at `end`.
    fn complete_entry(&mut self, rider: Rider, last: &[Extent], segment: u64, end: u64) -> Entry {
        let k = self.shape.k;
        let complete = |entry: &mut Entry| {
            if let Some(chunk) = entry.chunk_mut() {
                last.iter()
                    .for_each(|&extent| extend(&mut chunk.extents, extent, k));
            }
            entry.clone()
        };
        match rider {
            Rider::Note(mut entry) => {
                self.cleaner.notes.push((segment, complete(&mut entry)));
                *entry
            }
            Rider::Pending(number) => {
                let pending = self
                    .log
                    .pending
                    .get_mut(&number)
                    .expect("pending until it is sealed");
                let entry = complete(&mut pending.entry);
                let ends = entry
                    .extents()
                    .iter()
                    .map(|extent| (extent.segment, extent.zone_range(k).end));
                let mut needs: Vec<_> = ends.chain([(segment, end)]).collect();
                needs.sort_unstable_by_key(|&(segment, end)| (segment, std::cmp::Reverse(end)));
                needs.dedup_by_key(|&mut (segment, _)| segment);
                pending.needs.clone_from(&needs);
                if number <= self.log.wanted {
                    needs
                        .into_iter()
                        .for_each(|(segment, end)| self.want_flushed(segment, end));
                }
                entry
            }
        }
    }

    pub(in crate::store) fn tails_where(&self, test: impl Fn(&Tail) -> bool) -> Vec<u64> {
        self.tails
            .iter()
            .filter(|(_, tail)| test(tail))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Seals every stripe that holds a client's entry.
    pub(in crate::store) fn seal_all(&mut self) {
        for id in self.tails_where(|tail| tail.lane.is_log() && tail.gathered.bytes() > 0) {
            self.seal(id);
        }
    }

    /// Asks the allocator whether to write each gathered stripe now.
    pub(in crate::store) fn offer_gathered_stripes(&mut self, hinted: bool) {
        for id in self.tails_where(|tail| tail.lane.is_log() && tail.gathered.bytes() > 0) {
            let tail = &self.tails[&id];
            let mut buffer = Buffer::default();
            buffer.bytes = tail.gathered.bytes() as u64;
            buffer.bytes_max = self.shape.stripe_bytes() as u64;
            buffer.shared = true;
            buffer.hinted = hinted;
            buffer.awaited = match tail.gathered.entries.first() {
                Some(&(Rider::Pending(first), _)) => first <= self.log.wanted,
                _ => false,
            };
            buffer.drives_busy =
                tail.wanted > tail.durable || tail.unwritten.load(Ordering::Relaxed) > 0;
            if self.allocator.write_now(&buffer) {
                self.seal(id);
            }
        }
    }

    pub(in crate::store) fn want_flushed(&mut self, id: u64, end: u64) {
        if let Some(tail) = self.tails.get_mut(&id).filter(|tail| tail.wanted < end) {
            tail.wanted = end;
            tail.live_writers()
                .for_each(|writer| writer.want_flushed(end));
        }
    }

    /// Asks for all that has been placed to be made durable.
    pub(in crate::store) fn want_all_durable(&mut self) {
        self.seal_all();
        self.want_durable(self.log.last);
        for id in self.tails_where(|tail| !tail.accepting) {
            self.want_flushed(id, self.tails[&id].end);
        }
    }

    /// Stops a segment from taking more stripes.
    pub(in crate::store) fn close_tail(&mut self, id: u64) {
        self.seal(id);
        if let Some(tail) = self.tails.get_mut(&id).filter(|tail| tail.accepting) {
            tail.accepting = false;
            tail.live_writers().for_each(|writer| writer.close());
        }
    }

    pub(in crate::store) fn close_and_flush(&mut self, id: u64) {
        self.close_tail(id);
        if let Some(end) = self.tails.get(&id).map(|tail| tail.end) {
            self.want_flushed(id, end);
        }
    }

    /// Closes the segments that have fewer members on eligible drives than a new one would get.
    pub(in crate::store) fn close_short_tails(&mut self) {
        let eligible: Vec<_> = self
            .eligible_drives()
            .iter()
            .map(|drive| drive.record.id)
            .collect();
        let width = eligible.len().min(self.shape.width());
        let members = |tail: &Tail| {
            tail.header
                .members
                .iter()
                .flatten()
                .filter(|place| eligible.contains(&place.drive))
                .count()
        };
        // Without room for a better segment, the cleaner would copy the same bytes for ever.
        let has_room = self.free_segments() > self.checkpoint_reserve();
        let is_short = |tail: &Tail| {
            tail.accepting
                && (has_room || tail.lane.is_log())
                && members(tail) < width.min(tail.writers.len())
        };
        for id in self.tails_where(is_short) {
            self.close_and_flush(id);
        }
    }

    /// Takes in flushes, and ends the members whose drives have failed them.
    pub(super) fn observe_tails(&mut self) {
        for id in
            self.tails_where(|tail| tail.live_writers().any(|writer| writer.fault().is_some()))
        {
            self.end_members(id);
        }
        for tail in self.tails.values_mut() {
            let flushed = tail.live_writers().map(|writer| writer.flushed()).min();
            let durable = flushed.unwrap_or(tail.end).min(tail.end);
            // Clients wait for their entries; the cleaner waits for this.
            self.changed |=
                std::mem::replace(&mut tail.durable, durable) != durable && !tail.lane.is_log();
        }
    }

    fn end_members(&mut self, id: u64) {
        self.close_and_flush(id);
        let tail = self.tails.get_mut(&id).expect("a listed tail");
        let segment = self.segments.get_mut(id).expect("a tail's segment");
        let mut lost_stripes = false;
        for index in 0..tail.writers.len() {
            let Some(writer) = tail.writers[index].take_if(|writer| writer.fault().is_some())
            else {
                continue;
            };
            let flushed = writer.flushed();
            tail.ended_at[index] = flushed;
            if flushed < tail.end {
                segment.edit(|members| members[index].valid = members[index].valid.min(flushed));
                lost_stripes = true;
            }
        }
        let reach = tail
            .writers
            .iter()
            .zip(&tail.ended_at)
            .map(|(writer, &at)| if writer.is_some() { tail.end } else { at });
        let mut reach: Vec<u64> = reach.collect();
        reach.sort_unstable_by(|a, b| b.cmp(a));
        let standing = reach[tail.shards_min - 1].min(tail.end);
        let (is_log, is_cut) = (tail.lane.is_log(), standing < tail.end);
        (tail.end, segment.length) = (standing, standing);
        if lost_stripes {
            self.count("member_ended");
        }
        if lost_stripes && is_log {
            // Recovery takes a member that lacks a stripe as proof that it was never acknowledged.
            self.bar_commits();
        }
        if is_cut {
            self.fail_writes_past(id, standing);
        }
        self.assess(id);
    }

    /// Fails whatever needs stripes that too few members hold.
    fn fail_writes_past(&mut self, id: u64, length: u64) {
        self.count("stripe_fell");
        let error = self.drive_error(ErrorKind::Unavailable, "too few drives took the write");
        self.void_from(id, length, &error);
        let k = self.shape.k;
        for writer in self.writers.values_mut() {
            if writer
                .extents
                .iter()
                .any(|extent| extent.segment == id && extent.zone_range(k).end > length)
            {
                writer.failure = Some(error.clone());
                writer.extents.clear();
            }
        }
        self.cleaner.failed |= self.cleaner.outputs.contains(&id);
        self.changed = true;
    }

    /// Forgets the tails that are closed and wholly durable, entries included.
    pub(super) fn settle_tails(&mut self) {
        for id in self.tails_where(|tail| !tail.accepting && tail.durable == tail.end) {
            if self
                .log
                .pending
                .values()
                .all(|pending| pending.stripe.0 != id)
            {
                self.tails.remove(&id);
                self.assess(id);
                self.changed = true;
            }
        }
    }
}
