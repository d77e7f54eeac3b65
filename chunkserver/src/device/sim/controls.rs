//! What a test can do to a simulated drive, and learn about it, behind the host's back.

use std::sync::Arc;

use parking_lot::Mutex;
use rand::RngExt;
use rand::seq::IndexedRandom;
use tokio::time::Instant;

use super::drive::Drive;
use super::rack_state::Rack;
use super::{Fault, SimCounters};
use crate::device::{BLOCK_BYTES, ZoneState};

/// The controls of one drive of a [`SimRack`](super::SimRack). They work whether or not it is open.
#[derive(Clone)]
pub struct SimDrive {
    pub(super) rack: Arc<Mutex<Rack>>,
    pub(super) index: usize,
}

impl SimDrive {
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Drive) -> T) -> T {
        let drive = &mut self.rack.lock().drives[self.index];
        drive.catch_up();
        action(drive)
    }

    /// Its name in the rack.
    pub fn name(&self) -> String {
        self.with(|drive| drive.name.clone())
    }

    /// What it has been asked to do so far.
    pub fn counters(&self) -> SimCounters {
        self.with(|drive| drive.counters_now())
    }

    /// Each zone that holds data, in order, with how many bytes.
    pub fn used_zones(&self) -> Vec<(u32, u64)> {
        self.with(|drive| drive.medium.used_zones().collect())
    }

    /// The media rate of a zone in bytes a second, if the drive is modelled.
    pub fn media_rate(&self, zone: u32) -> Option<f64> {
        self.with(|drive| {
            let model = drive.spec.timing.model()?;
            Some(model.bytes_per_second(&drive.spec, zone))
        })
    }

    /// Everything below a zone's write pointer.
    pub fn contents(&self, zone: u32) -> Vec<u8> {
        self.with(|drive| {
            let blocks = &drive.medium.zone(zone).blocks;
            let slices: Vec<_> = blocks.iter().map(|block| &block[..]).collect();
            slices.concat()
        })
    }

    /// Makes `fault` strike the next `times` requests that it can strike.
    pub fn inject(&self, fault: Fault, times: u32) {
        self.with(|drive| drive.faults.counts.insert(fault, times));
    }

    /// Makes `fault` strike each request that it can strike with a probability from 0 to 1.
    pub fn inject_at_rate(&self, fault: Fault, probability: f64) {
        assert!((0.0..=1.0).contains(&probability), "not a probability");
        self.with(|drive| drive.faults.rates.insert(fault, probability));
    }

    /// Calls off one injected fault.
    pub fn clear_fault(&self, fault: Fault) {
        self.with(|drive| {
            drive.faults.counts.remove(&fault);
            drive.faults.rates.remove(&fault);
        });
    }

    /// Calls off injected faults. Damage that they have done stays.
    pub fn clear_faults(&self) {
        self.with(|drive| drive.faults = Default::default());
    }

    /// Replaces bytes at any alignment. Those that fall past the write pointer are left out.
    pub fn overwrite(&self, zone: u32, offset: u64, mut bytes: &[u8]) {
        self.with(|drive| {
            let blocks = drive.medium.zone(zone).blocks.iter_mut();
            let mut start = offset as usize % BLOCK_BYTES;
            for block in blocks.skip(offset as usize / BLOCK_BYTES) {
                if bytes.is_empty() {
                    break;
                }
                let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - start));
                Arc::make_mut(block)[start..][..piece.len()].copy_from_slice(piece);
                bytes = rest;
                start = 0;
            }
        });
    }

    /// Flips one random written bit, if there is any, and returns its zone and byte offset.
    pub fn rot(&self) -> Option<(u32, u64)> {
        self.with(|drive| {
            let used: Vec<_> = drive.medium.used_zones().collect();
            let &(zone, length) = used.choose(&mut drive.rng)?;
            let offset = drive.rng.random_range(0..length as usize);
            let block = &mut drive.medium.zone(zone).blocks[offset / BLOCK_BYTES];
            Arc::make_mut(block)[offset % BLOCK_BYTES] ^= 1 << drive.rng.random_range(0..8);
            drive.events.count("BitRot");
            Some((zone, offset as u64))
        })
    }

    /// Makes every read of the block at `offset` fail until it is written, or its zone is reset.
    pub fn make_unreadable(&self, zone: u32, offset: u64) {
        self.with(|drive| {
            let block = offset as usize / BLOCK_BYTES;
            drive.medium.zone(zone).unreadable.insert(block);
            drive.events.count("UnreadableBlock");
        });
    }

    /// Makes a zone fail every request, for good.
    pub fn take_zone_offline(&self, zone: u32) {
        self.with(|drive| {
            drive.medium.zone(zone).broken = Some(ZoneState::Offline);
            drive.events.count("OfflineZone");
        });
    }

    /// Makes a zone fail every request but reads, for good.
    pub fn make_zone_read_only(&self, zone: u32) {
        self.with(|drive| {
            let broken = &mut drive.medium.zone(zone).broken;
            broken.get_or_insert(ZoneState::ReadOnly);
            drive.events.count("ReadOnlyZone");
        });
    }

    /// Pulls the drive. It loses power, and cannot be opened until it [reappears](Self::reappear).
    pub fn vanish(&self) {
        self.with(|drive| {
            drive.lose_power();
            drive.present = false;
            drive.events.count("Vanish");
        });
    }

    /// Puts the drive back, with what it held. Its old handles stay dead.
    pub fn reappear(&self) {
        self.with(|drive| drive.present = true);
    }

    /// Puts back what `copy` holds, which is usually this drive in an earlier
    /// [fork](super::SimRack::fork) of the rack. The drive loses power, so its old handles die.
    ///
    /// # Panics
    /// If the two drives differ in the number or the size of their zones.
    pub fn restore_from(&self, copy: &SimDrive) {
        let layout = |drive: &Drive| (drive.spec.zones, drive.spec.zone_bytes);
        let (medium, copied) = copy.with(|drive| (drive.medium.clone(), layout(drive)));
        self.with(|drive| {
            assert_eq!(layout(drive), copied, "the copy has other zones");
            drive.lose_power();
            drive.medium = medium;
            drive.events.count("StaleCopy");
        });
    }

    /// Completes no request until [`resume`](Self::resume). One that hangs keeps the drive locked.
    pub fn hang(&self) {
        self.with(|drive| {
            drive.hung = true;
            drive.events.count("Hang");
        });
    }

    /// Ends a hang. Overdue requests complete at once.
    pub fn resume(&self) {
        self.with(|drive| {
            drive.hung = false;
            drive.complete_until(Instant::now());
        });
    }

    /// Multiplies the time that new requests take. 1 is the normal speed.
    pub fn slow_down(&self, factor: f64) {
        assert!(factor.is_finite() && factor > 0.0, "not a factor of time");
        self.with(|drive| drive.slowdown = factor);
    }
}
