//! Reading a range of one version of a chunk.
//!
//! A task reads ahead. If the consumer stalls while memory is short, the task takes back what it
//! has read, and reads it again when asked.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Sources;
use super::fetch::{self, Fetch, Unreadable};
use super::verified::Verified;
use crate::format::Chunk;
use crate::queue::Class;
use crate::store::extents::StripeRange;
use crate::store::memory::{Permit, Use};
use crate::store::shared::{Shared, Times, closed};
use crate::store::state::{Layout, State};
use crate::{ChunkInfo, Error, ErrorKind, Result};

const PIECE_BYTES_MAX: usize = 256 << 10;
const WINDOW_STRIPES_MAX: usize = 64;
/// How long a consumer may sit on a stripe while others wait for memory.
const PATIENCE: Duration = Duration::from_millis(250);

/// Who reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Purpose {
    Client,
    /// An upload that coalesces extents.
    Internal,
    Cleaner,
    /// Finding out whether a chunk is lost.
    Verdict,
}

/// The bytes of a get, in pieces of at most 256 KiB. Each has been verified.
///
/// Pieces are slices of the store's buffers, so copy those that you keep for long.
pub struct Download {
    chunk: ChunkInfo,
    remaining: u64,
    piece_bytes_max: usize,
    piece_crc: Option<u32>,
    outlet: Arc<Outlet>,
    _task: Option<AbortOnDropHandle<Option<()>>>,
}

#[derive(Default)]
struct Outlet {
    ready: Mutex<Ready>,
    taken: Notify,
}

#[derive(Default)]
struct Ready {
    pieces: VecDeque<(Verified, Arc<Permit>)>,
    bytes: u64,
    error: Option<Error>,
    /// Present while the consumer waits.
    consumer: Option<Waker>,
    /// How many pieces have been taken.
    taken: u64,
}

impl Outlet {
    fn give(&self, change: impl FnOnce(&mut Ready)) {
        let mut ready = self.ready.lock();
        change(&mut ready);
        ready
            .consumer
            .take()
            .inspect(|consumer| consumer.wake_by_ref());
    }
}

impl Download {
    /// Pins the segments of `range` at once, and starts to read.
    pub(in crate::store) fn start(
        shared: &Arc<Shared>,
        state: &State,
        chunk: Chunk,
        range: Range<u64>,
        purpose: Purpose,
    ) -> Self {
        let segments = chunk
            .extents
            .iter()
            .filter_map(|extent| extent.clip(&range))
            .filter_map(|extent| state.segments.get(extent.segment));
        let pins = segments
            .map(|segment| (segment.layout.id, segment.layout.clone()))
            .collect();
        let outlet = Arc::new(Outlet::default());
        let info = Chunk {
            extents: Vec::new(),
            key: chunk.key.clone(),
            attributes: chunk.attributes.clone(),
            ..chunk
        }
        .into_info();
        let remaining = range.end - range.start;
        shared.downloads.fetch_add(1, Ordering::Relaxed);
        let reader = Reader {
            shared: shared.clone(),
            outlet: outlet.clone(),
            chunk,
            pins,
            purpose,
            given: range.start,
            unasked: range,
            fetches: VecDeque::new(),
            window_bytes_max: u64::MAX,
            times: Times::default(),
        };
        let task =
            (remaining > 0).then(|| AbortOnDropHandle::new(shared.tasks.spawn(reader.run())));
        Self {
            chunk: info,
            remaining,
            piece_bytes_max: PIECE_BYTES_MAX,
            piece_crc: None,
            outlet,
            _task: task,
        }
    }

    /// The version that is being read.
    pub fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }

    /// Makes the next pieces no longer than `bytes`. A piece that has been taken is outside the
    /// budget, so the server takes only what it can send.
    #[cfg(feature = "grpc")]
    pub(crate) fn limit_pieces(&mut self, bytes: usize) {
        self.piece_bytes_max = bytes.max(1);
    }

    /// The CRC of the last piece, if it follows from those on the drives.
    #[cfg(feature = "grpc")]
    pub(crate) fn piece_crc(&self) -> Option<u32> {
        self.piece_crc
    }

    pub(in crate::store) async fn into_bytes(mut self) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(self.remaining as usize);
        while let Some(piece) = futures::TryStreamExt::try_next(&mut self).await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.remaining == 0 {
            return Poll::Ready(None);
        }
        let mut ready = this.outlet.ready.lock();
        let Some((front, _)) = ready.pieces.front_mut() else {
            if let Some(error) = ready.error.take() {
                this.remaining = 0;
                return Poll::Ready(Some(Err(error)));
            }
            if ready.consumer.replace(cx.waker().clone()).is_none() {
                this.outlet.taken.notify_one();
            }
            return Poll::Pending;
        };
        let (piece, crc) = front.take(this.piece_bytes_max);
        this.piece_crc = crc;
        if front.bytes.is_empty() {
            let (_, permit) = ready.pieces.pop_front().expect("it was there");
            if ready
                .pieces
                .front()
                .is_none_or(|(_, next)| !Arc::ptr_eq(next, &permit))
            {
                this.outlet.taken.notify_one();
            }
        }
        ready.bytes -= piece.len() as u64;
        ready.taken += 1;
        this.remaining -= piece.len() as u64;
        Poll::Ready(Some(Ok(piece)))
    }
}

struct Reader {
    shared: Arc<Shared>,
    outlet: Arc<Outlet>,
    chunk: Chunk,
    pins: BTreeMap<u64, Arc<Layout>>,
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
    async fn run(mut self) {
        if let Err(error) = self.read().await {
            self.outlet.give(|ready| ready.error = Some(error));
        }
    }

    async fn read(&mut self) -> Result<()> {
        while self.given < self.unasked.end {
            if self.fetches.len() <= 1 && !self.unasked.is_empty() {
                self.ask_window().await?;
            }
            let (fetch, permit) = self
                .fetches
                .pop_front()
                .expect("an empty window waits for memory");
            let segment = fetch.sources.layout.id;
            let pieces = fetch
                .finish(&mut self.times)
                .await
                .map_err(|why| self.explain(segment, &why))?;
            let (bytes, permit) = (
                pieces.iter().map(|piece| piece.bytes.len() as u64).sum(),
                Arc::new(permit),
            );
            self.given += bytes;
            self.outlet.give(|ready| {
                ready
                    .pieces
                    .extend(pieces.into_iter().map(|piece| (piece, permit.clone())));
                ready.bytes += bytes;
            });
            drop(permit);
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

    fn memory_use(&self) -> Use {
        if self.purpose == Purpose::Cleaner {
            Use::CleanerRead
        } else {
            Use::Read
        }
    }

    /// The next stripes to read together: on rotating drives a whole run, to pay for one seek.
    fn plan_window(&self) -> Result<Vec<(u64, StripeRange)>> {
        let (shared, mut at) = (&self.shared, self.unasked.start);
        let cap = shared.memory.cap(self.memory_use());
        let fair_share = 8 * cap / shared.downloads.load(Ordering::Relaxed).max(1);
        let mut window_bytes = shared
            .shape
            .run_bytes()
            .min(cap)
            .min(fair_share)
            .min(self.window_bytes_max);
        let mut window = Vec::new();
        while at < self.unasked.end
            && at - self.unasked.start < window_bytes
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
            if window.is_empty() && !Sources::new(&shared.state(), layout).is_rotational() {
                window_bytes = window_bytes.min(shared.shape.stripe_bytes() as u64);
            }
            let stripe = extent.locate(at, layout.data_shards);
            at += stripe.payload.len() as u64;
            window.push((extent.segment, stripe));
        }
        Ok(window)
    }

    /// Queues the next window's reads. It waits for memory only if nothing else is being read.
    async fn ask_window(&mut self) -> Result<()> {
        let window = match self.plan_window() {
            Err(_) if !self.fetches.is_empty() => return Ok(()),
            window => window?,
        };
        let (memory, purpose) = (&self.shared.memory, self.memory_use());
        let bytes = window
            .iter()
            .map(|(_, stripe)| fetch::memory_bytes(stripe))
            .sum();
        let started = Instant::now();
        let mut permit = match memory.try_take(purpose, bytes) {
            Some(permit) => permit,
            None if self.fetches.is_empty() => memory.take(purpose, bytes, memory.ticket()).await,
            None => return Ok(()),
        };
        self.times.queue += started.elapsed();

        let class = if matches!(self.purpose, Purpose::Client | Purpose::Internal) {
            Class::Client
        } else {
            Class::Background
        };
        let mut segments = BTreeMap::new();
        for &(id, _) in &window {
            segments.entry(id).or_insert_with(|| {
                let sources = Arc::new(Sources::new(&self.shared.state(), &self.pins[&id]));
                let loads = sources
                    .queues
                    .iter()
                    .map(|queue| queue.as_ref().map_or(0, |queue| queue.backlog_bytes()));
                (
                    sources.is_rotational().then(|| loads.collect::<Vec<_>>()),
                    sources.clone(),
                )
            });
        }
        for (id, stripe) in window {
            let (loads, sources) = &segments[&id];
            let share = permit.split(fetch::memory_bytes(&stripe));
            self.unasked.start += stripe.payload.len() as u64;
            self.fetches.push_back((
                Fetch::start(
                    &self.shared,
                    sources.clone(),
                    stripe,
                    loads.as_deref(),
                    class,
                    purpose,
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
            let is_woken = {
                let ready = self.outlet.ready.lock();
                if if taken_back {
                    ready.consumer.is_some()
                } else {
                    ready.bytes <= bytes
                } {
                    return Ok(());
                }
                if ready.taken != progress.0 {
                    progress = (ready.taken, Instant::now());
                }
                timeout(PATIENCE, self.outlet.taken.notified())
            };
            if is_woken.await.is_ok() {
                continue;
            }
            let is_in_the_way = progress.1.elapsed() >= self.shared.shape.settings.stall_timeout
                && self.holds_up_upkeep();
            if is_in_the_way || (!taken_back && self.shared.memory.is_short()) {
                self.take_back();
                taken_back = true;
                if self.given == self.unasked.end {
                    return Ok(());
                }
            }
            if is_in_the_way {
                self.shared.count("reader_aborted");
                return Err(Error::new(
                    ErrorKind::Aborted,
                    "the download stalled while the pool needed the zones that it held; start it again",
                ));
            }
        }
    }

    fn take_back(&mut self) {
        let mut ready = self.outlet.ready.lock();
        self.given -= std::mem::take(&mut ready.bytes);
        ready.pieces.clear();
        drop(ready);
        self.fetches.clear();
        (self.unasked.start, self.window_bytes_max) = (self.given, PIECE_BYTES_MAX as u64);
        self.shared.count("read_taken_back");
    }

    fn holds_up_upkeep(&self) -> bool {
        let state = self.shared.state();
        let is_outdated = |pin: &Arc<Layout>| {
            state
                .segments
                .get(pin.id)
                .is_none_or(|segment| !Arc::ptr_eq(&segment.layout, pin))
        };
        self.purpose == Purpose::Client
            && (state.cleaner.is_awaited() || state.drive_awaits_readers())
            && self.pins.values().any(is_outdated)
    }

    fn lost_error(&self) -> Error {
        let message = format!(
            "{:?} is beyond repair: more shards of a stripe are damaged than parity covers",
            self.chunk.key
        );
        Error::new(ErrorKind::DataLoss, message)
    }

    fn explain(&self, segment: u64, why: &Unreadable) -> Error {
        self.shared.step(|state| {
            if self.shared.tasks.stop.is_cancelled() {
                return closed();
            }
            // Its stripe may have fallen this very moment.
            state.progress();
            let is_voided = state.log.lost_until(self.chunk.version).is_some();
            let is_retired = state.segments.get(segment).is_none();
            if (why.for_now && !self.chunk.lost && !is_retired) || is_voided {
                return state.drive_error(
                    ErrorKind::Unavailable,
                    &format!("too few drives to read {:?}", self.chunk.key),
                );
            }
            if is_retired && !self.chunk.lost {
                // Only this reader needed the segment, so repair has not kept it whole.
                return Error::new(
                    ErrorKind::Aborted,
                    "the download outlasted the old copy that it was reading; start it again",
                );
            }
            if self.purpose != Purpose::Verdict && !self.chunk.lost {
                state.note_hole(segment, why.stripe.clone());
            }
            self.lost_error()
        })
    }
}
