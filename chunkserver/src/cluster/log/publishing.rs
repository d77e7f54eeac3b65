//! Copying sealed records to nodes, and having every node note the last.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::report::{read_report, update_state};
use crate::cluster::catalog::{LogReport, NodeMode};
use crate::cluster::format::log::{LogState, Note, Record, first_of_home};
use crate::cluster::format::names::NodeId;
use crate::cluster::nodes::{Node, View, unavailable};
use crate::cluster::shared::Shared;
use crate::{PutOptions, Result};

const RECORDS_AT_ONCE: usize = 16;
/// One more host gets a copy whenever those that were asked have been silent for this long.
const COPY_PATIENCE: Duration = Duration::from_secs(1);
const CALL_TIME_MAX: Duration = Duration::from_secs(30);
/// Once a record is on the nodes, a quorum has this long from the start to note it,
const QUORUM_PATIENCE: Duration = Duration::from_secs(2);
/// and after the quorum the rest have this long. A later round finds the notes that came too late.
const LAST_PATIENCE: Duration = Duration::from_millis(200);

/// By node, the number of a record.
type Numbers = BTreeMap<NodeId, u64>;

pub async fn publish(shared: &Arc<Shared>) -> Result<()> {
    let view = shared.view();
    let report = Arc::new(read_report(shared).await?);
    let state = &report.state;
    let head = state.head.position;
    let mut copied = state.copied;
    let mut last = (copied >= head.number).then_some(head);
    let mut holders = Numbers::new();
    for _ in 0..RECORDS_AT_ONCE {
        if copied >= head.number {
            break;
        }
        // Its seal must be confirmed, or a failover could leave the catalog behind the nodes.
        let Some(record) = shared.catalog.uncopied_record(copied).await? else {
            break;
        };
        let position = record.head.position;
        if position.number >= head.number && position != head {
            break;
        }
        let nodes = copy(shared, &view, &record).await?;
        holders.extend(nodes.into_iter().map(|node| (node, position.number)));
        copied = position.number;
        last = Some(position);
    }
    // A record from before a takeover is not noted: the nodes have been told of a later home.
    let last = last.filter(|last| last.number >= first_of_home(state.home).max(1));
    let noted = match last {
        Some(position) => {
            let note = Note {
                home: state.home,
                position,
                highest: state.head.highest,
            };
            note_everywhere(shared, &view, &report, note).await
        }
        None => Numbers::new(),
    };
    update_state(shared, report.at.server, |state| {
        state.copied = state.copied.max(copied);
        raise(&mut state.holders, &holders);
        raise(&mut state.noted, &noted);
        draw_conclusions(state, &view);
    })
    .await
}

fn raise(numbers: &mut Numbers, newer: &Numbers) {
    for (&node, &number) in newer {
        let known = numbers.entry(node).or_default();
        *known = number.max(*known);
    }
}

/// Works out what is on the nodes and what is settled, from the notes.
fn draw_conclusions(state: &mut LogState, view: &View) {
    for &number in state.noted.values() {
        let has_noted = |node| state.noted.get(&node) >= Some(&number);
        if view.is_spread(has_noted) {
            state.published = state.published.max(number);
            if view.is_quorum(has_noted) {
                state.settled = state.settled.max(number);
            }
        }
    }
    if state.settled >= state.head.base_end.max(first_of_home(state.home)) {
        state.settled_base = state.head.base;
    }
    let base = state.settled_base;
    state.holders.retain(|_, last| *last >= base);
}

/// Returns the nodes, of m+1 hosts, that have the record durably.
async fn copy(shared: &Shared, view: &View, record: &Record) -> Result<Vec<NodeId>> {
    let key = shared
        .names
        .record(record.head.position, record.head.previous);
    let bytes = Bytes::from(record.to_bytes());
    let put = async |node: Arc<Node>| {
        let options = PutOptions::new().batch(node.own_batch()?);
        let put = node.prober.link()?.put(&key, bytes.clone(), options);
        let outcome = timeout(CALL_TIME_MAX, node.watch(put)).await;
        outcome.map_err(|_| unavailable(format!("{} is too slow", node.url)))??;
        Ok::<_, crate::Error>(node.id)
    };
    let needed = 1 + view.parity_shards.max(record.head.parity_shards as usize);
    let mut candidates = view.nodes_for_log().into_iter();
    let mut puts = FuturesUnordered::new();
    for node in candidates.by_ref().take(needed) {
        puts.push(put(node));
    }
    let mut holders = Vec::new();
    let mut cause = String::new();
    while holders.len() < needed {
        match timeout(COPY_PATIENCE, puts.next()).await {
            Ok(Some(Ok(node))) => {
                holders.push(node);
                continue;
            }
            Ok(Some(Err(error))) => cause = format!(": {error}"),
            Ok(None) => {
                let count = holders.len();
                return Err(unavailable(format!(
                    "a record of the catalog's log needs {needed} hosts, and {count} took it{cause}"
                )));
            }
            Err(_) => {}
        }
        if let Some(node) = candidates.next() {
            puts.push(put(node));
        }
    }
    Ok(holders)
}

/// Returns what the nodes are known to have noted.
async fn note_everywhere(
    shared: &Arc<Shared>,
    view: &View,
    report: &Arc<LogReport>,
    note: Note,
) -> Numbers {
    let began = Instant::now();
    let (sender, mut answers) = mpsc::unbounded_channel();
    for member in view.members.values() {
        if member.mode != NodeMode::Failed && member.node.probe().is_ok() {
            let call = note_on(
                shared.clone(),
                member.node.clone(),
                report.clone(),
                note,
                sender.clone(),
            );
            tokio::spawn(timeout(CALL_TIME_MAX, call));
        }
    }
    drop(sender);
    let mut noted = Numbers::new();
    let mut deadline = began + CALL_TIME_MAX;
    while let Ok(Some((node, number))) = timeout_at(deadline, answers.recv()).await {
        noted.insert(node, number);
        let has_noted = |node| noted.get(&node) >= Some(&note.position.number);
        if view.is_spread(has_noted) {
            deadline = deadline.min(match view.is_quorum(has_noted) {
                true => Instant::now() + LAST_PATIENCE,
                false => began + QUORUM_PATIENCE,
            });
        }
    }
    noted
}

async fn note_on(
    shared: Arc<Shared>,
    node: Arc<Node>,
    report: Arc<LogReport>,
    note: Note,
    answers: mpsc::UnboundedSender<(NodeId, u64)>,
) -> Result<()> {
    let seen = node.prober.read_notes().await?;
    let number = seen.note.position.number;
    // The report is older than this reading, so only a node that was set back shows less.
    if report.state.noted.get(&node.id) > Some(&number) {
        note_setback(&shared, &report, node.id).await?;
    }
    if !report.knows(seen.note) {
        return Ok(());
    }
    if report.known.contains(&seen.note.position) && number >= first_of_home(note.home) {
        let _ = answers.send((node.id, number));
    }
    if number <= note.position.number && seen.note.position != note.position {
        node.watch(node.prober.write_note(&seen, note)).await?;
    }
    let _ = answers.send((node.id, note.position.number));
    Ok(())
}

async fn note_setback(shared: &Shared, report: &LogReport, node: NodeId) -> Result<()> {
    tracing::warn!(
        node,
        "a node has less than it once confirmed; its pool is an older copy"
    );
    shared.catalog.suspect_node(node).await?;
    update_state(shared, report.at.server, |state| {
        state.noted.remove(&node);
        state.wanted_base = state.next_number();
    })
    .await
}
