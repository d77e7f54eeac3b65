//! Multipart uploads.

use futures::future::try_join_all;

use super::rig::{MIB, Rig, completion, pattern};
use crate::device::sim::SimSpec;
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::parts::PartDigests;
use crate::s3::model::record::holding;
use crate::{Batch, Compose, Condition};

#[tokio::test(start_paused = true)]
async fn an_upload_survives_a_restart_and_is_completed_and_copied_without_moving_data() {
    let rig = Rig::new().await;
    let parts = [pattern(1, 5 * MIB), pattern(2, 6 * MIB), pattern(3, 100)];
    let (url, xml) = rig.upload("/box/a", &parts).await;
    let rig = rig.restart().await;
    assert_eq!(
        rig.call(&format!("GET {url}")).await.all("Size"),
        ["5242880", "6291456", "100"]
    );
    let before = rig.written_bytes();
    for _ in 0..2 {
        rig.call(&format!("POST {url}"))
            .body(xml.clone())
            .await
            .ok();
    }
    rig.call("PUT /box/b")
        .header("x-amz-copy-source", "box/a")
        .await
        .ok();
    let (url, _) = rig.upload("/box/c", &[]).await;
    let copy = rig
        .call(&format!("PUT {url}&partNumber=7"))
        .header("x-amz-copy-source", "box/a");
    let etag = copy
        .header("x-amz-copy-source-range", "bytes=10-11534400")
        .await
        .ok()
        .all("ETag")
        .remove(0);
    rig.call(&format!("POST {url}"))
        .body(completion(&[(7, etag)]))
        .await
        .ok();
    assert!(rig.written_bytes() - before < MIB as u64);

    rig.call("DELETE /box/a").await.ok();
    assert!(rig.call("GET /box/b").await.body == parts.concat());
    assert!(rig.call("GET /box/b?partNumber=2").await.body == parts[1]);
    assert!(rig.call("GET /box/c").await.body == parts.concat()[10..=11_534_400]);
}

/// The parts are runs of zeros, which count in full and take no memory.
#[tokio::test(start_paused = true)]
async fn an_object_may_have_ten_thousand_parts_and_more_than_five_tebibytes() {
    let rig = Rig::on(SimSpec::new(8192, 256 << 20)).await;
    let (url, _) = rig.upload("/box/a", &[]).await;
    let name = ObjectName::new("box", "a").unwrap();
    let id = url.split_once('=').unwrap().1;
    let size = (5u64 << 40) / 9999;
    let digests = PartDigests {
        etag: "0".repeat(32),
        ..PartDigests::default()
    };
    let add = |batch: Batch, &number: &u32| {
        batch.compose(
            name.part(id, number),
            holding(Compose::new().length(size), &digests),
        )
    };
    let numbers = Vec::from_iter(1..10_000);
    try_join_all(
        numbers
            .chunks(100)
            .map(|numbers| rig.backend.batch(numbers.iter().fold(Batch::new(), add))),
    )
    .await
    .unwrap();
    rig.call(&format!("PUT {url}&partNumber=10001"))
        .await
        .refused("InvalidArgument");

    let rest = ((5 << 40) + 1 - 9999 * size) as usize;
    let last = rig.call(&format!("PUT {url}&partNumber=10000"));
    let last = last.body(pattern(1, rest)).await.header("etag");
    let listed = numbers.iter().map(|&number| (number, digests.etag.clone()));
    let listed = Vec::from_iter(listed.chain([(10_000, last)]));
    let complete = rig.call(&format!("POST {url}"));
    complete.body(completion(&listed)).await.ok();
    rig.call("PUT /box/b")
        .header("x-amz-copy-source", "box/a")
        .await
        .ok();
    rig.call("DELETE /box/a").await.ok();
    let rig = rig.restart().await;
    let head = rig.call("HEAD /box/b").await;
    assert_eq!(
        head.header("content-length"),
        ((5u64 << 40) + 1).to_string()
    );
    assert!(head.header("etag").ends_with("-10000\""));
    let end = rig
        .call("GET /box/b")
        .header("range", format!("bytes=-{}", rest + 3))
        .await;
    assert!(end.body == [&[0; 3], &pattern(1, rest)[..]].concat());
    rig.call("DELETE /box/b").await.ok();
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_part_that_races_the_completion_never_changes_the_object() {
    let rig = Rig::new().await;
    let mut outcomes = [0, 0];
    for delay in (0..60).map(|turns| turns - 5) {
        let (url, xml) = rig.upload("/box/a", &["listed".into()]).await;
        let after = async |turns: i32, line: String, body: String| {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            rig.call(&line).body(body).await
        };
        let (completed, part) = tokio::join!(
            after(-delay, format!("POST {url}"), xml),
            after(delay, format!("PUT {url}&partNumber=1"), "late".into())
        );
        outcomes[usize::from(completed.status == 200)] += 1;
        if completed.status == 200 {
            part.refused("NoSuchUpload");
            assert_eq!(rig.call("GET /box/a").await.body, "listed");
            rig.call("DELETE /box/a").await.ok();
        } else {
            completed.refused("InvalidPart");
            part.ok();
            rig.call(&format!("DELETE {url}")).await.ok();
        }
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_completion_never_lists_parts_that_another_has_left_out() {
    let digests = PartDigests {
        etag: "0".repeat(32),
        ..PartDigests::default()
    };
    let mut outcomes = [0, 0];
    for delay in 0..40 {
        let rig =
            Rig::on(SimSpec::new(64, 64 << 20).timing(crate::device::sim::Timing::Epmr)).await;
        let (url, _) = rig.upload("/box/a", &[]).await;
        let name = ObjectName::new("box", "a").unwrap();
        let id = url.split_once('=').unwrap().1;
        let add = |batch: Batch, number| {
            batch.compose(
                name.part(id, number),
                holding(Compose::new().length(5 << 20), &digests),
            )
        };
        rig.backend
            .batch((1..=100).fold(Batch::new(), add))
            .await
            .unwrap();
        let complete = async |delay: u64, count| {
            tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
            let listed = Vec::from_iter((1..=count).map(|number| (number, digests.etag.clone())));
            rig.call(&format!("POST {url}"))
                .body(completion(&listed))
                .await
                .status
                == 200
        };
        let (has_one, has_all) = tokio::join!(complete(20, 1), complete(4 * delay, 100));
        assert_ne!(has_one, has_all);
        outcomes[usize::from(has_all)] += 1;
        assert_eq!(
            rig.chunks(name.parts(id)).await.len(),
            if has_all { 100 } else { 1 }
        );
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_an_object_that_has_lost_a_part_says_so() {
    let rig = Rig::new().await;
    rig.put_parts("/box/a", &[pattern(1, 100)]).await;
    let part = rig.chunks(Kind::Part.prefix()).await.remove(0);
    let delete = Batch::new().delete(part.key, Condition::Always);
    rig.backend.batch(delete).await.unwrap();
    let copy = rig
        .call("PUT /box/b")
        .header("x-amz-copy-source", "box/a")
        .await;
    let text = String::from_utf8_lossy(&copy.body);
    assert!(text.contains("a part of the source is lost"), "{text}");
}
