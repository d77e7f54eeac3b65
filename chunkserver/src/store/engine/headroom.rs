//! How much clients can write before they run out of segments, and pacing them by it.
//!
//! Free segments come and go whole, which would let writers run and stop in turns. *Spare bytes*
//! also count the room in open segments, dead segments, and the part of each victim that has been
//! copied. They fall with every byte that a client writes and rise with every byte that the cleaner
//! copies. Holding them level gives writers exactly the rate at which the cleaner gains space.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::reports::CleanerActivity;
use super::state::Engine;
use crate::store::ids::SegmentId;
use crate::store::segments::Lane;
use crate::store::space::Space;

/// Paced writers get what has been gained at least this often, however little it is.
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// A burst of paced writes is as long as this many of the cleaner's windows.
const BURST_WINDOWS: u64 = 3;
/// For each lane, the segments that are kept spare, and those that its victims may gain on top.
const LANE_SPARE_SEGMENTS: f64 = 2.5;
const LANE_AHEAD_SEGMENTS: f64 = 3.0;

/// The levels of spare space that steer the cleaner and the writers.
pub struct Headroom {
    pub space: Space,
    pub lanes: usize,
    /// With no more free segments than this, dead segments are freed at once.
    pub low_segments: u64,
    /// Writers are paced so that this much stays spare.
    pub level_bytes: u64,
    /// The cleaner takes victims until this much will be spare.
    pub goal_bytes: u64,
}

pub struct SpareBytes {
    pub now: u64,
    /// Once the present victims are empty.
    pub later: u64,
}

impl Engine {
    /// About one for each k+m drives. More lanes would share the same memory, and so seek more.
    fn cleaner_lanes(&self) -> usize {
        let side_by_side = self.capacity().parallel_segments();
        side_by_side.min(self.config.cleaner_lanes_max())
    }

    pub fn headroom(&self) -> Headroom {
        let space = self.space();
        let lanes = self.cleaner_lanes();
        // Space that is kept free makes all other segments fuller, and cleaning dearer. So each
        // margin may take only a small share of the space that no chunk needs.
        let unused = space.total.saturating_sub(
            space.client_floor() + self.used_bytes() / self.capacity().segment_bytes(),
        ) as f64;
        let for_rebuild = (self.capacity().rebuild_segments() as f64).min(unused / 8.0);
        let for_bursts =
            (2.0 * (lanes - 1) as f64 + (space.cleaner_reserve / 8) as f64).min(unused / 16.0);
        let for_lanes = (LANE_SPARE_SEGMENTS * lanes as f64).min(unused / 6.0);
        let awaited = self.conversion.awaited_segments as f64;
        let low = (space.client_floor() as f64 + for_bursts + for_rebuild / 2.0).max(awaited);
        let level = space.client_floor() as f64 + for_bursts + for_rebuild + for_lanes;
        let ahead = (LANE_AHEAD_SEGMENTS * lanes as f64 + (space.cleaner_reserve / 4) as f64)
            .min(unused / 8.0);
        let for_change = awaited + awaited.min(1.0) * self.segments.open().len() as f64;
        Headroom {
            space,
            lanes,
            low_segments: low as u64,
            level_bytes: (level * space.segment_bytes as f64) as u64,
            goal_bytes: ((level + ahead).max(for_change) * space.segment_bytes as f64) as u64,
        }
    }

    /// The segments that the next checkpoint will free, or that the running one is freeing.
    pub fn freeing_segments(&self, held: &BTreeSet<SegmentId>) -> u64 {
        let zones = self
            .segments
            .retired()
            .awaiting_checkpoint(self.checkpoints.durable);
        self.dead_count(held) + zones / self.config.width() as u64
    }

    /// Has a checkpoint free what can be freed. Returns whether there is anything.
    pub fn free_dead_segments(&mut self) -> bool {
        let has_dead = self.dead_count(&self.held_segments()) > 0;
        let has_retired = self
            .segments
            .retired()
            .awaiting_checkpoint(self.checkpoints.durable)
            > 0;
        if (has_dead && !self.checkpoints.is_hurried())
            || (has_retired && !self.checkpoints.is_pending())
        {
            self.hurry_checkpoint();
        }
        has_dead || has_retired
    }

    /// Frees dead segments while the cleaner is at work. A root costs every drive a seek, so they
    /// wait until they are needed: by the cleaner, by a delete, or to keep the margin above the floor.
    pub fn free_if_needed(&mut self) {
        let Headroom {
            space,
            lanes,
            low_segments,
            ..
        } = self.headroom();
        let margin = low_segments - space.client_floor();
        let restores_margin = || margin > 0 && self.dead_count(&self.held_segments()) > margin / 2;
        let is_needed = space.free
            < space.checkpoint_reserve + lanes as u64 * space.victim_segments
            || self.uploads.wait_for_space();
        if is_needed || (space.free <= low_segments && restores_margin()) {
            self.free_dead_segments();
        }
    }

    fn clients_room_bytes(&self) -> u64 {
        let clients = self
            .segments
            .open()
            .filter(|open| matches!(open.lane(), Lane::Client(_)));
        clients.map(|open| open.room_bytes()).sum()
    }

    pub fn spare_bytes(&self, space: &Space, held: &BTreeSet<SegmentId>) -> SpareBytes {
        let room: u64 = self.segments.open().map(|open| open.room_bytes()).sum();
        let mut now = (space.free + self.freeing_segments(held)) * space.segment_bytes + room;
        let mut later = now;
        for victim in self.moves.victims() {
            let freed_bytes = space.bytes_in(victim.zones);
            now +=
                (victim.copied_bytes as f64 / victim.live_bytes as f64 * freed_bytes as f64) as u64;
            later += freed_bytes.saturating_sub(victim.live_bytes - victim.copied_bytes);
        }
        SpareBytes { now, later }
    }

    /// Whether writers have to ask [`let_write`](Self::let_write) before they place bytes.
    pub fn paces_writers(&self) -> bool {
        self.moves.has_victims() && self.reports.cleaner == CleanerActivity::Working
    }

    /// Says whether a paced writer may place `bytes` now, and if so counts them.
    pub fn let_write(&mut self, bytes: u64) -> bool {
        if !self.paces_writers() {
            self.moves.allowance_bytes = 0;
            return true;
        }
        let may_write =
            (self.moves.allowance_bytes > 0 || self.renew_allowance()) && self.find_room(bytes);
        if may_write {
            self.moves.allowance_bytes -= bytes as i64;
        }
        may_write
    }

    /// Whether clients can place `bytes`. If not, it has dead segments freed once that would help.
    fn find_room(&mut self, bytes: u64) -> bool {
        if self.clients_room_bytes() >= bytes {
            return true;
        }
        let space = self.space();
        if !space.has_room_for_clients()
            && space.free + self.dead_count(&self.held_segments()) > space.client_floor()
        {
            self.free_dead_segments();
        }
        space.has_room_for_clients()
    }

    /// Gives writers what is spare above the level. Below it they get half of what the cleaner
    /// gains, so they slow down and never stop. They get it in bursts, each worth a seek.
    fn renew_allowance(&mut self) -> bool {
        let headroom = self.headroom();
        let spare_bytes = self.spare_bytes(&headroom.space, &self.held_segments()).now;
        let burst_bytes = (self.config.cleaner_window_bytes(1) * BURST_WINDOWS)
            .min(headroom.space.segment_bytes * headroom.lanes as u64)
            as i64;
        let surplus = spare_bytes as i64 - headroom.level_bytes as i64;
        let earned = (self.moves.gained_bytes as i64 / 2)
            .min(burst_bytes - self.moves.allowance_bytes)
            + self.moves.allowance_bytes;
        let allowance = surplus.max(earned);
        let is_overdue = self
            .moves
            .allowed_at
            .is_none_or(|at| at.elapsed() >= PAUSE_MAX);
        // A burst that had to wait for a segment half-way would cost two seeks and two flushes.
        let is_renewed = (allowance >= burst_bytes && self.find_room(burst_bytes as u64))
            || (allowance > 0 && is_overdue);
        if is_renewed {
            self.moves.allowance_bytes = allowance;
            self.moves.gained_bytes = 0;
            self.moves.allowed_at = Some(Instant::now());
        }
        is_renewed
    }
}
