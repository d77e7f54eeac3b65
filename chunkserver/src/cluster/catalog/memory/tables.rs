//! The rows, and the steps that several operations share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::SystemTime;

use tokio::time::Instant;
use uuid::Uuid;

use super::buckets::StoredSums;
use crate::Result;
use crate::api::Basis;
use crate::cluster::catalog::{
    Blob, Count, GatewayReport, Identity, Leased, Move, NodeMode, NodeRecord, Shard, StoredChunk,
    Terms, WrittenShards, WrongHost, no_catalog, write_given_up,
};
use crate::cluster::format::layout::MIRRORED_BYTES_MAX;
use crate::cluster::format::log::{LogState, Record};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::meta::{BucketChange, BucketTotals, Totals};

#[derive(Clone, Default)]
pub struct Tables {
    /// The last version or id of an intent that was given.
    pub number: i64,
    pub identity: Option<Identity>,
    pub log: LogTables,
    pub clock: Option<SystemTime>,
    pub wrong_host: Option<WrongHost>,
    pub nodes: BTreeMap<NodeId, NodeRow>,
    pub chunks: BTreeMap<String, ChunkRow>,
    /// As of the last record.
    pub buckets: StoredSums,
    pub blobs: BTreeMap<BlobId, BlobRow>,
    pub intents: BTreeMap<IntentId, IntentRow>,
    /// When each expires.
    pub leases: BTreeMap<(Leased, Uuid), Instant>,
    pub repairs: BTreeMap<BlobId, RepairRow>,
    pub garbage: BTreeMap<(NodeId, ShardId), GarbageRow>,
    pub unclaimed: BTreeSet<(BlobId, NodeId, IntentId)>,
    /// When each was seen, and when each turn was taken.
    pub gateways: BTreeMap<i64, (GatewayReport, Instant)>,
    pub turns: BTreeMap<String, Instant>,
}

#[derive(Clone, Default)]
pub struct LogTables {
    pub revision: i64,
    pub state: LogState,
    /// The server that was admitted last, its address, and the first number that it gave.
    pub server: Option<Basis>,
    pub home: String,
    pub first_number: i64,
    pub has_other_tables: bool,
    pub outbox: BTreeMap<i64, Entry>,
    pub last_entry: i64,
    pub records: BTreeMap<u64, RecordRow>,
}

#[derive(Clone)]
pub struct Entry {
    pub changed: Changed,
    pub count: Count,
    pub made: Instant,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changed {
    Chunk(String),
    Blob(BlobId),
    Garbage(NodeId, ShardId),
    /// What every record carries.
    Setup,
}

#[derive(Clone)]
pub struct RecordRow {
    pub id: u64,
    pub oldest_change: Option<Instant>,
    pub body: Option<Record>,
}

#[derive(Clone, Copy)]
pub struct GarbageRow {
    pub due: Instant,
    /// The first record that names it.
    pub record: Option<u64>,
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
    pub is_suspect: bool,
    pub scrub_round: i32,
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
    pub wanted_move: Option<Move>,
}

impl BlobRow {
    pub fn unused(blob: Blob, now: Instant) -> Self {
        Self {
            blob: Blob {
                is_dead: true,
                ..blob
            },
            used_bytes: 0,
            users: BTreeSet::new(),
            dead_since: now,
            rewrite_due: None,
        }
    }
}

impl NodeRow {
    pub fn new(node: &NodeRecord, now: Instant) -> Self {
        Self {
            id: node.id,
            pool: node.pool,
            url: node.url.clone(),
            domain: node.domain.clone(),
            mode: Some(node.mode),
            away_since: None,
            is_overdue: false,
            capacity_bytes: node.capacity_bytes,
            queued_at: None,
            is_suspect: node.is_suspect,
            scrub_round: 0,
            scrubbed_to: None,
            scrub_due: now,
        }
    }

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
            is_suspect: self.is_suspect,
            capacity_bytes: self.capacity_bytes,
        })
    }
}

impl Tables {
    pub fn identity(&self) -> Result<Identity> {
        self.identity.ok_or_else(no_catalog)
    }

    pub fn totals(&self) -> Totals {
        let head = &self.log.state.head;
        let mut totals = Totals {
            chunks: head.chunks,
            bytes: head.bytes,
        };
        (self.log.outbox.values()).for_each(|entry| totals += entry.count.totals);
        totals
    }

    pub fn bucket_totals(&self) -> BucketTotals {
        let mut totals = self.buckets.totals.clone();
        let pending = self.log.outbox.values();
        totals.extend(pending.filter_map(|entry| entry.count.bucket.clone()));
        totals
    }

    pub fn count_buckets(&self) -> BucketTotals {
        let mut totals = BucketTotals::default();
        for (key, row) in &self.chunks {
            let info = &row.chunk.info;
            totals.extend(BucketChange::of(
                key,
                None,
                Some((info.length, &info.attributes)),
            ));
        }
        totals
    }

    pub fn live_blobs(&self) -> impl Iterator<Item = &Blob> {
        let blobs = self.blobs.values().map(|row| &row.blob);
        blobs.filter(|blob| !blob.is_dead)
    }

    /// The live blobs whose layout is not the cluster's.
    pub fn unconverted(&self) -> impl Iterator<Item = BlobId> {
        let layouts = self.live_blobs().map(|blob| blob.layout);
        let others = layouts.filter(|layout| {
            self.identity.is_some_and(|own| {
                layout.parity_shards != own.parity_shards
                    || (layout.length > MIRRORED_BYTES_MAX && layout.data_shards != own.data_shards)
            })
        });
        others.map(|layout| layout.blob)
    }

    pub fn has_unclaimed(&self, node: NodeId) -> bool {
        self.unclaimed.iter().any(|row| row.1 == node)
    }

    pub fn has_intents(&self, node: NodeId) -> bool {
        (self.intents.values()).any(|intent| intent.nodes.contains(&node))
    }

    pub fn shards(&self) -> impl Iterator<Item = (&Blob, &Shard)> {
        let blobs = self.blobs.values().map(|row| &row.blob);
        blobs.flat_map(|blob| blob.shards.iter().map(move |shard| (blob, shard)))
    }

    pub fn has_shards_or_intents(&self, node: NodeId) -> bool {
        self.shards().any(|(_, shard)| shard.node == node) || self.has_intents(node)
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
        if self.log.state.has_counted_buckets && self.bucket_totals() != self.count_buckets() {
            return Err("the sums of the buckets are miscounted".into());
        }
        (totals == self.totals())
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
    /// Where the gateway has reached the server.
    pub address: &'a str,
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
        self.discard_at(self.now + self.terms.garbage_grace, node, shard);
    }

    pub fn discard_at(&mut self, due: Instant, node: NodeId, shard: ShardId) {
        let row = GarbageRow { due, record: None };
        self.edit().garbage.entry((node, shard)).or_insert(row);
        self.log_change(Changed::Garbage(node, shard));
    }

    pub fn log_change(&mut self, changed: Changed) {
        self.log_counted_change(changed, Count::default());
    }

    pub fn log_counted_change(&mut self, changed: Changed, count: Count) {
        let made = self.now;
        let log = &mut self.edit().log;
        log.last_entry += 1;
        log.outbox.insert(
            log.last_entry,
            Entry {
                changed,
                count,
                made,
            },
        );
    }

    /// Makes garbage of the intent's shards that no blob has.
    pub fn end_intent(&mut self, id: IntentId) {
        if !self.intents.contains_key(&id) {
            return;
        }
        let intent = self.edit().intents.remove(&id).expect("it is there");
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

    pub fn shards_mut(&mut self, id: BlobId) -> &mut Vec<Shard> {
        self.log_change(Changed::Blob(id));
        &mut self.blob_mut(id).blob.shards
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
                wanted_move: old.and_then(|old| old.wanted_move),
            },
        };
        if old != Some(new) {
            self.edit().repairs.insert(id, new);
        }
    }
}
