//! The drives of this host: kernel zoned devices, and files or block devices that emulate them.

mod drive;
mod emulated;
mod engine;
mod identity;
mod ioctl;
mod kernel;
mod label;
mod limits;
mod lock;
mod medium;
mod paths;
mod prepare;
mod scsi;
mod sysfs;
mod zone_list;
mod zones;

pub use engine::Engine;
pub use paths::Paths;
pub use prepare::{Emulation, Prepared};
