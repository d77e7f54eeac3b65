//! From a client's bytes to stripes on the drives.

mod commit;
mod pump;
mod staging;
mod stripe;
mod upload;

pub(super) use commit::{check_condition, delete, flush};
pub(super) use pump::pump;
pub(super) use staging::{Piece, Staging};
pub(super) use stripe::{SealedStripe, encode};
pub use upload::Upload;
