//! Writing the shards of a new blob, and making new shards of an old one.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use chunkserver_ec::Codec;
use futures::future::join_all;

use super::catalog::blobs::{Blob, Shard};
use super::extents::Extent;
use super::intent::Intent;
use super::layout::{CELL_BYTES, CELL_DATA_BYTES, Footer, Layout};
use super::names::{NodeId, random_id};
use super::node::{Node, away};
use super::reader::Reader;
use super::shared::Shared;
use crate::grpc::client::Upload;
use crate::{Condition, Error, ErrorKind, Lifetime, PutOptions, Result};

/// A blob that is no longer than this is mirrored, so that reading it takes one seek.
pub const MIRRORED_BYTES_MAX: u64 = 128 << 10;

/// Shards on their way to their nodes, under one intent.
struct Streams {
    intent: Intent,
    /// Each shard's number and node, and its upload or why that has failed.
    shards: Vec<(usize, Arc<Node>, Result<Upload>)>,
}

/// Shards that are durable, and not yet in the catalog.
pub struct Written {
    pub shards: Vec<Shard>,
    pub intents: Vec<Intent>,
}

/// A whole blob that is durable, and not yet in the catalog.
pub struct NewBlob {
    pub layout: Layout,
    pub crc32c: u32,
    pub written: Written,
}

impl NewBlob {
    pub fn extent(&self) -> Extent {
        Extent {
            blob: Some(self.layout.blob),
            offset: 0,
            length: self.layout.length,
            crc32c: self.crc32c,
        }
    }
}

fn refusal(node: &Node, error: &Error) -> Error {
    let message = format!("node {} did not take a shard: {error}", node.id);
    match error.kind() {
        ErrorKind::PoolFull => Error::new(ErrorKind::PoolFull, message),
        _ => away(message),
    }
}

impl Streams {
    async fn open(
        shared: &Shared,
        layout: Layout,
        indexes: &[usize],
        nodes: Vec<Arc<Node>>,
        lifetime: Lifetime,
    ) -> Result<Self> {
        let intent = Intent::begin(shared, layout.blob, &nodes).await?;
        let (key, mut shards) = (shared.names.shard(layout.blob, intent.id), Vec::new());
        let options = PutOptions::new()
            .condition(Condition::IfAbsent)
            .lifetime(lifetime);
        for (&index, node) in indexes.iter().zip(nodes) {
            let upload = async {
                node.client
                    .put_stream(&key, options.clone().batch(node.own_batch()?))
                    .await
            }
            .await;
            shards.push((index, node, upload));
        }
        Ok(Self { intent, shards })
    }

    /// Sends one piece to each shard. Fails once more than `spare` of them have failed.
    async fn send(&mut self, pieces: Vec<Bytes>, spare: usize) -> Result<()> {
        let sends = self
            .shards
            .iter_mut()
            .zip(pieces)
            .map(|((_, node, slot), piece)| async move {
                if let Ok(upload) = slot
                    && let Err(error) = node.watch(upload.write(piece)).await
                {
                    *slot = Err(error);
                }
            });
        join_all(Vec::from_iter(sends)).await;
        let mut failed = self
            .shards
            .iter()
            .filter_map(|(_, node, slot)| Some(refusal(node, slot.as_ref().err()?)));
        failed.nth(spare).map_or(Ok(()), Err)
    }

    /// Returns the shards that are durable, and the others with their errors.
    async fn finish(mut self, footer: &Footer) -> (Written, Vec<(Shard, Error)>) {
        let footers = self
            .shards
            .iter()
            .map(|(index, ..)| footer.seal(*index))
            .collect();
        let _ = self.send(footers, usize::MAX).await;
        let intent = self.intent.id;
        let ends = self
            .shards
            .into_iter()
            .map(|(index, node, upload)| async move {
                let outcome = node.watch(async { upload?.finish().await }).await;
                let shard = Shard {
                    index,
                    node: node.id,
                    intent,
                    is_lost: false,
                };
                outcome.map(|_| shard).map_err(|error| {
                    node.note_slow();
                    (shard, refusal(&node, &error))
                })
            });
        let (mut shards, mut failed) = (Vec::new(), Vec::new());
        for outcome in join_all(Vec::from_iter(ends)).await {
            outcome.map_or_else(|failure| failed.push(failure), |shard| shards.push(shard));
        }
        (
            Written {
                shards,
                intents: vec![self.intent],
            },
            failed,
        )
    }
}

/// Writes the shards `indexes` of a blob again, in domains that its other shards are not in.
pub async fn rebuild(
    shared: &Shared,
    blob: &Blob,
    reader: &mut Reader,
    indexes: &[usize],
    shunned: &[NodeId],
    is_paced: bool,
) -> Result<Written> {
    let layout = blob.layout;
    let kept = Vec::from_iter(
        blob.shards
            .iter()
            .filter(|shard| !indexes.contains(&shard.index))
            .map(|shard| shard.node),
    );
    let nodes = shared.view().place(
        indexes.len(),
        layout.in_shard(0..layout.stripes()).end,
        &kept,
        shunned,
    )?;
    let footer = reader.footer().await?;
    let mut streams = Streams::open(shared, layout, indexes, nodes, Lifetime::default()).await?;
    for stripe in 0..layout.stripes() {
        let cells = reader.cells(stripe..layout.stripes(), indexes).await?;
        if is_paced {
            shared.pace(layout.data_shards * cells[0].0.len()).await;
        }
        let sealed = cells
            .iter()
            .zip(indexes)
            .map(|(cell, &index)| layout.seal(stripe, index, cell.0.to_vec()));
        streams.send(sealed.collect(), 0).await?;
    }
    let (written, failed) = streams.finish(&footer).await;
    failed
        .into_iter()
        .next()
        .map_or(Ok(written), |(_, error)| Err(error))
}

/// Takes a blob's bytes, and sends them on stripe by stripe.
pub struct Writer<'a> {
    shared: &'a Shared,
    lifetime: Lifetime,
    length_hint: u64,
    length: u64,
    /// The bytes that have not been sent, in pieces of a cell.
    pieces: Vec<Vec<u8>>,
    /// Of those that have.
    crc32c: u32,
    stripes_sent: u64,
    /// Absent while the blob may still turn out small.
    open: Option<(Layout, Codec, Streams)>,
}

impl<'a> Writer<'a> {
    pub fn new(shared: &'a Shared, length_hint: u64, lifetime: Lifetime) -> Self {
        Self {
            shared,
            lifetime,
            length_hint,
            length: 0,
            pieces: Vec::new(),
            crc32c: 0,
            stripes_sent: 0,
            open: None,
        }
    }

    pub async fn write(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            if self
                .pieces
                .last()
                .is_none_or(|piece| piece.len() == CELL_DATA_BYTES)
            {
                // A small blob's memory goes by its hint. 8 bytes are for the cell's CRCs.
                let expected = self
                    .length_hint
                    .checked_sub(self.length + 1)
                    .map_or(u64::MAX, |rest| rest + 9);
                self.pieces
                    .push(Vec::with_capacity(expected.min(CELL_BYTES as u64) as usize));
            }
            let piece = self.pieces.last_mut().expect("one has been added");
            let taken = data
                .split_off(..data.len().min(CELL_DATA_BYTES - piece.len()))
                .expect("it is within");
            piece.extend_from_slice(taken);
            self.length += taken.len() as u64;
            if self.length > MIRRORED_BYTES_MAX {
                self.open().await?;
            }
            if self
                .open
                .as_ref()
                .is_some_and(|(layout, ..)| self.length.is_multiple_of(layout.stripe_bytes()))
            {
                self.send_stripe().await?;
            }
        }
        Ok(())
    }

    async fn open(&mut self) -> Result<()> {
        if self.open.is_none() {
            let view = self.shared.view();
            let data_shards = view.width_now()?.min(if self.length > MIRRORED_BYTES_MAX {
                usize::MAX
            } else {
                1
            });
            let layout = Layout {
                blob: random_id(),
                length: self.length.max(self.length_hint),
                data_shards,
                parity_shards: view.parity_shards,
            };
            let nodes = view.place(layout.width(), layout.length / data_shards as u64, &[], &[])?;
            let streams = Streams::open(
                self.shared,
                layout,
                &Vec::from_iter(0..layout.width()),
                nodes,
                self.lifetime,
            )
            .await?;
            self.open = Some((layout, layout.codec()?, streams));
        }
        Ok(())
    }

    async fn send_stripe(&mut self) -> Result<()> {
        let Some((layout, codec, streams)) = self.open.as_mut().filter(|_| !self.pieces.is_empty())
        else {
            return Ok(());
        };
        let cells = layout.encode(
            codec,
            self.stripes_sent,
            std::mem::take(&mut self.pieces),
            &mut self.crc32c,
        );
        self.stripes_sent += 1;
        streams.send(cells, layout.parity_shards).await
    }

    /// Returns once every shard is durable, or `None` if there were no bytes. `footer` says what
    /// the blob is for. The shards of nodes that have failed meanwhile are rebuilt on others.
    pub async fn finish(mut self, footer: Footer) -> Result<Option<NewBlob>> {
        if self.length == 0 {
            return Ok(None);
        }
        self.open().await?;
        self.send_stripe().await?;
        let (layout, _, streams) = self.open.expect("it has been opened");
        let footer = Footer {
            blob: layout.blob.as_bytes().into(),
            length: self.length,
            data_shards: layout.data_shards as u32,
            parity_shards: layout.parity_shards as u32,
            crc32c: self.crc32c,
            written_micros: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_micros() as u64,
            ..footer
        };
        let (layout, (mut written, failed)) = (footer.layout(), streams.finish(&footer).await);
        if let Some((_, error)) = failed.first() {
            let blob = Blob {
                layout,
                shards: written.shards.clone(),
                is_dead: false,
            };
            let (indexes, shunned): (Vec<_>, Vec<_>) = failed
                .iter()
                .map(|(shard, _)| (shard.index, shard.node))
                .unzip();
            let rebuilt = rebuild(
                self.shared,
                &blob,
                &mut self.shared.reader(&blob)?,
                &indexes,
                &shunned,
                false,
            )
            .await;
            let rebuilt = rebuilt.map_err(|_| error.clone())?;
            written.shards.extend(rebuilt.shards);
            written.intents.extend(rebuilt.intents);
        }
        Ok(Some(NewBlob {
            layout,
            crc32c: self.crc32c,
            written,
        }))
    }
}
