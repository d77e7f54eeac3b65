//! The default policy: one open zone per drive, written in long runs.

use std::time::Duration;

use crate::{Allocator, Buffer, OpenSegment, Placement, SegmentRequest};

/// A writer that has sent nothing for this long is spilled.
const STALL: Duration = Duration::from_secs(1);
/// A seek counts as this much backlog. That is several times its own cost, so that drives stay in
/// their zones while the backlogs are about even.
const SEEK_BYTES: f64 = 4.7e6;
/// A segment is opened beside others on the same drives only if its cost is this much lower.
const OVERLAP_GAIN_BYTES: f64 = 8e6;
/// The drives of a full segment get a new one only when the others cost this many times as much.
/// Meanwhile more segments fill, so that members are drawn from many drives and not the same k+m.
const REGROUP_FACTOR: f64 = 1.15;
/// How much a segment's busiest drive counts, against the mean of its drives.
const BUSIEST_WEIGHT: f64 = 0.2;
/// Beyond this slow writers share segments, since the room in an open one cannot be cleaned.
const KEPT_SEGMENTS_PER_DRIVE_MAX: f64 = 32.0;
/// Drives that are less busy than this have time to seek between slow writers.
const BUSY_SHARE_MAX: f64 = 0.5;

/// Keeps about one zone open per drive, and buffers each chunk so that it lands in one run.
///
/// Segments overlap where drives would otherwise idle, as six of 102 would beside twelve segments
/// of eight. While the drives have time to spare, a slow writer keeps a segment to itself.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Fill {}

/// The busiest drive decides when a run's memory comes back. The mean favours a segment that has
/// idle drives beside it.
fn cost(segment: &OpenSegment) -> f64 {
    let longest = segment.backlog_bytes as f64 + segment.seeking_share.ceil() * SEEK_BYTES;
    let mean = segment.mean_backlog_bytes as f64 + segment.seeking_share * SEEK_BYTES;
    mean + BUSIEST_WEIGHT * (longest - mean)
}

impl Allocator for Fill {
    fn name(&self) -> &str {
        "fill"
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        let segments = request.segments;
        let gathering = segments
            .iter()
            .position(|segment| segment.gathered_bytes > 0);
        let may_seek = request.busy_share < BUSY_SHARE_MAX;
        let previous =
            (request.previous).filter(|&index| may_seek || segments[index].seeking_share == 0.0);
        if let Some(index) = previous.or(gathering.filter(|_| request.small)) {
            return Placement::Segment(index);
        }
        let is_kept = |segment: &OpenSegment| may_seek && segment.spilled_writers > 0;
        let best = segments.iter().enumerate().min_by(|(_, a), (_, b)| {
            (is_kept(a).cmp(&is_kept(b))).then(cost(a).total_cmp(&cost(b)))
        });
        let Some((index, best)) = best else {
            return Placement::NewSegment;
        };
        let (new_cost, per_drive) = (cost(&request.new_segment), request.segments_per_drive);
        let needs_own = is_kept(best) && per_drive < KEPT_SEGMENTS_PER_DRIVE_MAX;
        let idle_drives_pay =
            request.drives_idle && best.backlog_bytes > 0 && new_cost * REGROUP_FACTOR < cost(best);
        if request.can_open && (needs_own || idle_drives_pay) {
            Placement::NewSegment
        } else if request.can_overlap && new_cost + OVERLAP_GAIN_BYTES < cost(best) {
            Placement::Overlap
        } else {
            Placement::Segment(index)
        }
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        if buffer.shared {
            buffer.hinted || (buffer.awaited && !buffer.drives_busy)
        } else {
            buffer.hinted || buffer.bytes >= buffer.bytes_max || buffer.idle >= STALL
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(backlogs: &[u64], drives_idle: bool) -> Placement {
        let segment = |&backlog_bytes| OpenSegment {
            backlog_bytes,
            ..OpenSegment::default()
        };
        let segments: Vec<_> = backlogs.iter().map(segment).collect();
        let request = SegmentRequest {
            segments: &segments,
            can_open: true,
            drives_idle,
            ..SegmentRequest::default()
        };
        Fill::default().choose_segment(&request)
    }

    #[test]
    fn opens_another_segment_on_idle_drives_when_all_are_busy() {
        assert_eq!(choose(&[9, 5], true), Placement::NewSegment);
        assert_eq!(choose(&[9, 5], false), Placement::Segment(1));
        assert_eq!(choose(&[0, 5], true), Placement::Segment(0));
    }

    fn loaded(longest_mb: u64, mean_mb: u64) -> OpenSegment {
        OpenSegment {
            backlog_bytes: longest_mb * 1_000_000,
            mean_backlog_bytes: mean_mb * 1_000_000,
            ..OpenSegment::default()
        }
    }

    #[test]
    fn overlaps_segments_only_to_use_drives_with_far_less_backlog() {
        let choose = |new_segment, can_overlap| {
            Fill::default().choose_segment(&SegmentRequest {
                segments: &[loaded(30, 30)],
                can_open: true,
                new_segment,
                can_overlap,
                ..SegmentRequest::default()
            })
        };
        assert_eq!(choose(loaded(30, 8), true), Placement::Overlap);
        assert_eq!(choose(loaded(30, 8), false), Placement::Segment(0));
        assert_eq!(choose(loaded(30, 30), true), Placement::Segment(0));
    }

    #[test]
    fn drives_whose_segment_has_filled_wait_for_others_while_they_have_work() {
        let choose = |new_segment| {
            Fill::default().choose_segment(&SegmentRequest {
                segments: &[loaded(30, 30)],
                can_open: true,
                drives_idle: true,
                new_segment,
                ..SegmentRequest::default()
            })
        };
        assert_eq!(choose(loaded(29, 29)), Placement::Segment(0));
        assert_eq!(choose(loaded(25, 25)), Placement::NewSegment);
    }

    #[test]
    fn a_slow_writer_keeps_its_segment_until_the_drives_are_busy() {
        let kept = |seeking_share| OpenSegment {
            spilled_writers: 1,
            seeking_share,
            ..OpenSegment::default()
        };
        let choose = |previous, busy_share, segments_per_drive| {
            Fill::default().choose_segment(&SegmentRequest {
                segments: &[kept(1.0), kept(0.0)],
                previous,
                busy_share,
                can_open: true,
                segments_per_drive,
                ..SegmentRequest::default()
            })
        };
        assert_eq!(choose(Some(0), 0.2, 2.0), Placement::Segment(0));
        assert_eq!(choose(None, 0.2, 2.0), Placement::NewSegment);
        assert_eq!(choose(None, 0.2, 32.0), Placement::Segment(1));
        assert_eq!(choose(Some(0), 0.9, 2.0), Placement::Segment(1));
        assert_eq!(choose(None, 0.9, 2.0), Placement::Segment(1));
    }

    #[test]
    fn holds_a_chunk_until_it_is_hinted_full_or_stalled() {
        let held = Buffer {
            bytes: 10,
            bytes_max: 64,
            ..Buffer::default()
        };
        let mut fill = Fill::default();
        assert!(!fill.write_now(&held));
        assert!(fill.write_now(&Buffer {
            hinted: true,
            ..held.clone()
        }));
        assert!(fill.write_now(&Buffer {
            bytes: 64,
            ..held.clone()
        }));
        assert!(fill.write_now(&Buffer {
            idle: STALL,
            ..held
        }));
    }
}
