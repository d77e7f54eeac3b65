//! The zone rules, enforced before a request reaches the medium.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::zone_list::ZoneList;
use crate::device::{BLOCK_BYTES, DeviceError, Zone, ZoneState};

/// A drive's zones, as its own requests have left them.
pub(super) struct Zones(Mutex<State>);

struct State {
    list: ZoneList,
    claimed: BTreeSet<u32>,
}

/// The sole right to change a zone. It travels with the request, so that it lasts until the
/// kernel is done even if the caller stops waiting. Unless it is settled, the pointer is unknown:
/// the zone then counts as full, and takes nothing more until it is reset.
pub(super) struct Claim {
    zones: Arc<Zones>,
    index: u32,
    pub before: Zone,
    after: ZoneState,
}

impl Zones {
    pub(super) fn new(list: ZoneList) -> Arc<Self> {
        let claimed = BTreeSet::new();
        Arc::new(Self(Mutex::new(State { list, claimed })))
    }

    pub(super) fn report(&self) -> ZoneList {
        self.0.lock().list.clone()
    }

    pub(super) fn check_read(
        &self,
        index: u32,
        offset: u64,
        length: u64,
    ) -> Result<ZoneState, DeviceError> {
        let zone = self.0.lock().zone(index)?;
        check_range(zone, offset, length).map_err(|cause| rejected(index, &cause))?;
        Ok(zone.state)
    }

    pub(super) fn claim_to_write(
        self: &Arc<Self>,
        index: u32,
        offset: u64,
        length: u64,
    ) -> Result<Claim, DeviceError> {
        self.claim(index, |zone| {
            check_range(zone, offset, length)?;
            let pointer = match zone.state {
                ZoneState::Empty => 0,
                ZoneState::Active { write_pointer } => write_pointer,
                _ => return Err("it is full, or a write to it failed; reset it first".into()),
            };
            match offset == pointer {
                true => Ok(()),
                false => Err(format!("the write pointer is {pointer}, not {offset}")),
            }
        })
    }

    /// For a reset or a finish, which the kernel does not order with a write in flight.
    pub(super) fn claim_to_manage(self: &Arc<Self>, index: u32) -> Result<Claim, DeviceError> {
        self.claim(index, |_| Ok(()))
    }

    fn claim(
        self: &Arc<Self>,
        index: u32,
        check: impl FnOnce(Zone) -> Result<(), String>,
    ) -> Result<Claim, DeviceError> {
        let mut state = self.0.lock();
        let zone = state.zone(index)?;
        match zone.state {
            _ if state.claimed.contains(&index) => {
                Err("another request that changes it is in flight".into())
            }
            ZoneState::Conventional => Err("it is conventional".into()),
            ZoneState::ReadOnly => Err("it is read-only".into()),
            ZoneState::Offline => Err("it is offline".into()),
            _ => check(zone),
        }
        .map_err(|cause| rejected(index, &cause))?;
        state.claimed.insert(index);
        Ok(Claim {
            zones: self.clone(),
            index,
            before: zone,
            after: ZoneState::Full,
        })
    }
}

impl Claim {
    pub(super) fn settle(mut self, state: ZoneState) {
        self.after = state;
    }

    pub(super) fn settle_at(self, write_pointer: u64) {
        match write_pointer == self.before.capacity {
            true => self.settle(ZoneState::Full),
            false => self.settle(ZoneState::Active { write_pointer }),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.zones.0.lock();
        state.list.set_state(self.index, self.after);
        state.claimed.remove(&self.index);
    }
}

impl State {
    fn zone(&self, index: u32) -> Result<Zone, DeviceError> {
        let count = self.list.len();
        let zone = self.list.get(index);
        zone.ok_or_else(|| rejected(index, &format!("the drive has {count} zones")))
    }
}

fn check_range(zone: Zone, offset: u64, length: u64) -> Result<(), String> {
    if !(offset | length).is_multiple_of(BLOCK_BYTES as u64) {
        return Err(format!("{length} bytes at {offset} are not whole blocks"));
    }
    let capacity = zone.capacity;
    if offset.saturating_add(length) > capacity {
        return Err(format!(
            "{length} bytes at {offset} pass its capacity of {capacity}"
        ));
    }
    Ok(())
}

pub(super) fn rejected(index: u32, cause: &str) -> DeviceError {
    DeviceError::Rejected(format!("zone {index}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_empty_zone() -> Arc<Zones> {
        let mut list = ZoneList::default();
        list.push(Zone::new(1 << 20, ZoneState::Empty));
        Zones::new(list)
    }

    #[test]
    fn a_zone_with_a_write_in_flight_takes_no_other_change() {
        let zones = one_empty_zone();
        let claim = zones.claim_to_write(0, 0, 4096).unwrap();
        assert!(zones.claim_to_write(0, 0, 4096).is_err());
        assert!(zones.claim_to_write(0, 4096, 4096).is_err());
        assert!(zones.claim_to_manage(0).is_err());
        claim.settle_at(4096);
        assert!(zones.claim_to_write(0, 4096, 4096).is_ok());
    }

    #[test]
    fn a_write_with_no_known_outcome_closes_the_zone_until_its_reset() {
        let zones = one_empty_zone();
        drop(zones.claim_to_write(0, 0, 4096).unwrap());
        assert!(zones.claim_to_write(0, 0, 4096).is_err());
        assert!(zones.claim_to_write(0, 4096, 4096).is_err());
        zones.claim_to_manage(0).unwrap().settle(ZoneState::Empty);
        assert!(zones.claim_to_write(0, 0, 4096).is_ok());
    }
}
