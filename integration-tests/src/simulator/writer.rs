//! Puts, appends, overwrites and deletes, and what their answers say about a key.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use chunkserver::{
    ChunkUpload, Chunks, Condition, DeleteOptions, Error, ErrorKind, Lifetime, PutOptions, Receipt,
    Version,
};
use tokio::time::{Instant, timeout};

use super::client::Clients;
use super::forks::{check_full_parity, watch_parity};
use super::host_clock::Reading;
use super::model::{Buffered, STATE_ATTRIBUTE};
use super::reader::Found;
use super::world::in_time;
use crate::payload::payload;

/// More than the store charges for the longest key and attributes that a client uses.
const CHARGE_BYTES_MAX: usize = 32 << 10;

/// A delete that takes longer has waited for a timer, in place of being woken.
const DELETE_TIME_MAX: Duration = Duration::from_secs(15);

/// What the model says of a write's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Holds,
    Fails,
    Open,
}

#[derive(Clone)]
pub(super) struct Write {
    pub key: usize,
    /// What an append adds to, or an overwrite changes.
    pub base: Option<Bytes>,
    /// The offset of an overwrite.
    pub at: Option<usize>,
    pub data: Bytes,
    pub condition: Condition,
    pub verdict: Verdict,
    pub buffered: bool,
}

/// How things stood when a write began.
pub(super) struct Start {
    pub heals: u64,
    version: Version,
    clock: Reading,
}

impl Clients<'_> {
    /// Changes a key in some way, unless another client is at it.
    pub async fn write(&self, key: usize) -> Result<()> {
        let (world, dice) = (self.world, &self.world.dice);
        if std::mem::replace(&mut world.history(key).busy, true) {
            return self.read_whole(key).await;
        }
        let mut write = Write {
            key,
            base: None,
            at: None,
            data: self.draw_replacement(key),
            condition: Condition::Always,
            verdict: Verdict::Holds,
            buffered: dice.chance(0.3),
        };
        let choice = dice.below(100 + world.config.edit_weight);
        if choice < 55 {
            self.send(write).await?;
        } else if let Some(found) = self.stat(key).await? {
            (write.condition, write.verdict) = self.condition_on(key, &found);
            match choice {
                55..63 => drop(self.send(write).await?),
                63..66 => Box::pin(self.race(write)).await?,
                66..70 => self.send_doomed(write).await?,
                70..86 => self.append(write, &found).await?,
                86..100 => self.delete(write, &found).await?,
                _ if dice.chance(0.5) => self.overwrite(write, &found).await?,
                _ => self.edit(write, &found).await?,
            }
        }
        world.history(key).busy = false;
        Ok(())
    }

    pub async fn put_durably(&self, key: usize, data: Bytes) -> Result<bool> {
        let write = Write {
            key,
            base: None,
            at: None,
            data,
            condition: Condition::Always,
            verdict: Verdict::Holds,
            buffered: false,
        };
        self.send_whole(write, false).await
    }

    /// Only the version tells a chunk from another of the same length.
    fn draw_replacement(&self, key: usize) -> Bytes {
        let world = self.world;
        let last_length = world.history(key).last_length();
        match last_length.filter(|_| world.dice.chance(world.config.same_length_share)) {
            Some(length) => payload(world.dice.seed(), length),
            None => self.draw_data(world.length_max.get()),
        }
    }

    pub fn draw_data(&self, length_max: usize) -> Bytes {
        let dice = &self.world.dice;
        let length = match dice.below(20) {
            0 => 0,
            1..3 => dice.below(300),
            3..6 => dice.below(8192),
            6 => dice.below(length_max + 1) / 4096 * 4096,
            _ => dice.below(length_max + 1),
        };
        payload(dice.seed(), length.min(length_max))
    }

    /// The condition that the key is still as `found`.
    pub fn condition_on(&self, key: usize, found: &Found) -> (Condition, Verdict) {
        let condition = match &found.info {
            Some(info) => Condition::IfVersion(info.version),
            None => Condition::IfAbsent,
        };
        let history = self.world.history(key);
        match history.candidates(history.marks(), self.world.floor())[..] {
            [_] => (condition, Verdict::Holds),
            _ => (condition, Verdict::Open),
        }
    }

    async fn send_doomed(&self, mut write: Write) -> Result<()> {
        let dead_version = self.world.history(write.key).dead_version();
        write.condition = match (write.condition, write.verdict, dead_version) {
            (Condition::IfVersion(_), Verdict::Holds, None) => Condition::IfAbsent,
            (_, _, Some(version)) => Condition::IfVersion(version),
            _ => return Ok(()),
        };
        (write.verdict, write.buffered) = (Verdict::Fails, false);
        self.send(write).await.map(drop)
    }

    /// Two writes on the same condition: one at most may win, and one must if the condition holds.
    async fn race(&self, mut write: Write) -> Result<()> {
        let (world, key, heals) = (self.world, write.key, self.world.heals.get());
        let (holds, refusals) = (
            write.verdict == Verdict::Holds,
            world.history(key).conditions_failed,
        );
        (write.verdict, write.buffered) = (Verdict::Open, false);
        let rival = Write {
            data: self.draw_data(self.world.length_max.get()),
            ..write.clone()
        };
        let name = self.world.key_name(write.key);
        let both = (self.send_whole(write, false), self.send_whole(rival, false));
        let (first, second) = futures::future::try_join(both.0, both.1).await?;
        ensure!(!(first && second), "{name}: both racing writes won");
        let both_lost = world.history(key).conditions_failed == refusals + 2;
        ensure!(
            !(holds && both_lost) || world.excuses_write(heals),
            "{name}: both racing writes lost"
        );
        Ok(())
    }

    async fn append(&self, mut write: Write, found: &Found) -> Result<()> {
        let base = self.world.history(write.key).content(found.state);
        let base = base.unwrap_or_default();
        let room = self.world.length_max.get().saturating_sub(base.len());
        write.data = self.draw_data(room / 2);
        write.base = Some(base);
        // Without a condition, the model must be sure of what the bytes are added to.
        let settled = self.world.history(write.key).is_settled();
        if settled && !self.world.config.reckless && self.world.dice.chance(0.7) {
            write.condition = Condition::Always;
        }
        self.send(write).await.map(drop)
    }

    async fn overwrite(&self, mut write: Write, found: &Found) -> Result<()> {
        let (dice, length_max) = (&self.world.dice, self.world.length_max.get());
        let base = self
            .world
            .history(write.key)
            .content(found.state)
            .unwrap_or_default();
        let at = dice.below(dice.pick(&[base.len(), base.len(), length_max]) + 1);
        write.data = self.draw_data(length_max.saturating_sub(at) / dice.pick(&[1, 8]));
        (write.base, write.at) = (Some(base), Some(at));
        self.send(write).await.map(drop)
    }

    async fn delete(&self, write: Write, found: &Found) -> Result<()> {
        let (world, name) = (self.world, self.world.key_name(write.key));
        let mut options = DeleteOptions::new();
        if let Some(info) = found.info.as_ref().filter(|_| world.dice.chance(0.3)) {
            options = options.if_version(info.version);
        }
        let verdict = match (write.verdict, &found.info) {
            (Verdict::Holds, None) => Verdict::Fails,
            (verdict, _) => verdict,
        };
        let (start, state) = (self.start(), world.history(write.key).propose(None));
        let (began, was_calm) = (Instant::now(), world.drives_are_prompt());
        let result = in_time("delete", self.store.delete(&name, options)).await?;
        let (took, is_calm) = (
            began.elapsed(),
            was_calm && world.drives_are_prompt() && start.heals == world.heals.get(),
        );
        ensure!(
            !is_calm || took < DELETE_TIME_MAX + world.config.waking_time(),
            "{name}: a delete took {took:?}"
        );
        let outcome = result.as_ref().map_err(Error::kind);
        world.log(format_args!("delete {name}, state {state}: {outcome:?}"));
        match result {
            Ok(()) => {
                let excused = verdict != Verdict::Fails || world.excuses_write(start.heals);
                ensure!(excused, "{name} was absent, yet its delete succeeded");
                world.history(write.key).acknowledge(state, true);
                world.count("delete");
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::PoolFull && !world.anything_goes() => {
                bail!("{name}: a full pool refused a delete: {error}")
            }
            Err(error) => {
                let write = Write { verdict, ..write };
                self.failed(&write, Some(state), &start, error).await
            }
        }
    }

    /// Says whether the write was acknowledged.
    async fn send(&self, write: Write) -> Result<bool> {
        match self.world.dice.below(20) {
            0 => self.send_whole(write, true).await,
            1..7 => self.send_streamed(write).await,
            _ => self.send_whole(write, false).await,
        }
    }

    async fn send_whole(&self, write: Write, impatient: bool) -> Result<bool> {
        let (name, options) = (self.world.key_name(write.key), self.options(&write));
        let (start, state, data) = (self.start(), self.propose(&write), write.data.clone());
        let call = async {
            match (write.at, &write.base) {
                (Some(at), _) => self.store.write(&name, at as u64, data, options).await,
                (None, Some(base)) => {
                    self.store
                        .append(&name, base.len() as u64, data, options)
                        .await
                }
                (None, None) => self.store.put(&name, data, options).await,
            }
        };
        let (result, is_short) = if impatient {
            let Ok(result) = timeout(self.world.dice.millis(20), call).await else {
                self.world.count("write_cancelled");
                return Ok(false);
            };
            (result, false)
        } else {
            in_time(
                "a put or append",
                watch_parity(self.world, self.store, call),
            )
            .await??
        };
        let is_acknowledged = self.conclude(&write, state, &start, result).await?;
        if is_acknowledged && is_short && !write.buffered {
            check_full_parity(self.world, self.store).await?;
        }
        Ok(is_acknowledged)
    }

    async fn send_streamed(&self, write: Write) -> Result<bool> {
        let (world, start) = (self.world, self.start());
        let mut stalled = false;
        let result = match in_time("an upload", self.upload(&write, &mut stalled)).await? {
            Ok(Some(upload)) => {
                let state = self.propose(&write);
                match in_time("an upload's finish", upload.finish()).await? {
                    Err(error) if stalled && error.kind() == ErrorKind::Aborted => {
                        world.history(write.key).refuse(state)?;
                        "upload_aborted"
                    }
                    result => return self.conclude(&write, state, &start, result).await,
                }
            }
            Ok(None) => "upload_dropped",
            Err(error) if stalled && error.kind() == ErrorKind::Aborted => "upload_aborted",
            Err(error) => {
                return self
                    .failed(&write, None, &start, error)
                    .await
                    .map(|()| false);
            }
        };
        world.log(format_args!("{}: {result}", world.key_name(write.key)));
        world.count(result);
        Ok(false)
    }

    /// Sends the bytes in pieces, with pauses, and may give up on the way.
    async fn upload(
        &self,
        write: &Write,
        stalled: &mut bool,
    ) -> Result<Option<Box<dyn ChunkUpload>>, Error> {
        let (dice, name) = (&self.world.dice, self.world.key_name(write.key));
        let options = self.options(write);
        let chunks: &dyn Chunks = self.store;
        let mut upload = match (write.at, &write.base) {
            (Some(at), _) => chunks.write_stream(&name, at as u64, options).await?,
            (None, Some(base)) => {
                chunks
                    .append_stream(&name, base.len() as u64, options)
                    .await?
            }
            (None, None) => chunks.put_stream(&name, options).await?,
        };
        let mut rest = write.data.clone();
        while !rest.is_empty() {
            let length = rest.len().min(1 + dice.below(write.data.len()));
            upload.write(rest.split_to(length)).await?;
            if dice.chance(0.15) {
                upload.flush_hint().await?;
            }
            *stalled |= self.dawdle().await;
            if dice.chance(0.06) {
                return Ok(None);
            }
        }
        Ok(Some(upload))
    }

    /// Labels the write with the number that the next proposal for its key will get.
    fn options(&self, write: &Write) -> PutOptions {
        let dice = &self.world.dice;
        let state = self.world.history(write.key).next_state();
        let medium = Lifetime::Medium;
        let mut options = PutOptions::new()
            .attribute(STATE_ATTRIBUTE, state.to_string())
            .condition(write.condition)
            .buffered(write.buffered)
            .lifetime(dice.pick(&[Lifetime::Short, medium, medium, medium, Lifetime::Long]));
        if dice.chance(0.1) {
            options = options.attribute("padding", "x".repeat(dice.below(2000)));
        }
        if dice.chance(0.3) {
            options = options.length_hint(write.data.len() as u64);
        }
        options
    }

    pub fn start(&self) -> Start {
        Start {
            heals: self.world.heals.get(),
            version: self.world.newest_version.get(),
            clock: self.world.clock.read(),
        }
    }

    fn propose(&self, write: &Write) -> usize {
        let content = match &write.base {
            Some(base) if write.data.is_empty() => base.clone(),
            Some(base) => {
                let (mut content, at) = (base.to_vec(), write.at.unwrap_or(base.len()));
                content.resize(base.len().max(at + write.data.len()), 0);
                content[at..][..write.data.len()].copy_from_slice(&write.data);
                content.into()
            }
            None => write.data.clone(),
        };
        let length = content.len();
        let state = self.world.history(write.key).propose(Some(content));
        if write.buffered {
            self.world.history(write.key).last_buffered = state;
        }
        self.world.log(format_args!(
            "write {}, state {state}: {length} bytes, made of {:?} at {:?}, {:?}, buffered {}",
            self.world.key_name(write.key),
            write.base.as_ref().map(Bytes::len),
            write.at,
            write.condition,
            write.buffered
        ));
        state
    }

    async fn conclude(
        &self,
        write: &Write,
        state: usize,
        start: &Start,
        result: Result<Receipt, Error>,
    ) -> Result<bool> {
        let (world, key, name) = (self.world, write.key, self.world.key_name(write.key));
        let outcome = result.as_ref().map(|receipt| receipt.chunk.version);
        let outcome = outcome.map_err(Error::kind);
        world.log(format_args!("write {name}, state {state}: {outcome:?}"));
        let Receipt { chunk, token, .. } = match result {
            Ok(receipt) => receipt,
            Err(error) => {
                return self
                    .failed(write, Some(state), start, error)
                    .await
                    .map(|()| false);
            }
        };
        if !world.reckless.get() {
            let (doomed, condition) = (write.verdict == Verdict::Fails, write.condition);
            let excused = condition == Condition::IfAbsent && world.excuses_write(start.heals);
            ensure!(!doomed || excused, "{name}: {condition:?} was ignored");
            ensure!(chunk.version > start.version, "{name}: versions went back");
        }
        ensure!(write.buffered || token.is_none(), "{name}: a stray token");
        world.clock.check_date(start.clock, chunk.modified)?;
        world
            .newest_version
            .update(|newest| newest.max(chunk.version));
        world.history(key).check_info(state, &chunk)?;
        world.history(key).acknowledge(state, token.is_none());
        let buffered = token.map(|token| Buffered { key, state, token });
        world.buffered.borrow_mut().extend(buffered);
        world.count(match (write.at, &write.base) {
            (Some(_), _) => "overwrite",
            (None, Some(_)) => "append",
            (None, None) => "put",
        });
        Ok(true)
    }

    /// Checks that a write had cause to fail. `state` is its proposal, if it came as far as one.
    pub async fn failed(
        &self,
        write: &Write,
        state: Option<usize>,
        start: &Start,
        error: Error,
    ) -> Result<()> {
        let (world, name) = (self.world, self.world.key_name(write.key));
        if error.kind() == ErrorKind::Unavailable {
            world.status(self.store).await?;
        }
        let at_risk = world.excuses_write(start.heals);
        let (excused, refused) = match error.kind() {
            ErrorKind::ConditionFailed | ErrorKind::NotFound => {
                world.history(write.key).conditions_failed += 1;
                let conditional = write.condition != Condition::Always || write.base.is_some();
                (
                    write.verdict != Verdict::Holds || (conditional && at_risk),
                    true,
                )
            }
            ErrorKind::PoolFull => (self.may_be_full(start).await?, true),
            ErrorKind::Unavailable | ErrorKind::BufferedWriteLost => (at_risk, false),
            _ => (false, false),
        };
        ensure!(
            excused || world.anything_goes(),
            "{name}: the write of state {state:?} failed without cause: {error:?}"
        );
        world.count(&format!("write_failed.{:?}", error.kind()));
        match state {
            Some(state) if refused => world.history(write.key).refuse(state),
            _ => Ok(()),
        }
    }

    async fn may_be_full(&self, start: &Start) -> Result<bool> {
        let world = self.world;
        let status = world.status(self.store).await?;
        // Every client may have had a write admitted, and may since have deleted as much again.
        let slack = (2 * world.config.clients + 1) * (world.length_max.get() + CHARGE_BYTES_MAX);
        // Drives that are away, spoil zones or have yet to take their share cost space for a time.
        let k = status.data_shards;
        let harmed = world.harmed.borrow().len();
        let share = if world.reshaped.get() || harmed > 0 {
            k.saturating_sub(harmed).max(1) as f64 / k as f64 / 2.0
        } else {
            1.0
        };
        let near = (status.used_bytes + slack as u64) as f64 > share * status.capacity_bytes as f64;
        Ok(near || start.heals != world.heals.get())
    }
}
