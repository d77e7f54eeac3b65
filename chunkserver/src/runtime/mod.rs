//! What a store, a server and a gateway all run on: memory, workers, time, randomness and TLS.

pub mod clock;
#[cfg(feature = "grpc")]
pub mod credentials;
pub mod memory;
pub mod random;
#[cfg(feature = "grpc")]
pub mod sizes;
#[cfg(feature = "grpc")]
mod stalls;
pub mod worker;
