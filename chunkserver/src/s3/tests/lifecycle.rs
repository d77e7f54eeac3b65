//! Lifecycle rules, applied as of days to come.

use std::time::Duration;

use super::rig::Rig;
use crate::s3::model::expiry::expire_all;
use crate::s3::model::record::{DAY, now};

async fn set_rules(rig: &Rig, rules: &[&str]) {
    let rules = String::from_iter(rules.iter().map(|rule| format!("<Rule>{rule}</Rule>")));
    rig.call("PUT /box?lifecycle")
        .body(format!(
            "<LifecycleConfiguration>{rules}</LifecycleConfiguration>"
        ))
        .await
        .ok();
}

/// The keys in a listing after so many days.
async fn keys_after(rig: &Rig, days: i64, listing: &str) -> Vec<String> {
    expire_all(&*rig.backend, now() + days * DAY).await.unwrap();
    rig.call(&format!("GET /box?{listing}"))
        .await
        .ok()
        .all("Key")
}

#[tokio::test(start_paused = true)]
async fn rules_expire_only_the_objects_and_uploads_that_they_choose() {
    let rig = Rig::new().await;
    for key in ["logs/a", "other", "tmp/large", "tmp/small"] {
        rig.call(&format!("PUT /box/{key}"))
            .body(key.repeat(if key == "tmp/large" { 20 } else { 1 }))
            .await
            .ok();
    }
    rig.call("PUT /box/tagged")
        .header("x-amz-tagging", "class=scratch")
        .await
        .ok();
    rig.put_parts("/box/logs/b", &["part".into()]).await;
    rig.upload("/box/logs/c", &["part".into()]).await;
    rig.upload("/box/other", &[]).await;
    let rules = [
        "<Status>Enabled</Status><Prefix>logs/</Prefix><Expiration><Days>3</Days></Expiration>\
         <AbortIncompleteMultipartUpload><DaysAfterInitiation>6</DaysAfterInitiation></AbortIncompleteMultipartUpload>",
        "<Status>Enabled</Status><Filter><Tag><Key>class</Key><Value>scratch</Value></Tag></Filter><Expiration><Days>6</Days></Expiration>",
        "<Status>Enabled</Status><Filter><And><Prefix>tmp/</Prefix><ObjectSizeGreaterThan>100</ObjectSizeGreaterThan></And></Filter><Expiration><Days>6</Days></Expiration>",
        "<Status>Disabled</Status><Expiration><Days>1</Days></Expiration>",
    ];
    set_rules(&rig, &rules).await;
    let rig = rig.restart().await;
    assert_eq!(keys_after(&rig, 2, "").await.len(), 6);
    assert_eq!(
        keys_after(&rig, 4, "").await,
        ["other", "tagged", "tmp/large", "tmp/small"]
    );
    assert_eq!(keys_after(&rig, 5, "uploads").await, ["logs/c", "other"]);
    assert_eq!(keys_after(&rig, 7, "").await, ["other", "tmp/small"]);
    assert_eq!(keys_after(&rig, 7, "uploads").await, ["other"]);
    assert_eq!(rig.chunks(String::new()).await.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn old_versions_expire_but_for_the_newest_few_and_then_lone_markers() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let mut ids = Vec::new();
    for _ in 0..6 {
        ids.insert(0, rig.call("PUT /box/a").await.version());
    }
    let rule = |kept: &str| {
        format!(
            "<Status>Enabled</Status><Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>\
         <NoncurrentVersionExpiration><NoncurrentDays>5</NoncurrentDays>{kept}</NoncurrentVersionExpiration>"
        )
    };
    set_rules(
        &rig,
        &[&rule(
            "<NewerNoncurrentVersions>2</NewerNoncurrentVersions>",
        )],
    )
    .await;
    assert_eq!(keys_after(&rig, 4, "versions").await.len(), 6);
    keys_after(&rig, 6, "").await;
    assert_eq!(
        rig.call("GET /box?versions").await.all("VersionId"),
        ids[..3]
    );
    rig.call("DELETE /box/a").await.ok();
    set_rules(&rig, &[&rule("")]).await;
    assert_eq!(keys_after(&rig, 4, "versions").await.len(), 4);
    keys_after(&rig, 6, "").await;
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn the_front_applies_a_new_rule_by_itself() {
    let rig = Rig::new().await;
    rig.put_parts("/box/a", &["part".into()]).await;
    let set = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        set_rules(
            &rig,
            &["<Status>Enabled</Status><Expiration><Date>2020-01-01T00:00:00Z</Date></Expiration>"],
        )
        .await;
        tokio::time::sleep(Duration::from_secs(10)).await;
    };
    tokio::select! { () = set => {} () = rig.front.keep_up() => panic!("the upkeep has ended") }
    rig.assert_empty().await;
}
