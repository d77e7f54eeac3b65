//! The cryptography of objects: keys that wrap other keys, and the frames that a data key seals.
//!
//! Nothing here does I/O. `docs/internals/format.md` gives the bytes.

mod envelope;
pub mod frames;
mod secret;

pub use envelope::{DataKey, Envelope, PartEnvelope, WrappingKey};
#[cfg(feature = "testing")]
pub use secret::SIMULATED_RANDOM;
pub use secret::Secret;
