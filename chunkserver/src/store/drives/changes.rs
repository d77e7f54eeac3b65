//! What happens to drives: they break, go missing, return, join and leave.
//!
//! None of these steps goes through a drive's segments. They leave that to the sweep.

use std::time::Duration;

use tokio::time::Instant;
use zone_alloc::ZoneAddress;

use super::departures::Departure;
use super::drive::{Drive, Freshness};
use super::root_zones::Label;
use super::table::Drives;
use crate::DriveId;
use crate::format::{DriveNote, DriveRecord, DriveRole};
use crate::queue::{Condition, Fault, Queue};
use crate::store::ids::CheckpointNumber;

fn is_ready_to_record(drive: &Drive) -> bool {
    drive.freshness == Freshness::Stale && drive.writable && !drive.members.has_unchecked()
}

impl Drives {
    /// Notices queues that have broken. Once the store `is_stopping` they break because their
    /// tasks end, which says nothing of their drives.
    pub fn observe(&mut self, is_stopping: bool) {
        let mut missing = Vec::new();
        for (&id, drive) in &mut self.by_id {
            let Some(queue) = &drive.queue else { continue };
            let condition = queue.condition();
            if condition == Condition::Writable {
                continue;
            }
            if let Some(fault) = queue
                .take_fault()
                .filter(|fault| *fault != Fault::Abandoned && !is_stopping)
            {
                tracing::warn!(%fault, "{} has stopped taking writes", drive.describe());
                drive.note_fault(fault);
            }
            drive.writable = false;
            if condition == Condition::Detached {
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
        let Some(drive) = self.by_id.get_mut(&id).filter(|drive| drive.is_present()) else {
            return;
        };
        drive.missing_since = Some(Instant::now());
        if !is_stopping {
            tracing::warn!("{} is missing", drive.describe());
        }
        self.events.count("drive_missing");
        self.unswept.insert(id);
    }

    /// Gives up the drives that have been missing for longer than `rebuild_grace`, unless their
    /// whole domain is.
    pub fn note_overdue_drives(&mut self) {
        let grace = self.config.settings.rebuild_grace;
        let overdue = self.iter().filter(|drive| {
            !drive.is_overdue
                && drive
                    .missing_since
                    .is_some_and(|since| since.elapsed() >= grace)
                && !self.is_domain_missing(drive)
        });
        for id in overdue.map(Drive::id).collect::<Vec<_>>() {
            self.by_id
                .entry(id)
                .and_modify(|drive| drive.is_overdue = true);
            self.unswept.insert(id);
        }
    }

    /// Gives a missing drive the queue under which it was found again.
    pub fn take_back(&mut self, id: DriveId, queue: Queue, label: Label) {
        let drive = self.by_id.get_mut(&id).expect("the caller found it");
        drive.attach(queue, label);
        drive.is_returning = true;
        self.want_review(id);
        self.events.count("drive_returned");
    }

    /// Notes that a returning drive has been prepared, or will not be soon.
    pub fn end_return(&mut self, id: DriveId) {
        self.by_id
            .entry(id)
            .and_modify(|drive| drive.is_returning = false);
    }

    /// Puts a drive to work whose queue has been prepared. Returns false if it has broken again.
    /// The `retired` zones hold no member, and are not free yet.
    pub fn mark_writable(
        &mut self,
        id: DriveId,
        retired: impl Iterator<Item = ZoneAddress>,
    ) -> bool {
        let Some(drive) = self.by_id.get_mut(&id) else {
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
        drive.writable = true;
        drive.is_overdue = false;
        match drive.geometry.replace(geometry.clone()) {
            Some(old) => (&old.usable - &geometry.usable)
                .iter()
                .for_each(|zone| drive.free.remove(zone)),
            None => {
                (&geometry.usable - drive.members.zones())
                    .iter()
                    .for_each(|zone| drive.free.insert(zone));
                let retired = retired.filter(|place| place.drive == id);
                retired.for_each(|place| drive.free.remove(place.zone));
            }
        }
        let mut full_zones = &geometry.written - &geometry.offline;
        for &zone in geometry.active.keys() {
            full_zones.remove(zone);
        }
        if drive.freshness == Freshness::Stale {
            full_zones.clear();
            self.events.count("drive_found_stale");
        }
        drive.members.check_all_but(&full_zones);
        if drive.missing_since.take().is_some() {
            self.unswept.insert(id);
        }
        self.review_table();
        true
    }

    pub fn set_slow(&mut self, id: DriveId, slow: bool) {
        self.by_id.entry(id).and_modify(|drive| drive.slow = slow);
        self.is_starved = false;
    }

    /// Stops going around slow and draining drives, which takes space. Returns whether that makes
    /// any more drives eligible.
    pub fn use_all_drives(&mut self) -> bool {
        let before = self.eligible().len();
        self.is_starved = true;
        self.eligible().len() > before
    }

    /// Whether all members of a stale drive are marked as damaged, and no checkpoint says so yet.
    pub fn has_stale_drive_to_record(&self) -> bool {
        self.iter().any(is_ready_to_record)
    }

    /// Notes that `checkpoint` records the stale drives whose members are all marked.
    pub fn record_stale_drives(&mut self, checkpoint: CheckpointNumber) {
        for drive in self
            .by_id
            .values_mut()
            .filter(|drive| is_ready_to_record(drive))
        {
            drive.freshness = Freshness::Recorded(checkpoint);
        }
    }

    /// Lets the stale drives vote again that the checkpoint `durable` records. Returns whether
    /// there were any.
    pub fn trust_recorded_drives(&mut self, durable: CheckpointNumber) -> bool {
        let recorded = self.by_id.values_mut().filter(
            |drive| matches!(drive.freshness, Freshness::Recorded(number) if number <= durable),
        );
        recorded
            .map(|drive| drive.freshness = Freshness::Fresh)
            .count()
            > 0
    }

    pub fn set_role(&mut self, id: DriveId, role: DriveRole) {
        let drive = self.by_id.get_mut(&id).expect("the caller found it");
        drive.record.set_role(role);
        if role == DriveRole::Failed {
            drive.detach();
            self.mark_missing(id, false);
        }
        self.is_starved = false;
        self.unswept.insert(id);
        self.review_table();
    }

    /// Adds a spare to the table under the next id.
    pub fn add(&mut self, spare: DriveRecord, queue: Queue, label: Label) -> DriveId {
        let id = self.next_id;
        self.next_id += 1;
        let drive = Drive::new(DriveRecord { id, ..spare }, DriveNote::default());
        self.by_id.insert(id, drive.present(queue, label));
        self.review_table();
        self.events.count("drive_added");
        id
    }

    /// Leaves a drive that holds no member out of the next root.
    pub fn start_leaving(&mut self, id: DriveId) {
        let drive = self.by_id.get_mut(&id).expect("the caller found it");
        assert_eq!(drive.members.count(), 0, "drive {id} leaves with members");
        drive.leaving = true;
    }

    /// Lets go of the drives that a durable root's `table` has left out.
    pub fn adopt_table(&mut self, table: &[DriveRecord]) {
        self.by_id.retain(|&id, drive| {
            drive.fault.take_if(|_| drive.writable);
            let has_left = drive.leaving && table.iter().all(|record| record.id != id);
            if has_left {
                tracing::info!("{} has left the pool", drive.describe());
                drive.detach();
                self.departures.0.push(Departure::of(drive));
            }
            !has_left
        });
        self.review_table();
    }

    /// Gives a failed drive a queue that is only read.
    pub fn attach_last_resort(&mut self, id: DriveId, queue: Queue) {
        let drive = self.by_id.get_mut(&id).expect("the caller found it");
        drive.name = queue.name().into();
        drive.last_resort = Some(queue);
        self.want_review(id);
        self.unswept.insert(id);
    }

    /// Lets go of the last resorts that do not answer, or of all unless they `are_needed`.
    pub fn release_last_resorts(&mut self, are_needed: bool, io_timeout: Duration) {
        let is_useless = |queue: &mut Queue| {
            !are_needed
                || queue.condition() != Condition::Readable
                || queue.silence().is_some_and(|silence| silence >= io_timeout)
        };
        for drive in self.by_id.values_mut() {
            let released = drive.last_resort.take_if(is_useless);
            released.inspect(Queue::release);
        }
    }

    /// Has all lost chunks checked anew, now that a drive is back.
    pub fn want_review(&mut self, id: DriveId) {
        self.unreviewed.insert(id);
    }

    /// A drive that is back, and may hold bytes of chunks which count as lost.
    pub fn unreviewed_drive(&self) -> Option<DriveId> {
        self.unreviewed.first().copied()
    }

    pub fn mark_reviewed(&mut self, id: DriveId) {
        self.unreviewed.remove(&id);
    }

    /// Lets the stale drives vote at once, and returns them. The caller ends all their members.
    pub fn trust_stale_drives(&mut self) -> Vec<DriveId> {
        let stale = self.iter_mut().filter(|drive| drive.is_stale());
        let trust = |drive: &mut Drive| {
            drive.freshness = Freshness::Fresh;
            drive.id()
        };
        stale.map(trust).collect()
    }

    /// Whether a change of some drive has yet to be taken up by the sweep.
    pub fn has_unswept(&self) -> bool {
        !self.unswept.is_empty() || self.iter().any(|drive| drive.members.has_unchecked())
    }

    /// Takes a drive whose segments have to be assessed again.
    pub fn take_unswept(&mut self) -> Option<DriveId> {
        self.unswept.pop_first()
    }
}
