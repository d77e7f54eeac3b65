//! More than m drives are away, or a drive is there without all that it was given.

use chunkserver::device::sim::SimSpec;
use chunkserver::{ErrorKind, GetOptions, Health, Store, ZoneUse, offline};
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, assert_says, name, scenario, small_drive, wait_until_healthy};

/// Reads every chunk, and returns how many were unavailable. No other error is allowed.
async fn count_unavailable(rig: &Rig, store: &Store) -> usize {
    let (expected, mut unavailable) = (rig.expected.borrow().clone(), 0);
    for (key, data) in expected {
        match store.get(&key, GetOptions::new()).await {
            Ok(found) => assert!(found == data, "{key} has the wrong bytes"),
            Err(error) if error.kind() == ErrorKind::Unavailable => unavailable += 1,
            Err(error) => panic!("get of {key}: {error:?}"),
        }
    }
    unavailable
}

/// The drives that do or do not hold zones of some use.
async fn drives_where(store: &Store, holds: bool, wanted: impl Fn(&ZoneUse) -> bool) -> Vec<usize> {
    let mut drives = Vec::new();
    for drive in store.status().await.unwrap().drives {
        if store.zone_map(drive.id).await.unwrap().iter().any(&wanted) == holds {
            drives.push(drive.id as usize);
        }
    }
    drives
}

#[test]
fn three_of_60_drives_away_stop_only_the_chunks_that_need_them() {
    scenario(async {
        let rig = Rig::with(60, small_drive()).await;
        let store = rig.open().await;
        rig.put(&store, "needs them", 100_000).await;
        let is_data = |zone: &ZoneUse| matches!(zone, ZoneUse::Open | ZoneUse::Data { .. });
        let away = drives_where(&store, true, is_data).await;
        store.close().await.unwrap();
        let store = rig.open().await;
        rig.put_some(&store, "before", 30).await;
        store.checkpoint().await.unwrap();

        away[..3]
            .iter()
            .for_each(|&drive| rig.drive(drive).vanish());
        sleep(60 * SECOND).await;
        rig.put_some(&store, "after", 10).await;
        rig.delete(&store, "before3").await;
        let other = (0..60).find(|drive| !away.contains(drive)).unwrap();
        store.drain_drive(other as u32).await.unwrap();
        sleep(3600 * SECOND).await;
        let store = rig.restart(store).await;
        assert_eq!(count_unavailable(&rig, &store).await, 1);
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.health, status.lost_chunks, status.failures_tolerated),
            (Health::Degraded, 0, 0)
        );
        assert!(
            status.drives.iter().all(|drive| drive.id != other as u32),
            "the drain has not ended"
        );

        away[..3]
            .iter()
            .for_each(|&drive| rig.drive(drive).reappear());
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn after_a_clean_stop_a_majority_opens_unless_the_checkpoint_needs_the_others() {
    scenario(async {
        let rig = Rig::with(24, small_drive()).await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 10).await;
        let is_checkpoint = |zone: &ZoneUse| *zone == ZoneUse::Checkpoint;
        let needed = drives_where(&store, true, is_checkpoint).await;
        let others = drives_where(&store, false, is_checkpoint).await;
        store.close().await.unwrap();

        let fork = rig.fork(1);
        others[..11]
            .iter()
            .for_each(|&drive| fork.drive(drive).vanish());
        let store = fork.open().await;
        count_unavailable(&fork, &store).await;
        fork.put(&store, "new", 100_000).await;

        for away in [&others[..12], &needed[..]] {
            let fork = rig.fork(2);
            away.iter().for_each(|&drive| fork.drive(drive).vanish());
            let error = fork.try_open().await.unwrap_err();
            assert_eq!((error.kind(), fork.changes()), (ErrorKind::Unavailable, 0));
            let last_seen = away
                .iter()
                .map(|&drive| format!("({0}, serial SIM-{0})", name(drive)));
            last_seen.for_each(|words| assert_says(&error, &[&words]));
        }
    });
}

#[test]
fn after_a_crash_absent_drives_that_could_hide_a_write_refuse_the_open() {
    scenario(async {
        let rig = Rig::with(24, small_drive()).await;
        let store = rig.open().await;
        rig.put(&store, "acknowledged", 10_000).await;
        let holders = drives_where(&store, true, |zone| *zone == ZoneUse::Open).await;
        let (zone, _) = rig
            .zones(&store, holders[7], |zone| zone == ZoneUse::Open)
            .await[0];
        rig.crash(store).await;

        // One bad shard beside three absent ones is no proof that the write never happened.
        rig.drive(holders[7]).overwrite(zone, 4096, &[0xff; 100]);
        for away in [&holders[..3], &holders[..]] {
            let fork = rig.fork(1);
            away.iter().for_each(|&drive| fork.drive(drive).vanish());
            assert_eq!(
                fork.try_open().await.unwrap_err().kind(),
                ErrorKind::Unavailable
            );
        }
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn an_old_copy_of_a_drive_is_not_counted_on_until_it_is_mended() {
    for is_running in [false, true] {
        scenario(async {
            // An emulated drive does not show by its write pointers what it lacks.
            let rig = Rig::with(8, small_drive().forgets_pointers(true)).await;
            let store = rig.open().await;
            rig.churn_until_cleaned(&store).await;
            store.close().await.unwrap();
            let old = rig.fork(1);
            let mut store = rig.open().await;
            rig.churn_until_cleaned(&store).await;
            rig.churn_until_cleaned(&store).await;

            if is_running {
                rig.drive(5).restore_from(&old.drive(5));
                while !store
                    .status()
                    .await
                    .unwrap()
                    .events
                    .contains_key("drive_found_stale")
                {
                    sleep(SECOND / 100).await;
                }
            } else {
                store.close().await.unwrap();
                rig.drive(5).restore_from(&old.drive(5));
                store = rig.open().await;
            }
            for _ in 0..2 {
                let status = store.status().await.unwrap();
                assert_eq!(
                    (status.health, status.failures_tolerated),
                    (Health::Degraded, 1)
                );
                store = rig.restart(store).await;
            }
            wait_until_healthy(&store).await;
            rig.verify_fork_without([0, 1].map(name)).await;
        });
    }
}

/// A stopped pool in which `drives` cannot read the block `gap` blocks past their last roots.
async fn with_unreadable_root_blocks(drives: usize, gap: usize) -> Rig {
    let rig = Rig::with(8, SimSpec::new(32, 128 * KIB as u64).forgets_pointers(true)).await;
    let store = rig.open().await;
    rig.put_some(&store, "chunk", 10).await;
    store.close().await.unwrap();
    for drive in (0..drives).map(|drive| rig.drive(drive)) {
        let roots = |zone| {
            drive
                .contents(zone)
                .chunks(4096)
                .filter(|block| block.starts_with(b"CHNKROOT"))
                .count()
        };
        let zone = u32::from(roots(1) > roots(0));
        drive.make_unreadable(zone, ((roots(zone) + gap) * 4096) as u64);
    }
    rig
}

#[test]
fn an_unreadable_block_past_the_last_root_does_not_keep_the_pool_shut() {
    for (drives, gap) in [(3, 0), (8, 3)] {
        scenario(async {
            let rig = with_unreadable_root_blocks(drives, gap).await;
            let store = rig.open().await;
            wait_until_healthy(&store).await;
            rig.verify(&store).await;
        });
    }
}

#[test]
fn recovery_writes_off_no_drive_that_is_present_and_a_dry_run_writes_nothing() {
    scenario(async {
        let rig = with_unreadable_root_blocks(4, 0).await;
        assert_says(
            rig.try_open().await.unwrap_err(),
            &["here without its newest root"],
        );
        let changes = rig.changes();
        let foreseen = offline::assess_loss(rig.rack.clone()).await.unwrap();
        assert_eq!(rig.changes(), changes);

        let report = offline::accept_loss(rig.rack.clone()).await.unwrap();
        assert_eq!(format!("{foreseen:?}"), format!("{report:?}"));
        assert!(
            report.lost_drives.is_empty() && report.lost_chunks.is_empty(),
            "{report:?}"
        );
        let store = rig.open().await;
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn the_search_for_a_missing_drive_looks_at_a_spare_once() {
    scenario(async {
        let rig = Rig::new().await;
        let (store, spare) = (rig.open().await, rig.spare().await);
        rig.drive(2).vanish();
        sleep(60 * SECOND).await;
        let reads = rig.rack.drive(&spare).counters().reads;
        sleep(300 * SECOND).await;
        assert_eq!(rig.rack.drive(&spare).counters().reads, reads);
        rig.drive(2).reappear();
        sleep(5 * SECOND).await;
        assert_eq!(store.status().await.unwrap().health, Health::Ok);
    });
}

#[test]
fn an_old_copy_is_recognised_even_if_one_of_its_root_blocks_is_unreadable() {
    scenario(async {
        let rig = Rig::with(8, small_drive().forgets_pointers(true)).await;
        rig.open().await.close().await.unwrap();
        let old = rig.fork(1);
        let store = rig.open().await;
        rig.churn_until_cleaned(&store).await;
        store.close().await.unwrap();
        for zone in [0, 1] {
            let fork = rig.fork(2);
            fork.drive(5).restore_from(&old.drive(5));
            fork.drive(5).make_unreadable(zone, 0);
            let events = fork.open().await.status().await.unwrap().events;
            assert_eq!(events.get("drive_found_stale"), Some(&1), "zone {zone}");
        }
    });
}

#[test]
fn a_last_write_that_three_old_copies_lack_refuses_the_open() {
    scenario(async {
        let rig = Rig::with(24, small_drive()).await;
        rig.open().await.close().await.unwrap();
        let old = rig.fork(1);
        let store = rig.open().await;
        store.checkpoint().await.unwrap();
        rig.put(&store, "acknowledged", 10_000).await;
        let needed = drives_where(&store, true, |zone| *zone == ZoneUse::Checkpoint).await;
        let mut holders = drives_where(&store, true, |zone| *zone == ZoneUse::Open).await;
        holders.sort_by_key(|drive| needed.contains(drive));
        rig.crash(store).await;
        for &drive in &holders[..3] {
            rig.drive(drive).restore_from(&old.drive(drive));
        }
        assert_eq!(
            rig.try_open().await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    });
}

#[test]
fn drives_that_a_recovery_has_written_off_cannot_undo_it() {
    scenario(async {
        let rig = Rig::with(15, small_drive()).await;
        let set_present = |drives: std::ops::Range<usize>, is_present| {
            for drive in drives.map(|drive| rig.drive(drive)) {
                if is_present {
                    drive.reappear()
                } else {
                    drive.vanish()
                }
            }
        };
        rig.open().await.close().await.unwrap();
        let old = rig.fork(1);
        let store = rig.open().await;
        store.checkpoint().await.unwrap();
        store.close().await.unwrap();
        set_present(8..15, false);
        offline::accept_loss(rig.rack.clone()).await.unwrap();
        for _ in 0..3 {
            rig.open().await.close().await.unwrap();
        }

        // Only drive 7 links the two halves, and it has forgotten those epochs.
        set_present(0..7, false);
        set_present(8..15, true);
        rig.drive(7).restore_from(&old.drive(7));
        offline::accept_loss(rig.rack.clone()).await.unwrap();
        let store = rig.open().await;
        rig.put(&store, "after the recovery", 10_000).await;
        store.close().await.unwrap();
        set_present(0..7, true);
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_torn_first_stripe_beside_a_lost_shelf_does_not_refuse_the_open() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.put_some(&store, "before", 4).await;
        store.close().await.unwrap();
        let store = rig.open().await;
        rig.put(&store, "torn", 10_000).await;
        rig.expected.borrow_mut().remove("torn");
        let mut begun = Vec::new();
        for drive in 0..12 {
            let zones = rig.zones(&store, drive, |zone| zone == ZoneUse::Open).await;
            begun.extend(zones.into_iter().map(|(zone, _)| (drive, zone)));
        }
        assert_eq!(begun.len(), 8);
        rig.crash(store).await;

        for (drive, zone) in begun {
            rig.drive(drive).overwrite(zone, 0, &[0xff; 100]);
        }
        rig.verify_fork_without([0, 1, 2].map(name)).await;
    });
}
