//! Sending a request to some host, and logging what may have come of it.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;
use std::hash::{DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use chunkserver::Clocks;
use chunkserver::testing::s3::S3Front;
use tokio::time::sleep;

use super::checker::{Background, Checker};
use super::clocks::{SLACK, date_of};
use super::history::{Action, Call, Date, ETag, Id, Moment, Outcome, Window};
use super::quota_objects::QuotaObjects;
use super::reply::{Reply, Request, element, etag_of};
use super::settings::{Bucket, Key, Rule, Setting, SettingCall};
use super::world::{Gateway, World};
use crate::payload::payload;
use crate::simulator::Counters;
use crate::simulator::dice::Dice;
use crate::simulator::world::in_time;

/// How often a call that has to succeed is tried, a second apart.
const ATTEMPTS_MAX: usize = 600;
const OPEN_WRITES_MAX: usize = 4;

/// What the clients have learned about a key. They choose their calls by it.
#[derive(Default)]
pub struct Known {
    /// Versions that were there, with the ETag of each that is no delete marker.
    pub versions: BTreeMap<Id, Option<ETag>>,
    /// Uploads that were there, with their parts.
    pub uploads: BTreeMap<Id, BTreeMap<u32, ETag>>,
    /// The versions and uploads that a client has tried to delete or to end.
    pub targeted: BTreeSet<Id>,
    /// Until when each write may take effect whose outcome no listing has shown yet.
    pub doubts: Vec<Moment>,
    pub writes_under_way: usize,
}

/// All that the clients keep from one phase to the next.
pub struct Memory {
    pub dice: Dice,
    pub checkers: RefCell<BTreeMap<Key, Checker>>,
    pub background: RefCell<Background>,
    known: RefCell<BTreeMap<Key, Known>>,
    /// All bytes that have been sent or joined.
    pub contents: RefCell<BTreeMap<ETag, Bytes>>,
    /// All rules that have been sent, by id.
    pub rules: RefCell<Vec<Rule>>,
    /// The right date, less the world's elapsed time.
    pub date_at_start: Cell<Date>,
    pub quota_objects: QuotaObjects,
    pub counters: RefCell<Counters>,
    pub trace: RefCell<DefaultHasher>,
    moments: Cell<u64>,
}

impl Memory {
    pub fn new(seed: u64) -> Self {
        Self {
            dice: Dice::new(seed),
            checkers: RefCell::new(Key::ALL.map(|key| (key, Checker::new(key))).into()),
            background: RefCell::default(),
            known: RefCell::default(),
            contents: RefCell::default(),
            rules: RefCell::default(),
            date_at_start: Cell::default(),
            quota_objects: QuotaObjects::default(),
            counters: RefCell::default(),
            trace: RefCell::default(),
            moments: Cell::default(),
        }
    }
}

/// What a request may change.
#[derive(Clone)]
pub enum Change {
    Key(Key, Action),
    Setting(Bucket, Setting),
}

/// The clients, during one phase.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub world: &'a dyn World,
    pub memory: &'a Memory,
    pub dice: &'a Dice,
    /// Clients are sometimes slow, and sometimes give a call up.
    pub is_erratic: bool,
}

/// A request under way. If it is dropped with its `changes`, they are logged as unknown.
struct Flight<'a> {
    session: Session<'a>,
    front: Arc<S3Front>,
    changes: &'a [Change],
    is_answered: bool,
    start: Moment,
    clocks_at_start: Clocks,
    jumps_at_start: usize,
}

impl Flight<'_> {
    fn window(&self, end: Moment) -> Window {
        let jumps = &self.session.memory.background.borrow().clocks.jumps;
        let saw_clock_jump = jumps.len() > self.jumps_at_start;
        let lowest = jumps.iter().copied().min().filter(|_| saw_clock_jump);
        let least = |choose: fn(Date, Date) -> Date| {
            let of = |clocks: Clocks| choose(date_of(clocks.host), date_of(clocks.store));
            let seen = of(self.clocks_at_start).min(of(self.front.clocks()));
            seen.min(lowest.unwrap_or(seen)) - SLACK
        };
        Window {
            start: self.start,
            end,
            earlier_min: least(Date::min),
            later_min: least(Date::max),
            saw_clock_jump,
        }
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for change in self.changes {
            if let Change::Key(key, _) = change {
                self.session.known(*key).writes_under_way -= 1;
            }
            if !self.is_answered {
                let window = self.window(self.session.now());
                self.session.record_unknown(change.clone(), window);
            }
        }
    }
}

impl<'a> Session<'a> {
    pub fn now(&self) -> Moment {
        // Odd numbers stay free, so that each moment has one just before it.
        let number = self.memory.moments.get() + 2;
        self.memory.moments.set(number);
        Moment(self.world.elapsed(), number)
    }

    /// The date that a correct clock shows.
    pub fn right_date(&self) -> Date {
        self.memory.date_at_start.get() + self.world.elapsed().as_secs() as Date
    }

    pub fn known(&self, key: Key) -> RefMut<'a, Known> {
        RefMut::map(self.memory.known.borrow_mut(), |known| {
            known.entry(key).or_default()
        })
    }

    /// Whether so few writes to a key are under way or in doubt that the model can try each order.
    pub fn may_write(&self, key: Key) -> bool {
        let known = self.known(key);
        known.writes_under_way + known.doubts.len() < OPEN_WRITES_MAX
    }

    pub fn count(&self, name: &str) {
        let mut counters = self.memory.counters.borrow_mut();
        *counters.entry(format!("s3.{name}")).or_default() += 1;
    }

    /// Logs a step, and makes it part of what a replay must repeat.
    pub fn log(&self, step: Arguments<'_>) {
        let step = format!("{:?}: {step}", self.world.elapsed());
        step.hash(&mut *self.memory.trace.borrow_mut());
        tracing::info!("{step}");
    }

    /// Bytes that no other object or part is likely to have.
    pub fn new_content(&self, length_min: usize) -> (ETag, Bytes) {
        let length = length_min
            + self
                .dice
                .below(self.dice.pick(&[1, 300, 300, 300, 3000, 3000, 20_000]));
        let bytes = payload(self.dice.seed(), length);
        (self.remember(bytes.clone()), bytes)
    }

    pub fn remember(&self, bytes: Bytes) -> ETag {
        let etag = etag_of(&bytes);
        self.memory
            .contents
            .borrow_mut()
            .insert(etag.clone(), bytes);
        etag
    }

    pub fn content(&self, etag: &ETag) -> Result<Bytes> {
        let bytes = self.memory.contents.borrow().get(etag).cloned();
        bytes.with_context(|| format!("no client has sent bytes with the ETag {etag}"))
    }

    pub fn record(&self, key: Key, action: Action, outcome: Outcome, window: Window) {
        let result = match &outcome {
            Outcome::Unknown => "unknown",
            Outcome::Refused(code) => code,
            _ => "ok",
        };
        self.count(&format!("{}.{result}", action.name()));
        tracing::debug!("{}: {action:?}: {outcome:?}", key.path());
        let mut checkers = self.memory.checkers.borrow_mut();
        let checker = checkers.get_mut(&key).expect("each key has a checker");
        checker.calls.push(Call {
            action,
            outcome,
            window,
        });
    }

    /// For a call that has ended with `window`, and may take effect after that.
    pub fn record_unknown(&self, change: Change, mut window: Window) {
        window.end.0 += self.world.delay_max();
        match change {
            Change::Key(key, action) => {
                self.known(key).doubts.push(window.end);
                self.record(key, action, Outcome::Unknown, window);
            }
            Change::Setting(bucket, setting) => {
                self.count("put_setting.unknown");
                let put = SettingCall {
                    bucket,
                    setting,
                    window,
                    is_answered: false,
                };
                self.memory.background.borrow_mut().settings.puts.push(put);
            }
        }
    }

    /// Fails unless faults excuse a failure.
    pub fn excuse(&self, failure: &str) -> Result<()> {
        ensure!(
            self.world.is_faulty(),
            "a call has failed without a fault: {failure}"
        );
        self.count("call_failed");
        Ok(())
    }

    /// Sends a request to any host. Without a reply, `changes` have been logged as unknown.
    pub async fn send(
        &self,
        Request(mut request): Request,
        changes: &[Change],
    ) -> Result<Option<Reply>> {
        let host = self.dice.below(self.world.hosts());
        let Some(Gateway { front, ended }) = self.world.gateway(host) else {
            self.count("host_down");
            sleep(Duration::from_millis(200)).await;
            return Ok(None);
        };
        let mut patience = Duration::MAX;
        if self.is_erratic {
            request.pause = self.dice.millis(self.dice.pick(&[1, 1, 1, 30, 30, 400]));
            if self.dice.chance(0.03) {
                patience = self.dice.millis(30);
            }
        }
        for change in changes {
            if let Change::Key(key, _) = change {
                self.known(*key).writes_under_way += 1;
            }
        }
        let line = format!(
            "{} {} {:?} at host {host}",
            request.method, request.path, request.query
        );
        self.log(format_args!("{line}"));
        let mut flight = Flight {
            session: *self,
            front: front.clone(),
            changes,
            is_answered: false,
            start: self.now(),
            clocks_at_start: front.clocks(),
            jumps_at_start: self.memory.background.borrow().clocks.jumps.len(),
        };
        let reply = tokio::select! {
            biased;
            () = ended => None,
            // Boxed, because a debug build has a copy of the future in each frame that passes it on.
            reply = in_time(&line, Box::pin(front.send(request))) => Some(reply?),
            () = sleep(patience) => None,
        };
        let Some(reply) = reply else {
            self.log(format_args!("{line} is cut off"));
            self.count("call_cut_off");
            return Ok(None);
        };
        self.log(format_args!("{line} gets {}", reply.status));
        (&reply.headers, &reply.body).hash(&mut *self.memory.trace.borrow_mut());
        let body = match reply.body {
            Ok(body) => body,
            Err(cause) => return self.excuse(&format!("{line}: {cause}")).map(|()| None),
        };
        let mut refusal = None;
        if reply.status >= 300 {
            let xml = String::from_utf8_lossy(&body);
            let code = element(&xml, "Code").context(line.clone())?;
            if reply.status >= 500 || ["RequestTimeout", "OperationAborted"].contains(&code) {
                return self.excuse(&format!("{line}: {xml}")).map(|()| None);
            }
            refusal = Some(code.to_owned());
        }
        flight.is_answered = true;
        let window = flight.window(self.now());
        Ok(Some(Reply {
            headers: reply.headers,
            body,
            refusal,
            window,
        }))
    }

    /// Sends a request that changes one key, and logs its outcome. `success` reads that of a reply
    /// that is no refusal.
    pub async fn write(
        &self,
        key: Key,
        action: Action,
        request: Request,
        success: fn(&Reply) -> Result<Outcome>,
    ) -> Result<Option<Outcome>> {
        let Some(reply) = self
            .send(request, &[Change::Key(key, action.clone())])
            .await?
        else {
            return Ok(None);
        };
        let outcome = match reply.refusal.clone() {
            Some(code) => Outcome::Refused(code),
            None => success(&reply)?,
        };
        self.record(key, action, outcome.clone(), reply.window);
        Ok(Some(outcome))
    }

    /// Repeats `attempt` until it gives something.
    pub async fn insist<T>(
        &self,
        what: &str,
        attempt: impl AsyncFn() -> Result<Option<T>>,
    ) -> Result<T> {
        for _ in 0..ATTEMPTS_MAX {
            if let Some(value) = attempt().await? {
                return Ok(value);
            }
            sleep(Duration::from_secs(1)).await;
        }
        bail!("{what} has not succeeded in {ATTEMPTS_MAX} attempts")
    }
}
