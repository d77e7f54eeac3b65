//! The simulator's choices.

use std::cell::RefCell;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

/// The one source of the simulator's choices.
pub(super) struct Dice(RefCell<Xoshiro256PlusPlus>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(Xoshiro256PlusPlus::seed_from_u64(seed)))
    }

    pub fn seed(&self) -> u64 {
        self.0.borrow_mut().random()
    }

    pub fn below(&self, bound: usize) -> usize {
        self.0.borrow_mut().random_range(0..bound)
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.0.borrow_mut().random_bool(probability)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn millis(&self, bound: usize) -> Duration {
        Duration::from_millis(self.below(bound) as u64)
    }
}
