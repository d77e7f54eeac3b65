//! Telling a cleaner that makes room from one that goes round in circles.

use std::collections::BTreeSet;

/// After this many failed rounds, nobody counts on the next.
const HOPELESS: u32 = 16;
/// After this many, the writers that wait may be failed.
const STUCK: u32 = HOPELESS / 2;

/// What has happened since the cleaner last gained space.
#[derive(Default)]
pub(super) struct Setbacks {
    failed_rounds: u32,
    /// The segments that failed batches wrote to. Freeing them only wins back what those wasted.
    pub littered: BTreeSet<u64>,
}

impl Setbacks {
    pub(super) fn is_stuck(&self) -> bool {
        self.failed_rounds >= STUCK
    }

    pub(super) fn is_hopeless(&self) -> bool {
        self.failed_rounds >= HOPELESS
    }

    /// Returns whether this has made the cleaner stuck or hopeless.
    pub(super) fn note_failure(&mut self) -> bool {
        self.failed_rounds = self.failed_rounds.saturating_add(1);
        [STUCK, HOPELESS].contains(&self.failed_rounds)
    }

    pub(super) fn note_success(&mut self, freed: &[u64]) {
        if self.littered.is_empty() || freed.iter().any(|id| !self.littered.contains(id)) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freeing_what_failed_batches_wrote_is_no_gain() {
        let mut setbacks = Setbacks::default();
        for output in 0..u64::from(STUCK) {
            assert!(!setbacks.is_stuck());
            setbacks.littered.insert(output);
            setbacks.note_failure();
            setbacks.note_success(&[output]);
        }
        assert!(setbacks.is_stuck());
        setbacks.note_success(&[0, 100]);
        assert!(!setbacks.is_stuck());
    }
}
