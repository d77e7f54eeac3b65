//! Changes to several chunks that take effect together, and chunks that are made of others.

use std::collections::BTreeSet;

use super::limits::{self, BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX, BATCH_PARTS_MAX, invalid};
use super::namespace::attribute_bytes;
use super::{Attributes, Basis, Condition, Namespace, Result, Version};

/// Operations that take effect together or not at all. No reader sees only some of them.
///
/// All conditions and sources refer to the chunks as they were before the batch, and a batch may
/// change each key once. So the order of the operations does not matter, and two chunks can swap.
///
/// ```
/// use chunkserver::{Batch, Compose, Condition, Source};
///
/// let head = Compose::new().source(Source::new("log").length(4096));
/// let batch = Batch::new()
///     .check_empty("locks/")
///     .compose("head", head.condition(Condition::IfAbsent))
///     .delete("log", Condition::Always);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) operations: Vec<Operation>,
    pub(crate) priority: Priority,
    /// Of the unconfirmed lookup that its conditions come from.
    pub(crate) basis: Option<Basis>,
}

/// Which of a pool's refusals a batch is spared. Only the S3 front sets it, because its deletes
/// also write small records, which would otherwise count as puts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Priority {
    #[default]
    Normal,
    /// It needs only the drives that a delete needs.
    Delete,
    /// It frees space or lets space be freed, so it also passes the limits of a full pool.
    /// However often it is repeated, it must add only a bounded number of bytes.
    Freeing,
}

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Check(String, Condition),
    CheckEmpty(String),
    Delete(String, Condition),
    Compose(String, Compose),
}

/// A chunk that is made of ranges of others. It shares their bytes, and counts in full against the
/// pool's capacity.
///
/// It starts with the attributes of its first source. With no parts it is an empty chunk.
#[derive(Clone, Debug, Default)]
pub struct Compose {
    pub(crate) parts: Vec<Part>,
    pub(crate) length: Option<u64>,
    pub(crate) condition: Condition,
    pub(crate) clears_attributes: bool,
    pub(crate) unset: BTreeSet<String>,
    pub(crate) attributes: Attributes,
}

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Source(Source),
    Zeros(u64),
}

/// A range of a chunk. The default is all of the current version.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) key: String,
    pub(crate) offset: u64,
    pub(crate) length: Option<u64>,
    pub(crate) if_version: Option<Version>,
}

impl Batch {
    /// A batch that does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes nothing, and fails the batch unless `condition` holds of `key`.
    pub fn check(self, key: impl Into<String>, condition: Condition) -> Self {
        self.with(Operation::Check(key.into(), condition))
    }

    /// Changes nothing, and fails the batch if any key starts with `prefix`.
    pub fn check_empty(self, prefix: impl Into<String>) -> Self {
        self.with(Operation::CheckEmpty(prefix.into()))
    }

    /// Deletes a chunk. An absent key is no error, unless `condition` names a version.
    pub fn delete(self, key: impl Into<String>, condition: Condition) -> Self {
        self.with(Operation::Delete(key.into(), condition))
    }

    /// Makes a chunk, in place of any that has the key.
    pub fn compose(self, key: impl Into<String>, compose: Compose) -> Self {
        self.with(Operation::Compose(key.into(), compose))
    }

    /// Adds two operations: a compose of `key` from `source` on `condition`, and a delete of `source`.
    pub fn rename(
        self,
        source: impl Into<Source>,
        key: impl Into<String>,
        condition: Condition,
    ) -> Self {
        let source = source.into();
        let old_key = source.key.clone();
        self.compose(key, Compose::new().source(source).condition(condition))
            .delete(old_key, Condition::Always)
    }

    /// How many operations it has.
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    /// Whether it has no operation.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    #[cfg(feature = "s3")]
    pub(crate) fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Makes it safe to take the batch's conditions from a lookup that only prepares a write.
    #[doc(hidden)]
    pub fn based_on(self, basis: Basis) -> Self {
        Self {
            basis: Some(basis),
            ..self
        }
    }

    fn with(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    /// Checks the limits that do not depend on what the pool holds. `uploaded` is the key of the
    /// upload that commits with the batch.
    pub(crate) fn check_limits(&self, namespace: Namespace, uploaded: Option<&str>) -> Result<()> {
        let composes = self.operations.iter().filter_map(Operation::compose);
        let parts = composes.map(|compose| compose.parts.len()).sum();
        let bytes = self.operations.iter().map(Operation::text_bytes).sum();
        for (count, limit, what) in [
            (self.len(), BATCH_OPERATIONS_MAX, "operations"),
            (parts, BATCH_PARTS_MAX, "sources"),
            (bytes, BATCH_BYTES_MAX, "bytes of keys and attributes"),
        ] {
            if count > limit {
                return invalid(format!(
                    "the batch has {count} {what}; the limit is {limit}"
                ));
            }
        }
        let mut changed: BTreeSet<&str> = uploaded.into_iter().collect();
        for (index, operation) in self.operations.iter().enumerate() {
            let checked = match operation.changed_key() {
                Some(key) if !changed.insert(key) => invalid(format!(
                    "{key:?} would be changed twice; a batch may change each key once"
                )),
                _ => operation.check_limits(namespace),
            };
            checked.map_err(|error| error.in_operation(Some(index)))?;
        }
        Ok(())
    }
}

impl Operation {
    fn compose(&self) -> Option<&Compose> {
        match self {
            Self::Compose(_, compose) => Some(compose),
            _ => None,
        }
    }

    /// The key or the prefix that it is about.
    fn key(&self) -> &str {
        let (Self::Check(key, _)
        | Self::CheckEmpty(key)
        | Self::Delete(key, _)
        | Self::Compose(key, _)) = self;
        key
    }

    /// Its own key or prefix, and the keys of its sources.
    pub(crate) fn named_keys(&self) -> impl Iterator<Item = &str> {
        let sources = self.compose().into_iter().flat_map(Compose::sources);
        std::iter::once(self.key()).chain(sources.map(|source| source.key.as_str()))
    }

    /// The key of the chunk that it makes.
    pub(crate) fn composed_key(&self) -> Option<&str> {
        self.compose().map(|_| self.key())
    }

    fn changed_key(&self) -> Option<&str> {
        match self {
            Self::Delete(key, _) | Self::Compose(key, _) => Some(key),
            Self::Check(..) | Self::CheckEmpty(_) => None,
        }
    }

    fn text_bytes(&self) -> usize {
        let of_compose = |compose: &Compose| {
            let keys = compose.sources().map(|source| &source.key);
            let names = keys.chain(&compose.unset).map(String::len);
            names.sum::<usize>() + attribute_bytes(&compose.attributes)
        };
        self.key().len() + self.compose().map_or(0, of_compose)
    }

    fn check_limits(&self, namespace: Namespace) -> Result<()> {
        match self {
            Self::CheckEmpty(_) => Ok(()),
            Self::Check(key, _) | Self::Delete(key, _) => namespace.check_key(key),
            Self::Compose(key, compose) => {
                namespace.check_key(key)?;
                (compose.sources()).try_for_each(|source| namespace.check_key(&source.key))?;
                limits::check_length(compose.length.unwrap_or(0))?;
                namespace.check_attributes(&compose.attributes)
            }
        }
    }
}

impl Compose {
    /// An empty chunk.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a key's bytes, or a [`Source`]'s. The chunk must exist, and hold all of the range.
    pub fn source(mut self, source: impl Into<Source>) -> Self {
        self.parts.push(Part::Source(source.into()));
        self
    }

    /// Adds `length` zeros, which take no room on the drives.
    pub fn zeros(mut self, length: u64) -> Self {
        self.parts.push(Part::Zeros(length));
        self
    }

    /// Cuts the joined parts to `length`, or adds zeros up to it.
    pub fn length(mut self, length: u64) -> Self {
        self.length = Some(length);
        self
    }

    /// Makes the chunk only if `condition` holds of its key.
    pub fn condition(mut self, condition: Condition) -> Self {
        self.condition = condition;
        self
    }

    /// Sets an attribute.
    pub fn attribute(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }

    /// Leaves out one attribute of the first source, if it has that.
    pub fn unset_attribute(mut self, name: impl Into<String>) -> Self {
        self.unset.insert(name.into());
        self
    }

    /// Leaves out all attributes of the first source.
    pub fn clear_attributes(mut self) -> Self {
        self.clears_attributes = true;
        self
    }

    fn sources(&self) -> impl Iterator<Item = &Source> {
        self.parts.iter().filter_map(|part| match part {
            Part::Source(source) => Some(source),
            Part::Zeros(_) => None,
        })
    }
}

impl Source {
    /// All of the chunk that has `key`.
    pub fn new(key: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            offset: 0,
            length: None,
            if_version: None,
        }
    }

    /// Starts at this byte.
    pub fn offset(mut self, offset: u64) -> Self {
        self.offset = offset;
        self
    }

    /// Takes exactly this many bytes, and not all the rest.
    pub fn length(mut self, length: u64) -> Self {
        self.length = Some(length);
        self
    }

    /// Fails the batch unless the chunk is at this version.
    pub fn if_version(mut self, version: Version) -> Self {
        self.if_version = Some(version);
        self
    }
}

impl<K: AsRef<str>> From<K> for Source {
    fn from(key: K) -> Self {
        Self::new(key.as_ref())
    }
}
