//! Stored keys, their expiry, and revocations. A second front stands in for another gateway.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::bodies::streamed;
use super::policy_text::{policy, statement};
use super::request::{Reply, Request, SECRET};
use super::rig::{MIB, Rig, pattern, resources, salvaged};
use crate::offline::Salvage;
use crate::s3::model::names::Kind;
use crate::s3::{Front, KeyAdmin, KeyRole, KeyState, KeyTerms, Keys, NewKey, Resources};
use crate::{Compose, ErrorKind};

const HOUR: Duration = Duration::from_secs(3600);

impl Rig {
    pub fn key_admin(&self) -> KeyAdmin {
        KeyAdmin {
            backend: self.backend.clone(),
            file: resources().keys,
            master_keys: resources().master_keys,
            is_served: true,
        }
    }

    /// A key of the `write` role.
    pub async fn create_key(&self, name: &str, lifetime: Option<Duration>) -> NewKey {
        let terms = KeyTerms::new(name, KeyRole::Write);
        self.key_admin().create(terms, lifetime).await.unwrap()
    }

    pub async fn revoke(&self, access_key: &str) {
        self.key_admin().revoke(access_key, false).await.unwrap();
    }

    /// Another front, whose keys file has one entry with these lines.
    fn front_with_key(&self, lines: &str) -> Front {
        let text = format!("[[key]]\nsecret_key = '{SECRET}'\nrole = 'admin'\n{lines}");
        let keys = Arc::new(Keys::parse(&text).unwrap());
        let resources = Resources {
            keys: Arc::new(move || keys.clone()),
            ..resources()
        };
        Front::new(self.backend.clone(), resources).unwrap()
    }

    async fn state_of(&self, key: &NewKey) -> KeyState {
        let mut keys = self.key_admin().list().await.unwrap().into_iter();
        let listed = keys.find(|listed| listed.access_key == key.info.access_key);
        listed.unwrap().state
    }
}

impl Request<'_> {
    pub fn with_key(self, key: &NewKey) -> Self {
        let mut request = self.by(key.info.access_key.clone().leak());
        request.secret = key.secret_key.clone().leak();
        request
    }
}

impl Reply {
    #[track_caller]
    pub fn key_refused(self, cause: &str) {
        assert!(self.all("Message").concat().contains(cause), "{self:?}");
        assert_eq!(self.status, 403);
        self.refused("InvalidAccessKeyId");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_key_works_at_once_within_its_terms_and_after_a_power_cut() {
    let rig = Rig::new().await;
    rig.call("PUT /other").await.ok();
    rig.call("GET /box")
        .by("nobody")
        .await
        .key_refused("unknown");
    let mut terms = KeyTerms::new("nightly", KeyRole::Append);
    terms.buckets = Some(vec!["b*".into()]);
    let key = rig.key_admin().create(terms.clone(), None).await.unwrap();
    rig.call("PUT /box/a").with_key(&key).await.ok();

    let rig = rig.restart().await;
    rig.call("GET /box/a").with_key(&key).await.ok();
    for line in ["DELETE /box/a", "PUT /other/a"] {
        rig.call(line).with_key(&key).await.refused("AccessDenied");
    }
    let mut forged = rig.call("GET /box/a").with_key(&key);
    forged.secret = "";
    forged.await.refused("SignatureDoesNotMatch");
    let mut listed = rig.key_admin().list().await.unwrap();
    listed.retain(|key| !key.is_in_file);
    assert_eq!(listed, [key.info]);
    assert_eq!(listed[0].terms, Some(terms));
}

#[tokio::test(start_paused = true)]
async fn a_revocation_holds_at_every_front_once_it_has_returned() {
    let rig = Rig::new().await;
    let other = Front::new(rig.backend.clone(), resources()).unwrap();
    let stored = rig.create_key("stored", None).await;
    let by_stored = |front| Request::new(front, "GET /box").with_key(&stored);
    let by_file = |front| Request::new(front, "GET /box").by("write");
    for front in [&rig.front, &other] {
        by_stored(front).await.ok();
    }
    rig.revoke(&stored.info.access_key).await;
    for front in [&rig.front, &other] {
        by_stored(front).await.key_refused("revoked");
        let presigned = by_stored(front).presigned(60).send();
        presigned.await.key_refused("revoked");
        by_file(front).await.ok();
    }
    rig.revoke("write").await;
    for front in [&rig.front, &other] {
        by_file(front).await.key_refused("revoked");
    }
    assert_eq!(rig.state_of(&stored).await, KeyState::Revoked);
    let records = rig.chunks(String::new()).await;
    assert!(!format!("{records:?}").contains(&stored.secret_key));
}

#[tokio::test(start_paused = true)]
async fn a_revocation_ends_the_uploads_and_downloads_of_its_key_and_no_others() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body(pattern(1, 8 * MIB)).await.ok();
    let slow_put = |line, access_key| {
        let late = stream::once(async {
            sleep(Duration::from_secs(10)).await;
            io::Result::Ok(Bytes::from("late"))
        });
        let request = rig.call(line).by(access_key).body("late");
        request.sending(streamed(late)).into_future()
    };
    let slow_get = async |access_key| {
        let request = rig.call("GET /box/a").by(access_key).signed();
        let response = request.start().await;
        assert_eq!(response.headers()["content-length"], (8 * MIB).to_string());
        let pieces = response.into_body().then(async |piece| {
            sleep(Duration::from_secs(3)).await;
            piece
        });
        pieces.map_ok(Vec::from).try_concat().await.unwrap().len()
    };
    let revoke = async {
        sleep(Duration::from_millis(1500)).await;
        rig.revoke("write").await;
    };
    let (cut_put, put, cut_bytes, bytes, ()) = tokio::join!(
        slow_put("PUT /box/b", "write"),
        slow_put("PUT /box/c", "admin"),
        slow_get("write"),
        slow_get("admin"),
        revoke
    );
    cut_put.key_refused("revoked");
    put.ok();
    assert!(cut_bytes < 8 * MIB);
    assert_eq!(bytes, 8 * MIB);
    rig.call("GET /box/b").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn a_name_is_never_used_twice() {
    let rig = Rig::new().await;
    let admin = rig.key_admin();
    let create = |name| admin.create(KeyTerms::new(name, KeyRole::Read), None);
    let (first, second) = tokio::join!(create("team"), create("team"));
    assert_ne!(first.is_ok(), second.is_ok());
    rig.revoke(&first.or(second).unwrap().info.access_key).await;
    rig.revoke("write").await;
    for name in ["team", "read"] {
        let refusal = create(name).await.unwrap_err();
        assert!(refusal.to_string().contains("has or had the name"));
    }
    for name in ["team", "write"] {
        let front = rig.front_with_key(&format!("access_key = 'new'\nname = '{name}'"));
        let reply = Request::new(&front, "GET /box").by("new").await;
        reply.key_refused("another key has or had");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_access_key_is_revoked_only_on_request() {
    let rig = Rig::new().await;
    let front = rig.front_with_key("access_key = 'elsewhere'");
    let request = || Request::new(&front, "GET /box").by("elsewhere");
    let admin = rig.key_admin();
    let refusal = admin.revoke("elsewhere", false).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotFound);
    request().await.ok();
    let first = admin.revoke("elsewhere", true).await.unwrap();
    request().await.key_refused("revoked");
    assert_eq!(admin.revoke("elsewhere", false).await.unwrap(), first);
}

#[tokio::test(start_paused = true)]
async fn a_name_or_a_secret_is_never_taken_for_an_unknown_access_key() {
    let rig = Rig::new().await;
    let key = rig.create_key("team", None).await;
    let before = rig.chunks(String::new()).await;
    for (text, access_key) in [
        ("team", key.info.access_key.as_str()),
        (key.secret_key.as_str(), key.info.access_key.as_str()),
        (SECRET, "admin"),
    ] {
        let refusal = rig.key_admin().revoke(text, true).await.unwrap_err();
        // The audit log leaves out the argument of a call that ends so.
        assert_eq!(refusal.kind(), ErrorKind::NotFound);
        let message = refusal.to_string();
        assert!(message.contains(access_key), "{message}");
        assert!(!message.contains(&key.secret_key), "{message}");
    }
    assert_eq!(rig.chunks(String::new()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_server_without_s3_revokes_only_the_keys_that_it_knows() {
    let rig = Rig::new().await;
    let key = rig.create_key("team", None).await;
    let node = KeyAdmin {
        is_served: false,
        ..rig.key_admin()
    };
    let refusal = node.revoke("elsewhere", true).await.unwrap_err();
    assert!(refusal.to_string().contains("does not serve S3"));
    node.revoke(&key.info.access_key, true).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_key_of_the_file_expires_at_its_date() {
    let rig = Rig::new().await;
    for (year, status) in [(2020, 403), (2200, 200)] {
        let front = rig.front_with_key(&format!("access_key = 'a'\nexpires = {year}-01-01"));
        let reply = Request::new(&front, "GET /box").by("a").await;
        assert_eq!(reply.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stored_key_expires_after_its_lifetime() {
    let rig = Rig::new().await;
    let key = rig.create_key("brief", Some(HOUR)).await;
    sleep(HOUR * 3 / 4).await;
    rig.call("GET /box").with_key(&key).await.ok();
    sleep(HOUR / 2).await;
    let reply = rig.call("GET /box").with_key(&key).await;
    reply.key_refused("expired");
    assert_eq!(rig.state_of(&key).await, KeyState::Expired);
}

#[tokio::test(start_paused = true)]
async fn an_overwrite_that_is_kept_open_does_not_outlast_its_key() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("kept").await.ok();
    let key = rig.create_key("brief", Some(HOUR / 60)).await;
    let late = stream::once(async {
        sleep(HOUR / 15).await;
        io::Result::Ok(Bytes::from("late"))
    });
    let put = rig.call("PUT /box/a").with_key(&key).body("late");
    put.sending(streamed(late)).await.key_refused("expired");
    assert_eq!(rig.call("GET /box/a").await.body, "kept");
}

#[tokio::test(start_paused = true)]
async fn no_recovery_brings_a_revoked_key_back() {
    for damage in ["none", "the old record is back", "the revocation is lost"] {
        let rig = Rig::new().await;
        let kept = rig.create_key("kept", None).await;
        let stolen = rig.create_key("stolen", None).await;
        rig.remember().await;
        for access_key in [&*stolen.info.access_key, "write"] {
            rig.revoke(access_key).await;
            if damage == "the revocation is lost" {
                rig.lose(&(Kind::Revocation.prefix() + access_key)).await;
            }
        }
        let brings_back = damage == "the old record is back";
        rig.bring_back(&[Kind::Key], brings_back).await;
        let (rig, _) = rig.recover().await;
        let list = || rig.call("GET /box");
        list().with_key(&kept).await.ok();
        list().with_key(&stolen).await.key_refused("revoked");
        list().by("write").await.key_refused("revoked");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_of_a_newer_release_costs_only_its_key_and_can_be_revoked() {
    let rig = Rig::new().await;
    let mut keys = Vec::new();
    for (name, newer) in [("later", r#""_":2"#), ("wider", r#""_":1,"new":true"#)] {
        keys.push(rig.create_key(name, None).await);
        let chunk_key = Kind::Key.prefix() + name;
        let chunk = rig.backend.stat(&chunk_key).await.unwrap();
        let text = chunk.attributes["s3"].replace(r#""_":1"#, newer);
        let compose = Compose::new().attribute("s3", text);
        rig.backend.compose(&chunk_key, compose).await.unwrap();
    }
    let rig = rig.restart().await;
    let list = |index: usize| rig.call("GET /box").with_key(&keys[index]);
    list(0).await.key_refused("unknown");
    list(1).await.ok();
    let before = rig.chunks(Kind::Key.prefix()).await;
    rig.revoke(&keys[1].info.access_key).await;
    list(1).await.key_refused("revoked");
    assert_eq!(rig.chunks(Kind::Key.prefix()).await[1..], before[1..]);
}

#[tokio::test(start_paused = true)]
async fn a_salvage_has_the_objects_and_no_key() {
    let rig = Rig::new().await;
    let key = rig.create_key("team", None).await;
    rig.revoke("write").await;
    rig.call("PUT /box/a").with_key(&key).await.ok();
    rig.store.close().await.unwrap();
    let salvage = Salvage::open(rig.rack.clone()).await.unwrap();
    let found = salvaged(&salvage).await;
    let names = Vec::from_iter(found.iter().map(|found| &found.chunk.key));
    assert_eq!(names, ["s3://box/a"]);
    assert!(!format!("{found:?}").contains(&key.secret_key));
}

#[tokio::test(start_paused = true)]
async fn an_access_key_in_the_wrong_case_or_in_place_of_a_name_is_refused() {
    let rig = Rig::new().await;
    let access_key = rig.create_key("analysts", None).await.info.access_key;
    let revoked = rig
        .key_admin()
        .revoke(&access_key.to_lowercase(), true)
        .await;
    assert!(revoked.unwrap_err().to_string().contains(&access_key));
    sleep(Duration::from_secs(5)).await;
    let denial = policy(&[statement("Deny", &access_key, "s3:GetObject", &["/*"])]);
    let put = rig.call("PUT /box?policy").body(denial);
    put.await.says("MalformedPolicy", "user/analysts");
}
