//! A pool that is full, short of drives or crowded.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::bodies::streamed;
use super::damage::{ABORT, EXPIRE, EXPIRE_OLD, legal_hold};
use super::policy_text::{FULL_BLOCK, policy, statement};
use super::rig::{MIB, Rig, pattern};
use crate::device::sim::SimSpec;
use crate::s3::model::expiry::{count_due, expire_all};
use crate::s3::model::garbage::collect_all;
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::{DAY, now};
use crate::{Chunks, Compose, ErrorKind, Health, PutOptions, StoreOptions};

const GIB: u64 = 1 << 30;

/// A small pool whose index is in memory, and one whose index is on the drives.
async fn limited_rigs() -> [Rig; 2] {
    let small = async || Rig::on(SimSpec::new(24, 1 << 20)).await;
    let paged = small().await;
    paged.store.close().await.unwrap();
    let options = StoreOptions::new().index_limit(64 << 10);
    let paged = Rig::open_with(paged.rack, options).await;
    for number in 0..40 {
        let key = format!("{number:0900}");
        paged.store.compose(&key, Compose::new()).await.unwrap();
    }
    assert!(paged.store.status().await.unwrap().index_drive_bytes > 0);
    [small().await, paged]
}

/// Fills the pool with runs of zeros, and then its margin with delete markers.
async fn fill(rig: &Rig) {
    let mut length = GIB;
    for number in 0.. {
        let zeros = Compose::new().length(length);
        match rig.store.compose(&format!("{number:01000}"), zeros).await {
            Ok(_) => {}
            Err(_) if length > 1 => length /= 2,
            Err(_) => break,
        }
    }
    for key in [&*"m".repeat(1000), "m"] {
        while rig.call(&format!("DELETE /box/{key}")).await.status != 507 {}
    }
}

async fn count(rig: &Rig, query: &str) -> usize {
    let reply = rig.call(&format!("GET /box?{query}")).await.ok();
    reply.all("Key").len()
}

#[tokio::test(start_paused = true)]
async fn a_lifecycle_pass_in_a_full_pool_frees_first_and_then_adds_its_markers() {
    for rig in limited_rigs().await {
        rig.set_versioning("Enabled").await;
        for number in 0..5 {
            rig.call(&format!("PUT /box/a{number}")).await.ok();
        }
        for _ in 0..100 {
            rig.call("PUT /box/z").body(pattern(1, 4096)).await.ok();
        }
        rig.set_rule("box", &format!("{EXPIRE}{EXPIRE_OLD}")).await;
        fill(&rig).await;
        let outcome = expire_all(&*rig.backend, now() + 3 * DAY).await;
        assert!(count(&rig, "versions&prefix=z").await <= 2);
        assert_eq!(count(&rig, "").await, 0);
        outcome.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_full_pool_an_object_without_its_marker_goes_when_it_would_have_with_one() {
    for rig in limited_rigs().await {
        rig.set_versioning("Enabled").await;
        let create = rig.call("PUT /old");
        let create = create.header("x-amz-bucket-object-lock-enabled", "true");
        create.await.ok();
        for number in 0..20 {
            rig.call(&format!("PUT /old/a{number}")).await.ok();
        }
        let hold = rig.call("PUT /old/a0?legal-hold").body(legal_hold("ON"));
        hold.await.ok();
        rig.set_rule("old", &format!("{EXPIRE}{EXPIRE_OLD}")).await;
        fill(&rig).await;
        let versions = async || {
            rig.call("GET /old?versions")
                .await
                .ok()
                .all("Key")
                .join(" ")
        };
        let marked = now() + 2 * DAY;
        let gone = now() + 4 * DAY;
        let all = versions().await;
        expire_all(&*rig.backend, marked).await.unwrap_err();
        assert_eq!(versions().await, all);
        let due = count_due(&*rig.backend, marked, gone, &|_| false).await;
        assert_eq!(due.unwrap(), 19);
        expire_all(&*rig.backend, gone).await.unwrap();
        assert_eq!(versions().await, "a0 a0");
    }
}

/// A bucket with object lock, and the calls on it that free space or lift a hold.
async fn freeing_calls(rig: &Rig) -> Vec<(String, String)> {
    rig.enable_lock().await;
    let mut urls = Vec::new();
    for _ in 0..3 {
        rig.put_parts("/box/a", &["part".into()]).await;
        let id = rig.call("HEAD /box/a").await.version();
        urls.push(format!("/box/a?versionId={id}"));
    }
    let hold = format!("PUT {}&legal-hold", urls[0]);
    rig.call(&hold).body(legal_hold("ON")).await.ok();
    let (upload, _) = rig.upload("/box/b", &["part".into()]).await;
    rig.call("PUT /other").await.ok();
    rig.upload("/other/b", &["part".into()]).await;
    rig.set_rule("other", EXPIRE).await;
    let mut calls = vec![(hold, legal_hold("OFF"))];
    // Strangers may be what fills the pool.
    rig.publish(&[statement("Allow", "*", "s3:PutObject", &["/*"])])
        .await;
    let denial = policy(&[statement("Deny", "append", "s3:PutObject", &["/*"])]);
    calls.push(("PUT /box?publicAccessBlock".into(), FULL_BLOCK.into()));
    calls.push(("PUT /box?policy".into(), denial));
    calls.push(("DELETE /box?policy".into(), "".into()));
    urls.swap(1, 2);
    urls.extend([upload, "/other?lifecycle".into(), "/other".into()]);
    calls.extend(urls.iter().map(|url| (format!("DELETE {url}"), "".into())));
    calls
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_takes_a_rule_and_whatever_else_frees_space_or_lifts_a_hold() {
    for rig in limited_rigs().await {
        let calls = freeing_calls(&rig).await;
        fill(&rig).await;
        rig.set_rule("box", &format!("{EXPIRE_OLD}{ABORT}")).await;
        for (line, body) in calls {
            rig.call(&line).body(body).await.ok();
        }
        assert_eq!(rig.chunks(Kind::Part.prefix()).await, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_takes_no_puts_still_deletes_aborts_and_lifts_holds() {
    let rig = Rig::new().await;
    let calls = freeing_calls(&rig).await;
    rig.call("PUT /plain").await.ok();
    rig.put_parts("/plain/a", &["part".into()]).await;
    rig.call("PUT /box/c").body("kept").await.ok();
    let rack = rig.rack.clone();
    let away = ["0", "5"].map(|name| rack.drive(name));
    away.iter().for_each(|drive| drive.vanish());
    let rig = rig.restart().await;
    assert_eq!(rig.store.status().await.unwrap().health, Health::ReadOnly);
    rig.call("PUT /box/d").await.refused("ServiceUnavailable");
    rig.call("DELETE /plain/a").await.ok();
    rig.call("DELETE /box/c").await.ok();
    for (line, body) in calls {
        rig.call(&line).body(body).await.ok();
    }
    assert_eq!(rig.chunks(Kind::Part.prefix()).await, []);

    away.iter().for_each(|drive| drive.reappear());
    let rig = rig.restart().await;
    assert_eq!(count(&rig, "").await, 0);
    assert_eq!(count(&rig, "versions").await, 2);
    rig.clear().await;
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_lifecycle_pass_goes_on_past_records_that_it_cannot_read() {
    let rig = Rig::new().await;
    rig.call("PUT /box/z").await.ok();
    rig.upload("/box/z", &[]).await;
    rig.set_rule("box", &format!("{EXPIRE}{ABORT}")).await;
    let name = ObjectName::new("box", "a").unwrap();
    let upload = name.with_id(Kind::Upload, &"0".repeat(24));
    for key in [Kind::Bucket.prefix() + "bad", name.current(), upload] {
        let unreadable = Compose::new().length(1);
        rig.backend.compose(&key, unreadable).await.unwrap();
    }
    let outcome = expire_all(&*rig.backend, now() + 3 * DAY).await;
    assert!(outcome.unwrap_err().to_string().contains("s3://bad"));
    assert_eq!(count(&rig, "prefix=z").await, 0);
    assert_eq!(count(&rig, "uploads&prefix=z").await, 0);
}

#[tokio::test(start_paused = true)]
async fn only_the_bytes_that_have_arrived_hold_space() {
    let rig = Rig::on(SimSpec::new(28, 64 << 20)).await;
    let used = async || rig.store.status().await.unwrap().used_bytes;
    let declaring = |path| {
        let byte = stream::iter([io::Result::Ok(Bytes::from("x"))]);
        (rig.call(path).header("content-length", 5 * GIB))
            .header("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
            .sending(streamed(byte.chain(stream::pending())))
    };
    let others = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(used().await < MIB as u64);
        let hinted = PutOptions::new().length_hint(5 * GIB);
        let mut upload = rig.store.put_stream("a", hinted.clone()).await.unwrap();
        upload.write(pattern(1, 8 * MIB)).await.unwrap();
        assert_eq!(used().await / MIB as u64, 8);

        let zeros = Compose::new().length(3 * GIB);
        rig.store.compose("zeros", zeros).await.unwrap();
        let refused = rig.store.put_stream("b", hinted).await;
        assert_eq!(refused.err().unwrap().kind(), ErrorKind::PoolFull);
        declaring("PUT /box/b").await.refused("InsufficientStorage");
    };
    tokio::select! {
        reply = declaring("PUT /box/a").into_future() => panic!("{reply:?}"),
        () = others => {}
    }
}

fn flushes(rig: &Rig) -> u64 {
    rig.rack.drive("0").counters().flushes
}

/// The ids of `count` versions of one key, oldest first. Each tenth has parts.
async fn put_versions(rig: &Rig, key: &str, count: usize) -> Vec<String> {
    rig.enable_lock().await;
    let mut ids = Vec::new();
    for number in 0..count {
        let path = format!("/box/{key}");
        let (line, body) = if number % 10 == 0 {
            let (url, xml) = rig.upload(&path, &["part".into()]).await;
            (format!("POST {url}"), xml)
        } else {
            (format!("PUT {path}"), number.to_string())
        };
        ids.push(rig.call(&line).body(body).await.version());
    }
    ids
}

fn deletion(key: &str, ids: &[String]) -> String {
    let object = |id| format!("<Object><Key>{key}</Key><VersionId>{id}</VersionId></Object>");
    format!(
        "<Delete>{}</Delete>",
        String::from_iter(ids.iter().map(object))
    )
}

#[tokio::test(start_paused = true)]
async fn many_versions_of_one_key_are_deleted_and_expired_in_a_few_commits() {
    let rig = Rig::new().await;
    let ids = put_versions(&rig, "a", 1300).await;
    let hold = format!("PUT /box/a?versionId={}&legal-hold", ids[301]);
    rig.call(&hold).body(legal_hold("ON")).await.ok();

    let before = flushes(&rig);
    let delete = rig.call("POST /box?delete");
    let reply = delete.body(deletion("a", &ids[300..])).await;
    assert!(flushes(&rig) - before <= 30, "{}", flushes(&rig) - before);
    assert_eq!(reply.all("Code"), ["AccessDenied"]);
    assert_eq!(reply.all("Deleted").len(), 999);
    assert_eq!(rig.call("GET /box/a").await.body, "301");
    assert_eq!(count(&rig, "versions").await, 301);

    rig.set_rule("box", EXPIRE_OLD).await;
    let before = flushes(&rig);
    expire_all(&*rig.backend, now() + 3 * DAY).await.unwrap();
    assert!(flushes(&rig) - before <= 10, "{}", flushes(&rig) - before);
    assert_eq!(count(&rig, "versions").await, 1);
    collect_all(&*rig.backend).await.unwrap();
    assert_eq!(rig.chunks(String::new()).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn versions_with_long_keys_are_deleted_together_in_a_pool_of_small_zones() {
    let rig = Rig::on(SimSpec::new(600, 64 << 10)).await;
    let key = "k".repeat(1024);
    let mut ids = put_versions(&rig, &key, 400).await;
    ids.extend([ids[0].clone(), ids[399].clone(), "null".into()]);
    let delete = rig.call("POST /box?delete").body(deletion(&key, &ids));
    assert_eq!(delete.await.ok().all("Deleted").len(), 403);
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn the_parts_of_a_key_with_many_versions_are_left_to_the_background() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    for _ in 0..300 {
        rig.call("PUT /box/a").await.ok();
    }
    let (url, _) = rig.upload("/box/a", &["part".into()]).await;
    rig.call(&format!("DELETE {url}")).await.ok();
    assert_eq!(rig.chunks(Kind::Part.prefix()).await.len(), 1);
    collect_all(&*rig.backend).await.unwrap();
    assert_eq!(rig.chunks(Kind::Part.prefix()).await, []);
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_takes_a_revocation_and_a_new_key() {
    for rig in limited_rigs().await {
        rig.set_versioning("Enabled").await;
        let thief = rig.create_key("thief", None).await;
        fill(&rig).await;
        rig.revoke(&thief.info.access_key).await;
        rig.revoke("write").await;
        let cleaner = rig.create_key("cleaner", None).await;
        let rig = rig.restart().await;
        let list = || rig.call("GET /box");
        list().with_key(&thief).await.key_refused("revoked");
        list().by("write").await.key_refused("revoked");
        list().with_key(&cleaner).await.ok();
    }
}
