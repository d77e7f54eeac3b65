//! Where each missing version goes among those that the destination has.

use s3s::crypto::{Checksum, Sha256};

use crate::s3::client::Entry;
use crate::s3::model::version::is_place;

/// A place as a number that is greater for a newer version: its time, and then 32 more bits.
type Rank = u128;
const ALL_BITS: Rank = (1 << 96) - 1;
const MICROSECOND: Rank = 1 << 32;

fn rank(place: &str) -> Option<Rank> {
    let number = Rank::from_str_radix(place, 16)
        .ok()
        .filter(|_| is_place(place))?;
    Some(ALL_BITS - number)
}

fn rank_at_destination(entry: &Entry) -> Option<Rank> {
    rank(&entry.details.as_ref()?.place)
}

/// Where a version goes if no other is in its way. `strays` has the dates and the ranks of the
/// versions that only the destination has: by date, and each with the greatest rank so far.
fn wish(entry: &Entry, strays: &[(i64, Rank)]) -> Rank {
    // An id of our own kind keeps two sites in one order.
    rank(&entry.id).unwrap_or_else(|| {
        let [a, b, c, d, ..] = Sha256::checksum(entry.id.as_bytes());
        let by_date =
            entry.date.max(0) as Rank * MICROSECOND + Rank::from(u32::from_be_bytes([a, b, c, d]));
        // A version that the source has replaced may have the same date.
        let not_newer = &strays[..strays.partition_point(|(date, _)| *date <= entry.date)];
        by_date.max(not_newer.last().map_or(0, |(_, rank)| rank + MICROSECOND))
    })
}

/// The place of each of the source's versions, so that they keep their order. `matched` has for
/// each of them the same version at the destination, and `strays` are the others there.
pub(super) fn places(
    theirs: &[Entry],
    matched: &[Option<&Entry>],
    strays: &[&Entry],
) -> Vec<String> {
    let mut strays = Vec::from_iter(
        strays
            .iter()
            .filter_map(|stray| Some((stray.date, rank_at_destination(stray)?))),
    );
    strays.sort_unstable();
    let mut greatest = 0;
    for (_, rank) in &mut strays {
        greatest = greatest.max(*rank);
        *rank = greatest;
    }
    // From the oldest on. Those from `fixed` on are missing.
    let mut ranks = Vec::<Rank>::new();
    let mut fixed = 0;
    for (entry, matched) in theirs.iter().zip(matched).rev() {
        let Some(known) = matched.and_then(rank_at_destination) else {
            let wish = wish(entry, &strays);
            let before = ranks.last().filter(|before| **before >= wish);
            ranks.push(before.map_or(wish, |before| before + MICROSECOND));
            continue;
        };
        let (earlier, missing) = ranks.split_at_mut(fixed);
        squeeze(missing, earlier.last().copied().unwrap_or(0), known);
        ranks.push(known);
        fixed = ranks.len();
    }
    (ranks
        .iter()
        .rev()
        .map(|rank| format!("{:024x}", ALL_BITS.saturating_sub(*rank))))
    .collect()
}

/// Moves rising ranks down until all are below `upper` and still above `lower`, if there is room.
fn squeeze(ranks: &mut [Rank], lower: Rank, upper: Rank) {
    let step = MICROSECOND.min(upper.saturating_sub(lower) / (ranks.len() as Rank + 1));
    if step == 0 {
        return;
    }
    if ranks.last().is_some_and(|last| *last >= upper) {
        let count = ranks.len() as Rank;
        for (rank, index) in ranks.iter_mut().zip(0..) {
            *rank = (*rank).min(upper - (count - index) * step);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::s3::model::import::Details;
    use crate::s3::model::record::SECOND;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each version has a date in whole seconds that may be wrong, the pass from which the
        /// source has it, and the pass in which it can be copied.
        #[test]
        fn versions_keep_the_order_of_the_source_whichever_pass_copies_them(
            versions in prop::collection::vec((0..3_i64, 0..3_usize, 0..4_usize), 1..40),
        ) {
            let mut stored = vec![None::<Entry>; versions.len()];
            for pass in 0..4 {
                let listed = Vec::from_iter((0..versions.len()).filter(|&index| versions[index].1 <= pass));
                let entry = |&index: &usize| {
                    let mut entry = Entry::default();
                    entry.id = format!("version-{index}");
                    entry.date = (1_700_000_000 + versions[index].0) * SECOND;
                    entry
                };
                let theirs = Vec::from_iter(listed.iter().map(entry));
                let matched = Vec::from_iter(listed.iter().map(|&index| stored[index].as_ref()));
                let places = places(&theirs, &matched, &[]);
                for ((index, mut entry), place) in listed.into_iter().zip(theirs).zip(places) {
                    if stored[index].is_none() && versions[index].2 <= pass {
                        entry.details = Some(Details { place, ..Details::default() });
                        stored[index] = Some(entry);
                    }
                }
            }
            let places = Vec::from_iter(stored.into_iter().map(|entry| entry.unwrap().details.unwrap().place));
            prop_assert!(places.is_sorted_by(|a, b| a < b), "{places:?}");
            prop_assert!(places.iter().all(|place| is_place(place)));
        }
    }
}
