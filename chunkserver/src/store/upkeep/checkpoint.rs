//! Writing checkpoints and their roots, one at a time, while clients go on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, try_join_all};
use prost::Message;
use tokio::time::{sleep, timeout};

use crate::device::BLOCK_BYTES;
use crate::format::{HEADER_BYTES, Header, Item, Record, Root, epoch_of};
use crate::store::roots::publish;
use crate::store::shared::Shared;
use crate::store::state::{Opened, Snapshot, State};
use crate::store::write::encode;
use crate::{ErrorKind, Result};

/// After this many failures in a row, those who wait for a checkpoint are told.
const FAILURES_MAX: u32 = 6;

/// Waits until the present state is in a durable checkpoint.
pub(in crate::store) async fn checkpoint(shared: &Arc<Shared>) -> Result<()> {
    let count = shared.step(State::want_checkpoint);
    let outcome = |state: &mut State| match &state.checkpoints.stuck {
        _ if state.checkpoints.durable >= count => Some(Ok(())),
        stuck => stuck.clone().map(Err),
    };
    shared.while_open(shared.until(outcome)).await
}

pub(super) async fn run(shared: Arc<Shared>) {
    let mut failures = 0;
    loop {
        shared
            .until(|state| state.checkpoints.is_pending().then_some(()))
            .await;
        await_quorum(&shared).await;
        // What is durable first need not be scanned by the next open.
        let durable = shared.step(|state| {
            state.want_all_durable();
            (!state.checkpoints.bars_commits()).then(|| state.durable(state.log.last))
        });
        if let Some(durable) = durable {
            let barred = shared
                .until(|state| state.checkpoints.bars_commits().then_some(()))
                .boxed();
            let _ = timeout(
                Duration::from_secs(2),
                futures::future::select(durable, barred),
            )
            .await;
        }
        let snapshot = shared.step(State::snapshot);
        let mut writer = StreamWriter::new(&shared);
        if writer.write_snapshot(&snapshot).await.is_none() {
            let ids = writer.abandon();
            shared.step(|state| {
                ids.into_iter().for_each(|id| state.retire(id, 0));
                state.release_limbo();
            });
            back_off(&shared, &mut failures).await;
            continue;
        }
        let ids = writer.abandon();
        // A root that reached any drive may be adopted, so from here there is no giving up.
        let (root, old_table) = shared.step(|state| {
            (
                root_of(state, &snapshot, &ids),
                state.checkpoints.drive_table.clone(),
            )
        });
        while !publish(&shared, &root, &[&old_table, &root.drives]).await {
            back_off(&shared, &mut failures).await;
            await_quorum(&shared).await;
        }
        failures = 0;
        shared.step(|state| {
            state.checkpoint_is_durable(snapshot.count, &ids, snapshot.listed, root.drives)
        });
    }
}

async fn await_quorum(shared: &Arc<Shared>) {
    shared
        .until(|state| {
            if !state.has_quorum() {
                state.set_stuck(
                    state.drive_error(ErrorKind::Unavailable, "too few drives to write"),
                );
            }
            state.can_write_root().then_some(())
        })
        .await;
}

async fn back_off(shared: &Arc<Shared>, failures: &mut u32) {
    *failures += 1;
    shared.step(|state| {
        state.progress();
        state.count("checkpoint_failed");
        if *failures >= FAILURES_MAX {
            state.set_stuck(
                state.drive_error(ErrorKind::Unavailable, "no checkpoint can be written"),
            );
        }
    });
    sleep(Duration::from_millis(5 << (*failures).min(8))).await;
}

fn root_of(state: &mut State, snapshot: &Snapshot, segments: &[u64]) -> Root {
    state.checkpoints.root_number += 1;
    if segments.len() > 1 {
        state.count("checkpoint_spanned_segments");
    }
    Root {
        pool: state.shape.pool.to_le_bytes().to_vec(),
        number: state.checkpoints.root_number,
        claimed_epoch: epoch_of(state.checkpoints.root_number),
        data_shards: state.shape.k as u32,
        parity_shards: state.shape.m as u32,
        drives: snapshot.drive_table.clone(),
        next_drive: snapshot.next_drive,
        checkpoint: segments
            .iter()
            .filter_map(|&id| Some(state.segments.get(id)?.to_record()))
            .collect(),
        ..Root::default()
    }
}

/// Writes a stream of bytes as stripes, over as many segments as it takes. `None` means failure.
struct StreamWriter<'a> {
    shared: &'a Arc<Shared>,
    unwritten: BytesMut,
    /// Each with its length. The last takes stripes.
    segments: Vec<(Opened, u64)>,
    writes: VecDeque<BoxFuture<'static, bool>>,
}

impl<'a> StreamWriter<'a> {
    fn new(shared: &'a Arc<Shared>) -> Self {
        Self {
            shared,
            unwritten: BytesMut::new(),
            segments: Vec::new(),
            writes: VecDeque::new(),
        }
    }

    /// Lets go of the zones, and says which segments it made.
    fn abandon(self) -> Vec<u64> {
        self.segments
            .iter()
            .map(|(opened, _)| opened.header.segment)
            .collect()
    }

    async fn write_snapshot(&mut self, snapshot: &Snapshot) -> Option<()> {
        self.push(Item::Summary(snapshot.summary)).await?;
        for &lost in &snapshot.lost {
            self.push(Item::Lost(lost)).await?;
        }
        for listed in &snapshot.listed {
            self.push(Item::Listed(listed.clone())).await?;
        }
        for segment in &snapshot.segments {
            self.push(Item::Segment(segment.to_record())).await?;
        }
        let mut records = snapshot.index.records_from("");
        while let Some(record) = records.next().map(Bytes::copy_from_slice) {
            self.push(Item::Chunk(record)).await?;
        }
        while !self.unwritten.is_empty() {
            self.write_stripe().await?;
        }
        let syncs = self.segments.iter().flat_map(|(opened, length)| {
            opened
                .writers
                .iter()
                .flatten()
                .map(|writer| writer.sync(*length))
        });
        try_join_all(syncs.collect::<Vec<_>>()).await.ok().map(drop)
    }

    async fn push(&mut self, item: Item) -> Option<()> {
        Record { item: Some(item) }
            .encode_length_delimited(&mut self.unwritten)
            .ok()?;
        while self.unwritten.len() >= self.shared.shape.stripe_bytes() {
            self.write_stripe().await?;
            tokio::task::yield_now().await;
        }
        Some(())
    }

    async fn write_stripe(&mut self) -> Option<()> {
        let shape = &self.shared.shape;
        let room = |(opened, length): &(Opened, u64)| {
            (opened.capacity - length).saturating_sub(HEADER_BYTES as u64)
        };
        if self.segments.last().is_none_or(|last| room(last) == 0) {
            self.segments
                .iter()
                .flat_map(|(opened, _)| opened.writers.iter().flatten())
                .for_each(|writer| writer.close());
            self.segments
                .push((self.shared.step(State::open_checkpoint_segment)?, 0));
        }
        let last = self.segments.last_mut()?;
        let k = last.0.header.data_shards;
        let payload_bytes = self
            .unwritten
            .len()
            .min(k * room(last).min(shape.settings.shard_bytes as u64) as usize);
        let shard_bytes = payload_bytes.div_ceil(k).next_multiple_of(BLOCK_BYTES);
        let (opened, length) = last;
        let header = Header {
            offset: *length,
            shard_bytes,
            payload_bytes,
            ..opened.header.clone()
        };
        let (offset, id) = (std::mem::replace(length, header.end()), header.segment);
        let members = encode(
            shape.codec(k),
            header,
            vec![self.unwritten.split_to(payload_bytes).freeze()],
        );
        let writes = opened
            .writers
            .iter()
            .flatten()
            .zip(members)
            .map(|(writer, parts)| writer.write(offset, parts));
        self.writes.push_back(
            join_all(writes)
                .map(|results| results.iter().all(Result::is_ok))
                .boxed(),
        );
        self.shared.step(|state| {
            state
                .segments
                .get_mut(id)
                .into_iter()
                .for_each(|segment| segment.length = *length);
        });
        let writes_max =
            (shape.memory_budget / 16 / shape.encoded_bytes(shape.stripe_bytes())).clamp(1, 16);
        while self.writes.len() as u64 > writes_max {
            self.writes.pop_front()?.await.then_some(())?;
        }
        Some(())
    }
}
