//! The code that new segments get, and the sizes that follow from it.

use super::errors::invalid;
use super::options::Settings;
use crate::Result;
use crate::device::BLOCK_BYTES;
use crate::format::{Code, HEADER_BYTES};
use crate::limits::SHARDS_MAX;

/// The budget must hold this many full stripes, so that each use of memory gets at least two.
const BUDGET_STRIPES_MIN: u64 = 32;
/// Shards shrink to fit a small budget, but no further than this.
const SHRUNK_SHARD_BYTES_MIN: usize = 60 << 10;
/// Lone small writes go to segments of this many members, in a pool whose code has at least so many.
const SMALL_WIDTH: usize = 12;
const WIDE_CODE_MIN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub k: usize,
    pub m: usize,
    pub min_write_shards: usize,
    pub shard_bytes: usize,
}

pub fn check_code(k: usize, m: usize) -> Result<()> {
    if m == 0 || k <= m || k.saturating_add(m) > SHARDS_MAX {
        return Err(invalid(format!(
            "{k} data and {m} parity shards are not allowed: the limit is data > parity >= 1, \
             and {SHARDS_MAX} in all"
        )));
    }
    Ok(())
}

impl Target {
    /// Fails if the settings do not fit the code.
    pub fn new(k: usize, m: usize, settings: &Settings, memory_budget: u64) -> Result<Self> {
        check_code(k, m)?;
        let width = k + m;
        let min_write_shards = settings.min_write_shards.unwrap_or(k + 1);
        if !(k..=width).contains(&min_write_shards) {
            return Err(invalid(format!(
                "min_write_shards is {min_write_shards}; the code {k}+{m} allows {k} to {width}, \
                 so change or remove that setting"
            )));
        }
        let shards = BUDGET_STRIPES_MIN * width as u64;
        let shard_bytes_min = settings.shard_bytes.min(SHRUNK_SHARD_BYTES_MIN);
        let budget_min = shards * (shard_bytes_min + HEADER_BYTES) as u64;
        if memory_budget < budget_min {
            return Err(invalid(format!(
                "memory_budget is {memory_budget} bytes; the code {k}+{m} needs at least \
                 {budget_min} ({} MiB)",
                budget_min.div_ceil(1 << 20)
            )));
        }
        let fitting = (memory_budget / shards) as usize / BLOCK_BYTES * BLOCK_BYTES - HEADER_BYTES;
        Ok(Self {
            k,
            m,
            min_write_shards,
            shard_bytes: settings.shard_bytes.min(fitting),
        })
    }

    pub fn width(self) -> usize {
        self.k + self.m
    }

    pub fn code(self) -> Code {
        Code {
            data_shards: self.k,
            parity_shards: self.m,
        }
    }

    /// The members of a segment for lone small writes. Each member costs such a write a flush.
    pub fn small_width(self) -> usize {
        match self.width() {
            width if width < WIDE_CODE_MIN => width,
            _ => SMALL_WIDTH.max(2 * self.m),
        }
    }

    pub(super) fn to_bits(self) -> u64 {
        let counts = self.k | self.m << 8 | self.min_write_shards << 16;
        counts as u64 | (self.shard_bytes as u64) << 32
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        let [k, m, min_write_shards, ..] = bits.to_le_bytes().map(usize::from);
        Self {
            k,
            m,
            min_write_shards,
            shard_bytes: (bits >> 32) as usize,
        }
    }
}
