//! Deciding which of the entries that follow the checkpoint took effect, and applying them.

use std::collections::BTreeMap;

use super::load::Head;
use super::scan::ScannedLog;
use crate::store::chunk::{Entry, Extent};
use crate::store::engine::Engine;
use crate::store::ids::{EntryNumber, SegmentId, SegmentOffset};
use crate::store::journal::LostRanges;
use crate::{ErrorKind, Result};

/// What to do about entries that are lost, or may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    Refuse,
    AcceptLoss,
}

/// Where recovery has left the log.
#[derive(Default)]
pub struct Recovered {
    /// The last entry that the checkpoint has.
    pub checkpointed: EntryNumber,
    /// The last entry that took effect or is lost.
    pub watermark: EntryNumber,
    pub lost: LostRanges,
    /// How many acknowledged entries are gone. There are none unless loss was accepted.
    pub lost_entries: u64,
    /// The last writes could not be read, and may have been acknowledged.
    pub is_undecided: bool,
    /// How many more chunks an index that was built again has than the lost one, if that is known.
    pub revived_chunks: u64,
}

/// An entry, and the end of its stripe.
type Located = (Entry, SegmentOffset);

struct Replay<'a> {
    engine: &'a mut Engine,
    logs: &'a BTreeMap<SegmentId, ScannedLog>,
    outcome: Recovered,
}

pub fn replay(
    engine: &mut Engine,
    head: Head,
    mut logs: BTreeMap<SegmentId, ScannedLog>,
    may_hide_segment: bool,
    strictness: Strictness,
) -> Result<Recovered> {
    let is_undecided = may_hide_segment || logs.values().any(|log| log.is_undecided);
    if is_undecided && strictness == Strictness::Refuse {
        let what = "damage or absent drives leave it open which of the last writes were \
                    acknowledged; nothing was changed. Bring the drives back and try again, or see \
                    recover --accept-loss";
        return Err(engine.drives().unavailable(what));
    }
    let mut entries = BTreeMap::new();
    for (id, log) in &mut logs {
        entries.extend(
            log.entries
                .drain(..)
                .map(|(entry, end)| (entry.number, (entry, id.at(end)))),
        );
    }
    let outcome = Recovered {
        checkpointed: EntryNumber(head.summary.number),
        watermark: EntryNumber(head.summary.number),
        lost: head.lost,
        is_undecided,
        ..Recovered::default()
    };
    let mut replay = Replay {
        engine,
        logs: &logs,
        outcome,
    };
    replay.apply_all(entries);
    let lost_entries = replay.outcome.lost_entries;
    if lost_entries > 0 && strictness == Strictness::Refuse {
        let message = format!(
            "{lost_entries} acknowledged commits or deletes cannot be read; nothing was \
             changed. If no absent drive can be brought back, see recover --accept-loss"
        );
        return Err((replay.engine.drives()).error(ErrorKind::DataLoss, &message));
    }
    logs.iter().for_each(|(&id, log)| replay.adopt(id, log));
    Ok(replay.outcome)
}

impl Replay<'_> {
    /// Applies the gapless run of whole transactions, and whatever is left of the entries that a
    /// header shows to have been durable.
    fn apply_all(&mut self, mut entries: BTreeMap<EntryNumber, Located>) {
        let durable = self
            .logs
            .values()
            .map(|log| log.watermark)
            .max()
            .unwrap_or_default();
        let mut number = self.outcome.watermark;
        let mut transaction = Vec::new();
        loop {
            number = number.next();
            if let Some(last) = self.outcome.lost.until(number) {
                number = last;
                continue;
            }
            let was_durable = number <= durable;
            match entries
                .remove(&number)
                .filter(|(entry, _)| was_durable || self.is_whole(entry))
            {
                Some(located) => {
                    let is_complete = !located.0.group_continues;
                    transaction.push(located);
                    if is_complete {
                        transaction
                            .drain(..)
                            .for_each(|located| self.apply(&located));
                        self.outcome.watermark = number;
                    }
                }
                None if was_durable => {
                    let found = entries.range(number..).next().map(|(&next, _)| next);
                    let next = found.map_or(durable.next(), |found| found.min(durable.next()));
                    let last = EntryNumber(next.0 - 1);
                    self.outcome.lost.add(number, last);
                    self.outcome.lost_entries += next.0 - number.0;
                    self.outcome.watermark = last;
                    number = last;
                    transaction.clear();
                }
                None => break,
            }
        }
        let discarded = transaction.len() + entries.range(number..).count();
        if discarded > 0 {
            tracing::warn!(discarded, "commits that a crash cut off are left out");
            self.engine.count("recovery_discarded_entries");
        }
    }

    /// Whether an extent's stripes are on the drives.
    fn holds(&self, extent: &Extent) -> bool {
        let Some(segment) = self.engine.segments().get(extent.segment) else {
            return false;
        };
        let range = extent.zone_range(self.engine.config().first_k);
        match self.logs.get(&extent.segment) {
            Some(log) => {
                range.end <= log.end
                    && log
                        .broken
                        .iter()
                        .all(|broken| broken.end <= range.start || range.end <= broken.start)
            }
            None => range.end <= segment.length(),
        }
    }

    /// Whether an entry has its base and all its bytes.
    fn is_whole(&self, entry: &Entry) -> bool {
        let present = || {
            self.engine
                .index()
                .get(entry.key())
                .map(|chunk| chunk.version)
        };
        entry.base.is_none_or(|base| present() == Some(base))
            && entry.stored_extents().all(|extent| self.holds(extent))
    }

    fn apply(&mut self, (entry, stripe_end): &Located) {
        let is_whole = self.is_whole(entry);
        let k = self.engine.config().first_k;
        for end in entry
            .stored_extents()
            .map(|extent| extent.zone_end(k))
            .chain([*stripe_end])
        {
            self.engine.extend_segment(end.segment, end.offset);
        }
        self.engine.replay(entry, stripe_end.segment);
        if let Some(chunk) = entry.chunk().filter(|_| !is_whole) {
            self.engine.set_lost(chunk, true);
            entry
                .stored_extents()
                .for_each(|extent| self.engine.note_suspect(extent.segment));
        }
    }

    /// Records how much of the stripes that took effect each member holds.
    fn adopt(&mut self, id: SegmentId, log: &ScannedLog) {
        // Only an entry that is known to have been durable is replayed over a broken stripe.
        if !self.engine.segments().holes().suspects().contains(&id) {
            return self.engine.adopt_scan(id, &log.valid_beside_broken);
        }
        self.engine.adopt_scan(id, &log.valid);
        for broken in &log.broken {
            self.engine.note_hole(id, broken.clone());
        }
    }
}
