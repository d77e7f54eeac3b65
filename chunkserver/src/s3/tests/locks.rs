//! Object lock.

use super::request::{Request, iso_time};
use super::rig::Rig;
use crate::s3::model::expiry::expire_all;
use crate::s3::model::record::{DAY, now};
use crate::{Chunks, DeleteOptions};

fn bypassing(request: Request<'_>) -> Request<'_> {
    request.header("x-amz-bypass-governance-retention", true)
}

fn retention(mode: &str, days: i64) -> String {
    format!(
        "<Retention><Mode>{mode}</Mode><RetainUntilDate>{}</RetainUntilDate></Retention>",
        iso_time(now() + days * DAY)
    )
}

/// A bucket that retains for 10 days, and the URL of a version in it.
async fn locked(mode: &str) -> (Rig, String) {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let xml = format!(
        "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
         <Mode>{mode}</Mode><Days>10</Days></DefaultRetention></Rule></ObjectLockConfiguration>"
    );
    rig.call("PUT /box?object-lock").body(xml).await.ok();
    rig.put_parts("/box/a", &["kept".into()]).await;
    let id = rig.call("HEAD /box/a").await.version();
    (rig, format!("/box/a?versionId={id}"))
}

#[tokio::test(start_paused = true)]
async fn nothing_destroys_a_version_under_compliance() {
    let (rig, url) = locked("COMPLIANCE").await;
    let id = url.split_once('=').unwrap().1;
    let rules = "<LifecycleConfiguration><Rule><Status>Enabled</Status><Expiration><Days>1</Days></Expiration>\
        <NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration></Rule></LifecycleConfiguration>";
    rig.call("PUT /box?lifecycle").body(rules).await.ok();
    // First it is the current version, and then an older one.
    for _ in 0..2 {
        for (line, body, code) in [
            (format!("DELETE {url}"), String::new(), "AccessDenied"),
            (
                "POST /box?delete".into(),
                format!(
                    "<Delete><Object><Key>a</Key><VersionId>{id}</VersionId></Object></Delete>"
                ),
                "AccessDenied",
            ),
            (
                format!("PUT {url}&retention"),
                retention("COMPLIANCE", 9),
                "AccessDenied",
            ),
            (
                format!("PUT {url}&retention"),
                retention("GOVERNANCE", 11),
                "AccessDenied",
            ),
            (
                format!("PUT {url}&retention"),
                "<Retention/>".into(),
                "AccessDenied",
            ),
            (
                "PUT /box?versioning".into(),
                "<VersioningConfiguration><Status>Suspended</Status></VersioningConfiguration>"
                    .into(),
                "InvalidBucketState",
            ),
            (
                "PUT /box?object-lock".into(),
                "<ObjectLockConfiguration/>".into(),
                "MalformedXML",
            ),
            ("DELETE /box".into(), String::new(), "BucketNotEmpty"),
        ] {
            bypassing(rig.call(&line)).body(body).await.refused(code);
        }
        for chunk in rig.chunks(String::new()).await {
            rig.store
                .delete(&chunk.key, DeleteOptions::new())
                .await
                .unwrap_err();
        }
        assert_eq!(rig.store.delete_prefix("").await.unwrap(), 0);
        rig.call("PUT /box").await.ok();
        expire_all(&*rig.backend, now() + 9 * DAY).await.unwrap();
        assert_eq!(rig.call(&format!("GET {url}")).await.body, "kept");
    }
    rig.call(&format!("PUT {url}&retention"))
        .body(retention("COMPLIANCE", 20))
        .await
        .ok();
    for (days, status) in [(19, 200), (21, 404)] {
        expire_all(&*rig.backend, now() + days * DAY).await.unwrap();
        assert_eq!(rig.call(&format!("GET {url}")).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_admin_who_asks_bypasses_governance_and_never_a_legal_hold() {
    let (rig, url) = locked("GOVERNANCE").await;
    let delete = || rig.call(&format!("DELETE {url}"));
    delete().await.refused("AccessDenied");
    bypassing(delete())
        .by("write")
        .await
        .refused("AccessDenied");
    let weaker = rig
        .call("PUT /box/b")
        .header("x-amz-object-lock-mode", "GOVERNANCE");
    weaker
        .header("x-amz-object-lock-retain-until-date", iso_time(now() + DAY))
        .by("append")
        .await
        .refused("AccessDenied");
    for (hold, code) in [("ON", "AccessDenied"), ("OFF", "")] {
        rig.call(&format!("PUT {url}&legal-hold"))
            .body(format!("<LegalHold><Status>{hold}</Status></LegalHold>"))
            .await
            .ok();
        assert_eq!(bypassing(delete()).await.code(), code);
    }
    rig.assert_empty().await;
}
