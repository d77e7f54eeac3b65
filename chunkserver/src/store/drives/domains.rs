//! Failure domains: the limit of m members of a segment in each, and what may be lost with one.

use smallvec::SmallVec;
use zone_alloc::{placeable_in_domains, placeable_segments};

use super::drive::Drive;
use super::table::Drives;
use crate::DriveId;
use crate::limits::SHARDS_MAX;
use crate::store::target::Target;

/// How many drives each domain has, among some drives.
#[derive(Default)]
pub struct Tally(SmallVec<[(usize, usize); SHARDS_MAX]>);

impl<'a> FromIterator<&'a Drive> for Tally {
    fn from_iter<I: IntoIterator<Item = &'a Drive>>(drives: I) -> Self {
        let mut tally = Self::default();
        for drive in drives {
            match tally
                .0
                .iter_mut()
                .find(|(domain, _)| *domain == drive.domain)
            {
                Some((_, count)) => *count += 1,
                None => tally.0.push((drive.domain, 1)),
            }
        }
        tally
    }
}

impl Tally {
    /// How many of the drives share a domain with `drive`.
    pub fn beside(&self, drive: &Drive) -> usize {
        let found = self.0.iter().find(|(domain, _)| *domain == drive.domain);
        found.map_or(0, |&(_, count)| count)
    }

    /// How many of the drives are left if each domain keeps `most`.
    pub fn capped(&self, most: usize) -> usize {
        self.0.iter().map(|&(_, count)| count.min(most)).sum()
    }

    /// How many domains can go, largest first, without taking more than `margin` drives. A domain
    /// counts for `most` drives at most.
    pub fn losable(mut self, margin: isize, most: usize) -> usize {
        self.0
            .sort_unstable_by_key(|&(_, count)| std::cmp::Reverse(count));
        let mut left = margin;
        let losable = self.0.iter().take_while(|&&(_, count)| {
            left -= count.min(most) as isize;
            left >= 0
        });
        losable.count()
    }
}

impl Drives {
    pub fn has_domain_limit(&self) -> bool {
        self.limit.is_on
    }

    pub fn wants_domain_limit(&self) -> bool {
        self.limit.is_wanted
    }

    /// Changes whenever a label, the domain limit or the pool's code does.
    pub fn domain_generation(&self) -> u64 {
        self.limit.generation
    }

    pub fn has_labels(&self) -> bool {
        self.has_labels
    }

    pub fn domain_count(&self) -> usize {
        self.domain_count
    }

    /// The most members that a new segment may have in one domain.
    pub fn domain_members_max(&self) -> Option<usize> {
        self.limit.is_on.then_some(self.config.m())
    }

    /// The most members that one segment can have on these drives, however wide it is.
    pub fn reach<'a>(&self, drives: impl IntoIterator<Item = &'a Drive>) -> usize {
        match self.domain_members_max() {
            Some(most) => Tally::from_iter(drives).capped(most),
            None => drives.into_iter().count(),
        }
    }

    /// The members of a new segment on these drives.
    pub fn width_on<'a>(&self, drives: impl IntoIterator<Item = &'a Drive>) -> usize {
        self.reach(drives).min(self.config.width())
    }

    /// How many segments fit the eligible drives, by some count of each one's zones.
    pub fn placeable_by(&self, zones: impl Fn(&Drive) -> u64) -> u64 {
        let drives = self.eligible();
        let width = self.width_on(drives.iter().copied());
        let Some(most) = self.domain_members_max() else {
            return placeable_segments(&drives.into_iter().map(zones).collect::<Vec<_>>(), width);
        };
        let mut domains = vec![Vec::new(); self.domain_count];
        for drive in drives {
            domains[drive.domain].push(zones(drive));
        }
        placeable_in_domains(&domains, width, most)
    }

    /// The drives of the table that share a domain with `drive`, which is one of them.
    pub fn domain_of(&self, drive: &Drive) -> impl Iterator<Item = &Drive> + Clone {
        let domain = drive.domain;
        self.iter().filter(move |other| other.domain == domain)
    }

    /// Whether a drive is missing with all others of its domain. Such drives have lost power
    /// or a cable more likely than their data.
    pub fn is_domain_missing(&self, drive: &Drive) -> bool {
        let mut domain = self.domain_of(drive);
        domain.clone().count() > 1 && !domain.any(Drive::is_present)
    }

    /// How many whole domains can go before no root can be written.
    pub fn domain_quorum_margin(&self) -> usize {
        let voting = self.iter().filter(|drive| drive.keeps_roots());
        Tally::from_iter(voting).losable(self.quorum_margin_of(Drive::keeps_roots), usize::MAX)
    }

    /// Moves a drive to a failure domain. From then on the operator wants the limit.
    pub fn set_domain(&mut self, id: DriveId, domain: String) {
        let drive = self.by_id.get_mut(&id).expect("the caller found it");
        drive.record.domain = domain;
        self.limit.is_wanted = true;
        self.review_table();
        self.reassess_domains();
    }

    pub fn turn_on_domain_limit(&mut self) {
        self.limit.is_on = true;
        self.limit.is_wanted = true;
        self.review_table();
        self.reassess_domains();
    }

    /// Gives the pool another code. Log segments wait for a checkpoint that promises it.
    pub fn set_target(&mut self, target: Target) {
        self.config.set_target(target);
        self.refresh();
        self.reassess_domains();
    }

    /// How many segments of `width` would fit the free zones, with `most` members in a domain.
    pub fn free_segments_under_limit(&self, width: usize, most: usize) -> u64 {
        let mut domains = vec![Vec::new(); self.domain_count];
        for drive in self.eligible() {
            domains[drive.domain].push(drive.free.count());
        }
        placeable_in_domains(&domains, width, most)
    }

    /// Takes in a change of the drive table, which may rule the limit out.
    pub(super) fn review_table(&mut self) {
        let before = (self.limit.is_on, self.has_labels);
        self.refresh();
        if before != (self.limit.is_on, self.has_labels) {
            self.reassess_domains();
        }
    }

    fn reassess_domains(&mut self) {
        self.limit.generation += 1;
        self.unswept.extend(self.by_id.keys());
    }
}
