//! Cutting a run's bytes into stripes, and choosing the segment for each.

use super::state::Engine;
use super::write_run::{Blocked, WriteRun};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::chunk::{Extent, entry_allowance_bytes, extend};
use crate::store::errors::{closed, invalid};
use crate::store::ids::SegmentId;
use crate::store::segments::{Lane, Logged, OpenSegment};
use crate::store::space::{Choice, Group, NotOpened, Writer, has_outgrown_reserve};

impl Engine {
    /// Places the run's pieces. The cleaner keeps back what would not fill a stripe.
    pub fn place(&mut self, run: &mut WriteRun) -> Result<(), Blocked> {
        while !run.pieces.is_empty() {
            let id = self.segment_for(run, false)?;
            if !run.lane.is_log() && run.bytes() < self.stripe_room(id) {
                break;
            }
            self.place_stripe(run, id, false);
        }
        Ok(())
    }

    /// Places stripes until the rest of the run fits one stripe together with `count` entries of
    /// `bare_bytes`, and gathers it there. Returns that segment, and the room kept for the entries.
    pub(super) fn place_with_entries(
        &mut self,
        run: &mut WriteRun,
        logged: Logged,
        bare_bytes: usize,
        count: usize,
        small: bool,
    ) -> Result<(SegmentId, usize), Blocked> {
        let bare_bytes = bare_bytes + (count - 1) * entry_allowance_bytes(0);
        loop {
            let id = self.segment_for(run, small)?;
            let entry_bytes = bare_bytes + entry_allowance_bytes(run.extents.len() + run.gaps());
            let bytes = run.bytes();
            let open = self.segments.gathering(id);
            let is_alone = bytes == 0 && open.gathered_bytes() == 0;
            // Entries on their own may have a larger shard than the setting allows.
            let room = open.stripe_room(if is_alone {
                SHARD_BYTES_MAX
            } else {
                self.config.settings.shard_bytes
            });
            if bytes + entry_bytes <= room && bytes == run.joinable_bytes() {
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
            } else {
                self.place_stripe(run, id, small);
            }
        }
    }

    /// What a segment's gathered stripe can still take.
    pub(super) fn stripe_room(&mut self, id: SegmentId) -> usize {
        self.segments
            .gathering(id)
            .stripe_room(self.config.settings.shard_bytes)
    }

    /// Seals one stripe. The cleaner and small chunks top up what is gathered there, so that
    /// segments are full. A large run leaves that alone, to keep its buffers whole.
    fn place_stripe(&mut self, run: &mut WriteRun, id: SegmentId, small: bool) {
        let shares =
            small || !run.lane.is_log() || self.segments.gathering(id).gathered_bytes() == 0;
        let bytes = if shares {
            run.joinable_bytes().min(self.stripe_room(id))
        } else {
            0
        };
        let extents = self.gather(run, id, bytes);
        let shard_blocks = self.seal(id);
        for extent in extents {
            extend(
                &mut run.extents,
                Extent {
                    shard_blocks,
                    ..extent
                },
                self.config.k,
            );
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
            let extent = open.gather(piece, self.config.k);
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
            Lane::Client(_) => {
                let space = self.space();
                if has_outgrown_reserve(&self.segments, &open, &space) {
                    return Err(Blocked::Space);
                }
                let writer = Writer {
                    previous: run.segment,
                    is_small: small,
                };
                let chosen = self.placer.choose_segment(
                    &self.drives,
                    &self.segments,
                    &open,
                    writer,
                    self.uploads.last_writes(),
                    &space,
                );
                match chosen {
                    Choice::Open(id) => id,
                    Choice::New(group) => {
                        self.open_segment(lane, group.as_ref()).unwrap_or(open[0])
                    }
                }
            }
            Lane::Deletes | Lane::Cleaner { .. } => {
                let is_gathering = |&&id: &&SegmentId| {
                    self.segments
                        .get_open(id)
                        .is_some_and(|open| open.gathered_bytes() > 0)
                };
                *open.iter().find(is_gathering).unwrap_or(&open[0])
            }
        };
        if let Some(moving) = run.part_of {
            self.moves.add_output(moving, id);
        }
        run.segment = Some(id);
        run.is_settled = matches!(lane, Lane::Client(_));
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
                    self.index.add_segment(id);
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
