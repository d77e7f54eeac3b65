//! The memory that a free zone costs. The heap is counted, so this test has a process to itself.

use std::alloc::System;

use cap::Cap;
use chunkserver::device::{Emulation, Paths};
use chunkserver::{FormatOptions, Store, StoreOptions};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const DRIVES: usize = 8;

struct HeapBytes {
    /// While the store is open.
    held: usize,
    /// The most since the process started. The allocator may keep all of it resident.
    peak: usize,
}

/// Formats and opens an empty pool of emulated drives with `zones` each.
async fn measure(zones: u32) -> HeapBytes {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths = Paths::new((0..DRIVES).map(|n| directory.path().join(n.to_string())));
    let emulation = Emulation::new().zones(zones).zone_bytes(64 << 10);
    paths.prepare(Some(emulation), false).await.unwrap();
    let options = FormatOptions::new().seed(1);
    Store::format(paths.clone(), options).await.unwrap();
    let options = StoreOptions::new().seed(1);
    let store = Store::open(paths, options).await.unwrap();
    // A scrub asks every drive for its zones again.
    store.scrub().await.unwrap();
    let (held, peak) = (HEAP.allocated(), HEAP.max_allocated());
    store.close().await.unwrap();
    HeapBytes { held, peak }
}

#[tokio::test]
async fn a_free_zone_costs_at_most_8_bytes_even_while_the_pool_opens() {
    let (few, many) = (1000, 33_000);
    // The smaller pool goes first, because the peak never falls.
    let (small, large) = (measure(few).await, measure(many).await);
    let added_zones = f64::from(many - few) * DRIVES as f64;
    let held = (large.held as f64 - small.held as f64) / added_zones;
    let peak = (large.peak as f64 - small.peak as f64) / added_zones;
    println!("a free zone costs {held:.1} bytes, and {peak:.1} at the peak");
    assert!(held <= 8.0);
    assert!(peak <= 8.0);
}
