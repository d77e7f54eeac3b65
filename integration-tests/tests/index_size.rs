//! The memory and the restart time that an index costs. The heap is counted, so this test has a
//! process to itself. `INDEX_CHUNKS=100000` measures 100,000 and 1,000,000 chunks.

use std::alloc::System;
use std::time::Duration;

use cap::Cap;
use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::{FormatOptions, PutOptions, Store, StoreOptions};
use integration_tests::payload::payload;
use tokio::time::{Instant, sleep};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const KEY_BYTES: usize = 16;

struct Cost {
    drive_time: Duration,
    read_bytes: u64,
}

async fn open(rack: &SimRack) -> Store {
    let options = StoreOptions::new().seed(1);
    Store::open(rack.clone(), options).await.unwrap()
}

/// Crashes the store, and checks what that frees: the index, and all else that the store holds.
async fn crash_and_weigh(rack: &SimRack, store: Store, chunks: usize, when: &str) {
    sleep(Duration::from_secs(60)).await;
    assert_eq!(store.status().await.unwrap().chunks, chunks as u64);
    rack.power_off();
    let before = HEAP.allocated();
    drop(store);
    sleep(Duration::from_secs(1)).await;
    let each = (before - HEAP.allocated()) / chunks;
    rack.power_on();
    assert!(each > KEY_BYTES, "the store has not been freed");
    let each = each - KEY_BYTES;
    println!("{chunks} chunks, {when}: {each} bytes each besides the key");
    // In a tiny index, the fixed cost of a store is a large part of each chunk's share.
    assert!(each <= if chunks < 10_000 { 128 } else { 96 });
}

async fn measure(chunks: usize) -> Cost {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        let spec = SimSpec::new(1000, 256 << 20).timing(Timing::Epmr);
        rack.add(drive.to_string(), spec);
    }
    let options = FormatOptions::new().seed(1);
    Store::format(rack.clone(), options).await.unwrap();
    let store = open(&rack).await;
    for number in 0..chunks as u64 {
        // Keys come in no order, as hashes would.
        let key = format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let put = store.put(&key, payload(number, 200), PutOptions::new().buffered(true));
        put.await.unwrap();
    }
    store.flush(None).await.unwrap();
    store.checkpoint().await.unwrap();
    crash_and_weigh(&rack, store, chunks, "as written").await;

    let read_bytes = || -> u64 { rack.drives().iter().map(|d| d.counters().read_bytes).sum() };
    let (before, start, real_start) = (read_bytes(), Instant::now(), std::time::Instant::now());
    let store = open(&rack).await;
    let (drive_time, read_bytes) = (start.elapsed(), read_bytes() - before);
    println!(
        "{chunks} chunks restart in {drive_time:?} of modelled drive time and {:.2?} of real time, \
         reading {read_bytes} bytes",
        real_start.elapsed()
    );
    crash_and_weigh(&rack, store, chunks, "after a restart").await;
    Cost {
        drive_time,
        read_bytes,
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_costs_at_most_96_bytes_and_restarts_grow_no_faster_than_the_index() {
    let chunks = std::env::var("INDEX_CHUNKS").map_or(3000, |chunks| chunks.parse().unwrap());
    let (small, large) = (measure(chunks).await, measure(10 * chunks).await);
    assert!(large.drive_time <= 10 * small.drive_time);
    // Larger versions and offsets take a byte or two more.
    assert!(large.read_bytes <= 11 * small.read_bytes);
}
