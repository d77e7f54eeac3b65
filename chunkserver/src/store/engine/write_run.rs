//! Bytes on their way into segments, and what can hold them up.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use crate::store::chunk::Extent;
use crate::store::ids::{MoveId, SegmentId};
use crate::store::index::Unread;
use crate::store::segments::Lane;
use crate::store::stripe::Piece;
use crate::{Error, Result};

/// Fires once an entry is durable, or with an error once it will not be soon.
pub type Durable = oneshot::Receiver<Result<()>>;

/// Why a step could not be taken.
pub enum Blocked {
    /// Try again after a change: drives are coming back, or a checkpoint is listing zones.
    Soon,
    /// Try again once the cleaner has made room.
    Space,
    /// Try again once this entry is durable or void.
    Entry(Durable),
    /// Try again once this stretch of the index has been read.
    Unread(Unread),
    Refused(Error),
}

impl From<Unread> for Blocked {
    fn from(unread: Unread) -> Self {
        Self::Unread(unread)
    }
}

impl From<Error> for Blocked {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// The bytes of one chunk from one source. A step that is blocked keeps here what it has done.
pub struct WriteRun {
    /// Tells this run from the one before it in a segment.
    pub(super) source: u64,
    pub(super) lane: Lane,
    /// The move that the run belongs to, if it is the cleaner's.
    pub(super) part_of: Option<MoveId>,
    /// Its bytes are few enough to lie down a column of a block, beside those of other runs.
    pub may_stack: bool,
    /// What is yet to be placed.
    pub pieces: VecDeque<Piece>,
    /// Where the placed bytes lie, except those in a stripe that is still being gathered.
    pub extents: Vec<Extent>,
    /// The segment that the run last used.
    pub(super) segment: Option<SegmentId>,
    /// The allocator has chosen that segment in this step.
    pub(super) is_settled: bool,
    /// The segments that a blocked edit is waiting to share.
    pub(super) awaited: Vec<SegmentId>,
}

impl WriteRun {
    pub(super) fn new(source: u64, lane: Lane) -> Self {
        Self {
            source,
            lane,
            part_of: None,
            may_stack: false,
            pieces: VecDeque::new(),
            extents: Vec::new(),
            segment: None,
            is_settled: false,
            awaited: Vec::new(),
        }
    }

    /// The run of a transaction that only deletes.
    pub fn for_deletes() -> Self {
        Self::new(0, Lane::Deletes)
    }

    /// The run of the `index`th chunk of a move.
    pub fn for_move(id: MoveId, index: u64, lane: Lane) -> Self {
        Self {
            part_of: Some(id),
            ..Self::new(index + 1, lane)
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.data.len()).sum()
    }

    /// How many of the next bytes may share a stripe. A large upload's pieces are stripe-sized
    /// buffers, which go to the drives without a copy if each is kept apart.
    pub(super) fn joinable_bytes(&self) -> usize {
        match self.pieces.front() {
            Some(first) if self.lane.is_log() && !self.may_stack => first.data.len(),
            _ => self.bytes(),
        }
    }

    /// How often a piece does not continue the one before.
    pub(super) fn gaps(&self) -> usize {
        let pairs = self.pieces.iter().zip(self.pieces.iter().skip(1));
        pairs
            .filter(|(piece, next)| piece.at + piece.data.len() as u64 != next.at)
            .count()
    }
}
