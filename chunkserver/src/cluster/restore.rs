//! Giving a cluster a catalog again: from the log on its nodes, or by accepting one that is refused.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::catalog::{LogReport, Setup, has_restarted, read_only};
use super::format::log::LogState;
use super::format::names::Names;
use super::handle::Cluster;
use super::log::admission::{self, Comparison};
use super::log::{FoundLog, NamedNodes, takeover};
use super::options::ClusterOptions;
use super::survey;
use crate::api::clock::from_micros;
use crate::api::{Basis, invalid, ruled_out};
use crate::meta::Totals;
use crate::{OnLoss, PoolId, Result};

/// Together these outlast the time that gateways take to notice a takeover, and to stop.
const TAKEOVER_RETRIES_MAX: usize = 15;
const TAKEOVER_PAUSE: Duration = Duration::from_millis(200);

/// Options of [`Cluster::restore`].
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    urls: Vec<String>,
    cluster_id: Option<String>,
    is_drill: bool,
    on_loss: OnLoss,
}

impl RestoreOptions {
    /// Restores from the nodes at these URLs. Name all that are left, since only some hold the last record.
    pub fn new(urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            urls: urls.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// The cluster to restore, if the nodes belong to several.
    pub fn cluster_id(mut self, id: impl Into<String>) -> Self {
        self.cluster_id = Some(id.into());
        self
    }

    /// Changes nothing on the nodes, and makes a copy that a read-only gateway can serve. Default: off.
    pub fn drill(mut self, is_drill: bool) -> Self {
        self.is_drill = is_drill;
        self
    }

    /// What to do if the nodes cannot vouch for the result. Default: refuse.
    pub fn on_loss(mut self, on_loss: OnLoss) -> Self {
        self.on_loss = on_loss;
        self
    }
}

/// What [`Cluster::restore`] has brought back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The cluster's identity.
    pub cluster_id: PoolId,
    /// How many chunks there are.
    pub chunks: u64,
    /// The sum of their lengths.
    pub live_bytes: u64,
    /// When the last record was made. Later puts are unclaimed, and other later changes are lost.
    pub last_record: SystemTime,
    /// The losses that were accepted. Without any, the catalog is as it was at the last record.
    pub doubts: Vec<String>,
    /// The URLs of the cluster's nodes that did not answer.
    pub silent_nodes: Vec<String>,
    /// The URLs that were named, and are not the cluster's nodes as of the last record.
    pub other_nodes: Vec<String>,
}

fn is_named(names: Names, id: &str) -> bool {
    u128::from_str_radix(id.trim(), 16) == Ok(names.id().0)
}

async fn find_log(named: &NamedNodes, id: Option<&str>) -> Result<FoundLog> {
    let mut logs = Vec::new();
    for &names in &named.clusters {
        if id.is_none_or(|id| is_named(names, id)) {
            logs.extend(named.find_log(names).await?);
        }
    }
    if logs.len() > 1 {
        let describe = |log: &FoundLog| {
            let time = humantime::format_rfc3339_seconds(from_micros(log.record.sealed_micros));
            let id = Names(log.identity().id).id();
            format!("{id}, with {} chunks as of {time}", log.record.head.chunks)
        };
        return Err(invalid(format!(
            "the nodes belong to several clusters; choose one with --id: {}",
            Vec::from_iter(logs.iter().map(describe)).join("; ")
        )));
    }
    logs.pop().ok_or_else(|| {
        let which = id.map_or("any cluster".into(), |id| format!("the cluster {id:?}"));
        ruled_out(format!(
            "these nodes hold no log of {which}; name all nodes that are left, or see `chunkserver cluster salvage`"
        ))
    })
}

fn permit(on_loss: OnLoss, doubts: &[String]) -> Result<()> {
    if doubts.is_empty() {
        return Ok(());
    }
    on_loss.permit(
        format_args!(
            "chunks may be missing or out of date, because {}",
            doubts.join(", and ")
        ),
        "name all nodes that are left, and bring back those that are away",
    )
}

fn describe(log: &FoundLog, state: &LogState, doubts: Vec<String>) -> Restored {
    let urls = |is_wanted: &dyn Fn(i32) -> bool| {
        let nodes = log.nodes.iter().filter(|node| is_wanted(node.id));
        nodes.map(|node| node.url.clone()).collect()
    };
    Restored {
        cluster_id: Names(log.identity().id).id(),
        chunks: state.head.chunks as u64,
        live_bytes: state.head.bytes as u64,
        last_record: from_micros(log.record.sealed_micros),
        doubts,
        silent_nodes: urls(&|id| id > 0 && !log.notes.contains_key(&id)),
        other_nodes: urls(&|id| id < 0),
    }
}

/// The state of a catalog whose last record is the log's.
fn state_after(log: &FoundLog) -> LogState {
    let head = log.record.head.clone();
    let last = head.position.number;
    LogState {
        home: (last >> 32) as u32,
        head,
        copied: last,
        published: last,
        settled: last,
        holders: (log
            .nodes
            .iter()
            .filter(|node| node.id > 0)
            .map(|node| (node.id, last)))
        .collect(),
        ..LogState::default()
    }
}

impl Cluster {
    /// Fills an empty database from the log on the nodes, and makes it the cluster's catalog.
    /// `ConditionFailed` if another catalog is still serving.
    pub async fn restore(options: ClusterOptions, restore: RestoreOptions) -> Result<Restored> {
        if options.is_read_only() && !restore.is_drill {
            return Err(read_only());
        }
        let options = options.read_only(false);
        let (catalog, _) = options.open_catalog()?;
        let mut restoring = catalog.begin_restore().await?;
        let named = NamedNodes::connect(options.network.clone(), &restore.urls).await?;
        let id = restore.cluster_id.as_deref();
        let mut log = find_log(&named, id).await?;
        if !restore.is_drill {
            takeover::check_none_serves(&log.view, &log.notes).await?;
            // A gateway may have finished its last record meanwhile.
            log = find_log(&named, id).await?;
        }
        let mut doubts = log.doubts().await?;
        permit(restore.on_loss, &doubts)?;

        let mut chain = log.chain();
        while let Some(records) = chain.next_records().await? {
            for record in records {
                restoring.load(&record.rows).await?;
            }
        }
        let setup = Setup {
            identity: log.identity(),
            nodes: log
                .nodes
                .iter()
                .filter(|node| node.id > 0)
                .cloned()
                .collect(),
            clock: log.record.clock_micros.map(from_micros),
        };
        let mut state = state_after(&log);
        let counted = Totals {
            chunks: state.head.chunks,
            bytes: state.head.bytes,
        };
        let expected = (doubts.is_empty() && chain.gaps == 0).then_some(counted);
        let totals = restoring.assemble(&setup, expected).await?;
        if doubts.is_empty() && expected != Some(totals) {
            doubts.push(format!(
                "the log is damaged: it gives {} chunks, and counts {}",
                totals.chunks, counted.chunks
            ));
            permit(restore.on_loss, &doubts)?;
        }
        state.head.chunks = totals.chunks;
        state.head.bytes = totals.bytes;
        state.head.is_miscounted = false;
        state.has_counted_buckets = true;
        let restored = describe(&log, &state, doubts);
        if restore.is_drill {
            return restoring.commit(&state, None).await.map(|()| restored);
        }

        let has_loss = !restored.doubts.is_empty();
        let highest = state.head.highest;
        let (state, start) = takeover::fence(
            &log.view,
            &log.notes,
            &state,
            highest,
            has_loss,
            &options.random,
        )
        .await?;
        restoring.commit(&state, Some(start)).await?;
        // The restore is done. If this fails, the first gateway writes the first record.
        if let Ok(cluster) = Self::connect(options.upkeep(false)).await {
            cluster.await_first_record().await;
        }
        Ok(restored)
    }

    /// [`take_over`](Self::take_over), which refuses to give up records.
    pub async fn accept_catalog(&self) -> Result<()> {
        self.take_over(OnLoss::Refuse).await
    }

    /// Makes a catalog that is refused the cluster's. If it lacks records of the log, it goes by `on_loss`.
    pub async fn take_over(&self, on_loss: OnLoss) -> Result<()> {
        let shared = &self.shared;
        shared.check_writable()?;
        survey::run(shared).await?;
        let view = shared.view();
        let seen = view.read_notes().await;
        let comparison = Comparison::read(shared).await?;
        let is_refused = comparison.objection().is_some();
        if is_refused {
            takeover::check_none_serves(&view, &seen).await?;
        } else if !comparison.report.state.head.is_miscounted {
            return Err(ruled_out(
                "this is the cluster's catalog already, so there is nothing to accept".into(),
            ));
        }
        // The gateways of a catalog that is serving may change the log during a try. If that try has
        // reached a node, they then refuse the catalog until another try succeeds.
        let server = comparison.report.at.server;
        let mut retries_left = if is_refused { 0 } else { TAKEOVER_RETRIES_MAX };
        while let Err(error) = self.try_take_over(on_loss).await {
            if retries_left == 0 || error.needs_accept_loss() {
                return Err(error);
            }
            retries_left -= 1;
            sleep(TAKEOVER_PAUSE).await;
            if !self.has_all_records(server).await? {
                return Err(error);
            }
        }
        admission::check(shared).await?;
        self.await_first_record().await;
        Ok(())
    }

    /// Whether the catalog still runs on `server`, and no other has written to the log.
    async fn has_all_records(&self, server: Basis) -> Result<bool> {
        self.shared.view().renew_notes().await;
        let Comparison { notes, report, .. } = Comparison::read(&self.shared).await?;
        let has_all = notes.values().all(|note| report.has_record(note.position));
        Ok(has_all && report.at.server == server)
    }

    async fn try_take_over(&self, on_loss: OnLoss) -> Result<()> {
        let shared = &self.shared;
        let view = shared.view();
        let seen = view.read_notes().await;
        let Comparison { notes, report, .. } = Comparison::read(shared).await?;
        let mut losses = Vec::from_iter(takeover::silent_nodes(&view, &seen));
        if !notes.values().all(|note| report.has_record(note.position)) {
            losses.push(
                "it lacks changes that the nodes have recorded. Those would be lost: later puts would be \
                 unclaimed, and chunks whose bytes were deleted or rewritten since could not be read"
                    .into(),
            );
        }
        if report.state.head.is_miscounted {
            losses.push(
                "it has lost rows that the log still has. Nothing would name their chunks or free their \
                 space, and an S3 key that has lost its current version could not be used again"
                    .into(),
            );
        }
        if !losses.is_empty() {
            on_loss.permit(
                format_args!(
                    "accepting this catalog gives data up: {}",
                    losses.join(", and ")
                ),
                "run `chunkserver cluster restore` on an empty database",
            )?;
        }
        let LogReport {
            at, state, highest, ..
        } = report;
        let (state, start) = takeover::fence(
            &view,
            &seen,
            &state,
            highest,
            !losses.is_empty(),
            &shared.random,
        )
        .await?;
        match shared.catalog.start(at, &state, start).await? {
            true => Ok(()),
            false => Err(has_restarted()),
        }
    }

    async fn await_first_record(&self) {
        if self.shared.view().nodes_for_log().len() > self.shared.view().parity_shards {
            let _ = self.shared.log.wait(&self.shared.gate).await;
        }
    }
}
