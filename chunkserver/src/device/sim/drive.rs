//! One simulated drive: it checks requests as they arrive and carries them out when they are due.
//!
//! Nothing runs in the background. Whoever next touches the drive carries out what has fallen
//! due, so a request goes on even if its future or its runtime is dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rand::RngExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::blocks::Block;
use super::faults::{Events, FaultPlan};
use super::medium::{Medium, PastPointer};
use super::request::{Outcome, Reply, Request};
use super::timing::{Mechanics, TICK};
use super::{Fault, Rng, SimCounters, SimSpec};
use crate::device::{Access, AlignedBuf, BLOCK_BYTES, DeviceError, Zone, ZoneState};

struct InFlight {
    request: Request,
    fault: Option<Fault>,
    /// A flush covers only the changes that had completed when it was sent.
    changes_before: u64,
    reply: oneshot::Sender<Outcome>,
}

pub(super) struct Drive {
    pub name: String,
    pub spec: SimSpec,
    pub rng: Rng,
    pub medium: Medium,
    pub faults: FaultPlan,
    pub counters: SimCounters,
    pub events: Events,
    pub violations: Vec<String>,
    pub present: bool,
    pub hung: bool,
    pub slowdown: f64,
    /// Handles from before the last loss of power are dead.
    pub generation: u64,
    pub holders: Vec<Access>,
    mechanics: Mechanics,
    /// By the time they are due, then by arrival.
    in_flight: BTreeMap<(Instant, u64), InFlight>,
    arrivals: u64,
    /// Zones whose pointer the host cannot know, and whether a failed write has told it so.
    unsure_zones: BTreeMap<u32, bool>,
}

impl Drive {
    pub(super) fn new(name: String, spec: SimSpec, rng: Rng) -> Self {
        Self {
            name,
            spec,
            rng,
            medium: Medium::default(),
            faults: FaultPlan::default(),
            counters: SimCounters::default(),
            events: Events::default(),
            violations: Vec::new(),
            present: true,
            hung: false,
            slowdown: 1.0,
            generation: 0,
            holders: Vec::new(),
            mechanics: Mechanics::default(),
            in_flight: BTreeMap::new(),
            arrivals: 0,
            unsure_zones: BTreeMap::new(),
        }
    }

    pub(super) fn open(&mut self, access: Access) -> Result<(), DeviceError> {
        if !self.present {
            return Err(DeviceError::Absent);
        }
        let conflicts = |held: &Access| [*held, access].contains(&Access::ReadWrite);
        if self.holders.iter().any(conflicts) || (self.hung && !self.in_flight.is_empty()) {
            return Err(DeviceError::InUse(format!("{} is open", self.name)));
        }
        if self.holders.is_empty() {
            self.complete_while(|_, _| true);
            self.mechanics.stop();
            self.unsure_zones.clear();
        }
        if self.spec.forgets_pointers {
            for zone in self.medium.active_zones(&self.spec) {
                self.medium.zone(zone).finished = true;
            }
        }
        self.holders.push(access);
        Ok(())
    }

    /// Accepts a request, and says when it will be due.
    pub(super) fn submit(
        &mut self,
        request: Request,
        access: Access,
    ) -> Result<(Instant, oneshot::Receiver<Outcome>), DeviceError> {
        self.catch_up();
        if let Err(rule) = self.check(&request, access) {
            let violation = format!("{}: {request}: {rule}", self.name);
            self.violations.push(violation.clone());
            return Err(DeviceError::Rejected(violation));
        }
        self.counters.count(&request);
        let due = self.mechanics.schedule(
            &self.spec,
            &request,
            self.medium.state(&self.spec, request.range().0),
            self.slowdown,
            &mut self.rng,
            &mut self.counters,
        );
        let (reply, receiver) = oneshot::channel();
        let in_flight = InFlight {
            fault: self.faults.draw(&request, &mut self.rng),
            changes_before: match access {
                Access::ReadOnly => 0,
                Access::ReadWrite => self.medium.changes,
            },
            request,
            reply,
        };
        self.arrivals += 1;
        self.in_flight.insert((due, self.arrivals), in_flight);
        Ok((due, receiver))
    }

    /// The counters, with the standby that it is in now.
    pub(super) fn counters_now(&self) -> SimCounters {
        let standby = self
            .mechanics
            .motor
            .standby_time(&self.spec, Instant::now());
        SimCounters {
            standby_time: self.counters.standby_time + standby.unwrap_or_default(),
            ..self.counters
        }
    }

    /// Names the rule that `request` breaks. What the host cannot know breaks none.
    fn check(&self, request: &Request, access: Access) -> Result<(), &'static str> {
        if self.mechanics.motor.is_stopped() && !matches!(request, Request::Start) {
            return Err("the drive is stopped");
        }
        let (zone, offset, length) = request.range();
        if zone >= self.spec.zones {
            return Err("there is no such zone");
        }
        let empty_write = matches!(request, Request::Write { .. }) && length == 0;
        if empty_write || !(offset | length).is_multiple_of(BLOCK_BYTES as u64) {
            return Err("it is not made of whole blocks");
        }
        if offset.saturating_add(length) > self.spec.capacity(zone) {
            return Err("it crosses the end of the zone");
        }
        if request.target().is_none() {
            return Ok(());
        }
        if access == Access::ReadOnly {
            return Err("the drive was opened read-only");
        }
        let is_write = |request: &Request| matches!(request, Request::Write { .. });
        let mut others = self.in_flight.values().map(|other| &other.request);
        if others
            .any(|other| other.target() == Some(zone) && (is_write(other) || is_write(request)))
        {
            return Err("another request to the zone is in flight");
        }
        match (request, self.medium.state(&self.spec, zone)) {
            (_, ZoneState::Conventional) => Err("the zone is conventional"),
            (_, ZoneState::ReadOnly | ZoneState::Offline) | (Request::Reset { .. }, _) => Ok(()),
            (Request::Write { .. }, state) => self.check_write(zone, offset, state),
            (_, ZoneState::Empty) if !self.unsure_zones.contains_key(&zone) => self.check_slot(),
            _ => Ok(()),
        }
    }

    fn check_write(&self, zone: u32, offset: u64, state: ZoneState) -> Result<(), &'static str> {
        match (self.unsure_zones.get(&zone), state) {
            (Some(true), _) => Err("a write to the zone has failed, and it has not been reset"),
            (Some(false), _) => Ok(()),
            (None, ZoneState::Empty) if offset == 0 => self.check_slot(),
            (None, ZoneState::Active { write_pointer }) if offset == write_pointer => Ok(()),
            (None, ZoneState::Full) => Err("the zone is full"),
            (None, _) => Err("it does not start at the write pointer"),
        }
    }

    fn check_slot(&self) -> Result<(), &'static str> {
        let Some(slots) = self.spec.active_slots() else {
            return Ok(());
        };
        let mut active = BTreeSet::from_iter(self.medium.active_zones(&self.spec));
        for other in self.in_flight.values() {
            if let Request::Write { zone, .. } = other.request
                && self.medium.state(&self.spec, zone) == ZoneState::Empty
            {
                active.insert(zone);
            }
        }
        if active.len() >= slots as usize {
            return Err("too many zones are active");
        }
        Ok(())
    }

    /// Completes what is due, except what the caller has yet to hear of: that is still in flight.
    pub(super) fn catch_up(&mut self) {
        let now = Instant::now();
        self.complete_while(|due, abandoned| due + TICK <= now || (abandoned && due <= now));
    }

    pub(super) fn complete_until(&mut self, time: Instant) {
        self.complete_while(|due, _| due <= time);
    }

    fn complete_while(&mut self, ready: impl Fn(Instant, bool) -> bool) {
        while !self.hung
            && let Some(first) = self.in_flight.first_entry()
            && ready(first.key().0, first.get().reply.is_closed())
        {
            let next = first.remove();
            let outcome = self.execute(next.request, next.fault, next.changes_before);
            let _ = next.reply.send(outcome);
        }
    }

    /// Requests in flight may or may not reach the cache, which is then lost.
    pub(super) fn lose_power(&mut self) {
        for next in std::mem::take(&mut self.in_flight).into_values() {
            if !self.hung && self.rng.random() {
                let _ = self.execute(next.request, next.fault, next.changes_before);
            }
        }
        self.medium
            .lose_cache(&self.spec, &mut self.rng, &mut self.events);
        self.mechanics.stop();
        self.holders.clear();
        self.generation += 1;
    }

    fn execute(&mut self, request: Request, fault: Option<Fault>, changes_before: u64) -> Outcome {
        if let Some(fault) = fault {
            self.events.count(format!("{fault:?}"));
        }
        if let Some(zone) = request.target()
            && self.medium.zone(zone).broken.is_some()
        {
            return Err(failure("the zone is read-only or offline"));
        }
        match request {
            Request::Read {
                zone,
                offset,
                length,
            } => return self.read(zone, offset, length, fault),
            Request::Write { zone, blocks, .. } => return self.write(zone, blocks, fault),
            Request::Report if fault.is_none() => return Ok(self.report()),
            Request::Report => {}
            Request::Flush if fault.is_none() => self.medium.flush(changes_before),
            Request::Flush => {
                let rng = &mut self.rng;
                let events = &mut self.events;
                for zone in self.medium.fail_flush(&self.spec, rng, events) {
                    self.unsure_zones.entry(zone).or_insert(false);
                }
            }
            Request::Reset { .. } | Request::Finish { .. }
                if fault.is_some() && self.rng.random() => {}
            Request::Reset { zone } => {
                self.medium.reset(zone, !self.spec.deduplicate);
                self.unsure_zones.remove(&zone);
            }
            Request::Finish { zone } => self.medium.finish(zone),
            Request::Stop | Request::Start => {}
        }
        fault.map_or(Ok(Reply::Done), |_| Err(failure("the request failed")))
    }

    fn report(&self) -> Reply {
        let zone = |zone| {
            Zone::new(
                self.spec.capacity(zone),
                self.medium.state(&self.spec, zone),
            )
        };
        Reply::Zones((0..self.spec.zones).map(zone).collect())
    }

    fn read(&mut self, zone: u32, offset: u64, length: usize, fault: Option<Fault>) -> Outcome {
        let first = offset as usize / BLOCK_BYTES;
        let unreadable = self.medium.zones.get(&zone).is_some_and(|data| {
            let mut bad_blocks = data.unreadable.range(first..first + length / BLOCK_BYTES);
            data.broken == Some(ZoneState::Offline) || bad_blocks.next().is_some()
        });
        if unreadable || fault == Some(Fault::ReadError) {
            return Err(failure("the medium cannot be read"));
        }
        let past = PastPointer {
            show_stale: self.rng.random(),
            filler: if self.rng.random() { 0 } else { 0xff },
        };
        let mut buffer = AlignedBuf::new(length);
        self.medium.read(zone, offset, &mut buffer, past);
        if fault == Some(Fault::WrongRead) && length > 0 {
            buffer[self.rng.random_range(0..length)] ^= 1 << self.rng.random_range(0..8);
        }
        Ok(Reply::Data(buffer.freeze()))
    }

    fn write(&mut self, zone: u32, mut blocks: Vec<Block>, fault: Option<Fault>) -> Outcome {
        let landed = match fault {
            _ if self.unsure_zones.contains_key(&zone) => 0,
            None => {
                self.medium.append(zone, blocks);
                return Ok(Reply::Done);
            }
            Some(Fault::MisdirectedWrite) => {
                self.medium.misdirect(zone, blocks, &mut self.rng);
                return Ok(Reply::Done);
            }
            Some(Fault::LandedWriteError) => blocks.len(),
            Some(Fault::TornWrite) if blocks.len() > 1 => self.rng.random_range(1..blocks.len()),
            Some(_) => 0,
        };
        blocks.truncate(landed);
        self.medium.append(zone, blocks);
        self.unsure_zones.insert(zone, true);
        Err(failure("the write failed"))
    }
}

fn failure(cause: &str) -> DeviceError {
    DeviceError::Io(io::Error::other(format!("{cause} (simulated)")))
}
