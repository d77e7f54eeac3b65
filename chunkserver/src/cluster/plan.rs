//! What an upload and a batch make of the chunks that they name. It does no I/O.

use std::collections::BTreeMap;

use super::catalog::chunks::Stored;
use super::extents::{Extent, Extents, Prefixes};
use crate::api::no_such_key;
use crate::api::{Namespace, Operation, Part, Position};
use crate::meta as rules;
use crate::{Attributes, Batch, Compose, Condition, Error, ErrorKind, PutOptions, Result};

/// A write that would leave more extents waits for the chunk to be rewritten.
const EXTENTS_MAX: usize = 100_000;

/// An upload whose bytes are on the nodes.
pub struct Draft<'a> {
    pub key: &'a str,
    pub position: Position,
    pub options: &'a PutOptions,
    /// Empty if it has no bytes.
    pub extent: Extent,
}

/// What a key is to hold.
pub struct Change {
    pub key: String,
    /// Absent if it is deleted.
    pub content: Option<(Attributes, Extents)>,
}

/// The chunks that a transaction names, as they were before it.
#[derive(Default)]
pub struct Before {
    pub chunks: BTreeMap<String, Stored>,
    /// A key for each prefix that must be empty and is not.
    pub within_prefixes: BTreeMap<String, String>,
}

impl Before {
    /// The upload's change comes first.
    pub fn plan(
        &self,
        draft: Option<&Draft<'_>>,
        batch: &Batch,
        prefixes: &mut Prefixes,
    ) -> Result<Vec<Change>> {
        let mut changes = Vec::from_iter(
            draft
                .map(|draft| self.upload(draft, prefixes))
                .transpose()?,
        );
        let mut gathered = 0;
        for (index, operation) in batch.operations.iter().enumerate() {
            let change = match operation {
                Operation::Check(key, condition) => self.check(key, *condition).map(|_| None),
                Operation::CheckEmpty(prefix) => {
                    self.within_prefixes.get(prefix).map_or(Ok(None), |key| {
                        Err(crate::api::ruled_out(format!(
                            "the prefix {prefix:?} is not empty: it has {key:?}"
                        )))
                    })
                }
                Operation::Delete(key, condition) => self.check(key, *condition).map(|old| {
                    old.map(|_| Change {
                        key: key.clone(),
                        content: None,
                    })
                }),
                Operation::Compose(key, compose) => self
                    .compose(key, compose, &mut gathered, prefixes)
                    .map(Some),
            };
            changes.extend(change.map_err(|error| error.in_operation(Some(index)))?);
        }
        Ok(changes)
    }

    fn check(&self, key: &str, condition: Condition) -> Result<Option<&Stored>> {
        let old = self.chunks.get(key);
        condition
            .check(key, old.map(|old| old.info.version))
            .map(|()| old)
    }

    fn upload(
        &self,
        &Draft {
            key,
            position,
            options,
            extent,
        }: &Draft<'_>,
        prefixes: &mut Prefixes,
    ) -> Result<Change> {
        let old = self.check(key, options.condition)?;
        position.check(key, old.map(|old| old.info.length))?;
        let base = old.filter(|_| position != Position::Replace);
        let (mut attributes, base) = base
            .map(|base| (base.info.attributes.clone(), base.extents.clone()))
            .unwrap_or_default();
        attributes.extend(options.attributes.clone());
        Namespace::of(key).check_attributes(&attributes)?;
        // As in a file, writing no bytes past the end does not move the end.
        let (start, mut extents) = (
            if extent.length > 0 {
                position.offset()
            } else {
                0
            },
            Extents::default(),
        );
        extents.push_range(&base, 0..start, prefixes);
        extents.push(Extent::zeros(start.saturating_sub(base.length())));
        extents.push(extent);
        extents.push_range(&base, start + extent.length..u64::MAX, prefixes);
        if extents.as_slice().len() > EXTENTS_MAX {
            let message = format!(
                "{key:?} lies in {EXTENTS_MAX} extents, the limit; try again once it has been rewritten, or put it whole"
            );
            return Err(Error::new(ErrorKind::Aborted, message));
        }
        Ok(Change {
            key: key.into(),
            content: Some((attributes, extents)),
        })
    }

    fn compose(
        &self,
        key: &str,
        compose: &Compose,
        gathered: &mut usize,
        prefixes: &mut Prefixes,
    ) -> Result<Change> {
        self.check(key, compose.condition)?;
        let (mut extents, mut filled, mut attributes) = (Extents::default(), 0, None);
        for part in &compose.parts {
            filled += match part {
                Part::Zeros(length) => {
                    let length = compose.fitting(filled, *length)?;
                    extents.push(Extent::zeros(length));
                    length
                }
                Part::Source(source) => {
                    let Stored {
                        info,
                        extents: of_source,
                    } = self
                        .chunks
                        .get(&source.key)
                        .ok_or_else(|| no_such_key(&source.key))?;
                    let length =
                        compose.fitting(filled, source.length_in(info.version, info.length)?)?;
                    extents.push_range(of_source, source.offset..source.offset + length, prefixes);
                    attributes.get_or_insert_with(|| info.attributes.clone());
                    length
                }
            };
            rules::check_gathered_extents(*gathered + extents.as_slice().len())?;
        }
        extents.push(Extent::zeros(
            compose.length.map_or(0, |length| length - filled),
        ));
        *gathered += extents.as_slice().len();
        Ok(Change {
            key: key.into(),
            content: Some((compose.attributes_from(key, attributes)?, extents)),
        })
    }
}
