//! Edits and batches through power loss, cleaning, repair and a full pool.

use std::collections::BTreeMap;

use bytes::Bytes;
use chunkserver::device::sim::Fault;
use chunkserver::offline::Salvage;
use chunkserver::{
    Batch, Chunks, Compose, Condition, ErrorKind, GetOptions, ListOptions, PutOptions, Source,
    Store, ZoneUse,
};
use futures::{FutureExt, TryStreamExt};
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, event, id_of, keys, name, scenario, wait_until_healthy};

/// Chunks that share bytes with deleted ones, with overwritten parts and runs of zeros.
async fn edited_pool() -> (Rig, Store) {
    let rig = Rig::new().await;
    let store = rig.open().await;
    rig.put(&store, "source", 900_000).await;
    for (range, key) in [
        (0..900_000, "whole"),
        (1..300_001, "head"),
        (250_000..899_999, "tail"),
    ] {
        rig.try_copy(&store, "source", range, key).await.unwrap();
    }
    rig.delete(&store, "source").await;
    for number in 0..40 {
        rig.write(&store, "whole", number * 21_001, 100).await;
    }
    rig.truncate(&store, "head", 400_000).await;
    rig.rename(&store, "tail", "renamed").await;
    rig.write(&store, "sparse", 50_000, 10).await;
    (rig, store)
}

#[test]
fn a_batch_is_all_or_nothing_under_power_loss_at_every_request() {
    scenario(async {
        let pool = Rig::new().await;
        let store = pool.open().await;
        for key in ["a", "b", "c"] {
            pool.put(&store, key, 150_000).await;
        }
        store.close().await.unwrap();
        let (old, upload) = (pool.expected.borrow().clone(), pool.data(200_000));
        let new = BTreeMap::<String, Bytes>::from([
            ("a".into(), [&old["a"][..9], &upload].concat().into()),
            ("b".into(), [&old["c"][7..], &old["b"]].concat().into()),
            ("d".into(), old["a"].clone()),
        ]);
        let batch = Batch::new()
            .compose(
                "b",
                Compose::new()
                    .source(Source::new("c").offset(7))
                    .source("b"),
            )
            .delete("c", Condition::Always)
            .compose("d", Compose::new().source("a"));
        let mut outcomes = [0, 0];
        for seed in 0..8 {
            for requests in 0.. {
                let rig = pool.fork(seed << 32 | requests);
                let store = rig.open().await;
                rig.rack.power_off_after(requests);
                let is_acknowledged = tokio::select! {
                    biased;
                    written = store.write("a", 9, upload.clone(), PutOptions::new().batch(batch.clone())) => written.is_ok(),
                    () = rig.rack.powered_off() => false,
                };
                let store = rig.restart(store).await;
                let has_happened = is_acknowledged || store.stat("d").await.is_ok();
                if has_happened {
                    rig.expected.replace(new.clone());
                }
                rig.verify(&store).await;
                if is_acknowledged {
                    break;
                }
                outcomes[usize::from(has_happened)] += 1;
            }
        }
        assert!(outcomes[0] > 10 && outcomes[1] > 0, "{outcomes:?}");
    });
}

#[test]
fn a_buffered_write_does_not_show_part_of_the_batch_before_it() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        for (source, key) in [("a", "b"), ("c", "d")] {
            rig.put(&store, source, 10).await;
            let mut rename = store.rename(source.into(), key, Condition::Always);
            assert!((&mut rename).now_or_never().is_none());
            let buffered = PutOptions::new().buffered(true);
            match source {
                "a" => store.append(key, 10, "more", buffered).await.unwrap(),
                _ => store.write(key, 10, "more".into(), buffered).await.unwrap(),
            };
            assert_eq!(
                store.stat(source).await.unwrap_err().kind(),
                ErrorKind::NotFound
            );
            rename.await.unwrap();
        }
    });
}

#[test]
fn shared_ranges_survive_cleaning_a_rebuild_and_restarts() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        rig.verify_fork_without([name(0), name(1)]).await;
        for _ in 0..3 {
            rig.churn_until_cleaned(&store).await;
        }
        rig.drive(2).vanish();
        rig.replace(&store, 2).await;
        wait_until_healthy(&store).await;
        rig.verify_fork_without([name(3), name(4)]).await;
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn an_edit_of_a_chunk_that_has_just_moved_survives_a_power_loss() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        store.checkpoint().await.unwrap();
        sleep(700 * SECOND).await;
        assert_eq!(event(&store, "chunk_defragmented").await, 1);
        rig.rename(&store, "whole", "moved").await;
        assert!(event(&store, "edit_awaited_checkpoint").await > 0);
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn constant_edits_and_the_cleaner_both_get_on() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        let edits = async {
            for number in 0..300 {
                rig.write(&store, "whole", number * 77_773 % 890_000, 4096)
                    .await;
            }
        };
        let churn = async {
            for _ in 0..10 {
                rig.churn_until_cleaned(&store).await;
            }
        };
        tokio::join!(biased; edits, churn);
        assert!(event(&store, "edit_awaited_upkeep").await > 0);
        assert_eq!(event(&store, "cleaning_failed").await, 0);
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn edits_work_through_parity_and_fail_cleanly_beyond_it() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        (0..2).for_each(|drive| rig.drive(drive).inject_at_rate(Fault::ReadError, 1.0));
        rig.truncate(&store, "renamed", 333_333).await;
        rig.write(&store, "renamed", 1, 100_000).await;
        let before = store.stat("renamed").await.unwrap();
        (2..8).for_each(|drive| rig.drive(drive).inject_at_rate(Fault::ReadError, 1.0));
        assert!(
            store
                .truncate("renamed", 200_001, Condition::Always)
                .await
                .is_err()
        );
        assert_eq!(store.stat("renamed").await.unwrap(), before);
        (0..8).for_each(|drive| rig.drive(drive).clear_faults());
        rig.verify(&store).await;
    });
}

#[test]
fn copies_count_in_full_and_a_pool_full_of_them_can_be_overwritten() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "0", 100_000).await;
        let mut count = 1;
        let refusal = loop {
            match rig
                .try_copy(&store, "0", 0..100_000, &count.to_string())
                .await
            {
                Ok(()) => count += 1,
                Err(error) => break error,
            }
        };
        assert_eq!(refusal.kind(), ErrorKind::PoolFull);
        let status = store.status().await.unwrap();
        assert_eq!(status.live_bytes, count * 100_000);
        assert!(status.capacity_bytes - status.used_bytes < 101_000);
        for key in (0..2 * count).map(|number| (number % count).to_string()) {
            rig.put(&store, &key, 100_000).await;
        }
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn a_full_pool_renames_and_shrinks_even_without_its_reserve() {
    scenario(async {
        for has_reserve in [true, false] {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.fill(&store, "a", 100_000).await;
            rig.fill(&store, "b", 1000).await;
            rig.fill(&store, "c", 0).await;
            let store = rig.restart(store).await;
            for drive in (0..8).filter(|_| !has_reserve) {
                let map = store.zone_map(id_of(&store, drive).await).await.unwrap();
                let free = (0..).zip(map).filter(|&(_, zone)| zone == ZoneUse::Free);
                (free.skip(1)).for_each(|(zone, _)| rig.drive(drive).take_zone_offline(zone));
            }
            store.scrub().await.unwrap();
            // Without those zones the pool holds more than its capacity, and keys may not grow.
            rig.rename(
                &store,
                "a0001",
                &"moved".repeat(if has_reserve { 200 } else { 1 }),
            )
            .await;
            rig.truncate(&store, "a0002", 99_999).await;
            let grown = store.truncate("a0003", 100_001, Condition::Always).await;
            assert_eq!(grown.unwrap_err().kind(), ErrorKind::PoolFull);
            assert_eq!(event(&store, "edit_without_entry").await > 0, !has_reserve);
            let store = rig.restart(store).await;
            rig.verify(&store).await;
            // The second call finds nothing to delete, and must still wait for the first.
            let again = async {
                while store.stat("a0005").await.is_ok() {
                    sleep(SECOND / 1000).await;
                }
                store
                    .batch(Batch::new().delete("a0005", Condition::Always))
                    .await
                    .unwrap();
                let fork = rig.fork(1);
                fork.rack.power_loss();
                assert!(fork.open().await.stat("a0005").await.is_err());
            };
            tokio::join!(biased; store.delete_prefix("a"), again)
                .0
                .unwrap();
            rig.expected
                .borrow_mut()
                .retain(|key, _| !key.starts_with('a'));
            rig.verify(&rig.restart(store).await).await;
        }
    });
}

#[test]
fn a_batch_that_outgrows_a_stripe_is_refused_whole() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let batch = (0..1000).fold(Batch::new(), |batch, key| {
            batch.compose(format!("{key:01000}"), Compose::new())
        });
        let error = store.batch(batch).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument
                && error.to_string().contains("split the batch"),
            "{error}"
        );
        assert_eq!(keys(&store, ListOptions::new()).await, [""; 0]);
    });
}

#[test]
fn a_chunk_is_defragmented_once_it_rests_and_keeps_its_version() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        let requests = async |store: &Store| {
            let before = rig.total(|counters| counters.reads);
            store.get("whole", GetOptions::new()).await.unwrap();
            rig.total(|counters| counters.reads) - before
        };
        for _ in 0..8 {
            sleep(100 * SECOND).await;
            rig.write(&store, "whole", 5, 5).await;
        }
        let (before, fragmented) = (store.stat("whole").await.unwrap(), requests(&store).await);
        assert_eq!(event(&store, "chunk_defragmented").await, 0);
        let store = rig.restart(store).await;
        sleep(3600 * SECOND).await;
        assert_eq!(event(&store, "chunk_defragmented").await, 1);
        assert_eq!(store.stat("whole").await.unwrap(), before);
        assert!(requests(&store).await < fragmented * 3 / 4);
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn salvage_finds_edited_chunks_without_any_root_or_checkpoint() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        sleep(700 * SECOND).await;
        for _ in 0..6 {
            rig.churn_until_cleaned(&store).await;
        }
        rig.write(&store, "renamed", 77, 77).await;
        sleep(60 * SECOND).await;
        let mut doomed = Vec::new();
        for drive in 0..8 {
            let is_metadata = |zone| matches!(zone, ZoneUse::Root | ZoneUse::Checkpoint);
            doomed.extend(
                rig.zones(&store, drive, is_metadata)
                    .await
                    .into_iter()
                    .map(|zone| (drive, zone)),
            );
        }
        rig.crash(store).await;
        for (drive, (zone, length)) in doomed {
            rig.drive(drive)
                .overwrite(zone, 0, &vec![0; length as usize]);
        }
        let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
        assert!(!salvage.is_exact());
        for (key, data) in rig.expected.take() {
            let pieces = salvage
                .read(&key)
                .await
                .unwrap()
                .map_ok(|piece| piece.to_vec());
            assert!(pieces.try_concat().await.unwrap() == data, "{key}");
        }
    });
}

#[test]
fn a_write_ends_although_appends_keep_changing_its_chunk() {
    scenario(async {
        let (rig, store) = edited_pool().await;
        let writes = async {
            for number in 0..60 {
                store
                    .write("whole", number * 7001, "edit".into(), PutOptions::new())
                    .await
                    .unwrap();
            }
        };
        let appends = async {
            for at in 900_000..920_000 {
                store
                    .append("whole", at, "x", PutOptions::new().buffered(true))
                    .await
                    .unwrap();
                sleep(SECOND / 500).await;
            }
        };
        tokio::select! {
            biased;
            () = writes => {}
            () = appends => panic!("the writes wait for the appends to end"),
        }
        let data = store.get("whole", GetOptions::new()).await.unwrap();
        assert_eq!(
            store.stat("whole").await.unwrap().crc32c,
            chunkserver_ec::crc32c(&data)
        );
        drop(rig);
    });
}
