//! The calls that the S3 front makes beside those of `Chunks`.

use std::time::Duration;

use bytes::Bytes;
use chunkserver::testing::{Found, HasPrivateKeys, Purpose};
use chunkserver::{Batch, Compose, Condition, ErrorKind, ListOptions, PutOptions};
use futures::TryStreamExt;
use integration_tests::trial::until;

use super::{ALWAYS, assert_holds, list, put};

const A: &str = "\u{1}a";
const B: &str = "\u{1}b\n";

async fn private_keys_and_public_keys_do_not_meet(chunks: &dyn HasPrivateKeys) {
    let private = &*chunks.private_keys();
    put(private, B, "private").await;
    put(chunks, "b", "public").await;
    assert_eq!(list(private, ListOptions::new()).await, [B]);
    assert_eq!(list(chunks, ListOptions::new()).await, ["b"]);
    assert!(
        list(chunks, ListOptions::new().prefix("\u{1}"))
            .await
            .is_empty()
    );
    let refusals = [
        chunks.stat(B).await.err(),
        private.stat("b").await.err(),
        private.look_up(&[A, "b"], Purpose::Describe).await.err(),
    ];
    assert_eq!(
        refusals.map(|error| error.unwrap().kind()),
        [ErrorKind::InvalidArgument; 3]
    );
    assert_eq!(chunks.delete_prefix("").await.unwrap(), 1);
    chunks.batch(Batch::new().check_empty("")).await.unwrap();
    assert_holds(private, B, b"private").await;
}

async fn reads_of_several_keys_keep_their_order_and_never_see_half_a_batch(
    chunks: &dyn HasPrivateKeys,
) {
    let private = &*chunks.private_keys();
    let chunk = put(private, A, "bytes").await;
    for purpose in [Purpose::Describe, Purpose::Download, Purpose::Prepare] {
        let found = private.look_up(&[B, A, A], purpose).await.unwrap().chunks;
        let found = Vec::from_iter(found.into_iter().map(|found| Some(found?.info)));
        assert_eq!(found, [None, Some(chunk.clone()), Some(chunk.clone())]);
    }
    let renames = async {
        for (from, to) in [(A, B), (B, A)].into_iter().cycle().take(20) {
            private.rename(from.into(), to, ALWAYS).await.unwrap();
        }
    };
    let lookups = async {
        loop {
            let found = private.look_up(&[A, B], Purpose::Describe).await.unwrap();
            assert_eq!(found.chunks.iter().flatten().count(), 1);
            let listings = [A, B].map(|key| ListOptions::new().prefix(key));
            let pages = private.list_together(&listings).await.unwrap();
            assert_eq!(pages[0].chunks.len() + pages[1].chunks.len(), 1);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::select! {
        () = renames => {}
        () = lookups => {}
    }
}

async fn a_chunk_that_was_looked_up_gives_its_own_bytes_or_none(chunks: &dyn HasPrivateKeys) {
    let private = &*chunks.private_keys();
    let read = async |found: &Found, range| {
        let pieces: Vec<Bytes> = found.download(private, range).await?.try_collect().await?;
        Ok::<_, chunkserver::Error>(pieces.concat())
    };
    // It lies in more blobs than a lookup locates.
    let mut bytes = Vec::new();
    for number in 0..20 {
        let piece = Bytes::from(vec![number; 3]);
        private
            .append(A, bytes.len() as u64, piece.clone(), PutOptions::new())
            .await
            .unwrap();
        bytes.extend(piece);
    }
    for purpose in [Purpose::Download, Purpose::Describe] {
        let found = private
            .look_up(&[A], purpose)
            .await
            .unwrap()
            .chunks
            .remove(0)
            .unwrap();
        assert_eq!(read(&found, 2..59).await.unwrap(), bytes[2..59]);
        assert_eq!(
            read(&found, 61..62).await.unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
    }
    let found = private
        .look_up(&[A], Purpose::Download)
        .await
        .unwrap()
        .chunks
        .remove(0)
        .unwrap();
    put(private, A, vec![99; 60]).await;
    match read(&found, 0..60).await {
        Ok(old) => assert_eq!(old, bytes),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConditionFailed),
    }
}

async fn a_put_that_loses_a_race_keeps_its_bytes_for_another_try(chunks: &dyn HasPrivateKeys) {
    let private = &*chunks.private_keys();
    let basis = private.look_up(&[A], Purpose::Prepare).await.unwrap().basis;
    let mut upload = private.start_put(A, 4).await.unwrap();
    upload.write("mine".into()).await.unwrap();
    let winner = put(private, A, "theirs").await;
    let attempt = |condition, source| {
        let batch = Batch::new()
            .compose(B, Compose::new().source(source))
            .based_on(basis);
        PutOptions::new().condition(condition).batch(batch)
    };
    let replaces_winner = Condition::IfVersion(winner.version);
    for (options, kind) in [
        (attempt(Condition::IfAbsent, A), ErrorKind::ConditionFailed),
        (attempt(replaces_winner, B), ErrorKind::NotFound),
    ] {
        assert_eq!(upload.try_finish(options).await.unwrap_err().kind(), kind);
    }
    upload
        .try_finish(attempt(replaces_winner, A))
        .await
        .unwrap();
    assert_holds(private, A, b"mine").await;
    assert_holds(private, B, b"theirs").await;
}

async fn a_name_is_held_until_its_last_hold_ends(chunks: &dyn HasPrivateKeys) {
    let private = &*chunks.private_keys();
    let is_held = async |name| private.is_held(name).await.unwrap();
    let first = private.hold("parts").await.unwrap();
    let second = private.hold("parts").await.unwrap();
    let other = private.hold("other").await.unwrap();
    assert!(is_held("parts").await && !is_held("part").await);
    drop((first, other));
    until("the other hold has ended", async || !is_held("other").await).await;
    assert!(is_held("parts").await);
    drop(second);
    until("the last hold has ended", async || !is_held("parts").await).await;
}

async fn the_clock_runs_on_from_where_it_was_set(chunks: &dyn HasPrivateKeys) {
    let private = chunks.private_keys();
    assert!(private.clocks().agree());
    let time = private.clocks().host + Duration::from_secs(30 * 24 * 3600);
    private.set_clock(time).await.unwrap();
    until("it has run on", async || {
        private.clocks().store > time + Duration::from_millis(600)
    })
    .await;
    let clocks = private.clocks();
    assert!(!clocks.agree() && clocks.store < time + Duration::from_secs(3600));
}

against_every_back_end! {
    without_grpc:
    private_keys_and_public_keys_do_not_meet,
    reads_of_several_keys_keep_their_order_and_never_see_half_a_batch,
    a_chunk_that_was_looked_up_gives_its_own_bytes_or_none,
    a_put_that_loses_a_race_keeps_its_bytes_for_another_try,
    a_name_is_held_until_its_last_hold_ends,
    the_clock_runs_on_from_where_it_was_set,
}
