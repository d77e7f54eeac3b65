//! The benchmarks' work in small pools: none of it may cost as much as writing the whole index.

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::time::{Duration, sleep};

use super::benchmarks::{reopen, write};
use super::synthetic::{Geometry, Synthetic};
use crate::device::sim::Fault;
use crate::{Health, PutOptions};

const CHUNKS: u64 = 12_000;
const GEOMETRY: Geometry = Geometry {
    zones: 1500,
    real_zones: 30,
    zone_bytes: 128 << 10,
    shard_bytes: 16 << 10,
};

async fn small_pool(drives: usize) -> Synthetic {
    Synthetic::new(drives, GEOMETRY, 1000, CHUNKS).await
}

async fn index_bytes(pool: &Synthetic) -> u64 {
    pool.store().status().await.unwrap().index_bytes
}

#[tokio::test(start_paused = true)]
async fn freeing_a_segment_writes_a_fraction_of_the_index() {
    let mut pool = small_pool(8).await;
    pool.leave_free(30).await;
    let keys = 200;
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut numbers = (0..keys).chain((0..3 * keys).map(|_| rng.random_range(0..keys)));
    let before = pool.event("checkpoint_bytes").await;
    write(pool.store(), 45 << 10, || numbers.next()).await;
    let bytes = pool.event("checkpoint_bytes").await - before;
    let freed = pool.event("segment_freed").await;
    let cleaned = pool.event("segments_cleaned").await;
    let figures = format!("{bytes} bytes for {freed} segments, of which {cleaned} were cleaned");
    assert!(freed >= 20 && cleaned > 0, "{figures}");
    assert!(bytes / freed < index_bytes(&pool).await / 4, "{figures}");
}

#[tokio::test(start_paused = true)]
async fn a_merge_comes_after_a_share_of_the_chunks_have_changed_and_loses_none() {
    let mut pool = reopen(small_pool(8).await).await;
    let mut changes = 0;
    while pool.event("checkpoint_merged").await == 0 {
        assert!(changes < CHUNKS, "the increments have outgrown the base");
        pool.overwrite(CHUNKS / 10).await;
        changes += CHUNKS / 10;
        pool.store().checkpoint().await.unwrap();
        sleep(Duration::from_secs(60)).await;
    }
    assert!(changes >= CHUNKS / 5, "a merge after {changes} changes");
    let bytes = pool.event("checkpoint_bytes").await;
    assert!(bytes < 2 * index_bytes(&pool).await, "{bytes}");
    reopen(pool).await;
}

#[tokio::test(start_paused = true)]
async fn commits_wait_only_for_an_increment_after_a_failed_write() {
    let pool = small_pool(8).await;
    let put = || pool.store().put("real", "bytes", PutOptions::new());
    put().await.unwrap();
    let before = pool.event("checkpoint_bytes").await;
    pool.pool.rack().drives()[0].inject(Fault::WriteError, 1);
    put().await.unwrap();
    assert_eq!(pool.event("member_ended").await, 1);
    let bytes = pool.event("checkpoint_bytes").await - before;
    let bytes_max = index_bytes(&pool).await / 10;
    assert!((1..bytes_max).contains(&bytes), "{bytes}");
}

#[tokio::test(start_paused = true)]
async fn a_third_of_102_drives_leave_and_return_and_no_old_member_is_rebuilt() {
    let pool = small_pool(102).await;
    let shelf = &pool.pool.rack().drives()[..34];
    shelf.iter().for_each(|drive| drive.vanish());
    sleep(Duration::from_secs(60)).await;
    assert!(pool.store().status().await.unwrap().rebuild.is_some());
    shelf.iter().for_each(|drive| drive.reappear());
    sleep(Duration::from_secs(10)).await;
    pool.store().wait_for_rebuild().await.unwrap();
    let status = pool.store().status().await.unwrap();
    assert_eq!((status.health, status.chunks), (Health::Ok, CHUNKS));
    assert_eq!(pool.event("member_rebuilt").await, 0);
}
