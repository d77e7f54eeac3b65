//! Making the next record from the outbox, with the next slice of a snapshot if one is due.

use prost::Message;

use super::buckets::{self, Slice};
use crate::Result;
use crate::api::clock::to_micros;
use crate::cluster::catalog::{Changes, Count, LogReport, NodeMode};
use crate::cluster::format::log::{Head, LogState, Position, Record, Snapshot};
use crate::cluster::format::rows::Rows;
use crate::cluster::format::versioned::VERSION;
use crate::cluster::nodes::{LOG_BYTES_MIN, View};
use crate::cluster::shared::Shared;

/// A record counts as at least this long, because a restore has to seek for each.
const RECORD_BYTES_MIN: u64 = 16 << 10;

/// Whether the log lacks a snapshot, or has records on a node that is lost or is to leave.
pub fn needs_repair(view: &View, state: &LogState) -> bool {
    let is_sound = |id| {
        let member = view.members.get(id);
        member.is_some_and(|member| member.mode == NodeMode::Active && !member.is_written_off)
    };
    let base = state.head.base;
    base < state.wanted_base.max(1)
        || (state.holders.iter()).any(|(id, last)| *last >= base && !is_sound(id))
}

/// The snapshot that is under way, or is to begin with the next record.
pub fn due_snapshot(view: &View, state: &LogState) -> Option<Snapshot> {
    let head = &state.head;
    let has_grown = head.change_bytes >= head.snapshot_bytes.max(LOG_BYTES_MIN);
    let is_due = !head.is_miscounted && (has_grown || needs_repair(view, state));
    let new = || Snapshot {
        first: state.next_number(),
        ..Snapshot::default()
    };
    head.snapshot.clone().or_else(|| is_due.then(new))
}

/// Seals a record if there is anything for one. False if another gateway has changed the log meanwhile.
pub async fn seal(shared: &Shared, report: &LogReport) -> Result<bool> {
    let old = &report.state;
    let snapshot = due_snapshot(&shared.view(), old);
    if snapshot.is_none() && report.changes == 0 {
        return Ok(true);
    }
    let cursor = snapshot.as_ref().map(|snapshot| &snapshot.cursor);
    let changes = shared.catalog.read_changes(cursor).await?;
    if changes.taken.at != report.at {
        return Ok(false);
    }
    let position = Position {
        number: old.next_number(),
        id: shared.random.draw(),
    };
    let slice = snapshot.is_some().then_some(Slice {
        chunks: &changes.slice.chunks,
        is_last: changes.is_last_slice,
    });
    let mut state = LogState {
        head: next_head(&old.head, position, snapshot, &changes),
        ..old.clone()
    };
    let buckets = buckets::update(&mut state, &changes.counts, slice);
    // The records so far have too few copies for more parity.
    if state.head.parity_shards > old.head.parity_shards {
        state.wanted_base = position.number;
    }
    let Changes {
        taken,
        mut rows,
        slice,
        nodes,
        clock,
        ..
    } = changes;
    rows.add(slice);
    let record = Record {
        version: VERSION,
        head: state.head.clone(),
        nodes: nodes.iter().map(Into::into).collect(),
        clock_micros: clock.map(to_micros),
        sealed_micros: to_micros(shared.clock.read().host),
        settled: old.settled,
        rows,
    };
    shared.catalog.seal(&taken, &state, &record, &buckets).await
}

fn next_head(
    old: &Head,
    position: Position,
    snapshot: Option<Snapshot>,
    changes: &Changes,
) -> Head {
    let mut head = Head {
        position,
        previous: old.position,
        data_shards: changes.identity.data_shards as u32,
        parity_shards: changes.identity.parity_shards as u32,
        highest: changes.highest,
        change_bytes: old.change_bytes + RECORD_BYTES_MIN.max(changes.rows.encoded_len() as u64),
        snapshot: None,
        ..old.clone()
    };
    for Count { totals, .. } in &changes.counts {
        head.chunks += totals.chunks;
        head.bytes += totals.bytes;
    }
    let Some(mut snapshot) = snapshot else {
        return head;
    };
    for Count { key, totals, .. } in &changes.counts {
        if !key.is_empty() && *key <= snapshot.cursor.key {
            snapshot.chunks += totals.chunks;
            snapshot.bytes += totals.bytes;
        }
    }
    take_slice(&mut snapshot, &changes.slice);
    match changes.is_last_slice {
        true => finish_snapshot(&mut head, &snapshot),
        false => head.snapshot = Some(snapshot),
    }
    head
}

fn take_slice(snapshot: &mut Snapshot, slice: &Rows) {
    snapshot.chunks += slice.chunks.len() as i64;
    snapshot.bytes += slice
        .chunks
        .iter()
        .map(|row| row.length as i64)
        .sum::<i64>();
    snapshot.slice_bytes += slice.encoded_len() as u64;
    let cursor = &mut snapshot.cursor;
    if let Some(row) = slice.chunks.last() {
        cursor.key = row.key.clone();
    }
    if let Some(row) = slice.blobs.last() {
        cursor.blob = row.id.clone();
    }
    if let Some(row) = slice.garbage.last() {
        cursor.garbage = row.clone();
    }
}

/// A snapshot replaces an earlier one only if it has the chunks that the totals count.
fn finish_snapshot(head: &mut Head, snapshot: &Snapshot) {
    if head.base > 0 && (snapshot.chunks, snapshot.bytes) != (head.chunks, head.bytes) {
        head.is_miscounted = true;
        return;
    }
    head.chunks = snapshot.chunks;
    head.bytes = snapshot.bytes;
    head.base = snapshot.first;
    head.base_end = head.position.number;
    head.snapshot_bytes = snapshot.slice_bytes;
    head.change_bytes = 0;
}
