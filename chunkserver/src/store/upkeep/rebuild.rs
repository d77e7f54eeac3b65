//! Recomputing members of one segment, sequentially, into free zones.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::join_all;
use tokio::time::sleep;
use zone_alloc::ZoneAddress;

use crate::queue::{Class, ZoneWriter};
use crate::store::read::{Seen, Sources, Walker};
use crate::store::shared::Shared;
use crate::store::state::{Layout, State};

const TRIES_MAX: u32 = 3;
/// While clients are at work, a slow drive is written for one part in this many of the time.
const SLOW_TARGET_PACE: u32 = 4;

pub(super) struct Job {
    sources: Sources,
    pub length: u64,
    /// Read errors have held up earlier tries, and are now taken as final.
    is_last_try: bool,
    targets: Vec<(usize, ZoneAddress, ZoneWriter)>,
}

impl Job {
    pub(super) fn new(
        state: &State,
        layout: Arc<Layout>,
        length: u64,
        targets: Vec<(usize, ZoneAddress)>,
    ) -> Self {
        let open = |(member, place): (usize, ZoneAddress)| {
            Some((
                member,
                place,
                state.drives[&place.drive]
                    .queue
                    .as_ref()?
                    .open_zone(place.zone, Class::Background),
            ))
        };
        Self {
            is_last_try: state
                .repair
                .failures
                .get(&layout.id)
                .is_some_and(|&failures| failures >= TRIES_MAX),
            sources: Sources::new(state, &layout),
            length,
            targets: targets.into_iter().filter_map(open).collect(),
        }
    }

    pub(super) fn segment(&self) -> u64 {
        self.sources.layout.id
    }
}

/// Reads members that are only being moved as they are, and else the k least busy.
fn walker(shared: &Shared, sources: Sources, length: u64, wanted: Vec<usize>) -> Walker {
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
        &shared.shape,
        sources,
        0..length,
        Class::Background,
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
    let state = shared.state();
    if !state.repair.clients_active || !state.drives.get(&place.drive).is_some_and(|to| to.slow) {
        return false;
    }
    let now = Sources::new(&state, &sources.layout);
    let mut others = (0..now.width()).filter(|&member| member != wanted);
    shared.shape.m > 1 && others.all(|member| now.reluctance(member, length) == 0)
}

/// Returns the members that are now durable in their new zones.
///
/// What is beyond repair is written as zeros, which fail their CRCs, so that it holds up nothing
/// else. But if a drive that is away might still have it, nothing is rebuilt.
pub(super) async fn rebuild(
    shared: &Arc<Shared>,
    Job {
        sources,
        length,
        is_last_try,
        targets,
    }: Job,
) -> Vec<(usize, ZoneAddress)> {
    let mut walker = walker(
        shared,
        sources,
        length,
        targets.iter().map(|&(member, ..)| member).collect(),
    );
    let (layout, burst_bytes) = (
        walker.sources.layout.clone(),
        Walker::burst_bytes(&shared.shape),
    );
    let (mut writes, mut paced_until) = (VecDeque::new(), None);
    let (mut damaged, mut holes) = (Vec::new(), Vec::new());
    while let Some(mut stripe) = walker.next().await {
        let offset = stripe.range.start;
        for (member, _, writer) in &targets {
            let (parts, is_whole) = stripe.member_parts(*member);
            let drive_left = stripe
                .seen
                .iter()
                .zip(&walker.sources.queues)
                .any(|(&seen, queue)| seen == Seen::Absent && queue.is_some());
            let may_pass = !is_last_try && stripe.seen.contains(&Seen::ReadError);
            if !is_whole && (walker.sources.awaits_drive || drive_left || may_pass) {
                return Vec::new();
            }
            if !is_whole {
                holes.push(stripe.range.clone());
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
                && can_wait(shared, &walker.sources, length, &targets)
            {
                sleep((span.ended - span.started) * SLOW_TARGET_PACE).await;
            }
        }
        if targets.iter().all(|(.., writer)| writer.fault().is_some()) {
            return Vec::new();
        }
    }
    drop(walker);
    let syncs = join_all(targets.iter().map(|(.., writer)| {
        writer.close();
        writer.sync(length)
    }))
    .await;
    shared.step(|state| {
        damaged
            .into_iter()
            .for_each(|(member, offset)| state.note_damage(&layout, member, offset));
        holes
            .into_iter()
            .for_each(|hole| state.note_hole(layout.id, hole));
    });
    targets
        .iter()
        .zip(syncs)
        .filter(|(_, sync)| sync.is_ok())
        .map(|(&(member, place, _), _)| (member, place))
        .collect()
}
