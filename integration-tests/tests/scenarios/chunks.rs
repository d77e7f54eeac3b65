//! Chunks of every size, the limits, and what a call costs.

use std::time::Duration;

use bytes::Bytes;
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{ErrorKind, GetOptions, PutOptions, Store, limits};
use futures::future::join_all;
use tokio::time::Instant;

use crate::rig::{KIB, MIB, Rig, SECOND, SHARD_BYTES, scenario};

async fn verify_ranges(rig: &Rig, store: &Store) {
    rig.verify(store).await;
    let expected = rig.expected.borrow().clone();
    for (key, data) in expected {
        let end = data.len();
        for offset in [0, 1, 4095, SHARD_BYTES, end / 2, end.saturating_sub(1), end] {
            for length in [0, 1, 4097, 7 * SHARD_BYTES] {
                let options = GetOptions::new().offset(offset as u64);
                let found = store.get(&key, options.length(length as u64)).await;
                let wanted = data.get(offset..end.min(offset + length));
                let wanted = wanted.ok_or(ErrorKind::OutOfRange);
                let found = found.as_deref().map_err(chunkserver::Error::kind);
                assert!(found == wanted, "{length} bytes at {offset} of {key}");
            }
        }
    }
}

#[test]
fn chunks_of_any_size_come_back_whole_and_by_range_under_both_allocators() {
    let stripe = 6 * SHARD_BYTES;
    let lengths = [1, 4096, SHARD_BYTES, stripe, 5 * stripe, 2 * MIB];
    let lengths = lengths.map(|length| [length - 1, length, length + 1]);
    for spread in [false, true] {
        scenario(async {
            let mut rig = Rig::with(8, SimSpec::new(64, 256 * KIB as u64)).await;
            rig.spread = spread;
            let store = rig.open().await;
            for &length in lengths.as_flattened() {
                rig.put(&store, &format!("of {length} bytes"), length).await;
            }
            verify_ranges(&rig, &store).await;
            let store = rig.restart(store).await;
            verify_ranges(&rig, &store).await;
            store.close().await.unwrap();

            rig.spread = !spread;
            rig.drive(1).vanish();
            rig.drive(6).vanish();
            verify_ranges(&rig, &rig.open().await).await;
        });
    }
}

#[test]
fn a_thousand_appends_make_one_chunk() {
    scenario(async {
        let rig = Rig::new().await;
        let (store, data) = (rig.open().await, rig.data(1000 * 700));
        for at in (0..data.len()).step_by(700) {
            let piece = data.slice(at..at + 700);
            let append = store.append("log", at as u64, piece, PutOptions::new());
            append.await.unwrap();
        }
        let stale = store.append("log", 700, "late", PutOptions::new()).await;
        assert_eq!(stale.unwrap_err().kind(), ErrorKind::ConditionFailed);
        rig.expected.borrow_mut().insert("log".into(), data);
        verify_ranges(&rig, &rig.restart(store).await).await;
    });
}

#[test]
fn each_limit_is_reached_and_then_refused_by_name() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        let key = "k".repeat(limits::KEY_BYTES_MAX);
        let attribute = |bytes: usize| PutOptions::new().attribute("a", "v".repeat(bytes - 1));
        let at_limit = attribute(limits::ATTRIBUTE_BYTES_MAX);
        store.put(&key, "old", at_limit).await.unwrap();
        rig.expected.borrow_mut().insert(key.clone(), "old".into());

        let put = async |key: &str, options| store.put(key, "new", options).await.err();
        let too_long = PutOptions::new().length_hint(limits::CHUNK_BYTES_MAX + 1);
        let one_more = PutOptions::new().attribute("b", "");
        for (refusal, limit) in [
            (put("", PutOptions::new()).await, "1024"),
            (put(&format!("{key}k"), PutOptions::new()).await, "1024"),
            (put("a\nb", PutOptions::new()).await, "control"),
            (put(&key, attribute(2049)).await, "2048"),
            (store.append(&key, 3, "new", one_more).await.err(), "2048"),
            (store.put_stream(&key, too_long).await.err(), "16 GiB"),
        ] {
            let error = refusal.unwrap_or_else(|| panic!("the limit of {limit} was passed"));
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            assert!(error.to_string().contains(limit), "{error}");
        }
        rig.verify(&rig.restart(store).await).await;
    });
}

#[test]
fn a_4_kib_read_within_one_shard_is_one_request_to_one_drive() {
    scenario(async {
        let mut rig = Rig::with(8, SimSpec::new(32, 16 * MIB as u64)).await;
        rig.shard_bytes = MIB;
        let store = rig.open().await;
        rig.put(&store, "chunk", 20 * MIB).await;
        let store = rig.restart(store).await;
        let data = rig.expected.borrow()["chunk"].clone();
        for offset in [0, 65_000, MIB - 4096, 3 * MIB + 777_777, 13 * MIB + 5] {
            let before = rig.total(|counters| counters.reads);
            let options = GetOptions::new().offset(offset as u64).length(4096);
            let found = store.get("chunk", options).await.unwrap();
            assert!(found == data[offset..offset + 4096]);
            assert_eq!(rig.total(|c| c.reads) - before, 1, "at {offset}");
        }
    });
}

#[test]
fn clients_carry_on_during_a_checkpoint() {
    scenario(async {
        let spec = SimSpec::new(200, 256 * KIB as u64).timing(Timing::Epmr);
        let rig = Rig::with(8, spec.media_rate_divisor(256)).await;
        // With this budget, all of the 10 MB of changes below wait for one checkpoint.
        let options = rig
            .options()
            .memory_budget(1 << 30)
            .commit_interval(SECOND / 50);
        let store = &Store::open(rig.rack.clone(), options).await.unwrap();
        let options = &PutOptions::new().attribute("padding", "x".repeat(2000));
        join_all((0..5000).map(|number| async move {
            let key = number.to_string();
            let put = store.put(&key, Bytes::new(), options.clone());
            put.await.unwrap();
        }))
        .await;

        let (start, mut worst) = (Instant::now(), Duration::ZERO);
        let client = async {
            loop {
                let start = Instant::now();
                rig.put(store, "busy", 1000).await;
                store.get("busy", GetOptions::new()).await.unwrap();
                worst = worst.max(start.elapsed());
            }
        };
        let rounds_before = store.status().await.unwrap().writes.count;
        tokio::select! {
            biased;
            result = store.checkpoint() => result.unwrap(),
            () = client => {}
        }
        let rounds = store.status().await.unwrap().writes.count - rounds_before;
        let whole = start.elapsed();
        let figures = format!("{rounds} rounds of up to {worst:?} in {whole:?}");
        assert!(rounds >= 4 && worst < whole / 3, "{figures}");
    });
}
