//! The state as `status` reports it. All of it comes from running totals.

use std::time::{Duration, UNIX_EPOCH};

use super::state::Engine;
use crate::store::drives::Drive;
use crate::store::drives::quorum::quorum_margin;
use crate::store::space::ZoneMap;
use crate::{DriveId, Health, PoolId, PoolInfo, Result, Status};

/// One step brings the zone maps up to date for this many segments.
const RESIZED_SEGMENTS_MAX: usize = 512;

impl Engine {
    /// How many more drives the worst-off data can lose.
    pub fn failures_tolerated(&self) -> usize {
        let margin = self
            .segments
            .margin(&self.drives)
            .min(self.placer.lists.margin(&self.drives));
        margin
            .min(self.drives.quorum_margin())
            .clamp(0, self.config.m() as isize) as usize
    }

    /// How many more drives the pool can lose, not counting on those that cannot keep their roots.
    fn failures_surely_tolerated(&self) -> usize {
        let drives = &self.drives;
        // A crash before the next root goes back to the last durable table.
        let of_durable_table =
            quorum_margin(self.checkpoints.drive_table(), self.config.m(), |record| {
                drives.get(record.id).is_some_and(Drive::keeps_roots)
            });
        let of_roots = drives
            .quorum_margin_of(Drive::keeps_roots)
            .min(of_durable_table);
        self.failures_tolerated().min(of_roots.max(0) as usize)
    }

    /// How many whole domains the pool can lose, also after a crash. `None` without labels.
    fn domain_margin(&self) -> Option<usize> {
        let drives = &self.drives;
        let of_segments = self.segments.domain_margin(drives);
        let of_lists = self.placer.lists.domain_margin(drives);
        let margin = of_segments.min(of_lists).min(drives.domain_quorum_margin());
        drives.has_labels().then_some(margin)
    }

    fn is_degraded(&self) -> bool {
        let drives = &self.drives;
        let is_unwell = |drive: &Drive| drive.record().is_voter() && !drive.keeps_roots();
        self.failures_tolerated() < self.segments.parity(drives)
            || drives.iter().any(is_unwell)
            || (drives.has_domain_limit() && self.domain_margin() == Some(0))
    }

    fn health(&self) -> Health {
        if self.index.lost_count() > 0 || !self.reports.index.unreadable.is_empty() {
            Health::DataLoss
        } else if self.check_takes_puts().is_err() {
            Health::ReadOnly
        } else if self.is_degraded() {
            Health::Degraded
        } else {
            Health::Ok
        }
    }

    pub fn info(&self) -> PoolInfo {
        PoolInfo {
            pool_id: PoolId(self.config.pool),
            data_shards: self.config.k(),
            parity_shards: self.config.m(),
            writable_bytes: self
                .check_takes_puts()
                .map_or(0, |()| self.writable_bytes()),
            has_unreadable_data: self.has_unreadable_data(),
        }
    }

    /// All but what is kept outside the engine.
    pub fn status(&self) -> Status {
        let growth = self.journal.visible_growth();
        let reports = &self.reports;
        let to_rebuild = self.segments.needs().bytes();
        let rebuilt = reports.rebuilt.unwrap_or_default();
        let scrubbed = reports.scrubbed.filter(|_| reports.scrub.demanded);
        Status {
            pool_id: PoolId(self.config.pool),
            data_shards: self.config.k(),
            parity_shards: self.config.m(),
            allocator: self.placer.allocator_name().into(),
            uptime_seconds: self.config.opened.elapsed().as_secs_f64(),
            health: self.health(),
            failures_tolerated: self.failures_surely_tolerated(),
            domain_failures_tolerated: self.domain_margin(),
            last_scrub: reports
                .scrub
                .ended_micros
                .map(|micros| UNIX_EPOCH + Duration::from_micros(micros)),
            scrub_overdue: self.scrub_is_overdue(),
            clocks: self.clocks_in_use(),
            advice: self.advice(),
            chunks: self.index.chunk_count().strict_add_signed(growth.chunks),
            lost_chunks: self.index.lost_count(),
            live_bytes: self.index.live_bytes().strict_add_signed(growth.bytes),
            used_bytes: self.used_bytes(),
            capacity_bytes: self.capacity().bytes(),
            index_bytes: self.index.memory_bytes(),
            index_bytes_max: self.config.index.limit_bytes,
            index_drive_bytes: self.index.runs().bytes,
            memory_budget_bytes: self.config.memory_budget,
            written_bytes: self.uploads.written_bytes,
            cleaned_bytes: self.moves.cleaned_bytes,
            rebuild: (to_rebuild > 0).then(|| rebuilt.progress(to_rebuild, reports.repairs > 0)),
            conversion: self.conversion_progress(),
            scrub: scrubbed.map(|(effort, left_bytes)| effort.progress(left_bytes, true)),
            drives: self.drives.iter().map(Drive::status).collect(),
            needs_failed_drives: self.failed_drives_must_stay(),
            erased_drives: self.drives.departures.erased_drives(),
            cluster_prefixes: self.cluster_prefixes(),
            events: self.events.totals(),
            ..Status::default()
        }
    }

    pub fn zone_map(&self, id: DriveId) -> Result<ZoneMap> {
        let of_runs = self.index.runs().parts().map(|part| part.segment());
        ZoneMap::of(&self.drives, &self.segments, of_runs, id)
    }

    /// Brings the zone maps up to date for a few segments. Returns true if none is left.
    pub fn refresh_zone_maps(&mut self) -> bool {
        let member_bytes = self.capacity().member_payload_bytes();
        for _ in 0..RESIZED_SEGMENTS_MAX {
            let Some((id, live_bytes)) = self.index.take_resized() else {
                return true;
            };
            let layout = self.segments.get(id).map(|segment| segment.layout());
            let segment_bytes = member_bytes * layout.map_or(1, |layout| layout.data_shards as u64);
            self.segments.set_live_percent(
                &mut self.drives,
                id,
                (live_bytes * 100).div_ceil(segment_bytes).min(100) as u8,
            );
        }
        false
    }
}
