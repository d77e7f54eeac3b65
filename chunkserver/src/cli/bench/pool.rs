//! The flags of a store that runs inside the benchmark.

use anyhow::{Result, ensure};
use chunkserver::{FormatOptions, StoreOptions};
use clap::value_parser;

use super::load::positive_size;
use crate::cli::builder::Builder;
use crate::cli::config::AllocatorName;
use crate::cli::usage::Usage;

/// The zones of a 30 TB drive.
pub const FULL_ZONES: u32 = 111_760;
pub const FULL_ZONE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, clap::Args)]
pub struct PoolArgs {
    /// The drives in the pool
    #[arg(long, default_value_t = 8, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(3..=chunkserver::limits::DRIVES_MAX as u64))]
    pub drives: u64,
    /// Data shards in a stripe
    #[arg(long, default_value_t = 6, value_name = "K")]
    data: u8,
    /// Parity shards in a stripe
    #[arg(long, default_value_t = 2, value_name = "M")]
    parity: u8,
    /// The store's budget for buffers [default: as for serve]
    #[arg(long, value_name = "SIZE", value_parser = positive_size)]
    pub memory_budget: Option<u64>,
}

impl PoolArgs {
    pub fn data_shards(&self) -> u64 {
        self.data.into()
    }

    pub fn parity_shards(&self) -> u64 {
        self.parity.into()
    }

    pub fn width(&self) -> u64 {
        self.data_shards() + self.parity_shards()
    }

    pub fn format_options(&self) -> Result<FormatOptions> {
        let (k, m) = (self.data, self.parity);
        ensure!(
            self.drives >= self.width(),
            Usage(format!("{k}+{m} needs --drives {} or more", self.width()))
        );
        Ok(FormatOptions::new().shards(k.into(), m.into()))
    }

    pub fn options(&self, allocator: AllocatorName) -> StoreOptions {
        let options = allocator.set_in(StoreOptions::new());
        options.with(self.memory_budget, StoreOptions::memory_budget)
    }
}
