//! Cutting a run's bytes into stripes, and choosing the segment for each.

use super::state::Engine;
use super::write_run::{Blocked, WriteRun};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::chunk::{Extent, entry_allowance_bytes, extend};
use crate::store::errors::{closed, invalid};
use crate::store::ids::SegmentId;
use crate::store::segments::{Lane, Logged, OpenSegment, Room};
use crate::store::space::{Choice, Group, NotOpened, Writer, has_outgrown_reserve};

/// Commits are small while all that waits for the drives fits this many shards.
const SMALL_SHARDS_MAX: u64 = 2;

impl Engine {
    /// The longest run that shares stripes with others. A longer one gives each drive over a shard for
    /// its seek, and spreads the cleaner's reads evenly.
    pub fn shared_bytes_max(&self) -> usize {
        let has_blocks = self.drives.seek() && self.config.block_rows() > 1;
        let stripe_bytes = self.config.stripe_bytes();
        if has_blocks {
            stripe_bytes + stripe_bytes / 4
        } else {
            stripe_bytes / 2
        }
    }

    /// Chooses the lane of a client's commit. A pool with a wide code takes lone small commits in a
    /// narrow segment, and the cleaner widens them later.
    pub(super) fn choose_lane(&mut self, run: &mut WriteRun) {
        let target = self.config.target();
        let Lane::Client(lifetime) = run.lane else {
            return;
        };
        if target.small_width() == target.width() {
            return;
        }
        let logs = self.segments.open().filter(|open| open.lane().is_log());
        let pending = logs.map(OpenSegment::pending_bytes).sum::<u64>() + run.bytes() as u64;
        let is_little =
            run.extents.is_empty() && pending <= SMALL_SHARDS_MAX * target.shard_bytes as u64;
        if !self.placer.is_lightly_loaded(is_little) {
            return;
        }
        let lane = Lane::Small(lifetime);
        let is_open = (self.segments.open()).any(|open| open.is_accepting() && open.lane() == lane);
        if is_open || self.space().has_plenty(self.segments.open().len()) {
            run.lane = lane;
        }
    }

    /// Places the run's pieces. The cleaner keeps back what would not fill a stripe or a block.
    pub fn place(&mut self, run: &mut WriteRun) -> Result<(), Blocked> {
        while !run.pieces.is_empty() {
            let id = self.segment_for(run, false)?;
            if !run.lane.is_log() && run.bytes() < self.room_for(run, id).data_bytes {
                break;
            }
            self.place_stripe(run, id);
        }
        Ok(())
    }

    /// Places stripes until the rest of the run can be gathered together with `count` entries of
    /// `bare_bytes`, and gathers it. Returns that segment, and the room kept for the entries.
    pub(super) fn place_with_entries(
        &mut self,
        run: &mut WriteRun,
        logged: Logged,
        bare_bytes: usize,
        count: usize,
    ) -> Result<(SegmentId, usize), Blocked> {
        let bare_bytes = bare_bytes + (count - 1) * entry_allowance_bytes(0);
        let is_shared = run.may_stack && run.lane.is_log();
        loop {
            let id = self.segment_for(run, is_shared)?;
            let entry_bytes = bare_bytes + entry_allowance_bytes(run.extents.len() + run.gaps());
            let bytes = run.bytes();
            let open = self.segments.gathering(id);
            let is_alone = bytes == 0 && open.gathered_bytes() == 0;
            // Entries on their own may have a larger shard than the setting allows.
            let room = if is_alone {
                open.stripe_room(SHARD_BYTES_MAX)
            } else {
                open.room(run.may_stack)
            };
            if room.fits(bytes, entry_bytes) && bytes == run.joinable_bytes() {
                let extents = self.gather(run, id, bytes);
                self.segments
                    .gathering(id)
                    .gather_entries(logged, extents, entry_bytes);
                return Ok((id, entry_bytes));
            } else if is_alone && open.end() == 0 {
                return Err(
                    invalid("the chunk has too many extents for zones of this size").into(),
                );
            } else if is_alone {
                self.close(id);
            } else if bytes == 0 {
                self.seal(id);
            } else if is_shared && open.is_full_enough() && self.drives.is_wide() {
                // A chunk that was split would keep all that follow it on these drives.
                self.seal(id);
                run.segment = None;
            } else {
                self.place_stripe(run, id);
            }
        }
    }

    /// What a segment can still gather of a run.
    fn room_for(&mut self, run: &WriteRun, id: SegmentId) -> Room {
        self.segments.gathering(id).room(run.may_stack)
    }

    /// Seals what a segment has gathered, if a run like this one could add nothing.
    pub(super) fn seal_if_full(&mut self, run: &WriteRun, id: SegmentId) {
        if self.room_for(run, id).data_bytes == 0 {
            self.seal(id);
        }
    }

    /// Seals one stripe or block. The cleaner and small chunks top up what is gathered there, so that
    /// segments are full. A large run leaves that alone, to keep its buffers whole.
    fn place_stripe(&mut self, run: &mut WriteRun, id: SegmentId) {
        let shares = run.may_stack
            || !run.lane.is_log()
            || self.segments.gathering(id).gathered_bytes() == 0;
        let bytes = if shares {
            run.joinable_bytes().min(self.room_for(run, id).data_bytes)
        } else {
            0
        };
        let mut extents = self.gather(run, id, bytes);
        self.seal_with(id, &mut extents);
        for extent in extents {
            extend(&mut run.extents, extent, self.config.first_k);
        }
    }

    /// Moves the run's next `bytes` into a segment's gathered stripe, and says where they lie.
    fn gather(&mut self, run: &mut WriteRun, id: SegmentId, mut bytes: usize) -> Vec<Extent> {
        let open = self.segments.gathering(id);
        open.rotate_for(run.source, bytes > 0);
        let mut extents: Vec<Extent> = Vec::new();
        while bytes > 0 {
            let front = run.pieces.front_mut().expect("the bytes were counted");
            let piece = if front.data.len() > bytes {
                front.split_to(bytes)
            } else {
                run.pieces.pop_front().expect("it is the front")
            };
            bytes -= piece.data.len();
            let extent = open.gather(piece, self.config.first_k);
            match extents.last_mut() {
                Some(last) if last.range().end == extent.at => last.length += extent.length,
                _ => extents.push(extent),
            }
        }
        extents
    }

    fn segment_for(&mut self, run: &mut WriteRun, small: bool) -> Result<SegmentId, Blocked> {
        let is_accepting = |&id: &SegmentId| {
            self.segments
                .get_open(id)
                .is_some_and(OpenSegment::is_accepting)
        };
        if let Some(id) = run.segment.filter(|_| run.is_settled).filter(is_accepting) {
            return Ok(id);
        }
        let lane = run.lane;
        let takes = |other: Lane| other == lane || (lane == Lane::Deletes && other.is_log());
        let open = self
            .segments
            .open_where(|open| open.is_accepting() && takes(open.lane()));
        let id = match lane {
            _ if open.is_empty() => self.open_segment(lane, None)?,
            Lane::Client(_) | Lane::Small(_) => {
                let space = self.space();
                if has_outgrown_reserve(&self.segments, &open, &space) {
                    return Err(Blocked::Space);
                }
                let writer = Writer {
                    previous: run.segment,
                    is_small: small,
                };
                let chosen = match lane {
                    Lane::Small(_) => Choice::Open(open[0]),
                    _ => self.placer.choose_segment(
                        &self.drives,
                        &self.segments,
                        &open,
                        writer,
                        self.uploads.last_writes(),
                        &space,
                    ),
                };
                match chosen {
                    Choice::Open(id) => id,
                    Choice::New(group) => {
                        self.open_segment(lane, group.as_ref()).unwrap_or(open[0])
                    }
                }
            }
            Lane::Deletes | Lane::Cleaner { .. } => {
                let cost = |&&id: &&SegmentId| {
                    let open = self.segments.get_open(id).expect("an open segment");
                    (open.gathered_bytes() == 0, !open.lane().is_narrow())
                };
                *open.iter().min_by_key(cost).expect("one is open")
            }
        };
        if let Some(moving) = run.part_of {
            self.moves.add_output(moving, id);
        }
        run.segment = Some(id);
        run.is_settled = lane.takes_puts();
        Ok(id)
    }

    /// Opens a segment. A lane of the cleaner that cannot have its own shares another lane's.
    fn open_segment(&mut self, lane: Lane, group: Option<&Group>) -> Result<SegmentId, Blocked> {
        if self.closing {
            return Err(closed().into());
        }
        self.observe_drives();
        let is_sibling =
            |other: Lane| !lane.is_log() && !other.is_log() && other.lifetime() == lane.lifetime();
        loop {
            let space = self.space();
            let opened =
                self.placer
                    .open_for(&mut self.drives, &mut self.segments, lane, group, &space);
            let refusal = match opened {
                Ok(id) => {
                    let width = self.segments.gathering(id).writer().zones.len();
                    self.index.add_segment(id, width);
                    self.checkpoint_if_due();
                    self.checkpoint_if_list_runs_out();
                    return Ok(id);
                }
                Err(refusal) => refusal,
            };
            if let Some(&id) = self
                .segments
                .open_where(|open| open.is_accepting() && is_sibling(open.lane()))
                .first()
            {
                return Ok(id);
            }
            match refusal {
                NotOpened::NoSlot(rival) => {
                    self.events.count("segment_closed_for_slot");
                    self.close(rival);
                }
                NotOpened::Unlisted => {
                    self.hurry_checkpoint();
                    return Err(Blocked::Soon);
                }
                NotOpened::DrivesRecover => return Err(Blocked::Soon),
                NotOpened::NoSpace => return Err(Blocked::Space),
                NotOpened::TooFewDrives(error) => return Err(error.into()),
            }
        }
    }
}
