//! Recovering as much of a damaged pool as can be.

use std::sync::Arc;

use super::rebuild_index::rebuild_index;
use super::remnant::Remnant;
use crate::Result;
use crate::device::{Access, DriveSource};
use crate::format::Root;
use crate::store::engine::Engine;
use crate::store::open::{NotRecovered, Recovered, Strictness, Survey, recover};
use crate::store::options::StoreOptions;
use crate::store::pages::is_consistent;
use crate::store::shared::Shared;

pub async fn survey(source: &dyn DriveSource, access: Access) -> Result<Survey> {
    Survey::take(source, access, StoreOptions::new().settings.io_timeout).await
}

/// Recovers from the checkpoint if it and the whole index can be read, and else from the stripes.
/// Also returns whether it was the checkpoint. One that `is_of_use` rejects counts for nothing.
pub async fn recover_leniently(
    shared: &Arc<Shared>,
    root: &Root,
    is_of_use: impl Fn(&Engine) -> bool,
) -> Result<(Recovered, bool)> {
    let mut expected_chunks = root.chunk_count;
    let (error, checkpointed) = match recover(shared, root, Strictness::AcceptLoss).await {
        Err(NotRecovered::Log(error)) => return Err(error),
        Err(NotRecovered::Checkpoint(error)) => (error.to_string(), None),
        _ if !shared.look(&is_of_use) => return Ok((rebuild_index(shared, None).await?, false)),
        Err(NotRecovered::Pages(error, checkpointed)) => (error.to_string(), Some(checkpointed)),
        Ok(recovered) => match is_consistent(shared).await {
            Ok(true) => return Ok((recovered, true)),
            Ok(false) => ("the index contradicts itself".into(), None),
            Err(error) => {
                expected_chunks = shared.look(|engine| engine.index().chunk_count());
                (error.to_string(), Some(recovered.checkpointed))
            }
        },
    };
    tracing::warn!(error, "searching every zone instead");
    let remnant = checkpointed.map(|last| shared.step(|engine| Remnant::take(engine, last)));
    let mut recovered = rebuild_index(shared, remnant.as_ref()).await?;
    // One stripe's log may hold many entries, so the old count can reveal more.
    let found = shared.look(|engine| engine.index().chunk_count());
    let vanished = expected_chunks.saturating_sub(found);
    recovered.lost_entries = recovered.lost_entries.max(vanished);
    if expected_chunks > 0 {
        recovered.revived_chunks = found.saturating_sub(expected_chunks);
    }
    Ok((recovered, false))
}
