//! Adding, listing and removing remotes, and reaching one.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::report::{RemoteInfo, replication_report};
use crate::api::{Namespace, Priority, invalid};
use crate::private::PrivateChunks;
use crate::s3::client::{Connect, Endpoint, S3Access, connect};
use crate::s3::encryption::{KeySource, Vault};
use crate::s3::error::Result;
use crate::s3::keys::check_key_name;
use crate::s3::model::Backend;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::names::Kind;
use crate::s3::model::origin::is_plain_word;
use crate::s3::model::record::{Record, attributes, holding, unchanged};
use crate::s3::model::remote::Remote;
use crate::s3::model::replication::Progress;
use crate::{Batch, Compose};

/// How many keys are sent to one remote at once, of all buckets together.
pub(super) const KEYS_AT_ONCE: usize = 64;

pub(crate) struct RemoteAdmin {
    pub backend: Arc<dyn PrivateChunks>,
    pub master_keys: KeySource,
}

/// A sealed secret opens only for its own remote.
fn purpose(name: &str) -> String {
    format!("remote {name}")
}

async fn sealed(mut remote: Remote, name: &str, vault: &Vault) -> Result<Remote> {
    if let Some(sealed) = vault
        .seal(&purpose(name), remote.secret_key.as_bytes())
        .await?
    {
        remote.secret_key = BASE64_STANDARD_NO_PAD.encode(sealed);
        remote.is_sealed = true;
    }
    Ok(remote)
}

async fn all(backend: &Backend) -> Result<Vec<(String, Record<Remote>)>> {
    let mut cursor = Cursor::all(backend, Kind::Remote.prefix());
    let mut remotes = Vec::new();
    while let Some(entry) = cursor.next().await? {
        remotes.extend(
            entry
                .chunk
                .map(Record::of)
                .transpose()?
                .map(|remote| (entry.name, remote)),
        );
    }
    Ok(remotes)
}

/// Encrypts the secrets that were stored without a master key.
pub(super) async fn seal_secrets(backend: &Backend, vault: &Vault) -> Result<()> {
    for (name, mut remote) in all(backend).await? {
        if !remote.value.is_sealed {
            remote.value = sealed(remote.value.clone(), &name, vault).await?;
            backend
                .batch(remote.save(Batch::new().priority(Priority::Freeing))?)
                .await?;
        }
    }
    Ok(())
}

impl RemoteAdmin {
    /// A remote that has the name already gets the new URL and key only if it `may_replace` it.
    pub async fn add(&self, name: &str, access: S3Access, may_replace: bool) -> crate::Result<()> {
        check_key_name(name)?;
        let url = access.origin()?;
        connect(&access)?;
        if !is_plain_word(&access.access_key) || access.secret_key.is_empty() {
            return Err(invalid(
                "a remote needs an access key, without spaces or quotes, and a secret key",
            ));
        }
        if !access.region.as_deref().is_none_or(is_plain_word) {
            return Err(invalid("the name of a region is one word"));
        }
        let remote = Remote {
            authorities: access.authorities.filter(|_| url.starts_with("https:")),
            url,
            region: access.region,
            access_key: access.access_key,
            secret_key: access.secret_key,
            is_sealed: false,
        };
        let vault = Vault::new(self.backend.clone(), self.master_keys.clone());
        let remote = sealed(remote, name, &vault).await?;
        if Namespace::Private
            .check_attributes(&attributes(&remote))
            .is_err()
        {
            return Err(invalid(
                "the certificates have over 14 KB; give only those of the remote's authority",
            ));
        }
        retrying!(self.try_add(name, &remote, may_replace).await)?;
        for bucket in replication_report(&*self.backend).await? {
            if bucket.remote == name {
                retrying!(self.ask_for_check(&bucket.bucket).await)?;
            }
        }
        Ok(())
    }

    /// Makes a bucket's replication call its remote, which may now be another server.
    async fn ask_for_check(&self, bucket: &str) -> Result<()> {
        let backend = &*self.backend;
        let key = Progress::chunk_key(bucket);
        if let Some(mut progress) = Record::<Progress>::read(backend, &key).await? {
            progress.value.revision = backend.random().draw();
            progress.value.outage =
                Some("the remote has been replaced, and not yet reached".into());
            let batch = progress.save(Batch::new().priority(Priority::Freeing))?;
            backend.batch(batch).await?;
        }
        Ok(())
    }

    async fn try_add(&self, name: &str, remote: &Remote, may_replace: bool) -> Result<()> {
        let old = Remote::read(&*self.backend, name).await?;
        if let Some(old) = &old {
            old.check_known()?;
            require!(
                may_replace,
                InvalidArgument,
                "the remote {name:?} exists, at {}; to give it this URL and key, add --replace",
                old.value.url
            );
        }
        let compose = holding(Compose::new().condition(unchanged(old.as_ref())), remote);
        // A new key may be what ends a backlog, which keeps lifecycle rules from freeing space.
        let batch = Batch::new().priority(Priority::Freeing);
        self.backend
            .batch(batch.compose(Remote::chunk_key(name), compose))
            .await?;
        Ok(())
    }

    pub async fn list(&self) -> crate::Result<Vec<RemoteInfo>> {
        let buckets = replication_report(&*self.backend).await?;
        let describe = |(name, remote): (String, Record<Remote>)| RemoteInfo {
            buckets: (buckets
                .iter()
                .filter(|bucket| bucket.remote == name)
                .cloned())
            .collect(),
            name,
            url: remote.value.url,
            access_key: remote.value.access_key,
        };
        Ok(all(&*self.backend)
            .await?
            .into_iter()
            .map(describe)
            .collect())
    }

    /// Refuses a remote that some bucket is replicated to.
    pub async fn remove(&self, name: &str) -> crate::Result<()> {
        check_key_name(name)?;
        let backend = &*self.backend;
        Ok(retrying!(async {
            let remote = Remote::read(backend, name).await?;
            let remote =
                remote.ok_or_else(|| refusal!(NoSuchKey, "there is no remote {name:?}"))?;
            let buckets = replication_report(backend).await?;
            if let Some(user) = buckets.iter().find(|bucket| bucket.remote == name) {
                return Err(refusal!(
                    InvalidArgument,
                    "the bucket {:?} is replicated to {name:?}; delete its replication rules first",
                    user.bucket
                ));
            }
            backend.batch(remote.delete(Batch::new())?).await?;
            Ok(())
        })?)
    }
}

/// A remote as it is reached.
pub(super) struct Link {
    /// The record that it was made of.
    pub remote: Remote,
    pub endpoint: Endpoint,
    pub turns: Semaphore,
}

/// The links of one process, which its buckets share.
pub(super) struct Links {
    connect: Connect,
    by_name: Mutex<BTreeMap<String, Arc<Link>>>,
}

impl Links {
    pub fn new(connect: Connect) -> Self {
        let by_name = Mutex::default();
        Self { connect, by_name }
    }

    /// The link for the remote's record as that is now.
    pub async fn get(&self, backend: &Backend, vault: &Vault, name: &str) -> Result<Arc<Link>> {
        let remote = Remote::read(backend, name).await?.ok_or_else(|| {
            refusal!(
                InvalidRequest,
                "there is no remote {name:?}; add it with `chunkserver remote add`"
            )
        })?;
        remote.check_readable()?;
        let remote = remote.value;
        if let Some(link) = self
            .by_name
            .lock()
            .get(name)
            .filter(|link| link.remote == remote)
        {
            return Ok(link.clone());
        }
        let mut secret_key = remote.secret_key.clone();
        if remote.is_sealed {
            // The vault names the damage.
            let sealed = BASE64_STANDARD_NO_PAD
                .decode(&secret_key)
                .unwrap_or_default();
            secret_key =
                String::from_utf8_lossy(&vault.open(&purpose(name), &sealed).await?).into();
        }
        let mut access = S3Access::new(&remote.url, &remote.access_key, secret_key);
        access.region = remote.region.clone();
        access.authorities = remote.authorities.clone();
        let link = Arc::new(Link {
            endpoint: Endpoint::new(&access, (self.connect)(&access)?)?,
            remote,
            turns: Semaphore::new(KEYS_AT_ONCE),
        });
        // Another bucket may have made the same link meanwhile.
        let mut by_name = self.by_name.lock();
        let known = by_name.entry(name.into()).or_insert_with(|| link.clone());
        if known.remote != link.remote {
            *known = link;
        }
        Ok(known.clone())
    }
}
