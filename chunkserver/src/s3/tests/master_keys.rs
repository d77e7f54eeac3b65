//! Master keys that are missing, wrong, rotated or lost, at one front and at several.

use std::sync::Arc;
use std::time::Duration;

use super::encrypting::Owner::{Client, Server};
use super::encrypting::{Gateway, fingerprint, key};
use super::rig::Rig;
use crate::s3::model::names::Kind;
use crate::s3::{KeyAdmin, KeyFile, KeyRole, KeyTerms};
use crate::{ChunkInfo, WorkerState};

fn retire(byte: u8) -> String {
    format!("retire {}\n", fingerprint(byte))
}

impl Rig {
    /// A rig with the master key 1, and the object `/box/a` under it.
    async fn with_object() -> Self {
        let rig = Self::new().await.encrypting();
        rig.put_keyed("/box/a", Server, &["kept".into()]).await;
        rig
    }

    async fn key_records(&self) -> Vec<ChunkInfo> {
        self.chunks(Kind::StoreKey.prefix()).await
    }

    /// Whether a server that starts with this master key alone reads `/box/a`.
    async fn is_opened_by(&self, master: u8) -> bool {
        self.gateway(&key(master)).call("GET /box/a").await.body == "kept"
    }
}

impl Gateway {
    async fn assert_serves(&self) {
        assert_eq!(self.call("GET /box/a").await.body, "kept");
        self.call("PUT /box/new").await.encrypted_by(Server);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_with_a_missing_or_a_wrong_key_says_so_and_harms_nothing() {
    let rig = Rig::new().await;
    rig.call("PUT /box/plain").body("plain").await.ok();
    let (url, _) = rig.upload("/box/begun", &[]).await;
    let rig = rig.encrypting();
    rig.put_keyed("/box/a", Server, &["kept".into()]).await;
    let before = rig.chunks(String::new()).await;
    let needed = format!(
        "needs the master key with the fingerprint {}",
        fingerprint(1)
    );
    for file in [String::new(), key(2), key(2) + &retire(1)] {
        let server = rig.gateway(&file);
        for request in [
            server.call("PUT /box/b"),
            server.call("PUT /box/b").keyed(Client(9)),
            server.call("PUT /box/b").copying("box/plain", Server),
            server.call("POST /box/b?uploads"),
            server.call(&format!("PUT {url}&partNumber=1")),
            server.call("GET /box/a"),
        ] {
            request.await.says("ServiceUnavailable", &needed);
        }
        server.front.vault().seal("test", b"").await.unwrap_err();
        assert_eq!(server.call("GET /box/plain").await.body, "plain");
        server.call("HEAD /box/a").await.encrypted_by(Server);
        assert_eq!(server.call("GET /_health").send().await.status, 200);
        assert_eq!(server.call("GET /_health/write").send().await.status, 503);
        assert!(server.tend().await.unwrap_err().contains(&needed));
        assert_eq!(rig.chunks(String::new()).await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_shows_a_lockout_until_the_right_key_is_reloaded() {
    let rig = Rig::with_object().await;
    let server = rig.gateway(&key(2));
    let state_soon = async || {
        tokio::time::sleep(Duration::from_secs(6)).await;
        let mut workers = rig.store.status().await.unwrap().workers.into_iter();
        workers
            .find(|worker| worker.name == "s3_encryption")
            .unwrap()
            .state
    };
    let watch = async {
        assert_eq!(state_soon().await, WorkerState::Failing);
        server.set_file(&key(1));
        assert_eq!(state_soon().await, WorkerState::Idle);
        server.assert_serves().await;
        // A bad reload stops puts, so that it is noticed before a restart, but no reads.
        server.set_file(&key(2));
        assert_eq!(state_soon().await, WorkerState::Failing);
        server
            .call("PUT /box/b")
            .await
            .refused("ServiceUnavailable");
        assert_eq!(server.call("GET /box/a").await.body, "kept");
    };
    tokio::select! {
        () = server.front.keep_up() => unreachable!(),
        () = watch => {}
    }
}

#[tokio::test(start_paused = true)]
async fn gateways_rotate_the_master_key_one_by_one_and_rewrite_no_object() {
    let rig = Rig::with_object().await;
    let chunk_key = Kind::Current.prefix_in("box") + "a";
    let object = rig.backend.stat(&chunk_key).await.unwrap();
    let gateways = [rig.gateway(&key(1)), rig.gateway(&key(1))];
    for file in [key(1) + &key(2), key(2), key(2) + &retire(1)] {
        assert!(rig.is_opened_by(1).await);
        for gateway in &gateways {
            gateway.reload(&file).await.unwrap();
            for gateway in &gateways {
                gateway.tend().await.unwrap();
                gateway.assert_serves().await;
            }
        }
    }
    // A gateway that was down meanwhile does not bring the old key back.
    let late = rig.gateway(&(key(1) + &key(2)));
    late.tend().await.unwrap();
    late.assert_serves().await;
    let rig = rig.restart().await;
    assert!(rig.is_opened_by(2).await);
    assert!(!rig.is_opened_by(1).await);
    assert_eq!(rig.backend.stat(&chunk_key).await.unwrap(), object);
}

#[tokio::test(start_paused = true)]
async fn gateways_that_retire_each_others_key_leave_one() {
    let rig = Rig::with_object().await;
    rig.gateway(&(key(1) + &key(2))).tend().await.unwrap();
    let first = rig.gateway(&(key(1) + &retire(2)));
    let second = rig.gateway(&(key(2) + &retire(1)));
    let (one, other) = tokio::join!(first.tend(), second.tend());
    assert_ne!(one.is_ok(), other.is_ok());
    assert_ne!(rig.is_opened_by(1).await, rig.is_opened_by(2).await);
}

#[tokio::test(start_paused = true)]
async fn gateways_that_start_together_make_one_store_key() {
    for (other_key, successes) in [(1, 2), (2, 1)] {
        let rig = Rig::new().await;
        let first = rig.gateway(&key(1));
        let second = rig.gateway(&key(other_key));
        let puts = [first.call("PUT /box/a"), second.call("PUT /box/b")];
        let replies = futures::future::join_all(puts.map(IntoFuture::into_future)).await;
        let succeeded = replies.iter().filter(|reply| reply.status == 200);
        assert_eq!(succeeded.count(), successes);
        assert_eq!(rig.key_records().await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_goes_on_without_a_lost_key_and_takes_it_back_if_it_is_found() {
    let rig = Rig::with_object().await;
    let server = rig.gateway(&format!("{}lost {}", key(2), fingerprint(1)));
    server
        .call("PUT /box/b")
        .body("later")
        .await
        .encrypted_by(Server);
    server.tend().await.unwrap();
    server
        .call("GET /box/a")
        .await
        .says("InternalError", "calls lost");
    server.reload(&(key(2) + &key(1))).await.unwrap();
    let server = rig.gateway(&key(2));
    server.assert_serves().await;
    assert_eq!(server.call("GET /box/b").await.body, "later");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_run_since_before_its_master_key_was_lost_saves_the_objects() {
    let rig = Rig::with_object().await;
    let server = rig.gateway(&key(1));
    server.assert_serves().await;
    let file = format!("{}lost {}", key(2), fingerprint(1));
    server.reload(&file).await.unwrap();
    rig.gateway(&file).assert_serves().await;
    assert!(rig.is_opened_by(2).await);
}

#[tokio::test(start_paused = true)]
async fn the_store_key_is_copied_as_objects_arrive_and_a_running_server_puts_it_back() {
    let rig = Rig::with_object().await;
    let server = rig.gateway(&key(1));
    for (bytes, copies) in [(1 << 30, 1), (7 << 30, 2), (0, 2), (8 << 30, 3)] {
        server.front.vault().count(bytes);
        server.tend().await.unwrap();
        assert_eq!(rig.key_records().await.len(), copies);
    }
    for record in rig.key_records().await {
        assert!(rig.is_opened_by(1).await);
        rig.lose(&record.key).await;
    }
    let started = rig.gateway(&key(1));
    started
        .call("GET /box/a")
        .await
        .says("InternalError", "whose record is lost");
    server.tend().await.unwrap();
    started.assert_serves().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_opens_only_for_its_purpose_and_outlasts_a_rotation() {
    let rig = Rig::new().await;
    assert_eq!(
        rig.front.vault().seal("a", b"password").await.unwrap(),
        None
    );
    let server = rig.gateway(&key(1));
    let sealed = server.front.vault().seal("a", b"password").await;
    let sealed = sealed.unwrap().unwrap();
    assert!(!sealed.windows(8).any(|bytes| bytes == b"password"));
    server.reload(&(key(1) + &key(2))).await.unwrap();

    let server = rig.gateway(&(key(2) + &retire(1)));
    server.tend().await.unwrap();
    let vault = server.front.vault();
    assert_eq!(vault.open("a", &sealed).await.unwrap(), b"password");
    vault.open("b", &sealed).await.unwrap_err();
    for length in [0, 16, sealed.len() - 1] {
        vault.open("a", &sealed[..length]).await.unwrap_err();
    }
    rig.front.vault().open("a", &sealed).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn the_secrets_of_keys_are_encrypted_also_if_they_were_stored_earlier() {
    let rig = Rig::new().await;
    let earlier = rig.create_key("earlier", None).await;
    let revoked = rig.create_key("withdrawn", None).await;
    let records = async || format!("{:?}", rig.chunks(Kind::Key.prefix()).await);
    assert!(records().await.contains(&earlier.secret_key));
    let server = rig.gateway(&key(1));
    let upkeep = tokio::time::timeout(Duration::from_secs(12), server.front.keep_up());
    upkeep.await.unwrap_err();

    let terms = KeyTerms::new("later", KeyRole::Write);
    let refused = rig.key_admin().create(terms.clone(), None).await;
    assert!(
        refused
            .err()
            .unwrap()
            .to_string()
            .contains("needs the master key")
    );
    let file = Arc::new(KeyFile::parse(&key(1)).unwrap());
    let admin = KeyAdmin {
        master_keys: Arc::new(move || file.clone()),
        ..rig.key_admin()
    };
    let later = admin.create(terms, None).await.unwrap();
    rig.revoke(&revoked.info.access_key).await;
    assert_eq!(records().await.matches("sealed_secret").count(), 2);
    for stored in [&earlier, &later] {
        assert!(!records().await.contains(&stored.secret_key));
        let right = rig.gateway(&key(1));
        right.call("GET /box").with_key(stored).await.ok();
        let wrong = rig.gateway(&key(2));
        let reply = wrong.call("GET /box").with_key(stored).await;
        reply.says("ServiceUnavailable", "needs the master key");
    }
    let reply = server.call("GET /box").with_key(&revoked).await;
    reply.key_refused("revoked");
}
