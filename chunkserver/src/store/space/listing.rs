//! The zones that a checkpoint lists, and what it promises of the log segments opened in them.
//!
//! Recovery finds such a segment by any of its members. So it can hide only on drives that cannot
//! be searched, and only if those could hold all members of a segment that keeps the promise.

use std::collections::{BTreeMap, BTreeSet};

use crate::DriveId;
use crate::format::Listed;
use crate::store::drives::{Drives, Tally};
use crate::store::segments::Segments;

/// What one checkpoint promises.
struct Promise {
    /// No log segment has fewer members.
    width_min: usize,
    /// No log segment has more members than this in one domain.
    domain_members_max: usize,
    /// The drives' domain generation when the promise was made.
    generation: u64,
    /// The drives that have listed zones.
    drives: BTreeSet<DriveId>,
}

#[derive(Default)]
pub struct ZoneLists {
    /// The promise of the last durable checkpoint.
    durable: Option<Promise>,
    /// The promise of the checkpoint that is being written.
    proposed: Option<Promise>,
}

/// The fewest members that a log segment may be given now. It lets segments narrow around m drives,
/// and for small writes, without waiting for a checkpoint.
pub(super) fn log_width_min(drives: &Drives) -> usize {
    let config = drives.config();
    let writable = drives.iter().filter(|drive| drive.takes_segments());
    drives.reach(writable).clamp(
        config.m() + 1,
        config.k().min(config.target().small_width()),
    )
}

impl ZoneLists {
    /// Lists enough free zones to write `interval_bytes` twice, with every open slot in use.
    /// Returns the lists, and the fewest members that a log segment in them will have.
    pub fn propose(
        &mut self,
        drives: &mut Drives,
        segments: &Segments,
        interval_bytes: u64,
        is_closing: bool,
    ) -> (Vec<Listed>, usize) {
        let config = drives.config();
        let wanted = interval_bytes / (drives.zone_bytes() * config.k() as u64) + 1;
        let per_drive = (2 * wanted * config.width() as u64 / drives.count() as u64).min(200) + 2;
        let mut freed: BTreeMap<DriveId, Vec<u32>> = BTreeMap::new();
        for place in segments.retired().unpinned() {
            freed.entry(place.drive).or_default().push(place.zone);
        }
        let lists = drives.iter_mut().map(|drive| {
            let count = per_drive + drive.slots().clients as u64;
            let freed = freed.remove(&drive.id()).unwrap_or_default();
            Listed {
                drive: drive.id(),
                zones: drive.propose_list(freed, count, is_closing),
            }
        });
        let lists: Vec<Listed> = lists.collect();
        let listed = lists.iter().filter(|list| !list.zones.is_empty());
        let promise = self.proposed.insert(Promise {
            width_min: log_width_min(drives),
            domain_members_max: drives.domain_members_max().unwrap_or(usize::MAX),
            generation: drives.domain_generation(),
            drives: listed.map(|list| list.drive).collect(),
        });
        (lists, promise.width_min)
    }

    /// Lets log segments be opened in the zones that a durable checkpoint lists.
    pub fn adopt(&mut self, drives: &mut Drives, lists: Vec<Listed>) {
        self.durable = self.proposed.take();
        drives.adopt_lists(lists);
    }

    /// The promises that a recovery might go by.
    fn promises(&self) -> impl Iterator<Item = &Promise> {
        self.durable.iter().chain(&self.proposed)
    }

    /// Whether a log segment of `width`, placed by the present rules, keeps every promise.
    pub(super) fn may_open_log(&self, drives: &Drives, width: usize) -> bool {
        let is_kept = |promise: &Promise| {
            width >= promise.width_min && promise.generation == drives.domain_generation()
        };
        self.durable.is_some() && self.promises().all(is_kept)
    }

    /// Whether a drive has gone missing, or the domains have changed, since the zones were listed.
    pub fn is_outdated(&self, drives: &Drives) -> bool {
        self.durable.as_ref().is_some_and(|promise| {
            promise.generation != drives.domain_generation()
                || drives
                    .iter()
                    .any(|drive| !drive.is_present() && promise.drives.contains(&drive.id()))
        })
    }

    /// For each promise, how many more members must be out of reach before a segment could hide,
    /// and the most that one domain counts for.
    fn margins(&self, drives: &Drives) -> impl Iterator<Item = (isize, usize)> {
        self.promises().map(|promise| {
            let is_current = promise.generation == drives.domain_generation();
            let most = if is_current {
                promise.domain_members_max
            } else {
                usize::MAX
            };
            let listed = drives
                .iter()
                .filter(|drive| promise.drives.contains(&drive.id()));
            let unsearchable: Tally = listed.filter(|drive| !drive.votes()).collect();
            (
                promise.width_min as isize - 1 - unsearchable.capped(most) as isize,
                most,
            )
        })
    }

    /// How many more drives can be lost in a crash before the next open has to refuse.
    pub fn margin(&self, drives: &Drives) -> isize {
        let margins = self.margins(drives).map(|(margin, _)| margin);
        margins.min().unwrap_or(isize::MAX)
    }

    /// How many more whole domains can be lost in a crash before the next open has to refuse.
    pub fn domain_margin(&self, drives: &Drives) -> usize {
        let voting = || Tally::from_iter(drives.iter().filter(|drive| drive.votes()));
        let margins = self
            .margins(drives)
            .map(|(margin, most)| voting().losable(margin, most));
        margins.min().unwrap_or(usize::MAX)
    }
}
