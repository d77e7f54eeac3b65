//! The runs: sorted entries on the drives, which never change. A newer run overrides an older one.

use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::device::BLOCK_BYTES;
use crate::format::{PartRecord, RunRecord, RunsRecord};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::ids::SegmentId;
use crate::store::segments::Layout;

/// The blocks of a run that lie in one segment.
pub struct Part {
    pub record: PartRecord,
    pub home: Home,
}

/// Only the tools for a stopped pool have parts outside the segment table.
pub enum Home {
    Table,
    /// A file. The part's number is no segment's.
    Scratch(File),
    /// A segment that has left the table, and whose zones have not been used since.
    Detached(Arc<Layout>),
}

impl Part {
    pub fn is_scratch(&self) -> bool {
        matches!(self.home, Home::Scratch(_))
    }

    pub fn segment(&self) -> SegmentId {
        SegmentId(self.record.segment)
    }

    pub fn bytes(&self) -> u64 {
        self.record.top.end()
    }
}

#[derive(Clone, Default)]
pub struct Run {
    pub parts: Vec<Arc<Part>>,
    /// Its entries before this address do not count: a merge has taken them.
    pub start: Vec<u8>,
    /// If this is not 0, the run is what a merge has made so far of this many runs after it.
    pub inputs: usize,
}

impl Run {
    pub fn new(parts: Vec<Arc<Part>>) -> Self {
        Self {
            parts,
            ..Self::default()
        }
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes()).sum()
    }

    /// The parts that have entries from an address on.
    pub fn parts_from(&self, address: &[u8]) -> &[Arc<Part>] {
        let is_before = |part: &Arc<Part>| *part.record.last_address < *address;
        &self.parts[self.parts.partition_point(is_before)..]
    }
}

/// The runs at one moment, oldest first.
#[derive(Default)]
pub struct Runs {
    runs: Vec<Run>,
    /// They hold the tables that are numbered below this.
    pub tables: u64,
    pub bytes: u64,
    pub entries: u64,
    /// How many of the entries list a key in [`Slot::ALL`](crate::format::Slot::ALL).
    pub keys: u64,
    pub memory_bytes: u64,
}

impl Deref for Runs {
    type Target = [Run];

    fn deref(&self) -> &[Run] {
        &self.runs
    }
}

impl Runs {
    fn new(tables: u64, runs: Vec<Run>) -> Self {
        let sum = |of: fn(&Part) -> u64| {
            let parts = runs.iter().flat_map(|run| &run.parts);
            parts.fold(0, |sum: u64, part| sum.saturating_add(of(part)))
        };
        Self {
            tables,
            bytes: sum(Part::bytes),
            entries: sum(|part| part.record.entries),
            keys: sum(|part| part.record.keys),
            memory_bytes: sum(|part| (size_of::<Part>() + part.record.last_address.len()) as u64),
            runs,
        }
    }

    /// How many there will be once the merges under way have ended.
    pub fn count_once_merged(&self) -> usize {
        let inputs = self.runs.iter().map(|run| run.inputs);
        self.runs.len().saturating_sub(inputs.sum())
    }

    pub fn parts(&self) -> impl Iterator<Item = &Arc<Part>> {
        self.runs.iter().flat_map(|run| &run.parts)
    }

    /// With one more table, which these parts hold.
    pub fn with_table(&self, parts: Vec<Arc<Part>>) -> Self {
        let mut runs = self.runs.clone();
        runs.extend((!parts.is_empty()).then(|| Run::new(parts)));
        Self::new(self.tables + 1, runs)
    }

    /// After a slice of the merge of `inputs`, which has made `parts`. The next slice begins at the
    /// address `next`, unless the merge is done.
    pub fn with_slice(
        &self,
        inputs: Range<usize>,
        parts: Vec<Arc<Part>>,
        next: Option<Vec<u8>>,
    ) -> Self {
        let mut runs = self.runs[..inputs.start].to_vec();
        let mut output = runs.pop_if(|run| run.inputs > 0).unwrap_or_default();
        output.parts.extend(parts);
        output.inputs = next.as_ref().map_or(0, |_| inputs.len());
        runs.extend((!output.parts.is_empty()).then_some(output));
        if let Some(next) = next {
            runs.extend(self.runs[inputs.clone()].iter().map(|input| Run {
                parts: input.parts_from(&next).into(),
                start: next.clone(),
                inputs: 0,
            }));
        }
        runs.extend_from_slice(&self.runs[inputs.end..]);
        Self::new(self.tables, runs)
    }

    /// With other parts in the place of the one that lies in `segment`.
    pub fn with_rewritten(&self, segment: SegmentId, parts: Vec<Arc<Part>>) -> Self {
        let mut runs = self.runs.clone();
        for run in &mut runs {
            if let Some(at) = run.parts.iter().position(|old| old.segment() == segment) {
                run.parts.splice(at..=at, parts.iter().cloned());
            }
        }
        Self::new(self.tables, runs)
    }

    /// The same runs, with the layouts of their segments.
    pub fn detached(&self, layout_of: impl Fn(SegmentId) -> Option<Arc<Layout>>) -> Self {
        let mut runs = self.runs.clone();
        for part in runs.iter_mut().flat_map(|run| &mut run.parts) {
            *part = Arc::new(Part {
                record: part.record.clone(),
                home: layout_of(part.segment()).map_or(Home::Table, Home::Detached),
            });
        }
        Self::new(self.tables, runs)
    }

    pub(super) fn to_record(&self) -> RunsRecord {
        assert!(
            self.parts().all(|part| matches!(part.home, Home::Table)),
            "a checkpoint names a part outside the segment table"
        );
        let record = |run: &Run| RunRecord {
            parts: run.parts.iter().map(|part| part.record.clone()).collect(),
            start: run.start.clone(),
            inputs: run.inputs as u32,
        };
        RunsRecord {
            tables: self.tables,
            runs: self.runs.iter().map(record).collect(),
        }
    }

    /// `None` if the record is not safe to compute with.
    pub(super) fn from_record(record: RunsRecord) -> Option<Self> {
        let part = |record: PartRecord| {
            let shard_bytes = record.shard_bytes as usize;
            let is_sane = (BLOCK_BYTES..=SHARD_BYTES_MAX).contains(&shard_bytes)
                && shard_bytes.is_multiple_of(BLOCK_BYTES)
                && (1..1 << 48).contains(&record.top.end());
            let home = Home::Table;
            is_sane.then(|| Arc::new(Part { record, home }))
        };
        let count = record.runs.len();
        let runs = record.runs.into_iter().enumerate().map(|(at, run)| {
            Some(Run {
                parts: run.parts.into_iter().map(part).collect::<Option<_>>()?,
                start: run.start,
                inputs: Some(run.inputs as usize).filter(|inputs| at + inputs < count)?,
            })
        });
        Some(Self::new(record.tables, runs.collect::<Option<_>>()?))
    }
}
