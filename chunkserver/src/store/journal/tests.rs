//! The order in which transactions take effect, and who sees them when.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Journal, LostRanges, Transaction, View};
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::ids::{CheckpointNumber, EntryNumber, SegmentId, SegmentOffset};

const STRIPE_BYTES: u64 = 8192;

fn put(key: &str, length: u64) -> Entry {
    Entry::new(Change::Commit(Chunk {
        key: key.into(),
        length,
        ..Chunk::default()
    }))
}

fn delete(key: &str) -> Entry {
    Entry::new(Change::Delete(key.into()))
}

/// The index of these tests has one chunk.
fn durable_length(key: &str) -> Option<u64> {
    (key == "old").then_some(100)
}

/// Adds a transaction in the first stripe of `segment`, and seals it.
fn add(journal: &mut Journal, entries: Vec<Entry>, segment: u64, buffered: bool) -> EntryNumber {
    let stripe = SegmentId(segment).at(0);
    let transaction = Transaction {
        entries,
        pins: Vec::new(),
        stripe,
        buffered,
        reserved_bytes: 10,
        entry_bytes: 1,
        dispatched: Arc::default(),
    };
    let first = journal.push(transaction, durable_length);
    journal.seal(first, &[], STRIPE_BYTES, 6);
    journal.assert_invariants(durable_length);
    first
}

fn flushed(segments: &[u64]) -> impl Fn(SegmentOffset) -> bool {
    |end| segments.contains(&end.segment.0)
}

fn growth(journal: &Journal) -> (i64, i64) {
    (
        journal.visible_growth().chunks,
        journal.visible_growth().bytes,
    )
}

#[test]
fn a_transaction_has_consecutive_numbers_and_becomes_durable_whole() {
    let mut journal = Journal::default();
    let first = add(
        &mut journal,
        vec![put("a", 1), delete("old"), put("b", 2)],
        1,
        false,
    );
    let (waiter, _answer) = oneshot::channel();
    journal.add_waiter(first.next(), waiter);
    assert_eq!(journal.want(first.next()), [SegmentId(1).at(STRIPE_BYTES)]);

    let (transaction, waiters) = journal.pop_durable(flushed(&[1])).unwrap();
    let marks: Vec<_> = transaction
        .entries
        .iter()
        .map(|entry| (entry.number.0, entry.group_continues))
        .collect();
    assert_eq!(marks, [(1, true), (2, true), (3, false)]);
    assert_eq!(
        transaction.entries[2].chunk().unwrap().version,
        EntryNumber(3)
    );
    assert_eq!((journal.watermark(), waiters.len()), (EntryNumber(3), 1));
    assert_eq!(
        (journal.reserved_bytes(), journal.segments().count()),
        (0, 0)
    );
}

#[test]
fn a_flushed_transaction_waits_for_earlier_ones_and_for_the_barrier() {
    let mut journal = Journal::default();
    add(&mut journal, vec![put("a", 1)], 1, false);
    add(&mut journal, vec![put("b", 1)], 2, false);
    assert!(journal.pop_durable(flushed(&[2])).is_none());

    journal.bar_until(CheckpointNumber(5));
    journal.lift_barrier(CheckpointNumber(4));
    assert!(journal.pop_durable(flushed(&[1, 2])).is_none());
    journal.lift_barrier(CheckpointNumber(5));
    assert_eq!(
        std::iter::from_fn(|| journal.pop_durable(flushed(&[1, 2]))).count(),
        2
    );
}

#[test]
fn a_stripe_that_falls_voids_its_whole_transaction_and_all_later_ones() {
    let mut journal = Journal::default();
    add(&mut journal, vec![put("a", 1)], 1, true);
    add(&mut journal, vec![put("a", 2), put("b", 2)], 2, true);
    add(&mut journal, vec![put("c", 3)], 1, false);
    assert_eq!(journal.void_past(SegmentId(2).at(STRIPE_BYTES)).0, 0);
    assert_eq!(journal.void_past(SegmentId(2).at(0)).0, 3);
    journal.assert_invariants(durable_length);

    assert!(journal.lost().iter().eq([(EntryNumber(2), EntryNumber(5))]));
    assert!(journal.has_lost_buffered() && journal.newest("b").is_none());
    assert_eq!(growth(&journal), (1, 1));
    assert_eq!(
        add(&mut journal, vec![put("d", 1)], 3, false),
        EntryNumber(6)
    );
}

#[test]
fn readers_see_a_key_up_to_its_last_buffered_entry() {
    let mut journal = Journal::default();
    add(&mut journal, vec![put("old", 150)], 1, false);
    assert!(journal.newest_in("old", View::Readers).is_none() && journal.newest("old").is_some());
    assert_eq!(growth(&journal), (0, 0));

    add(&mut journal, vec![put("old", 170)], 1, true);
    add(&mut journal, vec![delete("old")], 1, false);
    assert_eq!(
        journal.resolve("old", View::Readers, None).unwrap().length,
        170
    );
    assert_eq!(growth(&journal), (0, 70));
    // The index takes the entries over one by one.
    for expected in [(0, 20), (0, 0), (0, 0)] {
        journal.pop_durable(flushed(&[1])).unwrap();
        assert_eq!(growth(&journal), expected);
    }
}

#[test]
fn a_new_epoch_loses_the_rest_of_the_old_one_and_the_oldest_ranges_merge() {
    let mut lost = LostRanges::default();
    (1..=5000).for_each(|n| lost.add(EntryNumber(10 * n), EntryNumber(10 * n + 1)));
    let journal = Journal::after(EntryNumber(49_995), lost, EntryNumber(90_000));
    let is_lost = |number| journal.lost().contains(EntryNumber(number));
    assert_eq!(
        [5, 40_001, 40_002, 49_995, 49_996, 60_000, 90_001].map(is_lost),
        [true, true, false, false, true, true, false]
    );
    assert_eq!(journal.lost().iter().len(), 4096);
}
