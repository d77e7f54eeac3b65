//! Deciding whether the server that answers is the cluster's catalog.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::api::Basis;
use crate::cluster::catalog::{LogReport, Start, StartKind, has_restarted};
use crate::cluster::format::log::{LogState, Note};
use crate::cluster::format::names::NodeId;
use crate::cluster::nodes::{Member, unavailable};
use crate::cluster::shared::Shared;
use crate::cluster::survey;
use crate::runtime::random::Random;
use crate::{Error, Result};

/// An earlier server that is still taking writes puts a record on the nodes within this time.
const WAIT_FOR_EARLIER_SERVER: Duration = Duration::from_millis(1500);
const ANSWER_TIME_MAX: Duration = Duration::from_secs(1);

/// The notes, and a report that was read after them.
pub struct Comparison {
    pub notes: BTreeMap<NodeId, Note>,
    pub report: LogReport,
    asked: Instant,
}

impl Comparison {
    pub async fn read(shared: &Shared) -> Result<Self> {
        let notes = shared.view().last_notes();
        let numbers = Vec::from_iter(notes.values().map(|note| note.position.number));
        let asked = Instant::now();
        let report = shared.catalog.log_report(&numbers).await?;
        Ok(Self {
            notes,
            report,
            asked,
        })
    }

    /// With notes that were read after `server` had started.
    async fn read_afresh(shared: &Shared, server: Basis) -> Result<Self> {
        shared.view().renew_notes().await;
        let comparison = Self::read(shared).await?;
        match comparison.report.at.server == server {
            true => Ok(comparison),
            false => Err(has_restarted()),
        }
    }

    /// Why this catalog is not the cluster's, if it is not.
    pub fn objection(&self) -> Option<String> {
        let report = &self.report;
        if let Some((node, _)) = self.notes.iter().find(|(_, note)| !report.knows(**note)) {
            Some(format!(
                "it is behind the log on the nodes, or has diverged from it: node {node} has a record \
                 that it lacks"
            ))
        } else if report.is_admitted {
            None
        } else if report.has_other_tables {
            Some(
                "its tables come from a dump or a drill, or were copied from another database"
                    .into(),
            )
        } else if !report.is_at_home {
            let home = report.home_addresses.join(", ");
            Some(format!("it is a copy: the cluster's catalog is at {home}"))
        } else {
            None
        }
    }

    fn needs_start(&self) -> bool {
        !self.report.is_admitted && self.objection().is_none()
    }
}

pub const WAY_OUT: &str = "point the gateways at the right catalog, or fill an empty database with \
    `chunkserver cluster restore`. To look at this one, use `gateway --read-only`; to make it the \
    cluster's, `cluster accept-catalog`";

fn refusal(objection: String) -> Error {
    unavailable(format!(
        "the catalog is refused, because {objection}; {WAY_OUT}"
    ))
}

/// The first number of a start. It lies beyond all that a lost server may have given since `highest`,
/// and two catalogs that start from one state are unlikely to give the same.
pub fn first_number(highest: i64, random: &Random) -> i64 {
    highest + (1 << 32) + i64::from(random.draw::<u32>())
}

/// Compares the catalog with the nodes, and opens or shuts the gate. A refusal is an error too.
pub async fn check(shared: &Shared) -> Result<()> {
    let _turn = shared.check_turn.lock().await;
    let outcome = decide(shared).await;
    outcome.inspect_err(|error| shared.log.note_failure(error.clone()))?;
    if !shared.gate.is_read_only {
        answer_questions(shared).await;
    }
    Ok(())
}

async fn decide(shared: &Shared) -> Result<()> {
    let mut comparison = Comparison::read(shared).await?;
    let server = comparison.report.at.server;
    if !shared.gate.admits(server).unwrap_or(false) {
        comparison = examine_new_server(shared, server).await?;
    }
    if let Some(objection) = comparison.objection().filter(|_| !shared.gate.is_read_only) {
        let refusal = refusal(objection);
        shared.gate.decide(server, Err(refusal.clone()));
        return Err(refusal);
    }
    shared.log.note_report(comparison.report, comparison.asked);
    shared.gate.decide(server, Ok(()));
    Ok(())
}

/// Makes the server's start, unless another process has or there is an objection.
async fn examine_new_server(shared: &Shared, server: Basis) -> Result<Comparison> {
    let seen = Instant::now();
    survey::run(shared).await?;
    let mut comparison = Comparison::read_afresh(shared, server).await?;
    if comparison.needs_start() {
        sleep(WAIT_FOR_EARLIER_SERVER.saturating_sub(seen.elapsed())).await;
        comparison = Comparison::read_afresh(shared, server).await?;
    }
    if !comparison.needs_start() {
        return Ok(comparison);
    }
    let report = &comparison.report;
    let state = LogState {
        start_record: report.state.next_number(),
        ..report.state.clone()
    };
    let start = Start {
        first_number: first_number(report.highest, &shared.random),
        kind: StartKind::Plain,
    };
    if shared.catalog.start(report.at, &state, start).await? {
        tracing::info!("the catalog has started anew, and agrees with the nodes");
    }
    let comparison = Comparison::read(shared).await?;
    match comparison.report.at.server == server && !comparison.needs_start() {
        true => Ok(comparison),
        false => Err(has_restarted()),
    }
}

/// Tells a takeover that this catalog is serving.
async fn answer_questions(shared: &Shared) {
    let view = shared.view();
    let answers = join_all(Vec::from_iter(view.members.values().map(answer_question)));
    let _ = timeout(ANSWER_TIME_MAX, answers).await;
}

async fn answer_question(Member { node, .. }: &Member) {
    if let Ok(probe) = node.probe()
        && probe.notes.has_question
    {
        let _ = node.prober.delete_question(&probe.notes).await;
    }
}
