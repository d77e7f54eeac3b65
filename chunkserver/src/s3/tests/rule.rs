//! Which headers, parameters and XML elements are ignored, and which are refused.

use super::rig::Rig;
use crate::s3::Front;
use crate::s3::model::record::{DAY, now};
use crate::s3::tests::request::iso_time;

#[tokio::test(start_paused = true)]
async fn a_header_that_asks_for_no_protection_or_condition_is_ignored() {
    let rig = Rig::new().await;
    let put = rig.call("PUT /box/a?x-amz-novelty=1").body("text");
    put.header("x-amz-block-size", 1).await.ok();
    rig.call("PUT /box/b")
        .header("x-amz-copy-source", "box/a")
        .header("x-amz-object-annotation-directive", "EXCLUDE")
        .await
        .ok();
    let get = || rig.call("GET /box/b?a&b").header("x-amz-novelty", 1);
    assert_eq!(get().await.body, "text");
    let ignored = Front::ignored(&get().signed().start().await);
    assert_eq!([ignored.headers, ignored.parameters], [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_header_that_asks_for_a_protection_or_a_condition_is_heeded_or_refused() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("kept").await.ok();
    rig.call("PUT /box/source").body("source").await.ok();
    let before = rig.chunks(String::new()).await;
    for (line, header) in [
        ("PUT /box/a", "if-novel"),
        ("PUT /box/a", "content-range"),
        ("PUT /box/a", "x-amz-if-match-size"),
        ("PUT /box/a", "x-amz-object-lock-event-hold"),
        ("PUT /box/a", "x-amz-copy-source-range"),
        ("PUT /box/a", "x-amz-rename-source"),
        ("PUT /box/a", "x-amz-checksum-sha512"),
        ("PUT /box/a?tagging", "if-match"),
        ("PUT /new", "x-amz-object-lock-mode"),
        ("DELETE /box/a", "x-amz-mfa"),
        ("DELETE /box/a", "if-none-match"),
        ("DELETE /box/a", "if-unmodified-since"),
        ("GET /box/a", "x-amz-server-side-encryption-novel"),
    ] {
        let reply = rig.call(line).header(header, "1").await;
        assert_eq!(reply.code(), "NotImplemented", "{line} {header}");
        assert!(reply.all("Message")[0].contains(header), "{reply:?}");
    }
    rig.call("PUT /box/a")
        .header("x-amz-copy-source", "box/source")
        .header("x-amz-copy-source-range", "bytes=0-1")
        .await
        .refused("NotImplemented");
    assert_eq!(rig.chunks(String::new()).await, before);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_parameter_is_ignored_in_a_read_and_refused_in_a_change() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").body("kept").await.ok();
    for line in [
        "DELETE /box/a?other",
        "PUT /box/a?other",
        "PUT /box/a?partNumber=1",
    ] {
        rig.call(line).await.refused("NotImplemented");
    }
    let listing = rig.call("GET /box?list-type=2&novelty=true").await;
    assert_eq!(listing.ok().all("Key"), ["a"]);
    rig.call("GET /box?lifecycle&withUpdatedAt=true")
        .await
        .refused("NoSuchLifecycleConfiguration");
    assert_eq!(rig.call("GET /box/a?cache-buster=1").await.body, "kept");
}

#[tokio::test(start_paused = true)]
async fn an_unknown_xml_element_is_refused_by_its_name() {
    let rig = Rig::new().await;
    let create = rig.call("PUT /vault");
    let create = create.header("x-amz-bucket-object-lock-enabled", true);
    create.await.ok();
    rig.call("PUT /vault/a").await.ok();
    let (upload, completion) = rig.upload("/vault/b", &["part".into()]).await;
    let until = iso_time(now() + DAY);
    let before = rig.chunks(String::new()).await;
    for (line, xml) in [
        (
            "PUT /vault/a?retention",
            &*format!(
                "<Retention><Mode>GOVERNANCE</Mode><RetainUntilDate>{until}</RetainUntilDate>@</Retention>"
            ),
        ),
        (
            "PUT /vault/a?legal-hold",
            "<LegalHold><Status>ON</Status>@</LegalHold>",
        ),
        (
            "PUT /vault/a?tagging",
            "<Tagging><TagSet>@</TagSet></Tagging>",
        ),
        (
            "PUT /vault?versioning",
            "<VersioningConfiguration><Status>Enabled</Status>@</VersioningConfiguration>",
        ),
        (
            "POST /vault?delete",
            "<Delete><Object><Key>a</Key></Object>@</Delete>",
        ),
        (
            "POST /vault?delete",
            "<Delete><Object><Key>a</Key>@</Object></Delete>",
        ),
        (
            "PUT /new",
            "<CreateBucketConfiguration>@</CreateBucketConfiguration>",
        ),
        (
            &*format!("POST {upload}"),
            &completion.replace("</Part>", "</Part>@"),
        ),
    ] {
        let xml = xml.replace('@', "<EventHold>ON</EventHold>");
        let reply = rig.call(line).body(xml).await;
        assert_eq!(reply.code(), "NotImplemented", "{line}");
        assert!(reply.all("Message")[0].contains("EventHold"), "{reply:?}");
    }
    assert_eq!(rig.chunks(String::new()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_presigned_url_may_hold_the_crc32_of_no_bytes() {
    let rig = Rig::new().await;
    let put = |crc32: &str| {
        let url = "/box/a?x-amz-sdk-checksum-algorithm=CRC32&x-amz-checksum-crc32";
        let request = rig.call(&format!("PUT {url}={crc32}%3D%3D")).body("text");
        request.presigned(60).header("content-length", 4).send()
    };
    put("AAAAAQ").await.refused("BadDigest");
    put("AAAAAA").await.ok();
    assert_eq!(rig.call("GET /box/a").await.body, "text");
    rig.call("PUT /box/a")
        .body("text")
        .header("x-amz-checksum-crc32", "AAAAAA==")
        .await
        .refused("BadDigest");
}

#[tokio::test(start_paused = true)]
async fn a_completion_keeps_the_condition_of_its_upload_and_drops_no_lock() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    let create = rig.call("POST /box/a?uploads").header("if-none-match", "*");
    let url = format!("/box/a?uploadId={}", create.await.ok().all("UploadId")[0]);
    let part = rig.call(&format!("PUT {url}&partNumber=1")).body("late");
    let xml = super::rig::completion(&[(1, part.await.header("etag"))]);
    let complete = || rig.call(&format!("POST {url}")).body(xml.clone());
    let held = complete().header("x-amz-object-lock-legal-hold", "ON");
    held.await.refused("InvalidRequest");
    rig.call("PUT /box/a").body("first").await.ok();
    complete().await.refused("PreconditionFailed");
    assert_eq!(rig.call("GET /box/a").await.body, "first");
}
