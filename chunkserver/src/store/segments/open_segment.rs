//! A segment that is being written, and the stripe that it is gathering.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::Instant;

use crate::device::BLOCK_BYTES;
use crate::format::{HEADER_BYTES, Header};
use crate::queue::ZoneWriter;
use crate::runtime::memory::Permit;
use crate::store::chunk::Extent;
use crate::store::config::PoolConfig;
use crate::store::ids::{EntryNumber, MoveId, SegmentId};
use crate::store::stripe::{Piece, encode};
use crate::{DriveId, Lifetime};

/// Who writes to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Client(Lifetime),
    /// Deletes, when no client segment is open. They may use the cleaner's reserve.
    Deletes,
    /// The cleaner's lanes are numbered from 0.
    Cleaner {
        number: usize,
        lifetime: Lifetime,
    },
}

impl Lane {
    /// Whether recovery replays the lane's segments.
    pub fn is_log(self) -> bool {
        !matches!(self, Self::Cleaner { .. })
    }

    pub fn lifetime(self) -> Lifetime {
        match self {
            Self::Client(lifetime) | Self::Cleaner { lifetime, .. } => lifetime,
            Self::Deletes => Lifetime::Short,
        }
    }
}

/// Entries in a stripe's log, with the extents that they get when the stripe is sealed.
pub type LoggedExtents = (Logged, Vec<Extent>);

/// The zones of a segment that has just been opened.
pub struct SegmentWriter {
    /// What all its stripes' headers say.
    pub header: Header,
    /// By member. A member that has been ended has none.
    pub zones: Vec<Option<Arc<ZoneWriter>>>,
    /// The smallest capacity of those zones.
    pub capacity: u64,
}

impl SegmentWriter {
    pub fn id(&self) -> SegmentId {
        SegmentId(self.header.segment)
    }

    pub fn live_zones(&self) -> impl Iterator<Item = &Arc<ZoneWriter>> {
        self.zones.iter().flatten()
    }

    /// The payload of the largest stripe with shards of up to `shard_bytes` that fits at `offset`.
    pub fn payload_room(&self, offset: u64, shard_bytes: usize) -> usize {
        let left = (self.capacity - offset).saturating_sub(HEADER_BYTES as u64);
        self.header.data_shards * left.min(shard_bytes as u64) as usize
    }

    /// Queues a stripe without a log at `offset`. Returns its end, and a future that says whether
    /// all members took it. The future keeps `memory` until then.
    pub fn write_stripe(
        &self,
        config: &PoolConfig,
        offset: u64,
        payload: Bytes,
        memory: Permit,
    ) -> (u64, impl Future<Output = bool> + Send + use<>) {
        let shard_bytes = payload.len().div_ceil(self.header.data_shards);
        let header = Header {
            offset,
            shard_bytes: shard_bytes.next_multiple_of(BLOCK_BYTES),
            payload_bytes: payload.len(),
            ..self.header.clone()
        };
        let end = header.end();
        let members = encode(config.codec(header.code()), header, vec![payload], &[]);
        let writes =
            (self.live_zones().zip(members)).map(|(zone, parts)| zone.write(offset, parts));
        let written = join_all(Vec::from_iter(writes)).map(move |results| {
            drop(memory);
            results.iter().all(Result::is_ok)
        });
        (end, written)
    }
}

/// Stands for entries that go into the log of the gathered stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logged {
    /// The transaction whose first entry has this number.
    Transaction(EntryNumber),
    /// A move's note, by its index.
    Note(MoveId, usize),
}

/// A stripe that has its place, and is yet to be encoded and written.
pub struct SealedStripe {
    /// Lacks the CRCs, and the sizes of the payload and the log.
    pub header: Header,
    pub pieces: Vec<Piece>,
    pub log: Vec<u8>,
    pub zones: Vec<Option<Arc<ZoneWriter>>>,
    pub unwritten: Arc<AtomicU64>,
    pub dispatched: Arc<OnceLock<Instant>>,
}

/// The stripe that will be sealed next.
#[derive(Default)]
struct Gathered {
    pieces: Vec<Piece>,
    data_bytes: usize,
    /// The entries' encoded size, at most.
    log_bytes: usize,
    /// What goes into the log, each with the extents in this stripe that it is yet to be given.
    logged: Vec<LoggedExtents>,
    dispatched: Arc<OnceLock<Instant>>,
}

pub struct OpenSegment {
    pub(super) lane: Lane,
    pub(super) accepting: bool,
    pub(super) writer: SegmentWriter,
    /// How far each ended member is flushed.
    pub(super) ended_at: Vec<u64>,
    /// A stripe stands if this many members hold it.
    pub(super) shards_min: usize,
    /// The end of the last sealed stripe.
    pub(super) end: u64,
    /// How far all members that have not been ended are flushed.
    pub(super) durable: u64,
    /// The furthest flush that was asked for.
    pub(super) wanted: u64,
    /// The bytes of each member that are sealed and not yet written.
    unwritten: Arc<AtomicU64>,
    /// Whose bytes came last.
    last_source: u64,
    /// The segments that checkpoints needed when this one was opened.
    pub reserve: u64,
    /// Its number, from 1, among the segments that an overlapping group has opened. Otherwise 0.
    pub turn: u32,
    gathered: Gathered,
}

impl OpenSegment {
    pub fn new(lane: Lane, writer: SegmentWriter, shards_min: usize, reserve: u64) -> Self {
        Self {
            lane,
            accepting: true,
            ended_at: vec![0; writer.zones.len()],
            writer,
            shards_min,
            end: 0,
            durable: 0,
            wanted: 0,
            unwritten: Arc::default(),
            last_source: 0,
            reserve,
            turn: 0,
            gathered: Gathered::default(),
        }
    }

    pub fn id(&self) -> SegmentId {
        self.writer.id()
    }

    pub fn writer(&self) -> &SegmentWriter {
        &self.writer
    }

    pub fn lane(&self) -> Lane {
        self.lane
    }

    /// Whether the segment still takes stripes.
    pub fn is_accepting(&self) -> bool {
        self.accepting
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn is_flushed(&self) -> bool {
        self.durable == self.end
    }

    pub fn is_rotational(&self) -> bool {
        (self.writer.live_zones()).any(|zone| zone.queue().info().rotational)
    }

    /// The drives that it was opened on.
    pub fn drives(&self) -> impl Iterator<Item = DriveId> {
        let members = self.writer.header.members.iter().flatten();
        members.map(|place| place.drive)
    }

    pub fn has_member_on(&self, drive: DriveId) -> bool {
        self.drives().any(|id| id == drive)
    }

    /// The member on a drive, if the drive has yet to flush some of its stripes.
    pub fn unflushed_member_on(&self, drive: DriveId) -> Option<usize> {
        let mut members = self.writer.header.members.iter().zip(&self.writer.zones);
        members.position(|(place, zone)| {
            place.is_some_and(|place| place.drive == drive)
                && zone.as_ref().is_some_and(|zone| zone.flushed() < self.end)
        })
    }

    /// Whether its stripes would stand with one member fewer.
    pub fn can_spare_member(&self) -> bool {
        self.writer.live_zones().count() > self.shards_min
    }

    pub fn unwritten_bytes(&self) -> u64 {
        self.unwritten.load(Ordering::Relaxed)
    }

    /// Whether earlier stripes are still being written or flushed.
    pub fn is_busy(&self) -> bool {
        self.wanted > self.durable || self.unwritten_bytes() > 0
    }

    pub fn gathered_bytes(&self) -> usize {
        self.gathered.data_bytes + self.gathered.log_bytes
    }

    pub fn logged(&self) -> impl Iterator<Item = Logged> {
        self.gathered.logged.iter().map(|&(logged, _)| logged)
    }

    /// Is set when the drives start on the gathered stripe.
    pub fn dispatched(&self) -> Arc<OnceLock<Instant>> {
        self.gathered.dispatched.clone()
    }

    /// What the gathered stripe can still take, with shards of up to `shard_bytes`.
    pub fn stripe_room(&self, shard_bytes: usize) -> usize {
        self.writer
            .payload_room(self.end, shard_bytes)
            .saturating_sub(self.gathered_bytes())
    }

    /// About how many more chunk bytes the segment takes.
    pub fn room_bytes(&self) -> u64 {
        if self.accepting {
            self.stripe_room(usize::MAX) as u64
        } else {
            0
        }
    }

    /// Moves the parity to other members if a new stripe starts with another source's bytes. So
    /// all drives serve reads, and each reads its part of a run in one sweep.
    pub fn rotate_for(&mut self, source: u64, has_bytes: bool) {
        if self.gathered_bytes() == 0 && self.last_source != source {
            let header = &mut self.writer.header;
            let width = header.members.len();
            let parity = header.members.len() - header.data_shards;
            header.rotation = (header.rotation + parity) % width;
        }
        if has_bytes {
            self.last_source = source;
        }
    }

    /// Adds a piece to the gathered stripe. The extent lacks its shard size until the seal.
    pub fn gather(&mut self, piece: Piece, k: usize) -> Extent {
        let extent = Extent {
            at: piece.at,
            length: piece.data.len() as u64,
            segment: self.id(),
            stripe_block: (self.end / BLOCK_BYTES as u64) as u32,
            rotation: self.writer.header.rotation as u32,
            skip: self.gathered.data_bytes as u64,
            narrowed_by: (k - self.writer.header.data_shards) as u32,
            ..Extent::default()
        };
        self.gathered.data_bytes += piece.data.len();
        self.gathered.pieces.push(piece);
        extent
    }

    /// Keeps `bytes` of the gathered stripe for entries, which get `extents` at the seal.
    pub fn gather_entries(&mut self, logged: Logged, extents: Vec<Extent>, bytes: usize) {
        self.gathered.log_bytes += bytes;
        self.gathered.logged.push((logged, extents));
    }

    /// Ends the gathered stripe. The caller fills in the log from what is returned with it.
    pub(super) fn cut(&mut self) -> Option<(SealedStripe, Vec<LoggedExtents>)> {
        let bytes = Some(self.gathered_bytes()).filter(|&bytes| bytes > 0)?;
        let Gathered {
            pieces,
            mut logged,
            dispatched,
            ..
        } = std::mem::take(&mut self.gathered);
        let shard_blocks = bytes.div_ceil(self.writer.header.data_shards * BLOCK_BYTES);
        for extent in logged.iter_mut().flat_map(|(_, extents)| extents) {
            extent.shard_blocks = shard_blocks as u32;
        }
        let header = Header {
            offset: self.end,
            shard_bytes: shard_blocks * BLOCK_BYTES,
            ..self.writer.header.clone()
        };
        self.unwritten
            .fetch_add(header.end() - self.end, Ordering::Relaxed);
        self.end = header.end();
        self.writer
            .live_zones()
            .for_each(|zone| zone.announce(self.end));
        let zones = self.writer.zones.clone();
        let unwritten = self.unwritten.clone();
        Some((
            SealedStripe {
                header,
                pieces,
                log: Vec::new(),
                zones,
                unwritten,
                dispatched,
            },
            logged,
        ))
    }
}
