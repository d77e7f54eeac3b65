//! A recount of all that the segment table keeps up to date step by step.

use std::collections::BTreeMap;

use super::needs::Needs;
use super::state::Segments;
use crate::limits::SHARDS_MAX;
use crate::store::drives::{Drives, Members};

impl Segments {
    /// Panics if a running total differs from the segment table, or a zone has two uses.
    pub fn assert_invariants(&self, drives: &Drives) {
        let mut needs = Needs::default();
        let mut members = BTreeMap::<_, Members>::new();
        let mut domain_margins = [0; SHARDS_MAX];
        for (&id, segment) in &self.by_id {
            needs.replace(id, None, segment.need);
            let is_counted = self.codes.has(id, segment.layout().code());
            assert!(
                is_counted || segment.is_set_aside,
                "the code of {id:?} is not counted"
            );
            if let Some(margin) = segment.domain_margin {
                domain_margins[usize::from(margin)] += 1;
            }
            if !self.is_sweeping(drives) {
                let margins = [segment.need, self.need_of(drives, segment)]
                    .map(|need| need.map(|need| (need.margin, need.is_crowded)));
                assert_eq!(margins[0], margins[1], "the need of {id:?} is out of date");
                assert_eq!(
                    segment.domain_margin,
                    segment.domain_margin_on(drives),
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
        assert_eq!(self.domain_margins, domain_margins);
        for drive in drives.iter() {
            let members = members.remove(&drive.id()).unwrap_or_default();
            assert_eq!(drive.members().segments(), members.segments());
            assert_eq!(drive.members().zones(), members.zones());
            let retired = self
                .retired
                .places()
                .filter(|place| place.drive == drive.id());
            for zone in retired.map(|place| place.zone).chain(members.zones()) {
                assert!(
                    !drive.free().contains(zone),
                    "zone {zone} of drive {} is free and in use",
                    drive.id()
                );
            }
        }
        for (id, open) in &self.open {
            assert_eq!(self.by_id[id].length, open.end);
        }
        assert!(self.checkpoint_segments.is_disjoint(&self.changed));
    }
}
