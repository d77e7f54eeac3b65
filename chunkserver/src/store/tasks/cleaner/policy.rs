//! Which segments the cleaner empties.

use std::collections::BTreeSet;

use crate::store::engine::{Engine, Headroom};
use crate::store::ids::SegmentId;

/// Until writers run out of segments, only those emptier than this are worth the drives' time.
const EARLY_LIVE_SHARE_MAX: f64 = 0.9;
/// A lane has this many victims at most, from the one that it reads to the one that it finishes.
const LANE_VICTIMS_MAX: usize = 6;
/// The search for a victim passes over this many segments at most.
const SEARCHED_MAX: usize = 4096;

#[derive(Default)]
pub struct Policy {
    /// Victims that were not emptied. Others are tried first.
    pub avoided: BTreeSet<SegmentId>,
    /// Writers have starved, so the cleaner keeps no more segments open than the first lane's.
    pub has_one_lane: bool,
}

impl Policy {
    /// The segment that a lane should empty next, if it should take one now.
    pub fn next_victim(
        &self,
        engine: &Engine,
        lane: usize,
        headroom: &Headroom,
    ) -> Option<SegmentId> {
        let Headroom {
            space, goal_bytes, ..
        } = *headroom;
        let has_plenty =
            space.has_room_for_clients() && space.free * space.segment_bytes >= goal_bytes;
        // Further lanes leave the last free segments to the first, and to deletes.
        let may_work = lane == 0
            || (!self.has_one_lane
                && lane < headroom.lanes
                && space.free >= space.checkpoint_reserve + 2);
        let victims = engine
            .moves()
            .victims()
            .filter(|victim| victim.lane == lane);
        if has_plenty || !may_work || victims.count() >= LANE_VICTIMS_MAX || !engine.can_copy() {
            return None;
        }
        let held = engine.held_segments();
        let freeing = engine.freeing_segments(&held);
        let live_bytes_max = if space.free <= space.checkpoint_reserve && freeing > 0 {
            return None;
        } else if space.free + freeing <= space.client_floor() {
            space.worth_cleaning_bytes()
        } else if engine.spare_bytes(&space, &held).later < goal_bytes {
            (space.segment_bytes as f64 * EARLY_LIVE_SHARE_MAX) as u64
        } else {
            return None;
        };
        let suspects = engine.segments().holes().suspects();
        // Copying one narrow segment to another would go on for ever, and free nothing that is short.
        let exhausted = engine.capacity().exhausted_drives(&space);
        let helps = |id| {
            let mut members = engine
                .segments()
                .get(id)
                .into_iter()
                .flat_map(|segment| &segment.layout().members);
            exhausted.is_empty()
                || members.any(|member| {
                    member
                        .place
                        .is_some_and(|place| exhausted.contains(&place.drive))
                })
        };
        let candidates = || {
            let emptiest = engine.index().emptiest().take(SEARCHED_MAX);
            let worth = emptiest
                .take_while(|&(_, live_bytes)| live_bytes < live_bytes_max)
                .map(|(id, _)| id);
            worth.filter(|id| !held.contains(id) && !suspects.contains(id) && helps(*id))
        };
        let retried = || {
            candidates()
                .next()
                .filter(|_| !engine.moves().has_victims())
        };
        candidates()
            .find(|id| !self.avoided.contains(id))
            .or_else(retried)
    }
}
