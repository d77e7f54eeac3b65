//! What the audit log says of requests.

use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::damage::legal_hold;
use super::request::iso_time;
use super::rig::{MIB, Rig, pattern, resources};
use crate::audit::AuditLog;
use crate::s3::model::document::Topic;
use crate::s3::model::record::{DAY, SECOND, now};
use crate::s3::{Front, Resources};

struct Audit {
    file: NamedTempFile,
    log: AuditLog,
}

impl Audit {
    /// Logs the rig's requests from now on.
    fn start(rig: &mut Rig) -> Self {
        let file = NamedTempFile::new().unwrap();
        let log = AuditLog::open(file.path()).unwrap();
        let resources = Resources {
            audit_log: Some(log.clone()),
            ..resources()
        };
        rig.front = Front::new(rig.backend.clone(), resources).unwrap();
        Self { file, log }
    }

    fn text(&self) -> String {
        assert!(self.log.flush(Duration::from_secs(120)));
        std::fs::read_to_string(self.file.path()).unwrap()
    }

    /// Asserts that there is one line for each of `expected`, with its fields. `null` means absent.
    #[track_caller]
    fn assert_lines(&self, expected: &[Value]) {
        let text = self.text();
        assert_eq!(text.lines().count(), expected.len(), "{text}");
        for (line, expected) in text.lines().zip(expected) {
            let found: Value = serde_json::from_str(line).unwrap();
            for (name, value) in expected.as_object().unwrap() {
                assert_eq!(found[name], *value, "{name} in {line}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writes_reads_and_copies_are_logged_with_their_key_objects_and_bytes() {
    let mut rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let key = rig.create_key("team", None).await;
    let audit = Audit::start(&mut rig);
    let put = rig.call("PUT /box/a%0A%22b").with_key(&key).body("hello");
    let put = put.await.ok();
    let id = put.header("x-amz-version-id");
    let get = rig.call("GET /a%0A%22b").header("host", "box.s3.test");
    get.header("range", "bytes=1-3").by("read").await.ok();
    rig.call("HEAD /box/absent").await.refused("NoSuchKey");
    let copy = rig.call("PUT /box/c");
    copy.header("x-amz-copy-source", "box/a%0A%22b").await.ok();
    audit.assert_lines(&[
        json!({
            "protocol": "s3", "request_id": put.header("x-amz-request-id"), "peer": "127.0.0.1:1",
            "key_name": "team", "access_key": key.info.access_key, "authenticated": true,
            "operation": "PutObject", "bucket": "box", "key": "a\n\"b", "version_id": id,
            "status": 200, "error": null, "lock": null, "bytes_received": 5, "bytes_sent": 0,
        }),
        json!({
            "key_name": "read", "operation": "GetObject", "bucket": "box", "key": "a\n\"b",
            "range": "bytes=1-3", "status": 206, "error": null, "bytes_sent": 3,
        }),
        json!({ "operation": "HeadObject", "status": 404, "error": "NoSuchKey", "bytes_sent": 0 }),
        json!({
            "operation": "CopyObject", "key": "c",
            "source": { "bucket": "box", "key": "a\n\"b", "version_id": id },
        }),
    ]);
}

#[tokio::test(start_paused = true)]
async fn refusals_are_logged_with_what_was_tried_and_no_secret_or_signature() {
    let mut rig = Rig::new().await;
    let key = rig.create_key("team", None).await;
    rig.revoke("write").await;
    let audit = Audit::start(&mut rig);
    rig.call("DELETE /box/a").by("read").await;
    rig.call("GET /box/a").by("outsider").await;
    rig.call("GET /box/a").by("write").await;
    rig.call("PUT /box/a").send().await;
    let mut forged = rig.call("GET /a").header("host", "box.s3.test");
    forged.secret = "guess";
    forged.await;
    let swapped = key.secret_key.clone().leak();
    rig.call("GET /box/a").by(swapped).await;
    let presigned = rig.call("GET /box/a").with_key(&key).presigned(60);
    presigned.send().await;
    let mangled = rig.call("GET /box/a%3FX-Amz-Signature%3Dhush");
    mangled.send().await;
    let cut = "AWS4-HMAC-SHA256 Credential=admin/1/US, SignedHeaders=host;x-amz-content-sha256, \
        Signature=hush";
    let malformed = rig.call("GET /box/a").header("authorization", cut);
    malformed.send().await;
    let denied = "AccessDenied";
    audit.assert_lines(&[
        json!({ "key_name": "read", "operation": "DeleteObject", "status": 403, "error": denied }),
        json!({ "key_name": "outsider", "operation": "GetObject", "key": "a", "error": denied }),
        json!({
            "key_name": "write", "authenticated": false, "bucket": "box", "key": "a",
            "message": "the access key has been revoked",
        }),
        json!({ "key_name": null, "method": "PUT", "bucket": "box", "key": "a", "status": 403 }),
        json!({
            "key_name": "admin", "authenticated": false, "bucket": "box", "key": "a",
            "error": "SignatureDoesNotMatch",
        }),
        json!({ "access_key": null, "error": "InvalidAccessKeyId" }),
        json!({ "key_name": "team", "authenticated": true, "status": 404 }),
        json!({ "key": "a?X-Amz-Signature=" }),
        json!({ "key_name": "admin", "error": "AuthorizationHeaderMalformed" }),
    ]);
    let text = audit.text();
    assert!(!text.contains(&key.secret_key) && !text.contains("hush"));
    // A signature has 64 hexadecimal digits.
    let mut words = text.split(|c: char| !c.is_ascii_hexdigit());
    assert!(words.all(|word| word.len() < 64), "{text}");
}

#[tokio::test(start_paused = true)]
async fn changes_of_locks_and_each_object_of_a_bulk_delete_are_logged() {
    let mut rig = Rig::new().await;
    rig.enable_lock().await;
    let audit = Audit::start(&mut rig);
    let date = |days| iso_time((now() + days * DAY) / SECOND * SECOND).replace(".000", "");
    let [first, later] = [1, 2].map(date);
    let put = (rig.call("PUT /box/a"))
        .header("x-amz-object-lock-mode", "GOVERNANCE")
        .header("x-amz-object-lock-retain-until-date", &first);
    let id = put.await.version();
    let retention = format!(
        "<Retention><Mode>COMPLIANCE</Mode><RetainUntilDate>{later}</RetainUntilDate></Retention>"
    );
    let change = rig.call("PUT /box/a?retention").body(retention);
    let change = change.header("x-amz-bypass-governance-retention", true);
    change.await.ok();
    let hold = rig.call("PUT /box/a?legal-hold").body(legal_hold("ON"));
    hold.await.ok();
    let default = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>\
        <DefaultRetention><Mode>GOVERNANCE</Mode><Days>3</Days></DefaultRetention></Rule>\
        </ObjectLockConfiguration>";
    rig.call("PUT /box?object-lock").body(default).await.ok();
    let objects = format!(
        "<Delete><Object><Key>a</Key><VersionId>{id}</VersionId></Object>\
         <Object><Key>b</Key></Object></Delete>"
    );
    let deleted = rig.call("POST /box?delete").body(objects).await;
    let marker_id = deleted.all("DeleteMarkerVersionId").remove(0);

    let none = json!({ "mode": null, "until": null, "legal_hold": false });
    let governed = json!({ "mode": "GOVERNANCE", "until": first, "legal_hold": false });
    let strict = json!({ "mode": "COMPLIANCE", "until": later, "legal_hold": false });
    let held = json!({ "mode": "COMPLIANCE", "until": later, "legal_hold": true });
    let lock = |before, after| json!({ "version_id": id, "before": before, "after": after });
    audit.assert_lines(&[
        json!({ "lock": lock(&none, &governed), "bypass_governance": null }),
        json!({ "lock": lock(&governed, &strict), "bypass_governance": true }),
        json!({ "lock": lock(&strict, &held) }),
        json!({ "lock": {
            "before": { "enabled": true, "mode": null, "days": null, "years": null },
            "after": { "enabled": true, "mode": "GOVERNANCE", "days": 3, "years": 0 },
        }}),
        json!({ "objects": [
            { "key": "a", "version_id": id, "error": "AccessDenied" },
            { "key": "b", "marker_id": marker_id },
        ]}),
    ]);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_is_logged_all_the_same() {
    let mut rig = Rig::new().await;
    rig.call("PUT /box/a").body(pattern(1, 8 * MIB)).await.ok();
    let audit = Audit::start(&mut rig);
    let mut body = rig.call("GET /box/a").signed().start().await.into_body();
    let piece = body.next().await.unwrap().unwrap();
    drop(body);
    // This client leaves while its delete waits for the drives.
    let objects = "<Delete><Object><Key>a</Key></Object></Delete>";
    let mut delete = rig.call("POST /box?delete").body(objects).into_future();
    assert!(futures::poll!(&mut delete).is_pending());
    drop(delete);
    audit.assert_lines(&[
        json!({ "status": 200, "error": "IncompleteReply", "bytes_sent": piece.len() }),
        json!({ "key_name": "admin", "status": 499, "objects": [{ "key": "a" }] }),
    ]);
}

#[tokio::test(start_paused = true)]
async fn a_form_is_logged_with_its_key_and_object_also_once_that_key_is_revoked() {
    let mut rig = Rig::new().await;
    let audit = Audit::start(&mut rig);
    rig.form("up/a", "file").send().await.ok();
    rig.revoke("append").await;
    rig.form("up/b", "file").send().await.key_refused("revoked");
    audit.assert_lines(&[
        json!({
            "operation": "PostObject", "key_name": "append", "authenticated": true,
            "bucket": "box", "key": "up/a",
        }),
        json!({ "key_name": "append", "authenticated": false, "key": "up/b", "status": 403 }),
    ]);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_key_for_encryption_is_not_logged() {
    const KEY: &str = "hushhushhushhushhushhushhushhushhushhushhus=";
    let mut rig = Rig::new().await;
    rig.call("PUT /box/a").await.ok();
    let audit = Audit::start(&mut rig);
    let copy = rig.call("PUT /box/b").header("x-amz-copy-source", "box/a");
    for (request, start) in [
        (rig.call("PUT /box/b"), "x-amz"),
        (copy, "x-amz-copy-source"),
    ] {
        let name = format!("{start}-server-side-encryption-customer-key");
        let reply = request.header(&name, format!("“{KEY}”")).await;
        assert_eq!(reply.status, 400, "{reply:?}");
    }
    let text = audit.text();
    assert!(!text.contains(KEY), "{text}");
}

#[tokio::test(start_paused = true)]
async fn the_cause_of_a_failure_is_logged_but_not_told_to_a_stranger() {
    let mut rig = Rig::new().await;
    let rules = "<CORSConfiguration><CORSRule><AllowedOrigin>*</AllowedOrigin>\
        <AllowedMethod>GET</AllowedMethod></CORSRule></CORSConfiguration>";
    rig.call("PUT /box?cors").body(rules).await.ok();
    rig.lose(&Topic::Cors.chunk_key("box")).await;
    let audit = Audit::start(&mut rig);
    let preflight = (rig.call("OPTIONS /box/a"))
        .header("origin", "https://example.com")
        .header("access-control-request-method", "GET");
    let reply = preflight.send().await;
    assert!(!reply.all("Message")[0].contains("is lost"), "{reply:?}");
    reply.refused("InternalError");
    assert!(audit.text().contains("is lost"));
    let reply = rig.call("GET /box?cors").await;
    assert!(reply.all("Message")[0].contains("is lost"), "{reply:?}");
}
