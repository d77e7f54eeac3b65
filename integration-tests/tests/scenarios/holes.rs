//! Chunks that can still be read from a stripe that has lost more shards than parity covers.

use chunkserver::{ErrorKind, GetOptions, Health, ListOptions, PutOptions, Store, offline};
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, holds_chunks, id_of, keys, scenario, wait_until_healthy};

const RUINED: [usize; 3] = [0, 3, 7];

/// Writes shared stripes, in which the chunks are much smaller than a shard.
async fn put_small_chunks(rig: &Rig, store: &Store, prefix: &str) {
    let keys: Vec<_> = (0..100).map(|number| format!("{prefix}{number}")).collect();
    join_all(keys.iter().map(|key| rig.put(store, key, 2 * KIB))).await;
}

/// One closed segment of them.
async fn pool_of_small_chunks() -> (Rig, Store) {
    let rig = Rig::new().await;
    let store = rig.open().await;
    put_small_chunks(&rig, &store, "small").await;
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

async fn get_until_one_is_lost(store: &Store) {
    for key in keys(store, ListOptions::new()).await {
        if let Err(error) = store.get(&key, GetOptions::new()).await {
            return assert_eq!(error.kind(), ErrorKind::DataLoss, "{error}");
        }
    }
    panic!("no chunk is lost");
}

async fn readable_keys(store: &Store) -> Vec<String> {
    let mut readable = Vec::new();
    for key in keys(store, ListOptions::new()).await {
        if store.get(&key, GetOptions::new()).await.is_ok() {
            readable.push(key);
        }
    }
    readable
}

async fn wait_for(store: &Store, health: Health, failures_tolerated: usize) {
    for _ in 0..60_000 {
        let status = store.status().await.unwrap();
        if (status.health, status.failures_tolerated) == (health, failures_tolerated) {
            return;
        }
        sleep(SECOND / 1000).await;
    }
    panic!("never {health:?} with {failures_tolerated} failures tolerated");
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
fn one_failed_read_gets_parity_for_all_survivors_of_its_segment() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        ruin(&rig, &store, &RUINED).await;
        get_until_one_is_lost(&store).await;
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
        wait_for(&store, Health::Degraded, 0).await;
        assert_eq!(store.status().await.unwrap().cleaned_bytes, 0);
        let refusal = store.fail_drive(id_of(&store, 1).await).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConditionFailed, "{refusal}");
        wait_for(&store, Health::Ok, 2).await;
        rig.crash(store).await;
        assert_any_drive_may_go(&rig).await;
    });
}

#[test]
fn chunks_that_wait_for_a_drive_hold_up_no_survivor_of_another_segment() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        put_small_chunks(&rig, &store, "later").await;
        let store = rig.restart(store).await;
        ruin(&rig, &store, &RUINED[..2]).await;
        rig.drive(RUINED[2]).vanish();
        store.scrub().await.unwrap();
        sleep(300 * SECOND).await;
        let survivors = readable_keys(&store).await;
        assert!(survivors.iter().any(|key| key.starts_with("later")));
        rig.crash(store).await;

        rig.drive(1).vanish();
        assert_eq!(readable_keys(&rig.open().await).await, survivors);
    });
}

#[test]
fn a_rebuild_is_not_over_while_an_upload_keeps_survivors_from_being_copied() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        put_small_chunks(&rig, &store, "small").await;
        let mut upload = store.put_stream("open", PutOptions::new()).await.unwrap();
        upload.write(rig.data(96 * KIB)).await.unwrap();
        upload.flush_hint().await.unwrap();
        sleep(2 * SECOND).await;
        ruin(&rig, &store, &RUINED).await;
        get_until_one_is_lost(&store).await;
        let refusal = store.wait_for_rebuild().await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConditionFailed, "{refusal}");

        drop(upload);
        delete_lost(&rig, &store).await;
        assert_protected(&rig, store).await;
    });
}

/// Until it is listed, the cleaner would try to move it for ever.
#[test]
fn a_chunk_whose_end_is_lost_is_listed_though_its_start_waits_for_a_drive() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "grown", 200 * KIB).await;
        let start = rig.zones(&store, 1, holds_chunks).await;
        rig.crash(store).await;
        rig.drive(RUINED[2]).vanish();
        let store = rig.open().await;
        let (at, end) = (200 * KIB as u64, rig.data(200 * KIB));
        let append = store.append("grown", at, end, PutOptions::new());
        append.await.unwrap();
        let store = rig.restart(store).await;

        ruin(&rig, &store, &RUINED[..2]).await;
        // The end lies in a narrow segment, which has both parity shards without the absent drive.
        for end in rig.zones(&store, 1, holds_chunks).await {
            if start.iter().all(|start| start.0 != end.0) {
                rig.drive(1).overwrite(end.0, 0, &rig.data(end.1 as usize));
            }
        }
        let refusal = store.get("grown", GetOptions::new()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable, "{refusal}");
        assert_eq!(store.scrub().await.unwrap().lost_chunks, ["grown"]);
    });
}

#[test]
fn a_ruined_stripe_that_no_chunk_needs_never_degrades_the_pool() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "first", 10 * KIB).await;
        rig.put(&store, "second", 10 * KIB).await;
        rig.delete(&store, "first").await;
        let store = rig.restart(store).await;
        for drive in RUINED {
            for (zone, _) in rig.zones(&store, drive, holds_chunks).await {
                rig.drive(drive).overwrite(zone, 5000, b"torn");
            }
        }
        let watch = async {
            while store.status().await.unwrap().failures_tolerated == 2 {
                sleep(SECOND / 1000).await;
            }
        };
        tokio::select! {
            biased;
            () = watch => panic!("the pool is degraded"),
            report = store.scrub() => assert_eq!(report.unwrap().damaged_shards, 0),
        }
        rig.verify(&store).await;
    });
}

/// A read that goes around a failed drive meets the hole, and then succeeds on that drive.
#[test]
fn reading_a_survivor_from_a_failed_drive_does_not_rebuild_its_hole_for_ever() {
    scenario(async {
        let (rig, store) = pool_of_small_chunks().await;
        for drive in [1, 2] {
            store.fail_drive(id_of(&store, drive).await).await.unwrap();
        }
        ruin(&rig, &store, &RUINED).await;
        let without_failed = readable_keys(&store).await.len();
        sleep(60 * SECOND).await;
        let changes = rig.changes();
        assert!(readable_keys(&store).await.len() > without_failed);
        sleep(60 * SECOND).await;
        assert_eq!(rig.changes(), changes);
    });
}
