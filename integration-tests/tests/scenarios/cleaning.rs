//! Loads that could leave the cleaner without room, or copying for ever without gain.

use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{Chunks, Compose, ErrorKind, PutOptions, Source, Store, ZoneUse};
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{KIB, Rig, SECOND, event, id_of, scenario, wait_until_healthy};

fn tiny_drive() -> SimSpec {
    SimSpec::new(28, 64 * KIB as u64)
}

/// Overwrites chunks that take `share` of what is left, in an order that leaves every segment part
/// live, until the whole pool has been written twice over.
async fn churn(rig: &Rig, store: &Store, share: f64) {
    let status = store.status().await.unwrap();
    let keys = ((status.capacity_bytes - status.used_bytes) as f64 * share) as u64 / 50_000;
    for round in 0..2 * status.capacity_bytes / 50_000 {
        let draw = u64::from(chunkserver_ec::crc32c(&round.to_le_bytes()) >> 8);
        let key = if round < keys { round } else { draw % keys };
        rig.put(store, &format!("big{key}"), 50_000).await;
    }
    assert!(store.status().await.unwrap().cleaned_bytes > status.cleaned_bytes);
}

#[test]
fn a_full_pool_goes_on_while_its_checkpoint_outgrows_one_segment_after_another() {
    scenario(async {
        let rig = Rig::with(8, tiny_drive()).await;
        let store = rig.open().await;
        churn(&rig, &store, 0.65).await;
        // Whenever the pool is full, a large chunk makes way for more index.
        let mut large: Vec<_> = rig.expected.borrow().keys().cloned().collect();
        for number in 0.. {
            let key = format!("{number:x<999}");
            if let Err(error) = rig.try_put(&store, &key, rig.data(10)).await {
                assert_eq!(error.kind(), ErrorKind::PoolFull, "{error}");
                if large.len() <= 8 {
                    break;
                }
                rig.delete(&store, &large.swap_remove(number % large.len()))
                    .await;
            }
            if number % 4 == 0 {
                rig.put(&store, &large[number * 7 % large.len()], 50_000)
                    .await;
            }
        }
        let status = store.status().await.unwrap();
        assert!(
            status.used_bytes > status.capacity_bytes / 100 * 99,
            "{status:?}"
        );
        assert!(status.events.contains_key("checkpoint_spanned_segments"));

        let store = rig.restart(store).await;
        let keys: Vec<_> = rig.expected.borrow().keys().step_by(2).cloned().collect();
        join_all(keys.iter().map(|key| rig.delete(&store, key))).await;
        assert!(rig.fill(&store, "new", 50_000).await > 10);
        rig.verify(&store).await;
    });
}

#[test]
fn segments_packed_with_tiny_live_chunks_do_not_keep_the_cleaner_from_real_garbage() {
    scenario(async {
        let rig = Rig::with(8, tiny_drive()).await;
        let store = rig.open().await;
        for number in 0..2000 {
            let (key, data) = (number.to_string(), rig.data(100));
            let put = store.put(&key, data.clone(), PutOptions::new().buffered(true));
            put.await.unwrap();
            rig.expected.borrow_mut().insert(key, data);
        }
        churn(&rig, &store, 0.95).await;
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn chunks_made_of_small_scattered_appends_are_cleaned_with_gain() {
    scenario(async {
        let rig = Rig::with(8, tiny_drive()).await;
        let store = rig.open().await;
        let chunks: Vec<_> = (0..800).map(|n| (n.to_string(), rig.data(600))).collect();
        for round in 0..3 {
            for (key, data) in &chunks {
                let (at, options) = (round * 200, PutOptions::new().buffered(true));
                let append = store.append(key, at as u64, data.slice(at..at + 200), options);
                append.await.unwrap();
            }
            // The middle pieces lie beside data that stays, so the outer ones move without them.
            let filler = if round == 1 { "kept" } else { "gone" };
            rig.put(&store, filler, 150_000).await;
        }
        rig.expected.borrow_mut().extend(chunks);
        rig.delete(&store, "gone").await;
        churn(&rig, &store, 0.9).await;
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn narrow_segments_are_not_copied_in_circles_around_a_drive_without_free_zones() {
    scenario(async {
        // With so few headers, even a full narrow segment seems worth copying to a wide one.
        let spec = SimSpec::new(24, 4 * (64 + 4) * KIB as u64).timing(Timing::Epmr);
        let mut rig = Rig::with(8, spec).await;
        rig.shard_bytes = 64 * KIB;
        let store = rig.open().await;
        rig.put(&store, "wide", 3_000_000).await;
        rig.drive(0).vanish();
        sleep(60 * SECOND).await;
        rig.put(&store, "narrow", 4_000_000).await;
        rig.drive(0).reappear();
        wait_until_healthy(&store).await;
        assert!(event(&store, "segment_narrowed").await >= 3);

        let map = store.zone_map(id_of(&store, 0).await).await.unwrap();
        let free = (0..).zip(map).filter(|&(_, zone)| zone == ZoneUse::Free);
        free.for_each(|(zone, _)| rig.drive(0).take_zone_offline(zone));
        store.start_scrub().await.unwrap();
        sleep(5 * SECOND).await;
        assert!(event(&store, "zones_found_bad").await > 0);
        let cleaned_bytes = store.status().await.unwrap().cleaned_bytes;
        sleep(5 * SECOND).await;
        assert_eq!(store.status().await.unwrap().cleaned_bytes, cleaned_bytes);
        rig.verify(&store).await;
    });
}

#[test]
fn an_edit_does_not_wait_for_ever_for_zones_that_its_own_read_pins() {
    scenario(async {
        // All dead space of a full pool lies between the pieces of one chunk.
        let rig = Rig::new().await;
        let store = rig.open().await;
        let pieces = store.status().await.unwrap().capacity_bytes as usize / 200_000;
        for piece in 0..pieces {
            rig.write(&store, "edited", piece * 140_000, 140_000).await;
            rig.put(&store, "gap", 100_000).await;
        }
        rig.fill(&store, "solid", 100_000).await;
        rig.delete(&store, "gap").await;

        // So many parts must be copied, and each run of them is read from all over the chunk.
        let count = pieces as u64 * 14;
        let offsets = (0..count).map(|part| part * 101 % count * 10_000);
        let parts = offsets.map(|offset| Source::new("edited").offset(offset).length(10_000));
        let compose = parts.fold(Compose::new(), Compose::source);
        let refusal = store.compose("edited", compose).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::PoolFull);
        assert!(event(&store, "edit_gave_way").await > 0, "{refusal}");
        rig.put(&store, "later", 100_000).await;
        rig.verify(&store).await;
    });
}
