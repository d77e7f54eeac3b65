//! A recount of all that the pool keeps up to date step by step.

use std::collections::BTreeMap;

use super::members::Members;
use super::needs::Needs;
use super::state::Pool;
use crate::limits::SHARDS_MAX;

impl Pool {
    /// Panics if a running total differs from the segment table, or a zone has two uses.
    pub fn assert_invariants(&self) {
        let (mut needs, mut members) = (Needs::default(), BTreeMap::<_, Members>::new());
        let (mut narrowing, mut domain_margins) = (0, [0; SHARDS_MAX]);
        for (&id, segment) in &self.segments {
            needs.replace(id, None, segment.need);
            narrowing += self.narrowing_of(segment);
            if let Some(margin) = segment.domain_margin {
                domain_margins[usize::from(margin)] += 1;
            }
            if !self.is_sweeping() {
                let margins = [segment.need, self.need_of(segment)]
                    .map(|need| need.map(|need| (need.margin, need.is_crowded)));
                assert_eq!(margins[0], margins[1], "the need of {id:?} is out of date");
                assert_eq!(
                    segment.domain_margin,
                    self.domain_margin_of(segment),
                    "{id:?}"
                );
            }
            for place in segment.layout().places() {
                let members = members.entry(place.drive).or_default();
                assert!(
                    !members.segments().contains(id.0),
                    "{id:?} has two members on a drive"
                );
                assert!(
                    !members.zones().contains(place.zone),
                    "{place:?} holds two members"
                );
                members.insert(id, place.zone);
            }
        }
        self.needs.assert_equal(&needs);
        assert_eq!(
            (self.narrowing, self.domain_margins),
            (narrowing, domain_margins)
        );
        for drive in self.drives.iter() {
            let members = members.remove(&drive.id()).unwrap_or_default();
            assert_eq!(drive.members.segments(), members.segments());
            assert_eq!(drive.members.zones(), members.zones());
            let retired = self
                .retired
                .places()
                .filter(|place| place.drive == drive.id());
            for zone in retired.map(|place| place.zone).chain(members.zones()) {
                assert!(
                    !drive.free.contains(zone),
                    "zone {zone} of drive {} is free and in use",
                    drive.id()
                );
            }
        }
        for (id, open) in &self.open {
            assert_eq!(self.segments[id].length, open.end);
        }
        assert!(self.checkpoint_segments.is_disjoint(&self.changed));
    }
}
