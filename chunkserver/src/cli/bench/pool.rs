//! The flags of a store that runs inside the benchmark.

use std::fmt;

use chunkserver::{Fill, Spread, StoreOptions};
use clap::{ValueEnum, value_parser};

use super::load::positive_size;

/// The pools here are all 6+2.
pub const DATA_SHARDS: u64 = 6;
pub const SHARDS: u64 = 8;

/// The zones of a 30 TB drive.
pub const FULL_ZONES: u32 = 111_760;
pub const FULL_ZONE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Allocator {
    Fill,
    Spread,
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("no variant is skipped");
        f.write_str(value.get_name())
    }
}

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
    pub fn options(&self, allocator: Allocator) -> StoreOptions {
        let options = match allocator {
            Allocator::Fill => StoreOptions::new().allocator(Fill::default()),
            Allocator::Spread => StoreOptions::new().allocator(Spread::default()),
        };
        match self.memory_budget {
            Some(bytes) => options.memory_budget(bytes),
            None => options,
        }
    }
}
