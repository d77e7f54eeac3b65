//! Blobs and intents, their repair, and their end as garbage.

use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use super::server::Connection;
use super::tables::{BlobRow, Changed, IntentRow, NodeRow, RepairRow, Step, Tables};
use crate::Result;
use crate::cluster::catalog::{
    Blob, Blobs, Garbage, Leased, Move, NodeMode, REPLACED_TIME, ROWS_AT_ONCE, Repairs, Shard,
    Verdict, WrittenShards, domain_is_taken, write_given_up,
};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::meta::Scope;

impl Tables {
    fn blob(&self, id: BlobId) -> Option<&Blob> {
        Some(&self.blobs.get(&id)?.blob)
    }

    fn shards_on(&self, node: NodeId) -> impl Iterator<Item = ShardId> {
        let own = self.shards().filter(move |(_, shard)| shard.node == node);
        own.map(|(blob, shard)| (blob.layout.blob, shard.intent))
    }

    fn is_stray(&self, node: NodeId, shard: ShardId) -> bool {
        !self.has_shard(node, shard)
            && !self.garbage.contains_key(&(node, shard))
            && !self.intents.contains_key(&shard.1)
    }
}

#[async_trait]
impl Blobs for Connection {
    async fn blob(&self, id: BlobId) -> Result<Option<Blob>> {
        self.run(|step| step.blob(id).cloned()).await
    }

    async fn begin_intent(&self, blob: BlobId, nodes: &[(NodeId, Uuid)]) -> Result<IntentId> {
        self.call(false, |step| {
            let is_known = |(id, pool): &(NodeId, Uuid)| {
                step.nodes
                    .get(id)
                    .is_some_and(|node| node.pool == *pool && node.mode == Some(NodeMode::Active))
            };
            if !nodes.iter().all(is_known) {
                return Err(write_given_up());
            }
            let id = step.next_number();
            let row = IntentRow {
                blob,
                nodes: nodes.iter().map(|node| node.0).collect(),
                expires: step.now + step.terms.lease,
            };
            step.edit().intents.insert(id, row);
            Ok(id)
        })
        .await
    }

    async fn cancel_intents(&self, intents: &[IntentId]) -> Result<()> {
        self.run(|step| intents.iter().for_each(|&id| step.end_intent(id)))
            .await
    }

    async fn settle_commit(&self, blob: BlobId, intents: &[IntentId]) -> Result<bool> {
        self.read(|step| {
            intents.iter().for_each(|&id| step.end_intent(id));
            step.blobs.contains_key(&blob)
        })
        .await
    }

    async fn shards_on(&self, node: NodeId, after: BlobId) -> Result<Vec<ShardId>> {
        self.run(|step| {
            let later = step.shards_on(node).filter(|shard| shard.0 > after);
            later.take(ROWS_AT_ONCE).collect()
        })
        .await
    }

    async fn note_lost(&self, node: NodeId, shards: &[ShardId]) -> Result<()> {
        self.run(|step| {
            for &(id, intent) in shards {
                let is_it =
                    |shard: &Shard| shard.node == node && shard.intent == intent && !shard.is_lost;
                if let Some(index) =
                    (step.blob(id)).and_then(|blob| blob.shards.iter().position(is_it))
                {
                    step.shards_mut(id)[index].is_lost = true;
                    step.queue(id, true);
                }
            }
        })
        .await
    }

    async fn keys_at_stake(
        &self,
        node: NodeId,
        absent: &[NodeId],
        only_damaged: bool,
        limit: usize,
    ) -> Result<Vec<String>> {
        let is_at_stake = |BlobRow { blob, .. }: &&BlobRow| {
            let kept = blob.shards.iter().filter(|shard| !shard.is_lost);
            let elsewhere = kept.clone().filter(|shard| !absent.contains(&shard.node));
            (!only_damaged || kept.clone().count() < blob.shards.len())
                && kept.clone().any(|shard| shard.node == node)
                && elsewhere.count() < blob.layout.data_shards
        };
        self.run(|step| {
            let rows = step.blobs.values().filter(is_at_stake);
            rows.flat_map(|row| &row.users)
                .take(limit)
                .cloned()
                .collect()
        })
        .await
    }

    async fn strays(&self, node: NodeId, listed: &[ShardId]) -> Result<Vec<(ShardId, bool)>> {
        self.read(|step| {
            let strays = listed.iter().filter(|&&shard| step.is_stray(node, shard));
            strays
                .map(|&shard| (shard, step.blobs.contains_key(&shard.0)))
                .collect()
        })
        .await
    }

    async fn settle_stray(
        &self,
        blob: &Blob,
        node: NodeId,
        intent: IntentId,
        verdict: Verdict<'_>,
    ) -> Result<()> {
        let id = blob.layout.blob;
        let is_undecided =
            |step: &Step<'_>| step.blob(id) == Some(blob) && step.is_stray(node, (id, intent));
        let Verdict::Adopt(index, check_is_there) = verdict else {
            let discard =
                |step: &mut Step<'_>| is_undecided(step).then(|| step.discard(node, (id, intent)));
            return self.run(discard).await.map(drop);
        };
        // Like PostgreSQL's lock on the blob, this one is lost if the gateway is silent for too long.
        self.wire.cross().await?;
        let locked = self.lock(&Scope::default()).await?;
        if !self.step(|step| is_undecided(step)).0 {
            return self.wire.cross().await;
        }
        check_is_there.await?;
        self.wire.cross().await?;
        locked.touch()?;
        let ((), server, _) = self.step(|step| {
            let domain = |node: NodeId| &step.nodes[&node].domain;
            let is_free = (blob.nodes_beside(&[index]).into_iter())
                .all(|other| domain(other) != domain(node));
            if is_undecided(step) && is_free && step.nodes[&node].mode.is_some() {
                step.shards_mut(id)[index] = Shard {
                    index,
                    node,
                    intent,
                    is_lost: false,
                };
                step.queue(id, true);
            }
        });
        self.replicated(server).await?;
        self.wire.cross().await
    }
}

#[async_trait]
impl Repairs for Connection {
    async fn queue_repairs(&self) -> Result<bool> {
        self.run(|step| {
            let is_due = |node: &&NodeRow| {
                node.queued_at.is_none_or(|last| {
                    let pause = match step.repairs.is_empty() {
                        true => Duration::from_secs(2),
                        false => step.terms.rest(),
                    };
                    let mut shards = step.live_blobs().flat_map(|blob| &blob.shards);
                    node.is_to_be_emptied()
                        && last + pause < step.now
                        && shards.any(|shard| shard.node == node.id)
                })
            };
            let now = step.now;
            for node in Vec::from_iter(step.nodes.values().filter(is_due).map(|node| node.id)) {
                let last = step.node_mut(node).queued_at.replace(now);
                for (blob, _) in Vec::from_iter(step.shards_on(node)) {
                    step.queue(blob, last.is_none());
                }
            }
            false
        })
        .await
    }

    async fn claim_repair(&self) -> Result<Option<(BlobId, Option<Move>)>> {
        self.run(|step| {
            let due = (step.repairs.iter())
                .filter(|(id, row)| row.due <= step.now && !step.is_leased(&Leased::Repair(**id)));
            let (&id, _) = due.min_by_key(|(_, row)| (row.spare < 0, row.spare, row.due))?;
            step.edit().repairs.get_mut(&id)?.due = step.now + step.terms.lease;
            Some((id, step.repairs[&id].wanted_move))
        })
        .await
    }

    async fn has_repairs(&self) -> Result<bool> {
        self.run(|step| step.repairs.values().any(|row| row.failures < 3))
            .await
    }

    async fn queue_moves(&self, of: Move, mut bytes: u64, _: BlobId) -> Result<usize> {
        self.run(|step| {
            let domain = |node: NodeId| Some(&step.nodes.get(&node)?.domain);
            let movable = step.live_blobs().filter(|blob| {
                let nodes = blob.nodes_beside(&[]);
                nodes.contains(&of.from)
                    && nodes.iter().all(|&node| domain(node) != domain(of.to))
                    && !step.repairs.contains_key(&blob.layout.blob)
            });
            let fitting = Vec::from_iter(movable.map(|blob| blob.layout).filter(|layout| {
                let left = bytes.checked_sub(layout.length / layout.data_shards as u64);
                left.inspect(|left| bytes = *left).is_some()
            }));
            for layout in &fitting {
                let row = RepairRow {
                    spare: layout.parity_shards as i64,
                    due: step.now,
                    failures: 0,
                    wanted_move: Some(of),
                };
                step.edit().repairs.insert(layout.blob, row);
            }
            fitting.len()
        })
        .await
    }

    async fn unsound_shards(&self, blob: BlobId) -> Result<Vec<usize>> {
        self.run(|step| {
            let shards = step.blob(blob).into_iter().flat_map(|blob| &blob.shards);
            let mut unsound = Vec::from_iter(shards.filter(|shard| step.is_unsound(shard)));
            unsound.sort_by_key(|shard| step.is_readable(shard));
            unsound.iter().map(|shard| shard.index).collect()
        })
        .await
    }

    async fn replace_shards(&self, blob: &Blob, written: &WrittenShards) -> Result<bool> {
        let id = blob.layout.blob;
        self.call(false, |step| {
            let Some(now) = step
                .blob(id)
                .filter(|now| now.can_replace(blob, &written.shards))
            else {
                return Ok(false);
            };
            step.check_can_place(written)?;
            let mut shards = now.shards.clone();
            let replace = |new: &Shard| std::mem::replace(&mut shards[new.index], *new);
            let replaced = Vec::from_iter(written.shards.iter().map(replace));
            let domain = |shard: &Shard| &step.nodes[&shard.node].domain;
            let shares_domain = |new: &Shard| {
                (shards.iter()).any(|other| other != new && domain(other) == domain(new))
            };
            if written.shards.iter().any(shares_domain) {
                return Err(domain_is_taken(id));
            }
            *step.shards_mut(id) = shards;
            let due = step.now + step.terms.garbage_grace.min(REPLACED_TIME);
            (replaced.iter()).for_each(|old| step.discard_at(due, old.node, (id, old.intent)));
            (written.intents.iter()).for_each(|&intent| step.end_intent(intent));
            step.queue(id, false);
            Ok(true)
        })
        .await
    }

    async fn postpone_repair(&self, blob: BlobId) -> Result<()> {
        self.run(|step| {
            step.queue(blob, false);
            let Step { now, terms, .. } = *step;
            if let Some(row) = step.edit().repairs.get_mut(&blob) {
                row.due = now + terms.lease * (1 << row.failures.min(10));
                row.failures += 1;
            }
        })
        .await
    }

    async fn finish_repair(&self, blob: BlobId) -> Result<()> {
        self.run(|step| {
            let live = step.blob(blob).filter(|blob| !blob.is_dead);
            if !live.is_some_and(|blob| blob.shards.iter().any(|shard| step.is_unsound(shard))) {
                step.edit().repairs.remove(&blob);
            }
            let now = step.now;
            if let Some(row) = step.edit().repairs.get_mut(&blob) {
                row.due = now;
            }
        })
        .await
    }
}

#[async_trait]
impl Garbage for Connection {
    async fn expire(&self) -> Result<bool> {
        self.run(|step| {
            let now = step.now;
            let expired = (step.intents.iter())
                .filter(|(id, row)| row.expires < now && !step.is_leased(&Leased::Intent(**id)));
            for id in Vec::from_iter(expired.map(|(id, _)| *id)) {
                if id >= step.log.first_number {
                    step.end_intent(id);
                } else if let Some(row) = step.edit().intents.remove(&id) {
                    for node in row.nodes {
                        if step.nodes.contains_key(&node) {
                            step.start_scrub(node, false);
                        }
                    }
                }
            }
            let dead = step.blobs.iter().filter(|(id, row)| {
                row.blob.is_dead
                    && row.dead_since + step.terms.garbage_grace < now
                    && !step.is_leased(&Leased::Blob(**id))
            });
            for blob in Vec::from_iter(dead.map(|(_, row)| row.blob.clone())) {
                let id = blob.layout.blob;
                step.edit().blobs.remove(&id);
                step.log_change(Changed::Blob(id));
                for shard in blob.shards {
                    step.discard_at(now, shard.node, (id, shard.intent));
                }
            }
            false
        })
        .await
    }

    async fn has_intents_from_before_start(&self) -> Result<bool> {
        self.run(|step| step.intents.keys().any(|&id| id < step.log.first_number))
            .await
    }

    async fn nodes_with_garbage(&self) -> Result<Vec<NodeId>> {
        self.run(|step| {
            let due = step.garbage.iter().filter(|(_, row)| row.due < step.now);
            let mut nodes = Vec::from_iter(due.map(|((node, _), _)| *node));
            nodes.dedup();
            nodes
        })
        .await
    }

    async fn claim_garbage(&self, node: NodeId) -> Result<Vec<ShardId>> {
        self.run(|step| {
            let due = (step.garbage.iter()).filter(|((holder, (blob, _)), row)| {
                *holder == node
                    && row.due < step.now
                    && row
                        .record
                        .is_some_and(|record| record <= step.log.state.collectable())
                    && !step.is_leased(&Leased::Blob(*blob))
            });
            let shards = Vec::from_iter(due.take(ROWS_AT_ONCE).map(|((_, shard), _)| *shard));
            let later = step.now + step.terms.lease;
            for &shard in &shards {
                (step.edit().garbage.entry((node, shard))).and_modify(|row| row.due = later);
            }
            shards
        })
        .await
    }

    async fn forget_garbage(&self, node: NodeId, shards: &[ShardId]) -> Result<()> {
        self.run(|step| {
            for &shard in shards {
                step.edit().garbage.remove(&(node, shard));
            }
        })
        .await
    }
}
