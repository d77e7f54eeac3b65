//! The phases of a run, as a world calls them.

use std::cell::Cell;
use std::hash::Hasher;

use anyhow::{Context, Result, ensure};
use chunkserver::OnLoss;
use futures::future::try_join_all;
use tokio::time::sleep;

use super::clocks::date_of;
use super::history::DAY;
use super::reply::Request;
use super::session::{Memory, Session};
use super::settings::{Bucket, Key, Setting, Versioning};
use super::world::World;
use crate::simulator::Counters;

/// The clients of one seed, and the model of what they have done.
///
/// A world calls [`set_up`](Self::set_up), [`run`](Self::run) any number of times,
/// [`check`](Self::check) and [`empty`](Self::empty), one at a time. Most wrong answers come to
/// light only in `check`.
pub struct Workload {
    memory: Memory,
    clients: usize,
    /// The key of the last step. Others often take it too, so that they race.
    busy_key: Cell<Key>,
}

impl Workload {
    /// The seed decides all that the clients do.
    pub fn new(seed: u64) -> Self {
        let memory = Memory::new(seed);
        Self {
            clients: memory.dice.pick(&[1, 3, 4, 6]),
            busy_key: Cell::new(Key::ALL[0]),
            memory,
        }
    }

    fn session<'a>(&'a self, world: &'a dyn World, is_erratic: bool) -> Session<'a> {
        Session {
            world,
            memory: &self.memory,
            dice: &self.memory.dice,
            is_erratic,
        }
    }

    /// Sets the clocks and creates the buckets, in an empty store and before any fault.
    pub async fn set_up(&self, world: &dyn World) -> Result<()> {
        let session = self.session(world, false);
        let dice = session.dice;
        // Some runs pass a midnight without any jump.
        let time_of_day = dice.pick(&[DAY - 5, dice.below(DAY as usize) as i64]);
        session.skip(
            (date_of(world.host_clock(0)) / DAY + 1) * DAY + time_of_day - session.right_date(),
        );
        session
            .insist("accepting the clock", async || {
                session.accept_clock(OnLoss::Accept).await
            })
            .await?;
        for bucket in Bucket::ALL {
            let create = async || {
                let request = Request::new("PUT", bucket.path());
                session
                    .send(
                        request
                            .header("x-amz-bucket-object-lock-enabled", bucket == Bucket::Locked),
                        &[],
                    )
                    .await
            };
            let reply = session.insist("creating a bucket", create).await?;
            let code = reply.refusal.as_deref();
            ensure!(
                code.is_none_or(|code| code == "BucketAlreadyOwnedByYou"),
                "{}",
                reply.xml()
            );
        }
        for (bucket, setting) in [
            (Bucket::Versioned, Setting::Versioning(Versioning::Enabled)),
            (Bucket::Locked, session.some_default_retention()),
            (Bucket::Plain, session.some_rules(dice.below(2))),
            (Bucket::Versioned, session.some_rules(dice.below(3))),
            (Bucket::Locked, session.some_rules(dice.below(3))),
        ] {
            session
                .insist("a setting", async || {
                    session.put_setting(bucket, setting.clone()).await
                })
                .await?;
        }
        session.set_up_quota().await
    }

    /// Has the clients take so many steps in all, each of about two calls, while the world injects
    /// its faults. The world may drop the future at any time, inside its runtime.
    pub async fn run(&self, world: &dyn World, steps: usize) -> Result<()> {
        let session = self.session(world, true);
        let left = Cell::new(steps);
        let client = async || {
            while left.get() > 0 {
                left.set(left.get() - 1);
                self.step(session).await?;
                sleep(
                    session
                        .dice
                        .millis(session.dice.pick(&[1, 1, 10, 100, 1500])),
                )
                .await;
            }
            anyhow::Ok(())
        };
        try_join_all((0..self.clients).map(|_| client()))
            .await
            .map(drop)
    }

    async fn step(&self, session: Session<'_>) -> Result<()> {
        let dice = session.dice;
        if dice.chance(0.08) {
            return session.race_for_quota().await;
        }
        if dice.chance(0.45) {
            self.busy_key.set(dice.pick(&Key::ALL));
        }
        let key = self.busy_key.get();
        let has_lock = key.bucket == Bucket::Locked;
        match dice.below(100) {
            0..6 => session.disturb_clocks().await,
            6..22 => session.read_some(key).await,
            22..24 => session.list_objects(key.bucket).await.map(drop),
            24 => session.list_uploads(key.bucket).await.map(drop),
            25..29 => session.list_versions(key.bucket).await.map(drop),
            _ if !session.may_write(key) => {
                sleep(dice.millis(2000)).await;
                session.list_versions(key.bucket).await.map(drop)
            }
            29..35 => session.administer(key).await,
            35..55 if key.bucket == Bucket::Passing && dice.chance(0.5) => {
                session.administer(key).await
            }
            35..42 if has_lock => session.retain(key).await,
            42..46 if has_lock => {
                session
                    .hold(key, session.some_version(key), dice.chance(0.6))
                    .await
            }
            35..57 => session.put(key).await,
            57..66 => session.upload(key).await,
            66..74 => session.meddle(key).await,
            74..82 => session.copy(key).await,
            82..87 => session.delete(key).await,
            87..95 => session.delete_some_version(key).await,
            95..97 => session.delete_versions(key).await,
            _ => session.tag(key).await,
        }
    }

    /// Says that a node has crashed. Unlike a cluster, it shows readers a change before that is
    /// durable, so a change that it has not acknowledged may now be undone though it was seen.
    pub fn note_crash(&self, world: &dyn World) {
        let now = self.session(world, false).now();
        self.memory.background.borrow_mut().crashes.push(now);
    }

    /// Says that a cluster's catalog was restored, with all that was acknowledged.
    pub fn note_restore(&self) {
        self.memory.background.borrow_mut().is_restored = true;
    }

    /// With the faults over: reads everything, and has the model judge all calls. Then it lets
    /// months pass, in which all that is due must expire, and nothing else.
    pub async fn check(&self, world: &dyn World) -> Result<()> {
        self.session(world, false)
            .check_everything()
            .await
            .context("the check")
    }

    /// After [`check`](Self::check): deletes everything, and waits until S3 has no chunk left.
    pub async fn empty(&self, world: &dyn World) -> Result<()> {
        self.session(world, false)
            .delete_everything()
            .await
            .context("emptying the store")
    }

    /// How often each thing has happened. The names start with `s3.`.
    pub fn counters(&self) -> Counters {
        self.memory.counters.borrow().clone()
    }

    /// A hash of every request and every reply so far, with their times.
    pub fn trace_hash(&self) -> u64 {
        self.memory.trace.borrow().finish()
    }
}
