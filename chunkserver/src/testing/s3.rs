//! The S3 front without sockets, and a client that signs requests for it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use s3s::Body;
use s3s::crypto::{Checksum, Sha256};
use tokio::time::sleep;

use super::line::{Line, access};
use super::{HasPrivateKeys, PrivateChunks};
use crate::api::clock::date;
use crate::runtime::memory::Budget;
use crate::runtime::random::Random;
use crate::s3::{
    BucketReplication, Connect, Front, KeyAdmin, KeyFile, Keys, Link, RemoteAdmin, Resources,
    SIMULATED_RANDOM, accept_clock, check_usage, connect, describe, replication_report, set_quota,
    store_key_prefix,
};
use crate::{Clocks, ListOptions, OnLoss, Result};

const REGION: &str = "us-east-1";
const KEYS: &str = "[[key]]\naccess_key = 'admin'\nsecret_key = 'secret'\nrole = 'admin'";
const PAYLOAD: &str = "UNSIGNED-PAYLOAD";

/// What a server with S3 runs, without its listener. It has one key, an admin's.
pub struct S3Front {
    front: Front,
    backend: Arc<dyn PrivateChunks>,
    key_admin: KeyAdmin,
}

/// A request before it is signed. Nothing in its URL may need percent-encoding.
#[derive(Clone, Debug, Default)]
pub struct S3Request {
    /// Such as `GET`.
    pub method: &'static str,
    /// Such as `/bucket/key`.
    pub path: String,
    /// The parameters of the URL.
    pub query: BTreeMap<&'static str, String>,
    /// The names are in small letters.
    pub headers: BTreeMap<&'static str, String>,
    /// It may be empty.
    pub body: Bytes,
    /// How long the client waits before it sends the body, and before it reads that of the reply.
    pub pause: Duration,
}

/// A reply that has been read to its end.
#[derive(Debug)]
pub struct S3Reply {
    /// HTTP's status code.
    pub status: u16,
    /// The names are in small letters.
    pub headers: BTreeMap<String, String>,
    /// The error is why the body broke off.
    pub body: Result<Bytes, String>,
}

/// From now on, the keys and salts that this thread makes follow from `seed`.
pub fn seed_encryption(seed: u64) {
    SIMULATED_RANDOM.set(Some(Random::new(Some(seed))));
}

impl S3Front {
    /// Each part of an object but the last needs `part_bytes_min`, in place of S3's 5 MiB.
    pub fn new(chunks: &dyn HasPrivateKeys, part_bytes_min: u64) -> Result<Self> {
        Self::build(chunks, part_bytes_min, false, Arc::new(connect))
    }

    /// The same with a master key, so that all new objects are encrypted.
    pub fn encrypting(chunks: &dyn HasPrivateKeys, part_bytes_min: u64) -> Result<Self> {
        Self::build(chunks, part_bytes_min, true, Arc::new(connect))
    }

    /// A front that takes parts of any size, and reaches every remote over `line`.
    pub fn with_line(chunks: &dyn HasPrivateKeys, encrypts: bool, line: Line) -> Result<Self> {
        let connect: Connect = Arc::new(move |_| Ok(Arc::new(line.clone())));
        Self::build(chunks, 1, encrypts, connect)
    }

    fn build(
        chunks: &dyn HasPrivateKeys,
        part_bytes_min: u64,
        encrypts: bool,
        connect: Connect,
    ) -> Result<Self> {
        let master_keys = Arc::new(match encrypts {
            true => KeyFile::parse(&"5a".repeat(32)).expect("the text is a key"),
            false => KeyFile::default(),
        });
        let keys = Arc::new(Keys::parse(KEYS).expect("the text is a keys file"));
        let budget = || Budget::for_streams(64 << 20);
        let resources = Resources {
            region: REGION.into(),
            domain: None,
            idle_timeout: Duration::from_secs(300),
            bodies: budget(),
            documents: budget(),
            listings: budget(),
            keys: Arc::new(move || keys.clone()),
            master_keys: Arc::new(move || master_keys.clone()),
            connect,
            audit_log: None,
            window_bytes: Arc::new(|| 1 << 20),
            count: Box::new(|_, _, _| {}),
        };
        Ok(Self {
            key_admin: KeyAdmin {
                backend: chunks.private_keys(),
                file: resources.keys.clone(),
                master_keys: resources.master_keys.clone(),
                is_served: true,
            },
            front: Front::with_part_bytes_min(chunks.private_keys(), resources, part_bytes_min)?,
            backend: chunks.private_keys(),
        })
    }

    /// Applies lifecycle rules and deletes garbage parts. Never returns.
    pub async fn keep_up(&self) {
        self.front.keep_up().await;
    }

    /// The clocks by which this front judges locks and rules.
    pub fn clocks(&self) -> Clocks {
        self.backend.clocks()
    }

    /// What `chunkserver clock --accept` does.
    pub async fn accept_clock(&self, on_loss: OnLoss) -> Result<Clocks> {
        accept_clock(&*self.backend, on_loss).await
    }

    /// What `chunkserver key revoke` does, to the one key.
    pub async fn revoke_key(&self) -> Result<()> {
        self.key_admin.revoke("admin", false).await.map(drop)
    }

    /// What `chunkserver bucket quota` does.
    pub async fn set_quota(&self, pattern: &str, bytes: Option<u64>) -> Result<()> {
        set_quota(&*self.backend, pattern, bytes).await.map(drop)
    }

    /// Fails unless the usage of each bucket equals a recount. Nothing may change meanwhile.
    pub async fn check_usage(&self) -> Result<(), String> {
        check_usage(&*self.backend).await
    }

    /// Names the first few chunks that S3 keeps in the back end, but for the store key's.
    pub async fn some_chunks(&self) -> Result<Vec<String>> {
        let page = self.backend.list(ListOptions::new().limit(10)).await?;
        let keys = page.chunks.iter().map(|chunk| &chunk.key);
        let keys = keys.filter(|key| !key.starts_with(&store_key_prefix()));
        Ok(keys.map(|key| describe(key)).collect())
    }

    /// Deletes the records of the store key. A front that keeps up would write them again.
    pub async fn delete_store_key(&self) -> Result<()> {
        let deleted = self.backend.delete_prefix(&store_key_prefix()).await;
        deleted.map(drop)
    }

    /// What `chunkserver remote add --replace` does.
    pub async fn add_remote(&self, name: &str) -> Result<()> {
        let admin = RemoteAdmin {
            backend: self.backend.clone(),
            master_keys: self.key_admin.master_keys.clone(),
        };
        admin.add(name, access(name), true).await
    }

    /// What `chunkserver remote ls` shows of each bucket.
    pub async fn replication(&self) -> Result<Vec<BucketReplication>> {
        replication_report(&*self.backend).await
    }

    pub(super) async fn answer(&self, request: http::Request<Body>) -> http::Response<Body> {
        let link = Link {
            peer: ([127, 0, 0, 1], 0).into(),
            has_tls: false,
            close: Default::default(),
        };
        self.front.answer(request, &link).await
    }

    /// Signs a request and answers it.
    pub async fn send(&self, request: S3Request) -> S3Reply {
        let pause = request.pause;
        let (head, body) = self.answer(request.sign()).await.into_parts();
        wait(pause).await;
        let body = body.map_ok(Vec::from).try_concat().await;
        let headers = head.headers.iter().map(|(name, value)| {
            (
                name.to_string(),
                String::from_utf8_lossy(value.as_bytes()).into(),
            )
        });
        S3Reply {
            status: head.status.as_u16(),
            headers: headers.collect(),
            body: body.map(Bytes::from).map_err(|error| error.to_string()),
        }
    }
}

async fn wait(pause: Duration) {
    if !pause.is_zero() {
        sleep(pause).await;
    }
}

/// HMAC-SHA256, for a key of up to 64 bytes.
fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    let hash = |pad: u8, rest: &[u8]| {
        let mut block = [pad; 64];
        block
            .iter_mut()
            .zip(key)
            .for_each(|(byte, key)| *byte ^= key);
        Sha256::checksum(&[&block, rest].concat())
    };
    hash(0x5c, &hash(0x36, text.as_bytes())).into()
}

impl S3Request {
    /// `s3s` judges a signature's date by the real clock, so this is dated by it. No reply shows it.
    fn sign(mut self) -> http::Request<Body> {
        let time = date(SystemTime::now()).replace(['-', ':'], "");
        let scope = format!("{}/{REGION}/s3/aws4_request", &time[..8]);
        self.headers.extend([
            ("content-length", self.body.len().to_string()),
            ("host", "s3.test".into()),
            ("x-amz-content-sha256", PAYLOAD.into()),
            ("x-amz-date", time.clone()),
        ]);
        let query = self
            .query
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let query = Vec::from_iter(query).join("&");
        let lines = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}:{value}\n"));
        let lines = String::from_iter(lines);
        let names = Vec::from_iter(self.headers.keys().copied()).join(";");
        let canonical = [self.method, &self.path, &query, &lines, &names, PAYLOAD].join("\n");
        let digest = hex::encode(Sha256::checksum(canonical.as_bytes()));
        let key = scope
            .split('/')
            .fold(b"AWS4secret".to_vec(), |key, step| hmac(&key, step));
        let signature = hex::encode(hmac(
            &key,
            &format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{digest}"),
        ));
        self.headers.insert(
            "authorization",
            format!("AWS4-HMAC-SHA256 Credential=admin/{scope}, SignedHeaders={names}, Signature={signature}"),
        );

        let mut request = http::Request::builder()
            .method(self.method)
            .uri(format!("{}?{query}", self.path));
        for (name, value) in self.headers {
            request = request.header(name, value);
        }
        let body = if self.body.is_empty() {
            Body::empty()
        } else {
            let frames = stream::once(async move {
                wait(self.pause).await;
                Ok::<_, Infallible>(Frame::data(self.body))
            });
            Body::http_body_unsync(StreamBody::new(frames).boxed_unsync())
        };
        request
            .body(body)
            .expect("the URL and the headers are plain text")
    }
}
