//! Fronts with master keys, and requests that ask for encryption.

use std::io::Write;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use s3s::crypto::{Checksum, Md5};

use super::request::{Reply, Request};
use super::rig::{Rig, completion, resources, salvaged};
use crate::Salvageable;
use crate::s3::cipher::{Secret, frames};
use crate::s3::{Front, KeyFile, Resources, SalvageReader};

pub const FRAME: usize = frames::PLAIN_BYTES;
pub const METHOD: &str = "x-amz-server-side-encryption";
pub const DEFAULT: &str = "<ServerSideEncryptionConfiguration><Rule>\
    <ApplyServerSideEncryptionByDefault><SSEAlgorithm>AES256</SSEAlgorithm>\
    </ApplyServerSideEncryptionByDefault></Rule></ServerSideEncryptionConfiguration>";

/// A line of the key file, with the key whose bytes are all `byte`.
pub fn key(byte: u8) -> String {
    hex::encode([byte; 32]) + "\n"
}

pub fn fingerprint(byte: u8) -> String {
    Secret::from_bytes(&[byte; 32]).unwrap().fingerprint()
}

/// Which key encrypts an object: the server's, or that of a client, whose bytes are all the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Server,
    Client(u8),
}

pub const OWNERS: [Owner; 2] = [Owner::Server, Owner::Client(9)];

impl Request<'_> {
    pub fn keyed(self, owner: Owner) -> Self {
        self.with_client_key("x-amz", owner)
    }

    pub fn copying(self, source: &str, owner: Owner) -> Self {
        let request = self.header("x-amz-copy-source", source);
        request.with_client_key("x-amz-copy-source", owner)
    }

    fn with_client_key(self, start: &str, owner: Owner) -> Self {
        let Owner::Client(byte) = owner else {
            return self;
        };
        let name = |end| format!("{start}-server-side-encryption-customer-{end}");
        let key = [byte; 32];
        self.header(&name("algorithm"), "AES256")
            .header(&name("key"), BASE64_STANDARD.encode(key))
            .header(
                &name("key-md5"),
                BASE64_STANDARD.encode(Md5::checksum(&key)),
            )
    }
}

impl Reply {
    #[track_caller]
    pub fn encrypted_by(self, owner: Owner) -> Self {
        let reply = self.ok();
        let client = format!("{METHOD}-customer-algorithm");
        let (named, other) = match owner {
            Owner::Server => (METHOD, &*client),
            Owner::Client(_) => (&*client, METHOD),
        };
        assert_eq!(reply.header(named), "AES256");
        assert!(!reply.headers.contains_key(other));
        reply
    }

    #[track_caller]
    pub fn says(self, code: &str, words: &str) {
        assert!(self.all("Message").concat().contains(words), "{self:?}");
        self.refused(code);
    }
}

/// One of several fronts of a back end, with a key file of its own. It takes parts of any size.
pub struct Gateway {
    pub front: Front,
    file: Arc<Mutex<Arc<KeyFile>>>,
}

impl Gateway {
    /// An empty text stands for no file.
    pub fn set_file(&self, text: &str) {
        *self.file.lock() = match text {
            "" => Arc::default(),
            text => Arc::new(KeyFile::parse(text).unwrap()),
        };
    }

    pub fn call(&self, line: &str) -> Request<'_> {
        Request::new(&self.front, line)
    }

    /// One round of upkeep.
    pub async fn tend(&self) -> Result<(), String> {
        let outcome = retrying!(self.front.vault().tend(true).await);
        outcome.map_err(|refusal| refusal.to_string())
    }

    pub async fn reload(&self, text: &str) -> Result<(), String> {
        self.set_file(text);
        self.tend().await
    }
}

impl Rig {
    pub fn gateway(&self, key_file: &str) -> Gateway {
        let file = Arc::<Mutex<Arc<KeyFile>>>::default();
        let shared = file.clone();
        let resources = Resources {
            master_keys: Arc::new(move || shared.lock().clone()),
            ..resources()
        };
        let front = Front::with_part_bytes_min(self.backend.clone(), resources, 1).unwrap();
        let gateway = Gateway { front, file };
        gateway.set_file(key_file);
        gateway
    }

    /// Gives the rig's own front the master key 1.
    pub fn encrypting(mut self) -> Self {
        self.front = self.gateway(&key(1)).front;
        self
    }

    /// Returns the URL of a new upload.
    pub async fn begin_keyed(&self, path: &str, owner: Owner) -> String {
        let begun = self
            .call(&format!("POST {path}?uploads"))
            .keyed(owner)
            .await;
        let id = begun.encrypted_by(owner).all("UploadId").remove(0);
        format!("{path}?uploadId={id}")
    }

    /// Puts an object whole if it has one piece, and else in parts.
    pub async fn put_keyed(&self, path: &str, owner: Owner, pieces: &[Bytes]) {
        if let [whole] = pieces {
            let put = self.call(&format!("PUT {path}")).body(whole.clone());
            put.keyed(owner).await.encrypted_by(owner);
            return;
        }
        let url = self.begin_keyed(path, owner).await;
        let mut listed = Vec::new();
        for (part, number) in pieces.iter().zip(1..) {
            let put = self.call(&format!("PUT {url}&partNumber={number}"));
            let reply = put.body(part.clone()).keyed(owner).await;
            listed.push((number, reply.encrypted_by(owner).header("etag")));
        }
        let complete = self.call(&format!("POST {url}")).body(completion(&listed));
        complete.await.encrypted_by(owner);
    }

    pub async fn assert_holds(&self, path: &str, owner: Owner, bytes: &[u8]) {
        let reply = self.call(&format!("GET {path}")).keyed(owner).await;
        assert!(reply.encrypted_by(owner).body == bytes, "{path} {owner:?}");
    }
}

/// The name of all that a salvage finds, and its bytes or why they cannot be read.
pub async fn read_salvaged(
    salvage: &dyn Salvageable,
    key_file: &str,
) -> Vec<(String, Result<Vec<u8>, String>)> {
    let mut reader = SalvageReader::default();
    if !key_file.is_empty() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(key_file.as_bytes()).unwrap();
        reader = SalvageReader::with_key_file(file.path()).unwrap();
    }
    reader.unlock(salvage).await.unwrap();
    let mut all = Vec::new();
    for found in salvaged(salvage).await {
        let pieces = reader.read(salvage, &found).map_ok(Vec::from);
        let bytes = pieces.try_concat().await;
        if let Ok(bytes) = &bytes {
            assert_eq!(bytes.len() as u64, found.chunk.length);
        }
        all.push((found.chunk.key, bytes.map_err(|error| error.to_string())));
    }
    all
}
