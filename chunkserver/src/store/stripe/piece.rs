//! The parts that a stripe's payload is gathered from.

use std::sync::Arc;

use bytes::Bytes;

use crate::runtime::memory::Permit;

/// Some of a chunk's bytes.
pub struct Piece {
    /// Where in the chunk the bytes belong.
    pub at: u64,
    pub data: Bytes,
    /// Of each whole CRC block from the start of `data` on, or none.
    pub block_crcs: Vec<u32>,
    /// Covers the parity and headers of these bytes too.
    pub permit: Option<Arc<Permit>>,
}

impl Piece {
    pub fn split_to(&mut self, bytes: usize) -> Self {
        let front = Self {
            at: self.at,
            data: self.data.split_to(bytes),
            block_crcs: Vec::new(),
            permit: self.permit.clone(),
        };
        self.block_crcs.clear();
        self.at += bytes as u64;
        front
    }
}
