//! The catalog's operations.
//!
//! What an operation changes is durable when it returns. After an error it may or may not have
//! happened. What an operation only reads is a hint, which a failover may undo, unless its comment
//! calls it *confirmed*.

use std::time::SystemTime;

use async_trait::async_trait;
use futures::future::BoxFuture;
use uuid::Uuid;

use super::changes::ChunkChanges;
use super::records::{
    Blob, FoundChunks, Identity, Leased, Mark, NewNode, NodeMode, NodeRecord, SavedClock,
    StoredChunk, Summary, WrittenShards,
};
use crate::api::{Basis, Namespace};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::meta::{KeyRange, Scope, Snapshot};
use crate::private::Purpose;
use crate::{ChunkInfo, Error, ErrorKind, ListOptions, Page, Result, Version};

/// The most rows that an operation of the background work takes. One batch of a node takes this
/// many deletes beside its check.
pub const ROWS_AT_ONCE: usize = 999;
/// A lookup for a download brings the blobs of this many extents of each chunk.
pub const EXTENTS_LOCATED: usize = 16;

pub trait Catalog:
    Standing + Nodes + ChunkTable + Blobs + Repairs + Garbage + Leases + Send + Sync
{
}

/// The cluster as a whole, and whether this catalog is its latest.
#[async_trait]
pub trait Standing {
    /// Makes the tables in an empty database.
    async fn create(&self, identity: Identity) -> Result<()>;
    /// Brings the tables up to date. `NewerFormat` if a later release has changed them.
    async fn migrate(&self) -> Result<()>;
    /// If the tables have become newer, or another cluster's, this and all later operations fail.
    async fn identity(&self) -> Result<Identity>;
    /// Puts the catalog in doubt if it is behind `mark`, or behind one that was given earlier.
    /// Returns the greater of those.
    async fn compare(&self, mark: Mark) -> Result<Mark>;
    /// Begins an epoch if chunks have changed during one that has lasted a second. A server that
    /// has just started begins its first only if `mark` is that of most nodes.
    async fn next_epoch(&self, mark: Mark, is_of_most_nodes: bool) -> Result<Option<Mark>>;
    /// Whether the catalog is not in doubt, and has reached `mark`.
    async fn is_trusted(&self, mark: Mark) -> Result<bool>;
    /// Ends the doubt, and moves past `mark`. False if there was no doubt.
    async fn accept(&self, mark: Mark) -> Result<bool>;
    async fn summary(&self) -> Result<Summary>;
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
    /// Those that have not left, by id.
    async fn nodes(&self) -> Result<Vec<NodeRecord>>;
    /// Makes a node active, also one that is known by its pool. `None` if that would change the
    /// domain of a node with shards, since two shards of a blob might then share a domain.
    async fn add_node(&self, node: NewNode<'_>) -> Result<Option<NodeId>>;
    /// False if there is no such node.
    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<bool>;
    /// Takes the capacity of each node that answers. A node counts as away until some gateway reaches it.
    async fn note_probes(&self, capacities: &[(NodeId, Option<u64>)]) -> Result<()>;
    /// Lets the nodes leave that are not active, once nothing names them. It also forgets the garbage
    /// that a late write has left on a node after it went.
    async fn remove_emptied_nodes(&self) -> Result<Vec<NodeId>>;
    async fn start_scrub(&self) -> Result<()>;
    /// Each node that is due for a scrub, and the blob up to which it has been scrubbed.
    async fn scrubs_due(&self) -> Result<Vec<(NodeId, Option<BlobId>)>>;
    /// Moves a scrub on if it is still at `from`. With `to` as `None`, it is done for a week.
    async fn advance_scrub(
        &self,
        node: NodeId,
        from: Option<BlobId>,
        to: Option<BlobId>,
    ) -> Result<()>;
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
    async fn live_bytes(&self) -> Result<u64>;
    /// Reads a scope, and keeps others from changing it until the transaction ends.
    async fn begin<'a>(&'a self, scope: &Scope<'_>) -> Result<Begun<'a>>;
    /// Takes a chunk that is due for a rewrite, for a while. With a blob, it is a chunk that uses
    /// that blob, and only its bytes in the blob are due.
    async fn claim_rewrite(&self) -> Result<Option<(String, Option<BlobId>)>>;
    /// Notes that this version of a chunk needs no rewrite.
    async fn cancel_rewrite(&self, key: &str, version: Version) -> Result<()>;
    /// Makes a blob due again at once, for the other chunks that use it.
    async fn resume_rewrite(&self, blob: BlobId) -> Result<()>;
}

pub struct Begun<'a> {
    pub snapshot: Snapshot<StoredChunk>,
    pub live_bytes: u64,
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
/// A cancellation, also at its expiry, makes them garbage.
#[async_trait]
pub trait Blobs {
    async fn blob(&self, id: BlobId) -> Result<Option<Blob>>;
    /// Takes each node with its pool, and fails unless those still belong together. A failover may
    /// have undone the adding of a node, and its number may have gone to another.
    async fn begin_intent(&self, blob: BlobId, nodes: &[(NodeId, Uuid)]) -> Result<IntentId>;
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
    /// Makes garbage of strays whose blobs do not exist.
    async fn discard_strays(&self, node: NodeId, strays: &[ShardId]) -> Result<()>;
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
    /// The future checks that it is still on its node, while nobody can discard it.
    Adopt(usize, BoxFuture<'a, Result<()>>),
}

/// A shard is *unsound* if it is lost, or if its node is written off or draining.
#[async_trait]
pub trait Repairs {
    /// Queues the next page of blobs of each node that has to be gone through. Says whether more follow.
    async fn queue_repairs(&self) -> Result<bool>;
    /// Takes the blob with the fewest spare shards for a while. One that is too far gone comes last.
    async fn claim_repair(&self, parity_shards: usize) -> Result<Option<BlobId>>;
    /// Their numbers. Those that cannot be read come first.
    async fn unsound_shards(&self, blob: BlobId) -> Result<Vec<usize>>;
    /// Puts new shards in the place of those that `blob` had, which become garbage. It does nothing
    /// if the blob has died or those have changed, and fails if two would share a domain.
    async fn replace_shards(&self, blob: &Blob, written: &WrittenShards) -> Result<()>;
    /// Each failure doubles the wait, so that blobs which cannot be mended leave time for the others.
    async fn postpone_repair(&self, blob: BlobId) -> Result<()>;
    /// Takes a blob off the queue, unless it is live and still has an unsound shard.
    async fn finish_repair(&self, blob: BlobId) -> Result<()>;
}

#[async_trait]
pub trait Garbage {
    /// Cancels the intents that have expired, and makes garbage of the blobs that have been dead
    /// for the grace, unless a lease keeps them. Says whether more may be left.
    async fn expire(&self) -> Result<bool>;
    async fn nodes_with_garbage(&self) -> Result<Vec<NodeId>>;
    /// Takes shards to delete for a while, so that gateways share the work. That is a commit, so
    /// no failover can undo that they are garbage.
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

pub fn catalog_unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("the catalog is not available: {cause}"),
    )
}

pub(super) fn write_given_up() -> Error {
    let message = "the write was given up, because its gateway was silent for too long or a node \
        has left; start it again";
    Error::new(ErrorKind::Aborted, message)
}

pub(super) fn blob_is_missing() -> Error {
    Error::new(
        ErrorKind::DataLoss,
        "the catalog lacks a blob that a chunk names",
    )
}

pub(super) fn domain_is_taken(blob: BlobId) -> Error {
    let message = format!("a repair would leave two shards of blob {blob} in one domain");
    Error::new(ErrorKind::Unavailable, message)
}
