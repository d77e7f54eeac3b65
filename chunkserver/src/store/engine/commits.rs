//! Transactions join the journal, become durable, or are voided.

use prost::Message;
use tokio::sync::oneshot;

use super::state::Engine;
use super::write_run::{Blocked, Durable, WriteRun};
use crate::store::chunk::{Chunk, Entry, overlay};
use crate::store::errors::closed;
use crate::store::ids::{EntryNumber, SegmentOffset};
use crate::store::journal::{Transaction, Waiter};
use crate::store::segments::Logged;
use crate::{Error, ErrorKind, Result};

/// One step moves about this many entries into the index.
const APPLIED_ENTRIES_MAX: usize = 256;

/// An entry that has its number may yet be replayed, whatever the cause of the error.
fn in_doubt(error: &Error) -> Error {
    error.clone().with_kind(ErrorKind::Unavailable)
}

impl Engine {
    /// Places the rest of a run, and then a transaction. Its first entry gets those of the run's
    /// extents that lie within its chunk. Returns that entry's number. The keys must be pinned.
    pub fn commit(
        &mut self,
        run: &mut WriteRun,
        mut entries: Vec<Entry>,
        buffered: bool,
        reserved_bytes: u64,
    ) -> Result<EntryNumber, Blocked> {
        let is_large = !run.extents.is_empty() || run.bytes() >= self.shared_bytes_max();
        run.may_stack = !is_large;
        self.choose_lane(run);
        if is_large {
            // Earlier entries must not queue behind this run, which would wait for them.
            self.seal_all();
        }
        let sizes = entries.iter().map(|entry| entry.to_record().encoded_len());
        let logged = Logged::Transaction(self.journal.last().next());
        let (id, entry_bytes) = self.place_with_entries(run, logged, sizes.sum(), entries.len())?;
        let placed = std::mem::take(&mut run.extents);
        if let Some(chunk) = entries[0].chunk_mut() {
            for extent in placed
                .into_iter()
                .take_while(|extent| extent.at < chunk.length)
            {
                overlay(&mut chunk.extents, extent);
            }
        }
        let open = self.segments.gathering(id);
        let transaction = Transaction {
            pins: (entries.iter().map(|entry| self.index.pin(entry.key()))).collect(),
            entries,
            stripe: id.at(open.end()),
            buffered,
            reserved_bytes,
            entry_bytes: entry_bytes as u64,
            dispatched: open.dispatched(),
        };
        let number = self
            .journal
            .push(transaction, |key| Some(self.index.get(key)?.length));
        if is_large {
            self.seal(id);
        } else {
            self.seal_if_full(run, id);
        }
        Ok(number)
    }

    /// Applies a transaction that writes no bytes, in a pool that has no room for its entries.
    /// Nothing is acknowledged until a checkpoint has recorded it.
    pub fn commit_without_log(&mut self, entries: &mut [Entry]) -> Result<(), Blocked> {
        if !self.journal.is_empty() {
            return Err(Blocked::Entry(self.all_durable()));
        }
        for entry in entries {
            let number = self.journal.skip_number();
            let Some(chunk) = entry.chunk_mut() else {
                self.index.remove(entry.key());
                self.events.count("delete_without_entry");
                continue;
            };
            chunk.version = number;
            self.index.insert(chunk);
            self.events.count("edit_without_entry");
        }
        self.bar_commits();
        Ok(())
    }

    /// Asks for every entry up to `number` to be made durable.
    fn want_durable(&mut self, number: EntryNumber) {
        if !self.journal.is_wanted(number) {
            self.journal
                .want(number)
                .into_iter()
                .for_each(|end| self.segments.want_flushed(end));
            self.offer_gathered_stripes(false);
        }
    }

    /// Asks for all that has been placed to be made durable.
    pub fn want_all_durable(&mut self) {
        self.seal_all();
        self.want_durable(self.journal.last());
        for id in self.segments.open_where(|open| !open.is_accepting()) {
            self.segments.want_all_flushed(id);
        }
    }

    /// Starts a flush, and returns a receiver that fires once the entry is durable.
    pub fn durable(&mut self, number: EntryNumber) -> Durable {
        let (reply, answer) = oneshot::channel();
        match self.barred_for_now() {
            _ if !self.journal.has_pending_up_to(number) => self.acknowledge(reply),
            Some(error) => drop(reply.send(Err(in_doubt(error)))),
            None => self.journal.add_waiter(number, reply),
        }
        self.want_durable(number);
        answer
    }

    /// Starts a flush, and returns a receiver that fires once all entries so far are durable.
    pub fn all_durable(&mut self) -> Durable {
        self.durable(self.journal.last())
    }

    /// Why the checkpoint that commits wait for cannot be written, if that is so.
    pub fn barred_for_now(&self) -> Option<&Error> {
        self.checkpoints
            .stuck()
            .filter(|_| self.journal.is_barred())
    }

    pub(super) fn advance_watermark(&mut self) {
        let mut applied = 0;
        while applied < APPLIED_ENTRIES_MAX
            && let Some((transaction, waiters)) = self
                .journal
                .pop_durable(|end| self.segments.is_flushed(end))
        {
            for entry in &transaction.entries {
                self.index.apply(entry, transaction.stripe.segment);
            }
            applied += transaction.entries.len();
            self.checkpoints.entry_bytes_since += transaction.entry_bytes;
            waiters
                .into_iter()
                .for_each(|waiter| self.acknowledge(waiter));
        }
        self.watermark_lags = applied >= APPLIED_ENTRIES_MAX;
        self.checkpoint_if_due();
    }

    /// Gives up the first transaction that needs more of a segment than stands, and all after it.
    /// The caller bars commits until a checkpoint has recorded the gap.
    pub(super) fn void_past(&mut self, standing: SegmentOffset, error: &Error) {
        // A transaction that is still gathered elsewhere does not say yet what it needs.
        self.seal_all();
        let (entries, waiters) = self.journal.void_past(standing);
        self.leave_in_doubt(waiters, error);
        if entries > 0 {
            self.events.add("entry_voided", entries);
        }
    }

    /// Tells waiters that their entries may or may not become durable.
    pub(super) fn leave_in_doubt(&mut self, waiters: Vec<Waiter>, cause: &Error) {
        let error = in_doubt(cause);
        self.effects.replies.extend(
            waiters
                .into_iter()
                .map(|waiter| (waiter, Err(error.clone()))),
        );
    }

    /// Fails if a write could not become durable now.
    pub fn check_can_commit(&self) -> Result<()> {
        match self.barred_for_now() {
            _ if self.closing => Err(closed()),
            Some(error) => Err(error.clone()),
            None if self.drives.has_quorum() => Ok(()),
            None => Err(self.drives.unavailable("too few drives to write")),
        }
    }

    /// Records whether a chunk is beyond repair, unless `judged` is about another version.
    pub fn set_lost(&mut self, judged: &Chunk, lost: bool) {
        if self.index.set_lost(judged, lost) {
            if lost {
                tracing::error!(key = ?judged.key, "a chunk is beyond repair");
                self.events.count("chunk_lost");
            } else {
                // The holes of a segment that is set aside were forgotten while the chunk was lost.
                for extent in &judged.extents {
                    let segment = self.segments.get(extent.segment);
                    if segment.is_some_and(|segment| segment.is_set_aside()) {
                        self.segments.expose_segment(extent.segment);
                    }
                }
            }
            self.want_checkpoint();
        }
    }
}
