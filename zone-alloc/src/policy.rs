//! The questions that the store asks, and the trait that answers them.

use std::time::Duration;

/// A placement policy. Its methods run under the store's lock and must not block.
pub trait Allocator: Send + 'static {
    /// A short name for `status`.
    fn name(&self) -> &str;

    /// Picks the zones of a new segment: `request.count` offered zones on distinct drives,
    /// within `request.domain_members_max`.
    fn choose_zones(&mut self, request: &ZoneRequest<'_>) -> Vec<ZoneAddress> {
        crate::pick_zones(request)
    }

    /// Picks the segment that takes a writer's next bytes. Bytes that are written together stay
    /// there until it is full.
    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement;

    /// Says whether to write buffered bytes now. Whatever the answer, the store writes them when
    /// their writer commits, when memory runs out, or to keep the commit interval.
    fn write_now(&mut self, buffer: &Buffer) -> bool;
}

/// How long a chunk is expected to live. Chunks with different hints do not share a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Lifetime {
    /// Soon deleted or overwritten.
    Short,
    /// Not known.
    #[default]
    Medium,
    /// Kept.
    Long,
}

/// A zone of a drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ZoneAddress {
    /// The drive's number in its pool.
    pub drive: u32,
    /// The zone's number on the drive.
    pub zone: u32,
}

/// The store needs a new segment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ZoneRequest<'a> {
    /// How many members it has. There are at least that many candidates.
    pub count: usize,
    /// The drives that can take one.
    pub candidates: &'a [Candidate],
    /// The most members that may share a failure domain, if the pool has such a limit. The
    /// candidates are enough to keep it.
    pub domain_members_max: Option<usize>,
    /// Randomness that a seeded store repeats.
    pub seed: u64,
}

/// A drive that can take a member of a new segment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Candidate {
    /// The drive's number in its pool.
    pub drive: u32,
    /// Its failure domain, or empty.
    pub domain: String,
    /// How many free zones it has in all.
    pub free_zones: u64,
    /// How many segments are being written to it.
    pub open_segments: usize,
    /// The bytes that wait to be read or written there.
    pub backlog_bytes: u64,
    /// Whether the segment is for [`Placement::Overlap`], and this is one of the drives for that.
    pub may_overlap: bool,
    /// The zones to choose from, in ascending order. Never empty.
    pub offered_zones: Vec<u32>,
}

/// A writer has bytes to place.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SegmentRequest<'a> {
    /// The open segments of the writer's lifetime. Never empty.
    pub segments: &'a [OpenSegment],
    /// Which of them took this writer's previous bytes.
    pub previous: Option<usize>,
    /// Whether the bytes are few enough to share a stripe with other chunks.
    pub small: bool,
    /// Whether free space and the drives' zone limits allow another open segment.
    pub can_open: bool,
    /// Whether enough drives for a whole segment have no open segment.
    pub drives_idle: bool,
    /// Whether fewer drives than that are idle, and a new segment may share a few busy ones.
    pub can_overlap: bool,
    /// What a new segment would meet, on the drives that have no open segment and then on those
    /// with the least backlog, among those few if it overlaps.
    pub new_segment: OpenSegment,
    /// How many of `segments` a drive holds, on average.
    pub segments_per_drive: f64,
    /// The share of the drives' time that clients have lately taken, from 0 to 1.
    pub busy_share: f64,
}

/// A segment that takes stripes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenSegment {
    /// The bytes that wait to be written at its busiest drive.
    pub backlog_bytes: u64,
    /// The mean of that over its drives.
    pub mean_backlog_bytes: u64,
    /// The share of its drives that would have to seek, because they last got another segment's
    /// stripe. It is 0 on drives that do not seek.
    pub seeking_share: f64,
    /// The bytes of each member that wait to be written.
    pub unwritten_bytes: u64,
    /// The bytes of small chunks that wait for more to share their stripe.
    pub gathered_bytes: u64,
    /// How many unfinished writers last wrote to it.
    pub writers: usize,
    /// How many of those were too slow for their chunk to be kept in memory until its end. The
    /// rest of such a chunk is read without a seek only if it follows here.
    pub spilled_writers: usize,
}

/// Where a writer's next bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// To this one of [`SegmentRequest::segments`].
    Segment(usize),
    /// To a new segment. Needs [`SegmentRequest::can_open`].
    NewSegment,
    /// To a new segment on the idle drives and a few busy ones. The store keeps such segments to
    /// one small group of drives, so that the others need not seek. Needs
    /// [`SegmentRequest::can_overlap`].
    Overlap,
}

/// Bytes in memory that could be written now: one writer's, or a stripe of small chunks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Buffer {
    /// How many there are.
    pub bytes: u64,
    /// The most that the memory budget lets one writer hold.
    pub bytes_max: u64,
    /// Whether they are small chunks that have committed, and share a stripe.
    pub shared: bool,
    /// Whether a flush hint came: nothing more is coming soon.
    pub hinted: bool,
    /// Whether a durable commit waits for them.
    pub awaited: bool,
    /// Whether their drives still have earlier stripes to write or flush.
    pub drives_busy: bool,
    /// How long ago their writer last sent anything.
    pub idle: Duration,
}
