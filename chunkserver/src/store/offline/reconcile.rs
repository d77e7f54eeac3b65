//! Repairing S3's records in the index, before the pool is served or salvaged.
//!
//! The repairs are made in memory, so the first checkpoint records all of them or none.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::Result;
use crate::api::index::{Content, Index, Indexed, Repair, Repairs, Writes};
use crate::store::chunk::Chunk;
use crate::store::engine::Engine;
use crate::store::errors::no_such_key;
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;

const PAGE_CHUNKS: usize = 256;

pub struct Reconciled {
    pub changed_records: u64,
    /// The chunks that were made or changed. No log states them as they are now.
    pub keys: Vec<String>,
    /// The buckets whose lifecycle rules were disabled.
    pub disabled_rules: Vec<String>,
}

struct RecoveredIndex<'a>(&'a Arc<Shared>);

#[async_trait]
impl Index for RecoveredIndex<'_> {
    fn chunks_from(&self, key: &str) -> Vec<Indexed> {
        self.0.look(|engine| {
            let chunks = engine.index().chunks_from(key).take(PAGE_CHUNKS);
            let indexed = chunks.map(|chunk| chunk.decode()).map(|chunk| Indexed {
                is_lost: chunk.lost,
                chunk: chunk.into_info(),
            });
            indexed.collect()
        })
    }

    async fn read(&self, key: &str) -> Result<Bytes> {
        let download = self.0.look(|engine| {
            let chunk = engine.index().get(key)?;
            let range = 0..chunk.length;
            let purpose = Purpose::LossCheck;
            Some(Download::start(self.0, engine, chunk, range, purpose))
        });
        let download = download.ok_or_else(|| no_such_key(key))?;
        download.into_bytes().await
    }
}

#[cfg(feature = "s3")]
async fn find_repairs(shared: &Arc<Shared>, writes: Writes) -> Repairs {
    crate::s3::repairs(&RecoveredIndex(shared), writes).await
}

/// A build without S3 cannot read the records.
#[cfg(not(feature = "s3"))]
async fn find_repairs(_: &Arc<Shared>, _: Writes) -> Repairs {
    Repairs::default()
}

/// Makes the records of S3's buckets, objects and uploads agree with each other.
pub async fn reconcile(shared: &Arc<Shared>, writes: Writes) -> Reconciled {
    let repairs = find_repairs(shared, writes).await;
    Reconciled {
        changed_records: repairs.changes.len() as u64,
        keys: shared.step(|engine| apply(engine, repairs.changes)),
        disabled_rules: repairs.disabled_rules,
    }
}

/// Returns the keys of the chunks that it has made.
fn apply(engine: &mut Engine, repairs: Vec<Repair>) -> Vec<String> {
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
            } => {
                let source = engine.index().get(&source);
                made.push(Chunk {
                    key,
                    attributes,
                    ..with_content(source.expect("the source was listed"), content)
                });
            }
        }
    }
    engine.adopt_repairs(&made, &removed);
    made.into_iter().map(|chunk| chunk.key).collect()
}

fn with_content(source: Chunk, content: Content) -> Chunk {
    let length = match content {
        Content::OfSource => return source,
        Content::Empty => 0,
        Content::Lost(length) => length,
    };
    Chunk {
        version: source.version,
        modified_micros: source.modified_micros,
        length,
        lost: length > 0,
        ..Chunk::default()
    }
}
