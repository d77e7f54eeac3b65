//! The extension through which versions come with their ids, dates and places.

use s3s::crypto::{Checksum, Md5};

use super::policy_text::statement;
use super::request::{Reply, Request};
use super::rig::{Rig, completion};
use crate::s3::model::expiry::expire_all;
use crate::s3::model::import::{HEADER, Import};
use crate::s3::model::names::Kind;
use crate::s3::model::record::{DAY, Micros, now};
use crate::s3::model::version::{Mode, Retention};
use crate::s3::{check_usage, set_quota};

pub const NONCURRENT: &str =
    "<NoncurrentVersionExpiration><NoncurrentDays>5</NoncurrentDays></NoncurrentVersionExpiration>";

pub fn foreign_id(name: &str) -> String {
    format!("0f8fad5b-d9cb-469f-a165-{name}")
}

/// A version from so many days ago. Its ETag is its name.
pub fn version(name: &str, days: Micros) -> Import {
    let date = (now() / DAY - days) * DAY + 123_000;
    Import {
        id: if name.starts_with("null") {
            "null".into()
        } else {
            foreign_id(name)
        },
        place: format!("{:016x}00000000", !date),
        date,
        etag: name.into(),
        ..Import::default()
    }
}

pub fn marker(name: &str, days: Micros) -> Import {
    Import {
        etag: String::new(),
        is_marker: true,
        ..version(name, days)
    }
}

pub fn replica(name: &str, days: Micros) -> Import {
    Import {
        own_etag: Some(hex::encode(Md5::checksum(name.as_bytes()))),
        is_replica: true,
        ..version(name, days)
    }
}

pub fn locked(import: Import, mode: Mode, days: Micros) -> Import {
    let until = (now() / DAY + days) * DAY;
    Import {
        retention: Some(Retention { mode, until }),
        ..import
    }
}

impl Rig {
    /// Puts a version of `a`, whose bytes are its ETag.
    pub fn import(&self, import: &Import) -> Request<'_> {
        let json = serde_json::to_string(import).unwrap();
        self.call("PUT /box/a")
            .header(HEADER, json)
            .body(import.etag.clone())
    }

    pub async fn get(&self, name: &str) -> Reply {
        self.call(&format!("GET /box/a?versionId={}", foreign_id(name)))
            .await
    }

    pub async fn names(&self) -> Vec<String> {
        let ids = self.call("GET /box?versions").await.ok().all("VersionId");
        Vec::from_iter(ids.iter().map(|id| id.replace(&foreign_id(""), "")))
    }
}

#[tokio::test(start_paused = true)]
async fn versions_take_their_places_in_any_order_and_answer_to_their_old_ids() {
    let all = [
        version("d", 1),
        marker("c", 2),
        version("b", 3),
        version("null", 4),
        version("a", 5),
    ];
    for order in [
        [0, 1, 2, 3, 4],
        [4, 3, 2, 1, 0],
        [1, 4, 0, 3, 2],
        [2, 1, 3, 0, 4],
    ] {
        let rig = Rig::versioned().await;
        for index in order.into_iter().chain(order) {
            rig.import(&all[index]).await.ok();
        }
        let rig = rig.restart().await;
        assert_eq!(rig.names().await, ["d", "c", "b", "null", "a"]);
        assert!(rig.versions().await.contains("T00:00:00.123Z"));
        for name in ["a", "b", "d"] {
            let reply = rig.get(name).await.ok();
            assert_eq!(
                (&*reply.body, reply.header("etag")),
                (name.as_bytes(), format!("\"{name}\""))
            );
            assert_eq!(reply.version(), foreign_id(name));
        }
        rig.get("e").await.refused("NoSuchVersion");
        let after = format!(
            "GET /box?versions&key-marker=a&version-id-marker={}",
            foreign_id("b")
        );
        assert_eq!(
            rig.call(&after).await.all("VersionId"),
            ["null".into(), foreign_id("a")]
        );

        let delete = async |id: &str| {
            rig.call(&format!("DELETE /box/a?versionId={id}"))
                .await
                .ok()
        };
        delete(&foreign_id("d")).await;
        assert_eq!(
            rig.call("GET /box/a").await.header("x-amz-version-id"),
            foreign_id("c")
        );
        delete(&foreign_id("c")).await;
        assert_eq!(rig.call("GET /box/a").await.body, "b");
        let own = rig.call("PUT /box/a").await.version();
        assert_eq!(rig.get("b").await.body, "b");
        check_usage(&*rig.backend).await.unwrap();
        for id in [
            foreign_id("a"),
            foreign_id("b"),
            foreign_id("b"),
            "null".into(),
            own,
        ] {
            delete(&id).await;
        }
        rig.assert_empty().await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_key_with_the_right_imports_and_an_append_key_only_brings_replicas() {
    let rig = Rig::versioned().await;
    rig.publish(&[statement("Allow", "*", "s3:*", &["", "/*"])])
        .await;
    for key in [None, Some("write"), Some("outsider")] {
        for import in [version("a", 1), replica("a", 1)] {
            rig.import(&import)
                .send_by(key)
                .await
                .refused("AccessDenied");
        }
        rig.call("GET /box?versions&import=true")
            .send_by(key)
            .await
            .refused("AccessDenied");
    }
    rig.import(&version("a", 1))
        .by("replicator")
        .await
        .refused("AccessDenied");
    rig.import(&version("a", 1)).by("importer").await.ok();
    rig.import(&replica("b", 2)).by("replicator").await.ok();
    assert_eq!(
        rig.get("b").await.header("x-amz-replication-status"),
        "REPLICA"
    );

    rig.set_policy(&[statement("Deny", "*", "s3:DeleteObject", &["/*"])])
        .await;
    rig.import(&marker("c", 0)).await.refused("AccessDenied");
    assert_eq!(rig.names().await, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn an_import_obeys_dates_quotas_and_the_longest_retention() {
    let rig = Rig::new().await;
    rig.import(&version("a", 1))
        .await
        .refused("InvalidBucketState");
    rig.set_versioning("Enabled").await;
    let year = locked(version("a", 1), Mode::Compliance, 365);
    rig.import(&year).await.refused("InvalidRequest");
    rig.enable_lock().await;
    rig.import(&year)
        .by("importer")
        .await
        .refused("AccessDenied");
    let at_the_end_of_time = Import {
        place: "0".repeat(24),
        ..version("a", 1)
    };
    for import in [version("a", -2), at_the_end_of_time, version("a b", 1)] {
        rig.import(&import).await.refused("InvalidArgument");
    }
    set_quota(&*rig.backend, "box", Some(1)).await.unwrap();
    for import in [version("a", 1), marker("a", 1)] {
        rig.import(&import).await.refused("QuotaExceeded");
    }
    assert!(rig.names().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_version_that_comes_again_keeps_its_bytes_and_gets_only_stronger_locks() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let held = Import {
        legal_hold: Some(true),
        ..version("a", 1)
    };
    rig.import(&locked(held, Mode::Governance, 10)).await.ok();
    let lock = async || {
        let reply = rig.get("a").await;
        assert_eq!(reply.body, "a");
        ["mode", "retain-until-date", "legal-hold"]
            .map(|name| reply.header(&format!("x-amz-object-lock-{name}")))
    };
    let first = lock().await;
    let lifted = Import {
        legal_hold: Some(false),
        ..version("a", 1)
    };
    for weaker in [
        lifted.clone(),
        locked(lifted.clone(), Mode::Governance, 9),
        locked(lifted.clone(), Mode::Compliance, 9),
    ] {
        rig.import(&weaker).body("other").await.ok();
        assert_eq!(lock().await, first);
    }
    rig.import(&locked(lifted, Mode::Compliance, 11)).await.ok();
    let [mode, until, hold] = lock().await;
    assert!(mode == "COMPLIANCE" && until > first[1] && hold == "ON");
    rig.import(&Import {
        etag: "other".into(),
        ..version("a", 1)
    })
    .await
    .refused("InvalidRequest");
    rig.import(&version("b", 1)).await.refused("InvalidRequest");
}

#[tokio::test(start_paused = true)]
async fn a_null_version_gives_way_only_to_a_newer_import_and_never_to_a_replica() {
    let rig = Rig::new().await;
    rig.import(&version("null-1", 5)).await.ok();
    rig.import(&version("null-0", 6))
        .await
        .refused("InvalidRequest");
    rig.import(&version("null-2", 4)).await.ok();
    rig.enable_lock().await;
    for _ in 0..2 {
        rig.import(&replica("null-3", 3))
            .by("replicator")
            .await
            .ok();
    }
    assert_eq!(
        rig.names().await,
        [version("null-3", 3).place, "null".into()]
    );
    rig.import(&Import {
        legal_hold: Some(true),
        ..version("null-2", 4)
    })
    .await
    .ok();
    rig.import(&version("null-4", 2))
        .await
        .refused("AccessDenied");
    assert_eq!(rig.call("GET /box/a?versionId=null").await.body, "null-2");
}

#[tokio::test(start_paused = true)]
async fn the_periods_of_an_import_count_from_its_date_and_those_of_a_replica_from_its_arrival() {
    for (make, left) in [(version as fn(&str, Micros) -> Import, 1), (replica, 2)] {
        let rig = Rig::versioned().await;
        rig.set_rule("box", NONCURRENT).await;
        rig.import(&version("a", 30)).await.ok();
        rig.import(&make("b", 20)).await.ok();
        expire_all(&*rig.backend, now() + 4 * DAY).await.unwrap();
        assert_eq!(rig.names().await.len(), left);
        rig.import(&make("c", 40)).await.ok();
        expire_all(&*rig.backend, now() + 4 * DAY).await.unwrap();
        assert_eq!(rig.names().await.len(), 2 * left - 1);
        expire_all(&*rig.backend, now() + 7 * DAY).await.unwrap();
        assert_eq!(rig.names().await, ["b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_goes_on_where_it_broke_off_and_outlasts_a_recovery_with_its_foreign_etag() {
    let rig = Rig::versioned().await;
    rig.import(&version("b", 1)).await.ok();
    let json = serde_json::to_string(&version("a", 2)).unwrap();
    let begin = async || {
        rig.call("POST /box/a?uploads")
            .header(HEADER, &json)
            .await
            .all("UploadId")
    };
    let id = begin().await;
    let url = format!("/box/a?uploadId={}", id[0]);
    let part = || rig.call(&format!("PUT {url}&partNumber=1")).body("part");
    part().by("write").await.refused("AccessDenied");
    let xml = completion(&[(1, part().await.header("etag"))]);
    assert_eq!(begin().await, id);
    let complete = || rig.call(&format!("POST {url}")).body(xml.clone());
    complete().by("write").await.refused("AccessDenied");
    assert_eq!(complete().await.version(), foreign_id("a"));

    let alias = rig.chunks(Kind::Alias.prefix()).await.remove(0);
    rig.lose(&alias.key).await;
    let (rig, report) = rig.recover().await;
    assert_eq!(report.lost_chunks, [""; 0]);
    let reply = rig.get("a").await;
    assert_eq!(
        (&*reply.body, &*reply.header("etag")),
        (&b"part"[..], "\"a\"")
    );
}
