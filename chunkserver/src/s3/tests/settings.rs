//! The settings of a bucket, as tools that manage buckets put and get them.

use s3s::dto::{Timestamp, TimestampFormat};

use super::request::Reply;
use super::rig::Rig;
use crate::s3::model::record::{DAY, micros_of, now};

const MINIMUM_SIZE: &str = "x-amz-transition-default-minimum-object-size";

fn rules(rules: &[(&str, &str, i32)]) -> String {
    let rules = rules.iter().map(|(id, filter, days)| {
        format!(
            "<Rule><ID>{id}</ID><Status>Enabled</Status><Filter>{filter}</Filter>\
            <Expiration><Days>{days}</Days></Expiration></Rule>"
        )
    });
    let rules = String::from_iter(rules);
    format!("<LifecycleConfiguration>{rules}</LifecycleConfiguration>")
}

/// The rule that a reply names, and how many whole days are left.
fn expiration(reply: Reply) -> Option<(String, i64)> {
    let header = reply.ok().headers.remove("x-amz-expiration")?;
    let pieces = Vec::from_iter(header.to_str().unwrap().split('"'));
    let ["expiry-date=", date, ", rule-id=", id, ""] = pieces[..] else {
        panic!("{header:?}");
    };
    let date = micros_of(Timestamp::parse(TimestampFormat::HttpDate, date).unwrap());
    assert_eq!(date % DAY, 0);
    Some((id.into(), (date - now()) / DAY))
}

#[tokio::test(start_paused = true)]
async fn the_settings_of_a_new_bucket_are_answered_as_s3_does() {
    let rig = Rig::new().await;
    for (setting, code) in [
        ("policy", "NoSuchBucketPolicy"),
        ("policyStatus", ""),
        ("cors", "NoSuchCORSConfiguration"),
        ("website", "NoSuchWebsiteConfiguration"),
        (
            "encryption",
            "ServerSideEncryptionConfigurationNotFoundError",
        ),
        ("replication", "ReplicationConfigurationNotFoundError"),
        ("ownershipControls", ""),
        ("publicAccessBlock", ""),
        ("analytics&id=1", "NoSuchConfiguration"),
        ("intelligent-tiering&id=1", "NoSuchConfiguration"),
        ("inventory&id=1", "NoSuchConfiguration"),
        ("metrics&id=1", "NoSuchConfiguration"),
        ("accelerate", ""),
        ("logging", ""),
        ("notification", ""),
        ("requestPayment", ""),
        ("analytics", ""),
        ("intelligent-tiering", ""),
        ("inventory", ""),
        ("metrics", ""),
    ] {
        let reply = rig.call(&format!("GET /box?{setting}")).by("read").await;
        assert_eq!(reply.code(), code, "{setting}");
        assert_eq!(reply.status, if code.is_empty() { 200 } else { 404 });
        let absent = rig.call(&format!("GET /absent?{setting}"));
        absent.await.refused("NoSuchBucket");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_keeps_the_tags_that_it_was_created_with() {
    let rig = Rig::new().await;
    let xml = "<CreateBucketConfiguration><Tags><Tag><Key>team</Key><Value>a</Value></Tag></Tags>\
        </CreateBucketConfiguration>";
    rig.call("PUT /new").body(xml).await.ok();
    let tags = rig.call("GET /new?tagging").await.ok();
    assert_eq!([tags.all("Key"), tags.all("Value")], [["team"], ["a"]]);
    let again = rig.call("PUT /box").body(xml);
    again.await.refused("BucketAlreadyOwnedByYou");
}

#[tokio::test(start_paused = true)]
async fn lifecycle_rules_keep_their_minimum_size_for_transitions() {
    let rig = Rig::new().await;
    let put = || rig.call("PUT /box?lifecycle").body(rules(&[("a", "", 1)]));
    for (request, expected) in [
        (
            put().header(MINIMUM_SIZE, "varies_by_storage_class"),
            "varies_by_storage_class",
        ),
        (put(), "all_storage_classes_128K"),
    ] {
        assert_eq!(request.await.ok().header(MINIMUM_SIZE), expected);
        let got = rig.call("GET /box?lifecycle").await;
        assert_eq!(got.header(MINIMUM_SIZE), expected);
    }
    let wrong = put().header(MINIMUM_SIZE, "small");
    wrong.await.refused("InvalidArgument");
}

#[tokio::test(start_paused = true)]
async fn replies_say_when_a_rule_will_expire_the_object() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let xml = rules(&[
        ("logs", "<Prefix>logs/</Prefix>", 30),
        (
            "large \"ones\"",
            "<ObjectSizeGreaterThan>4</ObjectSizeGreaterThan>",
            7,
        ),
    ]);
    rig.call("PUT /box?lifecycle").body(xml).await.ok();
    let old = rig.call("PUT /box/logs/a").await.version();
    let (url, xml) = rig.upload("/box/logs/c", &["part".into()]).await;
    for request in [
        rig.call("PUT /box/logs/a"),
        rig.call("GET /box/logs/a"),
        rig.call("HEAD /box/logs/a"),
        rig.call("PUT /box/logs/b")
            .header("x-amz-copy-source", "box/logs/a"),
        rig.call(&format!("POST {url}")).body(xml),
    ] {
        assert_eq!(expiration(request.await), Some(("logs".into(), 30)));
    }
    let large = rig.call("PUT /box/logs/d").body("large").await;
    assert_eq!(expiration(large), Some(("large%20%22ones%22".into(), 7)));
    assert_eq!(expiration(rig.call("PUT /box/other").await), None);
    let noncurrent = rig.call(&format!("GET /box/logs/a?versionId={old}"));
    assert_eq!(expiration(noncurrent.await), None);

    let xml = rules(&[("all", "", 2)]);
    rig.call("PUT /box?lifecycle").body(xml).await.ok();
    let head = rig.call("HEAD /box/other").await;
    assert_eq!(expiration(head), Some(("all".into(), 2)));
}
