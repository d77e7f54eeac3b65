//! tokio-uring runtimes on threads of their own, shared between drives.

use std::collections::VecDeque;
use std::collections::btree_map::{BTreeMap, Entry};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{io, thread};

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_uring::buf::BoundedBuf;
use tokio_uring::fs::File;

use super::Append;
use crate::device::AlignedBuf;
use crate::device::host::{medium::Medium, zones::Claim};

const CORES_PER_RING: usize = 4;
const RINGS_MAX: usize = 8;
/// The kernel's default of four workers a core would let one hung drive take them all.
const KERNEL_WORKERS_MAX: u32 = 4096;
/// tokio-uring submits only when its thread goes to sleep, and ignores a failure to.
const RESUBMIT_INTERVAL: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// A `Send` handle to one ring. Its queue is as long as the drives' own queues let it get.
#[derive(Clone)]
pub(in crate::device::host) struct Ring(mpsc::UnboundedSender<Job>);

impl Ring {
    /// A ring that no hung drive can block unless `medium` hangs with it. Submitting to a block
    /// device never waits, but a filesystem may wait for its journal, so each has its own ring.
    pub(super) fn serving(medium: &Medium) -> io::Result<Self> {
        static BY_FILESYSTEM: Mutex<BTreeMap<u64, Ring>> = Mutex::new(BTreeMap::new());
        let shared = Self::shared()?;
        if medium.is_block_device {
            return Ok(shared);
        }
        let filesystem = medium.file.metadata()?.dev();
        match BY_FILESYSTEM.lock().entry(filesystem) {
            Entry::Occupied(ring) => Ok(ring.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(Self::start()?).clone()),
        }
    }

    /// Each of the block devices' rings in turn. No ring's thread is ever joined: that would wait
    /// for hung drives. A failure is not remembered, because its cause may be a passing shortage.
    pub(super) fn shared() -> io::Result<Self> {
        static RINGS: Mutex<VecDeque<Ring>> = Mutex::new(VecDeque::new());
        static TOLD: Once = Once::new();
        let mut rings = RINGS.lock();
        if rings.is_empty() {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let count = (cores / CORES_PER_RING).clamp(1, RINGS_MAX);
            let started: io::Result<_> = (0..count).map(|_| Ring::start()).collect();
            *rings = started.inspect_err(|cause| {
                TOLD.call_once(|| tracing::info!(%cause, "io_uring is not available"));
            })?;
        }
        rings.rotate_left(1);
        Ok(rings[0].clone())
    }

    fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::unbounded_channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = thread::Builder::new().name("drive-uring".into());
        thread.spawn(move || match runtime() {
            Ok(runtime) => {
                let _ = report.send(Ok(()));
                runtime.block_on(serve(queue));
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self(jobs))
    }

    /// Readies one request. `None` if the process has no descriptor to spare, which is no fault
    /// of the drive's.
    pub fn request(&self, medium: &Arc<Medium>) -> Option<Request<'_>> {
        Some(Request {
            ring: self,
            file: medium.file.try_clone().ok()?,
            medium: medium.clone(),
        })
    }

    /// Whatever `job` captured has been dropped by the time that this returns.
    async fn run<T: Send + 'static>(&self, job: impl AsyncFnOnce() -> T + Send + 'static) -> T {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send(Box::new(|| {
            Box::pin(async move { drop(reply.send(job().await)) })
        }));
        outcome.await.expect("a ring runs every job to its end")
    }
}

/// tokio-uring's files own their descriptors. One kept on the ring's thread between requests
/// would keep the drive locked after it has been dropped, so each request has a duplicate.
pub(in crate::device::host) struct Request<'a> {
    ring: &'a Ring,
    file: std::fs::File,
    medium: Arc<Medium>,
}

impl Request<'_> {
    pub async fn read(self, position: u64, length: usize) -> io::Result<AlignedBuf> {
        let Self { ring, file, medium } = self;
        let buffer = AlignedBuf::new(length);
        let read = async move || {
            let _locked = medium;
            let file = File::from_std(file);
            let (result, buffer) = file.read_exact_at(buffer.slice_full(), position).await;
            result.map(|()| buffer.into_inner())
        };
        ring.run(read).await
    }

    /// Holds `claim` until the kernel is done with the write. Also returns what is left of the
    /// write, from the call that failed on.
    pub async fn write(self, mut append: Append, claim: Claim) -> (io::Result<()>, Append, Claim) {
        let Self { ring, file, medium } = self;
        let write = async move || {
            let _locked = medium;
            let result = write_all(File::from_std(file), &mut append).await;
            (result, append, claim)
        };
        ring.run(write).await
    }
}

/// `writev_at_all` would panic at a short write that ends between two parts.
async fn write_all(file: File, append: &mut Append) -> io::Result<()> {
    while let Some((position, parts)) = append.next_call() {
        append.advance(file.writev_at(parts, position).await.0?)?;
    }
    Ok(())
}

/// Unlike `tokio_uring::start`, this does not panic where io_uring is forbidden.
fn runtime() -> io::Result<tokio_uring::Runtime> {
    let runtime = tokio_uring::Runtime::new(&tokio_uring::builder())?;
    // The runtime hides its ring, but the worker limit belongs to the thread, so any ring can
    // set it. That takes Linux 5.15, which has every operation used here.
    let ring = tokio_uring::uring_builder().build(1)?;
    let limits = &mut [KERNEL_WORKERS_MAX, 0];
    ring.submitter().register_iowq_max_workers(limits)?;
    ring.submit()?;
    Ok(runtime)
}

async fn serve(mut queue: mpsc::UnboundedReceiver<Job>) {
    let mut running = JoinSet::new();
    let mut resubmit = tokio::time::interval(RESUBMIT_INTERVAL);
    resubmit.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(_) = running.join_next() => {}
            job = queue.recv() => match job {
                Some(job) => drop(running.spawn_local(job())),
                None => return,
            },
            _ = resubmit.tick(), if !running.is_empty() => {}
        }
    }
}
