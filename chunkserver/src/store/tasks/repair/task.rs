//! Deciding what to rebuild next: the least protected segments first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::sleep;
use zone_alloc::ZoneAddress;

use super::balance::Balancer;
use super::destinations::{Destinations, NoDestination, due_members};
use super::rebuild::{Job, Rebuilt, rebuild};
use crate::DriveId;
use crate::queue::Class;
use crate::runtime::memory::Use;
use crate::runtime::worker::Worker;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::read::Walker;
use crate::store::segments::Segment;
use crate::store::shared::Shared;

/// One step looks at this many needy segments,
const EXAMINED_MAX: usize = 128;
/// and waits for a rebuild to end once this many of them are held up by busy drives.
const HELD_UP_MAX: usize = 64;
/// After this many failed tries, read errors are taken as final.
const TRIES_MAX: u32 = 3;
/// The pause before a segment is tried again.
const REST: Duration = Duration::from_secs(1);

enum Next {
    Job(Job),
    /// There are more segments to look at than one step may.
    LookAgain,
}

enum Event {
    Ended(SegmentId, Rebuilt),
    /// The rest is over, after a try that `awaited_drive` or not.
    Rested {
        segment: SegmentId,
        awaited_drive: bool,
    },
}

#[derive(Default)]
struct Repair {
    /// The segments being rebuilt, and the zones that their new members go to.
    running: BTreeMap<SegmentId, Vec<ZoneAddress>>,
    /// Segments whose rebuild has just failed or left damage, and is not tried again yet.
    resting: BTreeSet<SegmentId>,
    /// How many times in a row each segment's rebuild has failed.
    failures: BTreeMap<SegmentId, u32>,
    balancer: Balancer,
}

/// What one rebuild holds in memory, at most.
fn job_bytes(engine: &Engine) -> u64 {
    let code = engine.widest_code();
    Walker::burst_bytes(engine.config(), code.width()) * (3 * code.data_shards as u64 / 2 + 2)
}

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    let mut repair = Repair::default();
    let mut events = FuturesUnordered::<BoxFuture<'_, Option<Event>>>::new();
    loop {
        let next = |engine: &mut Engine| {
            let quarters = if engine.reports().clients_active {
                1
            } else {
                4
            };
            let running_max =
                (shared.memory.cap(Use::Read) * quarters / 4 / job_bytes(engine)).max(1);
            let next = repair.next(engine, running_max as usize);
            if engine.reports().repairs == 0 && !engine.segments().needs().has_queue() {
                worker.clear_failure();
            }
            next
        };
        tokio::select! {
            biased;
            Some(Some(event)) = events.next() => {
                if let Some(rested) = shared.step(|engine| repair.take(engine, event)) {
                    events.push(sleep(REST).map(|()| Some(rested)).boxed());
                }
            }
            next = shared.until(next) => {
                let Next::Job(job) = next else {
                    tokio::task::yield_now().await;
                    continue;
                };
                let own = shared.clone();
                let worker = worker.clone();
                let task = shared.tasks.spawn(async move {
                    let bytes = own.look(job_bytes);
                    let _permit = own.memory.take(Use::Read, bytes, own.memory.ticket()).await;
                    let _round = worker.begin();
                    let segment = job.segment();
                    let rebuilt = rebuild(&own, job).await;
                    match rebuilt.failure() {
                        Some(cause) => worker.fail(format_args!("segment {}: {cause}", segment.0)),
                        None => worker.clear_failure(),
                    }
                    Event::Ended(segment, rebuilt)
                });
                events.push(task.map(|ended| ended.ok().flatten()).boxed());
            }
        }
    }
}

impl Repair {
    fn next(&mut self, engine: &mut Engine, running_max: usize) -> Option<Next> {
        if let Some(job) = self.next_awaited(engine) {
            return Some(Next::Job(job));
        } else if self.running.len() >= running_max
            || !engine.drives().can_write_root()
            || engine.is_closing()
        {
            return None;
        }
        let next = self
            .next_needy(engine)
            .or_else(|| self.next_balancing(engine).map(Next::Job));
        if next.is_none() && self.running.is_empty() && !engine.segments().needs().has_queue() {
            conclude(engine);
        }
        next
    }

    fn destinations(&self, engine: &Engine) -> Destinations {
        let busy = self
            .running
            .values()
            .flatten()
            .map(|place| place.drive)
            .collect();
        Destinations {
            room: engine.repair_room(),
            busy,
        }
    }

    /// A member that acknowledgements wait for. It does not wait for other rebuilds.
    fn next_awaited(&mut self, engine: &mut Engine) -> Option<Job> {
        let (id, chosen) = engine.awaited_members().find_map(|(id, member)| {
            let is_ready = engine.segments().get_open(id).is_none()
                && !self.running.contains_key(&id)
                && !self.resting.contains(&id);
            let segment = engine.segments().get(id).filter(|_| is_ready)?;
            let destinations = Destinations {
                room: engine.repair_room(),
                busy: BTreeSet::new(),
            };
            Some((
                id,
                destinations
                    .choose(engine.drives(), segment, &[member])
                    .ok()?,
            ))
        })?;
        Some(self.start(engine, id, chosen, Class::Urgent))
    }

    fn next_needy(&mut self, engine: &mut Engine) -> Option<Next> {
        let needs = engine.segments().needs();
        if !needs.has_queue() && !needs.has_parked() {
            return None;
        }
        let destinations = self.destinations(engine);
        let held = engine.held_segments();
        let mut held_up = Vec::new();
        let mut examined = 0;
        let mut next = None;
        while next.is_none()
            && held_up.len() < HELD_UP_MAX
            && let Some(urgency) = engine.next_needy(&destinations.room)
        {
            examined += 1;
            next = (examined >= EXAMINED_MAX).then_some(Next::LookAgain);
            let id = urgency.segment;
            // These come up again when they are settled or rebuilt, or a new base replaces them.
            if engine.segments().get_open(id).is_some()
                || self.running.contains_key(&id)
                || engine.segments().is_checkpoint(id)
            {
                continue;
            } else if self.resting.contains(&id) {
                held_up.push(urgency);
                continue;
            } else if engine.index().is_unreferenced(id) && !held.contains(&id) {
                engine.free_unreferenced(id);
                continue;
            }
            let segment = engine.segments().get(id).expect("a needy segment");
            let due = due_members(engine.drives(), segment);
            if due.is_empty() {
                continue;
            }
            match destinations.choose(engine.drives(), segment, &due) {
                Ok(chosen) => {
                    next = Some(Next::Job(self.start(engine, id, chosen, Class::Background)))
                }
                Err(NoDestination::Busy) => held_up.push(urgency),
                Err(NoDestination::Useless { drives, for_limit }) => {
                    engine.park_needy(urgency, drives, for_limit)
                }
            }
        }
        held_up
            .into_iter()
            .for_each(|urgency| engine.put_back_needy(urgency));
        next
    }

    fn next_balancing(&mut self, engine: &mut Engine) -> Option<Job> {
        let is_calm = self.running.is_empty()
            && self.resting.is_empty()
            && !engine.segments().needs().has_queue();
        let (id, member, to) = is_calm.then(|| self.balancer.next_move(engine))??;
        let mut destinations = self.destinations(engine);
        destinations.room.drives.retain(|&drive| drive == to);
        let chosen = destinations
            .choose(engine.drives(), engine.segments().get(id)?, &[member])
            .ok()?;
        engine.count("member_rebalanced");
        Some(self.start(engine, id, chosen, Class::Background))
    }

    fn start(
        &mut self,
        engine: &mut Engine,
        id: SegmentId,
        chosen: Vec<(usize, DriveId)>,
        class: Class,
    ) -> Job {
        let claim = |(member, drive)| {
            (
                member,
                engine
                    .claim_zone(drive)
                    .expect("a destination has a free zone"),
            )
        };
        let targets: Vec<(usize, ZoneAddress)> = chosen.into_iter().map(claim).collect();
        self.running
            .insert(id, targets.iter().map(|&(_, place)| place).collect());
        engine.reports_mut().rebuilt.get_or_insert_default();
        self.report(engine);
        let is_last_try = self
            .failures
            .get(&id)
            .is_some_and(|&failures| failures >= TRIES_MAX);
        Job::new(engine, id, targets, class, is_last_try)
    }

    fn report(&self, engine: &mut Engine) {
        engine.reports_mut().repairs = self.running.len() + self.resting.len();
    }

    /// Takes in an event. Returns the event that is to follow after a rest, if any.
    fn take(&mut self, engine: &mut Engine, event: Event) -> Option<Event> {
        let rested = match event {
            Event::Ended(segment, rebuilt) => {
                let awaited_drive = matches!(rebuilt, Rebuilt::AwaitsDrive);
                let must_rest =
                    self.end_job(engine, segment, &rebuilt) && self.resting.insert(segment);
                must_rest.then_some(Event::Rested {
                    segment,
                    awaited_drive,
                })
            }
            Event::Rested {
                segment,
                awaited_drive,
            } => {
                self.resting.remove(&segment);
                let mut members = engine
                    .segments()
                    .get(segment)
                    .into_iter()
                    .flat_map(|segment| &segment.layout().members);
                let is_still_missing = members.any(|member| {
                    engine
                        .drives()
                        .at(member.place)
                        .is_some_and(|drive| drive.may_return())
                });
                // The sweep brings the segment up again when that drive returns or is failed.
                if !(awaited_drive && is_still_missing) {
                    engine.assess(segment);
                }
                None
            }
        };
        self.report(engine);
        rested
    }

    /// Points the segment at the members that were rebuilt. Returns whether it should rest.
    fn end_job(&mut self, engine: &mut Engine, id: SegmentId, rebuilt: &Rebuilt) -> bool {
        let length = engine.segments().get(id).map(Segment::length);
        let members = rebuilt.members();
        let failures = self.failures.remove(&id).unwrap_or(0);
        if length.is_some() && members.is_empty() {
            self.failures.insert(id, failures + 1);
        }
        for place in self.running.remove(&id).unwrap_or_default() {
            let member = members
                .iter()
                .find(|&&(_, new)| new == place)
                .filter(|_| engine.drives().get(place.drive).is_some());
            let Some((&(member, _), length)) = member.zip(length) else {
                engine.free_zone(place);
                continue;
            };
            engine.replace_member(id, member, place);
            engine
                .reports_mut()
                .rebuilt
                .get_or_insert_default()
                .done_bytes += length;
            engine.count_towards_checkpoint(length);
        }
        if matches!(rebuilt, Rebuilt::LacksFailedDrive) {
            self.failures.remove(&id);
            engine.set_aside(id);
            return false;
        }
        // Drives that spoil what they are given would keep a segment going round.
        let is_damaged = |segment: &Segment| {
            segment
                .layout()
                .members
                .iter()
                .any(|member| member.valid < segment.length())
        };
        members.is_empty() || engine.segments().get(id).is_some_and(is_damaged)
    }
}

/// Saves what has been rebuilt once there is no more to do, and lets emptied drives go.
fn conclude(engine: &mut Engine) {
    if engine.checkpoints().is_pending() || engine.is_sweeping() {
        return;
    }
    if engine.has_unsaved_repairs() {
        engine.want_checkpoint();
    } else if let Some(id) = engine
        .emptied_drive()
        .map(|drive| drive.id())
        .filter(|_| !engine.drive_awaits_readers())
    {
        engine.start_leaving(id);
    } else if engine.segments().needs().is_empty() {
        engine.reports_mut().rebuilt = None;
    }
}
