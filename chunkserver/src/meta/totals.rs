//! Sums over chunks, kept up to date change by change.

use std::ops::AddAssign;

/// The sums of a back end, or what some changes add to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub chunks: i64,
    pub bytes: i64,
}

impl Totals {
    /// Every change of a chunk passes here, with its length before and after. `None` is no chunk.
    pub fn note(&mut self, old: Option<u64>, new: Option<u64>) {
        self.chunks += i64::from(new.is_some()) - i64::from(old.is_some());
        self.bytes += new.unwrap_or(0) as i64 - old.unwrap_or(0) as i64;
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.chunks += other.chunks;
        self.bytes += other.bytes;
    }
}
