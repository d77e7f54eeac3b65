//! The numbers that name things in a store. Each has a type of its own, so none passes for another.

/// Names a segment. Later segments have greater ids, also across restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId(pub u64);

/// An entry's place in the pool's one commit order. A commit's number is its chunk's version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryNumber(pub u64);

/// Counts the checkpoints of one epoch, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckpointNumber(pub u64);

/// Names an unfinished upload. Older uploads have smaller ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UploadId(pub u64);

/// Names a set of copies that the cleaner makes, which take effect together or not at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MoveId(pub u64);

/// An offset in each of a segment's zones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentOffset {
    pub segment: SegmentId,
    pub offset: u64,
}

impl SegmentId {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn at(self, offset: u64) -> SegmentOffset {
        SegmentOffset {
            segment: self,
            offset,
        }
    }
}

impl EntryNumber {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl CheckpointNumber {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}
