//! The drives that tests run on.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::device::{
    Access, DeviceError, DriveSource, Emulation, Engine, Paths, ZoneState, ZonedDevice,
};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tempfile::TempDir;

pub const ZONE_BYTES: u64 = 6 << 20;

pub fn emulation() -> Emulation {
    Emulation::new().zones(20).zone_bytes(ZONE_BYTES)
}

pub fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill(&mut bytes[..]);
    bytes.into()
}

/// One drive, and the source that opens it.
pub struct Bed {
    source: Box<dyn DriveSource>,
    name: String,
    _directory: Option<TempDir>,
}

impl Bed {
    fn new(source: impl DriveSource, directory: Option<TempDir>) -> Self {
        Self {
            name: source.names().remove(0),
            source: Box::new(source),
            _directory: directory,
        }
    }

    pub async fn file(engine: Engine) -> Self {
        Self::file_in(env!("CARGO_TARGET_TMPDIR"), engine).await
    }

    pub async fn file_in(parent: impl AsRef<Path>, engine: Engine) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        let paths = Paths::new([directory.path().join("drive")]).engine(engine);
        paths.prepare(Some(emulation()), false).await.unwrap();
        Self::new(paths, Some(directory))
    }

    /// Erases the block device that `DRIVE_TO_ERASE` names. One without zones is emulated on.
    pub async fn block_device(engine: Engine) -> Self {
        let path = std::env::var("DRIVE_TO_ERASE").expect("DRIVE_TO_ERASE names a block device");
        let paths = Paths::new([path]).engine(engine);
        paths.prepare(Some(emulation()), true).await.unwrap();
        Self::new(paths, None)
    }

    pub async fn simulated(spec: SimSpec) -> Self {
        // Else a request would complete whenever the test's thread pauses.
        tokio::time::pause();
        let rack = SimRack::new(1);
        rack.add("drive", spec);
        Self::new(rack, None)
    }

    pub fn path(&self) -> PathBuf {
        self.name.clone().into()
    }

    pub async fn try_open(&self, access: Access) -> Result<Arc<dyn ZonedDevice>, DeviceError> {
        self.source.open(&self.name, access).await
    }

    /// Waits for the requests of a handle that was dropped, which keep the drive locked.
    pub async fn open(&self) -> Arc<dyn ZonedDevice> {
        for _ in 0..30 {
            match self.try_open(Access::ReadWrite).await {
                Err(DeviceError::InUse(_)) => tokio::time::sleep(Duration::from_millis(100)).await,
                opened => return opened.unwrap(),
            }
        }
        panic!("the drive stays in use");
    }

    /// Opens the drive with every sequential zone empty. Returns those zones and their capacity.
    pub async fn blank(&self) -> (Arc<dyn ZonedDevice>, Vec<u32>, usize) {
        let drive = self.open().await;
        let report = drive.report_zones().await.unwrap();
        let mut sequential = Vec::new();
        for (index, zone) in (0..).zip(&report) {
            match zone.state {
                ZoneState::Conventional => continue,
                ZoneState::Empty => {}
                _ => drive.reset(index).await.unwrap(),
            }
            sequential.push(index);
        }
        let capacity = report[sequential[0] as usize].capacity;
        (drive, sequential, capacity as usize)
    }
}

pub async fn state(drive: &Arc<dyn ZonedDevice>, zone: u32) -> ZoneState {
    drive.report_zones().await.unwrap()[zone as usize].state
}

#[track_caller]
pub fn assert_rejected<T>(result: Result<T, DeviceError>) {
    let error = result.err();
    assert!(matches!(error, Some(DeviceError::Rejected(_))), "{error:?}");
}
