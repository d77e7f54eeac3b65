//! Records of older and of newer releases, and damaged ones.

use super::damage::{ABORT, EXPIRE, EXPIRE_OLD};
use super::request::Reply;
use super::rig::{Rig, salvaged};
use crate::offline::Salvage;
use crate::s3::model::expiry::expire_all;
use crate::s3::model::garbage::{self, collect_all};
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::{DAY, now};
use crate::{Attributes, Batch, Compose};

const VERSION_1: &str = r#""_":1"#;
const VERSION_2: &str = r#""_":2"#;
const NEW_FIELD: &str = r#""_":1,"new":0"#;
/// What takes the place of [`VERSION_1`] in a record that may not be changed.
const UNKNOWN: [&str; 3] = [VERSION_2, NEW_FIELD, "damaged"];
const TAGS: &str = "<Tagging><TagSet><Tag><Key>k</Key><Value>v</Value></Tag></TagSet></Tagging>";

fn name(key: &str) -> ObjectName {
    ObjectName::new("box", key).unwrap()
}

impl Rig {
    /// Replaces text in each record under `prefix`.
    async fn edit_records(&self, prefix: String, old: &str, new: &str) {
        let mut chunks = self.chunks(String::new()).await;
        chunks.retain(|chunk| chunk.key.starts_with(&prefix));
        assert!(!chunks.is_empty());
        for chunk in chunks {
            assert!(chunk.attributes["s3"].contains(old), "{chunk:?}");
            let text = chunk.attributes["s3"].replacen(old, new, 1);
            let compose = Compose::new().source(&chunk.key).attribute("s3", text);
            self.backend.compose(&chunk.key, compose).await.unwrap();
        }
    }

    async fn records(&self) -> Vec<(String, Attributes)> {
        let chunks = self.chunks(String::new()).await.into_iter();
        Vec::from_iter(chunks.map(|chunk| (chunk.key, chunk.attributes)))
    }

    /// Makes a garbage record for the upload at `url`.
    async fn mark_garbage(&self, key: &str, url: &str) {
        let batch = garbage::mark(Batch::new(), &name(key), url.split_once('=').unwrap().1);
        self.backend.batch(batch).await.unwrap();
    }
}

#[track_caller]
fn assert_says_upgrade(reply: Reply, case: &str) {
    let message = reply.all("Message").concat();
    assert!(message.contains("upgrade this server"), "{case}: {reply:?}");
    reply.refused("InternalError");
}

#[tokio::test(start_paused = true)]
async fn every_record_has_a_version_and_one_without_is_of_version_1() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.set_rule("box", ABORT).await;
    rig.put_parts("/box/a", &["old".into()]).await;
    let old = rig.call("HEAD /box/a").await.version();
    rig.call("PUT /box/a").body("new").await.ok();
    let (url, xml) = rig.upload("/box/b", &["part".into()]).await;
    rig.mark_garbage("c", "=00").await;
    let garbage = &rig.chunks(Kind::Garbage.prefix()).await[0];
    assert_eq!(garbage.attributes["s3"], r#"{"_":1}"#);
    rig.edit_records(String::new(), VERSION_1, "").await;
    for chunk in rig.chunks(String::new()).await {
        let mut compose = Compose::new().source(&chunk.key).clear_attributes();
        if chunk.key != garbage.key {
            compose = compose.attribute("s3", chunk.attributes["s3"].replacen("{,", "{", 1));
        }
        rig.backend.compose(&chunk.key, compose).await.unwrap();
    }

    let before = rig.records().await;
    assert_eq!(
        rig.call(&format!("GET /box/a?versionId={old}")).await.body,
        "old"
    );
    assert_eq!(
        rig.call("GET /box?lifecycle")
            .await
            .all("DaysAfterInitiation"),
        ["1"]
    );
    assert_eq!(rig.records().await, before);
    rig.call("PUT /box?tagging").body(TAGS).await.ok();
    rig.call("PUT /box/a?tagging").body(TAGS).await.ok();
    rig.call(&format!("POST {url}")).body(xml).await.ok();
    rig.clear().await;
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_delete_marker_is_found_behind_a_head_that_does_not_name_it() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let marker = rig.call("DELETE /box/a").await.version();
    let compose = Compose::new().attribute("s3", "{}");
    rig.backend
        .compose(&name("a").head(), compose)
        .await
        .unwrap();
    assert_eq!(
        rig.call("GET /box/a").await.header("x-amz-version-id"),
        marker
    );
    let id = rig.call("PUT /box/a").await.version();
    assert_eq!(
        rig.call("GET /box?versions").await.all("VersionId"),
        [id, marker]
    );
}

#[tokio::test(start_paused = true)]
async fn no_call_changes_a_record_that_it_does_not_know() {
    for unknown in UNKNOWN {
        let rig = Rig::new().await;
        rig.call("PUT /empty").await.ok();
        rig.call("PUT /box/current").await.ok();
        rig.set_versioning("Enabled").await;
        let older = rig.call("PUT /box/older").await.version();
        for key in ["older", "head", "head"] {
            rig.call(&format!("PUT /box/{key}")).await.ok();
        }
        let (upload, completion) = rig.upload("/box/upload", &["part".into()]).await;
        let (of_part, _) = rig.upload("/box/part", &["part".into()]).await;
        for prefix in [
            Kind::Bucket.prefix() + "empty",
            name("current").current(),
            name("older").with_id(Kind::Version, &older),
            Kind::Upload.prefix_in("box") + "upload",
            Kind::Part.prefix_in("box") + "part",
        ] {
            rig.edit_records(prefix, VERSION_1, unknown).await;
        }
        let head = Compose::new().attribute("s3", format!("{{{unknown}}}"));
        rig.backend
            .compose(&name("head").head(), head)
            .await
            .unwrap();
        let before = rig.records().await;
        for (line, body) in [
            ("PUT /empty?tagging".into(), TAGS),
            ("DELETE /empty?lifecycle".into(), ""),
            ("DELETE /empty".into(), ""),
            ("PUT /box/current".into(), "new"),
            ("PUT /box/current?tagging".into(), TAGS),
            ("DELETE /box/current".into(), ""),
            ("DELETE /box/current?versionId=null".into(), ""),
            (format!("DELETE /box/older?versionId={older}"), ""),
            ("PUT /box/head".into(), "new"),
            (format!("PUT {upload}&partNumber=2"), "new"),
            (format!("POST {upload}"), &completion),
            (format!("DELETE {upload}"), ""),
            (format!("PUT {of_part}&partNumber=1"), "new"),
        ] {
            assert_says_upgrade(rig.call(&line).body(body.to_owned()).await, &line);
        }
        let copy = rig
            .call("PUT /box/copy")
            .header("x-amz-copy-source", "box/current");
        assert_says_upgrade(copy.await, "a copy");
        assert_eq!(rig.records().await, before, "{unknown}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_field_at_any_depth_stops_only_changes_and_a_new_version_stops_reads_too() {
    let rig = Rig::new().await;
    rig.put_parts("/box/a", &["part".into()]).await;
    rig.edit_records(name("a").current(), r#""size""#, r#""cipher":1,"size""#)
        .await;
    assert_eq!(rig.call("GET /box/a").await.body, "part");
    let reply = rig.call("PUT /box/a").await;
    assert!(reply.all("Message")[0].contains("cipher"), "{reply:?}");

    rig.edit_records(name("a").current(), VERSION_1, VERSION_2)
        .await;
    assert_says_upgrade(rig.call("GET /box/a").await, "a get");
    assert_eq!(rig.call("GET /box").await.all("Key"), ["a"]);

    rig.edit_records(Kind::Bucket.prefix(), VERSION_1, NEW_FIELD)
        .await;
    rig.call("PUT /box/b").await.ok();
    rig.edit_records(Kind::Bucket.prefix(), VERSION_1, VERSION_2)
        .await;
    assert_says_upgrade(rig.call("PUT /box/b").await, "a put");
    assert_says_upgrade(rig.call("GET /box?lifecycle").await, "the rules");
    assert_eq!(rig.call("GET /").await.all("Name"), ["box"]);
}

#[tokio::test(start_paused = true)]
async fn lifecycle_rules_pass_over_unknown_records_and_expire_the_others() {
    for unknown in UNKNOWN {
        let rig = Rig::new().await;
        rig.call("PUT /another").await.ok();
        rig.call("PUT /another/stays").await.ok();
        rig.set_rule("another", EXPIRE).await;
        rig.set_rule("box", &[EXPIRE, EXPIRE_OLD, ABORT].concat())
            .await;
        for key in ["a", "b", "c"] {
            rig.call(&format!("PUT /box/{key}")).await.ok();
            rig.upload(&format!("/box/{key}"), &[]).await;
        }
        for prefix in [
            Kind::Bucket.prefix() + "another",
            name("b").current(),
            name("a").with_id(Kind::Upload, ""),
        ] {
            rig.edit_records(prefix, VERSION_1, unknown).await;
        }
        let failure = expire_all(&*rig.backend, now() + 5 * DAY).await;
        assert!(failure.unwrap_err().to_string().contains("upgrade"));
        let left = rig.records().await;
        let left = Vec::from_iter(
            left.iter()
                .map(|(key, _)| ObjectName::parse(key).unwrap().1.key),
        );
        // The buckets, the garbage record of an upload that `b` may list, two objects and an upload.
        assert_eq!(left, ["", "", "b", "stays", "b", "a"], "{unknown}");
    }
}

#[tokio::test(start_paused = true)]
async fn parts_stay_if_an_unknown_record_may_name_them_and_other_garbage_goes() {
    for unknown in UNKNOWN {
        let rig = Rig::new().await;
        for key in ["a", "b", "c", "d"] {
            let (url, _) = rig.upload(&format!("/box/{key}"), &["part".into()]).await;
            rig.mark_garbage(key, &url).await;
        }
        rig.call("PUT /box/a").await.ok();
        for prefix in [
            name("a").current(),
            name("b").with_id(Kind::Garbage, ""),
            name("c").with_id(Kind::Part, ""),
        ] {
            rig.edit_records(prefix, VERSION_1, unknown).await;
        }
        let failure = collect_all(&*rig.backend).await;
        assert!(failure.unwrap_err().to_string().contains("upgrade"));
        for kind in [Kind::Part, Kind::Garbage] {
            let left = rig.chunks(kind.prefix()).await;
            let left = left
                .iter()
                .map(|chunk| ObjectName::parse(&chunk.key).unwrap().1.key);
            assert_eq!(Vec::from_iter(left), ["a", "b", "c"], "{unknown}");
        }

        rig.store.close().await.unwrap();
        let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
        let found = salvaged(&salvage).await;
        let parts = found
            .iter()
            .filter_map(|found| found.chunk.key.split_once("?uploadId"));
        let parts = Vec::from_iter(parts.map(|(object, _)| object));
        assert_eq!(parts, ["s3://box/a", "s3://box/b"], "{unknown}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_recovery_repairs_no_object_that_has_an_unknown_record() {
    for unknown in UNKNOWN {
        let rig = Rig::new().await;
        rig.set_versioning("Enabled").await;
        for key in ["a", "a", "b", "b", "c", "c", "d", "d"] {
            rig.call(&format!("PUT /box/{key}")).await.ok();
        }
        rig.upload("/box/c", &[]).await;
        let head = Compose::new().attribute("s3", format!("{{{unknown}}}"));
        rig.backend.compose(&name("b").head(), head).await.unwrap();
        rig.edit_records(name("a").head(), VERSION_1, unknown).await;
        rig.edit_records(Kind::Upload.prefix(), VERSION_1, unknown)
            .await;
        for key in ["a", "b", "c", "d"] {
            rig.lose(&name(key).current()).await;
        }
        let mut before = rig.records().await;
        let (rig, _) = rig.recover().await;
        let mut after = rig.records().await;
        // The older version has become the current one only where all records are known.
        rig.call("GET /box/d").await.ok();
        for records in [&mut before, &mut after] {
            // The bucket's record counts the recovery.
            records.retain(|(key, _)| !key.contains("box/d") && !key.ends_with("b/box"));
        }
        assert_eq!(after, before, "{unknown}");
    }
}
