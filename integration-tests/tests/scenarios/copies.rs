//! A drive is swapped for a copy of itself that was taken only a moment before.

use chunkserver::{DriveState, Health, Store, ZoneUse};
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, event, name, scenario, small_drive, wait_until_healthy};

/// A running pool, a drive that holds no part of its checkpoint, and a copy of the pool from before
/// its last 40 puts. The drives are like emulated ones: no write pointer shows what a copy lacks.
async fn copied_while_serving() -> (Rig, Store, usize, Rig) {
    let rig = Rig::with(9, small_drive().forgets_pointers(true)).await;
    let store = rig.open().await;
    rig.put_some(&store, "before", 3).await;
    let copy = rig.fork(1);
    for number in 0..40 {
        rig.put(&store, &format!("after{number}"), 40_000).await;
    }
    for drive in 0..9 {
        let is_checkpoint = |zone| zone == ZoneUse::Checkpoint;
        if rig.zones(&store, drive, is_checkpoint).await.is_empty() {
            return (rig, store, drive, copy);
        }
    }
    panic!("the checkpoint lies on every drive");
}

/// The pool must not count on the copy, and must have all its parity once it says so.
async fn check_is_mended(rig: &Rig, store: &Store, drive: usize) {
    let status = store.status().await.unwrap();
    assert_eq!(
        (status.health, status.failures_tolerated),
        (Health::Degraded, 1)
    );
    wait_until_healthy(store).await;
    for step in 1..8 {
        let others = [step, step + 1].map(|step| name((drive + step) % 9));
        rig.verify_fork_without(others).await;
    }
}

#[test]
fn a_copy_from_since_the_last_root_is_recognised_after_a_clean_stop() {
    scenario(async {
        let (rig, store, drive, copy) = copied_while_serving().await;
        store.close().await.unwrap();
        rig.drive(drive).restore_from(&copy.drive(drive));
        let store = rig.open().await;
        assert_eq!(event(&store, "drive_found_stale").await, 1);
        check_is_mended(&rig, &store, drive).await;
    });
}

#[test]
fn a_copy_is_recognised_after_a_crash_with_or_without_a_checkpoint_since() {
    for has_checkpoint in [false, true] {
        scenario(async {
            let (rig, store, drive, copy) = copied_while_serving().await;
            if has_checkpoint {
                store.checkpoint().await.unwrap();
            }
            rig.crash(store).await;
            rig.drive(drive).restore_from(&copy.drive(drive));
            check_is_mended(&rig, &rig.open().await, drive).await;
        });
    }
}

#[test]
fn a_copy_is_recognised_when_it_takes_the_place_of_a_drive_that_is_in_use() {
    scenario(async {
        let (rig, store, drive, copy) = copied_while_serving().await;
        rig.drive(drive).restore_from(&copy.drive(drive));
        for _ in 0..10_000 {
            if event(&store, "drive_found_stale").await > 0 {
                return check_is_mended(&rig, &store, drive).await;
            }
            sleep(SECOND / 100).await;
        }
        panic!("the copy was taken for the drive");
    });
}

#[test]
fn a_drive_that_has_only_missed_the_last_root_is_not_taken_for_a_copy() {
    scenario(async {
        let (rig, store, drive, _) = copied_while_serving().await;
        rig.drive(drive).vanish();
        store.close().await.unwrap();
        rig.drive(drive).reappear();
        let store = rig.open().await;
        assert_eq!(event(&store, "drive_found_stale").await, 0);
        let status = store.status().await.unwrap();
        let mut states = status.drives.iter().map(|drive| drive.state);
        assert!(states.all(|state| state == DriveState::Online));
        assert_eq!(status.failures_tolerated, 2);
    });
}
