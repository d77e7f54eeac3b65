//! The drive table, and what follows from all drives together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zone_alloc::ZoneAddress;

use super::departures::Departures;
use super::drive::Drive;
use super::quorum::quorum_margin;
use super::sizing::Sizing;
use crate::format::{Code, DriveRecord, DriveRole, Root};
use crate::queue::{Fault, Queue};
use crate::store::config::PoolConfig;
use crate::store::errors::no_such_drive;
use crate::store::events::Events;
use crate::store::target::Target;
use crate::{DriveId, DriveState, Error, ErrorKind, Result};

/// From this many drives on, the index has one parity shard more than the data.
const EXTRA_PARITY_DRIVES: usize = 24;

/// Whether placement keeps to m members in a domain.
#[derive(Clone, Copy, Default)]
pub(super) struct DomainLimit {
    pub is_on: bool,
    /// The limit is to come on even if that costs capacity.
    pub is_wanted: bool,
    /// Counts the changes of the limit and of the labels.
    pub generation: u64,
}

pub struct Drives {
    pub(super) config: Arc<PoolConfig>,
    pub(super) events: Events,
    pub(super) by_id: BTreeMap<DriveId, Drive>,
    /// The id for the next drive that is added.
    pub(super) next_id: DriveId,
    pub(super) limit: DomainLimit,
    /// Writers have run out of space, so slow drives are waited for and segments are not narrowed.
    pub(super) is_starved: bool,
    pub departures: Departures,
    /// The drives that have changed state, and whose segments the sweep has yet to list.
    pub(super) unswept: BTreeSet<DriveId>,
    /// Drives that can be read again, and whose lost chunks are yet to be checked anew.
    pub(super) unreviewed: BTreeSet<DriveId>,
    // `refresh` works these out from the table.
    pub(super) has_labels: bool,
    pub(super) domain_count: usize,
    total_segments: u64,
}

impl Drives {
    /// The `drives` of a root's table.
    pub fn new(config: Arc<PoolConfig>, events: Events, drives: Vec<Drive>, root: &Root) -> Self {
        let mut drives = Self {
            config,
            events,
            by_id: drives
                .into_iter()
                .map(|drive| (drive.id(), drive))
                .collect(),
            next_id: root.next_drive,
            limit: DomainLimit {
                is_on: root.has_domain_limit,
                is_wanted: root.wants_domain_limit,
                generation: 0,
            },
            is_starved: false,
            departures: Departures::default(),
            unswept: BTreeSet::new(),
            unreviewed: BTreeSet::new(),
            has_labels: false,
            domain_count: 0,
            total_segments: 0,
        };
        drives.refresh();
        drives
    }

    /// Works out again what follows from the table and the drives' sizes.
    pub(super) fn refresh(&mut self) {
        let mut numbers = BTreeMap::new();
        for (&id, drive) in &mut self.by_id {
            let label = drive.record.domain.clone();
            let next = numbers.len();
            let alone = label.is_empty().then_some(id);
            drive.domain = *numbers.entry((label, alone)).or_insert(next);
        }
        self.domain_count = numbers.len();
        self.has_labels = numbers.keys().any(|(_, alone)| alone.is_none());
        let sizing = self.sizing(|_| {});
        self.limit.is_on &= sizing.domain_trouble().is_none();
        self.total_segments = sizing.segments(self.limit.is_on);
    }

    /// What the table would allow after a `change`.
    pub fn sizing(&self, change: impl FnOnce(&mut Vec<DriveRecord>)) -> Sizing {
        self.sizing_under(self.config.target(), change)
    }

    /// The same, if the pool had the code of `target`.
    pub fn sizing_under(
        &self,
        target: Target,
        change: impl FnOnce(&mut Vec<DriveRecord>),
    ) -> Sizing {
        let records = self
            .iter()
            .filter(|drive| !drive.leaving)
            .map(|drive| DriveRecord {
                zones: drive.zones() as u32,
                ..drive.record.clone()
            });
        let mut records = records.collect();
        change(&mut records);
        Sizing::new(target.k, target.m, records)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Drive> + Clone {
        self.by_id.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Drive> {
        self.by_id.values_mut()
    }

    pub fn config(&self) -> &Arc<PoolConfig> {
        &self.config
    }

    pub fn next_id(&self) -> DriveId {
        self.next_id
    }

    /// The code of a segment of `width` members that holds the checkpoint or the index's pages, in
    /// a pool whose data has `m` parity shards. In a large pool it has one more, because the loss of
    /// it would cost far more than data.
    pub fn index_code(&self, width: usize, m: usize) -> Code {
        let parity_shards = m + usize::from(self.count() >= EXTRA_PARITY_DRIVES && width >= m + 2);
        Code {
            data_shards: width.saturating_sub(parity_shards),
            parity_shards,
        }
    }

    /// Whether such a segment was made when the pool was smaller or had less parity, or by an older
    /// release.
    pub fn lacks_index_parity(&self, code: Code) -> bool {
        code.parity_shards < self.index_code(code.width(), self.config.m()).parity_shards
    }

    /// Whether there are the drives for two segments or more.
    pub fn is_wide(&self) -> bool {
        self.count() >= 2 * self.config.width()
    }

    /// Whether the drives have heads to move.
    pub fn seek(&self) -> bool {
        self.iter()
            .filter_map(Drive::queue)
            .any(|queue| queue.info().rotational)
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

    /// The drive of a member's zone, if the member has one.
    pub fn at(&self, place: Option<ZoneAddress>) -> Option<&Drive> {
        self.get(place?.drive)
    }

    pub fn at_mut(&mut self, place: ZoneAddress) -> Option<&mut Drive> {
        self.by_id.get_mut(&place.drive)
    }

    /// The queues of the drives that are open.
    pub fn queues(&self) -> Vec<Queue> {
        self.iter().filter_map(Drive::read_queue).cloned().collect()
    }

    /// Whether a request may be waiting for some drive to spin up.
    pub fn may_be_spinning_up(&self) -> bool {
        let mut queues = self.iter().filter_map(Drive::read_queue);
        queues.any(Queue::may_be_spinning_up)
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
        let config = &self.config;
        let reluctance = |drive: &Drive| {
            (
                drive.role() == DriveRole::Draining,
                drive.slow && !self.is_starved,
            )
        };
        let mut drives: Vec<_> = self.iter().filter(|drive| drive.takes_segments()).collect();
        drives.sort_by_key(|drive| reluctance(drive));
        let willing = drives.partition_point(|drive| reluctance(drive) == (false, false));
        let width_min = if self.is_starved {
            config.width()
        } else {
            config.k()
        };
        self.first_and_needed(drives, willing, config.min_write_shards(), width_min)
    }

    /// Keeps the `first` drives, and as few of the rest as it takes to have `count_min` that can
    /// hold a segment of `width_min`.
    pub fn first_and_needed<'a>(
        &self,
        mut drives: Vec<&'a Drive>,
        first: usize,
        count_min: usize,
        width_min: usize,
    ) -> Vec<&'a Drive> {
        for drive in drives.split_off(first) {
            let is_too_few = drives.len() < count_min;
            let reach = self.reach(drives.iter().copied());
            if !is_too_few && reach >= width_min {
                break;
            } else if is_too_few || self.reach(drives.iter().copied().chain([drive])) > reach {
                drives.push(drive);
            }
        }
        drives
    }

    /// The data shards of a segment that is opened now.
    pub fn data_shards(&self) -> usize {
        self.width_on(self.eligible())
            .saturating_sub(self.config.m())
            .max(1)
    }

    /// How many segments of full width the pool holds.
    pub fn total_segments(&self) -> u64 {
        self.total_segments
    }

    /// How many more drives can go missing before no root can be written.
    pub fn quorum_margin(&self) -> isize {
        self.quorum_margin_of(Drive::votes)
    }

    /// How many more drives pass a test than make a quorum.
    pub fn quorum_margin_of(&self, test: impl Fn(&Drive) -> bool) -> isize {
        self.margin_among(self.iter(), test)
    }

    fn margin_among<'a>(
        &self,
        table: impl Iterator<Item = &'a Drive>,
        test: impl Fn(&Drive) -> bool,
    ) -> isize {
        quorum_margin(table.map(Drive::record), self.config.m(), |record| {
            test(&self.by_id[&record.id])
        })
    }

    pub fn has_quorum(&self) -> bool {
        self.quorum_margin() >= 0
    }

    /// Whether the table would still have a quorum, and so could be opened, once a drive has left it.
    pub fn has_quorum_without(&self, id: DriveId) -> bool {
        let rest = self.iter().filter(|drive| drive.id() != id);
        self.margin_among(rest, Drive::votes) >= 0
    }

    /// Whether enough drives take writes this moment.
    pub fn can_write_root(&self) -> bool {
        self.quorum_margin_of(|drive| drive.votes() && drive.writable) >= 0
    }

    /// Whether a drive is about to take writes again, or to be found missing.
    pub fn any_is_recovering(&self) -> bool {
        self.iter()
            .any(|drive| drive.is_present() && !drive.writable)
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
            _ if drive.is_stale() => Some(format!("{} is an old copy", drive.describe())),
            _ if drive.has_bad_root_zone() => {
                Some(format!("{} has lost a root zone", drive.describe()))
            }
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
