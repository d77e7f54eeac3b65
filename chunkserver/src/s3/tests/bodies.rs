//! Digests, chunked bodies, and bodies that are too short or too long.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::Body;

use super::request::{Request, sha256};
use super::rig::{MIB, Rig, pattern};

const TEXT: &str = "123456789";
const ETAG: &str = "\"25f9e794323b453885f5181f1b624d0b\"";
/// Of [`TEXT`], from the algorithms' own documents.
const DIGESTS: [(&str, &str); 6] = [
    ("content-md5", "25f9e794323b453885f5181f1b624d0b"),
    ("x-amz-checksum-crc32", "cbf43926"),
    ("x-amz-checksum-crc32c", "e3069283"),
    ("x-amz-checksum-crc64nvme", "ae8b14860a799888"),
    (
        "x-amz-checksum-sha1",
        "f7c3bc1d808e04732adf679965ccc34ca7ae3441",
    ),
    (
        "x-amz-checksum-sha256",
        "15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225",
    ),
];

fn base64(hexadecimal: &str) -> String {
    BASE64_STANDARD.encode(hex::decode(hexadecimal).unwrap())
}

pub fn streamed(pieces: impl futures::Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    Body::http_body_unsync(StreamBody::new(pieces.map_ok(Frame::data)))
}

/// Declares a chunked body of 9 bytes, and sends `wire` a byte at a time.
fn chunked<'a>(request: Request<'a>, payload: &str, wire: &str) -> Request<'a> {
    let bytes = Vec::from_iter(wire.bytes().map(|byte| Ok(vec![byte].into())));
    (request.header("x-amz-content-sha256", payload))
        .header("content-encoding", "aws-chunked")
        .header("x-amz-decoded-content-length", TEXT.len())
        .header("content-length", wire.len())
        .sending(streamed(stream::iter(bytes)))
}

fn trailed<'a>(request: Request<'a>, name: &str, wire: &str) -> Request<'a> {
    chunked(request, "STREAMING-UNSIGNED-PAYLOAD-TRAILER", wire).header("x-amz-trailer", name)
}

/// Asserts that a put and a part are both refused with `code`, and change nothing.
async fn assert_refused(rig: &Rig, code: &str, spoil: impl for<'a> Fn(Request<'a>) -> Request<'a>) {
    rig.call("PUT /box/a").body("old").await.ok();
    let (url, _) = rig.upload("/box/a", &["old".into()]).await;
    let state = async || {
        (
            rig.chunks(String::new()).await,
            rig.store.status().await.unwrap().used_bytes,
        )
    };
    let before = state().await;
    for line in ["PUT /box/a".into(), format!("PUT {url}&partNumber=1")] {
        spoil(rig.call(&line)).await.refused(code);
    }
    assert_eq!(state().await, before);
}

#[tokio::test(start_paused = true)]
async fn each_digest_is_verified_as_a_header_and_as_a_trailer() {
    let rig = Rig::new().await;
    for (name, value) in DIGESTS.map(|(name, value)| (name, base64(value))) {
        assert_refused(&rig, "BadDigest", |put| {
            put.body("123456780").header(name, &value)
        })
        .await;
        let reply = rig.call("PUT /box/a").body(TEXT).header(name, &value).await;
        assert_eq!(reply.ok().header("etag"), ETAG);
        if name == "content-md5" {
            continue;
        }
        let wire = format!("4\r\n1234\r\n5\r\n56789\r\n0\r\n{name}:{value}\r\n\r\n");
        assert_refused(&rig, "BadDigest", |put| {
            trailed(put, name, &wire.replacen("1234", "4321", 1))
        })
        .await;
        trailed(rig.call("PUT /box/a"), name, &wire).await.ok();
        let reply = rig
            .call("GET /box/a")
            .header("x-amz-checksum-mode", "ENABLED")
            .await;
        assert_eq!(
            (reply.header(name), reply.header("etag"), reply.body),
            (value, ETAG.into(), TEXT.into())
        );
    }
    let attributes = rig
        .call("GET /box/a?attributes")
        .header("x-amz-object-attributes", "ETag");
    assert_eq!(attributes.await.all("ETag"), [ETAG.trim_matches('"')]);
    let mismatch = "XAmzContentSHA256Mismatch";
    assert_refused(&rig, mismatch, |put| {
        put.body(TEXT)
            .header("x-amz-content-sha256", sha256("other"))
    })
    .await;
    assert_refused(&rig, mismatch, |put| {
        put.header("x-amz-content-sha256", sha256("other"))
    })
    .await;
    let delete = || {
        rig.call("POST /box?delete")
            .body("<Delete><Object><Key>a</Key></Object></Delete>")
    };
    delete()
        .header(DIGESTS[1].0, base64(DIGESTS[1].1))
        .await
        .refused("BadDigest");
    delete()
        .header("x-amz-content-sha256", sha256("other"))
        .await
        .refused(mismatch);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_ends_early_or_stalls_changes_nothing() {
    let rig = Rig::new().await;
    for (ending, code) in [
        (0, "IncompleteBody"),
        (1, "IncompleteBody"),
        (2, "RequestTimeout"),
    ] {
        let body = || {
            let rest = match ending {
                0 => stream::empty().boxed(),
                1 => stream::iter([Err(io::ErrorKind::ConnectionReset.into())]).boxed(),
                _ => stream::pending().boxed(),
            };
            streamed(stream::iter([Ok(pattern(1, 7 * MIB))]).chain(rest))
        };
        assert_refused(&rig, code, |put| {
            put.header("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
                .header("content-length", 8 * MIB)
                .sending(body())
        })
        .await;
    }
    let name = DIGESTS[1].0;
    for (wire, code) in [
        ("4\r\n1234\r\n", "IncompleteBody"),
        ("9\r\n123456789\r\n", "IncompleteBody"),
        ("9\r\n123456789\r\n0\r\n\r\n", "InvalidRequest"),
        ("8\r\n123456789\r\n0\r\n\r\n", "InvalidRequest"),
        ("a\r\n1234567890\r\n0\r\n\r\n", "InvalidRequest"),
        ("nine\r\n", "InvalidRequest"),
        ("ffffffff;chunk-signature=0\r\n", "EntityTooLarge"),
    ] {
        assert_refused(&rig, code, |put| trailed(put, name, wire)).await;
    }
}

/// Signs the chunks of [`TEXT`], and then changes what is sent.
fn in_signed_chunks<'a>(put: Request<'a>, change: impl Fn(&str) -> String) -> Request<'a> {
    let wire = |put: &Request<'_>| {
        let mut signature = put.signature();
        let mut wire = String::new();
        for chunk in [&TEXT[..4], &TEXT[4..], ""] {
            signature = put.sign(
                "-PAYLOAD",
                &[signature, sha256(""), sha256(chunk)].join("\n"),
            );
            wire += &format!(
                "{:x};chunk-signature={signature}\r\n{chunk}\r\n",
                chunk.len()
            );
        }
        change(&wire)
    };
    // The length is signed too, and does not depend on the signatures.
    let sized = wire(&put);
    let put = chunked(put, "STREAMING-AWS4-HMAC-SHA256-PAYLOAD", &sized).dated();
    let signed = wire(&put);
    put.sending(signed.into())
}

#[tokio::test(start_paused = true)]
async fn each_signed_chunk_is_verified() {
    let rig = Rig::new().await;
    assert_refused(&rig, "SignatureDoesNotMatch", |put| {
        in_signed_chunks(put, |wire| wire.replace("\n1234", "\n4321"))
    })
    .await;
    assert_refused(&rig, "IncompleteBody", |put| {
        in_signed_chunks(put, |wire| wire.split_inclusive('\n').take(4).collect())
    })
    .await;
    // Chunks without signatures, in a request that promises them.
    let unsigned = in_signed_chunks(rig.call("PUT /box/a"), |_| {
        "9\r\n987654321\r\n0\r\n\r\n".into()
    });
    assert!((400..500).contains(&unsigned.await.status));
    in_signed_chunks(rig.call("PUT /box/a"), str::to_owned)
        .await
        .ok();
    assert_eq!(rig.call("GET /box/a").await.body, TEXT);
}

#[tokio::test(start_paused = true)]
async fn an_oversized_request_is_refused_before_its_body_is_read() {
    let rig = Rig::new().await;
    let declaring = |line, length: u64| {
        rig.call(line)
            .header("content-length", length)
            .sending(streamed(stream::pending()))
    };
    declaring("PUT /box/a", (5 << 30) + 1)
        .await
        .refused("EntityTooLarge");
    declaring("PUT /box/a", 5 << 30)
        .await
        .refused("InsufficientStorage");
    declaring("POST /box?delete", 5 << 20)
        .await
        .refused("MaxMessageLengthExceeded");
    let parameters = Vec::from_iter((0..65).map(|number| format!("x-amz-meta-{number}")));
    rig.call(&format!("PUT /box/a?{}", parameters.join("&")))
        .await
        .refused("InvalidArgument");
    rig.call("PUT /box/a")
        .header("x-amz-meta-long", "x".repeat(2045))
        .await
        .refused("MetadataTooLarge");
    rig.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn text_that_the_parser_would_drop_is_refused() {
    let rig = Rig::new().await;
    rig.call("PUT /box/a").await.ok();
    let xml = "<Delete><Object><Key>a<![CDATA[b]]></Key></Object></Delete>";
    rig.call("POST /box?delete")
        .body(xml)
        .await
        .refused("MalformedXML");
    rig.call("GET /box/a").await.ok();
}
