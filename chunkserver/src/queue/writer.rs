//! The handle through which one zone is filled.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::request::Write;
use super::state::{Mark, Stream};
use super::{Class, Fault, Queue, Span, answered};

/// Appends to one zone. Writes may be queued in any order, and reach the drive in order.
/// Dropping it abandons what is still queued, and closes the zone.
pub(crate) struct ZoneWriter {
    queue: Queue,
    id: u64,
    mark: watch::Receiver<Mark>,
}

impl ZoneWriter {
    pub(super) fn open(queue: Queue, zone: u32, class: Class) -> Self {
        let (sender, mark) = watch::channel(Mark::default());
        let id = queue.change(|state| state.add_stream(Stream::new(zone, class, sender)));
        Self { queue, id, mark }
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Says that writes up to `end` will come. Reads of them wait, and so do flushes that can.
    pub(crate) fn announce(&self, end: u64) {
        self.queue.0.state.lock().announce(self.id, end);
        self.queue.0.last_stream.store(self.id, Ordering::Relaxed);
    }

    /// Whether the drive would have to come back from another zone for a write announced now.
    pub(crate) fn needs_seek(&self) -> bool {
        let queue = &self.queue.0;
        queue.info.rotational && queue.last_stream.load(Ordering::Relaxed) != self.id
    }

    /// Queues a write at once.
    pub(crate) fn write(
        &self,
        offset: u64,
        parts: Vec<Bytes>,
    ) -> impl Future<Output = Result<Span, Fault>> + Send + use<> {
        let (reply, answer) = oneshot::channel();
        let length = parts.iter().map(|part| part.len() as u64).sum();
        let write = Write {
            parts,
            length,
            queued: Instant::now(),
            reply,
        };
        self.queue
            .change(|state| state.add_write(self.id, offset, write));
        answered(answer)
    }

    /// Says that nothing more will be announced, so the zone can give up its active slot.
    pub(crate) fn close(&self) {
        self.queue.change(|state| {
            state
                .streams
                .get_mut(&self.id)
                .map(|stream| stream.closed = true)
        });
    }

    /// Asks for a flush once the zone is written up to `end`.
    pub(crate) fn want_flushed(&self, end: u64) {
        if self.flushed() < end {
            self.queue.change(|state| state.want_flushed(self.id, end));
        }
    }

    /// Asks for that flush at once, and waits for it.
    pub(crate) fn sync(&self, end: u64) -> impl Future<Output = Result<(), Fault>> + Send + use<> {
        self.want_flushed(end);
        let mut mark = self.mark.clone();
        async move {
            match mark
                .wait_for(|mark| mark.flushed >= end || mark.fault.is_some())
                .await
            {
                Ok(mark) if mark.flushed >= end => Ok(()),
                Ok(mark) => Err(mark.fault.clone().unwrap_or(Fault::Abandoned)),
                Err(_) => Err(Fault::Abandoned),
            }
        }
    }

    /// How much of the zone survives power loss.
    pub(crate) fn flushed(&self) -> u64 {
        self.mark.borrow().flushed
    }

    /// Why the zone takes no more. After this, `flushed` is final.
    pub(crate) fn fault(&self) -> Option<Fault> {
        self.mark.borrow().fault.clone()
    }
}

impl Drop for ZoneWriter {
    fn drop(&mut self) {
        self.queue.change(|state| state.abandon_stream(self.id));
    }
}
