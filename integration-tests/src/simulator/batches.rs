//! Batches, renames, copies and truncations, and the check that no batch shows in part.

use std::cell::Cell;

use anyhow::{Result, ensure};
use bytes::Bytes;
use chunkserver::{Batch, ChunkInfo, Chunks, Compose, Condition, ErrorKind, PutOptions, Source};
use tokio::time::{sleep, timeout};

use super::client::Clients;
use super::model::STATE_ATTRIBUTE;
use super::reader::Found;
use super::world::in_time;
use super::writer::{Verdict, Write};

/// A key that a batch holds, as it was found.
struct Held {
    key: usize,
    name: String,
    condition: Condition,
    content: Option<Bytes>,
}

impl Held {
    /// A write that was cut off may still change the key, and then a range of it might not exist.
    fn source(&self) -> Source {
        match self.condition {
            Condition::IfVersion(version) => Source::new(&self.name).if_version(version),
            _ => Source::new(&self.name),
        }
    }
}

/// What a batch makes of a key.
enum Change {
    Delete,
    Compose(Compose, Bytes),
    Upload(Bytes),
}

impl Clients<'_> {
    /// Edits the key of `write`, which the caller holds, and perhaps another with it.
    pub async fn edit(&self, mut write: Write, found: &Found) -> Result<()> {
        let (world, dice) = (self.world, &self.world.dice);
        let own = self.held(write.key, found);
        let key = dice.below(world.key_count());
        if dice.chance(0.05) {
            return self.delete_prefix(write).await;
        } else if dice.chance(0.3) || std::mem::replace(&mut world.history(key).busy, true) {
            let Some(content) = &own.content else {
                return Ok(());
            };
            let length = dice.below(dice.pick(&[content.len(), world.length_max.get()]) + 1);
            let mut resized = content.to_vec();
            resized.resize(length, 0);
            let compose = Compose::new().source(&own.name).length(length as u64);
            return self
                .send_batch(
                    &write,
                    vec![(&own, Change::Compose(compose, resized.into()))],
                    "truncate",
                )
                .await;
        }
        if let Some(found) = self.stat(key).await? {
            if self.condition_on(key, &found).1 != Verdict::Holds {
                write.verdict = Verdict::Open;
            }
            self.edit_both(&write, &own, &self.held(key, &found))
                .await?;
        }
        world.history(key).busy = false;
        Ok(())
    }

    fn held(&self, key: usize, found: &Found) -> Held {
        let content = self.world.history(key).content(found.state);
        Held {
            key,
            name: self.world.key_name(key),
            condition: self.condition_on(key, found).0,
            content,
        }
    }

    async fn edit_both(&self, write: &Write, own: &Held, other: &Held) -> Result<()> {
        let copy_of = |held: &Held| match &held.content {
            Some(content) => Change::Compose(Compose::new().source(&held.name), content.clone()),
            None => Change::Delete,
        };
        let (name, mine, theirs) = match self.world.dice.below(6) {
            0 | 1 => ("rename", Change::Delete, copy_of(own)),
            2 => ("swap", copy_of(other), copy_of(own)),
            3 => (
                "upload_with_batch",
                Change::Upload(write.data.clone()),
                copy_of(own),
            ),
            4 => ("copy", copy_of(own), copy_of(own)),
            _ => (
                "splice",
                self.splice([own, other]),
                self.splice([own, other]),
            ),
        };
        self.send_batch(write, vec![(own, mine), (other, theirs)], name)
            .await
    }

    /// A chunk of random ranges of two others, and zeros. Many ranges pass the extent limit.
    fn splice(&self, sources: [&Held; 2]) -> Change {
        let dice = &self.world.dice;
        let (mut compose, mut content) = (Compose::new(), Vec::new());
        let count = dice.pick(&[2, 3, 12, 90]);
        for _ in 0..count {
            let (source, room) = (dice.pick(&sources), self.world.length_max.get() / count);
            let Some(bytes) = source.content.as_ref().filter(|_| dice.chance(0.9)) else {
                let length = dice.below(room + 1);
                content.resize(content.len() + length, 0);
                compose = compose.zeros(length as u64);
                continue;
            };
            let offset = dice.below(bytes.len() + 1);
            let length = dice.below(room.min(bytes.len() - offset) + 1);
            content.extend_from_slice(&bytes[offset..][..length]);
            compose = compose.source(source.source().offset(offset as u64).length(length as u64));
        }
        Change::Compose(compose, content.into())
    }

    async fn send_batch(
        &self,
        write: &Write,
        changes: Vec<(&Held, Change)>,
        what: &str,
    ) -> Result<()> {
        let (world, start) = (self.world, self.start());
        let (mut batch, mut upload, mut states) = (Batch::new(), None, Vec::new());
        let mut grows_by = 0;
        for (
            Held {
                key,
                name,
                condition,
                content: old,
            },
            change,
        ) in changes
        {
            let label = world.history(*key).next_state().to_string();
            let content = match change {
                Change::Delete => {
                    batch = batch.delete(name, *condition);
                    None
                }
                Change::Compose(compose, content) => {
                    batch = batch.compose(
                        name,
                        compose
                            .condition(*condition)
                            .attribute(STATE_ATTRIBUTE, label),
                    );
                    Some(content)
                }
                Change::Upload(content) => {
                    let options = PutOptions::new()
                        .condition(*condition)
                        .attribute(STATE_ATTRIBUTE, label);
                    upload = Some((name, content.clone(), options));
                    Some(content)
                }
            };
            let size = |content: &Option<Bytes>| {
                content
                    .as_ref()
                    .map_or(0, |content| (content.len() + name.len()) as i64)
            };
            grows_by += size(&content) - size(old);
            states.push((*key, world.history(*key).propose(content)));
        }
        world.log(format_args!("{what} to the states {states:?}"));
        world.batches.borrow_mut().push(states.clone());
        let call = async {
            match upload {
                Some((name, data, options)) => {
                    let receipt = self.store.put(name, data, options.batch(batch)).await?;
                    Ok([vec![receipt.chunk], receipt.composed].concat())
                }
                None => self.store.batch(batch).await,
            }
        };
        // Other clients may free some space a moment later.
        let was_full = Cell::new(false);
        let call = async {
            let result = call.await;
            if result
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::PoolFull)
            {
                was_full.set(
                    self.store
                        .status()
                        .await
                        .is_ok_and(|status| status.used_bytes >= status.capacity_bytes),
                );
            }
            result
        };
        let result = if world.dice.chance(0.05) {
            let Ok(result) = timeout(world.dice.millis(20), call).await else {
                world.count("write_cancelled");
                return Ok(());
            };
            result
        } else {
            let watch = async {
                sleep(world.dice.millis(10)).await;
                self.list_at_once().await
            };
            futures::future::try_join(in_time(what, call), watch)
                .await?
                .0
        };
        world.log(format_args!(
            "{what} to the states {states:?}: {:?}",
            result.as_ref().map(Vec::len)
        ));
        let error = match result {
            Ok(chunks) => return self.acknowledge_batch(&states, &chunks, what),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::PoolFull
            && grows_by <= 0
            && ["rename", "truncate"].contains(&what)
        {
            let has_shrunk =
                was_full.get() || world.reshaped.get() || start.heals != world.heals.get();
            ensure!(
                has_shrunk || world.anything_goes(),
                "a full pool refused a {what}: {error}"
            );
        }
        for (key, state) in states {
            self.failed(
                &Write {
                    key,
                    ..write.clone()
                },
                Some(state),
                &start,
                error.clone(),
            )
            .await?;
        }
        Ok(())
    }

    fn acknowledge_batch(
        &self,
        states: &[(usize, usize)],
        chunks: &[ChunkInfo],
        what: &str,
    ) -> Result<()> {
        let mut chunks = chunks.iter();
        for &(key, state) in states {
            let mut history = self.world.history(key);
            if history.content(state).is_some() {
                let chunk = chunks.next();
                ensure!(chunk.is_some(), "a {what} has described too few chunks");
                chunk.map_or(Ok(()), |chunk| history.check_info(state, chunk))?;
            }
            history.acknowledge(state, true);
        }
        self.world.count(what);
        Ok(())
    }

    /// Deletes the ten keys around that of `write`, or only that one if another is in use.
    async fn delete_prefix(&self, write: Write) -> Result<()> {
        let (world, start) = (self.world, self.start());
        let ten = write.key / 10 * 10..world.key_count().min(write.key / 10 * 10 + 10);
        let is_free = ten
            .clone()
            .all(|key| key == write.key || !world.history(key).busy);
        let (keys, digits) = if is_free {
            (ten, 2)
        } else {
            (write.key..write.key + 1, 3)
        };
        let propose = |key| {
            world.history(key).busy = true;
            (key, world.history(key).propose(None))
        };
        let states: Vec<_> = keys.map(propose).collect();
        let prefix = &world.key_name(write.key)[..1 + digits];
        let result = in_time("delete_prefix", self.store.delete_prefix(prefix)).await?;
        world.log(format_args!("delete of the prefix {prefix}: {result:?}"));
        for &(key, _) in &states {
            world.history(key).busy = key == write.key;
        }
        match result {
            Ok(_) => self.acknowledge_batch(&states, &[], "delete_prefix"),
            Err(error) => {
                let is_full = error.kind() == ErrorKind::PoolFull && !world.anything_goes();
                ensure!(!is_full, "a full pool refused to delete a prefix: {error}");
                self.failed(&write, None, &start, error).await
            }
        }
    }
}
