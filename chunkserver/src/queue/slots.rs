//! Which zones hold the drive's active slots without being written.
//!
//! Finishing a zone can take as long as writing the rest of it. So a zone that its writer leaves
//! partly written stays so, and is usually reset before its slot is wanted.

use std::collections::BTreeMap;

use super::Geometry;
use crate::device::ZonedDevice;

pub(super) struct Slots {
    pub count: usize,
    /// The partly written zones that no stream writes, with their write pointers. `None` if such
    /// zones hold no slot on this drive.
    pub idle: Option<BTreeMap<u32, u64>>,
}

impl Slots {
    pub(super) fn new(device: &dyn ZonedDevice, geometry: &Geometry) -> Self {
        let limit = device.info().active_zones_max;
        Self {
            count: limit.map_or(usize::MAX, |limit| limit as usize),
            idle: (device.limits_active_zones()).then(|| geometry.active.clone()),
        }
    }

    /// Starts over from a report, which was taken while there were no streams.
    pub(super) fn take_in(&mut self, geometry: &Geometry) {
        if let Some(idle) = &mut self.idle {
            idle.clone_from(&geometry.active);
        }
    }

    /// Notes that a zone has been reset or finished.
    pub(super) fn free(&mut self, zone: u32) {
        self.idle.as_mut().map(|idle| idle.remove(&zone));
    }
}
