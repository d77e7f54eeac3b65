//! What the users of a queue give it and get from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::starts::StartLine;
use crate::device::DeviceError;

/// Whose work a request is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Checkpoints and roots, which commits may be waiting for.
    Urgent,
    Client,
    /// Cleaning, repair and scrub.
    Background,
}

/// Why a request did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0}")]
    Io(Arc<str>),
    #[error("the filesystem under the emulated drive is out of space")]
    HostFull,
    /// The host has run out of descriptors, memory or threads.
    #[error("{0}")]
    HostShortage(Arc<str>),
    #[error("the drive is absent")]
    Detached,
    #[error("the drive does not answer")]
    TimedOut,
    /// The drive is not at fault: the store gave the request up.
    #[error("the request was abandoned")]
    Abandoned,
}

impl Fault {
    /// Whether the host is to blame, so that the fault must not count against the drive.
    pub(crate) fn is_the_hosts(&self) -> bool {
        matches!(self, Self::HostFull | Self::HostShortage(_))
    }
}

impl From<DeviceError> for Fault {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Absent => Self::Detached,
            DeviceError::HostFull => Self::HostFull,
            DeviceError::HostShortage(text) => Self::HostShortage(text.into()),
            other => Self::Io(other.to_string().into()),
        }
    }
}

/// When a request reached the drive, and when it came back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub started: Instant,
    pub ended: Instant,
}

/// What a queue will take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// Reads only: not prepared yet, or broken since.
    Readable,
    Writable,
    /// Nothing, until the drive answers what it was given.
    Hung,
    /// Nothing, for good. The drive is released.
    Detached,
}

/// Totals since the queue was made.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub write_ops: u64,
    pub write_bytes: u64,
    pub read_ops: u64,
    pub read_bytes: u64,
    pub flush_ops: u64,
    pub seeks: u64,
    pub errors: u64,
    /// How often the drive was started after a stop.
    pub starts: u64,
    pub busy: Duration,
    /// The part of `busy` up to the last completion, which the other totals account for.
    pub at_work: Duration,
    /// The part of `at_work` that ended in a client's request.
    pub for_clients: Duration,
    pub queued: Duration,
    pub at_device: Duration,
}

/// How many times a flush's own duration a busy drive may put off a flush that a client waits for.
#[derive(Clone, Copy)]
pub(crate) enum FlushSpacing {
    /// All drives write the same segment.
    Long = 60,
    /// Several segments are written side by side. Entries become durable in order, so the writers
    /// who would refill one segment's drives wait for the flushes of all the others.
    Medium = 20,
    /// The same, and no writer is in line to take the place of those who wait for their replies.
    /// They must be answered before the drives have written all that they have.
    Short = 6,
}

/// What all of a store's queues share.
pub(crate) struct QueueContext {
    pub commit_interval: Duration,
    pub background_share: f64,
    /// A [`FlushSpacing`], as its number.
    pub(super) flush_spacing: AtomicU32,
    pub standby_after: Option<Duration>,
    pub(super) starts: StartLine,
    /// Raised when a flush completes or a queue's condition changes.
    pub progressed: Arc<Notify>,
    /// Raised when an idle drive gets a request.
    pub active: Notify,
}

impl QueueContext {
    pub(crate) fn set_flush_spacing(&self, spacing: FlushSpacing) {
        self.flush_spacing.store(spacing as u32, Ordering::Relaxed);
    }

    pub(crate) fn new(
        commit_interval: Duration,
        background_share: f64,
        standby_after: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new(Self {
            commit_interval,
            background_share,
            flush_spacing: AtomicU32::new(FlushSpacing::Long as u32),
            standby_after,
            starts: StartLine::default(),
            progressed: Arc::default(),
            active: Notify::new(),
        })
    }
}
