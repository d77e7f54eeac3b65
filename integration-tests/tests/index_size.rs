//! The memory and the restart time that an index costs. The heap is counted, so this test has a
//! process to itself.

use std::alloc::System;
use std::time::Duration;

use cap::Cap;
use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::{FormatOptions, PutOptions, Store, StoreOptions};
use integration_tests::payload::payload;
use tokio::time::sleep;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const LIMIT_BYTES: usize = 1 << 20;

/// Keys come in no order, as hashes would.
fn key(number: u64) -> String {
    format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

async fn open(rack: &SimRack) -> Store {
    let options = StoreOptions::new().seed(1).index_limit(LIMIT_BYTES as u64);
    Store::open(rack.clone(), options).await.unwrap()
}

/// Crashes the store. Returns what that frees: the index, and all else that the store holds.
async fn crash_and_weigh(rack: &SimRack, store: Store) -> usize {
    sleep(Duration::from_secs(60)).await;
    rack.power_off();
    let before = HEAP.allocated();
    drop(store);
    sleep(Duration::from_secs(1)).await;
    let freed = before - HEAP.allocated();
    rack.power_on();
    freed
}

/// Returns the memory of a store that has written so many chunks and looked them up, and the
/// bytes that its restart reads.
async fn measure(chunks: u64) -> (usize, u64) {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        let spec = SimSpec::new(1000, 256 << 20).timing(Timing::Epmr);
        rack.add(drive.to_string(), spec);
    }
    let options = FormatOptions::new().seed(1);
    Store::format(rack.clone(), options).await.unwrap();
    let store = open(&rack).await;
    for number in 0..chunks {
        let options = PutOptions::new().buffered(true);
        store
            .put(&key(number), payload(number, 200), options)
            .await
            .unwrap();
    }
    store.flush(None).await.unwrap();
    for number in (0..chunks).step_by(20) {
        store.stat(&key(number)).await.unwrap();
    }
    let memory_bytes = crash_and_weigh(&rack, store).await;

    let read_bytes = || -> u64 { rack.drives().iter().map(|d| d.counters().read_bytes).sum() };
    let before = read_bytes();
    assert_eq!(open(&rack).await.status().await.unwrap().chunks, chunks);
    (memory_bytes, read_bytes() - before)
}

#[tokio::test(start_paused = true)]
async fn a_store_keeps_to_its_index_limit_and_restarts_do_not_grow_with_the_index() {
    let (empty_bytes, _) = measure(1).await;
    let (_, small_read_bytes) = measure(3000).await;
    let (memory_bytes, read_bytes) = measure(30_000).await;
    let index_bytes = memory_bytes - empty_bytes;
    assert!(
        (LIMIT_BYTES / 4..LIMIT_BYTES).contains(&index_bytes),
        "{index_bytes}"
    );
    assert!(
        read_bytes < 3 * small_read_bytes,
        "{read_bytes} and {small_read_bytes}"
    );
}
