//! What decides where new segments and stripes go.

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use zone_alloc::{Allocator, Buffer};

use super::listing::ZoneLists;
use super::load::BusyShare;
use crate::store::events::Events;

/// Asks the allocator, and overrules it where its answer would break a limit.
pub struct Placer {
    pub(super) events: Events,
    pub(super) allocator: Box<dyn Allocator>,
    pub(super) rng: Xoshiro256PlusPlus,
    pub(super) busy_share: BusyShare,
    pub lists: ZoneLists,
}

impl Placer {
    pub fn new(allocator: Box<dyn Allocator>, seed: Option<u64>, events: Events) -> Self {
        Self {
            events,
            allocator,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed.unwrap_or_else(rand::random)),
            busy_share: BusyShare::new(),
            lists: ZoneLists::default(),
        }
    }

    /// Makes sure that a seeded store gets other nonces in each epoch.
    pub fn begin_epoch(&mut self, start: u64) {
        self.rng = Xoshiro256PlusPlus::seed_from_u64(self.rng.random::<u64>() ^ start);
    }

    pub fn allocator_name(&self) -> &str {
        self.allocator.name()
    }

    /// Asks the allocator whether to write buffered bytes now.
    pub fn should_write(&mut self, buffer: &Buffer) -> bool {
        self.allocator.write_now(buffer)
    }
}
