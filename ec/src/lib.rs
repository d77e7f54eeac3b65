//! Reed-Solomon and CRC32C over shards. No I/O, no async.
//!
//! The code is the systematic Vandermonde code over GF(2^8) that `reed-solomon-erasure`,
//! klauspost/reedsolomon and Backblaze's library share, so their shards are interchangeable.
//!
//! ```
//! let codec = chunkserver_ec::Codec::new(2, 1)?;
//! let mut parity = [0; 4];
//! codec.encode(&[b"left", b"rite"], &mut [&mut parity])?;
//!
//! let mut lost = [0; 4];
//! codec.reconstruct(&[(1, b"rite"), (2, &parity)], &mut [(0, &mut lost)])?;
//! assert_eq!(&lost, b"left");
//! # Ok::<(), chunkserver_ec::Error>(())
//! ```

mod codec;
mod crc;
mod error;
mod kernel;
// Only `chunkserver` uses this. It is here because it has to be optimised in test builds too.
#[cfg(feature = "md5")]
#[doc(hidden)]
pub mod md5;

pub use codec::{Codec, SHARDS_MAX, kernel_name};
pub use crc::{crc32c, crc32c_append, crc32c_combine};
pub use error::{Error, Result};
