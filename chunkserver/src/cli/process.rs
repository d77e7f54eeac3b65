//! What commands ask of the operating system for their own process.

use anyhow::{Context, Result, bail, ensure};
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Runs a command on a runtime of its own.
pub(crate) fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start worker threads")?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for a read of stdin, or of a hung drive.
    runtime.shutdown_background();
    result
}

/// SIGTERM and SIGINT. From its creation on, neither kills the process.
pub(crate) struct Stop([Signal; 2]);

impl Stop {
    pub(crate) fn listen() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub(crate) async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Drops `work` at a signal, also at one that came before this call.
    pub(crate) async fn interrupt<T>(mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.requested() => bail!("interrupted"),
            result = work => result,
        }
    }
}

/// Drops `work` at SIGTERM or SIGINT, so that its temporary files are removed.
/// It must create them itself: another thread would go on creating them after the drop.
pub(crate) async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    Stop::listen()?.interrupt(work).await
}

/// Raises a soft limit to the hard one, and returns the limit in force, if there is one.
pub(crate) fn raise_limit(resource: Resource) -> Option<u64> {
    let mut limit = getrlimit(resource);
    limit.current = limit.maximum;
    // If this is forbidden, the soft limit stays, and is what gets returned.
    let _ = setrlimit(resource, limit);
    getrlimit(resource).current
}

/// Lets `malloc` keep some of what is freed. By default it returns the buffers of a few network
/// frames to the kernel, and the next frames fault them in again.
///
/// Also has it merge small blocks as they are freed. By default the next large allocation merges
/// all that a checkpoint has freed, often under the store's lock.
#[allow(unsafe_code)]
pub(crate) fn tune_malloc() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it is called before any other thread starts, with values in their documented ranges.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_MXFAST, 0);
    }
}

/// Keeps pages out of swap from their first use, without committing any that are unused.
pub(crate) fn lock_memory() -> Result<()> {
    const ADVICE: &str = "set LimitMEMLOCK=infinity or `ulimit -l unlimited`, or unset lock_memory";
    // Under a limit the call may succeed now, and make an allocation fail under load.
    if let Some(limit) = raise_limit(Resource::Memlock) {
        let rights = capabilities(None)?.effective;
        ensure!(
            rights.contains(CapabilitySet::IPC_LOCK),
            "cannot lock memory: this process may lock only {limit} bytes; {ADVICE}"
        );
    }
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
        .with_context(|| format!("cannot lock memory; {ADVICE}"))
}
