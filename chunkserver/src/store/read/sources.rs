//! The drives that a segment can be read from.

use std::sync::Arc;

use crate::format::Header;
use crate::queue::Queue;
use crate::store::state::{Layout, State};

/// A segment's members as they are now. It pins the segment.
pub(in crate::store) struct Sources {
    pub layout: Arc<Layout>,
    pool: u128,
    /// By member.
    pub queues: Vec<Option<Queue>>,
    /// By member: the drive is slow, or not answering.
    shunned: Vec<bool>,
    /// A member lies on a drive that is away, and may come back.
    pub awaits_drive: bool,
}

impl Sources {
    /// Uses the segment's present layout, or `pinned` if it has left the table.
    pub(in crate::store) fn new(state: &State, pinned: &Arc<Layout>) -> Self {
        let layout = state
            .segments
            .get(pinned.id)
            .map_or(pinned, |segment| &segment.layout)
            .clone();
        let drives = layout.members.iter().map(|member| {
            member
                .place
                .and_then(|place| Some((place.zone, state.drives.get(&place.drive)?)))
        });
        let queues = drives.clone().map(|drive| {
            let (zone, drive) = drive?;
            let is_offline = drive
                .geometry
                .as_ref()
                .is_some_and(|geometry| geometry.offline.contains(zone));
            drive.queue.clone().filter(|_| !is_offline)
        });
        Self {
            pool: state.shape.pool,
            queues: queues.collect(),
            shunned: drives
                .clone()
                .map(|drive| drive.is_none_or(|(_, drive)| drive.slow || !drive.is_present()))
                .collect(),
            awaits_drive: drives
                .flatten()
                .any(|(_, drive)| !drive.is_present() && !drive.is_failed()),
            layout,
        }
    }

    pub(in crate::store) fn width(&self) -> usize {
        self.queues.len()
    }

    /// The queue and zone of a member that can be asked.
    pub(super) fn zone(&self, member: usize) -> Option<(&Queue, u32)> {
        Some((
            self.queues[member].as_ref()?,
            self.layout.members[member].place?.zone,
        ))
    }

    /// Orders members for a read up to `end`: 0 is a first choice.
    pub(in crate::store) fn reluctance(&self, member: usize, end: u64) -> u8 {
        match &self.queues[member] {
            None => 3,
            Some(_) if self.layout.members[member].valid < end => 2,
            Some(_) => self.shunned[member].into(),
        }
    }

    pub(super) fn is_rotational(&self) -> bool {
        self.queues
            .iter()
            .flatten()
            .any(|queue| queue.info().rotational)
    }

    /// The header in `bytes`, if it is the one that belongs at `offset` of this member.
    pub(super) fn header(&self, bytes: &[u8], member: usize, offset: u64) -> Option<Header> {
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
                layout.id,
                layout.nonce,
                offset,
                member,
                layout.data_shards,
                self.width(),
            ))
            .then_some(header)
    }
}
