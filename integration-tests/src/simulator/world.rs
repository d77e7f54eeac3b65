//! Everything that outlives a store: the drives, the model and the account of faults.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Arguments;
use std::hash::{DefaultHasher, Hash};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::{DriveState, DriveStatus, Status, Store, StoreOptions, Version};

use super::Counters;
use super::config::Config;
use super::dice::Dice;
use super::host_clock::HostClock;
use super::model::{Buffered, Floor, History};

/// A call that takes this long in virtual time has hung.
const PATIENCE: Duration = Duration::from_secs(1800);

/// The worst that has been done to a drive since the pool was last healed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Harm {
    /// It has answered late, and always rightly.
    Slowed,
    /// Pulled, and put back intact or as an old copy of itself: the store must take it back.
    Pulled,
    /// The store may give it up.
    Faulty,
    Destroyed,
}

pub(super) struct World {
    pub dice: Dice,
    pub config: Config,
    pub rack: SimRack,
    pub clock: HostClock,
    pub keys: RefCell<Vec<History>>,
    pub length_max: Cell<usize>,
    pub buffered: RefCell<Vec<Buffered>>,
    /// For each batch since the last restart, its keys and the states that it gives them.
    pub batches: RefCell<Vec<Vec<(usize, usize)>>>,
    pub newest_version: Cell<Version>,
    pub harmed: RefCell<BTreeMap<String, Harm>>,
    /// Unharmed drives that the store has called slow in this life, and so may have left out.
    pub shunned: RefCell<BTreeSet<String>>,
    /// The drives that are out of the rack now.
    pub pulled: RefCell<BTreeSet<String>>,
    /// The rack as an earlier life left it, and as the last one did.
    pub old_racks: RefCell<[Option<SimRack>; 2]>,
    /// `status` has claimed m failures in this life, and since then drives have at most been slow.
    /// It holds how many failures the store had seen, and how many members it had ended.
    pub last_whole: Cell<Option<(u64, u64)>>,
    /// Drives have been added or taken away since the pool was last healed.
    pub reshaped: Cell<bool>,
    /// Every drive has hung at once since then.
    pub stalled: Cell<bool>,
    /// Since the last heal. `harmed` does not show it for a drive that was pulled before.
    pub has_slowed_a_drive: Cell<bool>,
    /// The faults have gone beyond the promises. Only right bytes or an error are owed.
    pub reckless: Cell<bool>,
    /// In this life, faults have at some time been enough to fail writes and lose buffered ones.
    pub writes_were_at_risk: Cell<bool>,
    /// Counts completed heals, so that a call can tell that the faults it met are gone.
    pub heals: Cell<u64>,
    pub counters: RefCell<Counters>,
    /// The store's own counters, as last seen in this life.
    pub store_events: RefCell<Counters>,
    pub trace: RefCell<DefaultHasher>,
    drives_added: Cell<usize>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let dice = Dice::new(seed);
        Self {
            config: Config::draw(&dice),
            rack: SimRack::new(dice.seed()),
            dice,
            clock: HostClock::new(),
            keys: RefCell::default(),
            length_max: Cell::default(),
            buffered: RefCell::default(),
            batches: RefCell::default(),
            newest_version: Cell::default(),
            harmed: RefCell::default(),
            shunned: RefCell::default(),
            pulled: RefCell::default(),
            old_racks: RefCell::default(),
            last_whole: Cell::default(),
            reshaped: Cell::default(),
            stalled: Cell::default(),
            has_slowed_a_drive: Cell::default(),
            reckless: Cell::default(),
            writes_were_at_risk: Cell::default(),
            heals: Cell::default(),
            counters: RefCell::default(),
            store_events: RefCell::default(),
            trace: RefCell::default(),
            drives_added: Cell::default(),
        }
    }

    /// Draws the options of an open, of the rack or of a copy.
    pub fn options(&self) -> StoreOptions {
        let clock = self.clock.clone();
        let options = self.config.options(&self.dice);
        options.host_clock(move || clock.read().time)
    }

    pub fn add_blank_drive(&self) -> String {
        let number = self.drives_added.replace(self.drives_added.get() + 1);
        let name = format!("d{number}");
        self.rack.add(&name, self.config.spec(&self.dice));
        name
    }

    pub fn history(&self, key: usize) -> RefMut<'_, History> {
        RefMut::map(self.keys.borrow_mut(), |keys| &mut keys[key])
    }

    pub fn key_name(&self, key: usize) -> String {
        self.history(key).key.clone()
    }

    pub fn key_count(&self) -> usize {
        self.keys.borrow().len()
    }

    /// Logs a step, and makes it part of what a replay must repeat.
    pub fn log(&self, step: Arguments<'_>) {
        let step = step.to_string();
        step.hash(&mut *self.trace.borrow_mut());
        tracing::info!("{step}");
    }

    pub fn count(&self, name: &str) {
        let mut counters = self.counters.borrow_mut();
        *counters.entry(format!("run.{name}")).or_default() += 1;
    }

    /// Whether any call may fail.
    pub fn anything_goes(&self) -> bool {
        self.reckless.get() || !self.rack.is_powered()
    }

    /// Whether a stripe might now reach fewer than `min_write_shards` drives.
    pub fn writes_at_risk(&self) -> bool {
        let spare = self.config.spare_shards();
        let (harmed, shunned) = (self.harmed.borrow(), self.shunned.borrow());
        let shunned = shunned.iter().filter(|name| !harmed.contains_key(*name));
        harmed.len() + shunned.count() > spare && !harmed.is_empty()
            || self.stalled.get()
            || self.anything_goes()
    }

    /// Whether a write that began after `heals` heals may fail.
    pub fn excuses_write(&self, heals: u64) -> bool {
        self.writes_at_risk() || (heals != self.heals.get() && self.writes_were_at_risk.get())
    }

    pub fn floor(&self) -> Floor {
        if self.reckless.get() {
            Floor::None
        } else if self.writes_were_at_risk.get() || self.writes_at_risk() {
            Floor::Durable
        } else {
            Floor::Visible
        }
    }

    /// Never returns once the power is off: the life is about to be dropped.
    pub async fn stop_if_unpowered(&self) {
        if !self.rack.is_powered() {
            std::future::pending().await
        }
    }

    pub async fn status(&self, store: &Store) -> Result<Status> {
        let status = in_time("status", store.status()).await?;
        self.stop_if_unpowered().await;
        let status = status.context("status")?;
        self.store_events.replace(status.events.clone());
        for drive in &status.drives {
            if drive.state == DriveState::Slow && !self.harmed.borrow().contains_key(name_of(drive))
            {
                self.shunned.borrow_mut().insert(name_of(drive).to_owned());
            }
        }
        if status.drives.iter().any(|drive| drive.standby) {
            self.count("drive_in_standby");
        }
        if self.writes_at_risk() {
            self.writes_were_at_risk.set(true);
        }
        self.check_delay_costs_nothing(&status)?;
        Ok(status)
    }

    /// The worst that has been done to any drive since the last heal.
    pub fn worst_harm(&self) -> Option<Harm> {
        self.harmed.borrow().values().copied().max()
    }

    /// Whether every drive that is there answers rightly and in good time.
    pub fn drives_are_prompt(&self) -> bool {
        let is_gone = |harm: &Harm| matches!(harm, Harm::Pulled | Harm::Destroyed);
        let is_slowed = self.stalled.get() || self.has_slowed_a_drive.get();
        self.harmed.borrow().values().all(is_gone) && !is_slowed && !self.anything_goes()
    }

    /// A pool with all its parity keeps it while drives are only slow, unless it has just ended the
    /// members on one. Then it must hold its acknowledgements, which `forks` checks.
    fn check_delay_costs_nothing(&self, status: &Status) -> Result<()> {
        let count = |name| status.events.get(name).copied().unwrap_or(0);
        // A move may come upon a stripe that a power loss has torn. Until that hole is known to
        // expose no chunk, the store claims no protection.
        let failures = count("drive_missing")
            + count("damage_found")
            + count("drive_found_stale")
            + count("hole_found")
            + count("code_changed");
        let now = (failures, count("member_ended"));
        let is_calm = self.worst_harm() <= Some(Harm::Slowed) && !self.anything_goes();
        let is_whole = status.failures_tolerated == status.parity_shards;
        let last = is_whole.then_some(now).or(self.last_whole.get());
        self.last_whole
            .set(last.filter(|last| is_calm && last.0 == failures));
        ensure!(
            is_whole || self.last_whole.get() != Some(now),
            "protection was lost though no drive has failed: {status:?}"
        );
        Ok(())
    }
}

/// The name in the rack of a drive of the pool.
pub(super) fn name_of(drive: &DriveStatus) -> &str {
    drive.serial.trim_start_matches("SIM-")
}

pub(super) async fn in_time<T>(what: &str, call: impl Future<Output = T>) -> Result<T> {
    match tokio::time::timeout(PATIENCE, call).await {
        Ok(value) => Ok(value),
        Err(_) => bail!("{what} has hung for {PATIENCE:?}"),
    }
}
