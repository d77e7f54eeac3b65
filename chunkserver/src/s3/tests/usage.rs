//! What each bucket is said to hold, and what Veeam is told.

use std::time::{Duration, SystemTime};

use super::damage::legal_hold;
use super::policy_text::statement;
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern};
use crate::s3::model::record::{DAY, now};
use crate::s3::{check_usage, set_quota, usage};
use crate::{BucketUsage, StoreOptions};

const SYSTEM: &str = "/box/.system-d26a9498-cb7c-4a87-a44a-8ae204f5ba6c/system.xml";
const CAPACITY: &str = "/box/.system-d26a9498-cb7c-4a87-a44a-8ae204f5ba6c/capacity.xml";

impl Rig {
    /// Of the bucket `box`. It also compares the usage of all buckets with a recount.
    pub async fn usage(&self) -> BucketUsage {
        check_usage(&*self.backend).await.unwrap();
        let buckets = usage(&*self.backend).await.unwrap().buckets;
        let mut buckets = buckets.into_iter();
        buckets.find(|bucket| bucket.name == "box").unwrap()
    }

    pub async fn set_quota(&self, pattern: &str, bytes: Option<u64>) {
        set_quota(&*self.backend, pattern, bytes).await.unwrap();
    }

    /// Objects, versions, delete markers, uploads and bytes.
    async fn figures(&self) -> [u64; 5] {
        let usage = self.usage().await;
        [
            usage.objects,
            usage.versions,
            usage.delete_markers,
            usage.uploads,
            usage.bytes,
        ]
    }
}

#[tokio::test(start_paused = true)]
async fn usage_follows_every_kind_of_change_and_outlasts_a_crash_and_a_recovery() {
    let rig = Rig::new().await;
    assert_eq!(rig.figures().await, [0; 5]);
    rig.call("PUT /box/a").body(pattern(1, 500)).await.ok();
    rig.call("PUT /box/a").body(pattern(1, 100)).await.ok();
    assert_eq!(rig.figures().await, [1, 1, 0, 0, 100]);
    rig.set_versioning("Enabled").await;
    rig.call("PUT /box/a").body(pattern(2, 20)).await.ok();
    rig.call("DELETE /box/a").await.ok();
    assert_eq!(rig.figures().await, [0, 2, 1, 0, 120]);
    let (url, xml) = rig.upload("/box/b", &[pattern(3, 3000)]).await;
    assert_eq!(rig.figures().await, [0, 2, 1, 1, 3120]);
    rig.store.checkpoint().await.unwrap();
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    let copy = rig.call("PUT /box/c").header("x-amz-copy-source", "box/b");
    copy.await.ok();
    assert_eq!(rig.figures().await, [2, 4, 1, 0, 6120]);

    let mut before = rig.usage().await;
    let rig = rig.restart().await;
    assert_eq!(rig.usage().await, before);
    let (rig, _) = rig.recover().await;
    before.record_bytes += 4 * r#","recoveries":1"#.len() as u64;
    assert_eq!(rig.usage().await, before);
    rig.clear().await;
    assert_eq!(rig.figures().await, [0; 5]);
    rig.call("DELETE /box").await.ok();
    let report = rig.backend.bucket_totals().await.unwrap();
    assert_eq!(report.totals, Default::default());
}

#[tokio::test(start_paused = true)]
async fn usage_outlasts_a_restart_of_an_index_that_lies_on_the_drives() {
    let rig = Rig::new().await;
    rig.store.close().await.unwrap();
    let options = || StoreOptions::new().index_limit(16 << 10);
    let rig = Rig::open_with(rig.rack.clone(), options()).await;
    for number in 0..40 {
        rig.call(&format!("PUT /box/{}", number % 30))
            .body("bytes")
            .await
            .ok();
    }
    assert!(rig.store.status().await.unwrap().index_drive_bytes > 0);
    rig.store.close().await.unwrap();
    let report = crate::offline::check(rig.rack.clone()).await.unwrap();
    assert!(!report.has_lost_pages);
    let rig = Rig::open_with(rig.rack.clone(), options()).await;
    assert_eq!(rig.figures().await, [30, 30, 0, 0, 150]);
}

#[tokio::test(start_paused = true)]
async fn locked_bytes_follow_holds_and_retentions() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    rig.call("PUT /box/free").body(pattern(1, 1)).await.ok();
    let put = rig.call("PUT /box/retained").body(pattern(1, 20));
    let put = put.header("x-amz-object-lock-mode", "COMPLIANCE");
    let until = iso_time(now() + 2 * DAY);
    put.header("x-amz-object-lock-retain-until-date", until)
        .await
        .ok();
    rig.put_parts("/box/held", &[pattern(1, 300)]).await;
    for (status, locked_bytes) in [("ON", 320), ("OFF", 20)] {
        let hold = rig
            .call("PUT /box/held?legal-hold")
            .body(legal_hold(status));
        hold.await.ok();
        assert_eq!(rig.usage().await.locked_bytes, locked_bytes);
    }

    rig.store.close().await.unwrap();
    let later = SystemTime::now() + Duration::from_secs(4 * 24 * 3600);
    let options = StoreOptions::new().host_clock(move || later);
    let rig = Rig::open_with(rig.rack.clone(), options).await;
    // A lock ends only when the store's clock agrees.
    assert_eq!(rig.usage().await.locked_bytes, 20);
    rig.backend.set_clock(later).await.unwrap();
    assert_eq!(rig.usage().await.locked_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn veeam_is_told_the_free_space_or_the_quota() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body(pattern(1, MIB)).await.ok();
    let usage = rig.usage().await;
    let used = usage.bytes + usage.record_bytes;
    let free = rig.store.info().await.unwrap().writable_bytes;
    let told = async || {
        let reply = rig.call(&format!("GET {CAPACITY}")).by("append").await.ok();
        ["Capacity", "Available", "Used"].map(|name| reply.all(name)[0].parse::<u64>().unwrap())
    };
    assert_eq!(told().await, [used + free, free, used]);
    rig.set_quota("b*", Some(used + 5)).await;
    assert_eq!(told().await, [used + 5, 5, used]);
    rig.set_quota("b*", Some(5)).await;
    assert_eq!(told().await, [5, 0, used]);
    rig.set_quota("b*", Some(1 << 60)).await;
    let free = rig.store.info().await.unwrap().writable_bytes;
    assert_eq!(told().await, [1 << 60, free, used]);
}

#[tokio::test(start_paused = true)]
async fn veeams_objects_read_like_others_and_give_way_to_stored_ones() {
    let rig = Rig::new().await;
    let get = || rig.call(&format!("GET {SYSTEM}"));
    let whole = get().await.ok();
    assert_eq!(whole.all("ProtocolVersion"), ["\"1.0\""]);
    assert_eq!(whole.all("CapacityInfo"), ["true"]);
    assert_eq!(whole.all("KbBlockSize"), ["4096"]);
    let head = rig.call(&format!("HEAD {SYSTEM}")).await.ok();
    assert_eq!(head.header("content-length"), whole.body.len().to_string());
    let part = get().header("range", "bytes=2-4").await;
    assert_eq!((part.status, &*part.body), (206, &b"xml"[..]));
    let known = get().header("if-none-match", head.header("etag")).await;
    assert_eq!(known.status, 304);
    get().by("outsider").await.refused("AccessDenied");
    let elsewhere = format!("GET {}", SYSTEM.replace("box", "absent"));
    rig.call(&elsewhere).await.refused("NoSuchBucket");
    assert!(rig.call("GET /box").await.ok().all("Key").is_empty());

    let stored = rig
        .call(&format!("PUT {SYSTEM}"))
        .body(whole.body)
        .await
        .ok();
    assert_eq!(stored.header("etag"), head.header("etag"));
    rig.call(&format!("PUT {SYSTEM}")).body("own").await.ok();
    assert_eq!(get().await.body, "own");
}

#[tokio::test(start_paused = true)]
async fn veeams_objects_obey_a_policy_and_are_never_public() {
    let rig = Rig::new().await;
    rig.publish(&[
        statement("Allow", "*", "s3:GetObject", &["/*"]),
        statement("Deny", "read", "s3:GetObject", &["/*"]),
    ])
    .await;
    for method in ["GET", "HEAD"] {
        for (key, status) in [(Some("append"), 200), (Some("read"), 403), (None, 404)] {
            let reply = rig.call(&format!("{method} {CAPACITY}")).send_by(key).await;
            assert_eq!(reply.status, status, "{method} by {key:?}");
        }
    }
}
