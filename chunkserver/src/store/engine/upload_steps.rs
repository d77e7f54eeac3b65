//! The steps of an upload, and what becomes of uploads when the cleaner cannot make room.

use std::sync::Arc;

use parking_lot::Mutex;

use super::reports::CleanerActivity;
use super::staging::Staging;
use super::state::Engine;
use super::upload_table::UploadState;
use super::write_run::{Blocked, WriteRun};
use crate::store::errors::closed;
use crate::store::ids::UploadId;
use crate::store::segments::Lane;
use crate::{Error, ErrorKind, Lifetime};

impl Engine {
    pub fn add_upload(&mut self, id: UploadId, lifetime: Lifetime, staging: Arc<Mutex<Staging>>) {
        let upload = UploadState {
            lifetime,
            staging,
            extents: Vec::new(),
            segment: None,
            is_spilled: false,
            awaited: Vec::new(),
            reserved_bytes: 0,
            waits_for_space: false,
            failure: None,
        };
        self.uploads.by_id.insert(id, upload);
    }

    /// Forgets an upload. Returns whether it held space in a segment.
    pub fn remove_upload(&mut self, id: UploadId) -> bool {
        self.uploads.set_reserved(id, 0);
        let upload = self.uploads.by_id.remove(&id);
        self.uploads.spill_waits &= !self.uploads.is_empty();
        upload.is_some_and(|upload| !upload.extents.is_empty() || !upload.awaited.is_empty())
    }

    /// Sets capacity aside for an upload, in place of what it had.
    pub fn reserve_for(&mut self, id: UploadId, bytes: u64) {
        self.uploads.set_reserved(id, bytes);
    }

    /// Notes that an upload has committed `length` bytes. Its transaction has its reservation now.
    pub fn note_committed(&mut self, id: UploadId, length: u64) {
        self.uploads.set_reserved(id, 0);
        (self.uploads.by_id.entry(id)).and_modify(|upload| upload.is_spilled = false);
        self.uploads.written_bytes += length;
    }

    /// Asks the allocator whether to write what an upload has staged.
    pub fn should_write(&mut self, staging: &Staging, hinted: bool) -> bool {
        self.placer
            .should_write(&staging.as_buffer(self.config.run_bytes(), hinted))
    }

    /// Runs a step over the staged pieces and the extents of an upload, unless it has failed.
    pub fn with_run<T>(
        &mut self,
        id: UploadId,
        staging: &mut Staging,
        step: impl FnOnce(&mut Self, &mut WriteRun) -> Result<T, Blocked>,
    ) -> Result<T, Blocked> {
        let upload = self.uploads.by_id.get_mut(&id).ok_or_else(closed)?;
        if let Some(error) = &upload.failure {
            staging.pieces.clear();
            return Err(error.clone().into());
        }
        let mut run = WriteRun {
            pieces: std::mem::take(&mut staging.pieces),
            extents: std::mem::take(&mut upload.extents),
            segment: upload.segment.take(),
            ..WriteRun::new(id.0, Lane::Client(upload.lifetime))
        };
        let result = step(self, &mut run);
        let upload = self
            .uploads
            .by_id
            .get_mut(&id)
            .expect("a step removes no upload");
        staging.pieces = run.pieces;
        upload.extents = run.extents;
        upload.segment = run.segment;
        upload.awaited = run.awaited;
        upload.waits_for_space = matches!(result, Err(Blocked::Space));
        result
    }

    /// Places what an upload that is not running has staged. Returns false if something is left.
    pub fn spill(&mut self, id: UploadId, staging: &mut Staging) -> bool {
        self.events.count("upload_spilled");
        let is_long = staging.piece_bytes() >= self.config.stripe_bytes() / 2;
        (self.uploads.by_id.entry(id)).and_modify(|upload| upload.is_spilled |= is_long);
        let result = self.with_run(id, staging, Self::place);
        self.uploads.spill_waits |= matches!(result, Err(Blocked::Space));
        staging.pieces.is_empty()
    }

    /// Notes that a call has begun to wait for the cleaner.
    pub fn begin_space_wait(&mut self) {
        self.events.count("writer_paced");
        self.uploads.waiting_calls += 1;
    }

    pub fn end_space_wait(&mut self) {
        self.uploads.waiting_calls -= 1;
    }

    /// Notes that there is room again for the spills that found none.
    pub fn end_spill_wait(&mut self) {
        self.uploads.spill_waits = false;
    }

    /// Does what is left when writes wait and nothing can be cleaned. It stops narrowing around
    /// slow drives, closes open segments so that they can be cleaned, has the checkpoint shrunk,
    /// and aborts stalled uploads. If none of that is left to try and the cleaner `has_given_up`,
    /// it fails writes.
    pub fn relieve_starvation(&mut self, has_given_up: bool) {
        let space = self.space();
        if space.has_room_for_clients() || !self.uploads.wait_for_space() {
            return;
        } else if self.drives.use_all_drives() {
            self.events.count("narrowing_ended_for_space");
            return self.close_unfit_segments();
        }
        let is_first_lane = |lane| matches!(lane, Lane::Cleaner { number: 0, .. });
        let has_closed =
            self.close_where(|open| !open.is_accepting() || !is_first_lane(open.lane()));
        self.want_all_durable();
        self.release_retired();
        if self.segments.checkpoint_segments().len() as u64 > space.base_segments
            && !self.checkpoints.is_pending()
        {
            self.checkpoints.must_shrink = true;
            self.hurry_checkpoint();
        }
        // A drive that fails every write is for ever about to take writes again.
        let awaits_drive =
            self.drives.any_is_recovering() && self.reports.cleaner != CleanerActivity::Hopeless;
        let is_quiet = !has_closed
            && !awaits_drive
            && !self.index_is_at_work()
            && self.segments.retired().is_empty()
            && !self.checkpoints.is_pending()
            && self.uploads.awaited_segments().next().is_none()
            && self.segments.holes().suspects().is_empty();
        self.fail_for_space(is_quiet && has_given_up);
    }

    /// Aborts a stalled upload that holds space. As a `last_resort` it fails the youngest upload
    /// that holds space, or else all the writes that wait.
    fn fail_for_space(&mut self, last_resort: bool) {
        let uploads = self.uploads.by_id.values_mut();
        let mut holders: Vec<_> = uploads
            .filter(|upload| !upload.extents.is_empty())
            .collect();
        // Staging that is locked belongs to an upload that is running.
        let idle_since =
            |upload: &UploadState| upload.staging.try_lock().map(|staging| staging.idle_since);
        let stall_timeout = self.config.settings.stall_timeout;
        let is_stalled = |upload: &UploadState| {
            idle_since(upload)
                .flatten()
                .is_some_and(|since| since.elapsed() >= stall_timeout)
        };
        let may_finish = |upload: &UploadState| idle_since(upload) != Some(None);
        if let Some(stalled) = holders.iter_mut().find(|upload| is_stalled(upload)) {
            let message =
                "the upload stalled while others waited for the space that it held; start it again";
            stalled.fail(Error::new(ErrorKind::Aborted, message));
            self.events.count("upload_aborted");
        } else if !last_resort || holders.iter().any(|upload| may_finish(upload)) {
        } else if let Some(youngest) = holders.pop() {
            let message = "the pool is too full for this write: an old version keeps its space \
                           until the new one is whole; delete chunks, or add a drive";
            youngest.fail(Error::new(ErrorKind::PoolFull, message));
            self.events.count("upload_aborted");
        } else {
            let message =
                "the pool is full: cleaning can free no more space; delete chunks, or add a drive";
            let waiting = self
                .uploads
                .by_id
                .values_mut()
                .filter(|upload| upload.waits_for_space);
            waiting.for_each(|upload| upload.fail(Error::new(ErrorKind::PoolFull, message)));
            self.uploads.refusals += 1;
            self.uploads.spill_waits = false;
            self.events.count("writes_refused_as_full");
        }
    }
}
