//! Which segments have which code, and so which are left to convert.

use std::collections::BTreeMap;

use roaring::RoaringTreemap;

use crate::format::Code;
use crate::store::ids::{CheckpointNumber, SegmentId};

/// A segment that has left the table counts until a checkpoint records that, because a crash would
/// bring it back.
#[derive(Default)]
pub struct Codes {
    /// No set is empty.
    by_code: BTreeMap<Code, RoaringTreemap>,
    retired: Vec<(SegmentId, Code, CheckpointNumber)>,
    /// The first segment since the pool's code last changed. An earlier one with another code is
    /// *outdated*. A later one has another only because it is narrow, or holds the index.
    pub(super) first_current: SegmentId,
}

impl Codes {
    pub(super) fn add(&mut self, id: SegmentId, code: Code) {
        self.by_code.entry(code).or_default().insert(id.0);
    }

    pub(super) fn remove(&mut self, id: SegmentId, code: Code) {
        if let Some(ids) = self.by_code.get_mut(&code)
            && ids.remove(id.0)
            && ids.is_empty()
        {
            self.by_code.remove(&code);
        }
    }

    pub(super) fn retire(&mut self, id: SegmentId, code: Code, checkpoint: CheckpointNumber) {
        self.retired.push((id, code, checkpoint));
    }

    pub(super) fn release(&mut self, durable: CheckpointNumber) {
        let released = self
            .retired
            .extract_if(.., |(.., number)| *number <= durable);
        for (id, code, _) in Vec::from_iter(released) {
            self.remove(id, code);
        }
    }

    pub(super) fn clear(&mut self) {
        self.by_code.clear();
        self.retired.clear();
    }

    pub(super) fn has(&self, id: SegmentId, code: Code) -> bool {
        self.by_code
            .get(&code)
            .is_some_and(|ids| ids.contains(id.0))
    }

    /// The codes that are in use.
    pub fn iter(&self) -> impl Iterator<Item = Code> {
        self.by_code.keys().copied()
    }

    pub fn first_current(&self) -> SegmentId {
        self.first_current
    }

    pub fn is_outdated(&self, id: SegmentId, code: Code, target: Code) -> bool {
        id < self.first_current && code != target
    }

    fn others(&self, target: Code) -> impl Iterator<Item = (Code, &RoaringTreemap)> {
        let all = self.by_code.iter().map(|(&code, ids)| (code, ids));
        all.filter(move |&(code, _)| code != target)
    }

    /// The outdated segments. Some may have left the table.
    pub fn outdated(&self, target: Code) -> impl Iterator<Item = SegmentId> {
        let ids = |(_, ids)| {
            RoaringTreemap::iter(ids)
                .map(SegmentId)
                .take_while(|&id| id < self.first_current)
        };
        self.others(target).flat_map(ids)
    }

    /// Each code that outdated segments have, and how many have it.
    pub fn outdated_counts(&self, target: Code) -> impl Iterator<Item = (Code, u64)> {
        let last = self.first_current.0.checked_sub(1);
        let counts =
            (self.others(target)).filter_map(move |(code, ids)| Some((code, ids.rank(last?))));
        counts.filter(|&(_, count)| count > 0)
    }

    /// How many members the segments have fewer than the `target`, in all.
    pub fn narrowing(&self, target: Code) -> u64 {
        let lacking = |code: Code| target.width().saturating_sub(code.width()) as u64;
        self.others(target)
            .map(|(code, ids)| lacking(code) * ids.len())
            .sum()
    }
}
