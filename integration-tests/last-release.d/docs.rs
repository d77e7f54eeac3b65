//! Runs the Rust blocks of the last release's docs, which `last-release` inserts into `main`.

#![allow(unused)]

use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::*;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

async fn new_store() -> Result<Store> {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(format!("drive-{drive}"), SimSpec::new(48, 2 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new()).await?;
    Store::open(rack, StoreOptions::new()).await
}

/// Runs a block with the variables that the docs take for granted.
macro_rules! block {
    ($place:literal, $store:ident, $chunks:ident, $version:ident, $bytes:ident, $shutdown:ident, $block:block) => {{
        println!("{}", $place);
        let $store = new_store().await?;
        let $chunks: &dyn Chunks = &$store;
        let receipt = $store.put("config", "old", PutOptions::new()).await?;
        let $version = receipt.chunk.version;
        let $bytes = bytes::Bytes::from("new");
        let $shutdown = async {};
        $block
    }};
}

#[tokio::main]
async fn main() -> Result<()> {
    // The blocks go here.
    Ok(())
}
