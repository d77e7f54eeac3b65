//! What a quota refuses, and what it must not.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join_all;
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use s3s::Body;

use super::counting::Counting;
use super::damage::legal_hold;
use super::encrypting::Owner;
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern, resources, salvaged};
use crate::offline::Salvage;
use crate::s3::model::bucket::{Settings, chunk_key};
use crate::s3::model::quota::head_key;
use crate::s3::model::record::{DAY, holding, now};
use crate::s3::{Front, set_quota, usage};
use crate::{Batch, Compose, ErrorKind};

const FULL: &str = "QuotaExceeded";
const TAGS: &str = "<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>";

impl Rig {
    /// Gives the bucket `box` a quota with so much room.
    async fn leave_room(&self, bytes: u64) {
        let usage = self.usage().await;
        let used = usage.bytes + usage.record_bytes;
        self.set_quota("box", Some(used + bytes)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn all_buckets_of_a_pattern_share_its_quota_and_the_tightest_quota_decides() {
    let rig = Rig::new().await;
    let put = async |path: &str| {
        rig.call(&format!("PUT {path}"))
            .body(pattern(1, 40_000))
            .await
    };
    rig.set_quota("bo*", Some(100_000)).await;
    rig.set_quota("*", Some(150_000)).await;
    put("/box/a").await.ok();
    put("/box/b").await.ok();
    let refusal = put("/box/c").await;
    assert_eq!(refusal.status, 403);
    assert!(refusal.all("Message")[0].contains("quota of 100000 bytes"));
    refusal.refused(FULL);
    for bucket in ["/bolt", "/other"] {
        rig.call(&format!("PUT {bucket}")).await.ok();
    }
    put("/bolt/a").await.refused(FULL);
    assert_eq!(rig.usage().await.quota_pattern.unwrap(), "bo*");
    put("/other/a").await.ok();
    put("/other/b").await.refused(FULL);
    rig.set_quota("bo*", None).await;
    assert_eq!(rig.usage().await.quota_bytes, Some(150_000));
    put("/bolt/a").await.refused(FULL);
    rig.set_quota("*", None).await;
    put("/bolt/a").await.ok();
    assert_eq!(rig.chunks(head_key()).await, []);
}

#[tokio::test(start_paused = true)]
async fn every_way_to_add_bytes_is_refused_and_stores_nothing() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let bytes = || pattern(1, 50_000);
    rig.call("PUT /box/a").body(bytes()).await.ok();
    rig.put_parts("/box/parts", &[bytes()]).await;
    let (url, _) = rig.upload("/box/open", &[bytes()]).await;
    rig.leave_room(49_000).await;
    let before = rig.usage().await;
    let part = format!("PUT {url}&partNumber=2");
    for line in ["PUT /box/a", "PUT /box/new", &part] {
        rig.call(line).body(bytes()).await.refused(FULL);
        for source in ["box/a", "box/parts"] {
            let copy = rig.call(line).header("x-amz-copy-source", source);
            copy.header("x-amz-metadata-directive", "REPLACE")
                .await
                .refused(FULL);
        }
    }
    rig.form("up/new", bytes()).send().await.refused(FULL);
    // This copy writes its bytes again.
    let copy = rig.call("PUT /box/new").keyed(Owner::Client(1));
    copy.header("x-amz-copy-source", "box/a")
        .await
        .refused(FULL);
    rig.leave_room(0).await;
    rig.call("PUT /box/empty").await.refused(FULL);
    rig.call("POST /box/more?uploads").await.refused(FULL);
    rig.call("PUT /box/a?tagging")
        .body(TAGS)
        .await
        .refused(FULL);
    let after = rig.usage().await;
    assert_eq!(
        (after.bytes, after.record_bytes),
        (before.bytes, before.record_bytes)
    );
}

#[tokio::test(start_paused = true)]
async fn empty_objects_and_their_versions_fill_a_quota_and_never_pass_it() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.set_quota("box", Some(30_000)).await;
    let mut count = 0;
    while rig.call(&format!("PUT /box/{}", count / 2)).await.status == 200 {
        count += 1;
        assert!(rig.usage().await.quota_used_bytes.unwrap() <= 30_000);
    }
    assert!((10..60).contains(&count), "{count}");
}

#[tokio::test(start_paused = true)]
async fn a_bucket_over_its_quota_still_deletes_completes_and_locks() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let id = rig.call("PUT /box/a").body("bytes").await.version();
    let (finished, xml) = rig.upload("/box/b", &[pattern(1, 9000)]).await;
    let (aborted, _) = rig.upload("/box/c", &[pattern(1, 9000)]).await;
    rig.set_quota("box", Some(0)).await;

    rig.call(&format!("POST {finished}")).body(xml).await.ok();
    rig.call(&format!("DELETE {aborted}")).await.ok();
    let until = iso_time(now() + DAY);
    let retention = format!(
        "<Retention><Mode>COMPLIANCE</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
    );
    rig.call("PUT /box/b?retention").body(retention).await.ok();
    rig.call("PUT /box/b?legal-hold")
        .body(legal_hold("ON"))
        .await
        .ok();
    rig.call("DELETE /box/b?tagging").await.ok();
    for path in ["/box/a", "/box/a", "/box/absent"] {
        rig.call(&format!("DELETE {path}")).await.ok();
    }
    rig.call("GET /box/a").await.refused("NoSuchKey");
    assert_eq!(rig.usage().await.delete_markers, 1);
    rig.call(&format!("DELETE /box/a?versionId={id}"))
        .await
        .ok();
    assert_eq!(rig.usage().await.bytes, 9000);
}

#[tokio::test(start_paused = true)]
async fn what_a_write_replaces_is_taken_off() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body(pattern(1, 50_000)).await.ok();
    let (url, _) = rig.upload("/box/b", &[pattern(1, 50_000)]).await;
    let lines = ["PUT /box/a".to_owned(), format!("PUT {url}&partNumber=1")];
    rig.leave_room(5000).await;
    for line in &lines {
        rig.call(line).body(pattern(2, 50_000)).await.ok();
        rig.call(line).body(pattern(2, 56_000)).await.refused(FULL);
    }
    rig.set_quota("box", Some(0)).await;
    for line in &lines {
        rig.call(line).body(pattern(2, 40_000)).await.ok();
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_quota_takes_tags_that_replace_larger_ones() {
    let rig = Rig::new().await;
    let put = rig.call("PUT /box/a").header("x-amz-tagging", "a=longer");
    put.await.ok();
    rig.set_quota("box", Some(0)).await;
    rig.call("PUT /box/a?tagging").body(TAGS).await.ok();
    let longer = TAGS.replace(">b<", ">longer<");
    let request = rig.call("PUT /box/a?tagging").body(longer);
    request.await.refused(FULL);
}

#[tokio::test(start_paused = true)]
async fn the_tags_of_a_bucket_cannot_pass_its_quota() {
    let rig = Rig::new().await;
    let longer = TAGS.replace(">b<", &format!(">{}<", "b".repeat(200)));
    rig.leave_room(500).await;
    rig.call("PUT /box?tagging").body(TAGS).await.ok();
    let request = rig.call("PUT /box?tagging").body(longer);
    request.await.refused(FULL);
    rig.set_quota("box", Some(0)).await;
    rig.call("PUT /box?tagging").body(TAGS).await.ok();
    rig.call("DELETE /box?tagging").await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_long_upload_is_refused_at_its_end_if_others_have_taken_the_room() {
    let rig = Rig::new().await;
    rig.leave_room(3 * MIB as u64 / 2).await;
    let late = stream::once(async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        Ok::<_, Infallible>(Frame::data(pattern(1, MIB)))
    });
    let slow = rig.call("PUT /box/slow").body(pattern(1, MIB));
    let slow = slow.sending(Body::http_body_unsync(StreamBody::new(late).boxed_unsync()));
    let quick = rig.call("PUT /box/quick").body(pattern(2, MIB));
    let mut replies = join_all([slow.into_future(), quick.into_future()]).await;
    replies.pop().unwrap().ok();
    replies.pop().unwrap().refused(FULL);
    assert_eq!(rig.usage().await.bytes, MIB as u64);
}

#[tokio::test(start_paused = true)]
async fn a_full_quota_takes_a_thousand_buckets_and_no_more() {
    let rig = Rig::new().await;
    rig.set_quota("team-*", Some(0)).await;
    let add = |batch: Batch, number| {
        let settings = holding(Compose::new(), &Settings::default());
        batch.compose(chunk_key(&format!("team-{number}")), settings)
    };
    let batch = (0..999).fold(Batch::new(), add);
    rig.backend.batch(batch).await.unwrap();
    let create = |number| rig.call(&format!("PUT /team-{number}"));
    create(999).await.ok();
    create(1000).await.refused(FULL);
    rig.call("PUT /other").await.ok();
    rig.set_quota("team-*", Some(1 << 30)).await;
    create(1000).await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_change_of_a_quota_holds_at_once_at_every_front() {
    let mut rig = Rig::new().await;
    let mut other = Front::new(rig.backend.clone(), resources()).unwrap();
    for (bytes, code) in [
        (Some(0), FULL),
        (Some(1 << 20), ""),
        (Some(0), FULL),
        (None, ""),
    ] {
        rig.set_quota("box", bytes).await;
        for _ in 0..2 {
            std::mem::swap(&mut rig.front, &mut other);
            rig.call("PUT /box/a").await.refused(code);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn quotas_hold_after_a_recovery_that_has_lost_their_head_and_are_not_salvaged() {
    let rig = Rig::new().await;
    rig.set_quota("b*", Some(0)).await;
    rig.lose(&head_key()).await;
    let (rig, _) = rig.recover().await;
    rig.call("PUT /box/a").await.refused(FULL);
    rig.store.close().await.unwrap();
    let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
    assert!(salvaged(&salvage).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn changes_of_quotas_that_race_all_count_and_a_pattern_must_be_able_to_match() {
    let rig = Rig::new().await;
    let backend = &*rig.backend;
    join_all(["a*", "b*", "c*"].map(|pattern| rig.set_quota(pattern, Some(7)))).await;
    join_all(["a*", "c*"].map(|pattern| rig.set_quota(pattern, None))).await;
    assert_eq!(usage(backend).await.unwrap().quotas.len(), 1);
    rig.call("PUT /box/a").await.refused(FULL);
    assert_eq!(set_quota(backend, "b*", Some(8)).await.unwrap(), Some(7));
    assert_eq!(set_quota(backend, "box", None).await.unwrap(), None);
    for pattern in ["", "Team-*", "a/b*", "[", &"*a".repeat(100)] {
        let error = set_quota(backend, pattern, Some(1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{pattern}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_quota_waits_for_the_count_of_the_buckets_and_later_changes_do_not() {
    let (_rig, cluster) = Counting::rig().await;
    *cluster.is_recounting.lock() = true;
    let error = set_quota(&cluster, "box", Some(9)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("still counting"), "{error}");
    assert!(usage(&cluster).await.unwrap().quotas.is_empty());

    *cluster.is_recounting.lock() = false;
    set_quota(&cluster, "box", Some(9)).await.unwrap();
    *cluster.is_recounting.lock() = true;
    assert_eq!(set_quota(&cluster, "box", Some(99)).await.unwrap(), Some(9));
    assert_eq!(set_quota(&cluster, "box", None).await.unwrap(), Some(99));
}
