//! The drives that have left the table, and whether they were erased.

use tokio::time::Instant;

use super::drive::Drive;

use crate::DriveId;
use crate::format::{DriveNote, DriveRole, Root};

#[derive(Clone)]
pub struct Departure {
    pub id: DriveId,
    pub uid: u64,
    /// Where the drive was last opened.
    pub path: String,
    pub serial: String,
    pub description: String,
    /// The store has itself moved or freed all that the drive held.
    pub is_superseded: bool,
    pub since: Instant,
    /// `None` until erasing has been tried. An error says why the drive still holds data.
    pub erased: Option<Result<(), String>>,
}

impl Departure {
    pub(super) fn of(drive: &Drive) -> Self {
        Self {
            id: drive.id(),
            uid: drive.record.uid,
            path: drive.name.clone(),
            serial: drive.record.serial.clone(),
            description: drive.describe(),
            // A recovery that rebuilds the index does not know what the failed drives hold.
            is_superseded: match drive.role() {
                DriveRole::Active | DriveRole::Draining => true,
                DriveRole::Failed => drive.has_known_members,
                DriveRole::WrittenOff => false,
            },
            since: Instant::now(),
            erased: None,
        }
    }
}

/// Oldest first.
#[derive(Default)]
pub struct Departures(pub(super) Vec<Departure>);

impl Departures {
    pub fn newest_first(&self) -> impl Iterator<Item = &Departure> {
        self.0.iter().rev()
    }

    /// Notes a drive at `path` that had left before the store opened, and still has its root `own`.
    /// Nothing says any more whether its data was moved or given up, so it is not erased.
    pub fn note_earlier(&mut self, own: &Root, path: &str) {
        let mut records = own.drives.iter();
        if let Some(record) = records.find(|record| record.uid == own.drive_uid) {
            let note = DriveNote {
                path: path.into(),
                ..DriveNote::default()
            };
            self.0.push(Departure {
                erased: Some(Err("it left before the server started".into())),
                ..Departure::of(&Drive::new(record.clone(), note))
            });
        }
    }

    pub fn erased_drives(&self) -> Vec<DriveId> {
        let departures = self.0.iter();
        let erased = departures.filter(|departure| departure.erased == Some(Ok(())));
        erased.map(|departure| departure.id).collect()
    }

    /// The first drive that has left, and that nobody has tried to erase yet.
    pub fn drive_to_erase(&self) -> Option<&Departure> {
        let mut departures = self.0.iter();
        departures.find(|departure| departure.erased.is_none())
    }

    pub fn note_erasure(&mut self, id: DriveId, outcome: Result<(), String>) {
        let mut departures = self.0.iter_mut();
        if let Some(departure) = departures.find(|departure| departure.id == id) {
            departure.erased = Some(outcome);
        }
    }
}
