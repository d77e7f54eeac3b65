//! Looks for an order of one key's calls that explains their outcomes.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::clocks::ClockLog;
use super::history::{Action, Call, Moment, Outcome};
use super::model::{State, Surroundings};
use super::settings::{Key, SettingsLog};

/// The workload leaves few calls on a key in doubt, to keep the search below this.
const CANDIDATES_MAX: usize = 200_000;

/// All that has happened beside the calls on keys.
#[derive(Default)]
pub struct Background {
    pub settings: SettingsLog,
    pub clocks: ClockLog,
    /// When a node has lost the changes that it had shown to readers, but not yet acknowledged.
    pub crashes: Vec<Moment>,
    /// A cluster's catalog was restored. No rule aborts an upload that was open then.
    pub is_restored: bool,
}

impl Background {
    fn around(&self, key: Key, start: Moment, end: Moment) -> Surroundings {
        let mut settings = self.settings.possible(key.bucket, start, end);
        settings
            .rules
            .retain(|rule| key.name.starts_with(rule.prefix));
        Surroundings {
            settings,
            now_max: self.clocks.store_max(end),
            set_back_min: self.clocks.set_back_min(end),
            is_bucket_going: false,
        }
    }
}

/// A state that the key may have, and which of the open calls have taken effect in it.
type Candidate = (State, BTreeSet<usize>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Start(usize),
    End(usize),
    Crash,
    /// The rules or the clock change, so what they have allowed so far is worked out.
    Change,
}

pub struct Checker {
    key: Key,
    /// Those that have not been checked yet.
    pub calls: Vec<Call>,
    checked_until: Moment,
    candidates: BTreeSet<Candidate>,
    /// What reads have ruled out since the last acknowledged write. A crash may bring it back.
    fallbacks: BTreeSet<Candidate>,
}

impl Checker {
    pub fn new(key: Key) -> Self {
        Self {
            key,
            calls: Vec::new(),
            checked_until: Moment::default(),
            candidates: BTreeSet::from([Candidate::default()]),
            fallbacks: BTreeSet::new(),
        }
    }

    /// Checks the calls so far. None of them may still take effect after `now`.
    pub fn check(&mut self, background: &Background, now: Moment) -> Result<()> {
        let calls = std::mem::take(&mut self.calls);
        let mut open = BTreeSet::new();
        for (moment, event) in self.events(&calls, background, now) {
            let mut around = background.around(self.key, self.checked_until, moment);
            around.is_bucket_going = open
                .iter()
                .any(|&index: &usize| matches!(calls[index].action, Action::DeleteBucket));
            self.explore(&calls, &open, &around)?;
            self.checked_until = moment;
            match event {
                Event::Start(index) => drop(open.insert(index)),
                Event::End(index) => {
                    open.remove(&index);
                    let is_changing = !around.settings.rules.is_empty()
                        || open.iter().any(|&other| calls[other].action.is_write());
                    self.end(index, &calls[index], is_changing)?;
                }
                Event::Crash => self.candidates.append(&mut self.fallbacks),
                Event::Change => {}
            }
        }
        Ok(())
    }

    /// Whether the last listing has shown the key with nothing left for the rules to do.
    pub fn has_nothing_due(&self, background: &Background) -> bool {
        let around = background.around(self.key, self.checked_until, self.checked_until);
        let mut states = self.candidates.iter().map(|(state, _)| state);
        states.all(|state| state.has_nothing_due(&around, background.is_restored))
    }

    fn events(&self, calls: &[Call], background: &Background, now: Moment) -> Vec<(Moment, Event)> {
        let mut events = Vec::new();
        for (index, call) in calls.iter().enumerate() {
            events.push((call.window.start, Event::Start(index)));
            events.push((call.window.end.min(now), Event::End(index)));
        }
        let puts = background
            .settings
            .puts
            .iter()
            .filter(|put| put.bucket == self.key.bucket);
        let changes = puts.flat_map(|put| [put.window.start, put.window.end]);
        // The old clock's last moment is the one before the new one is accepted.
        let accepts = background
            .clocks
            .accepted
            .iter()
            .map(|(start, _)| Moment(start.0, start.1 - 1));
        let changes = changes.chain(accepts).map(|moment| (moment, Event::Change));
        let crashes = background
            .crashes
            .iter()
            .map(|&moment| (moment, Event::Crash));
        // Nothing is explored past the last call, so the candidates end as that call has seen them.
        let last = events
            .iter()
            .map(|&(moment, _)| moment)
            .max()
            .unwrap_or_default();
        let is_new = |(moment, _): &(Moment, Event)| self.checked_until < *moment && *moment < last;
        events.extend(changes.chain(crashes).filter(is_new));
        events.sort_unstable();
        events
    }

    /// Adds all that the open calls and the rules may have made of the candidates, in any order.
    fn explore(
        &mut self,
        calls: &[Call],
        open: &BTreeSet<usize>,
        around: &Surroundings,
    ) -> Result<()> {
        let mut unexplored = Vec::from_iter(std::mem::take(&mut self.candidates));
        while let Some(mut candidate) = unexplored.pop() {
            candidate.0.age(around);
            if self.candidates.contains(&candidate) {
                continue;
            }
            let (state, applied) = &candidate;
            unexplored.extend(
                state
                    .expire(around)
                    .into_iter()
                    .map(|next| (next, applied.clone())),
            );
            for &index in open.difference(applied) {
                for next in state.apply(&calls[index], around) {
                    let applied = applied.iter().copied().chain([index]);
                    unexplored.push((next, applied.collect()));
                }
            }
            self.candidates.insert(candidate);
            ensure!(
                self.candidates.len() < CANDIDATES_MAX,
                "{} may be in too many states to check",
                self.key.path()
            );
        }
        Ok(())
    }

    /// `is_changing` says whether a change that is not yet durable may be visible.
    fn end(&mut self, index: usize, call: &Call, is_changing: bool) -> Result<()> {
        let is_unknown = matches!(call.outcome, Outcome::Unknown);
        let all = std::mem::take(&mut self.candidates).into_iter();
        let (kept, ruled_out): (Vec<_>, Vec<_>) =
            all.partition(|(_, applied)| is_unknown || applied.contains(&index));
        if kept.is_empty() {
            let states = Vec::from_iter(ruled_out.iter().map(|(state, _)| state).take(4));
            let count = ruled_out.len();
            bail!(
                "nothing explains, on {}, {call:?}; its {count} states include {states:?}",
                self.key.path()
            );
        }
        if call.is_acknowledged_write() {
            self.fallbacks
                .retain(|(_, applied)| applied.contains(&index));
        } else if is_changing {
            self.fallbacks.extend(ruled_out);
        }
        let forget = |(state, mut applied): Candidate| {
            applied.remove(&index);
            (state, applied)
        };
        self.fallbacks = std::mem::take(&mut self.fallbacks)
            .into_iter()
            .map(forget)
            .collect();
        self.candidates = kept.into_iter().map(forget).collect();
        Ok(())
    }
}
