//! Calls that change one chunk, or make one from others.

use std::time::SystemTime;

use bytes::Bytes;
use chunkserver::limits::CHUNK_BYTES_MAX;
use chunkserver::{
    Batch, Chunks, Compose, Condition, DeleteOptions, ErrorKind, GetOptions, ListOptions,
    PutOptions, Source,
};
use chunkserver_ec::crc32c;
use futures::future::join_all;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::{ALWAYS, assert_holds, list, put};
use crate::harness::{MIB, kind, noise};

async fn puts_appends_gets_and_deletes(chunks: &dyn Chunks) {
    let data = noise(1, 3 * MIB);
    let first = put(chunks, "a", data.slice(..MIB)).await;
    let append = |at| chunks.append("a", at, data.slice(MIB..), PutOptions::new());
    assert_eq!(kind(append(5).await), ErrorKind::ConditionFailed);
    let second = append(MIB as u64).await.unwrap().chunk;
    assert!(second.version > first.version && second.modified > SystemTime::UNIX_EPOCH);
    assert_eq!(assert_holds(chunks, "a", &data).await, second);
    let range = GetOptions::new().offset(7).length(9);
    assert_eq!(chunks.get("a", range).await.unwrap(), data.slice(7..16));
    let past_end = GetOptions::new().offset(4 * MIB as u64);
    assert_eq!(kind(chunks.get("a", past_end).await), ErrorKind::OutOfRange);
    let stale = DeleteOptions::new().if_version(first.version);
    assert_eq!(
        kind(chunks.delete("a", stale).await),
        ErrorKind::ConditionFailed
    );
    chunks.delete("a", DeleteOptions::new()).await.unwrap();
    assert_eq!(kind(chunks.stat("a").await), ErrorKind::NotFound);
    assert!(chunks.info().await.unwrap().writable_bytes > 0);
}

async fn a_write_overwrites_grows_and_leaves_zeros_in_a_gap(chunks: &dyn Chunks) {
    let write = async |at, data: &'static str| {
        let options = PutOptions::new().attribute(data, "");
        chunks.write("a", at, data.into(), options).await
    };
    write(2, "cd").await.unwrap();
    assert_holds(chunks, "a", b"\0\0cd").await;
    write(1, "B").await.unwrap();
    write(3, "DE").await.unwrap();
    write(7, "h").await.unwrap();
    chunks
        .write("a", 99, Bytes::new(), PutOptions::new())
        .await
        .unwrap();
    let chunk = assert_holds(chunks, "a", b"\0BcDE\0\0h").await;
    assert!(chunk.attributes.keys().eq(["B", "DE", "cd", "h"]));
    for at in [CHUNK_BYTES_MAX, u64::MAX] {
        assert_eq!(kind(write(at, "x").await), ErrorKind::InvalidArgument);
    }
    let if_absent = PutOptions::new().condition(Condition::IfAbsent);
    assert_eq!(
        kind(chunks.write("a", 0, "x".into(), if_absent).await),
        ErrorKind::ConditionFailed
    );
    assert_eq!(chunks.stat("a").await.unwrap(), chunk);
}

async fn a_streamed_write_shows_only_at_its_end_and_may_be_buffered(chunks: &dyn Chunks) {
    let (old, new) = (noise(1, 9 * MIB), noise(2, 7 * MIB));
    put(chunks, "a", old.clone()).await;
    for is_finished in [false, true] {
        let mut upload = chunks
            .write_stream("a", 1001, PutOptions::new().buffered(true))
            .await
            .unwrap();
        upload.write(new.slice(..MIB)).await.unwrap();
        upload.flush_hint().await.unwrap();
        upload.write(new.slice(MIB..)).await.unwrap();
        assert_eq!(upload.crc32c(), crc32c(&new));
        assert_holds(chunks, "a", &old).await;
        if is_finished {
            let token = upload.finish().await.unwrap().token;
            assert_holds(
                chunks,
                "a",
                &[&old[..1001], &new, &old[1001 + new.len()..]].concat(),
            )
            .await;
            chunks.flush(token).await.unwrap();
        }
    }
}

async fn random_edits_agree_with_the_same_edits_in_memory(chunks: &dyn Chunks) {
    let (mut rng, mut model) = (Xoshiro256PlusPlus::seed_from_u64(1), noise(0, MIB).to_vec());
    put(chunks, "a", model.clone()).await;
    for round in 0..150 {
        let at = rng.random_range(0..=model.len() + 1000).min(2 * MIB);
        let chunk = match rng.random_range(0..12) {
            0 => {
                let length = at + rng.random_range(0..MIB / 2);
                model.resize(length, 0);
                chunks.truncate("a", length as u64, ALWAYS).await
            }
            1 => {
                let cut = at.min(model.len());
                model.rotate_left(cut);
                let (tail, head) = (
                    Source::new("a").offset(cut as u64),
                    Source::new("a").length(cut as u64),
                );
                chunks
                    .compose("a", Compose::new().source(tail).source(head))
                    .await
            }
            size => {
                let data = noise(round, rng.random_range(1..=16 << size));
                model.resize(model.len().max(at + data.len()), 0);
                model[at..][..data.len()].copy_from_slice(&data);
                let written = chunks.write(
                    "a",
                    at as u64,
                    data,
                    PutOptions::new().buffered(size % 2 == 0),
                );
                written.await.map(|receipt| receipt.chunk)
            }
        };
        assert_eq!(chunk.unwrap().crc32c, crc32c(&model), "round {round}");
    }
    assert_holds(chunks, "a", &model).await;
}

async fn concurrent_writes_to_one_chunk_all_take_effect(chunks: &dyn Chunks) {
    let data = noise(1, 64 * 5000);
    put(chunks, "a", noise(2, data.len())).await;
    let write =
        |at: usize| chunks.write("a", at as u64, data.slice(at..at + 5000), PutOptions::new());
    for outcome in join_all((0..data.len()).step_by(5000).map(write)).await {
        outcome.unwrap();
    }
    assert_holds(chunks, "a", &data).await;
}

async fn a_chunk_can_be_grown_to_the_limit_of_the_pool_and_no_further(chunks: &dyn Chunks) {
    put(chunks, "a", "abc").await;
    let room = chunks.info().await.unwrap().writable_bytes;
    chunks.truncate("a", room / 2, ALWAYS).await.unwrap();
    let range = GetOptions::new().offset(1).length(4);
    assert_eq!(chunks.get("a", range).await.unwrap(), &b"bc\0\0"[..]);
    let twice = Compose::new().source("a").source("a");
    assert_eq!(kind(chunks.compose("b", twice).await), ErrorKind::PoolFull);
    assert_eq!(
        kind(chunks.truncate("a", CHUNK_BYTES_MAX + 1, ALWAYS).await),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        kind(chunks.truncate("b", 1, ALWAYS).await),
        ErrorKind::NotFound
    );
    chunks.truncate("a", 2, ALWAYS).await.unwrap();
    chunks.truncate("a", 3, ALWAYS).await.unwrap();
    assert_holds(chunks, "a", b"ab\0").await;
}

async fn a_rename_keeps_bytes_and_attributes_and_heeds_both_conditions(chunks: &dyn Chunks) {
    let (old, other) = (
        put(chunks, "a", "first").await,
        put(chunks, "b", "second").await,
    );
    let rename = |source: Source, key, condition| chunks.rename(source, key, condition);
    for (outcome, expected) in [
        (
            rename("a".into(), "b", Condition::IfAbsent).await,
            ErrorKind::ConditionFailed,
        ),
        (
            rename(Source::new("a").if_version(other.version), "c", ALWAYS).await,
            ErrorKind::ConditionFailed,
        ),
        (rename("c".into(), "a", ALWAYS).await, ErrorKind::NotFound),
        (
            rename("a".into(), "a", ALWAYS).await,
            ErrorKind::InvalidArgument,
        ),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.operation()), (expected, None));
        assert!(!error.to_string().contains("batch"), "{error}");
    }
    let new = rename("a".into(), "b", Condition::IfVersion(other.version))
        .await
        .unwrap();
    assert_eq!(assert_holds(chunks, "b", b"first").await, new);
    assert!(new.attributes == old.attributes && new.version > other.version);
    assert_eq!(list(chunks, ListOptions::new()).await, ["b"]);
}

async fn a_compose_joins_ranges_that_outlive_their_sources(chunks: &dyn Chunks) {
    let data = noise(1, 7 * MIB);
    put(chunks, "a", data.clone()).await;
    put(chunks, "b", "xyz").await;
    let middle = Source::new("a").offset(70_001).length(6 * MIB as u64);
    let compose = Compose::new()
        .source("b")
        .source(middle)
        .zeros(2)
        .source("b");
    chunks.compose("c", compose).await.unwrap();
    let bytes = (0..1000).map(|at| Source::new("a").offset(2 * at).length(1));
    chunks
        .compose("d", bytes.fold(Compose::new(), Compose::source))
        .await
        .unwrap();
    chunks
        .batch(Batch::new().delete("a", ALWAYS).delete("b", ALWAYS))
        .await
        .unwrap();
    let joined = [b"xyz", &data[70_001..][..6 * MIB], b"\0\0xyz"].concat();
    assert_eq!(
        assert_holds(chunks, "c", &joined).await.attributes["origin"],
        "b"
    );
    assert_holds(
        chunks,
        "d",
        &Vec::from_iter(data[..2000].iter().copied().step_by(2)),
    )
    .await;
}

async fn attributes_are_set_and_removed_within_their_limit(chunks: &dyn Chunks) {
    put(chunks, "a", "data").await;
    let change = async |compose: Compose| chunks.compose("a", compose.source("a")).await;
    let large = "v".repeat(1500);
    let chunk = change(Compose::new().attribute("x", &large)).await.unwrap();
    assert!(chunk.attributes.keys().eq(["origin", "x"]));
    assert_eq!(
        kind(change(Compose::new().attribute("y", &large)).await),
        ErrorKind::InvalidArgument
    );
    let chunk = change(Compose::new().attribute("y", &large).unset_attribute("x")).await;
    assert!(chunk.unwrap().attributes.keys().eq(["origin", "y"]));
    change(Compose::new().clear_attributes()).await.unwrap();
    assert!(
        assert_holds(chunks, "a", b"data")
            .await
            .attributes
            .is_empty()
    );
}

against_every_back_end! {
    puts_appends_gets_and_deletes,
    a_write_overwrites_grows_and_leaves_zeros_in_a_gap,
    a_streamed_write_shows_only_at_its_end_and_may_be_buffered,
    random_edits_agree_with_the_same_edits_in_memory,
    concurrent_writes_to_one_chunk_all_take_effect,
    a_chunk_can_be_grown_to_the_limit_of_the_pool_and_no_further,
    a_rename_keeps_bytes_and_attributes_and_heeds_both_conditions,
    a_compose_joins_ranges_that_outlive_their_sources,
    attributes_are_set_and_removed_within_their_limit,
}
