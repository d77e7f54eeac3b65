//! Choosing among hosts by their free space.

use crate::runtime::random::Random;

/// Picks `count` different indexes, or all if there are no more, in a random order.
///
/// The chance of each is in proportion to its weight, but at most 1. Drawing them one after another
/// would pick a large one too seldom, so that its space would be left over in the end.
pub fn choose(weights: &[u64], count: usize, random: &Random) -> Vec<usize> {
    let weight = |index: usize| u128::from(weights[index].max(1));
    let mut rest = Vec::from_iter(0..weights.len());
    rest.sort_by_cached_key(|_| random.draw::<u32>());
    let mut total: u128 = rest.iter().map(|&index| weight(index)).sum();
    let mut chosen = Vec::new();
    let mut needed = count as u128;
    while let Some(place) = rest
        .iter()
        .position(|&index| weight(index) * needed >= total)
    {
        let certain = rest.remove(place);
        total -= weight(certain);
        needed -= 1;
        chosen.push(certain);
    }
    // The others lie end to end on a line, on which `needed` points are evenly spaced.
    let mut point = random.draw::<u128>().checked_rem(total).unwrap_or(0);
    let mut end = 0;
    for index in rest {
        end += weight(index) * needed;
        if end > point {
            chosen.push(index);
            point += total;
        }
    }
    chosen.sort_by_cached_key(|_| random.draw::<u32>());
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_chosen_in_proportion_to_its_weight_and_never_twice() {
        let random = Random::new(Some(1));
        for (weights, count, percents) in [
            (&[2, 2, 2, 3][..], 3, &[67, 67, 67, 100][..]),
            (&[1, 1, 1, 1, 96], 2, &[25, 25, 25, 25, 100]),
            (&[1, 2, 3, 4], 1, &[10, 20, 30, 40]),
            (&[0, 5], 3, &[100, 100]),
            (&[4, 5], 0, &[0, 0]),
        ] {
            let mut times = vec![0_i32; weights.len()];
            for _ in 0..4000 {
                let mut chosen = choose(weights, count, &random);
                chosen.sort_unstable();
                chosen.dedup();
                assert_eq!(chosen.len(), count.min(weights.len()));
                chosen.into_iter().for_each(|index| times[index] += 1);
            }
            let mut pairs = times.iter().zip(percents);
            assert!(
                pairs.all(|(times, percent)| (times / 40 - percent).abs() <= 3),
                "{times:?}"
            );
        }
    }
}
