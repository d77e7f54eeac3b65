//! The versions of one key, and the batches that add and remove them.
//!
//! The newest version lies under the object's own key, so a listing of objects never meets an old
//! one. Older versions and delete markers lie under their ids. A *head* comes before those, and
//! is written whenever they change. So two conditions cover all versions of a key.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::bucket::{self, Bucket, Versioning};
use super::names::{Kind, ObjectName};
use super::record::{self, Micros, Record, holding, unchanged};
use super::time::Now;
use super::version::{Stored, Version, is_id};
use super::{garbage, quota};
use crate::api::{Basis, Priority};
use crate::private::{PrivateUpload, Purpose};
use crate::s3::error::{Refusal, Result};
use crate::{Batch, Compose, ListOptions};

/// Beside the versions that a change destroys, it may make one of the older ones current. One more
/// shows that some stay.
const OLDER_SPARE: usize = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// The id of the `null` version, if that is among the older ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub null: Option<String>,
    /// The id of the newest of the older versions, if that is a delete marker. It spares a listing.
    /// A release that does not know the field leaves it out, so its absence says nothing.
    #[serde(rename = "m", skip_serializing_if = "Option::is_none")]
    pub marker: Option<String>,
}

pub struct History {
    pub name: ObjectName,
    pub bucket: Bucket,
    pub current: Option<Stored>,
    head: Option<Record<Head>>,
    /// The first few of the other versions, newest first, if they were needed.
    older: Vec<Stored>,
    /// The id that was looked up too, and the older version that has it.
    asked: Option<(String, Option<Stored>)>,
    /// The version of the quotas' head, if there is one and this was [loaded](Self::load) to add.
    pub quotas: Option<crate::Version>,
    pub basis: Basis,
    purpose: Purpose,
}

/// What a lookup reads besides the bucket, the current version and the head.
#[derive(Clone, Copy)]
enum Also<'a> {
    /// The older version with this id, if one is given.
    Older(Option<&'a str>),
    Quotas,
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
        let history = Self::look_up(backend, name, Also::Quotas, purpose).await?;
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
        let history = Self::look_up(backend, name, Also::Older(id), purpose).await?;
        let needs_older = id.is_none() && history.latest_id().is_none();
        history.with_older(backend, needs_older.into()).await
    }

    /// Reads enough to [remove](Self::remove) any `count` versions at once.
    pub async fn load_to_remove(
        backend: &Backend,
        name: &ObjectName,
        count: usize,
    ) -> Result<Self> {
        let history = Self::look_up(backend, name, Also::Older(None), Purpose::Describe).await?;
        history.with_older(backend, count + OLDER_SPARE).await
    }

    /// Reads all its records at one instant.
    async fn look_up(
        backend: &Backend,
        name: &ObjectName,
        also: Also<'_>,
        purpose: Purpose,
    ) -> Result<Self> {
        let (id, quota_key) = match also {
            Also::Older(id) => (id.filter(|id| is_id(id)), None),
            Also::Quotas => (None, Some(quota::head_key())),
        };
        let mut keys = vec![bucket::chunk_key(&name.bucket), name.current(), name.head()];
        keys.extend(id.map(|id| name.with_id(Kind::Version, id)));
        keys.extend(quota_key);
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
                Some(id) => Some((id.into(), next().map(Record::of).transpose()?)),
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
        // A version has become the current one between the two reads.
        let newest = self.older.first();
        if self.current.is_none() && newest.is_some_and(|newest| !newest.value.is_marker) {
            return Err(Refusal::race());
        }
        Ok(self)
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

    /// The version that S3 calls `id`. If it is not found because it has just moved, that is a race.
    pub async fn find(&self, backend: &Backend, id: &str) -> Result<Option<Stored>> {
        require!(
            id == "null" || is_id(id),
            InvalidArgument,
            "{id:?} is not a version id"
        );
        let is_it = |stored: &&Stored| stored.value.public_id() == id || stored.value.id == id;
        if let Some(stored) = self.current.iter().chain(&self.older).find(is_it) {
            return Ok(Some(stored.clone()));
        }
        let named = Some(id).filter(|id| *id != "null");
        let Some(id) = named.or(self.null_id()) else {
            return Ok(None);
        };
        if let Some((_, stored)) = self.asked.as_ref().filter(|(asked, _)| asked == id) {
            return Ok(stored.clone());
        }
        // A write has only the basis of the first lookup, so no other may go unconfirmed.
        let purpose = match self.purpose {
            Purpose::Prepare => Purpose::Describe,
            purpose => purpose,
        };
        let mut again = Self::look_up(backend, &self.name, Also::Older(Some(id)), purpose).await?;
        let guards = |of: &Self| [unchanged(of.current.as_ref()), unchanged(of.head.as_ref())];
        match again.asked.take().and_then(|(_, stored)| stored) {
            None if guards(&again) != guards(self) => Err(Refusal::race()),
            stored => Ok(stored),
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
        if let Some(replaced) = &replaced {
            change.destroy(replaced, now.earlier, false)?;
        }
        if version.is_marker {
            // Markers that replace nothing could be added without end.
            let priority = replaced.map_or(Priority::Delete, |_| Priority::Freeing);
            change.edit(|batch| batch.priority(priority));
        }
        if let Some(current) = self.current.as_ref().filter(|_| change.keeps_current) {
            change.add_older(&current.value, Compose::new().source(current.source()?))?;
            change.keeps_current = false;
        }
        if version.is_marker && self.versioning() != Versioning::Never {
            change.add_older(version, holding(Compose::new(), version))?;
        }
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

/// A batch in the making.
struct Change<'a> {
    history: &'a History,
    batch: Batch,
    /// There is a current version, and it stays.
    keeps_current: bool,
    head: Head,
    has_added: bool,
    removed: Vec<String>,
    /// The uploads whose parts are to go.
    garbage: Vec<String>,
}

impl<'a> Change<'a> {
    fn new(history: &'a History, batch: Batch) -> Self {
        let head = history.head.as_ref().map(|head| head.value.clone());
        let batch = match history.purpose {
            Purpose::Prepare => batch.based_on(history.basis),
            _ => batch,
        };
        Self {
            history,
            batch: history.bucket.check(batch),
            keeps_current: history.current.is_some(),
            head: head.unwrap_or_default(),
            has_added: false,
            removed: Vec::new(),
            garbage: Vec::new(),
        }
    }

    fn edit(&mut self, edit: impl FnOnce(Batch) -> Batch) {
        self.batch = edit(std::mem::take(&mut self.batch));
    }

    /// Every way to destroy a version comes here.
    fn destroy(&mut self, stored: &Stored, now: Micros, bypasses_governance: bool) -> Result<()> {
        stored.check_known()?;
        stored.value.check_not_locked(now, bypasses_governance)?;
        let name = &self.history.name;
        if stored.chunk.key == name.current() {
            self.keeps_current = false;
        } else {
            self.remove_older(stored)?;
        }
        if let Some(parts) = &stored.value.parts
            && !self.garbage.contains(&parts.id)
        {
            self.edit(|batch| garbage::mark(batch, name, &parts.id));
            self.garbage.push(parts.id.clone());
        }
        Ok(())
    }

    fn add_older(&mut self, version: &Version, compose: Compose) -> Result<()> {
        self.history.head.iter().try_for_each(Record::check_known)?;
        let key = self.history.name.with_id(Kind::Version, &version.id);
        self.edit(|batch| batch.compose(key, compose));
        self.has_added = true;
        if !version.is_named {
            self.head.null = Some(version.id.clone());
        }
        self.head.marker = version.is_marker.then(|| version.id.clone());
        Ok(())
    }

    fn remove_older(&mut self, stored: &Stored) -> Result<()> {
        self.history.head.iter().try_for_each(Record::check_known)?;
        self.batch = stored.delete(std::mem::take(&mut self.batch))?;
        self.head.null.take_if(|id| *id == stored.value.id);
        self.removed.push(stored.value.id.clone());
        Ok(())
    }

    /// `new` becomes the current version, unless it has no content.
    async fn commit(
        mut self,
        backend: &Backend,
        new: Option<(&Version, Content<'_>)>,
    ) -> Result<()> {
        let history = self.history;
        let batch = self.batch;
        let head_key = history.name.head();
        let head_condition = unchanged(history.head.as_ref());
        let stays = |older: &&Stored| !self.removed.contains(&older.value.id);
        let newest = history.older.iter().find(stays).map(|older| &older.value);
        let has_older = self.has_added || newest.is_some();
        if !self.has_added {
            self.head.marker = newest
                .filter(|newest| newest.is_marker)
                .map(|marker| marker.id.clone());
        }
        let batch = match (self.has_added || !self.removed.is_empty(), has_older) {
            (false, _) => batch.check(head_key, head_condition),
            (true, false) => batch.delete(head_key, head_condition),
            (true, true) => {
                let compose = Compose::new().condition(head_condition);
                batch.compose(head_key, holding(compose, &self.head))
            }
        };
        let key = history.name.current();
        let condition = unchanged(history.current.as_ref());
        match new {
            Some((version, Content::Upload(upload))) => {
                let options = record::put_options(version).condition(condition);
                upload.try_finish(options.batch(batch)).await?;
            }
            Some((version, Content::Copy(source))) => {
                let copy = Compose::new().source(source.source()?).condition(condition);
                let copy = holding(copy, version);
                backend.batch(batch.compose(key, copy)).await?;
            }
            _ if self.keeps_current => drop(backend.batch(batch.check(key, condition)).await?),
            _ => drop(backend.batch(batch.delete(key, condition)).await?),
        }
        garbage::collect_soon(backend, &history.name, &self.garbage).await;
        Ok(())
    }
}
