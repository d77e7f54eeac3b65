//! Zoned drives: the trait that the store runs on, and its implementations.

mod buffer;
mod host;
mod interface;
mod shortage;
pub mod sim;

pub(crate) use buffer::AlignedBuf;
pub use host::{Emulation, Engine, Paths, Prepared};
pub(crate) use interface::START_SPACING;
pub use interface::{
    Access, BLOCK_BYTES, DeviceError, DeviceFuture, DeviceInfo, DriveSource, Zone, ZoneState,
    ZonedDevice,
};
