//! Clients that make the calls on chunks, each call through any gateway.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use chunkserver::{
    Batch, ChunkInfo, Chunks, Cluster, Compose, Condition, DeleteOptions, ErrorKind, GetOptions,
    ListOptions, PutOptions, Source, Version,
};
use chunkserver_ec::crc32c;
use futures::future::{LocalBoxFuture, try_join_all};
use futures::{FutureExt, TryFutureExt, TryStreamExt};
use tokio::time::{Instant, sleep, timeout};

use super::history::{History, State};
use super::world::World;
use crate::payload::payload;

const KEYS: usize = 3;
/// All clients race for this key, with conditional puts.
const CONTESTED: &str = "contested";
/// A longer chunk is not made longer.
const LENGTH_MAX: usize = 700_000;

pub struct ChunkClients<'a> {
    world: &'a World,
    histories: Vec<RefCell<History>>,
    /// The versions of the contested key that a put has replaced. `None` is its absence.
    replaced: RefCell<BTreeSet<Option<Version>>>,
}

type Call<'a> = LocalBoxFuture<'a, chunkserver::Result<()>>;

fn prefix(client: usize) -> String {
    format!("{client}/")
}

fn is_listing_of(state: &State, chunks: &[ChunkInfo]) -> bool {
    let is_same = |(chunk, (key, bytes)): (&ChunkInfo, (&String, &Bytes))| {
        chunk.key == *key && chunk.length == bytes.len() as u64 && chunk.crc32c == crc32c(bytes)
    };
    chunks.len() == state.len() && chunks.iter().zip(state).all(is_same)
}

impl<'a> ChunkClients<'a> {
    pub fn new(world: &'a World) -> Self {
        let clients = 2 + world.dice.below(4);
        Self {
            world,
            histories: (0..clients).map(|_| RefCell::default()).collect(),
            replaced: RefCell::default(),
        }
    }

    /// Each client makes so many calls.
    pub async fn run(&self, steps: usize) -> Result<()> {
        let dice = &self.world.dice;
        let client = async |client| {
            for _ in 0..steps {
                sleep(dice.millis(dice.pick(&[1, 100, 600]))).await;
                let cluster = self.world.any_gateway().await.cluster;
                let other = dice.below(self.histories.len());
                match dice.below(10) {
                    0..6 => self.write(&cluster, client).await?,
                    6 | 7 => self.get(&cluster, other, &self.key(other), true).await?,
                    8 => self.list(&cluster, other).await?,
                    _ => self.race(&cluster).await?,
                }
            }
            anyhow::Ok(())
        };
        try_join_all((0..self.histories.len()).map(client))
            .await
            .map(drop)
    }

    /// Reads everything. No client may be running.
    pub async fn check(&self) -> Result<()> {
        self.check_through(&self.world.any_gateway().await.cluster)
            .await
    }

    pub async fn check_through(&self, cluster: &Cluster) -> Result<()> {
        for client in 0..self.histories.len() {
            self.list(cluster, client).await?;
            for number in 0..KEYS {
                self.get(
                    cluster,
                    client,
                    &format!("{}{number}", prefix(client)),
                    false,
                )
                .await?;
            }
        }
        Ok(())
    }

    pub fn last_acknowledgement(&self) -> Option<Instant> {
        let histories = self.histories.iter();
        histories
            .filter_map(|history| history.borrow().last_acknowledgement())
            .max()
    }

    /// Finds the state to which a restore has taken each client, and returns the puts that it has lost.
    pub async fn rewind(&self, sure_before: Instant) -> Result<Vec<Bytes>> {
        let cluster = self.world.operator().await?;
        let mut lost_puts = Vec::new();
        for (client, history) in self.histories.iter().enumerate() {
            let page = cluster
                .list(ListOptions::new().prefix(prefix(client)))
                .await?;
            let lost = (history.borrow_mut())
                .rewind(sure_before, |state| is_listing_of(state, &page.chunks));
            lost_puts.extend(
                lost.with_context(|| format!("a restore gives a wrong or too old {page:?}"))?,
            );
        }
        self.replaced.take();
        Ok(lost_puts)
    }

    pub async fn empty(&self) -> Result<()> {
        self.world
            .any_gateway()
            .await
            .cluster
            .delete_prefix("")
            .await?;
        Ok(())
    }

    fn key(&self, client: usize) -> String {
        format!("{}{}", prefix(client), self.world.dice.below(KEYS))
    }

    /// Most are mirrored, some lie in one stripe, and a few in several.
    fn data(&self) -> Bytes {
        let dice = &self.world.dice;
        let length = match dice.below(40) {
            0 => 0,
            1 => 270_000 + dice.below(300_000),
            2..7 => 132_000 + dice.below(20_000),
            _ => 1 + dice.below(3000),
        };
        payload(dice.seed(), length)
    }

    /// A client's pause within a stream. The longest outlasts the leases and the grace.
    fn pause(&self) -> Duration {
        match self.world.dice.below(12) {
            0 if !self.world.is_calm.get() => 2 * self.world.garbage_grace + Duration::from_secs(1),
            _ => self.world.dice.millis(200),
        }
    }

    async fn write(&self, cluster: &Cluster, client: usize) -> Result<()> {
        let World { dice, record, .. } = self.world;
        let history = &self.histories[client];
        let mut state = history.borrow().settled().clone();
        let data = self.data();
        let (name, call) = self.choose_write(cluster, client, data.clone(), &mut state);
        let is_put = name.starts_with("put") || ["append", "overwrite"].contains(&name);
        history.borrow_mut().begin_write(state);
        record.note(format_args!("client {client} starts: {name}"));
        let patience = if dice.chance(0.05) {
            dice.millis(30)
        } else {
            Duration::MAX
        };
        match timeout(patience, call).await {
            Ok(Ok(())) => {
                record.count(name, format_args!("of client {client}"));
                let put = Some(data).filter(|data| is_put && !data.is_empty());
                history.borrow_mut().note_answer(put);
                return Ok(());
            }
            Ok(Err(error)) if error.kind() == ErrorKind::Aborted && !self.world.is_calm.get() => {
                record.count("write_aborted", format_args!("{error}"));
                return history.borrow_mut().void();
            }
            Ok(failure) => drop(self.world.tolerate(failure).context(name)?),
            Err(_) => record.count("write_cancelled", format_args!("of client {client}")),
        }
        self.settle(client).await
    }

    /// Finds out whether a client's last write has happened.
    async fn settle(&self, client: usize) -> Result<()> {
        let world = self.world;
        let page = loop {
            let cluster = world.any_gateway().await.cluster;
            match world.tolerate(
                cluster
                    .list(ListOptions::new().prefix(prefix(client)))
                    .await,
            )? {
                Some(page) => break page,
                None => sleep(world.dice.millis(500)).await,
            }
        };
        let mut history = self.histories[client].borrow_mut();
        if history.is_last(|state| is_listing_of(state, &page.chunks)) {
            world.record.count(
                "write_in_doubt_happened",
                format_args!("of client {client}"),
            );
            history.acknowledge();
            return Ok(());
        }
        world
            .record
            .count("write_in_doubt_void", format_args!("of client {client}"));
        ensure!(
            is_listing_of(history.settled(), &page.chunks),
            "a failed write has left {page:?}"
        );
        history.void()
    }

    /// Changes `state` to what the call will make of it.
    fn choose_write<'c>(
        &'c self,
        cluster: &'c Cluster,
        client: usize,
        data: Bytes,
        state: &mut State,
    ) -> (&'static str, Call<'c>) {
        let dice = &self.world.dice;
        let key = self.key(client);
        let other = self.key(client);
        let old = state
            .get(&key)
            .filter(|old| old.len() < LENGTH_MAX)
            .cloned();
        let at = dice.below(old.as_ref().map_or(0, Bytes::len) + 1);
        let options = PutOptions::new();
        match (dice.below(14), old) {
            (0 | 1, Some(old)) => {
                state.insert(key.clone(), [&old[..], &data].concat().into());
                let call =
                    async move { cluster.append(&key, old.len() as u64, data, options).await };
                ("append", call.map_ok(drop).boxed_local())
            }
            (2 | 3, Some(old)) => {
                let rest = old.get(at + data.len()..).unwrap_or_default();
                state.insert(key.clone(), [&old[..at], &data, rest].concat().into());
                let call = async move { cluster.write(&key, at as u64, data, options).await };
                ("overwrite", call.map_ok(drop).boxed_local())
            }
            (4, Some(old)) => {
                let length = at / 3;
                state.insert(key.clone(), old.slice(..length));
                let call = async move {
                    cluster
                        .truncate(&key, length as u64, Condition::Always)
                        .await
                };
                ("truncate", call.map_ok(drop).boxed_local())
            }
            (5, Some(old)) if other != key => {
                state.remove(&key);
                state.insert(other.clone(), old);
                let call =
                    async move { cluster.rename(key.into(), &other, Condition::Always).await };
                ("rename", call.map_ok(drop).boxed_local())
            }
            (6, Some(old)) => {
                // Twenty short pieces make a chunk that is due for a rewrite.
                let piece = old.slice(at..old.len().min(at + 50));
                let source = Source::new(key)
                    .offset(at as u64)
                    .length(piece.len() as u64);
                let count = dice.pick(&[1, 20]);
                let compose =
                    (0..count).fold(Compose::new(), |compose, _| compose.source(source.clone()));
                state.insert(other.clone(), piece.repeat(count).into());
                let call = async move { cluster.compose(&other, compose).await };
                ("compose", call.map_ok(drop).boxed_local())
            }
            (7, Some(_)) => {
                state.remove(&key);
                (
                    "delete",
                    async move { cluster.delete(&key, DeleteOptions::new()).await }.boxed_local(),
                )
            }
            (8, _) if other != key => {
                state.remove(&other);
                state.insert(key.clone(), data.clone());
                let options = options.batch(Batch::new().delete(other, Condition::Always));
                let call = async move { cluster.put(&key, data, options).await };
                ("put_with_batch", call.map_ok(drop).boxed_local())
            }
            (9 | 10, _) => {
                state.insert(key.clone(), data.clone());
                let call = async move {
                    let mut upload = cluster.put_stream(&key, options).await?;
                    upload.write(data).await?;
                    sleep(self.pause()).await;
                    upload.finish().await
                };
                ("put_streamed", call.map_ok(drop).boxed_local())
            }
            _ => {
                state.insert(key.clone(), data.clone());
                let call = async move { cluster.put(&key, data, options).await };
                ("put", call.map_ok(drop).boxed_local())
            }
        }
    }

    async fn get(
        &self,
        cluster: &Cluster,
        client: usize,
        key: &str,
        may_pause: bool,
    ) -> Result<()> {
        let history = &self.histories[client];
        let floor = history.borrow().floor();
        let read = async {
            let mut download = match cluster.get_stream(key, GetOptions::new()).await {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                download => download?,
            };
            if may_pause {
                sleep(self.pause()).await;
            }
            let mut bytes = Vec::new();
            while let Some(piece) = download.try_next().await? {
                bytes.extend_from_slice(&piece);
            }
            Ok(Some(Bytes::from(bytes)))
        };
        let outcome = self.world.tolerate(read.await);
        let Some(found) = outcome.with_context(|| format!("get {key}"))? else {
            return Ok(());
        };
        let length = found.as_ref().map(Bytes::len);
        self.world
            .record
            .count("get", format_args!("{key}: {length:?}"));
        let fits = history
            .borrow_mut()
            .observe(floor, |state| state.get(key) == found.as_ref());
        ensure!(
            fits,
            "{key} gives {length:?} bytes, which are wrong or too old"
        );
        Ok(())
    }

    async fn list(&self, cluster: &Cluster, client: usize) -> Result<()> {
        let history = &self.histories[client];
        let floor = history.borrow().floor();
        let outcome = cluster
            .list(ListOptions::new().prefix(prefix(client)))
            .await;
        if let Some(page) = self.world.tolerate(outcome)? {
            self.world.record.count("list", format_args!("{page:?}"));
            let fits = history
                .borrow_mut()
                .observe(floor, |state| is_listing_of(state, &page.chunks));
            ensure!(fits, "a listing is wrong or too old: {page:?}");
        }
        Ok(())
    }

    /// Of the puts that name one version of the contested key, only one may succeed.
    async fn race(&self, cluster: &Cluster) -> Result<()> {
        let world = self.world;
        let attempt = async {
            let old = match cluster.stat(CONTESTED).await {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                chunk => Some(chunk?.version),
            };
            sleep(world.dice.millis(300)).await;
            let condition = old.map_or(Condition::IfAbsent, Condition::IfVersion);
            match cluster
                .put(
                    CONTESTED,
                    "won".into(),
                    PutOptions::new().condition(condition),
                )
                .await
            {
                Err(error) if error.kind() == ErrorKind::ConditionFailed => Ok((old, None)),
                receipt => Ok((old, Some(receipt?.chunk.version))),
            }
        };
        match world.tolerate(attempt.await)? {
            Some((old, Some(new))) => {
                world
                    .record
                    .count("race_won", format_args!("{old:?} to {new}"));
                ensure!(Some(new) > old, "version {new} follows {old:?}");
                ensure!(
                    self.replaced.borrow_mut().insert(old),
                    "two puts have replaced {old:?}"
                );
            }
            Some((old, None)) => world.record.count("race_lost", format_args!("for {old:?}")),
            None => {}
        }
        Ok(())
    }
}
