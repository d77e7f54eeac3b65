//! What every back end of the `Chunks` trait must do. Each test runs against each of them.

use std::time::SystemTime;

use bytes::Bytes;
use chunkserver::limits::{BATCH_OPERATIONS_MAX, BATCH_PARTS_MAX, CHUNK_BYTES_MAX};
use chunkserver::{
    Batch, ChunkInfo, Chunks, Compose, Condition, DeleteOptions, ErrorKind, GetOptions,
    ListOptions, PutOptions, Source,
};
use chunkserver_ec::crc32c;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use integration_tests::trial::Trial;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::harness::{MIB, Node, kind, noise};

const ALWAYS: Condition = Condition::Always;

async fn put(chunks: &dyn Chunks, key: &str, data: impl Into<Bytes>) -> ChunkInfo {
    let options = PutOptions::new().attribute("origin", key);
    chunks.put(key, data.into(), options).await.unwrap().chunk
}

/// Checks a chunk's bytes, length and CRC.
async fn assert_holds(chunks: &dyn Chunks, key: &str, data: &[u8]) -> ChunkInfo {
    let chunk = chunks.stat(key).await.unwrap();
    assert!(
        chunks.get(key, GetOptions::new()).await.unwrap() == data,
        "{key} has other bytes"
    );
    assert_eq!(
        (chunk.length, chunk.crc32c),
        (data.len() as u64, crc32c(data)),
        "{key}"
    );
    chunk
}

/// All keys and common prefixes, page by page.
async fn list(chunks: &dyn Chunks, mut options: ListOptions) -> Vec<String> {
    let mut all = Vec::new();
    loop {
        let page = chunks.list(options.clone()).await.unwrap();
        let keys = page.chunks.iter().map(|chunk| chunk.key.clone());
        let mut names: Vec<_> = keys.chain(page.prefixes.clone()).collect();
        names.sort();
        all.extend(names);
        match page.next() {
            Some(last) => options = options.start_after(last),
            None => return all,
        }
    }
}

async fn make_empty_chunks(chunks: &dyn Chunks, keys: impl IntoIterator<Item = String>) {
    let keys: Vec<_> = keys.into_iter().collect();
    for keys in keys.chunks(BATCH_OPERATIONS_MAX) {
        let batch = keys.iter().fold(Batch::new(), |batch, key| {
            batch.compose(key, Compose::new())
        });
        assert_eq!(chunks.batch(batch).await.unwrap().len(), keys.len());
    }
}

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

async fn a_batch_works_from_the_state_before_it(chunks: &dyn Chunks) {
    let a = put(chunks, "a", "first").await;
    put(chunks, "b", "second").await;
    let batch = Batch::new()
        .compose("a", Compose::new().source("b"))
        .compose("b", Compose::new().source("a"))
        .check("a", Condition::IfVersion(a.version))
        .compose("new/1", Compose::new())
        .check_empty("new/")
        .delete("absent", ALWAYS);
    let made = chunks.batch(batch).await.unwrap();
    assert_eq!(made.len(), 3);
    assert_eq!(assert_holds(chunks, "a", b"second").await, made[0]);
    assert_eq!(assert_holds(chunks, "b", b"first").await, made[1]);
    assert_eq!(assert_holds(chunks, "new/1", b"").await, made[2]);
    for batch in [
        Batch::new(),
        Batch::new()
            .check("c", Condition::IfAbsent)
            .check_empty("new/2"),
    ] {
        assert_eq!(chunks.batch(batch).await.unwrap(), []);
    }
}

async fn a_failed_operation_is_named_and_nothing_changes(chunks: &dyn Chunks) {
    let other_version = Condition::IfVersion(put(chunks, "a", "abc").await.version);
    put(chunks, "b/1", "abc").await;
    let before = chunks.list(ListOptions::new()).await.unwrap();
    let start = || {
        Batch::new()
            .delete("a", ALWAYS)
            .compose("c", Compose::new())
    };
    let from = |source: Source| start().compose("d", Compose::new().source(source));
    for (batch, expected, words) in [
        (
            start().check("b/1", Condition::IfAbsent),
            ErrorKind::ConditionFailed,
            "\"b/1\" exists",
        ),
        (
            start().check_empty("b/"),
            ErrorKind::ConditionFailed,
            "it has \"b/1\"",
        ),
        (
            start().delete("b/1", other_version),
            ErrorKind::ConditionFailed,
            "is at version",
        ),
        (
            start().delete("e", other_version),
            ErrorKind::ConditionFailed,
            "does not exist",
        ),
        (
            start().delete("c", ALWAYS),
            ErrorKind::InvalidArgument,
            "changed twice",
        ),
        (
            start().delete("", ALWAYS),
            ErrorKind::InvalidArgument,
            "the key has 0 bytes",
        ),
        (from("c".into()), ErrorKind::NotFound, "no chunk \"c\""),
        (
            from("\u{1}private".into()),
            ErrorKind::InvalidArgument,
            "control character",
        ),
        (
            from(Source::new("a").offset(4)),
            ErrorKind::OutOfRange,
            "has 3 bytes",
        ),
        (
            from(Source::new("a").offset(1).length(3)),
            ErrorKind::OutOfRange,
            "has 3 bytes",
        ),
        (
            from(Source::new("a").offset(1).length(u64::MAX)),
            ErrorKind::OutOfRange,
            "has 3 bytes",
        ),
        (
            start().compose("d", Compose::new().source("a").zeros(u64::MAX)),
            ErrorKind::InvalidArgument,
            "16 GiB",
        ),
    ] {
        let error = chunks.batch(batch).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.operation()),
            (expected, Some(2)),
            "{error}"
        );
        let message = error.to_string();
        assert!(
            message.starts_with("operation 2 of the batch: ") && message.contains(words),
            "{message}"
        );
        assert_eq!(message.matches("operation 2").count(), 1);
    }
    assert_eq!(chunks.list(ListOptions::new()).await.unwrap(), before);
}

async fn a_batch_may_reach_its_limits_and_not_pass_them(chunks: &dyn Chunks) {
    let key = |number: usize| format!("{number:01024}");
    make_empty_chunks(chunks, (0..BATCH_OPERATIONS_MAX).map(key)).await;
    let deletes = |count| {
        (0..count).fold(Batch::new(), |batch, number| {
            batch.delete(key(number), ALWAYS)
        })
    };
    let parts = |count| {
        Batch::new().compose(
            "a",
            (0..count).fold(Compose::new(), |compose, _| compose.zeros(1)),
        )
    };
    let wordy = Compose::new().attribute("x", "v".repeat(2000));
    let wordy = (0..1000).fold(Batch::new(), |batch, number| {
        batch.compose(key(number), wordy.clone())
    });
    for batch in [
        deletes(BATCH_OPERATIONS_MAX + 1),
        parts(BATCH_PARTS_MAX + 1),
        wordy,
    ] {
        let error = chunks.batch(batch).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("the limit"),
            "{error}"
        );
    }
    assert_eq!(
        list(chunks, ListOptions::new()).await.len(),
        BATCH_OPERATIONS_MAX
    );
    chunks.batch(deletes(BATCH_OPERATIONS_MAX)).await.unwrap();
    chunks.batch(parts(BATCH_PARTS_MAX)).await.unwrap();
    assert_holds(chunks, "a", &[0; BATCH_PARTS_MAX]).await;
    assert_eq!(list(chunks, ListOptions::new()).await, ["a"]);
}

async fn an_upload_commits_with_its_batch_or_not_at_all(chunks: &dyn Chunks) {
    put(chunks, "a", "old").await;
    let keep_old = Compose::new().source("a").condition(Condition::IfAbsent);
    let options = PutOptions::new()
        .buffered(true)
        .batch(Batch::new().compose("kept", keep_old));
    let receipt = chunks
        .put("a", "new".into(), options.clone())
        .await
        .unwrap();
    assert_eq!(
        (receipt.token, receipt.composed),
        (None, vec![assert_holds(chunks, "kept", b"old").await])
    );
    for outcome in [
        chunks.put("a", "newer".into(), options.clone()).await,
        chunks.append("a", 3, "er".into(), options.clone()).await,
        chunks.write("a", 1, "o".into(), options.clone()).await,
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(
            (error.kind(), error.operation()),
            (ErrorKind::ConditionFailed, Some(0))
        );
    }
    assert_eq!(
        kind(chunks.put("kept", "x".into(), options).await),
        ErrorKind::InvalidArgument
    );
    assert_eq!(assert_holds(chunks, "a", b"new").await, receipt.chunk);
    let tidy = PutOptions::new().batch(Batch::new().delete("kept", ALWAYS));
    chunks.append("a", 3, "er".into(), tidy).await.unwrap();
    assert_holds(chunks, "a", b"newer").await;
    assert_eq!(list(chunks, ListOptions::new()).await, ["a"]);
}

async fn no_listing_sees_half_of_a_rename(chunks: &dyn Chunks) {
    put(chunks, "0", "token").await;
    let renames = async {
        for number in 0..50 {
            let (old, new) = (number.to_string(), (number + 1).to_string());
            chunks.rename(old.into(), &new, ALWAYS).await.unwrap();
        }
    };
    let listings = async {
        while let keys = list(chunks, ListOptions::new()).await
            && keys != ["50"]
        {
            assert_eq!(keys.len(), 1, "{keys:?}");
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(renames, listings);
}

async fn a_download_keeps_its_version_through_edits(chunks: &dyn Chunks) {
    let data = noise(1, 20 * MIB);
    put(chunks, "a", data.clone()).await;
    let download = chunks.get_stream("a", GetOptions::new()).await.unwrap();
    chunks
        .write("a", 15 << 20, "changed".into(), PutOptions::new())
        .await
        .unwrap();
    chunks.truncate("a", 0, ALWAYS).await.unwrap();
    let pieces = download.map(|piece| piece.map(|piece| piece.to_vec()));
    assert!(pieces.try_concat().await.unwrap() == data);
}

async fn a_delimiter_gathers_keys_into_prefixes_on_pages_of_any_size(chunks: &dyn Chunks) {
    let keys = [
        "a",
        "a.txt",
        "a/",
        "a//x",
        "a/b/1",
        "a/b/2",
        "a/c",
        "a0",
        "b--c--d",
        "é/\u{10ffff}/x",
        "é/\u{10ffff}y",
    ];
    make_empty_chunks(chunks, keys.map(String::from)).await;
    chunks
        .put("buffered/x", Bytes::new(), PutOptions::new().buffered(true))
        .await
        .unwrap();
    for (prefix, delimiter, expected) in [
        (
            "",
            "/",
            &["a", "a.txt", "a/", "a0", "b--c--d", "buffered/", "é/"][..],
        ),
        ("a/", "/", &["a/", "a//", "a/b/", "a/c"]),
        ("b", "--", &["b--", "buffered/x"]),
        ("b-", "--", &["b--c--"]),
        ("é", "\u{10ffff}", &["é/\u{10ffff}"]),
        ("a/b", "", &["a/b/1", "a/b/2"]),
        ("z", "/", &[]),
    ] {
        for limit in [1, 2, 1000] {
            let options = ListOptions::new()
                .prefix(prefix)
                .delimiter(delimiter)
                .limit(limit);
            assert_eq!(
                list(chunks, options).await,
                expected,
                "{prefix} {delimiter} {limit}"
            );
        }
    }
    let within = ListOptions::new().delimiter("/").start_after("a/b");
    assert_eq!(list(chunks, within).await[0], "a0");
}

async fn deleting_a_prefix_takes_its_keys_and_no_others(chunks: &dyn Chunks) {
    let count = 20_000;
    make_empty_chunks(chunks, (0..count).map(|number| format!("dir/{number}"))).await;
    make_empty_chunks(chunks, ["dir", "dir.", "dir0"].map(String::from)).await;
    let step = chunks.delete_some("dir/", None).await.unwrap();
    assert!(step.next.is_some() && step.deleted > 0);
    assert_eq!(step.deleted + step.remaining, count);
    assert_eq!(chunks.delete_prefix("dir/").await.unwrap(), step.remaining);
    assert_eq!(chunks.delete_prefix("dir/").await.unwrap(), 0);
    assert_eq!(
        list(chunks, ListOptions::new()).await,
        ["dir", "dir.", "dir0"]
    );
    assert_eq!(chunks.delete_prefix("").await.unwrap(), 3);
}

macro_rules! against_every_back_end {
    ($($test:ident,)*) => {$(
        mod $test {
            #[tokio::test]
            async fn store() {
                super::$test(&super::Node::start().await.store).await;
            }

            #[tokio::test]
            async fn client() {
                let node = super::Node::start().await;
                super::$test(&node.client().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn cluster() {
                let trial = super::Trial::start("data=2 parity=1 nodes=3 gateways=0", "");
                super::$test(&trial.cluster().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn cluster_gateway() {
                let trial = super::Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
                super::$test(&trial.client("gateway-1").await).await;
            }
        }
    )*};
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
    a_batch_works_from_the_state_before_it,
    a_failed_operation_is_named_and_nothing_changes,
    a_batch_may_reach_its_limits_and_not_pass_them,
    an_upload_commits_with_its_batch_or_not_at_all,
    no_listing_sees_half_of_a_rename,
    a_download_keeps_its_version_through_edits,
    a_delimiter_gathers_keys_into_prefixes_on_pages_of_any_size,
    deleting_a_prefix_takes_its_keys_and_no_others,
}
