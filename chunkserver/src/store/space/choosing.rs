//! Describing the open segments and the drives' load to the allocator, which chooses among them.

use zone_alloc::{Allocator, Fill, Placement, SegmentRequest};

use super::capacity::Space;
use super::opening::has_slot;
use super::overlap::Group;
use super::placer::Placer;
use crate::store::drives::{Drive, Drives};
use crate::store::ids::SegmentId;
use crate::store::segments::{Lane, OpenSegment, Segments};

/// The segment that an unfinished upload last wrote to.
pub struct LastWrite {
    pub segment: SegmentId,
    /// A long run of the upload has been written before its end, to free its memory.
    pub is_spilled: bool,
}

/// A client that has bytes to place.
pub struct Writer {
    /// The segment that it last wrote to.
    pub previous: Option<SegmentId>,
    /// Its bytes share a stripe with those of other writers.
    pub is_small: bool,
}

/// Where a writer's next bytes go.
pub enum Choice {
    Open(SegmentId),
    /// To a new segment, on the drives of a group if it is to overlap.
    New(Option<Group>),
}

/// A segment whose drives have these backlogs.
fn with_backlogs(backlogs: impl Iterator<Item = u64>) -> zone_alloc::OpenSegment {
    let mut segment = zone_alloc::OpenSegment::default();
    let mut sum = 0;
    let mut count = 0;
    for bytes in backlogs {
        segment.backlog_bytes = segment.backlog_bytes.max(bytes);
        sum += bytes;
        count += 1;
    }
    segment.mean_backlog_bytes = sum / count.max(1);
    segment
}

fn describe(open: &OpenSegment) -> zone_alloc::OpenSegment {
    let zones = || open.writer().live_zones();
    let mut segment = with_backlogs(zones().map(|zone| zone.queue().backlog_bytes()));
    let seeking = zones().filter(|zone| open.end() > 0 && zone.needs_seek());
    segment.seeking_share = seeking.count() as f64 / open.writer().zones.len() as f64;
    segment.unwritten_bytes = open.unwritten_bytes();
    segment.gathered_bytes = open.gathered_bytes() as u64;
    segment
}

impl Placer {
    /// Asks the allocator which of a client lane's `open` segments takes a writer's next bytes, or
    /// whether a new one does.
    pub fn choose_segment(
        &mut self,
        drives: &Drives,
        segments: &Segments,
        open: &[SegmentId],
        writer: Writer,
        uploads: impl Iterator<Item = LastWrite>,
        space: &Space,
    ) -> Choice {
        let get = |id| segments.get_open(id).expect("an open segment");
        let mut offers: Vec<_> = open.iter().map(|&id| describe(get(id))).collect();
        let index_of = |id: SegmentId| open.binary_search(&id).ok();
        for upload in uploads {
            if let Some(index) = index_of(upload.segment) {
                let is_kept = upload.is_spilled && get(upload.segment).is_rotational();
                offers[index].writers += 1;
                offers[index].spilled_writers += usize::from(is_kept);
            }
        }
        let mut request = SegmentRequest::default();
        request.segments = &offers;
        request.previous = writer.previous.and_then(index_of);
        request.small = writer.is_small;
        request.busy_share = self.busy_share.of(drives);
        let group = self.describe_room(drives, segments, get(open[0]).lane(), space, &mut request);
        let mut placement = self.allocator.choose_segment(&request);
        let is_allowed = match placement {
            Placement::Segment(index) => index < open.len(),
            Placement::NewSegment => request.can_open,
            Placement::Overlap => request.can_overlap,
            _ => false,
        };
        if !is_allowed {
            self.events.count("allocator_overruled");
            placement = Fill::default().choose_segment(&request);
        }
        match placement {
            Placement::Segment(index) => Choice::Open(open[index]),
            Placement::Overlap => Choice::New(Some(group)),
            _ => Choice::New(None),
        }
    }

    /// Says whether a client lane may open another segment, and what it would meet. Returns
    /// the group in which it would overlap.
    fn describe_room(
        &self,
        drives: &Drives,
        segments: &Segments,
        lane: Lane,
        space: &Space,
        request: &mut SegmentRequest<'_>,
    ) -> Group {
        let eligible = drives.eligible();
        let width = drives.width_on(eligible.iter().copied());
        let open = segments.open_per_drive(Lane::is_log);
        let own = segments.open_per_drive(|other| other == lane);
        let is_ready =
            |drive: &&Drive| has_slot(drive, lane, &open) && drive.free().listed().next().is_some();
        let ready: Vec<_> = eligible.iter().copied().filter(is_ready).collect();
        // Space in open segments cannot be cleaned. So only a pool with plenty opens more
        // segments than fit side by side.
        let is_needed = request.segments.len() < eligible.len() / drives.config().width();
        let has_room = if is_needed {
            space.free > space.client_floor() + 1
        } else {
            space.has_plenty(segments.open().len())
        };
        request.can_open = eligible.len() >= drives.config().min_write_shards()
            && drives.reach(ready.iter().copied()) >= width
            && self.lists.may_open_log(drives, width)
            && has_room;
        let idle = ready.iter().filter(|drive| !own.contains_key(&drive.id()));
        request.drives_idle = drives.reach(idle.copied()) >= width;
        request.segments_per_drive =
            own.values().sum::<usize>() as f64 / eligible.len().max(1) as f64;

        let group = Group::of(drives, segments, lane);
        let is_outside = |drive: &Drive| !group.drives.contains(&drive.id());
        let busy = segments.open_per_drive(|other| other.is_log() && !other.is_narrow());
        let load = |drive: &&Drive| {
            let is_open = busy.contains_key(&drive.id());
            let comes_last = !request.drives_idle && is_outside(drive);
            (is_open, comes_last, drive.backlog_bytes(), drive.domain())
        };
        let mut loads: Vec<_> = ready.iter().map(load).collect();
        loads.sort_unstable();
        // Members are spread evenly over the failure domains, so each domain's first goes first.
        let mut taken = vec![0; drives.domain_count()];
        let in_turn = |(_, comes_last, backlog, domain): (bool, bool, u64, usize)| {
            taken[domain] += 1;
            (taken[domain], comes_last, backlog)
        };
        let mut members: Vec<_> = loads.into_iter().map(in_turn).collect();
        members.sort_by_key(|&(turn, ..)| turn);
        members.truncate(width);
        request.can_overlap = request.can_open
            && !request.drives_idle
            && group.has_room
            && members.iter().all(|&(_, comes_last, _)| !comes_last);
        request.new_segment = with_backlogs(members.into_iter().map(|(.., backlog)| backlog));
        group
    }
}
