//! What one transaction stores: chunks, a new blob, and the counts that follow from them.

use std::collections::BTreeMap;

use super::records::{StoredChunk, WrittenShards};
use crate::Attributes;
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::Layout;
use crate::cluster::format::names::BlobId;
use crate::meta::{BucketChange, Counted, Totals};

/// A chunk with more extents than this is rewritten without a rest.
const URGENT_EXTENTS: usize = 4096;

#[derive(Clone, Default)]
pub struct ChunkChanges {
    /// A rewrite moves bytes, and its chunk keeps its version and its time.
    pub keeps_versions: bool,
    pub deleted: Vec<String>,
    pub stored: Vec<NewRecord>,
    pub blob: Option<AddedBlob>,
    pub counts: Vec<Count>,
    /// By blob, how many more of its bytes the chunks use. None of these is 0.
    pub used_bytes: BTreeMap<BlobId, i64>,
    /// The blobs that a key stops using, and those that it starts to use.
    pub dropped_uses: Vec<(BlobId, String)>,
    pub added_uses: Vec<(BlobId, String)>,
}

/// What the change of one key adds to the totals.
#[derive(Clone, Default)]
pub struct Count {
    pub key: String,
    pub totals: Totals,
    pub bucket: Option<BucketChange>,
}

#[derive(Clone)]
pub struct NewRecord {
    pub key: String,
    pub attributes: Attributes,
    pub extents: Extents,
    pub rewrite: Rewrite,
}

/// It is dead until a chunk uses it.
#[derive(Clone)]
pub struct AddedBlob {
    pub layout: Layout,
    pub written: WrittenShards,
    pub rewrite: Rewrite,
}

/// When bytes are to be copied to a new blob.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rewrite {
    Never,
    AfterRest,
    AtOnce,
}

impl ChunkChanges {
    pub fn is_empty(&self) -> bool {
        self.deleted.is_empty() && self.stored.is_empty()
    }

    /// How many more bytes the chunks hold.
    pub fn growth(&self) -> i64 {
        self.counts.iter().map(|count| count.totals.bytes).sum()
    }

    pub fn delete(&mut self, old: &StoredChunk) {
        self.count(&old.info.key, Some(old), None);
        self.count_uses(&old.info.key, Some(&old.extents), None);
        self.deleted.push(old.info.key.clone());
    }

    pub fn store(
        &mut self,
        key: &str,
        old: Option<&StoredChunk>,
        attributes: Attributes,
        extents: Extents,
    ) {
        self.count(key, old, Some((extents.length(), &attributes)));
        self.count_uses(key, old.map(|old| &old.extents), Some(&extents));
        let rewrite = if !extents.is_scattered() {
            Rewrite::Never
        } else if self.keeps_versions || extents.as_slice().len() > URGENT_EXTENTS {
            Rewrite::AtOnce
        } else {
            Rewrite::AfterRest
        };
        self.stored.push(NewRecord {
            key: key.into(),
            attributes,
            extents,
            rewrite,
        });
    }

    fn count(&mut self, key: &str, old: Option<&StoredChunk>, new: Option<Counted<'_>>) {
        let old = old.map(|old| (old.extents.length(), &old.info.attributes));
        let mut totals = Totals::default();
        totals.note(old.map(|(length, _)| length), new.map(|(length, _)| length));
        self.counts.push(Count {
            key: key.into(),
            totals,
            bucket: BucketChange::of(key, old, new),
        });
    }

    fn count_uses(&mut self, key: &str, old: Option<&Extents>, new: Option<&Extents>) {
        let old = old.map(Extents::uses).unwrap_or_default();
        let new = new.map(Extents::uses).unwrap_or_default();
        for (uses, others, sign, list) in [
            (&old, &new, -1, &mut self.dropped_uses),
            (&new, &old, 1, &mut self.added_uses),
        ] {
            for (&blob, bytes) in uses {
                let used_bytes = self.used_bytes.entry(blob).or_default();
                *used_bytes += sign * bytes;
                if *used_bytes == 0 {
                    self.used_bytes.remove(&blob);
                }
                if !others.contains_key(&blob) {
                    list.push((blob, key.into()));
                }
            }
        }
    }
}
