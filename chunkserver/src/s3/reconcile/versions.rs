//! Which versions an object has, which is the current one, and its head.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::scan::Object;
use super::scan::put;
use crate::api::index::{Content, Indexed, Repair};
use crate::s3::error::Result;
use crate::s3::model::history::Head;
use crate::s3::model::names::Kind;
use crate::s3::model::origin::{Alias, alias_key};
use crate::s3::model::record::decode;
use crate::s3::model::version::{Mode, Version};

/// A version that stays.
pub(super) struct Kept<'a> {
    pub value: Version,
    /// The record that has its bytes.
    pub record: &'a Indexed,
    pub content: Content,
    pub is_current: bool,
    /// Its value or its content is not the record's.
    pub is_changed: bool,
}

impl<'a> Kept<'a> {
    fn of(record: &'a Indexed) -> Result<Self> {
        Ok(Self {
            value: decode(&record.chunk)?,
            record,
            content: Content::OfSource,
            is_current: false,
            is_changed: false,
        })
    }

    pub fn has_lock(&self) -> bool {
        self.value.retention.is_some() || self.value.legal_hold.is_some()
    }

    /// Joins the two records of a version that has moved between `o/` and `v/`. The later one
    /// counts, unless it lacks a lock or its bytes.
    fn merge(&mut self, mut other: Self) {
        if other.record.chunk.version > self.record.chunk.version {
            std::mem::swap(self, &mut other);
        }
        let is_stronger = match (other.value.retention, self.value.retention) {
            (Some(earlier), Some(later)) => {
                earlier.mode == Mode::Compliance && earlier.until > later.until
            }
            (earlier, _) => earlier.is_some(),
        };
        if is_stronger {
            self.value.retention = other.value.retention;
        }
        self.value.legal_hold = self.value.legal_hold.or(other.value.legal_hold);
        if self.record.is_lost {
            self.record = other.record;
        }
        self.is_changed = true;
    }
}

/// The versions that stay, the current one first and then from the newest on.
pub(super) fn choose(object: &Object) -> Result<Vec<Kept<'_>>> {
    let mut by_id = BTreeMap::new();
    for record in &object.older {
        let version = Kept::of(record)?;
        by_id.insert(version.value.id.clone(), version);
    }
    let mut current_id = None;
    if let Some(record) = &object.current {
        let current = Kept::of(record)?;
        let id = current.value.id.clone();
        // A version is written under `o/` only while no newer one is known. So a newer one that was
        // written before that had been deleted, or an earlier recovery had missed it. Unless it is
        // a marker it is kept, behind the current one: listings and rules go by the order of ids.
        let is_newer = |other: &Kept| other.value.id < id;
        let was_deleted =
            |other: &Kept| is_newer(other) && other.record.chunk.version < record.chunk.version;
        let deleted = Vec::from_iter(by_id.extract_if(.., |_, other| was_deleted(other)));
        let is_superseded = by_id.values().any(is_newer);
        let deleted = deleted.into_iter().map(|(_, version)| version);
        for (mut version, steps) in deleted.filter(|other| !other.value.is_marker).zip(1..) {
            version.value.move_behind(&id, steps);
            version.is_changed = true;
            by_id.entry(version.value.id.clone()).or_insert(version);
        }
        current_id = (!is_superseded).then(|| id.clone());
        match by_id.entry(id) {
            Entry::Occupied(mut same) => same.get_mut().merge(current),
            Entry::Vacant(place) => drop(place.insert(current)),
        }
    }
    let latest = current_id.and_then(|id| by_id.remove(&id));
    let mut kept = Vec::from_iter(latest.into_iter().chain(by_id.into_values()));
    if let Some(latest) = kept.first_mut() {
        latest.is_current = !latest.value.is_marker;
    }
    keep_one_null(&mut kept);
    keep_foreign_ids_apart(&mut kept);
    Ok(kept)
}

/// A version may have been deleted and imported again. The one that has come back gets its own id.
fn keep_foreign_ids_apart(kept: &mut [Kept]) {
    let mut last_written_first = Vec::from_iter(kept);
    last_written_first.sort_by_key(|version| Reverse(version.record.chunk.version));
    let mut seen = BTreeSet::new();
    for version in last_written_first {
        if let Some(origin) = &mut version.value.origin {
            let repeated = origin.foreign_id.take_if(|id| !seen.insert(id.clone()));
            version.is_changed |= repeated.is_some();
        }
    }
}

/// Each `null` version has replaced the one before. One with a lock stays, under its own id.
fn keep_one_null(kept: &mut Vec<Kept>) {
    let mut has_null = false;
    kept.retain_mut(|version| {
        if version.value.is_named || !std::mem::replace(&mut has_null, true) {
            return true;
        }
        version.value.is_named = true;
        version.is_changed = true;
        version.has_lock()
    });
}

/// Puts each kept version under its key, removes all others, and makes the head and the aliases fit.
pub(super) fn repair(object: &Object, kept: &[Kept], changes: &mut Vec<Repair>) -> Result<()> {
    let name = &object.name;
    let mut keys = BTreeSet::new();
    for version in kept {
        let key = match version.is_current {
            true => name.current(),
            false => name.with_id(Kind::Version, &version.value.id),
        };
        let source = &version.record.chunk;
        if version.is_changed || key != source.key {
            changes.push(put(key.clone(), &version.value, source, version.content));
        }
        keys.insert(key);
    }
    let mut older = kept.iter().filter(|version| !version.is_current);
    let aliases = object.aliases.iter();
    let aliases = BTreeMap::from_iter(aliases.map(|record| (&record.chunk.key, &record.chunk)));
    for version in older.clone() {
        if let Some(foreign_id) = version.value.foreign_id() {
            let key = alias_key(name, foreign_id);
            let id = version.value.id.clone();
            let alias = Alias { id };
            let found = aliases.get(&key).map(|found| decode::<Alias>(found));
            if found.transpose()?.is_none_or(|found| found != alias) {
                let source = &version.record.chunk;
                changes.push(put(key.clone(), &alias, source, Content::Empty));
            }
            keys.insert(key);
        }
    }
    if let Some(first) = older.clone().next() {
        let null = older.find(|version| !version.value.is_named);
        let head = Head {
            null: null.map(|version| version.value.id.clone()),
            marker: Head::marker_for(&first.value),
        };
        let key = name.head();
        let found = object.head.as_ref().map(|found| decode(&found.chunk));
        let fits = |found: Head| {
            found.null == head.null && (found.marker.is_none() || found.marker == head.marker)
        };
        if !found.transpose()?.is_some_and(fits) {
            let source = &first.record.chunk;
            changes.push(put(key.clone(), &head, source, Content::Empty));
        }
        keys.insert(key);
    }
    let records = (object.current.iter())
        .chain(&object.head)
        .chain(&object.older)
        .chain(&object.aliases);
    let spare = records.filter(|record| !keys.contains(&record.chunk.key));
    changes.extend(spare.map(|record| Repair::Remove(record.chunk.key.clone())));
    Ok(())
}
