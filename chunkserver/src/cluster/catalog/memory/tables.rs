//! The rows, and the steps that several operations share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::SystemTime;

use tokio::time::Instant;
use uuid::Uuid;

use crate::Result;
use crate::api::Basis;
use crate::cluster::catalog::{
    Blob, Identity, Leased, Mark, NodeMode, NodeRecord, Shard, StoredChunk, Terms, WrittenShards,
    WrongHost, write_given_up,
};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::meta::Totals;

#[derive(Clone, Default)]
pub struct Tables {
    /// The last version or id of an intent that was given.
    pub number: i64,
    pub cluster: Option<ClusterRow>,
    pub clock: Option<SystemTime>,
    pub wrong_host: Option<WrongHost>,
    pub nodes: BTreeMap<NodeId, NodeRow>,
    pub chunks: BTreeMap<String, ChunkRow>,
    pub totals: Totals,
    pub blobs: BTreeMap<BlobId, BlobRow>,
    pub intents: BTreeMap<IntentId, IntentRow>,
    /// When each expires.
    pub leases: BTreeMap<(Leased, Uuid), Instant>,
    pub repairs: BTreeMap<BlobId, RepairRow>,
    /// When each is due.
    pub garbage: BTreeMap<(NodeId, ShardId), Instant>,
}

#[derive(Clone)]
pub struct ClusterRow {
    pub identity: Identity,
    pub mark: Mark,
    pub epoch_began: Instant,
    pub compared_server: Option<Basis>,
    pub doubt: Option<String>,
}

#[derive(Clone)]
pub struct NodeRow {
    pub id: NodeId,
    pub pool: Uuid,
    pub url: String,
    pub domain: String,
    /// `None` once it has left.
    pub mode: Option<NodeMode>,
    pub away_since: Option<Instant>,
    pub is_overdue: bool,
    pub capacity_bytes: u64,
    /// When its blobs were last queued for repair. `None` if that is wanted at once.
    pub queued_at: Option<Instant>,
    pub scrubbed_to: Option<BlobId>,
    pub scrub_due: Instant,
}

#[derive(Clone)]
pub struct ChunkRow {
    pub chunk: StoredChunk,
    pub rewrite_due: Option<Instant>,
}

#[derive(Clone)]
pub struct BlobRow {
    pub blob: Blob,
    pub used_bytes: i64,
    pub users: BTreeSet<String>,
    /// When `blob.is_dead` last became true.
    pub dead_since: Instant,
    pub rewrite_due: Option<Instant>,
}

#[derive(Clone)]
pub struct IntentRow {
    pub blob: BlobId,
    pub nodes: Vec<NodeId>,
    pub expires: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub struct RepairRow {
    /// How many more shards the blob can lose, or -1 if it has lost too many.
    pub spare: i64,
    pub due: Instant,
    pub failures: u32,
}

impl NodeRow {
    pub fn is_written_off(&self) -> bool {
        self.is_overdue || matches!(self.mode, None | Some(NodeMode::Failed))
    }

    pub fn is_to_be_emptied(&self) -> bool {
        self.is_overdue || self.mode != Some(NodeMode::Active)
    }

    pub fn record(&self) -> Option<NodeRecord> {
        Some(NodeRecord {
            id: self.id,
            pool: self.pool,
            url: self.url.clone(),
            domain: self.domain.clone(),
            mode: self.mode?,
            is_written_off: self.is_written_off(),
            capacity_bytes: self.capacity_bytes,
        })
    }
}

impl Tables {
    pub fn shards(&self) -> impl Iterator<Item = (&Blob, &Shard)> {
        let blobs = self.blobs.values().map(|row| &row.blob);
        blobs.flat_map(|blob| blob.shards.iter().map(move |shard| (blob, shard)))
    }

    pub fn has_shards_or_intents(&self, node: NodeId) -> bool {
        self.shards().any(|(_, shard)| shard.node == node)
            || (self.intents.values()).any(|intent| intent.nodes.contains(&node))
    }

    pub fn has_shard(&self, node: NodeId, (blob, intent): ShardId) -> bool {
        let is_it = |shard: &Shard| shard.node == node && shard.intent == intent;
        (self.blobs.get(&blob)).is_some_and(|row| row.blob.shards.iter().any(is_it))
    }

    pub fn is_readable(&self, shard: &Shard) -> bool {
        !shard.is_lost && !self.nodes[&shard.node].is_written_off()
    }

    pub fn is_unsound(&self, shard: &Shard) -> bool {
        shard.is_lost || self.nodes[&shard.node].is_to_be_emptied()
    }

    /// The keys of the chunks that lack too many shards.
    pub fn lost_keys(&self) -> BTreeSet<&String> {
        let lost = self.repairs.iter().filter(|(_, repair)| repair.spare < 0);
        lost.filter_map(|(id, _)| self.blobs.get(id))
            .flat_map(|row| &row.users)
            .collect()
    }

    /// Says which count differs from a recount, if any does.
    pub fn audit(&self) -> Result<(), String> {
        let mut totals = Totals::default();
        let mut uses = BTreeMap::<BlobId, (i64, BTreeSet<String>)>::new();
        for (key, ChunkRow { chunk, .. }) in &self.chunks {
            totals.note(None, Some(chunk.info.length));
            for (blob, bytes) in chunk.extents.uses() {
                let (used_bytes, users) = uses.entry(blob).or_default();
                *used_bytes += bytes;
                users.insert(key.clone());
            }
        }
        for (id, row) in &self.blobs {
            let (used_bytes, users) = uses.remove(id).unwrap_or_default();
            if (used_bytes, &users, users.is_empty())
                != (row.used_bytes, &row.users, row.blob.is_dead)
            {
                return Err(format!("the uses of blob {id} are miscounted"));
            }
        }
        if let Some(id) = uses.keys().next() {
            return Err(format!("a chunk uses blob {id}, which does not exist"));
        }
        if let Some((_, (id, _))) =
            (self.garbage.keys()).find(|(node, shard)| self.has_shard(*node, *shard))
        {
            return Err(format!("a shard of blob {id} is garbage too"));
        }
        (totals == self.totals)
            .then_some(())
            .ok_or_else(|| "the totals are miscounted".into())
    }
}

/// The tables during one operation.
pub struct Step<'a> {
    pub tables: &'a mut Tables,
    pub terms: Terms,
    pub now: Instant,
    pub server: Basis,
    pub has_changed: bool,
}

impl Deref for Step<'_> {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        self.tables
    }
}

impl Step<'_> {
    /// An operation that has called this is a commit, and waits for the standby.
    pub fn edit(&mut self) -> &mut Tables {
        self.has_changed = true;
        self.tables
    }

    /// As in a sequence of PostgreSQL, drawing a number commits nothing.
    pub fn next_number(&mut self) -> i64 {
        self.tables.number += 1;
        self.tables.number
    }

    pub fn is_leased(&self, what: &Leased) -> bool {
        let mut leases =
            (self.leases).range((what.clone(), Uuid::nil())..=(what.clone(), Uuid::max()));
        leases.any(|(_, expires)| *expires > self.now)
    }

    pub fn discard(&mut self, node: NodeId, shard: ShardId) {
        let due = self.now + self.terms.garbage_grace;
        self.edit().garbage.entry((node, shard)).or_insert(due);
    }

    /// Makes garbage of the intent's shards that no blob has.
    pub fn end_intent(&mut self, id: IntentId) {
        if !self.intents.contains_key(&id) {
            return;
        }
        let intent = self.edit().intents.remove(&id).expect("it is there");
        self.next_number();
        for node in intent.nodes {
            if !self.has_shard(node, (intent.blob, id)) {
                self.discard(node, (intent.blob, id));
            }
        }
    }

    pub fn check_can_place(&self, WrittenShards { shards, intents }: &WrittenShards) -> Result<()> {
        let is_whole = intents.iter().all(|id| self.intents.contains_key(id))
            && shards
                .iter()
                .all(|shard| self.nodes[&shard.node].mode.is_some());
        is_whole.then_some(()).ok_or_else(write_given_up)
    }

    pub fn blob_mut(&mut self, id: BlobId) -> &mut BlobRow {
        self.edit().blobs.get_mut(&id).expect("the blob exists")
    }

    /// Queues a live blob that needs repair. With `retry`, one that has failed is due at once.
    pub fn queue(&mut self, id: BlobId, retry: bool) {
        let Some(BlobRow { blob, .. }) = self.blobs.get(&id).filter(|row| !row.blob.is_dead) else {
            return;
        };
        let old = self.repairs.get(&id).copied();
        if old.is_none() && !blob.shards.iter().any(|shard| self.is_unsound(shard)) {
            return;
        }
        let readable = blob.shards.iter().filter(|shard| self.is_readable(shard));
        let spare = (readable.count() as i64 - blob.layout.data_shards as i64).max(-1);
        let new = match old {
            Some(old) if !retry || old.failures == 0 => RepairRow { spare, ..old },
            _ => RepairRow {
                spare,
                due: self.now,
                failures: 0,
            },
        };
        if old != Some(new) {
            self.edit().repairs.insert(id, new);
        }
    }
}
