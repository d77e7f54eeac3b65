//! Changes that take effect all at once or not at all, and what readers see meanwhile.

use chunkserver::limits::{BATCH_OPERATIONS_MAX, BATCH_PARTS_MAX};
use chunkserver::{
    Batch, Chunks, Compose, Condition, ErrorKind, GetOptions, ListOptions, PutOptions, Source,
};
use futures::{StreamExt, TryStreamExt};

use super::{ALWAYS, assert_holds, list, make_empty_chunks, put};
use crate::harness::{MIB, kind, noise};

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

against_every_back_end! {
    a_batch_works_from_the_state_before_it,
    a_failed_operation_is_named_and_nothing_changes,
    a_batch_may_reach_its_limits_and_not_pass_them,
    an_upload_commits_with_its_batch_or_not_at_all,
    no_listing_sees_half_of_a_rename,
    a_download_keeps_its_version_through_edits,
}
