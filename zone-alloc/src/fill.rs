//! The default policy: one open zone per drive, written in long runs.

use std::time::Duration;

use crate::{Allocator, Buffer, Placement, SegmentRequest};

/// A writer that has sent nothing for this long is spilled.
const STALL: Duration = Duration::from_secs(1);

/// Keeps about one zone open per drive, and buffers each chunk so that it lands in one run.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Fill {}

impl Allocator for Fill {
    fn name(&self) -> &str {
        "fill"
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        let segments = request.segments;
        let gathering = segments
            .iter()
            .position(|segment| segment.gathered_bytes > 0);
        if let Some(index) = request.previous.or(gathering.filter(|_| request.small)) {
            return Placement::Segment(index);
        }
        let least_busy = (0..segments.len()).min_by_key(|&index| segments[index].backlog_bytes);
        let index = least_busy.unwrap_or(0);
        let busy = segments
            .get(index)
            .is_none_or(|segment| segment.backlog_bytes > 0);
        if busy && request.can_open && request.drives_idle {
            Placement::NewSegment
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
    use crate::OpenSegment;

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
    fn opens_another_segment_only_on_idle_drives_and_only_when_all_are_busy() {
        assert_eq!(choose(&[9, 5], true), Placement::NewSegment);
        assert_eq!(choose(&[9, 5], false), Placement::Segment(1));
        assert_eq!(choose(&[0, 5], true), Placement::Segment(0));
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
