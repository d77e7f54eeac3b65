//! What each zone of a drive is used for.

use std::sync::Arc;

use zone_alloc::FreeZones;

use super::state::Pool;
use crate::queue::{Geometry, Queue};
use crate::store::ids::SegmentId;
use crate::{DriveId, Result, ZoneUse};

/// A compact copy of one drive's zones, which is quick to take under the lock.
#[derive(Default)]
pub struct ZoneMap {
    geometry: Arc<Geometry>,
    free: FreeZones,
    live_percents: Vec<u8>,
    /// The open zones, and those of the checkpoint.
    others: Vec<(u32, ZoneUse)>,
}

impl ZoneMap {
    pub fn into_zones(self) -> Vec<ZoneUse> {
        let data = |zone: u32| {
            let live_percent = self.live_percents.get(zone as usize).copied().unwrap_or(0);
            (zone, ZoneUse::Data { live_percent })
        };
        let roots = self
            .geometry
            .root_zones
            .iter()
            .map(|&zone| (zone, ZoneUse::Root));
        let usable = self.geometry.usable.iter().map(data);
        // A zone that has turned read-only may still hold data.
        let read_only = self
            .geometry
            .bad
            .iter()
            .map(data)
            .filter(|&(_, usage)| usage != ZoneUse::Data { live_percent: 0 });
        let free = self.free.all().map(|zone| (zone, ZoneUse::Free));
        let mut zones = vec![ZoneUse::Unusable; self.geometry.zone_count as usize];
        for (zone, usage) in roots
            .chain(usable)
            .chain(read_only)
            .chain(free)
            .chain(self.others.iter().copied())
        {
            zones
                .get_mut(zone as usize)
                .into_iter()
                .for_each(|slot| *slot = usage);
        }
        zones
    }
}

impl Pool {
    pub fn zone_map(&self, id: DriveId) -> Result<ZoneMap> {
        let drive = self.drives.find(id)?;
        let Some(geometry) = drive
            .queue()
            .map(Queue::geometry)
            .or(drive.geometry.clone())
        else {
            return Ok(ZoneMap::default());
        };
        let open = self
            .open
            .values()
            .filter(|open| open.accepting)
            .map(|open| (open.id(), ZoneUse::Open));
        let checkpoint = self
            .checkpoint_segments
            .iter()
            .map(|&segment| (segment, ZoneUse::Checkpoint));
        let others = open.chain(checkpoint).filter_map(|(segment, usage)| {
            let mut places = self.segments[&segment].layout().places();
            Some((places.find(|place| place.drive == id)?.zone, usage))
        });
        Ok(ZoneMap {
            geometry,
            free: drive.free.clone(),
            live_percents: drive.members.live_percents().into(),
            others: others.collect(),
        })
    }

    pub(super) fn live_percent(&self, id: SegmentId) -> u8 {
        let places = self.segments[&id].layout().places();
        let percents = places.filter_map(|place| {
            Some(
                self.drives
                    .get(place.drive)?
                    .members
                    .live_percent(place.zone),
            )
        });
        percents.max().unwrap_or(0)
    }

    /// Sets what the zone maps show for a segment.
    pub fn set_live_percent(&mut self, id: SegmentId, percent: u8) {
        for place in self
            .segments
            .get(&id)
            .into_iter()
            .flat_map(|segment| segment.layout().places())
        {
            if let Some(drive) = self.drives.by_id.get_mut(&place.drive) {
                drive.members.set_live_percent(place.zone, percent);
            }
        }
    }
}
