//! How many bytes edits move at the drives, with default settings on drives of the real size.

use chunkserver::device::sim::SimSpec;
use chunkserver::limits::CHUNK_BYTES_MAX;
use chunkserver::{Chunks, Compose, Condition, GetOptions, Store, StoreOptions};

use crate::rig::{KIB, MIB, Rig, event, scenario};

async fn pool_with_a_chunk() -> (Rig, Store) {
    let rig = Rig::with(8, SimSpec::new(64, 256 * MIB as u64)).await;
    let store = Store::open(rig.rack.clone(), StoreOptions::new())
        .await
        .unwrap();
    rig.put(&store, "a", 64 * MIB).await;
    (rig, store)
}

/// The bytes that the drives read and write during `work`.
async fn moved(rig: &Rig, work: impl Future<Output = ()>) -> usize {
    let total = || rig.total(|counters| counters.read_bytes + counters.write_bytes);
    let before = total();
    work.await;
    (total() - before) as usize
}

#[test]
fn making_copying_and_renaming_16_gib_write_only_their_entries() {
    scenario(async {
        let (rig, store) = pool_with_a_chunk().await;
        let edits = async {
            let joined = (0..256).fold(Compose::new(), |compose, _| compose.source("a"));
            let large = store.compose("large", joined).await.unwrap();
            store
                .compose("copy", Compose::new().source("large"))
                .await
                .unwrap();
            let renamed = store
                .rename("copy".into(), "renamed", Condition::Always)
                .await
                .unwrap();
            assert_eq!(
                (renamed.length, renamed.crc32c),
                (CHUNK_BYTES_MAX, large.crc32c)
            );
        };
        let reads = rig.total(|counters| counters.reads);
        assert!(moved(&rig, edits).await <= 3 * 64 * KIB);
        assert_eq!(rig.total(|counters| counters.reads), reads);
        let end = store
            .get("renamed", GetOptions::new().offset(CHUNK_BYTES_MAX - 100))
            .await;
        assert_eq!(end.unwrap(), rig.expected.borrow()["a"][64 * MIB - 100..]);
    });
}

#[test]
fn a_truncation_of_64_mib_moves_a_fraction_of_a_megabyte() {
    scenario(async {
        let (rig, store) = pool_with_a_chunk().await;
        for length in [
            0,
            1,
            20 * MIB + 7,
            32 * MIB,
            50 * MIB - 1,
            64 * MIB - 1,
            70 * MIB,
        ] {
            rig.try_copy(&store, "a", 0..64 * MIB, "b").await.unwrap();
            let bytes = moved(&rig, rig.truncate(&store, "b", length)).await;
            assert!(bytes < 256 * KIB, "{bytes} bytes for a length of {length}");
            let crc = chunkserver_ec::crc32c(&rig.expected.borrow()["b"]);
            assert_eq!(store.stat("b").await.unwrap().crc32c, crc);
        }
    });
}

#[test]
fn a_small_write_moves_less_than_a_megabyte_also_at_the_extent_limit() {
    scenario(async {
        let (rig, store) = pool_with_a_chunk().await;
        for round in 0..3 {
            let writes = async {
                for number in round * 400..(round + 1) * 400 {
                    let block = chunkserver_ec::crc32c(&u32::to_le_bytes(number)) % 16_384;
                    rig.write(&store, "a", block as usize * 4096, 4096).await;
                }
            };
            let bytes = moved(&rig, writes).await / 400;
            assert!(bytes < MIB, "{bytes} bytes a write in round {round}");
        }
        assert!(event(&store, "extents_coalesced").await > 50);
        rig.verify(&store).await;
    });
}
