//! One node as a gateway sees it: whether it answers, and calls that only its own pool takes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::catalog::Mark;
use super::names::{Names, NodeId};
use crate::{
    Batch, ChunkInfo, Chunks, Client, ClientOptions, Compose, Condition, Error, ErrorKind, Health,
    ListOptions, Result,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A node's whole status is costlier than a probe.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);
/// How long a node that was late is read last.
const SLOW_TIME: Duration = Duration::from_secs(10);

/// What a probe has found.
#[derive(Clone, Copy, Default)]
pub struct Sight {
    /// Holds only at this node's pool.
    badge: Condition,
    pub mark: Mark,
    pub writable_bytes: u64,
    pub capacity_bytes: u64,
    pub health: Health,
}

pub struct Node {
    pub id: NodeId,
    pub client: Client,
    badge_key: String,
    state: Arc<State>,
    _prober: Option<AbortOnDropHandle<()>>,
}

struct State {
    /// Absent until the first probe has ended.
    sight: watch::Sender<Option<Result<Sight>>>,
    probe_failed: Notify,
    slow_until: Mutex<Instant>,
}

struct Prober {
    /// With a connection of its own, so that it does not wait behind data.
    client: Client,
    names: Names,
    pool: Uuid,
    wanted_mark: watch::Receiver<Mark>,
    last: Sight,
    status_due: Instant,
}

impl Mark {
    fn of(chunk: &ChunkInfo) -> Self {
        let number = |name| {
            chunk
                .attributes
                .get(name)
                .and_then(|text: &String| text.parse().ok())
                .unwrap_or(0)
        };
        Self {
            epoch: number("epoch"),
            number: number("number"),
        }
    }
}

impl Node {
    /// One that is taken to be up, and is only read.
    pub fn unwatched(id: NodeId, client: Client) -> Self {
        let state = State {
            sight: watch::Sender::new(Some(Ok(Sight::default()))),
            probe_failed: Notify::new(),
            slow_until: Mutex::new(Instant::now()),
        };
        Self {
            id,
            client,
            badge_key: String::new(),
            state: Arc::new(state),
            _prober: None,
        }
    }

    /// Probes the node until it is dropped, and raises its mark to `wanted_mark`.
    pub fn watched(
        id: NodeId,
        url: &str,
        options: &ClientOptions,
        names: Names,
        pool: Uuid,
        wanted_mark: watch::Receiver<Mark>,
    ) -> Result<Self> {
        let node = match Client::unconnected(url, options) {
            Ok(client) => Self::unwatched(id, client),
            // The other nodes must still be used, and this one's URL must be open to correction.
            Err(error) => {
                let node = Self::unwatched(id, Client::unconnected(url, &ClientOptions::new())?);
                tracing::warn!(
                    node = id,
                    cause = error.to_string(),
                    "a node cannot be used"
                );
                node.state
                    .sight
                    .send_replace(Some(Err(away(error.to_string()))));
                return Ok(node);
            }
        };
        let client = Client::unconnected(url, &options.clone().connections(1))?;
        let prober = Prober {
            client,
            names,
            pool,
            wanted_mark,
            last: Sight::default(),
            status_due: Instant::now(),
        };
        node.state.sight.send_replace(None);
        let prober = AbortOnDropHandle::new(tokio::spawn(prober.run(id, node.state.clone())));
        Ok(Self {
            badge_key: names.badge(pool),
            _prober: Some(prober),
            ..node
        })
    }

    pub async fn first_probed(&self) {
        let _ = self.state.sight.subscribe().wait_for(Option::is_some).await;
    }

    /// What the last probe found, or why it failed.
    pub fn sight(&self) -> Result<Sight> {
        (self.state.sight.borrow().clone())
            .unwrap_or_else(|| Err(away(format!("{} has not answered yet", self.client.url()))))
    }

    pub fn is_slow(&self) -> bool {
        *self.state.slow_until.lock() > Instant::now()
    }

    pub fn note_slow(&self) {
        *self.state.slow_until.lock() = Instant::now() + SLOW_TIME;
    }

    /// The start of a batch that fails if another pool has taken this node's address.
    pub fn own_batch(&self) -> Result<Batch> {
        Ok(Batch::new().check(&self.badge_key, self.sight()?.badge))
    }

    /// Gives a call up when a probe fails, because a node that hangs would never end it.
    pub async fn watch<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = call => outcome,
            () = self.state.probe_failed.notified() => Err(away(format!("{} does not answer", self.client.url()))),
        }
    }
}

pub fn away(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl Prober {
    async fn run(mut self, node: NodeId, state: Arc<State>) {
        loop {
            let sight = timeout(PROBE_TIMEOUT, self.probe()).await;
            let sight = sight.unwrap_or_else(|_| {
                Err(away(format!(
                    "no answer from {} in {PROBE_TIMEOUT:?}",
                    self.client.url()
                )))
            });
            match (&sight, state.sight.send_replace(Some(sight.clone()))) {
                (Ok(_), Some(Err(_))) => tracing::info!(node, "a node is back"),
                (Err(error), None | Some(Ok(_))) => {
                    tracing::warn!(node, cause = error.to_string(), "a node is away")
                }
                _ => {}
            }
            if sight.is_err() {
                state.probe_failed.notify_waiters();
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe(&mut self) -> Result<Sight> {
        let notes = self
            .client
            .list(ListOptions::new().prefix(self.names.notes()))
            .await?
            .chunks;
        let find = |key: &str| notes.iter().find(|chunk| chunk.key == key);
        let (badge, url) = (self.names.badge(self.pool), self.client.url());
        let badge = find(&badge).ok_or_else(|| {
            away(format!(
                "{url} serves another pool, or one that has lost the chunk {badge}"
            ))
        })?;
        let mark = find(&self.names.mark());
        if self.status_due <= Instant::now() {
            let status = self.client.status().await?;
            (self.last.capacity_bytes, self.last.health) = (status.capacity_bytes, status.health);
            self.status_due = Instant::now() + STATUS_INTERVAL;
        }
        let sight = Sight {
            badge: Condition::IfVersion(badge.version),
            mark: mark.map(Mark::of).unwrap_or_default(),
            writable_bytes: self.client.info().await?.writable_bytes,
            ..self.last
        };
        let wanted = *self.wanted_mark.borrow();
        if wanted > sight.mark {
            let unchanged = mark.map_or(Condition::IfAbsent, |mark| {
                Condition::IfVersion(mark.version)
            });
            let compose = Compose::new()
                .attribute("epoch", wanted.epoch.to_string())
                .attribute("number", wanted.number.to_string());
            let batch = Batch::new()
                .check(&badge.key, sight.badge)
                .compose(self.names.mark(), compose.condition(unchanged));
            // Another gateway may be first, and a node that is slow to write still serves reads.
            let _ = timeout(PROBE_INTERVAL, self.client.batch(batch)).await;
        }
        Ok(sight)
    }
}
