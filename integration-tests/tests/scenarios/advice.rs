//! What an operator is told: advice in `status`, and changes of drives that are refused or undone.

use chunkserver::device::sim::{Fault, SimSpec};
use chunkserver::{DriveState, ErrorKind, Health, Store};
use tokio::time::{Instant, sleep};

use crate::rig::{
    KIB, Rig, SECOND, advice_on, assert_says, scenario, small_drive, wait_until_healthy,
};

/// A pool of nine, in which drives 8 and 9 have half the zones of the others. Without one of those
/// two it holds half as much. Returns the name of drive 8 too.
async fn lopsided_pool() -> (Rig, Store, String) {
    let rig = Rig::with(8, SimSpec::new(62, 128 * KIB as u64)).await;
    let store = rig.open().await;
    let (first, second) = (
        rig.spare_like(small_drive(), "").await,
        rig.spare_like(small_drive(), "").await,
    );
    store.add_drive(&first).await.unwrap();
    store.replace_drive(7, &second).await.unwrap();
    store.wait_for_rebuild().await.unwrap();
    (rig, store, first)
}

#[test]
fn a_rebuild_says_whether_it_waits_for_its_grace_for_a_drive_or_for_space() {
    scenario(async {
        let (rig, store, small) = lopsided_pool().await;
        assert_eq!(advice_on(&store, "").await, "");
        rig.fill(&store, "chunk", 100_000).await;
        rig.rack.drive(&small).vanish();
        sleep(60 * SECOND).await;
        assert_says(advice_on(&store, "rebuild").await, &["grace"]);
        assert_says(
            advice_on(&store, "drive 8 ").await,
            &[&format!("({small}, serial SIM-{small})"), "drive replace 8"],
        );

        store.fail_drive(8).await.unwrap();
        sleep(60 * SECOND).await;
        assert_says(
            advice_on(&store, "rebuild").await,
            &["free space", "drive add"],
        );

        store.fail_drive(3).await.unwrap();
        sleep(60 * SECOND).await;
        assert_says(
            advice_on(&store, "rebuild").await,
            &["waits for a drive", "drive replace"],
        );
    });
}

#[test]
fn a_missing_drives_path_domain_and_errors_outlast_a_restart() {
    scenario(async {
        let rig = Rig::shelves().await;
        let store = rig.open().await;
        rig.drive(4).inject(Fault::WriteError, 2);
        rig.put_some(&store, "chunk", 30).await;
        store.checkpoint().await.unwrap();
        let errors = store.status().await.unwrap().drives[4].errors;
        assert!(errors > 0);
        store.close().await.unwrap();
        rig.drive(4).vanish();
        let store = rig.open().await;
        let drive = &store.status().await.unwrap().drives[4];
        assert_eq!((drive.state, &*drive.path), (DriveState::Missing, "bay04"));
        assert!(drive.errors >= errors);
        assert_says(
            advice_on(&store, "drive 4 ").await,
            &["(bay04, serial SIM-bay04, domain b)"],
        );
    });
}

#[test]
fn a_pool_that_is_filling_up_says_so_well_before_it_is_full() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.fill_to(&store, 80).await;
        assert_eq!(advice_on(&store, "").await, "");
        rig.put(&store, "more", 900_000).await;
        assert_says(advice_on(&store, "space").await, &["% full", "drive add"]);
    });
}

/// zfs#7832, bcachefs-tools#915
#[test]
fn a_drain_or_a_replacement_that_would_not_fit_is_refused_with_the_shortfall() {
    scenario(async {
        let rig = Rig::with(9, small_drive()).await;
        let store = rig.open().await;
        rig.fill_to(&store, 97).await;
        let before = store.status().await.unwrap();
        let half = rig.spare_like(SimSpec::new(16, 128 * KIB as u64), "").await;
        let refusals = [
            store.drain_drive(1).await,
            store.replace_drive(1, &half).await.map(drop),
        ];
        for error in refusals.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::ConditionFailed);
            assert_says(error, &["bay01", "B short"]);
        }
        let after = store.status().await.unwrap();
        assert_eq!(
            (after.capacity_bytes, after.drives.len()),
            (before.capacity_bytes, 9)
        );
        store.add_drive(&half).await.unwrap();
    });
}

#[test]
fn a_cancelled_drain_keeps_the_drive_and_its_capacity() {
    scenario(async {
        let rig = Rig::with(9, small_drive()).await;
        let store = rig.open().await;
        rig.fill_to(&store, 70).await;
        let capacity = store.status().await.unwrap().capacity_bytes;
        store.drain_drive(1).await.unwrap();
        assert_says(advice_on(&store, "drive 1 ").await, &["drive cancel 1"]);
        store.cancel_drain(1).await.unwrap();
        let store = rig.restart(store).await;
        wait_until_healthy(&store).await;
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.drives[1].state, status.capacity_bytes),
            (DriveState::Online, capacity)
        );

        store.fail_drive(1).await.unwrap();
        assert_says(
            store.cancel_drain(1).await.unwrap_err(),
            &["cannot be undone"],
        );
    });
}

#[test]
fn only_a_drive_that_the_next_start_would_miss_is_warned_of() {
    scenario(async {
        let rig = Rig::new().await;
        let (listed, unlisted) = (rig.spare().await, rig.spare().await);
        let names = (0..8).map(crate::rig::name).chain([listed.clone()]);
        let store = Store::open(rig.rack.only(names), rig.options())
            .await
            .unwrap();
        store.add_drive(&listed).await.unwrap();
        assert_eq!(advice_on(&store, "").await, "");
        store.add_drive(&unlisted).await.unwrap();
        assert_says(
            advice_on(&store, "").await,
            &[&unlisted, "`drives` setting"],
        );
    });
}

/// bcachefs#1040
#[test]
fn a_rebuild_that_lacks_space_resumes_by_itself_once_chunks_are_deleted() {
    scenario(async {
        let (rig, store, _) = lopsided_pool().await;
        let count = rig.fill(&store, "chunk", 100_000).await;
        store.fail_drive(8).await.unwrap();
        sleep(60 * SECOND).await;
        assert!(store.status().await.unwrap().rebuild.is_some());
        for number in (0..count).filter(|number| number % 3 > 0) {
            rig.delete(&store, &format!("chunk{number:04}")).await;
        }
        sleep(15 * SECOND).await;
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.health, status.drives.len()),
            (Health::Ok, 8),
            "{status:#?}"
        );
        rig.put(&store, "next", 100_000).await;
    });
}

#[test]
fn no_delete_waits_for_a_timer_in_a_full_pool_that_has_lost_two_drives() {
    scenario(async {
        let rig = Rig::with(10, small_drive()).await;
        let store = rig.open().await;
        let count = rig.fill(&store, "chunk", 50_000).await;
        store.close().await.unwrap();
        (0..2).for_each(|drive| rig.drive(drive).vanish());
        let store = rig.open().await;
        for number in 0..count {
            let start = Instant::now();
            rig.delete(&store, &format!("chunk{:04}", number * 7919 % count))
                .await;
            assert!(
                start.elapsed() < 3 * SECOND,
                "delete {number} took {:?}",
                start.elapsed()
            );
            sleep(2 * SECOND).await;
        }
    });
}
