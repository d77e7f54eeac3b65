//! A benchmark's own chunks: their keys, and verified requests on them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{
    ChunkInfo, Chunks, DeleteOptions, ErrorKind, GetOptions, ListOptions, PutOptions,
};
use futures::{TryStreamExt, stream};
use tokio::time::{Instant, sleep_until};

use super::payload::{PIECE_BYTES_MAX, Payload};

/// Marks a chunk as a benchmark's, and lets a later run verify it.
const SEED_ATTRIBUTE: &str = "bench-seed";
/// Deletes are durable, so they are quick only when many share a flush.
const DELETES_AT_ONCE: usize = 128;

/// One version of a chunk: the id gives its key, the seed its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub id: u64,
    pub seed: u64,
}

/// Where in its chunk a write goes.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Whole,
    /// After a chunk of this length.
    End(u64),
    Within(u64),
}

/// How a writer behaves.
#[derive(Clone, Copy, Debug)]
pub struct Writer {
    pub buffered: bool,
    pub piece_bytes: u64,
    pub bytes_per_s: Option<u64>,
}

impl Writer {
    /// For data that only has to be there.
    pub const FASTEST: Self = Self {
        buffered: true,
        piece_bytes: PIECE_BYTES_MAX as u64,
        bytes_per_s: None,
    };
}

/// The chunks under one key prefix. No request made here touches any other key.
pub struct OwnChunks<T> {
    pub target: T,
    pub prefix: String,
    /// Whether the bytes that are read are compared with those that were written.
    pub compares: bool,
    payload: Payload,
    next_number: AtomicU64,
}

impl<T: Chunks> OwnChunks<T> {
    pub fn new(target: T, prefix: impl Into<String>, payload: Payload) -> Self {
        Self {
            target,
            prefix: prefix.into(),
            compares: true,
            payload,
            next_number: AtomicU64::new(0),
        }
    }

    pub fn key(&self, chunk: Chunk) -> String {
        format!("{}{}", self.prefix, chunk.id)
    }

    /// Names a chunk that has not been written yet.
    pub fn unused(&self) -> Chunk {
        let id = self.next_number.fetch_add(1, Ordering::Relaxed);
        Chunk { id, seed: id }
    }

    /// How many chunks [`unused`](Self::unused) has named.
    pub fn named(&self) -> u64 {
        self.next_number.load(Ordering::Relaxed)
    }

    /// Writes `length` bytes of a chunk.
    pub async fn write(
        &self,
        chunk: Chunk,
        place: Place,
        length: u64,
        writer: Writer,
    ) -> Result<()> {
        let key = self.key(chunk);
        let written = self.send(&key, chunk.seed, place, length, writer).await;
        written.with_context(|| format!("writing {key}"))
    }

    async fn send(
        &self,
        key: &str,
        seed: u64,
        place: Place,
        length: u64,
        writer: Writer,
    ) -> Result<()> {
        let started = Instant::now();
        let piece_bytes = writer.piece_bytes.min(PIECE_BYTES_MAX as u64);
        let options = PutOptions::new()
            .buffered(writer.buffered)
            .length_hint(length)
            .attribute(SEED_ATTRIBUTE, seed.to_string());
        let (at, mut upload) = match place {
            Place::Whole => (0, self.target.put_stream(key, options).await?),
            Place::End(at) => (at, self.target.append_stream(key, at, options).await?),
            Place::Within(at) => (at, self.target.write_stream(key, at, options).await?),
        };
        for sent in (0..length).step_by(piece_bytes as usize) {
            let bytes = piece_bytes.min(length - sent);
            if let Some(rate) = writer.bytes_per_s {
                let due = Duration::from_secs_f64((sent + bytes) as f64 / rate as f64);
                sleep_until(started + due).await;
            }
            let piece = self.payload.piece(seed, at + sent, bytes);
            upload.write(piece).await?;
        }
        upload.finish().await?;
        Ok(())
    }

    /// Puts new chunks of `length` bytes as fast as the target takes them, without a flush.
    pub async fn put_many(&self, count: u64, length: u64, jobs: usize) -> Result<()> {
        stream::iter((0..count).map(Ok))
            .try_for_each_concurrent(jobs, |_| {
                self.write(self.unused(), Place::Whole, length, Writer::FASTEST)
            })
            .await
    }

    /// Reads back up to `count` of the stored chunks, evenly spread. Returns how many there are.
    pub async fn verify_some(&self, count: usize) -> Result<usize> {
        let stored = self.stored().await?;
        for &(chunk, length) in stored.iter().step_by(stored.len().div_ceil(count).max(1)) {
            self.read(chunk, 0, length).await?;
        }
        Ok(stored.len())
    }

    /// Gets a range, and fails unless exactly the bytes that were written come back.
    pub async fn read(&self, chunk: Chunk, offset: u64, length: u64) -> Result<()> {
        let key = self.key(chunk);
        let reading = || format!("reading {key}");
        let range = GetOptions::new().offset(offset).length(length);
        let download = self.target.get_stream(&key, range).await;
        let mut pieces = download.with_context(reading)?;
        let mut received = 0;
        while let Some(piece) = pieces.try_next().await.with_context(reading)? {
            let at = offset + received;
            if self.compares
                && let Some(wrong) = self.payload.first_wrong_byte(chunk.seed, at, &piece)
            {
                bail!("{key} came back with a wrong byte at offset {wrong}");
            }
            received += piece.len() as u64;
        }
        ensure!(
            received == length,
            "{key} gave {received} bytes at offset {offset} instead of {length}"
        );
        Ok(())
    }

    /// The chunks that the target holds, with their lengths. That includes those whose writes
    /// got no reply, and those that an earlier run kept.
    pub async fn stored(&self) -> Result<Vec<(Chunk, u64)>> {
        let mut found = Vec::new();
        let mut options = ListOptions::new().prefix(&self.prefix);
        loop {
            let page = self.target.list(options.clone()).await?;
            for info in &page.chunks {
                let key = &info.key;
                let Some(chunk) = self.recognise(info) else {
                    bail!("the key {key:?} was not written by a benchmark; use another name");
                };
                found.push((chunk, info.length));
            }
            let Some(last) = page.next() else { break };
            options = options.start_after(last);
        }
        let numbers = found.iter().map(|(chunk, _)| chunk.id.max(chunk.seed));
        if let Some(last) = numbers.max() {
            self.next_number.fetch_max(last + 1, Ordering::Relaxed);
        }
        Ok(found)
    }

    fn recognise(&self, info: &ChunkInfo) -> Option<Chunk> {
        let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
        let chunk = Chunk {
            id: number(info.key.strip_prefix(&self.prefix)?)?,
            seed: number(info.attributes.get(SEED_ATTRIBUTE)?)?,
        };
        (self.key(chunk) == info.key).then_some(chunk)
    }

    /// Deletes every stored chunk from `first_id` up.
    pub async fn delete_from(&self, first_id: u64) -> Result<()> {
        let mut stored = self.stored().await?;
        stored.retain(|(chunk, _)| chunk.id >= first_id);
        stream::iter(stored.into_iter().map(Ok))
            .try_for_each_concurrent(DELETES_AT_ONCE, |(chunk, _)| async move {
                let key = self.key(chunk);
                match self.target.delete(&key, DeleteOptions::new()).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                    other => other.with_context(|| format!("deleting {key}")),
                }
            })
            .await
    }
}
