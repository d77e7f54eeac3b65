//! What each zone of a drive is used for.

use std::sync::Arc;

use zone_alloc::FreeZones;

use crate::queue::{Geometry, Queue};
use crate::store::drives::Drives;
use crate::store::ids::SegmentId;
use crate::store::segments::Segments;

use crate::{DriveId, Result, ZoneUse};

/// A compact copy of one drive's zones, which is quick to take under the lock.
#[derive(Default)]
pub struct ZoneMap {
    geometry: Arc<Geometry>,
    free: FreeZones,
    live_percents: Vec<u8>,
    /// The open zones, and those of the checkpoint and the runs.
    others: Vec<(u32, ZoneUse)>,
}

impl ZoneMap {
    /// The index's pages lie in the segments `of_runs`.
    pub fn of(
        drives: &Drives,
        segments: &Segments,
        of_runs: impl Iterator<Item = SegmentId>,
        id: DriveId,
    ) -> Result<Self> {
        let drive = drives.find(id)?;
        let reported = drive.queue().map(Queue::geometry);
        let Some(geometry) = reported.or(drive.geometry().cloned()) else {
            return Ok(Self::default());
        };
        let open = segments.open().filter(|open| open.is_accepting());
        let open = open.map(|open| (open.id(), ZoneUse::Open));
        let checkpoint = segments.checkpoint_segments().map(|segment| segment.id());
        let checkpoint = checkpoint
            .chain(of_runs)
            .map(|id| (id, ZoneUse::Checkpoint));
        let others = open.chain(checkpoint).filter_map(|(segment, usage)| {
            let mut places = segments.get(segment)?.layout().places();
            Some((places.find(|place| place.drive == id)?.zone, usage))
        });
        Ok(Self {
            geometry,
            free: drive.free().clone(),
            live_percents: drive.members().live_percents().into(),
            others: others.collect(),
        })
    }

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
