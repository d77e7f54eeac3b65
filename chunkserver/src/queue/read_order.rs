//! The order in which waiting reads go to the drive.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::request::Read;

/// A read that has waited this long goes ahead of the elevator.
const READ_DEADLINE: Duration = Duration::from_secs(1);
/// A sweep through one zone is not broken for an overdue read before it has lasted this long.
const SWEEP_MIN: Duration = Duration::from_millis(200);
/// A read this close ahead of the head belongs to the same sweep.
const SWEEP_GAP_BYTES: u64 = 2 << 20;

/// Waiting reads, by position and by age.
#[derive(Default)]
pub(super) struct ReadQueue {
    by_position: BTreeMap<(u32, u64, u64), Read>,
    by_age: BTreeMap<u64, (u32, u64)>,
    /// Where the last of them ended.
    head: (u32, u64),
    sweep_started: Option<Instant>,
}

impl ReadQueue {
    pub(super) fn push(&mut self, id: u64, read: Read) {
        self.by_age.insert(id, (read.zone, read.offset));
        self.by_position.insert((read.zone, read.offset, id), read);
    }

    /// Drops them all, and says how many bytes they asked for.
    pub(super) fn clear(&mut self) -> u64 {
        self.by_age.clear();
        std::mem::take(&mut self.by_position)
            .values()
            .map(|read| read.length as u64)
            .sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_age.is_empty()
    }

    fn ahead(&self) -> Option<(u32, u64, u64)> {
        self.by_position
            .range((self.head.0, self.head.1, 0)..)
            .next()
            .map(|(&key, _)| key)
    }

    fn continues_sweep(&self, (zone, offset, _): (u32, u64, u64)) -> bool {
        zone == self.head.0 && (self.head.1..self.head.1 + SWEEP_GAP_BYTES).contains(&offset)
    }

    pub(super) fn pop(&mut self, now: Instant, elevator: bool) -> Option<Read> {
        let (&id, &(zone, offset)) = self.by_age.first_key_value()?;
        let oldest = (zone, offset, id);
        let next = self.ahead().or(self.by_position.keys().next().copied())?;
        let young_sweep = self.continues_sweep(next)
            && self
                .sweep_started
                .is_some_and(|start| now - start < SWEEP_MIN);
        let overdue = now - self.by_position[&oldest].queued > READ_DEADLINE;
        let key = if !elevator || (overdue && !young_sweep) {
            oldest
        } else {
            next
        };
        if !self.continues_sweep(key) {
            self.sweep_started = Some(now);
        }
        self.by_age.remove(&key.2);
        let read = self.by_position.remove(&key)?;
        self.head = (read.zone, read.offset + read.length as u64);
        Some(read)
    }
}
