//! The second stage of a lane: placing the bytes that have been read, and a note for each chunk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::finisher::Copied;
use super::reader::{Order, Step, Window, read_stripe};
use crate::Lifetime;
use crate::runtime::memory::{Permit, Use};
use crate::store::chunk::{Chunk, Extent, StripeRange};
use crate::store::engine::{Blocked, Engine, VictimStage, WriteRun};
use crate::store::ids::{MoveId, SegmentId};
use crate::store::index::KeyPin;
use crate::store::read::Sources;
use crate::store::segments::Lane;
use crate::store::shared::Shared;
use crate::store::stripe::Piece;

/// A blocked lane gives up after this long. The lane that it waits for may need its memory.
const WAIT_MAX: Duration = Duration::from_secs(30);

/// The move cannot go on, and is dropped whole. Half of it would keep both the victim and the
/// copies alive.
struct Stopped;

/// The move that is being placed.
struct Current {
    victim: SegmentId,
    id: MoveId,
    lane: Lane,
    chunks: u64,
    /// Chunks with fewer bytes than this in the victim are laid down the columns of blocks.
    stacked_bytes_max: u64,
    /// The chunk that is being placed. There is none after one of its reads has failed.
    chunk: Option<Moving>,
    has_skipped: bool,
    is_stopped: bool,
}

struct Moving {
    chunk: Box<Chunk>,
    pin: KeyPin,
    run: WriteRun,
    copied: Vec<Range<u64>>,
}

pub struct Copier<'a> {
    shared: &'a Arc<Shared>,
    lane: usize,
    finisher: mpsc::Sender<Copied>,
    /// The previous move, while the next one may yet fill up its last stripe.
    unflushed: Option<Copied>,
    /// Covers a gathered block. Without it the lane writes single stripes.
    block_memory: Option<Permit>,
}

impl<'a> Copier<'a> {
    pub fn new(shared: &'a Arc<Shared>, lane: usize, finisher: mpsc::Sender<Copied>) -> Self {
        Self {
            shared,
            lane,
            finisher,
            unflushed: None,
            block_memory: None,
        }
    }

    pub async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        while let Some(Order::Begin(victim)) = orders.recv().await {
            let mut current = self.begin(victim);
            loop {
                match orders.recv().await {
                    Some(Order::Window(window)) => {
                        if !current.is_stopped {
                            current.is_stopped = self.copy(&mut current, *window).await.is_err();
                        }
                        self.flush_previous().await;
                    }
                    Some(Order::Apply)
                        if current.is_stopped || !self.shared.look(may_apply_part) => {}
                    Some(Order::Apply) => {
                        let next = self.begin(victim);
                        self.end(std::mem::replace(&mut current, next), false).await;
                    }
                    Some(Order::Stop) => current.is_stopped = true,
                    Some(Order::End) => break,
                    Some(Order::Begin(_)) | None => unreachable!("the reader ends each victim"),
                }
            }
            self.end(current, true).await;
            if orders.is_empty() {
                self.flush_previous().await;
                self.block_memory = None;
            }
        }
    }

    /// Returns the bytes from which a chunk of the victim is too long for a block, or 0 if none is
    /// to be written. Blocks need memory that clients can spare, and fill a zone a little less well.
    fn plan_blocks(&mut self, victim: SegmentId) -> u64 {
        let shared = self.shared;
        let (bytes_max, has_slack) = shared.look(|engine| {
            let space = engine.space();
            let zones = engine
                .segments()
                .get(victim)
                .map_or(0, |segment| segment.layout().members.len());
            let is_sparse =
                engine.index().live_bytes_in(victim) < space.bytes_in(zones as u64) / 10 * 9;
            (
                engine.shared_bytes_max() as u64,
                is_sparse || space.has_room_for_clients(),
            )
        });
        let wants_blocks = has_slack && bytes_max >= shared.config.stripe_bytes() as u64;
        self.block_memory = None;
        if wants_blocks {
            self.block_memory = shared.memory.try_take(
                Use::Read,
                (shared.config.block_rows() * shared.config.stripe_bytes()) as u64,
            );
        }
        self.block_memory.as_ref().map_or(0, |_| bytes_max)
    }

    fn begin(&mut self, victim: SegmentId) -> Current {
        let (id, lifetime) = self.shared.quiet_step(|engine| {
            let has_slots = engine
                .drives()
                .iter()
                .all(|drive| drive.slots().cleaner > 1);
            let lifetime = engine
                .segments()
                .get(victim)
                .filter(|_| has_slots)
                .map_or(Lifetime::Medium, |segment| segment.lifetime());
            engine.set_victim_stage(victim, VictimStage::Copying);
            (engine.begin_move(Some(victim)), lifetime)
        });
        let lane = Lane::Cleaner {
            number: self.lane,
            lifetime,
        };
        Current {
            victim,
            id,
            lane,
            chunks: 0,
            stacked_bytes_max: self.plan_blocks(victim),
            chunk: None,
            has_skipped: false,
            is_stopped: false,
        }
    }

    async fn end(&mut self, current: Current, is_last: bool) {
        self.flush_previous().await;
        let Current {
            victim,
            id,
            has_skipped,
            is_stopped,
            ..
        } = current;
        if is_last {
            self.shared.step(|engine| {
                engine.set_victim_stage(victim, VictimStage::Copied);
                engine.note_copied(victim, if is_stopped { 0 } else { u64::MAX });
            });
        }
        self.unflushed = Some(Copied {
            victim,
            id,
            has_skipped,
            is_stopped,
            is_last,
        });
    }

    async fn flush_previous(&mut self) {
        if let Some(copied) = self.unflushed.take() {
            self.shared
                .quiet_step(|engine| engine.flush_move(copied.id));
            // The finisher outlives the copier.
            let _ = self.finisher.send(copied).await;
        }
    }

    async fn copy(&mut self, current: &mut Current, mut window: Window) -> Result<(), Stopped> {
        // Placing a whole window at once gives the drives one long write.
        let mut stripes = BTreeMap::new();
        for (key, (start, read)) in std::mem::take(&mut window.reads) {
            let read = read.await.ok().flatten().ok_or(Stopped)?;
            stripes.extend(read.ok().map(|pieces| (key, (start, pieces))));
        }
        for step in std::mem::take(&mut window.steps) {
            match (step, current.chunk.take()) {
                (Step::Begin(chunk, pin), _) => current.begin_chunk(chunk, pin),
                (_, None) => {}
                (Step::Copy { at, stripe, read }, Some(mut moving)) => {
                    let shared = stripes
                        .get(&read)
                        .map(|(start, pieces)| cut(pieces, *start, &stripe));
                    let pieces = match shared {
                        Some(pieces) => Some(pieces),
                        None => {
                            self.read_alone(&window.sources, &moving.chunk, &stripe)
                                .await
                        }
                    };
                    let Some(pieces) = pieces else {
                        current.has_skipped = true;
                        continue;
                    };
                    moving.add(at, pieces);
                    self.place(
                        current,
                        |engine| engine.place(&mut moving.run),
                        stripe.payload.len(),
                    )
                    .await?;
                    current.chunk = Some(moving);
                }
                (
                    Step::Note,
                    Some(Moving {
                        chunk,
                        pin,
                        mut run,
                        copied,
                    }),
                ) => {
                    self.place(
                        current,
                        |engine| engine.place_note(&mut run, &chunk, &pin, &copied),
                        0,
                    )
                    .await?;
                }
            }
        }
        Ok(())
    }

    /// Reads one chunk's part of a stripe whose shared read has failed: what lies between the
    /// chunks may be gone.
    async fn read_alone(
        &self,
        sources: &Arc<Sources>,
        chunk: &Chunk,
        stripe: &StripeRange,
    ) -> Option<Vec<Bytes>> {
        let read = read_stripe(self.shared, sources, stripe.clone(), None).await;
        if let Err(why) = &read
            && !why.for_now
            && !chunk.lost
        {
            self.shared
                .step(|engine| engine.note_hole(sources.layout.id, why.stripe.clone()));
        }
        read.ok()
            .map(|pieces| cut(&pieces, stripe.payload.start, stripe))
    }

    /// Takes a placing step that copies `bytes`, at the pace of the drives.
    async fn place(
        &mut self,
        current: &Current,
        mut step: impl FnMut(&mut Engine) -> Result<(), Blocked>,
        bytes: usize,
    ) -> Result<(), Stopped> {
        let shared = self.shared;
        let victim = current.victim;
        drop(
            shared
                .memory
                .take(Use::CleanerWrite, 1, shared.memory.ticket())
                .await,
        );
        let mut attempt = |engine: &mut Engine| {
            if engine.moves().has_failed(current.id) || engine.is_closing() {
                return Some(Err(Stopped));
            }
            let outcome = step(engine);
            engine.set_victim_stage(
                victim,
                if outcome.is_ok() {
                    VictimStage::Copying
                } else {
                    VictimStage::Blocked
                },
            );
            let may_pass = match outcome {
                Ok(()) => {
                    engine.note_copied(victim, bytes as u64);
                    return Some(Ok(()));
                }
                Err(Blocked::Soon) => true,
                Err(Blocked::Space) => segments_are_coming(engine),
                Err(_) => false,
            };
            (!may_pass || engine.checkpoints().stuck().is_some()).then_some(Err(Stopped))
        };
        if let Some(outcome) = shared.step(&mut attempt) {
            return outcome;
        }
        self.flush_previous().await;
        timeout(WAIT_MAX, shared.until(attempt))
            .await
            .unwrap_or(Err(Stopped))
    }
}

/// Whether part of a victim may move by itself. That keeps both the victim and its copies alive, so
/// it must leave the cleaner a segment to go on with after a failure or a restart.
fn may_apply_part(engine: &Engine) -> bool {
    let space = engine.space();
    space.free > space.checkpoint_reserve
}

/// Whether segments will be freed without this lane's help. A victim takes at most one new segment
/// and then frees its own, so lanes that wait for each other always get on.
fn segments_are_coming(engine: &mut Engine) -> bool {
    let is_moving = |stage| matches!(stage, VictimStage::Copying | VictimStage::Copied);
    engine.free_dead_segments()
        || engine
            .moves()
            .victims()
            .any(|victim| is_moving(victim.stage))
}

/// The bytes of `part` among pieces that hold its stripe's payload from `start` on.
fn cut(pieces: &[Bytes], mut start: usize, part: &StripeRange) -> Vec<Bytes> {
    let cuts = pieces.iter().filter_map(|piece| {
        let within = |at: usize| at.clamp(start, start + piece.len()) - start;
        let range = within(part.payload.start)..within(part.payload.end);
        start += piece.len();
        // A short slice would keep its whole shard in memory.
        let is_short = range.len() < part.shard_bytes / 2;
        (!range.is_empty()).then(|| {
            if is_short {
                Bytes::copy_from_slice(&piece[range])
            } else {
                piece.slice(range)
            }
        })
    });
    cuts.collect()
}

impl Current {
    fn begin_chunk(&mut self, chunk: Box<Chunk>, pin: KeyPin) {
        let mut run = WriteRun::for_move(self.id, self.chunks, self.lane);
        self.chunks += 1;
        let own = (chunk.extents.iter()).filter(|extent| extent.segment == self.victim);
        run.may_stack = own.map(|extent| extent.length).sum::<u64>() < self.stacked_bytes_max;
        // Extents that lie elsewhere, and that only the victim's log states, are stated again.
        let restated = chunk
            .extents
            .iter()
            .filter(|extent| extent.noted_in == Some(self.victim));
        run.extents = restated
            .map(|extent| Extent {
                noted_in: None,
                ..*extent
            })
            .collect();
        self.chunk = Some(Moving {
            chunk,
            pin,
            run,
            copied: Vec::new(),
        });
    }
}

impl Moving {
    fn add(&mut self, mut at: u64, pieces: Vec<Bytes>) {
        if self.copied.last().is_none_or(|last| last.end != at) {
            self.copied.push(at..at);
        }
        for data in pieces {
            let length = data.len() as u64;
            self.run.pieces.push_back(Piece {
                at,
                data,
                block_crcs: Vec::new(),
                permit: None,
            });
            at += length;
        }
        self.copied.last_mut().expect("just added").end = at;
    }
}
