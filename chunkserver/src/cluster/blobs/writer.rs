//! Writing a new blob.

use chunkserver_ec::Codec;

use super::reader::Reader;
use super::streams::{Streams, Written, rebuild};
use crate::api::clock::to_micros;
use crate::cluster::catalog::{AddedBlob, Blob, Rewrite};
use crate::cluster::format::extents::Extent;
use crate::cluster::format::layout::{
    CELL_BYTES, CELL_DATA_BYTES, Footer, Layout, MIRRORED_BYTES_MAX,
};
use crate::cluster::format::names::random_id;
use crate::cluster::shared::Shared;
use crate::{Lifetime, Result};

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

    /// One that has fewer data shards than it should, because hosts were away, is to be rewritten.
    pub fn added(&self, shared: &Shared) -> AddedBlob {
        let layout = self.layout;
        let is_narrow =
            layout.length > MIRRORED_BYTES_MAX && layout.data_shards < shared.view().data_shards;
        AddedBlob {
            layout,
            written: self.written.shards.clone(),
            rewrite: if is_narrow {
                Rewrite::AfterRest
            } else {
                Rewrite::Never
            },
        }
    }
}

/// Takes a blob's bytes, and sends them on stripe by stripe.
pub struct Writer<'a> {
    shared: &'a Shared,
    lifetime: Lifetime,
    length_hint: u64,
    length: u64,
    /// The bytes that have not been sent, in pieces of a cell.
    pieces: Vec<Vec<u8>>,
    /// The CRC of the bytes that have been sent.
    crc32c: u32,
    stripes_sent: u64,
    /// `None` while the blob may still turn out small.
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
            if (self.pieces.last()).is_none_or(|piece| piece.len() == CELL_DATA_BYTES) {
                // A small blob's memory goes by its hint. 8 bytes are for the cell's CRCs.
                let rest = self.length_hint.checked_sub(self.length + 1);
                let expected = rest
                    .map_or(u64::MAX, |rest| rest + 9)
                    .min(CELL_BYTES as u64);
                self.pieces.push(Vec::with_capacity(expected as usize));
            }
            let piece = self.pieces.last_mut().expect("one has been added");
            let (taken, rest) = data.split_at(data.len().min(CELL_DATA_BYTES - piece.len()));
            piece.extend_from_slice(taken);
            data = rest;
            self.length += taken.len() as u64;
            if self.length > MIRRORED_BYTES_MAX {
                self.open().await?;
            }
            if (self.open.as_ref())
                .is_some_and(|(layout, ..)| self.length.is_multiple_of(layout.stripe_bytes()))
            {
                self.send_stripe().await?;
            }
        }
        Ok(())
    }

    async fn open(&mut self) -> Result<()> {
        if self.open.is_some() {
            return Ok(());
        }
        let view = self.shared.view();
        let width = view.width_now()?;
        let data_shards = if self.length > MIRRORED_BYTES_MAX {
            width
        } else {
            1
        };
        let layout = Layout {
            blob: random_id(&self.shared.random),
            length: self.length.max(self.length_hint),
            data_shards,
            parity_shards: view.parity_shards,
        };
        let nodes = view.place(layout.width(), layout.length / data_shards as u64, &[], &[])?;
        let indexes = Vec::from_iter(0..layout.width());
        let streams = Streams::open(self.shared, layout, &indexes, nodes, self.lifetime).await?;
        self.open = Some((layout, layout.codec()?, streams));
        Ok(())
    }

    async fn send_stripe(&mut self) -> Result<()> {
        let Some((layout, codec, streams)) = self.open.as_mut().filter(|_| !self.pieces.is_empty())
        else {
            return Ok(());
        };
        let pieces = std::mem::take(&mut self.pieces);
        let cells = layout.encode(codec, self.stripes_sent, pieces, &mut self.crc32c);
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
            written_micros: to_micros(self.shared.clock.read().host),
            ..footer
        };
        let layout = footer.layout();
        let (mut written, failed) = streams.finish(&footer).await;
        if let Some((_, error)) = failed.first() {
            let blob = Blob {
                layout,
                shards: written.shards.shards.clone(),
                is_dead: false,
            };
            let indexes = Vec::from_iter(failed.iter().map(|(shard, _)| shard.index));
            let excluded = Vec::from_iter(failed.iter().map(|(shard, _)| shard.node));
            let mut reader = Reader::of(self.shared, &blob)?;
            let rebuilt =
                rebuild(self.shared, &blob, &mut reader, &indexes, &excluded, false).await;
            written.add(rebuilt.map_err(|_| error.clone())?);
        }
        Ok(Some(NewBlob {
            layout,
            crc32c: self.crc32c,
            written,
        }))
    }
}
