//! The drive table, and what follows from all drives together.

use std::collections::BTreeMap;
use std::sync::Arc;

use zone_alloc::placeable_segments;

use super::drive::Drive;
use super::layout::Member;
use crate::format::{DriveRecord, Role};
use crate::queue::{Fault, Queue};
use crate::store::config::PoolConfig;
use crate::store::errors::no_such_drive;
use crate::{DriveId, DriveState, Error, ErrorKind, Result};

pub struct Drives {
    config: Arc<PoolConfig>,
    pub(super) by_id: BTreeMap<DriveId, Drive>,
    /// The id for the next drive that is added.
    pub(super) next_id: DriveId,
}

impl Drives {
    pub fn new(config: Arc<PoolConfig>, drives: Vec<Drive>, next_id: DriveId) -> Self {
        let by_id = drives
            .into_iter()
            .map(|drive| (drive.id(), drive))
            .collect();
        Self {
            config,
            by_id,
            next_id,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Drive> + Clone {
        self.by_id.values()
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: DriveId) -> Option<&Drive> {
        self.by_id.get(&id)
    }

    /// Like [`get`](Self::get), for an id that a user gave.
    pub fn find(&self, id: DriveId) -> Result<&Drive> {
        self.get(id).ok_or_else(|| no_such_drive(id))
    }

    /// The drive that a member lies on.
    pub fn of(&self, member: &Member) -> Option<&Drive> {
        self.get(member.place?.drive)
    }

    /// The queues of the drives that are open.
    pub fn queues(&self) -> Vec<Queue> {
        self.iter().filter_map(Drive::queue).cloned().collect()
    }

    pub fn next_id(&self) -> DriveId {
        self.next_id
    }

    /// The drive table that the next root will hold.
    pub fn table(&self) -> Vec<DriveRecord> {
        self.staying().cloned().collect()
    }

    pub fn has_table(&self, table: &[DriveRecord]) -> bool {
        self.staying().eq(table)
    }

    fn staying(&self) -> impl Iterator<Item = &DriveRecord> {
        self.iter()
            .filter(|drive| !drive.leaving)
            .map(Drive::record)
    }

    /// The smallest zone capacity of any drive.
    pub fn zone_bytes(&self) -> u64 {
        self.iter()
            .map(|drive| drive.record.zone_bytes)
            .min()
            .unwrap_or(0)
    }

    /// The drives that new segments go to: slow and draining ones only if there are too few others.
    pub fn eligible(&self) -> Vec<&Drive> {
        let reluctance = |drive: &Drive| (drive.role() == Role::Draining, drive.slow);
        let mut drives: Vec<_> = self.iter().filter(|drive| drive.takes_segments()).collect();
        drives.sort_by_key(|drive| reluctance(drive));
        let willing = drives.partition_point(|drive| reluctance(drive) == (false, false));
        drives.truncate(willing.max(self.config.min_write_shards));
        drives
    }

    /// How many segments fit, by some count of each eligible drive's zones.
    pub fn placeable_by(&self, zones: impl Fn(&Drive) -> u64) -> u64 {
        self.placeable(self.eligible().into_iter().map(zones).collect())
    }

    fn placeable(&self, zones: Vec<u64>) -> u64 {
        placeable_segments(&zones, self.config.width().min(zones.len()))
    }

    /// How many segments the pool holds. Drives on their way out count only to make up k+m.
    pub fn total_segments(&self) -> u64 {
        let mut drives: Vec<_> = self
            .iter()
            .map(|drive| (drive.role() != Role::Active, drive.zones()))
            .collect();
        drives.sort_unstable();
        let active = drives.partition_point(|&(leaving, _)| !leaving);
        drives.truncate(active.max(self.config.width()));
        self.placeable(drives.into_iter().map(|(_, zones)| zones).collect())
    }

    /// How many more drives can go missing before no root can be written.
    pub fn quorum_margin(&self) -> isize {
        let voters = self.iter().filter(|drive| drive.role() != Role::WrittenOff);
        let present = voters.clone().filter(|drive| drive.is_present()).count();
        present as isize - self.config.quorum(voters.count()) as isize
    }

    pub fn has_quorum(&self) -> bool {
        self.quorum_margin() >= 0
    }

    /// Whether enough drives take writes this moment.
    pub fn can_write_root(&self) -> bool {
        self.quorum_margin() >= self.recovering_count() as isize
    }

    /// Whether a drive is about to take writes again, or to be found missing.
    pub fn any_is_recovering(&self) -> bool {
        self.recovering_count() > 0
    }

    fn recovering_count(&self) -> usize {
        self.iter()
            .filter(|drive| drive.is_present() && !drive.writable)
            .count()
    }

    /// An error that names the drives to blame.
    pub fn error(&self, kind: ErrorKind, what: &str) -> Error {
        if let Some(drive) = self
            .iter()
            .find(|drive| drive.fault == Some(Fault::HostFull))
        {
            let name = drive.describe();
            let message =
                format!("{what}: the filesystem under {name} is out of space; free some there");
            return Error::new(ErrorKind::PoolFull, message);
        }
        let causes = self.iter().filter_map(|drive| match drive.state() {
            DriveState::Failed => Some(format!("{} has failed", drive.describe())),
            DriveState::Missing => Some(format!("{} is missing", drive.describe())),
            _ => Some(format!("{}: {}", drive.describe(), drive.fault.as_ref()?)),
        });
        let causes: Vec<String> = causes.take(32).collect();
        let separator = if causes.is_empty() { "" } else { ": " };
        Error::new(kind, format!("{what}{separator}{}", causes.join("; ")))
    }

    /// An `Unavailable` error that names the drives to blame.
    pub fn unavailable(&self, what: &str) -> Error {
        self.error(ErrorKind::Unavailable, what)
    }
}
