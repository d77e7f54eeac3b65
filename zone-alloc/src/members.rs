//! The default choice of a segment's members.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::domains::quota;
use crate::{Candidate, ZoneAddress, ZoneRequest, placeable_in_domains};

/// Picks members at random, weighted by free space, and takes the lowest offered zone of each.
/// It keeps to the limit on members in one failure domain.
///
/// Before chance come, in this order: domains and drives so empty that leaving them out would
/// strand space, failure domains that hold the fewest members so far, drives with no open segment,
/// and of the others those that may overlap, with the least backlog and the fewest open segments.
/// While most drives are in use, idle ones come from the domains that have most of them, so that
/// those left over can still form a segment. Random members let a rebuild read from every drive of
/// the pool.
pub fn pick_zones(request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(request.seed);
    let members_max = request.domain_members_max.unwrap_or(request.count);
    let mut free: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for candidate in request.candidates {
        free.entry(&candidate.domain)
            .or_default()
            .push(candidate.free_zones);
    }
    let domains: Vec<_> = free.values().cloned().collect();
    let placeable = placeable_in_domains(&domains, request.count, members_max);
    let quotas: BTreeMap<&str, usize> = (free.iter())
        .map(|(&domain, zones)| (domain, quota(zones, placeable, members_max)))
        .collect();
    // Ordering by an exponential variate of rate w is a draw without replacement of weight w.
    let mut draws: Vec<(f64, &Candidate)> = (request.candidates.iter())
        .map(|candidate| {
            (
                -(1.0 - rng.random::<f64>()).ln() / candidate.free_zones.max(1) as f64,
                candidate,
            )
        })
        .collect();
    draws.sort_by(|a, b| a.0.total_cmp(&b.0));

    let is_idle = |candidate: &&Candidate| candidate.open_segments == 0;
    let idle = || request.candidates.iter().filter(is_idle);
    let mut idle_per_domain: BTreeMap<&str, usize> = BTreeMap::new();
    if 2 * idle().count() < request.candidates.len() {
        idle().for_each(|candidate| *idle_per_domain.entry(&candidate.domain).or_default() += 1);
    }

    let mut per_domain: BTreeMap<&str, usize> = BTreeMap::new();
    let mut zones = Vec::with_capacity(request.count);
    while zones.len() < request.count {
        let ranks = draws
            .iter()
            .enumerate()
            .filter_map(|(index, (_, candidate))| {
                let domain = candidate.domain.as_str();
                let members = per_domain.get(domain).copied().unwrap_or(0);
                (members < members_max).then(|| {
                    (
                        members >= quotas[domain],
                        candidate.free_zones < placeable,
                        if domain.is_empty() { 0 } else { members },
                        (candidate.open_segments > 0).then_some((
                            !candidate.may_overlap,
                            candidate.backlog_bytes,
                            candidate.open_segments,
                        )),
                        Reverse(idle_per_domain.get(domain)),
                        index,
                    )
                })
            });
        let Some((.., index)) = ranks.min() else {
            break;
        };
        let (_, candidate) = draws.remove(index);
        *per_domain.entry(&candidate.domain).or_default() += 1;
        let drive = candidate.drive;
        zones.extend(
            candidate
                .offered_zones
                .first()
                .map(|&zone| ZoneAddress { drive, zone }),
        );
    }
    zones
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drives(free: &[u64]) -> Vec<Candidate> {
        let candidate = |(drive, &free_zones)| Candidate {
            drive,
            free_zones,
            offered_zones: vec![7, 9],
            ..Candidate::default()
        };
        (0..).zip(free).map(candidate).collect()
    }

    fn pick(candidates: &[Candidate], seed: u64) -> Vec<ZoneAddress> {
        pick_zones(&ZoneRequest {
            count: 8,
            candidates,
            seed,
            domain_members_max: None,
        })
    }

    #[test]
    fn unequal_drives_run_out_together() {
        let free = [100, 100, 100, 100, 100, 100, 100, 100, 150, 150, 150];
        let mut candidates = drives(&free);
        let mut segments = 0;
        while candidates.len() >= 8 {
            for zone in pick(&candidates, segments) {
                let candidate = candidates
                    .iter_mut()
                    .find(|c| c.drive == zone.drive)
                    .unwrap();
                candidate.free_zones -= 1;
            }
            candidates.retain(|candidate| candidate.free_zones > 0);
            segments += 1;
        }
        assert_eq!(segments, 1250 / 8);
    }

    #[test]
    fn every_segment_that_is_counted_under_a_domain_limit_can_be_placed() {
        for seed in 0..300 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let free: Vec<u64> = (0..16).map(|_| rng.random_range(1..30)).collect();
            let (mut candidates, mut domains) = (drives(&free), vec![Vec::new(); 6]);
            for candidate in &mut candidates {
                let domain = rng.random_range(0..domains.len());
                candidate.domain = domain.to_string();
                domains[domain].push(candidate.free_zones);
            }
            let mut placed = 0;
            loop {
                let zones = pick_zones(&ZoneRequest {
                    count: 8,
                    candidates: &candidates,
                    domain_members_max: Some(2),
                    seed: rng.random(),
                });
                if zones.len() < 8 {
                    break;
                }
                let mut members = BTreeMap::<String, usize>::new();
                for candidate in &mut candidates {
                    if zones.iter().any(|zone| zone.drive == candidate.drive) {
                        candidate.free_zones -= 1;
                        *members.entry(candidate.domain.clone()).or_default() += 1;
                    }
                }
                assert!(members.values().all(|&count| count <= 2), "{members:?}");
                candidates.retain(|candidate| candidate.free_zones > 0);
                placed += 1;
            }
            assert_eq!(placed, placeable_in_domains(&domains, 8, 2), "{domains:?}");
        }
    }

    #[test]
    fn a_segment_that_has_to_overlap_takes_the_idle_drives_and_those_with_least_backlog() {
        let mut candidates = drives(&[50; 14]);
        for candidate in &mut candidates {
            candidate.open_segments = usize::from(candidate.drive >= 6);
            candidate.backlog_bytes = u64::from(100 - candidate.drive);
        }
        let mut picked: Vec<_> = pick(&candidates, 1).iter().map(|zone| zone.drive).collect();
        picked.sort_unstable();
        assert_eq!(picked, [0, 1, 2, 3, 4, 5, 12, 13]);

        (6..9).for_each(|drive| candidates[drive].may_overlap = true);
        let mut picked: Vec<_> = pick(&candidates, 1).iter().map(|zone| zone.drive).collect();
        picked.sort_unstable();
        assert_eq!(picked, [0, 1, 2, 3, 4, 5, 7, 8]);
    }

    #[test]
    fn a_busy_pool_leaves_its_idle_drives_spread_over_the_domains() {
        let mut candidates = drives(&[50; 36]);
        for candidate in &mut candidates {
            candidate.domain = (candidate.drive % 6).to_string();
            candidate.open_segments = usize::from(candidate.drive >= 14);
        }
        for seed in 0..50 {
            let mut per_shelf = [0; 6];
            for zone in pick(&candidates, seed) {
                per_shelf[zone.drive as usize % 6] += 1;
            }
            assert_eq!(per_shelf, [2, 2, 1, 1, 1, 1]);
        }
    }

    #[test]
    fn members_spread_over_domains_and_avoid_busy_drives() {
        let mut candidates = drives(&[50; 16]);
        for candidate in &mut candidates {
            candidate.domain = format!("shelf{}", candidate.drive / 4);
            candidate.open_segments = usize::from(candidate.drive % 4 == 0);
        }
        for seed in 0..50 {
            let mut per_shelf = [0; 4];
            for zone in pick(&candidates, seed) {
                assert_ne!(zone.drive % 4, 0);
                assert_eq!(zone.zone, 7);
                per_shelf[zone.drive as usize / 4] += 1;
            }
            assert_eq!(per_shelf, [2; 4]);
        }
    }
}
