//! Reading a segment stripe by stripe, going by the headers: for recovery, scrub and repair.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone};
use prost::Message;

use super::sources::Sources;
use crate::device::AlignedBuf;
use crate::format::{HEADER_BYTES, Header, Log};
use crate::queue::{Class, Fault, Queue};
use crate::store::chunk::Entry;
use crate::store::config::PoolConfig;
use crate::store::stripe::decode::{self, Shard};

const REQUEST_BYTES: u64 = 1 << 20;

type ReadAhead = MaybeDone<BoxFuture<'static, Option<Bytes>>>;

/// What a member showed of a stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    NotAsked,
    /// Its drive is missing, or it has none.
    Missing,
    ReadError,
    /// It was read, and the stripe is not there in full.
    Lacking,
    Whole,
}

/// One stripe, or one block in which no member has a header.
pub struct Scanned {
    config: Arc<PoolConfig>,
    data_shards: usize,
    pub range: Range<u64>,
    pub header: Option<Header>,
    /// By member.
    pub seen: Vec<Seen>,
    /// By member, whether it shows any part of the stripe, even a damaged one.
    pub has_trace: Vec<bool>,
    /// By member, whether its zone starts here and still holds an older segment.
    pub is_unreset: Vec<bool>,
    /// By shard index.
    shards: Vec<Shard>,
}

impl Scanned {
    fn wanted(
        header: &Header,
        members: impl Iterator<Item = usize>,
    ) -> Vec<(usize, decode::Blocks)> {
        members
            .map(|member| {
                (
                    header.shard_on(member),
                    decode::blocks_of(&(0..header.shard_bytes)),
                )
            })
            .collect()
    }

    fn can_give(&self, members: impl Iterator<Item = usize>) -> bool {
        self.header.as_ref().is_some_and(|header| {
            decode::is_decodable(
                &self.shards,
                header.data_shards,
                &Self::wanted(header, members),
            )
        })
    }

    pub fn is_decodable(&self) -> bool {
        self.can_give(0..self.seen.len())
    }

    /// Whether the stripe could be decoded if `count` more members were whole.
    pub fn is_decodable_with(&self, count: usize) -> bool {
        let lacking = self.data_shards.saturating_sub(count);
        match &self.header {
            Some(header) => {
                let wanted = Self::wanted(header, 0..self.seen.len());
                decode::is_decodable(&self.shards, lacking, &wanted)
            }
            None => lacking == 0,
        }
    }

    /// What a member should hold, and whether that is all of it: unknown blocks are zeros.
    pub fn member_parts(&mut self, member: usize) -> (Vec<Bytes>, bool) {
        let mut block = AlignedBuf::new(HEADER_BYTES);
        let Some(header) = &self.header else {
            block.fill(0);
            return (vec![block.freeze()], false);
        };
        header.encode(member, &mut block);
        let wanted = Self::wanted(header, [member].into_iter());
        decode::rebuild(
            self.config.codec(header.code()),
            header,
            &mut self.shards,
            &wanted,
        );
        let shard = &self.shards[wanted[0].0];
        let blocks = wanted[0].1;
        (vec![block.freeze(), shard.data.clone()], shard.has(blocks))
    }

    /// The payload from `start` on.
    pub fn payload(&mut self, start: usize) -> Option<Vec<Bytes>> {
        let header = self.header.as_ref()?;
        let pieces = decode::payload(
            self.config.codec(header.code()),
            header,
            &mut self.shards,
            &(start..header.payload_bytes),
        )?;
        Some(pieces.into_iter().map(|piece| piece.bytes).collect())
    }

    /// The entries of the stripe's log that are safe to compute with.
    pub fn entries(&mut self) -> Option<Vec<Entry>> {
        let header = self.header.as_ref()?;
        let log = self
            .payload(header.payload_bytes - header.log_bytes)?
            .concat();
        let records = Log::decode(&log[..]).ok()?.entries;
        Some(records.into_iter().filter_map(Entry::from_record).collect())
    }
}

/// Reads one member in order, and ahead in bursts, so that its drive seeks once for each.
struct Cursor {
    queue: Queue,
    zone: u32,
    class: Class,
    /// Nothing is written from here on.
    end: u64,
    ahead: VecDeque<(Range<u64>, ReadAhead)>,
    /// Zero for a member that is read only when the others are not enough.
    burst_bytes: u64,
}

impl Cursor {
    fn read_ahead(&mut self, range: &Range<u64>) {
        while self
            .ahead
            .pop_front_if(|(request, _)| request.end <= range.start)
            .is_some()
        {}
        let mut at = self
            .ahead
            .back()
            .map_or(range.start, |(request, _)| request.end);
        if self.burst_bytes == 0 || at >= range.end + self.burst_bytes / 2 {
            return;
        }
        let until = self.end.min(range.end.max(at) + self.burst_bytes);
        while at < until {
            let end = until.min(at + REQUEST_BYTES);
            let read = self
                .queue
                .read(self.zone, at, (end - at) as usize, self.class);
            self.ahead.push_back((
                at..end,
                MaybeDone::Future(read.map(|result| result.ok().map(|(data, _)| data)).boxed()),
            ));
            at = end;
        }
    }

    async fn bytes(&mut self, range: Range<u64>) -> Result<Bytes, Seen> {
        if range.end > self.end {
            return Err(Seen::Lacking);
        }
        self.read_ahead(&range);
        let length = (range.end - range.start) as usize;
        let mut parts = Vec::new();
        for (request, read) in self
            .ahead
            .iter_mut()
            .take_while(|(request, _)| request.start < range.end)
        {
            (&mut *read).await;
            let within = |at: u64| (at.clamp(request.start, request.end) - request.start) as usize;
            if let MaybeDone::Done(Some(data)) = read {
                parts.push(data.slice(within(range.start)..within(range.end)));
            }
        }
        if parts.iter().map(Bytes::len).sum::<usize>() == length {
            return Ok(AlignedBuf::join(parts, length));
        }
        // A large read that failed says nothing about this part of it.
        match self
            .queue
            .read(self.zone, range.start, length, self.class)
            .await
        {
            Ok((data, _)) => Ok(data),
            Err(Fault::Io(_)) => Err(Seen::ReadError),
            Err(_) => Err(Seen::Missing),
        }
    }
}

pub struct Walker {
    config: Arc<PoolConfig>,
    pub sources: Sources,
    cursors: Vec<Option<Cursor>>,
    /// The members that are read, best first.
    order: Vec<usize>,
    /// The members whose shards are needed.
    wanted: Vec<usize>,
    range: Range<u64>,
}

impl Walker {
    /// How far ahead a member is read, in a segment of `width`.
    pub fn burst_bytes(config: &PoolConfig, width: usize) -> u64 {
        (config.memory_budget / 16 / width as u64)
            .min(8 << 20)
            .next_multiple_of(HEADER_BYTES as u64)
    }

    /// Reads every member, and one on a failed drive only where the others are not enough.
    pub fn all(
        config: &Arc<PoolConfig>,
        sources: Sources,
        range: Range<u64>,
        class: Class,
    ) -> Self {
        let members: Vec<usize> = (0..sources.width()).collect();
        let mut order = members.clone();
        order.sort_by_key(|&member| sources.is_last_resort(member));
        let eager = order.partition_point(|&member| !sources.is_last_resort(member));
        Self::new(config, sources, range, class, order, eager, members)
    }

    /// Reads the first `eager` members of `order`, and the others only if `wanted` needs them.
    pub fn new(
        config: &Arc<PoolConfig>,
        sources: Sources,
        range: Range<u64>,
        class: Class,
        order: Vec<usize>,
        eager: usize,
        wanted: Vec<usize>,
    ) -> Self {
        let cursor = |member| {
            let (queue, zone) = sources.zone(member)?;
            let burst_bytes = if order[..eager].contains(&member) {
                Self::burst_bytes(config, sources.width())
            } else {
                0
            };
            Some(Cursor {
                queue: queue.clone(),
                zone,
                class,
                end: range.end.min(queue.geometry().zone_bytes),
                ahead: VecDeque::new(),
                burst_bytes,
            })
        };
        let cursors = (0..sources.width()).map(cursor).collect();
        Self {
            config: config.clone(),
            sources,
            cursors,
            order,
            wanted,
            range,
        }
    }

    /// Takes what lies past a write pointer as lacking. Only for drives not written since their report.
    pub fn within_write_pointers(mut self) -> Self {
        for cursor in self.cursors.iter_mut().flatten() {
            cursor.end = cursor
                .end
                .min(cursor.queue.geometry().written_bytes(cursor.zone));
        }
        self
    }

    fn is_eager(&self, member: usize) -> bool {
        self.cursors[member]
            .as_ref()
            .is_none_or(|cursor| cursor.burst_bytes > 0)
    }

    async fn bytes(&mut self, member: usize, range: Range<u64>) -> Result<Bytes, Seen> {
        self.cursors[member]
            .as_mut()
            .ok_or(Seen::Missing)?
            .bytes(range)
            .await
    }

    pub async fn next(&mut self) -> Option<Scanned> {
        let offset = self.range.start;
        let block = offset..offset + HEADER_BYTES as u64;
        if block.end > self.range.end {
            return None;
        }
        self.cursors
            .iter_mut()
            .flatten()
            .for_each(|cursor| cursor.read_ahead(&block));
        let width = self.sources.width();
        let mut scanned = Scanned {
            config: self.config.clone(),
            data_shards: self.sources.layout.data_shards,
            range: block.clone(),
            header: None,
            seen: vec![Seen::NotAsked; width],
            has_trace: vec![false; width],
            is_unreset: vec![false; width],
            shards: vec![Shard::default(); width],
        };
        for member in self.order.clone() {
            let read = self.bytes(member, block.clone()).await;
            scanned.header = read
                .as_ref()
                .ok()
                .and_then(|bytes| self.sources.header(bytes, member, offset));
            if scanned.header.is_some() {
                break;
            }
            let is_damaged = |bytes: &Bytes| Header::is_damaged(bytes, self.config.pool);
            scanned.has_trace[member] = read.as_ref().is_ok_and(is_damaged);
            scanned.seen[member] = read.err().unwrap_or(Seen::Lacking);
        }
        if let Some(header) = scanned.header.clone() {
            scanned.range.end = header.end();
            for member in self.order.clone() {
                if self.is_eager(member) || !scanned.can_give(self.wanted.iter().copied()) {
                    scanned.seen[member] = self
                        .read_shard(&header, member, &mut scanned)
                        .await
                        .unwrap_or_else(|seen| seen);
                }
            }
        }
        self.range.start = scanned.range.end;
        tokio::task::consume_budget().await;
        Some(scanned)
    }

    async fn read_shard(
        &mut self,
        header: &Header,
        member: usize,
        scanned: &mut Scanned,
    ) -> Result<Seen, Seen> {
        let bytes = self.bytes(member, header.offset..header.end()).await?;
        scanned.is_unreset[member] =
            header.offset == 0 && self.sources.is_older_header(&bytes, member);
        let index = header.shard_on(member);
        let blocks = decode::blocks_of(&(0..header.shard_bytes));
        let shard = Shard::verify(header, index, 0, bytes.slice(HEADER_BYTES..), blocks);
        if self.sources.header(&bytes, member, header.offset).as_ref() != Some(header) {
            // Space that was never written reads as zeros, and so passes for a shard of zeros.
            let has_good_block = shard.good != 0 && bytes.iter().any(|&byte| byte != 0);
            scanned.has_trace[member] =
                has_good_block || Header::is_damaged(&bytes, self.config.pool);
            return Ok(Seen::Lacking);
        }
        let is_whole = shard.has(blocks);
        scanned.has_trace[member] = true;
        scanned.shards[index] = shard;
        Ok(if is_whole { Seen::Whole } else { Seen::Lacking })
    }
}
