//! S3's records after a recovery has brought old ones back, or has missed some.

use std::time::{Duration, SystemTime};

use futures::TryStreamExt;

use super::damage::{ABORT, EXPIRE, legal_hold};
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern, salvaged};
use crate::offline::{Salvage, accept_loss, assess_loss};
use crate::s3::describe;
use crate::s3::model::expiry::expire_all;
use crate::s3::model::garbage::{self, collect_all};
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::{DAY, now};
use crate::{Batch, Health, ListOptions, Salvageable, Store, StoreOptions};

fn name(key: &str) -> ObjectName {
    ObjectName::new("box", key).unwrap()
}

fn upload_id(url: &str) -> &str {
    url.split_once('=').unwrap().1
}

async fn ids(rig: &Rig) -> Vec<String> {
    let mut ids = rig.call("GET /box?versions").await.ok().all("VersionId");
    ids.sort();
    ids
}

/// Completes an upload of `a`, and brings its record back. Returns its URL.
async fn complete_and_revive(rig: &Rig) -> String {
    let (url, xml) = rig.upload("/box/a", &["kept".into()]).await;
    rig.remember().await;
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    rig.bring_back(&[Kind::Upload], false).await;
    url
}

/// Brings back the garbage record of an upload that is complete, as a copy has written it.
async fn revive_garbage(rig: &Rig, key: &str, url: &str) {
    let batch = garbage::mark(Batch::new(), &name(key), upload_id(url));
    rig.backend.batch(batch).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn no_old_record_deletes_the_parts_that_a_version_lists() {
    for (way, is_old) in (0..3).flat_map(|way| [(way, false), (way, true)]) {
        let rig = Rig::new().await;
        rig.set_versioning("Enabled").await;
        let url = complete_and_revive(&rig).await;
        let id = rig.call("HEAD /box/a").await.version();
        if is_old {
            rig.call("PUT /box/a").await.ok();
        }
        match way {
            0 => revive_garbage(&rig, "a", &url).await,
            1 => drop(rig.call(&format!("DELETE {url}")).await),
            _ => rig.set_rule("box", ABORT).await,
        }
        expire_all(&*rig.backend, now() + 3 * DAY).await.unwrap();
        collect_all(&*rig.backend).await.unwrap();
        let reply = rig.call(&format!("GET /box/a?versionId={id}")).await;
        assert_eq!(reply.body, "kept", "{way}");
        assert_eq!(rig.chunks(Kind::Garbage.prefix()).await, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_completed_upload_does_not_come_back() {
    let rig = Rig::new().await;
    let url = complete_and_revive(&rig).await;
    revive_garbage(&rig, "a", &url).await;
    let (rig, report) = rig.recover().await;
    assert_eq!(report.lost_chunks, [""; 0]);
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("other");
    part.await.refused("NoSuchUpload");
    assert_eq!(rig.chunks(Kind::Garbage.prefix()).await, []);
    assert_eq!(rig.call("GET /box/a").await.body, "kept");
}

#[tokio::test(start_paused = true)]
async fn a_missing_part_is_reported_as_lost_until_its_object_is_deleted() {
    let rig = Rig::new().await;
    let parts = [pattern(1, 5 * MIB), pattern(2, 10)];
    let (url, xml) = rig.upload("/box/a", &parts).await;
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    let part_key = name("a").part(upload_id(&url), 2);
    rig.lose(&part_key).await;
    let get_second = async |rig: &Rig| rig.call("GET /box/a?partNumber=2").await;
    get_second(&rig).await.refused("InternalError");

    let rack = rig.lose_checkpoint().await;
    let dry_run = assess_loss(rack.clone()).await.unwrap();
    assert_eq!(dry_run.lost_chunks, [&*part_key]);
    let report = accept_loss(rack.clone()).await.unwrap();
    assert_eq!(report.lost_chunks, [&*part_key]);
    let rig = Rig::open(rack).await;
    rig.store.scrub().await.unwrap();
    let status = rig.store.status().await.unwrap();
    assert_eq!((status.health, status.lost_chunks), (Health::DataLoss, 1));
    let lost = rig.store.list(ListOptions::new().lost_only(true)).await;
    assert_eq!(
        describe(&lost.unwrap().chunks[0].key),
        format!("s3:/{url}&partNumber=2")
    );
    assert!(rig.call("GET /box/a?partNumber=1").await.body == parts[0]);

    rig.call("DELETE /box/a").await.ok();
    assert_eq!(rig.store.status().await.unwrap().health, Health::Ok);
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn an_object_is_lost_if_a_part_has_gone_back_to_its_earlier_bytes() {
    let rig = Rig::new().await;
    let (url, _) = rig.upload("/box/a", &["wrong".into()]).await;
    rig.remember().await;
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("right");
    let xml = super::rig::completion(&[(1, part.await.header("etag"))]);
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    rig.bring_back(&[Kind::Part], true).await;
    let (rig, report) = rig.recover().await;
    assert_eq!(report.lost_chunks, [name("a").current()]);
    rig.call("GET /box/a").await.refused("InternalError");
    rig.call("DELETE /box/a").await.ok();
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn the_parts_of_a_lost_version_become_an_upload_that_can_be_completed() {
    let rig = Rig::new().await;
    let (url, _) = rig.upload("/box/a", &[]).await;
    // A copy's garbage record is older than its parts.
    revive_garbage(&rig, "a", &url).await;
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("kept");
    let xml = super::rig::completion(&[(1, part.await.header("etag"))]);
    rig.lose(&name("a").with_id(Kind::Upload, upload_id(&url)))
        .await;
    let (rig, _) = rig.recover().await;
    collect_all(&*rig.backend).await.unwrap();
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    assert_eq!(rig.call("GET /box/a").await.body, "kept");
}

/// A version that was locked behind a delete marker, and whose unlocked record has come back.
async fn locked_behind_marker() -> (Rig, String) {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let id = rig.call("PUT /box/a").body("kept").await.version();
    rig.remember().await;
    rig.call("DELETE /box/a").await.ok();
    let xml = format!(
        "<Retention><Mode>COMPLIANCE</Mode><RetainUntilDate>{}</RetainUntilDate></Retention>",
        iso_time(now() + 9 * DAY)
    );
    let line = format!("PUT /box/a?versionId={id}&retention");
    rig.call(&line).body(xml).await.ok();
    rig.bring_back(&[Kind::Current], false).await;
    (rig, id)
}

async fn assert_locked_behind_marker(rig: &Rig, id: &str) {
    let url = format!("/box/a?versionId={id}");
    let delete = rig.call(&format!("DELETE {url}")).await;
    delete.refused("AccessDenied");
    rig.call("GET /box/a").await.refused("NoSuchKey");
    assert_eq!(rig.call(&format!("GET {url}")).await.body, "kept");
    assert_eq!(ids(rig).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_version_behind_a_marker_stays_there_and_stays_locked() {
    let (mut rig, id) = locked_behind_marker().await;
    for _ in 0..2 {
        rig = rig.recover().await.0;
        assert_locked_behind_marker(&rig, &id).await;
    }
}

#[tokio::test(start_paused = true)]
async fn salvage_gives_a_version_behind_a_marker_once_and_under_its_id() {
    let (rig, id) = locked_behind_marker().await;
    let salvage = Salvage::open(rig.lose_checkpoint().await).await.unwrap();
    let found = salvaged(&salvage).await;
    let keys = Vec::from_iter(found.iter().map(|found| &*found.chunk.key));
    assert_eq!(keys, [format!("s3://box/a?versionId={id}")]);
}

#[tokio::test(start_paused = true)]
async fn salvage_joins_parts_whose_garbage_record_has_come_back() {
    let rig = Rig::new().await;
    let url = complete_and_revive(&rig).await;
    revive_garbage(&rig, "a", &url).await;
    let salvage = Salvage::open(rig.lose_checkpoint().await).await.unwrap();
    let found = salvaged(&salvage).await;
    assert_eq!(found.len(), 1);
    let pieces = Salvageable::read(&salvage, found[0].pieces[0].as_ref().unwrap());
    assert_eq!(
        pieces.map_ok(Vec::from).try_concat().await.unwrap(),
        b"kept"
    );
}

#[tokio::test(start_paused = true)]
async fn a_power_loss_during_a_recovery_leaves_no_record_unrepaired() {
    let (rig, id) = locked_behind_marker().await;
    let damaged = rig.lose_checkpoint().await;
    let count_requests = async |is_dry_run| {
        let rack = damaged.fork(0);
        match is_dry_run {
            true => assess_loss(rack.clone()).await.unwrap(),
            false => accept_loss(rack.clone()).await.unwrap(),
        };
        rack.requests()
    };
    let writes = count_requests(true).await..count_requests(false).await;
    let mut outcomes = [0, 0];
    for requests in writes.step_by(7) {
        let rack = damaged.fork(requests);
        rack.power_off_after(requests);
        tokio::select! {
            _ = accept_loss(rack.clone()) => rack.power_off(),
            () = rack.powered_off() => {}
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        rack.power_on();
        let opened = Store::open(rack.clone(), StoreOptions::new()).await;
        outcomes[usize::from(opened.is_ok())] += 1;
        match opened {
            Ok(store) => store.close().await.unwrap(),
            Err(_) => drop(accept_loss(rack.clone()).await.unwrap()),
        }
        assert_locked_behind_marker(&Rig::open(rack).await, &id).await;
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_version_that_was_made_current_again_stays_current() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let id = rig.call("PUT /box/a").body("kept").await.version();
    let marker = rig.call("DELETE /box/a").await.version();
    let hold = format!("PUT /box/a?versionId={id}&legal-hold");
    rig.call(&hold).body(legal_hold("ON")).await.ok();
    rig.remember().await;
    rig.call(&format!("DELETE /box/a?versionId={marker}"))
        .await
        .ok();
    rig.call(&hold).body(legal_hold("OFF")).await.ok();
    rig.bring_back(&[Kind::Version], false).await;
    let (rig, _) = rig.recover().await;
    assert_eq!(rig.call("GET /box/a").await.body, "kept");
    rig.call(&format!("DELETE /box/a?versionId={id}"))
        .await
        .ok();
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_deleted_version_does_not_come_back_in_front_of_the_current_one() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.call("PUT /box/a").body("kept").await.ok();
    let deleted = rig.call("PUT /box/a").body("deleted").await.version();
    let marker = rig.call("DELETE /box/a").await.version();
    rig.remember().await;
    let urls = [&deleted, &marker].map(|id| format!("/box/a?versionId={id}"));
    for url in &urls {
        rig.call(&format!("DELETE {url}")).await.ok();
    }
    rig.bring_back(&[Kind::Version], false).await;
    let (rig, _) = rig.recover().await;
    assert_eq!(rig.call("GET /box/a").await.body, "kept");
    let listed = rig.call("GET /box?versions").await.ok();
    assert_eq!(listed.all("Size"), ["4", "7"]);
    rig.call("PUT /box/a").await.ok();
    let listed = rig.call("GET /box?versions").await.ok();
    assert_eq!(listed.all("Size"), ["0", "4", "7"]);
    rig.clear().await;
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_version_that_a_recovery_has_moved_outlasts_the_next_one() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let id = rig.call("PUT /box/a").body("kept").await.version();
    rig.remember().await;
    rig.call("DELETE /box/a").await.ok();
    rig.lose(&name("a").with_id(Kind::Version, &id)).await;
    rig.bring_back(&[Kind::Current], false).await;
    let (rig, _) = rig.recover().await;
    rig.call("PUT /box/a").body("new").await.ok();
    let (rig, _) = rig.recover().await;
    let reply = rig.call(&format!("GET /box/a?versionId={id}")).await;
    assert_eq!(reply.body, "kept");
}

#[tokio::test(start_paused = true)]
async fn salvage_dates_an_object_as_its_clients_saw_it() {
    let rig = Rig::new().await;
    let ahead = SystemTime::now() + Duration::from_secs(3600);
    rig.backend.set_clock(ahead).await.unwrap();
    rig.call("PUT /box/a").await.ok();
    let shown = rig.call("HEAD /box/a").await.header("last-modified");
    let salvage = Salvage::open(rig.lose_checkpoint().await).await.unwrap();
    let modified = salvaged(&salvage).await[0].chunk.modified;
    assert_eq!(httpdate::fmt_http_date(modified), shown);
}

#[tokio::test(start_paused = true)]
async fn versions_are_served_without_their_bucket_their_head_or_the_current_one() {
    let lost_keys = [
        Kind::Bucket.prefix() + "box",
        name("a").with_id(Kind::Version, ""),
        name("a").current(),
    ];
    for (lost_key, latest) in lost_keys.into_iter().zip(["new", "new", "old"]) {
        let rig = Rig::new().await;
        rig.call("PUT /box/a").body("null").await.ok();
        rig.enable_lock().await;
        let put = rig.call("PUT /box/a").body("old");
        let put = put.header("x-amz-object-lock-legal-hold", "ON");
        let url = format!("/box/a?versionId={}", put.await.version());
        for _ in 0..4 {
            rig.call("PUT /box/a").body("old").await.ok();
        }
        rig.call("PUT /box/a").body("new").await.ok();
        rig.lose(&lost_key).await;
        let (rig, _) = rig.recover().await;
        assert_eq!(rig.call("GET /box/a").await.body, latest);
        assert_eq!(rig.call("GET /box/a?versionId=null").await.body, "null");
        let lift = rig.call(&format!("PUT {url}&legal-hold"));
        lift.body(legal_hold("OFF")).await.ok();
        rig.clear().await;
        rig.assert_empty().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_null_version_that_was_replaced_does_not_come_back() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("replaced").await.ok();
    rig.set_versioning("Enabled").await;
    let id = rig.call("PUT /box/a").await.version();
    rig.remember().await;
    rig.set_versioning("Suspended").await;
    rig.call("PUT /box/a").body("kept").await.ok();
    rig.bring_back(&[Kind::Version], false).await;
    let (rig, _) = rig.recover().await;
    assert_eq!(ids(&rig).await, [&*id, "null"]);
    assert_eq!(rig.call("GET /box/a?versionId=null").await.body, "kept");
}

#[tokio::test(start_paused = true)]
async fn old_versions_in_a_new_bucket_of_the_same_name_can_be_deleted() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.call("PUT /box/a").await.ok();
    rig.call("DELETE /box/a").await.ok();
    rig.remember().await;
    rig.clear().await;
    rig.call("DELETE /box").await.ok();
    rig.call("PUT /box").await.ok();
    rig.bring_back(&[Kind::Version], false).await;
    let (rig, _) = rig.recover().await;
    rig.clear().await;
    rig.call("DELETE /box").await.ok();
}

#[tokio::test(start_paused = true)]
async fn rules_that_may_have_come_back_expire_nothing_until_they_are_put_again() {
    let rig = Rig::new().await;
    rig.set_rule("box", EXPIRE).await;
    rig.remember().await;
    rig.call("DELETE /box?lifecycle").await.ok();
    rig.call("PUT /box/a").await.ok();
    rig.bring_back(&[Kind::Bucket], true).await;
    let (rig, report) = rig.recover().await;
    assert_eq!(report.disabled_rules, ["box"]);
    expire_all(&*rig.backend, now() + 3 * DAY).await.unwrap();
    rig.call("GET /box/a").await.ok();
    let rules = rig.call("GET /box?lifecycle").await;
    assert_eq!(rules.all("Status"), ["Disabled"]);

    rig.set_rule("box", EXPIRE).await;
    expire_all(&*rig.backend, now() + 3 * DAY).await.unwrap();
    rig.call("GET /box/a").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_current_record_has_vanished_says_so_and_keeps_its_older_versions() {
    let rig = Rig::versioned().await;
    let older = rig.call("PUT /box/a").body("older").await.version();
    rig.call("PUT /box/a").await.ok();
    rig.lose(&name("a").current()).await;
    for line in ["GET /box/a", "PUT /box/a", "DELETE /box/a"] {
        let reply = rig.call(line).await;
        reply.says("InternalError", "current version is missing");
    }
    let reply = rig.call(&format!("GET /box/a?versionId={older}")).await;
    assert_eq!(reply.ok().body, "older");
}
