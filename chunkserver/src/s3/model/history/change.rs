//! The one batch that changes the versions of a key.

use super::{Content, Head, History};
use crate::private::Purpose;
use crate::s3::error::Result;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::names::Kind;
use crate::s3::model::origin::{Alias, alias_key};
use crate::s3::model::record::{self, Micros, Record, holding, unchanged};
use crate::s3::model::replication::Work;
use crate::s3::model::time::Now;
use crate::s3::model::version::{Stored, Version};
use crate::s3::model::{Backend, garbage};
use crate::{Batch, Compose, Condition};

/// A batch in the making.
pub(super) struct Change<'a> {
    history: &'a History,
    batch: Batch,
    /// There is a current version, and it stays.
    pub keeps_current: bool,
    head: Head,
    /// The new version is not the newest.
    pub is_behind: bool,
    /// The newest of the versions that become older ones: its id, and what the head says of it.
    added: Option<(String, Option<String>)>,
    pub removed: Vec<String>,
    /// The uploads whose parts are to go.
    garbage: Vec<String>,
}

impl<'a> Change<'a> {
    pub fn new(history: &'a History, batch: Batch) -> Self {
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
            is_behind: false,
            added: None,
            removed: Vec::new(),
            garbage: Vec::new(),
        }
    }

    pub fn edit(&mut self, edit: impl FnOnce(Batch) -> Batch) {
        self.batch = edit(std::mem::take(&mut self.batch));
    }

    /// Every way to destroy a version comes here.
    pub fn destroy(
        &mut self,
        stored: &Stored,
        now: Micros,
        bypasses_governance: bool,
    ) -> Result<()> {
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

    /// Every way to add a version comes here.
    pub fn add(
        &mut self,
        version: &mut Version,
        replaced: Option<&Stored>,
        now: Now,
    ) -> Result<()> {
        let history = self.history;
        let work = Work::of_new(now.later);
        self.edit(|batch| work.queue(&history.bucket.value, &history.name, version, batch));
        if let Some(replaced) = replaced {
            self.destroy(replaced, now.earlier, false)?;
        }
        let is_displaced = self.keeps_current && !self.is_behind;
        if let Some(current) = history.current.as_ref().filter(|_| is_displaced) {
            self.compose_older(&current.value, Compose::new().source(current.source()?))?;
            self.keeps_current = false;
        }
        if version.is_marker && history.versioning() != Versioning::Never {
            self.compose_older(version, holding(Compose::new(), version))?;
        } else if self.is_behind {
            self.note_older(version)?;
        }
        Ok(())
    }

    fn compose_older(&mut self, version: &Version, compose: Compose) -> Result<()> {
        let key = self.history.name.with_id(Kind::Version, &version.id);
        self.edit(|batch| batch.compose(key, compose));
        self.note_older(version)
    }

    /// Makes the head and the aliases fit a version that becomes an older one.
    fn note_older(&mut self, version: &Version) -> Result<()> {
        self.history.head.iter().try_for_each(Record::check_known)?;
        let id = version.id.clone();
        if let Some(foreign_id) = version.foreign_id() {
            let key = alias_key(&self.history.name, foreign_id);
            let alias = holding(Compose::new(), &Alias { id: id.clone() });
            self.edit(|batch| batch.compose(key, alias));
        }
        if !version.is_named {
            self.head.null = Some(id.clone());
        }
        let own = (id, Head::marker_for(version));
        self.added = self.added.take().into_iter().chain([own]).min();
        Ok(())
    }

    pub fn remove_older(&mut self, stored: &Stored) -> Result<()> {
        self.history.head.iter().try_for_each(Record::check_known)?;
        self.batch = stored.delete(std::mem::take(&mut self.batch))?;
        if let Some(foreign_id) = stored.value.foreign_id() {
            let key = alias_key(&self.history.name, foreign_id);
            self.edit(|batch| batch.delete(key, Condition::Always));
        }
        self.head.null.take_if(|id| *id == stored.value.id);
        self.removed.push(stored.value.id.clone());
        Ok(())
    }

    /// `new` becomes the current version, unless it has no content or is behind another.
    pub async fn commit(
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
        let has_changed = self.added.is_some() || !self.removed.is_empty();
        let newest = newest.map(|newest| (newest.id.clone(), Head::marker_for(newest)));
        let newest = newest.into_iter().chain(self.added).min();
        let has_older = newest.is_some();
        self.head.marker = newest.and_then(|(_, marker)| marker);
        let batch = match (has_changed, has_older) {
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
            Some((version, Content::Upload(upload))) if self.is_behind => {
                let options = record::put_options(version).condition(Condition::IfAbsent);
                let batch = batch.check(key, condition);
                upload.try_finish(options.batch(batch)).await?;
            }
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
