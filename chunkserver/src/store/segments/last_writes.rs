//! The last stripes that each drive has flushed, by which an old copy of it is recognised.

use super::state::Segments;
use crate::format::LastStripe;
use crate::store::drives::Drive;
use crate::store::ids::SegmentId;

/// A root names more than one stripe, because a drive reorders its writes.
const STRIPES_MAX: usize = 3;

impl Segments {
    /// Where the members end that a drive has flushed most lately.
    pub fn last_writes(&self, drive: &Drive) -> Vec<LastStripe> {
        let last_stripe = |id: &SegmentId| {
            let segment = self.by_id.get(id)?;
            let mut members = segment.layout().members.iter();
            let (place, valid) = members.find_map(|member| {
                let place = member.place.filter(|place| place.drive == drive.id())?;
                Some((place, member.valid))
            })?;
            let durable = self
                .open
                .get(id)
                .map_or(segment.length, |open| open.durable);
            let end = valid.min(durable).min(segment.length);
            (end > 0).then_some(LastStripe {
                segment: id.0,
                zone: place.zone,
                end,
            })
        };
        let stripes = drive.last_flushed().iter().filter_map(last_stripe);
        stripes.take(STRIPES_MAX).collect()
    }
}
