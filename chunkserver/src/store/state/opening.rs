//! Opening a segment: which drives, within which reserves and zone limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use zone_alloc::{Candidate, ZoneAddress, ZoneRequest, pick_zones};

use super::tail::Gathered;
use super::{Blocked, Drive, Lane, Layout, Member, Segment, State, Tail, WHOLE};
use crate::format::{Header, Kind, Role};
use crate::queue::{Class, ZoneWriter};
use crate::{DriveId, ErrorKind, Lifetime};

/// The open-zone limit of a drive that states none.
const ACTIVE_ZONES_DEFAULT: usize = 128;
/// A root, a checkpoint and a repair each keep one of every drive's active slots.
const SLOTS_WITHHELD: usize = 3;
/// A drive that has failed writes within this time is likely to fail the next.
const FLAKY_WINDOW: Duration = Duration::from_secs(10);
/// How many zones of a drive an allocator chooses from.
const OFFERED_ZONES: usize = 16;

/// A segment that has just been added to the table.
pub(in crate::store) struct Opened {
    /// What all its stripes' headers say.
    pub header: Header,
    pub writers: Vec<Option<Arc<ZoneWriter>>>,
    pub capacity: u64,
}

impl Drive {
    /// How many segments clients, and the cleaner, may keep open on it.
    pub(in crate::store) fn slots(&self) -> (usize, usize) {
        let limit = self
            .queue
            .as_ref()
            .and_then(|queue| queue.info().active_zones_max);
        let slots = limit.map_or(ACTIVE_ZONES_DEFAULT, |limit| {
            ACTIVE_ZONES_DEFAULT.min(limit as usize)
        });
        let cleaner = if slots >= SLOTS_WITHHELD + 6 { 3 } else { 1 };
        (
            slots.saturating_sub(SLOTS_WITHHELD + cleaner).max(1),
            cleaner,
        )
    }

    fn has_slot(&self, lane: Lane, open: &BTreeMap<DriveId, usize>) -> bool {
        let (clients, cleaner) = self.slots();
        open.get(&self.record.id).copied().unwrap_or(0)
            < if lane.is_log() { clients } else { cleaner }
    }

    pub(in crate::store) fn candidate(
        &self,
        listed: bool,
        open_segments: usize,
    ) -> Option<Candidate> {
        let mut candidate = Candidate::default();
        candidate.drive = self.record.id;
        candidate.domain.clone_from(&self.record.domain);
        candidate.free_zones = self.free.count();
        candidate.open_segments = open_segments;
        candidate.offered_zones = if listed {
            self.free.listed().take(OFFERED_ZONES).collect()
        } else {
            self.free.aside().into_iter().collect()
        };
        (!candidate.offered_zones.is_empty()).then_some(candidate)
    }
}

impl State {
    /// How many open segments of the lanes that pass a test each drive has.
    fn open_per_drive(&self, test: impl Fn(Lane) -> bool) -> BTreeMap<DriveId, usize> {
        let mut open = BTreeMap::new();
        for tail in self
            .tails
            .values()
            .filter(|tail| tail.accepting && test(tail.lane))
        {
            for place in tail.header.members.iter().flatten() {
                *open.entry(place.drive).or_default() += 1;
            }
        }
        open
    }

    /// Whether a client lane that has a segment may open another, and could do so on idle drives.
    pub(super) fn room_for_another(&self, lane: Lane) -> (bool, bool) {
        let drives = self.eligible_drives();
        let width = self.shape.width().min(drives.len());
        let (open, own) = (
            self.open_per_drive(Lane::is_log),
            self.open_per_drive(|other| other == lane),
        );
        let ready = drives
            .iter()
            .filter(|drive| drive.has_slot(lane, &open) && drive.free.listed().next().is_some());
        // Space in open segments cannot be cleaned, so only a pool with plenty opens many.
        let can_open = ready.clone().count() >= width.max(self.shape.min_write_shards)
            && self.free_segments()
                > self.client_floor() + self.cleaner_reserve() + self.tails.len() as u64;
        (
            can_open,
            ready
                .filter(|drive| !own.contains_key(&drive.record.id))
                .count()
                >= width,
        )
    }

    /// Holds clients back if the index has grown into the reserves since their segments opened.
    pub(super) fn check_index_room(&self, open: &[u64]) -> Result<(), Blocked> {
        let reserve = self.coming_reserve();
        if open.iter().any(|id| self.tails[id].reserve < reserve)
            && self.free_segments() < self.client_floor()
        {
            return Err(Blocked::Space);
        }
        Ok(())
    }

    /// Leaves out draining drives and those that fail a test, while k stay. It is for segments
    /// that narrow, and so lose nothing by it.
    fn without_doubtful<'a>(
        &self,
        mut drives: Vec<&'a Drive>,
        is_doubtful: impl Fn(&Drive) -> bool,
    ) -> Vec<&'a Drive> {
        let doubt = |drive: &Drive| (drive.role() == Role::Draining, is_doubtful(drive));
        drives.sort_by_key(|drive| (doubt(drive), drive.watch.errors_within(FLAKY_WINDOW)));
        let trusted = drives.partition_point(|drive| doubt(drive) == (false, false));
        drives.truncate(trusted.max(self.shape.k));
        drives
    }

    /// The drives that a lane's next segment may use, and how many of them it takes.
    fn drives_for(&self, lane: Lane) -> Result<(Vec<&Drive>, usize), Blocked> {
        let mut drives = self.eligible_drives();
        if lane == Lane::Deletes {
            drives =
                self.without_doubtful(drives, |drive| drive.watch.errors_within(FLAKY_WINDOW) >= 2);
        }
        let fewest = if lane == Lane::Deletes {
            self.shape.m + 1
        } else {
            self.shape.min_write_shards
        };
        if drives.len() < fewest && self.drive_is_recovering() {
            return Err(Blocked::Soon);
        } else if drives.len() < fewest {
            let what = format!(
                "a write needs {fewest} drives, and {} can take one",
                drives.len()
            );
            return Err(self.drive_error(ErrorKind::Unavailable, &what).into());
        }
        let (free, reserve) = (self.free_segments(), self.checkpoint_reserve());
        if matches!(lane, Lane::Client(_)) && free <= self.client_floor() {
            return Err(Blocked::Space);
        } else if free <= reserve {
            // A drive that has lost zones must not stop the work that would win it some back.
            let has_room = |drive: &&Drive| drive.free.count() > reserve;
            drives.retain(has_room);
            if drives.len() < fewest {
                // Then even a slow or draining drive is better than none.
                let all = self
                    .drives
                    .values()
                    .filter(|drive| drive.writable && !drive.leaving);
                drives = all.filter(has_room).collect();
            }
        }
        let count = drives.len().min(self.shape.width());
        if count < fewest {
            Err(Blocked::Space)
        } else {
            Ok((drives, count))
        }
    }

    pub(super) fn open_segment(&mut self, lane: Lane) -> Result<u64, Blocked> {
        self.observe_drives();
        let (candidates, count) = loop {
            let (drives, count) = self.drives_for(lane)?;
            let rivals = |other: Lane| other.is_log() == lane.is_log();
            let open = self.open_per_drive(rivals);
            let offers = drives.iter().filter_map(|drive| {
                let candidate = drive.candidate(
                    lane.is_log(),
                    open.get(&drive.record.id).copied().unwrap_or(0),
                );
                candidate.map(|candidate| (drive.has_slot(lane, &open), candidate))
            });
            let (ready, at_limit): (Vec<_>, Vec<_>) = offers.partition(|&(has_slot, _)| has_slot);
            if ready.len() >= count {
                break (
                    ready
                        .into_iter()
                        .map(|(_, candidate)| candidate)
                        .collect::<Vec<_>>(),
                    count,
                );
            } else if ready.len() + at_limit.len() < count {
                self.want_checkpoint();
                return Err(Blocked::Soon);
            }
            self.count("segment_closed_for_slot");
            self.close_tail(self.tails_where(|tail| tail.accepting && rivals(tail.lane))[0]);
        };
        let narrows = lane == Lane::Deletes && count < self.shape.width();
        let data_shards = if narrows {
            count - self.shape.m
        } else {
            self.shape.k
        };
        let zones = self.choose_zones(&candidates, count, matches!(lane, Lane::Client(_)));
        let (kind, class) = if lane.is_log() {
            (Kind::Log, Class::Client)
        } else {
            (Kind::Moved, Class::Background)
        };
        let Opened {
            header,
            writers,
            capacity,
        } = self.create_segment(&zones, data_shards, kind, lane.lifetime(), class);
        let id = header.segment;
        let tail = Tail {
            lane,
            capacity,
            header,
            accepting: true,
            ended_at: vec![0; writers.len()],
            shards_min: self.shape.min_write_shards - (self.shape.k - data_shards),
            writers,
            end: 0,
            durable: 0,
            wanted: 0,
            unwritten: Arc::default(),
            last_writer: 0,
            reserve: self.coming_reserve(),
            gathered: Gathered::default(),
        };
        self.tails.insert(id, tail);
        self.checkpoint_if_due();
        self.checkpoint_if_list_runs_out();
        Ok(id)
    }

    /// Opens a segment of a checkpoint, narrowed so that it keeps m parity shards.
    pub(in crate::store) fn open_checkpoint_segment(&mut self) -> Option<Opened> {
        self.observe_drives();
        let candidates = |drives: Vec<&Drive>| {
            drives
                .iter()
                .filter_map(|drive| drive.candidate(false, 0))
                .collect::<Vec<_>>()
        };
        let mut drives = candidates(
            self.without_doubtful(self.eligible_drives(), |drive| drive.fault.is_some()),
        );
        if drives.len() < self.shape.k {
            drives = candidates(
                self.drives
                    .values()
                    .filter(|drive| drive.writable && !drive.leaving)
                    .collect(),
            );
        }
        let count = drives.len().min(self.shape.width());
        let data_shards = count
            .checked_sub(self.shape.m)
            .filter(|&shards| shards > 0)?;
        let zones = self.choose_zones(&drives, count, false);
        Some(self.create_segment(
            &zones,
            data_shards,
            Kind::Checkpoint,
            Lifetime::Short,
            Class::Urgent,
        ))
    }

    pub(in crate::store) fn choose_zones(
        &mut self,
        candidates: &[Candidate],
        count: usize,
        ask_allocator: bool,
    ) -> Vec<ZoneAddress> {
        let mut request = ZoneRequest::default();
        (request.count, request.candidates, request.seed) = (count, candidates, self.rng.random());
        if ask_allocator {
            let zones = self.allocator.choose_zones(&request);
            let is_offered = |place: &ZoneAddress| {
                candidates.iter().any(|offer| {
                    offer.drive == place.drive && offer.offered_zones.contains(&place.zone)
                })
            };
            let drives: BTreeSet<_> = zones.iter().map(|place| place.drive).collect();
            if zones.len() == count && drives.len() == count && zones.iter().all(is_offered) {
                return zones;
            }
            self.count("allocator_overruled");
        }
        pick_zones(&request)
    }

    fn create_segment(
        &mut self,
        zones: &[ZoneAddress],
        data_shards: usize,
        kind: Kind,
        lifetime: Lifetime,
        class: Class,
    ) -> Opened {
        let mut places: Vec<_> = zones.iter().copied().map(Some).collect();
        places.resize(data_shards + self.shape.m, None);
        if data_shards < self.shape.k {
            self.count("segment_narrowed");
        } else if zones.len() < places.len() {
            self.count("segment_opened_short");
        }
        let drive = |place: &ZoneAddress| &self.drives[&place.drive];
        let capacity = zones
            .iter()
            .map(|place| drive(place).record.zone_bytes)
            .min()
            .unwrap_or(0);
        let writer = |place: &ZoneAddress| {
            Some(Arc::new(
                drive(place).queue.as_ref()?.open_zone(place.zone, class),
            ))
        };
        let writers = places
            .iter()
            .map(|place| place.as_ref().and_then(writer))
            .collect();

        self.segments.last_id += 1;
        let (id, nonce) = (self.segments.last_id, self.rng.random());
        let members = places
            .iter()
            .map(|&place| Member {
                place,
                valid: WHOLE,
            })
            .collect();
        let mut segment = Segment::new(
            Layout {
                id,
                nonce,
                data_shards,
                members,
            },
            lifetime,
            0,
        );
        segment.is_checkpoint = kind == Kind::Checkpoint;
        self.add_segment(segment);
        self.changed = true;
        let header = Header {
            pool: self.shape.pool,
            segment: id,
            nonce,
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
        Opened {
            header,
            writers,
            capacity,
        }
    }
}
