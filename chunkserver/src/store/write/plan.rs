//! Turning an upload and a batch into the entries of one transaction, within one step.
//!
//! Every edit is a commit that lists all extents of its chunk. Nothing here outlasts the step, so
//! a plan that lacks something is dropped, and made again once that has been read or copied.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use chunkserver_ec::crc32c_combine;

use super::assembly::{Assembly, RangeCrcs};
use super::conditions::check_condition;
use super::draft::Draft;
use crate::api::{Namespace, Operation, Part, Position, rules};
use crate::store::chunk::{COALESCED_EXTENTS, Change, Chunk, Entry, Extent, ExtentLimits, extend};
use crate::store::engine::{Blocked, Engine, Growth, KeyRange, Run};
use crate::store::errors::no_such_key;
use crate::store::ids::EntryNumber;
use crate::store::journal::View;
use crate::{Batch, Compose, Condition, Result, Version, limits};

/// Each chunk of a transaction has a region of this length in the run, for the copies that are
/// made for it. The first region holds the upload's own bytes.
const REGION_BYTES: u64 = 2 * limits::CHUNK_BYTES_MAX;

const DISCARDS_MAX: usize = 2;

/// What the earlier plans of a transaction have led to.
#[derive(Default)]
pub struct Findings {
    pub crcs: RangeCrcs,
    /// By region, the versions that its copies are of, and the extents that its chunk had last.
    copied: BTreeMap<u64, (Vec<EntryNumber>, usize)>,
    /// How often copies were dropped, because their source had changed.
    pub discards: usize,
}

impl Findings {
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
    /// The newest entry that the plan relies on, and that readers do not see yet.
    pub unseen: Option<EntryNumber>,
}

pub struct Planner<'a> {
    engine: &'a mut Engine,
    run: &'a mut Run,
    findings: &'a mut Findings,
    plan: Plan,
    sources: BTreeMap<String, Option<Arc<Chunk>>>,
    gathered_extents: usize,
    /// Like the plan's, for the present operation.
    unseen: Option<EntryNumber>,
}

impl<'a> Planner<'a> {
    pub fn new(engine: &'a mut Engine, run: &'a mut Run, findings: &'a mut Findings) -> Self {
        findings.crcs.wanted.clear();
        Self {
            engine,
            run,
            findings,
            plan: Plan::default(),
            sources: BTreeMap::new(),
            gathered_extents: 0,
            unseen: None,
        }
    }

    pub fn plan(
        mut self,
        namespace: Namespace,
        draft: Option<&Draft>,
        batch: &Batch,
    ) -> Result<Plan, Blocked> {
        if let Some(draft) = draft {
            let outcome = self.add_upload(draft);
            self.conclude(outcome, None)?;
        }
        for (index, operation) in batch.operations.iter().enumerate() {
            let outcome = match operation {
                Operation::Check(key, condition) => self.check(key, *condition).map(drop),
                Operation::CheckEmpty(prefix) => self.check_empty(KeyRange { namespace, prefix }),
                Operation::Delete(key, condition) => self.add_delete(key, *condition),
                Operation::Compose(key, compose) => {
                    self.add_compose(key, compose, index as u64 + 2)
                }
            };
            self.conclude(outcome, Some(index))?;
        }
        Ok(self.plan)
    }

    /// A refusal is never based on an entry that may yet be voided.
    fn conclude(
        &mut self,
        outcome: Result<(), Blocked>,
        operation: Option<usize>,
    ) -> Result<(), Blocked> {
        self.plan.unseen = self.plan.unseen.max(self.unseen);
        match (outcome, self.unseen.take()) {
            (Err(Blocked::Refused(_)), Some(number)) => {
                Err(Blocked::Entry(self.engine.durable(number)))
            }
            (Err(Blocked::Refused(error)), None) => Err(error.in_operation(operation).into()),
            (outcome, _) => outcome,
        }
    }

    fn latest(&mut self, key: &str) -> Option<Chunk> {
        let latest = self.engine.latest(key);
        self.unseen = self.unseen.max(latest.unseen);
        latest.chunk
    }

    fn check(&mut self, key: &str, condition: Condition) -> Result<Option<Chunk>, Blocked> {
        let chunk = self.latest(key);
        check_condition(key, chunk.as_ref(), condition)?;
        Ok(chunk)
    }

    fn check_empty(&mut self, range: KeyRange<'_>) -> Result<(), Blocked> {
        let first = self
            .engine
            .chunks_in_range(range, &range.start(None), View::Writers)
            .next();
        let Some(key) = first.map(|(key, _)| key.to_owned()) else {
            // The last keys may have gone with any of the pending entries.
            let journal = self.engine.journal();
            self.unseen = (!journal.is_empty()).then(|| journal.last());
            return Ok(());
        };
        self.latest(&key);
        Err(rules::not_empty(range.prefix, &key).into())
    }

    /// Waits while a key has an entry of a group that readers do not see. A buffered write that
    /// built on that entry would show them part of the group.
    fn check_outside_group(&mut self, key: &str) -> Result<(), Blocked> {
        match self.engine.journal().unseen_group(key) {
            Some(number) => Err(Blocked::Entry(self.engine.durable(number))),
            None => Ok(()),
        }
    }

    /// The newest version of a key, with all its extents.
    fn resolve(&mut self, key: &str) -> Result<Option<Arc<Chunk>>, Blocked> {
        let newest = self
            .engine
            .journal()
            .newest(key)
            .filter(|newest| !newest.is_visible);
        self.unseen = self.unseen.max(newest.map(|newest| newest.entry.number));
        if !self.sources.contains_key(key) {
            self.check_outside_group(key)?;
            let chunk = self.engine.resolve(key, View::Writers);
            self.sources.insert(key.into(), chunk.map(Arc::new));
        }
        Ok(self.sources[key].clone())
    }

    fn add_delete(&mut self, key: &str, condition: Condition) -> Result<(), Blocked> {
        if let Some(old) = self.check(key, condition)? {
            self.engine
                .count_growth(&mut self.plan.growth, Some(&old), None);
            self.plan.entries.push(Entry::new(Change::Delete(old.key)));
        }
        Ok(())
    }

    fn add_commit(&mut self, old: Option<&Chunk>, mut chunk: Chunk, base: Option<EntryNumber>) {
        chunk.modified_micros = self.engine.pool().config().now_micros();
        self.engine
            .count_growth(&mut self.plan.growth, old, Some(&chunk));
        let entry = Entry::new(Change::Commit(chunk));
        self.plan.entries.push(Entry { base, ..entry });
    }

    fn add_upload(&mut self, draft: &Draft) -> Result<(), Blocked> {
        if draft.is_overwrite() {
            return self.add_overwrite(draft);
        } else if draft.is_buffered() {
            self.check_outside_group(&draft.key)?;
        }
        let old = self.latest(&draft.key);
        draft.check(old.as_ref())?;
        let mut chunk = draft.successor(old.as_ref(), draft.length)?;
        let base = old.as_ref().filter(|_| draft.position != Position::Replace);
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
        self.add_commit(old.as_ref(), chunk, base_version);
        Ok(())
    }

    fn add_overwrite(&mut self, draft: &Draft) -> Result<(), Blocked> {
        let old = self.resolve(&draft.key)?;
        draft.check(old.as_deref())?;
        let successor = draft.successor(old.as_deref(), draft.length)?;
        let start = if draft.length > 0 {
            draft.position.offset()
        } else {
            0
        };
        let placed = self
            .run
            .extents
            .partition_point(|extent| extent.at < REGION_BYTES);
        let mut assembly = Assembly {
            chunk: Chunk {
                length: 0,
                ..successor
            },
            uploaded_extents: placed + 2 * self.run.pieces.len(),
            ..Assembly::default()
        };
        let (crcs, base) = (&mut self.findings.crcs, old.clone().unwrap_or_default());
        assembly.overwrite(
            self.engine,
            crcs,
            &base,
            start..start + draft.length,
            draft.crc32c,
        );
        self.add_assembly(old.as_deref(), assembly, 1);
        Ok(())
    }

    fn add_compose(&mut self, key: &str, compose: &Compose, region: u64) -> Result<(), Blocked> {
        let old = self.check(key, compose.condition)?;
        let (mut assembly, mut attributes) = (Assembly::default(), None);
        let k = self.engine.pool().config().k;
        for part in &compose.parts {
            let filled = assembly.chunk.length;

            match part {
                Part::Zeros(length) => assembly.add_zeros(compose.fitting(filled, *length)?, k),
                Part::Source(source) => {
                    let chunk = self
                        .resolve(&source.key)?
                        .ok_or_else(|| no_such_key(&source.key))?;
                    let length = source.length_in(Version(chunk.version.0), chunk.length)?;
                    let range = source.offset..source.offset + compose.fitting(filled, length)?;
                    assembly.add_range(self.engine, &mut self.findings.crcs, &chunk, range);
                    attributes.get_or_insert_with(|| chunk.attributes.clone());
                }
            }
            rules::check_gathered_extents(self.gathered_extents + assembly.chunk.extents.len())?;
        }
        assembly.add_zeros(
            compose
                .length
                .map_or(0, |length| length - assembly.chunk.length),
            k,
        );
        let attributes = compose.attributes_from(key, attributes)?;
        (assembly.chunk.key, assembly.chunk.attributes) = (key.into(), attributes);
        self.add_assembly(old.as_ref(), assembly, region);
        Ok(())
    }

    /// A chunk that is one range of another has no more extents than that, and is never copied.
    fn add_assembly(&mut self, old: Option<&Chunk>, mut assembly: Assembly, region: u64) {
        self.gathered_extents += assembly.chunk.extents.len();
        if assembly.is_spliced() && !assembly.chunk.lost {
            let limits = self.engine.pool().extent_limits();
            self.coalesce(&mut assembly, limits, region * REGION_BYTES);
            assembly.chunk.fragmented = limits.fragmented_window(&assembly.chunk, 0).is_some();
        }
        self.add_commit(old, assembly.chunk, None);
    }

    /// Lays the copies in the region at `start` over a chunk, and asks for more if it needs them.
    fn coalesce(&mut self, assembly: &mut Assembly, limits: ExtentLimits, start: u64) {
        let (chunk, region) = (&mut assembly.chunk, start..start + REGION_BYTES);
        let (versions, last_count) = self.findings.copied.entry(start).or_default();
        if *versions != assembly.versions {
            self.findings.discards += usize::from(!versions.is_empty() && *last_count < usize::MAX);
            self.run
                .extents
                .retain(|extent| !region.contains(&extent.at));
            (*versions, *last_count) = (assembly.versions.clone(), usize::MAX);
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
            extend(&mut chunk.extents, copy, self.engine.pool().config().k);
        }
        let count = chunk.extents.len();
        let excess =
            (count + assembly.uploaded_extents).saturating_sub(limits.after_edit(chunk.length));
        // A chunk that others keep changing is left to them, as long as its entry is sure to fit.
        let is_contested = self.findings.discards >= DISCARDS_MAX && count < limits.extents_max;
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
