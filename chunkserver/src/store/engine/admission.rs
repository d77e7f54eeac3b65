//! Whether the pool takes a write: its drives, its capacity and the limit of its index.

use super::state::Engine;
use crate::store::catalog::Charges;
use crate::store::chunk::Chunk;
use crate::{Error, ErrorKind, Result};

/// Chunk ids have 32 bits, and a chunk takes more than 32 bytes of the index.
const INDEX_BYTES_MAX: u64 = 32 << 32;

impl Engine {
    /// What the chunks, and the writes in flight, count against the capacity.
    pub fn used_bytes(&self) -> u64 {
        self.catalog.used_bytes() + self.journal.reserved_bytes() + self.uploads.reserved_bytes()
    }

    pub(super) fn writable_bytes(&self) -> u64 {
        self.pool.writable_bytes(self.used_bytes())
    }

    /// The index's limit: the setting, or the size whose checkpoint a root can still name.
    pub(super) fn index_bytes_max(&self) -> u64 {
        self.config
            .index_limit
            .min(self.pool.base_bytes_max())
            .min(INDEX_BYTES_MAX)
    }

    pub fn check_takes_puts(&self) -> Result<()> {
        self.check_can_commit()?;
        let drives = self.pool.drives();
        let (present, needed) = (
            drives.iter().filter(|drive| drive.is_present()).count(),
            self.config.min_write_shards,
        );
        if present < needed {
            return Err(drives.unavailable(&format!(
                "a write needs {needed} drives, and there are {present}"
            )));
        }
        Ok(())
    }

    /// Checks that `old` can be replaced with `new`, for which `reserved_bytes` are set aside
    /// already. Returns how much the pool would grow.
    pub fn admit(&self, old: Option<&Chunk>, new: &Chunk, reserved_bytes: u64) -> Result<u64> {
        let grows_index = old.is_none_or(|old| {
            Charges::nominal_record_bytes(new) > Charges::nominal_record_bytes(old)
        });
        let (index_bytes, limit) = (
            self.catalog.memory_bytes() + self.journal.entry_bytes(),
            self.index_bytes_max(),
        );
        if grows_index && index_bytes >= limit {
            let message = format!(
                "the index has reached its limit of {limit} bytes; delete chunks, or raise \
                 index_limit"
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        let charges = self.catalog.charges();
        let growth = charges
            .expected(new)
            .saturating_sub(old.map_or(0, |old| charges.of(old)));
        if growth > reserved_bytes && growth - reserved_bytes > self.writable_bytes() {
            let (left, capacity) = (
                self.writable_bytes() + reserved_bytes,
                self.pool.capacity_bytes(),
            );
            let is_narrowed = self.used_bytes() + growth <= capacity + reserved_bytes;
            let way_out = if is_narrowed {
                "bring the absent drives back"
            } else {
                "add a drive"
            };
            let message = format!(
                "the pool is full: the write needs {growth} bytes, and {left} of {capacity} are \
                 left; delete chunks, or {way_out}"
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        Ok(growth)
    }
}
