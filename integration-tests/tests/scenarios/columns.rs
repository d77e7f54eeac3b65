//! Chunks that are a few shards long: written side by side, and each read from few drives.

use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{GetOptions, OnLoss, Store};
use futures::future::join_all;

use crate::rig::{KIB, Rig, SHARD_BYTES, event, name, scenario};

const CHUNKS: usize = 200;
/// Like a backup tool's objects, these end anywhere in a shard.
const CHUNK_BYTES: usize = 4 * SHARD_BYTES - 1001;

async fn loaded(drives: usize, chunks: usize) -> (Rig, Store) {
    let spec = SimSpec::new(24, 1024 * KIB as u64).timing(Timing::Epmr);
    let rig = Rig::with(drives, spec).await;
    let store = rig.open().await;
    let keys = Vec::from_iter((0..chunks).map(|number| format!("{number:04}")));
    for some in keys.chunks(100) {
        join_all(some.iter().map(|key| rig.put(&store, key, CHUNK_BYTES))).await;
    }
    store.checkpoint().await.unwrap();
    (rig, store)
}

/// How many drives a read of one of the pool's chunks takes, on average.
async fn drives_per_read(rig: &Rig, store: &Store) -> f64 {
    let keys = Vec::from_iter(rig.expected.borrow().keys().cloned());
    let reads = || Vec::from_iter(rig.rack.drives().iter().map(|drive| drive.counters().reads));
    let mut drives = 0;
    for key in &keys {
        let before = reads();
        store.get(key, GetOptions::new()).await.unwrap();
        drives += reads()
            .iter()
            .zip(before)
            .filter(|&(&now, then)| now > then)
            .count();
    }
    drives as f64 / keys.len() as f64
}

#[test]
fn chunks_that_come_together_are_each_read_from_about_two_drives() {
    scenario(async {
        let (rig, store) = loaded(8, CHUNKS).await;
        let drives = drives_per_read(&rig, &store).await;
        assert!(drives < 2.5, "{drives} drives for each read");
        rig.verify(&store).await;
        for first in 0..7 {
            rig.verify_fork_without((first..first + 2).map(name)).await;
        }
    });
}

#[test]
fn the_cleaner_keeps_them_so() {
    scenario(async {
        let (rig, store) = loaded(8, 2 * CHUNKS).await;
        for number in (0..2 * CHUNKS).step_by(2) {
            rig.delete(&store, &format!("{number:04}")).await;
        }
        // This has every chunk copied.
        store.set_code(7, 1, OnLoss::Refuse).await.unwrap();
        store.wait_for_conversion().await.unwrap();
        let drives = drives_per_read(&rig, &store).await;
        assert!(drives < 2.5, "{drives} drives for each read");
    });
}

#[test]
fn small_chunks_that_come_together_are_written_to_all_drives_at_once() {
    scenario(async {
        let (rig, _store) = loaded(32, 100).await;
        let all = rig
            .total(|counters| counters.write_bytes - counters.write_bytes.min(2048 * KIB as u64));
        for drive in rig.rack.drives() {
            // Formatting has written two zones.
            let own = drive.counters().write_bytes - 2048 * KIB as u64;
            assert!(
                own * 32 > all / 2,
                "{} took {own} of {all} bytes",
                drive.name()
            );
        }
    });
}

#[test]
fn a_whole_chunk_is_read_without_what_lies_before_it_and_its_damage_is_still_found() {
    scenario(async {
        let spec = SimSpec::new(16, 4096 * KIB as u64).timing(Timing::Epmr);
        let mut rig = Rig::with(8, spec).await;
        rig.shard_bytes = 256 * KIB;
        let store = rig.open().await;
        let keys = Vec::from_iter((0..100).map(|number| format!("{number:02}")));
        join_all(keys.iter().map(|key| rig.put(&store, key, 10_000))).await;
        store.checkpoint().await.unwrap();
        let before = rig.total(|counters| counters.read_bytes);
        rig.verify(&store).await;
        let read = rig.total(|counters| counters.read_bytes) - before;
        assert!(
            read < 100 * 50_000 && event(&store, "read_whole").await > 40,
            "{read} bytes were read"
        );

        let drive = rig.drive(0);
        for (zone, _) in rig.zones(&store, 0, crate::rig::holds_chunks).await {
            drive.overwrite(zone, 120 * KIB as u64, b"not what was written");
        }
        let other = rig.drive(4);
        for (zone, _) in rig.zones(&store, 4, crate::rig::holds_chunks).await {
            other.overwrite(zone, 120 * KIB as u64, b"not what was written");
        }
        rig.verify(&store).await;
        assert!(event(&store, "damage_found").await > 0);
    });
}

#[test]
fn reads_of_columns_through_parity_keep_to_the_memory_budget() {
    scenario(async {
        let (rig, store) = loaded(8, CHUNKS).await;
        store.close().await.unwrap();
        (0..2).for_each(|drive| rig.drive(drive).vanish());
        let budget = 6 << 20;
        let options = rig.options().memory_budget(budget);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        let keys = Vec::from_iter(rig.expected.borrow().keys().cloned());
        let reads = join_all(keys.iter().map(|key| store.get(key, GetOptions::new())));
        let watch = async {
            loop {
                let used = store.status().await.unwrap().memory_used_bytes;
                assert!(used <= budget, "{used} bytes are in use");
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        };
        tokio::select! {
            all = reads => assert!(all.iter().all(Result::is_ok)),
            never = watch => never,
        }
    });
}
