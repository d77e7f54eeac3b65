//! A set of simulated drives that share a power supply.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::SeedableRng;
use rand::seq::SliceRandom;

use super::drive::Drive;
use super::handle::Handle;
use super::rack_state::Rack;
use super::{Rng, SimDrive, SimSpec};
use crate::device::{Access, DeviceError, DeviceFuture, DeviceInfo, DriveSource, ZonedDevice};

/// Simulated drives by name. Clones share them.
#[derive(Clone)]
pub struct SimRack {
    rack: Arc<Mutex<Rack>>,
    /// What [`DriveSource::names`] gives, if not every drive.
    listed: Option<Vec<String>>,
}

impl SimRack {
    /// An empty rack, all of whose randomness comes from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            rack: Arc::new(Mutex::new(Rack::new(seed))),
            listed: None,
        }
    }

    /// Adds a blank drive, whose serial number is `SIM-` and its name.
    ///
    /// # Panics
    /// If the name is taken.
    pub fn add(&self, name: impl Into<String>, spec: SimSpec) -> SimDrive {
        let name = name.into();
        let mut rack = self.rack.lock();
        assert!(rack.find(&name).is_none(), "the rack already has {name}");
        let index = rack.drives.len();
        let rng = Rng::from_rng(&mut rack.rng);
        rack.drives.push(Drive::new(name, spec, rng));
        rack.order.push(index);
        self.controls(index)
    }

    /// The controls of a drive.
    ///
    /// # Panics
    /// If there is no such drive.
    pub fn drive(&self, name: &str) -> SimDrive {
        let index = self.rack.lock().find(name);
        self.controls(index.unwrap_or_else(|| panic!("the rack has no drive {name}")))
    }

    /// The controls of every drive that has not been removed, in the order that they were added.
    pub fn drives(&self) -> Vec<SimDrive> {
        let mut order = self.rack.lock().order.clone();
        order.sort_unstable();
        order.into_iter().map(|i| self.controls(i)).collect()
    }

    fn controls(&self, index: usize) -> SimDrive {
        let rack = self.rack.clone();
        SimDrive { rack, index }
    }

    /// Pulls a drive for good, and frees its name and its memory.
    ///
    /// # Panics
    /// If there is no such drive.
    pub fn remove(&self, name: &str) {
        let drive = self.drive(name);
        drive.vanish();
        let mut rack = self.rack.lock();
        rack.order.retain(|&index| index != drive.index);
        rack.drives[drive.index].medium = Default::default();
    }

    /// The same rack, listing only `names`: for formatting some of its drives.
    pub fn only(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            rack: self.rack.clone(),
            listed: Some(names.into_iter().map(Into::into).collect()),
        }
    }

    /// Lists the drives in a new random order.
    pub fn shuffle(&self) {
        let rack = &mut *self.rack.lock();
        rack.order.shuffle(&mut rack.rng);
    }

    /// A separate rack whose drives hold the same bytes, unflushed ones included, and have no
    /// handles, requests or pending faults. It is cheap: the bytes are shared until they change.
    pub fn fork(&self, seed: u64) -> Self {
        let fork = Self::new(seed);
        let rack = self.rack.lock();
        for drive in rack.order.iter().map(|&index| &rack.drives[index]) {
            fork.add(&drive.name, drive.spec.clone()).with(|copy| {
                copy.medium = drive.medium.clone();
                copy.present = drive.present;
            });
        }
        fork
    }

    /// Cuts the power until [`power_on`](Self::power_on). Every handle dies and gives up its lock.
    /// Each zone loses its own part of its unflushed changes, and what stays may be torn or garbled.
    pub fn power_off(&self) {
        self.rack.lock().power_off();
    }

    /// Cuts the power while the `requests`th request from now, to any drive, is in flight.
    pub fn power_off_after(&self, requests: u64) {
        let mut rack = self.rack.lock();
        rack.last_request = Some(rack.requests.saturating_add(requests.max(1)));
    }

    /// Lets the drives be opened again, and calls off a cut that has not come yet.
    pub fn power_on(&self) {
        let mut rack = self.rack.lock();
        rack.last_request = None;
        rack.powered.send_replace(true);
    }

    /// Cuts the power and restores it. Drop a store first: it would reopen its drives.
    pub fn power_loss(&self) {
        self.power_off();
        self.power_on();
    }

    /// Whether the power is on.
    pub fn is_powered(&self) -> bool {
        *self.rack.lock().powered.borrow()
    }

    /// Waits until the power is off.
    pub async fn powered_off(&self) {
        let mut powered = self.rack.lock().powered.subscribe();
        let _ = powered.wait_for(|powered| !powered).await;
    }

    /// How many requests the drives have been sent.
    pub fn requests(&self) -> u64 {
        self.rack.lock().requests
    }

    /// A hash of the order, kind and place of those requests. Only one build's are comparable.
    pub fn trace_hash(&self) -> u64 {
        self.rack.lock().trace.finish()
    }

    /// Describes each request that was rejected for breaking a zone rule. A sound host has none.
    pub fn violations(&self) -> Vec<String> {
        let rack = self.rack.lock();
        let each = rack.drives.iter().flat_map(|drive| &drive.violations);
        each.cloned().collect()
    }

    /// How often each fault has struck. The names are for people, and may change.
    pub fn events(&self) -> BTreeMap<String, u64> {
        let mut events = BTreeMap::new();
        for drive in &self.rack.lock().drives {
            for (name, count) in &drive.events.0 {
                *events.entry(name.clone()).or_default() += count;
            }
        }
        events
    }

    fn open_now(&self, name: &str, access: Access) -> Result<Arc<dyn ZonedDevice>, DeviceError> {
        let mut rack = self.rack.lock();
        let index = rack.find(name).filter(|_| *rack.powered.borrow());
        let index = index.ok_or(DeviceError::Absent)?;
        let drive = &mut rack.drives[index];
        drive.open(access)?;
        Ok(Arc::new(Handle {
            rack: self.rack.clone(),
            index,
            generation: drive.generation,
            access,
            info: DeviceInfo {
                serial: format!("SIM-{name}"),
                rotational: drive.spec.rotational,
                active_zones_max: drive.spec.active_zones_max,
            },
        }))
    }
}

impl DriveSource for SimRack {
    /// A drive that has vanished is still listed, as a configured path would be.
    fn names(&self) -> Vec<String> {
        self.listed.clone().unwrap_or_else(|| {
            let rack = self.rack.lock();
            let name = |&index: &usize| rack.drives[index].name.clone();
            rack.order.iter().map(name).collect()
        })
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>> {
        Box::pin(async move { self.open_now(name, access) })
    }
}
