//! What a replica may do to the bucket that takes it. The key that sends it may have been stolen.

use std::time::Duration;

use super::damage::EXPIRE;
use super::imported_versions::{NONCURRENT, locked, replica, version};
use super::request::iso_time;
use super::rig::{Rig, completion};
use crate::s3::model::expiry::expire_all;
use crate::s3::model::import::{HEADER, Import};
use crate::s3::model::names::Kind;
use crate::s3::model::record::{DAY, SECOND, decode, now};
use crate::s3::model::version::{Mode, Version};

const UNTIL: &str = "x-amz-object-lock-retain-until-date";

impl Rig {
    pub async fn lock_for_a_day_by_default(&self) {
        self.enable_lock().await;
        let xml = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>\
            <DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule>\
            </ObjectLockConfiguration>";
        self.call("PUT /box?object-lock").body(xml).await.ok();
    }

    /// Puts `a` in the usual way, and returns a replica that names that version.
    async fn put_own(&self) -> Import {
        let own = self.call("PUT /box/a").await.ok();
        let etag = own.header("etag").replace('"', "");
        let id = own.version();
        Import {
            place: id.clone(),
            id,
            etag,
            ..replica("", 0)
        }
    }
}

#[tokio::test(start_paused = true)]
async fn its_tags_reach_only_replicas_and_bring_none_under_a_rule_at_once() {
    let rig = Rig::versioned().await;
    let filter = "<Filter><Tag><Key>old</Key><Value>yes</Value></Tag></Filter>";
    rig.set_rule("box", &format!("{filter}{NONCURRENT}{EXPIRE}"))
        .await;
    rig.import(&version("a", 30)).await.ok();
    rig.import(&replica("b", 20)).await.ok();
    for import in [replica("a", 30), replica("b", 20), rig.put_own().await] {
        let tagged = rig.import(&import).header("x-amz-tagging", "old=yes");
        tagged.by("replicator").await.ok();
    }
    expire_all(&*rig.backend, now() + 4 * DAY).await.unwrap();
    assert_eq!(rig.names().await.len(), 3);
    assert_eq!(rig.get("b").await.header("x-amz-tagging-count"), "1");
    let imported = rig.get("a").await;
    for name in ["x-amz-tagging-count", "x-amz-replication-status"] {
        assert!(!imported.headers.contains_key(name), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_with_a_place_in_the_future_makes_no_later_one_expire() {
    let rig = Rig::versioned().await;
    rig.set_rule("box", NONCURRENT).await;
    let ahead = |years: i64| Import {
        place: version("", -365 * years).place,
        ..replica("ahead", 0)
    };
    let beyond = rig.import(&ahead(7000)).by("replicator").await;
    beyond.refused("InvalidArgument");
    rig.import(&ahead(100)).by("replicator").await.ok();
    tokio::time::sleep(Duration::from_secs(1)).await;
    for later in [replica("a", 2), replica("b", 1)] {
        rig.import(&later).by("replicator").await.ok();
    }
    expire_all(&*rig.backend, now() + 90 * DAY).await.unwrap();
    assert_eq!(rig.names().await, ["ahead", "b"]);
}

#[tokio::test(start_paused = true)]
async fn one_in_parts_arrives_when_its_upload_is_completed() {
    let rig = Rig::new().await;
    rig.lock_for_a_day_by_default().await;
    let json = serde_json::to_string(&replica("a", 2)).unwrap();
    let begun = rig.call("POST /box/a?uploads").header(HEADER, &json).await;
    let url = format!("/box/a?uploadId={}", begun.all("UploadId")[0]);
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("a").await;
    let meanwhile = now() + 1800 * SECOND;
    tokio::time::sleep(Duration::from_secs(3600)).await;
    let xml = completion(&[(1, part.header("etag"))]);
    rig.call(&format!("POST {url}")).body(xml).await.ok();

    let stored: Version = decode(&rig.chunks(Kind::Current.prefix()).await[0]).unwrap();
    assert!(stored.arrived().unwrap() > meanwhile);
    assert!(stored.retention.unwrap().until > meanwhile + DAY);
}

#[tokio::test(start_paused = true)]
async fn other_bytes_under_its_id_and_etag_do_not_pass_for_it() {
    let rig = Rig::versioned().await;
    let real = replica("a", 1);
    rig.import(&real).body("junk").by("replicator").await.ok();
    for is_update in [false, true] {
        let sent = Import {
            is_update,
            ..real.clone()
        };
        rig.import(&sent)
            .by("replicator")
            .await
            .refused("InvalidRequest");
    }
}

#[tokio::test(start_paused = true)]
async fn it_holds_no_version_that_was_put_here_and_cannot_avoid_the_default_retention() {
    let rig = Rig::new().await;
    rig.lock_for_a_day_by_default().await;
    let over = locked(replica("a", 9), Mode::Governance, -1);
    rig.import(&over).by("replicator").await.ok();
    assert!(rig.get("a").await.header(UNTIL) > iso_time(now()));

    let held = |import| Import {
        legal_hold: Some(true),
        ..import
    };
    rig.import(&held(over)).by("replicator").await.ok();
    let own = held(rig.put_own().await);
    rig.import(&own)
        .by("replicator")
        .await
        .refused("AccessDenied");
}

#[tokio::test(start_paused = true)]
async fn a_retention_that_cannot_be_given_is_refused_and_not_dropped() {
    let rig = Rig::new().await;
    rig.lock_for_a_day_by_default().await;
    rig.import(&replica("a", 1)).await.ok();
    let longer = locked(replica("a", 1), Mode::Governance, 90);
    rig.import(&longer).await.refused("InvalidRequest");
    rig.import(&locked(replica("a", 1), Mode::Compliance, 90))
        .await
        .ok();
    rig.import(&longer).await.ok();
}
