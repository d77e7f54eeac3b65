//! Which segments the cleaner empties.

use std::collections::{BTreeMap, BTreeSet};

use zone_alloc::ZoneAddress;

use crate::DriveId;
use crate::store::engine::{Engine, Headroom};
use crate::store::ids::SegmentId;
use crate::store::space::Space;

/// Until writers run out of segments, only those emptier than this are worth the drives' time.
const EARLY_LIVE_SHARE_MAX: f64 = 0.9;
/// A lane has this many victims at most, from the one that it reads to the one that it finishes.
const LANE_VICTIMS_MAX: usize = 6;
/// The search for a victim passes over this many segments at most.
const SEARCHED_MAX: usize = 4096;

/// A lane chooses among this many more segments than the emptiest, if they are fuller by at most one
/// part in so many of a segment.
const CHOICES_MAX: usize = 32;
const ALIKE_PARTS: u64 = 20;

#[derive(Default)]
pub struct Policy {
    /// Victims that were not emptied. Others are tried first.
    pub avoided: BTreeSet<SegmentId>,
    /// Writers have starved, so the cleaner keeps no more segments open than the first lane's.
    pub has_one_lane: bool,
}

/// Whether a lane may take a victim, as far as the reserves and the other lanes go.
fn has_turn(engine: &Engine, lane: usize, space: &Space) -> bool {
    let victims = || engine.moves().victims();
    let above_reserve = space.free.saturating_sub(space.checkpoint_reserve);
    // Further lanes leave the last free segments to the first, and to deletes.
    let leaves_enough = lane == 0 || above_reserve >= 2;
    // Victims that each need several segments could all get stuck half-way.
    let all_can_end = space.victim_segments == 1
        || victims().len() == 0
        || above_reserve > (victims().len() as u64 + 1) * space.victim_segments;
    let own = victims().filter(|victim| victim.lane == lane).count();
    leaves_enough && all_can_end && own < LANE_VICTIMS_MAX && engine.can_copy()
}

impl Policy {
    /// The segment that a lane should empty next, if it should take one now.
    pub fn next_victim(
        &self,
        engine: &Engine,
        lane: usize,
        headroom: &Headroom,
    ) -> Option<SegmentId> {
        let may_work = lane == 0 || (!self.has_one_lane && lane < headroom.lanes);
        let space = &headroom.space;
        let has_plenty =
            space.has_room_for_clients() && space.free * space.segment_bytes >= headroom.goal_bytes;
        if (has_plenty && !engine.is_converting()) || !may_work || !has_turn(engine, lane, space) {
            return None;
        }
        let held = engine.held_segments();
        let suspects = engine.segments().holes().suspects();
        let is_free = |id: &SegmentId| !held.contains(id) && !suspects.contains(id);
        let freeing = engine.freeing_segments(&held);
        if space.free <= space.checkpoint_reserve && freeing > 0 {
            return None;
        }
        let live_bytes_max = if space.free + freeing <= space.client_floor() {
            space.worth_cleaning_bytes()
        } else if !has_plenty && engine.spare_bytes(space, &held).later < headroom.goal_bytes {
            (space.segment_bytes as f64 * EARLY_LIVE_SHARE_MAX) as u64
        } else {
            0
        };
        let exhausted = engine.capacity().exhausted_drives(space);
        let for_space =
            || worth_cleaning(engine, space, live_bytes_max, &exhausted).filter(is_free);
        // A conversion may take more space than it frees, so it leaves the reserves alone.
        let taken = engine.moves().victims().len() as u64 * space.victim_segments;
        let may_convert = space.free > space.client_floor() + taken;
        let to_convert = || {
            engine
                .segments_to_convert()
                .take_while(|_| may_convert)
                .filter(is_free)
        };
        let candidates = || for_space().chain(to_convert());
        let retried = || {
            candidates()
                .next()
                .filter(|_| !engine.moves().has_victims())
        };
        let untried = candidates().filter(|id| !self.avoided.contains(id));
        least_shared(engine, space, untried).or_else(retried)
    }
}

fn places_of(engine: &Engine, id: SegmentId) -> impl Iterator<Item = ZoneAddress> {
    let segment = engine.segments().get(id).into_iter();
    segment.flat_map(|segment| segment.layout().places())
}

/// Of the first candidates that are about as empty, the one whose drives have the fewest other
/// victims to read. Victims taken blindly would leave a third of a wide pool's drives without any.
fn least_shared(
    engine: &Engine,
    space: &Space,
    mut candidates: impl Iterator<Item = SegmentId>,
) -> Option<SegmentId> {
    let first = candidates.next()?;
    let drives_of = |id| places_of(engine, id).map(|place| place.drive);
    let mut readers = BTreeMap::<DriveId, usize>::new();
    for drive in engine.moves().unread_victims().flat_map(drives_of) {
        *readers.entry(drive).or_default() += 1;
    }
    let live_bytes_max = engine.index().live_bytes_in(first) + space.segment_bytes / ALIKE_PARTS;
    let others = candidates.take(if engine.drives().is_wide() {
        CHOICES_MAX
    } else {
        0
    });
    let alike = others.filter(|&id| engine.index().live_bytes_in(id) <= live_bytes_max);
    let sharing = |&id: &SegmentId| {
        drives_of(id)
            .filter_map(|drive| readers.get(&drive))
            .sum::<usize>()
    };
    [first].into_iter().chain(alike).min_by_key(sharing)
}

/// The segments whose live bytes would fill less than `live_bytes_max` of a new segment for each
/// one that they free, emptiest first.
fn worth_cleaning(
    engine: &Engine,
    space: &Space,
    live_bytes_max: u64,
    exhausted: &[DriveId],
) -> impl Iterator<Item = SegmentId> {
    let width = space.width;
    let gains = move |&id: &SegmentId| {
        let places = || places_of(engine, id);
        let is_usable = |place: &ZoneAddress| {
            engine
                .drives()
                .get(place.drive)
                .is_some_and(|drive| drive.takes_segments() && !drive.is_given_up())
        };
        let zones = (places().filter(is_usable).count() as u64).max(width);
        // Copying one narrow segment to another would go on for ever, and free nothing that is short.
        let helps = exhausted.is_empty() || places().any(|place| exhausted.contains(&place.drive));
        helps && engine.index().live_bytes_in(id) * width < live_bytes_max * zones
    };
    let emptiest = engine.index().emptiest().take(SEARCHED_MAX);
    let worth =
        emptiest.take_while(move |&(_, member_bytes)| member_bytes * width < live_bytes_max);
    worth.map(|(id, _)| id).filter(gains)
}
