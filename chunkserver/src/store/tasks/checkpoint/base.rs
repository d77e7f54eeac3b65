//! Copying a base from the live state, a little at a time: first the segments, then the chunks.

use crate::format::Item;
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

/// One step copies this much of the index at most.
const STEP_BYTES_MAX: usize = 1 << 20;

/// What a base goes on with.
#[derive(Clone, PartialEq, Eq)]
pub enum BaseCursor {
    Segment(SegmentId),
    Key(Vec<u8>),
    End,
}

impl BaseCursor {
    pub fn start() -> Self {
        Self::Segment(SegmentId::default())
    }

    /// Returns the next records, about `bytes_max` of them at most, and moves past them.
    pub fn copy(&mut self, shared: &Shared, bytes_max: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self {
            Self::Segment(first) => {
                let records = shared.look(|engine| engine.base_segments(*first));
                *self = records.last().map_or(Self::Key(Vec::new()), |(last, _)| {
                    Self::Segment(SegmentId(last.id).next())
                });
                for (segment, usage) in records {
                    Item::Segment(segment).write(&mut bytes);
                    Item::Usage(usage).write(&mut bytes);
                }
            }
            Self::Key(first) => {
                let bytes_max = bytes_max.min(STEP_BYTES_MAX);
                bytes.reserve(bytes_max + 1024);
                let next =
                    shared.look(|engine| engine.index().write_base(first, bytes_max, &mut bytes));
                *self = next.map_or(Self::End, Self::Key);
            }
            Self::End => {}
        }
        bytes
    }
}
