//! The calls that only this crate and its tests make.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use crate::api::Basis;
use crate::meta::{BucketReport, BucketSizes};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{
    ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, GetOptions, ListOptions, Page,
    PutOptions, Receipt, Result, Version,
};

/// A name stays held until this and all its clones are dropped.
pub type Hold = Arc<dyn Send + Sync>;

/// What keys are looked up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To answer a client from the records.
    Describe,
    /// To read the chunks' bytes too.
    Download,
    /// To prepare a write. This saves a cluster a commit, but a failover of its catalog may still
    /// undo what was found. So no client may be told of it, except by the success of a write whose
    /// batch has the lookup's [`Basis`].
    Prepare,
}

/// Some keys as they were at one instant.
pub struct Lookup {
    /// The chunk of each key, in the order in which they were asked for.
    pub chunks: Vec<Option<Found>>,
    /// Who has answered.
    pub basis: Basis,
}

/// A chunk that has been looked up.
#[derive(Clone)]
pub struct Found {
    /// What is recorded about it.
    pub info: ChunkInfo,
    /// Where its bytes are, if the back end would otherwise have to look it up again.
    pub(crate) location: Option<Arc<dyn Location>>,
}

/// Where the bytes of one version of a chunk are.
pub trait Location: Send + Sync {
    fn download(&self, chunk: &ChunkInfo, range: Range<u64>) -> Box<dyn ChunkDownload>;
}

impl From<ChunkInfo> for Found {
    fn from(info: ChunkInfo) -> Self {
        Self {
            info,
            location: None,
        }
    }
}

impl Found {
    /// Reads a range of this very version. It may be `ConditionFailed`, `NotFound` or `Aborted` if
    /// the key has changed since.
    pub async fn download(
        &self,
        backend: &dyn PrivateChunks,
        range: Range<u64>,
    ) -> Result<Box<dyn ChunkDownload>> {
        let ChunkInfo {
            key,
            version,
            length,
            ..
        } = &self.info;
        let options = GetOptions::new()
            .offset(range.start)
            .length(range.end - range.start);
        match &self.location {
            Some(location) => {
                Ok(location.download(&self.info, options.range_in(key, *version, *length)?))
            }
            None => backend.get_stream(key, options.if_version(*version)).await,
        }
    }
}

/// The calls on a back end's private keys.
#[async_trait]
pub trait PrivateChunks: Chunks {
    /// Reads a few keys at one instant.
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<Lookup>;

    /// Lists a page for each of a few options, all at one instant.
    async fn list_together(&self, listings: &[ListOptions]) -> Result<Vec<Page>>;

    /// Starts a put of `length` bytes, whose attributes and conditions come at its end.
    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>>;

    /// Lets all users of the back end see that a name is in use. The hold ends with its process.
    async fn hold(&self, name: &str) -> Result<Hold>;

    /// Whether anyone holds the name.
    async fn is_held(&self, name: &str) -> Result<bool>;

    /// The sums over each S3 bucket's chunks. They have every change that has been acknowledged.
    async fn bucket_totals(&self) -> Result<BucketReport>;

    /// Only the sizes from those sums, of the buckets whose names start with `prefix`. This is
    /// cheap enough for every put.
    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes>;

    /// From the same sums, how many versions wait to be replicated in each bucket that has any.
    async fn bucket_backlogs(&self) -> Result<BucketSizes>;

    /// The host's clock and the store's.
    fn clocks(&self) -> Clocks;

    /// Sets the store's clock, durably. Locks end by it, so call this only through `s3::accept_clock`.
    async fn set_clock(&self, time: SystemTime) -> Result<()>;

    /// Whether it refuses every change.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Chunks with a lower version have come back from a backup, so a later change of them may be lost.
    fn restored_below(&self) -> Version {
        Version(0)
    }

    /// The source of ids.
    fn random(&self) -> &Random;

    /// Background work that is run with these shows in the back end's status.
    fn workers(&self) -> &Workers;
}

/// A put that keeps its bytes when it loses a race.
#[async_trait]
pub trait PrivateUpload: ChunkUpload {
    /// Commits with these options. After `ConditionFailed` or `NotFound` it may be called again.
    async fn try_finish(&mut self, options: PutOptions) -> Result<Receipt>;
}
