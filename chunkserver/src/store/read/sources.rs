//! The drives that a segment can be read from.

use std::sync::Arc;
use std::time::Duration;

use crate::format::Header;
use crate::queue::{Queue, SPIN_UP_MAX};
use crate::runtime::memory::Urgency;
use crate::store::chunk::StripeRange;
use crate::store::engine::Engine;
use crate::store::segments::Layout;

/// A read is raced against parity after this many times the usual wait at its segment's drives.
const LATE_FACTOR: u32 = 3;
const LATE_MIN: Duration = Duration::from_millis(50);
/// Reads that wait in line are raced after this long at the latest, unless the usual wait is longer.
const LATE_IN_LINE: Duration = Duration::from_secs(2);

fn median<T: Ord + Default>(values: impl Iterator<Item = T>) -> T {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    let middle = values.len() / 2;
    values.into_iter().nth(middle).unwrap_or_default()
}

/// A segment's members as they are now. It pins the segment.
pub struct Sources {
    pub layout: Arc<Layout>,
    pool: u128,
    /// By member.
    pub queues: Vec<Option<Queue>>,
    /// By member: the drive is slow, or not answering.
    avoided: Vec<bool>,
    /// A member lies on a drive that is missing, and may come back.
    pub awaits_drive: bool,
    /// A drive that was given up and cannot be asked may hold what the others lack.
    pub lacks_failed_drive: bool,
    /// By member: the drive has failed, and is read only for what the others cannot give.
    last_resorts: Vec<bool>,
}

impl Sources {
    /// Uses the segment's present layout, or `pinned` if it has left the table.
    pub fn new(engine: &Engine, pinned: &Arc<Layout>) -> Self {
        let layout = engine
            .segments()
            .get(pinned.id)
            .map_or(pinned, |segment| segment.layout())
            .clone();
        let drives = layout
            .members
            .iter()
            .map(|member| Some((member.place?.zone, engine.drives().at(member.place)?)));
        let queues = drives.clone().map(|drive| {
            let (zone, drive) = drive?;
            drive
                .read_queue()
                .filter(|_| !drive.is_offline(zone))
                .cloned()
        });
        let avoided = drives
            .clone()
            .map(|drive| drive.is_none_or(|(_, drive)| drive.is_slow() || !drive.is_present()));
        let last_resorts = drives
            .clone()
            .map(|drive| drive.is_some_and(|(_, drive)| drive.last_resort().is_some()));
        let lacks_failed_drive = layout.is_incomplete()
            || (drives.clone().flatten())
                .any(|(_, drive)| drive.is_failed() && drive.last_resort().is_none());
        Self {
            lacks_failed_drive,
            last_resorts: last_resorts.collect(),
            pool: engine.config().pool,
            queues: queues.collect(),
            avoided: avoided.collect(),
            awaits_drive: drives.flatten().any(|(_, drive)| drive.may_return()),
            layout,
        }
    }

    /// By member, the bytes that wait at its drive. `None` on drives that do not seek.
    pub fn loads(&self) -> Option<Vec<u64>> {
        let loads = self
            .queues
            .iter()
            .map(|queue| queue.as_ref().map_or(0, Queue::backlog_bytes));
        self.is_rotational().then(|| loads.collect())
    }

    /// How long a client's read of `wanted` shards waits before it asks the other members too.
    pub fn patience(&self, wanted: usize) -> Duration {
        let queues = || self.queues.iter().flatten();
        let usual = median(queues().map(Queue::read_latency));
        let patience = (usual * LATE_FACTOR).max(LATE_MIN);
        if median(queues().map(Queue::is_in_standby)) {
            // Starting more drives would be no quicker.
            return patience + SPIN_UP_MAX;
        } else if usual < LATE_MIN || median(queues().map(Queue::backlog_bytes)) == 0 {
            return patience;
        }
        // Where all drives have a line, k reads in place of a few would make every line longer.
        let cost = self.layout.data_shards / wanted.max(1);
        (patience * cost as u32).min(LATE_IN_LINE).max(patience)
    }

    /// For a read that waits for memory. `None` on drives that do not seek.
    pub fn urgency(&self) -> Option<Urgency> {
        let wanted = self
            .queues
            .iter()
            .zip(&self.avoided)
            .filter(|(_, avoided)| !**avoided);
        let queues: Vec<_> = wanted.filter_map(|(queue, _)| queue.clone()).collect();
        let least_backlog = move || queues.iter().map(Queue::backlog_bytes).min().unwrap_or(0);
        self.is_rotational().then(|| Box::new(least_backlog) as _)
    }

    pub fn width(&self) -> usize {
        self.queues.len()
    }

    /// The queue and zone of a member that can be asked.
    pub fn zone(&self, member: usize) -> Option<(&Queue, u32)> {
        Some((
            self.queues[member].as_ref()?,
            self.layout.members[member].place?.zone,
        ))
    }

    /// The same, as if the failed drives were missing.
    pub fn without_last_resorts(mut self) -> Self {
        for (queue, is_last_resort) in self.queues.iter_mut().zip(&mut self.last_resorts) {
            queue.take_if(|_| std::mem::take(is_last_resort));
        }
        self
    }

    pub fn is_last_resort(&self, member: usize) -> bool {
        self.last_resorts[member]
    }

    /// Orders members for a read up to `end`: 0 is a first choice.
    pub fn reluctance(&self, member: usize, end: u64) -> u8 {
        match &self.queues[member] {
            None => 3,
            Some(_) if self.layout.members[member].valid < end || self.last_resorts[member] => 2,
            Some(_) => self.avoided[member].into(),
        }
    }

    /// How many times its own shards a read of part of a stripe takes, because it needs parity.
    pub fn amplification(&self, stripe: &StripeRange) -> usize {
        let first = stripe.payload.start / stripe.shard_bytes;
        let shards = first..stripe.payload.end.div_ceil(stripe.shard_bytes);
        let count = shards.len().max(1);
        let mut members = shards.map(|shard| (shard + stripe.rotation) % self.width());
        let needs_parity = members.any(|member| self.reluctance(member, stripe.end()) > 0);
        if needs_parity {
            (self.layout.data_shards / count).max(1)
        } else {
            1
        }
    }

    /// Whether a drive is slow or missing that was not when `earlier` was taken.
    pub fn avoids_more_than(&self, earlier: &Self) -> bool {
        self.avoided
            .iter()
            .zip(&earlier.avoided)
            .any(|(&now, &then)| now && !then)
    }

    pub fn is_rotational(&self) -> bool {
        self.queues
            .iter()
            .flatten()
            .any(|queue| queue.info().rotational)
    }

    /// Whether `bytes` are the first header of an older segment that had this member's zone.
    pub fn is_older_header(&self, bytes: &[u8], member: usize) -> bool {
        Header::decode(bytes).is_some_and(|(header, index)| {
            (header.pool, header.offset) == (self.pool, 0)
                && header.segment < self.layout.id.0
                && header.members.get(index) == Some(&self.layout.members[member].place)
        })
    }

    /// The header in `bytes`, if it is the one that belongs at `offset` of this member.
    pub fn header(&self, bytes: &[u8], member: usize, offset: u64) -> Option<Header> {
        let (header, index) = Header::decode(bytes)?;
        let layout = &self.layout;
        let found = (
            header.pool,
            header.segment,
            header.nonce,
            header.offset,
            index,
            header.data_shards,
            header.members.len(),
        );
        (found
            == (
                self.pool,
                layout.id.0,
                layout.nonce,
                offset,
                member,
                layout.data_shards,
                self.width(),
            ))
            .then_some(header)
    }
}
