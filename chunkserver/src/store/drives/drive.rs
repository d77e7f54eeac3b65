//! The state of one drive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use roaring::RoaringBitmap;
use tokio::time::Instant;
use zone_alloc::FreeZones;

use super::members::Members;
use super::root_zones::{Label, RootZones};
use crate::format::{DriveNote, DriveRecord, DriveRole, LastStripe};
use crate::queue::{Counters, Fault, Geometry, Queue};
use crate::store::ids::{CheckpointNumber, SegmentId};
use crate::{DriveId, DriveState, DriveStatus};

/// Errors count against a drive for this long.
const ERROR_MEMORY: Duration = Duration::from_secs(600);
/// The open-zone limit of a drive that states none.
const ACTIVE_ZONES_DEFAULT: usize = 128;
/// A root, a checkpoint and a repair each keep one of every drive's active slots.
const SLOTS_WITHHELD: usize = 3;
/// A drive remembers this many segments that it has flushed, because the latest may be freed.
const FLUSHED_SEGMENTS_MAX: usize = 32;

pub struct Drive {
    pub(super) record: DriveRecord,
    /// Numbers the failure domains from 0. A drive without a label is a domain by itself.
    pub(super) domain: usize,
    /// Where it was last opened.
    pub(super) name: String,
    pub(super) queue: Option<Queue>,
    /// The read-only queue of a failed drive, kept while the other drives cannot give some data.
    pub(super) last_resort: Option<Queue>,
    /// The segment table lists all its members: in this epoch it was in use, or lost a member.
    pub(super) has_known_members: bool,
    pub(super) roots: Arc<tokio::sync::Mutex<RootZones>>,
    /// The geometry and the free zones are unknown until the drive is first writable in an epoch.
    pub(super) geometry: Option<Arc<Geometry>>,
    pub(super) free: FreeZones,
    pub(super) members: Members,
    /// The zones of members that are being written, and are not in the segment table yet.
    pub(super) claimed: RoaringBitmap,
    pub(super) writable: bool,
    pub(super) missing_since: Option<Instant>,
    /// The drive has been missing for longer than `rebuild_grace`, and not with its whole domain.
    pub(super) is_overdue: bool,
    /// The number of the newest root that it has flushed.
    held_root: Arc<AtomicU64>,
    /// The segments that it has last flushed stripes of, the latest first.
    pub(super) last_flushed: Vec<SegmentId>,
    pub(super) freshness: Freshness,
    /// The drive has been found again, and is being prepared.
    pub(super) is_returning: bool,
    pub(super) slow: bool,
    /// The next root takes it out of the table.
    pub(super) leaving: bool,
    /// What last stopped its writes, until a checkpoint succeeds.
    pub(super) fault: Option<Fault>,
    pub(super) damage_count: u64,
    /// When it has lately failed a write or timed out.
    errors: VecDeque<Instant>,
    /// The totals of its earlier queues, and the errors of earlier epochs.
    past: Counters,
}

/// Whether a drive holds all that it has ever flushed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freshness {
    Fresh,
    /// The drive is an old copy of itself. It gets no root, so it still looks stale after a crash.
    Stale,
    /// The drive is an old copy, and this checkpoint records that all its members need rebuilding.
    Recorded(CheckpointNumber),
}

/// How many segments may be open on a drive.
pub struct Slots {
    pub clients: usize,
    pub cleaner: usize,
}

impl Drive {
    /// A drive that is missing so far.
    pub fn new(record: DriveRecord, note: DriveNote) -> Self {
        let last_writes = note.last_writes.iter();
        Self {
            record,
            domain: 0,
            name: note.path,
            held_root: Arc::new(note.held_root.into()),
            last_flushed: last_writes.map(|last| SegmentId(last.segment)).collect(),
            freshness: Freshness::Fresh,
            queue: None,
            last_resort: None,
            has_known_members: false,
            roots: Arc::default(),
            geometry: None,
            free: FreeZones::default(),
            members: Members::default(),
            claimed: RoaringBitmap::new(),
            writable: false,
            missing_since: Some(Instant::now()),
            is_overdue: false,
            is_returning: false,
            slow: false,
            leaving: false,
            fault: None,
            damage_count: 0,
            errors: VecDeque::new(),
            past: Counters {
                errors: note.errors,
                ..Counters::default()
            },
        }
    }

    /// Makes the drive present, and readable through `queue`.
    pub fn present(mut self, queue: Queue, label: Label) -> Self {
        self.missing_since = None;
        self.attach(queue, label);
        self
    }

    pub fn id(&self) -> DriveId {
        self.record.id
    }

    /// Where it was last opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn record(&self) -> &DriveRecord {
        &self.record
    }

    pub fn role(&self) -> DriveRole {
        self.record.role()
    }

    pub fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()
    }

    pub fn last_resort(&self) -> Option<&Queue> {
        self.last_resort.as_ref()
    }

    /// The queue to read its members through, even if it has failed.
    pub fn read_queue(&self) -> Option<&Queue> {
        self.queue().or(self.last_resort())
    }

    pub fn roots(&self) -> &Arc<tokio::sync::Mutex<RootZones>> {
        &self.roots
    }

    pub fn free(&self) -> &FreeZones {
        &self.free
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    /// Whether it holds no member, and none is being written to it.
    pub fn is_empty(&self) -> bool {
        self.members.count() == 0 && self.claimed.is_empty()
    }

    pub fn members_mut(&mut self) -> &mut Members {
        &mut self.members
    }

    pub fn geometry(&self) -> Option<&Arc<Geometry>> {
        self.geometry.as_ref()
    }

    /// The number of its failure domain.
    pub fn domain(&self) -> usize {
        self.domain
    }

    /// The segments that it has last flushed stripes of, the latest first.
    pub fn last_flushed(&self) -> &[SegmentId] {
        &self.last_flushed
    }

    /// Whether a fault has stopped its writes since the last checkpoint.
    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn is_failed(&self) -> bool {
        matches!(self.role(), DriveRole::Failed | DriveRole::WrittenOff)
    }

    /// Whether the drive can be read. It may be getting over a failed write.
    pub fn is_present(&self) -> bool {
        self.missing_since.is_none()
    }

    /// Whether the drive is missing, and would be taken back.
    pub fn may_return(&self) -> bool {
        !self.is_present() && !self.is_failed()
    }

    /// How much of `grace` is left for a missing drive that would be taken back.
    pub fn grace_left(&self, grace: Duration) -> Option<Duration> {
        let since = self.missing_since.filter(|_| !self.is_given_up())?;
        grace
            .checked_sub(since.elapsed())
            .filter(|left| !left.is_zero())
    }

    /// Whether the drive has gone missing within `time`, and still is.
    pub fn left_within(&self, time: Duration) -> bool {
        self.missing_since
            .is_some_and(|since| since.elapsed() <= time)
    }

    pub fn is_stale(&self) -> bool {
        self.freshness != Freshness::Fresh
    }

    /// Whether the drive is stale, and no checkpoint records that yet.
    pub fn is_newly_stale(&self) -> bool {
        self.freshness == Freshness::Stale
    }

    /// Whether the drive counts towards a quorum.
    pub fn votes(&self) -> bool {
        self.is_present() && !self.is_stale()
    }

    /// Whether the drive votes, and can be counted on to take further roots.
    pub fn keeps_roots(&self) -> bool {
        self.votes() && !self.has_bad_root_zone()
    }

    pub fn held_root(&self) -> &Arc<AtomicU64> {
        &self.held_root
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving
    }

    /// What a root keeps of the drive besides its record.
    pub fn note(&self, last_writes: Vec<LastStripe>) -> DriveNote {
        DriveNote {
            id: self.id(),
            held_root: self.held_root.load(Ordering::Relaxed),
            path: self.name.clone(),
            errors: self.counters().errors + self.damage_count,
            last_writes,
        }
    }

    pub fn is_returning(&self) -> bool {
        self.is_returning
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the drive takes writes, and stays in the table.
    pub fn takes_segments(&self) -> bool {
        self.writable && !self.leaving
    }

    pub fn is_slow(&self) -> bool {
        self.slow
    }

    /// Whether the drive's members are to be rebuilt elsewhere.
    pub fn is_given_up(&self) -> bool {
        self.role() != DriveRole::Active || self.is_overdue
    }

    pub fn is_offline(&self, zone: u32) -> bool {
        self.geometry
            .as_ref()
            .is_some_and(|geometry| geometry.offline.contains(zone))
    }

    /// A drive with a bad root zone will fail to take a root, if not the next one.
    pub fn has_bad_root_zone(&self) -> bool {
        let has_bad = |geometry: &Arc<Geometry>| {
            geometry
                .root_zones
                .iter()
                .any(|&zone| geometry.bad.contains(zone))
        };
        // Until the drive is first made writable, only its queue knows its zones.
        match &self.geometry {
            Some(geometry) => has_bad(geometry),
            None => self.queue().is_some_and(|queue| has_bad(&queue.geometry())),
        }
    }

    /// How many of its zones can hold stripes.
    pub fn zones(&self) -> u64 {
        self.geometry
            .as_ref()
            .map_or(self.record.zones.into(), |geometry| geometry.usable.len())
    }

    pub fn slots(&self) -> Slots {
        let limit = self
            .queue
            .as_ref()
            .and_then(|queue| queue.info().active_zones_max);
        let slots = limit.map_or(ACTIVE_ZONES_DEFAULT, |limit| {
            ACTIVE_ZONES_DEFAULT.min(limit as usize)
        });
        let cleaner = if slots >= SLOTS_WITHHELD + 6 { 3 } else { 1 };
        let clients = slots.saturating_sub(SLOTS_WITHHELD + cleaner).max(1);
        Slots { clients, cleaner }
    }

    /// The bytes that wait to be read or written.
    pub fn backlog_bytes(&self) -> u64 {
        self.queue.as_ref().map_or(0, Queue::backlog_bytes)
    }

    pub fn counters(&self) -> Counters {
        self.past + self.queue.as_ref().map(Queue::counters).unwrap_or_default()
    }

    /// How often the drive has failed a write or timed out within `time`.
    pub fn errors_within(&self, time: Duration) -> usize {
        self.errors
            .iter()
            .rev()
            .take_while(|at| at.elapsed() <= time)
            .count()
    }

    pub fn recent_errors(&self) -> usize {
        self.errors_within(ERROR_MEMORY)
    }

    /// Resets the free zones that a crash left written. An open reads their first blocks, so they
    /// must not rot.
    pub fn reset_free_zones(&self) {
        if let Some((queue, geometry)) = self.queue.as_ref().zip(self.geometry.as_ref()) {
            let written = &geometry.written - self.members.zones();
            written
                .iter()
                .filter(|&zone| self.free.contains(zone))
                .for_each(|zone| queue.discard(zone));
        }
    }

    /// Notes that the drive has flushed more of a segment.
    pub fn note_flushed(&mut self, id: SegmentId) {
        self.last_flushed.retain(|&other| other != id);
        self.last_flushed.truncate(FLUSHED_SEGMENTS_MAX - 1);
        self.last_flushed.insert(0, id);
    }

    /// Logs and counts a damaged shard.
    pub fn note_damage(&mut self, zone: u32, offset: u64) {
        tracing::warn!(zone, offset, "a shard on {} is damaged", self.describe());
        self.damage_count += 1;
    }

    pub(super) fn note_fault(&mut self, fault: Fault) {
        if matches!(fault, Fault::Io(_) | Fault::TimedOut) {
            self.errors
                .drain(..self.errors.len() - self.recent_errors());
            self.errors.push_back(Instant::now());
        }
        self.fault = Some(fault);
    }

    /// Takes a new queue, which is readable at once.
    pub(super) fn attach(&mut self, queue: Queue, label: Label) {
        self.detach();
        self.name = queue.name().into();
        self.queue = Some(queue);
        self.has_known_members = true;
        let number = label.newest.as_ref().map_or(0, |root| root.number);
        if label.is_stale(self.held_root.fetch_max(number, Ordering::Relaxed)) {
            tracing::warn!(
                "{} is an old copy of itself, so its data is rebuilt",
                self.describe()
            );
            self.freshness = Freshness::Stale;
            // Its last writes are about to count as damaged, so its roots must show what it is.
            self.held_root.fetch_max(number + 1, Ordering::Relaxed);
        }
        self.roots = Arc::new(label.zones.into());
    }

    pub(super) fn detach(&mut self) {
        self.past = self.counters();
        self.writable = false;
        self.queue.take().inspect(Queue::release);
        self.last_resort.take().inspect(Queue::release);
    }

    /// The drive as an error message names it.
    pub fn describe(&self) -> String {
        let DriveRecord { serial, domain, .. } = &self.record;
        let known = [("", &self.name), ("serial ", serial), ("domain ", domain)];
        let known = known
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(label, text)| format!("{label}{}", text.escape_debug()));
        match known.collect::<Vec<_>>().join(", ") {
            known if known.is_empty() => format!("drive {}", self.record.id),
            known => format!("drive {} ({known})", self.record.id),
        }
    }

    pub fn state(&self) -> DriveState {
        match self.role() {
            DriveRole::Failed | DriveRole::WrittenOff => DriveState::Failed,
            _ if !self.is_present() => DriveState::Missing,
            DriveRole::Draining => DriveState::Draining,
            DriveRole::Active if self.slow => DriveState::Slow,
            DriveRole::Active => DriveState::Online,
        }
    }

    pub fn status(&self) -> DriveStatus {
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
            zone_bytes: self.record.zone_bytes,
            free_zones: self.free.count() as u32,
            standby: self.queue().is_some_and(Queue::is_in_standby),
            starts: counters.starts,
            bad_zones: self
                .geometry
                .as_ref()
                .map_or(0, |geometry| geometry.bad.len() as u32),
        }
    }
}
