//! The benchmarks. All run on one thread, on modelled drives in virtual time.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::time::{Instant, sleep};

use super::synthetic::{Geometry, Synthetic};
use crate::device::sim::Fault;
use crate::store::handle::Store;
use crate::store::hold_timer::cpu_time;
use crate::{DriveState, Health, PutOptions};

const MIB: u64 = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);
/// Fewer changed chunks than this never make a checkpoint due, with the default budget of 8 drives.
const UNSAVED_CHUNKS_MAX: u64 = 80_000;

/// Eight writers put real chunks under the keys that `next` gives.
pub async fn write(store: &Store, bytes: u64, next: impl FnMut() -> Option<u64>) {
    let next = RefCell::new(next);
    let data = Bytes::from(vec![7; bytes as usize]);
    let next = || next.borrow_mut()();
    let writer = async |_| {
        while let Some(number) = next() {
            store
                .put(&format!("real{number}"), data.clone(), PutOptions::new())
                .await
                .unwrap();
        }
    };
    join_all((0..8).map(writer)).await;
}

/// Crashes the store and opens it again.
pub async fn reopen(mut pool: Synthetic) -> Synthetic {
    let chunks = pool.store().status().await.unwrap().chunks;
    pool.pool.rack().power_loss();
    pool.pool.reopen(pool.geometry.options()).await.unwrap();
    let status = pool.store().status().await.unwrap();
    assert_eq!((status.chunks, status.health), (chunks, Health::Ok));
    pool
}

/// Zones are small, so that the bytes that are copied do not hide the cost of the metadata.
#[tokio::test(start_paused = true)]
#[ignore = "a benchmark: run with --release"]
async fn freeing_a_segment() {
    for chunks in [1_000_000, 10_000_000] {
        let mut pool = Synthetic::new(8, Geometry::real(MIB), 100_000, chunks).await;
        pool.leave_free(400).await;
        let keys = 24 * 250;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut filling = (0..keys).chain((0..2 * keys).map(|_| rng.random_range(0..keys)));
        write(pool.store(), 240 << 10, || filling.next()).await;

        let totals = async || {
            [
                pool.event("segment_freed").await,
                pool.event("checkpoint_bytes").await,
                cpu_time().as_micros() as u64,
            ]
        };
        let before = totals().await;
        let mut overwrites = (0..4 * keys).map(|_| rng.random_range(0..keys));
        write(pool.store(), 240 << 10, || overwrites.next()).await;
        let after = totals().await;
        let [freed, bytes, micros] = [0, 1, 2].map(|index| after[index] - before[index]);
        assert!(pool.event("segments_cleaned").await >= freed / 2);
        println!(
            "{chunks} chunks: for each of {freed} segments freed, {} bytes of increments and {} µs \
             of CPU, writers and copies included",
            bytes / freed,
            micros / freed
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "a benchmark: run with --release"]
async fn commits_held_up_by_a_failed_write() {
    let mut pool = Synthetic::new(8, Geometry::real(256 * MIB), 100_000, 10_000_000).await;
    let store = pool.store().clone();
    let is_done = Cell::new(false);
    let mut holds = Vec::new();
    let is_barred = || store.shared().look(|engine| engine.journal().is_barred());
    let fail_writes = async {
        for drive in pool.pool.rack().drives() {
            // Two failures among the same writes in flight would fail them.
            sleep(2 * SECOND).await;
            pool.overwrite(UNSAVED_CHUNKS_MAX).await;
            sleep(SECOND / 3).await;
            drive.inject(Fault::WriteError, 1);
            store
                .shared()
                .wait_for(|engine| engine.journal().is_barred())
                .await;
            let started = Instant::now();
            while is_barred() {
                sleep(SECOND / 1000).await;
            }
            holds.push(started.elapsed());
        }
        is_done.set(true);
    };
    let mut keys = 0..;
    tokio::join!(
        fail_writes,
        write(&store, 64 * MIB, || keys.next().filter(|_| !is_done.get()))
    );
    holds.sort();
    println!(
        "{} chunks, under 8 writers of 64 MiB: one failed write holds commits for {holds:?} (modelled)",
        pool.chunks()
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "a benchmark: run with --release"]
async fn longest_hold_of_the_lock() {
    let pool =
        reopen(Synthetic::new(102, Geometry::real(256 * MIB), 1_400_000, 20_000_000).await).await;
    let store = pool.store();
    let shelf = &pool.pool.rack().drives()[..34];
    let report = |when: &str| {
        if let Some(longest) = store.shared().longest_hold.lock().replace(Duration::ZERO) {
            println!("the longest hold of the lock {when}: {longest:.2?} of CPU");
        }
    };
    // Loads the status page, again and again, until so many drives are missing and all is swept.
    let watch_until_missing = async |count: usize| loop {
        let _ = store.put("real", "bytes", PutOptions::new()).await;
        let drives = store.status().await.unwrap().drives;
        for drive in &drives {
            store.zone_map(drive.id).await.unwrap();
        }
        let missing = drives
            .iter()
            .filter(|drive| drive.state == DriveState::Missing);
        if missing.count() == count && !store.shared().look(|engine| engine.has_backlog()) {
            break;
        }
        let _ = store.checkpoint().await;
        sleep(SECOND).await;
    };
    report("");
    watch_until_missing(0).await;
    report("with the status page open");
    shelf.iter().for_each(|drive| drive.vanish());
    watch_until_missing(shelf.len()).await;
    assert!(store.status().await.unwrap().rebuild.is_some());
    report("while a shelf of 34 drives leaves");
    shelf.iter().for_each(|drive| drive.reappear());
    watch_until_missing(0).await;
    store.wait_for_rebuild().await.unwrap();
    assert_eq!(store.status().await.unwrap().health, Health::Ok);
    report("while it returns");
    let mut pool = pool;
    while pool.event("checkpoint_merged").await == 0 {
        pool.overwrite(100_000).await;
        pool.store().checkpoint().await.unwrap();
    }
    println!(
        "the longest hold of the lock through a merge: {:.2?} of CPU",
        pool.store().shared().longest_hold.lock().unwrap()
    );
}
