//! Gathering the bytes of one write in buffers, and placing them in segments.

use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::waiting::{pace, retry};
use crate::runtime::memory::Use;
use crate::store::engine::{Blocked, Engine, WriteRun};
use crate::store::engine::{Partial, Staging};
use crate::store::ids::UploadId;
use crate::store::read::Download;
use crate::store::shared::Shared;
use crate::store::times::Times;
use crate::{Lifetime, Result};

/// The first buffer of a stream of unknown length.
const FIRST_BUFFER_BYTES: usize = 64 << 10;

/// Holds memory, capacity and space for a write until it is dropped.
pub struct Stager {
    pub shared: Arc<Shared>,
    /// Also its place in the line for memory.
    pub id: UploadId,
    pub times: Times,
    staging: Arc<Mutex<Staging>>,
    staged_bytes: u64,
    /// Of the segments that are being opened. A buffer is as large as one of their stripes.
    data_shards: usize,
    shard_bytes: usize,
}

impl Stager {
    pub fn new(shared: &Arc<Shared>, lifetime: Lifetime) -> Self {
        let id = UploadId(shared.memory.ticket());
        let staging = Arc::new(Mutex::new(Staging::new()));
        let data_shards = shared.quiet_step(|engine| {
            engine.add_upload(id, lifetime, staging.clone());
            engine.drives().data_shards()
        });
        Self {
            shared: shared.clone(),
            id,
            times: Times::default(),
            staging,
            staged_bytes: 0,
            data_shards,
            shard_bytes: shared.config.shard_bytes(),
        }
    }

    /// Says whether the write is waiting for its client.
    pub fn set_idle(&self, is_idle: bool) {
        self.staging.lock().idle_since = is_idle.then(Instant::now);
    }

    /// Takes no more bytes into the buffer that is being filled.
    pub fn cut(&self) {
        self.staging.lock().cut();
    }

    pub fn with_run<T>(
        &self,
        step: impl FnOnce(&mut Engine, &mut WriteRun) -> Result<T, Blocked>,
    ) -> Result<T, Blocked> {
        let mut staging = self.staging.lock();
        self.shared
            .quiet_step(|engine| engine.with_run(self.id, &mut staging, step))
    }

    /// Copies the start of `data`, which belongs at `at`, and returns how much and its CRC. If it
    /// is known, `coming` is how many bytes there will be from `at` on.
    pub async fn stage(&mut self, at: u64, data: &[u8], coming: Option<u64>) -> (usize, u32) {
        let config = &self.shared.config;
        let stripe_bytes = self.data_shards * self.shard_bytes;
        loop {
            let wanted = {
                let mut staging = self.staging.lock();
                if let Some(partial) = staging
                    .partial
                    .as_mut()
                    .filter(|partial| partial.filled < partial.buffer.len())
                {
                    let started = Instant::now();
                    let (count, crc) = partial.fill(data);
                    if partial.filled == stripe_bytes {
                        staging.cut();
                    }
                    self.times.process += started.elapsed();
                    self.staged_bytes += count as u64;
                    return (count, crc);
                }
                let filled = staging.partial.as_ref().map_or(0, |partial| partial.filled);
                let guess = (4 * self.staged_bytes as usize)
                    .max(data.len())
                    .max(FIRST_BUFFER_BYTES);
                (filled + coming.map_or(guess, |coming| coming as usize)).min(stripe_bytes)
            };
            let started = Instant::now();
            let bytes = config.narrow_encoded_bytes(wanted, self.data_shards);
            let permit = self.shared.memory.take(Use::Write, bytes, self.id.0).await;
            self.times.queue += started.elapsed();
            let mut larger = Partial::new(at, wanted, permit);
            let mut staging = self.staging.lock();
            if let Some(old) = staging.partial.take() {
                larger.take_over(old);
            }
            staging.partial = Some(larger);
        }
    }

    /// Writes what is staged if the allocator says so. Returns whether it did.
    pub async fn offer(&mut self, hinted: bool) -> Result<bool> {
        let is_due = {
            let staging = self.staging.lock();
            let is_news = hinted || (staging.partial.is_none() && !staging.pieces.is_empty());
            is_news
                && self.shared.quiet_step(|engine| {
                    if staging.partial.is_none() {
                        self.data_shards = engine.drives().data_shards();
                        self.shard_bytes = engine.config().shard_bytes();
                    }
                    engine.should_write(&staging, hinted)
                })
        };
        if is_due {
            self.place(hinted).await?;
        }
        Ok(is_due)
    }

    async fn place(&mut self, partial_too: bool) -> Result<()> {
        let started = Instant::now();
        if partial_too {
            self.staging.lock().cut();
        }
        self.pace().await;
        retry(&self.shared, |_| self.with_run(Engine::place)).await?;
        self.times.queue += started.elapsed();
        Ok(())
    }

    pub async fn pace(&self) {
        let bytes = self.staging.lock().piece_bytes();
        pace(&self.shared, bytes as u64).await;
    }

    /// Places the bytes of a download as one run, which is to lie at `range`.
    pub async fn rewrite(&mut self, mut download: Download, range: Range<u64>) -> Result<()> {
        self.shared.events.count("extents_coalesced");
        self.place(true).await?;
        let mut at = range.start;
        while let Some(piece) = download.try_next().await? {
            let mut data = &piece[..];
            while !data.is_empty() {
                let (staged, _) = self.stage(at, data, Some(range.end - at)).await;
                at += staged as u64;
                data = &data[staged..];
            }
        }
        drop(download);
        self.place(true).await
    }
}

impl Drop for Stager {
    fn drop(&mut self) {
        let held_space = self
            .shared
            .try_step(|engine| Ok(engine.remove_upload(self.id)));
        if held_space.unwrap_or(false) {
            self.shared.wake_waiters();
        }
    }
}
