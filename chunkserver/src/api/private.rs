//! The calls that only this crate makes. It exports none of these names.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use super::{ChunkUpload, Chunks, Clocks, PutOptions, Receipt, Result};

/// Only this crate can name or make one, so only it can call the methods that take one.
pub struct Private(pub(crate) ());

/// A name stays held until this and all its clones are dropped.
pub type Hold = Arc<dyn Send + Sync>;

/// The calls on a back end's private keys.
#[async_trait]
pub trait PrivateChunks: Chunks {
    /// Starts a put of `length` bytes, whose attributes and conditions come at its end.
    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>>;

    /// Lets all users of the back end see that a name is in use. The hold ends with its process.
    async fn hold(&self, name: &str) -> Result<Hold>;

    /// Whether anyone holds the name.
    async fn is_held(&self, name: &str) -> Result<bool>;

    /// The host's clock and the store's.
    fn clocks(&self) -> Clocks;

    /// Sets the store's clock, durably. Locks end by it, so call this only through `s3::accept_clock`.
    async fn set_clock(&self, time: SystemTime) -> Result<()>;
}

/// A put that keeps its bytes when it loses a race.
#[async_trait]
pub trait PrivateUpload: ChunkUpload {
    /// Commits with these options. After `ConditionFailed` or `NotFound` it may be called again.
    async fn try_finish(&mut self, options: PutOptions) -> Result<Receipt>;
}
