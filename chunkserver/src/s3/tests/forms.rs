//! Uploads by a browser's form.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::Body;
use serde_json::{Value, json};

use super::policy_text::statement;
use super::request::{Reply, Request, iso_time};
use super::rig::{MIB, Rig, pattern};
use crate::s3::model::record::{DAY, Micros, now};

const CLOSING: &str = "\r\n--edge--\r\n";

#[derive(Clone)]
pub struct Form<'a> {
    rig: &'a Rig,
    path: &'static str,
    fields: Vec<(String, String)>,
    conditions: Vec<Value>,
    expiration: Micros,
    /// `None` leaves it unsigned.
    access_key: Option<&'static str>,
    secret: Option<&'static str>,
    file: Bytes,
    /// All that follows the file.
    tail: String,
}

impl Rig {
    /// A form for the bucket `box`, whose policy allows keys under `up/`.
    pub fn form(&self, key: &str, file: impl Into<Bytes>) -> Form<'_> {
        Form {
            rig: self,
            path: "/box",
            fields: vec![("key".into(), key.into())],
            conditions: vec![
                json!({ "bucket": "box" }),
                json!(["starts-with", "$key", "up/"]),
            ],
            expiration: now() + DAY,
            access_key: Some("append"),
            secret: None,
            file: file.into(),
            tail: CLOSING.into(),
        }
    }
}

fn body_of(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    let frames = pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece)));
    Body::http_body_unsync(StreamBody::new(frames))
}

impl<'a> Form<'a> {
    fn field(mut self, name: &str, value: &str) -> Self {
        self.fields.push((name.into(), value.into()));
        self
    }

    fn condition(mut self, condition: Value) -> Self {
        self.conditions.push(condition);
        self
    }

    /// Adds a field, and the condition that allows it.
    pub fn allowed(self, name: &str, value: &str) -> Self {
        self.field(name, value).condition(json!({ name: value }))
    }

    /// `None` leaves it unsigned.
    pub fn by(self, access_key: Option<&'static str>) -> Self {
        Self { access_key, ..self }
    }

    fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn signed(self, access_key: &'static str) -> Self {
        let mut signer = self.rig.call("POST /");
        signer.secret = self.secret.unwrap_or(signer.secret);
        // A form lasts for as long as its policy says, however old its signature is.
        signer.time -= DAY;
        let form = (self.allowed("X-Amz-Algorithm", "AWS4-HMAC-SHA256"))
            .allowed(
                "X-Amz-Credential",
                &format!("{access_key}/{}", signer.scope()),
            )
            .allowed("X-Amz-Date", &signer.date());
        let policy =
            json!({ "expiration": iso_time(form.expiration), "conditions": form.conditions });
        let policy = BASE64_STANDARD.encode(policy.to_string());
        (form.field("Policy", &policy)).field("X-Amz-Signature", &signer.mac(&policy))
    }

    /// The request, and its body.
    fn encode(mut self) -> (Request<'a>, Bytes) {
        if let Some(access_key) = self.access_key {
            self = self.signed(access_key);
        }
        let start = "--edge\r\nContent-Disposition: form-data; name=";
        let fields = self.fields.iter();
        let fields = fields.map(|(name, value)| format!("{start}\"{name}\"\r\n\r\n{value}\r\n"));
        let head = format!(
            "{}{start}\"file\"; filename=\"C:\\a;name=b ü.txt\"\r\nContent-Type: text/html\r\n\r\n",
            String::from_iter(fields)
        );
        let body = Bytes::from([head.as_bytes(), &self.file, self.tail.as_bytes()].concat());
        let request = (self.rig.call(&format!("POST {}", self.path)))
            .header("content-type", "multipart/form-data; boundary=edge")
            .header("content-length", body.len());
        (request, body)
    }

    /// Also returns how many pieces the server has taken.
    async fn send_in_pieces(self, piece_bytes: usize) -> (Reply, usize) {
        let (request, body) = self.encode();
        let pieces = Vec::from_iter(body.chunks(piece_bytes).map(|piece| body.slice_ref(piece)));
        let taken = Arc::new(AtomicUsize::new(0));
        let counter = taken.clone();
        let pieces = stream::iter(pieces).inspect(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
        });
        let reply = request.sending(body_of(pieces)).send().await;
        (reply, taken.load(Ordering::Relaxed))
    }

    pub async fn send(self) -> Reply {
        self.send_in_pieces(64 << 10).await.0
    }
}

#[tokio::test(start_paused = true)]
async fn a_form_stores_its_file_with_what_its_fields_say() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let file = pattern(1, 3 * MIB);
    let tags =
        "<Tagging><TagSet><Tag><Key>a b</Key><Value>1&amp;2</Value></Tag></TagSet></Tagging>";
    let form = (rig.form("up/${filename}", file.clone()))
        .allowed("Content-Type", "image/png")
        .allowed("x-amz-meta-owner", "ö")
        .allowed("acl", "private")
        .allowed("tagging", tags)
        .field("x-ignore-this", "1");
    let reply = form.send().await;
    assert_eq!(reply.status, 204, "{reply:?}");
    let path = "/box/up/a%3Bname%3Db%20%C3%BC.txt";
    assert_eq!(reply.header("location"), format!("http://s3.test{path}"));
    let got = rig.call(&format!("GET {path}")).await;
    assert!(got.body == file);
    assert_eq!(got.header("content-type"), "image/png");
    assert_eq!(got.header("x-amz-meta-owner"), "ö");
    for name in ["etag", "x-amz-version-id"] {
        assert_eq!(got.header(name), reply.header(name));
    }
    let tags = rig.call(&format!("GET {path}?tagging")).await;
    assert_eq!([tags.all("Key"), tags.all("Value")], [["a b"], ["1&amp;2"]]);
}

#[tokio::test(start_paused = true)]
async fn a_file_is_the_same_wherever_the_body_is_cut_and_whatever_follows_it() {
    let rig = Rig::new().await;
    let button = "\r\n--edge\r\nContent-Disposition: form-data; name=\"submit\"\r\n\r\nSend";
    for file in ["", "\r\n", "a\r\n--edg\r\n-\r--edge\n--edge--\r"] {
        for tail in [
            CLOSING.into(),
            CLOSING.trim_end().into(),
            format!("{button}{CLOSING}"),
        ] {
            for piece_bytes in [1, 2, 7, 9, 4096] {
                let form = rig.form("up/a", file).changed(|form| {
                    form.access_key = Some("write");
                    form.tail = tail.clone();
                });
                form.send_in_pieces(piece_bytes).await.0.ok();
                assert_eq!(rig.call("GET /box/up/a").await.body, file);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_reply_is_the_one_that_the_form_asks_for() {
    let rig = Rig::new().await;
    rig.set_versioning("Enabled").await;
    let send = async |name, value| rig.form("up/<a>", "").allowed(name, value).send().await;
    for (asked, status) in [("200", 200), ("404", 204)] {
        assert_eq!(send("success_action_status", asked).await.status, status);
    }
    let created = send("success_action_status", "201").await;
    assert_eq!(created.status, 201);
    assert_eq!(created.all("Key"), ["up/&lt;a&gt;"]);
    let moved = send(
        "success_action_redirect",
        "https://example.com/done?a=1#top",
    )
    .await;
    assert_eq!(moved.status, 303);
    let query = "a=1&bucket=box&key=up%2F%3Ca%3E&etag=%22d41d8cd98f00b204e9800998ecf8427e%22";
    assert_eq!(
        moved.header("location"),
        format!("https://example.com/done?{query}#top")
    );
    assert_eq!(
        send("success_action_redirect", "javascript:1").await.status,
        204
    );
}

#[tokio::test(start_paused = true)]
async fn a_form_that_is_refused_is_refused_before_its_file_is_read() {
    let rig = Rig::new().await;
    rig.call("PUT /other").await.ok();
    rig.call("PUT /box/up/kept").await.ok();
    rig.set_policy(&[statement("Deny", "*", "s3:PutObject", &["/*.exe"])])
        .await;
    let file = pattern(1, MIB);
    let named = |key| rig.form(key, file.clone());
    let form = || named("up/a");
    let by = |key| form().by(key);
    let sized =
        |min: usize, max: usize| form().condition(json!(["content-length-range", min, max]));
    let images = form().condition(json!(["starts-with", "$Content-Type", "image/"]));
    let before = rig.chunks(String::new()).await;
    for (case, (form, code)) in [
        (by(None), "AccessDenied"),
        (by(Some("read")), "AccessDenied"),
        (by(Some("outsider")), "AccessDenied"),
        (by(Some("stranger")), "InvalidAccessKeyId"),
        (by(None).field("policy", "e30="), "InvalidArgument"),
        (by(None).field("AWSAccessKeyId", "admin"), "InvalidRequest"),
        (
            form().changed(|form| form.secret = Some("guess")),
            "SignatureDoesNotMatch",
        ),
        (
            form().changed(|form| form.expiration -= 2 * DAY),
            "AccessDenied",
        ),
        (form().changed(|form| form.path = "/other"), "AccessDenied"),
        (
            form()
                .field("bucket", "box")
                .changed(|form| form.path = "/other"),
            "AccessDenied",
        ),
        (
            form().changed(|form| form.path = "/box/up/a"),
            "MethodNotAllowed",
        ),
        (
            form().changed(|form| drop(form.conditions.remove(0))),
            "AccessDenied",
        ),
        (
            form().changed(|form| form.fields.clear()),
            "InvalidArgument",
        ),
        (named("elsewhere"), "AccessDenied"),
        (named(""), "InvalidArgument"),
        (named("up/kept"), "AccessDenied"),
        (named("up/a.exe"), "AccessDenied"),
        (form().field("KEY", "up/b"), "InvalidArgument"),
        (form().field("x-amz-meta-a", "1"), "AccessDenied"),
        (
            form().condition(json!({ "x-amz-meta-a": "1" })),
            "AccessDenied",
        ),
        (
            form().condition(json!(["ends-with", "$key", "a"])),
            "InvalidPolicyDocument",
        ),
        (
            images.field("content-type", "image/png,text/html"),
            "AccessDenied",
        ),
        (form().allowed("acl", "public-read"), "AccessDenied"),
        (
            form().allowed("x-amz-copy-source", "box/up/kept"),
            "NotImplemented",
        ),
        (
            form().allowed("x-amz-meta-a", "1\r\nb: 2"),
            "InvalidArgument",
        ),
        (
            form().field("x-ignore-a", &"a".repeat(30_000)),
            "MaxPostPreDataLengthExceeded",
        ),
        (sized(0, MIB / 2), "EntityTooLarge"),
        (sized(2 * MIB, 3 * MIB), "EntityTooSmall"),
    ]
    .into_iter()
    .enumerate()
    {
        let (reply, taken) = form.send_in_pieces(32 << 10).await;
        assert_eq!(reply.code(), code, "case {case}: {reply:?}");
        assert!(taken <= 1, "case {case}");
        assert_eq!(reply.header("connection"), "close", "case {case}");
    }
    assert_eq!(rig.chunks(String::new()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_file_is_stored_only_if_it_is_whole_and_its_size_is_allowed_to_the_byte() {
    let rig = Rig::new().await;
    let form = |size| {
        let form = rig.form(&format!("up/{size}"), pattern(1, size));
        form.condition(json!(["content-length-range", 100_000, 200_000]))
    };
    let ending = |tail: String| form(150_000).changed(|form| form.tail = tail);
    let empty_md5 = "1B2M2Y8AsgTpgAmY7PhCfg==";
    for (form, code) in [
        (form(99_999), "EntityTooSmall"),
        (form(200_001), "EntityTooLarge"),
        (form(150_000).allowed("Content-MD5", empty_md5), "BadDigest"),
        (
            form(150_000).allowed("x-amz-checksum-crc32", "AAAAAA=="),
            "BadDigest",
        ),
        (ending(String::new()), "IncompleteBody"),
        (ending("\r\n--edge\r\n".into()), "MalformedPOSTRequest"),
        (
            ending(CLOSING.to_owned() + &" ".repeat(30_000)),
            "MalformedPOSTRequest",
        ),
    ] {
        form.send().await.refused(code);
    }
    rig.assert_empty().await;
    for size in [100_000, 200_000] {
        form(size).send().await.ok();
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_reaches_the_drives_while_it_is_still_being_sent() {
    let rig = Rig::new().await;
    let (request, body) = rig.form("up/a", pattern(1, 40 * MIB)).encode();
    let first = stream::iter([body.slice(..39 * MIB)]);
    let before = rig.written_bytes();
    let reply = request
        .sending(body_of(first.chain(stream::pending())))
        .send();
    reply.await.refused("RequestTimeout");
    assert!(rig.written_bytes() - before > 20 * MIB as u64);
    rig.call("GET /box/up/a").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn fields_that_trickle_in_are_cut_off() {
    let rig = Rig::new().await;
    let (request, body) = rig.form("up/a", "").encode();
    let bytes = stream::iter(body).then(async |byte| {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        Bytes::from(vec![byte])
    });
    let reply = request.sending(body_of(bytes)).send().await;
    reply.refused("RequestTimeout");
}

#[tokio::test(start_paused = true)]
async fn an_unsigned_form_may_do_what_the_buckets_policy_allows_to_everyone() {
    let rig = Rig::new().await;
    rig.enable_lock().await;
    rig.publish(&[statement("Allow", "*", "s3:Put*", &["/inbox/*"])])
        .await;
    let form = |key| rig.form(key, "text").by(None);
    form("up/a").send().await.refused("AccessDenied");
    let held = form("inbox/a").field("x-amz-object-lock-legal-hold", "ON");
    held.send().await.refused("AccessDenied");
    form("inbox/a").send().await.ok();
    let got = rig.call("GET /box/inbox/a").await;
    assert_eq!(got.body, "text");
    assert_eq!(got.header("content-type"), "binary/octet-stream");
}
