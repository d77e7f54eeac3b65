//! An idle pool, and drives that stop and start.

use std::collections::BTreeSet;
use std::time::Duration;

use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{DriveState, GetOptions, Health, ListOptions, Store};
use tokio::time::{Instant, sleep};

use crate::rig::{KIB, Rig, SECOND, event, scenario, small_drive};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

fn hard_drive() -> SimSpec {
    small_drive().timing(Timing::Epmr)
}

/// A pool that stops its drives after ten minutes, and has done so.
async fn asleep(drives: usize) -> (Rig, Store) {
    let rig = Rig::with(drives, hard_drive()).await;
    let options = rig.options().standby_after(Some(10 * MINUTE));
    let store = Store::open(rig.rack.clone(), options).await.unwrap();
    rig.put_some(&store, "old", 20).await;
    sleep(11 * MINUTE).await;
    assert_eq!(in_standby(&store).await, drives);
    (rig, store)
}

async fn in_standby(store: &Store) -> usize {
    let drives = store.status().await.unwrap().drives;
    drives.iter().filter(|drive| drive.standby).count()
}

async fn assert_no_drive_was_blamed(store: &Store) {
    let status = store.status().await.unwrap();
    let blame = [
        "drive_slow",
        "drive_missing",
        "drive_timed_out",
        "member_ended",
        "controller_stalled",
    ];
    assert!(
        blame.iter().all(|name| !status.events.contains_key(*name)),
        "{:?}",
        status.events
    );
    assert_eq!((status.health, status.failures_tolerated), (Health::Ok, 2));
}

#[test]
fn an_idle_pool_sends_its_drives_nothing_though_it_is_watched_and_its_index_is_on_them() {
    scenario(async {
        let mut rig = Rig::with(8, hard_drive()).await;
        rig.index_limit = 64 << 10;
        let store = rig.open().await;
        for number in 0..400 {
            rig.put(&store, &format!("{number:0100}"), 100).await;
        }
        let watch = async || {
            store.status().await.unwrap();
            store.info().await.unwrap();
            store.zone_map(0).await.unwrap();
            store
                .list(ListOptions::new().prefix(format!("{:099}", 7)))
                .await
                .unwrap();
            sleep(MINUTE).await;
        };
        watch().await;
        watch().await;
        assert!(store.status().await.unwrap().index_drive_bytes > 0);
        let before = rig.total(|counters| counters.requests);
        for _ in 0..600 {
            watch().await;
        }
        assert_eq!(rig.total(|counters| counters.requests), before);
    });
}

#[test]
fn a_drive_that_is_pulled_from_a_sleeping_pool_is_noticed() {
    scenario(async {
        let (rig, store) = asleep(8).await;
        rig.drive(2).vanish();
        sleep(30 * SECOND).await;
        let status = store.status().await.unwrap();
        assert_eq!(
            (status.drives[2].state, status.failures_tolerated),
            (DriveState::Missing, 1)
        );
    });
}

#[test]
fn a_read_starts_only_the_drives_that_it_needs() {
    scenario(async {
        let (rig, store) = asleep(8).await;
        let began = Instant::now();
        store
            .get("old1", GetOptions::new().length(100))
            .await
            .unwrap();
        assert!(began.elapsed() < 21 * SECOND);
        assert_eq!(rig.total(|counters| counters.starts), 1);
        assert_no_drive_was_blamed(&store).await;
    });
}

#[test]
fn a_write_starts_the_drives_one_after_another_and_none_counts_as_slow_or_missing() {
    scenario(async {
        let (rig, store) = asleep(60).await;
        let watch = async {
            let mut counts = BTreeSet::new();
            while counts.insert(rig.total(|counters| counters.starts)) | !counts.contains(&60) {
                sleep(Duration::from_millis(200)).await;
            }
            assert!((1..=60).all(|count| counts.contains(&count)), "{counts:?}");
        };
        tokio::join!(rig.put(&store, "new", 100 * KIB), watch);
        sleep(MINUTE).await;
        assert_no_drive_was_blamed(&store).await;
        rig.verify(&store).await;
    });
}

#[test]
fn drives_that_stop_by_their_own_timers_count_neither_as_slow_nor_as_missing() {
    scenario(async {
        let rig = Rig::with(10, hard_drive().standby_timer(Some(5 * MINUTE))).await;
        let store = rig.open().await;
        for round in 0..5 {
            rig.put_some(&store, &format!("round{round}-"), 3).await;
            sleep(4 * MINUTE).await;
            // This keeps a few of the drives awake.
            store.get("round0-0", GetOptions::new()).await.unwrap();
            sleep(4 * MINUTE).await;
        }
        assert!(rig.total(|counters| counters.starts) > 10);
        assert_no_drive_was_blamed(&store).await;
    });
}

#[test]
fn a_drive_that_hangs_as_it_starts_is_given_up_and_holds_up_nothing_for_good() {
    scenario(async {
        let (rig, store) = asleep(10).await;
        rig.drive(1).hang();
        rig.put_some(&store, "new", 10).await;
        rig.verify(&store).await;
        sleep(2 * MINUTE).await;
        assert_eq!(
            store.status().await.unwrap().drives[1].state,
            DriveState::Missing
        );
    });
}

#[test]
fn a_sleeping_pool_stops_cleanly() {
    scenario(async {
        let (rig, store) = asleep(60).await;
        store.close().await.unwrap();
        // After any other end, a flush cannot vouch for the earlier run.
        let store = rig.open().await;
        store.flush(None).await.unwrap();
        rig.verify(&store).await;
    });
}

#[test]
fn an_idle_pool_scrubs_everything_in_a_few_bursts() {
    scenario(async {
        let rig = Rig::with(24, SimSpec::new(64, 64 * KIB as u64).timing(Timing::Epmr)).await;
        let store = rig.open().await;
        rig.fill_to(&store, 80).await;
        store.scrub().await.unwrap();
        store.close().await.unwrap();
        let options = rig
            .options()
            .scrub_interval(Some(10 * HOUR))
            .standby_after(Some(MINUTE));
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        sleep(20 * HOUR).await;
        assert!(event(&store, "segment_scrubbed").await > 130);
        assert!(!store.status().await.unwrap().scrub_overdue);
        for drive in rig.rack.drives() {
            let counters = drive.counters();
            assert!(
                counters.starts <= 31 && counters.standby_time > 18 * HOUR,
                "{counters:?}"
            );
        }
    });
}
