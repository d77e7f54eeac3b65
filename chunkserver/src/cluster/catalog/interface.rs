//! The catalog's operations.
//!
//! What an operation changes is durable when it returns. After an error it may or may not have
//! happened. What an operation only reads is a hint, which a failover may undo, unless its comment
//! calls it *confirmed*. Every operation passes the [`Gate`](super::Gate) first, unless its comment
//! calls it *ungated*.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::future::BoxFuture;
use uuid::Uuid;

use super::changes::ChunkChanges;
use super::log::Log;
use super::records::{
    Blob, FoundChunks, GatewayReport, Identity, Leased, Move, NewNode, NodeMode, NodeRecord,
    SavedClock, ScrubCursor, StoredChunk, Summary, UnclaimedBlob, WrittenShards,
};
use crate::api::{Basis, Namespace};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::meta::{BucketReport, BucketSizes, KeyRange, Scope, Snapshot};
use crate::private::Purpose;
use crate::{ChunkInfo, ListOptions, Page, Result, Version};

/// The most rows that an operation of the background work takes. One batch of a node takes this
/// many deletes beside its check.
pub const ROWS_AT_ONCE: usize = 999;
/// A shard that a new one has replaced stays for this long, so that its readers can store their leases.
pub const REPLACED_TIME: Duration = Duration::from_secs(3);
/// A gateway counts as running for this long after its last report.
pub const GATEWAY_TIME: Duration = Duration::from_secs(10);
/// One call of [`Repairs::queue_moves`] looks at this many shards.
pub const MOVE_CANDIDATES: usize = 5000;
/// A lookup for a download brings the blobs of this many extents of each chunk.
pub const EXTENTS_LOCATED: usize = 16;

pub trait Catalog:
    Standing
    + Log
    + Nodes
    + ChunkTable
    + Buckets
    + Blobs
    + Unclaimed
    + Repairs
    + Garbage
    + Leases
    + Send
    + Sync
{
}

/// The cluster as a whole.
#[async_trait]
pub trait Standing {
    /// Makes the tables in an empty database, and admits its server. Ungated.
    async fn create(&self, identity: Identity) -> Result<()>;
    /// If the tables have to be migrated: the most that their first snapshot will take.
    /// `NewerFormat` if a later release has changed them. Ungated.
    async fn migration_bytes(&self) -> Result<Option<u64>>;
    /// Brings the tables up to date. Ungated.
    async fn migrate(&self) -> Result<()>;
    /// If the tables have become newer, or another cluster's, this and all later operations fail.
    /// Ungated, and it works before a migration.
    async fn identity(&self) -> Result<Identity>;
    async fn set_layout(&self, data_shards: usize, parity_shards: usize) -> Result<()>;
    /// Ungated.
    async fn summary(&self) -> Result<Summary>;
    /// Makes a commit that changes nothing.
    async fn confirm(&self) -> Result<()>;
    /// True for one caller in each `interval`.
    async fn take_turn(&self, name: &str, interval: Duration) -> Result<bool>;
    /// Notes that a gateway runs, and adds its addresses to the catalog's home. Returns the reports
    /// of the others that run.
    async fn note_gateway(&self, report: &GatewayReport) -> Result<Vec<GatewayReport>>;
    /// Ungated.
    async fn clock(&self) -> Result<SavedClock>;
    /// Saves the clock if it still says `from`, and returns whether it did.
    async fn advance_clock(&self, from: Option<SystemTime>, to: SystemTime) -> Result<bool>;
    /// Also forgets any host whose clock was wrong.
    async fn set_clock(&self, time: SystemTime) -> Result<()>;
    async fn note_wrong_clock(&self, host_name: &str, host_time: SystemTime) -> Result<()>;
}

/// After a node changes its state, its blobs and all that wait for a host are judged again.
#[async_trait]
pub trait Nodes {
    /// Those that have not left, by id. Ungated, and it works before a migration.
    async fn nodes(&self) -> Result<Vec<NodeRecord>>;
    /// Makes a node active, also one that is known by its pool. `None` if that would change the
    /// domain of a node with shards, since two shards of a blob might then share a domain.
    async fn add_node(&self, node: NewNode<'_>) -> Result<Option<NodeId>>;
    /// False if there is no such node. A drain starts with a scrub, which finds unclaimed shards.
    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<bool>;
    /// Takes the capacity of each node that answers. A node counts as away until some gateway reaches it.
    async fn note_probes(&self, capacities: &[(NodeId, Option<u64>)]) -> Result<()>;
    /// Lets the nodes leave that are not active, once nothing names them. It also forgets the garbage
    /// that a late write has left on a node after it went. One that drains also waits for its scrub,
    /// for its unclaimed shards to move, and until it is not among those `needed` for the log.
    async fn remove_emptied_nodes(&self, needed: &[NodeId]) -> Result<Vec<NodeId>>;
    /// Starts a node's scrub anew. The node is suspect until that ends.
    async fn suspect_node(&self, node: NodeId) -> Result<()>;
    async fn start_scrub(&self) -> Result<()>;
    /// The scrubs that are due.
    async fn scrubs_due(&self) -> Result<Vec<ScrubCursor>>;
    /// Moves a scrub on if it is still at `from`. With `to` as `None`, it is done for a week.
    async fn advance_scrub(&self, from: ScrubCursor, to: Option<BlobId>) -> Result<()>;
}

#[async_trait]
pub trait ChunkTable {
    /// Reads keys at one instant. It is confirmed, unless it only prepares a write.
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<FoundChunks>;
    /// Lists a page for each of the options, all at one instant. Confirmed.
    async fn list(&self, namespace: Namespace, listings: &[ListOptions]) -> Result<Vec<Page>>;
    /// As many of the first keys of a range as one transaction should delete, and about how many
    /// follow them. Confirmed.
    async fn keys_to_delete(&self, range: &KeyRange) -> Result<(Vec<String>, u64)>;
    /// Reads a scope, and keeps others from changing it until the transaction ends.
    async fn begin<'a>(&'a self, scope: &Scope<'_>) -> Result<Begun<'a>>;
    /// Takes a chunk that is due for a rewrite, for a while. With a blob, it is a chunk that uses
    /// that blob, and only its bytes in the blob are due.
    async fn claim_rewrite(&self) -> Result<Option<(String, Option<BlobId>)>>;
    /// Notes that this version of a chunk needs no rewrite.
    async fn cancel_rewrite(&self, key: &str, version: Version) -> Result<()>;
    /// Makes a blob due again at once, for the other chunks that use it.
    async fn resume_rewrite(&self, blob: BlobId) -> Result<()>;
    /// Makes the first few live blobs due for a rewrite whose layout is not the cluster's.
    async fn queue_conversions(&self) -> Result<()>;
}

/// The sums of S3's buckets are stored as of the last record. The outbox has what came since, so
/// that no two transactions on chunks change one row of sums.
#[async_trait]
pub trait Buckets {
    async fn bucket_totals(&self) -> Result<BucketReport>;
    /// Of the buckets whose names start with `prefix`.
    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes>;

    /// The same for the backlogs of all buckets' replication.
    async fn bucket_backlogs(&self) -> Result<BucketSizes>;
}

pub struct Begun<'a> {
    pub snapshot: Snapshot<StoredChunk>,
    pub basis: Basis,
    pub transaction: Box<dyn Transaction + 'a>,
}

/// Dropping it changes nothing. The catalog also ends it if its gateway is silent for 5 s.
#[async_trait]
pub trait Transaction: Send {
    /// Makes changes, which are not empty, and returns their stored chunks in order. The intents of
    /// a new blob end with it. After an error the transaction can only be dropped.
    async fn store(&mut self, changes: &ChunkChanges) -> Result<Vec<ChunkInfo>>;
    /// Fails if the scope may have changed since it was read.
    async fn commit(self: Box<Self>) -> Result<()>;
    /// Changes nothing, and confirms the snapshot.
    async fn refuse(self: Box<Self>) -> Result<()>;
    /// Changes nothing, and confirms nothing.
    async fn abandon(self: Box<Self>) -> Result<()>;
}

/// An *intent* names shards before they are written, so that a crash leaves none that is unknown.
/// It ends in one of two ways, which exclude each other. A commit makes its shards part of a blob.
/// A cancellation, also at its expiry, makes them garbage. The exception is an intent that was open
/// at a start: an earlier server may have committed it, so its expiry only leaves strays.
#[async_trait]
pub trait Blobs {
    async fn blob(&self, id: BlobId) -> Result<Option<Blob>>;
    /// Takes each node with its pool, and fails unless those still belong together. A failover may
    /// have undone the adding of a node, and its number may have gone to another. It also fails for a
    /// node that is not active.
    async fn begin_intent(&self, blob: BlobId, nodes: &[(NodeId, Uuid)]) -> Result<IntentId>;
    async fn cancel_intents(&self, intents: &[IntentId]) -> Result<()>;
    /// Settles a commit whose outcome is unknown. It cancels the intents, after which the commit
    /// cannot happen any more, and says whether the blob exists. Confirmed.
    async fn settle_commit(&self, blob: BlobId, intents: &[IntentId]) -> Result<bool>;
    /// The first [`ROWS_AT_ONCE`] shards that a node should have of the blobs after `after`.
    async fn shards_on(&self, node: NodeId, after: BlobId) -> Result<Vec<ShardId>>;
    /// Notes that a node lacks these shards, and queues their blobs for repair.
    async fn note_lost(&self, node: NodeId, shards: &[ShardId]) -> Result<()>;
    /// A key for each use of a blob that has a shard on `node`, and too few without the nodes
    /// `absent`. With `only_damaged`, the search is among blobs that have lost a shard.
    async fn keys_at_stake(
        &self,
        node: NodeId,
        absent: &[NodeId],
        only_damaged: bool,
        limit: usize,
    ) -> Result<Vec<String>>;
    /// Those of a node's shards that no blob, intent or garbage names, each with whether its blob
    /// exists. Confirmed.
    async fn strays(&self, node: NodeId, listed: &[ShardId]) -> Result<Vec<(ShardId, bool)>>;
    /// Decides about a stray of `blob`, unless the blob has changed or another gateway has decided.
    async fn settle_stray(
        &self,
        blob: &Blob,
        node: NodeId,
        intent: IntentId,
        verdict: Verdict<'_>,
    ) -> Result<()>;
}

pub enum Verdict<'a> {
    Discard,
    /// The stray takes the place of the shard with this number, which becomes a stray itself.
    /// Nothing happens if another shard of the blob is in the stray's domain.
    /// The future checks that it is still on its node, while nobody can discard it.
    Adopt(usize, BoxFuture<'a, Result<()>>),
}

/// Strays whose blobs do not exist. They may be puts that the catalog has lost.
#[async_trait]
pub trait Unclaimed {
    async fn note_unclaimed(&self, node: NodeId, strays: &[ShardId]) -> Result<()>;
    /// The first [`ROWS_AT_ONCE`] blobs after `after`, or of those with a shard on `node`.
    async fn unclaimed(&self, node: Option<NodeId>, after: BlobId) -> Result<Vec<UnclaimedBlob>>;
    /// Makes garbage of unclaimed shards. Any `copies` of them become unclaimed in their place.
    async fn discard_unclaimed(
        &self,
        blobs: &[UnclaimedBlob],
        copies: &WrittenShards,
    ) -> Result<()>;
}

/// A shard is *unsound* if it is lost, or if its node is written off or draining.
#[async_trait]
pub trait Repairs {
    /// Queues the next page of blobs of each node that has to be gone through. Says whether more follow.
    async fn queue_repairs(&self) -> Result<bool>;
    /// Takes the blob with the fewest spare shards for a while. One that is too far gone comes last.
    async fn claim_repair(&self) -> Result<Option<(BlobId, Option<Move>)>>;
    /// Whether the queue has blobs, other than those that keep failing.
    async fn has_repairs(&self) -> Result<bool>;
    /// Queues blobs whose shard could make this move, with up to `bytes` in those shards. It looks
    /// from the blob `start` on, wrapping around. Returns how many it has queued.
    async fn queue_moves(&self, of: Move, bytes: u64, start: BlobId) -> Result<usize>;
    /// Their numbers. Those that cannot be read come first.
    async fn unsound_shards(&self, blob: BlobId) -> Result<Vec<usize>>;
    /// Puts new shards in the place of those that `blob` had, which become garbage. It returns false
    /// if the blob has died or those have changed, and fails if two would share a domain.
    async fn replace_shards(&self, blob: &Blob, written: &WrittenShards) -> Result<bool>;
    /// Each failure doubles the wait, so that blobs which cannot be mended leave time for the others.
    async fn postpone_repair(&self, blob: BlobId) -> Result<()>;
    /// Takes a blob off the queue, unless it is live and still has an unsound shard. Then it is due again.
    async fn finish_repair(&self, blob: BlobId) -> Result<()>;
}

#[async_trait]
pub trait Garbage {
    /// Ends the intents that have expired, and makes garbage of the blobs that have been dead for
    /// the grace, unless a lease keeps them. Says whether there is more to do.
    ///
    /// An intent from before the last start may be a put that the catalog has lost. So it leaves no
    /// garbage, and the scrubs of its nodes begin anew to find its shards.
    async fn expire(&self) -> Result<bool>;
    async fn has_intents_from_before_start(&self) -> Result<bool>;
    async fn nodes_with_garbage(&self) -> Result<Vec<NodeId>>;
    /// Takes shards to delete for a while, so that gateways share the work. It takes only those
    /// whose record in the log is collectable, and whose blob nobody is reading.
    async fn claim_garbage(&self, node: NodeId) -> Result<Vec<ShardId>>;
    async fn forget_garbage(&self, node: NodeId, shards: &[ShardId]) -> Result<()>;
}

#[async_trait]
pub trait Leases {
    /// Stores or renews leases, each with the token of its holder.
    async fn store_leases(&self, leases: &[(Leased, Uuid)]) -> Result<()>;
    async fn release_leases(&self, tokens: &[Uuid]) -> Result<()>;
    /// Confirmed.
    async fn is_leased(&self, what: &Leased) -> Result<bool>;
}
