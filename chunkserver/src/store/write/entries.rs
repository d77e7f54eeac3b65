//! Turning the changes that the planner makes into the entries of one transaction, within one step.
//!
//! Every edit is a commit that lists all extents of its chunk. Nothing here outlasts the step, so
//! a plan that lacks something is dropped, and made again once that has been read or copied.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use chunkserver_ec::crc32c_combine;

use super::assembly::{Assembly, RangeCrcs};
use super::draft::Draft;
use crate::meta::{self, Content, NewChunk, Piece, Scope, Snapshot, Write};
use crate::store::chunk::{COALESCED_EXTENTS, Change, Chunk, Entry, Extent, ExtentLimits, extend};
use crate::store::engine::{Blocked, Engine, Growth, WriteRun};
use crate::store::ids::EntryNumber;
use crate::store::index::Fetched;
use crate::store::journal::View;
use crate::{Error, Result, limits};

/// Each chunk of a transaction has a region of this length in the run, for the copies that are
/// made for it. The first region holds the upload's own bytes.
const REGION_BYTES: u64 = 2 * limits::CHUNK_BYTES_MAX;

const DISCARDS_MAX: usize = 2;

/// The CRCs that were read, and the copies that were made, for earlier plans of a transaction.
#[derive(Default)]
pub struct Groundwork {
    pub crcs: RangeCrcs,
    /// By region, the versions that its copies are of, and the extents that its chunk had last.
    copied: BTreeMap<u64, (Vec<EntryNumber>, usize)>,
    /// How often copies were dropped, because their source had changed.
    pub discards: usize,
}

impl Groundwork {
    /// A plan may be dropped before its copies are made, so they are noted only when they begin.
    pub fn note_copying(&mut self, runs: &[Crowded]) {
        for run in runs {
            self.copied.entry(run.at - run.range.start).or_default().1 = run.extents;
        }
    }
}

/// A run of short extents that has to be written again as one.
pub struct Crowded {
    /// Has the extents of `range`, and no others.
    pub chunk: Chunk,
    pub range: Range<u64>,
    /// Where in the run the copy belongs.
    pub at: u64,
    /// How many extents the whole chunk has.
    extents: usize,
}

#[derive(Default)]
pub struct Plan {
    pub entries: Vec<Entry>,
    pub growth: Growth,
    pub crowded: Vec<Crowded>,
    /// If there are no entries: the newest that the plan relies on, and that readers do not see yet.
    pub unseen: Option<EntryNumber>,
}

/// Makes the entries of a [`Plan`].
struct Builder<'a> {
    engine: &'a mut Engine,
    run: &'a mut WriteRun,
    groundwork: &'a mut Groundwork,
    plan: Plan,
    sources: BTreeMap<String, Arc<Chunk>>,
    gathered_extents: usize,
}

/// Plans an upload and a batch from the newest state of their keys, which must be pinned.
pub fn plan(
    engine: &mut Engine,
    run: &mut WriteRun,
    groundwork: &mut Groundwork,
    write: Write<'_>,
    draft: Option<&Draft>,
    fetched: &Fetched,
) -> Result<Plan, Blocked> {
    let scope = write.scope();
    let mut snapshot = Snapshot::read(&scope, |key| engine.latest(key).chunk, |_| None);
    for (&prefix, range) in &scope.empty_ranges {
        let first = engine.first_key(range, fetched)?;
        snapshot
            .first_keys
            .extend(first.map(|key| (prefix.into(), key)));
    }
    let changes =
        (snapshot.plan(write)).map_err(|error| refuse(engine, &snapshot, write, error))?;
    groundwork.crcs.wanted.clear();
    let mut builder = Builder {
        plan: Plan {
            unseen: changes
                .is_empty()
                .then(|| unseen(engine, &snapshot, &scope))
                .flatten(),
            ..Plan::default()
        },
        engine,
        run,
        groundwork,
        sources: BTreeMap::new(),
        gathered_extents: 0,
    };
    for change in changes {
        let operation = change.operation;
        builder
            .add(change, draft)
            .map_err(|blocked| match blocked {
                Blocked::Refused(error) => refuse(
                    builder.engine,
                    &snapshot,
                    write,
                    error.in_operation(operation),
                ),
                blocked => blocked,
            })?;
    }
    Ok(builder.plan)
}

/// A refusal is never based on an entry that may yet be voided.
fn refuse(
    engine: &mut Engine,
    snapshot: &Snapshot<Chunk>,
    write: Write<'_>,
    error: Error,
) -> Blocked {
    match unseen(engine, snapshot, &write.scope_of(error.operation())) {
        Some(number) => Blocked::Entry(engine.durable(number)),
        None => error.into(),
    }
}

/// The newest entry that the state of a scope relies on, and that readers do not see yet.
fn unseen(engine: &Engine, snapshot: &Snapshot<Chunk>, scope: &Scope<'_>) -> Option<EntryNumber> {
    let of_keys = scope.keys.keys().map(|key| engine.unseen(key));
    let of_ranges =
        scope
            .empty_ranges
            .keys()
            .map(|&prefix| match snapshot.first_keys.get(prefix) {
                Some(key) => engine.unseen(key),
                // The last keys may have gone with any of the pending entries.
                None => (!engine.journal().is_empty()).then(|| engine.journal().last()),
            });
    of_keys.chain(of_ranges).max().flatten()
}

impl Builder<'_> {
    fn add(
        &mut self,
        change: meta::Change<'_, Chunk>,
        draft: Option<&Draft>,
    ) -> Result<(), Blocked> {
        let meta::Change {
            key,
            operation,
            old,
            new,
        } = change;
        let Some(new) = new else {
            self.engine.count_growth(&mut self.plan.growth, old, None);
            self.plan
                .entries
                .push(Entry::new(Change::Delete(key.into())));
            return Ok(());
        };
        let draft = || draft.expect("only an upload has bytes");
        match &new.content {
            Content::Uploaded { base, range } if draft().is_overwrite() => {
                self.add_overwrite(draft(), *base, range.clone(), new)
            }
            Content::Uploaded { base, .. } => self.add_upload(draft(), old, *base, new),
            Content::Joined(pieces) => {
                let mut assembly = self.join(pieces)?;
                assembly.chunk.key = key.into();
                assembly.chunk.attributes = new.attributes;
                self.add_assembly(old, assembly, operation.unwrap_or(0) as u64 + 2);
                Ok(())
            }
        }
    }

    /// Waits while a key has an entry of a group that readers do not see. A buffered write that
    /// built on that entry would show them part of the group.
    fn check_outside_group(&mut self, key: &str) -> Result<(), Blocked> {
        match self.engine.journal().unseen_group(key) {
            Some(number) => Err(Blocked::Entry(self.engine.durable(number))),
            None => Ok(()),
        }
    }

    /// A chunk of the snapshot, with all its extents.
    fn resolve(&mut self, Chunk { key, .. }: &Chunk) -> Result<Arc<Chunk>, Blocked> {
        if !self.sources.contains_key(key) {
            self.check_outside_group(key)?;
            let chunk = self.engine.resolve(key, View::Writers);
            let chunk = chunk.expect("the snapshot is of this step");
            self.sources.insert(key.into(), Arc::new(chunk));
        }
        Ok(self.sources[key].clone())
    }

    fn add_commit(&mut self, old: Option<&Chunk>, mut chunk: Chunk, base: Option<EntryNumber>) {
        chunk.modified_micros = self.engine.config().now_micros();
        self.engine
            .count_growth(&mut self.plan.growth, old, Some(&chunk));
        let entry = Entry::new(Change::Commit(chunk));
        self.plan.entries.push(Entry { base, ..entry });
    }

    /// A put, or an append to `base`.
    fn add_upload(
        &mut self,
        draft: &Draft,
        old: Option<&Chunk>,
        base: Option<&Chunk>,
        new: NewChunk<'_, Chunk>,
    ) -> Result<(), Blocked> {
        if draft.is_buffered() {
            self.check_outside_group(&draft.key)?;
        }
        let mut chunk = draft.successor(new);
        let base_version = base.map(|base| base.version);
        if draft.coalesced_from != base_version {
            let own = draft.position.offset()..u64::MAX;
            self.run.extents = (self.run.extents.iter())
                .filter_map(|extent| extent.clip(&own))
                .collect();
        }
        chunk.crc32c = crc32c_combine(
            base.map_or(0, |base| base.crc32c),
            draft.crc32c,
            draft.length,
        );
        self.add_commit(old, chunk, base_version);
        Ok(())
    }

    fn add_overwrite(
        &mut self,
        draft: &Draft,
        old: Option<&Chunk>,
        range: Range<u64>,
        new: NewChunk<'_, Chunk>,
    ) -> Result<(), Blocked> {
        self.check_outside_group(&draft.key)?;
        let old = old.map(|old| self.resolve(old)).transpose()?;
        let placed = self
            .run
            .extents
            .partition_point(|extent| extent.at < REGION_BYTES);
        let mut assembly = Assembly {
            chunk: Chunk {
                length: 0,
                ..draft.successor(new)
            },
            uploaded_extents: placed + 2 * self.run.pieces.len(),
            ..Assembly::default()
        };
        let base = old.clone().unwrap_or_default();
        assembly.overwrite(
            self.engine,
            &mut self.groundwork.crcs,
            &base,
            range,
            draft.crc32c,
        );
        self.add_assembly(old.as_deref(), assembly, 1);
        Ok(())
    }

    fn join(&mut self, pieces: &[Piece<'_, Chunk>]) -> Result<Assembly, Blocked> {
        let mut assembly = Assembly::default();
        for piece in pieces {
            match piece {
                Piece::Zeros(length) => assembly.add_zeros(*length, self.engine.config().first_k),
                Piece::Range(source, range) => {
                    let source = self.resolve(source)?;
                    assembly.add_range(
                        self.engine,
                        &mut self.groundwork.crcs,
                        &source,
                        range.clone(),
                    );
                }
            }
            meta::check_gathered_extents(self.gathered_extents + assembly.chunk.extents.len())?;
        }
        Ok(assembly)
    }

    /// A chunk that is one range of another has no more extents than that, and is never copied.
    fn add_assembly(&mut self, old: Option<&Chunk>, mut assembly: Assembly, region: u64) {
        self.gathered_extents += assembly.chunk.extents.len();
        if assembly.is_spliced() && !assembly.chunk.lost {
            let limits = self.engine.capacity().extent_limits();
            self.coalesce(&mut assembly, limits, region * REGION_BYTES);
            assembly.chunk.fragmented = limits.fragmented_window(&assembly.chunk, 0).is_some();
        }
        self.add_commit(old, assembly.chunk, None);
    }

    /// Lays the copies in the region at `start` over a chunk, and asks for more if it needs them.
    fn coalesce(&mut self, assembly: &mut Assembly, limits: ExtentLimits, start: u64) {
        let chunk = &mut assembly.chunk;
        let region = start..start + REGION_BYTES;
        let (versions, last_count) = self.groundwork.copied.entry(start).or_default();
        if *versions != assembly.versions {
            self.groundwork.discards +=
                usize::from(!versions.is_empty() && *last_count < usize::MAX);
            self.run
                .extents
                .retain(|extent| !region.contains(&extent.at));
            *versions = assembly.versions.clone();
            *last_count = usize::MAX;
        }
        for copy in self
            .run
            .extents
            .iter()
            .filter(|extent| region.contains(&extent.at))
        {
            let copy = Extent {
                at: copy.at - start,
                ..*copy
            };
            extend(&mut chunk.extents, copy, self.engine.config().first_k);
        }
        let count = chunk.extents.len();
        let excess =
            (count + assembly.uploaded_extents).saturating_sub(limits.after_edit(chunk.length));
        // A chunk that others keep changing is left to them, as long as its entry is sure to fit.
        let is_contested = self.groundwork.discards >= DISCARDS_MAX && count < limits.extents_max;
        // Copies that have made the list no shorter would not do so a second time.
        if excess == 0 || is_contested || count >= *last_count {
            return;
        }
        let runs = ExtentLimits::cheapest_runs(&chunk.extents).into_iter();
        let room = Crowded::AT_ONCE_MAX - self.plan.crowded.len();
        for range in runs.take(excess.div_ceil(COALESCED_EXTENTS - 1).min(room)) {
            self.plan.crowded.push(Crowded {
                extents: count,
                chunk: Chunk {
                    extents: chunk.extents_in(range.clone()).collect(),
                    ..chunk.without_extents()
                },
                at: start + range.start,
                range,
            });
        }
    }
}

impl Crowded {
    /// One plan starts to read this many.
    const AT_ONCE_MAX: usize = 16;
}
