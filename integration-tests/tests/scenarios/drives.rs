//! Drives that die, return, slow down and are replaced.

use std::cell::Cell;

use chunkserver::device::sim::{Fault, Timing};
use chunkserver::{DriveState, DriveStatus, ErrorKind, GetOptions, Health, Store, ZoneUse};
use futures::TryStreamExt;
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, holds_chunks, id_of, scenario, small_drive, wait_until_healthy};

/// Runs `work` while a client writes. Its writes must all succeed.
async fn under_load(rig: &Rig, store: &Store, work: impl Future<Output = ()>) {
    let done = Cell::new(false);
    let client = async {
        while !done.get() {
            rig.put_some(store, "load", 4).await;
            sleep(SECOND / 10).await;
        }
    };
    let work = async {
        sleep(SECOND / 200).await;
        work.await;
        done.set(true);
    };
    tokio::join!(biased; client, work);
}

async fn verify_without(rig: &Rig, store: Store, drives: [usize; 2]) {
    rig.crash(store).await;
    drives.iter().for_each(|&drive| rig.drive(drive).vanish());
    rig.verify(&rig.open().await).await;
}

/// leilfs#755
#[test]
fn parts_that_were_half_written_when_two_drives_left_do_not_rejoin_as_good() {
    for delay_ms in [1, 4, 7, 10, 15] {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.put_some(&store, "before", 8).await;
            let writes: Vec<_> = (0..8)
                .map(|n| (format!("w{n}"), rig.data(150_000)))
                .collect();
            let puts = writes
                .iter()
                .map(|(key, data)| rig.try_put(&store, key, data.clone()));
            let pull = async {
                sleep(SECOND * delay_ms / 1000).await;
                (0..2).for_each(|drive| rig.drive(drive).vanish());
                sleep(60 * SECOND).await;
                (0..2).for_each(|drive| rig.drive(drive).reappear());
            };
            let (results, ()) = tokio::join!(biased; futures::future::join_all(puts), pull);
            for error in results.into_iter().filter_map(Result::err) {
                assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
            }
            wait_until_healthy(&store).await;
            let store = rig.restart(store).await;
            for (key, data) in writes {
                rig.resolve(&store, &key, data).await;
            }
            verify_without(&rig, store, [4, 7]).await;
        });
    }
}

#[test]
fn ten_drives_lose_two_heal_by_themselves_and_lose_two_others() {
    scenario(async {
        let rig = Rig::with(10, small_drive()).await;
        let options = rig.options().rebuild_grace(2 * SECOND);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.put_some(&store, "chunk", 40).await;
        under_load(&rig, &store, async {
            rig.drive(0).vanish();
            sleep(SECOND).await;
            rig.drive(1).vanish();
            while store.status().await.unwrap().drives.len() > 8 {
                sleep(SECOND).await;
            }
        })
        .await;
        wait_until_healthy(&store).await;
        verify_without(&rig, store, [5, 9]).await;
    });
}

/// btrfs: a stale drive's write pointer is trusted
#[test]
fn each_drive_in_turn_misses_writes_and_cleaning_and_returns() {
    scenario(async {
        let rig = Rig::new().await;
        let mut store = rig.open().await;
        for drive in 0..8 {
            rig.put_some(&store, "chunk", 5).await;
            rig.drive(drive).vanish();
            rig.churn_until_cleaned(&store).await;
            let status = store.status().await.unwrap();
            assert_eq!(status.health, Health::Degraded);
            assert_eq!(status.failures_tolerated, 1);
            if drive % 2 == 0 {
                rig.drive(drive).reappear();
            } else {
                rig.crash(store).await;
                rig.drive(drive).reappear();
                store = rig.open().await;
            }
            rig.put_some(&store, "chunk", 5).await;
            wait_until_healthy(&store).await;
            let copy = rig.fork(0);
            (1..3).for_each(|step| copy.drive((drive + step) % 8).vanish());
            copy.verify(&copy.open().await).await;
        }
    });
}

/// seaweedfs#9340
#[test]
fn all_8_single_and_28_double_losses_can_be_read_and_rebuilt() {
    scenario(async {
        let pool = Rig::new().await;
        let store = pool.open().await;
        pool.put_some(&store, "chunk", 12).await;
        pool.crash(store).await;
        for (first, second) in (0..8).flat_map(|a| (a..8).map(move |b| (a, b))) {
            let (rig, mut lost) = (pool.fork(0), vec![first, second]);
            lost.dedup();
            lost.iter().for_each(|&drive| rig.drive(drive).vanish());
            let store = rig.open().await;
            rig.verify(&store).await;
            for &drive in &lost {
                rig.replace(&store, drive).await;
            }
            wait_until_healthy(&store).await;
            let others: Vec<_> = (0..8).filter(|drive| !lost.contains(drive)).collect();
            verify_without(&rig, store, [others[0], others[3]]).await;
        }
    });
}

#[test]
fn all_8_drives_are_replaced_one_after_another_under_load() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 30).await;
        under_load(&rig, &store, async {
            for drive in 0..8 {
                if drive % 2 == 0 {
                    rig.drive(drive).vanish();
                }
                rig.replace(&store, drive).await;
                store.wait_for_rebuild().await.unwrap();
                rig.drive(drive).vanish();
            }
        })
        .await;
        wait_until_healthy(&store).await;
        verify_without(&rig, store, [0, 1]).await;
    });
}

/// leilfs#919
#[test]
fn a_draining_drive_gets_no_new_data_from_writers_or_the_cleaner() {
    scenario(async {
        let rig = Rig::with(9, small_drive()).await;
        let store = rig.open().await;
        rig.churn_until_cleaned(&store).await;
        store.drain_drive(id_of(&store, 3).await).await.unwrap();
        let map = store.zone_map(id_of(&store, 3).await).await.unwrap();
        let idle = |zone: &(u32, u64)| map[zone.0 as usize] == ZoneUse::Free;
        let free_zones = || rig.drive(3).used_zones().into_iter().filter(idle);
        let stale: Vec<_> = free_zones().collect();
        assert!(!rig.zones(&store, 3, holds_chunks).await.is_empty());

        let drained = async { store.wait_for_rebuild().await.unwrap() };
        tokio::join!(biased; rig.churn_until_cleaned(&store), drained);
        assert!(free_zones().all(|zone| stale.contains(&zone)));
        assert_eq!(store.status().await.unwrap().drives.len(), 8);
        rig.drive(3).vanish();
        verify_without(&rig, store, [0, 8]).await;
    });
}

#[test]
fn writes_wait_for_a_slow_drive_and_keep_full_protection_if_told_not_to_avoid_it() {
    scenario(async {
        let rig = Rig::new().await;
        let options = rig.options().avoid_slow_drives(false);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.drive(2).slow_down(1000.0);
        rig.put_some(&store, "chunk", 20).await;
        assert_eq!(store.status().await.unwrap().health, Health::Ok);
        rig.drive(2).slow_down(1.0);
        rig.crash(store).await;
        (0..2).for_each(|drive| rig.drive(drive).vanish());
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_drive_that_takes_seconds_to_prepare_is_not_taken_for_missing() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "before", 4).await;
        rig.drive(2).inject(Fault::WriteError, 1);
        let errors = rig.rack.events().len();
        let slow_down = async {
            while rig.rack.events().len() == errors {
                sleep(SECOND / 1000).await;
            }
            rig.drive(2).slow_down(1500.0);
        };
        tokio::join!(biased; rig.put_some(&store, "after", 4), slow_down);
        sleep(120 * SECOND).await;
        let events = store.status().await.unwrap().events;
        assert!(events.contains_key("drive_slow"), "{events:?}");
        assert!(!events.contains_key("drive_missing"), "{events:?}");
    });
}

#[test]
fn a_missing_drive_returns_though_preparing_it_outlasts_the_time_out() {
    scenario(async {
        let (min, max) = (SECOND / 1000, SECOND / 1000);
        let rig = Rig::with(8, small_drive().timing(Timing::Random { min, max })).await;
        let options = rig.options().io_timeout(SECOND);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.drive(2).hang();
        rig.put_some(&store, "chunk", 4).await;
        sleep(5 * SECOND).await;
        rig.drive(2).slow_down(900.0);
        rig.drive(2).resume();
        sleep(60 * SECOND).await;
        let status = store.status().await.unwrap();
        assert_eq!(status.events["drive_missing"], 1);
        let is_back =
            |drive: &DriveStatus| matches!(drive.state, DriveState::Online | DriveState::Slow);
        assert!(status.drives.iter().all(is_back), "{status:#?}");
    });
}

#[test]
fn a_missing_drive_that_answers_once_and_hangs_again_holds_up_no_scrub() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "before", 4).await;
        rig.drive(2).hang();
        rig.put_some(&store, "after", 4).await;
        sleep(40 * SECOND).await;
        rig.drive(2).slow_down(3000.0);
        rig.drive(2).resume();
        sleep(2 * SECOND).await;
        rig.drive(2).hang();
        assert!(store.scrub().await.unwrap().lost_chunks.is_empty());
        let events = store.status().await.unwrap().events;
        assert_eq!(events["drive_timed_out"], 2);
    });
}

#[test]
fn drives_that_are_replaced_stay_until_a_read_of_a_deleted_chunk_is_over() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "old", 3_000_000).await;
        let expected = rig.expected.borrow()["old"].clone();
        let download = store.get_stream("old", GetOptions::new()).await.unwrap();
        rig.delete(&store, "old").await;
        for drive in 0..3 {
            rig.replace(&store, drive).await;
        }
        sleep(5 * SECOND).await;
        let pieces: Vec<_> = download.try_collect().await.unwrap();
        assert!(pieces.concat() == expected);
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().drives.len(), 8);
    });
}

#[test]
fn a_read_of_a_deleted_chunk_that_outlasts_three_of_its_drives_is_aborted() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put(&store, "old", 3_000_000).await;
        let store = rig.restart(store).await;
        let download = store.get_stream("old", GetOptions::new()).await.unwrap();
        rig.delete(&store, "old").await;
        for drive in 0..2 {
            rig.drive(drive).vanish();
            rig.replace(&store, drive).await;
        }
        wait_until_healthy(&store).await;
        rig.drive(2).vanish();
        sleep(5 * SECOND).await;
        let error = download.try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
    });
}

#[test]
fn a_stalled_controller_is_waited_for_and_no_drive_is_evicted() {
    scenario(async {
        let rig = Rig::with(10, small_drive()).await;
        let options = rig.options().rebuild_grace(10 * SECOND);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        under_load(&rig, &store, async {
            rig.rack.drives().iter().for_each(|drive| drive.hang());
            sleep(200 * SECOND).await;
            rig.rack.drives().iter().for_each(|drive| drive.resume());
            sleep(SECOND).await;
        })
        .await;
        let drives = store.status().await.unwrap().drives;
        let states: Vec<_> = drives.iter().map(|drive| drive.state).collect();
        assert_eq!(states, [DriveState::Online; 10]);
        wait_until_healthy(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn with_two_of_8_drives_gone_puts_are_refused_and_deletes_are_durable() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "chunk", 6).await;
        rig.crash(store).await;
        (0..2).for_each(|drive| rig.drive(drive).vanish());
        let store = rig.open().await;
        assert_eq!(store.status().await.unwrap().health, Health::ReadOnly);
        let refusal = rig.try_put(&store, "new", rig.data(10)).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        rig.delete(&store, "chunk2").await;
        rig.crash(store).await;
        (0..2).for_each(|drive| rig.drive(drive).reappear());
        (6..8).for_each(|drive| rig.drive(drive).vanish());
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_download_that_read_a_bad_shard_ahead_finds_its_parity_on_the_replacements() {
    // At most two of these hold the stripe's parity, which a download does not read at first.
    for rotten in 0..3 {
        scenario(async {
            let rig = Rig::with(8, small_drive().rotational(true)).await;
            let store = rig.open().await;
            rig.put(&store, "old", 600_000).await;
            let (zone, _) = rig.zones(&store, rotten, holds_chunks).await[0];
            rig.drive(rotten).overwrite(zone, 90_000, &[0xff; 100]);
            let download = store.get_stream("old", GetOptions::new()).await.unwrap();
            sleep(SECOND).await;
            for drive in 0..8 {
                rig.drive(drive).vanish();
                rig.replace(&store, drive).await;
                wait_until_healthy(&store).await;
            }
            let pieces: Vec<_> = download.try_collect().await.unwrap();
            assert!(pieces.concat() == rig.expected.borrow()["old"]);
        });
    }
}

#[test]
fn a_download_that_pauses_for_less_than_the_stall_timeout_outlives_a_replacement() {
    scenario(async {
        let rig = Rig::new().await;
        let options = rig.options().stall_timeout(3 * SECOND);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.put(&store, "old", 600_000).await;
        let mut download = store.get_stream("old", GetOptions::new()).await.unwrap();
        let slowly = async {
            for _ in 0..20 {
                download.try_next().await.unwrap();
                sleep(SECOND * 29 / 10).await;
            }
        };
        let replace = async {
            rig.delete(&store, "old").await;
            rig.replace(&store, 0).await;
        };
        tokio::join!(biased; slowly, replace);
    });
}
