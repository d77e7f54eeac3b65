//! Zoned drives: the trait that the store runs on, and its implementations.

mod buffer;
mod interface;

pub(crate) use buffer::AlignedBuf;
pub use interface::{
    Access, BLOCK_BYTES, DeviceError, DeviceFuture, DeviceInfo, DriveSource, Zone, ZoneState,
    ZonedDevice,
};
