//! The one queue in front of each drive: order, merging, flushes and zone limits.
//!
//! Failure has one shape. A write, reset, finish or flush that fails *breaks* the queue: every
//! zone being written ends at its last flushed offset, and nothing more is written until
//! [`Queue::prepare`] succeeds. Reads go on.

mod flush;
mod geometry;
mod grants;
mod motor;
mod read_order;
mod request;
mod rest;
mod schedule;
mod slots;
mod starts;
mod state;
mod task;
#[cfg(test)]
mod tests;
mod turns;
mod values;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

pub(crate) use geometry::Geometry;
use request::Read;
pub(crate) use rest::SPIN_UP_MAX;
use state::State;
pub(crate) use values::{Class, Condition, Counters, Fault, FlushSpacing, QueueContext, Span};
pub(crate) use writer::ZoneWriter;

use crate::device::{BLOCK_BYTES, DeviceInfo, ZonedDevice};

/// A handle on one drive's queue.
#[derive(Clone)]
pub(crate) struct Queue(Arc<Inner>);

struct Inner {
    name: String,
    info: DeviceInfo,
    state: Mutex<State>,
    wake: Notify,
    /// Bytes announced or asked for and not yet transferred, to be read without the lock.
    backlog: Arc<AtomicU64>,
    /// The stream that last announced a write.
    last_stream: AtomicU64,
}

impl Queue {
    /// Makes a queue, and the task that serves it. The task alone holds the drive, which must not
    /// have changed since it was reported as `geometry`.
    pub(crate) fn new(
        name: String,
        device: Arc<dyn ZonedDevice>,
        geometry: Geometry,
        context: Arc<QueueContext>,
    ) -> (Self, impl Future<Output = ()> + Send + 'static) {
        let info = device.info().clone();
        let backlog = Arc::new(AtomicU64::new(0));
        let state = Mutex::new(State::new(&*device, geometry, context, backlog.clone()));
        let queue = Self(Arc::new(Inner {
            name,
            info,
            state,
            wake: Notify::new(),
            backlog,
            last_stream: AtomicU64::new(0),
        }));
        (queue.clone(), task::serve(queue, device))
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.0.state.lock());
        self.0.wake.notify_one();
        result
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    pub(crate) fn geometry(&self) -> Arc<Geometry> {
        self.0.state.lock().geometry.clone()
    }

    pub(crate) fn condition(&self) -> Condition {
        self.0.state.lock().condition
    }

    /// What last broke the queue, once.
    pub(crate) fn take_fault(&self) -> Option<Fault> {
        self.0.state.lock().fault.take()
    }

    pub(crate) fn backlog_bytes(&self) -> u64 {
        self.0.backlog.load(Ordering::Relaxed)
    }

    pub(crate) fn counters(&self) -> Counters {
        self.0.state.lock().counters_now()
    }

    /// The usual time of a client's read, waiting included.
    pub(crate) fn read_latency(&self) -> Duration {
        self.0.state.lock().read_latency
    }

    /// How long the drive has gone without answering, if it has a request. No request of the queue
    /// is more than one call to the drive, so a drive that is slowly getting on is not silent.
    /// Nor is one that may be spinning up.
    pub(crate) fn silence(&self) -> Option<Duration> {
        let state = self.0.state.lock();
        let oldest = state.in_flight.values().next()?;
        Some(state.rest.silence(oldest.started))
    }

    /// Whether the store has stopped the drive, and it is not ready again.
    pub(crate) fn is_in_standby(&self) -> bool {
        self.0.state.lock().rest.is_stopped
    }

    /// Whether a request may be waiting for the drive to spin up.
    pub(crate) fn may_be_spinning_up(&self) -> bool {
        let state = self.0.state.lock();
        !state.in_flight.is_empty() && state.rest.is_excused(Instant::now())
    }

    /// Asks the host whether the drive is still there. The drive itself gets no request.
    pub(crate) fn check_attached(&self) {
        self.change(|state| state.is_check_asked = true);
    }

    /// Queues a read at once. One of bytes that are still queued for writing waits for them.
    pub(crate) fn read(
        &self,
        zone: u32,
        offset: u64,
        length: usize,
        class: Class,
    ) -> impl Future<Output = Result<(Bytes, Span), Fault>> + Send + Unpin + use<> {
        let (reply, answer) = oneshot::channel();
        let queued = Instant::now();
        self.change(|state| {
            state.add_read(Read {
                zone,
                offset,
                length,
                class,
                queued,
                reply,
                gap_bytes: 0,
            })
        });
        answered(answer)
    }

    /// Starts a zone afresh: it is reset if need be, and waits its turn for an active slot.
    pub(crate) fn open_zone(&self, zone: u32, class: Class) -> ZoneWriter {
        ZoneWriter::open(self.clone(), zone, class)
    }

    /// Gives the drive a read and a flush, which show whether it is still there. Only a flush
    /// notices that the file of an emulated drive has been deleted.
    pub(crate) fn ping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.change(|state| state.is_flush_asked = state.condition == Condition::Writable);
        let read = self.read(
            self.geometry().root_zones[0],
            0,
            BLOCK_BYTES,
            Class::Background,
        );
        futures::FutureExt::map(read, drop)
    }

    /// Resets a zone when there is time.
    pub(crate) fn discard(&self, zone: u32) {
        self.change(|state| state.discards.insert(zone));
    }

    /// Makes the queue writable: reports the zones if the queue has broken, and flushes.
    pub(crate) fn prepare(&self) -> impl Future<Output = Result<(), Fault>> + Send + use<> {
        let (reply, answer) = oneshot::channel();
        self.change(|state| state.add_prepare(reply));
        answered(answer)
    }

    /// Reports the zones, and changes nothing. It takes seconds on a large drive, so other requests
    /// go on beside it.
    pub(crate) fn report(&self) -> impl Future<Output = Result<Geometry, Fault>> + Send + use<> {
        let (reply, answer) = oneshot::channel();
        self.change(|state| state.add_report(reply));
        answered(answer)
    }

    /// Ends every zone being written.
    pub(crate) fn end_writes(&self) {
        self.change(|state| state.fail(Fault::Abandoned));
    }

    /// Fails everything, including what the drive has not answered.
    pub(crate) fn time_out(&self) {
        self.change(|state| state.fail(Fault::TimedOut));
    }

    /// Fails everything and lets go of the drive.
    pub(crate) fn release(&self) {
        self.change(|state| state.fail(Fault::Detached));
    }
}

fn answered<T>(
    answer: oneshot::Receiver<Result<T, Fault>>,
) -> impl Future<Output = Result<T, Fault>> + Unpin {
    futures::FutureExt::map(answer, |answer| answer.unwrap_or(Err(Fault::Abandoned)))
}

impl std::ops::Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            write_ops: self.write_ops + other.write_ops,
            write_bytes: self.write_bytes + other.write_bytes,
            read_ops: self.read_ops + other.read_ops,
            read_bytes: self.read_bytes + other.read_bytes,
            flush_ops: self.flush_ops + other.flush_ops,
            seeks: self.seeks + other.seeks,
            errors: self.errors + other.errors,
            starts: self.starts + other.starts,
            busy: self.busy + other.busy,
            at_work: self.at_work + other.at_work,
            for_clients: self.for_clients + other.for_clients,
            queued: self.queued + other.queued,
            at_device: self.at_device + other.at_device,
        }
    }
}
