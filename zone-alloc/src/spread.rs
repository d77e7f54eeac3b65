//! The policy that gives concurrent chunks a segment each.

use crate::{Allocator, Buffer, Placement, SegmentRequest};

/// Gives each new chunk an open segment that no other is using, up to the open-zone limit, and
/// queues each stripe as it arrives. Chunks stay contiguous; heads move between zones.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Spread {}

impl Allocator for Spread {
    fn name(&self) -> &str {
        "spread"
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        let segments = request.segments;
        let gathering = segments
            .iter()
            .position(|segment| segment.gathered_bytes > 0);
        if let Some(index) = request.previous.or(gathering.filter(|_| request.small)) {
            return Placement::Segment(index);
        }
        let least_used = segments.iter().enumerate().min_by_key(|(_, segment)| {
            (
                segment.writers,
                segment.unwritten_bytes > 0,
                segment.backlog_bytes,
            )
        });
        let Some((index, segment)) = least_used else {
            return Placement::NewSegment;
        };
        let taken = segment.writers > 0 || (segment.unwritten_bytes > 0 && !request.small);
        if request.can_open && (taken || (segment.backlog_bytes > 0 && request.drives_idle)) {
            Placement::NewSegment
        } else {
            Placement::Segment(index)
        }
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        !buffer.shared || buffer.hinted || !buffer.drives_busy
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OpenSegment;

    fn choose(writers: &[usize], can_open: bool, previous: Option<usize>) -> Placement {
        let segment = |&writers| OpenSegment {
            writers,
            ..OpenSegment::default()
        };
        let segments: Vec<_> = writers.iter().map(segment).collect();
        let request = SegmentRequest {
            segments: &segments,
            can_open,
            previous,
            ..SegmentRequest::default()
        };
        Spread::default().choose_segment(&request)
    }

    #[test]
    fn concurrent_chunks_get_a_segment_each_up_to_the_limit() {
        assert_eq!(choose(&[1, 1], true, None), Placement::NewSegment);
        assert_eq!(choose(&[1, 0], true, None), Placement::Segment(1));
        assert_eq!(choose(&[2, 1], false, None), Placement::Segment(1));
        assert_eq!(choose(&[2, 0], true, Some(0)), Placement::Segment(0));
    }
}
