//! A client: it picks calls at random, and has each answer checked.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail};
use chunkserver::{ErrorKind, Store};
use tokio::sync::{Notify, RwLock};
use tokio::time::sleep;

use super::config::STALL_TIMEOUT;
use super::model::Buffered;
use super::world::{World, in_time};

/// What the clients of one life share.
pub(super) struct Clients<'a> {
    pub world: &'a World,
    pub store: &'a Store,
    calls_left: Cell<usize>,
    progress: Notify,
    /// Each call holds this for reading, and a quiet spell for writing.
    pub calls: RwLock<()>,
}

impl<'a> Clients<'a> {
    pub fn new(world: &'a World, store: &'a Store, calls: usize) -> Self {
        Self {
            world,
            store,
            calls_left: Cell::new(calls),
            progress: Notify::new(),
            calls: RwLock::new(()),
        }
    }

    /// Waits until `calls` more calls have begun, and says whether any are left after that.
    pub async fn wait_for_calls(&self, calls: usize) -> bool {
        let target = self.calls_left.get().saturating_sub(calls);
        while self.calls_left.get() > target {
            self.progress.notified().await;
        }
        self.calls_left.get() > 0
    }

    pub async fn run_one(&self) -> Result<()> {
        let dice = &self.world.dice;
        while let Some(left) = self.calls_left.get().checked_sub(1) {
            self.calls_left.set(left);
            self.progress.notify_waiters();
            let _call = self.calls.read().await;
            let key = dice.below(self.world.key_count());
            match dice.below(100) {
                0..62 => Box::pin(self.write(key)).await?,
                62..72 => self.read_whole(key).await?,
                72..80 => self.read_range(key).await?,
                80..88 => Box::pin(self.read_slowly(key)).await?,
                88..91 => drop(self.stat(key).await?),
                91..93 => self.list().await?,
                93 => self.browse().await?,
                94..97 => self.flush_one().await?,
                _ => self.flush_all(self.store.flush(None)).await?,
            }
            if dice.chance(0.2) {
                sleep(dice.millis(30)).await;
            }
        }
        Ok(())
    }

    /// Idles in the middle of a stream, and says whether for long enough to be aborted.
    pub async fn dawdle(&self) -> bool {
        let dice = &self.world.dice;
        let pause = match dice.below(30) {
            0 => 2 * STALL_TIMEOUT,
            1..4 => dice.millis(1500),
            4..12 => dice.millis(30),
            _ => Duration::ZERO,
        };
        if !pause.is_zero() {
            sleep(pause).await;
        }
        pause >= STALL_TIMEOUT
    }

    async fn flush_one(&self) -> Result<()> {
        let world = self.world;
        let outstanding = world.buffered.borrow().clone();
        if outstanding.is_empty() {
            return Ok(());
        }
        let write = world.dice.pick(&outstanding);
        let result = in_time("flush", self.store.flush(Some(write.token))).await?;
        self.account_for_flush(&[write], result)
    }

    /// Checks a call that makes everything acknowledged so far durable.
    pub async fn flush_all(
        &self,
        call: impl Future<Output = chunkserver::Result<()>>,
    ) -> Result<()> {
        let covered = self.world.buffered.borrow().clone();
        let result = in_time("flush or close", call).await?;
        self.account_for_flush(&covered, result)
    }

    fn account_for_flush(
        &self,
        writes: &[Buffered],
        result: chunkserver::Result<()>,
    ) -> Result<()> {
        let world = self.world;
        let outcome = result.as_ref().map_err(chunkserver::Error::kind);
        world.log(format_args!("flush of {writes:?}: {outcome:?}"));
        match result {
            Ok(()) => {
                for write in writes {
                    world.history(write.key).make_durable(write.state);
                    world.count("buffered_write_flushed");
                }
                let mut buffered = world.buffered.borrow_mut();
                buffered.retain(|write| !writes.contains(write));
            }
            Err(error) => {
                let at_risk = world.writes_were_at_risk.get() || world.writes_at_risk();
                let kinds = [ErrorKind::BufferedWriteLost, ErrorKind::Unavailable];
                if !(world.anything_goes() || at_risk && kinds.contains(&error.kind())) {
                    bail!("a flush or close failed without cause: {error:?}");
                }
            }
        }
        Ok(())
    }

    /// Asks what became of the buffered writes of earlier lives.
    pub async fn redeem_old_tokens(&self) -> Result<()> {
        let world = self.world;
        for write in world.buffered.take() {
            let result = in_time("flush", self.store.flush(Some(write.token))).await?;
            let result = result.map_err(|error| error.kind());
            world.log(format_args!("flush of the old {write:?}: {result:?}"));
            match result {
                _ if world.anything_goes() => {}
                Ok(()) => world.history(write.key).make_durable(write.state),
                Err(ErrorKind::BufferedWriteLost) => {
                    world.history(write.key).lose(write.state);
                    world.count("buffered_write_lost");
                }
                Err(kind) => bail!("the flush of the old {write:?} gave {kind:?}"),
            }
        }
        Ok(())
    }
}
