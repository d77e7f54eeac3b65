//! Recomputing members of one segment, sequentially, into free zones.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::join_all;
use tokio::time::sleep;
use zone_alloc::ZoneAddress;

use crate::queue::{Class, ZoneWriter};
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::read::{Scanned, Seen, Sources, Walker};
use crate::store::segments::Layout;
use crate::store::shared::Shared;
use crate::store::tasks::verify::holds_chunk;

/// While clients are at work, a slow drive is written for one part in this many of the time.
const SLOW_TARGET_PACE: u32 = 4;

pub struct Job {
    sources: Sources,
    length: u64,
    class: Class,
    /// Read errors have held up earlier tries, and are now taken as final.
    is_last_try: bool,
    is_set_aside: bool,
    targets: Vec<(usize, ZoneAddress, ZoneWriter)>,
}

/// What a job has achieved.
pub enum Rebuilt {
    /// These members are durable in their new zones. There are none if the job failed.
    Members(Vec<(usize, ZoneAddress)>),
    /// A stripe cannot be decoded without a drive that is missing.
    AwaitsDrive,
    /// A stripe that holds a chunk cannot be decoded without a drive that was given up.
    LacksFailedDrive,
}

impl Rebuilt {
    /// Why the job has to be tried again, if it has.
    pub fn failure(&self) -> Option<&'static str> {
        match self {
            Self::Members(members) if members.is_empty() => Some("a read or a write has failed"),
            Self::AwaitsDrive => Some("it cannot be decoded without a missing drive"),
            Self::Members(_) | Self::LacksFailedDrive => None,
        }
    }

    pub fn members(&self) -> &[(usize, ZoneAddress)] {
        match self {
            Self::Members(members) => members,
            Self::AwaitsDrive | Self::LacksFailedDrive => &[],
        }
    }
}

impl Job {
    pub fn new(
        engine: &Engine,
        id: SegmentId,
        targets: Vec<(usize, ZoneAddress)>,
        class: Class,
        is_last_try: bool,
    ) -> Self {
        let segment = engine.segments().get(id).expect("the caller found it");
        let open = |(member, place): (usize, ZoneAddress)| {
            let queue = engine.drives().get(place.drive)?.queue()?;
            Some((member, place, queue.open_zone(place.zone, class)))
        };
        Self {
            sources: Sources::new(engine, segment.layout()),
            length: segment.length(),
            class,
            is_last_try,
            is_set_aside: segment.is_set_aside(),
            targets: targets.into_iter().filter_map(open).collect(),
        }
    }

    pub fn segment(&self) -> SegmentId {
        self.sources.layout.id
    }
}

/// Reads members that are only being moved as they are, and else the k least busy.
fn walker(
    shared: &Shared,
    sources: Sources,
    length: u64,
    class: Class,
    wanted: Vec<usize>,
) -> Walker {
    let is_copy = wanted
        .iter()
        .all(|&member| sources.reluctance(member, length) == 0);
    let mut order: Vec<usize> = (0..sources.width()).collect();
    order.sort_by_cached_key(|&member| {
        let load = sources.queues[member]
            .as_ref()
            .map_or(0, |queue| queue.backlog_bytes());
        (
            !(is_copy && wanted.contains(&member)),
            sources.reluctance(member, length),
            load,
        )
    });
    let eager = if is_copy {
        wanted.len()
    } else {
        sources.layout.data_shards
    };
    Walker::new(
        &shared.config,
        sources,
        0..length,
        class,
        order,
        eager,
        wanted,
    )
}

/// Whether to spare the clients: the one member that the segment lacks is going to a slow drive.
/// That drive makes it a long job, and all the while k others seek to feed it.
fn can_wait(
    shared: &Shared,
    sources: &Sources,
    length: u64,
    targets: &[(usize, ZoneAddress, ZoneWriter)],
) -> bool {
    let &[(wanted, place, _)] = targets else {
        return false;
    };
    let now = shared.look(|engine| {
        let is_slow = engine
            .drives()
            .get(place.drive)
            .is_some_and(|to| to.is_slow());
        (is_slow && engine.reports().clients_active).then(|| Sources::new(engine, &sources.layout))
    });
    let Some(now) = now else { return false };
    let mut others = (0..now.width()).filter(|&member| member != wanted);
    now.layout.code().parity_shards > 1 && others.all(|member| now.reluctance(member, length) == 0)
}

/// Whether a stripe that cannot be decoded is worth waiting for. One that a crash has torn is not:
/// it holds no chunk, and no missing member is counted on for it.
async fn is_needed(shared: &Arc<Shared>, layout: &Layout, stripe: &Scanned) -> bool {
    let mut members = layout.members.iter().zip(&stripe.seen);
    members.any(|(member, &seen)| seen == Seen::Missing && member.valid > stripe.range.start)
        || holds_chunk(shared, layout.id, std::slice::from_ref(&stripe.range)).await
}

/// Writes the job's members to their new zones.
///
/// What is beyond repair is written as zeros, which fail their CRCs, so that it holds up nothing
/// else. But if a drive that is missing or has failed might still have it, nothing is rebuilt.
pub async fn rebuild(
    shared: &Arc<Shared>,
    Job {
        sources,
        length,
        class,
        is_last_try,
        is_set_aside,
        targets,
    }: Job,
) -> Rebuilt {
    let mut walker = walker(
        shared,
        sources,
        length,
        class,
        targets.iter().map(|&(member, ..)| member).collect(),
    );
    let layout = walker.sources.layout.clone();
    let burst_bytes = Walker::burst_bytes(&shared.config, layout.members.len());
    let mut writes = VecDeque::new();
    let mut paced_until = None;
    let mut damaged = Vec::new();
    let mut holes = Vec::new();
    while let Some(mut stripe) = walker.next().await {
        let offset = stripe.range.start;
        for (member, _, writer) in &targets {
            let (parts, is_whole) = stripe.member_parts(*member);
            let drive_left = stripe
                .seen
                .iter()
                .zip(&walker.sources.queues)
                .any(|(&seen, queue)| seen == Seen::Missing && queue.is_some());
            let may_pass = !is_last_try && stripe.seen.contains(&Seen::ReadError);
            if !is_whole && (drive_left || may_pass) {
                return Rebuilt::Members(Vec::new());
            } else if !is_whole
                && walker.sources.awaits_drive
                && is_needed(shared, &layout, &stripe).await
            {
                return Rebuilt::AwaitsDrive;
            }
            if !is_whole {
                holes.push(stripe.range.clone());
                let may_set_aside = walker.sources.lacks_failed_drive && !is_set_aside;
                let hole = std::slice::from_ref(&stripe.range);
                if may_set_aside && holds_chunk(shared, layout.id, hole).await {
                    return Rebuilt::LacksFailedDrive;
                }
            }
            writes.push_back((offset, writer.write(offset, parts)));
        }
        for (member, seen) in stripe.seen.iter().enumerate() {
            if matches!(seen, Seen::Lacking | Seen::ReadError)
                && stripe.is_decodable()
                && damaged.iter().all(|&(other, _)| other != member)
            {
                damaged.push((member, offset));
            }
        }
        while let Some((_, write)) = writes.pop_front_if(|&mut (at, _)| at + burst_bytes < offset) {
            // Writes that the queue merged share a span.
            if let Ok(span) = write.await
                && paced_until.replace(span.ended) != Some(span.ended)
                && class == Class::Background
                && can_wait(shared, &walker.sources, length, &targets)
            {
                sleep((span.ended - span.started) * SLOW_TARGET_PACE).await;
            }
        }
        if targets.iter().all(|(.., writer)| writer.fault().is_some()) {
            return Rebuilt::Members(Vec::new());
        }
    }
    drop(walker);
    let syncs = join_all(targets.iter().map(|(.., writer)| {
        writer.close();
        writer.sync(length)
    }))
    .await;
    shared.step(|engine| {
        damaged
            .into_iter()
            .for_each(|(member, offset)| engine.note_damage(&layout, member, offset));
        holes
            .into_iter()
            .for_each(|hole| engine.note_hole(layout.id, hole));
    });
    let durable = targets.iter().zip(syncs).filter(|(_, sync)| sync.is_ok());
    Rebuilt::Members(
        durable
            .map(|(&(member, place, _), _)| (member, place))
            .collect(),
    )
}
