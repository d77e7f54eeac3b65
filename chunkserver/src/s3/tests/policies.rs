//! Bucket policies and the public-access block.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::Body;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::policy_text::{negating, policy, statement, with};
use super::request::{Request, iso_time};
use super::rig::{Rig, resources};
use crate::s3::Front;
use crate::s3::model::document::Topic;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{DAY, now};

const DEFAULT_RETENTION: &str = "<ObjectLockConfiguration>\
    <ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
    <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";

impl Rig {
    async fn with_objects(keys: &[&str]) -> Self {
        let rig = Self::new().await;
        for key in keys {
            let put = rig.call(&format!("PUT /box/{key}"));
            put.body(key.to_string()).await.ok();
        }
        rig
    }

    /// Asserts the status of each request.
    async fn assert_statuses(&self, key: Option<&'static str>, cases: &[(&str, u16)]) {
        for &(line, status) in cases {
            let reply = self.call(line).send_by(key).await;
            assert_eq!(reply.status, status, "{line} by {key:?}: {reply:?}");
        }
    }
}

fn public_read() -> [Value; 1] {
    [statement("Allow", "*", "s3:GetObject", &["/*"])]
}

#[tokio::test(start_paused = true)]
async fn a_prefix_is_shared_with_one_key() {
    let rig = Rig::with_objects(&["data/a", "data-b", "private"]).await;
    let listing = statement("Allow", "outsider", "s3:ListBucket", &[""]);
    let in_data = json!({ "StringLike": { "s3:prefix": "data/*" } });
    rig.set_policy(&[
        statement("Allow", "outsider", "s3:GetObject", &["/data/*"]),
        statement("Allow", "outsider", "S3:put*", &["/data/?.new"]),
        with(listing, "Condition", in_data),
    ])
    .await;
    let cases = [
        ("GET /box/data/a", 200),
        ("GET /box/data/absent", 404),
        ("GET /box/data/../private", 404),
        ("GET /box/data-b", 403),
        ("GET /box/absent", 403),
        ("GET /absent/data/a", 403),
        ("GET /box/data/a?versionId=null", 403),
        ("GET /box/data/a?tagging", 403),
        ("PUT /box/data/1.new", 200),
        ("PUT /box/data/1.new", 200),
        ("PUT /box/data/12.new", 403),
        ("DELETE /box/data/1.new", 403),
        ("GET /box?prefix=data%2F", 200),
        ("GET /box?prefix=data", 403),
        ("GET /box", 403),
        ("HEAD /box?prefix=data%2F", 403),
        ("GET /box?versions&prefix=data%2F", 403),
    ];
    rig.assert_statuses(Some("outsider"), &cases).await;
    rig.assert_statuses(None, &cases.map(|(line, _)| (line, 403)))
        .await;
    let listed = rig.call("GET /box?list-type=2&prefix=data%2F&start-after=a");
    let keys = listed.by("outsider").await.all("Key");
    assert_eq!(keys, ["data/1.new", "data/a"]);
}

#[tokio::test(start_paused = true)]
async fn public_access_needs_both_a_lifted_block_and_a_policy() {
    let rig = Rig::with_objects(&["a"]).await;
    let is_public = async || rig.call("GET /box?policyStatus").await.all("IsPublic");
    let block = rig.call("GET /box?publicAccessBlock").await;
    assert_eq!(block.all("RestrictPublicBuckets"), ["true"]);
    let from_one_host = json!({ "IpAddress": { "aws:SourceIp": "127.0.0.1" } });
    let [open] = public_read();
    let among_keys = json!({ "AWS": ["arn:aws:iam:::user/read", "*"] });
    for public in [
        open.clone(),
        with(open.clone(), "Condition", from_one_host),
        with(open, "Principal", among_keys),
    ] {
        let put = rig.call("PUT /box?policy").body(policy(&[public]));
        put.await.refused("AccessDenied");
    }
    rig.call("DELETE /box?publicAccessBlock").await.ok();
    let block = rig.call("GET /box?publicAccessBlock").await;
    block.refused("NoSuchPublicAccessBlockConfiguration");
    rig.call("GET /box/a").send().await.refused("AccessDenied");
    assert_eq!(is_public().await, ["false"]);

    rig.set_policy(&public_read()).await;
    assert_eq!(is_public().await, ["true"]);
    let rig = rig.restart().await;
    assert_eq!(rig.call("GET /box/a").send().await.body, "a");
    let hosted = rig.call("GET /a").header("host", "box.s3.test");
    assert_eq!(hosted.send().await.body, "a");
    let cases = [
        ("GET /box", 403),
        ("PUT /box/a", 403),
        ("GET /box/a?torrent", 403),
        ("GET /box/a?response-content-type=text%2Fhtml", 400),
    ];
    rig.assert_statuses(None, &cases).await;
    // A wrong signature does not fall back to being a stranger.
    let mut forged = rig.call("GET /box/a");
    forged.secret = "guess";
    forged.await.refused("SignatureDoesNotMatch");

    for (flag, status) in [("BlockPublicPolicy", 200), ("RestrictPublicBuckets", 403)] {
        let xml = format!(
            "<PublicAccessBlockConfiguration><{flag}>true</{flag}></PublicAccessBlockConfiguration>"
        );
        rig.call("PUT /box?publicAccessBlock").body(xml).await.ok();
        rig.assert_statuses(None, &[("GET /box/a", status)]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stranger_cannot_tell_whether_a_bucket_exists() {
    let rig = Rig::with_objects(&["a"]).await;
    rig.set_policy(&[statement("Deny", "*", "s3:*", &["/*"])])
        .await;
    for key in [None, Some("outsider")] {
        let [present, absent] = ["GET /box/a", "GET /bux/a"].map(|line| rig.call(line));
        let present = present.send_by(key).await.all("Message").concat();
        let absent = absent.send_by(key).await.all("Message").concat();
        assert_eq!(present.replace("box", "bux"), absent);
    }
}

#[tokio::test(start_paused = true)]
async fn conditions_go_by_the_connection_and_not_by_headers() {
    let rig = Rig::with_objects(&["a"]).await;
    let denial = |test| with(statement("Deny", "*", "s3:*", &["/*"]), "Condition", test);
    rig.set_policy(&[
        denial(json!({ "Bool": { "aws:SecureTransport": false } })),
        denial(json!({ "NotIpAddress": { "aws:sourceip": ["192.0.2.7/24", "2001:db8::/32"] } })),
    ])
    .await;
    for (address, has_tls, status) in [
        ("192.0.2.255", true, 200),
        ("::ffff:192.0.2.1", true, 200),
        ("2001:db8::1", true, 200),
        ("192.0.3.0", true, 403),
        ("2001:db9::1", true, 403),
        ("192.0.2.1", false, 403),
    ] {
        let request = rig
            .call("GET /box/a")
            .header("x-forwarded-for", "192.0.2.1");
        let mut request = request.header("x-forwarded-proto", "https");
        request.address = address.parse().unwrap();
        request.has_tls = has_tls;
        assert_eq!(request.await.status, status, "{address} {has_tls}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_operator_treats_a_missing_value_as_s3_does() {
    let rig = Rig::new().await;
    // Whether the condition holds without a delimiter, with "ab", and with "b".
    for (operator, value, holds) in [
        ("StringEquals", "ab", [false, true, false]),
        ("StringEquals", "a*", [false, false, false]),
        ("StringEqualsIfExists", "ab", [true, true, false]),
        ("StringNotEquals", "ab", [true, false, true]),
        ("StringLike", "a*", [false, true, false]),
        ("StringNotLike", "a?", [true, false, true]),
        ("Null", "true", [true, false, false]),
        ("Null", "false", [false, true, true]),
    ] {
        let listing = statement("Allow", "outsider", "s3:ListBucket", &[""]);
        let test = json!({ operator: { "s3:delimiter": value } });
        rig.set_policy(&[with(listing, "Condition", test)]).await;
        for (query, holds) in ["", "delimiter=ab", "delimiter=b"].into_iter().zip(holds) {
            let reply = rig.call(&format!("GET /box?{query}")).by("outsider").await;
            assert_eq!(reply.status == 200, holds, "{operator} {value} {query}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_condition_on_a_header_judges_an_upload_in_parts_by_its_start() {
    let rig = Rig::new().await;
    let test = json!({ "StringNotEquals": { "s3:x-amz-acl": "private" } });
    let denial = statement("Deny", "*", "s3:PutObject", &["/*"]);
    rig.set_policy(&[with(denial, "Condition", test)]).await;
    let cases = [("PUT /box/a", 403), ("POST /box/a?uploads", 403)];
    rig.assert_statuses(Some("admin"), &cases).await;
    let start = rig
        .call("POST /box/a?uploads")
        .header("x-amz-acl", "private");
    let id = start.await.ok().all("UploadId").concat();
    let part = format!("PUT /box/a?partNumber=1&uploadId={id}");
    rig.call(&part).body("part").await.ok();
}

#[tokio::test(start_paused = true)]
async fn negated_elements_name_all_the_rest() {
    let rig = Rig::with_objects(&["a", "open/a"]).await;
    let denial = statement("Deny", "write", "s3:GetObject", &["/open/*"]);
    let denial = ["Principal", "Resource"].into_iter().fold(denial, negating);
    let allowance = statement("Allow", "outsider", "s3:Delete*", &["/*"]);
    rig.set_policy(&[denial, negating(allowance, "Action")])
        .await;
    rig.assert_statuses(Some("write"), &[("GET /box/a", 200)])
        .await;
    let cases = [
        ("GET /box/a", 403),
        ("GET /box/open/a", 200),
        ("PUT /box/b", 200),
    ];
    rig.assert_statuses(Some("admin"), &cases).await;
    rig.assert_statuses(Some("outsider"), &cases).await;
    rig.assert_statuses(Some("outsider"), &[("DELETE /box/b", 403)])
        .await;
}

#[tokio::test(start_paused = true)]
async fn what_is_not_evaluated_or_could_never_apply_is_refused_by_its_name() {
    let rig = Rig::new().await;
    let good = statement("Allow", "read", "s3:GetObject", &["/*"]);
    let kept = serde_json::to_string_pretty(&json!({ "Statement": good })).unwrap();
    let kept = kept.replace('\n', "\r\n");
    rig.call("PUT /box?policy").body(kept.clone()).await.ok();
    let changed = |name, value| policy(&[good.clone(), with(good.clone(), name, value)]);
    let testing = |test| changed("Condition", test);
    let twice = r#""Condition":{"Bool":{"aws:SecureTransport":true},"Bool":{}},"Effect""#;
    for (text, words) in [
        (String::new(), "EOF"),
        ("[".repeat(1000), "recursion"),
        (policy(&[]), "empty list"),
        (kept.replace("\"Effect\"", twice), "there twice"),
        (kept.replace("Statement", "Statements"), "Statements"),
        (changed("Sid", json!("")).replace("2012", "2021"), "Version"),
        (changed("Novelty", json!("")), "statement 2: the element"),
        (changed("Effect", json!("allow")), "Effect"),
        (changed("NotAction", json!("s3:*")), "NotAction"),
        (changed("Action", json!("s3:GetObjects")), "s3:GetObjects"),
        (changed("Action", json!("s3:CreateBucket")), "not supported"),
        (
            changed("Action", json!("s3:PutBucketPolicy")),
            "cannot allow",
        ),
        (changed("Action", json!("s3:Bypass*")), "cannot allow"),
        (
            changed("Action", json!("s3:ListBucket")),
            "no action applies",
        ),
        (changed("Principal", json!({ "Service": "x" })), "Service"),
        (changed("Principal", json!("arn:aws:iam::1:root")), "1:root"),
        (
            changed("Principal", json!("arn:aws:iam:::user/*")),
            "one key",
        ),
        (
            policy(&[negating(good.clone(), "Principal")]),
            "NotPrincipal",
        ),
        (changed("Resource", json!("*")), "the resource"),
        (changed("Resource", json!("arn:aws:s3:::box*")), "box*"),
        (changed("Resource", json!("arn:aws:s3:::box2/*")), "box2"),
        (
            changed("Resource", json!("arn:aws:s3:::box/${aws:username}")),
            "variable",
        ),
        (
            testing(json!({ "StringLike": { "aws:Referer": "a" } })),
            "aws:Referer",
        ),
        (
            testing(json!({ "StringLike": { "aws:SourceIp": "1*" } })),
            "StringLike",
        ),
        (
            testing(json!({ "ForAnyValue:Bool": { "aws:SecureTransport": true } })),
            "ForAny",
        ),
        (
            testing(json!({ "Bool": { "aws:SecureTransport": "yes" } })),
            "yes",
        ),
        (
            testing(json!({ "IpAddress": { "aws:SourceIp": "10/8" } })),
            "10/8",
        ),
        (
            testing(json!({ "StringLike": { "s3:prefix": "a" } })),
            "none of the actions",
        ),
        (changed("Sid", json!("x".repeat(17_000))), "too long"),
    ] {
        let reply = rig.call("PUT /box?policy").body(text).await;
        assert!(
            reply.all("Message").concat().contains(words),
            "{words}: {reply:?}"
        );
        reply.refused("MalformedPolicy");
    }
    let got = rig.call("GET /box?policy").await;
    assert_eq!(got.header("content-type"), "application/json");
    assert_eq!(got.body, kept);

    let spacious = kept.clone() + &" ".repeat(20_000);
    rig.call("PUT /box?policy").body(spacious).await.ok();
    let got = rig.call("GET /box?policy").await.body;
    assert_eq!(got, json!({ "Statement": good }).to_string());
}

#[tokio::test(start_paused = true)]
async fn the_source_of_a_copy_is_judged_on_its_own() {
    let rig = Rig::with_objects(&["open/a", "open/denied", "private"]).await;
    let tagged = rig
        .call("PUT /box/open/tagged")
        .header("x-amz-tagging", "a=1");
    tagged.await.ok();
    rig.call("PUT /other").await.ok();
    rig.set_policy(&[
        statement(
            "Allow",
            "outsider",
            "s3:GetObject s3:PutObject",
            &["/open/*"],
        ),
        statement("Deny", "*", "s3:GetObject", &["/open/denied"]),
    ])
    .await;
    let (url, _) = rig.upload("/other/a", &[]).await;
    let part = format!("PUT {url}&partNumber=1");
    let copy = |line: &str, source: &str| rig.call(line).header("x-amz-copy-source", source);
    for line in ["PUT /other/a", "PUT /box/open/copy", &part] {
        copy(line, "box/open/a").by("outsider").await.ok();
        for source in ["private", "absent", "open/denied", "open/a?versionId=null"] {
            let request = copy(line, &format!("box/{source}"));
            request.by("outsider").await.refused("AccessDenied");
        }
        copy(line, "box/open/denied").await.refused("AccessDenied");
    }
    let of_tagged = || copy("PUT /other/a", "box/open/tagged").by("outsider");
    of_tagged().await.refused("AccessDenied");
    of_tagged()
        .header("x-amz-tagging-directive", "REPLACE")
        .await
        .ok();
    let tagging = rig.call("PUT /box/open/b").header("x-amz-tagging", "a=1");
    tagging.by("outsider").await.refused("AccessDenied");
}

#[tokio::test(start_paused = true)]
async fn a_copy_inherits_tags_only_where_its_caller_may_put_tags() {
    let rig = Rig::new().await;
    let tagged = rig.call("PUT /box/tagged").header("x-amz-tagging", "a=1");
    tagged.await.ok();
    let actions = "s3:GetObject s3:GetObjectTagging s3:PutObject";
    rig.set_policy(&[
        statement("Allow", "outsider", actions, &["/*"]),
        statement("Allow", "outsider", "s3:PutObjectTagging", &["/open"]),
        statement("Deny", "*", "s3:PutObjectTagging", &["/denied"]),
    ])
    .await;
    for (key, target, status) in [
        ("outsider", "open", 200),
        ("outsider", "other", 403),
        ("append", "other", 200),
        ("admin", "denied", 403),
    ] {
        let copy = rig.call(&format!("PUT /box/{target}")).by(key);
        let reply = copy.header("x-amz-copy-source", "box/tagged").await;
        assert_eq!(reply.status, status, "{target} by {key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_get_shows_only_the_tags_and_locks_that_its_caller_could_ask_for() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let put = (rig.call("PUT /box/a").header("x-amz-tagging", "a=1"))
        .header("x-amz-object-lock-mode", "COMPLIANCE")
        .header("x-amz-object-lock-retain-until-date", iso_time(now() + DAY))
        .header("x-amz-object-lock-legal-hold", "ON");
    put.await.ok();
    let headers = [
        ("s3:GetObjectTagging", "x-amz-tagging-count"),
        ("s3:GetObjectRetention", "x-amz-object-lock-mode"),
        (
            "s3:GetObjectRetention",
            "x-amz-object-lock-retain-until-date",
        ),
        ("s3:GetObjectLegalHold", "x-amz-object-lock-legal-hold"),
    ];
    for (chosen, _) in headers {
        let actions = format!("s3:GetObject {chosen}");
        rig.set_policy(&[
            statement("Allow", "outsider", &actions, &["/*"]),
            statement("Deny", "read", chosen, &["/*"]),
        ])
        .await;
        for line in ["GET /box/a", "HEAD /box/a"] {
            let allowed = rig.call(line).by("outsider").await.ok();
            let denied = rig.call(line).by("read").await.ok();
            for (action, header) in headers {
                let shown = [&allowed, &denied].map(|reply| reply.headers.contains_key(header));
                assert_eq!(shown, [action == chosen, action != chosen], "{header}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_key_of_a_delete_is_judged_on_its_own() {
    let rig = Rig::with_objects(&["old/a", "private", "tmp/a", "tmp/b", "tmp/kept"]).await;
    rig.set_policy(&[
        statement("Allow", "outsider", "s3:DeleteObject", &["/tmp/*"]),
        statement("Allow", "outsider", "s3:DeleteObjectVersion", &["/old/*"]),
        statement("Deny", "*", "s3:Delete*", &["/*kept"]),
    ])
    .await;
    let objects = [
        ("old/a", "<VersionId>null</VersionId>"),
        ("private", ""),
        ("tmp/a", ""),
        ("tmp/b", "<VersionId>null</VersionId>"),
        ("tmp/kept", ""),
    ];
    let objects = objects.map(|(key, id)| format!("<Object><Key>{key}</Key>{id}</Object>"));
    let xml = format!("<Delete>{}</Delete>", objects.concat());
    for (key, left) in [
        ("outsider", &["private", "tmp/b", "tmp/kept"][..]),
        ("admin", &["tmp/kept"]),
    ] {
        let reply = rig.call("POST /box?delete").body(xml.clone()).by(key).await;
        assert_eq!(reply.all("Code"), vec!["AccessDenied"; left.len()]);
        assert_eq!(rig.call("GET /box").await.all("Key"), left);
    }
    let cases = [("DELETE /box/tmp/kept?versionId=null", 403)];
    rig.assert_statuses(Some("admin"), &cases).await;
}

#[tokio::test(start_paused = true)]
async fn a_listing_shows_only_the_metadata_that_its_caller_could_get() {
    let rig = Rig::new().await;
    for key in ["open", "private"] {
        let put = rig
            .call(&format!("PUT /box/{key}"))
            .header("x-amz-meta-a", key);
        put.header("x-amz-tagging", "a=1").await.ok();
    }
    let actions = "s3:ListBucket s3:GetObject";
    rig.publish(&[statement("Allow", "*", actions, &["", "/open"])])
        .await;
    let listing = rig.call("GET /box?metadata=true").send().await;
    assert_eq!(listing.all("Key"), ["open", "private"]);
    assert_eq!(listing.all("X-Amz-Meta-A"), ["open"]);
    assert!(listing.all("UserTags").is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_unsigned_request_locks_nothing_and_touches_no_upload_of_a_key() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    rig.publish(&[statement("Allow", "*", "s3:*", &["/*"])])
        .await;
    rig.call("PUT /box/a").body("text").send().await.ok();
    let (url, xml) = rig.upload("/box/b", &["part".into()]).await;
    let before = rig.chunks(Kind::Current.prefix()).await;
    for line in ["PUT /box/a", "POST /box/a?uploads"] {
        let retained = (rig
            .call(line)
            .header("x-amz-object-lock-mode", "COMPLIANCE"))
        .header("x-amz-object-lock-retain-until-date", iso_time(now() + DAY));
        let held = rig.call(line).header("x-amz-object-lock-legal-hold", "ON");
        for request in [retained, held] {
            request.send().await.refused("AccessDenied");
        }
    }
    let by_parameter = rig.call("PUT /box/a?x-amz-object-lock-legal-hold=ON");
    by_parameter.send().await.refused("AccessDenied");
    let completion = rig.call(&format!("POST {url}")).body(xml);
    completion.send().await.refused("AccessDenied");
    let framed = rig.call("PUT /box/a").body("1\r\na\r\n0\r\n\r\n");
    let framed = framed.header("x-amz-decoded-content-length", 1);
    framed.send().await.refused("NotImplemented");

    rig.call("PUT /box?object-lock")
        .body(DEFAULT_RETENTION)
        .await
        .ok();
    rig.call("PUT /box/a").send().await.refused("AccessDenied");
    assert_eq!(rig.chunks(Kind::Current.prefix()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_deny_takes_the_bypass_of_governance_from_an_admin() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let put = (rig
        .call("PUT /box/a")
        .header("x-amz-object-lock-mode", "GOVERNANCE"))
    .header("x-amz-object-lock-retain-until-date", iso_time(now() + DAY));
    let line = format!("DELETE /box/a?versionId={}", put.await.version());
    let delete = || {
        rig.call(&line)
            .header("x-amz-bypass-governance-retention", true)
    };
    let action = "s3:BypassGovernanceRetention";
    rig.set_policy(&[statement("Deny", "*", action, &["/a"])])
        .await;
    delete().await.refused("AccessDenied");
    rig.set_policy(&[statement("Deny", "*", action, &["/b"])])
        .await;
    delete().await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_change_holds_at_once_at_another_front_and_for_a_put_under_way() {
    let rig = Rig::with_objects(&["a"]).await;
    let other = Front::new(rig.backend.clone(), resources()).unwrap();
    let allowing = |actions| [statement("Allow", "outsider", actions, &["/*"])];
    for (actions, status) in [("s3:GetObject", 200), ("s3:PutObject", 403)] {
        rig.set_policy(&allowing(actions)).await;
        let get = Request::new(&other, "GET /box/a").by("outsider");
        assert_eq!(get.await.status, status);
    }
    let late = futures::stream::once(async {
        sleep(Duration::from_secs(10)).await;
        Ok::<_, Infallible>(Frame::data(Bytes::from("late")))
    });
    let put = Request::new(&other, "PUT /box/a")
        .by("outsider")
        .body("late");
    let put = put.sending(Body::http_body_unsync(StreamBody::new(late)));
    let (reply, ()) = tokio::join!(put.into_future(), async {
        sleep(Duration::from_secs(5)).await;
        rig.set_policy(&allowing("s3:GetObject")).await;
    });
    reply.refused("AccessDenied");
    assert_eq!(rig.call("GET /box/a").await.body, "a");
}

#[tokio::test(start_paused = true)]
async fn only_an_admin_deletes_a_bucket_with_a_policy_or_a_default_retention() {
    let rig = Rig::new().await;
    rig.publish(&public_read()).await;
    let locked = rig.call("PUT /locked");
    locked
        .header("x-amz-bucket-object-lock-enabled", true)
        .await
        .ok();
    rig.call("PUT /locked?object-lock")
        .body(DEFAULT_RETENTION)
        .await
        .ok();
    for line in ["DELETE /box", "DELETE /locked"] {
        rig.call(line).by("write").await.refused("AccessDenied");
        rig.call(line).await.ok();
    }
    rig.call("PUT /box").await.ok();
    rig.assert_empty().await;
    rig.call("GET /box?policy")
        .await
        .refused("NoSuchBucketPolicy");
    rig.call("GET /box?publicAccessBlock").await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_recovery_blocks_public_access_again() {
    let rig = Rig::with_objects(&["a"]).await;
    rig.publish(&public_read()).await;
    rig.remember().await;
    rig.call("DELETE /box?policy").await.ok();
    rig.bring_back(&[Kind::Bucket, Kind::Policy], true).await;
    let (rig, report) = rig.recover().await;
    assert_eq!(report.blocked_buckets, ["box"]);
    rig.call("GET /box/a").send().await.refused("AccessDenied");
    rig.call("DELETE /box?publicAccessBlock").await.ok();
    rig.call("GET /box/a").send().await.ok();
}

#[tokio::test(start_paused = true)]
async fn a_deny_outlasts_the_loss_of_either_record() {
    for (lost, code) in [
        (Kind::Bucket.prefix() + "box", "AccessDenied"),
        (Topic::Policy.chunk_key("box"), "InternalError"),
    ] {
        let rig = Rig::with_objects(&["a"]).await;
        rig.set_policy(&[statement("Deny", "read", "s3:*", &["/*"])])
            .await;
        rig.lose(&lost).await;
        let (rig, _) = rig.recover().await;
        rig.call("GET /box/a").by("read").await.refused(code);
        rig.call("GET /box/a").send().await.refused("AccessDenied");
        rig.call("DELETE /box?policy").await.ok();
        rig.call("GET /box/a").by("read").await.ok();
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_was_saved_with_a_byte_order_mark_works() {
    let rig = Rig::with_objects(&["a"]).await;
    let text = policy(&[statement("Deny", "*", "s3:GetObject", &["/*"])]);
    rig.call("PUT /box?policy")
        .body(format!("\u{feff}{text}"))
        .await
        .ok();
    rig.call("GET /box/a")
        .by("read")
        .await
        .refused("AccessDenied");
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_gives_an_access_key_for_a_name_is_refused_with_the_name() {
    let rig = Rig::new().await;
    let key = rig.create_key("nightly", None).await.info.access_key;
    let rig = rig.restart().await;
    let text = policy(&[statement("Deny", &key, "s3:GetObject", &["/*"])]);
    let reply = rig.call("PUT /box?policy").body(text).await;
    reply.says("MalformedPolicy", "user/nightly");
}
