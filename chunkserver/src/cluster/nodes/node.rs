//! One node as a gateway sees it: whether it answers, and calls that only its own pool takes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::lag::Lag;
use super::link::{Network, NodeLink};
use super::probe::{Probe, Prober, unavailable};
use crate::cluster::catalog::NodeRecord;
use crate::cluster::format::names::{Names, NodeId};
use crate::cluster::watched::Watched;
use crate::{Batch, Result};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a node that was late is read last.
const SLOW_TIME: Duration = Duration::from_secs(10);

pub struct Node {
    pub id: NodeId,
    pub url: String,
    pub pool: Uuid,
    pub lag: Lag,
    pub prober: Arc<Prober>,
    state: Arc<State>,
    _probes: Option<AbortOnDropHandle<()>>,
}

struct State {
    /// An error if this gateway's credentials do not fit the URL.
    link: Mutex<Result<Arc<dyn NodeLink>>>,
    /// `None` until the first probe has ended.
    probe: Watched<Option<Result<Probe>>>,
    probe_failed: Notify,
    slow_until: Mutex<Instant>,
}

/// What the probes of all nodes share.
#[derive(Clone)]
pub struct NodeWatch {
    pub network: Arc<dyn Network>,
    pub names: Names,
    /// A node that refuses this process's writes counts as away.
    pub must_write: bool,
}

impl Node {
    /// One that is taken to be up, and takes no shards.
    pub fn unwatched(record: &NodeRecord, watch: &NodeWatch) -> Self {
        let node = Self::new(record, watch);
        node.state.probe.replace(Some(Ok(Probe::default())));
        node
    }

    /// Probes the node until it is dropped.
    pub fn watched(record: &NodeRecord, watch: &NodeWatch) -> Self {
        let node = Self::new(record, watch);
        let id = node.id;
        let state = node.state.clone();
        let prober = node.prober.clone();
        let network = watch.network.clone();
        let url = record.url.clone();
        let probes = tokio::spawn(async move {
            loop {
                let probe = prober.probe().await;
                // A power cut closes no connection, so only a call would find the idle ones dead.
                if probe.is_ok() && state.probe.look(|last| matches!(last, Some(Err(_)))) {
                    *state.link.lock() = network.link(&url, false);
                }
                state.note(id, probe);
                sleep(PROBE_INTERVAL).await;
            }
        });
        Self {
            _probes: Some(AbortOnDropHandle::new(probes)),
            ..node
        }
    }

    fn new(NodeRecord { id, url, pool, .. }: &NodeRecord, watch: &NodeWatch) -> Self {
        let state = State {
            link: Mutex::new(watch.network.link(url, false)),
            probe: Watched::default(),
            probe_failed: Notify::new(),
            slow_until: Mutex::new(Instant::now()),
        };
        let names = watch.names;
        let prober = Prober::new(
            watch.network.link(url, true),
            names,
            names.tag(*pool),
            watch.must_write,
        );
        Self {
            id: *id,
            url: url.clone(),
            pool: *pool,
            lag: Lag::default(),
            prober: Arc::new(prober),
            state: Arc::new(state),
            _probes: None,
        }
    }

    pub fn link(&self) -> Result<Arc<dyn NodeLink>> {
        let link = self.state.link.lock().clone();
        link.map_err(|error| unavailable(error.to_string()))
    }

    pub async fn first_probed(&self) {
        self.state.probe.until(Option::is_some).await;
    }

    /// What the last probe found, or why it failed.
    pub fn probe(&self) -> Result<Probe> {
        let probe = self.state.probe.look(Option::clone);
        probe.unwrap_or_else(|| Err(unavailable(format!("{} has not answered yet", self.url))))
    }

    pub fn is_slow(&self) -> bool {
        *self.state.slow_until.lock() > Instant::now() || self.lag.holds_up_any()
    }

    pub fn note_slow(&self) {
        *self.state.slow_until.lock() = Instant::now() + SLOW_TIME;
    }

    /// The start of a batch that fails if another pool has taken this node's address.
    pub fn own_batch(&self) -> Result<Batch> {
        Ok(Batch::new().check(&self.prober.tag_key, self.probe()?.notes.is_own_pool))
    }

    /// Gives a call up when a probe fails, because a node that hangs would never end it.
    pub async fn watch<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = call => outcome,
            () = self.state.probe_failed.notified() => Err(unavailable(format!("{} does not answer", self.url))),
        }
    }
}

impl State {
    fn note(&self, node: NodeId, probe: Result<Probe>) {
        match (&probe, self.probe.replace(Some(probe.clone()))) {
            (Ok(_), Some(Err(_))) => tracing::info!(node, "a node is back"),
            (Err(error), None | Some(Ok(_))) => {
                tracing::warn!(node, cause = error.to_string(), "a node is away")
            }
            _ => {}
        }
        if probe.is_err() {
            self.probe_failed.notify_waiters();
        }
    }
}
