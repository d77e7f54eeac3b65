//! Zones that have left the segment table and are not yet free.

use std::sync::Weak;

use zone_alloc::ZoneAddress;

use super::layout::Layout;
use crate::DriveId;
use crate::store::ids::CheckpointNumber;

struct RetiredZone {
    place: ZoneAddress,
    /// The first checkpoint that does not refer to the zone.
    checkpoint: CheckpointNumber,
    readers: Vec<Weak<Layout>>,
}

impl RetiredZone {
    fn is_pinned(&self) -> bool {
        self.readers.iter().any(|reader| reader.strong_count() > 0)
    }
}

/// The list stays short, because each checkpoint frees a bounded number of segments.
#[derive(Default)]
pub struct RetiredZones(Vec<RetiredZone>);

impl RetiredZones {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many zones wait for a checkpoint later than `durable`.
    pub fn awaiting_checkpoint(&self, durable: CheckpointNumber) -> u64 {
        self.0
            .iter()
            .filter(|zone| zone.checkpoint > durable)
            .count() as u64
    }

    pub fn is_pinned_on(&self, drive: DriveId) -> bool {
        self.0
            .iter()
            .any(|zone| zone.place.drive == drive && zone.is_pinned())
    }

    pub fn places(&self) -> impl Iterator<Item = ZoneAddress> {
        self.0.iter().map(|zone| zone.place)
    }

    /// The zones that no reader holds.
    pub fn unpinned(&self) -> impl Iterator<Item = ZoneAddress> {
        self.0
            .iter()
            .filter(|zone| !zone.is_pinned())
            .map(|zone| zone.place)
    }

    pub(super) fn add(
        &mut self,
        place: ZoneAddress,
        checkpoint: CheckpointNumber,
        readers: Vec<Weak<Layout>>,
    ) {
        self.0.push(RetiredZone {
            place,
            checkpoint,
            readers,
        });
    }

    /// Takes out the zones that the checkpoint `durable` calls free and no reader holds.
    pub(super) fn release(&mut self, durable: CheckpointNumber) -> Vec<ZoneAddress> {
        let is_ready = |zone: &mut RetiredZone| zone.checkpoint <= durable && !zone.is_pinned();
        self.0
            .extract_if(.., is_ready)
            .map(|zone| zone.place)
            .collect()
    }
}
