//! Listing and deleting keys by their prefix.

use bytes::Bytes;
use chunkserver::{Chunks, ListOptions, PutOptions};

use super::{list, make_empty_chunks};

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

against_every_back_end! {
    a_delimiter_gathers_keys_into_prefixes_on_pages_of_any_size,
    deleting_a_prefix_takes_its_keys_and_no_others,
}
