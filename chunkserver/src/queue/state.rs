//! What waits at a drive, and what each completion changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use roaring::RoaringBitmap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::read_order::ReadQueue;
use super::request::{Answer, Flight, Job, Read, Reply, Write};
use super::rest::Rest;
use super::slots::Slots;
use super::turns::Turns;
use super::{Class, Condition, Counters, Fault, Geometry, QueueContext, Span};
use crate::device::{AlignedBuf, ZonedDevice};

/// What a zone's writer can see of it.
#[derive(Clone, Default)]
pub(super) struct Mark {
    pub flushed: u64,
    pub fault: Option<Fault>,
}

/// One zone, from its reset to its last write and flush.
pub(super) struct Stream {
    pub zone: u32,
    pub class: Class,
    pub opened: Instant,
    mark: watch::Sender<Mark>,
    /// It holds an active slot, or did.
    pub granted: bool,
    /// A request of its own is at the drive.
    pub busy: bool,
    pub written: u64,
    pub announced: u64,
    pub ready: BTreeMap<u64, Write>,
    /// Offsets at which someone waits for a flush.
    pub wants: BTreeSet<u64>,
    /// Reads of what is announced and not yet written.
    parked: Vec<Read>,
    pub closed: bool,
    /// It sends the drive nothing more, and has given its slot back.
    pub is_done: bool,
    abandoned: bool,
}

impl Stream {
    pub(super) fn new(zone: u32, class: Class, mark: watch::Sender<Mark>) -> Self {
        Self {
            zone,
            class,
            opened: Instant::now(),
            mark,
            granted: false,
            busy: false,
            written: 0,
            announced: 0,
            ready: BTreeMap::new(),
            wants: BTreeSet::new(),
            parked: Vec::new(),
            closed: false,
            is_done: false,
            abandoned: false,
        }
    }
}

pub(super) struct State {
    pub context: Arc<QueueContext>,
    pub rotational: bool,
    pub slots: Slots,
    pub geometry: Arc<Geometry>,
    /// The queue has not broken since `geometry` was reported.
    pub is_reported: bool,
    pub condition: Condition,
    pub fault: Option<Fault>,
    /// Zones that need a reset before they are written.
    pub dirty: RoaringBitmap,
    pub discards: RoaringBitmap,
    pub streams: BTreeMap<u64, Stream>,
    /// Foreground, then background.
    pub reads: [ReadQueue; 2],
    pub prepare: Option<Reply<()>>,
    pub report: Option<Reply<Geometry>>,
    pub in_flight: BTreeMap<u64, Flight>,
    pub next_id: u64,
    pub turns: Turns,
    pub flush_wanted_since: Option<Instant>,
    /// The store wants a flush, whether or not any zone does.
    pub is_flush_asked: bool,
    /// The store wants to know whether the drive is still attached.
    pub is_check_asked: bool,
    pub rest: Rest,
    pub flush_time: Duration,
    pub read_latency: Duration,
    pub counters: Counters,
    pub busy_since: Instant,
    backlog: Arc<AtomicU64>,
}

/// A slice would keep a long gap in memory that nobody has accounted for.
fn without_gap(data: Bytes, gap_bytes: usize) -> Bytes {
    let wanted = data.slice(gap_bytes..);
    if gap_bytes <= wanted.len() / 16 {
        return wanted;
    }
    let mut copy = AlignedBuf::new(wanted.len());
    copy.copy_from_slice(&wanted);
    copy.freeze()
}

impl State {
    pub(super) fn new(
        device: &dyn ZonedDevice,
        geometry: Geometry,
        context: Arc<QueueContext>,
        backlog: Arc<AtomicU64>,
    ) -> Self {
        let info = device.info();
        Self {
            rotational: info.rotational,
            slots: Slots::new(device, &geometry),
            is_reported: true,
            dirty: geometry.written.clone(),
            geometry: Arc::new(geometry),
            condition: Condition::Readable,
            fault: None,
            discards: RoaringBitmap::new(),
            streams: BTreeMap::new(),
            reads: Default::default(),
            prepare: None,
            report: None,
            in_flight: BTreeMap::new(),
            next_id: 0,
            turns: Turns::default(),
            flush_wanted_since: None,
            is_flush_asked: false,
            is_check_asked: false,
            rest: Rest::new(),
            flush_time: Duration::from_millis(if info.rotational { 10 } else { 1 }),
            read_latency: Duration::from_millis(100),
            counters: Counters::default(),
            busy_since: Instant::now(),
            context,
            backlog,
        }
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub(super) fn counters_now(&self) -> Counters {
        let running = if self.in_flight.is_empty() || self.rest.is_excused(Instant::now()) {
            Duration::ZERO
        } else {
            self.busy_since.elapsed()
        };
        Counters {
            busy: self.counters.at_work + running,
            ..self.counters
        }
    }

    fn refusal(&self) -> Option<Fault> {
        match self.condition {
            Condition::Hung => Some(Fault::TimedOut),
            Condition::Detached => Some(Fault::Detached),
            _ => None,
        }
    }

    pub(super) fn add_read(&mut self, read: Read) {
        if let Some(fault) = self.refusal() {
            let _ = read.reply.send(Err(fault));
            return;
        }
        let end = read.offset + read.length as u64;
        let unwritten = (self.streams.values_mut())
            .find(|stream| stream.zone == read.zone && stream.written < end.min(stream.announced));
        match unwritten {
            Some(stream) => stream.parked.push(read),
            None => {
                self.backlog
                    .fetch_add(read.length as u64, Ordering::Relaxed);
                let id = self.new_id();
                self.reads[usize::from(read.class == Class::Background)].push(id, read);
            }
        }
    }

    pub(super) fn relieve(&self, bytes: u64) {
        self.backlog.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub(super) fn add_prepare(&mut self, reply: Reply<()>) {
        match self.refusal() {
            Some(fault) => drop(reply.send(Err(fault))),
            None if self.condition == Condition::Writable => drop(reply.send(Ok(()))),
            None => self.prepare = Some(reply),
        }
    }

    pub(super) fn add_report(&mut self, reply: Reply<Geometry>) {
        self.report = self.refusal().is_none().then_some(reply);
    }

    pub(super) fn add_stream(&mut self, stream: Stream) -> u64 {
        let id = self.new_id();
        self.discards.remove(stream.zone);
        if self.condition == Condition::Writable {
            self.streams.insert(id, stream);
        } else {
            let fault = self.refusal().unwrap_or(Fault::Abandoned);
            stream.mark.send_modify(|mark| mark.fault = Some(fault));
            self.context.progressed.notify_one();
        }
        id
    }

    pub(super) fn announce(&mut self, id: u64, end: u64) {
        if let Some(stream) = self
            .streams
            .get_mut(&id)
            .filter(|stream| stream.announced < end)
        {
            self.backlog
                .fetch_add(end - stream.announced, Ordering::Relaxed);
            stream.announced = end;
        }
    }

    pub(super) fn add_write(&mut self, id: u64, offset: u64, write: Write) {
        self.announce(id, offset + write.length);
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.ready.insert(offset, write);
        }
    }

    pub(super) fn want_flushed(&mut self, id: u64, end: u64) {
        if let Some(stream) = self
            .streams
            .get_mut(&id)
            .filter(|stream| stream.mark.borrow().flushed < end)
        {
            stream.wants.insert(end);
        }
    }

    pub(super) fn abandon_stream(&mut self, id: u64) {
        let flying = self.in_flight.values().find_map(|flight| match flight.job {
            Job::Write { stream, length, .. } if stream == id => Some(length),
            _ => None,
        });
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let end = stream.written + flying.unwrap_or(0);
        self.backlog
            .fetch_sub(stream.announced - end, Ordering::Relaxed);
        stream.announced = end;
        stream.closed = true;
        stream.abandoned = true;
        stream.ready.clear();
        stream.parked.clear();
        stream.wants.retain(|&want| want <= end);
        stream.is_done |= !stream.granted;
        self.forget_done_streams();
    }

    pub(super) fn forget_done_streams(&mut self) {
        self.streams
            .retain(|_, stream| !(stream.abandoned && stream.is_done && stream.wants.is_empty()));
    }

    /// Breaks the queue.
    pub(super) fn fail(&mut self, fault: Fault) {
        if self.condition == Condition::Detached {
            return;
        }
        self.condition = match fault {
            Fault::Detached => Condition::Detached,
            Fault::TimedOut if !self.in_flight.is_empty() => Condition::Hung,
            _ if self.condition == Condition::Hung => Condition::Hung,
            _ => Condition::Readable,
        };
        self.counters.errors += u64::from(fault == Fault::TimedOut);
        self.flush_wanted_since = None;
        self.is_reported = false;
        for stream in std::mem::take(&mut self.streams).into_values() {
            self.relieve(stream.announced - stream.written);
            stream
                .mark
                .send_modify(|mark| mark.fault = Some(fault.clone()));
        }
        let reads_too = self.refusal().is_some();
        let mut dropped_bytes = 0;
        for flight in self.in_flight.values_mut() {
            match &flight.job {
                Job::Read(read) if reads_too => dropped_bytes += read.length as u64,
                Job::Read(_) => continue,
                _ => {}
            }
            flight.job = Job::Forsaken;
        }
        if reads_too {
            dropped_bytes += self.reads.iter_mut().map(ReadQueue::clear).sum::<u64>();
            self.prepare = None;
        }
        self.relieve(dropped_bytes);
        self.fault = Some(fault);
        self.context.progressed.notify_one();
    }

    pub(super) fn complete(&mut self, id: u64, result: Result<Answer, Fault>) {
        let flight = self
            .in_flight
            .remove(&id)
            .expect("a request completes once");
        let mut span = Span {
            started: flight.started,
            ended: Instant::now(),
        };
        let proves_spinning = match &flight.job {
            Job::Read(_) => true,
            Job::Flush(covered) => covered.iter().any(|&(_, written)| written > 0),
            _ => false,
        };
        if self
            .rest
            .end_request(span.started, span.ended, proves_spinning)
        {
            span.started = span.ended;
            self.busy_since = span.ended;
        }
        let worked = span.ended - std::mem::replace(&mut self.busy_since, span.ended);
        self.counters.at_work += worked;
        if flight.class == Class::Client {
            self.counters.for_clients += worked;
        }
        if self.in_flight.is_empty() && self.condition == Condition::Hung {
            self.condition = Condition::Readable;
            self.context.active.notify_one();
        }
        let is_read = matches!(flight.job, Job::Read(_));
        self.turns.charge(
            flight.class,
            is_read,
            span.ended - span.started,
            self.context.background_share,
        );
        self.counters.errors += u64::from(result.as_ref().is_err_and(|f| !f.is_the_hosts()));
        match (flight.job, result) {
            (Job::Read(read), result) => self.complete_read(read, result, span),
            (Job::Forsaken, Err(Fault::Detached)) => self.fail(Fault::Detached),
            (Job::Forsaken, _) => {}
            (job, Err(fault)) => {
                self.fail(fault.clone());
                if let Job::Report(reply) | Job::Prepare(reply) = job {
                    let _ = reply.send(Err(fault));
                }
            }
            (job, Ok(answer)) => self.complete_change(job, answer, span),
        }
    }

    fn complete_read(&mut self, read: Read, result: Result<Answer, Fault>, span: Span) {
        self.relieve(read.length as u64);
        let result = match result {
            Ok(Answer::Data(data)) if data.len() == read.gap_bytes + read.length => {
                Ok((without_gap(data, read.gap_bytes), span))
            }
            // The fault may lie in the gap. The head has passed that, so the next try leaves it out.
            Err(Fault::Io(_)) if read.gap_bytes > 0 => return self.add_read(read),
            Ok(_) => Err(Fault::Io("the drive returned a short read".into())),
            Err(fault) => Err(fault),
        };
        match &result {
            Ok(_) => {
                self.counters.read_ops += 1;
                self.counters.read_bytes += (read.gap_bytes + read.length) as u64;
                self.count_time(read.queued, span);
                if read.class == Class::Client {
                    let since = self
                        .rest
                        .spun_up_at
                        .map_or(read.queued, |at| at.max(read.queued));
                    self.read_latency = (self.read_latency * 7 + (span.ended - since)) / 8;
                }
            }
            Err(Fault::Detached) => self.fail(Fault::Detached),
            Err(_) => {}
        }
        let _ = read.reply.send(result);
    }

    fn count_time(&mut self, queued: Instant, span: Span) {
        self.counters.queued += span.started - queued;
        self.counters.at_device += span.ended - span.started;
    }

    /// A job that `fail` did not forsake still has its stream.
    fn stream_idle(&mut self, id: u64) -> &mut Stream {
        let stream = self.streams.get_mut(&id).expect("a busy stream is kept");
        stream.busy = false;
        stream
    }

    fn complete_change(&mut self, job: Job, answer: Answer, span: Span) {
        match job {
            Job::Write {
                stream,
                length,
                replies,
            } => {
                let stream = self.stream_idle(stream);
                stream.written += length;
                let parked = std::mem::take(&mut stream.parked);
                parked.into_iter().for_each(|read| self.add_read(read));
                self.relieve(length);
                self.counters.write_ops += 1;
                self.counters.write_bytes += length;
                self.count_time(replies[0].0, span);
                replies
                    .into_iter()
                    .for_each(|(_, reply)| drop(reply.send(Ok(span))));
            }
            Job::Reset { stream, zone } => {
                self.dirty.remove(zone);
                self.slots.free(zone);
                if let Some(stream) = stream {
                    self.stream_idle(stream);
                }
            }
            Job::Pad { stream } => self.stream_idle(stream).is_done = true,
            Job::Finish { zone } => self.slots.free(zone),
            Job::Flush(covered) => {
                self.counters.flush_ops += 1;
                self.flush_time = (self.flush_time * 3 + (span.ended - span.started)) / 4;
                for (id, written) in covered {
                    if let Some(stream) = self.streams.get_mut(&id) {
                        stream.wants.retain(|&want| want > written);
                        stream.mark.send_if_modified(|mark| {
                            std::mem::replace(&mut mark.flushed, written) != written
                        });
                    }
                }
                self.context.progressed.notify_one();
            }
            Job::Report(reply) => {
                if let Answer::Zones(geometry) = answer {
                    // A zone whose first write failed may look empty, and still needs its reset.
                    self.dirty |= &geometry.written;
                    self.slots.take_in(&geometry);
                    self.geometry = Arc::new(geometry);
                    self.is_reported = true;
                }
                self.prepare.get_or_insert(reply);
            }
            Job::Prepare(reply) => {
                self.discards &= &self.geometry.usable;
                self.condition = Condition::Writable;
                let _ = reply.send(Ok(()));
            }
            Job::Read(_) | Job::Forsaken => unreachable!("handled by `complete`"),
        }
        self.forget_done_streams();
    }
}
