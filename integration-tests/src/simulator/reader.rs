//! Reads, and what they may return.

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use chunkserver::testing::PrivateChunks;
use chunkserver::{ChunkInfo, Error, ErrorKind, GetOptions, ListOptions};
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use super::client::Clients;
use super::config::STALL_TIMEOUT;
use super::model::{Floor, History, Marks};
use super::world::{World, in_time};

/// A key's state, as a `stat` found it.
pub(super) struct Found {
    pub state: usize,
    pub info: Option<ChunkInfo>,
}

impl Clients<'_> {
    /// Gives nothing if the call failed and was allowed to.
    pub async fn stat(&self, key: usize) -> Result<Option<Found>> {
        let (world, name) = (self.world, self.world.key_name(key));
        let marks = world.history(key).marks();
        let info = match in_time("stat", self.store.stat(&name)).await? {
            Ok(info) => Some(info),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return self.excuse_read(key, marks, error).map(|()| None),
        };
        let floor = world.floor();
        let state = world.history(key).identify(marks, floor, info.as_ref())?;
        Ok(Some(Found { state, info }))
    }

    pub async fn read_whole(&self, key: usize) -> Result<()> {
        self.read(key, 0, None).await
    }

    pub async fn read_range(&self, key: usize) -> Result<()> {
        let (dice, length_max) = (&self.world.dice, self.world.length_max.get());
        let offset = dice.below(length_max / dice.pick(&[2, 8, 64]) + 1);
        let length = dice.below(dice.pick(&[2, 5000, length_max]));
        self.read(key, offset, Some(length)).await
    }

    async fn read(&self, key: usize, offset: usize, length: Option<usize>) -> Result<()> {
        let (world, name) = (self.world, self.world.key_name(key));
        let mut options = GetOptions::new().offset(offset as u64);
        if let Some(length) = length {
            options = options.length(length as u64);
        }
        let marks = world.history(key).marks();
        let answer = match in_time("get", self.store.get(&name, options)).await? {
            Ok(bytes) => Ok(bytes),
            Err(error) => match error.kind() {
                kind @ (ErrorKind::NotFound | ErrorKind::OutOfRange) => Err(kind),
                _ => return self.excuse_read(key, marks, error),
            },
        };
        let summary = answer.as_ref().map(Bytes::len);
        world.log(format_args!("get {name} at {offset}: {summary:?}"));
        let (history, floor) = (world.history(key), world.floor());
        let explains = |state| answer == expected(history.content(state), offset, length);
        ensure!(
            history.candidates(marks, floor).into_iter().any(explains),
            "{name}: a get of {length:?} bytes at {offset} gave {summary:?}, which fits none of {}",
            history.describe(marks, floor)
        );
        world.count("read");
        Ok(())
    }

    /// Streams with pauses, during which the chunk may be overwritten and its segments cleaned.
    pub async fn read_slowly(&self, key: usize) -> Result<()> {
        let (world, name) = (self.world, self.world.key_name(key));
        let marks = world.history(key).marks();
        let opened = in_time("get", self.store.get_stream(&name, GetOptions::new())).await?;
        let mut download = match opened {
            Ok(download) => download,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let floor = world.floor();
                return world.history(key).identify(marks, floor, None).map(drop);
            }
            Err(error) => return self.excuse_read(key, marks, error),
        };
        let (floor, info) = (world.floor(), Some(download.chunk()));
        let state = world.history(key).identify(marks, floor, info)?;
        world.log(format_args!("stream {name}: state {state}"));
        let mut rest = world.history(key).content(state).unwrap_or_default();
        let (opened_at, heals) = (Instant::now(), world.heals.get());
        if world.dice.chance(0.5) {
            Box::pin(self.write(key)).await?;
            sleep(world.dice.millis(1500)).await;
        }
        let mut stalled = opened_at.elapsed() >= STALL_TIMEOUT / 2;
        while !world.dice.chance(0.02) {
            stalled |= self.dawdle().await;
            let next = in_time("a download", download.next()).await?;
            // A heal does not repair an old copy, and lets more drives be harmed.
            let is_outlasted = heals != world.heals.get() && !world.harmed.borrow().is_empty();
            let may_abort = stalled || is_outlasted;
            match next {
                Some(Ok(piece)) => {
                    let left = rest.len();
                    ensure!(
                        rest.starts_with(&piece),
                        "{name}: wrong bytes in state {state}, {left} before its end"
                    );
                    rest = rest.slice(piece.len()..);
                }
                Some(Err(error)) if may_abort && error.kind() == ErrorKind::Aborted => {
                    world.count("download_aborted");
                    break;
                }
                Some(Err(error)) => return self.excuse_read(key, marks, error),
                None => {
                    ensure!(rest.is_empty(), "{name}: state {state} ended early");
                    break;
                }
            }
        }
        Ok(())
    }

    /// Within the promises a read fails only if what it found was not durable, and was then lost.
    fn excuse_read(&self, key: usize, marks: Marks, error: Error) -> Result<()> {
        let (world, name) = (self.world, self.world.key_name(key));
        world.log(format_args!("read of {name}: {:?}", error.kind()));
        let in_doubt = matches!(world.floor(), Floor::Durable)
            && world.history(key).may_be_buffered(marks)
            && matches!(
                error.kind(),
                ErrorKind::Unavailable | ErrorKind::Aborted | ErrorKind::BufferedWriteLost
            );
        if !(in_doubt || world.anything_goes()) {
            bail!("{name}: a read failed without cause: {error:?}");
        }
        world.count("read_failed");
        Ok(())
    }

    /// Lists a prefix in small pages.
    pub async fn list(&self) -> Result<()> {
        let world = self.world;
        let prefix = world.dice.pick(&["", "", "k0", "k01", "z"]);
        let marks: Vec<_> = world.keys.borrow().iter().map(History::marks).collect();
        let limit = world.dice.pick(&[3, 16, 1000]);
        self.list_prefix(prefix, limit, marks).await
    }

    /// Lists every key in one page, which must not show part of a batch.
    pub async fn list_at_once(&self) -> Result<()> {
        let marks = self
            .world
            .keys
            .borrow()
            .iter()
            .map(History::marks)
            .collect();
        self.list_prefix("", 1000, marks).await
    }

    async fn list_prefix(&self, prefix: &str, limit: usize, marks: Vec<Marks>) -> Result<()> {
        let world = self.world;
        let mut chunks: Vec<ChunkInfo> = Vec::new();
        loop {
            let mut options = ListOptions::new().prefix(prefix).limit(limit);
            if let Some(last) = chunks.last() {
                options = options.start_after(&last.key);
            }
            let page = match in_time("list", self.store.list(options)).await? {
                Ok(page) => page,
                Err(_) if world.anything_goes() => return Ok(()),
                Err(error) => bail!("list failed: {error:?}"),
            };
            ensure!(page.chunks.len() <= limit, "a page is over its limit");
            chunks.extend(page.chunks);
            ensure!(chunks.len() <= marks.len(), "the listing is too long");
            if !page.truncated {
                break;
            }
        }
        let (mut chunks, mut snapshot) = (chunks.iter().peekable(), Vec::new());
        for (history, marks) in world.keys.borrow_mut().iter_mut().zip(marks) {
            if history.key.starts_with(prefix) {
                let listed = chunks.next_if(|chunk| chunk.key == history.key);
                let state = history.identify(marks, world.floor(), listed)?;
                snapshot.push(history.lookalikes(marks, world.floor(), state));
            }
        }
        let stray = chunks.next();
        ensure!(stray.is_none(), "{stray:?} is unknown or out of order");
        if prefix.is_empty() && limit >= snapshot.len() {
            check_batches_are_whole(world, &snapshot)?;
        }
        Ok(())
    }

    /// Compares a listing by a delimiter with a plain one of the same instant.
    pub async fn browse(&self) -> Result<()> {
        let world = self.world;
        let delimiter = world.dice.pick(&["0", "00", "1", "é"]);
        let options = ListOptions::new().prefix("k").delimiter(delimiter);
        let listings = [ListOptions::new(), options];
        let pages = in_time("list", self.store.list_together(&listings)).await?;
        world.stop_if_unpowered().await;
        let Ok([all, page]) = pages.as_deref() else {
            ensure!(world.anything_goes(), "list failed");
            return Ok(());
        };
        let (mut chunks, mut prefixes) = (all.chunks.clone(), Vec::new());
        chunks.retain(|chunk| {
            let at = chunk.key.find(delimiter);
            prefixes.extend(at.map(|at| chunk.key[..at + delimiter.len()].to_owned()));
            at.is_none()
        });
        prefixes.dedup();
        ensure!(
            page.chunks == chunks && page.prefixes == prefixes,
            "the listing by {delimiter:?} is {page:?}"
        );
        Ok(())
    }
}

fn expected(
    content: Option<Bytes>,
    offset: usize,
    length: Option<usize>,
) -> Result<Bytes, ErrorKind> {
    let content = content.ok_or(ErrorKind::NotFound)?;
    if offset > content.len() {
        return Err(ErrorKind::OutOfRange);
    }
    let end = length.map_or(content.len(), |length| content.len().min(offset + length));
    Ok(content.slice(offset..end))
}

/// `snapshot` has, for each key, the states that it may have been in at one moment.
fn check_batches_are_whole(world: &World, snapshot: &[Vec<usize>]) -> Result<()> {
    for batch in world
        .batches
        .borrow()
        .iter()
        .filter(|_| !world.reckless.get())
    {
        let has_happened = batch.iter().any(|&(key, state)| snapshot[key] == [state]);
        let lacks =
            |&(key, state): &(usize, usize)| snapshot[key].iter().all(|&found| found < state);
        ensure!(
            !(has_happened && batch.iter().any(lacks)),
            "only part of the batch {batch:?} shows in {snapshot:?}"
        );
    }
    Ok(())
}
