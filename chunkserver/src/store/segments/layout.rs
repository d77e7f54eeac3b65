//! One segment: where its members lie, and how long it is.

use std::sync::{Arc, Weak};

use zone_alloc::ZoneAddress;

use super::needs::Need;
use crate::format::{self, Code, Header, MemberRecord, SegmentRecord};
use crate::limits::ZONES_MAX;
use crate::store::drives::{Drive, Drives, Fit, Tally};
use crate::store::ids::SegmentId;
use crate::{DriveId, Lifetime};

/// Marks a member with no known damage.
pub const UNDAMAGED: u64 = u64::MAX;

/// Where a segment lies. Holding one keeps its zones from being reset: a read past the write
/// pointer succeeds, so the drive would not tell us.
#[derive(Clone, Debug)]
pub struct Layout {
    pub id: SegmentId,
    pub nonce: u64,
    pub data_shards: usize,
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub place: Option<ZoneAddress>,
    /// Where the member was ended, or first found damaged. What follows may still be good, and
    /// since every block is verified it is read as a last resort.
    pub valid: u64,
}

pub struct Segment {
    layout: Arc<Layout>,
    /// Earlier layouts, which readers may still hold.
    former: Vec<Weak<Layout>>,
    lifetime: Lifetime,
    /// The end of its last stripe.
    pub(super) length: u64,
    pub(super) need: Option<Need>,
    /// How many whole domains it can lose, in a pool with labels.
    pub(super) domain_margin: Option<u8>,
    /// The segment is not rebuilt, because a drive that was given up holds what the others lack.
    pub(super) is_set_aside: bool,
}

impl Member {
    /// Whether the member can be counted on for all of a segment of `length`.
    pub fn is_sound(&self, drives: &Drives, length: u64) -> bool {
        self.valid >= length && drives.at(self.place).is_some_and(Drive::is_present)
    }
}

impl Layout {
    pub fn new(
        id: SegmentId,
        nonce: u64,
        data_shards: usize,
        places: &[Option<ZoneAddress>],
    ) -> Self {
        let members = places.iter().map(|&place| Member {
            place,
            valid: UNDAMAGED,
        });
        Self {
            id,
            nonce,
            data_shards,
            members: members.collect(),
        }
    }

    /// The layout that a segment had when the header was written.
    pub fn of_header(header: &Header) -> Self {
        Self::new(
            SegmentId(header.segment),
            header.nonce,
            header.data_shards,
            &header.members,
        )
    }

    pub fn code(&self) -> Code {
        Code {
            data_shards: self.data_shards,
            parity_shards: self.members.len().saturating_sub(self.data_shards),
        }
    }

    pub fn places(&self) -> impl Iterator<Item = ZoneAddress> {
        self.members.iter().filter_map(|member| member.place)
    }

    /// Whether too few members have a zone to decode it, as after a search without some drives.
    pub fn is_incomplete(&self) -> bool {
        self.places().count() < self.data_shards
    }

    /// By member, its drive.
    pub fn drives(&self) -> Vec<Option<DriveId>> {
        self.members
            .iter()
            .map(|member| Some(member.place?.drive))
            .collect()
    }

    /// Whether a layout from the drives is safe to use.
    pub fn is_sound(&self) -> bool {
        self.code().is_sound() && self.places().all(|place| (place.zone as usize) < ZONES_MAX)
    }
}

impl Segment {
    pub fn new(layout: Layout, lifetime: Lifetime, length: u64) -> Self {
        Self {
            layout: Arc::new(layout),
            former: Vec::new(),
            lifetime,
            length,
            need: None,
            domain_margin: None,
            is_set_aside: false,
        }
    }

    /// `None` if the record is not safe to use.
    pub fn from_record(record: &SegmentRecord) -> Option<Self> {
        let members = record.members.iter().map(|member| Member {
            place: member.drive.map(|drive| ZoneAddress {
                drive,
                zone: member.zone,
            }),
            valid: member.valid.unwrap_or(UNDAMAGED),
        });
        let layout = Layout {
            id: SegmentId(record.id),
            nonce: record.nonce,
            data_shards: record.data_shards as usize,
            members: members.collect(),
        };
        let lifetime = format::lifetime_of(record.lifetime);
        layout
            .is_sound()
            .then(|| Self::new(layout, lifetime, record.length))
    }

    pub fn to_record(&self) -> SegmentRecord {
        let members = self.layout.members.iter().map(|member| MemberRecord {
            drive: member.place.map(|place| place.drive),
            zone: member.place.map_or(0, |place| place.zone),
            valid: (member.valid != UNDAMAGED).then_some(member.valid),
        });
        SegmentRecord {
            id: self.layout.id.0,
            nonce: self.layout.nonce,
            data_shards: self.layout.data_shards as u32,
            lifetime: format::lifetime_code(self.lifetime).into(),
            length: self.length,
            members: members.collect(),
            scan_from: None,
            holes: None,
        }
    }

    pub fn id(&self) -> SegmentId {
        self.layout.id
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn lifetime(&self) -> Lifetime {
        self.lifetime
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// How many more members the segment can lose, if it has one to rebuild or move.
    pub fn needy_margin(&self) -> Option<i8> {
        self.need.map(|need| need.margin)
    }

    pub fn is_set_aside(&self) -> bool {
        self.is_set_aside
    }

    /// Whether it has more members in one domain than the limit allows.
    pub fn is_crowded(&self) -> bool {
        self.need.is_some_and(|need| need.is_crowded)
    }

    /// How many members have to move for the segment to keep the domain limit.
    pub fn crowding(&self, drives: &Drives) -> usize {
        if !drives.has_domain_limit() {
            return 0;
        }
        let places = self.layout.places();
        let tally: Tally = places.filter_map(|place| drives.get(place.drive)).collect();
        tally.capped(usize::MAX) - tally.capped(self.layout.code().parity_shards)
    }

    /// Judges drives for the member `index`, if the members lie on `places`.
    pub fn fit_for<'a>(
        &self,
        drives: &Drives,
        places: &'a [Option<DriveId>],
        index: usize,
    ) -> impl Fn(&Drive) -> Fit + use<'a> {
        drives.fit_for(places, index, self.length, self.layout.code().parity_shards)
    }

    /// How many whole domains the segment can lose. `None` in a pool without labels.
    pub(super) fn domain_margin_on(&self, drives: &Drives) -> Option<u8> {
        if !drives.has_labels() || self.is_set_aside {
            return None;
        }
        let members = self.layout.members.iter();
        let sound = members.filter(|member| member.is_sound(drives, self.length));
        let tally: Tally = sound.filter_map(|member| drives.at(member.place)).collect();
        let margin = tally.capped(usize::MAX) as isize - self.layout.data_shards as isize;
        Some(tally.losable(margin, usize::MAX) as u8)
    }

    /// The layouts through which a reader may be using the segment.
    pub(super) fn readers(&self, present_too: bool) -> Vec<Weak<Layout>> {
        let present = present_too.then(|| Arc::downgrade(&self.layout));
        self.former.iter().cloned().chain(present).collect()
    }

    /// Gives the segment a new layout. Readers keep the one that they have.
    pub(super) fn edit_member(&mut self, index: usize, edit: impl FnOnce(&mut Member)) {
        let mut layout = Layout::clone(&self.layout);
        edit(&mut layout.members[index]);
        let old = std::mem::replace(&mut self.layout, Arc::new(layout));
        self.former.retain(|layout| layout.strong_count() > 0);
        self.former
            .extend((Arc::strong_count(&old) > 1).then(|| Arc::downgrade(&old)));
    }
}
