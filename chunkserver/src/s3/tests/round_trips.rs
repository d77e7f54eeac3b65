//! How many calls a request makes on its back end, each of which is a round trip in a cluster.

use std::time::Duration;

use futures::FutureExt;

use super::counting::{Counting, PUT};
use super::damage::EXPIRE;
use super::policy_text::statement;
use super::request::iso_time;
use super::rig::Rig;
use crate::s3::model::record::{DAY, now};

async fn assert_read_in_one_lookup(rig: &Rig, counting: &Counting, url: &str, body: &str) {
    let (reply, calls) = counting.during(rig.call(&format!("GET {url}"))).await;
    assert_eq!(reply.ok().body, body, "{url}");
    assert_eq!(calls, ["Download"], "{url}");
    let (reply, calls) = counting.during(rig.call(&format!("HEAD {url}"))).await;
    assert_eq!(reply.ok().header("content-length"), body.len().to_string());
    assert_eq!(calls, ["Describe"], "{url}");
}

#[tokio::test(start_paused = true)]
async fn a_get_or_a_head_makes_one_lookup_behind_any_history() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").body("first").await.ok();
    assert_read_in_one_lookup(&rig, &counting, "/box/a", "first").await;
    rig.set_versioning("Enabled").await;
    assert_read_in_one_lookup(&rig, &counting, "/box/a?versionId=null", "first").await;
    let mut ids = Vec::new();
    for number in 0..8 {
        rig.call("DELETE /box/a").await.ok();
        ids.push(
            rig.call("PUT /box/a")
                .body(number.to_string())
                .await
                .version(),
        );
    }
    for status in ["Enabled", "Suspended"] {
        rig.set_versioning(status).await;
        assert_read_in_one_lookup(&rig, &counting, "/box/a", "7").await;
        for (number, id) in ids.iter().enumerate() {
            let url = format!("/box/a?versionId={id}");
            assert_read_in_one_lookup(&rig, &counting, &url, &number.to_string()).await;
        }
    }
    // Only the head says under which id an older `null` version lies.
    let (reply, calls) = counting.during(rig.call("GET /box/a?versionId=null")).await;
    assert_eq!(reply.body, "first");
    assert_eq!(calls, ["Download"; 2]);

    rig.call("DELETE /box/a").await.ok();
    let url = format!("/box/a?versionId={}", ids[0]);
    assert_read_in_one_lookup(&rig, &counting, &url, "0").await;
    let (reply, calls) = counting.during(rig.call("GET /box/a")).await;
    assert_eq!(reply.header("x-amz-version-id"), "null");
    reply.refused("NoSuchKey");
    assert_eq!(calls, ["Download"]);
}

#[tokio::test(start_paused = true)]
async fn a_put_makes_one_lookup_and_one_write() {
    let (rig, counting) = Counting::rig().await;
    let put = async |case: &str, headers: &[(&str, &str)]| {
        let mut request = rig.call("PUT /box/a").body(case.to_owned());
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let (reply, calls) = counting.during(request).await;
        assert_eq!(calls, PUT, "{case}");
        assert_read_in_one_lookup(&rig, &counting, "/box/a", case).await;
        reply.ok()
    };
    put("a new key", &[("if-none-match", "*")]).await;
    put("an overwrite", &[]).await;
    rig.set_versioning("Suspended").await;
    put("suspended", &[]).await;
    rig.enable_lock().await;
    put("the first named version", &[]).await;
    put("behind older versions", &[]).await;
    rig.call("DELETE /box/a").await.ok();
    let id = put("over a delete marker", &[]).await.version();
    rig.call(&format!("DELETE /box/a?versionId={id}"))
        .await
        .ok();
    put("over a marker that has come to the front again", &[]).await;
    let until = iso_time(now() + DAY);
    let lock = [
        ("x-amz-object-lock-mode", "COMPLIANCE"),
        ("x-amz-object-lock-retain-until-date", &until),
    ];
    put("locked", &lock).await;
    rig.set_rule("box", EXPIRE).await;
    rig.call("HEAD /box/a").await.ok();
    let reply = put("with cached rules", &[]).await;
    assert!(reply.headers.contains_key("x-amz-expiration"));
    rig.set_policy(&[statement("Deny", "*", "s3:*", &["/secret/*"])])
        .await;
    rig.call("HEAD /box/a").await.ok();
    put("with a cached policy", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_quota_costs_its_own_puts_one_call_and_other_puts_none() {
    let (rig, counting) = Counting::rig().await;
    let with_sizes = ["Prepare", "bucket_sizes", PUT[1], PUT[2]];
    for (pattern, expected) in [("other*", &PUT[..]), ("box", &with_sizes)] {
        rig.set_quota(pattern, Some(1 << 20)).await;
        rig.call("PUT /box/a").await.ok();
        let (reply, calls) = counting.during(rig.call("PUT /box/a")).await;
        reply.ok();
        assert_eq!(calls, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn no_put_is_refused_by_a_lookup_that_a_failover_has_undone() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").await.ok();
    let with_object = counting.records().await;
    for undone in [with_object, vec![None; 3]] {
        rig.call("DELETE /box/a").await.ok();
        *counting.undone.lock() = Some(undone);
        let put = rig.call("PUT /box/a").header("if-none-match", "*");
        let (reply, calls) = counting.during(put).await;
        reply.ok();
        assert_eq!(calls, ["Prepare", "Describe", "start_put", "try_finish"]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_put_is_admitted_by_settings_that_a_failover_has_undone() {
    let (rig, counting) = Counting::rig().await;
    rig.enable_lock().await;
    let with_lock = counting.records().await;
    rig.call("DELETE /box").await.ok();
    rig.call("PUT /box").await.ok();
    *counting.undone.lock() = Some(with_lock);
    let put = rig
        .call("PUT /box/a")
        .header("x-amz-object-lock-legal-hold", "ON");
    put.await.refused("InvalidRequest");
    rig.call("GET /box/a").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn a_policy_costs_a_lookup_only_where_a_request_depends_on_its_allow() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").await.ok();
    rig.publish(&[statement("Allow", "*", "s3:GetObject", &["/*"])])
        .await;
    rig.call("HEAD /box/a").await.ok();
    for (line, key, expected) in [
        ("GET /box/a", None, &["Describe", "Download"][..]),
        ("DELETE /box?policy", None, &[]),
        ("GET /box", Some("read"), &["Describe", "list"]),
        ("DELETE /box/a", Some("write"), &["Describe", "batch"]),
    ] {
        let (_, calls) = counting.during(rig.call(line).send_by(key)).await;
        assert_eq!(calls, expected, "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn keys_cost_a_lookup_a_second_and_strangers_ten_and_an_idle_front_none() {
    let (rig, counting) = Counting::rig().await;
    let key = rig.create_key("team", None).await;
    rig.call("HEAD /box").await.ok();
    let take_count = || std::mem::take(&mut *counting.key_calls.lock());
    let pause = || tokio::time::sleep(Duration::from_millis(20));
    take_count();
    for _ in 0..150 {
        pause().await;
        rig.call("HEAD /box").with_key(&key).await.ok();
    }
    assert_eq!(take_count(), 3);

    for number in 0..150 {
        pause().await;
        let stranger = || rig.call("HEAD /box").by(format!("guess{number}").leak());
        // This one leaves as soon as it has to wait.
        stranger().into_future().now_or_never();
        stranger().await.key_refused("unknown");
    }
    assert_eq!(take_count(), 30);

    let idle = tokio::time::timeout(Duration::from_secs(60), rig.front.keep_up());
    idle.await.unwrap_err();
    assert_eq!(take_count(), 0);
}
