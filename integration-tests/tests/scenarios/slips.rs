//! Drives that an operator fails, drains or replaces: no single slip loses data.

use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{DriveChange, DriveId, FormatOptions, GetOptions, Health, OnLoss, Store};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::rig::{
    Rig, SECOND, advice_on, assert_says, holds_chunks, name, scenario, small_drive,
    wait_until_healthy,
};
use crate::unplugging::{plug_in, unplug, unreadable_keys};

async fn accept(store: &Store, change: DriveChange) -> DriveId {
    store.change_drive(change, OnLoss::Accept).await.unwrap()
}

/// A pool of twelve that is a third full, and whose first three drives have been unplugged.
async fn pool_without_three() -> (Rig, Store) {
    let rig = Rig::with(12, small_drive()).await;
    let store = rig.open().await;
    rig.fill_to(&store, 35).await;
    unplug(&rig, 0..3);
    sleep(60 * SECOND).await;
    (rig, store)
}

#[test]
fn failing_or_replacing_a_drive_that_chunks_wait_for_is_refused_with_their_keys() {
    scenario(async {
        let (rig, store) = pool_without_three().await;
        let unreadable = unreadable_keys(&rig, &store).await;
        let spare = rig.spare().await;
        let refusals = [
            store.fail_drive(0).await,
            store.fail_drive(2).await,
            store.replace_drive(1, &spare).await.map(drop),
        ];
        for refusal in refusals.map(Result::unwrap_err) {
            assert!(refusal.needs_accept_loss(), "{refusal}");
            assert_says(refusal, &["would give up", &unreadable[0], "--accept-loss"]);
        }
        assert!(!advice_on(&store, "drive").await.contains("drive fail"));
        assert_eq!(store.status().await.unwrap().drives.len(), 12);
        plug_in(&rig, 0..3);
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn drives_whose_loss_was_accepted_give_everything_back_when_they_return() {
    for restarts in [false, true] {
        scenario(async {
            let (rig, mut store) = pool_without_three().await;
            for drive in 0..3 {
                accept(&store, DriveChange::Fail(drive)).await;
            }
            store.wait_for_rebuild().await.unwrap();
            let status = store.status().await.unwrap();
            assert!(status.lost_chunks > 0);
            assert_eq!(status.failures_tolerated, 2, "all else is protected again");
            assert_says(advice_on(&store, "drive 0 ").await, &["only copy"]);
            rig.churn_until_cleaned(&store).await;
            if restarts {
                store = rig.restart(store).await;
                store.wait_for_rebuild().await.unwrap();
            }

            plug_in(&rig, 0..3);
            sleep(5 * SECOND).await;
            rig.verify(&store).await;
            wait_until_healthy(&store).await;
            assert_eq!(store.status().await.unwrap().erased_drives.len(), 3);
            rig.verify_fork_without([3, 4].map(name)).await;
        });
    }
}

#[test]
fn chunks_stop_being_lost_if_failed_drives_return_during_a_loss_check() {
    scenario(async {
        // The loss check reads these one by one, and reviews no drive until it has ended.
        let rig = Rig::new().await;
        let store = rig.open().await;
        let keys = Vec::from_iter((0..800).map(|number| format!("chunk{number}")));
        join_all(keys.iter().map(|key| rig.put(&store, key, 2000))).await;
        let spares = [rig.spare().await, rig.spare().await, rig.spare().await];
        unplug(&rig, 0..3);
        sleep(60 * SECOND).await;
        for drive in 0..3 {
            accept(&store, DriveChange::Fail(drive)).await;
        }
        for key in keys.iter().cycle() {
            if store.status().await.unwrap().lost_chunks > 0 {
                break;
            }
            let _ = store.get(key, GetOptions::new()).await;
            sleep(SECOND / 1000).await;
        }

        // Waiting for the rebuild makes the store look for the drives at once.
        plug_in(&rig, 0..3);
        let _ = timeout(SECOND / 20, store.wait_for_rebuild()).await;
        for spare in &spares {
            store.add_drive(spare).await.unwrap();
        }
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().lost_chunks, 0);
        rig.verify_fork_without((0..5).map(name)).await;
    });
}

#[test]
fn deleting_the_lost_chunks_lets_their_failed_drives_leave() {
    scenario(async {
        let (rig, store) = pool_without_three().await;
        for drive in 0..3 {
            accept(&store, DriveChange::Fail(drive)).await;
        }
        store.wait_for_rebuild().await.unwrap();
        store.drain_drive(3).await.unwrap();
        store.wait_for_rebuild().await.unwrap();
        assert_eq!(store.status().await.unwrap().drives.len(), 11);
        for key in unreadable_keys(&rig, &store).await {
            rig.delete(&store, &key).await;
        }
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().drives.len(), 8);
        rig.verify(&store).await;
    });
}

#[test]
fn failed_drives_are_read_when_another_dies_and_are_let_go_when_it_returns() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 20).await;
        store.fail_drive(0).await.unwrap();
        store.fail_drive(1).await.unwrap();
        let refusal = store.fail_drive(2).await.unwrap_err();
        assert!(refusal.needs_accept_loss(), "{refusal}");

        rig.drive(2).vanish();
        sleep(60 * SECOND).await;
        rig.verify(&store).await;
        let store = rig.restart(store).await;
        rig.verify(&store).await;

        rig.drive(2).reappear();
        sleep(60 * SECOND).await;
        let wipe = Store::format_spare(rig.rack.only([name(0)]), FormatOptions::new().force(true));
        wipe.await.unwrap();
        rig.verify(&store).await;
    });
}

#[test]
fn a_rebuild_that_meets_a_bad_sector_turns_to_the_drives_that_it_replaces() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 20).await;
        for (zone, _) in rig.zones(&store, 2, holds_chunks).await {
            rig.drive(2).overwrite(zone, 5000, &[0xff; 100]);
        }
        unplug(&rig, 0..2);
        sleep(60 * SECOND).await;
        rig.replace(&store, 0).await;
        rig.replace(&store, 1).await;
        store.wait_for_rebuild().await.unwrap();
        assert!(store.status().await.unwrap().lost_chunks > 0);

        plug_in(&rig, 0..2);
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn a_drive_that_is_failed_drained_or_replaced_is_erased_once_it_has_left() {
    scenario(async {
        let rig = Rig::with(11, small_drive()).await;
        let store = rig.open().await;
        rig.fill_to(&store, 30).await;
        store.fail_drive(0).await.unwrap();
        store.drain_drive(1).await.unwrap();
        rig.replace(&store, 2).await;
        wait_until_healthy(&store).await;
        let mut erased = store.status().await.unwrap().erased_drives;
        erased.sort_unstable();
        assert_eq!(erased, [0, 1, 2]);
        assert_eq!(advice_on(&store, "").await, "");
        let store = rig.restart(store).await;
        (0..3).for_each(|drive| assert_eq!(rig.drive(drive).used_zones(), []));
        rig.verify(&store).await;
    });
}

#[test]
fn a_drive_that_leaves_without_being_erased_is_named_with_the_cause() {
    scenario(async {
        let rig = Rig::with(10, small_drive()).await;
        let store = rig.open().await;
        rig.fill_to(&store, 30).await;
        rig.drive(0).vanish();
        let (zone, _) = rig.zones(&store, 1, holds_chunks).await[0];
        rig.drive(1).make_zone_read_only(zone);
        store.fail_drive(0).await.unwrap();
        store.drain_drive(1).await.unwrap();
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().erased_drives, [0; 0]);
        let not_erased = |cause| ["was not erased", cause];
        assert_says(advice_on(&store, "drive 0 ").await, &not_erased("attached"));
        assert_says(
            advice_on(&store, "drive 1 ").await,
            &not_erased("read-only"),
        );
    });
}

#[test]
fn no_drive_is_erased_while_chunks_are_lost() {
    scenario(async {
        let (rig, store) = pool_without_three().await;
        for drive in 0..3 {
            accept(&store, DriveChange::Fail(drive)).await;
        }
        store.drain_drive(3).await.unwrap();
        store.wait_for_rebuild().await.unwrap();
        assert_says(advice_on(&store, "drive 3 ").await, &["only copy"]);
        assert!(!rig.drive(3).used_zones().is_empty());
    });
}

#[test]
fn no_change_of_drives_ends_the_domain_limit_unless_that_is_accepted() {
    scenario(async {
        let rig = Rig::labelled("aaabbccdd", small_drive()).await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 5).await;
        let unlabelled = rig.spare().await;
        let elsewhere = rig.spare_like(small_drive(), "a").await;
        for change in [
            DriveChange::Add(unlabelled.clone()),
            DriveChange::Label(0, String::new()),
            DriveChange::Label(3, "a".into()),
            DriveChange::Drain(3),
            DriveChange::Replace(3, elsewhere),
            DriveChange::Fail(3),
        ] {
            let refusal = store.change_drive(change.clone(), OnLoss::Refuse).await;
            let refusal = refusal.expect_err(&format!("{change:?}"));
            assert!(refusal.needs_accept_loss(), "{refusal}");
            assert_says(refusal, &["no domain may fail"]);
        }
        let status = store.status().await.unwrap();
        assert_eq!((status.health, status.drives.len()), (Health::Ok, 9));
        assert_eq!(status.advice, []);

        accept(&store, DriveChange::Add(unlabelled)).await;
        assert_says(advice_on(&store, "failure domains").await, &["no label"]);
    });
}

#[test]
fn a_chunk_that_failed_drives_give_back_one_at_a_time_gets_all_its_parity() {
    for last in 0..4 {
        scenario(async {
            let rig = Rig::with(12, small_drive()).await;
            let store = rig.open().await;
            rig.put(&store, "long", 5_000_000).await;
            unplug(&rig, 0..4);
            sleep(60 * SECOND).await;
            for drive in 0..4 {
                accept(&store, DriveChange::Fail(drive)).await;
            }
            store.wait_for_rebuild().await.unwrap();
            assert_eq!(store.status().await.unwrap().lost_chunks, 1);
            for drive in (0..4).map(|step| (last + 1 + step) % 4) {
                rig.drive(drive).reappear();
                sleep(60 * SECOND).await;
            }
            store.wait_for_rebuild().await.unwrap();
            assert!(!store.status().await.unwrap().needs_failed_drives);
            rig.verify_fork_without((0..6).map(name)).await;
        });
    }
}

#[test]
fn an_open_reads_its_checkpoint_from_failed_drives_if_it_must() {
    scenario(async {
        let rig = Rig::with(8, SimSpec::new(200, 128 << 10).timing(Timing::Epmr)).await;
        let store = rig.open().await;
        let keys = Vec::from_iter((0..1500).map(|number| format!("{number:01000}")));
        join_all(keys.iter().map(|key| rig.put(&store, key, 10))).await;
        let store = rig.restart(store).await;
        // The power fails before a new base has replaced the one that this drive holds a part of.
        store.fail_drive(0).await.unwrap();
        rig.crash(store).await;
        unplug(&rig, 1..3);
        let without_failed = rig.fork(1);
        unplug(&without_failed, 0..3);
        assert_says(
            without_failed.try_open().await.unwrap_err(),
            &["checkpoint"],
        );
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_drive_that_left_in_an_earlier_run_and_still_holds_data_is_named() {
    scenario(async {
        let rig = Rig::with(9, small_drive()).await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 20).await;
        rig.drive(0).vanish();
        store.fail_drive(0).await.unwrap();
        wait_until_healthy(&store).await;
        rig.drive(0).reappear();
        let store = rig.restart(store).await;
        assert_says(advice_on(&store, "drive 0 ").await, &["was not erased"]);
        assert!(!rig.drive(0).used_zones().is_empty());
    });
}

#[test]
fn a_drained_drive_stays_while_the_others_could_not_open_the_pool() {
    scenario(async {
        let options = FormatOptions::new().shards(2, 1);
        let rig = Rig::formatted("abcabca", small_drive(), options).await;
        let store = rig.open().await;
        rig.put(&store, "key", 1000).await;
        store.close().await.unwrap();
        for drive in [0, 3, 6] {
            rig.drive(drive).vanish();
        }
        let store = rig.open().await;
        rig.delete(&store, "key").await;
        accept(&store, DriveChange::Drain(1)).await;
        sleep(600 * SECOND).await;
        let store = rig.restart(store).await;
        assert_eq!(store.status().await.unwrap().drives.len(), 7);

        plug_in(&rig, 0..7);
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().drives.len(), 6);
    });
}
