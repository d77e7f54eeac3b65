//! Drives that cost nothing, so that a run in real time shows the store's own work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use chunkserver::device::{
    Access, DeviceError, DeviceFuture, DeviceInfo, DriveSource, Zone, ZoneState, ZonedDevice,
};
use futures::{FutureExt, future};
use parking_lot::Mutex;

use super::pool::{FULL_ZONE_BYTES, FULL_ZONES};

/// They have the size of a 30 TB SMR drive, and say that they rotate. Each request is done at once.
/// A read gives out the stored bytes without a copy, as DMA would cost no processor time.
#[derive(Clone)]
pub struct FreeDrives(BTreeMap<String, Arc<FreeDrive>>);

#[derive(Default)]
struct FreeDrive {
    info: DeviceInfo,
    discards: AtomicBool,
    /// What each write brought, by its zone and offset.
    writes: Mutex<BTreeMap<(u32, u64), Bytes>>,
}

impl FreeDrives {
    pub fn new(count: u64) -> Self {
        let drive = |number| {
            let mut info = DeviceInfo::default();
            info.serial = format!("free{number}");
            info.rotational = true;
            let drive = FreeDrive {
                info,
                ..FreeDrive::default()
            };
            (drive.info.serial.clone(), Arc::new(drive))
        };
        Self((0..count).map(drive).collect())
    }

    /// From now on, writes are neither copied nor kept, and reading them back fails.
    pub fn discard_writes(&self) {
        (self.0.values()).for_each(|drive| drive.discards.store(true, Ordering::Relaxed));
    }
}

impl DriveSource for FreeDrives {
    fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    fn open<'a>(&'a self, name: &'a str, _: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>> {
        let drive = self.0.get(name).map(|drive| drive.clone() as _);
        future::ready(drive.ok_or(DeviceError::Absent)).boxed()
    }
}

impl FreeDrive {
    /// What no write covers is zeros.
    fn bytes(&self, zone: u32, offset: u64, length: usize) -> Bytes {
        let writes = self.writes.lock();
        let end = offset + length as u64;
        let overlapping = (writes.range((zone, 0)..(zone, end)).rev())
            .take_while(|&(&(_, at), bytes)| at + bytes.len() as u64 > offset);
        let mut joined = Vec::new();
        for (&(_, at), bytes) in overlapping {
            let wanted = offset.saturating_sub(at) as usize..bytes.len().min((end - at) as usize);
            if wanted.len() == length {
                return bytes.slice(wanted);
            }
            joined.resize(length, 0);
            joined[at.saturating_sub(offset) as usize..][..wanted.len()]
                .copy_from_slice(&bytes[wanted]);
        }
        joined.resize(length, 0);
        joined.into()
    }
}

impl ZonedDevice for FreeDrive {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>> {
        let mut zones = vec![Zone::new(FULL_ZONE_BYTES, ZoneState::Empty); FULL_ZONES as usize];
        for (&(zone, at), bytes) in self.writes.lock().iter() {
            let write_pointer = at + bytes.len() as u64;
            zones[zone as usize].state = ZoneState::Active { write_pointer };
        }
        future::ok(zones).boxed()
    }

    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes> {
        future::ok(self.bytes(zone, offset, length)).boxed()
    }

    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()> {
        if !self.discards.load(Ordering::Relaxed) {
            let bytes = parts.concat().into();
            self.writes.lock().insert((zone, offset), bytes);
        }
        future::ok(()).boxed()
    }

    fn flush(&self) -> DeviceFuture<'_, ()> {
        future::ok(()).boxed()
    }

    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.writes.lock().retain(|&(other, _), _| other != zone);
        future::ok(()).boxed()
    }

    fn finish(&self, _: u32) -> DeviceFuture<'_, ()> {
        future::ok(()).boxed()
    }
}
