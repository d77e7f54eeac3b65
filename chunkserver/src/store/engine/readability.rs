//! Whether the drives that are left can give every chunk that does not count as lost.

use super::state::Engine;
use crate::store::drives::Drive;
use crate::store::ids::SegmentId;
use crate::store::segments::{Member, Segment};

/// One call looks at this many segments that are beyond their parity. A pool that lacks a drive
/// and has more of them is taken to have unreadable data.
const EXAMINED_SEGMENTS_MAX: usize = 1024;

fn can_be_read(drive: &Drive) -> bool {
    drive.is_present() || drive.last_resort().is_some()
}

impl Engine {
    /// Whether a chunk that is not marked as lost needs drives that are missing or have failed.
    /// It goes by whole segments, so a small chunk may count although its own blocks are there.
    pub(super) fn has_unreadable_data(&self) -> bool {
        if !self.reports.index.unreadable.is_empty() {
            return true;
        } else if self.drives.iter().all(can_be_read) {
            return false;
        }
        if !self.drives.iter().any(can_be_read) {
            return true;
        }
        let needs = self.segments.needs().iter();
        let beyond_parity = needs.take_while(|need| need.margin < 0);
        // A segment that is set aside has no margin, but has holes until its chunks are dealt with.
        let with_holes = self.segments.holes().segments_around(SegmentId::default());
        let ids = beyond_parity.map(|need| need.segment).chain(with_holes);
        let mut segments = ids.filter_map(|id| self.segments.get(id));
        let mut examined = segments.by_ref().take(EXAMINED_SEGMENTS_MAX);
        examined.any(|segment| self.withholds_chunks(segment)) || segments.next().is_some()
    }

    fn withholds_chunks(&self, segment: &Segment) -> bool {
        let id = segment.id();
        if !self.index.has_chunks_not_lost_in(id) && !self.index.holds_pages(id) {
            return false;
        }
        let layout = segment.layout();
        let is_usable = |member: &&Member| {
            let drive = self.drives.at(member.place);
            member.valid >= segment.length() && drive.is_some_and(can_be_read)
        };
        if layout.members.iter().filter(is_usable).count() >= layout.data_shards {
            return false;
        }
        // The loss check marks each chunk that it cannot read, unless a drive may yet return.
        let holes = self.segments.holes();
        let is_checked = !holes.of(id).is_empty() && !holes.suspects().contains(&id);
        let mut drives = layout
            .places()
            .filter_map(|place| self.drives.get(place.drive));
        !is_checked || drives.any(Drive::may_return)
    }
}
