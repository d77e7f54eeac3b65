//! Power loss, and writes that fail half-way.

use std::cell::RefCell;
use std::collections::BTreeMap;

use chunkserver::device::sim::{Fault, SimSpec};
use chunkserver::{ErrorKind, GetOptions, PutOptions, Store, ZoneUse};
use futures::StreamExt;
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, scenario, small_drive, wait_until_healthy};

/// Keeps `writers` writing until the power goes after `requests` requests, and then restarts.
async fn crash_under_load(rig: &Rig, store: Store, writers: usize, requests: u64) -> Store {
    let in_flight = RefCell::new(BTreeMap::new());
    let writer = async |writer: usize| {
        for round in 0.. {
            let key = format!("{writer}-{}", round % 2);
            let data = rig.data(1 + (writer * 9001 + round * 30_011) % 60_000);
            in_flight
                .borrow_mut()
                .insert(writer, (key.clone(), data.clone()));
            if let Err(error) = rig.try_put(&store, &key, data).await {
                return assert!(!rig.rack.is_powered(), "{key}: {error:?}");
            }
        }
    };
    rig.rack.power_off_after(requests);
    tokio::select! {
        biased;
        () = rig.rack.powered_off() => {}
        _ = join_all((0..writers).map(writer)) => {}
    }
    let store = rig.restart(store).await;
    for (key, data) in in_flight.take().into_values() {
        rig.resolve(&store, &key, data).await;
    }
    store
}

/// btrfs/linux#1391
#[test]
fn the_pool_opens_after_each_drive_has_lost_a_different_tail() {
    scenario(async {
        let rig = Rig::new().await;
        let mut store = rig.open().await;
        for round in 0..20 {
            store = crash_under_load(&rig, store, 8, 30 + round * 13).await;
            rig.verify(&store).await;
        }
        let events = rig.rack.events();
        for kind in ["LostWrite", "TornTail", "GarbledTail"] {
            assert!(events.contains_key(kind), "no {kind} in {events:?}");
        }
    });
}

/// zenfs#35, and too many open zones at an XFS mount
#[test]
fn more_writers_than_active_zones_survive_100_crashes_in_a_row() {
    scenario(async {
        let mut rig = Rig::with(8, small_drive().active_zones_max(14)).await;
        rig.spread = true;
        let mut store = rig.open().await;
        let capacity = store.status().await.unwrap().capacity_bytes;
        for round in 0..100 {
            rig.spread = round % 3 != 0;
            store = crash_under_load(&rig, store, 20, 20 + round * 37 % 300).await;
        }
        rig.verify(&store).await;
        wait_until_healthy(&store).await;
        assert_eq!(store.status().await.unwrap().capacity_bytes, capacity);
    });
}

#[test]
fn a_crash_at_every_request_of_an_open_loses_nothing_and_uses_nothing_up() {
    scenario(async {
        let rig = Rig::new().await;
        let store = crash_under_load(&rig, rig.open().await, 8, 300).await;
        rig.put_some(&store, "late", 5).await;
        rig.crash(store).await;
        for requests in 1.. {
            rig.rack.power_off_after(requests);
            tokio::select! {
                biased;
                () = rig.rack.powered_off() => {}
                result = rig.try_open() => if rig.rack.is_powered() {
                    rig.rack.power_on();
                    assert!(requests > 50, "an open of only {requests} requests");
                    let store = result.unwrap();
                    rig.put_some(&store, "after", 5).await;
                    return rig.verify(&store).await;
                }
            }
            sleep(SECOND).await;
            rig.rack.power_on();
        }
    });
}

/// seaweedfs#6445
#[test]
fn a_retried_put_never_mixes_with_its_failed_attempt() {
    scenario(async {
        let rig = Rig::new().await;
        let mut store = rig.open().await;
        for (round, broken_by_drives) in [false, true, false, true].into_iter().enumerate() {
            let mut upload = store.put_stream("key", PutOptions::new()).await.unwrap();
            upload.write(rig.data(250_000)).await.unwrap();
            upload.flush_hint().await.unwrap();
            sleep(SECOND).await;
            if broken_by_drives {
                (0..3).for_each(|drive| rig.drive(drive).inject(Fault::TornWrite, 1));
                let _ = upload.write(rig.data(200_000)).await;
                let _ = upload.flush_hint().await;
                sleep(SECOND).await;
                (0..3).for_each(|drive| rig.drive(drive).clear_faults());
            }
            drop(upload);
            wait_until_healthy(&store).await;
            rig.verify(&store).await;
            rig.put(&store, "key", 500_000 + round).await;
            store = rig.restart(store).await;
            rig.verify(&store).await;
        }
    });
}

/// btrfs-progs#779
#[test]
fn the_store_carries_on_after_a_write_lands_but_reports_failure() {
    for fault in [Fault::TornWrite, Fault::LandedWriteError, Fault::FlushError] {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.put_some(&store, "before", 3).await;
            rig.drive(3).inject(fault, 1);
            rig.put_some(&store, "during", 10).await;
            assert!(rig.rack.events().contains_key(&format!("{fault:?}")));
            rig.put_some(&store, "after", 10).await;
            wait_until_healthy(&store).await;
            rig.crash(store).await;
            rig.drive(0).vanish();
            rig.drive(7).vanish();
            rig.verify(&rig.open().await).await;
        });
    }
}

/// zenfs#293
#[test]
fn a_checkpoint_spans_segments() {
    scenario(async {
        let rig = Rig::with(8, SimSpec::new(200, 64 * KIB as u64)).await;
        let store = rig.open().await;
        let keys: Vec<_> = (0..1500).map(|number| format!("{number:x<999}")).collect();
        join_all(keys.iter().map(|key| rig.put(&store, key, 10))).await;
        store.checkpoint().await.unwrap();
        let zones = rig
            .zones(&store, 0, |zone| zone == ZoneUse::Checkpoint)
            .await;
        assert!(zones.len() >= 4, "{zones:?}");
        rig.crash(store).await;
        rig.drive(2).vanish();
        rig.drive(5).vanish();
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_flush_makes_a_buffered_put_durable_or_says_that_it_was_lost() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let put = async |key| {
            let options = PutOptions::new().buffered(true);
            store.put(key, "bytes", options).await.unwrap().token
        };
        let kept = put("kept").await;
        store.flush(kept).await.unwrap();
        rig.rack.drives().iter().for_each(|drive| drive.hang());
        let lost = put("lost").await;
        assert_eq!(store.stat("lost").await.unwrap().length, 5);
        rig.crash(store).await;
        rig.rack.drives().iter().for_each(|drive| drive.resume());

        let store = rig.restart(rig.open().await).await;
        store.flush(kept).await.unwrap();
        let verdict = store.flush(lost).await.map_err(|error| error.kind());
        assert_eq!(verdict, Err(ErrorKind::BufferedWriteLost));
        rig.expected
            .borrow_mut()
            .insert("kept".into(), "bytes".into());
        rig.verify(&store).await;
    });
}

#[test]
fn every_flush_without_a_token_reports_a_lost_buffered_write() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        (0..3).for_each(|drive| rig.drive(drive).inject(Fault::WriteError, 1));
        let options = PutOptions::new().buffered(true);
        store.put("lost", "bytes", options).await.unwrap();
        sleep(5 * SECOND).await;
        // The first to ask need not be the one who wrote.
        for _ in 0..2 {
            let verdict = store.flush(None).await.map_err(|error| error.kind());
            assert_eq!(verdict, Err(ErrorKind::BufferedWriteLost));
        }
        rig.verify(&store).await;
    });
}

#[test]
fn a_reader_keeps_its_version_while_the_chunk_is_deleted_and_its_space_reused() {
    scenario(async {
        let rig = Rig::with(8, SimSpec::new(48, 128 * KIB as u64)).await;
        let options = rig.options().stall_timeout(3600 * SECOND);
        let options = options.memory_budget(32 * 8 * 20 * KIB as u64);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.put(&store, "old", 4000 * KIB).await;
        let data = rig.expected.borrow()["old"].clone();
        let download = store.get_stream("old", GetOptions::new()).await.unwrap();
        rig.delete(&store, "old").await;
        for _ in 0..5 {
            rig.churn_until_cleaned(&store).await;
        }
        let pieces = download.map(|piece| piece.unwrap().to_vec());
        assert!(pieces.concat().await == data);
        rig.verify(&rig.restart(store).await).await;
    });
}

/// Small puts straddle the ends of segments, which on a wide pool lie on different drives.
#[test]
fn no_put_is_acknowledged_while_part_of_it_lies_in_a_stripe_that_too_few_drives_took() {
    scenario(async {
        let pool = Rig::with(16, small_drive()).await;
        let mut refusals = 0;
        for before in 0..24 {
            let rig = pool.fork(before as u64);
            let store = rig.open().await;
            rig.put(&store, "filler", 400_000 + before * 11_000).await;
            let mut members = Vec::new();
            for drive in 0..16 {
                if !rig
                    .zones(&store, drive, |z| z == ZoneUse::Open)
                    .await
                    .is_empty()
                {
                    members.push(rig.drive(drive));
                }
            }
            members
                .iter()
                .take(3)
                .for_each(|drive| drive.inject(Fault::WriteError, 1));
            let writes: Vec<_> = (0..8).map(|n| (n.to_string(), rig.data(23_000))).collect();
            let puts = writes
                .iter()
                .map(|(key, data)| rig.try_put(&store, key, data.clone()));
            refusals += join_all(puts)
                .await
                .iter()
                .filter(|put| put.is_err())
                .count();
            members.iter().for_each(|drive| drive.clear_faults());
            let store = rig.restart(store).await;
            for (key, data) in writes {
                rig.resolve(&store, &key, data).await;
            }
            rig.verify(&store).await;
        }
        assert!(refusals > 0, "no stripe fell");
    });
}
