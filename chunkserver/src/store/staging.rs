//! An upload's bytes before they have a place.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::Instant;
use zone_alloc::Buffer;

use crate::device::AlignedBuf;
use crate::store::memory::Permit;
use crate::store::stripe::Piece;

/// The buffer that is being filled.
pub struct Partial {
    pub at: u64,
    pub buffer: AlignedBuf,
    pub filled: usize,
    pub permit: Permit,
}

/// The store shares this with the upload, so that it can spill an upload that is not running.
/// Lock it before the engine.
pub struct Staging {
    /// Full stripes, and at most one shorter piece for each spill.
    pub pieces: VecDeque<Piece>,
    pub partial: Option<Partial>,
    /// Since when the upload has waited for its client.
    pub idle_since: Option<Instant>,
}

impl Staging {
    pub fn new() -> Self {
        Self {
            pieces: VecDeque::new(),
            partial: None,
            idle_since: Some(Instant::now()),
        }
    }

    pub fn piece_bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.data.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.piece_bytes() + self.partial.as_ref().map_or(0, |partial| partial.filled)
    }

    /// Turns the buffer that is being filled into a piece.
    pub fn cut(&mut self) {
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

    /// Describes what is staged to the allocator, which says when to write it.
    pub fn as_buffer(&self, bytes_max: u64, hinted: bool) -> Buffer {
        let mut buffer = Buffer::default();
        buffer.bytes = self.bytes() as u64;
        buffer.bytes_max = bytes_max;
        buffer.hinted = hinted;
        buffer.idle = self
            .idle_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        buffer
    }
}
