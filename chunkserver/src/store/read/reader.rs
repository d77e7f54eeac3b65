//! The task that reads ahead for a download.
//!
//! If the consumer stalls while memory is short, the task takes back what it has read, and reads
//! it again when asked.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::fetch::{self, Fetch, FetchOptions, Unreadable};
use super::outlet::{Outlet, PIECE_BYTES_MAX};
use super::sources::Sources;
use super::whole::{read_whole, whole_extent};
use crate::queue::Class;
use crate::runtime::memory::{Permit, Use};
use crate::store::chunk::{Chunk, StripeRange};
use crate::store::engine::Engine;
use crate::store::errors::closed;
use crate::store::ids::SegmentId;
use crate::store::segments::Layout;
use crate::store::shared::Shared;
use crate::store::stripe::Verified;
use crate::store::times::Times;
use crate::{Error, ErrorKind, Result};

const WINDOW_STRIPES_MAX: usize = 64;
/// How long a consumer may sit on a stripe while others wait for memory.
const PATIENCE: Duration = Duration::from_millis(250);

/// Who reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Client,
    /// A write that coalesces extents, or needs the CRC of a range.
    Internal,
    Defragment,
    /// Finding out whether a chunk is lost.
    LossCheck,
}

pub struct Reader {
    shared: Arc<Shared>,
    outlet: Arc<Outlet>,
    chunk: Chunk,
    pins: BTreeMap<SegmentId, Arc<Layout>>,
    purpose: Purpose,
    /// The end of what has been put in the outlet.
    given: u64,
    /// What no drive has been asked for.
    unasked: Range<u64>,
    fetches: VecDeque<(Fetch, Permit)>,
    /// Small after a stall, and doubled by each window that is consumed.
    window_bytes_max: u64,
    times: Times,
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.downloads.fetch_sub(1, Ordering::Relaxed);
        if self.purpose == Purpose::Client {
            self.times.add_to(&self.shared.read_times);
        }
        self.outlet
            .give(|ready| ready.error = ready.error.take().or_else(|| Some(closed())));
    }
}

impl Reader {
    /// Pins the segments that hold `range`.
    pub fn new(
        shared: &Arc<Shared>,
        engine: &Engine,
        outlet: Arc<Outlet>,
        chunk: Chunk,
        range: Range<u64>,
        purpose: Purpose,
    ) -> Self {
        let extents = chunk
            .extents
            .iter()
            .filter_map(|extent| extent.clip(&range));
        let segments = extents.filter_map(|extent| engine.segments().get(extent.segment));
        shared.downloads.fetch_add(1, Ordering::Relaxed);
        Self {
            shared: shared.clone(),
            outlet,
            pins: segments
                .map(|segment| (segment.id(), segment.layout().clone()))
                .collect(),
            chunk,
            purpose,
            given: range.start,
            unasked: range,
            fetches: VecDeque::new(),
            window_bytes_max: u64::MAX,
            times: Times::default(),
        }
    }

    fn sources(&self, layout: &Arc<Layout>) -> Sources {
        self.shared.look(|engine| Sources::new(engine, layout))
    }

    /// Whether a member has been rebuilt or moved since a read was planned through `layout`.
    fn has_moved(&self, layout: &Arc<Layout>) -> bool {
        let present = self.sources(layout).layout;
        let mut members = present.members.iter().zip(&layout.members);
        members.any(|(now, then)| now.place != then.place)
    }

    /// Drops the reads in flight, so that the rest is planned anew.
    fn ask_again(&mut self) {
        self.fetches.clear();
        self.unasked.start = self.given;
    }

    pub async fn run(mut self) {
        if let Err(error) = self.read().await {
            self.outlet.give(|ready| ready.error = Some(error));
        }
    }

    /// Reads a client's whole chunk in one go, where that pays.
    async fn try_whole(&mut self) -> Result<()> {
        let is_whole = self.purpose == Purpose::Client && self.unasked == (0..self.chunk.length);
        let extent = whole_extent(&self.shared, &self.chunk).filter(|_| is_whole);
        let Some((extent, pin)) = extent.zip(self.pins.values().next()) else {
            return Ok(());
        };
        let sources = self.sources(pin);
        let crc32c = self.chunk.crc32c;
        let read = read_whole(&self.shared, &sources, extent, crc32c, &mut self.times).await;
        drop(sources);
        let Some((pieces, permit)) = read else {
            return Ok(());
        };
        self.unasked.start = self.unasked.end;
        self.give(
            pieces.into_iter().map(Verified::without_crcs).collect(),
            permit,
        );
        self.shared.events.count("read_whole");
        self.await_consumer(0).await
    }

    /// Puts the next bytes in the outlet, and returns how many they are.
    fn give(&mut self, pieces: Vec<Verified>, permit: Permit) -> u64 {
        let bytes = pieces.iter().map(|piece| piece.bytes.len() as u64).sum();
        let permit = Arc::new(permit);
        self.given += bytes;
        self.outlet.give(|ready| {
            ready
                .pieces
                .extend(pieces.into_iter().map(|piece| (piece, permit.clone())));
            ready.bytes += bytes;
        });
        bytes
    }

    async fn read(&mut self) -> Result<()> {
        self.try_whole().await?;
        while self.given < self.unasked.end {
            if self.fetches.is_empty() && self.give_zeros() {
                self.await_consumer(0).await?;
                continue;
            }
            if self.fetches.len() <= 1 && !self.unasked.is_empty() {
                self.ask_window().await?;
            }
            let (mut fetch, permit) = self
                .fetches
                .pop_front()
                .expect("an empty window waits for memory");
            let outcome = fetch.finish(&mut self.times).await;
            let asked = fetch.sources.clone();
            let has_raced = fetch.has_raced;
            drop(fetch);
            let pieces = match outcome {
                Ok(pieces) => pieces,
                Err(_) if self.has_moved(&asked.layout) => {
                    self.ask_again();
                    continue;
                }
                Err(why) => return Err(self.explain(asked.layout.id, &why)),
            };
            let bytes = self.give(pieces, permit);
            // Each further stripe of the window would wait for the slow drive in turn.
            if has_raced && self.sources(&asked.layout).avoids_more_than(&asked) {
                self.ask_again();
            }
            drop(asked);
            self.await_consumer(
                if self.given == self.unasked.end || self.fetches.is_empty() {
                    0
                } else {
                    bytes
                },
            )
            .await?;
        }
        Ok(())
    }

    /// Gives out some zeros if they come next. Returns whether they did.
    fn give_zeros(&mut self) -> bool {
        static ZEROS: [u8; PIECE_BYTES_MAX] = [0; PIECE_BYTES_MAX];
        let next = self.chunk.extents_in(self.unasked.clone()).next();
        let Some(zeros) = next.filter(|extent| extent.is_zeros() && extent.at == self.given) else {
            return false;
        };
        let length = zeros.length.min(ZEROS.len() as u64);
        let piece = Verified::without_crcs(Bytes::from_static(&ZEROS[..length as usize]));
        self.give(vec![piece], self.shared.memory.overdraw(Use::Read, 0));
        self.unasked.start = self.given;
        true
    }

    /// The next stripes to read together: on rotating drives a whole run, to pay for one seek.
    fn plan_window(&self) -> Result<Vec<(Arc<Sources>, StripeRange)>> {
        let shared = &self.shared;
        let mut at = self.unasked.start;
        let cap = shared.memory.cap(Use::Read);
        let fair_share = 8 * cap / shared.downloads.load(Ordering::Relaxed).max(1);
        let mut window_bytes = shared
            .config
            .run_bytes()
            .min(cap)
            .min(fair_share)
            .min(self.window_bytes_max);
        let mut window: Vec<(Arc<Sources>, _)> = Vec::new();
        let mut planned_bytes = 0;
        let mut has_seeks = true;
        while at < self.unasked.end
            && planned_bytes < window_bytes
            && window.len() < WINDOW_STRIPES_MAX
        {
            let extents = &self.chunk.extents;
            let extent = extents
                .get(extents.partition_point(|extent| extent.range().end <= at))
                .filter(|extent| extent.at <= at);
            let found = extent.and_then(|extent| {
                Some((
                    extent.clip(
                        &(at..self
                            .unasked
                            .end
                            .min(at.saturating_add(self.window_bytes_max))),
                    )?,
                    self.pins.get(&extent.segment)?,
                ))
            });
            let Some((extent, layout)) = found else {
                return if window.is_empty() {
                    Err(self.lost_error())
                } else {
                    Ok(window)
                };
            };
            let known = window
                .iter()
                .rfind(|(sources, _)| sources.layout.id == layout.id);
            let sources = known.map_or_else(
                || Arc::new(self.sources(layout)),
                |(sources, _)| sources.clone(),
            );
            if window.is_empty() && !sources.is_rotational() {
                window_bytes = window_bytes.min(shared.config.stripe_bytes() as u64);
                has_seeks = false;
            }
            let mut stripe = extent.locate(at, shared.config.first_k);
            if !has_seeks && stripe.payload.len() < stripe.shard_bytes {
                // Decoding the end of one shard with the start of the next would read whole shards.
                let shard_end = (stripe.payload.start + 1).next_multiple_of(stripe.shard_bytes);
                stripe.payload.end = stripe.payload.end.min(shard_end);
            }
            at += stripe.payload.len() as u64;
            planned_bytes += (stripe.payload.len() * sources.amplification(&stripe)) as u64;
            window.push((sources, stripe));
        }
        Ok(window)
    }

    /// Queues the next window's reads. It waits for memory only if nothing else is being read.
    async fn ask_window(&mut self) -> Result<()> {
        let window = match self.plan_window() {
            Err(_) if !self.fetches.is_empty() => return Ok(()),
            window => window?,
        };
        let memory = &self.shared.memory;
        let purpose = Use::Read;
        let bytes = window
            .iter()
            .map(|(sources, stripe)| fetch::memory_bytes(sources, stripe))
            .sum();
        let started = Instant::now();
        let mut permit = match memory.try_take(purpose, bytes) {
            Some(permit) => permit,
            None if self.fetches.is_empty() => {
                let urgency = window[0].0.urgency();
                memory.take_for_read(bytes, urgency).await
            }
            None => return Ok(()),
        };
        self.times.queue += started.elapsed();

        let class = if matches!(self.purpose, Purpose::Client | Purpose::Internal) {
            Class::Client
        } else {
            Class::Background
        };
        let options = FetchOptions {
            class,
            memory: purpose,
            skips_gaps: self.chunk.fragmented || self.purpose == Purpose::Internal,
        };
        let mut segments = BTreeMap::new();
        // The drives may have changed while the window waited for its memory.
        for id in window.iter().map(|(planned, _)| planned.layout.id) {
            segments.entry(id).or_insert_with(|| {
                let sources = self.sources(&self.pins[&id]);
                (sources.loads(), Arc::new(sources))
            });
        }
        for (planned, stripe) in window {
            let (loads, sources) = &segments[&planned.layout.id];
            let share = permit.split(fetch::memory_bytes(&planned, &stripe));
            self.unasked.start += stripe.payload.len() as u64;
            self.fetches.push_back((
                Fetch::start(
                    &self.shared,
                    sources.clone(),
                    stripe,
                    loads.as_deref(),
                    options,
                ),
                share,
            ));
        }
        self.window_bytes_max = self.window_bytes_max.saturating_mul(2);
        Ok(())
    }

    /// Waits until the outlet holds no more than `bytes`.
    async fn await_consumer(&mut self, bytes: u64) -> Result<()> {
        let mut taken_back = false;
        let mut progress = (self.outlet.ready.lock().taken, Instant::now());
        loop {
            let woken = {
                let ready = self.outlet.ready.lock();
                if if taken_back {
                    ready.consumer.is_some()
                } else {
                    ready.bytes <= bytes
                } {
                    return Ok(());
                }
                timeout(PATIENCE, self.outlet.taken.notified())
            };
            let is_woken = woken.await.is_ok();
            // Taking part of a stripe wakes nobody, and counts as progress too.
            let taken = self.outlet.ready.lock().taken;
            if taken != progress.0 {
                progress = (taken, Instant::now());
            }
            if is_woken {
                continue;
            }
            let is_in_the_way = progress.1.elapsed() >= self.shared.config.settings.stall_timeout
                && self.holds_up_upkeep();
            if is_in_the_way || (!taken_back && self.shared.memory.is_short()) {
                self.take_back();
                taken_back = true;
                if self.given == self.unasked.end {
                    return Ok(());
                }
            }
            if is_in_the_way {
                return Err(self.give_way());
            }
        }
    }

    fn take_back(&mut self) {
        let mut ready = self.outlet.ready.lock();
        self.given -= std::mem::take(&mut ready.bytes);
        ready.pieces.clear();
        drop(ready);
        self.ask_again();
        self.window_bytes_max = PIECE_BYTES_MAX as u64;
        self.shared.events.count("read_taken_back");
    }

    /// Whether the zones that this read pins are needed by writers, or by a drive that is leaving.
    fn holds_up_upkeep(&self) -> bool {
        self.shared.look(|engine| {
            let is_outdated = |pin: &Arc<Layout>| {
                engine
                    .segments()
                    .get(pin.id)
                    .is_none_or(|segment| !Arc::ptr_eq(segment.layout(), pin))
            };
            let writers_wait = engine.uploads().wait_for_space();
            let is_awaited = match self.purpose {
                Purpose::Client => writers_wait || engine.drive_awaits_readers(),
                // The write that it feeds may be waiting for these very zones.
                Purpose::Internal => writers_wait,
                Purpose::Defragment | Purpose::LossCheck => false,
            };
            is_awaited && self.pins.values().any(is_outdated)
        })
    }

    /// The error of a read that ends so that its zones can be freed.
    fn give_way(&self) -> Error {
        if self.purpose == Purpose::Internal {
            self.shared.events.count("edit_gave_way");
            let message = "the pool is too full for this edit: no space came while it held the \
                           bytes to copy; try again, delete chunks, or add a drive";
            return Error::new(ErrorKind::PoolFull, message);
        }
        self.shared.events.count("reader_aborted");
        let message =
            "the download stalled while the pool needed the zones that it held; start it again";
        Error::new(ErrorKind::Aborted, message)
    }

    fn lost_error(&self) -> Error {
        let message = format!(
            "{:?} is beyond repair: more shards of a stripe are damaged than parity covers",
            self.chunk.key
        );
        Error::new(ErrorKind::DataLoss, message)
    }

    fn explain(&self, segment: SegmentId, why: &Unreadable) -> Error {
        self.shared.step(|engine| {
            if self.shared.tasks.stop.is_cancelled() {
                return closed();
            }
            // Its stripe may have fallen this very moment.
            engine.progress();
            let is_voided = engine.journal().was_voided(self.chunk.version);
            let is_retired = engine.segments().get(segment).is_none();
            if (why.for_now && !self.chunk.lost && !is_retired) || is_voided {
                return engine
                    .drives()
                    .unavailable(&format!("too few drives to read {:?}", self.chunk.key));
            }
            if is_retired && !self.chunk.lost {
                // Only this reader needed the segment, so repair has not kept it whole.
                return Error::new(
                    ErrorKind::Aborted,
                    "the download outlasted the old copy that it was reading; start it again",
                );
            }
            if self.purpose != Purpose::LossCheck && !self.chunk.lost {
                engine.note_hole(segment, why.stripe.clone());
            }
            self.lost_error()
        })
    }
}
