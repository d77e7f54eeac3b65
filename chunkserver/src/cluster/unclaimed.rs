//! The operator's calls on unclaimed blobs.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::catalog::{ROWS_AT_ONCE, UnclaimedBlob, WrittenShards};
use super::handle::Cluster;
use super::salvage::Salvage;
use super::shared::Shared;
use super::tasks::scrub;
use crate::naming::name_chunks;
use crate::{OnLoss, Result};

/// This bounds the memory.
const BLOBS_MAX: usize = 100_000;
const INTENT_PAUSE: Duration = Duration::from_secs(1);

/// Bytes on the nodes that the catalog does not know. They may be puts that it has lost.
pub struct UnclaimedBlobs {
    blobs: Vec<UnclaimedBlob>,
    contents: Salvage,
}

impl UnclaimedBlobs {
    /// How many blobs there are.
    pub fn count(&self) -> usize {
        self.blobs.len()
    }

    /// Each under the key that it was written for. It is exact if these are all that there are.
    pub fn contents(&self) -> &Salvage {
        &self.contents
    }

    /// Like [`contents`](Self::contents), by value.
    pub fn into_contents(self) -> Salvage {
        self.contents
    }
}

/// An intent that was open when the catalog started may be a put that the catalog has lost, and it
/// hides that put's shards until it expires. One that outlasts a lease is a write still under way.
async fn await_earlier_intents(shared: &Shared) -> Result<()> {
    let deadline = Instant::now() + shared.options.terms().lease + INTENT_PAUSE;
    while shared.catalog.has_intents_from_before_start().await? {
        if Instant::now() >= deadline {
            while shared.catalog.expire().await? {}
            break;
        }
        sleep(INTENT_PAUSE).await;
    }
    Ok(())
}

impl Cluster {
    /// Finishes any scrub that is due, and describes the unclaimed blobs, or the first 100,000 or so.
    /// After a start of the catalog it may first wait a minute for the writes that were under way.
    pub async fn unclaimed(&self) -> Result<UnclaimedBlobs> {
        let shared = &self.shared;
        shared.check_writable()?;
        await_earlier_intents(shared).await?;
        while scrub::step(shared.clone()).await? {}
        let mut blobs = Vec::<UnclaimedBlob>::new();
        loop {
            let after = blobs.last().map(|blob| blob.id).unwrap_or_default();
            let page = shared.catalog.unclaimed(None, after).await?;
            let is_last = page.len() < ROWS_AT_ONCE;
            blobs.extend(page);
            if is_last || blobs.len() >= BLOBS_MAX {
                break;
            }
        }
        let view = shared.view();
        let unscrubbed = shared.catalog.scrubs_due().await?;
        let is_exact = blobs.len() < BLOBS_MAX
            && view.is_quorum(|id| unscrubbed.iter().all(|cursor| cursor.node != id));
        let contents = Salvage::of_unclaimed(&view, shared.names, &blobs, is_exact).await?;
        Ok(UnclaimedBlobs { blobs, contents })
    }

    /// Has the gateways delete these blobs, if `on_loss` accepts that.
    pub async fn delete_unclaimed(
        &self,
        unclaimed: &UnclaimedBlobs,
        on_loss: OnLoss,
    ) -> Result<()> {
        if unclaimed.blobs.is_empty() {
            return Ok(());
        }
        let chunks = unclaimed.contents.chunks();
        on_loss.permit(
            format_args!(
                "deleting would give up {} unclaimed blobs, which may be acknowledged puts: {}",
                unclaimed.count(),
                name_chunks(chunks.iter().map(|chunk| &*chunk.key))
            ),
            "save them with `chunkserver cluster unclaimed --to DIR`",
        )?;
        for blobs in unclaimed.blobs.chunks(ROWS_AT_ONCE) {
            self.shared.log.room_in_outbox().await;
            let catalog = &self.shared.catalog;
            catalog
                .discard_unclaimed(blobs, &WrittenShards::default())
                .await?;
        }
        Ok(())
    }
}
