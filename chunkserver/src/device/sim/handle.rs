//! An opened simulated drive.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::rack_state::Rack;
use super::request::{Reply, Request};
use crate::device::{Access, DeviceError, DeviceFuture, DeviceInfo, Zone, ZonedDevice};

pub(super) struct Handle {
    pub rack: Arc<Mutex<Rack>>,
    pub index: usize,
    pub generation: u64,
    pub access: Access,
    pub info: DeviceInfo,
}

impl Handle {
    /// Sends the request at once, whether or not the future is ever polled.
    fn send<T: 'static>(&self, request: Request, unpack: fn(Reply) -> T) -> DeviceFuture<'_, T> {
        let submitted = self
            .rack
            .lock()
            .submit(self.index, self.generation, self.access, request);
        Box::pin(async move {
            let (due, mut reply) = submitted?;
            if due > Instant::now() {
                tokio::select! {
                    biased;
                    outcome = &mut reply => {
                        return outcome.unwrap_or(Err(DeviceError::Absent)).map(unpack);
                    }
                    () = tokio::time::sleep_until(due) => {}
                }
            } else {
                tokio::task::yield_now().await;
            }
            self.rack.lock().drives[self.index].complete_until(due);
            reply.await.unwrap_or(Err(DeviceError::Absent)).map(unpack)
        })
    }
}

impl ZonedDevice for Handle {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits_active_zones(&self) -> bool {
        let spec = &self.rack.lock().drives[self.index].spec;
        spec.active_slots().is_some()
    }

    fn reset_erases(&self) -> bool {
        true
    }

    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>> {
        self.send(Request::Report, |reply| match reply {
            Reply::Zones(zones) => zones,
            _ => unreachable!("a report gives zones"),
        })
    }

    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes> {
        let request = Request::Read {
            zone,
            offset,
            length,
        };
        self.send(request, |reply| match reply {
            Reply::Data(data) => data,
            _ => unreachable!("a read gives data"),
        })
    }

    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()> {
        let blocks = self.rack.lock().copy_blocks(self.index, &parts);
        let request = Request::Write {
            zone,
            offset,
            blocks,
        };
        self.send(request, drop)
    }

    fn flush(&self) -> DeviceFuture<'_, ()> {
        self.send(Request::Flush, drop)
    }

    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.send(Request::Reset { zone }, drop)
    }

    fn finish(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.send(Request::Finish { zone }, drop)
    }

    fn check_attached(&self) -> DeviceFuture<'_, ()> {
        let is_attached = self.rack.lock().drives[self.index].generation == self.generation;
        Box::pin(async move { is_attached.then_some(()).ok_or(DeviceError::Absent) })
    }

    fn stop(&self) -> DeviceFuture<'_, ()> {
        self.send(Request::Stop, drop)
    }

    fn start(&self) -> DeviceFuture<'_, ()> {
        self.send(Request::Start, drop)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let drive = &mut self.rack.lock().drives[self.index];
        if drive.generation == self.generation {
            // There is one writer or only readers, so any entry is as good as this handle's.
            drive.holders.pop();
        }
    }
}
