//! An index on drives that are damaged, hang, fail or leave.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use chunkserver::offline::Salvage;
use chunkserver::{
    DriveChange, ErrorKind, GetOptions, Health, ListOptions, OnLoss, PutOptions, Salvageable,
    Status, Store, WorkerState, ZoneUse,
};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::index::{LIMIT_BYTES, filled, key, paged, put_many, timed_drive, tools};
use crate::rig::{
    KIB, Rig, SECOND, advice_on, assert_says, event, holds_chunks, id_of, keys, scenario,
    small_drive, wait_until_healthy,
};

/// Where a stripe's header has the kind of its segment, and two of the kinds.
const KIND_OFFSET: usize = 76;
const LOG: u8 = 0;
const PAGES: u8 = 3;

async fn longest_part(rig: &Rig, store: &Store) -> Vec<(usize, u32)> {
    longest_segment(rig, store, PAGES).await
}

/// The drives and the zones of the longest segment of a kind.
async fn longest_segment(rig: &Rig, store: &Store, kind: u8) -> Vec<(usize, u32)> {
    let mut members = Vec::new();
    for drive in 0..rig.rack.drives().len() {
        for (zone, length) in rig
            .zones(store, drive, |zone| {
                zone == ZoneUse::Checkpoint || holds_chunks(zone)
            })
            .await
        {
            let contents = rig.drive(drive).contents(zone);
            if contents[KIND_OFFSET] == kind {
                members.push(((length, contents[32..40].to_vec()), (drive, zone)));
            }
        }
    }
    let longest = members.iter().map(|member| member.0.clone()).max().unwrap();
    members.retain(|member| member.0 == longest);
    members.into_iter().map(|member| member.1).collect()
}

/// Overwrites the start of a member's first shard.
fn spoil(rig: &Rig, members: &[(usize, u32)]) {
    for &(drive, zone) in members {
        rig.drive(drive).overwrite(zone, 4096, &[0x55; 512]);
    }
}

#[test]
fn a_damaged_page_is_read_through_parity_and_mended() {
    scenario(async {
        let (rig, store) = filled(Rig::new().await, 500).await;
        spoil(&rig, &longest_part(&rig, &store).await[..2]);
        rig.verify(&store).await;
        let report = store.scrub().await.unwrap();
        assert_eq!(report.damaged_shards, report.repaired_shards);
        assert_eq!(event(&store, "member_rebuilt").await, 2);
        store.close().await.unwrap();
        assert_eq!(
            tools()
                .check(rig.rack.clone())
                .await
                .unwrap()
                .damaged_shards,
            0
        );
    });
}

#[test]
fn a_page_beyond_repair_gives_errors_and_never_no_such_key_until_recover_has_rebuilt_it() {
    scenario(async {
        let (rig, store) = filled(Rig::new().await, 1200).await;
        spoil(&rig, &longest_part(&rig, &store).await);
        let mut failures = 0;
        for number in 0..1200 {
            if let Err(error) = store.stat(&key(number)).await {
                assert_eq!(error.kind(), ErrorKind::DataLoss, "{error}");
                failures += 1;
            }
        }
        assert!((1..1200).contains(&failures), "{failures}");
        assert_eq!(
            store.list(ListOptions::new()).await.unwrap_err().kind(),
            ErrorKind::DataLoss
        );
        sleep(SECOND).await;
        assert_eq!(store.status().await.unwrap().health, Health::DataLoss);
        assert_says(advice_on(&store, "index").await, &["recover"]);
        assert!(store.scrub().await.unwrap().has_lost_pages);
        sleep(30 * SECOND).await;
        let advice = store.status().await.unwrap().advice;
        assert_eq!(advice.len(), 1, "{advice:?}");
        // Other keys go on, through many more tables.
        for number in 0..200 {
            rig.put(&store, &format!("z{number:0200}"), 10).await;
        }
        store.close().await.unwrap();
        assert_says(
            tools().check(rig.rack.clone()).await.unwrap_err(),
            &["page of the index"],
        );

        let salvage = Salvage::open_with(rig.rack.clone(), &tools())
            .await
            .unwrap();
        assert_eq!(salvage.chunks_from("").await.unwrap().len(), 1400);
        assert!(!salvage.is_exact());
        drop(salvage);
        sleep(SECOND).await;
        let nowhere = tools().scratch("/no/such/folder");
        assert_says(
            nowhere.accept_loss(rig.rack.clone()).await.unwrap_err(),
            &["/no/such/folder", "--scratch"],
        );
        let report = tools().accept_loss(rig.rack.clone()).await.unwrap();
        assert!(
            report.index_rebuilt && report.lost_chunks.is_empty(),
            "{report:?}"
        );
        let store = rig.open().await;
        rig.verify(&store).await;
        let status = store.status().await.unwrap();
        assert!(
            status.health == Health::Ok && status.index_drive_bytes > 0,
            "{status:?}"
        );
    });
}

#[test]
fn failing_a_drive_that_pages_need_takes_accept_loss() {
    scenario(async {
        let (rig, store) = filled(Rig::with(12, small_drive()).await, 300).await;
        let part = longest_part(&rig, &store).await;
        let id = id_of(&store, part[2].0).await;
        part[..2]
            .iter()
            .for_each(|&(drive, _)| rig.drive(drive).vanish());
        sleep(40 * SECOND).await;
        let refusal = store.fail_drive(id).await.unwrap_err();
        assert!(refusal.needs_accept_loss());
        assert_says(refusal, &["pages of the index"]);
    });
}

#[test]
fn a_hung_drive_holds_up_neither_lookups_nor_new_runs() {
    scenario(async {
        let (rig, store) = filled(Rig::with(12, small_drive()).await, 500).await;
        for (drive, _) in longest_part(&rig, &store).await {
            let fork = rig.fork(1);
            fork.rack.power_loss();
            let store = fork.open().await;
            fork.drive(drive).hang();
            let started = Instant::now();
            for found in join_all((0..500).map(async |number| store.stat(&key(number)).await)).await
            {
                found.unwrap();
            }
            assert!(started.elapsed() < 2 * SECOND, "{:?}", started.elapsed());
            sleep(3 * SECOND).await;
            put_many(&fork, &store, 500..600, 10).await;
            assert!(event(&store, "index_table_written").await >= 2);
            assert!(started.elapsed() < 20 * SECOND, "{:?}", started.elapsed());
        }
    });
}

/// The keys that cannot be read. The index must still have them all.
async fn unreadable_keys(rig: &Rig, store: &Store) -> BTreeSet<String> {
    let listed = keys(store, ListOptions::new()).await;
    assert!(listed.iter().eq(rig.expected.borrow().keys()));
    let mut unreadable = BTreeSet::new();
    for key in listed {
        match store.get(&key, GetOptions::new()).await {
            Ok(found) => assert!(found == rig.expected.borrow()[&key]),
            Err(_) => drop(unreadable.insert(key)),
        }
    }
    unreadable
}

#[test]
fn from_24_drives_on_the_index_outlasts_one_drive_more_than_the_data_and_names_what_is_lost() {
    scenario(async {
        let rig = paged(Rig::with(24, small_drive()).await);
        let store = rig.open().await;
        put_many(&rig, &store, 0..250, 20 * KIB).await;
        sleep(10 * SECOND).await;
        let part = longest_part(&rig, &store).await;
        let data = longest_segment(&rig, &store, LOG).await;
        let crashed = rig.fork(1);
        crashed.rack.power_loss();
        let ids = join_all((0..24).map(|drive| id_of(&store, drive))).await;
        store.close().await.unwrap();
        let mut lost_in_all = 0;
        for three in part.windows(3).step_by(5).chain(data.windows(3).step_by(5)) {
            let [stopped, crashed] = [&rig, &crashed].map(|rig| {
                let fork = rig.fork(2);
                three
                    .iter()
                    .for_each(|&(drive, _)| fork.drive(drive).vanish());
                fork
            });
            let store = stopped.open().await;
            let unreadable = unreadable_keys(&stopped, &store).await;
            assert_eq!(store.scrub().await.unwrap().missing_drives.len(), 3);
            for &(drive, _) in three {
                store
                    .change_drive(DriveChange::Fail(ids[drive]), OnLoss::Accept)
                    .await
                    .unwrap();
            }
            let _ = store.wait_for_rebuild().await;
            assert!(
                keys(&store, ListOptions::new().lost_only(true))
                    .await
                    .iter()
                    .eq(&unreadable)
            );

            let report = tools().accept_loss(crashed.rack.clone()).await.unwrap();
            assert!(
                !report.index_rebuilt && report.lost_entries == 0,
                "{report:?}"
            );
            assert!(report.lost_chunks.iter().eq(&unreadable));
            assert_eq!(
                unreadable_keys(&crashed, &crashed.open().await).await,
                unreadable
            );
            lost_in_all += unreadable.len();
        }
        assert!(lost_in_all > 0);
    });
}

#[test]
fn a_pool_that_grows_to_24_drives_gives_its_index_the_extra_parity() {
    scenario(async {
        let (rig, store) = filled(Rig::with(23, small_drive()).await, 300).await;
        store.add_drive(&rig.spare().await).await.unwrap();
        wait_until_healthy(&store).await;
        assert!(event(&store, "index_part_rewritten").await > 0);
        store.close().await.unwrap();
        for first in 0..21 {
            let fork = rig.fork(1);
            (first..first + 3).for_each(|drive| fork.drive(drive).vanish());
            assert_eq!(
                keys(&fork.open().await, ListOptions::new()).await.len(),
                300
            );
        }
    });
}

#[test]
fn new_runs_are_merged_while_the_drives_of_an_old_one_are_away() {
    scenario(async {
        let (mut rig, store) = filled(Rig::with(20, small_drive()).await, 300).await;
        store.close().await.unwrap();
        rig.index_limit = 4 * LIMIT_BYTES;
        let store = rig.open().await;
        let part = longest_part(&rig, &store).await;
        // That brings in the directories which new keys need.
        store.stat("z").await.unwrap_err();
        (part[..3].iter()).for_each(|&(drive, _)| rig.drive(drive).vanish());
        sleep(40 * SECOND).await;
        let mut refused = 0;
        for number in 0..3000 {
            let key = format!("z{}", key(number));
            let put = store.put(&key, Bytes::new(), PutOptions::new().buffered(true));
            refused += u32::from(put.await.is_err());
            sleep(SECOND / 500).await;
        }
        // A filter lets a rare key through, which then needs a page of the old run.
        assert!(refused <= 10, "{refused}");
        sleep(10 * SECOND).await;
        assert!(event(&store, "index_merged").await > 1);
        assert_eq!(event(&store, "index_merge_failed").await, 0);
    });
}

#[test]
fn recover_brings_back_no_deleted_chunk_of_which_the_index_can_still_tell() {
    scenario(async {
        let (rig, store) = filled(Rig::new().await, 1200).await;
        let deleted = Vec::from_iter((0..1200).step_by(4).map(key));
        for key in &deleted {
            rig.delete(&store, key).await;
        }
        // The segments that hold the deletes are freed, and their zones are used again.
        for _ in 0..40 {
            rig.put(&store, "churn", 500 * KIB).await;
        }
        sleep(10 * SECOND).await;
        let store = rig.restart(store).await;
        spoil(&rig, &longest_part(&rig, &store).await);
        let mut doubtful = BTreeSet::new();
        for key in &deleted {
            if store.stat(key).await.unwrap_err().kind() != ErrorKind::NotFound {
                doubtful.insert(key.clone());
            }
        }
        assert!(doubtful.len() + 50 < deleted.len(), "{}", doubtful.len());
        store.close().await.unwrap();

        let report = tools().accept_loss(rig.rack.clone()).await.unwrap();
        assert!(report.index_rebuilt);
        let store = rig.open().await;
        let mut revived = keys(&store, ListOptions::new()).await;
        revived.retain(|key| !rig.expected.borrow().contains_key(key));
        assert!(
            revived.iter().all(|key| doubtful.contains(key)),
            "{}",
            revived.len()
        );
        assert_eq!(report.revived_chunks, revived.len() as u64);
        for key in revived {
            rig.delete(&store, &key).await;
        }
        rig.verify(&store).await;
    });
}

#[test]
fn a_drive_does_not_leave_while_a_run_is_being_written_to_it() {
    scenario(async {
        for drive in 0..12 {
            let rig = paged(Rig::with(12, timed_drive()).await);
            let store = rig.open().await;
            let id = id_of(&store, drive).await;
            let drain = async {
                // A drive that holds nothing else could leave soonest.
                let is_writing_table = |status: Status| {
                    let mut workers = status.workers.into_iter();
                    workers.any(|at| at.name == "index_table" && at.state == WorkerState::Busy)
                };
                while !is_writing_table(store.status().await.unwrap()) {
                    sleep(Duration::from_millis(1)).await;
                }
                store.drain_drive(id).await.unwrap();
                for _ in 0..2000 {
                    assert_eq!(store.status().await.unwrap().failures_tolerated, 2);
                    sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::join!(put_many(&rig, &store, 0..100, 1000), drain);
            wait_until_healthy(&store).await;
        }
    });
}
