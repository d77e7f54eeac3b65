//! The scheduled scrub reaches all data in time, whatever else goes on.

use std::time::{Duration, UNIX_EPOCH};

use chunkserver::Store;
use chunkserver::device::sim::Timing;
use tokio::time::{Instant, sleep};

use crate::rig::{Rig, SECOND, advice_on, assert_says, holds_chunks, name, scenario, small_drive};

async fn open(rig: &Rig, interval: Duration) -> Store {
    let options = rig.options().scrub_interval(Some(interval));
    Store::open(rig.rack.clone(), options).await.unwrap()
}

/// A pool that is 80% full, and in which no pass has begun.
async fn unscrubbed_pool() -> Rig {
    let rig = Rig::new().await;
    let options = rig.options().scrub_interval(None);
    let store = Store::open(rig.rack.clone(), options).await.unwrap();
    rig.fill_to(&store, 80).await;
    store.close().await.unwrap();
    rig
}

async fn has_found_damage(store: &Store) -> bool {
    store
        .status()
        .await
        .unwrap()
        .events
        .contains_key("damage_found")
}

#[test]
fn damage_that_a_scrub_saw_without_two_drives_is_mended_when_they_return() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "cold", 16).await;
        store.close().await.unwrap();
        let store = rig.open().await;
        let (zone, _) = rig.zones(&store, 3, holds_chunks).await[0];
        rig.drive(3).overwrite(zone, 5000, b"rot");
        for drive in [6, 7] {
            rig.drive(drive).vanish();
        }
        store.scrub().await.unwrap();
        for drive in [6, 7] {
            rig.drive(drive).reappear();
        }
        sleep(120 * SECOND).await;
        assert!(has_found_damage(&store).await);
        rig.verify_fork_without([name(6), name(7)]).await;
    });
}

/// zfs#16908
#[test]
fn damage_in_cold_data_is_found_within_two_intervals_under_steady_writes() {
    scenario(async {
        let (rig, interval) = (Rig::new().await, 5 * SECOND);
        let store = open(&rig, interval).await;
        rig.put_some(&store, "cold", 16).await;
        let (zone, _) = rig.zones(&store, 3, holds_chunks).await[0];
        let write_for = async |time| {
            let start = Instant::now();
            while start.elapsed() < time && !has_found_damage(&store).await {
                rig.put_some(&store, "hot", 8).await;
            }
        };
        write_for(interval).await;
        rig.drive(3).overwrite(zone, 5000, b"rot");
        write_for(2 * interval).await;
        assert!(has_found_damage(&store).await);
    });
}

#[test]
fn a_pass_goes_on_across_crashes_and_its_end_is_kept() {
    scenario(async {
        let rig = unscrubbed_pool().await;
        let interval = 100 * SECOND;
        let (mut store, mut scrubbed, mut lives) = (open(&rig, interval).await, 0, 0);
        while store.status().await.unwrap().last_scrub.is_none() {
            sleep(interval / 4).await;
            let events = store.status().await.unwrap().events;
            scrubbed += events.get("segment_scrubbed").unwrap_or(&0);
            rig.crash(store).await;
            store = open(&rig, interval).await;
            lives += 1;
            assert!(lives <= 8, "no pass has ended in two intervals");
        }
        assert!(scrubbed >= 15, "the pass has left segments out");
    });
}

#[test]
fn a_pass_keeps_its_deadline_when_the_clock_is_set_back_between_two_runs() {
    scenario(async {
        let rig = unscrubbed_pool().await;
        let interval = 1000 * SECOND;
        let open_in = async |year: u32| {
            let date = UNIX_EPOCH + (year - 1970) * 365 * 24 * 3600 * SECOND;
            let opened = Instant::now();
            let options = rig.options().scrub_interval(Some(interval));
            let options = options.host_clock(move || date + opened.elapsed());
            Store::open(rig.rack.clone(), options).await.unwrap()
        };
        let store = open_in(2030).await;
        sleep(interval * 6 / 10).await;
        assert_eq!(store.status().await.unwrap().last_scrub, None);
        store.close().await.unwrap();

        let store = open_in(2029).await;
        sleep(interval * 4 / 10).await;
        assert!(store.status().await.unwrap().last_scrub.is_some());
    });
}

#[test]
fn a_wide_pool_that_is_behind_scrubs_many_segments_at_once() {
    scenario(async {
        let (min, max) = (SECOND / 10, SECOND / 10);
        let rig = Rig::with(
            102,
            small_drive()
                .timing(Timing::Random { min, max })
                .rotational(true),
        )
        .await;
        let options = || rig.options().memory_budget(4 << 30);
        let store = Store::open(rig.rack.clone(), options().scrub_interval(None))
            .await
            .unwrap();
        rig.put_some(&store, "chunk", 600).await;
        store.close().await.unwrap();

        // There are over 90 segments, and each takes its drives 0.1 s.
        let options = options().scrub_interval(Some(SECOND));
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        sleep(5 * SECOND).await;
        assert!(store.status().await.unwrap().events["segment_scrubbed"] > 90);
    });
}

#[test]
fn a_scrub_that_cannot_keep_its_interval_is_reported() {
    scenario(async {
        let rig = Rig::new().await;
        let store = open(&rig, SECOND).await;
        rig.fill_to(&store, 50).await;
        sleep(3 * SECOND).await;
        let status = store.status().await.unwrap();
        assert!(status.last_scrub.is_some() && !status.scrub_overdue);
        rig.rack
            .drives()
            .iter()
            .for_each(|drive| drive.slow_down(300.0));
        sleep(4 * SECOND).await;
        assert!(store.status().await.unwrap().scrub_overdue);
        assert_says(advice_on(&store, "scrub").await, &["background_share"]);
    });
}
