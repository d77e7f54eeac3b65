//! Random numbers, which a simulation derives from its seed.

use std::sync::Arc;

use parking_lot::Mutex;
use rand::distr::{Distribution, StandardUniform};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

/// Clones draw from one sequence.
#[derive(Clone, Debug, Default)]
pub struct Random(Option<Arc<Mutex<Xoshiro256PlusPlus>>>);

impl Random {
    /// Without a seed, the numbers come from the system.
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self(seed.map(|seed| Arc::new(Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed)))))
    }

    pub(crate) fn draw<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        match &self.0 {
            Some(generator) => generator.lock().random(),
            None => rand::random(),
        }
    }
}
