//! Pools that earlier releases wrote must open, with all that they hold.
//!
//! Each test prints the case that it is at, so the last line before a failure names it.

mod fixtures;
mod new_fixture;
mod newer;

use std::path::Path;

use chunkserver::device::Paths;
use chunkserver::device::sim::SimRack;
use chunkserver::{FormatOptions, ListOptions, PutOptions, Result, Store, StoreOptions, offline};
use fixtures::{
    FIXTURES, FORMAT_1, FORMAT_1_FULL, FORMAT_1_KILLED, FORMAT_2, FULL_CAPACITY_BYTES, Fixture,
    fixture_drive, text,
};
use tokio::time::{sleep, timeout};

use crate::rig::{SECOND, advice_on, assert_says, keys, scenario, wait_until_healthy};

async fn open(rack: &SimRack, seed: u64) -> Result<Store> {
    let options = StoreOptions::new().seed(seed);
    Store::open(rack.clone(), options).await
}

async fn verify_domains(fixture: &Fixture, store: &Store) {
    let drives = store.status().await.unwrap().drives;
    let found = drives.iter().map(|drive| {
        let name = Path::new(&drive.path).file_name().unwrap();
        (name.to_str().unwrap(), drive.domain.as_str())
    });
    assert_eq!(found.collect::<Vec<_>>(), fixture.drives);
}

#[tokio::test]
async fn a_stored_pool_opens_with_its_domains_and_reads_whole_also_through_parity() {
    for fixture in FIXTURES {
        for absent in [0, 2] {
            println!("{} without {absent} drives", fixture.name);
            let (_directory, paths) = fixture.unpack();
            let drives = Paths::new(&paths[absent..]);
            if absent == 0 {
                let report = offline::check(drives.clone()).await.unwrap();
                assert_eq!((report.damaged_shards, report.lost_chunks.len()), (0, 0));
            }
            // The second open reads what the first one wrote.
            for _ in 0..2 {
                let store = Store::open(drives.clone(), StoreOptions::new()).await;
                let store = store.unwrap();
                fixture.verify(&store).await;
                if absent == 0 {
                    verify_domains(fixture, &store).await;
                }
                store.close().await.unwrap();
            }
        }
    }
}

#[test]
fn a_stored_pool_reads_whole_without_any_two_drives() {
    for fixture in FIXTURES {
        let stored = fixture.simulate();
        for (index, first) in fixture.names().enumerate() {
            for second in fixture.names().take(index) {
                println!("{} without {first} and {second}", fixture.name);
                let rack = stored.fork(1);
                rack.drive(first).vanish();
                rack.drive(second).vanish();
                scenario(async { fixture.verify(&open(&rack, 1).await.unwrap()).await });
            }
        }
    }
}

#[test]
fn a_stored_pool_is_healthy_after_a_rebuild_and_after_any_drive_is_replaced() {
    for fixture in FIXTURES {
        let stored = fixture.simulate();
        for lost in fixture.names() {
            println!("{} with {lost} replaced", fixture.name);
            scenario(async {
                let rack = stored.fork(1);
                let store = open(&rack, 1).await.unwrap();
                wait_until_healthy(&store).await;
                let drives = store.status().await.unwrap().drives;
                let id = drives.iter().find(|drive| drive.path == lost).unwrap().id;
                rack.remove(lost);
                rack.add("spare", fixture_drive());
                let spare = Store::format_spare(rack.only(["spare"]), FormatOptions::new().seed(1));
                spare.await.unwrap();
                store.replace_drive(id, "spare").await.unwrap();
                wait_until_healthy(&store).await;
                fixture.verify(&store).await;
                store.close().await.unwrap();
                let report = offline::check(rack.clone()).await.unwrap();
                assert_eq!((report.damaged_shards, report.lost_chunks.len()), (0, 0));
                assert_eq!(rack.violations(), [""; 0]);
            });
        }
    }
}

/// Cuts the power at each request of `upgrade` in turn, and checks what is left of the fixture.
fn cut_at_each_request(fixture: &Fixture, upgrade: impl AsyncFn(&SimRack, u64) -> Result<()>) {
    let stored = fixture.simulate();
    scenario(async {
        for requests in 1.. {
            println!("{} cut at request {requests}", fixture.name);
            let rack = stored.fork(requests);
            rack.power_off_after(requests);
            tokio::select! {
                biased;
                () = rack.powered_off() => {}
                outcome = upgrade(&rack, requests) => if rack.is_powered() {
                    outcome.unwrap();
                    return assert!(requests > 50, "an upgrade of only {requests} requests");
                }
            }
            sleep(SECOND).await;
            rack.power_on();
            fixture.verify(&open(&rack, 0).await.unwrap()).await;
            assert_eq!(rack.violations(), [""; 0]);
        }
    });
}

#[test]
fn a_power_cut_at_any_request_of_an_upgrade_loses_nothing() {
    for fixture in [&FORMAT_1, &FORMAT_1_KILLED] {
        cut_at_each_request(fixture, async |rack, seed| open(rack, seed).await.map(drop));
    }
}

#[test]
fn a_power_cut_at_any_request_of_an_upgrade_that_moves_the_index_to_the_drives_loses_nothing() {
    for fixture in [&FORMAT_1_FULL, &FORMAT_2] {
        cut_at_each_request(fixture, async |rack, seed| {
            let options = StoreOptions::new().seed(seed).index_limit(8 << 10);
            let store = Store::open(rack.clone(), options).await?;
            let moved = async {
                while store.status().await?.index_drive_bytes == 0 {
                    sleep(SECOND / 100).await;
                }
                store.close().await
            };
            timeout(60 * SECOND, moved)
                .await
                .expect("no run was written")
        });
    }
}

#[test]
fn a_full_format_1_pool_with_uneven_domains_keeps_its_capacity_and_can_be_overwritten() {
    let rack = FORMAT_1_FULL.simulate();
    scenario(async {
        for seed in 0..3 {
            let store = open(&rack, seed).await.unwrap();
            let status = store.status().await.unwrap();
            assert_eq!(status.capacity_bytes, FULL_CAPACITY_BYTES);
            assert!(status.used_bytes > FULL_CAPACITY_BYTES / 100 * 99);
            assert_says(
                advice_on(&store, "failure domains").await,
                &["would lower the capacity"],
            );
            let mut keys = keys(&store, ListOptions::new().prefix("fill")).await;
            keys.sort_by_key(|key| chunkserver_ec::crc32c(format!("{key}{seed}").as_bytes()));
            for key in keys {
                let options = PutOptions::new().attribute("name", &key);
                store.put(&key, text(&key, 20_000), options).await.unwrap();
            }
            FORMAT_1_FULL.verify(&store).await;
            store.close().await.unwrap();
        }
    });
}
