//! Unclaimed shards.

use async_trait::async_trait;

use super::server::Connection;
use crate::Result;
use crate::cluster::catalog::{ROWS_AT_ONCE, Unclaimed, UnclaimedBlob, WrittenShards};
use crate::cluster::format::names::{BlobId, NodeId, ShardId};

#[async_trait]
impl Unclaimed for Connection {
    async fn note_unclaimed(&self, node: NodeId, strays: &[ShardId]) -> Result<()> {
        self.run(|step| {
            for &(blob, intent) in strays {
                if !step.garbage.contains_key(&(node, (blob, intent))) {
                    step.edit().unclaimed.insert((blob, node, intent));
                }
            }
        })
        .await
    }

    async fn unclaimed(&self, node: Option<NodeId>, after: BlobId) -> Result<Vec<UnclaimedBlob>> {
        self.run(|step| {
            let later = Vec::from_iter(step.unclaimed.iter().filter(|row| row.0 > after));
            let blobs = later.chunk_by(|a, b| a.0 == b.0);
            let wanted =
                blobs.filter(|rows| node.is_none_or(|node| rows.iter().any(|row| row.1 == node)));
            let blobs = wanted.map(|rows| UnclaimedBlob {
                id: rows[0].0,
                shards: rows.iter().map(|row| (row.1, row.2)).collect(),
            });
            blobs.take(ROWS_AT_ONCE).collect()
        })
        .await
    }

    async fn discard_unclaimed(
        &self,
        blobs: &[UnclaimedBlob],
        copies: &WrittenShards,
    ) -> Result<()> {
        self.call(false, |step| {
            step.check_can_place(copies)?;
            for copy in &copies.shards {
                let blob = step.intents[&copy.intent].blob;
                step.edit().unclaimed.insert((blob, copy.node, copy.intent));
            }
            (step.edit().intents).retain(|id, _| !copies.intents.contains(id));
            for blob in blobs {
                for &(node, intent) in &blob.shards {
                    if step.edit().unclaimed.remove(&(blob.id, node, intent)) {
                        step.discard_at(step.now, node, (blob.id, intent));
                    }
                }
            }
            Ok(())
        })
        .await
    }
}
