//! Signed requests, and their replies.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderMap, Response};
use s3s::Body;
use s3s::dto::TimestampFormat;
use sha2::{Digest, Sha256};

use crate::s3::model::record::{self, Micros};
use crate::s3::{Front, Link};

pub const SECRET: &str = "secret";

pub struct Request<'a> {
    front: &'a Front,
    method: String,
    path: String,
    /// As they are in the URL.
    query: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
    body: Body,
    pub access_key: &'static str,
    pub secret: &'static str,
    pub region: &'static str,
    pub time: Micros,
    pub address: IpAddr,
    pub has_tls: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn iso_time(time: Micros) -> String {
    let mut text = Vec::new();
    record::timestamp(time)
        .format(TimestampFormat::DateTime, &mut text)
        .unwrap();
    String::from_utf8(text).unwrap()
}

impl<'a> Request<'a> {
    /// `line` is a method and a URL, such as `GET /bucket?versions`.
    pub fn new(front: &'a Front, line: &str) -> Self {
        let (method, url) = line.split_once(' ').unwrap();
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let pairs = query
            .split_terminator('&')
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let request = Self {
            front,
            method: method.into(),
            path: path.into(),
            query: pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            headers: BTreeMap::new(),
            body: Body::empty(),
            access_key: "admin",
            secret: SECRET,
            region: "us-east-1",
            time: record::now(),
            address: [127, 0, 0, 1].into(),
            has_tls: false,
        };
        request.header("host", "s3.test").body("")
    }

    pub fn by(self, access_key: &'static str) -> Self {
        Self { access_key, ..self }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.insert(name.into(), value.to_string());
        self
    }

    pub fn body(self, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        (self.header("x-amz-content-sha256", sha256(&bytes)))
            .header("content-length", bytes.len())
            .sending(bytes.into())
    }

    /// Sends this, whatever the headers say.
    pub fn sending(self, body: Body) -> Self {
        Self { body, ..self }
    }

    pub fn date(&self) -> String {
        iso_time(self.time)[..19].replace(['-', ':'], "") + "Z"
    }

    pub fn scope(&self) -> String {
        format!("{}/{}/s3/aws4_request", &self.date()[..8], self.region)
    }

    /// `kind` follows the name of the algorithm.
    pub fn sign(&self, kind: &str, text: &str) -> String {
        let date = self.date();
        self.mac(&format!(
            "AWS4-HMAC-SHA256{kind}\n{date}\n{}\n{text}",
            self.scope()
        ))
    }

    /// Signs this very text.
    pub fn mac(&self, text: &str) -> String {
        let mac = |key: Vec<u8>, text: &str| {
            Hmac::<Sha256>::new_from_slice(&key)
                .unwrap()
                .chain_update(text)
                .finalize()
                .into_bytes()
                .to_vec()
        };
        let key = self
            .scope()
            .split('/')
            .fold(format!("AWS4{}", self.secret).into(), mac);
        hex::encode(mac(key, text))
    }

    fn query(&self) -> String {
        Vec::from_iter(
            self.query
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
        )
        .join("&")
    }

    fn header_names(&self) -> String {
        Vec::from_iter(self.headers.keys().cloned()).join(";")
    }

    pub fn signature(&self) -> String {
        let headers = String::from_iter(self.headers.iter().map(|(name, value)| {
            format!(
                "{name}:{}\n",
                Vec::from_iter(value.split_whitespace()).join(" ")
            )
        }));
        let payload = self
            .headers
            .get("x-amz-content-sha256")
            .map_or("UNSIGNED-PAYLOAD", String::as_str);
        let lines = [
            &*self.method,
            &self.path,
            &self.query(),
            &headers,
            &self.header_names(),
            payload,
        ];
        self.sign("", &sha256(lines.join("\n")))
    }

    pub fn dated(self) -> Self {
        let date = self.date();
        self.header("x-amz-date", date)
    }

    pub fn signed(self) -> Self {
        let request = self.dated();
        let key = request.access_key;
        let scope = request.scope();
        let names = request.header_names();
        let value = format!(
            "AWS4-HMAC-SHA256 Credential={key}/{scope}, SignedHeaders={names}, Signature={}",
            request.signature()
        );
        request.header("authorization", value)
    }

    pub fn presigned(mut self, seconds: u32) -> Self {
        self.headers.retain(|name, _| name == "host");
        let parameters = [
            ("Algorithm", "AWS4-HMAC-SHA256".into()),
            (
                "Credential",
                format!("{}/{}", self.access_key, self.scope()).replace('/', "%2F"),
            ),
            ("Date", self.date()),
            ("Expires", seconds.to_string()),
            ("SignedHeaders", "host".into()),
        ];
        self.query
            .extend(parameters.map(|(name, value)| (format!("X-Amz-{name}"), value)));
        self.query
            .insert("X-Amz-Signature".into(), self.signature());
        self
    }

    /// Sends the request as it is, and leaves the reply's body unread.
    pub async fn start(self) -> Response<Body> {
        let mut request = http::Request::builder().method(&*self.method).uri(format!(
            "{}?{}",
            self.path,
            self.query()
        ));
        for (name, value) in &self.headers {
            request = request.header(name, value.as_bytes());
        }
        let link = Link {
            peer: (self.address, 1).into(),
            has_tls: self.has_tls,
            close: Default::default(),
        };
        self.front
            .answer(request.body(self.body).unwrap(), &link)
            .await
    }

    /// Signs the request with this key, or sends it unsigned.
    pub async fn send_by(self, access_key: Option<&'static str>) -> Reply {
        match access_key {
            Some(access_key) => self.by(access_key).await,
            None => self.send().await,
        }
    }

    /// Sends the request as it is. Awaiting the request itself signs it first.
    pub async fn send(self) -> Reply {
        Reply::read(self.start().await).await
    }
}

impl<'a> IntoFuture for Request<'a> {
    type Output = Reply;
    type IntoFuture = BoxFuture<'a, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        self.signed().send().boxed()
    }
}

impl Reply {
    pub async fn read(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let body = body.map_ok(Vec::from).try_concat().await.unwrap().into();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        }
    }

    /// The text of each XML element with this name.
    pub fn all(&self, name: &str) -> Vec<String> {
        let xml = String::from_utf8_lossy(&self.body);
        let end = format!("</{name}>");
        xml.split(&format!("<{name}>"))
            .skip(1)
            .map(|rest| rest.split(&end).next().unwrap().into())
            .collect()
    }

    /// The error code, or nothing.
    pub fn code(&self) -> String {
        self.all("Code").pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status < 300 && self.code().is_empty(), "{self:?}");
        self
    }

    #[track_caller]
    pub fn refused(self, code: &str) {
        assert_eq!(self.code(), code, "{self:?}");
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> String {
        String::from_utf8(self.headers[name].as_bytes().into()).unwrap()
    }

    #[track_caller]
    pub fn version(self) -> String {
        self.ok().header("x-amz-version-id")
    }
}
