//! What happens to drives: they break, go missing, return, join and leave.
//!
//! None of these steps goes through a drive's segments. They leave that to the sweep.

use tokio::time::Instant;

use super::drive::Drive;
use super::state::Pool;
use crate::DriveId;
use crate::format::{DriveRecord, Role};
use crate::queue::{Condition, Fault, Queue};
use crate::store::root_zones::RootZones;

impl Pool {
    /// Notices queues that have broken. Once the store `is_stopping` they break because their
    /// tasks end, which says nothing of their drives.
    pub fn observe_drives(&mut self, is_stopping: bool) {
        let mut missing = Vec::new();
        for (&id, drive) in &mut self.drives.by_id {
            let Some(queue) = &drive.queue else { continue };
            let condition = queue.condition();
            if condition == Condition::Writable {
                continue;
            }
            if let Some(fault) = queue
                .take_fault()
                .filter(|fault| *fault != Fault::Abandoned && !is_stopping)
            {
                tracing::warn!(drive = id, path = ?drive.name, %fault, "a drive has stopped taking writes");
                drive.note_fault(fault);
            }
            drive.writable = false;
            if condition == Condition::Gone {
                drive.detach();
            }
            if condition != Condition::Readable {
                missing.push(id);
            }
        }
        missing
            .into_iter()
            .for_each(|id| self.mark_missing(id, is_stopping));
    }

    pub fn mark_missing(&mut self, id: DriveId, is_stopping: bool) {
        let Some(drive) = self
            .drives
            .by_id
            .get_mut(&id)
            .filter(|drive| drive.is_present())
        else {
            return;
        };
        drive.missing_since = Some(Instant::now());
        if !is_stopping {
            tracing::warn!(drive = id, path = ?drive.name, "a drive is missing");
        }
        self.events.count("drive_missing");
        self.unswept.insert(id);
    }

    /// Gives up the drives that have been missing for longer than `rebuild_grace`.
    pub fn note_overdue_drives(&mut self) {
        let grace = self.config.settings.rebuild_grace;
        for (&id, drive) in &mut self.drives.by_id {
            if !drive.is_overdue
                && drive
                    .missing_since
                    .is_some_and(|since| since.elapsed() >= grace)
            {
                drive.is_overdue = true;
                self.unswept.insert(id);
            }
        }
    }

    /// Gives a missing drive the queue under which it was found again.
    pub fn take_back(&mut self, id: DriveId, queue: Queue, roots: RootZones) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        drive.attach(queue, roots);
        drive.is_returning = true;
        self.events.count("drive_returned");
    }

    /// Notes that a returning drive has been prepared, or will not be soon.
    pub fn end_return(&mut self, id: DriveId) {
        self.drives
            .by_id
            .entry(id)
            .and_modify(|drive| drive.is_returning = false);
    }

    /// Puts a drive to work whose queue has been prepared. Returns false if it has broken again.
    pub fn mark_writable(&mut self, id: DriveId) -> bool {
        let Some(drive) = self.drives.by_id.get_mut(&id) else {
            return false;
        };
        let Some(queue) = drive
            .queue
            .as_ref()
            .filter(|queue| queue.condition() == Condition::Writable)
        else {
            return false;
        };
        let geometry = queue.geometry();
        (drive.writable, drive.is_overdue) = (true, false);
        match drive.geometry.replace(geometry.clone()) {
            Some(old) => (&old.usable - &geometry.usable)
                .iter()
                .for_each(|zone| drive.free.remove(zone)),
            None => {
                (&geometry.usable - drive.members.zones())
                    .iter()
                    .for_each(|zone| drive.free.insert(zone));
                let retired = self.retired.places().filter(|place| place.drive == id);
                retired.for_each(|place| drive.free.remove(place.zone));
            }
        }
        let mut full_zones = &geometry.written - &geometry.offline;
        for &zone in geometry.active.keys() {
            full_zones.remove(zone);
        }
        drive.members.check_all_but(&full_zones);
        if drive.missing_since.take().is_some() {
            self.unswept.insert(id);
        }
        true
    }

    pub fn set_slow(&mut self, id: DriveId, slow: bool) {
        self.drives
            .by_id
            .entry(id)
            .and_modify(|drive| drive.slow = slow);
    }

    pub fn set_role(&mut self, id: DriveId, role: Role) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        drive.record.set_role(role);
        if role == Role::Failed {
            drive.detach();
            self.mark_missing(id, false);
        }
        self.unswept.insert(id);
    }

    /// Adds a spare to the table under the next id.
    pub fn add_drive(&mut self, spare: DriveRecord, queue: Queue, roots: RootZones) -> DriveId {
        let id = self.drives.next_id;
        self.drives.next_id += 1;
        let drive = Drive::present(DriveRecord { id, ..spare }, queue, roots);
        self.drives.by_id.insert(id, drive);
        self.events.count("drive_added");
        id
    }

    /// Leaves a drive that holds no member out of the next root.
    pub fn start_leaving(&mut self, id: DriveId) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        assert_eq!(drive.members.count(), 0, "drive {id} leaves with members");
        drive.leaving = true;
    }

    /// Lets go of the drives that a durable root's `table` has left out.
    pub fn adopt_table(&mut self, table: &[DriveRecord]) {
        self.drives.by_id.retain(|&id, drive| {
            drive.fault.take_if(|_| drive.writable);
            let has_left = drive.leaving && table.iter().all(|record| record.id != id);
            if has_left {
                tracing::info!(drive = id, path = ?drive.name, "a drive has left the pool");
                drive.detach();
            }
            !has_left
        });
    }
}
