//! Opening segments: on which drives, within which reserves and zone limits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use zone_alloc::{Candidate, ZoneAddress, ZoneRequest, pick_zones};

use super::capacity::Space;
use super::listing::log_width_min;
use super::overlap::Group;
use super::placer::Placer;
use crate::format::{DriveRole, Header, Kind};
use crate::queue::Class;
use crate::store::drives::{Drive, Drives};
use crate::store::ids::SegmentId;
use crate::store::segments::{
    Lane, Layout, OpenCounts, OpenSegment, Segment, SegmentWriter, Segments,
};
use crate::{Error, Lifetime};

/// A drive that has failed writes within this time is likely to fail the next.
const FLAKY_WINDOW: Duration = Duration::from_secs(10);
/// How many zones of a drive an allocator chooses from.
const OFFERED_ZONES: usize = 16;

/// Why no segment was opened.
#[derive(Debug)]
pub enum NotOpened {
    /// Drives are about to take writes again.
    DrivesRecover,
    /// The checkpoint does not list the free zones, or not for such a segment.
    Unlisted,
    /// The drives have no active slot left. Closing this segment frees some.
    NoSlot(SegmentId),
    NoSpace,
    TooFewDrives(Error),
}

pub(super) fn has_slot(drive: &Drive, lane: Lane, open: &OpenCounts) -> bool {
    let slots = drive.slots();
    open.get(&drive.id()).copied().unwrap_or(0)
        < if lane.is_log() {
            slots.clients
        } else {
            slots.cleaner
        }
}

/// Describes a drive to the allocator, unless it has no zone to offer.
fn candidate(drive: &Drive, listed: bool, open_segments: usize) -> Option<Candidate> {
    let mut candidate = Candidate::default();
    candidate.drive = drive.id();
    candidate.domain.clone_from(&drive.record().domain);
    candidate.free_zones = drive.free().count();
    candidate.open_segments = open_segments;
    candidate.backlog_bytes = drive.backlog_bytes();
    candidate.offered_zones = if listed {
        drive.free().listed().take(OFFERED_ZONES).collect()
    } else {
        drive.free().aside().into_iter().collect()
    };
    (!candidate.offered_zones.is_empty()).then_some(candidate)
}

/// Leaves out draining drives and those that fail a test, while a segment can still have k
/// members. It is for segments that hold little, and so lose little by narrowing.
fn without_doubtful<'a>(
    drives: &Drives,
    mut usable: Vec<&'a Drive>,
    is_doubtful: impl Fn(&Drive) -> bool,
) -> Vec<&'a Drive> {
    let doubt = |drive: &Drive| (drive.role() == DriveRole::Draining, is_doubtful(drive));
    usable.sort_by_key(|drive| (doubt(drive), drive.errors_within(FLAKY_WINDOW)));
    let trusted = usable.partition_point(|drive| doubt(drive) == (false, false));
    drives.first_and_needed(usable, trusted, 0, drives.config().k())
}

/// The drives that a lane's next segment may use.
fn drives_for<'a>(
    drives: &'a Drives,
    lane: Lane,
    space: &Space,
) -> Result<Vec<&'a Drive>, NotOpened> {
    let mut usable = drives.eligible();
    let mut fewest = drives.config().min_write_shards();
    if lane == Lane::Deletes {
        usable = without_doubtful(drives, usable, |drive| {
            drive.errors_within(FLAKY_WINDOW) >= 2
        });
        fewest = drives.config().m() + 1;
    }
    let width_min = log_width_min(drives);
    let is_enough = |usable: &[&Drive]| {
        usable.len() >= fewest && drives.reach(usable.iter().copied()) >= width_min
    };
    if !is_enough(&usable) && drives.any_is_recovering() {
        return Err(NotOpened::DrivesRecover);
    } else if !is_enough(&usable) {
        let what = match usable.len() {
            count if count < fewest => {
                format!("a write needs {fewest} drives, and {count} can take one")
            }
            _ => "a write needs drives in more failure domains".into(),
        };
        return Err(NotOpened::TooFewDrives(drives.unavailable(&what)));
    }
    if lane.takes_puts() && !space.has_room_for_clients() {
        return Err(NotOpened::NoSpace);
    } else if space.free <= space.checkpoint_reserve {
        // A drive that has lost zones must not stop the work that would win it some back.
        let has_room = |drive: &&Drive| drive.free().count() > space.checkpoint_reserve;
        usable.retain(has_room);
        if !is_enough(&usable) {
            // Then even a slow or draining drive is better than none.
            let writable = drives.iter().filter(|drive| drive.takes_segments());
            usable = writable.filter(has_room).collect();
        }
    }
    if is_enough(&usable) {
        Ok(usable)
    } else {
        Err(NotOpened::NoSpace)
    }
}

/// The members of a segment on the candidates.
fn width_among(drives: &Drives, candidates: &[Candidate]) -> usize {
    drives.width_on(
        candidates
            .iter()
            .filter_map(|offer| drives.get(offer.drive)),
    )
}

/// Whether the index has grown into the reserves since one of the `open` segments was opened.
pub fn has_outgrown_reserve(segments: &Segments, open: &[SegmentId], space: &Space) -> bool {
    let mut open = open.iter().filter_map(|&id| segments.get_open(id));
    space.free < space.client_floor() && open.any(|open| open.reserve < space.coming_reserve)
}

/// Whether a segment has a member on a slow drive that new segments go around.
pub fn has_avoided_member(drives: &Drives, segment: &Segment) -> bool {
    avoids_any(drives, segment.layout().places())
}

/// Whether one of the zones lies on such a drive.
pub fn avoids_any(drives: &Drives, places: impl Iterator<Item = ZoneAddress>) -> bool {
    let is_eligible = |drive: &Drive| {
        drives
            .eligible()
            .iter()
            .any(|other| other.id() == drive.id())
    };
    let mut holders = places.filter_map(|place| drives.get(place.drive));
    holders.any(|drive| drive.is_slow() && !is_eligible(drive))
}

/// The open segments that are worse than a new one would be: narrower, beyond the domain
/// limit, or on a drive that new ones go around.
pub fn unfit_open_segments(drives: &Drives, segments: &Segments, space: &Space) -> Vec<SegmentId> {
    let eligible = drives.eligible();
    let width = drives.width_on(eligible.iter().copied());
    // Without room for a better segment, the cleaner would copy the same bytes for ever.
    let has_room = space.free > space.checkpoint_reserve;
    segments.open_where(|open| {
        let segment = segments.get(open.id()).expect("an open segment");
        let is_unfit = (open.lane() != Lane::Deletes
            && open.writer().zones.len()
                < width.min(open.lane().width_max(drives.config().target())))
            || segment.crowding(drives) > 0
            || !open
                .drives()
                .all(|id| eligible.iter().any(|drive| drive.id() == id));
        open.is_accepting() && (has_room || open.lane().is_log()) && is_unfit
    })
}

impl Placer {
    /// Opens a segment with m parity shards, and as many data shards as the drives allow. It
    /// prefers the drives of a `group`.
    pub fn open_for(
        &mut self,
        drives: &mut Drives,
        segments: &mut Segments,
        lane: Lane,
        group: Option<&Group>,
        space: &Space,
    ) -> Result<SegmentId, NotOpened> {
        let usable = drives_for(drives, lane, space)?;
        let width = drives
            .width_on(usable.iter().copied())
            .min(lane.width_max(drives.config().target()));
        let is_rival = |other: Lane| other.is_log() == lane.is_log();
        let open = segments.open_per_drive(is_rival);
        // A narrow segment takes little, so its drives count as idle.
        let busy = segments.open_per_drive(|other| is_rival(other) && !other.is_narrow());
        let offers = usable.into_iter().filter_map(|drive| {
            let open_segments = busy.get(&drive.id()).copied().unwrap_or(0);
            let mut offer = candidate(drive, lane.is_log(), open_segments)?;
            offer.may_overlap = group.is_some_and(|group| group.drives.contains(&drive.id()));
            Some(offer)
        });
        let mut offers: Vec<_> = offers.collect();
        if width_among(drives, &offers) < width
            || (lane.is_log() && !self.lists.may_open_log(drives, width))
        {
            return Err(NotOpened::Unlisted);
        }
        offers.retain(|offer| {
            drives
                .get(offer.drive)
                .is_some_and(|drive| has_slot(drive, lane, &open))
        });
        if width_among(drives, &offers) < width {
            return Err(NotOpened::NoSlot(
                segments.open_where(|open| open.is_accepting() && is_rival(open.lane()))[0],
            ));
        }
        let zones = self.choose_zones(drives, &offers, width, lane.takes_puts());
        let (kind, class) = match lane.is_log() {
            true => (Kind::Log, Class::Client),
            false => (Kind::Moved, Class::Background),
        };
        let writer = self.create_segment(drives, segments, &zones, kind, class, lane.lifetime());
        let id = writer.id();
        let mut segment = OpenSegment::new(drives.config(), lane, writer, space.coming_reserve);
        segment.turn = group.map_or(0, |group| group.turns.saturating_add(1));
        segments.add_open(segment);
        Ok(id)
    }

    /// Opens a segment for the checkpoint or for a part of a run. The caller adds a run's segment
    /// to the table once that is whole.
    pub fn open_for_index(
        &mut self,
        drives: &mut Drives,
        segments: &mut Segments,
        kind: Kind,
        class: Class,
    ) -> Option<SegmentWriter> {
        let candidates = |usable: Vec<&Drive>| {
            let offers = usable.iter().filter_map(|drive| candidate(drive, false, 0));
            offers.collect::<Vec<_>>()
        };
        let mut offers = candidates(without_doubtful(
            drives,
            drives.eligible(),
            Drive::has_fault,
        ));
        if width_among(drives, &offers) < drives.config().k() {
            offers = candidates(
                drives
                    .iter()
                    .filter(|drive| drive.takes_segments())
                    .collect(),
            );
        }
        if width_among(drives, &offers) <= drives.config().m() {
            return None;
        }
        let zones = self.choose_zones(drives, &offers, width_among(drives, &offers), false);
        Some(self.create_segment(drives, segments, &zones, kind, class, Lifetime::Short))
    }

    /// The zones of a segment with `count` members. Every new segment comes from here, so none
    /// breaks the domain limit.
    fn choose_zones(
        &mut self,
        drives: &Drives,
        candidates: &[Candidate],
        count: usize,
        ask_allocator: bool,
    ) -> Vec<ZoneAddress> {
        let mut request = ZoneRequest::default();
        request.count = count;
        request.candidates = candidates;
        request.seed = self.rng.random();
        request.domain_members_max = drives.domain_members_max();
        if ask_allocator {
            let zones = self.allocator.choose_zones(&request);
            let is_offered = |place: &ZoneAddress| {
                candidates.iter().any(|offer| {
                    offer.drive == place.drive && offer.offered_zones.contains(&place.zone)
                })
            };
            let ids: BTreeSet<_> = zones.iter().map(|place| place.drive).collect();
            let reach = drives.reach(ids.iter().filter_map(|&id| drives.get(id)));
            if zones.len() == count && reach == count && zones.iter().all(is_offered) {
                return zones;
            }
            self.events.count("allocator_overruled");
        }
        pick_zones(&request)
    }

    fn create_segment(
        &mut self,
        drives: &mut Drives,
        segments: &mut Segments,
        zones: &[ZoneAddress],
        kind: Kind,
        class: Class,
        lifetime: Lifetime,
    ) -> SegmentWriter {
        let places: Vec<_> = zones.iter().copied().map(Some).collect();
        let data_shards = match kind {
            Kind::Log | Kind::Moved => zones.len() - drives.config().m(),
            Kind::Checkpoint | Kind::Index => {
                drives
                    .index_code(zones.len(), drives.config().m())
                    .data_shards
            }
        };
        if zones.len() < drives.config().width() {
            self.events.count("segment_narrowed");
        }
        let drive = |place: &ZoneAddress| drives.get(place.drive).expect("it was offered");
        let capacity = zones
            .iter()
            .map(|place| drive(place).record().zone_bytes)
            .min()
            .unwrap_or(0);
        let open_zone = |place: &ZoneAddress| {
            Some(Arc::new(drive(place).queue()?.open_zone(place.zone, class)))
        };
        let writers = zones.iter().map(open_zone).collect();

        let header = Header {
            pool: drives.config().pool,
            segment: segments.new_id().0,
            nonce: self.rng.random(),
            offset: 0,
            watermark: 0,
            shard_bytes: 0,
            payload_bytes: 0,
            log_bytes: 0,
            kind,
            lifetime,
            data_shards,
            rotation: 0,
            members: places,
            crcs: Vec::new(),
        };
        let segment = Segment::new(Layout::of_header(&header), lifetime, 0);
        match kind {
            Kind::Log | Kind::Moved => segments.add(drives, segment),
            Kind::Checkpoint => segments.add_checkpoint_segment(drives, segment),
            Kind::Index => zones.iter().for_each(|&place| drives.take_zone(place)),
        }
        SegmentWriter {
            header,
            zones: writers,
            capacity,
        }
    }
}
