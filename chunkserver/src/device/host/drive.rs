//! An open drive of this host.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use rustix::io::Errno;

use super::emulated::Emulated;
use super::engine::{Append, Engine, Request, Ring, Workers};
use super::kernel::Kernel;
use super::zone_list::ZoneList;
use super::zones::{Claim, Zones, rejected};
use super::{ioctl, medium::Medium, scsi};
use crate::device::{
    Access, AlignedBuf, BLOCK_BYTES, DeviceError, DeviceFuture, DeviceInfo, Zone, ZoneState,
    ZonedDevice,
};

/// A whole shard. Copying it from tmpfs is no longer a pause than checking its CRCs, and leaves
/// it in the cache of the core that does so.
const INLINE_READ_BYTES_MAX: usize = (1 << 20) + BLOCK_BYTES;

enum Kind {
    Kernel(Kernel),
    Emulated(Emulated),
}

pub(super) struct Drive {
    info: DeviceInfo,
    access: Access,
    medium: Arc<Medium>,
    kind: Arc<Kind>,
    zones: Arc<Zones>,
    /// Set while `zones` is still the report that opening needed. That spares the first caller
    /// another, until a zone changes.
    has_first_report: AtomicBool,
    /// Reads and writes go here, if it is set. All other calls go to the workers.
    ring: Option<Ring>,
    /// The kernel has handed a request back to the ring undone. A throttled drive would be charged
    /// twice for each such request, so from then on all go to the workers.
    avoids_ring: AtomicBool,
    workers: Arc<Workers>,
}

impl Drive {
    pub(super) async fn open(
        path: PathBuf,
        access: Access,
        engine: Engine,
    ) -> Result<Self, DeviceError> {
        let workers = Arc::new(Workers::new()?);
        let own = workers.clone();
        let open = move || Self::new(Medium::open(&path, access)?, access, engine, own);
        workers.run(open).await
    }

    fn new(
        medium: Medium,
        access: Access,
        engine: Engine,
        workers: Arc<Workers>,
    ) -> Result<Self, DeviceError> {
        let (kind, report, serial, active_zones_max) =
            if let Some(kernel) = Kernel::detect(&medium)? {
                scsi::start_if_stopped(&medium.file).map_err(|e| medium.explain(e))?;
                let report = kernel.report(&medium).map_err(|e| medium.explain(e))?;
                let limit = kernel.limits.zones_max;
                (Kind::Kernel(kernel), report, medium.disk.serial()?, limit)
            } else if let Some(emulated) = Emulated::load(&medium)? {
                let report = emulated.report();
                let serial = emulated.serial();
                (Kind::Emulated(emulated), report, serial, None)
            } else {
                return Err(unlabelled(&medium));
            };
        Ok(Self {
            info: DeviceInfo {
                serial,
                rotational: medium.disk.is_rotational()?,
                active_zones_max,
            },
            access,
            ring: engine.ring_for(&medium)?,
            avoids_ring: AtomicBool::new(false),
            medium: Arc::new(medium),
            kind: Arc::new(kind),
            zones: Zones::new(report),
            has_first_report: AtomicBool::new(true),
            workers,
        })
    }

    fn check_present(&self) -> Result<(), DeviceError> {
        match self.medium.is_gone() {
            true => Err(DeviceError::Absent),
            false => Ok(()),
        }
    }

    fn begin_change(&self, zone: u32) -> Result<(), DeviceError> {
        self.check_present()?;
        if self.access == Access::ReadOnly {
            return Err(rejected(zone, "the drive is open for reading only"));
        }
        self.has_first_report.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn position(&self, zone: u32, offset: u64) -> u64 {
        match &*self.kind {
            Kind::Kernel(kernel) => kernel.zone(zone).start + offset,
            Kind::Emulated(emulated) => emulated.label.geometry.zone(zone).start + offset,
        }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Medium, &Kind) -> T + Send + 'static,
    ) -> T {
        let medium = self.medium.clone();
        let kind = self.kind.clone();
        self.workers.run(move || call(&medium, &kind)).await
    }

    async fn explained<T>(&self, result: io::Result<T>) -> Result<T, DeviceError> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(self.blocking(|medium, _| medium.explain(error)).await),
        }
    }

    async fn call(
        &self,
        call: impl FnOnce(&Medium) -> io::Result<()> + Send + 'static,
    ) -> Result<(), DeviceError> {
        self.check_present()?;
        self.explained(self.blocking(|medium, _| call(medium)).await)
            .await
    }

    /// Sends a SCSI command. The disk under an emulated drive may have other users, so it gets none.
    async fn command(&self, command: fn(&File) -> io::Result<()>) -> Result<(), DeviceError> {
        match *self.kind {
            Kind::Kernel(_) => self.call(move |medium| command(&medium.file)).await,
            Kind::Emulated(_) => Err(DeviceError::Rejected("it is emulated".into())),
        }
    }

    async fn report(&self) -> Result<ZoneList, DeviceError> {
        self.check_present()?;
        if self.has_first_report.swap(false, Ordering::Relaxed) {
            return Ok(self.zones.report());
        }
        let zones = self.zones.clone();
        let report = move |medium: &Medium, kind: &Kind| match kind {
            Kind::Kernel(kernel) => kernel.report(medium),
            Kind::Emulated(_) => medium.probe().map(|()| zones.report()),
        };
        self.explained(self.blocking(report).await).await
    }

    fn ring_request(&self) -> Option<Request<'_>> {
        if self.avoids_ring.load(Ordering::Relaxed) {
            return None;
        }
        self.ring.as_ref()?.request(&self.medium)
    }

    /// Whether the ring gave a request up for a reason that a blocking call would have waited
    /// out: a busy drive (`EAGAIN`), or no kernel thread to carry it out (`ECANCELED`).
    fn must_repeat<T>(&self, result: &io::Result<T>) -> bool {
        let errno = result.as_ref().err().and_then(Errno::from_io_error);
        let is_undone = matches!(errno, Some(Errno::AGAIN | Errno::CANCELED | Errno::INTR));
        if is_undone && !self.avoids_ring.swap(true, Ordering::Relaxed) {
            let serial = &self.info.serial;
            tracing::info!(
                serial,
                "io_uring does not wait for a busy drive, so it now uses threads"
            );
        }
        is_undone
    }

    async fn read_at(&self, position: u64, length: usize) -> io::Result<AlignedBuf> {
        if let Some(request) = self.ring_request() {
            let result = request.read(position, length).await;
            if !self.must_repeat(&result) {
                return result;
            }
        }
        if self.medium.is_memory && length <= INLINE_READ_BYTES_MAX {
            return self.medium.read(position, length);
        }
        let read = move |medium: &Medium, _: &Kind| medium.read(position, length);
        self.blocking(read).await
    }

    async fn append(
        &self,
        zone: u32,
        offset: u64,
        parts: Vec<Bytes>,
        mut claim: Claim,
    ) -> (io::Result<()>, Claim) {
        let call_bytes_max = match &*self.kind {
            Kind::Kernel(kernel) => kernel.limits.write_bytes_max,
            Kind::Emulated(_) if offset > 0 => usize::MAX,
            Kind::Emulated(_) => {
                let begin = move |medium: &Medium, kind: &Kind| (kind.begin(medium, zone), claim);
                match self.blocking(begin).await {
                    (Ok(()), held) => claim = held,
                    failed => return failed,
                }
                usize::MAX
            }
        };
        let position = self.position(zone, offset);
        let append = Append::new(position, parts, self.medium.is_direct, call_bytes_max);
        let Some(request) = self.ring_request() else {
            let write = |medium: &Medium, _: &Kind| (append.write_to(&medium.file), claim);
            return self.blocking(write).await;
        };
        let (result, rest, claim) = request.write(append, claim).await;
        if !self.must_repeat(&result) {
            return (result, claim);
        }
        let resume = move |medium: &Medium, kind: &Kind| (kind.resume(medium, zone, rest), claim);
        self.blocking(resume).await
    }

    /// Takes a zone to `target`, which is empty or full.
    async fn manage(&self, zone: u32, target: ZoneState) -> Result<(), DeviceError> {
        self.begin_change(zone)?;
        let claim = self.zones.claim_to_manage(zone)?;
        self.blocking(move |medium, kind| {
            let result = match target {
                ZoneState::Empty => kind.reset(medium, zone),
                _ => kind.finish(medium, zone, claim.before.state),
            };
            match result {
                Ok(()) => {
                    claim.settle(target);
                    Ok(())
                }
                Err(error) => Err(kind.change_failed(medium, zone, claim, error)),
            }
        })
        .await
    }
}

impl ZonedDevice for Drive {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits_active_zones(&self) -> bool {
        matches!(&*self.kind, Kind::Kernel(kernel) if kernel.limits.limits_active_zones)
    }

    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>> {
        Box::pin(async move { Ok(self.report().await?.into_zones().collect()) })
    }

    fn iter_zones(&self) -> DeviceFuture<'_, Box<dyn Iterator<Item = Zone> + Send>> {
        Box::pin(async move { Ok(Box::new(self.report().await?.into_zones()) as _) })
    }

    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes> {
        Box::pin(async move {
            self.check_present()?;
            let state = self.zones.check_read(zone, offset, length as u64)?;
            let emulated = matches!(*self.kind, Kind::Emulated(_));
            if length == 0 || (emulated && state == ZoneState::Empty) {
                let mut zeros = AlignedBuf::new(length);
                zeros.fill(0);
                return Ok(zeros.freeze());
            }
            let result = self.read_at(self.position(zone, offset), length).await;
            Ok(self.explained(result).await?.freeze())
        })
    }

    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()> {
        Box::pin(async move {
            self.begin_change(zone)?;
            let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
            let is_whole = |part: &Bytes| part.len().is_multiple_of(BLOCK_BYTES);
            if length == 0 || !parts.iter().all(is_whole) {
                return Err(rejected(zone, "the write is not made of whole blocks"));
            }
            let claim = self.zones.claim_to_write(zone, offset, length)?;
            match self.append(zone, offset, parts, claim).await {
                (Ok(()), claim) => {
                    claim.settle_at(offset + length);
                    Ok(())
                }
                (Err(error), claim) => Err(self
                    .blocking(move |medium, kind| kind.change_failed(medium, zone, claim, error))
                    .await),
            }
        })
    }

    fn flush(&self) -> DeviceFuture<'_, ()> {
        Box::pin(async move {
            self.check_present()?;
            let result = match self.access {
                Access::ReadOnly => return Ok(()),
                _ if self.medium.is_memory => self.medium.probe(),
                _ => self.blocking(|medium, _| medium.flush()).await,
            };
            self.explained(result).await
        })
    }

    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()> {
        Box::pin(self.manage(zone, ZoneState::Empty))
    }

    fn reset_erases(&self) -> bool {
        matches!(*self.kind, Kind::Kernel(_)) || self.medium.release_erases()
    }

    fn finish(&self, zone: u32) -> DeviceFuture<'_, ()> {
        Box::pin(self.manage(zone, ZoneState::Full))
    }

    fn check_attached(&self) -> DeviceFuture<'_, ()> {
        Box::pin(self.call(Medium::probe))
    }

    fn stop(&self) -> DeviceFuture<'_, ()> {
        Box::pin(self.command(scsi::stop))
    }

    fn start(&self) -> DeviceFuture<'_, ()> {
        Box::pin(self.command(scsi::start))
    }
}

impl Kind {
    fn begin(&self, medium: &Medium, zone: u32) -> io::Result<()> {
        match self {
            Self::Kernel(_) => Ok(()),
            Self::Emulated(emulated) => emulated.begin(medium, zone),
        }
    }

    /// Ends a write whose last call failed. Part of that call may have reached the drive, and a
    /// zone takes no byte twice, so the write goes on from the zone's pointer.
    fn resume(&self, medium: &Medium, zone: u32, mut rest: Append) -> io::Result<()> {
        if let Self::Kernel(kernel) = self {
            let found = kernel.report_one(medium, zone).ok_or(Errno::IO)?;
            let pointer = match found.state {
                ZoneState::Empty => 0,
                ZoneState::Active { write_pointer } => write_pointer,
                ZoneState::Full => found.capacity,
                _ => return Err(Errno::IO.into()),
            };
            rest.skip_to(kernel.zone(zone).start + pointer)?;
        }
        rest.write_to(&medium.file)
    }

    fn reset(&self, medium: &Medium, zone: u32) -> io::Result<()> {
        match self {
            Self::Kernel(kernel) => ioctl::reset(&medium.file, kernel.zone(zone)),
            Self::Emulated(emulated) => emulated.reset(medium, zone),
        }
    }

    fn finish(&self, medium: &Medium, zone: u32, state: ZoneState) -> io::Result<()> {
        match self {
            Self::Kernel(kernel) => ioctl::finish(&medium.file, kernel.zone(zone)),
            Self::Emulated(_) if state == ZoneState::Empty => self.begin(medium, zone),
            Self::Emulated(_) => Ok(()),
        }
    }

    /// Finds out what a failed write, reset or finish means for the drive and the zone.
    fn change_failed(
        &self,
        medium: &Medium,
        zone: u32,
        claim: Claim,
        error: io::Error,
    ) -> DeviceError {
        let errno = Errno::from_io_error(&error);
        let error = medium.explain(error);
        let Self::Kernel(kernel) = self else {
            return error;
        };
        // The report also ends the kernel's own refusal of a zone whose write has failed.
        let found = kernel.report_one(medium, zone).map(|zone| zone.state);
        match (errno, found) {
            (Some(Errno::NOSPC), _) => return DeviceError::Absent,
            (Some(Errno::OVERFLOW | Errno::TOOMANYREFS), Some(state))
                if state == claim.before.state =>
            {
                claim.settle(state);
                return rejected(zone, "too many zones are active; finish or reset one");
            }
            (_, Some(state @ (ZoneState::ReadOnly | ZoneState::Offline))) => claim.settle(state),
            _ => {}
        }
        error
    }
}

/// The error for a medium that is neither zoned nor labelled.
pub(super) fn unlabelled(medium: &Medium) -> DeviceError {
    let what = match medium.is_block_device {
        true => "it is an ordinary block device without zones",
        false => "it is a file that holds no emulated drive, or was overwritten",
    };
    DeviceError::Unsuitable(format!(
        "{what}; format it with --emulate to make it a drive"
    ))
}
