//! Recovering as much of a damaged pool as can be.

use std::sync::Arc;

use super::rebuild_index::rebuild_index;
use crate::Result;
use crate::device::{Access, DriveSource};
use crate::format::Root;
use crate::store::open::{NotRecovered, Recovered, Strictness, Survey, recover};
use crate::store::options::StoreOptions;
use crate::store::shared::Shared;

pub async fn survey(source: &dyn DriveSource, access: Access) -> Result<Survey> {
    Survey::take(source, access, StoreOptions::new().settings.io_timeout).await
}

/// Recovers from the checkpoint if it can be read, and else from the stripes. Also returns
/// whether it was the checkpoint.
pub async fn recover_leniently(shared: &Arc<Shared>, root: &Root) -> Result<(Recovered, bool)> {
    match recover(shared, root, Strictness::AcceptLoss).await {
        Ok(recovered) => Ok((recovered, true)),
        Err(NotRecovered::Log(error)) => Err(error),
        Err(NotRecovered::Checkpoint(error)) => {
            tracing::warn!(%error, "searching every zone instead");
            let mut recovered = rebuild_index(shared).await;
            // One stripe's log may hold many entries, so the root's count can reveal more.
            let found = shared.look(|engine| engine.index().chunk_count());
            let vanished = root.chunk_count.saturating_sub(found);
            recovered.lost_entries = recovered.lost_entries.max(vanished);
            Ok((recovered, false))
        }
    }
}
