//! Moving the buckets' sums on with each record, and counting them where the catalog has none.

use crate::cluster::catalog::{BucketUpdate, Count, Recount};
use crate::cluster::format::log::LogState;
use crate::cluster::format::rows::ChunkRow;

/// The chunks of a snapshot's slice, which were read at the same instant as the record's changes.
pub struct Slice<'a> {
    pub chunks: &'a [ChunkRow],
    pub is_last: bool,
}

/// What the next record does to the sums. A count that is under way moves on in `state`.
pub fn update(state: &mut LogState, counts: &[Count], slice: Option<Slice<'_>>) -> BucketUpdate {
    let mut update = BucketUpdate::default();
    (update.added).extend(counts.iter().filter_map(|count| count.bucket.clone()));
    if !state.has_counted_buckets {
        update.recount = Some(recount(state, counts, slice));
    }
    update
}

fn recount(state: &mut LogState, counts: &[Count], slice: Option<Slice<'_>>) -> Recount {
    let mut step = Recount {
        is_first: state.counted_key.is_empty(),
        ..Recount::default()
    };
    let is_counted = |key: &String| *key <= state.counted_key;
    for count in counts.iter().filter(|count| is_counted(&count.key)) {
        step.added.extend(count.bucket.clone());
    }
    let Some(slice) = slice else {
        return step;
    };
    // A snapshot that has begun again passes chunks that are counted already.
    let new = &slice.chunks[slice.chunks.partition_point(|row| is_counted(&row.key))..];
    (step.added).extend(new.iter().filter_map(ChunkRow::bucket_change));
    step.is_last = slice.is_last;
    if slice.is_last {
        state.has_counted_buckets = true;
        state.counted_key.clear();
    } else if let Some(last) = new.last() {
        state.counted_key = last.key.clone();
    }
    step
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::*;
    use crate::Attributes;
    use crate::cluster::catalog::memory::StoredSums;
    use crate::meta::{BucketChange, BucketTotals};

    const SLICE_ROWS: usize = 3;

    /// Puts or deletes a chunk.
    fn change(chunks: &mut BTreeMap<String, ChunkRow>, rng: &mut Xoshiro256PlusPlus) -> Count {
        let key = format!(
            "\u{1}o/{}/{}",
            rng.random_range(0..3),
            rng.random_range(0..9)
        );
        let length = rng.random_bool(0.7).then(|| rng.random_range(0..1000));
        let old = chunks.remove(&key);
        if let Some(length) = length {
            let row = ChunkRow {
                key: key.clone(),
                length,
                ..ChunkRow::default()
            };
            chunks.insert(key.clone(), row);
        }
        let none = Attributes::new();
        let old = old.map(|old| (old.length, &none));
        Count {
            bucket: BucketChange::of(&key, old, length.map(|length| (length, &none))),
            key,
            ..Count::default()
        }
    }

    #[test]
    fn a_count_never_lowers_the_sums_below_the_truth_and_ends_exact() {
        for seed in 0..50 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let mut chunks = BTreeMap::new();
            let mut stored = StoredSums::default();
            let changes = (0..40).filter_map(|_| change(&mut chunks, &mut rng).bucket);
            stored.totals.extend(changes);
            // Rows that vanish stay in the sums.
            chunks.retain(|_, _| rng.random_bool(0.8));
            let mut state = LogState::default();
            let mut cursor = String::new();
            let mut records_left = 5;
            while records_left > 0 {
                let counts = Vec::from_iter((0..4).map(|_| change(&mut chunks, &mut rng)));
                if rng.random_bool(0.1) {
                    cursor.clear();
                }
                let later = chunks.values().filter(|row| row.key > cursor);
                let rows = Vec::from_iter(later.take(SLICE_ROWS).cloned());
                let slice = rng.random_bool(0.9).then_some(Slice {
                    chunks: &rows,
                    is_last: rows.len() < SLICE_ROWS,
                });
                if let Some(last) = rows.last().filter(|_| slice.is_some()) {
                    cursor = last.key.clone();
                }
                stored.apply(&update(&mut state, &counts, slice));
                let mut truth = BucketTotals::default();
                truth.extend(chunks.values().filter_map(ChunkRow::bucket_change));
                let sizes = stored.totals.sizes("");
                for (bucket, size) in truth.sizes("") {
                    assert!(sizes.get(&bucket) >= Some(&size), "seed {seed}");
                }
                if state.has_counted_buckets {
                    assert_eq!(stored.totals, truth, "seed {seed}");
                    records_left -= 1;
                }
            }
        }
    }
}
