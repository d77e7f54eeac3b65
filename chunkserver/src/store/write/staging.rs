//! An upload's bytes before they have a place.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use zone_alloc::Buffer;

use crate::device::AlignedBuf;
use crate::store::memory::Permit;
use crate::store::state::{Blocked, Lane, Run, State};

/// Some of a chunk's bytes.
pub(in crate::store) struct Piece {
    /// Where in the chunk they belong.
    pub at: u64,
    pub data: Bytes,
    /// Covers their parity and headers too.
    pub permit: Option<Arc<Permit>>,
}

impl Piece {
    pub(in crate::store) fn split_to(&mut self, bytes: usize) -> Self {
        let front = Self {
            at: self.at,
            data: self.data.split_to(bytes),
            permit: self.permit.clone(),
        };
        self.at += bytes as u64;
        front
    }
}

/// The buffer that is being filled.
pub(super) struct Partial {
    pub at: u64,
    pub buffer: AlignedBuf,
    pub filled: usize,
    pub permit: Permit,
}

/// The store can reach it, to spill an upload that is not running. Lock it before the state.
pub(in crate::store) struct Staging {
    /// Full stripes, and at most one shorter piece for each spill.
    pub(super) pieces: VecDeque<Piece>,
    pub(super) partial: Option<Partial>,
    /// Since when the upload has waited for its client.
    pub idle_since: Option<Instant>,
}

impl Staging {
    pub(super) fn new() -> Self {
        Self {
            pieces: VecDeque::new(),
            partial: None,
            idle_since: Some(Instant::now()),
        }
    }

    pub(super) fn piece_bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.data.len()).sum()
    }

    pub(super) fn bytes(&self) -> usize {
        self.piece_bytes() + self.partial.as_ref().map_or(0, |partial| partial.filled)
    }

    /// Turns the buffer that is being filled into a piece.
    pub(super) fn cut(&mut self) {
        if let Some(Partial {
            at,
            buffer,
            filled,
            permit,
        }) = self.partial.take().filter(|partial| partial.filled > 0)
        {
            self.pieces.push_back(Piece {
                at,
                data: buffer.freeze().slice(..filled),
                permit: Some(Arc::new(permit)),
            });
        }
    }

    /// Asks the allocator whether to write what is staged.
    pub(super) fn is_due(&self, state: &mut State, hinted: bool) -> bool {
        let mut buffer = Buffer::default();
        buffer.bytes = self.bytes() as u64;
        buffer.bytes_max = state.shape.run_bytes();
        buffer.hinted = hinted;
        buffer.idle = self
            .idle_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        state.allocator.write_now(&buffer)
    }

    /// Runs a step over the pieces and extents of the upload `id`, unless it has failed.
    pub(super) fn with_run<T>(
        &mut self,
        state: &mut State,
        id: u64,
        step: impl FnOnce(&mut State, &mut Run<'_>) -> Result<T, Blocked>,
    ) -> Result<T, Blocked> {
        let writer = state
            .writers
            .get_mut(&id)
            .ok_or_else(crate::store::shared::closed)?;
        if let Some(error) = &writer.failure {
            self.pieces.clear();
            return Err(error.clone().into());
        }
        let (mut extents, mut segment) =
            (std::mem::take(&mut writer.extents), writer.segment.take());
        let lane = Lane::Client(writer.lifetime);
        let result = step(
            state,
            &mut Run {
                writer: id,
                lane,
                pieces: &mut self.pieces,
                extents: &mut extents,
                segment: &mut segment,
            },
        );
        let writer = state
            .writers
            .get_mut(&id)
            .expect("a step removes no writer");
        (writer.extents, writer.segment) = (extents, segment);
        writer.waits_for_space = matches!(result, Err(Blocked::Space));
        result
    }
}
