//! Which runs to merge next.

use std::ops::Range;

use super::runs::{Part, Run, Runs};

/// A run is merged with all newer ones once they are this many times its size. So four runs of
/// about one size become one, and an entry is written once for each fourfold growth of the index.
const NEWER_SHARE: f64 = 2.7;
/// All runs are merged once they list this many keys for each chunk.
const KEYS_PER_CHUNK_MAX: u64 = 2;

/// What the choice depends on, besides the runs.
pub struct MergeNeeds<'a> {
    pub chunks: u64,
    /// While the pool is short of segments, how many runs may take one each that they do not fill.
    pub small_runs_max: Option<usize>,
    /// No run is merged that has such a part, and no run before it.
    pub is_off_limits: &'a dyn Fn(&Part) -> bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merge {
    pub inputs: Range<usize>,
    /// No older run is left for an entry of removal to override.
    pub is_oldest: bool,
}

impl Runs {
    /// The merge to take a slice of. A new one goes before those under way, which are larger.
    pub fn next_merge(&self, needs: &MergeNeeds<'_>) -> Option<Merge> {
        let is_off_limits = |run: &Run| run.parts.iter().any(|part| (needs.is_off_limits)(part));
        let under_way = self.iter().enumerate().filter(|(_, run)| run.inputs > 0);
        let under_way = Vec::from_iter(under_way.map(|(at, run)| Merge {
            inputs: at + 1..at + 1 + run.inputs,
            is_oldest: at == 0,
        }));
        let after_merges = under_way.last().map_or(0, |merge| merge.inputs.end);
        let after_limits = self.iter().rposition(is_off_limits).map_or(0, |at| at + 1);
        let new = self.first_to_merge(after_merges.max(after_limits), needs);
        let new = new.map(|first| Merge {
            inputs: first..self.len(),
            is_oldest: first == 0,
        });
        let can_go_on = |merge: &Merge| !self[merge.inputs.clone()].iter().any(is_off_limits);
        new.or_else(|| under_way.into_iter().rfind(can_go_on))
    }

    /// The oldest run from `least` on that is due to be merged with all newer ones.
    fn first_to_merge(&self, least: usize, needs: &MergeNeeds<'_>) -> Option<usize> {
        let candidates = least..self.len().saturating_sub(1);
        let small = self[least..].iter().rev();
        let small = small.take_while(|run| run.parts.len() == 1).count();
        let is_due = |&at: &usize| {
            let newer_bytes: u64 = self[at + 1..].iter().map(Run::bytes).sum();
            newer_bytes as f64 >= NEWER_SHARE * self[at].bytes() as f64
                || (at == 0 && self.keys > KEYS_PER_CHUNK_MAX * needs.chunks)
                || (at + small == self.len() && needs.small_runs_max.is_some_and(|max| small > max))
        };
        candidates.into_iter().find(is_due)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::format::{BlockPlace, PartRecord};
    use crate::store::index::Home;

    fn part(length: u64, last_address: u8) -> Arc<Part> {
        let record = PartRecord {
            top: BlockPlace { offset: 0, length },
            last_address: vec![last_address],
            keys: length,
            ..PartRecord::default()
        };
        let home = Home::Table;
        Arc::new(Part { record, home })
    }

    fn needs(chunks: u64) -> MergeNeeds<'static> {
        MergeNeeds {
            chunks,
            small_runs_max: None,
            is_off_limits: &|_| false,
        }
    }

    fn runs_of(sizes: &[u64]) -> Runs {
        let add = |runs: Runs, &size| runs.with_table(vec![part(size, 9)]);
        sizes.iter().fold(Runs::default(), add)
    }

    #[test]
    fn after_7000_tables_an_entry_has_been_written_about_6_times_and_runs_were_few() {
        let mut runs = Runs::default();
        let mut written = 0;
        let mut most_runs = 0;
        for _ in 0..7000 {
            runs = runs.with_table(vec![part(1, 9)]);
            written += 1;
            while let Some(Merge { inputs, .. }) = runs.next_merge(&needs(runs.keys)) {
                let bytes = runs[inputs.clone()].iter().map(Run::bytes).sum();
                runs = runs.with_slice(inputs, vec![part(bytes, 9)], None);
                written += bytes;
            }
            most_runs = most_runs.max(runs.len());
        }
        println!("{} writes, {most_runs} runs", written as f64 / 7000.0);
        assert!((5 * 7000..7 * 7000).contains(&written), "{written}");
        assert!(most_runs <= 20, "{most_runs}");
    }

    #[test]
    fn runs_are_merged_early_if_most_keys_are_dead_or_segments_are_short() {
        let runs = runs_of(&[100, 10, 1]);
        assert_eq!(runs.next_merge(&needs(100)), None);
        assert_eq!(runs.next_merge(&needs(50)).unwrap().inputs, 0..3);
        let short = MergeNeeds {
            small_runs_max: Some(2),
            ..needs(100)
        };
        assert_eq!(runs.next_merge(&short).unwrap().inputs, 0..3);
    }

    #[test]
    fn a_small_merge_goes_ahead_of_one_under_way_which_then_resumes() {
        let mut runs = runs_of(&[9, 9, 9, 9]).with_slice(0..4, vec![part(20, 4)], Some(vec![5]));
        let resumed = Merge {
            inputs: 1..5,
            is_oldest: true,
        };
        assert_eq!(runs.next_merge(&needs(99)), Some(resumed.clone()));
        assert_eq!((runs.len(), runs.count_once_merged()), (5, 1));
        for _ in 0..4 {
            runs = runs.with_table(vec![part(1, 9)]);
        }
        let small = runs.next_merge(&needs(99)).unwrap();
        assert_eq!((&small.inputs, small.is_oldest), (&(5..9), false));
        runs = runs.with_slice(small.inputs, vec![part(4, 9)], None);
        assert_eq!(runs.next_merge(&needs(99)), Some(resumed.clone()));
        runs = runs.with_slice(resumed.inputs, vec![part(16, 9)], None);
        assert_eq!(Vec::from_iter(runs.iter().map(Run::bytes)), [36, 4]);
    }
}
