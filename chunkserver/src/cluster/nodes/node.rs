//! One node as a gateway sees it: whether it answers, and calls that only its own pool takes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::link::{Network, NodeLink};
use crate::cluster::catalog::{Mark, NodeRecord};
use crate::cluster::format::names::{Names, NodeId};
use crate::cluster::format::versioned::{self, VERSION};
use crate::{Batch, ChunkInfo, Compose, Condition, Error, ErrorKind, Health, ListOptions, Result};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A node's whole status is costlier than a probe.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);
/// How long a node that was late is read last.
const SLOW_TIME: Duration = Duration::from_secs(10);

/// What a probe has found.
#[derive(Clone, Copy, Default)]
pub struct Probe {
    /// A condition on the pool's tag, which holds only at this node's pool.
    is_own_pool: Condition,
    pub mark: Mark,
    pub writable_bytes: u64,
    pub capacity_bytes: u64,
    pub health: Health,
}

pub struct Node {
    pub id: NodeId,
    pub url: String,
    pub pool: Uuid,
    /// An error if this gateway's credentials do not fit the URL.
    link: Result<Arc<dyn NodeLink>>,
    tag_key: String,
    state: Arc<State>,
    prober: Option<AbortOnDropHandle<()>>,
}

struct State {
    /// `None` until the first probe has ended.
    probe: watch::Sender<Option<Result<Probe>>>,
    probe_failed: Notify,
    slow_until: Mutex<Instant>,
}

/// What the probes of all nodes share.
#[derive(Clone)]
pub struct NodeWatch {
    pub network: Arc<dyn Network>,
    pub names: Names,
    /// The probes raise each node's mark to this.
    pub wanted_mark: Arc<Mutex<Mark>>,
}

struct Prober {
    link: Arc<dyn NodeLink>,
    watch: NodeWatch,
    tag_key: String,
    last: Probe,
    status_due: Instant,
}

pub fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl Mark {
    fn of(chunk: &ChunkInfo, url: &str) -> Result<Self> {
        let what = || format!("the chunk {:?} at {url}", chunk.key);
        let number = |name| chunk.attributes.get(name).map(|text| text.parse::<i64>());
        if number("version").is_some_and(|version| version != Ok(VERSION.into())) {
            return Err(versioned::newer(&what()));
        }
        match (number("epoch"), number("number")) {
            (Some(Ok(epoch)), Some(Ok(number))) => Ok(Self { epoch, number }),
            _ => Err(versioned::damaged(&what())),
        }
    }

    fn compose(self) -> Compose {
        Compose::new()
            .attribute("version", VERSION.to_string())
            .attribute("epoch", self.epoch.to_string())
            .attribute("number", self.number.to_string())
    }
}

impl Node {
    /// One that is taken to be up, and is only read.
    pub fn unwatched(id: NodeId, link: Arc<dyn NodeLink>) -> Self {
        let url = link.url().into();
        Self::new(id, url, Ok(link), Some(Ok(Probe::default())))
    }

    fn new(
        id: NodeId,
        url: String,
        link: Result<Arc<dyn NodeLink>>,
        probe: Option<Result<Probe>>,
    ) -> Self {
        let state = State {
            probe: watch::Sender::new(probe),
            probe_failed: Notify::new(),
            slow_until: Mutex::new(Instant::now()),
        };
        Self {
            id,
            url,
            pool: Uuid::nil(),
            link,
            tag_key: String::new(),
            state: Arc::new(state),
            prober: None,
        }
    }

    /// Probes the node until it is dropped.
    pub fn watched(NodeRecord { id, url, pool, .. }: &NodeRecord, watch: &NodeWatch) -> Self {
        let link = watch.network.link(url, false);
        let mut node = Self::new(*id, url.clone(), link, None);
        node.pool = *pool;
        node.tag_key = watch.names.tag(*pool);
        match watch.network.link(url, true) {
            Ok(link) => {
                let prober = Prober {
                    link,
                    watch: watch.clone(),
                    tag_key: node.tag_key.clone(),
                    last: Probe::default(),
                    status_due: Instant::now(),
                };
                let task = tokio::spawn(prober.run(*id, node.state.clone()));
                node.prober = Some(AbortOnDropHandle::new(task));
            }
            // The other nodes must still be used, and this one's URL must be open to correction.
            Err(error) => node.state.note(*id, Err(unavailable(error.to_string()))),
        }
        node
    }

    pub fn link(&self) -> Result<&dyn NodeLink> {
        self.link
            .as_deref()
            .map_err(|error| unavailable(error.to_string()))
    }

    pub async fn first_probed(&self) {
        let _ = self.state.probe.subscribe().wait_for(Option::is_some).await;
    }

    /// What the last probe found, or why it failed.
    pub fn probe(&self) -> Result<Probe> {
        let probe = self.state.probe.borrow().clone();
        probe.unwrap_or_else(|| Err(unavailable(format!("{} has not answered yet", self.url))))
    }

    pub fn is_slow(&self) -> bool {
        *self.state.slow_until.lock() > Instant::now()
    }

    pub fn note_slow(&self) {
        *self.state.slow_until.lock() = Instant::now() + SLOW_TIME;
    }

    /// The start of a batch that fails if another pool has taken this node's address.
    pub fn own_batch(&self) -> Result<Batch> {
        Ok(Batch::new().check(&self.tag_key, self.probe()?.is_own_pool))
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
        match (&probe, self.probe.send_replace(Some(probe.clone()))) {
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

impl Prober {
    async fn run(mut self, node: NodeId, state: Arc<State>) {
        loop {
            let probe = timeout(PROBE_TIMEOUT, self.probe()).await;
            let silent = |_| {
                Err(unavailable(format!(
                    "no answer from {} in {PROBE_TIMEOUT:?}",
                    self.link.url()
                )))
            };
            state.note(node, probe.unwrap_or_else(silent));
            sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe(&mut self) -> Result<Probe> {
        let names = self.watch.names;
        let url = self.link.url();
        let notes = self
            .link
            .list(ListOptions::new().prefix(names.notes()))
            .await?;
        let find = |key: &str| notes.chunks.iter().find(|chunk| chunk.key == key);
        let tag = find(&self.tag_key).ok_or_else(|| {
            unavailable(format!(
                "{url} serves another pool, or one that has lost the chunk {}",
                self.tag_key
            ))
        })?;
        let mark = find(&names.mark());
        if self.status_due <= Instant::now() {
            let status = self.link.status().await?;
            self.last.capacity_bytes = status.capacity_bytes;
            self.last.health = status.health;
            self.status_due = Instant::now() + STATUS_INTERVAL;
        }
        let probe = Probe {
            is_own_pool: Condition::IfVersion(tag.version),
            mark: mark.map_or(Ok(Mark::default()), |mark| Mark::of(mark, url))?,
            writable_bytes: self.link.info().await?.writable_bytes,
            ..self.last
        };
        let wanted = *self.watch.wanted_mark.lock();
        if wanted > probe.mark {
            let unchanged = mark.map_or(Condition::IfAbsent, |mark| {
                Condition::IfVersion(mark.version)
            });
            let batch = Batch::new()
                .check(&tag.key, probe.is_own_pool)
                .compose(names.mark(), wanted.compose().condition(unchanged));
            // Another gateway may be first, and a node that is slow to write still serves reads.
            let _ = timeout(PROBE_INTERVAL, self.link.batch(batch)).await;
        }
        Ok(probe)
    }
}
