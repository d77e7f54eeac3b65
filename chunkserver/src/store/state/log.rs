//! Entries that have a number and are not yet durable.
//!
//! They become durable strictly in order. Readers see one earlier only if it was acknowledged as
//! buffered; conditions see them all.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::State;
use super::catalog::committed;
use crate::format::{Chunk, Entry};
use crate::{Error, ErrorKind, ListOptions, Result};

/// How many ranges of lost numbers are remembered. Each epoch adds one.
const LOST_RANGES_MAX: usize = 4096;

/// Resolves when an entry is durable, or will not be soon.
pub(in crate::store) type Durable = oneshot::Receiver<Result<()>>;

#[derive(Default)]
pub(in crate::store) struct LogState {
    /// The last number given out.
    pub last: u64,
    /// Every entry up to here is durable or void.
    pub watermark: u64,
    /// Someone waits for the entries up to here.
    pub(super) wanted: u64,
    pub(super) pending: BTreeMap<u64, Pending>,
    by_key: BTreeMap<String, Vec<u64>>,
    /// The first and last of each range of numbers that never took effect.
    pub lost: BTreeMap<u64, u64>,
    /// A buffered write of this epoch was voided.
    pub has_lost_buffered: bool,
    /// The capacity set aside for pending entries and unfinished uploads.
    pub reserved_bytes: u64,
    /// The encoded size of the pending entries, at most.
    pub entry_bytes: u64,
}

pub(super) struct Pending {
    pub entry: Entry,
    /// The segment and offset of the stripe that holds it.
    pub stripe: (u64, u64),
    /// How far each segment must be durable for it. Empty until its stripe is sealed.
    pub needs: Vec<(u64, u64)>,
    pub buffered: bool,
    pub reserved_bytes: u64,
    pub entry_bytes: u64,
    pub waiters: Vec<oneshot::Sender<Result<()>>>,
    pub dispatched: Arc<OnceLock<Instant>>,
}

impl LogState {
    pub(in crate::store) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(in crate::store) fn has_pending_up_to(&self, number: u64) -> bool {
        self.pending.range(..=number).next().is_some()
    }

    /// The entry in the middle of those pending.
    pub(in crate::store) fn middle(&self) -> u64 {
        self.pending
            .first_key_value()
            .map_or(self.last, |(&first, _)| first.midpoint(self.last))
    }

    pub(super) fn push(&mut self, pending: Pending) {
        self.last = pending.entry.number;
        self.reserved_bytes += pending.reserved_bytes;
        self.entry_bytes += pending.entry_bytes;
        self.by_key
            .entry(pending.entry.key().into())
            .or_default()
            .push(self.last);
        self.pending.insert(self.last, pending);
    }

    fn remove(&mut self, number: u64) -> Pending {
        let pending = self.pending.remove(&number).expect("a pending entry");
        self.reserved_bytes -= pending.reserved_bytes;
        self.entry_bytes -= pending.entry_bytes;
        let numbers = self
            .by_key
            .get_mut(pending.entry.key())
            .expect("listed by its key");
        numbers.remove(numbers.partition_point(|&other| other < number));
        if numbers.is_empty() {
            self.by_key.remove(pending.entry.key());
        }
        pending
    }

    pub(in crate::store) fn mark_lost(&mut self, first: u64, last: u64) {
        self.lost.split_off(&first);
        self.lost.insert(first, last);
        if self.lost.len() > LOST_RANGES_MAX
            && let (Some(_), Some((_, last))) = (self.lost.pop_first(), self.lost.pop_first())
        {
            // Of tokens this old nothing is known, and "lost" is the safe answer.
            self.lost.insert(0, last);
        }
    }

    /// Marks a range that later ones may follow.
    pub(in crate::store) fn mark_lost_within(&mut self, first: u64, last: u64) {
        let mut later = self.lost.split_off(&(last + 1));
        self.mark_lost(first, last);
        self.lost.append(&mut later);
    }

    /// The end of the lost range that holds `number`.
    pub(in crate::store) fn lost_until(&self, number: u64) -> Option<u64> {
        self.lost
            .range(..=number)
            .next_back()
            .map(|(_, &last)| last)
            .filter(|&last| last >= number)
    }

    /// When the drives started on an entry's stripe.
    pub(in crate::store) fn dispatch_time(&self, number: u64) -> Option<Arc<OnceLock<Instant>>> {
        self.pending
            .get(&number)
            .map(|pending| pending.dispatched.clone())
    }

    /// The pending entries of a key that readers see.
    fn visible(&self, key: &str) -> &[u64] {
        let numbers = self.by_key.get(key).map_or(&[][..], Vec::as_slice);
        &numbers[..numbers
            .iter()
            .rposition(|number| self.pending[number].buffered)
            .map_or(0, |last| last + 1)]
    }
}

/// An entry that has its number may yet be replayed, whatever the cause of the error.
fn in_doubt(error: &Error) -> Error {
    Error::new(ErrorKind::Unavailable, error.to_string())
}

/// A key's newest state, durable or not.
pub(in crate::store) struct Latest {
    /// Its extents are not to be relied on.
    pub chunk: Option<Chunk>,
    /// The entry that made it so, if readers do not see that yet.
    pub unseen: Option<u64>,
    /// How many entries of the key are pending.
    pub pending: usize,
}

impl State {
    pub(in crate::store) fn latest(&self, key: &str) -> Latest {
        match self
            .log
            .by_key
            .get(key)
            .and_then(|numbers| Some((numbers.len(), numbers.last()?)))
        {
            None => Latest {
                chunk: self.catalog.index.get(key),
                unseen: None,
                pending: 0,
            },
            Some((count, &number)) => {
                let pending = &self.log.pending[&number];
                Latest {
                    chunk: pending.entry.chunk().cloned(),
                    unseen: (!pending.buffered).then_some(number),
                    pending: count,
                }
            }
        }
    }

    /// The chunk as readers see it. Its extents are not to be relied on.
    pub(in crate::store) fn stat(&self, key: &str) -> Option<Chunk> {
        match self.log.visible(key).last() {
            Some(number) => self.log.pending[number].entry.chunk().cloned(),
            None => self.catalog.index.get(key),
        }
    }

    /// The chunk as readers see it, with extents that can be read.
    pub(in crate::store) fn resolve(&mut self, key: &str) -> Option<Chunk> {
        let mut chunk = self.catalog.index.get(key);
        for number in self.log.visible(key).to_vec() {
            let pending = &self.log.pending[&number];
            let segment = pending.stripe.0;
            if pending.needs.is_empty() {
                self.seal(segment);
            }
            chunk = self.log.pending[&number]
                .entry
                .chunk()
                .map(|commit| committed(chunk, commit, segment));
        }
        chunk
    }

    /// How many chunks readers see, and the sum of their lengths.
    pub(super) fn visible_totals(&self) -> (u64, u64) {
        let (mut chunks, mut bytes) = (self.catalog.index.chunks(), self.catalog.live_bytes);
        for key in self
            .log
            .by_key
            .keys()
            .filter(|key| !self.log.visible(key).is_empty())
        {
            let [old, new] = [self.catalog.index.get(key), self.stat(key)]
                .map(|chunk| chunk.map(|chunk| chunk.length));
            chunks = chunks + u64::from(new.is_some()) - u64::from(old.is_some());
            bytes = bytes + new.unwrap_or(0) - old.unwrap_or(0);
        }
        (chunks, bytes)
    }

    /// One more chunk than a page holds, if there are that many.
    pub(in crate::store) fn list(&self, options: &ListOptions) -> Vec<Chunk> {
        let after = options
            .start_after
            .as_deref()
            .filter(|&after| after >= options.prefix.as_str());
        let from = after.unwrap_or(&options.prefix);
        let keys = (Bound::Included(from), Bound::Unbounded);
        let (matches, is_new) = (
            |key: &str| key.starts_with(&options.prefix),
            |key: &str| Some(key) != after,
        );
        let count = options.limit + 1;
        let mut chunks: Vec<Chunk> = if options.lost_only {
            let lost = self
                .catalog
                .lost
                .range::<str, _>(keys)
                .take_while(|key| matches(key));
            lost.filter(|key| is_new(key))
                .filter_map(|key| self.catalog.index.get(key))
                .take(count)
                .collect()
        } else {
            let durable = self
                .catalog
                .index
                .chunks_from(from)
                .take_while(|chunk| matches(&chunk.key));
            let durable = durable
                .filter(|chunk| is_new(&chunk.key) && self.log.visible(&chunk.key).is_empty());
            let buffered = self
                .log
                .by_key
                .range::<str, _>(keys)
                .map(|(key, _)| key)
                .take_while(|key| matches(key));
            let buffered = buffered.filter(|key| is_new(key) && !self.log.visible(key).is_empty());
            durable
                .take(count)
                .chain(buffered.filter_map(|key| self.stat(key)).take(count))
                .collect()
        };
        chunks.sort_by(|a, b| a.key.cmp(&b.key));
        chunks.truncate(count);
        chunks
    }

    /// Asks for every entry up to `number` to be made durable.
    pub(in crate::store) fn want_durable(&mut self, number: u64) {
        if number <= self.log.wanted {
            return;
        }
        let newly = self.log.pending.range(self.log.wanted + 1..=number);
        let needs: Vec<_> = newly
            .flat_map(|(_, pending)| pending.needs.iter().copied())
            .collect();
        self.log.wanted = number;
        needs
            .into_iter()
            .for_each(|(segment, end)| self.want_flushed(segment, end));
        self.offer_gathered_stripes(false);
    }

    /// Asks for that, and waits for it.
    pub(in crate::store) fn durable(&mut self, number: u64) -> Durable {
        let (reply, answer) = oneshot::channel();
        match (
            self.log.pending.range_mut(..=number).next_back(),
            &self.checkpoints.stuck,
        ) {
            (None, _) => drop(reply.send(Ok(()))),
            (Some(_), Some(error)) if self.checkpoints.bars_commits() => {
                drop(reply.send(Err(in_doubt(error))))
            }
            (Some((_, pending)), _) => pending.waiters.push(reply),
        }
        self.want_durable(number);
        answer
    }

    pub(super) fn advance_watermark(&mut self) {
        if self.checkpoints.bars_commits() {
            return;
        }
        while let Some((&number, first)) = self.log.pending.first_key_value() {
            let is_met = |&(segment, end): &(u64, u64)| {
                self.tails
                    .get(&segment)
                    .is_none_or(|tail| tail.durable >= end)
            };
            if first.needs.is_empty() || !first.needs.iter().all(is_met) {
                break;
            }
            let pending = self.log.remove(number);
            self.apply(&pending.entry, pending.stripe.0);
            self.log.watermark = number;
            self.checkpoints.entry_bytes_since += pending.entry_bytes;
            pending
                .waiters
                .into_iter()
                .for_each(|waiter| drop(waiter.send(Ok(()))));
        }
        self.checkpoint_if_due();
    }

    /// Gives up the first entry that needs more of a segment than stands, and all after it.
    /// The caller bars commits until a checkpoint has recorded the gap.
    pub(super) fn void_from(&mut self, segment: u64, length: u64, error: &Error) {
        // An entry that is still gathered elsewhere does not say yet what it needs.
        self.seal_all();
        let needs_more = |pending: &Pending| {
            pending
                .needs
                .iter()
                .any(|&(id, end)| id == segment && end > length)
        };
        let Some((&first, _)) = self
            .log
            .pending
            .iter()
            .find(|(_, pending)| needs_more(pending))
        else {
            return;
        };
        let error = in_doubt(error);
        while let Some((&number, _)) = self
            .log
            .pending
            .last_key_value()
            .filter(|(number, _)| **number >= first)
        {
            let pending = self.log.remove(number);
            self.log.has_lost_buffered |= pending.buffered;
            pending
                .waiters
                .into_iter()
                .for_each(|waiter| drop(waiter.send(Err(error.clone()))));
            self.count("entry_voided");
        }
        self.log.mark_lost(first, self.log.last);
    }

    /// Tells everyone who waits for an entry that it may or may not become durable.
    pub(super) fn release_waiters(&mut self, error: &Error) {
        let error = in_doubt(error);
        let waiters = self
            .log
            .pending
            .values_mut()
            .flat_map(|pending| pending.waiters.drain(..));
        waiters.for_each(|waiter| drop(waiter.send(Err(error.clone()))));
    }

    /// Fails if a write could not become durable now.
    pub(in crate::store) fn check_can_commit(&self) -> Result<()> {
        if self.closing {
            return Err(crate::store::shared::closed());
        }
        match &self.checkpoints.stuck {
            Some(error) if self.checkpoints.bars_commits() => Err(error.clone()),
            _ if !self.has_quorum() => {
                Err(self.drive_error(ErrorKind::Unavailable, "too few drives to write"))
            }
            _ => Ok(()),
        }
    }
}
