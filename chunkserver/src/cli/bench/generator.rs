//! The load generator: runs jobs against a target, and times them on tokio's clock, which is
//! virtual over modelled drives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{ErrorKind, Status};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::chunks::{Chunk, OwnChunks, Place, Writer};
use super::load::{Load, Step, Work};
use super::row::{DriveCost, Row, Tally, ratio};
use super::target::Target;
use crate::cli::progress;

const SMALL_REQUESTS_DEFAULT: u64 = 2000;

pub struct Generator<T> {
    pub chunks: OwnChunks<T>,
    /// Ends the row once the requests in flight have returned.
    stop: CancellationToken,
    load: Load,
    /// Whole chunks that no job is changing.
    idle: Mutex<Vec<Chunk>>,
    /// Chunks with ids below this fill the pool, and outlast every row.
    resident: AtomicU64,
    random: Mutex<Xoshiro256PlusPlus>,
}

/// What the jobs of one row share. A task is a chunk, or one request where the row counts those.
struct Workload {
    work: Work,
    writer: Writer,
    tasks: u64,
    next_task: AtomicU64,
    bar: ProgressBar,
    /// Whether a failed request ends the workload, instead of being counted.
    strict: bool,
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl<T: Target> Generator<T> {
    pub fn new(mut chunks: OwnChunks<T>, load: &Load, stop: CancellationToken) -> Arc<Self> {
        chunks.compares = !load.no_compare;
        Arc::new(Self {
            chunks,
            stop,
            load: load.clone(),
            idle: Mutex::default(),
            resident: AtomicU64::new(0),
            random: Mutex::new(Xoshiro256PlusPlus::seed_from_u64(load.seed)),
        })
    }

    /// Takes over the chunks that an earlier run kept, where they have the right length.
    pub async fn adopt(&self) -> Result<()> {
        let stored = self.chunks.stored().await?.into_iter();
        let whole = stored.filter(|(_, length)| *length == self.load.chunk_size);
        self.idle.lock().extend(whole.map(|(chunk, _)| chunk));
        Ok(())
    }

    /// Fills an empty pool with chunks that later rows read and overwrite among their own.
    pub async fn fill(self: &Arc<Self>, chunks: u64, jobs: u64) -> Result<()> {
        self.preload(chunks, jobs, Writer::FASTEST).await?;
        self.resident.store(chunks, Ordering::Relaxed);
        Ok(())
    }

    /// The untimed part of a row: deletes the last row's chunks or writes those that it needs.
    pub async fn prepare(self: &Arc<Self>, step: Step) -> Result<()> {
        if step.work.creates() {
            let resident = self.resident.load(Ordering::Relaxed);
            self.idle.lock().retain(|chunk| chunk.id < resident);
            return self.chunks.delete_from(resident).await;
        }
        if let Some(pause) = self.load.pause.filter(|_| step.work == Work::Read) {
            self.stop
                .run_until_cancelled(tokio::time::sleep(pause))
                .await;
        }
        let present = self.idle.lock().len() as u64;
        if present >= step.chunks {
            return Ok(());
        }
        let writer = Writer {
            bytes_per_s: self.load.writer_rate,
            ..Writer::FASTEST
        };
        // Enough for every later row too: by then drives may be gone.
        self.preload(self.load.chunks_max() - present, step.jobs, writer)
            .await
    }

    async fn preload(self: &Arc<Self>, chunks: u64, jobs: u64, writer: Writer) -> Result<()> {
        let workload = Workload {
            writer,
            strict: true,
            ..self.plan(Work::Write, chunks, "loading")
        };
        let loaded = self.run(workload, jobs).await;
        loaded.context("the benchmark's chunks could not be loaded")?;
        if chunks > 0 && writer.buffered {
            self.chunks.target.flush(None).await?;
        }
        Ok(())
    }

    /// Times a row that has been prepared.
    pub async fn measure(self: &Arc<Self>, step: Step) -> Result<Row> {
        let Step { work, jobs, chunks } = step;
        let tasks = match work {
            Work::Write | Work::Append | Work::Read => chunks,
            Work::Randread | Work::Randwrite => self.load.ops.unwrap_or(SMALL_REQUESTS_DEFAULT),
            Work::Mixed | Work::Churn => self.load.ops.unwrap_or(chunks),
        };
        let workload = self.plan(work, tasks, &format!("{work}, {jobs} jobs"));
        let before = self.status().await?;
        let started = Instant::now();
        let cpu_before = cpu_seconds();
        let mut tally = self.run(workload, jobs).await?;
        if work.writes()
            && self.load.buffered
            && let Err(error) = self.chunks.target.flush(None).await
        {
            tally.fail(anyhow::Error::new(error).context("flushing"));
        }
        let mut row = Row::new(work, jobs, tally, started.elapsed());
        row.cpu_s_per_gb = Some(ratio(cpu_seconds() - cpu_before, row.bytes as f64 / 1e9));
        // A server that died during the row has already given it errors to report.
        if let (Some(before), Ok(Some(after))) = (before, self.status().await) {
            row.cost = Some(DriveCost::between(&before, &after, row.ops));
        }
        Ok(row)
    }

    /// The pool's counters, unless the token's role may not see them.
    async fn status(&self) -> Result<Option<Status>> {
        match self.chunks.target.status().await {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn plan(&self, work: Work, tasks: u64, label: &str) -> Workload {
        self.idle.lock().shuffle(&mut *self.random.lock());
        let task_bytes = match work {
            Work::Randread | Work::Randwrite => self.load.request_bytes(work),
            _ => self.load.chunk_size,
        };
        Workload {
            work,
            writer: Writer {
                buffered: self.load.buffered,
                piece_bytes: self.load.request_bytes(Work::Write),
                bytes_per_s: self.load.writer_rate,
            },
            tasks,
            next_task: AtomicU64::new(0),
            bar: progress::bytes(label, Some(tasks.saturating_mul(task_bytes))),
            strict: false,
        }
    }

    async fn run(self: &Arc<Self>, workload: Workload, jobs: u64) -> Result<Tally> {
        let workload = Arc::new(workload);
        let jobs: JoinSet<_> = (0..jobs)
            .map(|_| self.clone().job(workload.clone()))
            .collect();
        let mut tally = Tally::default();
        jobs.join_all().await.into_iter().for_each(|t| tally.add(t));
        workload.bar.finish_and_clear();
        ensure!(!self.stop.is_cancelled(), "interrupted");
        match tally.first_error {
            Some(error) if workload.strict => bail!(error),
            _ => Ok(tally),
        }
    }

    async fn job(self: Arc<Self>, workload: Arc<Workload>) -> Tally {
        let mut tally = Tally::default();
        let writer = workload.writer;
        while !self.stop.is_cancelled() {
            // Jobs beyond the number of chunks have nothing that they could change.
            let held = match workload.work {
                Work::Mixed | Work::Churn => match self.take_any() {
                    Some(chunk) => Some(chunk),
                    None => break,
                },
                _ => None,
            };
            let task = workload.next_task.fetch_add(1, Ordering::Relaxed);
            if task >= workload.tasks {
                self.idle.lock().extend(held);
                break;
            }
            let bytes_before = tally.bytes;
            let done = match (workload.work, held) {
                (_, Some(chunk)) => self.read_or_overwrite(chunk, &workload, &mut tally).await,
                (Work::Append, _) => self.append(writer, &mut tally).await,
                (Work::Read, _) => {
                    let chunk = self.idle.lock()[task as usize];
                    self.read(chunk, &mut tally).await
                }
                (Work::Randread, _) => self.read_anywhere(&mut tally).await,
                (Work::Randwrite, _) => self.write_anywhere(writer, &mut tally).await,
                _ => self.put(self.chunks.unused(), writer, &mut tally).await,
            };
            workload.bar.inc(tally.bytes - bytes_before);
            if let Err(error) = done {
                tally.fail(error);
                if workload.strict {
                    workload.next_task.store(workload.tasks, Ordering::Relaxed);
                }
            }
        }
        tally
    }

    fn below(&self, limit: u64) -> u64 {
        self.random.lock().random_range(0..limit)
    }

    fn take_any(&self) -> Option<Chunk> {
        let mut idle = self.idle.lock();
        let count = idle.len() as u64;
        (count > 0).then(|| idle.swap_remove(self.below(count) as usize))
    }

    /// A chunk whose put fails may hold either version, so it is not used again.
    async fn put(&self, chunk: Chunk, writer: Writer, tally: &mut Tally) -> Result<()> {
        let length = self.load.chunk_size;
        let put = self.chunks.write(chunk, Place::Whole, length, writer);
        tally.time(length, put).await?;
        tally.written_bytes += length;
        self.idle.lock().push(chunk);
        Ok(())
    }

    async fn append(&self, writer: Writer, tally: &mut Tally) -> Result<()> {
        let chunk = self.chunks.unused();
        for (at, length) in self.requests(Work::Append) {
            ensure!(!self.stop.is_cancelled(), "interrupted");
            let append = self.chunks.write(chunk, Place::End(at), length, writer);
            tally.time(length, append).await?;
            tally.written_bytes += length;
        }
        self.idle.lock().push(chunk);
        Ok(())
    }

    async fn read(&self, chunk: Chunk, tally: &mut Tally) -> Result<()> {
        for (offset, length) in self.requests(Work::Read) {
            ensure!(!self.stop.is_cancelled(), "interrupted");
            let read = self.chunks.read(chunk, offset, length);
            tally.time(length, read).await?;
        }
        Ok(())
    }

    /// A chunk, and the offset and length of a request in it.
    fn anywhere(&self, work: Work) -> (Chunk, u64, u64) {
        let chunk = {
            let idle = self.idle.lock();
            idle[self.below(idle.len() as u64) as usize]
        };
        let length = self.load.request_bytes(work);
        let offset = self.below(self.load.chunk_size / length) * length;
        (chunk, offset, length)
    }

    /// Writes the bytes that are there already, so that later rows can still verify the chunk. The
    /// store does the same work for them as for any others.
    async fn write_anywhere(&self, writer: Writer, tally: &mut Tally) -> Result<()> {
        let (chunk, at, length) = self.anywhere(Work::Randwrite);
        let write = self.chunks.write(chunk, Place::Within(at), length, writer);
        tally.time(length, write).await?;
        tally.written_bytes += length;
        Ok(())
    }

    async fn read_anywhere(&self, tally: &mut Tally) -> Result<()> {
        let (chunk, offset, length) = self.anywhere(Work::Randread);
        let read = self.chunks.read(chunk, offset, length);
        tally.time(length, read).await
    }

    async fn read_or_overwrite(
        &self,
        chunk: Chunk,
        workload: &Workload,
        tally: &mut Tally,
    ) -> Result<()> {
        if workload.work == Work::Mixed && self.below(100) < self.load.read_percent.into() {
            let read = self.read(chunk, tally).await;
            self.idle.lock().push(chunk);
            return read;
        }
        let seed = self.chunks.unused().seed;
        let new_version = Chunk { seed, ..chunk };
        self.put(new_version, workload.writer, tally).await
    }

    /// The offsets and lengths of the requests that cover a chunk.
    fn requests(&self, work: Work) -> impl Iterator<Item = (u64, u64)> + use<T> {
        let size = self.load.chunk_size;
        let step = self.load.request_bytes(work);
        (0..size)
            .step_by(step as usize)
            .map(move |offset| (offset, step.min(size - offset)))
    }
}
