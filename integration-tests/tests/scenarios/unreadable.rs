//! `info` says when chunks that are not listed as lost cannot be read.

use std::ops::Range;

use chunkserver::{DriveChange, GetOptions, ListOptions, OnLoss, Store};
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, keys, scenario, small_drive, wait_until_healthy};

async fn filled(drives: usize) -> (Rig, Store) {
    let rig = Rig::with(drives, small_drive()).await;
    let store = rig.open().await;
    rig.put_some(&store, "chunk", 30).await;
    for number in 0..30 {
        rig.put(&store, &format!("small{number}"), 2000).await;
    }
    (rig, store)
}

async fn unplug(rig: &Rig, drives: Range<usize>) {
    drives.for_each(|drive| rig.drive(drive).vanish());
    sleep(60 * SECOND).await;
}

async fn give_up(store: &Store, drives: Range<u32>) {
    for drive in drives {
        let failed = store.change_drive(DriveChange::Fail(drive), OnLoss::Accept);
        failed.await.unwrap();
    }
    sleep(60 * SECOND).await;
}

/// Checks what `info` says, and that reads of the chunks which are not listed as lost agree.
async fn assert_unreadable(rig: &Rig, store: &Store, expected: bool) {
    assert_eq!(store.info().await.unwrap().has_unreadable_data, expected);
    let lost = keys(store, ListOptions::new().lost_only(true)).await;
    let stored = Vec::from_iter(rig.expected.borrow().keys().cloned());
    let mut has_failed = false;
    for key in stored.iter().filter(|key| !lost.contains(key)) {
        has_failed |= store.get(key, GetOptions::new()).await.is_err();
    }
    assert_eq!(has_failed, expected);
}

#[test]
fn data_is_unreadable_only_while_more_than_m_drives_are_missing() {
    scenario(async {
        let (rig, store) = filled(8).await;
        assert_unreadable(&rig, &store, false).await;
        unplug(&rig, 0..2).await;
        assert_unreadable(&rig, &store, false).await;
        unplug(&rig, 2..3).await;
        assert_unreadable(&rig, &store, true).await;
        sleep(3600 * SECOND).await;
        assert_unreadable(&rig, &store, true).await;

        rig.drive(0).reappear();
        sleep(120 * SECOND).await;
        assert_unreadable(&rig, &store, false).await;
        (1..3).for_each(|drive| rig.drive(drive).reappear());
        wait_until_healthy(&store).await;
        assert_unreadable(&rig, &store, false).await;
    });
}

#[test]
fn chunks_stop_counting_as_unreadable_once_they_are_listed_as_lost() {
    scenario(async {
        let (rig, store) = filled(12).await;
        unplug(&rig, 0..3).await;
        assert_unreadable(&rig, &store, true).await;
        give_up(&store, 0..3).await;
        assert!(store.status().await.unwrap().lost_chunks > 0);
        assert_unreadable(&rig, &store, false).await;
    });
}

#[test]
fn failed_drives_that_can_still_be_read_keep_data_readable() {
    scenario(async {
        let (rig, store) = filled(8).await;
        give_up(&store, 0..2).await;
        unplug(&rig, 2..3).await;
        assert_unreadable(&rig, &store, false).await;
        unplug(&rig, 0..2).await;
        // Only a read shows that a failed drive has gone.
        let _ = store.get("chunk0", GetOptions::new()).await;
        sleep(60 * SECOND).await;
        assert_unreadable(&rig, &store, true).await;
    });
}

#[test]
fn an_empty_pool_is_unreadable_only_without_any_drive() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        unplug(&rig, 0..3).await;
        assert!(!store.info().await.unwrap().has_unreadable_data);
        unplug(&rig, 3..8).await;
        assert!(store.info().await.unwrap().has_unreadable_data);
    });
}
