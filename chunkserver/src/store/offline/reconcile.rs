//! Repairing S3's records in the index, before the pool is served or salvaged.
//!
//! The repairs have no entries, so the first checkpoint records all of them or none.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::sorter::Sorter;
use crate::Result;
use crate::api::clock::to_micros;
use crate::api::index::{Content, Index, Indexed, Pages, Repair, TurnedOff, Writes};
use crate::format::Slot;
use crate::store::chunk::Chunk;
use crate::store::errors::no_such_key;
use crate::store::ids::EntryNumber;
use crate::store::pages::{GroupReader, make_room, pin_key, pin_keys};
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;

const PAGE_CHUNKS: usize = 2048;

pub struct Reconciled {
    pub changed_records: u64,
    /// The keys of the chunks that were made or changed. No log states them as they are now.
    pub keys: Sorter,
    pub turned_off: TurnedOff,
}

/// The next chunks in key order, from `key` on.
pub async fn chunks_from(shared: &Arc<Shared>, key: &str) -> Result<Vec<Indexed>> {
    let mut chunks = GroupReader::from_key(shared, Slot::ALL, key);
    let mut page = Vec::new();
    while page.len() < PAGE_CHUNKS
        && let Some((chunk, _)) = chunks.next().await?
    {
        page.push(Indexed {
            is_lost: chunk.lost,
            chunk: chunk.into_info(),
        });
    }
    Ok(page)
}

/// Starts to read a whole chunk, without waiting for any drive to return.
pub async fn download(shared: &Arc<Shared>, key: &str) -> Result<Download> {
    let chunk = pin_key(shared, key).await?.chunk();
    let chunk = chunk.ok_or_else(|| no_such_key(key))?;
    let range = 0..chunk.length;
    Ok(shared.look(|engine| Download::start(shared, engine, chunk, range, Purpose::LossCheck)))
}

struct RecoveredIndex<'a> {
    shared: &'a Arc<Shared>,
    reconciled: Mutex<Reconciled>,
}

#[async_trait]
impl Pages for RecoveredIndex<'_> {
    async fn chunks_from(&self, key: &str) -> Result<Vec<Indexed>> {
        chunks_from(self.shared, key).await
    }
}

#[async_trait]
impl Index for RecoveredIndex<'_> {
    async fn read(&self, key: &str) -> Result<Bytes> {
        download(self.shared, key).await?.into_bytes().await
    }

    async fn apply(&self, repairs: Vec<Repair>) -> Result<()> {
        let mut made = Vec::new();
        let mut removed = Vec::new();
        for repair in repairs {
            match repair {
                Repair::Remove(key) => removed.push(key),
                Repair::Put {
                    key,
                    attributes,
                    source,
                    content,
                } => made.push(Chunk {
                    key,
                    attributes,
                    ..self.with_content(source, content).await?
                }),
            }
        }
        let keys = made.iter().map(|chunk| &chunk.key).chain(&removed);
        let keys = Vec::from_iter(keys.map(String::as_str));
        let _pins = pin_keys(self.shared, &keys).await?;
        self.shared
            .step(|engine| engine.adopt_repairs(&made, &removed));
        make_room(self.shared).await?;
        let mut reconciled = self.reconciled.lock();
        reconciled.changed_records += keys.len() as u64;
        (made.into_iter()).try_for_each(|chunk| reconciled.keys.add(chunk.key.into_bytes()))
    }
}

impl RecoveredIndex<'_> {
    async fn with_content(&self, source: crate::ChunkInfo, content: Content) -> Result<Chunk> {
        let length = match content {
            Content::OfSource => {
                let chunk = pin_key(self.shared, &source.key).await?.chunk();
                return Ok(chunk.expect("the source was listed"));
            }
            Content::Empty => 0,
            Content::Lost(length) => length,
        };
        Ok(Chunk {
            version: EntryNumber(source.version.0),
            modified_micros: to_micros(source.modified),
            length,
            lost: length > 0,
            ..Chunk::default()
        })
    }
}

#[cfg(feature = "s3")]
use crate::s3::repair;

/// A build without S3 cannot read the records.
#[cfg(not(feature = "s3"))]
async fn repair(_: &dyn Index, _: Writes) -> Result<TurnedOff> {
    Ok(TurnedOff::default())
}

/// Makes the records of S3's buckets, objects and uploads agree with each other.
pub async fn reconcile(shared: &Arc<Shared>, writes: Writes) -> Result<Reconciled> {
    let reconciled = Mutex::new(Reconciled {
        changed_records: 0,
        keys: Sorter::new(&shared.config),
        turned_off: TurnedOff::default(),
    });
    let index = RecoveredIndex { shared, reconciled };
    let turned_off = repair(&index, writes).await?;
    Ok(Reconciled {
        turned_off,
        ..index.reconciled.into_inner()
    })
}
