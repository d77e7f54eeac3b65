//! Whether the pool takes a write: its drives and its capacity.

use super::state::Engine;
use crate::api::{Namespace, Priority};
use crate::store::chunk::Chunk;
use crate::{Error, ErrorKind, Result};

/// An edit that adds no bytes and no chunks may pass the capacity by one
/// part in this many, for longer keys, attributes and lists of extents. The cleaner needs
/// only half of the hundredth that the capacity leaves it.
const MARGIN_PARTS: u64 = 400;

/// What a transaction adds to the pool. Each figure is negative if it takes more away.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    charge: i64,
    length: i64,
    chunks: i64,
}

impl Growth {
    /// Whether the transaction only rearranges or shrinks what is there.
    pub fn adds_nothing(self) -> bool {
        self.length <= 0 && self.chunks <= 0
    }

    fn count(&mut self, chunk: &Chunk, charge: u64, sign: i64) {
        self.charge += sign * charge as i64;
        self.length += sign * chunk.length as i64;
        // An empty private chunk is a record, such as a delete marker, that a full pool still needs.
        let is_record = chunk.length == 0 && Namespace::of(&chunk.key) == Namespace::Private;
        self.chunks += if is_record { 0 } else { sign };
    }
}

impl Engine {
    /// What the chunks, the index and the writes in flight count against the capacity.
    pub fn used_bytes(&self) -> u64 {
        self.index.used_bytes()
            + self.index_charge()
            + self.journal.reserved_bytes()
            + self.uploads.reserved_bytes()
    }

    pub(super) fn writable_bytes(&self) -> u64 {
        self.capacity().writable_bytes(self.used_bytes())
    }

    pub fn check_takes_puts(&self) -> Result<()> {
        self.check_can_commit()?;
        let drives = &self.drives;
        let present = drives.iter().filter(|drive| drive.is_present()).count();
        let needed = self.config.min_write_shards();
        if present < needed {
            return Err(drives.unavailable(&format!(
                "a write needs {needed} drives, and there are {present}"
            )));
        }
        Ok(())
    }

    /// Adds to `growth` that `new` takes the place of `old`.
    pub fn count_growth(&self, growth: &mut Growth, old: Option<&Chunk>, new: Option<&Chunk>) {
        let charges = self.index.charges();
        if let Some(old) = old {
            growth.count(old, charges.of_chunk(old), -1);
        }
        match new {
            Some(new) if new.extents.is_empty() => growth.count(new, charges.expected(new), 1),
            Some(new) => {
                let stated = new.laid_over(None, self.segments.last_id().next());
                growth.count(new, charges.of_chunk(&stated), 1);
            }
            None => {}
        }
    }

    /// Checks that the pool can grow by `growth`, for which `reserved_bytes` are set aside
    /// already. Returns the bytes to set aside now. `is_edit` is false for a put or an append.
    pub fn admit(
        &self,
        growth: Growth,
        reserved_bytes: u64,
        is_edit: bool,
        priority: Priority,
    ) -> Result<u64> {
        if priority == Priority::Freeing {
            return Ok(growth.charge.max(0) as u64);
        }
        let has_margin = is_edit && growth.adds_nothing();
        let with_margin = |limit: u64| limit + u64::from(has_margin) * (limit / MARGIN_PARTS);
        let growth = growth.charge.max(0) as u64;
        let needed = growth.saturating_sub(reserved_bytes);
        if needed == 0 || needed <= self.writable_bytes() {
            return Ok(growth);
        }
        let capacity = self.capacity().bytes();
        let way_out = match self.used_bytes() + needed <= with_margin(capacity) {
            true if has_margin => return Ok(growth),
            true => "bring the absent drives back",
            false => "add a drive",
        };
        let left = self.writable_bytes() + reserved_bytes;
        let message = format!(
            "the pool is full: the write needs {growth} bytes, and {left} of {capacity} are \
             left; delete chunks, or {way_out}"
        );
        Err(Error::new(ErrorKind::PoolFull, message))
    }
}
