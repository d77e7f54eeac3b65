//! Bringing the engine to the state that the drives hold, without writing to them.

use std::sync::Arc;

use super::load::{load, malformed};
use super::replay::{Recovered, Strictness, replay};
use super::scan::{find_new_segments, scan_logs};
use crate::Error;
use crate::format::Root;
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

pub enum NotRecovered {
    /// The checkpoint cannot be read.
    Checkpoint(Error),
    /// What follows the checkpoint is lost, or may be.
    Log(Error),
}

impl From<NotRecovered> for Error {
    fn from((NotRecovered::Checkpoint(error) | NotRecovered::Log(error)): NotRecovered) -> Self {
        error
    }
}

/// Loads the checkpoint that a root names, and replays what follows it.
pub async fn recover(
    shared: &Arc<Shared>,
    root: &Root,
    strictness: Strictness,
) -> Result<Recovered, NotRecovered> {
    let (mut head, chunks) = load(shared, root).await.map_err(NotRecovered::Checkpoint)?;
    let may_hide_segment = find_new_segments(shared, root, &mut head).await;
    let (charges, segments) = shared.look(|engine| {
        let ids = engine
            .segments()
            .iter_from(SegmentId::default())
            .map(|segment| segment.id());
        (
            engine.index().charges(),
            ids.filter(|&id| !engine.segments().is_checkpoint(id))
                .collect(),
        )
    });
    // The drives are scanned while the processors build the index.
    let (scanned, index) = tokio::join!(biased; scan_logs(shared, root.number, &head.unsettled), chunks.finish(charges, segments));
    let index = index.filter(|index| index.chunk_count() == head.summary.chunks);
    let index = index.ok_or_else(|| NotRecovered::Checkpoint(malformed()))?;
    shared.step(|engine| {
        engine.adopt_index(index);
        replay(
            engine,
            head,
            scanned.map_err(NotRecovered::Log)?,
            may_hide_segment,
            strictness,
        )
        .map_err(NotRecovered::Log)
    })
}
