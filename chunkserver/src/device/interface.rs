//! What the store asks of a drive.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;

use super::shortage;

/// Every offset and length given to a drive is a multiple of this.
pub const BLOCK_BYTES: usize = 4096;

/// Drives are started this far apart. Each draws about 2 A more while it spins up.
pub(crate) const START_SPACING: Duration = Duration::from_millis(250);

/// The pending result of a request to a drive.
pub type DeviceFuture<'a, T> = BoxFuture<'a, Result<T, DeviceError>>;

/// A drive made of zones that are appended to and reset whole.
///
/// Offsets count from the start of the zone. Dropping a future need not cancel its request.
pub trait ZonedDevice: Send + Sync + 'static {
    /// Facts that hold for as long as the drive is open.
    fn info(&self) -> &DeviceInfo;

    /// Whether a zone counts against [`DeviceInfo::active_zones_max`] until it is full or reset.
    ///
    /// It does not on an SMR drive, which limits only its open zones and closes one by itself to
    /// open another. The store never finishes a zone on such a drive.
    fn limits_active_zones(&self) -> bool {
        self.info().active_zones_max.is_some()
    }

    /// Describes every zone, in order. Slow on SMR drives.
    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>>;

    /// Gives the zones of [`report_zones`](Self::report_zones) one at a time.
    ///
    /// The store asks all of its drives at once. A drive with many zones can override this to
    /// yield them from a form that is smaller than a `Vec<Zone>`.
    fn iter_zones(&self) -> DeviceFuture<'_, Box<dyn Iterator<Item = Zone> + Send>> {
        Box::pin(async move { Ok(Box::new(self.report_zones().await?.into_iter()) as _) })
    }

    /// Reads exactly `length` bytes. Past the write pointer this succeeds with arbitrary bytes.
    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes>;

    /// Appends `parts`, each a whole number of blocks, at the write pointer `offset`.
    ///
    /// At most one write may be in flight per zone. A write that fails may have moved the
    /// pointer, so the zone takes no more until it is reset.
    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()>;

    /// Makes every write, reset and finish that has completed survive power loss.
    fn flush(&self) -> DeviceFuture<'_, ()>;

    /// Empties a zone, which frees its active slot.
    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()>;

    /// Whether the zones that have been reset can no longer be read through the medium's interface.
    fn reset_erases(&self) -> bool {
        false
    }

    /// Marks a zone full, which frees its active slot and keeps its data. It may take as long as
    /// writing the rest of the zone.
    fn finish(&self, zone: u32) -> DeviceFuture<'_, ()>;

    /// Fails with [`DeviceError::Absent`] if the host knows that the drive is gone. It sends the
    /// drive nothing, so one that rests is left in peace.
    fn check_attached(&self) -> DeviceFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Spins the drive down. The store sends it nothing but [`start`](Self::start) after that.
    fn stop(&self) -> DeviceFuture<'_, ()> {
        Box::pin(async { Err(DeviceError::Rejected("it has no motor to stop".into())) })
    }

    /// Spins a stopped drive up, and waits until it is ready.
    fn start(&self) -> DeviceFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

/// Where a store finds its drives, at start and whenever one is missing.
pub trait DriveSource: Send + Sync + 'static {
    /// The drives to look at now.
    fn names(&self) -> Vec<String>;

    /// A value that changes when another drive takes the name, and that is cheap to get. A store
    /// that looks for a missing drive opens each of the others again only when this has changed,
    /// when the name has been away, or after ten minutes.
    fn generation(&self, name: &str) -> u64 {
        let _ = name;
        0
    }

    /// Opens and locks a drive, and starts it if it was left stopped. `name` need not be one of [`names`](Self::names).
    fn open<'a>(&'a self, name: &'a str, access: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>>;
}

/// What an opened drive may be used for. Either kind excludes a second writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Every request that would change the drive fails.
    ReadOnly,
    /// All requests are allowed.
    ReadWrite,
}

/// Fixed facts about a drive.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The serial number, or empty if the drive has none.
    pub serial: String,
    /// Whether requests that do not continue the previous one cost a seek.
    pub rotational: bool,
    /// How many zones may be written at once: the lower of the open and active limits.
    pub active_zones_max: Option<u32>,
}

/// One zone, as a report found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Zone {
    /// The bytes that can be written.
    pub capacity: u64,
    /// What can be done with the zone.
    pub state: ZoneState,
}

impl Zone {
    /// Describes a zone.
    pub fn new(capacity: u64, state: ZoneState) -> Self {
        Self { capacity, state }
    }
}

/// The condition of a zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZoneState {
    /// Has no write pointer and cannot be reset. The store leaves it alone.
    Conventional,
    /// Reset, and not written since.
    Empty,
    /// Partly written: it holds an active slot.
    Active {
        /// Where the next write must start.
        write_pointer: u64,
    },
    /// Filled or finished. Emulated drives report every zone that was used before they were
    /// opened this way.
    Full,
    /// Can be read, and never written or reset again.
    ReadOnly,
    /// Can never be read or written again.
    Offline,
}

/// Why a drive failed a request.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// There is no such drive, or it was pulled. The handle stays dead.
    #[error("the drive is absent")]
    Absent,
    /// The drive is mounted, or something else has it open.
    #[error("the drive is in use: {0}")]
    InUse(String),
    /// The path is no zoned drive, emulated or real.
    #[error("not a usable drive: {0}")]
    Unsuitable(String),
    /// The drive was laid out by a newer release.
    #[error("{0}")]
    NewerFormat(String),
    /// The request broke a zone rule, and changed nothing.
    #[error("the drive rejected the request: {0}")]
    Rejected(String),
    /// The filesystem that holds an emulated drive has no space left.
    #[error("the filesystem under the emulated drive is out of space")]
    HostFull,
    /// The host has run out of descriptors, memory or threads. The text says which, and what to do.
    #[error("{0}")]
    HostShortage(String),
    /// The medium or the path to it failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for DeviceError {
    /// Keeps a shortage in the host apart from a failure of the drive.
    fn from(error: io::Error) -> Self {
        match shortage::describe(&error) {
            Some(text) => Self::HostShortage(text.into()),
            None => Self::Io(error),
        }
    }
}
