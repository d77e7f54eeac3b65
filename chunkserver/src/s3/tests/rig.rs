//! A store with a front, a key of each role, and the bucket `box`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::request::{Request, SECRET};
use crate::Salvageable;
use crate::device::sim::{SimRack, SimSpec};
use crate::private::PrivateChunks;
use crate::runtime::memory::Budget;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::garbage;
use crate::s3::model::names::Kind;
use crate::s3::{Front, Keys, Resources};
use crate::s3::{Salvaged, for_each_salvaged};
use crate::{ChunkInfo, FormatOptions, Store, StoreOptions};

pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub rack: SimRack,
    pub store: Store,
    pub backend: Arc<dyn PrivateChunks>,
    pub front: Front,
}

/// Each key is named for its role, but `outsider` is an admin of the buckets `other*`, and `year`
/// is an `append` key that may lock for 365 days. `expired` is an admin whose date has passed, and
/// `revoked` is one for a test to revoke. `importer` and `replicator` are `write` and `append` keys
/// that may import.
fn keys() -> Keys {
    let entry = |name, role| {
        format!("[[key]]\naccess_key = '{name}'\nsecret_key = '{SECRET}'\nrole = '{role}'\n")
    };
    let entries = ["read", "append", "write", "admin"].map(|role| entry(role, role));
    let outsider = entry("outsider", "admin") + "buckets = ['other*']\n";
    let year = entry("year", "append") + "retention_max = '365 days'";
    let expired = entry("expired", "admin") + "expires = 2020-01-01\n";
    let revoked = entry("revoked", "admin");
    let importer = entry("importer", "write") + "import = true\n";
    let replicator = entry("replicator", "append") + "import = true\n";
    let all = [
        entries.concat(),
        outsider,
        expired,
        revoked,
        importer,
        replicator,
        year,
    ];
    Keys::parse(&all.concat()).unwrap()
}

pub fn resources() -> Resources {
    let keys = Arc::new(keys());
    Resources {
        region: "us-east-1".into(),
        domain: Some("s3.test".into()),
        idle_timeout: Duration::from_secs(300),
        bodies: Budget::for_streams(64 * MIB),
        documents: Budget::for_streams(16 * MIB),
        listings: Budget::for_streams(16 * MIB),
        keys: Arc::new(move || keys.clone()),
        master_keys: Arc::new(Arc::default),
        connect: Arc::new(crate::s3::connect),
        audit_log: None,
        window_bytes: Arc::new(|| 2 * MIB),
        count: Box::new(|_, _, _| {}),
    }
}

/// Bytes that differ from their neighbours, and with the seed.
pub fn pattern(seed: u8, length: usize) -> Bytes {
    let period = Vec::from_iter((0..251).map(|byte| byte ^ seed));
    Bytes::from(period.repeat(length / 251 + 1)).slice(..length)
}

pub fn completion(parts: &[(u32, String)]) -> String {
    let parts = parts.iter().map(|(number, etag)| {
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
    });
    format!(
        "<CompleteMultipartUpload>{}</CompleteMultipartUpload>",
        String::from_iter(parts)
    )
}

impl Rig {
    pub async fn new() -> Self {
        Self::on(SimSpec::new(48, 4 << 20)).await
    }

    pub async fn on(spec: SimSpec) -> Self {
        let rack = SimRack::new(1);
        for drive in 0..8 {
            rack.add(drive.to_string(), spec.clone());
        }
        Store::format(rack.clone(), FormatOptions::new())
            .await
            .unwrap();
        let rig = Self::open(rack).await;
        rig.call("PUT /box").await.ok();
        rig
    }

    pub async fn open(rack: SimRack) -> Self {
        Self::open_with(rack, StoreOptions::new()).await
    }

    pub async fn open_with(rack: SimRack, options: StoreOptions) -> Self {
        let store = Store::open(rack.clone(), options).await.unwrap();
        Self {
            rack,
            backend: store.private(),
            front: Front::new(store.private(), resources()).unwrap(),
            store,
        }
    }

    /// Cuts the power, and opens the pool again.
    pub async fn restart(self) -> Self {
        let rack = self.rack.clone();
        rack.power_off();
        drop(self);
        tokio::time::sleep(Duration::from_secs(1)).await;
        rack.power_on();
        Self::open(rack).await
    }

    pub fn call(&self, line: &str) -> Request<'_> {
        Request::new(&self.front, line)
    }

    pub async fn set_versioning(&self, status: &str) {
        let xml =
            format!("<VersioningConfiguration><Status>{status}</Status></VersioningConfiguration>");
        self.call("PUT /box?versioning").body(xml).await.ok();
    }

    /// Returns the URL of a new upload with these parts, and the XML that completes it.
    pub async fn upload(&self, path: &str, parts: &[Bytes]) -> (String, String) {
        let id = self
            .call(&format!("POST {path}?uploads"))
            .await
            .ok()
            .all("UploadId")
            .remove(0);
        let url = format!("{path}?uploadId={id}");
        let mut listed = Vec::new();
        for (part, number) in parts.iter().zip(1..) {
            let reply = self
                .call(&format!("PUT {url}&partNumber={number}"))
                .body(part.clone())
                .await;
            listed.push((number, reply.ok().header("etag")));
        }
        (url, completion(&listed))
    }

    pub async fn put_parts(&self, path: &str, parts: &[Bytes]) {
        let (url, xml) = self.upload(path, parts).await;
        self.call(&format!("POST {url}")).body(xml).await.ok();
    }

    /// The chunks whose keys start with `prefix`.
    pub async fn chunks(&self, prefix: String) -> Vec<ChunkInfo> {
        let mut cursor = Cursor::all(&*self.backend, prefix);
        let mut chunks = Vec::new();
        while let Some(chunk) = cursor.next_chunk().await.unwrap() {
            chunks.push(chunk);
        }
        chunks
    }

    /// Asserts that, once garbage is collected, nothing but buckets takes space.
    pub async fn assert_empty(&self) {
        garbage::collect_all(&*self.backend).await.unwrap();
        let buckets = self.chunks(Kind::Bucket.prefix()).await;
        let status = self.store.status().await.unwrap();
        assert_eq!(self.chunks(String::new()).await, buckets);
        assert!(
            status.used_bytes < 4096 * buckets.len() as u64,
            "{}",
            status.used_bytes
        );
    }

    pub fn written_bytes(&self) -> u64 {
        self.rack
            .drives()
            .iter()
            .map(|drive| drive.counters().write_bytes)
            .sum()
    }
}

pub async fn salvaged(salvage: &dyn Salvageable) -> Vec<Salvaged> {
    let mut all = Vec::new();
    let save = async |found| -> crate::Result<()> {
        all.push(found);
        Ok(())
    };
    for_each_salvaged(salvage, save).await.unwrap();
    all
}
