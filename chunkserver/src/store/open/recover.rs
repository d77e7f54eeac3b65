//! Bringing the engine to the state that the drives hold, without writing to them.

use std::sync::Arc;

use super::load::{load, malformed};
use super::replay::{Recovered, Strictness, replay};
use super::scan::{find_new_segments, scan_logs};
use crate::Error;
use crate::format::Root;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::pages::pin_keys;
use crate::store::shared::Shared;

pub enum NotRecovered {
    Checkpoint(Error),
    /// Pages that replay needs cannot be read. The engine has the checkpoint, which ends at this entry.
    Pages(Error, EntryNumber),
    /// What follows the checkpoint is lost, or may be.
    Log(Error),
}

impl From<NotRecovered> for Error {
    fn from(why: NotRecovered) -> Self {
        let (NotRecovered::Checkpoint(error)
        | NotRecovered::Pages(error, _)
        | NotRecovered::Log(error)) = why;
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
            .map(|segment| (segment.id(), segment.layout().members.len()));
        (
            engine.index().charges(),
            ids.filter(|&(id, _)| !engine.segments().is_checkpoint(id))
                .collect(),
        )
    });
    let build = async { chunks.finish(charges, segments, head.summary.chunks) };
    // The drives are scanned while the index is built.
    let (scanned, index) =
        tokio::join!(biased; scan_logs(shared, root.number, &head.unsettled), build);
    let index = index.ok_or_else(|| NotRecovered::Checkpoint(malformed()))?;
    shared.step(|engine| engine.adopt_index(index));
    let scanned = scanned.map_err(NotRecovered::Log)?;
    let entries = scanned.values().flat_map(|log| &log.entries);
    let checkpointed = EntryNumber(head.summary.number);
    let later = entries.filter(|(entry, _)| entry.number > checkpointed);
    let keys = Vec::from_iter(later.map(|(entry, _)| entry.key()));
    let _pins = (pin_keys(shared, &keys).await)
        .map_err(|error| NotRecovered::Pages(error, checkpointed))?;
    shared.step(|engine| {
        replay(engine, head, scanned, may_hide_segment, strictness).map_err(NotRecovered::Log)
    })
}
