//! Reed-Solomon and CRC32C over shards.
