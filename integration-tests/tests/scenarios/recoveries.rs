//! Recovering and erasing a stopped pool: what was given up is kept while it can be.

use chunkserver::offline::{self, Salvage};
use chunkserver::{DriveState, ErrorKind, FormatOptions, Store};
use futures::TryStreamExt;
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, advice_on, assert_says, name, scenario, small_drive};
use crate::unplugging::{plug_in, unplug, unreadable_keys};

/// A stopped pool of eight with 20 chunks, each written by itself.
async fn stopped_pool() -> Rig {
    let rig = Rig::new().await;
    let store = rig.open().await;
    for number in 0..20 {
        rig.put(&store, &format!("chunk{number}"), 150_000).await;
    }
    store.close().await.unwrap();
    rig
}

#[test]
fn a_recovery_refuses_to_leave_out_drives_that_are_attached() {
    scenario(async {
        let rig = stopped_pool().await;
        let changes = rig.changes();
        let five = || rig.rack.only((0..5).map(name));
        let refusals = [
            offline::assess_loss(five()).await,
            offline::accept_loss(five()).await,
        ];
        for refusal in refusals.map(Result::unwrap_err) {
            assert_says(refusal, &["bay05", "bay06", "bay07", "name them too"]);
        }
        assert_eq!(rig.changes(), changes);
        rig.verify(&rig.open().await).await;
    });
}

/// Copies of a pool that were each recovered without three neighbouring drives, which are back.
async fn recovered_without_three() -> Vec<(Rig, offline::LossReport)> {
    let (rig, mut recovered) = (stopped_pool().await, Vec::new());
    for first in 0..6 {
        let fork = rig.fork(1);
        unplug(&fork, first..first + 3);
        let foreseen = offline::assess_loss(fork.rack.clone()).await.unwrap();
        offline::accept_loss(fork.rack.clone()).await.unwrap();
        let store = fork.open().await;
        sleep(60 * SECOND).await;
        let given_up = unreadable_keys(&fork, &store).await.len();
        let admitted = foreseen.lost_chunks.len() + foreseen.lost_entries as usize;
        assert_eq!(admitted, given_up, "{foreseen:?}");
        store.close().await.unwrap();
        plug_in(&fork, first..first + 3);
        recovered.push((fork, foreseen));
    }
    let rebuilt = recovered.iter().filter(|(_, report)| report.index_rebuilt);
    assert!((1..6).contains(&rebuilt.count()), "both kinds must occur");
    recovered
}

async fn assert_all_is_salvaged(rig: &Rig) {
    let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
    for (key, data) in rig.expected.clone().into_inner() {
        let pieces: Vec<_> = salvage
            .read(&key)
            .await
            .unwrap()
            .try_collect()
            .await
            .unwrap();
        assert!(pieces.concat() == data, "{key} has the wrong bytes");
    }
    drop(salvage);
    sleep(SECOND).await;
}

#[test]
fn a_dry_run_accounts_for_every_chunk_and_drives_that_were_written_off_give_them_all_back() {
    scenario(async {
        for (rig, report) in recovered_without_three().await {
            assert_all_is_salvaged(&rig).await;
            let store = rig.open().await;
            if !report.index_rebuilt {
                rig.verify(&store).await;
            }
            let drives = store.status().await.unwrap().drives.into_iter();
            for failed in drives.filter(|drive| drive.state == DriveState::Failed) {
                let spare = rig.spare().await;
                store.replace_drive(failed.id, &spare).await.unwrap();
            }
            store.wait_for_rebuild().await.unwrap();
            rig.put(&store, "after the recovery", 100_000).await;
            store.close().await.unwrap();
            assert_all_is_salvaged(&rig).await;
        }
    });
}

#[test]
fn what_a_recovery_could_not_name_makes_way_for_new_data() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let count = rig.fill_to(&store, 90).await;
        store.close().await.unwrap();
        let mut kept = 0;
        for first in 0..6 {
            let fork = rig.fork(1);
            unplug(&fork, first..first + 3);
            offline::accept_loss(fork.rack.clone()).await.unwrap();
            let store = fork.open().await;
            for drive in first..first + 3 {
                fork.replace(&store, drive).await;
            }
            for key in crate::rig::keys(&store, Default::default()).await {
                fork.delete(&store, &key).await;
            }
            store.checkpoint().await.unwrap();
            kept += crate::rig::event(&store, "leftover_kept").await;
            assert!(fork.fill(&store, "new", 100_000).await >= count);
        }
        assert!(kept > 0);
    });
}

#[test]
fn more_than_one_drive_of_a_pool_is_erased_only_if_the_pool_is_named() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let pool = store.status().await.unwrap().pool_id;
        store.close().await.unwrap();
        let (forced, changes) = (FormatOptions::new().force(true), rig.changes());
        let refusals = [
            Store::format(rig.rack.clone(), forced.clone()).await.err(),
            Store::format_spare(rig.rack.only([0, 1].map(name)), forced.clone())
                .await
                .err(),
            Store::format_spare(rig.rack.clone(), forced.clone().erase_pool("another"))
                .await
                .err(),
        ];
        for refusal in refusals.map(Option::unwrap) {
            assert_eq!(refusal.kind(), ErrorKind::DriveRefused);
            assert_says(refusal, &[&format!("--erase-pool {pool}")]);
        }
        assert_eq!(rig.changes(), changes);
        let one = Store::format_spare(rig.rack.only([name(0)]), forced.clone());
        one.await.unwrap();
        let all = Store::format(rig.rack.clone(), forced.erase_pool(pool));
        assert_ne!(all.await.unwrap(), pool);
    });
}

#[test]
fn drives_are_not_erased_one_by_one_beyond_what_parity_covers() {
    scenario(async {
        let rig = stopped_pool().await;
        let erase = |drive| {
            let forced = FormatOptions::new().force(true);
            Store::format_spare(rig.rack.only([name(drive)]), forced)
        };
        erase(0).await.unwrap();
        rig.drive(1).vanish();
        let refusal = erase(2).await.unwrap_err();
        assert_says(refusal, &["lacks 2 other drives", "--erase-pool"]);
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn chunks_that_a_recovery_gave_up_stop_being_lost_when_absent_drives_return() {
    for returns_while_stopped in [false, true] {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            let earlier = rig.fork(1);
            for number in 0..20 {
                rig.put(&store, &format!("chunk{number}"), 20_000).await;
            }
            rig.crash(store).await;
            rig.drive(7).restore_from(&earlier.drive(7));
            unplug(&rig, 0..2);
            assert_says(rig.try_open().await.unwrap_err(), &[&name(1), "is missing"]);
            let report = offline::accept_loss(rig.rack.clone()).await.unwrap();
            assert!(!report.lost_chunks.is_empty() && report.last_writes_unknown);

            if returns_while_stopped {
                plug_in(&rig, 0..2);
            }
            let store = rig.open().await;
            if !returns_while_stopped {
                assert_says(advice_on(&store, "chunks").await, &["salvage"]);
                plug_in(&rig, 0..2);
            }
            sleep(60 * SECOND).await;
            assert_eq!(store.status().await.unwrap().lost_chunks, 0);
            let unreadable = unreadable_keys(&rig, &store).await;
            assert!(
                report
                    .lost_chunks
                    .iter()
                    .all(|key| !unreadable.contains(key))
            );
        });
    }
}

#[test]
fn a_wide_pool_keeps_the_whole_segments_of_chunks_whose_entries_a_recovery_could_not_read() {
    scenario(async {
        let pool = Rig::with(12, small_drive()).await;
        let store = pool.open().await;
        for number in 0..3 {
            pool.put(&store, &format!("long{number}"), 2_000_000).await;
        }
        store.close().await.unwrap();
        let mut unnamed = 0;
        for triple in 0..40 {
            let rig = pool.fork(1);
            let drives = [0, 1 + triple / 12, 7].map(|step| rig.drive((triple + step) % 12));
            drives.iter().for_each(|drive| drive.vanish());
            let foreseen = offline::assess_loss(rig.rack.clone()).await.unwrap();
            if !foreseen.index_rebuilt {
                continue;
            }
            offline::accept_loss(rig.rack.clone()).await.unwrap();
            let store = rig.open().await;
            sleep(60 * SECOND).await;
            unnamed += 3 - store.status().await.unwrap().chunks;
            store.close().await.unwrap();
            drives.iter().for_each(|drive| drive.reappear());
            assert_all_is_salvaged(&rig).await;
        }
        assert!(unnamed > 0);
    });
}
