//! A gateway's share in keeping the log: when to seal and publish, and deleting old records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::publishing::publish;
use super::report::read_report;
pub use super::sealing::needs_repair;
use super::sealing::{due_snapshot, seal};
use crate::Result;
use crate::cluster::catalog::{LogReport, NodeMode};
use crate::cluster::format::names::NodeId;
use crate::cluster::nodes::{Member, View};
use crate::cluster::shared::Shared;

/// A little less than two checks of the catalog, so that every second one leads to a record.
const RECORD_INTERVAL: Duration = Duration::from_millis(900);
/// While no record can reach the nodes, changes of this age are still sealed, so that no record grows huge.
const BACKLOG_AGE_MAX: Duration = Duration::from_secs(30);

fn has_work(view: &View, report: &LogReport) -> bool {
    let state = &report.state;
    let head = state.head.position;
    let lags = |member: &Member| {
        let is_noted = member.node.prober.last_note().position == head
            && state.noted.get(&member.node.id) == Some(&head.number);
        member.mode != NodeMode::Failed && member.node.probe().is_ok() && !is_noted
    };
    report.changes > 0
        || state.published < head.number
        || due_snapshot(view, state).is_some()
        || view.members.values().any(lags)
}

/// Acts on the next report of the catalog.
pub async fn step(shared: &Arc<Shared>, report: &LogReport) -> Result<()> {
    let catalog = &shared.catalog;
    let view = shared.view();
    if !has_work(&view, report) {
        return Ok(());
    }
    if view.nodes_for_log().len() <= view.parity_shards {
        if report.changes > 0
            && report.lag > BACKLOG_AGE_MAX
            && catalog.take_turn("seal", RECORD_INTERVAL).await?
        {
            seal(shared, &read_report(shared).await?).await?;
        }
        return Ok(());
    }
    if !catalog.take_turn("log", RECORD_INTERVAL).await? {
        return Ok(());
    }
    loop {
        let began = Instant::now();
        let report = read_report(shared).await?;
        // A snapshot does not run ahead of the nodes.
        let has_backlog = report.state.copied < report.state.head.position.number;
        let is_own = (has_backlog && report.changes == 0) || seal(shared, &report).await?;
        publish(shared).await?;
        shared.gate.ask_for_check();
        if !is_own || due_snapshot(&shared.view(), &report.state).is_none() {
            return Ok(());
        }
        // A snapshot takes half of this gateway's time at most.
        catalog.take_turn("log", Duration::ZERO).await?;
        sleep(began.elapsed().min(RECORD_INTERVAL / 2)).await;
    }
}

/// Deletes the records before the base. `done` has the base up to which each node is rid of them.
pub async fn prune(shared: &Shared, done: &mut BTreeMap<NodeId, u64>) -> Result<()> {
    let base = shared
        .log
        .last_report()
        .map_or(0, |report| report.state.settled_base);
    let mut outcome = Ok(());
    for (&id, member) in &shared.view().members {
        if base > done.get(&id).copied().unwrap_or(0) && member.node.probe().is_ok() {
            match delete_before(shared, member, base).await {
                Ok(()) => drop(done.insert(id, base)),
                Err(error) => outcome = Err(error),
            }
        }
    }
    outcome
}

async fn delete_before(shared: &Shared, Member { node, .. }: &Member, base: u64) -> Result<()> {
    let prefix = shared.names.records();
    let mut next = Some(shared.names.after_record(base));
    while let Some(after) = next {
        next = node
            .watch(node.link()?.delete_some(&prefix, Some(&after)))
            .await?
            .next;
    }
    Ok(())
}
