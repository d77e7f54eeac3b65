//! The versions of one key, and the batches that add and remove them.
//!
//! The newest version lies under the object's own key, so a listing of objects never meets an old
//! one. Older versions and delete markers lie under their ids. A *head* comes before those, and
//! is written whenever they change. So two conditions cover all versions of a key.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::bucket::{self, Bucket, Versioning};
use super::names::{Kind, ObjectName};
use super::parts;
use super::record::{self, Micros, Record, holding, unchanged};
use super::time::Now;
use super::version::{Version, is_id};
use crate::api::{Priority, PrivateUpload};
use crate::s3::error::{Refusal, Result};
use crate::{Batch, ChunkInfo, Compose, ListOptions};

/// Beside the versions that a change destroys, it may make one of the older ones current. One more
/// shows that some stay.
const OLDER_SPARE: usize = 2;

pub type Stored = Record<Version>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// The id of the `null` version, if that is among the older ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub null: Option<String>,
}

pub struct History {
    pub name: ObjectName,
    pub bucket: Bucket,
    pub current: Option<Stored>,
    head: Option<Record<Head>>,
    /// The first few of the other versions, newest first.
    older: Vec<Stored>,
}

/// Where a new version's bytes come from.
pub enum Content<'a> {
    Upload(&'a mut dyn PrivateUpload),
    Copy(&'a Stored),
    /// It is a delete marker.
    None,
}

impl Stored {
    pub fn size(&self) -> u64 {
        self.value
            .parts
            .as_ref()
            .map_or(self.chunk_length, |parts| parts.size)
    }
}

async fn first_chunks(backend: &Backend, prefix: String, count: usize) -> Result<Vec<ChunkInfo>> {
    let mut options = ListOptions::new().prefix(prefix);
    let mut chunks = Vec::new();
    loop {
        let page = backend
            .list(options.clone().limit(count - chunks.len()))
            .await?;
        let last = page.next().map(String::from);
        chunks.extend(page.chunks);
        match last {
            Some(last) if chunks.len() < count => options = options.start_after(last),
            _ => return Ok(chunks),
        }
    }
}

impl History {
    pub async fn load(backend: &Backend, name: &ObjectName) -> Result<Self> {
        Self::load_to_remove(backend, name, 1).await
    }

    /// Reads enough to [remove](Self::remove) any `count` versions at once.
    pub async fn load_to_remove(
        backend: &Backend,
        name: &ObjectName,
        count: usize,
    ) -> Result<Self> {
        retrying!(Self::read(backend, name, count + OLDER_SPARE).await)
    }

    async fn read(backend: &Backend, name: &ObjectName, older_count: usize) -> Result<Self> {
        let mut history = Self {
            name: name.clone(),
            bucket: bucket::load(backend, &name.bucket).await?,
            current: Stored::read(backend, &name.current()).await?,
            head: None,
            older: Vec::new(),
        };
        if history.versioning() != Versioning::Never {
            let chunks = first_chunks(backend, history.head_key(), 1 + older_count).await?;
            let mut chunks = chunks.into_iter();
            history.head = chunks.next().map(Record::of).transpose()?;
            history.older = chunks.map(Record::of).collect::<Result<_>>()?;
        }
        // A version has become the current one between the two reads.
        if history.current.is_none()
            && history
                .older
                .first()
                .is_some_and(|newest| !newest.value.is_marker)
        {
            return Err(Refusal::race());
        }
        Ok(history)
    }

    fn head_key(&self) -> String {
        self.name.with_id(Kind::Version, "")
    }

    pub fn versioning(&self) -> Versioning {
        self.bucket.value.versioning
    }

    /// The newest version, which may be a delete marker.
    pub fn latest(&self) -> Option<&Stored> {
        self.current.as_ref().or(self.older.first())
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
        let null = self
            .head
            .as_ref()
            .and_then(|head| head.value.null.as_deref());
        if let Some(id) = if id == "null" { null } else { Some(id) }
            && let Some(stored) =
                Stored::read(backend, &self.name.with_id(Kind::Version, id)).await?
        {
            return Ok(Some(stored));
        }
        let guards = |history: &Self| {
            (
                unchanged(history.current.as_ref()),
                unchanged(history.head.as_ref()),
            )
        };
        if guards(&Self::load(backend, &self.name).await?) != guards(self) {
            return Err(Refusal::race());
        }
        Ok(None)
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
        let now = Now::of(backend);
        let mut change = Change::new(self, batch);
        version.stamp(now, self.latest().map(|latest| &latest.value));
        version.is_named = self.versioning() == Versioning::Enabled;
        if let Some(default) = self
            .bucket
            .value
            .default_retention
            .filter(|_| !version.is_marker)
        {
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
            change.add_older(&current.value, Compose::new().source(current.source()));
            change.keeps_current = false;
        }
        if version.is_marker && self.versioning() != Versioning::Never {
            change.add_older(&version, holding(Compose::new(), &version));
        }
        change.commit(backend, &version, content).await?;
        Ok(version)
    }

    /// Waits until what was read is durable. It is a race if it has changed.
    pub async fn confirm(&self, backend: &Backend) -> Result<()> {
        Change::new(self, Batch::new())
            .commit(backend, &Version::default(), Content::None)
            .await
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
        match next.filter(|next| !change.keeps_current && !next.value.is_marker) {
            Some(next) => {
                change.remove_older(next);
                change
                    .commit(backend, &next.value, Content::Copy(next))
                    .await
            }
            None => {
                change
                    .commit(backend, &Version::default(), Content::None)
                    .await
            }
        }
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
        Self {
            history,
            batch: history.bucket.check(batch),
            keeps_current: history.current.is_some(),
            head: history
                .head
                .as_ref()
                .map(|head| head.value.clone())
                .unwrap_or_default(),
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
        stored.value.check_not_locked(now, bypasses_governance)?;
        let name = &self.history.name;
        if stored.chunk_key == name.current() {
            self.keeps_current = false;
        } else {
            self.remove_older(stored);
        }
        if let Some(parts) = &stored.value.parts
            && !self.garbage.contains(&parts.id)
        {
            self.edit(|batch| parts::condemn(batch, name, &parts.id));
            self.garbage.push(parts.id.clone());
        }
        Ok(())
    }

    fn add_older(&mut self, version: &Version, compose: Compose) {
        let key = self.history.name.with_id(Kind::Version, &version.id);
        self.edit(|batch| batch.compose(key, compose));
        self.has_added = true;
        if !version.is_named {
            self.head.null = Some(version.id.clone());
        }
    }

    fn remove_older(&mut self, stored: &Stored) {
        self.edit(|batch| stored.delete(batch));
        self.head.null.take_if(|id| *id == stored.value.id);
        self.removed.push(stored.value.id.clone());
    }

    /// `version` becomes the current one, unless there is no `content`.
    async fn commit(
        self,
        backend: &Backend,
        version: &Version,
        content: Content<'_>,
    ) -> Result<()> {
        let (history, batch) = (self.history, self.batch);
        let (head_key, head_condition) = (history.head_key(), unchanged(history.head.as_ref()));
        let has_older = self.has_added
            || history
                .older
                .iter()
                .any(|older| !self.removed.contains(&older.value.id));
        let batch = match (self.has_added || !self.removed.is_empty(), has_older) {
            (false, _) => batch.check(head_key, head_condition),
            (true, false) => batch.delete(head_key, head_condition),
            (true, true) => batch.compose(
                head_key,
                holding(Compose::new().condition(head_condition), &self.head),
            ),
        };
        let (key, condition) = (history.name.current(), unchanged(history.current.as_ref()));
        match content {
            Content::Upload(upload) => {
                upload
                    .try_finish(
                        record::put_options(version)
                            .condition(condition)
                            .batch(batch),
                    )
                    .await?;
            }
            Content::Copy(source) => {
                let copy = Compose::new().source(source.source()).condition(condition);
                backend
                    .batch(batch.compose(key, holding(copy, version)))
                    .await?;
            }
            Content::None if self.keeps_current => {
                drop(backend.batch(batch.check(key, condition)).await?)
            }
            Content::None => drop(backend.batch(batch.delete(key, condition)).await?),
        }
        parts::collect_many_soon(backend, &history.name, &self.garbage).await;
        Ok(())
    }
}
