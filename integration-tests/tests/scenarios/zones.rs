//! Zones that go bad where no chunk lies, and zones that are left partly written.

use bytes::Bytes;
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::device::{Access, DriveSource};
use chunkserver::{DriveState, Health, Store, ZoneUse, offline};

use crate::rig::{Rig, assert_says, id_of, scenario, wait_until_healthy};

async fn first_drive(store: &Store) -> chunkserver::DriveStatus {
    let id = id_of(store, 0).await;
    let mut drives = store.status().await.unwrap().drives.into_iter();
    drives.find(|drive| drive.id == id).unwrap()
}

#[test]
fn a_scrub_finds_free_zones_that_have_gone_offline_before_a_write_does() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let map = store.zone_map(id_of(&store, 0).await).await.unwrap();
        let free = (0..).zip(map).filter(|&(_, zone)| zone == ZoneUse::Free);
        for (zone, _) in free.take(3) {
            rig.drive(0).take_zone_offline(zone);
        }
        store.scrub().await.unwrap();
        rig.put_some(&store, "a", 30).await;
        let drive = first_drive(&store).await;
        assert_eq!((drive.bad_zones, drive.errors), (3, 0));
    });
}

#[test]
fn a_scrub_mends_both_root_zones() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "a", 5).await;
        (0..2).for_each(|zone| rig.drive(0).make_unreadable(zone, 0));
        store.scrub().await.unwrap();
        rig.crash(store).await;
        (1..3).for_each(|drive| rig.drive(drive).vanish());
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_drive_that_loses_a_root_zone_is_drained_and_protects_its_stripes_meanwhile() {
    for zone in 0..2 {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.put_some(&store, "a", 5).await;
            rig.drive(0).make_zone_read_only(zone);
            store.scrub().await.unwrap();
            assert_eq!(first_drive(&store).await.state, DriveState::Draining);
            assert_eq!(store.status().await.unwrap().health, Health::Degraded);

            (1..3).for_each(|drive| rig.drive(drive).vanish());
            rig.verify(&store).await;
            (1..3).for_each(|drive| rig.drive(drive).reappear());
            store.wait_for_rebuild().await.unwrap_err();
            rig.replace(&store, 0).await;
            wait_until_healthy(&store).await;
        });
    }
}

#[test]
fn recover_changes_nothing_if_the_pool_could_not_open_afterwards() {
    for zone in 0..2 {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.put_some(&store, "a", 5).await;
            rig.crash(store).await;
            (0..3).for_each(|drive| rig.drive(drive).vanish());
            (3..6).for_each(|drive| rig.drive(drive).make_zone_read_only(zone));
            let changes = rig.changes();
            let error = offline::accept_loss(rig.rack.clone()).await.unwrap_err();
            assert_says(error, &["salvage", "SIM-bay03) has lost a root zone"]);
            assert_eq!(rig.changes(), changes);
        });
    }
}

/// A drive that takes a second to finish a nearly empty zone.
fn padding_drive() -> SimSpec {
    let spec = SimSpec::new(100, 256 << 20).timing(Timing::Epmr);
    spec.finish_pads(true)
}

#[test]
fn checkpoints_crashes_and_restarts_finish_no_zone_of_an_smr_drive() {
    scenario(async {
        let rig = Rig::with(8, padding_drive().open_zones_max(8)).await;
        let formatted = rig.total(|counters| counters.finishes);
        let mut store = rig.open().await;
        for round in 0..6 {
            rig.put_some(&store, &format!("{round}-"), 3).await;
            store.scrub().await.unwrap();
            store = rig.restart(store).await;
        }
        rig.verify(&store).await;
        store.close().await.unwrap();
        assert_eq!(rig.total(|counters| counters.finishes), formatted);
    });
}

#[test]
fn a_pool_opens_with_every_active_slot_taken_and_finishes_only_the_zones_that_it_must() {
    scenario(async {
        let rig = Rig::with(8, padding_drive().active_zones_max(48)).await;
        for name in rig.rack.names() {
            let drive = rig.rack.open(&name, Access::ReadWrite).await.unwrap();
            for zone in 50..98 {
                let block = Bytes::from(vec![1; 4096]);
                drive.write(zone, 0, vec![block]).await.unwrap();
            }
            drive.flush().await.unwrap();
        }
        let formatted = rig.drive(0).counters().finishes;
        let store = rig.open().await;
        rig.put_some(&store, "a", 5).await;
        rig.verify(&store).await;
        wait_until_healthy(&store).await;
        assert_eq!(first_drive(&store).await.errors, 0);
        let finishes = rig.drive(0).counters().finishes - formatted;
        assert!((1..8).contains(&finishes), "{finishes}");
    });
}
