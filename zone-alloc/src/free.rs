//! Free-zone accounting.

use roaring::RoaringBitmap;

/// The free zones of one drive.
///
/// Recovery looks for new segments only in the zones that the last checkpoint *listed*, so
/// only those may take log entries.
#[derive(Clone, Debug, Default)]
pub struct FreeZones {
    free: RoaringBitmap,
    listed: RoaringBitmap,
}

impl FreeZones {
    /// How many zones are free.
    pub fn count(&self) -> u64 {
        self.free.len()
    }

    /// How many of them are listed.
    pub fn listed_count(&self) -> u64 {
        self.free.intersection_len(&self.listed)
    }

    /// Whether a zone is free.
    pub fn contains(&self, zone: u32) -> bool {
        self.free.contains(zone)
    }

    /// The free zones, in ascending order.
    pub fn all(&self) -> impl Iterator<Item = u32> {
        self.free.iter()
    }

    /// The free zones that are listed, in ascending order.
    pub fn listed(&self) -> impl Iterator<Item = u32> {
        self.listed.iter().filter(|&zone| self.free.contains(zone))
    }

    /// A zone for what recovery need not find, chosen so as not to break a run of listed zones.
    pub fn aside(&self) -> Option<u32> {
        self.all()
            .find(|&zone| !self.listed.contains(zone))
            .or(self.free.max())
    }

    /// Marks a zone free.
    pub fn insert(&mut self, zone: u32) {
        self.free.insert(zone);
    }

    /// Marks a zone as not free.
    pub fn remove(&mut self, zone: u32) {
        self.free.remove(zone);
    }

    /// Draws up the list of a new checkpoint, which also frees the zones `freed`: all that are
    /// listed now, then the lowest others, up to `count` in all.
    ///
    /// Until [`set_listed`](Self::set_listed), a crash may recover from either checkpoint, so
    /// only zones on both lists stay listed.
    pub fn propose_list(&mut self, freed: impl IntoIterator<Item = u32>, count: u64) -> Vec<u32> {
        self.listed &= &self.free;
        let mut others = &self.free - &self.listed;
        others.extend(freed);
        let missing = count.saturating_sub(self.listed.len()) as usize;
        self.listed
            .iter()
            .chain(others.iter().take(missing))
            .collect()
    }

    /// Adopts the list of a checkpoint that has become durable.
    pub fn set_listed(&mut self, zones: impl IntoIterator<Item = u32>) {
        self.listed = zones.into_iter().collect();
    }
}

/// How many segments of `width` members, each on its own drive, fit drives with `zones` each.
pub fn placeable_segments(zones: &[u64], width: usize) -> u64 {
    let mut sorted = zones.to_vec();
    sorted.sort_unstable_by(|a, b| b.cmp(a));
    // A drive gives one member to a segment at most, so the largest may be unable to fill up.
    let mut rest: u64 = sorted.iter().sum();
    for (members, &largest) in (1..=width as u64).rev().zip(&sorted) {
        if largest <= rest / members {
            return rest / members;
        }
        rest -= largest;
    }
    if width == 0 || sorted.len() < width {
        0
    } else {
        sorted[width - 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeable_segments_agrees_with_placing_them() {
        for code in 0..5u64.pow(5) {
            let zones: Vec<u64> = (0..5).map(|drive| code / 5u64.pow(drive) % 5 * 2).collect();
            for width in 1..=6 {
                let fits =
                    |n: u64| zones.iter().map(|&z| z.min(n)).sum::<u64>() >= n * width as u64;
                let expected = (0..50).rfind(|&n| fits(n)).unwrap();
                assert_eq!(
                    placeable_segments(&zones, width),
                    expected,
                    "{zones:?} {width}"
                );
            }
        }
    }

    #[test]
    fn a_zone_freed_during_a_checkpoint_is_not_offered_unless_both_lists_hold_it() {
        let mut zones = FreeZones::default();
        (2..6).for_each(|zone| zones.insert(zone));
        zones.set_listed([1, 2]);
        let list = zones.propose_list([0], 3);
        assert_eq!(list, [2, 0, 3]);
        zones.insert(1);
        assert_eq!(zones.listed().collect::<Vec<_>>(), [2]);
        zones.insert(0);
        zones.set_listed(list);
        assert_eq!(zones.listed().collect::<Vec<_>>(), [0, 2, 3]);
    }
}
