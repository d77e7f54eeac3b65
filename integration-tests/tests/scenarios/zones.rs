//! Zones that go bad where no chunk lies, so that no read of one finds them.

use chunkserver::{DriveState, Health, Store, ZoneUse};

use crate::rig::{Rig, id_of, scenario, wait_until_healthy};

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
