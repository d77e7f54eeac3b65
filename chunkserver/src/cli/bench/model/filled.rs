//! A modelled pool that holds data, for the benchmarks of its background work.

use anyhow::{Result, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::{Store, StoreOptions};
use clap::value_parser;

use super::rack::{Model, check_zone_rules};
use crate::cli::bench::chunks::OwnChunks;
use crate::cli::bench::load::positive_size;
use crate::cli::bench::payload::Payload;
use crate::cli::config::AllocatorName;
use crate::cli::{progress, units};

const CHUNKS_VERIFIED: usize = 16;

#[derive(Debug, clap::Args)]
pub struct Filling {
    /// First fill this share of the pool with chunks. They really are written, so keep --zones small
    #[arg(long, value_name = "PERCENT", requires = "zones")]
    #[arg(value_parser = value_parser!(u64).range(1..100))]
    fill_percent: u64,
    /// The size of those chunks
    #[arg(long, default_value = "16MiB", value_name = "SIZE", value_parser = positive_size)]
    chunk_size: u64,
    /// Decides the members of segments
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    #[command(flatten)]
    pub model: Model,
}

pub struct Filled {
    pub rack: SimRack,
    pub store: Store,
    chunks: u64,
}

impl Filling {
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.model.notes();
        notes.push(format!(
            "The pool was filled to {}% of its capacity with chunks of {}, and has no clients.",
            self.fill_percent,
            units::size(self.chunk_size)
        ));
        notes
    }

    /// Formats and fills the pool, and leaves it with a checkpoint.
    pub async fn run(&self, adjust: impl FnOnce(StoreOptions) -> StoreOptions) -> Result<Filled> {
        let _spinner = progress::spinner("filling the pool");
        let rack = self.model.format(self.seed).await?;
        let options = adjust(self.model.options(AllocatorName::Fill, self.seed));
        let store = Store::open(rack.clone(), options).await?;
        let chunks =
            store.status().await?.capacity_bytes / 100 * self.fill_percent / self.chunk_size;
        let own = OwnChunks::new(store.clone(), "bench/", Payload::repeating());
        own.put_many(chunks, self.chunk_size, self.model.pool.drives as usize)
            .await?;
        store.checkpoint().await?;
        Ok(Filled {
            rack,
            store,
            chunks,
        })
    }
}

impl Filled {
    /// Shows that the work has kept the data.
    pub async fn verify(self) -> Result<()> {
        let own = OwnChunks::new(self.store, "bench/", Payload::repeating());
        let found = own.verify_some(CHUNKS_VERIFIED).await? as u64;
        ensure!(
            found == self.chunks,
            "{found} of {} chunks are left",
            self.chunks
        );
        check_zone_rules(&self.rack)
    }
}
