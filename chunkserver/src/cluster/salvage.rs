//! Finding chunks without a catalog: from the log on the nodes, and from the shards themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::blobs::{Reader, Source};
use super::catalog::{Blob, UnclaimedBlob};
use super::format::extents::{Extent, Extents};
use super::format::layout::{CELL_BYTES, Footer, Layout};
use super::format::names::{self, BlobId, Names};
use super::format::rows::{ChunkRow, Rows, uuid};
use super::log::{FoundLog, NamedNodes};
use super::nodes::{Node, NodeLink, View};
use super::options::ClusterOptions;
use crate::api::clock::from_micros;
use crate::api::no_such_key;
use crate::{
    ChunkInfo, ClientOptions, Error, ErrorKind, GetOptions, ListOptions, Result, Salvageable,
    Version,
};

/// Most footers are shorter than this.
const TAIL_BYTES: u64 = 4096;
const FOOTERS_AT_ONCE: usize = 64;
const PAGE_KEYS: usize = 1000;

/// What the nodes of a cluster hold.
///
/// It has the chunks as of the log's last record. Each blob that the log does not know follows as
/// another version of the key that it was written for. The bytes of an append or an overwrite have
/// the key `KEY@OFFSET`, and are never laid over anything, since the write may have been refused.
#[derive(Default)]
pub struct Salvage {
    blobs: BTreeMap<BlobId, Found>,
    /// By key, in the order of [`chunks`](Self::chunks).
    chunks: BTreeMap<String, Vec<(ChunkInfo, Result<Extents>)>>,
    last_record: Option<SystemTime>,
    is_exact: bool,
}

struct Found {
    layout: Layout,
    /// By number, a shard's node and key.
    shards: BTreeMap<usize, (Arc<Node>, String)>,
}

/// The rows that newer records have given.
#[derive(Default)]
struct Seen {
    keys: BTreeSet<String>,
    blobs: BTreeSet<BlobId>,
    garbage: BTreeSet<BlobId>,
}

async fn read_footer(link: Arc<dyn NodeLink>, key: &str) -> Result<Footer> {
    let shard = link.stat(key).await?;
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
    /// Reads the log on these nodes, and the footers of the shards that it does not name. It changes nothing.
    pub async fn open(urls: &[String], options: ClientOptions) -> Result<Self> {
        Self::open_with(urls, ClusterOptions::new("").nodes(options)).await
    }

    /// Like [`open`](Self::open). Of the `options`, only those for the nodes count.
    pub async fn open_with(urls: &[String], options: ClusterOptions) -> Result<Self> {
        let mut salvage = Self::default();
        let named = NamedNodes::connect(options.network.clone(), urls).await?;
        for &names in &named.clusters {
            let mut seen = Seen::default();
            let mut view = named.view(names);
            if let Some(log) = named.find_log(names).await? {
                salvage.read_log(&log, names, &mut seen).await?;
                view = log.view;
                view.members.retain(|id, _| log.notes.contains_key(id));
            }
            let mut unknown = Vec::new();
            for member in view.members.values() {
                let keys = list_unknown(&member.node, names, &seen).await?;
                unknown.extend(keys.into_iter().map(|key| (member.node.clone(), key)));
            }
            salvage.add_shards(unknown).await?;
        }
        Ok(salvage)
    }

    pub(super) async fn of_unclaimed(
        view: &View,
        names: Names,
        blobs: &[UnclaimedBlob],
        is_exact: bool,
    ) -> Result<Self> {
        let mut shards = Vec::new();
        for blob in blobs {
            for (node, intent) in &blob.shards {
                let member = view
                    .members
                    .get(node)
                    .filter(|member| member.node.probe().is_ok());
                shards.extend(
                    member.map(|member| (member.node.clone(), names.shard(blob.id, *intent))),
                );
            }
        }
        let mut salvage = Self::default();
        salvage.add_shards(shards).await?;
        salvage.is_exact = is_exact && salvage.blobs.len() == blobs.len();
        Ok(salvage)
    }

    /// Whether too few of a blob's shards were found, although the catalog may know enough.
    pub(super) fn lacks_needed_shards(&self, blob: &UnclaimedBlob) -> bool {
        self.blobs.get(&blob.id).is_none_or(|found| {
            (found.shards.len() + 1..=blob.shards.len()).contains(&found.layout.data_shards)
        })
    }

    /// All chunks, in byte order of their keys. If a key has several versions, the newest comes first.
    pub fn chunks(&self) -> Vec<ChunkInfo> {
        let versions = self.chunks.values().flatten();
        versions.map(|(info, _)| info.clone()).collect()
    }

    /// When the log's last record was made. `None` if the nodes hold no log.
    pub fn last_record(&self) -> Option<SystemTime> {
        self.last_record
    }

    async fn read_log(&mut self, log: &FoundLog, names: Names, seen: &mut Seen) -> Result<()> {
        self.last_record = self
            .last_record
            .max(Some(from_micros(log.record.sealed_micros)));
        let mut chain = log.chain();
        while let Some(records) = chain.next_records().await? {
            for record in records {
                self.add_rows(record.rows, log, names, seen);
            }
        }
        Ok(())
    }

    fn add_rows(&mut self, rows: Rows, log: &FoundLog, names: Names, seen: &mut Seen) {
        for row in rows
            .chunks
            .iter()
            .filter(|row| seen.keys.insert(row.key.clone()))
        {
            self.add_row(row);
        }
        for row in rows
            .blobs
            .iter()
            .filter(|row| seen.blobs.insert(uuid(&row.id)))
        {
            let Blob { layout, shards, .. } = row.into();
            let shards = shards
                .iter()
                .filter(|shard| log.notes.contains_key(&shard.node));
            let shards = shards.map(|shard| {
                let node = log.view.members[&shard.node].node.clone();
                (shard.index, (node, names.shard(layout.blob, shard.intent)))
            });
            self.blobs.insert(
                layout.blob,
                Found {
                    layout,
                    shards: shards.collect(),
                },
            );
        }
        seen.keys.extend(rows.deleted_keys);
        seen.blobs
            .extend(rows.dropped_blobs.iter().map(|id| uuid(id)));
        seen.garbage
            .extend(rows.garbage.iter().map(|row| row.shard().0));
    }

    /// A row that cannot be decoded loses only its own chunk, which then fails to read.
    fn add_row(&mut self, row: &ChunkRow) {
        match row.info() {
            Ok(info) => self.add_chunk(info, row.extent_list()),
            Err(error) => self.add_chunk(row.info_without_attributes(), Err(error)),
        }
    }

    fn add_chunk(&mut self, mut info: ChunkInfo, extents: Result<Extents>) {
        let versions = self.chunks.entry(info.key.clone()).or_default();
        while versions
            .iter()
            .any(|(other, _)| other.version == info.version)
        {
            info.version.0 += 1;
        }
        versions.push((info, extents));
    }

    /// Adds the blobs that these shards belong to, the newest first.
    async fn add_shards(&mut self, shards: Vec<(Arc<Node>, String)>) -> Result<()> {
        let mut footers = Vec::new();
        for shards in shards.chunks(FOOTERS_AT_ONCE) {
            let mut reads = Vec::new();
            for (node, key) in shards {
                reads.push(read_footer(node.link()?, key));
            }
            for (shard, footer) in shards.iter().zip(futures::future::join_all(reads).await) {
                let footer = match footer {
                    Err(error) if Source::is_damage(&error) => continue,
                    footer => footer?,
                };
                let layout = footer.layout();
                let index = footer.shard as usize;
                if index < layout.width() {
                    let found = self.blobs.entry(layout.blob).or_insert_with(|| {
                        footers.push(footer);
                        Found {
                            layout,
                            shards: BTreeMap::new(),
                        }
                    });
                    found.shards.insert(index, shard.clone());
                }
            }
        }
        footers.sort_by_key(|footer| std::cmp::Reverse(footer.written_micros));
        footers.iter().for_each(|footer| self.add_blob(footer));
        Ok(())
    }

    fn add_blob(&mut self, footer: &Footer) {
        let mut offset = 0;
        let is_whole = footer.spans.len() == 1;
        for span in &footer.spans {
            let crc32c = if is_whole { footer.crc32c } else { 0 };
            let extent = Extent {
                blob: Some(footer.layout().blob),
                offset,
                length: span.length,
                crc32c,
            };
            offset += span.length;
            let info = ChunkInfo {
                key: match footer.is_edit {
                    true => format!("{}@{}", footer.key, span.at),
                    false => footer.key.clone(),
                },
                length: span.length,
                version: Version(0),
                crc32c,
                modified: from_micros(footer.written_micros),
                attributes: footer.attributes.clone(),
            };
            self.add_chunk(info, Ok(Extents::from_iter([extent])));
        }
    }

    fn read_extent(&self, extent: Extent) -> BoxStream<'_, Result<Bytes>> {
        let range = extent.offset..extent.offset + extent.length;
        let Some(blob) = extent.blob else {
            let starts = range.clone().step_by(CELL_BYTES);
            return stream::iter(starts.map(move |start| {
                Ok(vec![0; CELL_BYTES.min((range.end - start) as usize)].into())
            }))
            .boxed();
        };
        let Some(Found { layout, shards }) = self.blobs.get(&blob) else {
            let message = format!("the log has lost the record of blob {blob}");
            return stream::iter([Err(Error::new(ErrorKind::DataLoss, message))]).boxed();
        };
        let sources = shards
            .iter()
            .map(|(index, (node, key))| Source::new(*index, node.clone(), key.clone(), false));
        let stripes = stream::try_unfold(
            (Reader::new(*layout, sources.collect()), range),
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

/// The keys of a node's shards whose blobs the log does not know.
async fn list_unknown(node: &Node, names: Names, seen: &Seen) -> Result<Vec<String>> {
    let is_unknown = |(blob, _)| !seen.blobs.contains(&blob) && !seen.garbage.contains(&blob);
    let mut keys = Vec::new();
    let mut next = Some(ListOptions::new().prefix(names.shards()));
    while let Some(options) = next {
        let page = node.link()?.list(options.clone()).await?;
        next = page.next().map(|last| options.start_after(last));
        let listed = page.chunks.into_iter().map(|chunk| chunk.key);
        keys.extend(listed.filter(|key| names::parse_shard(key).is_some_and(is_unknown)));
    }
    Ok(keys)
}

#[async_trait]
impl Salvageable for Salvage {
    async fn chunks_from(&self, key: &str) -> Result<Vec<ChunkInfo>> {
        let keys = self.chunks.range(key.to_owned()..).take(PAGE_KEYS);
        let versions = keys.flat_map(|(_, versions)| versions);
        Ok(versions.map(|(info, _)| info.clone()).collect())
    }

    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>> {
        let mut versions = self.chunks.get(&chunk.key).into_iter().flatten();
        let found = versions.find(|(info, _)| info.version == chunk.version);
        match found.map_or(Err(no_such_key(&chunk.key)), |(_, extents)| extents.clone()) {
            Ok(extents) => stream::iter(extents.as_slice().to_vec())
                .flat_map(|extent| self.read_extent(extent))
                .boxed(),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_row_whose_attributes_cannot_be_decoded_is_listed_and_fails_to_read() {
        let mut salvage = Salvage::default();
        salvage.add_row(&ChunkRow {
            key: "damaged".into(),
            attributes: vec![0xff; 3],
            ..ChunkRow::default()
        });
        let chunks = salvage.chunks();
        assert_eq!(chunks.len(), 1);
        let read = salvage.read(&chunks[0]).try_collect::<Vec<_>>().await;
        assert!(read.unwrap_err().to_string().contains("damaged"));
    }
}
