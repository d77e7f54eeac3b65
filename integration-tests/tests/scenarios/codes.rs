//! The default code, and converting a pool to another.

use std::time::Duration;

use chunkserver::device::sim::{SimRack, Timing};
use chunkserver::offline::{Salvage, Tools};
use chunkserver::{ErrorKind, FormatOptions, Health, OnLoss, Store};
use futures::StreamExt;
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, advice_on, assert_says, id_of, name, scenario, small_drive};

/// A pool of 24 drives that is half full, with its index on the drives.
async fn half_full(k: usize, m: usize) -> (Rig, Store) {
    let mut rig = Rig::coded_on(small_drive().timing(Timing::Epmr), 24, k, m).await;
    rig.index_limit = 32 << 10;
    let store = rig.open().await;
    rig.fill_to(&store, 45).await;
    (rig, store)
}

async fn tolerated(store: &Store) -> usize {
    store.status().await.unwrap().failures_tolerated
}

#[test]
fn a_new_pool_says_what_code_and_capacity_it_has_got() {
    scenario(async {
        for (drives, code) in [(8, (6, 2)), (16, (9, 3)), (24, (12, 4))] {
            let rack = SimRack::new(1);
            (0..drives).for_each(|drive| drop(rack.add(name(drive), small_drive())));
            let pool = Store::create(rack.clone(), FormatOptions::new())
                .await
                .unwrap();
            assert_eq!((pool.data_shards, pool.parity_shards), code);
            let store = Store::open(rack, Default::default()).await.unwrap();
            let status = store.status().await.unwrap();
            assert_eq!(
                (status.capacity_bytes, status.failures_tolerated),
                (pool.capacity_bytes, code.1)
            );
        }
    });
}

#[test]
fn a_serving_pool_converts_both_ways_and_claims_only_what_all_its_data_survives() {
    scenario(async {
        let (rig, store) = half_full(6, 2).await;
        store.set_code(20, 4, OnLoss::Refuse).await.unwrap();
        let first = store.status().await.unwrap();
        assert_eq!((first.failures_tolerated, first.health), (2, Health::Ok));
        let watch = async {
            while let status = store.status().await.unwrap()
                && status.conversion.is_some()
            {
                assert_eq!(status.failures_tolerated, 2);
                sleep(Duration::from_millis(10)).await;
            }
            assert_eq!(tolerated(&store).await, 4);
        };
        tokio::join!(rig.put_some(&store, "meanwhile", 10), watch);
        assert!(store.status().await.unwrap().capacity_bytes > first.capacity_bytes);
        for first in [0, 7, 20] {
            rig.verify_fork_without((first..first + 4).map(name)).await;
        }

        store.set_code(6, 2, OnLoss::Refuse).await.unwrap();
        assert_eq!(tolerated(&store).await, 2);
        store.wait_for_conversion().await.unwrap();
        // No segment is too wide for the drives that stay.
        for drive in 0..4 {
            store.drain_drive(id_of(&store, drive).await).await.unwrap();
        }
        store.wait_for_rebuild().await.unwrap();
        rig.verify(&store).await;
    });
}

#[test]
fn a_conversion_resumes_after_each_power_cut() {
    scenario(async {
        for (old, new) in [((6, 2), (12, 4)), ((20, 4), (9, 3))] {
            let (rig, mut store) = half_full(old.0, old.1).await;
            store.set_code(new.0, new.1, OnLoss::Refuse).await.unwrap();
            let mut cuts = 0;
            while store.status().await.unwrap().conversion.is_some() {
                assert_eq!(tolerated(&store).await, old.1.min(new.1));
                cuts += 1;
                sleep(Duration::from_millis(100) * cuts).await;
                store = rig.restart(store).await;
            }
            assert!(cuts > 2, "it took {cuts} runs");
            store.wait_for_rebuild().await.unwrap();
            assert_eq!(tolerated(&store).await, new.1);
            rig.verify_fork_without((0..new.1).map(name)).await;
        }
    });
}

#[test]
fn a_pool_with_two_codes_passes_its_check() {
    scenario(async {
        let (rig, store) = half_full(6, 2).await;
        store.set_code(12, 4, OnLoss::Refuse).await.unwrap();
        rig.put(&store, "new", 300 * KIB).await;
        assert!(store.status().await.unwrap().conversion.is_some());
        store.close().await.unwrap();
        let report = Tools::new().check(rig.rack.clone()).await.unwrap();
        assert_eq!((report.damaged_shards, report.lost_chunks.len()), (0, 0));
    });
}

#[test]
fn a_code_that_does_not_fit_is_refused_with_the_cause_and_changes_nothing() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.fill_to(&store, 90).await;
        let refusal = async |k, m| store.set_code(k, m, OnLoss::Refuse).await.unwrap_err();
        assert_says(refusal(2, 2).await, &["data > parity"]);
        assert_says(
            refusal(12, 4).await,
            &["take 16 drives", "12 are in service"],
        );
        assert_says(refusal(3, 2).await, &["3+2 would leave room for", " short"]);
        store.close().await.unwrap();

        let options = rig.options().min_write_shards(8);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        let error = store.set_code(9, 3, OnLoss::Refuse).await.unwrap_err();
        assert_says(error, &["min_write_shards is 8", "9 to 12"]);
        let status = store.status().await.unwrap();
        assert_eq!((status.data_shards, status.conversion), (6, None));
    });
}

#[test]
fn a_code_that_ends_the_domain_limit_takes_accept_loss() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.fill_to(&store, 30).await;
        let error = store.set_code(10, 2, OnLoss::Refuse).await.unwrap_err();
        assert!(error.needs_accept_loss(), "{error}");
        store.set_code(9, 3, OnLoss::Refuse).await.unwrap();
        store.wait_for_conversion().await.unwrap();
        assert_eq!(
            store.status().await.unwrap().domain_failures_tolerated,
            Some(1)
        );
        rig.verify_fork_without((3..6).map(name)).await;
        store.set_code(10, 2, OnLoss::Accept).await.unwrap();
        store.wait_for_conversion().await.unwrap();
        assert_eq!(
            store.status().await.unwrap().domain_failures_tolerated,
            Some(0)
        );
    });
}

#[test]
fn an_aged_pool_is_cleaned_to_make_room_for_a_wider_code() {
    scenario(async {
        let rig = Rig::with(24, small_drive()).await;
        let store = rig.open().await;
        rig.churn_until_cleaned(&store).await;
        store.set_code(20, 4, OnLoss::Refuse).await.unwrap();
        store.wait_for_conversion().await.unwrap();
        rig.verify_fork_without((0..4).map(name)).await;
    });
}

#[test]
fn a_conversion_says_when_it_waits_for_a_drive_and_goes_on_when_that_returns() {
    scenario(async {
        let (rig, store) = half_full(6, 2).await;
        store.set_code(20, 4, OnLoss::Refuse).await.unwrap();
        rig.drive(3).vanish();
        let error = store.wait_for_conversion().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConditionFailed);
        assert_says(error, &["waits for drives", "bay03"]);
        assert_says(advice_on(&store, "conversion").await, &["bring them back"]);
        rig.drive(3).reappear();
        sleep(10 * SECOND).await;
        store.wait_for_conversion().await.unwrap();
        rig.verify(&store).await;
    });
}

#[test]
fn a_lone_small_write_to_a_wide_pool_costs_at_most_twice_as_much_and_has_all_its_parity() {
    scenario(async {
        let cost = async |k, m| {
            let rig = Rig::coded_on(small_drive().timing(Timing::Epmr), 24, k, m).await;
            let store = rig.open().await;
            rig.put(&store, "first", 4 * KIB).await;
            sleep(10 * SECOND).await;
            let spent = || {
                [
                    rig.total(|at| at.write_bytes),
                    rig.total(|at| at.busy_time.as_micros() as u64),
                ]
            };
            let before = spent();
            let written_before =
                Vec::from_iter((0..24).map(|drive| rig.drive(drive).counters().writes));
            rig.put(&store, "lone", 4 * KIB).await;
            let after = spent();
            let holders =
                (0..24).filter(|&drive| rig.drive(drive).counters().writes > written_before[drive]);
            let holders = Vec::from_iter(holders);
            join_all(
                holders
                    .chunks(m)
                    .map(|some| rig.verify_fork_without(some.iter().copied().map(name))),
            )
            .await;
            [after[0] - before[0], after[1] - before[1]]
        };
        let narrow = cost(6, 2).await;
        for (k, m) in [(12, 4), (16, 4), (20, 4)] {
            let wide = cost(k, m).await;
            assert!(
                wide[0] <= 2 * narrow[0] && wide[1] <= 2 * narrow[1],
                "{k}+{m}: {wide:?} against {narrow:?}"
            );
        }
    });
}

#[test]
fn salvage_without_any_root_reads_a_converted_pool_rightly() {
    scenario(async {
        for (old, new) in [((20, 4), (16, 4)), ((6, 2), (20, 4))] {
            let (rig, store) = half_full(old.0, old.1).await;
            store.set_code(new.0, new.1, OnLoss::Refuse).await.unwrap();
            store.wait_for_conversion().await.unwrap();
            rig.put(&store, "long", 700 * KIB).await;
            store.close().await.unwrap();
            for drive in rig.rack.drives() {
                (0..2).for_each(|zone| drive.overwrite(zone, 0, &rig.data(128 * KIB)));
            }
            let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
            for (key, data) in rig.expected.clone().into_inner() {
                let pieces = salvage
                    .read(&key)
                    .await
                    .unwrap()
                    .map(|piece| piece.unwrap().to_vec());
                assert!(pieces.concat().await == data, "{key} has the wrong bytes");
            }
        }
    });
}

#[test]
fn the_tools_for_a_stopped_pool_go_by_the_weaker_code_during_a_conversion() {
    scenario(async {
        let (rig, store) = half_full(6, 2).await;
        store.set_code(20, 4, OnLoss::Refuse).await.unwrap();
        store.close().await.unwrap();
        (0..2).for_each(|drive| rig.drive(drive).vanish());
        let forced = FormatOptions::new().force(true);
        let erased = Store::format_spare(rig.rack.only([name(2)]), forced).await;
        assert_says(
            erased.unwrap_err(),
            &["lacks 2 other drives", "--erase-pool"],
        );

        rig.drive(2).vanish();
        let report = Tools::new().assess_loss(rig.rack.clone()).await.unwrap();
        assert_eq!(report.lost_drives.len(), 3);
    });
}
