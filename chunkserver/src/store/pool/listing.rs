//! The zones that a checkpoint lists, and what it promises of the log segments opened in them.
//!
//! Recovery finds such a segment by any of its members. So it can hide only on drives that cannot
//! be searched, and only if those could hold all members of a segment that keeps the promise.

use std::collections::{BTreeMap, BTreeSet};

use super::domains::Tally;
use super::state::Pool;
use crate::DriveId;
use crate::format::Listed;

#[derive(Clone)]
pub struct Listing {
    /// No log segment has fewer members.
    pub width_min: usize,
    /// Nor more than this many in one domain.
    domain_members_max: usize,
    /// Of the labels and the limit.
    generation: u64,
    /// The drives that have listed zones.
    drives: BTreeSet<DriveId>,
}

impl Pool {
    /// The fewest members that a log segment may be given now. It is no more than k, so that
    /// segments can narrow around m drives without waiting for a checkpoint.
    pub(super) fn log_width_min(&self) -> usize {
        let writable = self.drives.iter().filter(|drive| drive.takes_segments());
        self.drives
            .reach(writable)
            .clamp(self.config.m + 1, self.config.k)
    }

    /// Lists enough free zones to write `interval_bytes` twice, with every open slot in use.
    /// A store that `is_closing` lists none, and nor does an absent drive: nothing can hide there.
    pub fn propose_lists(
        &mut self,
        interval_bytes: u64,
        is_closing: bool,
    ) -> (Vec<Listed>, Listing) {
        let (k, width) = (self.config.k as u64, self.config.width() as u64);
        let segments = interval_bytes / (self.drives.zone_bytes() * k) + 1;
        let per_drive = (2 * segments * width / self.drives.count() as u64).min(200) + 2;
        let mut freed: BTreeMap<DriveId, Vec<u32>> = BTreeMap::new();
        for place in self.retired.unpinned() {
            freed.entry(place.drive).or_default().push(place.zone);
        }
        let lists = self.drives.by_id.iter_mut().map(|(&id, drive)| {
            let count = per_drive + drive.slots().clients as u64;
            let Some(geometry) = drive
                .geometry
                .as_ref()
                .filter(|_| drive.is_present() && !is_closing)
            else {
                drive.free.set_listed([]);
                return Listed {
                    drive: id,
                    zones: Vec::new(),
                };
            };
            // A listed zone that cannot be read leaves the next open in doubt, so no bad one is listed.
            let freed = freed.remove(&id).unwrap_or_default().into_iter();
            let freed = freed.filter(|&zone| geometry.usable.contains(zone));
            Listed {
                drive: id,
                zones: drive.free.propose_list(freed, count),
            }
        });
        let lists: Vec<Listed> = lists.collect();
        let listed = lists.iter().filter(|list| !list.zones.is_empty());
        let listing = Listing {
            width_min: self.log_width_min(),
            domain_members_max: self.drives.domain_members_max().unwrap_or(usize::MAX),
            generation: self.drives.limit.generation,
            drives: listed.map(|list| list.drive).collect(),
        };
        self.proposed_listing = Some(listing.clone());
        (lists, listing)
    }

    /// Lets log segments be opened in the zones that a durable checkpoint lists.
    pub fn adopt_lists(&mut self, lists: Vec<Listed>) {
        self.listing = self.proposed_listing.take();
        for list in lists {
            self.drives
                .by_id
                .entry(list.drive)
                .and_modify(|drive| drive.free.set_listed(list.zones));
        }
    }

    /// How many segments fit the listed zones that are left.
    pub fn listed_segments(&self) -> u64 {
        self.drives.placeable_by(|drive| drive.free.listed_count())
    }

    /// The listings that a recovery might go by.
    fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.listing.iter().chain(&self.proposed_listing)
    }

    /// Whether a log segment of `width`, placed by the present rules, keeps every promise.
    pub(super) fn may_open_log(&self, width: usize) -> bool {
        let is_kept = |listing: &Listing| {
            width >= listing.width_min && listing.generation == self.drives.limit.generation
        };
        self.listing.is_some() && self.listings().all(is_kept)
    }

    /// Whether a drive has come or gone since the zones were listed.
    pub fn listing_is_outdated(&self) -> bool {
        self.listing.as_ref().is_some_and(|listing| {
            let mut drives = self.drives.iter();
            listing.generation != self.drives.limit.generation
                || drives.any(|drive| !drive.is_present() && listing.drives.contains(&drive.id()))
        })
    }

    /// For each listing, how many more members must be out of reach before a segment could hide,
    /// and the most that one domain counts for.
    fn listing_margins(&self) -> impl Iterator<Item = (isize, usize)> {
        self.listings().map(|listing| {
            let is_current = listing.generation == self.drives.limit.generation;
            let most = if is_current {
                listing.domain_members_max
            } else {
                usize::MAX
            };
            let listed = self
                .drives
                .iter()
                .filter(|drive| listing.drives.contains(&drive.id()));
            let unsearchable: Tally = listed.filter(|drive| !drive.votes()).collect();
            (
                listing.width_min as isize - 1 - unsearchable.capped(most) as isize,
                most,
            )
        })
    }

    /// How many more drives can be lost in a crash before the next open has to refuse.
    pub fn listing_margin(&self) -> isize {
        let margins = self.listing_margins().map(|(margin, _)| margin);
        margins.min().unwrap_or(isize::MAX)
    }

    /// The same for whole domains.
    pub(super) fn listing_domain_margin(&self) -> usize {
        let voting = || Tally::from_iter(self.drives.iter().filter(|drive| drive.votes()));
        let margins = self
            .listing_margins()
            .map(|(margin, most)| voting().losable(margin, most));
        margins.min().unwrap_or(usize::MAX)
    }
}
