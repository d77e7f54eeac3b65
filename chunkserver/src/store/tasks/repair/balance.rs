//! Evening out the drives, by rebuilding members elsewhere.

use crate::DriveId;
use crate::store::drives::{Drive, Fit};
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::space::Space;

/// A drive that is emptier than another by this share of its zones takes members from it.
const IMBALANCE_MAX: f64 = 0.1;
/// One attempt looks at this many pairs of drives,
const PAIRS_MAX: usize = 8;
/// and at this many of each fuller drive's segments.
const SEARCHED_MAX: usize = 256;
/// The domain limit may rule out every move. After this many searches in vain there is only one
/// for each new segment.
const MISSES_MAX: usize = 64;

#[derive(Default)]
pub struct Balancer {
    /// The search for a member to move goes on with this segment.
    next: SegmentId,
    /// Which of the uneven pairs of drives it goes on with.
    turn: usize,
    /// How many searches in a row have found nothing, and the newest segment at the last.
    misses: usize,
    newest: SegmentId,
}

/// The pairs of drives to even out: of the whole pool, and under the domain limit of each domain.
fn uneven_pairs(engine: &Engine) -> Vec<(&Drive, &Drive)> {
    let space = engine.space();
    let mut drives = engine.drives().eligible();
    if drives.len() <= engine.config().width() {
        return Vec::new();
    }
    let mut pairs = Vec::from_iter(uneven_drives(engine, &space, &drives));
    if engine.drives().has_domain_limit() {
        drives.sort_by_key(|drive| &drive.record().domain);
        let domains = drives.chunk_by(|a, b| a.record().domain == b.record().domain);
        pairs.extend(domains.filter_map(|drives| uneven_drives(engine, &space, drives)));
    }
    pairs
}

/// The fullest of the drives and the emptiest, if they are far enough apart to move members.
fn uneven_drives<'a>(
    engine: &Engine,
    space: &Space,
    drives: &[&'a Drive],
) -> Option<(&'a Drive, &'a Drive)> {
    // Zones that wait for a checkpoint count as free, or a drive would be emptied too far.
    let unused = |drive: &Drive| drive.zones().saturating_sub(drive.members().count());
    let free_share = |drive: &Drive| unused(drive) as f64 / drive.zones().max(1) as f64;
    let by_share = |a: &&Drive, b: &&Drive| free_share(a).total_cmp(&free_share(b));
    let from = drives.iter().copied().min_by(by_share)?;
    let to = drives.iter().copied().max_by(by_share)?;
    let is_short = space.free <= space.client_floor() + space.cleaner_reserve;
    // With no room to work in, the cleaner needs every zone that can be evened out.
    let is_stuck = engine.reports().cleaner.is_stuck();
    let is_stranded =
        is_stuck || (is_short && to.free().count() > space.free + 2 * space.cleaner_reserve);
    // Each checkpoint lands on other drives, which alone must not make a move look useful.
    let lead_min =
        engine.segments().checkpoint_segments().len() as u64 + if is_stuck { 2 } else { 5 };
    // Repairs that are held up come before evenness, but may be waiting for the stranded space.
    let is_uneven = free_share(to) - free_share(from) > IMBALANCE_MAX
        && free_share(from) < 0.5
        && engine.segments().needs().is_empty();
    ((is_stranded || is_uneven) && to.free().count() >= unused(from) + lead_min)
        .then_some((from, to))
}

impl Balancer {
    /// A member to move from a full drive to an empty one: its segment, its index and that drive.
    /// That is how a drive added to a full pool comes to take its share.
    pub fn next_move(&mut self, engine: &Engine) -> Option<(SegmentId, usize, DriveId)> {
        let newest = engine.segments().last_id();
        if std::mem::replace(&mut self.newest, newest) == newest && self.misses >= MISSES_MAX {
            return None;
        }
        let pairs = uneven_pairs(engine);
        let found = (0..pairs.len().min(PAIRS_MAX)).find_map(|_| {
            let (from, to) = pairs[self.turn % pairs.len()];
            let found = self.search(engine, from, to);
            self.turn += usize::from(found.is_none());
            found
        });
        self.misses = if found.is_some() || pairs.is_empty() {
            0
        } else {
            self.misses + 1
        };
        found
    }

    fn search(
        &mut self,
        engine: &Engine,
        from: &Drive,
        to: &Drive,
    ) -> Option<(SegmentId, usize, DriveId)> {
        let start = self.next;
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
            let segment = engine.segments().get(id)?;
            let is_settled =
                engine.index().live_bytes_in(id) > 0 && engine.segments().get_open(id).is_none();
            let drives = segment.layout().drives();
            let member = drives.iter().position(|&drive| drive == Some(from.id()))?;
            let fits = segment.fit_for(engine.drives(), &drives, member)(to) < Fit::Crowded;
            (is_settled && fits).then_some((id, member, to.id()))
        })
    }
}
