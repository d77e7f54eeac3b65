//! The drive table, and the state of each drive.

use std::sync::Arc;

use tokio::time::Instant;
use zone_alloc::FreeZones;

use super::State;
use crate::format::{DriveRecord, Role};
use crate::queue::{Condition, Counters, Fault, Geometry, Queue};
use crate::store::roots::RootZones;
use crate::store::upkeep::Watch;
use crate::{DriveId, DriveState, Error, ErrorKind};

pub(in crate::store) struct Drive {
    pub record: DriveRecord,
    /// Where it was last opened.
    pub name: String,
    pub queue: Option<Queue>,
    pub roots: Arc<tokio::sync::Mutex<RootZones>>,
    /// Unknown until it has been writable in this epoch. So are its free zones.
    pub geometry: Option<Arc<Geometry>>,
    pub free: FreeZones,
    /// How many of its zones the segment table refers to.
    pub members: u64,
    pub writable: bool,
    pub missing_since: Option<Instant>,
    pub slow: bool,
    /// The next root takes it out of the table.
    pub leaving: bool,
    /// What last stopped its writes, until a checkpoint succeeds.
    pub fault: Option<Fault>,
    pub damage_count: u64,
    /// The totals of its earlier queues.
    pub past: Counters,
    pub watch: Watch,
}

impl Drive {
    pub(in crate::store) fn new(record: DriveRecord) -> Self {
        Self {
            record,
            name: String::new(),
            queue: None,
            roots: Arc::default(),
            geometry: None,
            free: FreeZones::default(),
            members: 0,
            writable: false,
            missing_since: Some(Instant::now()),
            slow: false,
            leaving: false,
            fault: None,
            damage_count: 0,
            past: Counters::default(),
            watch: Watch::default(),
        }
    }

    pub(in crate::store) fn role(&self) -> Role {
        self.record.role()
    }

    pub(in crate::store) fn is_failed(&self) -> bool {
        matches!(self.role(), Role::Failed | Role::WrittenOff)
    }

    /// It can be read. It may be getting over a failed write.
    pub(in crate::store) fn is_present(&self) -> bool {
        self.missing_since.is_none()
    }

    pub(in crate::store) fn state(&self) -> DriveState {
        match self.role() {
            Role::Failed | Role::WrittenOff => DriveState::Failed,
            _ if !self.is_present() => DriveState::Missing,
            Role::Draining => DriveState::Draining,
            Role::Active if self.slow => DriveState::Slow,
            Role::Active => DriveState::Online,
        }
    }

    /// Then it will fail to take a root, if not the next.
    pub(in crate::store) fn has_bad_root_zone(&self) -> bool {
        self.geometry.as_ref().is_some_and(|geometry| {
            geometry
                .root_zones
                .iter()
                .any(|&zone| geometry.bad.contains(zone))
        })
    }

    /// How many of its zones can hold stripes.
    pub(in crate::store) fn zones(&self) -> u64 {
        self.geometry
            .as_ref()
            .map_or(self.record.zones.into(), |geometry| geometry.usable.len())
    }

    pub(in crate::store) fn counters(&self) -> Counters {
        self.past + self.queue.as_ref().map(Queue::counters).unwrap_or_default()
    }

    /// Takes a new queue, which is readable at once.
    pub(in crate::store) fn attach(&mut self, queue: Queue, roots: RootZones) {
        self.detach();
        self.name = queue.name().into();
        self.queue = Some(queue);
        self.roots = Arc::new(roots.into());
    }

    pub(in crate::store) fn detach(&mut self) {
        self.past = self.counters();
        self.writable = false;
        self.queue.take().inspect(Queue::release);
    }

    /// The drive as an error message names it.
    pub(in crate::store) fn describe(&self) -> String {
        let known = [("", &self.name), ("serial ", &self.record.serial)];
        let known = known
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(label, text)| format!("{label}{text}"));
        match known.collect::<Vec<_>>().join(", ") {
            known if known.is_empty() => format!("drive {}", self.record.id),
            known => format!("drive {} ({known})", self.record.id),
        }
    }
}

impl State {
    /// Notices queues that have broken.
    pub(super) fn observe_drives(&mut self) {
        let mut vanished = Vec::new();
        for (&id, drive) in &mut self.drives {
            let Some(queue) = &drive.queue else { continue };
            let condition = queue.condition();
            if condition == Condition::Writable {
                continue;
            }
            if let Some(fault) = queue
                .take_fault()
                .filter(|fault| *fault != Fault::Abandoned && !self.stop.is_cancelled())
            {
                tracing::warn!(drive = id, path = ?drive.name, %fault, "a drive has stopped taking writes");
                drive.watch.note_fault(&fault);
                drive.fault = Some(fault);
            }
            self.changed |= std::mem::take(&mut drive.writable);
            if condition == Condition::Gone {
                drive.detach();
            }
            if condition != Condition::Readable {
                vanished.push(id);
            }
        }
        vanished.into_iter().for_each(|id| self.mark_missing(id));
    }

    pub(in crate::store) fn mark_missing(&mut self, id: DriveId) {
        let Some(drive) = self.drives.get_mut(&id).filter(|drive| drive.is_present()) else {
            return;
        };
        drive.missing_since = Some(Instant::now());
        if !self.stop.is_cancelled() {
            tracing::warn!(drive = id, path = ?drive.name, "a drive is missing");
        }
        self.count("drive_missing");
        self.assess_all();
    }

    /// Puts a drive to work whose queue has been prepared.
    pub(in crate::store) fn mark_writable(&mut self, id: DriveId) {
        // Members that the break ended must be seen as ended first.
        self.observe_tails();
        let Some(drive) = self.drives.get_mut(&id) else {
            return;
        };
        let Some(queue) = drive
            .queue
            .as_ref()
            .filter(|queue| queue.condition() == Condition::Writable)
        else {
            return;
        };
        let geometry = queue.geometry();
        drive.writable = true;
        let returned = drive.missing_since.take().is_some();
        match drive.geometry.replace(geometry.clone()) {
            Some(old) => (&old.usable - &geometry.usable)
                .iter()
                .for_each(|zone| drive.free.remove(zone)),
            None => {
                geometry
                    .usable
                    .iter()
                    .for_each(|zone| drive.free.insert(zone));
                let used = self
                    .segments
                    .iter()
                    .flat_map(|(_, segment)| segment.layout.places());
                let used = used.chain(self.segments.limbo().map(|(place, _)| place));
                used.filter(|place| place.drive == id)
                    .for_each(|place| drive.free.remove(place.zone));
            }
        }
        self.check_members(id, &geometry);
        self.close_short_tails();
        if returned {
            self.assess_all();
        }
        self.segments.unexamined = self.segments.needy.clone();
        self.changed = true;
    }

    /// Notes the members that a zone report shows to be gone or short.
    fn check_members(&mut self, drive: DriveId, geometry: &Geometry) {
        let mut short = Vec::new();
        for (_, segment) in self.segments.iter() {
            for (index, member) in segment.layout.members.iter().enumerate() {
                let Some(place) = member.place.filter(|place| place.drive == drive) else {
                    continue;
                };
                let written = geometry.written_bytes(place.zone);
                if geometry.offline.contains(place.zone)
                    || written < segment.length.min(member.valid)
                {
                    short.push((segment.layout.clone(), index));
                }
            }
        }
        short
            .into_iter()
            .for_each(|(layout, member)| self.note_damage(&layout, member, 0));
    }

    /// The drive table that the next root will hold.
    pub(in crate::store) fn drive_table(&self) -> Vec<DriveRecord> {
        let staying = self.drives.values().filter(|drive| !drive.leaving);
        staying.map(|drive| drive.record.clone()).collect()
    }

    /// How many more drives can go missing before no root can be written.
    pub(in crate::store) fn quorum_margin(&self) -> isize {
        let voters = self
            .drives
            .values()
            .filter(|drive| drive.role() != Role::WrittenOff);
        let present = voters.clone().filter(|drive| drive.is_present()).count();
        present as isize - self.shape.quorum(voters.count()) as isize
    }

    pub(in crate::store) fn has_quorum(&self) -> bool {
        self.quorum_margin() >= 0
    }

    /// Whether enough drives take writes this moment.
    pub(in crate::store) fn can_write_root(&self) -> bool {
        let recovering = self
            .drives
            .values()
            .filter(|drive| drive.is_present() && !drive.writable)
            .count();
        self.quorum_margin() >= recovering as isize
    }

    /// Whether a drive is about to take writes again, or to be found missing.
    pub(in crate::store) fn drive_is_recovering(&self) -> bool {
        self.drives
            .values()
            .any(|drive| drive.is_present() && !drive.writable)
    }

    /// An error that names the drives to blame.
    pub(in crate::store) fn drive_error(&self, kind: ErrorKind, what: &str) -> Error {
        if let Some(drive) = self
            .drives
            .values()
            .find(|drive| drive.fault == Some(Fault::HostFull))
        {
            let message = format!(
                "{what}: the filesystem under {} is out of space; free some there",
                drive.describe()
            );
            return Error::new(ErrorKind::PoolFull, message);
        }
        let causes = self
            .drives
            .values()
            .filter_map(|drive| match (drive.state(), &drive.fault) {
                (DriveState::Failed, _) => Some(format!("{} has failed", drive.describe())),
                (DriveState::Missing, _) => Some(format!("{} is missing", drive.describe())),
                (_, fault) => fault
                    .as_ref()
                    .map(|fault| format!("{}: {fault}", drive.describe())),
            });
        let causes: Vec<String> = causes.take(32).collect();
        let separator = if causes.is_empty() { "" } else { ": " };
        Error::new(kind, format!("{what}{separator}{}", causes.join("; ")))
    }
}
