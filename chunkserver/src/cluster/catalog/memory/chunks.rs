//! Chunks, and the transaction that changes them.

use std::collections::BTreeSet;

use async_trait::async_trait;
use tokio::time::Instant;

use super::server::{Connection, Locked};
use super::tables::{BlobRow, Changed, ChunkRow, Step, Tables};
use crate::api::Namespace;
use crate::cluster::catalog::{
    Begun, Blob, ChunkChanges, ChunkTable, EXTENTS_LOCATED, FoundChunks, ROWS_AT_ONCE, Rewrite,
    StoredChunk, Transaction, blob_is_missing,
};
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::MIRRORED_BYTES_MAX;
use crate::cluster::format::names::BlobId;
use crate::meta::{KeyRange, Listing, Next, Scope, Snapshot};
use crate::private::Purpose;
use crate::{ChunkInfo, ListOptions, Page, Result, Version};

impl Tables {
    fn chunks_in<'a>(&'a self, range: &'a KeyRange) -> impl Iterator<Item = &'a StoredChunk> {
        let rows = self.chunks.range(range.start.clone()..);
        rows.take_while(|(key, _)| range.contains(key))
            .map(|(_, row)| &row.chunk)
    }

    fn page(&self, namespace: Namespace, options: &ListOptions) -> Page {
        let mut listing = Listing::new(namespace, options);
        let lost = self.lost_keys();
        for StoredChunk { info, .. } in self.chunks_in(&listing.range()) {
            if (!options.lost_only || lost.contains(&info.key))
                && let Next::Done = listing.offer(&info.key, || info.clone())
            {
                break;
            }
        }
        listing.page
    }

    fn chunk(&self, key: &str) -> Option<StoredChunk> {
        Some(self.chunks.get(key)?.chunk.clone())
    }
}

#[async_trait]
impl ChunkTable for Connection {
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<FoundChunks> {
        let look_up = |step: &mut Step<'_>| {
            let keys = BTreeSet::from_iter(keys);
            let mut chunks = Vec::from_iter(keys.iter().filter_map(|key| step.chunk(key)));
            if purpose != Purpose::Download {
                (chunks.iter_mut()).for_each(|chunk| chunk.extents = Extents::default());
            }
            let extents = (chunks.iter())
                .flat_map(|chunk| chunk.extents.as_slice().iter().take(EXTENTS_LOCATED));
            let ids = BTreeSet::from_iter(extents.filter_map(|extent| extent.blob));
            Ok(FoundChunks {
                blobs: ids.iter().map(|id| step.blobs[id].blob.clone()).collect(),
                chunks,
                basis: step.server,
            })
        };
        self.call(purpose != Purpose::Prepare, look_up).await
    }

    async fn list(&self, namespace: Namespace, listings: &[ListOptions]) -> Result<Vec<Page>> {
        self.read(|step| {
            listings
                .iter()
                .map(|options| step.page(namespace, options))
                .collect()
        })
        .await
    }

    async fn keys_to_delete(&self, range: &KeyRange) -> Result<(Vec<String>, u64)> {
        self.read(|step| {
            let mut keys = step.chunks_in(range).map(|chunk| &chunk.info.key);
            let first = keys.by_ref().take(ROWS_AT_ONCE).cloned().collect();
            (first, keys.count() as u64)
        })
        .await
    }

    async fn begin<'a>(&'a self, scope: &Scope<'_>) -> Result<Begun<'a>> {
        self.wire.cross().await?;
        let locked = self.lock(scope).await?;
        let (snapshot, basis, _) = self.step(|step| {
            let first_key = |range: &KeyRange| Some(step.chunks_in(range).next()?.info.key.clone());
            Snapshot::read(scope, |key| step.chunk(key), first_key)
        });
        self.wire.cross().await?;
        Ok(Begun {
            snapshot,
            basis,
            transaction: Box::new(Open {
                locked,
                changes: ChunkChanges::default(),
                made: Vec::new(),
            }),
        })
    }

    async fn claim_rewrite(&self) -> Result<Option<(String, Option<BlobId>)>> {
        self.run(|step| {
            let later = Some(step.now + step.terms.rest());
            let due = |time: Option<Instant>| time.filter(|time| *time <= step.now);
            let chunks =
                (step.chunks.iter()).filter_map(|(key, row)| Some((due(row.rewrite_due)?, key)));
            let live = step.blobs.iter().filter(|(_, row)| !row.blob.is_dead);
            let blobs = live.filter_map(|(id, row)| Some((due(row.rewrite_due)?, *id)));
            if let Some((_, key)) = chunks.min() {
                let key = key.clone();
                step.edit().chunks.get_mut(&key)?.rewrite_due = later;
                return Some((key, None));
            }
            let (_, id) = blobs.min()?;
            let row = step.blob_mut(id);
            row.rewrite_due = later;
            Some((row.users.first()?.clone(), Some(id)))
        })
        .await
    }

    async fn cancel_rewrite(&self, key: &str, version: Version) -> Result<()> {
        self.run(|step| {
            let row = step.edit().chunks.get_mut(key);
            if let Some(row) = row.filter(|row| row.chunk.info.version == version) {
                row.rewrite_due = None;
            }
        })
        .await
    }

    async fn queue_conversions(&self) -> Result<()> {
        self.run(|step| {
            for id in Vec::from_iter(step.unconverted()) {
                if step.blobs[&id].rewrite_due.is_none() {
                    step.blob_mut(id).rewrite_due = Some(step.now);
                }
            }
        })
        .await
    }

    async fn resume_rewrite(&self, blob: BlobId) -> Result<()> {
        self.run(|step| {
            if step.blobs.contains_key(&blob) {
                step.blob_mut(blob).rewrite_due = Some(step.now);
            }
        })
        .await
    }
}

/// A transaction. Its changes reach the tables with its commit.
struct Open<'a> {
    locked: Locked<'a>,
    changes: ChunkChanges,
    made: Vec<ChunkInfo>,
}

impl Step<'_> {
    fn check_changes(&self, changes: &ChunkChanges) -> Result<()> {
        let added = changes.blob.as_ref();
        added.map_or(Ok(()), |added| self.check_can_place(&added.written))?;
        let exists = |id: &BlobId| {
            self.blobs.contains_key(id) || added.is_some_and(|added| added.layout.blob == *id)
        };
        (changes.used_bytes.keys().all(exists).then_some(())).ok_or_else(blob_is_missing)
    }

    fn due(&self, rewrite: Rewrite) -> Option<Instant> {
        match rewrite {
            Rewrite::Never => None,
            Rewrite::AfterRest => Some(self.now + self.terms.rest()),
            Rewrite::AtOnce => Some(self.now),
        }
    }

    fn apply(&mut self, changes: ChunkChanges, made: Vec<ChunkInfo>) {
        let now = self.now;
        if let Some(added) = changes.blob {
            let mut shards = added.written.shards;
            shards.sort_by_key(|shard| shard.index);
            let blob = Blob {
                layout: added.layout,
                shards,
                is_dead: true,
            };
            let row = BlobRow {
                rewrite_due: self.due(added.rewrite),
                ..BlobRow::unused(blob, now)
            };
            self.edit().blobs.insert(added.layout.blob, row);
            self.log_change(Changed::Blob(added.layout.blob));
            (added.written.intents.into_iter()).for_each(|id| self.end_intent(id));
        }
        let after_rest = self.due(Rewrite::AfterRest);
        for (id, change) in changes.used_bytes {
            let row = self.blob_mut(id);
            row.used_bytes += change;
            row.blob.is_dead = row.used_bytes == 0;
            row.dead_since = now;
            let length = row.blob.layout.length;
            if 2 * row.used_bytes < length as i64 && length > MIRRORED_BYTES_MAX {
                row.rewrite_due = row.rewrite_due.or(after_rest);
            }
        }
        for (id, key) in changes.dropped_uses {
            self.blob_mut(id).users.remove(&key);
        }
        for (id, key) in changes.added_uses {
            self.blob_mut(id).users.insert(key);
        }
        for key in changes.deleted {
            self.edit().chunks.remove(&key);
        }
        for (new, info) in changes.stored.into_iter().zip(made) {
            let row = ChunkRow {
                rewrite_due: self.due(new.rewrite),
                chunk: StoredChunk {
                    info,
                    extents: new.extents,
                },
            };
            self.edit().chunks.insert(new.key, row);
        }
        for count in changes.counts {
            self.log_counted_change(Changed::Chunk(count.key.clone()), count);
        }
    }
}

#[async_trait]
impl Transaction for Open<'_> {
    async fn store(&mut self, changes: &ChunkChanges) -> Result<Vec<ChunkInfo>> {
        let connection = self.locked.connection;
        connection.wire.cross().await?;
        self.locked.touch()?;
        let (made, ..) = connection.step(|step| {
            step.check_changes(changes)?;
            let made = changes.stored.iter().map(|new| {
                let number = step.next_number();
                let kept = step.chunks.get(&new.key).filter(|_| changes.keeps_versions);
                let kept = kept.map(|row| &row.chunk.info);
                ChunkInfo {
                    key: new.key.clone(),
                    length: new.extents.length(),
                    version: kept.map_or(Version(number as u64), |info| info.version),
                    crc32c: new.extents.crc32c(),
                    modified: kept.map_or(connection.time_of_day(), |info| info.modified),
                    attributes: new.attributes.clone(),
                }
            });
            Ok::<_, crate::Error>(Vec::from_iter(made))
        });
        connection.wire.cross().await?;
        self.made = made?;
        self.changes = changes.clone();
        Ok(self.made.clone())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let Self {
            locked,
            changes,
            made,
        } = *self;
        let connection = locked.connection;
        connection.wire.cross().await?;
        locked.touch()?;
        // PostgreSQL would have kept the intents locked since the changes were stored.
        let (applied, server, _) = connection.step(|step| {
            step.check_changes(&changes)
                .map(|()| step.apply(changes, made))
        });
        drop(locked);
        applied?;
        connection.replicated(server).await?;
        connection.wire.cross().await
    }

    async fn refuse(self: Box<Self>) -> Result<()> {
        let connection = self.locked.connection;
        connection.wire.cross().await?;
        self.locked.touch()?;
        let ((), server, _) = connection.step(|_| ());
        drop(self);
        connection.replicated(server).await?;
        connection.wire.cross().await
    }

    async fn abandon(self: Box<Self>) -> Result<()> {
        self.locked.connection.wire.cross().await
    }
}
