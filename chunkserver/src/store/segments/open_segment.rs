//! A segment that is being written, and the stripe that it is gathering.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::Instant;

use super::gathered::{Gathered, Logged, LoggedExtents, Room, SealedStripes};
use crate::device::BLOCK_BYTES;
use crate::format::{HEADER_BYTES, Header};
use crate::queue::ZoneWriter;
use crate::runtime::memory::Permit;
use crate::store::chunk::Extent;
use crate::store::config::PoolConfig;
use crate::store::ids::SegmentId;
use crate::store::stripe::{Piece, encode};
use crate::store::target::Target;
use crate::{DriveId, Lifetime};

/// Who writes to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Client(Lifetime),
    /// Lone small writes to a pool with a wide code. Its segments are narrow, with full parity.
    Small(Lifetime),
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

    pub fn takes_puts(self) -> bool {
        matches!(self, Self::Client(_) | Self::Small(_))
    }

    /// Whether the lane's commits are small, so that each member costs them much and holds little.
    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Small(_) | Self::Deletes)
    }

    /// The most members that its segments get.
    pub fn width_max(self, target: Target) -> usize {
        if self.is_narrow() {
            target.small_width()
        } else {
            target.width()
        }
    }

    pub fn lifetime(self) -> Lifetime {
        match self {
            Self::Client(lifetime) | Self::Small(lifetime) | Self::Cleaner { lifetime, .. } => {
                lifetime
            }
            Self::Deletes => Lifetime::Short,
        }
    }
}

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

    fn is_rotational(&self) -> bool {
        self.live_zones().any(|zone| zone.queue().info().rotational)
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

pub struct OpenSegment {
    pub(super) lane: Lane,
    pub(super) accepting: bool,
    pub(super) writer: SegmentWriter,
    /// How far each ended member is flushed.
    pub(super) ended_at: Vec<u64>,
    /// A stripe stands if this many members hold it.
    pub(super) shards_min: usize,
    shard_bytes: usize,
    /// The most stripes in a block. It is 1 on drives that do not seek.
    rows_max: usize,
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
    pub fn new(config: &PoolConfig, lane: Lane, writer: SegmentWriter, reserve: u64) -> Self {
        Self {
            shards_min: writer.header.data_shards + config.min_write_shards() - config.k(),
            shard_bytes: config.shard_bytes(),
            rows_max: if writer.is_rotational() && !lane.is_narrow() {
                config.block_rows()
            } else {
                1
            },
            lane,
            accepting: true,
            ended_at: vec![0; writer.zones.len()],
            writer,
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

    /// About how many chunk bytes it has been given that are not durable yet.
    pub fn pending_bytes(&self) -> u64 {
        self.end.saturating_sub(self.durable) * self.writer.header.data_shards as u64
            + self.gathered_bytes() as u64
    }

    pub fn is_flushed(&self) -> bool {
        self.durable == self.end
    }

    pub fn is_rotational(&self) -> bool {
        self.writer.is_rotational()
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
        self.gathered.bytes()
    }

    pub fn logged(&self) -> impl Iterator<Item = Logged> {
        self.gathered.logged.iter().map(|&(logged, _)| logged)
    }

    /// Is set when the drives start on the gathered stripe.
    pub fn dispatched(&self) -> Arc<OnceLock<Instant>> {
        self.gathered.dispatched.clone()
    }

    /// What the gathered stripe can still take, with shards of up to `shard_bytes`.
    pub fn stripe_room(&self, shard_bytes: usize) -> Room {
        let payload_bytes = self.writer.payload_room(self.end, shard_bytes);
        Room {
            data_bytes: payload_bytes.saturating_sub(self.gathered_bytes()),
            log_bytes: None,
        }
    }

    /// How many full stripes the zones still take.
    fn stripes_left(&self) -> usize {
        ((self.writer.capacity - self.end) / (HEADER_BYTES + self.shard_bytes) as u64) as usize
    }

    /// What can still be gathered, in a block if the bytes `may_stack` and the zones have the room.
    pub fn room(&self, may_stack: bool) -> Room {
        let rows = self.rows_max.min(self.stripes_left().saturating_sub(1));
        if !may_stack || rows < 2 {
            return self.stripe_room(self.shard_bytes);
        }
        let stripe_bytes = self.writer.header.data_shards * self.shard_bytes;
        let log_bytes = stripe_bytes.saturating_sub(self.gathered.log_bytes);
        let data_bytes = rows * stripe_bytes - self.gathered.data_bytes;
        Room {
            data_bytes: if log_bytes > 0 { data_bytes } else { 0 },
            log_bytes: Some(log_bytes),
        }
    }

    /// Whether sealing what is gathered now would waste next to nothing, though it has room left.
    pub fn is_full_enough(&self) -> bool {
        self.gathered_bytes() >= self.room(true).data_bytes.max(1)
            && self.stripes_left() > self.rows_max + 1
    }

    /// About how many more chunk bytes the segment takes.
    pub fn room_bytes(&self) -> u64 {
        if self.accepting {
            self.stripe_room(usize::MAX).data_bytes as u64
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
            narrowed_by: k as i16 - self.writer.header.data_shards as i16,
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

    /// Ends what is gathered. The caller fills in the log from what is returned with it.
    pub(super) fn cut(&mut self) -> Option<(SealedStripes, Vec<LoggedExtents>)> {
        if self.gathered_bytes() == 0 {
            return None;
        }
        let mut gathered = std::mem::take(&mut self.gathered);
        let next = Header {
            offset: self.end,
            ..self.writer.header.clone()
        };
        let (rows, last) = gathered.lay_out(&next, next.data_shards * self.shard_bytes);
        let stripes = SealedStripes {
            rows,
            last,
            pieces: gathered.pieces,
            log: Vec::new(),
            zones: self.writer.zones.clone(),
            unwritten: self.unwritten.clone(),
            dispatched: gathered.dispatched,
        };
        self.unwritten
            .fetch_add(stripes.member_bytes(), Ordering::Relaxed);
        self.end = stripes.end();
        self.writer
            .live_zones()
            .for_each(|zone| zone.announce(self.end));
        Some((stripes, gathered.logged))
    }
}
