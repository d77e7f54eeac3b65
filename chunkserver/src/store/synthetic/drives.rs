//! Simulated drives whose upper zones report as full, so that synthesised segments can lie there.

use std::sync::Arc;

use bytes::Bytes;

use crate::device::sim::SimRack;
use crate::device::{Access, DeviceFuture, DeviceInfo, DriveSource, Zone, ZoneState, ZonedDevice};

#[derive(Clone)]
pub struct AgedRack {
    pub rack: SimRack,
    /// The zones from this one on report as full.
    pub first_full_zone: u32,
}

struct AgedDrive {
    drive: Arc<dyn ZonedDevice>,
    first_full_zone: u32,
}

impl DriveSource for AgedRack {
    fn names(&self) -> Vec<String> {
        self.rack.names()
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>> {
        Box::pin(async move {
            let drive = self.rack.open(name, access).await?;
            let first_full_zone = self.first_full_zone;
            Ok(Arc::new(AgedDrive {
                drive,
                first_full_zone,
            }) as Arc<dyn ZonedDevice>)
        })
    }
}

impl ZonedDevice for AgedDrive {
    fn info(&self) -> &DeviceInfo {
        self.drive.info()
    }

    fn limits_active_zones(&self) -> bool {
        self.drive.limits_active_zones()
    }

    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>> {
        Box::pin(async {
            let mut zones = self.drive.report_zones().await?;
            zones[self.first_full_zone as usize..]
                .iter_mut()
                .for_each(|zone| zone.state = ZoneState::Full);
            Ok(zones)
        })
    }

    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes> {
        self.drive.read(zone, offset, length)
    }

    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()> {
        self.drive.write(zone, offset, parts)
    }

    fn flush(&self) -> DeviceFuture<'_, ()> {
        self.drive.flush()
    }

    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.drive.reset(zone)
    }

    fn finish(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.drive.finish(zone)
    }
}
