//! Facts from `/proc` and `/sys`. A file that is absent or odd is a fact that is not known.

pub(super) mod disk;
pub(super) mod link;
pub(super) mod memory;
pub(super) mod mount;
pub(super) mod process;
pub(super) mod stack;
pub(super) mod sysroot;
