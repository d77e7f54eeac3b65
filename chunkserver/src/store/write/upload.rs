//! A put, an append or a write at an offset, while it takes its bytes.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use chunkserver_ec::crc32c_combine;
use tokio::time::Instant;

use super::coalesce::{BaseCoalescing, own_crowded_range};
use super::commit::{Committed, commit};
use super::conditions::check_latest;
use super::draft::Draft;
use super::stager::Stager;
use super::waiting::{retry, wait};
use crate::api::{Namespace, Position};
use crate::private::PrivateUpload;
use crate::store::chunk::Chunk;
use crate::store::engine::{Blocked, Engine, Growth};
use crate::store::index::KeyPin;
use crate::store::pages::pin_key;
use crate::store::shared::Shared;
use crate::{ChunkUpload, Error, ErrorKind, FlushToken, PutOptions, Receipt, Result, limits};

/// A write that takes its bytes piece by piece. Dropping it stores nothing.
pub struct Upload {
    stager: Stager,
    draft: Draft,
    _pin: KeyPin,
    /// How long the draft may grow before capacity is checked again.
    admitted_length: u64,
    /// A write failed or was cancelled part-way.
    broken: bool,
}

impl Upload {
    pub(in crate::store) async fn start(
        shared: &Arc<Shared>,
        namespace: Namespace,
        key: &str,
        position: Position,
        options: PutOptions,
    ) -> Result<Self> {
        options.check_limits(namespace, key, position)?;
        let begin = async {
            let declared = options.length_hint.unwrap_or(0);
            let mut upload = Self {
                _pin: pin_key(shared, key).await?,
                stager: Stager::new(shared, options.lifetime),
                admitted_length: declared.min(shared.config.stripe_bytes() as u64),
                draft: Draft {
                    key: key.into(),
                    position,
                    options,
                    length: 0,
                    crc32c: 0,
                    coalesced_from: None,
                },
                broken: false,
            };
            upload.admit(declared, false).await?;
            if let Position::Append(at) = position {
                upload.coalesce_base(at).await?;
            }
            Ok(upload)
        };
        shared.while_open(begin).await
    }

    fn shared(&self) -> Arc<Shared> {
        self.stager.shared.clone()
    }

    /// Adds bytes. Waits while the store is short of memory or space. After an error, or if the
    /// future is dropped, the upload can only be dropped.
    pub async fn write(&mut self, data: Bytes) -> Result<()> {
        self.shared().while_open(self.take(data)).await
    }

    async fn take(&mut self, data: Bytes) -> Result<()> {
        self.begin_call()?;
        let start = self.draft.position.offset();
        let length = self.draft.length + data.len() as u64;
        limits::check_length(start + length)?;
        if length > self.admitted_length {
            self.admit(length, true).await?;
            self.admitted_length = length + self.stager.shared.config.stripe_bytes() as u64;
        }
        let mut data = &data[..];
        while !data.is_empty() {
            let draft = &mut self.draft;
            let coming = (draft.options.length_hint)
                .and_then(|hint| hint.checked_sub(draft.length))
                .filter(|&left| left >= data.len() as u64);
            let (staged, crc) = self.stager.stage(start + draft.length, data, coming).await;
            draft.crc32c = crc32c_combine(draft.crc32c, crc, staged as u64);
            draft.length += staged as u64;
            data = &data[staged..];
            self.offer(false).await?;
        }
        self.end_call();
        Ok(())
    }

    /// Says that nothing more is coming soon, so what is buffered may as well be written.
    /// It promises nothing.
    pub async fn flush_hint(&mut self) -> Result<()> {
        self.shared().while_open(self.take_hint()).await
    }

    async fn take_hint(&mut self) -> Result<()> {
        self.begin_call()?;
        self.offer(true).await?;
        (self.stager.shared).quiet_step(|engine| engine.offer_gathered_stripes(true));
        self.end_call();
        Ok(())
    }

    /// Adds an attribute, as [`PutOptions::attribute`] does.
    pub fn set_attribute(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.draft
            .options
            .attributes
            .insert(name.into(), value.into());
    }

    /// Commits. Unless the write is buffered, it is durable when this returns.
    pub async fn finish(mut self) -> Result<Receipt> {
        self.shared().while_open(self.complete()).await
    }

    async fn complete(&mut self) -> Result<Receipt> {
        self.begin_call()?;
        self.coalesce_own().await?;
        let started = Instant::now();
        let buffered = self.draft.is_buffered();
        let stager = &mut self.stager;
        let draft = &self.draft;
        stager.cut();
        stager.pace().await;
        let Committed {
            mut chunks,
            durable,
            dispatched,
        } = commit(stager, draft).await?;
        if let Some(durable) = durable {
            wait(durable).await?;
        }
        let dispatched = dispatched
            .and_then(|time| time.get().copied())
            .filter(|_| !buffered);
        let now = Instant::now();
        let dispatched = dispatched.unwrap_or_else(Instant::now);
        stager.times.queue += dispatched - started;
        stager.times.device += now - dispatched;
        stager.times.add_to(&stager.shared.write_times);
        let chunk = chunks.remove(0);
        Ok(Receipt {
            token: buffered.then_some(FlushToken(chunk.version.0)),
            chunk,
            composed: chunks,
        })
    }

    fn begin_call(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(Error::new(
                ErrorKind::Aborted,
                "an earlier write of this upload did not complete; start it again",
            ));
        }
        self.stager.set_idle(false);
        Ok(())
    }

    fn end_call(&mut self) {
        self.broken = false;
        self.stager.set_idle(true);
    }

    /// Checks the conditions and that `length` bytes would fit. Capacity is set aside only for
    /// bytes that have arrived, so that a client cannot hold it by declaring a length.
    async fn admit(&self, length: u64, have_arrived: bool) -> Result<()> {
        let Stager { shared, id, .. } = &self.stager;
        let draft = &self.draft;
        let attempt = |engine: &mut Engine| -> Result<(), Blocked> {
            let plan =
                |old: Option<&Chunk>| Ok(draft.successor(draft.with_length(length).plan(old)?));
            let (old, new) = check_latest(engine, &draft.key, plan)?;
            engine.check_takes_puts()?;
            let mut growth = Growth::default();
            engine.count_growth(&mut growth, old.as_ref(), Some(&new));
            let reserved = engine.uploads().reserved_for(*id);
            let priority = draft.options.batch.priority;
            let needed = engine.admit(growth, reserved, draft.is_overwrite(), priority)?;
            if have_arrived {
                engine.reserve_for(*id, needed.max(reserved));
            }
            Ok(())
        };
        retry(shared, |_| shared.quiet_step(attempt)).await
    }

    async fn offer(&mut self, hinted: bool) -> Result<()> {
        if self.stager.offer(hinted).await? {
            self.coalesce_own().await?;
        }
        Ok(())
    }

    /// Keeps the extents that flush hints and spills leave within the limit.
    async fn coalesce_own(&mut self) -> Result<()> {
        let stager = &mut self.stager;
        let start = self.draft.position.offset();
        match own_crowded_range(&stager.shared, stager.id, &self.draft.key, start) {
            Some((download, range)) => stager.rewrite(download, range).await,
            None => Ok(()),
        }
    }

    /// Keeps the extents that earlier appends have left within the limit.
    async fn coalesce_base(&mut self, length: u64) -> Result<()> {
        let Some(mut base) = BaseCoalescing::begin(&self.stager.shared, &self.draft.key, length)
        else {
            return Ok(());
        };
        self.draft.coalesced_from = Some(base.version());
        while let Some((download, range)) = base.next_crowded_range(&self.stager.shared) {
            self.stager.rewrite(download, range).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl ChunkUpload for Upload {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        Upload::write(self, data).await
    }

    async fn flush_hint(&mut self) -> Result<()> {
        Upload::flush_hint(self).await
    }

    fn set_attribute(&mut self, name: &str, value: &str) {
        Upload::set_attribute(self, name, value);
    }

    fn crc32c(&self) -> u32 {
        self.draft.crc32c
    }

    async fn finish(self: Box<Self>) -> Result<Receipt> {
        Upload::finish(*self).await
    }
}

#[async_trait]
impl PrivateUpload for Upload {
    async fn try_finish(&mut self, options: PutOptions) -> Result<Receipt> {
        let Draft { key, position, .. } = &self.draft;
        options.check_limits(Namespace::of(key), key, *position)?;
        self.draft.options = options;
        let outcome = self.shared().while_open(self.complete()).await;
        // These refusals come before anything is committed.
        if let Err(ErrorKind::ConditionFailed | ErrorKind::NotFound) =
            outcome.as_ref().map_err(Error::kind)
        {
            self.end_call();
        }
        outcome
    }
}
