//! The sizes of buffers that gRPC and S3 share.

/// The size of the data frames that this crate sends: large enough to hide the cost of a message,
/// small enough to stay in a core's cache from its CRC to its copy.
pub(crate) const FRAME_BYTES: usize = 256 << 10;

/// Where a message that lists things is cut. A full page of ordinary keys is a tenth of this.
pub(crate) const LISTING_BYTES_MAX: usize = 1 << 20;
