//! The journal itself: the pending transactions, the watermark and the commit barrier.

use std::collections::{BTreeMap, VecDeque};

use super::keys::{Growth, Keys, View};
use super::lost::LostRanges;
use super::transaction::{Transaction, Waiter};
use crate::store::chunk::{Chunk, Entry, Extent, extend};
use crate::store::ids::{CheckpointNumber, EntryNumber, SegmentId, SegmentOffset};

#[derive(Default)]
pub struct Journal {
    /// The last number given out.
    last: EntryNumber,
    /// Every entry up to here is durable or void.
    watermark: EntryNumber,
    /// Someone waits for the entries up to here.
    wanted: EntryNumber,
    /// By the number of their first entry.
    pending: BTreeMap<EntryNumber, Pending>,
    keys: Keys,
    /// By segment, the offsets of the pending transactions in its log, oldest first.
    logs: BTreeMap<SegmentId, VecDeque<u64>>,
    /// By segment, how many extents of pending transactions from other segments' logs lie in it.
    extents: BTreeMap<SegmentId, usize>,
    lost: LostRanges,
    /// Those of the lost numbers that this epoch has voided.
    voided: LostRanges,
    /// A buffered write of this epoch was voided.
    has_lost_buffered: bool,
    /// Nothing becomes durable until this checkpoint is.
    barrier: Option<CheckpointNumber>,
    reserved_bytes: u64,
    entry_bytes: u64,
}

struct Pending {
    transaction: Transaction,
    /// How far each segment must be durable for it. Empty until its stripe is sealed.
    needs: Vec<SegmentOffset>,
    waiters: Vec<Waiter>,
}

/// A key's newest pending entry.
pub struct Newest<'a> {
    pub entry: &'a Entry,
    /// Readers see the entry already.
    pub is_visible: bool,
    /// How many entries of the key are pending.
    pub pending: usize,
}

impl Journal {
    /// The journal of a new epoch, whose entries are numbered after `start`. Recovery has replayed
    /// up to `replayed`, and the numbers between the two are lost.
    pub fn after(replayed: EntryNumber, mut lost: LostRanges, start: EntryNumber) -> Self {
        lost.add(replayed.next(), start);
        Self {
            last: start,
            watermark: start,
            lost,
            ..Self::default()
        }
    }

    pub fn last(&self) -> EntryNumber {
        self.last
    }

    pub fn watermark(&self) -> EntryNumber {
        self.watermark
    }

    pub fn lost(&self) -> &LostRanges {
        &self.lost
    }

    /// Whether an entry of this epoch was given up. A number can also be lost because only a
    /// checkpoint records its change.
    pub fn was_voided(&self, number: EntryNumber) -> bool {
        self.voided.contains(number)
    }

    pub fn has_lost_buffered(&self) -> bool {
        self.has_lost_buffered
    }

    /// The capacity set aside for the pending transactions.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    /// The encoded size of the pending entries, at most.
    pub fn entry_bytes(&self) -> u64 {
        self.entry_bytes
    }

    pub fn visible_growth(&self) -> Growth {
        self.keys.growth()
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn has_pending_up_to(&self, number: EntryNumber) -> bool {
        self.pending.range(..=number).next().is_some()
    }

    /// The number in the middle of those pending.
    pub fn middle(&self) -> EntryNumber {
        let first = self.pending.keys().next().unwrap_or(&self.last);
        EntryNumber(first.0.midpoint(self.last.0))
    }

    pub fn is_wanted(&self, number: EntryNumber) -> bool {
        number <= self.wanted
    }

    /// The offset of the first stripe of a segment that holds a pending entry.
    pub fn first_offset_in(&self, segment: SegmentId) -> Option<u64> {
        self.logs.get(&segment)?.front().copied()
    }

    /// The segments that hold pending entries or their bytes. Some may come twice.
    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.logs.keys().chain(self.extents.keys()).copied()
    }

    /// The pending transaction that holds an entry.
    pub fn transaction(&self, number: EntryNumber) -> Option<&Transaction> {
        let (_, pending) = self.pending.range(..=number).next_back()?;
        (number <= pending.transaction.last_number()).then_some(&pending.transaction)
    }

    fn entry(&self, number: EntryNumber) -> (&Entry, &Pending) {
        let (first, pending) = self
            .pending
            .range(..=number)
            .next_back()
            .expect("a pending entry");
        (
            &pending.transaction.entries[(number.0 - first.0) as usize],
            pending,
        )
    }

    pub fn newest(&self, key: &str) -> Option<Newest<'_>> {
        let mut numbers = self.keys.pending(key);
        let count = numbers.len();
        let (entry, pending) = self.entry(numbers.next_back()?);
        Some(Newest {
            entry,
            is_visible: pending.transaction.buffered,
            pending: count,
        })
    }

    /// The newest pending entry of a key in a view.
    pub fn newest_in(&self, key: &str, view: View) -> Option<&Entry> {
        Some(self.entry(self.keys.seen_by(key, view).next_back()?).0)
    }

    /// The keys from `first` on that have pending entries.
    pub fn keys_from<'a>(&'a self, first: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.keys.from(first)
    }

    /// The newest entry of a key that readers do not see, and that is part of a group.
    pub fn unseen_group(&self, key: &str) -> Option<EntryNumber> {
        let seen = self.keys.visible(key).next_back();
        let mut unseen = self
            .keys
            .pending(key)
            .rev()
            .take_while(|&number| Some(number) > seen);
        unseen.find(|&number| self.entry(number).1.transaction.entries.len() > 1)
    }

    /// The entries that a view of a key depends on, newest first: appends, and the entry before them.
    fn deciding(&self, key: &str, view: View) -> impl Iterator<Item = (&Entry, &Pending)> {
        let entries = self
            .keys
            .seen_by(key, view)
            .rev()
            .map(|number| self.entry(number));
        entries.scan(true, |goes_on, found| {
            std::mem::replace(goes_on, found.0.base.is_some()).then_some(found)
        })
    }

    /// The segments whose gathered stripes hold entries that a view of a key depends on.
    pub fn unsealed(&self, key: &str, view: View) -> Vec<SegmentId> {
        let pending = self.deciding(key, view).map(|(_, pending)| pending);
        let unsealed = pending.filter(|pending| pending.needs.is_empty());
        unsealed
            .map(|pending| pending.transaction.stripe.segment)
            .collect()
    }

    /// What the entries in a view make of a key's durable chunk. They must be sealed.
    pub fn resolve(&self, key: &str, view: View, durable: Option<Chunk>) -> Option<Chunk> {
        let entries: Vec<_> = self.deciding(key, view).collect();
        entries
            .into_iter()
            .rfold(durable, |chunk, (entry, pending)| {
                Some(
                    entry
                        .chunk()?
                        .laid_over(chunk, pending.transaction.stripe.segment),
                )
            })
    }

    /// Gives a transaction's entries the next numbers, and returns the first. `durable_length`
    /// looks up the length of a key's chunk in the index.
    pub fn push(
        &mut self,
        mut transaction: Transaction,
        durable_length: impl Fn(&str) -> Option<u64>,
    ) -> EntryNumber {
        let first = self.last.next();
        let count = transaction.entries.len();
        assert!(count > 0, "a transaction has an entry");
        for (index, entry) in transaction.entries.iter_mut().enumerate() {
            self.last = self.last.next();
            entry.number = self.last;
            entry.group_continues = index + 1 < count;
            entry
                .chunk_mut()
                .into_iter()
                .for_each(|chunk| chunk.version = self.last);
            self.keys
                .push(entry, transaction.buffered, || durable_length(entry.key()));
        }
        let stripe = transaction.stripe;
        self.logs
            .entry(stripe.segment)
            .or_default()
            .push_back(stripe.offset);
        for segment in transaction.other_segments() {
            *self.extents.entry(segment).or_default() += 1;
        }
        self.reserved_bytes += transaction.reserved_bytes;
        self.entry_bytes += transaction.entry_bytes;
        self.pending.insert(
            first,
            Pending {
                transaction,
                needs: Vec::new(),
                waiters: Vec::new(),
            },
        );
        first
    }

    /// Gives out a number for a change that no log will hold. Replay passes it only after a
    /// checkpoint has recorded the change, so no later entry takes effect without it.
    pub fn skip_number(&mut self) -> EntryNumber {
        self.last = self.last.next();
        self.lost.extend_to(self.last);
        self.last
    }

    /// Completes the transaction that starts at `first`, whose stripe has been sealed. The stripe
    /// ends at `end` and holds `last_extents`. Returns the entries, and the flushes that they need.
    pub fn seal(
        &mut self,
        first: EntryNumber,
        last_extents: &[Extent],
        end: u64,
        k: usize,
    ) -> (&[Entry], &[SegmentOffset]) {
        let Pending {
            transaction, needs, ..
        } = self
            .pending
            .get_mut(&first)
            .expect("pending until it is sealed");
        if let Some(chunk) = transaction.entries[0].chunk_mut() {
            last_extents
                .iter()
                .for_each(|&extent| extend(&mut chunk.extents, extent, k));
        }
        let extents = transaction.entries.iter().flat_map(Entry::stored_extents);
        needs.extend(extents.map(|extent| extent.zone_end(k)));
        needs.push(transaction.stripe.segment.at(end));
        needs.sort_unstable_by_key(|need| (need.segment, std::cmp::Reverse(need.offset)));
        needs.dedup_by_key(|need| need.segment);
        (&transaction.entries, needs)
    }

    /// Notes that someone waits for the entries up to `number`. Returns the flushes that this adds.
    pub fn want(&mut self, number: EntryNumber) -> Vec<SegmentOffset> {
        if number <= self.wanted {
            return Vec::new();
        }
        let newly = std::mem::replace(&mut self.wanted, number).next()..=number;
        let needs = self
            .pending
            .range(newly)
            .flat_map(|(_, pending)| &pending.needs);
        needs.copied().collect()
    }

    /// Has `waiter` told about the last transaction that starts at or before `number`.
    pub fn add_waiter(&mut self, number: EntryNumber, waiter: Waiter) {
        let (_, pending) = self
            .pending
            .range_mut(..=number)
            .next_back()
            .expect("the caller found one");
        pending.waiters.push(waiter);
    }

    pub fn take_waiters(&mut self) -> Vec<Waiter> {
        self.pending
            .values_mut()
            .flat_map(|pending| pending.waiters.drain(..))
            .collect()
    }

    pub fn is_barred(&self) -> bool {
        self.barrier.is_some()
    }

    /// Lets nothing become durable until a checkpoint has.
    pub fn bar_until(&mut self, checkpoint: CheckpointNumber) {
        self.barrier = Some(checkpoint);
    }

    pub fn lift_barrier(&mut self, durable: CheckpointNumber) {
        self.barrier.take_if(|barrier| *barrier <= durable);
    }

    /// Takes out the oldest transaction if all that it needs is flushed, and moves the watermark.
    pub fn pop_durable(
        &mut self,
        is_flushed: impl Fn(SegmentOffset) -> bool,
    ) -> Option<(Transaction, Vec<Waiter>)> {
        let first = self
            .pending
            .first_entry()
            .filter(|_| self.barrier.is_none())?;
        let needs = &first.get().needs;
        if needs.is_empty() || !needs.iter().copied().all(is_flushed) {
            return None;
        }
        let Pending {
            transaction,
            waiters,
            ..
        } = first.remove();
        transaction
            .entries
            .iter()
            .for_each(|entry| self.keys.pop_durable(entry.key()));
        self.forget(&transaction, VecDeque::pop_front);
        self.watermark = transaction.last_number();
        Some((transaction, waiters))
    }

    /// Voids the first transaction that needs more of a segment than stands, and all later ones.
    /// All must be sealed. Returns how many entries that voids, and their waiters.
    pub fn void_past(&mut self, standing: SegmentOffset) -> (u64, Vec<Waiter>) {
        let is_past = |need: &SegmentOffset| {
            need.segment == standing.segment && need.offset > standing.offset
        };
        let mut pending = self.pending.iter();
        let Some((&first, _)) = pending.find(|(_, pending)| pending.needs.iter().any(is_past))
        else {
            return (0, Vec::new());
        };
        let mut entries = 0;
        let mut all_waiters = Vec::new();
        for Pending {
            transaction,
            waiters,
            ..
        } in self.pending.split_off(&first).into_values().rev()
        {
            transaction
                .entries
                .iter()
                .rev()
                .for_each(|entry| self.keys.pop_void(entry.key()));
            self.forget(&transaction, VecDeque::pop_back);
            self.has_lost_buffered |= transaction.buffered;
            entries += transaction.entries.len() as u64;
            all_waiters.extend(waiters);
        }
        self.lost.add(first, self.last);
        self.voided.add(first, self.last);
        // The voided entries may be whole on the drives, and later ones are made as if they were
        // not. Replay stops at this gap until a checkpoint says that they are lost.
        self.skip_number();
        (entries, all_waiters)
    }

    fn forget(&mut self, transaction: &Transaction, pop: fn(&mut VecDeque<u64>) -> Option<u64>) {
        self.reserved_bytes -= transaction.reserved_bytes;
        self.entry_bytes -= transaction.entry_bytes;
        let stripe = transaction.stripe;
        let offsets = self
            .logs
            .get_mut(&stripe.segment)
            .expect("counted at its push");
        assert_eq!(
            pop(offsets),
            Some(stripe.offset),
            "transactions leave from the ends"
        );
        if offsets.is_empty() {
            self.logs.remove(&stripe.segment);
        }
        for segment in transaction.other_segments() {
            let count = self.extents.get_mut(&segment).expect("counted at its push");
            *count -= 1;
            if *count == 0 {
                self.extents.remove(&segment);
            }
        }
    }

    /// Counts everything again from the transactions, and panics if a running total differs.
    pub fn assert_invariants(&self, durable_length: impl Fn(&str) -> Option<u64>) {
        let mut reserved_bytes = 0;
        let mut entry_bytes = 0;
        let mut keys = Keys::default();
        let mut logs = BTreeMap::<_, VecDeque<_>>::new();
        let mut extents = BTreeMap::new();
        let mut previous = self.watermark;
        for Pending { transaction, .. } in self.pending.values() {
            for entry in &transaction.entries {
                assert!(previous < entry.number && entry.number <= self.last);
                assert!(!self.lost.contains(entry.number), "a pending entry is void");
                previous = entry.number;
                keys.push(entry, transaction.buffered, || durable_length(entry.key()));
            }
            reserved_bytes += transaction.reserved_bytes;
            entry_bytes += transaction.entry_bytes;
            logs.entry(transaction.stripe.segment)
                .or_default()
                .push_back(transaction.stripe.offset);
            transaction
                .other_segments()
                .for_each(|segment| *extents.entry(segment).or_insert(0) += 1);
        }
        assert_eq!(
            (self.reserved_bytes, self.entry_bytes),
            (reserved_bytes, entry_bytes)
        );
        assert_eq!((&self.logs, &self.extents), (&logs, &extents));
        assert_eq!(self.keys.growth(), keys.growth());
        assert!(self.keys.from("").eq(keys.from("")));
        assert!(
            keys.from("")
                .all(|key| self.keys.visible(key).eq(keys.visible(key)))
        );
    }
}
