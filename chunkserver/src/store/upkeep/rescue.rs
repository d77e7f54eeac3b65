//! Copying exposed chunks to whole stripes. It runs in the cleaner's turn, and on its lanes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::moves;
use crate::store::shared::Shared;
use crate::store::state::State;

/// The pause after a batch that failed.
const REST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Rescue {
    #[default]
    Ready,
    Running,
    Resting,
}

impl State {
    /// The segments of the next batch. A rescue frees nothing, so it waits for room as a put does.
    pub(super) fn segments_to_rescue(&self) -> Option<BTreeSet<u64>> {
        if self.segments.holes.is_empty()
            || self.cleaner.rescue != Rescue::Ready
            || self.closing
            || !self.can_write_root()
            || self.eligible_drives().len() < self.shape.min_write_shards
        {
            return None;
        }
        let room = self.free_segments().saturating_sub(self.client_floor());
        let held = self.held_segments();
        let (earlier, later): (Vec<u64>, Vec<u64>) = (self.segments.holes.segments())
            .filter(|id| !held.contains(id) && !self.segments.suspect.contains(id))
            .partition(|&id| Some(id) <= self.cleaner.rescue_after);
        // Clients may take the room meanwhile, and the cleaner must keep half of its reserve.
        let batch: BTreeSet<u64> = (later.into_iter().chain(earlier))
            .take(room.min(self.cleaner_reserve() / 2) as usize)
            .collect();
        (!batch.is_empty()).then_some(batch)
    }

    fn set_rescue(&mut self, rescue: Rescue) {
        (self.cleaner.rescue, self.changed) = (rescue, true);
    }

    pub(super) fn rescue_is_active(&self) -> bool {
        self.cleaner.rescue == Rescue::Running || self.segments_to_rescue().is_some()
    }
}

pub(super) async fn rescue(shared: &Arc<Shared>, segments: BTreeSet<u64>) {
    if moves::rescue(shared, segments.clone()).await {
        return shared.step(|state| {
            // The verdict drops the holes that no chunk is left in.
            segments.into_iter().for_each(|id| state.note_suspect(id));
            state.count("segments_rescued");
            state.set_rescue(Rescue::Ready);
        });
    }
    shared.step(|state| {
        // A batch that wraps around ends among the segments that were tried before.
        let wrapped = segments
            .iter()
            .rfind(|&&id| Some(id) <= state.cleaner.rescue_after);
        state.cleaner.rescue_after = wrapped.or(segments.last()).copied();
        state.set_rescue(Rescue::Resting);
    });
    let resting = shared.clone();
    shared.tasks.spawn(async move {
        sleep(REST).await;
        resting.step(|state| state.set_rescue(Rescue::Ready));
    });
}
