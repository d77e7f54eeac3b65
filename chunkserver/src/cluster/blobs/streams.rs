//! Sending shards to their nodes under an intent, and making new shards of an old blob.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::Instant;

use super::reader::Reader;
use crate::cluster::catalog::{Blob, Leased, Shard, WrittenShards};
use crate::cluster::format::layout::{Footer, Layout};
use crate::cluster::format::names::{IntentId, NodeId};
use crate::cluster::leases::Lease;
use crate::cluster::nodes::{Node, TimedWrite, View, unavailable};
use crate::cluster::shared::Shared;
use crate::{ChunkUpload, Condition, Error, ErrorKind, Lifetime, PutOptions, Result};

pub struct Streams {
    intent: IntentId,
    lease: Lease,
    streams: Vec<Stream>,
    view: Arc<View>,
    opened: Instant,
}

struct Stream {
    index: usize,
    node: Arc<Node>,
    /// An error once it has failed.
    upload: Result<Box<dyn ChunkUpload>>,
    /// How long the node has kept the writer waiting.
    waited: Duration,
}

/// Shards that are durable, and not yet in the catalog.
pub struct Written {
    pub shards: WrittenShards,
    leases: Vec<Lease>,
}

impl Written {
    /// Otherwise the intents are cancelled once this is dropped.
    pub fn note_committed(&self) {
        self.leases.iter().for_each(Lease::note_committed);
    }

    pub fn add(&mut self, other: Self) {
        self.shards.shards.extend(other.shards.shards);
        self.shards.intents.extend(other.shards.intents);
        self.leases.extend(other.leases);
    }
}

fn refusal(node: &Node, error: &Error) -> Error {
    let message = format!("node {} did not take a shard: {error}", node.id);
    match error.kind() {
        ErrorKind::PoolFull => Error::new(ErrorKind::PoolFull, message),
        _ => unavailable(message),
    }
}

impl Streams {
    /// Opens the shards `indexes`, each on one of `nodes`.
    pub async fn open(
        shared: &Shared,
        layout: Layout,
        indexes: &[usize],
        nodes: Vec<Arc<Node>>,
        lifetime: Lifetime,
    ) -> Result<Self> {
        let ids = Vec::from_iter(nodes.iter().map(|node| (node.id, node.pool)));
        let intent = shared.catalog.begin_intent(layout.blob, &ids).await?;
        let lease = shared.leases.take([Leased::Intent(intent)]);
        let key = shared.names.shard(layout.blob, intent);
        let options = PutOptions::new()
            .condition(Condition::IfAbsent)
            .lifetime(lifetime);
        let mut streams = Vec::new();
        for (&index, node) in indexes.iter().zip(nodes) {
            let start = async {
                let options = options.clone().batch(node.own_batch()?);
                node.link()?.put_stream(&key, options).await
            };
            let upload = node.watch(start).await;
            streams.push(Stream {
                index,
                node,
                upload,
                waited: Duration::ZERO,
            });
        }
        Ok(Self {
            intent,
            lease,
            streams,
            view: shared.view(),
            opened: Instant::now(),
        })
    }

    /// Sends one piece to each shard. Fails once more than `spare` of them have failed.
    pub async fn send(&mut self, pieces: Vec<Bytes>, spare: usize) -> Result<()> {
        let sends = self.streams.iter_mut().zip(pieces);
        join_all(Vec::from_iter(
            sends.map(|(stream, piece)| stream.send(piece)),
        ))
        .await;
        let mut failures = (self.streams.iter())
            .filter_map(|stream| Some(refusal(&stream.node, stream.upload.as_ref().err()?)));
        failures.nth(spare).map_or(Ok(()), Err)
    }

    /// Returns the shards that are durable, and the others with their errors.
    pub async fn finish(mut self, footer: &Footer) -> (Written, Vec<(Shard, Error)>) {
        let footers = self.streams.iter().map(|stream| footer.seal(stream.index));
        let _ = self.send(footers.collect(), usize::MAX).await;
        let ends = self
            .streams
            .into_iter()
            .map(|stream| stream.finish(self.intent));
        let mut shards = Vec::new();
        let mut failed = Vec::new();
        let mut waits = Vec::new();
        for (shard, outcome) in join_all(Vec::from_iter(ends)).await {
            match outcome {
                Ok(waited) => {
                    waits.push((shard.node, waited));
                    shards.push(shard);
                }
                Err(error) => failed.push((shard, error)),
            }
        }
        // Only the writes of whole blobs can be compared with each other.
        if waits.len() == footer.layout().width() {
            let write = TimedWrite {
                started: self.opened,
                blob_bytes: footer.length,
            };
            note_waits(&self.view, write, &waits);
        }
        let intents = vec![self.intent];
        let written = Written {
            shards: WrittenShards { shards, intents },
            leases: vec![self.lease],
        };
        (written, failed)
    }
}

/// Tells each node how long a write has waited for it, or that the write did without it.
fn note_waits(view: &View, write: TimedWrite, waits: &[(NodeId, Duration)]) {
    let total: Duration = waits.iter().map(|(_, waited)| waited).sum();
    let others = (waits.len() as u32 - 1).max(1);
    for (id, member) in &view.members {
        let lag = &member.node.lag;
        let Some(&(_, waited)) = waits.iter().find(|(node, _)| node == id) else {
            lag.note_without(write);
            continue;
        };
        if lag.note_with(write, waited, (total - waited) / others) {
            tracing::warn!(node = id, "a node is slow, so writes go around it");
        }
    }
}

impl Stream {
    async fn send(&mut self, piece: Bytes) {
        let started = Instant::now();
        if let Ok(upload) = &mut self.upload
            && let Err(error) = self.node.watch(upload.write(piece)).await
        {
            self.upload = Err(error);
        }
        self.waited += started.elapsed();
    }

    /// Returns the shard, and how long the node has kept the writer waiting in all.
    async fn finish(self, intent: IntentId) -> (Shard, Result<Duration>) {
        let Self {
            index,
            node,
            upload,
            waited,
        } = self;
        let started = Instant::now();
        let outcome = node.watch(async { upload?.finish().await }).await;
        if outcome.is_err() {
            node.note_slow();
        }
        let shard = Shard {
            index,
            node: node.id,
            intent,
            is_lost: false,
        };
        let waited = outcome.map(|_| waited + started.elapsed());
        (shard, waited.map_err(|error| refusal(&node, &error)))
    }
}

/// Writes the shards `indexes` of a blob again, in domains that its other shards are not in, and
/// on none of the nodes `excluded`.
pub async fn rebuild(
    shared: &Shared,
    blob: &Blob,
    reader: &mut Reader,
    indexes: &[usize],
    excluded: &[NodeId],
    is_paced: bool,
) -> Result<Written> {
    let layout = blob.layout;
    let shard_bytes = layout.in_shard(0..layout.stripes()).end;
    let nodes = shared.view().place(
        indexes.len(),
        shard_bytes,
        &blob.nodes_beside(indexes),
        excluded,
    )?;
    let footer = reader.footer().await?;
    let mut streams = Streams::open(shared, layout, indexes, nodes, Lifetime::default()).await?;
    for stripe in 0..layout.stripes() {
        let cells = reader.cells(stripe..layout.stripes(), indexes).await?;
        if is_paced {
            shared.pace(layout.data_shards * cells[0].0.len()).await;
        }
        let sealed = (cells.iter().zip(indexes))
            .map(|(cell, &index)| layout.seal(stripe, index, cell.0.to_vec()));
        streams.send(sealed.collect(), 0).await?;
    }
    let (written, mut failed) = streams.finish(&footer).await;
    failed.pop().map_or(Ok(written), |(_, error)| Err(error))
}
