//! Failure domains: the limit of m members of a segment in each, and what may be lost with one.

use smallvec::SmallVec;
use zone_alloc::{placeable_in_domains, placeable_segments};

use super::drive::Drive;
use super::drives::Drives;
use super::layout::Segment;
use super::state::Pool;
use crate::DriveId;
use crate::limits::SHARDS_MAX;

/// Whether placement keeps to m members in a domain.
#[derive(Clone, Copy, Default)]
pub(super) struct DomainLimit {
    pub is_on: bool,
    /// It is to come on even if that costs capacity.
    pub is_wanted: bool,
    /// Counts the changes of the limit and of the labels.
    pub generation: u64,
}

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

    /// The most members that a new segment may have in one domain.
    pub fn domain_members_max(&self) -> Option<usize> {
        self.limit.is_on.then_some(self.config.m)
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

    /// Whether a drive is away together with all others of its domain. Such drives have lost power
    /// or a cable more likely than their data.
    pub fn is_domain_absent(&self, drive: &Drive) -> bool {
        let mut domain = self.domain_of(drive);
        domain.clone().count() > 1 && !domain.any(Drive::is_present)
    }

    /// How many whole domains can go before no root can be written.
    pub fn domain_quorum_margin(&self) -> usize {
        let voting = self.iter().filter(|drive| drive.keeps_roots());
        Tally::from_iter(voting).losable(self.quorum_margin_of(Drive::keeps_roots), usize::MAX)
    }
}

impl Pool {
    /// The drives that hold a segment's members.
    fn drives_of<'a>(&'a self, segment: &'a Segment) -> impl Iterator<Item = &'a Drive> {
        let members = segment.layout().members.iter();
        members.filter_map(|member| self.drives.of(member))
    }

    /// How many members of a segment have to move for it to keep the domain limit.
    pub(super) fn crowding(&self, segment: &Segment) -> usize {
        if !self.drives.limit.is_on {
            return 0;
        }
        self.drives_of(segment).count() - self.drives.reach(self.drives_of(segment))
    }

    /// How many whole domains a segment can lose. `None` in a pool without labels.
    pub(super) fn domain_margin_of(&self, segment: &Segment) -> Option<u8> {
        if !self.drives.has_labels || segment.is_set_aside {
            return None;
        }
        let members = segment.layout().members.iter();
        let sound = members.filter(|member| self.is_sound(member, segment.length));
        let tally: Tally = sound.filter_map(|member| self.drives.of(member)).collect();
        let margin = tally.capped(usize::MAX) as isize - segment.layout().data_shards as isize;
        Some(tally.losable(margin, usize::MAX) as u8)
    }

    /// How many whole domains the pool can lose, also after a crash. `None` without labels.
    pub fn domain_margin(&self) -> Option<usize> {
        let m = self.config.m;
        let is_unknown = self.is_relabelling || (self.is_in_flux() && self.margin() < m as isize);
        let assessed = if is_unknown || !self.holes.is_empty() {
            0
        } else {
            self.domain_margins
                .iter()
                .position(|&count| count > 0)
                .unwrap_or(m)
        };
        let margins = [
            assessed,
            self.unsaved_margin()
                .map_or(m, |unsaved| unsaved.domain_margin.into()),
            self.drives.domain_quorum_margin(),
            self.listing_domain_margin(),
        ];
        margins.into_iter().min().filter(|_| self.drives.has_labels)
    }

    /// Moves a drive to a failure domain. From then on the operator wants the limit.
    pub fn set_domain(&mut self, id: DriveId, domain: String) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        drive.record.domain = domain;
        self.drives.limit.is_wanted = true;
        self.review_table();
        self.reassess_domains();
    }

    pub fn turn_on_domain_limit(&mut self) {
        (self.drives.limit.is_on, self.drives.limit.is_wanted) = (true, true);
        self.review_table();
        self.reassess_domains();
    }

    /// How many segments of `width` would fit the free zones under the limit.
    pub fn free_segments_under_limit(&self, width: usize) -> u64 {
        let mut domains = vec![Vec::new(); self.drives.domain_count];
        for drive in self.drives.eligible() {
            domains[drive.domain].push(drive.free.count());
        }
        placeable_in_domains(&domains, width, self.config.m)
    }

    /// Takes in a change of the drive table, which may rule the limit out.
    pub(super) fn review_table(&mut self) {
        let before = (self.drives.limit.is_on, self.drives.has_labels);
        self.drives.refresh();
        if before != (self.drives.limit.is_on, self.drives.has_labels) {
            self.reassess_domains();
        }
    }

    fn reassess_domains(&mut self) {
        self.drives.limit.generation += 1;
        self.unswept.extend(self.drives.by_id.keys());
        self.is_relabelling = true;
    }
}
