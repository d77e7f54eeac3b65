//! Sending a version to the bucket that takes the replicas.
//!
//! One of our servers is *exact*: it keeps ids and places, so a version may come in any order and
//! any number of times. Any other server makes a new version of each put. There the id that a
//! version has got is kept in its mark.

use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, stream};
use http::Method;

use super::remotes::Link;
use crate::Batch;
use crate::api::Priority;
use crate::private::Purpose;
use crate::runtime::sizes::FRAME_BYTES;
use crate::s3::calls::{Context, STORAGE_CLASS};
use crate::s3::client::{
    Failure, FarBucket, Outcome, Outgoing, Piece, insist, lock_date, tags_document,
};
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::bucket::{self, Bucket};
use crate::s3::model::cursor::Scope;
use crate::s3::model::data_keys::Unlocked;
use crate::s3::model::history::History;
use crate::s3::model::import::{Import, identity};
use crate::s3::model::listing::Versions;
use crate::s3::model::names::ObjectName;
use crate::s3::model::parts::Part;
use crate::s3::model::reading::Opened;
use crate::s3::model::replication::{Replication, Work};
use crate::s3::model::time::Now;
use crate::s3::model::version::{Stored, Version};

const ATTEMPTS_MAX: u32 = 3;
/// A new version of this size is sent only once the destination has said that it lacks it.
const ASKING_BYTES_MIN: u64 = 1 << 20;

pub(super) struct Destination {
    pub link: Arc<Link>,
    bucket: FarBucket,
    /// The bucket's own, or for a server that is not ours its URL.
    pub identity: String,
}

/// The sending of one key's versions, the oldest first.
pub(super) struct Sending<'a> {
    destination: &'a Destination,
    context: &'a Context,
    rules: &'a Replication,
    name: &'a ObjectName,
    /// What comes now is known not to cover a newer version at the destination.
    is_in_order: bool,
}

impl Destination {
    pub fn is_exact(identity: &str) -> bool {
        !identity.contains("://")
    }

    pub async fn reach(
        backend: &Backend,
        link: Arc<Link>,
        own: &Bucket,
        rules: &Replication,
    ) -> Outcome<Self> {
        let bucket = link.endpoint.bucket(&rules.bucket);
        let url = bucket.endpoint.url.clone();
        // A get says why it fails, and a head does not.
        let versioning = insist(2, |_| bucket.versioning()).await?;
        let found = bucket.identity().await?;
        if rules.bucket == bucket::name_of(own) && found == Some(identity(backend, &own.value)) {
            return Err(Failure::lasting(format!(
                "{url} is this very store, so it cannot hold the second copy"
            )));
        }
        // Otherwise an overwrite or a delete here would destroy the copy there.
        if versioning != "Enabled" {
            return Err(Failure::lasting(format!(
                "the bucket {:?} at {url} needs versioning to be enabled",
                rules.bucket
            )));
        }
        Ok(Self {
            identity: found.unwrap_or_else(|| url.to_string()),
            link,
            bucket,
        })
    }

    /// Fails if no version could be sent now, or the rules or the destination are no longer the same.
    pub async fn check(&self, backend: &Backend, name: &str, rules: &Replication) -> Outcome<()> {
        let own = bucket::load(backend, name).await?;
        check_same_rules(&own, rules)?;
        match Self::reach(backend, self.link.clone(), &own, rules)
            .await?
            .identity
            == self.identity
        {
            true => Ok(()),
            false => Err(Failure::passing("the destination has changed")),
        }
    }

    pub fn sending<'a>(
        &'a self,
        context: &'a Context,
        rules: &'a Replication,
        name: &'a ObjectName,
    ) -> Sending<'a> {
        Sending {
            destination: self,
            context,
            rules,
            name,
            is_in_order: false,
        }
    }
}

fn check_same_rules(bucket: &Bucket, rules: &Replication) -> Outcome<()> {
    match bucket.value.replication.as_ref().map(|now| now.generation) == Some(rules.generation) {
        true => Ok(()),
        false => Err(Failure::lasting("the rules have changed")),
    }
}

fn remote_id(version: &Version) -> Option<&str> {
    version.mark.as_ref()?.remote_id.as_deref()
}

impl Sending<'_> {
    fn backend(&self) -> &Backend {
        &*self.context.backend
    }

    fn is_exact(&self) -> bool {
        Destination::is_exact(&self.destination.identity)
    }

    /// Whether the newer versions may be sent although one has failed.
    pub fn may_go_on(&self) -> bool {
        self.is_exact() || !self.is_in_order
    }

    async fn find(&self, id: &str, purpose: Purpose) -> Result<(History, Option<Stored>)> {
        retrying!(async {
            let history =
                History::load_to_read(self.backend(), self.name, Some(id), purpose).await?;
            let stored = history.find(self.backend(), id).await?;
            Ok((history, stored))
        })
    }

    /// The version `id` as it is now. `None` if there is nothing to send.
    async fn load(&self, id: &str) -> Outcome<Option<Stored>> {
        let (history, stored) = self.find(id, Purpose::Download).await?;
        check_same_rules(&history.bucket, self.rules)?;
        let stored = stored.filter(|stored| self.rules.covers(&self.name.key, &stored.value));
        if stored
            .as_ref()
            .is_some_and(|stored| stored.value.has_client_key())
        {
            return Err(Failure::lasting(
                "it is encrypted with a client's key, which the server does not have",
            ));
        }
        Ok(stored)
    }

    pub async fn send(&mut self, id: &str, is_new: bool) -> Outcome<()> {
        if !self.is_exact() {
            return self.send_plainly(id).await;
        }
        let this = &*self;
        insist(ATTEMPTS_MAX, |failures| async move {
            let Some(stored) = this.load(id).await? else {
                return Ok(());
            };
            let import = Import::of_replica(&stored.value, Now::of(this.backend()).host);
            let version = this.outgoing_version(&stored.value);
            let outgoing = this.outgoing(&version, Some(import));
            let asks = !is_new
                || failures > 0
                || stored.size() >= ASKING_BYTES_MIN
                || version.parts.is_some();
            if asks && !version.is_marker && outgoing.update().await? {
                return Ok(());
            }
            this.store(&outgoing, stored).await.map(drop)
        })
        .await
    }

    fn outgoing_version(&self, version: &Version) -> Version {
        let mut version = version.clone();
        let rule = self.rules.rule_for(&self.name.key);
        if let Some(class) = rule.and_then(|rule| rule.storage_class.clone()) {
            version.headers.insert(STORAGE_CLASS.into(), class);
        }
        version
    }

    fn outgoing<'a>(&'a self, version: &'a Version, import: Option<Import>) -> Outgoing<'a> {
        Outgoing {
            bucket: &self.destination.bucket,
            key: &self.name.key,
            version,
            is_encrypted: version.encryption.is_some(),
            import,
        }
    }

    /// Returns the id that the version has got.
    async fn store(&self, outgoing: &Outgoing<'_>, stored: Stored) -> Outcome<String> {
        if stored.value.is_marker {
            return outgoing.put_marker().await;
        }
        let mut opened = Opened::new(self.backend(), self.name, stored).await?;
        if let Some(envelope) = opened.stored.value.encryption.clone() {
            let fingerprint = envelope.store_key.as_deref().unwrap_or_default();
            let key = self.context.vault.key_to_read(fingerprint).await?;
            opened.unlocked = Some(Unlocked { envelope, key });
        }
        let opened = &opened;
        if opened.stored.value.parts.is_none() {
            let md5 = opened.stored.value.own_etag().into();
            let piece = self
                .piece(opened, 0..opened.stored.size(), Some(md5))
                .await?;
            return outgoing.put_whole(piece).await;
        }
        let mut parts = Vec::<(u32, Range<u64>)>::new();
        for (number, size) in opened.parts() {
            let start = parts.last().map_or(0, |(_, range)| range.end);
            parts.push((number, start..start + size));
        }
        let count = parts.len() as u32;
        let open = |place: u32| {
            let (number, range) = parts[place as usize - 1].clone();
            async move {
                let part = Part::read(self.backend(), &opened.part_key(number)).await?;
                self.piece(opened, range, part.map(|part| part.value.etag))
                    .await
            }
        };
        outgoing.put_parts(count, None, open).await
    }

    async fn piece(
        &self,
        opened: &Opened,
        range: Range<u64>,
        md5: Option<String>,
    ) -> Outcome<Piece> {
        let length = range.end - range.start;
        let reading = opened.read(self.context.backend.clone(), range).await?;
        let bytes = stream::try_unfold(reading, |mut reading| async move {
            let piece = reading.next(FRAME_BYTES).await?;
            Ok(piece.map(|piece| (piece, reading)))
        });
        Ok(Piece {
            length,
            md5,
            bytes: bytes.boxed(),
        })
    }

    /// For a server that is not one of ours. After a lost reply it has the version twice.
    async fn send_plainly(&mut self, id: &str) -> Outcome<()> {
        let Some(stored) = self.load(id).await? else {
            return Ok(());
        };
        // MinIO drops a leading slash, and keeps no versions of a key that ends in one.
        let key = &self.name.key;
        if key.starts_with('/') || (key.ends_with('/') && stored.size() > 0) {
            return Err(Failure::lasting(
                "a key that starts or ends with a slash is not safe at another kind of server",
            ));
        }
        if remote_id(&stored.value).is_some()
            && insist(ATTEMPTS_MAX, |_| self.update_plainly(&stored)).await?
        {
            return Ok(());
        }
        if !std::mem::replace(&mut self.is_in_order, true) {
            self.queue_newest_again(id).await?;
        }
        let this = &*self;
        let got = insist(ATTEMPTS_MAX, |_| async move {
            let Some(stored) = this.load(id).await? else {
                return Ok(None);
            };
            let mut version = this.outgoing_version(&stored.value);
            // Such a server refuses a date that has passed.
            version
                .retention
                .take_if(|retention| retention.until <= Now::of(this.backend()).host);
            this.store(&this.outgoing(&version, None), stored)
                .await
                .map(Some)
        });
        let got = got.await?;
        Ok(self.set_remote_id(id, got).await?)
    }

    /// Brings the tags and the locks up to date. False if the destination lacks the version.
    async fn update_plainly(&self, stored: &Stored) -> Outcome<bool> {
        let version = &stored.value;
        let call = |method| {
            let call = self.destination.bucket.call_on(method, &self.name.key);
            call.with_some("versionId", remote_id(version))
        };
        let head = call(Method::HEAD).send_expecting(&[400, 404, 405]).await?;
        if version.is_marker {
            return Ok(head.is_marker());
        } else if !head.status.is_success() || head.length()? != stored.size() {
            return Ok(false);
        }
        call(Method::PUT)
            .with("tagging", "")
            .document(tags_document(&version.tags))
            .send()
            .await?;
        let mut there = head.version();
        let before = there.clone();
        let now = Now::of(self.backend()).host;
        there.add_locks(version, now);
        let is_longer = |new: &_| before.retention.is_none_or(|old| !old.is_like(*new));
        if let Some(new) = there
            .retention
            .filter(|new| new.until > now && is_longer(new))
        {
            let (mode, until) = (new.mode.name(), lock_date(new.until));
            let xml = format!(
                "<Retention><Mode>{mode}</Mode><RetainUntilDate>{until}</RetainUntilDate></Retention>"
            );
            call(Method::PUT)
                .with("retention", "")
                .document(xml)
                .send()
                .await?;
        }
        if there.legal_hold == Some(true) && before.legal_hold != Some(true) {
            let xml = "<LegalHold><Status>ON</Status></LegalHold>";
            call(Method::PUT)
                .with("legal-hold", "")
                .document(xml)
                .send()
                .await?;
        }
        there.check_has_retention_of(version, now)?;
        Ok(true)
    }

    /// The version `id` is about to become the newest at the destination. If a newer one has been
    /// sent, that is sent again after it.
    async fn queue_newest_again(&self, id: &str) -> Result<()> {
        let backend = self.backend();
        let (history, _) = self.find(id, Purpose::Describe).await?;
        if history.latest_id() == Some(id) {
            return Ok(());
        }
        let scope = Scope {
            prefix: &self.name.key,
            delimiter: "",
        };
        let mut versions = Versions::new(backend, &self.name.bucket, scope, "", None).await?;
        while let Some(listed) = versions
            .next()
            .await?
            .filter(|listed| listed.key == self.name.key)
            && let Some(newer) = listed.stored.filter(|stored| *stored.value.id < *id)
        {
            if remote_id(&newer.value).is_some() {
                return self.set_remote_id(&newer.value.id, None).await;
            }
        }
        Ok(())
    }

    /// With `None` the version is also queued.
    async fn set_remote_id(&self, id: &str, remote_id: Option<String>) -> Result<()> {
        retrying!(async {
            let (history, stored) = self.find(id, Purpose::Describe).await?;
            let Some(mut stored) = stored else {
                return Ok(());
            };
            let mut batch = history
                .bucket
                .check(Batch::new().priority(Priority::Freeing));
            if remote_id.is_none() {
                let work = Work::of_known(Now::of(self.backend()).later);
                batch = work.queue(&history.bucket.value, self.name, &mut stored.value, batch);
            }
            stored.value.mark.get_or_insert_default().remote_id = remote_id.clone();
            self.backend().batch(stored.save(batch)?).await?;
            Ok(())
        })
    }
}
