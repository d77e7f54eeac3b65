//! Telling a cleaner that makes room from one that goes round in circles.

use std::collections::BTreeSet;

use crate::store::engine::CleanerActivity;
use crate::store::ids::SegmentId;

/// After this many failed rounds, nobody counts on the next.
const HOPELESS: u32 = 16;
/// After this many, the writers that wait may be failed.
const STUCK: u32 = HOPELESS / 2;

/// What has happened since the cleaner last gained space.
#[derive(Default)]
pub struct CleanerBackoff {
    failed_rounds: u32,
    /// The segments that failed moves wrote to. Freeing them only wins back what those wasted.
    littered: BTreeSet<SegmentId>,
}

impl CleanerBackoff {
    /// What to report while the cleaner has work.
    pub fn activity(&self) -> CleanerActivity {
        match self.failed_rounds {
            0 => CleanerActivity::Working,
            1..STUCK => CleanerActivity::Retrying,
            STUCK..HOPELESS => CleanerActivity::Stuck,
            HOPELESS.. => CleanerActivity::Hopeless,
        }
    }

    pub fn note_failure(&mut self) {
        self.failed_rounds = self.failed_rounds.saturating_add(1);
    }

    /// Notes the segments that a failed move wrote to, and forgets those that no longer exist.
    pub fn note_litter(&mut self, outputs: Vec<SegmentId>, exists: impl Fn(SegmentId) -> bool) {
        self.littered.retain(|&id| exists(id));
        self.littered.extend(outputs);
    }

    pub fn note_freed(&mut self, freed: &[SegmentId]) {
        if self.littered.is_empty() || freed.iter().any(|id| !self.littered.contains(id)) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freeing_what_failed_moves_wrote_is_no_gain() {
        let mut backoff = CleanerBackoff::default();
        for output in (0..STUCK.into()).map(SegmentId) {
            assert!(!backoff.activity().is_stuck());
            backoff.note_litter(vec![output], |_| true);
            backoff.note_failure();
            backoff.note_freed(&[output]);
        }
        assert!(backoff.activity().is_stuck());
        backoff.note_freed(&[SegmentId(0), SegmentId(100)]);
        assert!(!backoff.activity().is_stuck());
    }
}
