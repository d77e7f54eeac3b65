//! Deciding what to append to the checkpoint next, and publishing its roots.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::base::BaseCursor;
use super::chain::{Chain, Failure};
use crate::format::{Item, LostNumbers, Root, epoch_of};
use crate::runtime::worker::Worker;
use crate::store::engine::{Engine, Increment, SegmentChanges};
use crate::store::ids::SegmentId;
use crate::store::index::IndexChanges;
use crate::store::segments::Segment;
use crate::store::shared::Shared;
use crate::store::tasks::roots::publish;

/// After this many failures in a row, those who wait for a checkpoint are told.
const FAILURES_MAX: u32 = 6;
/// A merge begins when it would drop half as much as a base takes, and at least this much or one segment.
const MERGE_BYTES_MIN: u64 = 16 << 20;
/// A merge does not outlive the process, so short runs only add to the chain. A start that finds it
/// this many times as long as is worth a merge writes a new base first.
const GROWTH_MAX: f64 = 4.0;
/// Between two increments a merge writes this many stripes, or twice the last increment.
const SLICE_STRIPES: usize = 4;
/// The longest that a checkpoint waits for the writes in flight.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A new base that is being appended.
struct Merge {
    /// How many of the chain's segments come before the base.
    old_segments: usize,
    cursor: BaseCursor,
}

struct Checkpointer {
    shared: Arc<Shared>,
    worker: Worker,
    chain: Chain,
    /// The segments that the last durable root names.
    published: Vec<SegmentId>,
    root_number: u64,
    merge: Option<Merge>,
    /// Changes that were taken from the engine and are not committed yet.
    unsaved_index: IndexChanges,
    unsaved_segments: SegmentChanges,
    /// What a base took when the chain's own began, and what the chain has grown by since.
    chain_bytes: u64,
    last_increment_bytes: usize,
    failures: u32,
}

/// What the segments take on the drives, without parity.
fn stored_bytes(engine: &Engine, segments: &[SegmentId]) -> u64 {
    let segments = segments.iter().filter_map(|&id| engine.segments().get(id));
    segments
        .map(|segment| segment.length() * segment.layout().data_shards as u64)
        .sum()
}

pub async fn run(shared: Arc<Shared>, worker: Worker, segments: Vec<SegmentId>, root_number: u64) {
    let published = shared.look(|engine| {
        let segments = engine.segments().checkpoint_segments();
        segments.map(Segment::id).collect()
    });
    let mut task = Checkpointer {
        chain_bytes: shared.look(|engine| stored_bytes(engine, &segments).max(engine.base_bytes())),
        chain: Chain::new(shared.clone(), segments),
        shared,
        worker: worker.clone(),
        published,
        root_number,
        merge: None,
        unsaved_index: IndexChanges::default(),
        unsaved_segments: SegmentChanges::new(),
        last_increment_bytes: 0,
        failures: 0,
    };
    if task.shared.look(|engine| task.growth(engine)) > GROWTH_MAX {
        task.start_over();
    }
    loop {
        let has_work = |engine: &Engine| {
            task.merge.is_some() || engine.checkpoints().is_pending() || task.merge_is_due(engine)
        };
        task.shared.wait_for(has_work).await;
        let _round = worker.begin();

        task.await_quorum().await;
        match task.take_turn().await {
            Ok(()) => worker.clear_failure(),
            Err(Failure::NeedsNewBase) => task.start_over(),
            Err(Failure::Drives) => {
                task.close_chain();
                task.back_off().await;
            }
        }
    }
}

impl Checkpointer {
    /// How long the chain is, where more than 1 is worth a merge.
    fn growth(&self, engine: &Engine) -> f64 {
        let bytes_max =
            (engine.base_bytes() / 2).max(MERGE_BYTES_MIN.min(engine.capacity().segment_bytes()));
        // Each start and each failed write leaves a segment that is mostly empty.
        let segments_max = (2 * engine.space().base_segments + 2).max(4);
        let segments = self.chain.segments().len();
        let dead_bytes = self.chain_bytes.saturating_sub(engine.base_bytes());
        (dead_bytes as f64 / bytes_max as f64).max(segments as f64 / segments_max as f64)
    }

    fn merge_is_due(&self, engine: &Engine) -> bool {
        let is_degraded = engine.checkpoint_is_degraded() && !engine.is_sweeping();
        (self.growth(engine) > 1.0 || is_degraded) && engine.drives().can_write_root()
    }

    /// Whether no more increments may be built on the chain.
    fn must_start_over(engine: &Engine) -> bool {
        let mut margins = engine
            .segments()
            .checkpoint_segments()
            .filter_map(Segment::needy_margin);
        engine.checkpoints().must_shrink()
            || (margins.any(|margin| margin < 0) && !engine.is_sweeping())
    }

    /// Writes a slice of the merge and an increment, as far as either is wanted.
    async fn take_turn(&mut self) -> Result<(), Failure> {
        if self.chain.segments().is_empty() || self.shared.look(Self::must_start_over) {
            return self.write_anew().await;
        }
        self.chain.close_if_unfit();
        if self.merge.is_none() && self.shared.look(|engine| self.merge_is_due(engine)) {
            self.chain.close();
            let old_segments = self.chain.segments().len();
            let cursor = BaseCursor::start();
            self.merge = Some(Merge {
                old_segments,
                cursor,
            });
            self.chain_bytes = self.shared.look(Engine::base_bytes);
        }
        self.write_slice().await?;
        if self.shared.look(|engine| engine.checkpoints().is_pending()) {
            self.await_writes().await;
            self.write_increment().await?;
        }
        Ok(())
    }

    /// Drops what is not committed, and frees the segments that no root names or will name.
    fn close_chain(&mut self) {
        self.chain.close();
        let is_kept = |id| self.published.contains(&id) || self.chain.segments().contains(&id);
        self.shared
            .step(|engine| engine.keep_checkpoint_segments(is_kept));
    }

    /// Gives the chain up. The last durable root keeps its segments until a new base has a root.
    fn start_over(&mut self) {
        self.chain.drop_first(self.chain.segments().len());
        self.close_chain();
        self.merge = None;
        self.unsaved_index = Default::default();
        self.unsaved_segments = Default::default();
        self.shared.step(Engine::want_checkpoint);
    }

    /// Writes a whole base and its first increment, with no root in between. That takes the least
    /// space, and the checkpoints' reserve always has it.
    async fn write_anew(&mut self) -> Result<(), Failure> {
        self.start_over();
        self.await_writes().await;
        drop(self.shared.quiet_step(Engine::forget_changes));
        let mut cursor = BaseCursor::start();
        while cursor != BaseCursor::End {
            let bytes = cursor.copy(&self.shared, usize::MAX);
            self.chain.append(&bytes).await?;
        }
        self.write_increment().await?;
        self.chain_bytes = self.shared.look(Engine::base_bytes);
        self.shared.events.count("checkpoint_written_anew");
        Ok(())
    }

    /// Appends some more of the merge's base, unless commits wait for an increment.
    async fn write_slice(&mut self) -> Result<(), Failure> {
        let Some(merge) = &mut self.merge else {
            return Ok(());
        };
        let stripe_bytes = self.shared.config.stripe_bytes();
        let mut left = (SLICE_STRIPES * stripe_bytes).max(2 * self.last_increment_bytes);
        let mut cursor = merge.cursor.clone();
        while left > 0
            && cursor != BaseCursor::End
            && !self.shared.look(|engine| engine.journal().is_barred())
        {
            let bytes = cursor.copy(&self.shared, left);
            left = left.saturating_sub(bytes.len());
            self.chain.append(&bytes).await?;
        }
        self.chain.commit().await?;
        if cursor == BaseCursor::End {
            self.shared.step(Engine::want_checkpoint);
        }
        merge.cursor = cursor;
        Ok(())
    }

    /// Lets the writes in flight become durable first, so that the next open need not scan them.
    async fn await_writes(&self) {
        let is_hurried = |engine: &Engine| engine.checkpoints().is_hurried();
        if self.shared.look(is_hurried) {
            return;
        }
        let durable = self.shared.step(|engine| {
            engine.want_all_durable();
            engine.all_durable()
        });
        tokio::select! {
            biased;
            _ = timeout(SETTLE_TIMEOUT, durable) => {}
            () = self.shared.wait_for(is_hurried) => {}
        }
    }

    async fn write_increment(&mut self) -> Result<(), Failure> {
        while let Some(segments) = self.shared.quiet_step(Engine::take_excess_changes) {
            self.unsaved_segments.extend(segments);
            tokio::task::yield_now().await;
        }
        let mut increment = self.shared.step(Engine::increment);
        let bucket_bytes = |engine: &Engine| engine.index().totals().buckets.memory_bytes();
        self.shared.cache.set_aside(self.shared.look(bucket_bytes));
        self.unsaved_index
            .absorb(std::mem::take(&mut increment.index));
        self.unsaved_segments
            .extend(std::mem::take(&mut increment.segments));
        let bytes = self.encode(&increment);
        let stored_before = self
            .shared
            .look(|engine| stored_bytes(engine, self.chain.segments()));
        for part in bytes.chunks(self.shared.config.stripe_bytes()) {
            self.chain.append(part).await?;
        }
        self.chain.commit().await?;
        self.chain_bytes += self
            .shared
            .look(|engine| stored_bytes(engine, self.chain.segments()))
            - stored_before;
        self.last_increment_bytes = bytes.len();
        drop(bytes);
        self.unsaved_index = Default::default();
        self.unsaved_segments = Default::default();
        match self.merge.take_if(|merge| merge.cursor == BaseCursor::End) {
            Some(merge) => {
                self.chain.drop_first(merge.old_segments);
                self.shared.events.count("checkpoint_merged");
            }
            None if self.merge.is_some() => {
                self.shared.events.count("checkpoint_written_during_merge")
            }
            None => {}
        }
        self.publish(increment).await;
        Ok(())
    }

    fn encode(&self, increment: &Increment) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut summary = increment.summary;
        summary.is_running = self.shared.look(|engine| {
            let reports = engine.reports();
            !reports.has_made_last_flush || reports.is_recovery
        });
        Item::Summary(summary).write(&mut bytes);
        for (first, last) in increment.lost.iter() {
            Item::Lost(LostNumbers {
                first: first.0,
                last: last.0,
            })
            .write(&mut bytes);
        }
        increment
            .listed
            .iter()
            .for_each(|listed| Item::Listed(listed.clone()).write(&mut bytes));
        for (id, record) in &self.unsaved_segments {
            record
                .clone()
                .map_or(Item::RemovedSegment(id.0), Item::Segment)
                .write(&mut bytes);
        }
        self.unsaved_index.write(&mut bytes);
        bytes
    }

    /// Writes the root that names the chain. A root that has reached any drive may be adopted, so
    /// this does not give up.
    async fn publish(&mut self, increment: Increment) {
        let segments = self.chain.segments().to_vec();
        let (checkpoint, old_table) = self.shared.look(|engine| {
            let records = segments.iter().map(|&id| {
                engine
                    .segments()
                    .get(id)
                    .expect("a segment of the chain")
                    .to_record()
            });
            (
                records.collect(),
                engine.checkpoints().drive_table().to_vec(),
            )
        });
        self.root_number += 1;
        let root = Root {
            number: self.root_number,
            claimed_epoch: epoch_of(self.root_number),
            checkpoint,
            ..increment.root.clone()
        };
        while !publish(&self.shared, &root, &[&old_table, &root.drives]).await {
            self.back_off().await;
            self.await_quorum().await;
        }
        if segments.len() > 1 {
            self.shared.events.count("checkpoint_spanned_segments");
        }
        self.shared
            .step(|engine| engine.checkpoint_is_durable(increment, &segments));
        self.published = segments;
        self.failures = 0;
    }

    async fn await_quorum(&self) {
        let is_ready = |engine: &mut Engine| {
            if !engine.drives().has_quorum() {
                let error = engine.drives().unavailable("too few drives to write");
                if engine.checkpoints().stuck().is_none() {
                    self.worker.fail(&error);
                }
                engine.set_stuck(error);
            }
            engine.drives().can_write_root().then_some(())
        };
        self.shared.until(is_ready).await;
    }

    async fn back_off(&mut self) {
        self.failures += 1;
        self.shared.events.count("checkpoint_failed");
        self.shared.step(|engine| {
            engine.progress();
            let error = engine.drives().unavailable("no checkpoint can be written");
            self.worker.fail(&error);
            if self.failures >= FAILURES_MAX {
                engine.set_stuck(error);
            }
        });
        sleep(Duration::from_millis(5 << self.failures.min(8))).await;
    }
}
