//! Opening segments: on which drives, within which reserves and zone limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use zone_alloc::{Candidate, ZoneAddress, ZoneRequest, pick_zones};

use super::drive::Drive;
use super::layout::{Layout, Segment};
use super::open_segment::{Lane, OpenSegment, SegmentWriter};
use super::overlap::Group;
use super::space::Space;
use super::state::Pool;
use crate::format::{Header, Kind, Role};
use crate::queue::Class;
use crate::store::ids::SegmentId;
use crate::{DriveId, Error, Lifetime};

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

type OpenCounts = BTreeMap<DriveId, usize>;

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
    candidate.domain.clone_from(&drive.record.domain);
    candidate.free_zones = drive.free.count();
    candidate.open_segments = open_segments;
    candidate.backlog_bytes = drive.backlog_bytes();
    candidate.offered_zones = if listed {
        drive.free.listed().take(OFFERED_ZONES).collect()
    } else {
        drive.free.aside().into_iter().collect()
    };
    (!candidate.offered_zones.is_empty()).then_some(candidate)
}

impl Pool {
    /// How many open segments of the lanes that pass a test each drive has.
    pub(super) fn open_per_drive(&self, test: impl Fn(Lane) -> bool) -> OpenCounts {
        let mut counts = BTreeMap::new();
        for open in self
            .open
            .values()
            .filter(|open| open.accepting && test(open.lane))
        {
            for place in open.writer.header.members.iter().flatten() {
                *counts.entry(place.drive).or_default() += 1;
            }
        }
        counts
    }

    /// Whether the index has grown into the reserves since one of these segments was opened.
    pub fn has_outgrown_reserve(&self, open: &[SegmentId], space: &Space) -> bool {
        space.free < space.client_floor()
            && open
                .iter()
                .any(|id| self.open[id].reserve < space.coming_reserve)
    }

    /// Leaves out draining drives and those that fail a test, while a segment can still have k
    /// members. It is for segments that hold little, and so lose little by narrowing.
    fn without_doubtful<'a>(
        &self,
        mut drives: Vec<&'a Drive>,
        is_doubtful: impl Fn(&Drive) -> bool,
    ) -> Vec<&'a Drive> {
        let doubt = |drive: &Drive| (drive.role() == Role::Draining, is_doubtful(drive));
        drives.sort_by_key(|drive| (doubt(drive), drive.errors_within(FLAKY_WINDOW)));
        let trusted = drives.partition_point(|drive| doubt(drive) == (false, false));
        self.drives
            .first_and_needed(drives, trusted, 0, self.config.k)
    }

    /// The drives that a lane's next segment may use.
    fn drives_for(&self, lane: Lane, space: &Space) -> Result<Vec<&Drive>, NotOpened> {
        let (mut drives, mut fewest) = (self.drives.eligible(), self.config.min_write_shards);
        if lane == Lane::Deletes {
            drives = self.without_doubtful(drives, |drive| drive.errors_within(FLAKY_WINDOW) >= 2);
            fewest = self.config.m + 1;
        }
        let width_min = self.log_width_min();
        let is_enough = |drives: &[&Drive]| {
            drives.len() >= fewest && self.drives.reach(drives.iter().copied()) >= width_min
        };
        if !is_enough(&drives) && self.drives.any_is_recovering() {
            return Err(NotOpened::DrivesRecover);
        } else if !is_enough(&drives) {
            let what = match drives.len() {
                count if count < fewest => {
                    format!("a write needs {fewest} drives, and {count} can take one")
                }
                _ => "a write needs drives in more failure domains".into(),
            };
            return Err(NotOpened::TooFewDrives(self.drives.unavailable(&what)));
        }
        if matches!(lane, Lane::Client(_)) && !space.has_room_for_clients() {
            return Err(NotOpened::NoSpace);
        } else if space.free <= space.checkpoint_reserve {
            // A drive that has lost zones must not stop the work that would win it some back.
            let has_room = |drive: &&Drive| drive.free.count() > space.checkpoint_reserve;
            drives.retain(has_room);
            if !is_enough(&drives) {
                // Then even a slow or draining drive is better than none.
                let writable = self.drives.iter().filter(|drive| drive.takes_segments());
                drives = writable.filter(has_room).collect();
            }
        }
        if is_enough(&drives) {
            Ok(drives)
        } else {
            Err(NotOpened::NoSpace)
        }
    }

    /// Opens a segment with m parity shards, and as many data shards as the drives allow. It
    /// prefers the drives of a `group`.
    pub fn open_for(
        &mut self,
        lane: Lane,
        group: Option<&Group>,
        space: &Space,
    ) -> Result<SegmentId, NotOpened> {
        let drives = self.drives_for(lane, space)?;
        let width = self.drives.width_on(drives.iter().copied());
        let is_rival = |other: Lane| other.is_log() == lane.is_log();
        let open = self.open_per_drive(is_rival);
        let offers = drives.into_iter().filter_map(|drive| {
            let open_segments = open.get(&drive.id()).copied().unwrap_or(0);
            let mut offer = candidate(drive, lane.is_log(), open_segments)?;
            offer.may_overlap = group.is_some_and(|group| group.drives.contains(&drive.id()));
            Some(offer)
        });
        let mut offers: Vec<_> = offers.collect();
        if self.width_among(&offers) < width || (lane.is_log() && !self.may_open_log(width)) {
            return Err(NotOpened::Unlisted);
        }
        offers.retain(|offer| has_slot(&self.drives.by_id[&offer.drive], lane, &open));
        if self.width_among(&offers) < width {
            return Err(NotOpened::NoSlot(
                self.open_where(|open| open.accepting && is_rival(open.lane))[0],
            ));
        }
        let zones = self.choose_zones(&offers, matches!(lane, Lane::Client(_)));
        let kind = if lane.is_log() {
            Kind::Log
        } else {
            Kind::Moved
        };
        let writer = self.create_segment(&zones, kind, lane.lifetime());
        let (id, shards_min) = (
            writer.id(),
            self.config.min_write_shards - (self.config.k - writer.header.data_shards),
        );
        let mut segment = OpenSegment::new(lane, writer, shards_min, space.coming_reserve);
        segment.turn = group.map_or(0, |group| group.turns.saturating_add(1));
        self.open.insert(id, segment);
        Ok(id)
    }

    /// The members of a segment on the candidates.
    fn width_among(&self, candidates: &[Candidate]) -> usize {
        let drives = candidates
            .iter()
            .map(|offer| &self.drives.by_id[&offer.drive]);
        self.drives.width_on(drives)
    }

    /// Whether a segment has a member on a slow drive that new segments go around.
    pub fn has_avoided_member(&self, id: SegmentId) -> bool {
        let eligible = self.drives.eligible();
        let members = self
            .segment(id)
            .into_iter()
            .flat_map(|segment| &segment.layout().members);
        members
            .filter_map(|member| self.drives.get(member.place?.drive))
            .any(|drive| drive.slow && eligible.iter().all(|other| other.id() != drive.id()))
    }

    pub fn open_checkpoint_segment(&mut self) -> Option<SegmentWriter> {
        let candidates = |drives: Vec<&Drive>| {
            let offers = drives.iter().filter_map(|drive| candidate(drive, false, 0));
            offers.collect::<Vec<_>>()
        };
        let mut offers = candidates(
            self.without_doubtful(self.drives.eligible(), |drive| drive.fault.is_some()),
        );
        if self.width_among(&offers) < self.config.k {
            offers = candidates(
                self.drives
                    .iter()
                    .filter(|drive| drive.takes_segments())
                    .collect(),
            );
        }
        if self.width_among(&offers) <= self.config.m {
            return None;
        }
        let zones = self.choose_zones(&offers, false);
        Some(self.create_segment(&zones, Kind::Checkpoint, Lifetime::Short))
    }

    /// The zones of the widest segment that the candidates allow. Every new segment comes from
    /// here, so none breaks the domain limit.
    fn choose_zones(&mut self, candidates: &[Candidate], ask_allocator: bool) -> Vec<ZoneAddress> {
        let (mut request, count) = (ZoneRequest::default(), self.width_among(candidates));
        (request.count, request.candidates, request.seed) = (count, candidates, self.rng.random());
        request.domain_members_max = self.drives.domain_members_max();
        if ask_allocator {
            let zones = self.allocator.choose_zones(&request);
            let is_offered = |place: &ZoneAddress| {
                candidates.iter().any(|offer| {
                    offer.drive == place.drive && offer.offered_zones.contains(&place.zone)
                })
            };
            let ids: BTreeSet<_> = zones.iter().map(|place| place.drive).collect();
            let reach = self
                .drives
                .reach(ids.iter().filter_map(|&id| self.drives.get(id)));
            if zones.len() == count && reach == count && zones.iter().all(is_offered) {
                return zones;
            }
            self.events.count("allocator_overruled");
        }
        pick_zones(&request)
    }

    fn create_segment(
        &mut self,
        zones: &[ZoneAddress],
        kind: Kind,
        lifetime: Lifetime,
    ) -> SegmentWriter {
        let places: Vec<_> = zones.iter().copied().map(Some).collect();
        let data_shards = zones.len() - self.config.m;
        if data_shards < self.config.k {
            self.events.count("segment_narrowed");
        }
        let class = match kind {
            Kind::Log => Class::Client,
            Kind::Moved => Class::Background,
            Kind::Checkpoint => Class::Urgent,
        };
        let drive = |place: &ZoneAddress| &self.drives.by_id[&place.drive];
        let capacity = zones
            .iter()
            .map(|place| drive(place).record.zone_bytes)
            .min()
            .unwrap_or(0);
        let open_zone = |place: &ZoneAddress| {
            Some(Arc::new(drive(place).queue()?.open_zone(place.zone, class)))
        };
        let zones = places
            .iter()
            .map(|place| place.as_ref().and_then(open_zone))
            .collect();

        self.last_id = self.last_id.next();
        let header = Header {
            pool: self.config.pool,
            segment: self.last_id.0,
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
        if kind == Kind::Checkpoint {
            self.add_checkpoint_segment(segment);
        } else {
            self.add_segment(segment);
        }
        SegmentWriter {
            header,
            zones,
            capacity,
        }
    }
}
