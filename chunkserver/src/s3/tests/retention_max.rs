//! How long a key below `admin` may lock.

use super::request::{Reply, Request, iso_time};
use super::rig::Rig;
use crate::s3::model::record::{DAY, now};

const GOVERNANCE: &str = "GOVERNANCE";
const COMPLIANCE: &str = "COMPLIANCE";

/// A bucket with object lock, and a version of `a` in it.
async fn bucket(default: Option<(&str, u32)>) -> Rig {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.call("PUT /box/a").await.ok();
    let rule = default.map_or(String::new(), |(mode, days)| {
        format!("<Rule><DefaultRetention><Mode>{mode}</Mode><Days>{days}</Days></DefaultRetention></Rule>")
    });
    let xml = format!(
        "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>{rule}</ObjectLockConfiguration>"
    );
    rig.call("PUT /box?object-lock").body(xml).await.ok();
    rig
}

fn retain<'a>(rig: &'a Rig, mode: &str, days: i64) -> Request<'a> {
    let until = iso_time(now() + days * DAY);
    rig.call("PUT /box/a?retention").body(format!(
        "<Retention><Mode>{mode}</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
    ))
}

/// Asks for a retention in every way that there is.
async fn ask(rig: &Rig, key: &'static str, mode: &str, days: i64) -> Vec<Reply> {
    let mut replies = Vec::new();
    for request in [
        rig.call("PUT /box/b"),
        rig.call("PUT /box/b").header("x-amz-copy-source", "box/a"),
        rig.call("POST /box/b?uploads"),
    ] {
        let until = iso_time(now() + days * DAY);
        let request = (request.header("x-amz-object-lock-mode", mode))
            .header("x-amz-object-lock-retain-until-date", until);
        replies.push(request.by(key).await);
    }
    replies.push(retain(rig, mode, days).by(key).await);
    replies
}

#[tokio::test(start_paused = true)]
async fn a_key_below_admin_locks_up_to_its_limit_and_no_further() {
    for (default, key, allowed, refused) in [
        (None, "append", (COMPLIANCE, 130), (GOVERNANCE, 131)),
        (
            Some((GOVERNANCE, 1)),
            "append",
            (GOVERNANCE, 2),
            (GOVERNANCE, 3),
        ),
        (
            Some((GOVERNANCE, 1)),
            "write",
            (GOVERNANCE, 2),
            (COMPLIANCE, 2),
        ),
        (
            Some((COMPLIANCE, 500)),
            "append",
            (COMPLIANCE, 501),
            (COMPLIANCE, 502),
        ),
        (
            Some((GOVERNANCE, 1)),
            "year",
            (COMPLIANCE, 365),
            (COMPLIANCE, 366),
        ),
        (
            Some((COMPLIANCE, 500)),
            "year",
            (COMPLIANCE, 500),
            (COMPLIANCE, 502),
        ),
    ] {
        println!("{key} under {default:?}");
        let rig = bucket(default).await;
        for reply in ask(&rig, key, refused.0, refused.1).await {
            assert!(
                reply.all("Message")[0].contains("retention_max"),
                "{reply:?}"
            );
            reply.refused("AccessDenied");
        }
        for reply in ask(&rig, key, allowed.0, allowed.1).await {
            reply.ok();
        }
        for reply in ask(&rig, "admin", allowed.0, 30_000).await {
            reply.ok();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_below_admin_extends_a_lock_and_never_weakens_it() {
    let rig = bucket(None).await;
    retain(&rig, GOVERNANCE, 10)
        .by("read")
        .await
        .refused("AccessDenied");
    for days in [10, 20] {
        retain(&rig, GOVERNANCE, days).by("append").await.ok();
    }
    let removal = rig.call("PUT /box/a?retention").body("<Retention/>");
    for weaker in [retain(&rig, GOVERNANCE, 19), removal] {
        let weaker = weaker.header("x-amz-bypass-governance-retention", true);
        weaker.by("write").await.refused("AccessDenied");
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_does_not_inherit_the_lock_of_its_source() {
    let rig = bucket(None).await;
    retain(&rig, COMPLIANCE, 30_000).await.ok();
    let copy = rig.call("PUT /box/b").header("x-amz-copy-source", "box/a");
    let id = copy.by("append").await.version();
    rig.call(&format!("DELETE /box/b?versionId={id}"))
        .await
        .ok();
}
