//! The default choice of a segment's members.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Candidate, ZoneAddress, ZoneRequest, placeable_segments};

/// Picks members at random, weighted by free space, and takes the lowest offered zone of each.
///
/// Before chance come, in this order: drives so empty that leaving them out would strand space,
/// failure domains that hold the fewest members so far, and drives with the fewest open segments.
/// Random members let a rebuild read from every drive of the pool.
pub fn pick_zones(request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(request.seed);
    let free: Vec<u64> = request
        .candidates
        .iter()
        .map(|candidate| candidate.free_zones)
        .collect();
    let placeable = placeable_segments(&free, request.count);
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

    let mut per_domain: BTreeMap<&str, usize> = BTreeMap::new();
    let mut zones = Vec::with_capacity(request.count);
    while zones.len() < request.count {
        let best = draws.iter().enumerate().min_by_key(|(_, (_, candidate))| {
            let in_domain = per_domain
                .get(candidate.domain.as_str())
                .copied()
                .unwrap_or(0);
            (
                candidate.free_zones < placeable,
                in_domain,
                candidate.open_segments,
            )
        });
        let Some((index, _)) = best else { break };
        let (_, candidate) = draws.remove(index);
        if !candidate.domain.is_empty() {
            *per_domain.entry(&candidate.domain).or_default() += 1;
        }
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
