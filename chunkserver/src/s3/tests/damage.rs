//! What a recovery does to S3's records, made to order.

use std::time::Duration;

use super::rig::Rig;
use crate::device::sim::SimRack;
use crate::offline::{LossReport, accept_loss};
use crate::s3::model::names::Kind;
use crate::{Batch, Condition, ZoneUse};

/// Where the tests keep copies of records. S3 has no keys of this kind.
const COPIES: &str = "\u{1}z";

impl Rig {
    /// Keeps a copy of each record, for [`bring_back`](Self::bring_back).
    pub async fn remember(&self) {
        for chunk in self.chunks(String::new()).await {
            if !chunk.key.starts_with(COPIES) {
                self.copy(&chunk.key, &format!("{COPIES}{}", chunk.key))
                    .await;
            }
        }
    }

    /// Brings back the remembered records of these kinds, as a recovery does that has not found
    /// their deletes: they are older than all others. With `over_newer`, they also replace records.
    pub async fn bring_back(&self, kinds: &[Kind], over_newer: bool) {
        let copies = self.chunks(COPIES.into()).await;
        let mut others = self.chunks(String::new()).await;
        others.retain(|chunk| !chunk.key.starts_with(COPIES));
        for copy in copies {
            let key = &copy.key[COPIES.len()..];
            let is_wanted = kinds.iter().any(|kind| key.starts_with(&kind.prefix()));
            if is_wanted && (over_newer || others.iter().all(|other| other.key != key)) {
                self.copy(&copy.key, key).await;
                others.retain(|other| other.key != key);
            }
        }
        others.sort_by_key(|chunk| chunk.version);
        for chunk in others {
            self.copy(&chunk.key, &chunk.key).await;
        }
        self.backend.delete_prefix(COPIES).await.unwrap();
    }

    async fn copy(&self, from: &str, to: &str) {
        let compose = crate::Compose::new().source(from);
        self.backend.compose(to, compose).await.unwrap();
    }

    pub async fn lose(&self, chunk_key: &str) {
        self.backend.stat(chunk_key).await.unwrap();
        let batch = Batch::new().delete(chunk_key, Condition::Always);
        self.backend.batch(batch).await.unwrap();
    }

    /// Cuts the power, and overwrites the checkpoint on all drives.
    pub async fn lose_checkpoint(self) -> SimRack {
        tokio::time::sleep(Duration::from_secs(60)).await;
        let mut zones = Vec::new();
        for drive in self.store.status().await.unwrap().drives {
            let name = drive.serial.strip_prefix("SIM-").unwrap();
            let uses = (0..).zip(self.store.zone_map(drive.id).await.unwrap());
            let of_checkpoint = uses.filter(|&(_, zone)| zone == ZoneUse::Checkpoint);
            zones.extend(of_checkpoint.map(|(zone, _)| (self.rack.drive(name), zone)));
        }
        let rack = self.rack.clone();
        rack.power_off();
        drop(self);
        tokio::time::sleep(Duration::from_secs(1)).await;
        rack.power_on();
        for (drive, zone) in zones {
            drive.overwrite(zone, 0, &vec![0; drive.contents(zone).len()]);
        }
        rack
    }

    /// Loses the checkpoint, recovers the pool and opens it.
    pub async fn recover(self) -> (Self, LossReport) {
        let rack = self.lose_checkpoint().await;
        let report = accept_loss(rack.clone()).await.unwrap();
        assert!(report.index_rebuilt);
        (Self::open(rack).await, report)
    }

    /// Deletes every version and every upload, through S3.
    pub async fn clear(&self) {
        for (listing, element, parameter) in [
            ("versions", "VersionId", "versionId"),
            ("uploads", "UploadId", "uploadId"),
        ] {
            let reply = self.call(&format!("GET /box?{listing}")).await.ok();
            for (key, id) in reply.all("Key").iter().zip(reply.all(element)) {
                self.call(&format!("DELETE /box/{key}?{parameter}={id}"))
                    .await
                    .ok();
            }
        }
    }

    pub async fn enable_lock(&self) {
        self.set_versioning("Enabled").await;
        let xml = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>\
            </ObjectLockConfiguration>";
        self.call("PUT /box?object-lock").body(xml).await.ok();
    }

    /// Gives the bucket one enabled rule with these actions.
    pub async fn set_rule(&self, bucket: &str, actions: &str) {
        let xml = format!(
            "<LifecycleConfiguration><Rule><Status>Enabled</Status>{actions}</Rule>\
             </LifecycleConfiguration>"
        );
        let line = format!("PUT /{bucket}?lifecycle");
        self.call(&line).body(xml).await.ok();
    }
}

pub const EXPIRE: &str = "<Expiration><Days>1</Days></Expiration>";
pub const EXPIRE_OLD: &str =
    "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>";
pub const ABORT: &str = "<AbortIncompleteMultipartUpload>\
    <DaysAfterInitiation>1</DaysAfterInitiation></AbortIncompleteMultipartUpload>";

pub fn legal_hold(status: &str) -> String {
    format!("<LegalHold><Status>{status}</Status></LegalHold>")
}
