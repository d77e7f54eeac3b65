//! An index that is larger than its memory, and lies on the drives.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::offline::Tools;
use chunkserver::{Chunks, ListOptions, PutOptions, Store};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::rig::{KIB, Rig, SECOND, assert_says, event, keys, scenario, small_drive};

pub const LIMIT_BYTES: u64 = 64 << 10;

pub fn paged(mut rig: Rig) -> Rig {
    rig.index_limit = LIMIT_BYTES;
    rig
}

pub fn timed_drive() -> SimSpec {
    small_drive().timing(Timing::Epmr)
}

pub fn tools() -> Tools {
    Tools::new().index_limit(LIMIT_BYTES)
}

/// One of 16 folders, and a name that cannot be compressed.
pub fn key(number: u64) -> String {
    let digits = |part: u64| {
        format!(
            "{:016x}",
            (number * 8 + part).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        )
    };
    format!(
        "{:x}/{}",
        number % 16,
        String::from_iter((0..8).map(digits))
    )
}

pub async fn put_many(rig: &Rig, store: &Store, numbers: std::ops::Range<u64>, length: usize) {
    for batch in Vec::from_iter(numbers).chunks(16) {
        join_all(
            batch
                .iter()
                .map(|&number| async move { rig.put(store, &key(number), length).await }),
        )
        .await;
    }
}

/// A pool whose runs are merged and in its checkpoint, and whose cache is empty.
pub async fn filled(rig: Rig, count: u64) -> (Rig, Store) {
    let rig = paged(rig);
    let store = rig.open().await;
    put_many(&rig, &store, 0..count, 1000).await;
    sleep(10 * SECOND).await;
    store.close().await.unwrap();
    let store = rig.open().await;
    (rig, store)
}

#[test]
fn an_index_many_times_its_limit_keeps_to_that_limit_and_leaves_with_its_chunks() {
    scenario(async {
        let rig = paged(Rig::with(8, small_drive()).await);
        let store = rig.open().await;
        for first in (0..1600).step_by(160) {
            put_many(&rig, &store, first..first + 160, 100).await;
            rig.rename(&store, &key(first), &format!("renamed/{first}"))
                .await;
            let status = store.status().await.unwrap();
            assert!(status.index_bytes <= LIMIT_BYTES, "{}", status.index_bytes);
        }
        let store = rig.restart(store).await;
        rig.verify(&store).await;
        let status = store.status().await.unwrap();
        assert!(status.index_drive_bytes > 4 * LIMIT_BYTES && status.index_bytes <= LIMIT_BYTES);
        let folders = store.list(ListOptions::new().delimiter("/")).await.unwrap();
        assert_eq!((folders.prefixes.len(), folders.chunks.len()), (17, 0));
        store.close().await.unwrap();
        assert_eq!(
            tools()
                .check(rig.rack.clone())
                .await
                .unwrap()
                .damaged_shards,
            0
        );

        let store = rig.open().await;
        assert_eq!(store.delete_prefix("").await.unwrap(), 1600);
        sleep(60 * SECOND).await;
        let status = store.status().await.unwrap();
        assert_eq!((status.index_drive_bytes, status.used_bytes), (0, 0));
    });
}

#[test]
fn a_lookup_costs_about_one_read_and_one_of_a_new_key_none() {
    scenario(async {
        let (mut rig, store) = filled(Rig::new().await, 1000).await;
        store.close().await.unwrap();
        rig.index_limit = 4 * LIMIT_BYTES;
        let store = rig.open().await;
        let reads = async |numbers: std::ops::Range<u64>| {
            let before = rig.total(|counters| counters.reads);
            for number in numbers {
                assert_eq!(store.stat(&key(number)).await.is_ok(), number < 1000);
            }
            rig.total(|counters| counters.reads) - before
        };
        assert!(reads(2000..3000).await > 0);
        assert!(reads(3000..4000).await <= 10);
        assert!((100..1200).contains(&reads(0..1000).await));
    });
}

#[test]
fn a_listing_ends_and_is_exact_while_new_runs_keep_coming() {
    scenario(async {
        let (rig, store) = filled(Rig::with(8, timed_drive()).await, 1000).await;
        let expected = Vec::from_iter(rig.expected.borrow().keys().cloned());
        let write = async {
            for number in 0.. {
                let key = format!("z{:0900}", number % 100);
                let put = store.put(&key, Bytes::new(), PutOptions::new().buffered(true));
                put.await.unwrap();
                sleep(SECOND / 1000).await;
            }
        };
        let list = async {
            sleep(SECOND).await;
            let options = ListOptions::new().limit(1000);
            let page = store.list(options.clone()).await.unwrap();
            assert!(page.chunks.iter().map(|chunk| &chunk.key).eq(&expected));
            let page = store.list(options.delimiter("00")).await.unwrap();
            assert_eq!(page.chunks.len() + page.prefixes.len(), 1000);
        };
        tokio::select! { () = write => {}, () = list => {} }
        assert!(event(&store, "listing_held_back_run").await > 0);
    });
}

#[test]
fn a_full_pool_goes_on_merging_deleting_and_restarting() {
    scenario(async {
        let rig = paged(Rig::new().await);
        let mut store = rig.open().await;
        let mut count = 0;
        while rig
            .try_put(&store, &key(count), rig.data(10 * KIB))
            .await
            .is_ok()
        {
            count += 1;
        }
        let status = store.status().await.unwrap();
        assert!(
            status.used_bytes + 20_000 > status.capacity_bytes,
            "{status:?}"
        );
        for round in 0..3 {
            store = rig.restart(store).await;
            for number in (round..count).step_by(3) {
                rig.delete(&store, &key(number)).await;
                rig.put(&store, &key(count + number), 10 * KIB).await;
            }
            assert!(event(&store, "index_merged").await > 0);
            assert!(store.status().await.unwrap().index_bytes <= LIMIT_BYTES);
        }
        rig.verify(&store).await;
    });
}

#[test]
fn a_pool_that_filled_up_with_its_index_in_memory_deletes_and_goes_on_under_a_lower_limit() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let count = rig.fill(&store, &"k".repeat(200), 20 * KIB).await;
        store.close().await.unwrap();
        let rig = paged(rig);
        let store = rig.open().await;
        for number in (0..count).step_by(2) {
            rig.delete(&store, &format!("{}{number:04}", "k".repeat(200)))
                .await;
        }
        put_many(&rig, &store, 0..100, 20 * KIB).await;
        assert!(store.status().await.unwrap().index_bytes <= LIMIT_BYTES);
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn a_power_cut_during_a_merge_of_several_slices_loses_nothing_and_the_merge_resumes() {
    scenario(async {
        let spec = SimSpec::new(200, 64 << 10).timing(Timing::Epmr);
        let rig = paged(Rig::coded_on(spec, 3, 2, 1).await);
        let store = rig.open().await;
        let mut forks = Vec::new();
        let cut = async {
            while event(&store, "index_merge_paused").await < 2 {
                sleep(SECOND / 100).await;
            }
            for seed in 0..12 {
                forks.push(rig.fork(seed));
                sleep(SECOND / 30).await;
            }
        };
        tokio::select! { () = put_many(&rig, &store, 0..5000, 0) => panic!("no merge had slices"), () = cut => {} }
        let mut resumed = 0;
        for fork in forks {
            fork.rack.power_loss();
            let store = fork.open().await;
            sleep(60 * SECOND).await;
            resumed += event(&store, "index_merged").await;
            let listed = BTreeSet::from_iter(keys(&store, ListOptions::new()).await);
            assert!(
                fork.expected
                    .borrow()
                    .keys()
                    .all(|key| listed.contains(key))
            );
            store.close().await.unwrap();
            tools().check(fork.rack.clone()).await.unwrap();
        }
        assert!(resumed > 0);
    });
}

#[test]
fn a_listing_that_takes_minutes_gives_up_and_lets_the_writers_go_on() {
    scenario(async {
        let rig = paged(Rig::with(8, timed_drive()).await);
        let store = rig.open().await;
        for folder in 0..200 {
            let keys = Vec::from_iter((0..8).map(|number| format!("{folder}/{}", key(number))));
            join_all(keys.iter().map(|key| rig.put(&store, key, 0))).await;
        }
        (0..8).for_each(|drive| rig.drive(drive).slow_down(10.0));
        let longest = Cell::new(Duration::ZERO);
        let write = async {
            for number in 0.. {
                let started = Instant::now();
                let key = format!("z{:0900}", number % 100);
                let put = store.put(&key, Bytes::new(), PutOptions::new().buffered(true));
                put.await.unwrap();
                longest.set(longest.get().max(started.elapsed()));
                sleep(SECOND / 1000).await;
            }
        };
        let list = store.list(ListOptions::new().delimiter("/"));
        let listed = tokio::select! { () = write => unreachable!(), listed = list => listed };
        assert!(longest.get() < 10 * SECOND, "{:?}", longest.get());
        assert_says(listed.unwrap_err(), &["faster than", "index_limit"]);
    });
}
