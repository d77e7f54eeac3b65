//! The versions of one key, and the batches that add and remove them.
//!
//! The newest version lies under the object's own key, so a listing of objects never meets an old
//! one. Older versions and delete markers lie under their ids. A *head* comes before those, and
//! is written whenever they change. So two conditions cover all versions of a key.

mod change;
mod insertion;

use change::Change;
use serde::{Deserialize, Serialize};

use super::bucket::{self, Bucket, Versioning};
use super::names::{Kind, ObjectName};
use super::origin::{Alias, alias_key, is_plain_word};
use super::record::{Micros, Record, unchanged};
use super::time::Now;
use super::version::{Stored, Version, is_id};
use super::{Backend, quota};
use crate::api::{Basis, Priority};
use crate::private::{PrivateUpload, Purpose};
use crate::s3::error::{Refusal, Result};
use crate::{Batch, Condition, ListOptions};

/// Beside the versions that a change destroys, it may make one of the older ones current. One more
/// shows that some stay.
const OLDER_SPARE: usize = 2;
/// An unknown id that is shorter is taken for a mistake, and not for that of a deleted version.
const ID_BYTES_MIN: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// The id of the `null` version, if that is among the older ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub null: Option<String>,
    /// The id of the newest of the older versions, if that is a delete marker without a foreign id.
    /// It spares a listing. Older releases leave it out, so its absence says nothing.
    #[serde(rename = "m", skip_serializing_if = "Option::is_none")]
    pub marker: Option<String>,
}

impl Head {
    /// What [`marker`](Self::marker) is while `newest` is the newest of the older versions.
    pub fn marker_for(newest: &Version) -> Option<String> {
        (newest.is_marker && newest.foreign_id().is_none()).then(|| newest.id.clone())
    }
}

/// What a lookup has found under a version id.
#[derive(Clone)]
struct Asked {
    id: String,
    older: Option<Stored>,
    /// The id of the older version that has it as its foreign id.
    alias: Option<String>,
}

pub struct History {
    pub name: ObjectName,
    pub bucket: Bucket,
    pub current: Option<Stored>,
    head: Option<Record<Head>>,
    /// The first few of the other versions, newest first, if they were needed.
    older: Vec<Stored>,
    asked: Option<Asked>,
    /// The version of the quotas' head, if there is one and this was [loaded](Self::load) to add.
    pub quotas: Option<crate::Version>,
    pub basis: Basis,
    purpose: Purpose,
}

/// What a lookup reads besides the bucket, the current version and the head.
#[derive(Clone, Copy)]
struct Also<'a> {
    /// The older version with this id, if one is given.
    older: Option<&'a str>,
    quotas: bool,
}

impl<'a> Also<'a> {
    const QUOTAS: Self = Self {
        older: None,
        quotas: true,
    };

    fn older(older: Option<&'a str>) -> Self {
        let quotas = false;
        Self { older, quotas }
    }
}

/// Where a new version's bytes come from.
pub enum Content<'a> {
    Upload(&'a mut dyn PrivateUpload),
    Copy(&'a Stored),
    /// It is a delete marker.
    None,
}

impl History {
    /// Reads enough to [add](Self::add) a version. That nearly always takes one lookup.
    pub async fn load(backend: &Backend, name: &ObjectName, purpose: Purpose) -> Result<Self> {
        let history = Self::look_up(backend, name, Also::QUOTAS, purpose).await?;
        let replaces_older =
            history.versioning() == Versioning::Suspended && history.null_id().is_some();
        let needs_older = replaces_older || history.latest_id().is_none();
        let count = if needs_older { OLDER_SPARE } else { 0 };
        history.with_older(backend, count).await
    }

    /// Reads enough to [find](Self::find) the version `id`, or else to name the newest.
    pub async fn load_to_read(
        backend: &Backend,
        name: &ObjectName,
        id: Option<&str>,
        purpose: Purpose,
    ) -> Result<Self> {
        let history = Self::look_up(backend, name, Also::older(id), purpose).await?;
        let needs_older = id.is_none() && history.latest_id().is_none();
        history.with_older(backend, needs_older.into()).await
    }

    /// Reads enough to [remove](Self::remove) any `count` versions at once.
    pub async fn load_to_remove(
        backend: &Backend,
        name: &ObjectName,
        count: usize,
    ) -> Result<Self> {
        let history = Self::look_up(backend, name, Also::older(None), Purpose::Describe).await?;
        history.with_older(backend, count + OLDER_SPARE).await
    }

    /// Reads enough to [insert](Self::insert) the version `id`.
    pub async fn load_to_insert(backend: &Backend, name: &ObjectName, id: &str) -> Result<Self> {
        let also = Also {
            older: Some(id),
            quotas: true,
        };
        let history = Self::look_up(backend, name, also, Purpose::Describe).await?;
        history.with_older(backend, OLDER_SPARE).await
    }

    /// Reads all its records at one instant.
    async fn look_up(
        backend: &Backend,
        name: &ObjectName,
        also: Also<'_>,
        purpose: Purpose,
    ) -> Result<Self> {
        let id = also.older.filter(|id| *id != "null" && is_plain_word(id));
        let own_id = id.filter(|id| is_id(id));
        let mut keys = vec![bucket::chunk_key(&name.bucket), name.current(), name.head()];
        keys.extend(own_id.map(|id| name.with_id(Kind::Version, id)));
        keys.extend(id.map(|id| alias_key(name, id)));
        keys.extend(also.quotas.then(quota::head_key));
        let keys = Vec::from_iter(keys.iter().map(String::as_str));
        let lookup = backend.look_up(&keys, purpose).await?;
        let mut chunks = lookup.chunks.into_iter();
        let mut next = || chunks.next().flatten();
        Ok(Self {
            name: name.clone(),
            bucket: bucket::of(&name.bucket, next())?,
            current: next().map(Record::of).transpose()?,
            head: next().map(Record::of).transpose()?,
            asked: match id {
                Some(id) => Some(Asked {
                    id: id.into(),
                    older: own_id.and_then(|_| next()).map(Record::of).transpose()?,
                    alias: (next().map(Record::<Alias>::of).transpose()?).map(|to| to.value.id),
                }),
                None => None,
            },
            quotas: next().map(|head| head.info.version),
            older: Vec::new(),
            basis: lookup.basis,
            purpose,
        })
    }

    /// Lists the first `count` older versions. There are none without a head.
    async fn with_older(mut self, backend: &Backend, count: usize) -> Result<Self> {
        let mut after = self.head.as_ref().map(|head| head.chunk.key.clone());
        while let Some(key) = after.filter(|_| self.older.len() < count) {
            let options = ListOptions::new().prefix(self.name.head()).start_after(key);
            let options = options.limit(count - self.older.len());
            let page = backend.list(options).await?;
            after = page.next().map(String::from);
            for chunk in page.chunks {
                self.older.push(Record::of(chunk)?);
            }
        }
        let newest = self.older.first();
        if self.current.is_some() || newest.is_none_or(|newest| newest.value.is_marker) {
            return Ok(self);
        }
        let again =
            Self::look_up(backend, &self.name, Also::older(None), Purpose::Describe).await?;
        // Making an older version current would replace the lost one in a cluster's log too.
        require!(
            again.guards() != self.guards(),
            InternalError,
            "the record of this key's current version is missing from the catalog, and its older \
             versions can be read by their ids; the administrator should see \"Rows that were \
             deleted by hand\" in the manual"
        );
        // A version has become the current one between the two reads.
        Err(Refusal::race())
    }

    /// They hold for as long as no version of the key changes.
    fn guards(&self) -> [Condition; 2] {
        [
            unchanged(self.current.as_ref()),
            unchanged(self.head.as_ref()),
        ]
    }

    pub fn versioning(&self) -> Versioning {
        self.bucket.value.versioning
    }

    /// The id of the newest version, which may be a delete marker.
    pub fn latest_id(&self) -> Option<&str> {
        let latest = self.latest().map(|latest| latest.value.id.as_str());
        latest.or_else(|| self.head.as_ref()?.value.marker.as_deref())
    }

    /// The newest version of a history that was [loaded to remove](Self::load_to_remove) some.
    pub fn latest(&self) -> Option<&Stored> {
        self.current.as_ref().or(self.older.first())
    }

    /// The id of the `null` version, if that is among the older ones.
    pub fn null_id(&self) -> Option<&str> {
        self.head.as_ref()?.value.null.as_deref()
    }

    pub fn has_only_a_marker(&self) -> bool {
        self.current.is_none() && self.older.len() == 1
    }

    pub fn has_older(&self) -> bool {
        !self.older.is_empty()
    }

    /// The version that a client calls `id`. If it is not found because it has just moved, that is a race.
    pub async fn find(&self, backend: &Backend, id: &str) -> Result<Option<Stored>> {
        let found = self.find_any(backend, id).await?;
        require!(
            found.is_some() || id == "null" || (is_plain_word(id) && id.len() >= ID_BYTES_MIN),
            InvalidArgument,
            "{id:?} is not a version id"
        );
        Ok(found)
    }

    async fn find_any(&self, backend: &Backend, id: &str) -> Result<Option<Stored>> {
        let is_it = |stored: &&Stored| stored.value.public_id() == id || stored.value.id == id;
        if let Some(stored) = self.current.iter().chain(&self.older).find(is_it) {
            return Ok(Some(stored.clone()));
        }
        let named = Some(id).filter(|id| *id != "null");
        let Some(id) = named.or(self.null_id()) else {
            return Ok(None);
        };
        match self.ask(backend, id).await? {
            Some(Asked {
                older: None,
                alias: Some(id),
                ..
            }) => Ok(self.ask(backend, &id).await?.and_then(|asked| asked.older)),
            asked => Ok(asked.and_then(|asked| asked.older)),
        }
    }

    async fn ask(&self, backend: &Backend, id: &str) -> Result<Option<Asked>> {
        if let Some(asked) = self.asked.as_ref().filter(|asked| asked.id == id) {
            return Ok(Some(asked.clone()));
        }
        // A write has only the basis of the first lookup, so no other may go unconfirmed.
        let purpose = match self.purpose {
            Purpose::Prepare => Purpose::Describe,
            purpose => purpose,
        };
        let again = Self::look_up(backend, &self.name, Also::older(Some(id)), purpose).await?;
        let is_found = (again.asked.as_ref()).is_some_and(|asked| asked.older.is_some());
        match is_found || again.guards() == self.guards() {
            true => Ok(again.asked),
            false => Err(Refusal::race()),
        }
    }

    /// The version that adding another would destroy.
    async fn replaced(&self, backend: &Backend) -> Result<Option<Stored>> {
        match self.versioning() {
            Versioning::Never => Ok(self.current.clone()),
            Versioning::Enabled => Ok(None),
            Versioning::Suspended => self.find(backend, "null").await,
        }
    }

    /// Makes `version` the newest, together with the operations of `batch`. Returns it with its id.
    pub async fn add(
        &self,
        backend: &Backend,
        mut version: Version,
        content: Content<'_>,
        batch: Batch,
    ) -> Result<Version> {
        let change = match self.plan_to_add(backend, &mut version, batch).await {
            // The next attempt judges by a lookup that the client may be told of.
            Err(_) if self.purpose == Purpose::Prepare => return Err(Refusal::race()),
            change => change?,
        };
        change.commit(backend, Some((&version, content))).await?;
        Ok(version)
    }

    pub async fn add_marker(&self, backend: &Backend) -> Result<Version> {
        let marker = Version::marker();
        self.add(backend, marker, Content::None, Batch::new()).await
    }

    async fn plan_to_add(
        &self,
        backend: &Backend,
        version: &mut Version,
        batch: Batch,
    ) -> Result<Change<'_>> {
        let now = Now::of(backend);
        let mut change = Change::new(self, batch);
        version.stamp(now, self.latest_id(), backend.random());
        version.is_named = self.versioning() == Versioning::Enabled;
        let default = self.bucket.value.default_retention;
        if let Some(default) = default.filter(|_| !version.is_marker) {
            version.retention.get_or_insert(default.from(now.later));
        }
        let replaced = self.replaced(backend).await?;
        if version.is_marker {
            // Markers that replace nothing could be added without end.
            let priority = (replaced.as_ref()).map_or(Priority::Delete, |_| Priority::Freeing);
            change.edit(|batch| batch.priority(priority));
        }
        change.add(version, replaced.as_ref(), now)?;
        Ok(change)
    }

    /// Waits until what was read is durable. It is a race if it has changed.
    pub async fn confirm(&self, backend: &Backend) -> Result<()> {
        Change::new(self, Batch::new()).commit(backend, None).await
    }

    /// Destroys versions in one batch, unless one of them is locked at the time `now`.
    /// There may be as many as this history was [loaded for](Self::load_to_remove).
    pub async fn remove(
        &self,
        backend: &Backend,
        versions: &[Stored],
        now: Micros,
        bypasses_governance: bool,
    ) -> Result<()> {
        let mut change = Change::new(self, Batch::new().priority(Priority::Freeing));
        for stored in versions {
            change.destroy(stored, now, bypasses_governance)?;
        }
        let stays = |older: &&Stored| !change.removed.contains(&older.value.id);
        let next = self.older.iter().find(stays);
        let Some(next) = next.filter(|next| !change.keeps_current && !next.value.is_marker) else {
            return change.commit(backend, None).await;
        };
        change.remove_older(next)?;
        let content = Content::Copy(next);
        change.commit(backend, Some((&next.value, content))).await
    }
}
