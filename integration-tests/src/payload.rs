//! Incompressible test data that costs nothing to make.

use std::sync::LazyLock;

use bytes::Bytes;
use rand::{Rng, RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

const NOISE_BYTES: usize = 8 << 20;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_BYTES];
    Xoshiro256PlusPlus::seed_from_u64(0).fill_bytes(&mut noise);
    noise
});

/// `length` bytes that depend on `seed`. Up to 4 MiB they are a view of shared memory.
pub fn payload(seed: u64, length: usize) -> Bytes {
    let start = Xoshiro256PlusPlus::seed_from_u64(seed).random_range(0..NOISE_BYTES / 2);
    let period = &NOISE[start..][..NOISE_BYTES / 2];
    if length <= period.len() {
        return Bytes::from_static(&period[..length]);
    }
    Bytes::from(period.repeat(length.div_ceil(period.len()))).slice(..length)
}
