//! Opening a pool, and refusing to.

use chunkserver::Salvageable;
use chunkserver::device::sim::{Fault, SimSpec, Timing};
use chunkserver::offline::{self, Salvage};
use chunkserver::{ErrorKind, FormatOptions, Store};
use tokio::time::{Instant, sleep};

use crate::rig::{MIB, Rig, SECOND, name, scenario, small_drive};

/// A pool with chunks before its last checkpoint and after it.
async fn crashed_pool() -> Rig {
    let rig = Rig::new().await;
    let store = rig.open().await;
    rig.put_some(&store, "early", 10).await;
    store.checkpoint().await.unwrap();
    rig.put_some(&store, "late", 10).await;
    rig.delete(&store, "early3").await;
    rig.crash(store).await;
    rig
}

/// seaweedfs#9941
#[test]
fn with_three_drives_gone_the_error_names_them_and_nothing_changes() {
    scenario(async {
        let rig = crashed_pool().await;
        let (gone, before) = ([1, 4, 6], rig.changes());
        gone.iter().for_each(|&drive| rig.drive(drive).vanish());
        let error = rig.try_open().await.unwrap_err();
        for drive in gone {
            assert!(error.to_string().contains(&name(drive)), "{error}");
            rig.drive(drive).reappear();
        }
        assert_eq!(rig.changes(), before);
        rig.verify(&rig.open().await).await;
    });
}

/// seaweedfs#9941
#[test]
fn read_errors_at_any_point_of_an_open_destroy_nothing() {
    scenario(async {
        let pool = crashed_pool().await;
        let mut refusals = 0;
        for delay_ms in (0..120).step_by(3) {
            let rig = pool.fork(delay_ms);
            let fail_reads = async {
                sleep(SECOND * delay_ms as u32 / 1000).await;
                (2..5).for_each(|drive| rig.drive(drive).inject_at_rate(Fault::ReadError, 1.0));
            };
            match tokio::join!(biased; rig.try_open(), fail_reads).0 {
                Ok(store) => rig.crash(store).await,
                Err(_) => {
                    refusals += 1;
                    for (old, new) in pool.rack.drives().iter().zip(rig.rack.drives()) {
                        let mut zones = old.used_zones();
                        zones.retain(|&(zone, _)| old.contents(zone) != new.contents(zone));
                        assert!(zones.len() <= 2, "more than the roots changed: {zones:?}");
                    }
                    sleep(SECOND).await;
                }
            }
            (2..5).for_each(|drive| rig.drive(drive).clear_faults());
            rig.verify(&rig.open().await).await;
        }
        assert!(refusals > 1);
    });
}

/// zenfs#203
#[test]
fn a_second_open_is_refused_and_the_offline_tools_write_nothing() {
    scenario(async {
        let rig = crashed_pool().await;
        let before = rig.changes();
        let report = offline::check(rig.rack.clone()).await.unwrap();
        assert!(report.checked_bytes > 0 && report.lost_chunks.is_empty());
        let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
        let salvaged = salvage
            .chunks_from("")
            .await
            .unwrap()
            .into_iter()
            .map(|chunk| chunk.key);
        assert!(salvage.is_exact() && salvaged.eq(rig.expected.borrow().keys().cloned()));
        drop(salvage);
        sleep(SECOND).await;
        assert_eq!(rig.changes(), before);

        let store = rig.open().await;
        let forced = FormatOptions::new().force(true);
        for refusal in [
            rig.try_open().await.err(),
            offline::check(rig.rack.clone()).await.err(),
            Store::format(rig.rack.clone(), forced).await.err(),
        ] {
            assert_eq!(refusal.expect("a refusal").kind(), ErrorKind::DriveRefused);
        }
        rig.verify(&store).await;
    });
}

/// minio#15946
#[test]
fn drives_work_in_any_order_and_a_foreign_one_is_named_and_left_alone() {
    scenario(async {
        let rig = crashed_pool().await;
        for _ in 0..5 {
            rig.rack.shuffle();
            let store = rig.open().await;
            rig.verify(&store).await;
            rig.crash(store).await;
        }
        let others = ["stranger", "other1", "other2"];
        others
            .iter()
            .for_each(|&name| drop(rig.rack.add(name, small_drive())));
        let options = FormatOptions::new().shards(2, 1).seed(2);
        Store::format(rig.rack.only(others), options).await.unwrap();
        others[1..].iter().for_each(|name| rig.rack.remove(name));
        rig.rack.shuffle();

        let before = rig.changes();
        let error = rig.try_open().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DriveRefused);
        assert!(error.to_string().contains("stranger"), "{error}");
        assert_eq!(rig.changes(), before);

        let members = rig.rack.only((0..8).map(name));
        let store = Store::open(members, rig.options()).await.unwrap();
        let before = rig.rack.drive("stranger").counters().writes;
        let error = store.add_drive("stranger").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DriveRefused);
        assert_eq!(rig.rack.drive("stranger").counters().writes, before);
        rig.verify(&store).await;
    });
}

/// lizardfs#645, moosefs#327
#[test]
fn an_open_of_full_size_drives_reads_only_the_checkpoint_and_what_followed_it() {
    scenario(async {
        let spec = SimSpec::smr_30tb().timing(Timing::Epmr).deduplicate(true);
        let mut rig = Rig::with(8, spec).await;
        rig.shard_bytes = MIB;
        let store = rig.open().await;
        rig.put(&store, "old", 96 * MIB).await;
        store.checkpoint().await.unwrap();
        rig.put(&store, "recent", 6 * MIB).await;
        rig.crash(store).await;

        let totals = || (rig.total(|c| c.seeks), rig.total(|c| c.read_bytes));
        let (before, start) = (totals(), Instant::now());
        let store = rig.open().await;
        let (seeks, bytes) = (totals().0 - before.0, totals().1 - before.1);
        let figures = format!("{seeks} seeks, {bytes} bytes, {:?}", start.elapsed());
        println!("an open takes {figures} (modelled)");
        assert!(seeks < 8 * 200 && bytes < 64 * MIB as u64, "{figures}");
        assert!(start.elapsed() < 3 * SECOND, "{figures}");
        rig.verify(&store).await;
    });
}

#[test]
fn a_drive_that_hangs_at_any_point_of_an_open_or_a_check_is_left_out() {
    scenario(async {
        let pool = crashed_pool().await;
        for delay_ms in (1..100).step_by(11) {
            let hang_one = async |rig: &Rig| {
                sleep(SECOND * delay_ms / 1000).await;
                rig.drive(4).hang();
            };
            let (rig, start) = (pool.fork(1), Instant::now());
            let (store, ()) = tokio::join!(biased; rig.open(), hang_one(&rig));
            assert!(start.elapsed() < 100 * SECOND, "{:?}", start.elapsed());
            rig.verify(&store).await;

            let rig = pool.fork(2);
            let check = offline::check(rig.rack.clone());
            let (report, ()) = tokio::join!(biased; check, hang_one(&rig));
            assert!(report.unwrap().lost_chunks.is_empty());
        }
    });
}

#[test]
fn two_drives_that_fail_every_write_stop_neither_an_open_nor_deletes() {
    scenario(async {
        let rig = crashed_pool().await;
        (0..2).for_each(|drive| rig.drive(drive).inject_at_rate(Fault::WriteError, 1.0));
        let mut store = rig.open().await;
        for number in 0..3 {
            rig.delete(&store, &format!("late{number}")).await;
            store = rig.restart(store).await;
            rig.verify(&store).await;
        }
    });
}
