//! Where the bytes of a part go: to a segment of its own, or to a scratch file.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::task::JoinHandle;

use crate::format::HEADER_BYTES;
use crate::queue::Class;
use crate::runtime::memory::Use;
use crate::store::engine::Engine;
use crate::store::index::Home;
use crate::store::segments::SegmentWriter;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// A read takes its shard from the start, so shards are smaller than those of chunks.
const SHARD_BYTES_MAX: usize = 256 << 10;
/// This many stripes are on their way to the drives, if one part in so many of the budget holds them.
const STRIPES_IN_FLIGHT_MAX: u64 = 16;
const BUDGET_PARTS: u64 = 64;
const SCRATCH_PART_BYTES: u64 = 1 << 32;

#[derive(Clone, Copy)]
pub enum Destination<'a> {
    Pool(Class),
    Scratch(&'a Path),
}

pub fn scratch_error(error: io::Error) -> Error {
    let message = format!("a scratch file has failed: {error}; name another folder with --scratch");
    Error::new(ErrorKind::Io, message).caused_by(error)
}

/// A file without a name, which only this process can read and which ends with it.
pub fn scratch_file(folder: &Path) -> Result<File> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{folder:?}: {error}"));
    tempfile::tempfile_in(folder).map_err(|error| scratch_error(named(error)))
}

pub enum Sink {
    Segment(Box<SegmentSink>),
    /// With a number that no segment has.
    Scratch(File, u64),
}

impl Sink {
    pub fn open(shared: &Arc<Shared>, destination: Destination<'_>) -> Result<Self> {
        static SCRATCH_NUMBER: AtomicU64 = AtomicU64::new(u64::MAX);
        Ok(match destination {
            Destination::Pool(class) => Self::Segment(Box::new(SegmentSink::open(shared, class)?)),
            Destination::Scratch(folder) => {
                let number = SCRATCH_NUMBER.fetch_sub(1, Ordering::Relaxed);
                Self::Scratch(scratch_file(folder)?, number)
            }
        })
    }

    pub fn number(&self) -> u64 {
        match self {
            Self::Segment(sink) => sink.writer.header.segment,
            Self::Scratch(_, number) => *number,
        }
    }

    pub fn shard_bytes(&self) -> usize {
        match self {
            Self::Segment(sink) => sink.shard_bytes,
            Self::Scratch(..) => 0,
        }
    }

    /// How much it takes in all.
    pub fn capacity_bytes(&self) -> u64 {
        let Self::Segment(sink) = self else {
            return SCRATCH_PART_BYTES;
        };
        let member_bytes = (HEADER_BYTES + sink.shard_bytes) as u64;
        let stripes = sink.writer.capacity / member_bytes;
        let last = (sink.writer).payload_room(stripes * member_bytes, sink.shard_bytes);
        stripes * sink.stripe_bytes() as u64 + last as u64
    }

    pub async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Segment(sink) => sink.append(bytes).await,
            Self::Scratch(file, _) => file.write_all(bytes).map_err(scratch_error),
        }
    }

    /// Makes the part of so many `bytes` durable. A segment joins the table.
    pub async fn finish(self, bytes: u64) -> Result<Home> {
        match self {
            Self::Segment(sink) => sink.finish(bytes).await.map(|()| Home::Table),
            Self::Scratch(file, _) => Ok(Home::Scratch(file)),
        }
    }
}

/// A segment that is not in the table until it is whole. Dropping it before then frees its zones.
pub struct SegmentSink {
    shared: Arc<Shared>,
    writer: SegmentWriter,
    shard_bytes: usize,
    /// It was opened on a slow drive for lack of others, so a new segment would be no better.
    began_slow: bool,
    unwritten: BytesMut,
    /// The end of the last stripe.
    length: u64,
    writes: VecDeque<JoinHandle<Option<bool>>>,
    is_adopted: bool,
}

impl SegmentSink {
    fn open(shared: &Arc<Shared>, class: Class) -> Result<Self> {
        let (writer, began_slow) = shared.step(|engine| {
            let writer = engine.open_index_segment(class)?;
            let is_slow = engine.avoids_any(&writer.header.members);
            Ok::<_, Error>((writer, is_slow))
        })?;
        let shard_bytes = shared.config.shard_bytes().min(SHARD_BYTES_MAX);
        Ok(Self {
            shared: shared.clone(),
            shard_bytes: shard_bytes.min(writer.capacity as usize - HEADER_BYTES),
            writer,
            began_slow,
            unwritten: BytesMut::new(),
            length: 0,
            writes: VecDeque::new(),
            is_adopted: false,
        })
    }

    fn stripe_bytes(&self) -> usize {
        self.writer.header.data_shards * self.shard_bytes
    }

    async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.unwritten.extend_from_slice(bytes);
        while self.unwritten.len() >= self.stripe_bytes() {
            self.write_stripe().await?;
        }
        Ok(())
    }

    async fn write_stripe(&mut self) -> Result<()> {
        let config = &self.shared.config;
        let payload_bytes = self.stripe_bytes().min(self.unwritten.len());
        let payload = self.unwritten.split_to(payload_bytes).freeze();
        let stripe_bytes = ((HEADER_BYTES + self.shard_bytes) * self.writer.zones.len()) as u64;
        let memory = self.shared.memory.overdraw(Use::CleanerWrite, stripe_bytes);
        let (end, write) = self
            .writer
            .write_stripe(config, self.length, payload, memory);
        self.length = end;
        self.writes.push_back(self.shared.tasks.spawn(write));
        self.shared.events.add("index_bytes_written", stripe_bytes);
        let in_flight = config.memory_budget / BUDGET_PARTS / stripe_bytes;
        if self.writes.len() as u64 > in_flight.min(STRIPES_IN_FLIGHT_MAX) {
            let oldest = self.writes.pop_front().expect("one was just added");
            self.await_drives(oldest.map(|taken| matches!(taken, Ok(Some(true)))))
                .await?;
        }
        Ok(())
    }

    /// Gives the segment up if a member turns slow, since writers may be waiting for this part.
    async fn await_drives(&self, work: impl Future<Output = bool>) -> Result<()> {
        let has_turned_slow =
            |engine: &Engine| !self.began_slow && engine.avoids_any(&self.writer.header.members);
        tokio::select! {
            biased;
            is_done = work => is_done.then_some(()).ok_or_else(|| self.failure()),
            () = self.shared.wait_for(has_turned_slow) => Err(self.failure()),
        }
    }

    fn failure(&self) -> Error {
        let what = "a drive has not taken the index's pages";
        self.shared.look(|engine| engine.drives().unavailable(what))
    }

    async fn finish(mut self, bytes: u64) -> Result<()> {
        if !self.unwritten.is_empty() {
            self.write_stripe().await?;
        }
        let syncs = self.writer.live_zones().map(|zone| {
            zone.close();
            zone.sync(self.length)
        });
        let syncs = try_join_all(Vec::from_iter(syncs));
        self.await_drives(syncs.map(|synced| synced.is_ok()))
            .await?;
        let adopt =
            |engine: &mut Engine| engine.adopt_index_segment(&self.writer, self.length, bytes);
        self.is_adopted = self.shared.step(adopt);
        self.is_adopted.then_some(()).ok_or_else(|| self.failure())
    }
}

impl Drop for SegmentSink {
    fn drop(&mut self) {
        self.writer.zones.clear();
        if !self.is_adopted {
            let places = self.writer.header.members.iter().flatten();
            let _ = self.shared.try_step(|engine| {
                places.for_each(|&place| engine.free_zone(place));
                Ok(())
            });
            self.shared.wake_waiters();
        }
    }
}
