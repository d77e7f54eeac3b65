//! Opening one drive, reading its roots, and checking that a pool can use it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::root_zones::{Label, read_label};
use crate::device::{Access, DeviceError, DeviceInfo, DriveSource, ZonedDevice};
use crate::format::{Root, ZONE_BYTES_MIN};
use crate::limits::ZONES_MAX;
use crate::queue::{Geometry, Queue, QueueContext, SPIN_UP_MAX};
use crate::store::task_set::TaskSet;
use crate::{Error, ErrorKind, Result};

/// Two for roots, nine in reserve, and some to use.
const ZONES_MIN: u64 = 16;
const ACTIVE_ZONES_MIN: u32 = 6;

/// A drive that has been opened and looked at.
pub struct Found {
    pub name: String,
    pub device: Arc<dyn ZonedDevice>,
    pub geometry: Geometry,
    pub label: Label,
}

impl Found {
    pub fn root(&self) -> Option<&Root> {
        self.label.newest.as_ref()
    }

    /// Starts a queue for the drive.
    pub fn start(self, tasks: &TaskSet, context: &Arc<QueueContext>) -> (Queue, Label) {
        let (queue, task) = Queue::new(self.name, self.device, self.geometry, context.clone());
        tasks.spawn(task);
        (queue, self.label)
    }
}

/// Opens a drive and reads its roots. What it holds only in its cache is flushed first.
pub async fn probe(
    source: &dyn DriveSource,
    name: String,
    access: Access,
    io_timeout: Duration,
) -> Result<Found, (String, DeviceError)> {
    let timed_out = |_| {
        DeviceError::Io(io::Error::new(
            io::ErrorKind::TimedOut,
            "the drive does not answer",
        ))
    };
    let look = async |device: Arc<dyn ZonedDevice>| {
        if access == Access::ReadWrite && device.flush().await.is_err() {
            device.flush().await?;
        }
        let geometry = Geometry::new(device.iter_zones().await?);
        let label = read_label(&*device, &geometry).await?;
        Ok((device, geometry, label))
    };
    let open = async {
        let open = timeout(2 * io_timeout + SPIN_UP_MAX, source.open(&name, access));
        let device = open.await.map_err(timed_out)??;
        timeout(2 * io_timeout, look(device))
            .await
            .map_err(timed_out)?
    };
    match open.await {
        Ok((device, geometry, label)) => Ok(Found {
            name,
            device,
            geometry,
            label,
        }),
        Err(error) => Err((name, error)),
    }
}

pub fn refusal(name: &str, error: DeviceError) -> Error {
    let plain = format!("{name}: {error}");
    let (kind, message) = match error {
        DeviceError::NewerFormat(_) => (
            ErrorKind::NewerFormat,
            format!("{plain}; use a newer release"),
        ),
        DeviceError::HostShortage(_) => (
            ErrorKind::Io,
            format!("cannot open {name}, through no fault of the drive: {error}"),
        ),
        DeviceError::HostFull => (ErrorKind::PoolFull, plain),
        DeviceError::Io(_) | DeviceError::Rejected(_) => (ErrorKind::Io, plain),
        _ => (ErrorKind::DriveRefused, plain),
    };
    Error::new(kind, message).caused_by(error)
}

pub fn check_geometry(name: &str, geometry: &Geometry, info: &DeviceInfo) -> Result<()> {
    let zones = geometry.usable.len() + geometry.root_zones.len() as u64;
    let cause = if geometry.zone_count as usize > ZONES_MAX {
        format!(
            "has {} zones; the limit is {ZONES_MAX}",
            geometry.zone_count
        )
    } else if zones < ZONES_MIN {
        format!("has {zones} usable zones; a drive needs {ZONES_MIN}")
    } else if geometry.zone_bytes < ZONE_BYTES_MIN {
        "has zones that are smaller than 64 KiB, or not whole 4 KiB blocks".into()
    } else if let Some(limit) = info
        .active_zones_max
        .filter(|&limit| limit < ACTIVE_ZONES_MIN)
    {
        format!("allows {limit} open zones; a drive needs {ACTIVE_ZONES_MIN}")
    } else if geometry
        .root_zones
        .iter()
        .any(|&zone| geometry.bad.contains(zone))
    {
        "cannot write its first two sequential zones, which hold the roots".into()
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::DriveRefused,
        format!("{name} {cause}"),
    ))
}
