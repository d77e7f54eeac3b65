//! Finding chunks from the shards alone, without a catalog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::blobs::{Reader, Source};
use super::format::extents::{Extent, Extents, PrefixCrcs};
use super::format::layout::{CELL_BYTES, Footer};
use super::format::names::{self, BlobId};
use super::nodes::{Grpc, Network, Node, NodeLink};
use crate::{
    ChunkInfo, ClientOptions, Error, ErrorKind, GetOptions, ListOptions, Result, Salvageable,
    Version,
};

/// Most footers are shorter than this.
const TAIL_BYTES: u64 = 4096;
const FOOTERS_AT_ONCE: usize = 64;

/// What the nodes of a cluster hold, by the keys that it was written under.
///
/// Renames, copies, truncations and deletes are only in the catalog, so they are not seen. Each
/// put whose shards are still there gives one version, with the later appends and writes to its
/// key laid over it. A chunk that was written more than once has no CRC here, and shows 0.
pub struct Salvage {
    blobs: BTreeMap<BlobId, Found>,
    /// By key and version.
    chunks: BTreeMap<(String, Version), (ChunkInfo, Extents)>,
}

struct Found {
    footer: Footer,
    /// By number, a shard's node and key.
    shards: BTreeMap<usize, (Arc<Node>, String)>,
}

async fn read_footer(link: &dyn NodeLink, shard: &ChunkInfo) -> Result<Footer> {
    let tail = |bytes: u64| {
        link.get(
            &shard.key,
            GetOptions::new().offset(shard.length.saturating_sub(bytes)),
        )
    };
    let mut bytes = tail(TAIL_BYTES).await?;
    let sealed_bytes = Footer::sealed_bytes(&bytes);
    if (bytes.len() + 1..CELL_BYTES).contains(&sealed_bytes) {
        bytes = tail(sealed_bytes as u64).await?;
    }
    Footer::verify(&bytes)
}

impl Salvage {
    /// Reads the footer of every shard on these nodes. It changes nothing on them.
    pub async fn open(urls: &[String], options: ClientOptions) -> Result<Self> {
        let mut salvage = Self {
            blobs: BTreeMap::new(),
            chunks: BTreeMap::new(),
        };
        let network = Grpc(options);
        for (url, id) in urls.iter().zip(1..) {
            let node = Node::unwatched(id, network.connect(url).await?);
            salvage.search(Arc::new(node)).await?;
        }
        let mut footers = Vec::from_iter(salvage.blobs.values().map(|found| &found.footer));
        footers.sort_by_key(|footer| (&footer.key, footer.written_micros));
        let versions = footers
            .chunk_by(|a, b| a.key == b.key && b.is_edit)
            .zip(1..)
            .map(|(footers, number)| assemble(footers, Version(number)));
        salvage.chunks = versions
            .map(|chunk| ((chunk.0.key.clone(), chunk.0.version), chunk))
            .collect();
        Ok(salvage)
    }

    async fn search(&mut self, node: Arc<Node>) -> Result<()> {
        let link = node.link()?;
        let mut next = Some(ListOptions::new().prefix(names::ROOT));
        while let Some(options) = next {
            let page = link.list(options.clone()).await?;
            let shards = Vec::from_iter(
                page.chunks
                    .iter()
                    .filter(|chunk| names::parse_shard(&chunk.key).is_some()),
            );
            let reads = Vec::from_iter(shards.iter().map(|shard| read_footer(link, shard)));
            let footers: Vec<_> = stream::iter(reads)
                .buffered(FOOTERS_AT_ONCE)
                .collect()
                .await;
            for (shard, footer) in shards.into_iter().zip(footers) {
                let footer = match footer {
                    Err(error)
                        if [ErrorKind::DataLoss, ErrorKind::NotFound].contains(&error.kind()) =>
                    {
                        continue;
                    }
                    footer => footer?,
                };
                let index = footer.shard as usize;
                let layout = footer.layout();
                if index < layout.width() {
                    let found = self.blobs.entry(layout.blob).or_insert(Found {
                        footer,
                        shards: BTreeMap::new(),
                    });
                    found
                        .shards
                        .insert(index, (node.clone(), shard.key.clone()));
                }
            }
            next = page.next().map(|last| options.start_after(last));
        }
        Ok(())
    }

    fn read_extent(&self, extent: Extent) -> BoxStream<'_, Result<Bytes>> {
        let range = extent.offset..extent.offset + extent.length;
        let Some(Found { footer, shards }) = extent.blob.and_then(|blob| self.blobs.get(&blob))
        else {
            let starts = range.clone().step_by(CELL_BYTES);
            return stream::iter(starts.map(move |start| {
                Ok(vec![0; CELL_BYTES.min((range.end - start) as usize)].into())
            }))
            .boxed();
        };
        let sources = shards
            .iter()
            .map(|(index, (node, key))| Source::new(*index, node.clone(), key.clone(), false));
        let stripes = stream::try_unfold(
            (Reader::new(footer.layout(), sources.collect()), range),
            |(reader, mut left)| async move {
                let mut reader = reader?;
                if left.is_empty() {
                    return Ok(None);
                }
                let pieces = reader.read(left.clone()).await?;
                left.start += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
                Ok::<_, Error>(Some((stream::iter(pieces).map(Ok), (Ok(reader), left))))
            },
        );
        stripes.try_flatten().boxed()
    }
}

/// Lays the blobs of one key over each other, oldest first.
fn assemble(footers: &[&Footer], version: Version) -> (ChunkInfo, Extents) {
    let mut extents = Extents::default();
    let mut attributes = crate::Attributes::new();
    let last = footers[footers.len() - 1];
    for footer in footers {
        let mut offset = 0;
        for span in &footer.spans {
            let extent = Extent {
                blob: Some(footer.layout().blob),
                offset,
                length: span.length,
                crc32c: 0,
            };
            extents = extents.overwritten(span.at, extent, &mut PrefixCrcs::default());
            offset += span.length;
        }
        attributes.extend(footer.attributes.clone());
    }
    let info = ChunkInfo {
        key: last.key.clone(),
        length: extents.length(),
        version,
        crc32c: if footers.len() == 1 && !last.is_edit {
            last.crc32c
        } else {
            0
        },
        modified: UNIX_EPOCH + Duration::from_micros(last.written_micros),
        attributes,
    };
    (info, extents)
}

impl Salvageable for Salvage {
    fn chunks(&self) -> Vec<ChunkInfo> {
        let mut chunks = Vec::from_iter(self.chunks.values().rev().map(|(info, _)| info.clone()));
        chunks.sort_by(|a, b| a.key.cmp(&b.key));
        chunks
    }

    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>> {
        match self.chunks.get(&(chunk.key.clone(), chunk.version)) {
            Some((_, extents)) => stream::iter(extents.as_slice().to_vec())
                .flat_map(|extent| self.read_extent(extent))
                .boxed(),
            None => stream::iter([Err(crate::api::no_such_key(&chunk.key))]).boxed(),
        }
    }

    fn is_exact(&self) -> bool {
        false
    }
}
