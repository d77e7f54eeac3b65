//! Which request goes to the drive next.

use tokio::time::Instant;

use super::request::{Flight, Job, Read, Request};
use super::state::State;
use super::{Class, Condition};
use crate::device::AlignedBuf;

/// Contiguous writes are merged until they have this much. A longer request would give its memory
/// back late, and count as backlog when the drive has nearly done it.
const MERGE_BYTES: u64 = 4 << 20;
/// After a seek, clients' writes to that zone go ahead of older ones until this much has moved.
const RUN_BYTES: u64 = 12 << 20;
/// Half a revolution passes about this much.
const GAP_BYTES_MAX: u64 = 1 << 20;
/// Requests at once to a drive without seeks.
const SOLID_STATE_DEPTH: usize = 8;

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
            self.rest.end_pause(self.rotational, now);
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
        if matches!(self.condition, Condition::Hung | Condition::Detached) {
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
            self.flush_wanted_since = None;
            self.is_flush_asked = false;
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
            let reads = [0, 1].map(|class| !self.reads[class].is_empty());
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
            let mut read = self.reads[class].pop(now, self.rotational)?;
            if read.reply.is_closed() {
                self.relieve(read.length as u64);
                continue;
            }
            read.gap_bytes = self.gap_before(&read);
            let request = Request::Read {
                zone: read.zone,
                offset: read.offset - read.gap_bytes as u64,
                length: read.gap_bytes + read.length,
            };
            return Some((read.class, Job::Read(read), request));
        }
    }

    /// The bytes between the head and a background read, if it pays to read through them. A drive
    /// that stops before a short gap may have to wait a revolution for the other side.
    fn gap_before(&self, read: &Read) -> usize {
        let (zone, head) = self.turns.head;
        let is_sweep = self.rotational && read.class == Class::Background && zone == read.zone;
        let gap = read
            .offset
            .checked_sub(head)
            .filter(|&gap| is_sweep && gap <= GAP_BYTES_MAX);
        gap.unwrap_or(0) as usize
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
        let zone = stream.zone;
        let offset = stream.written;
        let class = stream.class;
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
        let mut parts = Vec::new();
        let mut replies = Vec::new();
        let mut length = 0;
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
