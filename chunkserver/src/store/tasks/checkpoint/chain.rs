//! The checkpoint's segments, and appending bytes to them as stripes.

use std::sync::Arc;

use bytes::BytesMut;
use futures::future::try_join_all;
use tokio::task::JoinHandle;

use crate::runtime::memory::Use;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::segments::SegmentWriter;
use crate::store::shared::Shared;

/// Stripes are written in bursts of this many. They go ahead of clients' writes, which get their
/// turn between two bursts.
const BURST_STRIPES: usize = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// A member failed a request, or too few drives take writes.
    Drives,
    /// The bytes need another segment, and a new base is to be written instead.
    NeedsNewBase,
}

/// A segment that has taken stripes since the last commit, or may take more.
struct Written {
    writer: SegmentWriter,
    length: u64,
    /// It was opened on a slow drive for lack of others, so a new segment would be no better.
    began_slow: bool,
}

pub struct Chain {
    shared: Arc<Shared>,
    /// The segments with committed bytes, in order.
    segments: Vec<SegmentId>,
    /// The last of these takes the next stripe.
    written: Vec<Written>,
    unwritten: BytesMut,
    writes: Vec<JoinHandle<Option<bool>>>,
}

impl Chain {
    pub fn new(shared: Arc<Shared>, segments: Vec<SegmentId>) -> Self {
        Self {
            shared,
            segments,
            written: Vec::new(),
            unwritten: BytesMut::new(),
            writes: Vec::new(),
        }
    }

    pub fn segments(&self) -> &[SegmentId] {
        &self.segments
    }

    pub fn drop_first(&mut self, count: usize) {
        self.segments.drain(..count);
    }

    /// Drops what has not been committed. The next bytes go to a new segment.
    pub fn close(&mut self) {
        self.written = Default::default();
        self.unwritten = Default::default();
        self.writes = Default::default();
    }

    /// Closes the last segment if one of its members has failed, has turned slow, or is to be moved.
    pub fn close_if_unfit(&mut self) {
        let is_unfit = |Written {
                            writer, began_slow, ..
                        }: &Written| {
            let turned_slow = !began_slow
                && self
                    .shared
                    .look(|engine| engine.has_avoided_member(writer.id()));
            let margin = self
                .shared
                .look(|engine| engine.segments().get(writer.id())?.needy_margin());
            turned_slow
                || margin.is_some()
                || writer.live_zones().any(|zone| zone.fault().is_some())
        };
        if self.written.last().is_some_and(is_unfit) {
            self.close();
        }
    }

    pub async fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.unwritten.extend_from_slice(bytes);
        while self.unwritten.len() >= self.shared.config.stripe_bytes() {
            self.write_stripe().await?;
        }
        tokio::task::consume_budget().await;
        Ok(())
    }

    /// Makes all that was appended durable on every member, so that a root may name it.
    pub async fn commit(&mut self) -> Result<(), Failure> {
        while !self.unwritten.is_empty() {
            self.write_stripe().await?;
        }
        let syncs = self
            .written
            .iter()
            .flat_map(|Written { writer, length, .. }| {
                writer.live_zones().map(|zone| zone.sync(*length))
            });
        try_join_all(syncs.collect::<Vec<_>>())
            .await
            .map_err(|_| Failure::Drives)?;
        self.unwritten = Default::default();
        self.writes = Default::default();
        for Written { writer, length, .. } in &self.written {
            self.shared
                .quiet_step(|engine| engine.extend_segment(writer.id(), *length));
            if self.segments.last() != Some(&writer.id()) {
                self.segments.push(writer.id());
            }
        }
        self.written.drain(..self.written.len().saturating_sub(1));
        Ok(())
    }

    fn open_segment(&mut self) -> Result<(), Failure> {
        self.written
            .last()
            .into_iter()
            .flat_map(|last| last.writer.live_zones())
            .for_each(|zone| zone.close());
        let stripe_bytes = self.shared.config.stripe_bytes() as u64;
        let open = |engine: &mut Engine| {
            // A base that fits a stripe costs no more than an increment, and frees the old segments.
            let may_extend = engine.base_bytes() > stripe_bytes && engine.may_extend_checkpoint();
            if !self.segments.is_empty() && !may_extend {
                return Err(Failure::NeedsNewBase);
            }
            engine.open_checkpoint_segment().ok_or(Failure::Drives)
        };
        let writer = self.shared.step(open)?;
        let began_slow = self
            .shared
            .look(|engine| engine.has_avoided_member(writer.id()));
        self.written.push(Written {
            writer,
            length: 0,
            began_slow,
        });
        Ok(())
    }

    async fn write_stripe(&mut self) -> Result<(), Failure> {
        let config = self.shared.config.clone();
        let room = |last: &Written| last.writer.payload_room(last.length, config.shard_bytes());
        if self.written.last().is_none_or(|last| room(last) == 0) {
            self.open_segment()?;
        }
        let last = self.written.last_mut().expect("just opened");
        let payload_bytes = self.unwritten.len().min(room(last));
        let payload = self.unwritten.split_to(payload_bytes).freeze();
        let encoded_bytes = config.encoded_bytes(payload_bytes);
        let permit = (self.shared.memory).overdraw(Use::CleanerWrite, encoded_bytes);
        let (end, write) = (last.writer).write_stripe(&config, last.length, payload, permit);
        let stored_bytes = (end - last.length) * last.writer.zones.len() as u64;
        self.shared.events.add("index_bytes_written", stored_bytes);
        last.length = end;
        self.writes.push(self.shared.tasks.spawn(write));
        self.shared
            .events
            .add("checkpoint_bytes", payload_bytes as u64);
        if self.writes.len() >= BURST_STRIPES {
            for write in std::mem::take(&mut self.writes) {
                if !matches!(write.await, Ok(Some(true))) {
                    return Err(Failure::Drives);
                }
            }
        }
        Ok(())
    }
}
