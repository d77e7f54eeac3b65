//! A drive that is slow or hangs costs time at most, and never parity.

use chunkserver::{DriveState, GetOptions, Health, PutOptions};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::rig::{Rig, SECOND, name, scenario, small_drive};

#[test]
fn writes_around_a_slow_drive_survive_a_crash_and_the_loss_of_two_others() {
    for drives in [8, 9] {
        scenario(async {
            let rig = Rig::with(drives, small_drive()).await;
            let store = rig.open().await;
            rig.drive(2).slow_down(100.0);
            for round in 0..8 {
                rig.put_some(&store, &format!("chunk{round}-"), 4).await;
                rig.verify_fork_without([0, 1].map(name)).await;
            }
            let status = store.status().await.unwrap();
            assert_eq!(status.drives[2].state, DriveState::Slow);
            assert_eq!((status.health, status.failures_tolerated), (Health::Ok, 2));

            let writes = rig.drive(2).counters().writes;
            rig.put_some(&store, "around", 4).await;
            assert_eq!(
                rig.drive(2).counters().writes,
                writes,
                "the slow drive is still written"
            );
        });
    }
}

#[test]
fn a_drive_that_hangs_for_20_s_holds_no_acknowledgement_for_5_s_in_a_wider_pool() {
    // The drive that the open segment leaves out shows nothing, so two are tried.
    let mut replaced = 0;
    for hung in [2, 3] {
        scenario(async {
            let rig = &Rig::with(9, small_drive()).await;
            let store = &rig.open().await;
            rig.put_some(store, "before", 4).await;
            rig.drive(hung).hang();
            let hung_at = Instant::now();
            let client = async |client| {
                for round in 0.. {
                    if hung_at.elapsed() >= 20 * SECOND {
                        break;
                    }
                    let start = Instant::now();
                    rig.put(store, &format!("chunk{client}-{round}"), 30_000)
                        .await;
                    assert!(start.elapsed() < 5 * SECOND, "{:?}", start.elapsed());
                    sleep(SECOND).await;
                }
            };
            rig.put(store, "first", 100_000).await;
            assert!(hung_at.elapsed() < 5 * SECOND);
            rig.verify_fork_without([0, 1].map(name)).await;
            join_all((0..3).map(client)).await;
            let events = store.status().await.unwrap().events;
            replaced += events.get("slow_member_replaced").unwrap_or(&0);
        });
    }
    assert!(replaced > 0, "no write was in flight at the hung drive");
}

#[test]
fn a_flush_around_a_hung_drive_returns_only_with_full_parity() {
    for hung in [2, 3] {
        scenario(async {
            let rig = Rig::with(9, small_drive()).await;
            let store = rig.open().await;
            rig.drive(hung).hang();
            let data = rig.data(200_000);
            let put = store.put("buffered", data.clone(), PutOptions::new().buffered(true));
            store.flush(put.await.unwrap().token).await.unwrap();
            rig.expected.borrow_mut().insert("buffered".into(), data);
            rig.verify_fork_without([0, 1].map(name)).await;
        });
    }
}

#[test]
fn a_flush_that_is_tried_again_after_its_hold_has_timed_out_returns_only_with_full_parity() {
    let mut refused = 0;
    for slow in [2, 3] {
        scenario(async {
            let rig = Rig::with(9, small_drive()).await;
            let store = rig.open().await;
            rig.put_some(&store, "before", 4).await;
            // A request then takes up to 28 s, so none times out.
            let slow_down = |drive| rig.drive(drive).slow_down(7000.0);
            slow_down(slow);
            let data = rig.data(200_000);
            let put = store.put("buffered", data.clone(), PutOptions::new().buffered(true));
            let token = put.await.unwrap().token;
            rig.expected.borrow_mut().insert("buffered".into(), data);
            let slow_the_rebuild = async {
                sleep(SECOND).await;
                (0..9).for_each(slow_down);
            };
            let client = async {
                while store.flush(token).await.is_err() {
                    refused += 1;
                }
                assert_eq!(store.status().await.unwrap().failures_tolerated, 2);
                rig.verify_fork_without([0, 1].map(name)).await;
            };
            tokio::join!(biased; slow_the_rebuild, client);
        });
    }
    assert!(refused > 0, "no reply was held until its time limit");
}

/// minio#14174, minio#16422
#[test]
fn one_slow_or_hung_drive_holds_up_neither_clients_nor_shutdown() {
    for hung in [false, true] {
        scenario(async {
            let rig = Rig::with(9, small_drive()).await;
            let store = rig.open().await;
            rig.put_some(&store, "chunk", 20).await;
            match hung {
                true => rig.drive(2).hang(),
                false => rig.drive(2).slow_down(4000.0),
            }
            // The drive takes 4 to 16 seconds a request or for ever, and times out after 30.
            let bound = 3 * SECOND;
            for number in 0..20 {
                let (key, start) = (format!("chunk{number}"), Instant::now());
                store.get(&key, GetOptions::new()).await.unwrap();
                assert!(start.elapsed() < bound, "a get took {:?}", start.elapsed());
                let start = Instant::now();
                rig.put(&store, &key, 100_000).await;
                assert!(start.elapsed() < bound, "a put took {:?}", start.elapsed());
            }
            let start = Instant::now();
            store.close().await.unwrap();
            assert!(start.elapsed() < 15 * SECOND, "{:?}", start.elapsed());
            rig.drive(2).vanish();
            rig.verify(&rig.open().await).await;
        });
    }
}

#[test]
fn in_a_pool_of_k_plus_m_a_write_in_flight_waits_for_a_hung_drive_and_reads_do_not() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        rig.put_some(&store, "before", 4).await;
        rig.drive(2).hang();
        let start = Instant::now();
        let meanwhile = async {
            store.get("before1", GetOptions::new()).await.unwrap();
            assert!(start.elapsed() < SECOND);
            sleep(20 * SECOND).await;
            rig.drive(2).resume();
        };
        let put = async {
            rig.put(&store, "in flight", 100_000).await;
            rig.verify_fork_without([0, 1].map(name)).await;
        };
        tokio::join!(biased; put, meanwhile);
    });
}

#[test]
fn a_full_pool_waits_for_a_slow_drive_when_narrow_segments_would_not_fit() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let count = rig.fill_to(&store, 95).await;
        rig.drive(2).slow_down(50.0);
        for number in 0..2 * count {
            rig.put(&store, &format!("fill{:04}", number % count), 100_000)
                .await;
        }
        assert!(
            store
                .status()
                .await
                .unwrap()
                .events
                .contains_key("segment_narrowed")
        );
        rig.verify_fork_without([0, 1].map(name)).await;
    });
}

#[test]
fn narrow_segments_count_against_the_room_while_a_drive_is_away_and_not_afterwards() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let capacity = store.info().await.unwrap().writable_bytes;
        store.close().await.unwrap();
        rig.drive(2).vanish();
        let store = rig.open().await;
        assert_eq!(store.info().await.unwrap().writable_bytes, capacity * 5 / 6);
        rig.fill(&store, "narrow", 100_000).await;
        assert!(store.info().await.unwrap().writable_bytes < 101_000);
        rig.verify_fork_without([0, 1].map(name)).await;

        rig.drive(2).reappear();
        sleep(10 * SECOND).await;
        rig.fill(&store, "wide", 100_000).await;
        assert!(store.status().await.unwrap().used_bytes + 101_000 > capacity);
        rig.verify(&store).await;
    });
}
