//! Adding a version that has come from another server.

use super::change::Change;
use super::{Content, History};
use crate::Batch;
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::names::Kind;
use crate::s3::model::record::SECOND;
use crate::s3::model::time::Now;
use crate::s3::model::version::{Stored, Version};

impl History {
    /// The version that an [insert](Self::insert) of `version` has made already, if there is one.
    pub async fn find_same(&self, backend: &Backend, version: &Version) -> Result<Option<Stored>> {
        let has_same_content = |stored: &Stored| {
            let old = &stored.value;
            // Whoever sends a replica chooses its ETag, but not the one that its bytes give.
            let are_replicas = old.is_replica() && version.is_replica();
            (old.is_marker, &old.etag) == (version.is_marker, &version.etag)
                && (!are_replicas || old.own_etag() == version.own_etag())
        };
        let by_id = self.find_any(backend, version.public_id()).await?;
        let by_id = by_id.filter(|stored| {
            let has_same_date = stored.value.modified() / SECOND == version.modified() / SECOND;
            version.is_named || (has_same_date && has_same_content(stored))
        });
        let found = match by_id {
            None => self.find_any(backend, &version.id).await?,
            found => found,
        };
        let has_same_id = |stored: &Stored| {
            stored.value.public_id() == version.public_id() || stored.value.foreign_id().is_none()
        };
        require!(
            (found.iter()).all(|stored| has_same_id(stored) && has_same_content(stored)),
            InvalidRequest,
            "another version of the key has this id"
        );
        Ok(found)
    }

    fn is_behind(&self, version: &Version) -> bool {
        self.latest_id().is_some_and(|latest| *latest < *version.id)
    }

    /// The key of the chunk that takes the bytes of a version which is to be [inserted](Self::insert).
    pub fn chunk_key_for(&self, version: &Version) -> String {
        match self.is_behind(version) {
            true => self.name.with_id(Kind::Version, &version.id),
            false => self.name.current(),
        }
    }

    /// The `null` version that an insert of `version` would destroy. It fails if that may not go.
    /// A replica destroys nothing: where there is a `null` version, it gets its place as its id.
    pub async fn make_room(
        &self,
        backend: &Backend,
        version: &mut Version,
    ) -> Result<Option<Stored>> {
        let is_plain_object = !version.is_named && !version.is_marker;
        require!(
            match self.versioning() {
                Versioning::Enabled => true,
                Versioning::Suspended => !version.is_replica(),
                Versioning::Never => !version.is_replica() && is_plain_object,
            },
            InvalidBucketState,
            "the bucket {:?} needs versioning to be enabled for this version",
            self.name.bucket
        );
        let null = match version.is_named {
            true => None,
            false => self.find_any(backend, "null").await?,
        };
        let Some(null) = null else { return Ok(None) };
        if version.is_replica() {
            version.is_named = true;
            return Ok(None);
        }
        // Many servers give dates in whole seconds.
        let source = |of: &Version| of.origin.as_ref()?.source.clone();
        let is_next_of_source = source(version).is_some()
            && source(version) == source(&null.value)
            && version.modified() == null.value.modified();
        require!(
            version.id < null.value.id
                && (version.modified() > null.value.modified() || is_next_of_source),
            InvalidRequest,
            "the key has another object without a version id, which is not older than this one"
        );
        Ok(Some(null))
    }

    /// Adds a version that has its id and date already, at its place among the others. The caller
    /// has seen that it is [not there](Self::find_same).
    pub async fn insert(
        &self,
        backend: &Backend,
        mut version: Version,
        content: Content<'_>,
        batch: Batch,
    ) -> Result<Version> {
        let replaced = self.make_room(backend, &mut version).await?;
        let mut change = Change::new(self, batch);
        change.is_behind = self.is_behind(&version);
        change.add(&mut version, replaced.as_ref(), Now::of(backend))?;
        change.commit(backend, Some((&version, content))).await?;
        Ok(version)
    }
}
