//! A put or an append in progress.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use chunkserver_ec::{crc32c_append, crc32c_combine};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::coalesce::{BaseCoalescing, own_crowded_range};
use super::conditions::{check_condition, check_latest};
use super::waiting::{pace, retry, wait};
use crate::device::AlignedBuf;
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::engine::{Blocked, Engine, Run};
use crate::store::ids::{EntryNumber, UploadId};
use crate::store::memory::Use;
use crate::store::read::Download;
use crate::store::shared::Shared;
use crate::store::staging::{Partial, Staging};
use crate::store::times::Times;
use crate::{Error, ErrorKind, FlushToken, PutOptions, Receipt, Result, limits};

/// The first buffer of a stream of unknown length.
const FIRST_BUFFER_BYTES: usize = 64 << 10;

/// A put or an append that takes its bytes piece by piece. Dropping it stores nothing.
pub struct Upload {
    shared: Arc<Shared>,
    /// Also its place in the line for memory.
    id: UploadId,
    staging: Arc<Mutex<Staging>>,
    key: String,
    options: PutOptions,
    /// The length that an append expects.
    append_at: Option<u64>,
    /// The version from which bytes before `append_at` were copied.
    coalesced_from: Option<EntryNumber>,
    length: u64,
    /// How far `length` may grow before capacity is checked again.
    admitted_length: u64,
    crc32c: u32,
    /// Of the segments that are being opened. A buffer is as large as one of their stripes.
    data_shards: usize,
    /// A write failed or was cancelled part-way.
    broken: bool,
    times: Times,
}

impl Upload {
    pub(in crate::store) async fn start(
        shared: &Arc<Shared>,
        key: &str,
        append_at: Option<u64>,
        options: PutOptions,
    ) -> Result<Self> {
        limits::check_key(key)?;
        limits::check_attributes(&options.attributes)?;
        let hint = options.length_hint.unwrap_or(0);
        limits::check_length(append_at.unwrap_or(0).saturating_add(hint))?;
        let mut upload = Self {
            shared: shared.clone(),
            id: UploadId(shared.memory.ticket()),
            staging: Arc::new(Mutex::new(Staging::new())),
            key: key.into(),
            options,
            append_at,
            coalesced_from: None,
            length: 0,
            admitted_length: hint,
            crc32c: 0,
            data_shards: shared.config.k,
            broken: false,
            times: Times::default(),
        };
        shared.while_open(upload.begin(hint)).await?;
        Ok(upload)
    }

    async fn begin(&mut self, length_hint: u64) -> Result<()> {
        let shared = &self.shared;
        self.data_shards = shared.quiet_step(|engine| {
            engine.add_upload(self.id, self.options.lifetime, self.staging.clone());
            engine.pool().drives().data_shards()
        });
        retry(shared, || {
            shared.quiet_step(|engine| self.reserve(engine, length_hint))
        })
        .await?;
        if self.append_at.is_some() {
            self.coalesce_base().await?;
        }
        Ok(())
    }

    /// Adds bytes. Waits while the store is short of memory or space. After an error, or if the
    /// future is dropped, the upload can only be dropped.
    pub async fn write(&mut self, data: Bytes) -> Result<()> {
        self.shared.clone().while_open(self.take(data)).await
    }

    async fn take(&mut self, data: Bytes) -> Result<()> {
        self.begin_call()?;
        let length = self.length + data.len() as u64;
        limits::check_length(self.start_at() + length)?;
        if length > self.admitted_length {
            retry(&self.shared, || {
                self.shared
                    .quiet_step(|engine| self.reserve(engine, length))
            })
            .await?;
            self.admitted_length = length + self.shared.config.stripe_bytes() as u64;
        }
        let mut data = &data[..];
        while !data.is_empty() {
            let coming = self
                .options
                .length_hint
                .and_then(|hint| hint.checked_sub(self.length))
                .filter(|&left| left >= data.len() as u64);
            let staged = self
                .stage(self.start_at() + self.length, data, coming)
                .await;
            let started = Instant::now();
            self.crc32c = crc32c_append(self.crc32c, &data[..staged]);
            self.times.process += started.elapsed();
            self.length += staged as u64;
            data = &data[staged..];
            self.offer(false).await?;
        }
        self.end_call();
        Ok(())
    }

    /// Says that nothing more is coming soon, so what is buffered may as well be written.
    /// It promises nothing.
    pub async fn flush_hint(&mut self) -> Result<()> {
        self.shared.clone().while_open(self.take_hint()).await
    }

    async fn take_hint(&mut self) -> Result<()> {
        self.begin_call()?;
        self.offer(true).await?;
        self.shared
            .quiet_step(|engine| engine.offer_gathered_stripes(true));
        self.end_call();
        Ok(())
    }

    /// Adds an attribute, as [`PutOptions::attribute`] does.
    pub fn set_attribute(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.options.attributes.insert(name.into(), value.into());
    }

    /// The CRC of all that has been written.
    #[cfg(feature = "grpc")]
    pub(crate) fn crc32c(&self) -> u32 {
        self.crc32c
    }

    /// Commits. Unless the write is buffered, it is durable when this returns.
    pub async fn finish(mut self) -> Result<Receipt> {
        self.shared.clone().while_open(self.complete()).await
    }

    async fn complete(&mut self) -> Result<Receipt> {
        self.begin_call()?;
        self.coalesce_own().await?;
        let started = Instant::now();
        let buffered = self.options.buffered;
        self.staging.lock().cut();
        self.pace().await;
        let commit = || {
            self.with_run(|engine, run| {
                let chunk = self.commit(engine, run)?;
                let number = chunk.version;
                let dispatched = engine
                    .journal()
                    .transaction(number)
                    .map(|transaction| transaction.dispatched.clone());
                let durable = (!buffered).then(|| engine.durable(number));
                engine.offer_gathered_stripes(false);
                Ok((chunk, durable, dispatched))
            })
        };
        let (chunk, durable, dispatched) = retry(&self.shared, commit).await?;
        if let Some(durable) = durable {
            wait(durable).await?;
        }
        let dispatched = dispatched
            .and_then(|time| time.get().copied())
            .filter(|_| !buffered);
        let (now, dispatched) = (Instant::now(), dispatched.unwrap_or_else(Instant::now));
        self.times.queue += dispatched - started;
        self.times.device += now - dispatched;
        self.times.add_to(&self.shared.write_times);
        Ok(Receipt {
            token: buffered.then_some(FlushToken(chunk.version.0)),
            chunk: chunk.into_info(),
        })
    }

    fn begin_call(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(Error::new(
                ErrorKind::Aborted,
                "an earlier write of this upload did not complete; start it again",
            ));
        }
        self.staging.lock().idle_since = None;
        Ok(())
    }

    fn end_call(&mut self) {
        self.broken = false;
        self.staging.lock().idle_since = Some(Instant::now());
    }

    fn start_at(&self) -> u64 {
        self.append_at.unwrap_or(0)
    }

    fn check(&self, chunk: Option<&Chunk>) -> Result<()> {
        check_condition(&self.key, chunk, self.options.condition)?;
        let message = match (self.append_at, chunk) {
            (Some(at), Some(chunk)) if chunk.length != at => {
                format!("{:?} has {} bytes, not {at}", self.key, chunk.length)
            }
            (Some(at @ 1..), None) => format!(
                "{:?} does not exist, so it does not have {at} bytes",
                self.key
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::ConditionFailed, message))
    }

    /// What `old` would become with `length` more bytes, without extents, CRC or version.
    fn successor(&self, old: Option<&Chunk>, length: u64) -> Result<Chunk> {
        let base = old.filter(|_| self.append_at.is_some());
        let mut attributes = base.map(|base| base.attributes.clone()).unwrap_or_default();
        attributes.extend(self.options.attributes.clone());
        limits::check_attributes(&attributes)?;
        let grown_from = base.map(Chunk::origin);
        Ok(Chunk {
            key: self.key.clone(),
            length: self.start_at() + length,
            attributes,
            grown_from,
            ..Chunk::default()
        })
    }

    /// Checks the conditions, and sets capacity aside for `length` bytes.
    fn reserve(&self, engine: &mut Engine, length: u64) -> Result<(), Blocked> {
        let old = check_latest(engine, &self.key, |chunk| self.check(chunk))?;
        engine.check_takes_puts()?;
        let reserved = engine.uploads().reserved_for(self.id);
        let growth = engine.admit(
            old.as_ref(),
            &self.successor(old.as_ref(), length)?,
            reserved,
        )?;
        engine.reserve_for(self.id, growth.max(reserved));
        Ok(())
    }

    fn commit(&self, engine: &mut Engine, run: &mut Run) -> Result<Chunk, Blocked> {
        let old = check_latest(engine, &self.key, |chunk| self.check(chunk))?;
        let mut chunk = self.successor(old.as_ref(), self.length)?;
        let growth = engine.admit(old.as_ref(), &chunk, engine.uploads().reserved_for(self.id))?;
        let base = old.filter(|_| self.append_at.is_some());
        if self.coalesced_from != base.as_ref().map(|base| base.version) {
            run.extents = run
                .extents
                .iter()
                .filter_map(|extent| extent.clip(&(self.start_at()..u64::MAX)))
                .collect();
        }
        chunk.crc32c = base.as_ref().map_or(self.crc32c, |base| {
            crc32c_combine(base.crc32c, self.crc32c, self.length)
        });
        chunk.modified_micros = self.shared.config.now_micros();
        let entry = Entry {
            base: base.map(|base| base.version),
            ..Entry::new(Change::Commit(chunk.clone()))
        };
        chunk.version = engine.commit(run, vec![entry], self.options.buffered, growth)?;
        engine.note_committed(self.id, self.length);
        Ok(chunk)
    }

    fn with_run<T>(
        &self,
        step: impl FnOnce(&mut Engine, &mut Run) -> Result<T, Blocked>,
    ) -> Result<T, Blocked> {
        let mut staging = self.staging.lock();
        self.shared
            .quiet_step(|engine| engine.with_run(self.id, &mut staging, step))
    }

    /// Copies the start of `data`, which belongs at `at`, and says how much. If it is known,
    /// `coming` is how many bytes there will be from `at` on.
    async fn stage(&mut self, at: u64, data: &[u8], coming: Option<u64>) -> usize {
        let config = &self.shared.config;
        let stripe_bytes = self.data_shards * config.settings.shard_bytes;
        loop {
            let wanted = {
                let mut staging = self.staging.lock();
                if let Some(partial) = staging
                    .partial
                    .as_mut()
                    .filter(|partial| partial.filled < partial.buffer.len())
                {
                    let started = Instant::now();
                    let count = data.len().min(partial.buffer.len() - partial.filled);
                    partial.buffer[partial.filled..][..count].copy_from_slice(&data[..count]);
                    partial.filled += count;
                    if partial.filled == stripe_bytes {
                        staging.cut();
                    }
                    self.times.process += started.elapsed();
                    return count;
                }
                let filled = staging.partial.as_ref().map_or(0, |partial| partial.filled);
                let guess = (4 * self.length as usize)
                    .max(data.len())
                    .max(FIRST_BUFFER_BYTES);
                (filled + coming.map_or(guess, |coming| coming as usize)).min(stripe_bytes)
            };
            let started = Instant::now();
            let bytes = config.narrow_encoded_bytes(wanted, self.data_shards);
            let permit = self.shared.memory.take(Use::Write, bytes, self.id.0).await;
            self.times.queue += started.elapsed();
            let mut larger = Partial {
                at,
                buffer: AlignedBuf::new(wanted),
                filled: 0,
                permit,
            };
            let mut staging = self.staging.lock();
            if let Some(old) = staging.partial.take() {
                larger.buffer[..old.filled].copy_from_slice(&old.buffer[..old.filled]);
                (larger.at, larger.filled) = (old.at, old.filled);
            }
            staging.partial = Some(larger);
        }
    }

    /// Writes what is staged if the allocator says so.
    async fn offer(&mut self, hinted: bool) -> Result<()> {
        let is_due = {
            let staging = self.staging.lock();
            let is_news = hinted || (staging.partial.is_none() && !staging.pieces.is_empty());
            is_news
                && self.shared.quiet_step(|engine| {
                    if staging.partial.is_none() {
                        self.data_shards = engine.pool().drives().data_shards();
                    }
                    engine.should_write(&staging, hinted)
                })
        };
        if is_due {
            self.place(hinted).await?;
            self.coalesce_own().await?;
        }
        Ok(())
    }

    async fn place(&mut self, partial_too: bool) -> Result<()> {
        let started = Instant::now();
        if partial_too {
            self.staging.lock().cut();
        }
        self.pace().await;
        retry(&self.shared, || self.with_run(Engine::place)).await?;
        self.times.queue += started.elapsed();
        Ok(())
    }

    async fn pace(&self) {
        let bytes = self.staging.lock().piece_bytes();
        pace(&self.shared, bytes as u64).await;
    }

    /// Keeps the extents that flush hints and spills leave within the limit.
    async fn coalesce_own(&mut self) -> Result<()> {
        match own_crowded_range(&self.shared, self.id, &self.key, self.start_at()) {
            Some((download, range)) => self.rewrite(download, range).await,
            None => Ok(()),
        }
    }

    /// Keeps the extents that earlier appends have left within the limit.
    async fn coalesce_base(&mut self) -> Result<()> {
        let Some(mut base) = BaseCoalescing::begin(&self.shared, &self.key, self.start_at()) else {
            return Ok(());
        };
        self.coalesced_from = Some(base.version());
        while let Some((download, range)) = base.next_crowded_range(&self.shared) {
            self.rewrite(download, range).await?;
        }
        Ok(())
    }

    /// Writes a range of the chunk again, as one run.
    async fn rewrite(&mut self, mut download: Download, range: Range<u64>) -> Result<()> {
        self.shared.events.count("extents_coalesced");
        self.place(true).await?;
        let mut at = range.start;
        while let Some(piece) = download.try_next().await? {
            let mut data = &piece[..];
            while !data.is_empty() {
                let staged = self.stage(at, data, Some(range.end - at)).await;
                at += staged as u64;
                data = &data[staged..];
            }
        }
        drop(download);
        self.place(true).await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let held_space = self
            .shared
            .try_step(|engine| Ok(engine.remove_upload(self.id)));
        if held_space.unwrap_or(false) {
            self.shared.wake_waiters();
        }
    }
}
