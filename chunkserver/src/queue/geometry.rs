//! A zone report, reduced to what the store needs.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use crate::device::{BLOCK_BYTES, Zone, ZoneState};

/// An extent numbers the blocks of a zone in 32 bits.
const ZONE_BYTES_MAX: u64 = u32::MAX as u64 * BLOCK_BYTES as u64;

/// A drive's zones as they were when it was last reported.
#[derive(Debug, Default)]
pub(crate) struct Geometry {
    pub zone_count: u32,
    /// What every root and usable zone holds.
    pub zone_bytes: u64,
    /// The first two sequential zones, or fewer if the drive has fewer.
    pub root_zones: Vec<u32>,
    /// The other sequential zones that are of full size and can be written.
    pub usable: RoaringBitmap,
    /// Zones that can never be written again.
    pub bad: RoaringBitmap,
    /// The bad zones that cannot even be read.
    pub offline: RoaringBitmap,
    /// Sequential zones that are not empty.
    pub written: RoaringBitmap,
    /// The write pointers of partly written zones.
    pub active: BTreeMap<u32, u64>,
}

impl Geometry {
    pub(crate) fn new(zones: impl IntoIterator<Item = impl Borrow<Zone>>) -> Self {
        let mut geometry = Self::default();
        let healthy = |zone: &Zone| !matches!(zone.state, ZoneState::Offline | ZoneState::ReadOnly);
        let mut is_sized = false;
        for (index, zone) in (0..).zip(zones) {
            let zone: &Zone = zone.borrow();
            geometry.zone_count += 1;
            if zone.state == ZoneState::Conventional {
                continue;
            }
            // The first healthy sequential zone sets the size for all.
            if !is_sized && healthy(zone) {
                is_sized = true;
                let capacity = zone.capacity;
                if capacity <= ZONE_BYTES_MAX && capacity.is_multiple_of(BLOCK_BYTES as u64) {
                    geometry.zone_bytes = capacity;
                }
            }
            if geometry.root_zones.len() < 2 {
                geometry.root_zones.push(index);
            } else if healthy(zone) && zone.capacity == geometry.zone_bytes {
                geometry.usable.insert(index);
            }
            if !healthy(zone) {
                geometry.bad.insert(index);
            }
            if zone.state == ZoneState::Offline {
                geometry.offline.insert(index);
            }
            if zone.state != ZoneState::Empty {
                geometry.written.insert(index);
            }
            if let ZoneState::Active { write_pointer } = zone.state {
                geometry.active.insert(index, write_pointer);
            }
        }
        // Nearly all zones are usable, so a few runs describe them.
        geometry.usable.optimize();
        geometry
    }

    /// How much of a zone can hold anything, by this report.
    pub(crate) fn written_bytes(&self, zone: u32) -> u64 {
        let whole = if self.written.contains(zone) {
            self.zone_bytes
        } else {
            0
        };
        self.active
            .get(&zone)
            .map_or(whole, |&pointer| whole.min(pointer))
    }
}
