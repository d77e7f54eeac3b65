//! What a store's handles and tasks share: the engine behind its lock, and the ways to wait on it.
//!
//! A panic may leave the engine half changed, so nothing gets the lock after one: whoever asks
//! for it is unwound instead. [`TaskSet::spawn`] catches that for tasks, and
//! [`Shared::while_open`] and [`Shared::try_step`] turn it into an error for callers. So every
//! public call goes through one of those two, and every `drop` that takes a step uses the second.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use zone_alloc::Allocator;

use super::config::PoolConfig;
use super::drives::Drives;
use super::engine::{Effects, Engine};
use super::errors::closed;
use super::events::Events;
use super::index::Cache;
use super::segments::SealedStripes;
use super::stripe::{block_payloads, encode};
use super::task_set::TaskSet;
use crate::device::DriveSource;
use crate::format::Kind;
use crate::queue::QueueContext;
use crate::runtime::memory::{Budget, Use};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{Error, RequestStats, Result};

pub struct Shared {
    pub config: Arc<PoolConfig>,
    pub events: Events,
    pub memory: Budget,
    pub cache: Cache,
    /// A table joins the runs only while no listing holds this.
    pub run_gate: Arc<tokio::sync::RwLock<()>>,
    pub tasks: TaskSet,
    pub workers: Workers,
    pub random: Random,
    pub source: Box<dyn DriveSource>,
    pub queues: Arc<QueueContext>,
    /// The memory of clients' stripes that are on their way to the drives.
    pub writing_bytes: AtomicU64,
    pub downloads: AtomicU64,
    pub read_times: Mutex<RequestStats>,
    pub write_times: Mutex<RequestStats>,
    /// Held while drives are looked for, and while the drive table changes.
    pub drive_changes: tokio::sync::Mutex<()>,
    /// Paced writers line up here, and the first of them waits for its allowance.
    pub paced_writers: tokio::sync::Mutex<()>,
    edit_turns: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
    locked: Mutex<Locked>,
    /// Raised for all waiters when the engine may have changed.
    changed: Notify,
    #[cfg(test)]
    pub longest_hold: Mutex<Option<Duration>>,
}

struct Locked {
    engine: Engine,
    /// The commit loop has been asked to keep its timer running.
    is_ticking: bool,
    /// How long the lock has been held so far, by the real clock.
    held: Duration,
}

impl Shared {
    pub fn new(
        drives: Drives,
        allocator: Box<dyn Allocator>,
        events: Events,
        tasks: TaskSet,
        queues: Arc<QueueContext>,
        source: Box<dyn DriveSource>,
    ) -> Arc<Self> {
        let config = drives.config().clone();
        let engine = Engine::new(drives, allocator, events.clone(), tasks.stop.clone());
        Arc::new(Self {
            memory: Budget::new(config.memory_budget, queues.progressed.clone()),
            cache: Cache::new(config.index.cache_bytes),
            run_gate: Arc::default(),
            workers: Workers::default(),
            random: Random::new(config.settings.seed),
            config,
            events,
            tasks,
            source,
            queues,
            writing_bytes: AtomicU64::new(0),
            downloads: AtomicU64::new(0),
            read_times: Mutex::default(),
            write_times: Mutex::default(),
            drive_changes: tokio::sync::Mutex::new(()),
            paced_writers: tokio::sync::Mutex::new(()),
            edit_turns: Mutex::default(),
            locked: Mutex::new(Locked {
                engine,
                is_ticking: false,
                held: Duration::ZERO,
            }),
            changed: Notify::new(),
            #[cfg(test)]
            longest_hold: Mutex::default(),
        })
    }

    /// Edits that read a chunk line up here, or each would outdate what the others have read.
    pub fn edit_turn(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.edit_turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(key.into(), Arc::downgrade(&turn));
        turn
    }

    fn with_lock<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = self.locked.lock();
        let taken = Instant::now();
        #[cfg(test)]
        let _timer = super::hold_timer::HoldTimer::start(&self.longest_hold);
        // The failure is recorded before the lock is released, so the next holder sees it.
        let outcome = self.tasks.failure.check().and_then(|()| {
            catch_unwind(AssertUnwindSafe(|| work(&mut locked)))
                .map_err(|panic| self.tasks.fail(panic))
        });
        locked.held += taken.elapsed();
        // This does not run the panic hook, which has seen the first panic.
        outcome.unwrap_or_else(|error| resume_unwind(Box::new(error.to_string())))
    }

    pub fn lock_time(&self) -> Duration {
        self.locked.lock().held
    }

    /// Reads the engine under its lock.
    pub fn look<T>(&self, look: impl FnOnce(&Engine) -> T) -> T {
        self.with_lock(|locked| look(&locked.engine))
    }

    /// Like [`look`](Self::look), for work that changes nothing but which keys are pinned.
    pub fn pin_step<T>(&self, step: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_lock(|locked| step(&mut locked.engine))
    }

    /// Changes the engine in one synchronous step, and wakes all waiters.
    pub fn step<T>(self: &Arc<Self>, step: impl FnOnce(&mut Engine) -> T) -> T {
        let result = self.quiet_step(step);
        self.wake_waiters();
        result
    }

    /// A step that wakes the waiters only if the engine's awaited state has changed. It is for steps
    /// that clients take all the time, and for attempts that waiters repeat. Whatever else such a
    /// step starts ends at the drives or in a timer, and the commit loop then wakes everyone.
    pub fn quiet_step<T>(self: &Arc<Self>, step: impl FnOnce(&mut Engine) -> T) -> T {
        let (result, effects, has_moved, needs_loop) = self.with_lock(
            |Locked {
                 engine, is_ticking, ..
             }| {
                let before = engine.awaited_state();
                let result = step(engine);
                let starts_ticking = !*is_ticking && engine.needs_ticks();
                *is_ticking |= starts_ticking;
                let needs_loop = starts_ticking || engine.has_backlog();
                (
                    result,
                    engine.take_effects(),
                    engine.awaited_state() != before,
                    needs_loop,
                )
            },
        );
        let Effects { stripes, replies } = effects;
        stripes.into_iter().for_each(|stripe| self.dispatch(stripe));
        replies
            .into_iter()
            .for_each(|(waiter, reply)| drop(waiter.send(reply)));
        if has_moved {
            self.wake_waiters();
        }
        if needs_loop {
            self.wake_commit_loop();
        }
        result
    }

    /// A quiet step outside any task and any [`while_open`](Self::while_open). After a panic, in
    /// this step or before it, it fails with the cause.
    pub fn try_step<T>(self: &Arc<Self>, step: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| self.quiet_step(step)))
            .unwrap_or_else(|panic| Err(self.tasks.fail(panic)))
    }

    /// Whether the commit loop has to keep its timer running. Only a tick can end that.
    pub fn keeps_ticking(&self, is_tick: bool) -> bool {
        self.with_lock(|locked| {
            locked.is_ticking &= !is_tick || locked.engine.needs_ticks();
            locked.is_ticking
        })
    }

    pub fn wake_waiters(&self) {
        self.changed.notify_waiters();
    }

    fn wake_commit_loop(&self) {
        self.queues.progressed.notify_one();
    }

    /// Resolves when waiters are next woken, counted from this call.
    pub fn next_change(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    /// Repeats an attempt after each change, until it gives an answer. Then it wakes the others.
    pub async fn until<T>(
        self: &Arc<Self>,
        mut attempt: impl FnMut(&mut Engine) -> Option<T>,
    ) -> T {
        loop {
            let changed = self.next_change();
            if let Some(answer) = self.quiet_step(&mut attempt) {
                self.wake_waiters();
                return answer;
            }
            changed.await;
        }
    }

    /// Waits until the engine passes a test.
    pub async fn wait_for(&self, mut test: impl FnMut(&Engine) -> bool) {
        loop {
            let changed = self.next_change();
            if self.look(&mut test) {
                return;
            }
            changed.await;
        }
    }

    /// Repeats a step until it says that it is done, and lets others run in between.
    pub async fn in_steps(self: &Arc<Self>, mut step: impl FnMut(&mut Engine) -> bool) {
        while !self.quiet_step(&mut step) {
            tokio::task::yield_now().await;
        }
    }

    /// Runs a caller's call, which might never end once the store's tasks have. After a panic, in
    /// this call or anywhere else, it fails with the cause.
    pub async fn while_open<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let call = AssertUnwindSafe(call).catch_unwind();
        match self.tasks.stop.run_until_cancelled(call).await {
            Some(Ok(outcome)) => outcome.map_err(|error| self.cause_of(error)),
            Some(Err(panic)) => Err(self.tasks.fail(panic)),
            None => Err(self.cause_of(closed())),
        }
    }

    /// The store's panic if it has had one, since other errors follow from that. Else `error`.
    fn cause_of(&self, error: Error) -> Error {
        // A step that is still unwinding has dropped its waiters, and not yet recorded why.
        drop(self.locked.lock());
        self.tasks.failure.check().err().unwrap_or(error)
    }

    /// Waits until the present state is in a durable checkpoint.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<()> {
        let number = self.try_step(|engine| Ok(engine.want_checkpoint()))?;
        self.wake_waiters();
        let outcome = |engine: &mut Engine| match engine.checkpoints() {
            checkpoints if checkpoints.durable() >= number => Some(Ok(())),
            checkpoints => checkpoints.stuck().cloned().map(Err),
        };
        self.while_open(self.until(outcome)).await
    }

    /// Encodes and writes stripes in a task of their own. The outcome shows in their zones.
    fn dispatch(self: &Arc<Self>, stripes: SealedStripes) {
        let member_bytes = stripes.member_bytes();
        let is_moved = stripes.first().kind == Kind::Moved;
        let SealedStripes {
            rows,
            last,
            mut pieces,
            log,
            zones,
            unwritten,
            dispatched,
        } = stripes;
        let first = pieces.first_mut().filter(|_| rows.is_empty());
        let known_crcs = first.map_or(Vec::new(), |first| std::mem::take(&mut first.block_crcs));
        let (mut parts, permits): (Vec<Bytes>, Vec<_>) = pieces
            .into_iter()
            .map(|piece| (piece.data, piece.permit))
            .unzip();
        let block_parts = if rows.is_empty() {
            Vec::new()
        } else {
            std::mem::take(&mut parts)
        };
        parts.extend((!log.is_empty()).then(|| log.into()));

        // Clients' pieces bring their memory with them, and the cleaner's take it here.
        let held: u64 = permits.iter().flatten().map(|permit| permit.bytes()).sum();
        let own = is_moved.then(|| {
            self.memory
                .overdraw(Use::CleanerWrite, member_bytes * zones.len() as u64)
        });
        self.writing_bytes.fetch_add(held, Ordering::Relaxed);
        let shared = self.clone();
        self.tasks.spawn(async move {
            let payloads = block_payloads(&rows, block_parts).into_iter();
            let stripes = rows.into_iter().zip(payloads.map(|payload| vec![payload]));
            let mut writes = Vec::new();
            for (header, parts) in stripes.chain(last.map(|last| (last, parts))) {
                if !writes.is_empty() {
                    tokio::task::yield_now().await;
                }
                let offset = header.offset;
                let shards = encode(
                    shared.config.codec(header.code()),
                    header,
                    parts,
                    &known_crcs,
                );
                let members = zones.iter().zip(shards);
                writes.extend(
                    members.filter_map(|(zone, parts)| Some(zone.as_ref()?.write(offset, parts))),
                );
            }
            let spans = join_all(writes).await;
            if let Some(started) = spans.iter().flatten().map(|span| span.started).max() {
                let _ = dispatched.set(started);
            }
            unwritten.fetch_sub(member_bytes, Ordering::Relaxed);
            shared.writing_bytes.fetch_sub(held, Ordering::Relaxed);
            drop((permits, own));
            shared.wake_commit_loop();
        });
    }
}
