//! Wrong bytes on the drives.

use chunkserver::offline::{self, Salvage};
use chunkserver::{ErrorKind, GetOptions, Health, ListOptions, Store, ZoneUse};
use futures::StreamExt;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, holds_chunks, keys, scenario, wait_until_healthy};

#[derive(Clone, Copy, Debug)]
enum Damage {
    Flip,
    Zero,
    /// Each drive gets the next one's bytes, headers and all.
    Swap,
}

/// Damages every zone of chunk data on `drives`.
async fn damage(rig: &Rig, store: &Store, drives: &[usize], damage: Damage) {
    let mut zones = Vec::new();
    for &drive in drives {
        let used = rig.zones(store, drive, holds_chunks).await.into_iter();
        let contents = used.map(|(zone, _)| (zone, rig.drive(drive).contents(zone)));
        zones.push(contents.collect::<Vec<_>>());
    }
    for (place, &drive) in drives.iter().enumerate() {
        let others = zones[(place + 1) % drives.len()].iter().cycle();
        for ((zone, bytes), (_, other)) in zones[place].iter().zip(others) {
            let mut bytes = bytes.clone();
            match damage {
                Damage::Flip => bytes
                    .iter_mut()
                    .skip(5000)
                    .step_by(9973)
                    .for_each(|b| *b ^= 4),
                Damage::Zero => bytes[4096..].fill(0),
                Damage::Swap => bytes.clone_from(other),
            }
            rig.drive(drive).overwrite(*zone, 0, &bytes);
        }
    }
}

/// Reads everything, and returns the keys that gave an error. None may give wrong bytes.
async fn unreadable(rig: &Rig, store: &Store) -> Vec<String> {
    let (mut failed, expected) = (Vec::new(), rig.expected.borrow().clone());
    for (key, data) in expected {
        match store.get(&key, GetOptions::new()).await {
            Ok(found) => assert!(found == data, "{key} has the wrong bytes"),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::DataLoss, "{error}");
                failed.push(key);
            }
        }
    }
    failed
}

async fn loaded_pool() -> (Rig, Store) {
    let rig = Rig::new().await;
    let store = rig.open().await;
    rig.put_some(&store, "chunk", 24).await;
    let store = rig.restart(store).await;
    (rig, store)
}

/// seaweedfs#7832
#[test]
fn two_corrupt_drives_never_show_through_reads_cleaning_or_rebuilds() {
    for kind in [Damage::Flip, Damage::Zero, Damage::Swap] {
        scenario(async {
            let (rig, store) = loaded_pool().await;
            damage(&rig, &store, &[1, 4], kind).await;
            rig.verify(&store).await;

            let (rig, store) = loaded_pool().await;
            for number in (0..24).step_by(2) {
                rig.delete(&store, &format!("chunk{number}")).await;
            }
            damage(&rig, &store, &[1, 4], kind).await;
            rig.churn_until_cleaned(&store).await;
            rig.verify(&store).await;

            let (rig, store) = loaded_pool().await;
            damage(&rig, &store, &[1, 4], kind).await;
            rig.drive(4).vanish();
            rig.replace(&store, 4).await;
            store.wait_for_rebuild().await.unwrap();
            store.close().await.unwrap();
            rig.drive(1).vanish();
            rig.drive(2).vanish();
            rig.verify(&rig.open().await).await;
        });
    }
}

/// seaweedfs#7832
#[test]
fn three_corrupt_drives_give_right_bytes_or_an_error() {
    for kind in [Damage::Flip, Damage::Zero, Damage::Swap] {
        scenario(async {
            let (rig, store) = loaded_pool().await;
            damage(&rig, &store, &[0, 3, 7], kind).await;
            assert!(!unreadable(&rig, &store).await.is_empty(), "{kind:?}");
            store.scrub().await.unwrap();
            assert!(!unreadable(&rig, &store).await.is_empty(), "{kind:?}");
        });
    }
}

/// moosefs#192, moosefs#352
#[test]
fn a_scrub_repairs_shards_and_headers_once() {
    scenario(async {
        let (rig, store) = loaded_pool().await;
        assert_eq!(store.scrub().await.unwrap().damaged_shards, 0);
        let (zone, _) = rig.zones(&store, 2, holds_chunks).await[0];
        rig.drive(2).overwrite(zone, 20, b"in a header");
        let (zone, _) = rig.zones(&store, 5, holds_chunks).await[1];
        rig.drive(5).overwrite(zone, 4100, b"in a shard");
        let (zone, _) = rig.zones(&store, 5, holds_chunks).await[2];
        rig.drive(5).make_unreadable(zone, 4096);

        let first = store.scrub().await.unwrap();
        assert!(first.damaged_shards >= 3, "{first:?}");
        assert_eq!(first.repaired_shards, first.damaged_shards);
        assert!(first.lost_chunks.is_empty());
        let second = store.scrub().await.unwrap();
        assert_eq!((second.damaged_shards, second.repaired_shards), (0, 0));
        assert!(second.checked_bytes > store.status().await.unwrap().live_bytes);
        store.close().await.unwrap();
        let check = offline::check(rig.rack.clone()).await.unwrap();
        assert_eq!(check.damaged_shards, 0);
    });
}

#[test]
fn damage_that_a_read_finds_is_repaired_without_a_scrub() {
    scenario(async {
        let (rig, store) = loaded_pool().await;
        for drive in 0..2 {
            damage(&rig, &store, &[drive], Damage::Zero).await;
        }
        let errors = async || {
            let drives = store.status().await.unwrap().drives;
            drives.iter().map(|drive| drive.errors).sum::<u64>()
        };
        for _ in 0..3 {
            rig.verify(&store).await;
            wait_until_healthy(&store).await;
        }
        let found = errors().await;
        assert!(found > 0);
        rig.verify(&store).await;
        assert_eq!(errors().await, found, "the same damage was met again");
    });
}

/// minio#21579, minio#13581
#[test]
fn a_rebuild_with_a_lost_chunk_resumes_after_a_restart_ends_and_lists_the_loss() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "doomed", 90 * KIB).await;
        let store = rig.restart(store).await;
        for drive in 0..2 {
            damage(&rig, &store, &[drive], Damage::Zero).await;
        }
        rig.put_some(&store, "sound", 60).await;
        let store = rig.restart(store).await;
        let zones_to_rebuild = rig.zones(&store, 2, holds_chunks).await;
        let bytes_to_rebuild: u64 = zones_to_rebuild.iter().map(|zone| zone.1).sum();
        rig.drive(2).vanish();
        rig.replace(&store, 2).await;
        let spare = rig.rack.drives().pop().unwrap();
        while spare.counters().write_bytes < bytes_to_rebuild * 3 / 4 {
            sleep(SECOND / 1000).await;
        }
        store.close().await.unwrap();

        let written = spare.counters().write_bytes;
        let store = rig.open().await;
        store.wait_for_rebuild().await.unwrap();
        let resumed = spare.counters().write_bytes - written;
        assert!(resumed < bytes_to_rebuild, "it started over");
        let lost = keys(&store, ListOptions::new().lost_only(true)).await;
        assert_eq!(lost, ["doomed"]);
        assert_eq!(unreadable(&rig, &store).await, lost);
        assert_eq!(store.status().await.unwrap().health, Health::DataLoss);

        rig.delete(&store, "doomed").await;
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

/// seaweedfs#9596
#[test]
fn salvage_returns_every_live_chunk_without_any_root_or_checkpoint() {
    scenario(async {
        let (rig, store) = loaded_pool().await;
        rig.put(&store, "empty", 0).await;
        for _ in 0..3 {
            rig.churn_until_cleaned(&store).await;
        }
        sleep(60 * SECOND).await;
        let mut doomed = Vec::new();
        for drive in 0..8 {
            let metadata = |zone| matches!(zone, ZoneUse::Root | ZoneUse::Checkpoint);
            doomed.push(rig.zones(&store, drive, metadata).await);
        }
        rig.crash(store).await;
        for (drive, zones) in doomed.into_iter().enumerate() {
            for (zone, length) in zones {
                rig.drive(drive)
                    .overwrite(zone, 0, &rig.data(length as usize));
            }
        }
        assert!(rig.try_open().await.is_err());

        let before = rig.changes();
        let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
        assert!(!salvage.is_exact());
        let expected = rig.expected.borrow().clone();
        for (key, data) in expected {
            let download = salvage.read(&key).await.unwrap();
            let pieces = download.map(|piece| piece.unwrap().to_vec());
            assert!(pieces.concat().await == data, "{key} has the wrong bytes");
        }
        assert_eq!(rig.changes(), before);
    });
}
