//! Signatures, roles, bucket patterns, and what is not supported.

use super::policy_text::statement;
use super::request::{Reply, Request};
use super::rig::Rig;
use crate::s3::http::operations;
use crate::s3::model::record::SECOND;

const ROLES: [&str; 4] = ["read", "append", "write", "admin"];

/// Each operation, the least role that may send it, and a request.
const CALLS: &str = "\
    ListBuckets read GET /, CreateBucket write PUT /new, DeleteBucket write DELETE /box, \
    HeadBucket read HEAD /box, GetBucketLocation read GET /box?location, \
    GetBucketAcl read GET /box?acl, PutBucketAcl write PUT /box?acl, \
    GetBucketOwnershipControls read GET /box?ownershipControls, \
    PutBucketOwnershipControls write PUT /box?ownershipControls, \
    GetBucketPolicy read GET /box?policy, PutBucketPolicy admin PUT /box?policy, \
    DeleteBucketPolicy admin DELETE /box?policy, GetBucketPolicyStatus read GET /box?policyStatus, \
    GetPublicAccessBlock read GET /box?publicAccessBlock, \
    PutPublicAccessBlock admin PUT /box?publicAccessBlock, \
    DeletePublicAccessBlock admin DELETE /box?publicAccessBlock, \
    GetBucketCors read GET /box?cors, PutBucketCors admin PUT /box?cors, \
    DeleteBucketCors admin DELETE /box?cors, \
    GetBucketTagging read GET /box?tagging, PutBucketTagging write PUT /box?tagging, \
    DeleteBucketTagging write DELETE /box?tagging, GetBucketVersioning read GET /box?versioning, \
    PutBucketVersioning admin PUT /box?versioning, \
    GetObjectLockConfiguration read GET /box?object-lock, \
    PutObjectLockConfiguration admin PUT /box?object-lock, \
    GetBucketLifecycleConfiguration read GET /box?lifecycle, \
    PutBucketLifecycleConfiguration admin PUT /box?lifecycle, \
    DeleteBucketLifecycle admin DELETE /box?lifecycle, \
    GetBucketEncryption read GET /box?encryption, PutBucketEncryption admin PUT /box?encryption, \
    DeleteBucketEncryption admin DELETE /box?encryption, \
    GetBucketReplication read GET /box?replication, PutBucketReplication admin PUT /box?replication, \
    DeleteBucketReplication admin DELETE /box?replication, ListObjects read GET /box, \
    ListObjectsV2 read GET /box?list-type=2, ListObjectVersions read GET /box?versions, \
    GetObject read GET /box/a, HeadObject read HEAD /box/a, \
    GetObjectAttributes read GET /box/a?attributes, PutObject append PUT /box/a, \
    CopyObject append PUT /box/b, DeleteObject append DELETE /box/b, \
    DeleteObjects append POST /box?delete, GetObjectAcl read GET /box/a?acl, \
    PutObjectAcl append PUT /box/a?acl, GetObjectTagging read GET /box/a?tagging, \
    PutObjectTagging write PUT /box/a?tagging, DeleteObjectTagging write DELETE /box/a?tagging, \
    GetObjectRetention read GET /box/a?retention, PutObjectRetention append PUT /box/a?retention, \
    GetObjectLegalHold read GET /box/a?legal-hold, PutObjectLegalHold admin PUT /box/a?legal-hold, \
    CreateMultipartUpload append POST /box/a?uploads, \
    UploadPart append PUT /box/a?partNumber=1&uploadId=1, \
    UploadPartCopy append PUT /box/a?partNumber=1&uploadId=1, \
    CompleteMultipartUpload append POST /box/a?uploadId=1, \
    AbortMultipartUpload append DELETE /box/a?uploadId=1, ListParts read GET /box/a?uploadId=1, \
    ListMultipartUploads read GET /box?uploads, \
    GetBucketWebsite read GET /box?website, \
    GetBucketAccelerateConfiguration read GET /box?accelerate, \
    GetBucketLogging read GET /box?logging, \
    GetBucketNotificationConfiguration read GET /box?notification, \
    GetBucketRequestPayment read GET /box?requestPayment, \
    GetBucketAnalyticsConfiguration read GET /box?analytics&id=1, \
    ListBucketAnalyticsConfigurations read GET /box?analytics, \
    GetBucketIntelligentTieringConfiguration read GET /box?intelligent-tiering&id=1, \
    ListBucketIntelligentTieringConfigurations read GET /box?intelligent-tiering, \
    GetBucketInventoryConfiguration read GET /box?inventory&id=1, \
    ListBucketInventoryConfigurations read GET /box?inventory, \
    GetBucketMetricsConfiguration read GET /box?metrics&id=1, \
    ListBucketMetricsConfigurations read GET /box?metrics";

/// The operations that a policy can allow to anyone. To a key it can also allow PutObjectRetention.
const SHARED: &str = "\
    HeadBucket GetBucketLocation GetBucketVersioning GetObjectLockConfiguration ListObjects \
    ListObjectsV2 ListObjectVersions ListMultipartUploads GetObject HeadObject GetObjectAttributes \
    PutObject CopyObject DeleteObject DeleteObjects GetObjectAcl PutObjectAcl GetObjectTagging \
    PutObjectTagging DeleteObjectTagging GetObjectRetention GetObjectLegalHold \
    CreateMultipartUpload UploadPart UploadPartCopy CompleteMultipartUpload AbortMultipartUpload \
    ListParts PostObject";

/// Asserts that a request is let in, or else that it is denied and changes nothing.
async fn assert_access(
    rig: &Rig,
    reply: impl Future<Output = Reply>,
    is_allowed: bool,
    case: &str,
) {
    let before = rig.chunks(String::new()).await;
    let reply = reply.await;
    let is_denied = reply.code() == "AccessDenied";
    assert_eq!(is_denied, !is_allowed, "{case}: {reply:?}");
    if is_allowed {
        assert!(
            reply.status != 403 && reply.status < 500,
            "{case}: {reply:?}"
        );
    } else {
        assert_eq!(rig.chunks(String::new()).await, before, "{case}");
    }
}

/// Tries the operation `name`, which needs `role`, without a policy and under policies that name
/// all actions. `send` signs it with a key, or with none.
async fn try_under_policies<F: Future<Output = Reply>>(
    rig: &Rig,
    name: &str,
    role: &'static str,
    send: impl Fn(Option<&'static str>) -> F,
) {
    let is_shared = SHARED.split(' ').any(|shared| shared == name);
    let is_shared_with_keys = is_shared || name == "PutObjectRetention";
    let is_outside_box = ["ListBuckets", "CreateBucket"].contains(&name);
    let all = |effect, who| [statement(effect, who, "s3:*", &["", "/*"])];
    let check = async |key: Option<&'static str>, is_allowed: bool, policy: &str| {
        let case = format!("{name} by {key:?} under {policy}");
        assert_access(rig, send(key), is_allowed, &case).await;
    };
    let check_ended_keys = async || {
        let before = rig.chunks(String::new()).await;
        for key in ["expired", "revoked"] {
            send(Some(key)).await.key_refused(key);
        }
        assert_eq!(rig.chunks(String::new()).await, before, "{name}");
    };

    check(None, false, "no policy").await;
    check_ended_keys().await;
    let mut has_role = false;
    for key in ROLES {
        has_role |= key == role;
        check(Some(key), has_role, "no policy").await;
    }

    rig.set_policy(&all("Allow", "outsider")).await;
    let policy = "an Allow for outsider";
    check(
        Some("outsider"),
        is_shared_with_keys || name == "ListBuckets",
        policy,
    )
    .await;
    check(None, false, policy).await;
    check(Some("read"), role == "read", policy).await;

    rig.publish(&all("Allow", "*")).await;
    check(None, is_shared, "a public Allow").await;
    check_ended_keys().await;
    check(
        Some("read"),
        is_shared_with_keys || role == "read",
        "a public Allow",
    )
    .await;
    rig.block_public_access().await;
    check(None, false, "a blocked public Allow").await;
    check(Some("read"), role == "read", "a blocked public Allow").await;

    rig.publish(&[all("Allow", "*"), all("Deny", "*")].concat())
        .await;
    check(None, false, "a Deny").await;
    for key in ROLES.into_iter().skip_while(|&lower| lower != role) {
        let is_correction = key == "admin" && name.ends_with("BucketPolicy");
        check(Some(key), is_outside_box || is_correction, "a Deny").await;
    }
    rig.call("DELETE /box?policy").await.ok();
}

fn copying<'a>(request: Request<'a>, source: &str) -> Request<'a> {
    request.header("x-amz-copy-source", source)
}

#[tokio::test(start_paused = true)]
async fn each_call_is_judged_by_its_signature_its_key_and_the_policy() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    rig.call("PUT /box/a").body("kept").await.ok();
    rig.revoke("revoked").await;
    let calls = CALLS
        .split(", ")
        .map(|call| Vec::from_iter(call.splitn(3, ' ')));
    assert!(
        calls
            .clone()
            .map(|call| call[0])
            .eq(operations().map(|known| known.0))
    );
    for call in calls {
        let name = call[0];
        let role = call[1];
        let line = call[2];
        let request = || {
            if name.contains("Copy") {
                copying(rig.call(line), "box/a")
            } else if name == "DeleteObjects" {
                rig.call(line)
                    .body("<Delete><Object><Key>b</Key></Object></Delete>")
            } else {
                rig.call(line)
            }
        };
        let before = rig.chunks(String::new()).await;
        request().by("stranger").await.refused("InvalidAccessKeyId");
        let mut forged = request();
        forged.secret = "guess";
        forged.await.refused("SignatureDoesNotMatch");
        for lower in ROLES.into_iter().take_while(|&lower| lower != role) {
            let message = request().by(lower).await.all("Message").concat();
            assert_eq!(
                message,
                format!("{name} needs the {role} role, but this key has {lower}")
            );
        }
        match name {
            "ListBuckets" => assert!(request().by("outsider").await.ok().all("Name").is_empty()),
            _ => request().by("outsider").await.refused("AccessDenied"),
        }
        assert_eq!(rig.chunks(String::new()).await, before, "{name}");
        try_under_policies(&rig, name, role, |key| request().send_by(key)).await;
    }
    let form = |key| rig.form("up/a", "file").by(key).send();
    try_under_policies(&rig, "PostObject", "append", form).await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_cannot_read_a_bucket_outside_the_patterns() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("private").await.ok();
    rig.call("PUT /other").by("outsider").await.ok();
    let (url, _) = rig.upload("/other/a", &[]).await;
    for line in ["PUT /other/a".into(), format!("PUT {url}&partNumber=1")] {
        for source in ["box/a", "/box/a", "box%2Fa", "%62ox/a"] {
            copying(rig.call(&line), source)
                .by("outsider")
                .await
                .refused("AccessDenied");
        }
        copying(rig.call(&line), "other/../box/a")
            .by("outsider")
            .await
            .refused("NoSuchKey");
    }
    let hosted = || rig.call("GET /a").header("host", "box.s3.test:7422");
    assert_eq!(hosted().await.body, "private");
    hosted().by("outsider").await.refused("AccessDenied");
}

#[tokio::test(start_paused = true)]
async fn the_append_role_destroys_nothing() {
    let rig = Rig::new().await;
    let append = |line: &str| rig.call(line).by("append");
    append("PUT /box/a").body("first").await.ok();
    append("PUT /box/b").await.ok();
    let (url, xml) = rig.upload("/box/c", &["part".into()]).await;
    for versioning in [None, Some("Suspended")] {
        if let Some(status) = versioning {
            rig.set_versioning(status).await;
        }
        for request in [
            append("PUT /box/a"),
            copying(append("PUT /box/a"), "box/b"),
            append("POST /box/a?uploads"),
            append("DELETE /box/a"),
            append("POST /box?delete").body("<Delete><Object><Key>a</Key></Object></Delete>"),
            append(&format!("PUT {url}&partNumber=1")),
            append(&format!("POST {url}")).body(xml.clone()),
            append(&format!("DELETE {url}")),
        ] {
            request.await.refused("AccessDenied");
        }
    }
    rig.set_versioning("Enabled").await;
    for id in [
        append("PUT /box/a").await.version(),
        append("DELETE /box/a").await.version(),
        "null".into(),
    ] {
        append(&format!("DELETE /box/a?versionId={id}"))
            .await
            .refused("AccessDenied");
    }
    assert_eq!(append("GET /box/a?versionId=null").await.body, "first");
}

#[tokio::test(start_paused = true)]
async fn a_signature_covers_every_header_and_does_not_last() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("text").await.ok();
    let aged = |seconds| {
        let mut request = rig.call("GET /box/a");
        request.time -= seconds * SECOND;
        request
    };
    assert_eq!(aged(3000).presigned(3600).send().await.body, "text");
    aged(3700)
        .presigned(3600)
        .send()
        .await
        .refused("AccessDenied");
    aged(0)
        .presigned(604_801)
        .send()
        .await
        .refused("AccessDenied");
    aged(1000).await.refused("RequestTimeTooSkewed");
    for request in [
        rig.call("PUT /box/b").signed(),
        rig.call("PUT /box/b").presigned(60),
    ] {
        copying(request, "box/a")
            .send()
            .await
            .refused("AccessDenied");
    }
    let signature = aged(0).dated().signature();
    for decoy in [
        "AWS4-HMAC-SHA256SignedHeaders=host;x-amz-date;x-amz-te,",
        "AWS4-HMAC-SHA256 Credential=SignedHeaders=host;x-amz-date;x-amz-te,",
    ] {
        let value = format!("{decoy} SignedHeaders=host;x-amz-date, Signature={signature}");
        let reply = aged(0)
            .dated()
            .header("x-amz-te", 1)
            .header("authorization", value)
            .send()
            .await;
        let message = &reply.all("Message")[0];
        let is_refused = message.contains("signature") || message.contains("mechanism");
        assert!(is_refused, "{reply:?}");
    }
    aged(0)
        .header("authorization", "AWS admin:AAAA")
        .send()
        .await
        .refused("InvalidRequest");
}

#[tokio::test(start_paused = true)]
async fn a_protection_that_is_not_supported_is_never_ignored() {
    let rig = Rig::new().await;
    for (name, value) in [
        ("server-side-encryption", "AES256"),
        ("server-side-encryption", "aws:kms"),
        ("storage-class", "GLACIER"),
        ("write-offset-bytes", "0"),
        ("checksum-xxhash64", "AAAAAAAAAAA="),
    ] {
        rig.call("PUT /box/a")
            .header(&format!("x-amz-{name}"), value)
            .await
            .refused("NotImplemented");
    }
    for line in [
        "PUT /box?website",
        "DELETE /box?novelty",
        "PUT /box/a?x-amz-storage-class=GLACIER",
    ] {
        rig.call(line).await.refused("NotImplemented");
    }
    let form = rig
        .call("POST /box")
        .header("content-type", "multipart/form-data; boundary=x");
    form.await.refused("NotImplemented");
    rig.call("HEAD /box").await.ok();
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn acls_stay_off_whatever_the_public_access_block_says() {
    let rig = Rig::new().await;
    rig.call("DELETE /box?publicAccessBlock").await.ok();
    for (name, value, code) in [
        ("acl", "public-read", "AccessDenied"),
        ("acl", "bucket-owner-read", "AccessControlListNotSupported"),
        ("grant-read", "id=someone", "AccessControlListNotSupported"),
    ] {
        for line in ["PUT /box/a", "PUT /box?acl", "PUT /new"] {
            let request = rig.call(line).header(&format!("x-amz-{name}"), value);
            request.await.refused(code);
        }
        let line = format!("PUT /box/a?x-amz-{name}={}", urlencoding::encode(value));
        rig.call(&line).await.refused(code);
    }
    rig.assert_empty().await;
    for (ownership, code) in [
        ("BucketOwnerEnforced", ""),
        ("ObjectWriter", "NotImplemented"),
    ] {
        let xml = format!(
            "<OwnershipControls><Rule><ObjectOwnership>{ownership}</ObjectOwnership></Rule>\
             </OwnershipControls>"
        );
        let reply = rig.call("PUT /box?ownershipControls").body(xml).await;
        assert_eq!(reply.code(), code);
    }
    let controls = rig.call("GET /box?ownershipControls").await;
    assert_eq!(controls.all("ObjectOwnership"), ["BucketOwnerEnforced"]);
}
