//! Committing an upload, a batch or both: planning, reading what the plan lacks, and planning again.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::time::Instant;

use super::conditions::{check_journal, check_not_barred};
use super::draft::Draft;
use super::entries::{self, Groundwork, Plan};
use super::stager::Stager;
use super::waiting::{retry, wait, wait_for_checkpoint};
use crate::api::{Namespace, Operation, Part, Priority};
use crate::meta::Write;
use crate::store::chunk::{Chunk, Entry, entry_allowance_bytes};
use crate::store::engine::{Blocked, Durable, Engine, WriteRun};
use crate::store::errors::invalid;
use crate::store::ids::UploadId;
use crate::store::index::Fetched;
use crate::store::pages::pin_keys;
use crate::store::read::{Checksums, Download, Purpose};
use crate::store::shared::Shared;
use crate::{Batch, ChunkInfo, Error, ErrorKind, Lifetime, Result};

/// An edit gives up after it has read CRCs or discarded copies this often, because its sources keep being replaced.
const READINGS_MAX: usize = 100;
const RANGES_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Committed {
    /// The upload's chunk, and then those of the composes.
    pub chunks: Vec<ChunkInfo>,
    /// Absent if the write is buffered, or there is nothing to wait for.
    pub durable: Option<Durable>,
    /// When the drives started on the transaction's stripe.
    pub dispatched: Option<Arc<OnceLock<Instant>>>,
}

enum Step {
    Done(Committed),
    Read(Vec<(Arc<Checksums>, Arc<Chunk>, Range<u64>)>),
    /// Each download's bytes belong at that range of the run.
    Copy(Vec<(Download, Range<u64>)>),
}

struct Commit<'a> {
    namespace: Namespace,
    draft: Option<&'a Draft>,
    batch: &'a Batch,
    groundwork: Groundwork,
    /// Why the log could not take the transaction. A checkpoint may still record it.
    refusal: Option<Error>,
}

/// Commits an upload together with its batch.
pub async fn commit(stager: &mut Stager, draft: &Draft) -> Result<Committed> {
    Commit::new(Namespace::of(&draft.key), Some(draft), &draft.options.batch)
        .run(stager)
        .await
}

pub async fn batch(
    shared: &Arc<Shared>,
    namespace: Namespace,
    batch: Batch,
) -> Result<Vec<ChunkInfo>> {
    batch.check_limits(namespace, None)?;
    let attempt = async |refusal| {
        let mut stager = Stager::new(shared, Lifetime::default());
        stager.set_idle(false);
        let commit = Commit {
            refusal,
            ..Commit::new(namespace, None, &batch)
        };
        commit.run(&mut stager).await
    };
    let work = async {
        let committed = match attempt(None).await {
            Err(error) if error.kind() == ErrorKind::PoolFull => {
                let committed = attempt(Some(error)).await?;
                wait_for_checkpoint(shared).await.map(|()| committed)
            }
            outcome => outcome,
        }?;
        if let Some(durable) = committed.durable {
            wait(durable).await?;
        }
        Ok(committed.chunks)
    };
    shared.while_open(work).await
}

impl<'a> Commit<'a> {
    fn new(namespace: Namespace, draft: Option<&'a Draft>, batch: &'a Batch) -> Self {
        Self {
            namespace,
            draft,
            batch,
            groundwork: Groundwork::default(),
            refusal: None,
        }
    }

    fn write(&self) -> Write<'a> {
        Write {
            namespace: self.namespace,
            draft: self.draft.map(|draft| draft.with_length(draft.length)),
            batch: self.batch,
        }
    }

    /// The first chunk that the transaction may have to read.
    fn cut_key(&self) -> Option<&'a str> {
        let overwritten = self.draft.filter(|draft| draft.is_overwrite());
        let of_operation = |operation: &'a Operation| {
            let Operation::Compose(_, compose) = operation else {
                return None;
            };
            let is_whole = compose.length.is_none() && compose.parts.len() == 1;
            compose.parts.iter().find_map(|part| match part {
                Part::Source(source)
                    if !is_whole || source.offset > 0 || source.length.is_some() =>
                {
                    Some(&source.key)
                }
                _ => None,
            })
        };
        let key = overwritten.map(|draft| &draft.key);
        key.or_else(|| self.batch.operations.iter().find_map(of_operation))
            .map(String::as_str)
    }

    async fn run(mut self, stager: &mut Stager) -> Result<Committed> {
        let shared = stager.shared.clone();
        let id = stager.id;
        let mut readings = 0;
        let scope = self.write().scope();
        let _pins = pin_keys(&shared, &Vec::from_iter(scope.keys.into_keys())).await?;
        let _turn = match self.cut_key() {
            Some(key) => Some(shared.edit_turn(key).lock_owned().await),
            None => None,
        };
        while readings + self.groundwork.discards <= READINGS_MAX {
            let attempt = |fetched: &Fetched| {
                stager.with_run(|engine, run| self.attempt(&shared, engine, run, id, fetched))
            };
            match retry(&shared, attempt).await? {
                Step::Done(committed) => return Ok(committed),
                Step::Read(ranges) => {
                    self.read_crcs(ranges).await?;
                    readings += 1;
                }
                Step::Copy(downloads) => {
                    for (download, range) in downloads {
                        stager.rewrite(download, range).await?;
                    }
                }
            }
        }
        let message = "the chunks to edit keep being replaced; try again";
        Err(Error::new(ErrorKind::Aborted, message))
    }

    async fn read_crcs(
        &mut self,
        ranges: Vec<(Arc<Checksums>, Arc<Chunk>, Range<u64>)>,
    ) -> Result<()> {
        let reads = stream::iter(ranges).map(|(checksums, chunk, range)| async move {
            Ok::<_, Error>((checksums.of(range.clone()).await?, chunk, range))
        });
        let mut reads = reads.buffer_unordered(RANGES_AT_ONCE).boxed();
        while let Some((crc, chunk, range)) = reads.try_next().await? {
            if let Some(crc) = crc {
                self.groundwork.crcs.add(&chunk, range, crc);
            }
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        shared: &Arc<Shared>,
        engine: &mut Engine,
        run: &mut WriteRun,
        id: UploadId,
        fetched: &Fetched,
    ) -> Result<Step, Blocked> {
        check_journal(engine)?;
        let write = self.write();
        let plan = entries::plan(
            engine,
            run,
            &mut self.groundwork,
            write,
            self.draft,
            fetched,
        )?;
        if plan.entries.is_empty() {
            check_not_barred(engine)?;
            let durable = plan.unseen.map(|number| engine.durable(number));
            return Ok(Step::Done(Committed {
                durable,
                ..Committed::default()
            }));
        }
        let only_deletes = plan.entries.iter().all(|entry| entry.chunk().is_none());
        let is_edit = !self.batch.is_empty() || self.draft.is_some_and(Draft::is_overwrite);
        let is_delete = only_deletes || (is_edit && self.must_pass_as_delete(engine)?);
        let reserved = engine.uploads().reserved_for(id);
        let reserved = engine.admit(plan.growth, reserved, is_edit, self.batch.priority)?;
        let is_freeing = self.batch.priority == Priority::Freeing;
        engine.check_table_room(only_deletes || is_freeing || self.refusal.is_some())?;
        if let Some(refusal) = &self.refusal
            && (!plan.growth.adds_nothing() || !plan.crowded.is_empty())
        {
            return Err(refusal.clone().into());
        } else if !plan.crowded.is_empty() {
            self.groundwork.note_copying(&plan.crowded);
            return Ok(Step::Copy(start_copies(shared, engine, plan)));
        } else if is_edit {
            check_size(engine, run, &plan.entries)?;
        }
        if !self.groundwork.crcs.wanted.is_empty() {
            return Ok(self.start_reads(shared, engine));
        }
        engine.check_can_share(run, plan.entries.iter().flat_map(Entry::stored_extents))?;
        let mut entries = plan.entries;
        if self.refusal.is_some() {
            engine.commit_without_log(&mut entries)?;
            return Ok(Step::Done(Committed {
                chunks: describe(&entries),
                ..Committed::default()
            }));
        }
        let buffered = self.draft.is_some_and(Draft::is_buffered);
        let number = match is_delete {
            true => engine.commit(&mut WriteRun::for_deletes(), entries, false, reserved)?,
            false => engine.commit(run, entries, buffered, reserved)?,
        };
        engine.note_committed(id, self.draft.map_or(0, |draft| draft.length));
        let transaction = engine
            .journal()
            .transaction(number)
            .expect("it is pending until a later step");
        let chunks = describe(&transaction.entries);
        let dispatched = transaction.dispatched.clone();
        let durable = (!buffered).then(|| engine.durable(number));
        engine.offer_gathered_stripes(false);
        Ok(Step::Done(Committed {
            chunks,
            durable,
            dispatched: Some(dispatched),
        }))
    }

    /// Whether an edit has to be written as deletes are, because the pool has too few drives for
    /// puts. Fails if it may not be.
    fn must_pass_as_delete(&self, engine: &Engine) -> Result<bool> {
        let Err(refusal) = engine.check_takes_puts() else {
            return Ok(false);
        };
        if self.batch.priority == Priority::Normal || self.draft.is_some() {
            return Err(refusal);
        }
        // Its records would keep a segment of the cleaner's reserve alive. A checkpoint takes them.
        if self.refusal.is_none() && !engine.space().has_room_for_clients() {
            return Err(refusal.with_kind(ErrorKind::PoolFull));
        }
        Ok(true)
    }

    fn start_reads(&mut self, shared: &Arc<Shared>, engine: &Engine) -> Step {
        let mut wanted = std::mem::take(&mut self.groundwork.crcs.wanted);
        wanted.sort_by_key(|(chunk, range)| (chunk.version, range.start, range.end));
        wanted.dedup_by_key(|(chunk, range)| (chunk.version, range.clone()));
        let mut reads = Vec::new();
        for ranges in wanted.chunk_by(|a, b| a.0.version == b.0.version) {
            let checksums = Arc::new(Checksums::new(shared, engine, ranges[0].0.clone()));
            let ranges = ranges.iter().cloned();
            reads.extend(ranges.map(|(chunk, range)| (checksums.clone(), chunk, range)));
        }
        Step::Read(reads)
    }
}

fn start_copies(shared: &Arc<Shared>, engine: &Engine, plan: Plan) -> Vec<(Download, Range<u64>)> {
    let downloads = plan.crowded.into_iter().map(|crowded| {
        let place = crowded.at..crowded.at + (crowded.range.end - crowded.range.start);
        (
            Download::start(
                shared,
                engine,
                crowded.chunk,
                crowded.range,
                Purpose::Internal,
            ),
            place,
        )
    });
    downloads.collect()
}

/// A transaction lies in one stripe.
fn check_size(engine: &Engine, run: &WriteRun, entries: &[Entry]) -> Result<()> {
    let sizes = entries
        .iter()
        .map(|entry| entry.to_record().encoded_len() + entry_allowance_bytes(0));
    let bytes = sizes.sum::<usize>() + entry_allowance_bytes(run.extents.len() + run.pieces.len());
    let limit = engine.capacity().transaction_bytes_max();
    if bytes > limit {
        return Err(invalid(format!(
            "the keys, attributes and extents of the batch take {bytes} bytes, and the limit of \
             this pool is {limit}; split the batch"
        )));
    }
    Ok(())
}

fn describe(entries: &[Entry]) -> Vec<ChunkInfo> {
    let chunks = entries.iter().filter_map(Entry::chunk);
    chunks
        .map(|chunk| chunk.without_extents().into_info())
        .collect()
}
