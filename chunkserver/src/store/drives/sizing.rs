//! What a drive table allows: how many segments it holds, and whether a domain of it may fail.
//! The table need not be the pool's present one.

use std::collections::BTreeMap;

use zone_alloc::{placeable_in_domains, placeable_segments};

use crate::format::{DriveRecord, DriveRole};

/// Why a table cannot keep every segment to m members in one failure domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DomainTrouble {
    Unlabelled,
    /// This many drives have no label, and others have one.
    PartlyLabelled(usize),
    /// There are `domains`, and too few of them have m drives.
    TooFew {
        domains: usize,
    },
    /// A quorum needs this domain.
    HasHalf(String),
}

pub struct Sizing {
    k: usize,
    m: usize,
    /// The drives that stay. Those on their way out count only to make up k+m.
    drives: Vec<DriveRecord>,
}

impl Sizing {
    pub fn new(k: usize, m: usize, mut drives: Vec<DriveRecord>) -> Self {
        drives.sort_by_key(|drive| (drive.role() != DriveRole::Active, drive.zones));
        let active = drives.partition_point(|drive| drive.role() == DriveRole::Active);
        drives.truncate(active.max(k + m));
        Self { k, m, drives }
    }

    /// The zones of each drive, by domain.
    fn domains(&self) -> BTreeMap<&str, Vec<u64>> {
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for drive in &self.drives {
            domains
                .entry(drive.domain.as_str())
                .or_default()
                .push(drive.zones.into());
        }
        domains
    }

    pub fn is_fully_labelled(&self) -> bool {
        self.drives.iter().all(|drive| !drive.domain.is_empty())
    }

    pub fn domain_trouble(&self) -> Option<DomainTrouble> {
        let domains = self.domains();
        let reach: usize = domains.values().map(|zones| zones.len().min(self.m)).sum();
        let has_half = domains
            .iter()
            .find(|(_, zones)| 2 * zones.len() >= self.drives.len());
        match domains.get("") {
            Some(_) if domains.len() == 1 => Some(DomainTrouble::Unlabelled),
            Some(unlabelled) => Some(DomainTrouble::PartlyLabelled(unlabelled.len())),
            None if reach < self.k + self.m => Some(DomainTrouble::TooFew {
                domains: domains.len(),
            }),
            None => has_half.map(|(&label, _)| DomainTrouble::HasHalf(label.into())),
        }
    }

    /// Says that no domain may fail and why, unless one may or the drives have no labels.
    pub fn describe_domain_trouble(&self) -> Option<String> {
        let k = self.k;
        let m = self.m;
        let cause = match self.domain_trouble()? {
            DomainTrouble::Unlabelled => return None,
            DomainTrouble::PartlyLabelled(1) => "one drive has no label".into(),
            DomainTrouble::PartlyLabelled(drives) => format!("{drives} drives have no label"),
            DomainTrouble::TooFew { domains } => format!(
                "{k}+{m} stripes take {} domains of {m} or more drives, and the pool has {domains} in all",
                (k + m).div_ceil(m)
            ),
            DomainTrouble::HasHalf(label) => format!("{label:?} has half of the drives or more"),
        };
        Some(format!("no domain may fail: {cause}"))
    }

    /// How many segments the drives hold. If `is_limited`, that is under the domain limit, where
    /// the table allows one.
    pub fn segments(&self, is_limited: bool) -> u64 {
        let domains: Vec<_> = self.domains().into_values().collect();
        if is_limited && self.domain_trouble().is_none() {
            placeable_in_domains(&domains, self.k + self.m, self.m)
        } else {
            placeable_segments(&domains.concat(), self.k + self.m)
        }
    }

    /// The share of the space that the domain limit leaves unused, in percent.
    pub fn domain_limit_cost_percent(&self) -> f64 {
        100.0 * (1.0 - self.segments(true) as f64 / self.segments(false).max(1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Drives of 100 zones, with a letter for the domain of each.
    fn sizing(k: usize, m: usize, labels: &str) -> Sizing {
        let record = |label: char| DriveRecord {
            domain: label.to_string().trim().into(),
            zones: 100,
            ..DriveRecord::default()
        };
        Sizing::new(k, m, labels.chars().map(record).collect())
    }

    #[test]
    fn domains_of_which_none_may_fail_are_described_with_how_many_it_takes() {
        for (k, labels, words) in [
            (6, "        ", None),
            (6, "aabbccdd", None),
            (4, "aaabbbcc", None),
            (
                6,
                "aaaabbbb",
                Some("take 4 domains of 2 or more drives, and the pool has 2"),
            ),
            (5, "aaabbbcc", Some("take 4 domains")),
            (6, "aaabbbcccd", Some("of 2 or more drives")),
            (6, "aaaaaabbccdd", Some("\"a\" has half")),
            (6, "aabbccd ", Some("one drive has no label")),
        ] {
            let text = sizing(k, 2, labels).describe_domain_trouble();
            assert_eq!(text.is_some(), words.is_some(), "{labels}");
            assert!(
                text.iter()
                    .zip(words)
                    .all(|(text, words)| text.contains(words)),
                "{text:?}"
            );
        }
    }

    #[test]
    fn the_smallest_of_four_domains_sets_the_capacity_under_the_limit() {
        let uneven = sizing(6, 2, "aaaabbbbccccdd");
        assert_eq!((uneven.segments(false), uneven.segments(true)), (175, 100));
        assert_eq!(
            sizing(6, 2, "aaabbbcccddd").domain_limit_cost_percent(),
            0.0
        );
    }
}
