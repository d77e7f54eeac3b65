//! Replication from one store to another. The simulator adds crashes and lost replies.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::damage::EXPIRE;
use super::encrypting::{Owner, key};
use super::imported_versions::version;
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern, resources};
use super::sites::{ENABLED, access, rules};
use crate::s3::model::expiry::expire_all;
use crate::s3::model::import::IDENTITY_HEADER;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{DAY, now};
use crate::s3::{Front, KeyFile, Resources, replication_advice};

const STATUS: &str = "x-amz-replication-status";

impl Rig {
    async fn status_of(&self, key: &str) -> String {
        self.call(&format!("HEAD /box/{key}")).await.header(STATUS)
    }

    async fn keys(&self) -> Vec<String> {
        self.call("GET /box?versions").await.all("Key")
    }

    async fn retain(&self, key: &str, days: i64) {
        let until = iso_time(now() + days * DAY);
        let xml = format!(
            "<Retention><Mode>COMPLIANCE</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
        );
        self.call(&format!("PUT /box/{key}?retention"))
            .body(xml)
            .await
            .ok();
    }
}

#[tokio::test(start_paused = true)]
async fn earlier_and_later_versions_arrive_as_they_are_and_then_nothing_moves() {
    let [near, far] = [Rig::new().await, Rig::new().await];
    near.call("PUT /box/a").body("before versioning").await.ok();
    near.enable_lock().await;
    far.enable_lock().await;
    near.import(&version("old", 9)).await.ok();
    near.put_parts("/box/parts", &[pattern(1, 5 * MIB), pattern(2, 9)])
        .await;
    let wire = far.wire();
    let _running = near.replicate(&wire, "replicator").await;
    assert_eq!(near.status_of("a").await, "PENDING");
    near.call("PUT /box/b")
        .header("x-amz-meta-a", "b")
        .header("x-amz-tagging", "a=1")
        .await
        .ok();
    near.call("DELETE /box/a").await.ok();
    near.assert_catches_up().await;
    assert_eq!(near.versions().await, far.versions().await);
    assert_eq!(
        [near.status_of("b").await, far.status_of("b").await],
        ["COMPLETED", "REPLICA"]
    );
    assert_eq!(
        far.call("GET /box/parts?partNumber=2").await.body,
        pattern(2, 9)
    );

    near.retain("parts", 9).await;
    near.call("DELETE /box/b?tagging").await.ok();
    near.call("DELETE /box/a?versionId=null").await.ok();
    near.assert_catches_up().await;
    assert_eq!(
        far.call("GET /box/parts?retention").await.all("Mode"),
        ["COMPLIANCE"]
    );
    assert!(far.call("GET /box/b?tagging").await.all("Tag").is_empty());
    assert_eq!(
        far.call("GET /box/a?versionId=null").await.body,
        "before versioning"
    );

    near.replication_after(3600).await;
    let activity = || (wire.requests.load(Ordering::Relaxed), near.rack.requests());
    let before = activity();
    near.replication_after(3600).await;
    assert_eq!(activity(), before);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_reported_and_no_rule_expires_what_it_holds_up() {
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    let older = "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>";
    near.set_rule("box", &format!("{EXPIRE}{older}")).await;
    let wire = far.wire();
    wire.is_cut.store(true, Ordering::Relaxed);
    near.call("PUT /box/a").await.ok();
    let running = near.replicate(&wire, "replicator").await;
    expire_all(&*near.backend, now() + 9 * DAY).await.unwrap();
    near.call("PUT /box/a").await.ok();

    let report = near.replication_after(1000).await;
    assert_eq!(report.backlog, 2);
    // The host's clock stands still here, so the store's runs a tenth slower.
    assert!(report.backlog_age_seconds.abs_diff(900) < 10, "{report:?}");
    let advice = replication_advice(&*near.backend).await;
    assert!(
        advice[0].problem.contains("has 2 versions")
            && advice[0].problem.contains("the wire is cut"),
        "{advice:?}"
    );
    assert_eq!(near.status_of("a").await, "PENDING");
    expire_all(&*near.backend, now() + 9 * DAY).await.unwrap();
    assert_eq!(near.keys().await.len(), 2);

    drop(running);
    let near = near.restart().await;
    let _running = near.keep_up_over(&wire, resources());
    wire.is_cut.store(false, Ordering::Relaxed);
    near.assert_catches_up().await;
    assert_eq!(replication_advice(&*near.backend).await, []);
    assert_eq!(near.versions().await, far.versions().await);
    expire_all(&*near.backend, now() + 9 * DAY).await.unwrap();
    near.call("GET /box/a").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn a_version_that_is_refused_holds_up_no_other_and_goes_once_the_cause_is_mended() {
    let [near, far] = [Rig::new().await, Rig::versioned().await];
    near.enable_lock().await;
    near.call("PUT /box/a").await.ok();
    near.retain("a", 9).await;
    near.call("PUT /box/b").await.ok();
    let _running = near.replicate(&far.wire(), "replicator").await;
    let report = near.replication_after(60).await;
    assert!(report.backlog == 1 && report.error.unwrap().contains("object lock is not enabled"));
    assert_eq!(near.status_of("a").await, "FAILED");
    near.call("PUT /box/a").await.ok();
    near.replication_after(3).await;
    assert_eq!(far.keys().await, ["a", "b"]);

    far.enable_lock().await;
    near.replication_after(300).await;
    near.assert_catches_up().await;
    assert_eq!(near.versions().await, far.versions().await);
}

#[tokio::test(start_paused = true)]
async fn no_destination_is_used_that_could_not_keep_a_second_copy() {
    let [near, far] = [Rig::versioned().await, Rig::new().await];
    near.call("PUT /box/a").await.ok();
    let wire = far.wire();
    let _running = near.replicate(&wire, "admin").await;
    assert!(
        near.replication_after(60)
            .await
            .error
            .unwrap()
            .contains("needs versioning")
    );
    *wire.far_end.lock() = near.other_front();
    assert!(
        near.replication_after(60)
            .await
            .error
            .unwrap()
            .contains("this very store")
    );
    assert_eq!(near.status_of("a").await, "PENDING");
}

#[tokio::test(start_paused = true)]
async fn all_is_sent_again_to_a_bucket_that_was_made_anew_and_after_a_recovery() {
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    near.call("PUT /box/a").await.ok();
    let wire = far.wire();
    let running = near.replicate(&wire, "replicator").await;
    near.assert_catches_up().await;
    let rebuilt = Rig::versioned().await;
    *wire.far_end.lock() = rebuilt.other_front();
    near.call("PUT /box/b").await.ok();
    near.assert_catches_up().await;
    assert_eq!(rebuilt.keys().await, ["a", "b"]);

    drop(running);
    near.call("PUT /box/c").await.ok();
    near.lose(&near.chunks(Kind::Work.prefix()).await[0].key)
        .await;
    let (near, _) = near.recover().await;
    let _running = near.keep_up_over(&wire, resources());
    near.assert_catches_up().await;
    assert_eq!(rebuilt.keys().await, ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_gets_no_writes_is_sent_again_to_a_new_or_recovered_site() {
    let [near, far, rebuilt] = [
        Rig::versioned().await,
        Rig::versioned().await,
        Rig::versioned().await,
    ];
    near.call("PUT /box/a").await.ok();
    let wire = far.wire();
    let _running = near.replicate(&wire, "replicator").await;
    near.assert_catches_up().await;
    drop(far);
    *wire.far_end.lock() = rebuilt.other_front();
    let key = access("far", "replicator");
    near.remotes().add("far", key, true).await.unwrap();
    near.assert_catches_up().await;
    assert_eq!(rebuilt.keys().await, ["a"]);

    rebuilt
        .lose(&rebuilt.chunks(Kind::Current.prefix()).await[0].key)
        .await;
    let identity = async |rig: &Rig| rig.call("HEAD /box").await.header(IDENTITY_HEADER);
    let before = identity(&rebuilt).await;
    let (recovered, _) = rebuilt.recover().await;
    assert_ne!(identity(&recovered).await, before);
    *wire.far_end.lock() = recovered.other_front();
    near.replication_after(24 * 3600).await;
    near.assert_catches_up().await;
    assert_eq!(recovered.keys().await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_was_never_enabled_is_not_shown_as_up_to_date() {
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    near.call("PUT /box/a").await.ok();
    let key = access("far", "replicator");
    near.remotes().add("far", key, false).await.unwrap();
    let paused = rules(&["<Status>Disabled</Status>"]);
    near.call("PUT /box?replication").body(paused).await.ok();
    let _running = near.keep_up_over(&far.wire(), resources());
    assert!(near.replication_after(60).await.is_scanning);
    assert!(
        replication_advice(&*near.backend).await[0]
            .problem
            .contains("disabled")
    );
}

#[tokio::test(start_paused = true)]
async fn a_retention_that_another_kind_of_server_cannot_take_fails() {
    let [near, far] = [Rig::new().await, Rig::new().await];
    near.enable_lock().await;
    far.lock_for_a_day_by_default().await;
    let wire = far.wire();
    wire.is_plain.store(true, Ordering::Relaxed);
    near.call("PUT /box/a").await.ok();
    let _running = near.replicate(&wire, "admin").await;
    near.assert_catches_up().await;
    let until = iso_time(now() + 90 * DAY);
    let xml = format!(
        "<Retention><Mode>GOVERNANCE</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
    );
    near.call("PUT /box/a?retention").body(xml).await.ok();
    near.replication_after(60).await;
    assert_eq!(near.status_of("a").await, "FAILED");
}

#[tokio::test(start_paused = true)]
async fn a_paused_rule_keeps_its_backlog_and_a_removed_one_drops_it() {
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    let wire = far.wire();
    near.call("PUT /box/b/earlier").await.ok();
    near.remotes()
        .add("far", access("far", "replicator"), false)
        .await
        .unwrap();
    let set = async |of_b: &str| {
        let a = format!(
            "{ENABLED}<Filter><Prefix>a/</Prefix></Filter><DeleteMarkerReplication><Status>Disabled</Status></DeleteMarkerReplication>"
        );
        let b = format!("<Status>{of_b}</Status><Prefix>b/</Prefix>");
        near.call("PUT /box?replication")
            .body(rules(&[&a, &b]))
            .await
            .ok();
    };
    set("Disabled").await;
    let _running = near.keep_up_over(&wire, resources());
    for line in [
        "PUT /box/a/1",
        "DELETE /box/a/1",
        "PUT /box/b/1",
        "PUT /box/c",
    ] {
        near.call(line).await.ok();
    }
    assert_eq!(near.replication_after(60).await.backlog, 1);
    assert_eq!(far.keys().await, ["a/1"]);
    set("Enabled").await;
    near.assert_catches_up().await;
    assert_eq!(far.keys().await, ["a/1", "b/1", "b/earlier"]);

    wire.is_cut.store(true, Ordering::Relaxed);
    near.call("PUT /box/b/2").await.ok();
    assert!(near.remotes().remove("far").await.is_err());
    near.call("DELETE /box?replication").await.ok();
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    near.remotes().remove("far").await.unwrap();
    for kind in [Kind::Work, Kind::Progress, Kind::Remote] {
        assert_eq!(near.chunks(kind.prefix()).await, []);
    }
}

#[tokio::test(start_paused = true)]
async fn rules_need_an_admin_of_all_buckets_a_remote_and_versioning() {
    let rig = Rig::new().await;
    let put = |xml: String| rig.call("PUT /box?replication").body(xml);
    put(rules(&[ENABLED])).await.refused("InvalidRequest");
    rig.set_versioning("Enabled").await;
    put(rules(&[ENABLED])).await.refused("InvalidArgument");
    rig.remotes()
        .add("far", access("far", "admin"), false)
        .await
        .unwrap();
    assert!(
        rig.remotes()
            .add("far", access("other", "admin"), false)
            .await
            .is_err()
    );
    let by_tag = format!("{ENABLED}<Filter><Tag><Key>a</Key><Value>b</Value></Tag></Filter>");
    put(rules(&[&by_tag])).await.refused("NotImplemented");
    put(rules(&[ENABLED, &format!("{ENABLED}<Prefix>a</Prefix>")]))
        .await
        .refused("InvalidRequest");
    rig.call("PUT /other").await.ok();
    for line in ["PUT /other?replication", "DELETE /other?replication"] {
        rig.call(line)
            .body(rules(&[ENABLED]))
            .by("outsider")
            .await
            .refused("AccessDenied");
    }

    put(rules(&[ENABLED])).await.ok();
    let shown = rig.call("GET /box?replication").await.ok().body;
    put(String::from_utf8(shown.to_vec()).unwrap()).await.ok();
    assert_eq!(rig.call("GET /box?replication").await.body, shown);
    let suspend = "<VersioningConfiguration><Status>Suspended</Status></VersioningConfiguration>";
    rig.call("PUT /box?versioning")
        .body(suspend)
        .await
        .refused("InvalidBucketState");
    rig.call("DELETE /box")
        .by("write")
        .await
        .refused("AccessDenied");
    rig.call("DELETE /box").await.ok();
    assert_eq!(rig.remotes().list().await.unwrap()[0].buckets, []);
}

#[tokio::test(start_paused = true)]
async fn another_kind_of_server_ends_with_the_newest_version_on_top_and_gets_longer_locks() {
    let [near, far] = [Rig::new().await, Rig::new().await];
    near.enable_lock().await;
    far.enable_lock().await;
    let wire = far.wire();
    wire.is_plain.store(true, Ordering::Relaxed);
    near.call("PUT /box/a").body("newest").await.ok();
    let _running = near.replicate(&wire, "admin").await;
    near.assert_catches_up().await;
    near.import(&version("older", 9)).await.ok();
    near.retain("a", 9).await;
    near.assert_catches_up().await;
    assert_eq!(far.call("GET /box/a").await.body, "newest");
    assert_eq!(far.keys().await.len(), 3);

    near.retain("a", 20).await;
    near.call("DELETE /box?replication").await.ok();
    near.call("PUT /box?replication")
        .body(rules(&[ENABLED]))
        .await
        .ok();
    near.assert_catches_up().await;
    assert_eq!(far.keys().await.len(), 3);
    let until = async |rig: &Rig| rig.call("GET /box/a?retention").await.ok().body;
    assert_eq!(until(&far).await, until(&near).await);
}

#[tokio::test(start_paused = true)]
async fn neither_an_encrypted_object_nor_the_remotes_secret_is_left_as_plaintext() {
    let with_key = |byte| {
        let file = Arc::new(KeyFile::parse(&key(byte)).unwrap());
        Resources {
            master_keys: Arc::new(move || file.clone()),
            ..resources()
        }
    };
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    let wire = far.wire();
    drop(near.replicate(&wire, "replicator").await);
    let near = near.encrypting();
    let _running = near.keep_up_over(&wire, with_key(1));
    near.call("PUT /box/a").body("private").await.ok();
    near.call("PUT /box/b").keyed(Owner::Client(9)).await.ok();
    assert_eq!(near.replication_after(60).await.backlog, 2);
    assert!(far.keys().await.is_empty());
    let remote = near.chunks(Kind::Remote.prefix()).await;
    assert!(!remote[0].attributes["s3"].contains("\"secret\""));

    *wire.far_end.lock() = Arc::new(Front::new(far.store.private(), with_key(1)).unwrap());
    assert!(
        near.replication_after(600)
            .await
            .error
            .unwrap()
            .contains("a client's key")
    );
    let far = far.encrypting();
    assert_eq!(
        far.call("GET /box/a")
            .await
            .encrypted_by(Owner::Server)
            .body,
        "private"
    );
    assert_eq!(near.replication_after(0).await.backlog, 1);
}

#[tokio::test(start_paused = true)]
async fn another_kind_of_server_gets_no_key_that_it_may_take_for_another_or_leave_unversioned() {
    let [near, far] = [Rig::versioned().await, Rig::versioned().await];
    let wire = far.wire();
    wire.is_plain.store(true, Ordering::Relaxed);
    for (key, bytes) in [("/a", "a"), ("b/", "b"), ("directory/", "")] {
        near.call(&format!("PUT /box/{key}")).body(bytes).await.ok();
    }
    let _running = near.replicate(&wire, "admin").await;
    assert!(
        near.replication_after(60)
            .await
            .error
            .unwrap()
            .contains("slash")
    );
    assert_eq!(far.keys().await, ["directory/"]);
}
