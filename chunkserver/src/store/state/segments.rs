//! The segment table: where each segment lies, how well it is protected, and when its zones
//! may be used again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use zone_alloc::ZoneAddress;

use super::State;
use super::holes::Holes;

use crate::format::{self, MemberRecord, Role, SegmentRecord};
use crate::store::shape::Shape;
use crate::{DriveId, Lifetime};

/// The valid length of a member that nothing is known against.
pub(in crate::store) const WHOLE: u64 = u64::MAX;

/// Where a segment lies. Holding one keeps its zones from being reset: a read past the write
/// pointer succeeds, so the drive would not tell us.
#[derive(Clone, Debug)]
pub(in crate::store) struct Layout {
    pub id: u64,
    pub nonce: u64,
    pub data_shards: usize,
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct Member {
    pub place: Option<ZoneAddress>,
    /// Where it was ended, or first found damaged. What follows may still be good, and since
    /// every block is verified it is read as a last resort.
    pub valid: u64,
}

pub(in crate::store) struct Segment {
    pub layout: Arc<Layout>,
    /// Earlier layouts, which readers may still hold.
    former: Vec<Weak<Layout>>,
    pub lifetime: Lifetime,
    pub is_checkpoint: bool,
    /// The end of its last stripe.
    pub length: u64,
    /// What cleaning it would write.
    pub live_bytes: u64,
    pub lost_chunks: u64,
    need: Option<Need>,
}

#[derive(Clone, Copy, PartialEq)]
struct Need {
    /// How many more members it can lose.
    margin: i8,
    bytes: u64,
}

/// A zone that has left the table, and is not yet free.
struct Limbo {
    place: ZoneAddress,
    /// The first checkpoint that does not refer to it.
    checkpoint: u64,
    readers: Vec<Weak<Layout>>,
}

impl Limbo {
    fn is_pinned(&self) -> bool {
        self.readers.iter().any(|reader| reader.strong_count() > 0)
    }
}

#[derive(Default)]
pub(in crate::store) struct SegmentTable {
    segments: BTreeMap<u64, Segment>,
    /// The last id given out.
    pub last_id: u64,
    /// Segments with a member to rebuild or move, least protected first.
    pub needy: BTreeSet<(i8, u64)>,
    /// Those of them that repair has not looked at since something changed.
    pub unexamined: BTreeSet<(i8, u64)>,
    pub needy_bytes: u64,
    /// Segments in which a stripe could not be decoded, and whose chunks are yet to be judged.
    pub suspect: BTreeSet<u64>,
    pub holes: Holes,
    /// Segments with a hole that no scrub has been through since. They may have more.
    pub unscrubbed: BTreeSet<u64>,
    /// How many are checkpoint segments.
    pub checkpoint_count: u64,
    limbo: Vec<Limbo>,
}

impl Segment {
    pub(in crate::store) fn new(layout: Layout, lifetime: Lifetime, length: u64) -> Self {
        Self {
            layout: Arc::new(layout),
            former: Vec::new(),
            lifetime,
            is_checkpoint: false,
            length,
            live_bytes: 0,
            lost_chunks: 0,
            need: None,
        }
    }

    /// `None` if the record does not fit the pool.
    pub(in crate::store) fn from_record(record: &SegmentRecord, shape: &Shape) -> Option<Self> {
        let data_shards = record.data_shards as usize;
        let members = record.members.iter().map(|member| Member {
            place: member.drive.map(|drive| ZoneAddress {
                drive,
                zone: member.zone,
            }),
            valid: member.valid.unwrap_or(WHOLE),
        });
        let layout = Layout {
            id: record.id,
            nonce: record.nonce,
            data_shards,
            members: members.collect(),
        };
        let fits =
            (1..=shape.k).contains(&data_shards) && layout.members.len() == data_shards + shape.m;
        fits.then(|| Self::new(layout, format::lifetime_of(record.lifetime), record.length))
    }

    pub(in crate::store) fn to_record(&self) -> SegmentRecord {
        self.layout.to_record(self.lifetime, self.length)
    }

    pub(in crate::store) fn edit(&mut self, edit: impl FnOnce(&mut [Member])) {
        let mut layout = Layout::clone(&self.layout);
        edit(&mut layout.members);
        let old = std::mem::replace(&mut self.layout, Arc::new(layout));
        self.former.push(Arc::downgrade(&old));
        drop(old);
        self.former.retain(|layout| layout.strong_count() > 0);
    }
}

impl Layout {
    pub(in crate::store) fn to_record(&self, lifetime: Lifetime, length: u64) -> SegmentRecord {
        let members = self.members.iter().map(|member| MemberRecord {
            drive: member.place.map(|place| place.drive),
            zone: member.place.map_or(0, |place| place.zone),
            valid: (member.valid != WHOLE).then_some(member.valid),
        });
        SegmentRecord {
            id: self.id,
            nonce: self.nonce,
            data_shards: self.data_shards as u32,
            lifetime: format::lifetime_code(lifetime).into(),
            length,
            members: members.collect(),
            scan_from: None,
            holes: None,
        }
    }

    pub(in crate::store) fn places(&self) -> impl Iterator<Item = ZoneAddress> {
        self.members.iter().filter_map(|member| member.place)
    }
}

impl SegmentTable {
    pub(in crate::store) fn get(&self, id: u64) -> Option<&Segment> {
        self.segments.get(&id)
    }

    pub(in crate::store) fn get_mut(&mut self, id: u64) -> Option<&mut Segment> {
        self.segments.get_mut(&id)
    }

    pub(in crate::store) fn len(&self) -> usize {
        self.segments.len()
    }

    pub(in crate::store) fn from(
        &self,
        first: u64,
    ) -> impl Iterator<Item = (u64, &Segment)> + Clone {
        self.segments
            .range(first..)
            .map(|(&id, segment)| (id, segment))
    }

    pub(in crate::store) fn iter(&self) -> impl Iterator<Item = (u64, &Segment)> + Clone {
        self.from(0)
    }

    pub(in crate::store) fn has_limbo(&self) -> bool {
        !self.limbo.is_empty()
    }

    /// Whether a zone waits for a checkpoint later than `durable`.
    pub(in crate::store) fn limbo_awaits_checkpoint(&self, durable: u64) -> bool {
        self.limbo.iter().any(|limbo| limbo.checkpoint > durable)
    }

    pub(in crate::store) fn is_pinned_on(&self, drive: DriveId) -> bool {
        self.limbo()
            .any(|(place, pinned)| pinned && place.drive == drive)
    }

    /// The zones in limbo, each with whether a reader holds it.
    pub(super) fn limbo(&self) -> impl Iterator<Item = (ZoneAddress, bool)> {
        self.limbo
            .iter()
            .map(|limbo| (limbo.place, limbo.is_pinned()))
    }

    fn set_need(&mut self, id: u64, need: Option<Need>) {
        let Some(segment) = self.segments.get_mut(&id) else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut segment.need, need) {
            self.needy.remove(&(old.margin, id));
            self.unexamined.remove(&(old.margin, id));
            self.needy_bytes -= old.bytes;
        }
        if let Some(new) = need {
            self.needy.insert((new.margin, id));
            self.unexamined.insert((new.margin, id));
            self.needy_bytes += new.bytes;
        }
    }
}

impl State {
    pub(in crate::store) fn add_segment(&mut self, segment: Segment) {
        let id = segment.layout.id;
        segment.layout.places().for_each(|place| self.occupy(place));
        self.segments.checkpoint_count += u64::from(segment.is_checkpoint);
        self.segments.segments.insert(id, segment);
        self.assess(id);
    }

    fn occupy(&mut self, place: ZoneAddress) {
        if let Some(drive) = self.drives.get_mut(&place.drive) {
            drive.free.remove(place.zone);
            drive.members += 1;
        }
    }

    /// Whether a member can be counted on for all of a segment of `length`.
    pub(in crate::store) fn is_sound(&self, member: &Member, length: u64) -> bool {
        let drive = member.place.and_then(|place| self.drives.get(&place.drive));
        member.valid >= length && drive.is_some_and(|drive| drive.is_present())
    }

    /// Works out again what a segment needs.
    pub(in crate::store) fn assess(&mut self, id: u64) {
        let Some(segment) = self.segments.get(id) else {
            return;
        };
        let (mut short, mut leaving) = (0, 0);
        for member in &segment.layout.members {
            let drive = member.place.and_then(|place| self.drives.get(&place.drive));
            if !self.is_sound(member, segment.length) {
                short += 1;
            } else if drive.is_some_and(|drive| drive.role() == Role::Draining) {
                leaving += 1;
            }
        }
        let need = Need {
            margin: self.shape.m as i8 - short,
            bytes: segment.length * (short + leaving) as u64,
        };
        let need = (short + leaving > 0).then_some(need);
        self.changed |= need.is_some();
        self.segments.set_need(id, need);
    }

    pub(in crate::store) fn assess_all(&mut self) {
        let ids: Vec<u64> = self.segments.segments.keys().copied().collect();
        ids.into_iter().for_each(|id| self.assess(id));
        self.changed = true;
    }

    /// Notes that a member, read through `layout`, is bad at `offset`.
    pub(in crate::store) fn note_damage(&mut self, layout: &Layout, member: usize, offset: u64) {
        let Some(segment) = self.segments.get_mut(layout.id) else {
            return;
        };
        let Member { place, valid } = segment.layout.members[member];
        if place != layout.members[member].place || offset >= valid.min(segment.length) {
            return;
        }
        segment.edit(|members| members[member].valid = offset);
        if let Some(place) = place
            && let Some(drive) = self.drives.get_mut(&place.drive)
        {
            tracing::warn!(drive = place.drive, path = ?drive.name, zone = place.zone, offset, "a shard is damaged");
            drive.damage_count += 1;
        }
        self.count("damage_found");
        self.close_and_flush(layout.id);
        self.assess(layout.id);
    }

    pub(in crate::store) fn note_suspect(&mut self, segment: u64) {
        self.changed |= self.segments.suspect.insert(segment);
    }

    /// Points a member at its rebuilt copy.
    pub(in crate::store) fn replace_member(&mut self, id: u64, member: usize, place: ZoneAddress) {
        self.keep_margin_until_checkpoint(id);
        let segment = self.segments.get_mut(id).expect("the caller found it");
        let old = segment.layout.members[member].place;
        segment.edit(|members| {
            members[member] = Member {
                place: Some(place),
                valid: WHOLE,
            }
        });
        let readers = segment.former.clone();
        if let Some(old) = old {
            self.vacate(old, self.checkpoints.started + 1, readers);
        }
        self.occupy(place);
        self.assess(id);
    }

    /// A crash would undo what is about to be mended, so `status` must not count on it yet.
    pub(in crate::store) fn keep_margin_until_checkpoint(&mut self, id: u64) {
        let of_members = self
            .segments
            .get(id)
            .and_then(|segment| Some(segment.need?.margin));
        let of_holes = (!self.segments.holes.of(id).is_empty()).then_some(0);
        if let Some(own) = of_members.into_iter().chain(of_holes).min() {
            let margin = self
                .checkpoints
                .unsaved_margin
                .map_or(own, |(margin, _)| margin.min(own));
            self.checkpoints.unsaved_margin = Some((margin, self.checkpoints.started + 1));
        }
    }

    /// Takes a segment out of the table. Its zones are free once `checkpoint` is durable.
    pub(in crate::store) fn retire(&mut self, id: u64, checkpoint: u64) {
        if checkpoint > self.checkpoints.durable {
            self.keep_margin_until_checkpoint(id);
        }
        self.segments.set_need(id, None);
        self.segments.holes.forget(id);
        self.segments.unscrubbed.remove(&id);
        let Some(mut segment) = self.segments.segments.remove(&id) else {
            return;
        };
        self.segments.checkpoint_count -= u64::from(segment.is_checkpoint);
        segment.former.push(Arc::downgrade(&segment.layout));
        for place in segment.layout.places() {
            self.vacate(place, checkpoint, segment.former.clone());
        }
    }

    fn vacate(&mut self, place: ZoneAddress, checkpoint: u64, readers: Vec<Weak<Layout>>) {
        if let Some(drive) = self.drives.get_mut(&place.drive) {
            drive.members -= 1;
            self.segments.limbo.push(Limbo {
                place,
                checkpoint,
                readers,
            });
        }
    }

    /// Frees the zones that a durable checkpoint calls free and no reader holds.
    pub(in crate::store) fn release_limbo(&mut self) {
        let durable = self.checkpoints.durable;
        let ready = |limbo: &mut Limbo| limbo.checkpoint <= durable && !limbo.is_pinned();
        let freed: Vec<_> = self.segments.limbo.extract_if(.., ready).collect();
        freed
            .into_iter()
            .for_each(|limbo| self.free_zone(limbo.place));
    }

    /// Frees a zone that no checkpoint refers to.
    pub(in crate::store) fn free_zone(&mut self, place: ZoneAddress) {
        let Some(drive) = self.drives.get_mut(&place.drive) else {
            return;
        };
        if drive
            .geometry
            .as_ref()
            .is_some_and(|geometry| geometry.usable.contains(place.zone))
        {
            drive.free.insert(place.zone);
            drive
                .queue
                .iter()
                .for_each(|queue| queue.discard(place.zone));
            self.count("zone_freed");
        }
        self.changed = true;
    }

    /// The segments that the next checkpoint will free.
    pub(in crate::store) fn dead_segments(&self) -> Vec<u64> {
        let held = self.held_segments();
        let dead = self.segments.iter().filter(|(id, segment)| {
            segment.live_bytes == 0 && !segment.is_checkpoint && !held.contains(id)
        });
        dead.map(|(id, _)| id).collect()
    }

    /// The segments that unfinished writes refer to, or may yet.
    pub(in crate::store) fn held_segments(&self) -> BTreeSet<u64> {
        let uploads = self.writers.values().flat_map(|writer| &writer.extents);
        let entries = self
            .log
            .pending
            .values()
            .flat_map(|pending| pending.entry.extents());
        let mut held: BTreeSet<u64> = uploads
            .chain(entries)
            .map(|extent| extent.segment)
            .collect();
        held.extend(self.tails.keys().chain(&self.cleaner.outputs));
        held
    }
}
