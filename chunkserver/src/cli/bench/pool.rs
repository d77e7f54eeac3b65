//! The flags of a store that runs inside the benchmark.

use chunkserver::StoreOptions;
use clap::value_parser;

use super::load::positive_size;
use crate::cli::builder::Builder;
use crate::cli::config::AllocatorName;

/// The pools here are all 6+2.
pub const DATA_SHARDS: u64 = 6;
pub const SHARDS: u64 = 8;

/// The zones of a 30 TB drive.
pub const FULL_ZONES: u32 = 111_760;
pub const FULL_ZONE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, clap::Args)]
pub struct PoolArgs {
    /// The drives in the 6+2 pool
    #[arg(long, default_value_t = 8, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(SHARDS..=chunkserver::limits::DRIVES_MAX as u64))]
    pub drives: u64,
    /// The store's budget for buffers [default: as for serve]
    #[arg(long, value_name = "SIZE", value_parser = positive_size)]
    pub memory_budget: Option<u64>,
}

impl PoolArgs {
    pub fn options(&self, allocator: AllocatorName) -> StoreOptions {
        let options = allocator.set_in(StoreOptions::new());
        options.with(self.memory_budget, StoreOptions::memory_budget)
    }
}
