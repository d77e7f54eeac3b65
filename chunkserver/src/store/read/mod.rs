//! From stripes on the drives to verified bytes.

mod checksum;
mod download;
mod fetch;
mod outlet;
mod reader;
mod sources;
mod walk;
mod whole;

pub use checksum::Checksums;
pub use download::Download;
pub use fetch::{Fetch, FetchOptions, Unreadable, memory_bytes};
pub use reader::Purpose;
pub use sources::Sources;
pub use walk::{Scanned, Seen, Walker};
