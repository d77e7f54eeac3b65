//! A write, the keys that it names, and the chunks that those have.

use std::collections::BTreeMap;

use super::key_range::KeyRange;
use crate::api::{Namespace, Operation, Part, Position};
use crate::{Attributes, Batch, PutOptions, Version};

/// A chunk as a back end keeps it.
pub trait Record {
    fn version(&self) -> Version;
    fn length(&self) -> u64;
    fn attributes(&self) -> &Attributes;
}

/// An upload that has taken `length` bytes.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub key: &'a str,
    pub position: Position,
    pub options: &'a PutOptions,
    pub length: u64,
}

/// A batch, and any upload that commits with it.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub namespace: Namespace,
    pub draft: Option<Draft<'a>>,
    pub batch: &'a Batch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Change,
}

/// What a write reads and changes.
#[derive(Default)]
pub struct Scope<'a> {
    pub keys: BTreeMap<&'a str, Access>,
    /// By prefix, the ranges that must have no key.
    pub empty_ranges: BTreeMap<&'a str, KeyRange>,
}

/// The chunks of a scope, as they are before its write.
pub struct Snapshot<C> {
    pub chunks: BTreeMap<String, C>,
    /// By prefix, the first key of each range that should have none.
    pub first_keys: BTreeMap<String, String>,
}

impl<'a> Write<'a> {
    pub fn scope(&self) -> Scope<'a> {
        let mut scope = self.scope_of(None);
        for operation in &self.batch.operations {
            scope.add_operation(self.namespace, operation);
        }
        scope
    }

    /// The scope of one operation of the batch, or with `None` that of the upload.
    pub fn scope_of(&self, operation: Option<usize>) -> Scope<'a> {
        let mut scope = Scope::default();
        match (operation, self.draft) {
            (Some(index), _) => scope.add_operation(self.namespace, &self.batch.operations[index]),
            (None, Some(draft)) => scope.add_key(draft.key, Access::Change),
            (None, None) => {}
        }
        scope
    }
}

impl<'a> Scope<'a> {
    pub fn add_key(&mut self, key: &'a str, access: Access) {
        let known = self.keys.entry(key).or_insert(access);
        *known = access.max(*known);
    }

    fn add_operation(&mut self, namespace: Namespace, operation: &'a Operation) {
        match operation {
            Operation::CheckEmpty(prefix) => {
                self.empty_ranges
                    .insert(prefix, KeyRange::new(namespace, prefix));
            }
            Operation::Check(key, _) => self.add_key(key, Access::Read),
            Operation::Delete(key, _) => self.add_key(key, Access::Change),
            Operation::Compose(key, compose) => {
                self.add_key(key, Access::Change);
                for part in &compose.parts {
                    if let Part::Source(source) = part {
                        self.add_key(&source.key, Access::Read);
                    }
                }
            }
        }
    }
}

impl<C> Snapshot<C> {
    /// Reads a scope from chunks that are at hand.
    pub fn read(
        scope: &Scope<'_>,
        find: impl Fn(&str) -> Option<C>,
        first_key: impl Fn(&KeyRange) -> Option<String>,
    ) -> Self {
        let chunks =
            (scope.keys.keys()).filter_map(|&key| find(key).map(|chunk| (key.into(), chunk)));
        let first_keys = (scope.empty_ranges.iter())
            .filter_map(|(&prefix, range)| Some((prefix.into(), first_key(range)?)));
        Self {
            chunks: chunks.collect(),
            first_keys: first_keys.collect(),
        }
    }
}
