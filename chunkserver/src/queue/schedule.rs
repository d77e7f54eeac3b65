//! Which request goes to the drive next.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::state::{Flight, Job, Read, State};
use super::{Class, Condition};
use crate::device::AlignedBuf;

/// How long one kind of work keeps a drive that another kind wants, so that both run sequentially.
const SLICE_SECONDS: f64 = 0.05;
/// The same between background reads and writes, which no client waits for.
const BACKGROUND_RUN: Duration = Duration::from_millis(500);
/// A read that has waited this long goes ahead of the elevator.
const READ_DEADLINE: Duration = Duration::from_secs(1);
/// A sweep through one zone is not broken for an overdue read before it has lasted this long.
const SWEEP_MIN: Duration = Duration::from_millis(200);
/// A read this close ahead of the head belongs to the same sweep.
const SWEEP_GAP_BYTES: u64 = 2 << 20;
/// Contiguous writes are merged until they have this much. A longer request would give its memory
/// back late, and count as backlog when the drive has nearly done it.
const MERGE_BYTES: u64 = 4 << 20;
/// After a seek, clients' writes to that zone go ahead of older ones until this much has moved.
const RUN_BYTES: u64 = 12 << 20;
/// Requests at once to a drive without seeks.
const SOLID_STATE_DEPTH: usize = 8;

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

/// Waiting reads, by position and by age.
#[derive(Default)]
pub(super) struct ReadQueue {
    by_position: BTreeMap<(u32, u64, u64), Read>,
    by_age: BTreeMap<u64, (u32, u64)>,
    /// Where the last of them ended.
    head: (u32, u64),
    sweep_started: Option<Instant>,
}

impl ReadQueue {
    pub(super) fn push(&mut self, id: u64, read: Read) {
        self.by_age.insert(id, (read.zone, read.offset));
        self.by_position.insert((read.zone, read.offset, id), read);
    }

    /// Drops them all, and says how many bytes they asked for.
    pub(super) fn clear(&mut self) -> u64 {
        self.by_age.clear();
        std::mem::take(&mut self.by_position)
            .values()
            .map(|read| read.length as u64)
            .sum()
    }

    fn ahead(&self) -> Option<(u32, u64, u64)> {
        self.by_position
            .range((self.head.0, self.head.1, 0)..)
            .next()
            .map(|(&key, _)| key)
    }

    fn continues_sweep(&self, (zone, offset, _): (u32, u64, u64)) -> bool {
        zone == self.head.0 && (self.head.1..self.head.1 + SWEEP_GAP_BYTES).contains(&offset)
    }

    fn pop(&mut self, now: Instant, elevator: bool) -> Option<Read> {
        let (&id, &(zone, offset)) = self.by_age.first_key_value()?;
        let oldest = (zone, offset, id);
        let next = self.ahead().or(self.by_position.keys().next().copied())?;
        let young_sweep = self.continues_sweep(next)
            && self
                .sweep_started
                .is_some_and(|start| now - start < SWEEP_MIN);
        let overdue = now - self.by_position[&oldest].queued > READ_DEADLINE;
        let key = if !elevator || (overdue && !young_sweep) {
            oldest
        } else {
            next
        };
        if !self.continues_sweep(key) {
            self.sweep_started = Some(now);
        }
        self.by_age.remove(&key.2);
        let read = self.by_position.remove(&key)?;
        self.head = (read.zone, read.offset + read.length as u64);
        Some(read)
    }
}

/// Shares time between a first and a second kind of work while both want it.
#[derive(Default)]
struct Balance {
    /// Seconds that the second kind is owed.
    owed: f64,
    second_runs: bool,
    contended: bool,
}

impl Balance {
    fn second_goes(&mut self, first_waits: bool, second_waits: bool) -> bool {
        self.contended = first_waits && second_waits;
        self.second_runs = match (self.contended, self.second_runs) {
            (false, _) => second_waits,
            (true, true) => self.owed > -SLICE_SECONDS,
            (true, false) => self.owed > 0.0,
        };
        self.second_runs
    }

    fn charge(&mut self, second: bool, seconds: f64, share: f64) {
        // Time that the second kind takes unopposed counts too, or it would take a whole slice
        // whenever the first paused for a moment.
        if second {
            self.owed = (self.owed - seconds).max(-2.0 * SLICE_SECONDS);
        } else if self.contended {
            self.owed = (self.owed + seconds * share / (1.0 - share).max(0.001)).min(1.0);
        }
    }
}

/// Keeps background work to reads, or to writes, until there are no more or the run is long enough.
#[derive(Default)]
struct BackgroundRun {
    is_reading: bool,
    time: Duration,
}

impl BackgroundRun {
    fn writes_go(&self, reads_wait: bool, writes_wait: bool) -> bool {
        let is_over = self.time >= BACKGROUND_RUN;
        let wants_writes = if self.is_reading { is_over } else { !is_over };
        !reads_wait || (writes_wait && wants_writes)
    }

    fn charge(&mut self, is_read: bool, time: Duration) {
        if std::mem::replace(&mut self.is_reading, is_read) != is_read {
            self.time = Duration::ZERO;
        }
        self.time += time;
    }
}

/// Whose turn it is.
#[derive(Default)]
pub(super) struct Turns {
    /// Foreground against background.
    classes: Balance,
    /// Reads against writes, within each of those.
    foreground: Balance,
    background: BackgroundRun,
    /// Where the last read or write ended.
    head: (u32, u64),
    /// What has moved since the last seek.
    run_bytes: u64,
}

impl Turns {
    pub(super) fn charge(
        &mut self,
        class: Class,
        is_read: bool,
        time: Duration,
        background_share: f64,
    ) {
        let background = class == Class::Background;
        self.classes
            .charge(background, time.as_secs_f64(), background_share);
        if background {
            self.background.charge(is_read, time);
        } else {
            self.foreground.charge(!is_read, time.as_secs_f64(), 0.5);
        }
    }
}

impl State {
    /// Takes the next request, if the drive can have one now.
    pub(super) fn dispatch(&mut self) -> Option<(u64, Request)> {
        let now = Instant::now();
        let (class, job, request) = self.choose(now)?;
        let moved = match &request {
            Request::Read {
                zone,
                offset,
                length,
            } => Some((*zone, *offset, *length as u64)),
            Request::Write {
                zone,
                offset,
                parts,
            } => Some((
                *zone,
                *offset,
                parts.iter().map(|part| part.len() as u64).sum(),
            )),
            _ => None,
        };
        if let Some((zone, offset, length)) = moved {
            let seeks = self.turns.head != (zone, offset);
            self.counters.seeks += u64::from(seeks);
            self.turns.run_bytes = length + if seeks { 0 } else { self.turns.run_bytes };
            let at_end = offset + length == self.geometry.zone_bytes;
            self.turns.head = if at_end {
                (zone + 1, 0)
            } else {
                (zone, offset + length)
            };
        }
        if self.in_flight.is_empty() {
            self.busy_since = now;
            self.context.active.notify_one();
        }
        let id = self.new_id();
        self.in_flight.insert(
            id,
            Flight {
                started: now,
                class,
                job,
            },
        );
        Some((id, request))
    }

    fn choose(&mut self, now: Instant) -> Option<(Class, Job, Request)> {
        if matches!(self.condition, Condition::Hung | Condition::Gone) {
            return None;
        }
        if self.prepare.is_some() {
            let reply = self.prepare.take_if(|_| self.in_flight.is_empty())?;
            return Some(match self.is_reported {
                true => (Class::Urgent, Job::Prepare(reply), Request::Flush),
                false => (Class::Urgent, Job::Report(reply), Request::Report),
            });
        }
        self.end_streams();
        let wants_slot = self.grant_slots();
        let flush_due = self
            .flush_deadline(now)
            .is_some_and(|deadline| deadline <= now);
        if self.in_flight.len()
            >= if self.rotational {
                1
            } else {
                SOLID_STATE_DEPTH
            }
        {
            return None;
        }
        if flush_due {
            (self.flush_wanted_since, self.is_flush_asked) = (None, false);
            let covered = self
                .streams
                .iter()
                .map(|(&id, stream)| (id, stream.written));
            return Some((Class::Urgent, Job::Flush(covered.collect()), Request::Flush));
        }
        if let Some(class) = wants_slot
            && let Some((job, request)) = self.free_slot()
        {
            return Some((class, job, request));
        }
        loop {
            let streams = [false, true].map(|background| self.oldest_stream(background));
            let discard = self.next_discard();
            let writes = [
                streams[0].is_some(),
                streams[1].is_some() || discard.is_some(),
            ];
            let reads = [0, 1].map(|class| !self.reads[class].by_age.is_empty());
            let waits = [0, 1].map(|class| reads[class] || writes[class]);
            if waits == [false; 2] {
                return None;
            }
            let class = usize::from(self.turns.classes.second_goes(waits[0], waits[1]));
            let writes_go = if class == 0 {
                self.turns.foreground.second_goes(reads[0], writes[0])
            } else {
                self.turns.background.writes_go(reads[1], writes[1])
            };
            if writes_go {
                return Some(match (streams[class], discard) {
                    (Some(id), _) => self.advance_stream(id),
                    (None, zone) => {
                        let zone = zone?;
                        self.discards.remove(zone);
                        (
                            Class::Background,
                            Job::Reset { stream: None, zone },
                            Request::Reset(zone),
                        )
                    }
                });
            }
            let read = self.reads[class].pop(now, self.rotational)?;
            if read.reply.is_closed() {
                self.relieve(read.length as u64);
                continue;
            }
            let request = Request::Read {
                zone: read.zone,
                offset: read.offset,
                length: read.length,
            };
            return Some((read.class, Job::Read(read), request));
        }
    }

    fn oldest_stream(&self, background: bool) -> Option<u64> {
        let waiting = self.streams.iter().filter_map(|(&id, stream)| {
            if !stream.granted
                || stream.busy
                || stream.is_done
                || (stream.class == Class::Background) != background
            {
                return None;
            }
            let write = stream.ready.get(&stream.written).map(|write| write.queued);
            let since = write.or(stream.is_drained().then_some(stream.opened))?;
            // The write that continues the last saves a seek.
            let continues = self.turns.head == (stream.zone, stream.written);
            let has_turn = continues && !background && self.turns.run_bytes < RUN_BYTES;
            Some((
                stream.class != Class::Urgent,
                !has_turn,
                since,
                !continues,
                id,
            ))
        });
        waiting.min().map(|(.., id)| id)
    }

    fn next_discard(&mut self) -> Option<u32> {
        if self.condition != Condition::Writable {
            return None;
        }
        while let Some(zone) = self.discards.min() {
            if self.dirty.contains(zone) {
                let in_use = self
                    .streams
                    .values()
                    .any(|stream| stream.zone == zone && !stream.is_done)
                    || self.is_changing(zone)
                    || self
                        .in_flight
                        .values()
                        .any(|flight| matches!(flight.job, Job::Reset { .. }));
                return (!in_use).then_some(zone);
            }
            self.discards.remove(zone);
        }
        None
    }

    /// A zone's next step: reset, write as much as is contiguous, or pad it.
    fn advance_stream(&mut self, id: u64) -> (Class, Job, Request) {
        let stream = self.streams.get_mut(&id).expect("chosen from the streams");
        let (zone, offset, class) = (stream.zone, stream.written, stream.class);
        stream.busy = true;
        if offset == 0 && !self.dirty.insert(zone) {
            return (
                class,
                Job::Reset {
                    stream: Some(id),
                    zone,
                },
                Request::Reset(zone),
            );
        }
        let (mut parts, mut replies, mut length) = (Vec::new(), Vec::new(), 0);
        while length < MERGE_BYTES
            && parts.len() < 512
            && let Some(write) = stream.ready.remove(&(offset + length))
        {
            length += write.length;
            parts.extend(write.parts);
            replies.push((write.queued, write.reply));
        }
        if parts.is_empty() {
            let rest = (self.geometry.zone_bytes - offset) as usize;
            let parts = vec![AlignedBuf::join(Vec::new(), rest)];
            let request = Request::Write {
                zone,
                offset,
                parts,
            };
            return (class, Job::Pad { stream: id }, request);
        }
        (
            class,
            Job::Write {
                stream: id,
                length,
                replies,
            },
            Request::Write {
                zone,
                offset,
                parts,
            },
        )
    }
}
