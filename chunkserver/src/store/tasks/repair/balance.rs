//! Evening out the drives, by rebuilding members elsewhere.

use crate::DriveId;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::pool::Drive;

/// A drive that is emptier than another by this share of its zones takes members from it.
const IMBALANCE_MAX: f64 = 0.1;
/// One attempt looks at this many of the fullest drive's segments.
const SEARCHED_MAX: usize = 256;

#[derive(Default)]
pub struct Balancer {
    /// The search for a member to move goes on with this segment.
    next: SegmentId,
}

/// The fullest drive and the emptiest, if they are far enough apart to move members.
fn uneven_drives(engine: &Engine) -> Option<(&Drive, &Drive)> {
    let pool = engine.pool();
    let drives = pool.drives().eligible();
    if drives.len() <= pool.config().width() {
        return None;
    }
    // Zones that wait for a checkpoint count as free, or a drive would be emptied too far.
    let unused = |drive: &Drive| drive.zones().saturating_sub(drive.members().count());
    let free_share = |drive: &Drive| unused(drive) as f64 / drive.zones().max(1) as f64;
    let by_share = |a: &&Drive, b: &&Drive| free_share(a).total_cmp(&free_share(b));
    let (from, to) = (
        drives.iter().copied().min_by(by_share)?,
        drives.iter().copied().max_by(by_share)?,
    );
    let space = engine.space();
    let is_short = space.free <= space.client_floor() + space.cleaner_reserve;
    // With no room to work in, the cleaner needs every zone that can be evened out.
    let is_stuck = engine.reports().cleaner.is_stuck();
    let is_stranded =
        is_stuck || (is_short && to.free().count() > space.free + 2 * space.cleaner_reserve);
    // Each checkpoint lands on other drives, which alone must not make a move look useful.
    let lead_min = pool.checkpoint_segments().len() as u64 + if is_stuck { 2 } else { 5 };
    // Repairs that are held up come before evenness, but may be waiting for the stranded space.
    let is_uneven = free_share(to) - free_share(from) > IMBALANCE_MAX
        && free_share(from) < 0.5
        && pool.needs().is_empty();
    ((is_stranded || is_uneven) && to.free().count() >= unused(from) + lead_min)
        .then_some((from, to))
}

impl Balancer {
    /// A member to move from the fullest drive to the emptiest: its segment, its index and that
    /// drive. That is how a drive added to a full pool comes to take its share.
    pub fn next_move(&mut self, engine: &Engine) -> Option<(SegmentId, usize, DriveId)> {
        let ((from, to), pool, start) = (uneven_drives(engine)?, engine.pool(), self.next);
        let earlier = from
            .members()
            .segments_from(SegmentId::default())
            .take_while(|&id| id < start);
        let mut segments = from
            .members()
            .segments_from(start)
            .chain(earlier)
            .take(SEARCHED_MAX);
        segments.find_map(|id| {
            self.next = id.next();
            let layout = pool.segment(id)?.layout();
            let is_settled =
                engine.catalog().live_bytes_in(id) > 0 && pool.open_segment(id).is_none();
            let member = layout
                .members
                .iter()
                .position(|member| member.place.is_some_and(|place| place.drive == from.id()))?;
            (is_settled && layout.places().all(|place| place.drive != to.id())).then_some((
                id,
                member,
                to.id(),
            ))
        })
    }
}
