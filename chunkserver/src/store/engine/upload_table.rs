//! The unfinished uploads: the space that they hold, and whether they wait for more.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::staging::Staging;
use crate::store::chunk::Extent;
use crate::store::ids::{SegmentId, SegmentOffset, UploadId};
use crate::store::space::LastWrite;
use crate::{Error, Lifetime};

pub(super) struct UploadState {
    pub lifetime: Lifetime,
    pub staging: Arc<Mutex<Staging>>,
    /// What has left its staging. These keep their segments from being cleaned or freed.
    pub extents: Vec<Extent>,
    /// The segment that it last wrote to.
    pub segment: Option<SegmentId>,
    /// A long run of it has been written before its end, to free its memory.
    pub is_spilled: bool,
    /// The segments that it is waiting to share. They are not cleaned meanwhile.
    pub awaited: Vec<SegmentId>,
    /// The capacity set aside for it.
    pub reserved_bytes: u64,
    pub waits_for_space: bool,
    pub failure: Option<Error>,
}

impl UploadState {
    /// Gives up the upload's space. Its next call gets the error.
    pub fn fail(&mut self, error: Error) {
        self.failure = Some(error);
        self.extents.clear();
    }
}

#[derive(Default)]
pub struct Uploads {
    /// Oldest first.
    pub(super) by_id: BTreeMap<UploadId, UploadState>,
    reserved_bytes: u64,
    /// Chunk bytes that clients have committed.
    pub(super) written_bytes: u64,
    /// How many calls wait for the cleaner, deletes included.
    pub(super) waiting_calls: usize,
    /// A spill found no space. Its upload may be waiting for memory, and so not be counted above.
    pub(super) spill_waits: bool,
    /// How often the waiting calls have been told that no space will come.
    pub(super) refusals: u64,
}

impl Uploads {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    pub fn reserved_for(&self, id: UploadId) -> u64 {
        self.by_id
            .get(&id)
            .map_or(0, |upload| upload.reserved_bytes)
    }

    /// Where the bytes lie that have left an upload's staging.
    pub fn extents_of(&self, id: UploadId) -> &[Extent] {
        self.by_id.get(&id).map_or(&[], |upload| &upload.extents)
    }

    pub fn stagings(&self) -> Vec<(UploadId, Arc<Mutex<Staging>>)> {
        self.by_id
            .iter()
            .map(|(&id, upload)| (id, upload.staging.clone()))
            .collect()
    }

    /// Whether any write waits for the cleaner to make room.
    pub fn wait_for_space(&self) -> bool {
        self.waiting_calls > 0 || self.spill_waits
    }

    pub fn refusals(&self) -> u64 {
        self.refusals
    }

    /// The segments that uploads have bytes in, or wait to share. Some may come twice.
    pub(super) fn segments(&self) -> impl Iterator<Item = SegmentId> {
        let extents = self.by_id.values().flat_map(|upload| &upload.extents);
        extents
            .map(|extent| extent.segment)
            .chain(self.awaited_segments())
    }

    pub(super) fn awaited_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.by_id
            .values()
            .flat_map(|upload| upload.awaited.iter().copied())
    }

    pub(super) fn last_writes(&self) -> impl Iterator<Item = LastWrite> {
        self.by_id.values().filter_map(|upload| {
            Some(LastWrite {
                segment: upload.segment?,
                is_spilled: upload.is_spilled,
            })
        })
    }

    pub(super) fn set_reserved(&mut self, id: UploadId, bytes: u64) {
        if let Some(upload) = self.by_id.get_mut(&id) {
            self.reserved_bytes += bytes;
            self.reserved_bytes -= std::mem::replace(&mut upload.reserved_bytes, bytes);
        }
    }

    /// Fails the uploads that have bytes in a segment past what stands of it.
    pub(super) fn fail_past(&mut self, standing: SegmentOffset, k: usize, error: &Error) {
        let is_past =
            |extent: &Extent| extent.segment == standing.segment && extent.zone_end(k) > standing;
        let uploads = self
            .by_id
            .values_mut()
            .filter(|upload| upload.extents.iter().any(is_past));
        uploads.for_each(|upload| upload.fail(error.clone()));
    }

    pub(super) fn assert_invariants(&self) {
        let reserved = self.by_id.values().map(|upload| upload.reserved_bytes);
        assert_eq!(
            self.reserved_bytes,
            reserved.sum::<u64>(),
            "the uploads' reservations have drifted"
        );
    }
}
