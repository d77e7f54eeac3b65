//! The planner: it judges a write's conditions, and says what each key is to hold.

use super::changes::{Change, ChangeSet, Content, NewChunk, Piece};
use super::snapshot::{Draft, Record, Snapshot, Write};
use crate::api::{Namespace, Operation, Part, Position, no_such_key, ruled_out};
use crate::{Compose, Condition, Result};

impl<C: Record> Snapshot<C> {
    /// An error names the operation that has caused it.
    pub fn plan<'a>(&'a self, write: Write<'a>) -> Result<ChangeSet<'a, C>> {
        let mut changes = Vec::new();
        if let Some(draft) = write.draft {
            let old = self.chunks.get(draft.key);
            changes.push(Change {
                key: draft.key,
                operation: None,
                old,
                new: Some(draft.plan(old)?),
            });
        }
        for (index, operation) in write.batch.operations.iter().enumerate() {
            let change = self.plan_operation(index, operation);
            changes.extend(change.map_err(|error| error.in_operation(Some(index)))?);
        }
        Ok(changes)
    }

    fn plan_operation<'a>(
        &'a self,
        index: usize,
        operation: &'a Operation,
    ) -> Result<Option<Change<'a, C>>> {
        let (key, old, new) = match operation {
            Operation::Check(key, condition) => return self.check(key, *condition).map(|_| None),
            Operation::CheckEmpty(prefix) => return self.check_empty(prefix).map(|()| None),
            Operation::Delete(key, condition) => (key, self.check(key, *condition)?, None),
            Operation::Compose(key, compose) => {
                let old = self.check(key, compose.condition)?;
                (key, old, Some(self.compose(key, compose)?))
            }
        };
        Ok((old.is_some() || new.is_some()).then_some(Change {
            key,
            operation: Some(index),
            old,
            new,
        }))
    }

    fn check(&self, key: &str, condition: Condition) -> Result<Option<&C>> {
        let old = self.chunks.get(key);
        condition.check(key, old.map(C::version))?;
        Ok(old)
    }

    fn check_empty(&self, prefix: &str) -> Result<()> {
        match self.first_keys.get(prefix) {
            Some(key) => Err(ruled_out(format!(
                "the prefix {prefix:?} is not empty: it has {key:?}"
            ))),
            None => Ok(()),
        }
    }

    fn compose(&self, key: &str, compose: &Compose) -> Result<NewChunk<'_, C>> {
        let mut pieces = Vec::new();
        let mut filled = 0;
        let mut first_source = None;
        for part in &compose.parts {
            match part {
                Part::Zeros(length) => {
                    let length = compose.fitting(filled, *length)?;
                    pieces.push(Piece::Zeros(length));
                    filled += length;
                }
                Part::Source(source) => {
                    let chunk =
                        (self.chunks.get(&source.key)).ok_or_else(|| no_such_key(&source.key))?;
                    let length = source.length_in(chunk.version(), chunk.length())?;
                    let length = compose.fitting(filled, length)?;
                    pieces.push(Piece::Range(chunk, source.offset..source.offset + length));
                    filled += length;
                    first_source.get_or_insert(chunk);
                }
            }
        }
        let length = compose.length.unwrap_or(filled);
        pieces.push(Piece::Zeros(length - filled));
        let inherited = first_source.map(|chunk| chunk.attributes().clone());
        Ok(NewChunk {
            length,
            attributes: compose.attributes_from(key, inherited)?,
            content: Content::Joined(pieces),
        })
    }
}

impl Draft<'_> {
    /// What the upload makes of its key, whose chunk is `old`.
    pub fn plan<'a, C: Record>(&self, old: Option<&'a C>) -> Result<NewChunk<'a, C>> {
        self.options
            .condition
            .check(self.key, old.map(C::version))?;
        self.position.check(self.key, old.map(C::length))?;
        let base = old.filter(|_| self.position != Position::Replace);
        let mut attributes = base.map(C::attributes).cloned().unwrap_or_default();
        attributes.extend(self.options.attributes.clone());
        Namespace::of(self.key).check_attributes(&attributes)?;
        // As in a file, writing no bytes past the end does not move the end.
        let start = if self.length > 0 {
            self.position.offset()
        } else {
            0
        };
        let range = start..start + self.length;
        Ok(NewChunk {
            length: range.end.max(base.map_or(0, C::length)),
            attributes,
            content: Content::Uploaded { base, range },
        })
    }
}
