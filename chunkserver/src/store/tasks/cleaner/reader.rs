//! The first stage of a lane: finding a victim's chunks, and reading their bytes ahead.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::queue::Class;
use crate::runtime::memory::{Permit, Use};
use crate::store::chunk::{Chunk, StripeRange};
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::index::KeyPin;
use crate::store::pages::GroupReader;
use crate::store::read::{Fetch, FetchOptions, Sources, Unreadable, memory_bytes};
use crate::store::shared::Shared;
use crate::store::times::Times;

/// A lane reads this many windows ahead, if the memory is there.
const WINDOWS_AHEAD: u64 = 5;
/// The lanes' lists and notes take one part in this many of the memory budget.
pub const BOOKKEEPING_PARTS: u64 = 64;
/// A smaller move would cost a victim many short stripes.
const BOOKKEEPING_BYTES_MIN: u64 = 256 << 10;

/// What a lane's reader tells its copier.
pub enum Order {
    Begin(SegmentId),
    Window(Box<Window>),
    /// Makes the copies so far take effect, if that is safe, so that their notes leave memory.
    Apply,
    /// The rest of the victim cannot be listed, so the move is to be dropped.
    Stop,
    End,
}

pub enum Step {
    Begin(Box<Chunk>, KeyPin),
    /// Copies the chunk's bytes from `at` on, which lie in this part of a stripe.
    Copy {
        at: u64,
        stripe: StripeRange,
        read: ReadKey,
    },
    /// The chunk has no more bytes in the victim.
    Note,
}

/// Names one read of a window: a stripe's offset, and the shard if the stripe is part of a block.
/// The shards of such a stripe hold different chunks, so those between two live ones are not read.
pub type ReadKey = (u64, usize);

/// The pieces of a range of one stripe's payload, in order.
pub type StripeBytes = Result<Vec<Bytes>, Unreadable>;

/// Steps whose bytes are read in one sweep.
pub struct Window {
    pub sources: Arc<Sources>,
    pub steps: Vec<Step>,
    /// Each read, and where it starts in its stripe's payload.
    pub reads: BTreeMap<ReadKey, (usize, AbortOnDropHandle<Option<StripeBytes>>)>,
    _memory: (Permit, OwnedSemaphorePermit),
}

/// Queues the reads of part of a stripe at once. The memory is the caller's to account for.
pub fn read_stripe(
    shared: &Arc<Shared>,
    sources: &Arc<Sources>,
    stripe: StripeRange,
    loads: Option<&[u64]>,
) -> impl Future<Output = StripeBytes> + use<> {
    let mut fetch = Fetch::start(
        shared,
        sources.clone(),
        stripe,
        loads,
        FetchOptions {
            class: Class::Background,
            memory: Use::CleanerRead,
            skips_gaps: false,
        },
    );
    async move {
        let pieces = fetch.finish(&mut Times::default()).await?;
        Ok(pieces.into_iter().map(|piece| piece.bytes).collect())
    }
}

/// What a chunk takes in memory until its move has been applied, roughly.
fn note_bytes(chunk: &Chunk) -> u64 {
    let attributes = chunk
        .attributes
        .iter()
        .map(|(name, value)| 128 + name.len() + value.len());
    (256 + chunk.key.len() + attributes.sum::<usize>() + 80 * chunk.extents.len()) as u64
}

pub struct Reader<'a> {
    shared: &'a Arc<Shared>,
    orders: mpsc::UnboundedSender<Order>,
    window_bytes: u64,
    /// The memory for the notes of one move.
    bookkeeping_bytes: u64,
    /// In KiB, what the lane may still read ahead.
    ahead: Arc<Semaphore>,
    /// The next window: its steps, its reads, and the memory for both.
    steps: Vec<Step>,
    ranges: BTreeMap<ReadKey, StripeRange>,
    bytes: u64,
}

impl<'a> Reader<'a> {
    pub fn new(
        shared: &'a Arc<Shared>,
        lanes: usize,
        orders: mpsc::UnboundedSender<Order>,
    ) -> Self {
        let window_bytes = shared.config.cleaner_window_bytes(lanes);
        let lane_bytes = shared.config.memory_budget / BOOKKEEPING_PARTS / lanes as u64;
        Self {
            shared,
            orders,
            window_bytes,
            bookkeeping_bytes: (lane_bytes / 6).max(BOOKKEEPING_BYTES_MIN),
            ahead: Arc::new(Semaphore::new(
                ((WINDOWS_AHEAD * window_bytes) >> 10) as usize,
            )),
            steps: Vec::new(),
            ranges: BTreeMap::new(),
            bytes: 0,
        }
    }

    fn sources(&self, victim: SegmentId) -> Sources {
        self.shared.look(|engine| {
            let segment = engine.segments().get(victim).expect("a victim is held");
            Sources::new(engine, segment.layout())
        })
    }

    fn send(&self, order: Order) {
        // The copier outlives the reader.
        let _ = self.orders.send(order);
    }

    /// Reads the chunks of a victim that are `wanted`, in the order in which they lie.
    pub async fn read(
        &mut self,
        victim: SegmentId,
        wanted: impl Fn(&Engine, &Chunk) -> bool,
        is_stopped: impl Fn() -> bool,
    ) {
        self.send(Order::Begin(victim));
        let mut noted_bytes = 0;
        let mut copied_bytes = 0;
        // A rescue copies shared bytes once for each chunk, which can fill many segments.
        let segment_bytes = self.shared.look(|engine| engine.capacity().segment_bytes());
        let mut chunks = GroupReader::of_segment(self.shared, victim);
        while !is_stopped() {
            let next = chunks.next().await.inspect_err(|_| self.send(Order::Stop));
            let Ok(Some((chunk, pin))) = next else {
                break;
            };
            if !chunk.refers_to(victim) || !self.shared.look(|engine| wanted(engine, &chunk)) {
                continue;
            }
            if noted_bytes >= self.bookkeeping_bytes || copied_bytes > segment_bytes {
                self.send_window(victim).await;
                self.send(Order::Apply);
                noted_bytes = 0;
                copied_bytes = 0;
            }
            let own = (chunk.extents.iter()).filter(|extent| extent.segment == victim);
            copied_bytes += own.map(|extent| extent.length).sum::<u64>();
            noted_bytes += note_bytes(&chunk);
            self.add_chunk(victim, chunk, pin).await;
        }
        self.send_window(victim).await;
        self.send(Order::End);
    }

    async fn add_chunk(&mut self, victim: SegmentId, chunk: Chunk, pin: KeyPin) {
        let extents: Vec<_> = chunk
            .extents
            .iter()
            .copied()
            .filter(|extent| extent.segment == victim)
            .collect();
        if self.bytes + note_bytes(&chunk) > self.window_bytes {
            self.send_window(victim).await;
        }
        self.bytes += note_bytes(&chunk);
        self.steps.push(Step::Begin(Box::new(chunk), pin));
        let sources = self.sources(victim);
        for extent in extents {
            let mut at = extent.at;
            while at < extent.range().end {
                let stripe = extent.locate(at, self.shared.config.first_k);
                let shard = stripe.payload.start / stripe.shard_bytes;
                let read = (stripe.offset, if extent.extra_rows > 0 { shard } else { 0 });
                if self.bytes + self.widened(&sources, read, &stripe).1 > self.window_bytes {
                    self.send_window(victim).await;
                }
                let (range, more_bytes) = self.widened(&sources, read, &stripe);
                self.ranges.insert(read, range);
                self.bytes += more_bytes;
                let length = stripe.payload.len() as u64;
                self.steps.push(Step::Copy { at, stripe, read });
                at += length;
            }
        }
        self.steps.push(Step::Note);
    }

    /// One of the window's reads if it also covers `part`, and the memory that this adds.
    fn widened(&self, sources: &Sources, read: ReadKey, part: &StripeRange) -> (StripeRange, u64) {
        let Some(old) = self.ranges.get(&read) else {
            return (part.clone(), memory_bytes(sources, part));
        };
        let payload =
            old.payload.start.min(part.payload.start)..old.payload.end.max(part.payload.end);
        let new = StripeRange {
            payload,
            ..old.clone()
        };
        let more_bytes = memory_bytes(sources, &new).saturating_sub(memory_bytes(sources, old));
        (new, more_bytes)
    }

    /// Waits for memory, queues the window's reads, and passes it to the copier.
    async fn send_window(&mut self, victim: SegmentId) {
        if self.steps.is_empty() {
            return;
        }
        let shared = self.shared;
        let bytes = std::mem::take(&mut self.bytes);
        let share = self
            .ahead
            .clone()
            .acquire_many_owned((bytes.min(self.window_bytes) >> 10) as u32);
        let share = share.await.expect("the semaphore is never closed");
        let permit = shared
            .memory
            .take(Use::CleanerRead, bytes, shared.memory.ticket())
            .await;
        let sources = Arc::new(self.sources(victim));
        let loads = sources.loads();
        let reads = std::mem::take(&mut self.ranges)
            .into_iter()
            .map(|(key, stripe)| {
                let start = stripe.payload.start;
                // Each is verified in a task of its own, so that cleaning can use all cores.
                let read =
                    shared
                        .tasks
                        .spawn(read_stripe(shared, &sources, stripe, loads.as_deref()));
                (key, (start, AbortOnDropHandle::new(read)))
            });
        let reads = reads.collect();
        let steps = std::mem::take(&mut self.steps);
        self.send(Order::Window(Box::new(Window {
            sources,
            steps,
            reads,
            _memory: (permit, share),
        })));
    }
}
