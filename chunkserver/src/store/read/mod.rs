//! From stripes on the drives to verified bytes.

mod decode;
mod download;
mod fetch;
mod sources;
mod verified;
mod walk;

pub use download::Download;
pub(super) use download::Purpose;
pub(super) use sources::Sources;
pub(super) use walk::{Seen, Walker};
