//! The reasons to refuse a drive for formatting. Nothing here writes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::emulation::{Emulation, ZONE_BYTES_MIN, ZONES_MIN};
use super::{Plan, foreign};
use crate::device::host::identity::{Identity, directory};
use crate::device::host::{drive, emulated::Emulated, kernel::Kernel, medium::Medium, sysfs};
use crate::device::{Access, DeviceError, Zone, ZoneState};
use crate::limits::DRIVES_MAX;
use crate::{Error, ErrorKind, Result};

const ACTIVE_ZONES_MIN: u32 = 6;

pub(super) fn named_once(paths: &[PathBuf]) -> Result<()> {
    let count = paths.len();
    if count > DRIVES_MAX {
        let message = format!("{count} drives are named; the limit is {DRIVES_MAX}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let mut seen = BTreeMap::new();
    for path in paths {
        let identity = Identity::of(path).map_err(|error| Refusal::from(error).of(path))?;
        if let Some(first) = seen.insert(identity, path) {
            let first = first.display();
            let second = path.display();
            let message = format!(
                "the same drive is named twice, as {first} and as {second}; name each drive once"
            );
            return Err(Error::new(ErrorKind::DriveRefused, message));
        }
    }
    Ok(())
}

pub(super) fn plan(path: &Path, emulation: Option<Emulation>, force: bool) -> Result<Plan> {
    let plan = match Medium::open(path, Access::ReadWrite) {
        Ok(medium) => plan_existing(path, medium, emulation, force),
        Err(DeviceError::Absent) => plan_missing(path, emulation),
        Err(error) => Err(error.into()),
    };
    plan.map_err(|refusal| refusal.of(path))
}

struct Refusal(ErrorKind, String);

impl Refusal {
    fn new(cause: impl Into<String>) -> Self {
        Self(ErrorKind::DriveRefused, cause.into())
    }

    fn of(self, path: &Path) -> Error {
        let Self(kind, cause) = self;
        Error::new(kind, format!("cannot format {}: {cause}", path.display()))
    }

    /// A refusal that `force` overrides.
    fn unless(force: bool, cause: String) -> Result<(), Self> {
        match force {
            true => Ok(()),
            false => Err(Self::new(format!(
                "{cause}; remove it from the list, or erase it with --force"
            ))),
        }
    }
}

impl<E: Into<DeviceError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        match error.into() {
            DeviceError::Unsuitable(cause) => Self::new(cause),
            DeviceError::NewerFormat(cause) => Self(ErrorKind::NewerFormat, cause),
            DeviceError::Io(cause) => Self(ErrorKind::Io, cause.to_string()),
            DeviceError::HostShortage(cause) => Self(ErrorKind::Io, cause),
            error => Self::new(error.to_string()),
        }
    }
}

fn plan_missing(path: &Path, emulation: Option<Emulation>) -> Result<Plan, Refusal> {
    let filesystem = |path: &Path| fs::metadata(path).map(|found| found.dev()).ok();
    let directory = directory(path);
    let among_devices = directory.canonicalize().is_ok_and(|directory| {
        directory.starts_with("/dev") && filesystem(&directory) == filesystem(Path::new("/dev"))
    });
    let cause = match emulation {
        _ if among_devices || path.symlink_metadata().is_ok() => "there is no such drive".into(),
        None => "it does not exist; check the path, or create a file with --emulate".into(),
        Some(emulation) if directory.is_dir() => return Ok(Plan::Create(emulation.of_new_file())),
        Some(_) => format!(
            "the directory {} does not exist; create it first",
            directory.display()
        ),
    };
    Err(Refusal(ErrorKind::NotFound, cause))
}

fn plan_existing(
    path: &Path,
    medium: Medium,
    emulation: Option<Emulation>,
    force: bool,
) -> Result<Plan, Refusal> {
    if let Some(device) = sysfs::loop_device_over(path)? {
        let cause = format!("it backs {device}; detach that first");
        return Err(DeviceError::InUse(cause).into());
    }
    if let Some(kernel) = Kernel::detect(&medium)? {
        return plan_zoned(medium, &kernel, force);
    }
    let old = match Emulated::load(&medium) {
        Err(DeviceError::NewerFormat(_)) if force && emulation.is_some() => None,
        Err(DeviceError::Unsuitable(cause)) => {
            Refusal::unless(force, format!("it was an emulated drive, but {cause}"))?;
            None
        }
        loaded => loaded?,
    };
    if let Some(old) = &old {
        check_empty(old.report().into_zones(), force)?;
    }
    let old = old.map(|old| old.label.geometry);
    let geometry = match emulation {
        Some(emulation) => emulation.of(&medium, old).map_err(Refusal::new)?,
        None => old.ok_or_else(|| drive::unlabelled(&medium))?,
    };
    let mut wipe = Vec::new();
    if old.is_none() && medium.is_block_device {
        let area = 0..medium.bytes;
        let found = foreign::in_area(&medium, &area)?;
        check_blank(found, force)?;
        wipe.extend(found.into_iter().flat_map(|_| foreign::ends(&area)));
    } else if old.is_none() {
        check_blank(foreign::in_file(&medium)?, force)?;
    }
    Ok(Plan::Reuse {
        medium,
        wipe,
        lay_out: (old != Some(geometry)).then_some(geometry),
    })
}

fn plan_zoned(medium: Medium, kernel: &Kernel, force: bool) -> Result<Plan, Refusal> {
    let zones: Vec<Zone> = kernel.report(&medium)?.into_zones().collect();
    let usable = zones.iter().filter(|zone| {
        zone.capacity >= ZONE_BYTES_MIN && (zone.state == ZoneState::Empty || is_used(zone))
    });
    let usable = usable.count();
    if usable < ZONES_MIN as usize {
        return Err(Refusal::new(format!(
            "it has {usable} usable zones of 64 KiB or more, and a drive needs {ZONES_MIN}"
        )));
    }
    if let Some(limit) = kernel.limits.zones_max.filter(|&n| n < ACTIVE_ZONES_MIN) {
        return Err(Refusal::new(format!(
            "it allows {limit} open zones, and a drive needs {ACTIVE_ZONES_MIN}"
        )));
    }
    check_empty(zones.iter().copied(), force)?;
    let mut wipe = Vec::new();
    let mut next = 0;
    for run in zones.chunk_by(|a, b| a.state == b.state) {
        let first = next;
        next += run.len() as u32;
        if run[0].state == ZoneState::Conventional {
            let area = kernel.zone(first).start..kernel.zone(next - 1).end;
            let found = foreign::in_area(&medium, &area)?;
            check_blank(found, force)?;
            wipe.extend(found.into_iter().flat_map(|_| foreign::ends(&area)));
        }
    }
    Ok(Plan::Reuse {
        medium,
        wipe,
        lay_out: None,
    })
}

fn is_used(zone: &Zone) -> bool {
    matches!(zone.state, ZoneState::Active { .. } | ZoneState::Full)
}

fn check_empty(zones: impl Iterator<Item = Zone>, force: bool) -> Result<(), Refusal> {
    match zones.filter(is_used).count() {
        0 => Ok(()),
        used => Refusal::unless(
            force,
            format!("it already holds a pool or other data, in {used} of its zones"),
        ),
    }
}

fn check_blank(found: Option<u64>, force: bool) -> Result<(), Refusal> {
    found.map_or(Ok(()), |position| {
        let cause = format!("it holds other data (byte {position} is not zero)");
        Refusal::unless(force, cause)
    })
}
