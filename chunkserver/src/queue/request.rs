//! A request on its way through a queue: as it waits, at the drive, and with its answer.

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Class, Fault, Geometry, Span};

pub(super) type Reply<T> = oneshot::Sender<Result<T, Fault>>;

pub(super) struct Read {
    pub zone: u32,
    pub offset: u64,
    pub length: usize,
    pub class: Class,
    pub queued: Instant,
    pub reply: Reply<(Bytes, Span)>,
    /// How much the drive was asked for before `offset`, so that it need not stop reading.
    pub gap_bytes: usize,
}

pub(super) struct Write {
    pub parts: Vec<Bytes>,
    pub length: u64,
    pub queued: Instant,
    pub reply: Reply<Span>,
}

/// A request as the drive takes it.
pub(super) enum Request {
    Read {
        zone: u32,
        offset: u64,
        length: usize,
    },
    Write {
        zone: u32,
        offset: u64,
        parts: Vec<Bytes>,
    },
    Reset(u32),
    Finish(u32),
    Flush,
    Report,
}

/// A request at the drive.
pub(super) struct Flight {
    pub started: Instant,
    pub class: Class,
    pub job: Job,
}

pub(super) enum Job {
    Read(Read),
    Write {
        stream: u64,
        length: u64,
        replies: Vec<(Instant, Reply<Span>)>,
    },
    Reset {
        stream: Option<u64>,
        zone: u32,
    },
    /// Fills the last few blocks of a closed stream's zone.
    Pad {
        stream: u64,
    },
    Finish {
        zone: u32,
    },
    /// Covers each stream up to what had been written when it started.
    Flush(Vec<(u64, u64)>),
    /// The first step of preparing a queue that has broken.
    Report(Reply<()>),
    /// The flush that makes the queue writable.
    Prepare(Reply<()>),
    /// Its waiters have been failed already.
    Forsaken,
}

/// What a request brought back.
pub(super) enum Answer {
    Done,
    Data(Bytes),
    Zones(Geometry),
}
