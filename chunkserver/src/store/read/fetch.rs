//! Reading part of one stripe, through parity if a shard is missing, wrong or late.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, try_join};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryFutureExt};
use tokio::time::{Instant, timeout_at};

use super::sources::Sources;
use crate::format::{HEADER_BYTES, Header};
use crate::queue::{Class, Fault, Span};
use crate::runtime::memory::{Permit, Use};
use crate::store::chunk::StripeRange;
use crate::store::shared::Shared;
use crate::store::stripe::Verified;
use crate::store::stripe::decode::{self, Blocks, Shard};
use crate::store::times::Times;

/// A read of up to this much within one shard is one request, on any drive.
const SMALL_READ_BYTES_MAX: usize = 16 << 10;

type Answer = (usize, Blocks, Result<(Found, Span), Fault>);

/// What a member gave, before any of it is checked.
struct Found {
    header: Bytes,
    /// Where in the shard `data` begins.
    start: usize,
    data: Bytes,
}

#[derive(Clone, Copy, Default)]
struct Asked {
    blocks: Blocks,
    /// Those of them that are still expected in time.
    expected: Blocks,
    failed: bool,
}

/// Why a stripe could not be read.
pub struct Unreadable {
    /// A drive that is missing might have made the difference.
    pub for_now: bool,
    /// Where the stripe lies in its zones.
    pub stripe: Range<u64>,
}

/// How a fetch asks the drives.
#[derive(Clone, Copy)]
pub struct FetchOptions {
    pub class: Class,
    pub memory: Use,
    /// Asks for a header and for blocks far into its shard in two requests, and not for all that
    /// lies between them. That pays when many short extents are read. Drives that do not seek
    /// are asked in this way for all but small reads.
    pub skips_gaps: bool,
}

/// The reads of one stripe. They are queued as soon as it is made.
pub struct Fetch {
    shared: Arc<Shared>,
    pub sources: Arc<Sources>,
    stripe: StripeRange,
    options: FetchOptions,
    wanted: Vec<(usize, Blocks)>,
    /// Shard indexes, best first.
    order: Vec<usize>,
    header: Option<Header>,
    shards: Vec<Shard>,
    asked: Vec<Asked>,
    reads: FuturesUnordered<BoxFuture<'static, Answer>>,
    /// The reads that the caller's permit still covers, and permits for the others.
    prepaid: usize,
    overdrawn: Vec<Permit>,
    damaged: Vec<usize>,
    drive_is_missing: bool,
    /// A member was late, and others were asked in its place.
    pub has_raced: bool,
}

/// The memory that a fetch takes if nothing more goes wrong than the `sources` know of.
pub fn memory_bytes(sources: &Sources, stripe: &StripeRange) -> u64 {
    let ranges = decode::shard_ranges(&stripe.payload, stripe.shard_bytes);
    ranges
        .iter()
        .map(|(_, range)| {
            (HEADER_BYTES + decode::span(decode::blocks_of(range), stripe.shard_bytes).end) as u64
        })
        .sum::<u64>()
        * sources.amplification(stripe) as u64
}

impl Fetch {
    /// With `loads`, by member, a read of a whole stripe goes to the least busy k drives.
    pub fn start(
        shared: &Arc<Shared>,
        sources: Arc<Sources>,
        stripe: StripeRange,
        loads: Option<&[u64]>,
        options: FetchOptions,
    ) -> Self {
        let k = sources.layout.data_shards;
        let width = sources.width();
        let ranges = decode::shard_ranges(&stripe.payload, stripe.shard_bytes);
        let wanted: Vec<_> = ranges
            .iter()
            .map(|(index, range)| (*index, decode::blocks_of(range)))
            .collect();
        let loads = loads.filter(|_| wanted.len() == k);
        let mut order: Vec<usize> = (0..width).collect();
        order.sort_by_key(|&index| {
            let member = (index + stripe.rotation) % width;
            let is_extra = wanted.iter().all(|&(wanted, _)| wanted != index);
            // Decoding costs processor time, so parity has to be well ahead. The lead is the same
            // for a run's last, shorter stripe, which must come from the same drives.
            let load = loads.map_or(0, |loads| loads[member])
                + u64::from(is_extra) * 2 * shared.config.shard_bytes() as u64;
            (sources.reluctance(member, stripe.end()), load)
        });
        let mut fetch = Self {
            shared: shared.clone(),
            drive_is_missing: sources.awaits_drive,
            prepaid: wanted.len() * sources.amplification(&stripe),
            sources,
            stripe,
            options,
            wanted,
            order,
            header: None,
            shards: vec![Shard::default(); width],
            asked: vec![Asked::default(); width],
            reads: FuturesUnordered::new(),
            overdrawn: Vec::new(),
            damaged: Vec::new(),
            has_raced: false,
        };
        let is_first_choice = |&(index, _): &(usize, Blocks)| {
            fetch.order[..k].contains(&index) && fetch.sources.zone(fetch.member(index)).is_some()
        };
        if fetch.wanted.iter().all(is_first_choice) {
            fetch
                .wanted
                .clone()
                .into_iter()
                .for_each(|(index, blocks)| fetch.ask(index, blocks));
        } else {
            fetch.ask_enough();
        }
        fetch
    }

    fn member(&self, index: usize) -> usize {
        (index + self.stripe.rotation) % self.sources.width()
    }

    /// Asks for the header and the blocks.
    fn ask(&mut self, index: usize, blocks: Blocks) {
        self.asked[index].blocks = blocks;
        let Some((queue, zone)) = self.sources.zone(self.member(index)) else {
            return;
        };
        let Range { start, end } = decode::span(blocks, self.stripe.shard_bytes);
        let is_small = self.stripe.payload.len() <= SMALL_READ_BYTES_MAX;
        let skips_gap = self.options.skips_gaps || !(is_small || queue.info().rotational);
        let length = HEADER_BYTES + end;
        self.asked[index].expected = blocks;
        let read = |start: usize, end: usize| {
            queue.read(
                zone,
                self.stripe.offset + start as u64,
                end - start,
                self.options.class,
            )
        };
        let answer = move |result| (index, blocks, result);
        self.reads.push(if skips_gap && start > 0 {
            let both = try_join(read(0, HEADER_BYTES), read(HEADER_BYTES + start, length));
            both.map_ok(move |((header, _), (data, span))| {
                (
                    Found {
                        header,
                        start,
                        data,
                    },
                    span,
                )
            })
            .map(answer)
            .boxed()
        } else {
            let found = |mut data: Bytes| Found {
                header: data.split_to(HEADER_BYTES),
                start: 0,
                data,
            };
            read(0, length)
                .map_ok(move |(data, span)| (found(data), span))
                .map(answer)
                .boxed()
        });
        match self.prepaid.checked_sub(1) {
            Some(left) => self.prepaid = left,
            None => self.overdrawn.push(
                self.shared
                    .memory
                    .overdraw(self.options.memory, length as u64),
            ),
        }
    }

    /// Asks further members until every wanted block is here, on its way, or will have k beside it.
    fn ask_enough(&mut self) {
        let all = self.wanted.iter().fold(0, |all, &(_, blocks)| all | blocks);
        for index in self.order.clone() {
            let hoped = self
                .shards
                .iter()
                .zip(&self.asked)
                .map(|(shard, asked)| Shard {
                    good: shard.good | asked.expected,
                    ..Shard::default()
                });
            if decode::is_decodable(
                &hoped.collect::<Vec<_>>(),
                self.sources.layout.data_shards,
                &self.wanted,
            ) {
                return;
            }
            if self.asked[index].blocks != all && !self.asked[index].failed {
                self.ask(index, all);
            }
        }
    }

    fn take(&mut self, (index, blocks, result): Answer) {
        let member = self.member(index);
        if self.asked[index].blocks == blocks {
            self.asked[index].expected = 0;
        }
        let found = match result {
            Ok((found, _)) => found,
            Err(fault) => {
                self.asked[index].failed = true;
                match fault {
                    Fault::Io(_) => self.damaged.push(member),
                    _ => self.drive_is_missing = true,
                }
                return;
            }
        };
        let is_this_stripe = |header: &Header| {
            (header.shard_bytes, header.rotation) == (self.stripe.shard_bytes, self.stripe.rotation)
        };
        let Some(header) = self
            .sources
            .header(&found.header, member, self.stripe.offset)
            .filter(is_this_stripe)
        else {
            self.asked[index].failed = true;
            return self.damaged.push(member);
        };
        let shard = Shard::verify(
            self.header.get_or_insert(header),
            index,
            found.start,
            found.data,
            blocks,
        );
        if !shard.has(blocks) {
            self.damaged.push(member);
        }
        if shard.has(self.shards[index].good) {
            self.shards[index] = shard;
        }
    }

    fn patience(&self) -> Duration {
        self.sources.patience(self.wanted.len())
    }

    fn is_complete(&self) -> bool {
        decode::is_decodable(&self.shards, self.sources.layout.data_shards, &self.wanted)
    }

    async fn gather(&mut self, times: &mut Times) {
        let mut waiting_since = Instant::now();
        let mut asked_twice = false;
        let mut late_at =
            (self.options.class == Class::Client).then(|| waiting_since + self.patience());
        while !self.is_complete() {
            let answer = match late_at {
                Some(at) => timeout_at(at, self.reads.next()).await,
                None => Ok(self.reads.next().await),
            };
            match answer {
                Ok(Some(answer)) => {
                    if let (.., Ok((_, span))) = &answer {
                        times.queue += span.started - waiting_since;
                        times.device += span.ended - span.started.max(waiting_since);
                        waiting_since = waiting_since.max(span.ended);
                    }
                    self.take(answer);
                }
                // An error may have been a passing one.
                Ok(None) if !std::mem::replace(&mut asked_twice, true) => {
                    self.asked.fill(Asked::default())
                }
                Ok(None) => break,
                Err(_) => {
                    late_at = Some(Instant::now() + 2 * self.patience());
                    self.has_raced = true;
                    self.shared.events.count("read_raced");
                    for asked in self.asked.iter_mut().filter(|asked| asked.expected != 0) {
                        asked.expected = 0;
                        asked.failed = true;
                    }
                }
            }
            self.ask_enough();
        }
        times.process += waiting_since.elapsed();
    }

    /// The verified bytes, in order.
    pub async fn finish(&mut self, times: &mut Times) -> Result<Vec<Verified>, Unreadable> {
        self.gather(times).await;
        let started = Instant::now();
        let needs_parity = self
            .wanted
            .iter()
            .any(|&(index, blocks)| !self.shards[index].has(blocks));
        let codec = self.shared.config.codec(self.sources.layout.code());
        let pieces = self.header.as_ref().and_then(|header| {
            decode::payload(codec, header, &mut self.shards, &self.stripe.payload)
        });
        times.process += started.elapsed();
        let pieces = pieces.ok_or(Unreadable {
            for_now: self.drive_is_missing,
            stripe: self.stripe.offset..self.stripe.end(),
        })?;
        if needs_parity || !self.damaged.is_empty() {
            self.shared.events.count("read_through_parity");
        }
        let layout = &self.sources.layout;
        let offset = self.stripe.offset;
        for &member in &self.damaged {
            self.shared.step(|engine| {
                // A rebuild would leave a hole as it is, and have its chunks read again.
                let holes = engine.segments().holes().of(layout.id);
                if !holes.iter().any(|hole| hole.contains(&offset)) {
                    engine.note_damage(layout, member, offset);
                }
            });
        }
        Ok(pieces)
    }
}
