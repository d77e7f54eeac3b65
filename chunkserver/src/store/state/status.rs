//! The state as `status` reports it.

use super::{Drive, State};
use crate::queue::Queue;
use crate::{DriveId, DriveStatus, ErrorKind, Health, PoolId, PoolInfo, Result, Status, ZoneUse};

impl Drive {
    fn status(&self) -> DriveStatus {
        let counters = self.counters();
        DriveStatus {
            id: self.record.id,
            path: self.name.clone(),
            serial: self.record.serial.clone(),
            domain: self.record.domain.clone(),
            state: self.state(),
            write_ops: counters.write_ops,
            write_bytes: counters.write_bytes,
            read_ops: counters.read_ops,
            read_bytes: counters.read_bytes,
            flush_ops: counters.flush_ops,
            seeks: counters.seeks,
            errors: counters.errors + self.damage_count,
            busy_seconds: counters.busy.as_secs_f64(),
            queue_seconds: counters.queued.as_secs_f64(),
            device_seconds: counters.at_device.as_secs_f64(),
            zones: self.zones() as u32,
            free_zones: self.free.count() as u32,
            bad_zones: self
                .geometry
                .as_ref()
                .map_or(0, |geometry| geometry.bad.len() as u32),
        }
    }
}

impl State {
    /// How many more drives the worst-off data can lose.
    pub(in crate::store) fn failures_tolerated(&self) -> usize {
        if !self.segments.holes.is_empty() {
            return 0;
        }
        let segments = self.segments.needy.first().map(|&(margin, _)| margin);
        let unsaved = self.checkpoints.unsaved_margin.map(|(margin, _)| margin);
        let data = segments.into_iter().chain(unsaved).map(isize::from);
        data.chain([self.quorum_margin()])
            .min()
            .unwrap_or(0)
            .clamp(0, self.shape.m as isize) as usize
    }

    /// The same, not counting on drives that cannot keep their roots.
    fn failures_surely_tolerated(&self) -> usize {
        let doomed = self
            .drives
            .values()
            .filter(|drive| drive.is_present() && drive.has_bad_root_zone());
        self.failures_tolerated()
            .min((self.quorum_margin() - doomed.count() as isize).max(0) as usize)
    }

    pub(in crate::store) fn check_takes_puts(&self) -> Result<()> {
        self.check_can_commit()?;
        let (present, needed) = (
            self.drives
                .values()
                .filter(|drive| drive.is_present())
                .count(),
            self.shape.min_write_shards,
        );
        if present < needed {
            return Err(self.drive_error(
                ErrorKind::Unavailable,
                &format!("a write needs {needed} drives, and there are {present}"),
            ));
        }
        Ok(())
    }

    fn health(&self) -> Health {
        if !self.catalog.lost.is_empty() {
            Health::DataLoss
        } else if self.check_takes_puts().is_err() {
            Health::ReadOnly
        } else if self.failures_surely_tolerated() < self.shape.m {
            Health::Degraded
        } else {
            Health::Ok
        }
    }

    pub(in crate::store) fn info(&self) -> PoolInfo {
        PoolInfo {
            pool_id: PoolId(self.shape.pool),
            data_shards: self.shape.k,
            parity_shards: self.shape.m,
            writable_bytes: if self.check_takes_puts().is_ok() {
                self.writable_bytes()
            } else {
                0
            },
        }
    }

    /// All but what is kept outside the state.
    pub(in crate::store) fn status(&self) -> Status {
        let (chunks, live_bytes) = self.visible_totals();
        Status {
            pool_id: PoolId(self.shape.pool),
            data_shards: self.shape.k,
            parity_shards: self.shape.m,
            allocator: self.allocator.name().into(),
            uptime_seconds: self.shape.opened.elapsed().as_secs_f64(),
            health: self.health(),
            failures_tolerated: self.failures_surely_tolerated(),
            chunks,
            lost_chunks: self.catalog.lost.len() as u64,
            live_bytes,
            used_bytes: self.catalog.used_bytes + self.log.reserved_bytes,
            capacity_bytes: self.capacity_bytes(),
            index_bytes: self.catalog.index.memory_bytes(),
            index_bytes_max: self.index_bytes_max(),
            memory_budget_bytes: self.shape.memory_budget,
            written_bytes: self.written_bytes,
            cleaned_bytes: self.cleaner.cleaned_bytes,
            rebuild: self.rebuild_progress(),
            scrub: self.scrub_progress(),
            drives: self.drives.values().map(Drive::status).collect(),
            events: self
                .events
                .iter()
                .map(|(&event, &count)| (event.into(), count))
                .collect(),
            ..Status::default()
        }
    }

    pub(in crate::store) fn zone_map(&self, id: DriveId) -> Option<Vec<ZoneUse>> {
        let drive = self.drives.get(&id)?;
        let Some(geometry) = drive
            .queue
            .as_ref()
            .map(Queue::geometry)
            .or(drive.geometry.clone())
        else {
            return Some(Vec::new());
        };
        let mut zones = vec![ZoneUse::Unusable; geometry.zone_count as usize];
        let mut mark = |zone: u32, usage| {
            zones
                .get_mut(zone as usize)
                .into_iter()
                .for_each(|slot| *slot = usage)
        };
        geometry
            .root_zones
            .iter()
            .for_each(|&zone| mark(zone, ZoneUse::Root));
        for zone in &geometry.usable {
            mark(
                zone,
                if drive.free.contains(zone) {
                    ZoneUse::Free
                } else {
                    ZoneUse::Data { live_percent: 0 }
                },
            );
        }
        let payload_bytes = self.segment_payload_bytes();
        for (segment_id, segment) in self.segments.iter() {
            let Some(place) = segment.layout.places().find(|place| place.drive == id) else {
                continue;
            };
            let usage = if segment.is_checkpoint {
                ZoneUse::Checkpoint
            } else if self
                .tails
                .get(&segment_id)
                .is_some_and(|tail| tail.accepting)
            {
                ZoneUse::Open
            } else {
                ZoneUse::Data {
                    live_percent: (segment.live_bytes * 100).div_ceil(payload_bytes).min(100) as u8,
                }
            };
            mark(place.zone, usage);
        }
        Some(zones)
    }
}
