//! Chunks that can still be read from a stripe that has lost more shards than parity covers.

use chunkserver::{GetOptions, Health, ListOptions, Store, offline};
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, holds_chunks, keys, scenario, wait_until_healthy};

const RUINED: [usize; 3] = [0, 3, 7];

/// A closed segment of shared stripes, in which the chunks are much smaller than a shard.
async fn pool_of_small_chunks() -> (Rig, Store) {
    let rig = Rig::new().await;
    let store = rig.open().await;
    let keys: Vec<_> = (0..100).map(|number| format!("small{number}")).collect();
    join_all(keys.iter().map(|key| rig.put(&store, key, 2 * KIB))).await;
    let store = rig.restart(store).await;
    (rig, store)
}

async fn ruin(rig: &Rig, store: &Store, drives: &[usize]) {
    for &drive in drives {
        for (zone, length) in rig.zones(store, drive, holds_chunks).await {
            let noise = rig.data(length as usize);
            rig.drive(drive).overwrite(zone, 0, &noise);
        }
    }
}

async fn delete_lost(rig: &Rig, store: &Store) {
    let lost = keys(store, ListOptions::new().lost_only(true)).await;
    let survivors = rig.expected.borrow().len() - lost.len();
    assert!(!lost.is_empty() && survivors > 0, "{lost:?}");
    join_all(lost.iter().map(|key| rig.delete(store, key))).await;
}

async fn assert_protected(rig: &Rig, store: Store) {
    wait_until_healthy(&store).await;
    rig.crash(store).await;
    let check = offline::check(rig.rack.clone()).await.unwrap();
    assert_eq!(check.damaged_shards, 0);
    assert_any_drive_may_go(rig).await;
}

/// Reads everything without each drive, and one more.
async fn assert_any_drive_may_go(rig: &Rig) {
    for pair in 0..4 {
        let rig = rig.fork(pair as u64);
        rig.drive(2 * pair).vanish();
        rig.drive(2 * pair + 1).vanish();
        rig.verify(&rig.open().await).await;
    }
}

#[test]
fn survivors_that_a_scrub_finds_get_parity_again() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        ruin(&rig, &store, &RUINED).await;
        store.scrub().await.unwrap();
        delete_lost(&rig, &store).await;
        assert_protected(&rig, store).await;
    });
}

#[test]
fn survivors_get_parity_again_while_their_lost_neighbours_stay() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        ruin(&rig, &store, &RUINED).await;
        for key in keys(&store, ListOptions::new()).await {
            let _ = store.get(&key, GetOptions::new()).await;
        }
        store.wait_for_rebuild().await.unwrap();
        let lost = keys(&store, ListOptions::new().lost_only(true)).await;
        assert!(!lost.is_empty());
        rig.crash(store).await;

        rig.drive(1).vanish();
        rig.drive(2).vanish();
        let store = rig.open().await;
        let mut survivors = rig.expected.borrow().clone();
        survivors.retain(|key, _| !lost.contains(key));
        assert!(!survivors.is_empty());
        for (key, data) in survivors {
            assert!(store.get(&key, GetOptions::new()).await.unwrap() == data);
        }
    });
}

/// No scrub runs, so only the checkpoint can tell the next epoch of the holes.
#[test]
fn survivors_that_a_rebuild_finds_get_parity_again_despite_a_crash() {
    scenario(async {
        let (original, store) = pool_of_small_chunks().await;
        ruin(&original, &store, &RUINED[..2]).await;
        original.drive(RUINED[2]).vanish();
        original.replace(&store, RUINED[2]).await;
        original.crash(store).await;
        for requests in (0..).step_by(499) {
            let rig = original.fork(requests);
            let store = rig.open().await;
            rig.rack.power_off_after(requests);
            let has_ended = tokio::select! {
                biased;
                () = rig.rack.powered_off() => false,
                _ = store.wait_for_rebuild() => true,
            };
            let store = rig.restart(store).await;
            store.wait_for_rebuild().await.unwrap();
            delete_lost(&rig, &store).await;
            assert_protected(&rig, store).await;
            if has_ended {
                assert!(requests > 1000, "too few crashes to have met the rescue");
                break;
            }
        }
    });
}

#[test]
fn status_admits_to_survivors_until_their_copies_are_durable_though_no_chunk_is_lost() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        let trial = rig.fork(1);
        let trial_store = trial.open().await;
        ruin(&trial, &trial_store, &RUINED).await;
        for key in trial_store.scrub().await.unwrap().lost_chunks {
            rig.delete(&store, &key).await;
        }
        let store = rig.restart(store).await;
        ruin(&rig, &store, &RUINED).await;
        store.close().await.unwrap();
        let check = offline::check(rig.rack.clone()).await.unwrap();
        assert!(check.damaged_shards > 0 && check.lost_chunks.is_empty());

        let store = rig.open().await;
        store.start_scrub().await.unwrap();
        for expected in [(Health::Degraded, 0), (Health::Ok, 2)] {
            let state = async || {
                let status = store.status().await.unwrap();
                (status.health, status.failures_tolerated)
            };
            for waited in 0.. {
                if state().await == expected {
                    break;
                }
                assert!(waited < 60_000, "never {expected:?}");
                sleep(SECOND / 1000).await;
            }
        }
        rig.crash(store).await;
        assert_any_drive_may_go(&rig).await;
    });
}
