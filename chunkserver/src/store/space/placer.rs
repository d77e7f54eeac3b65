//! What decides where new segments and stripes go.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::time::Instant;
use zone_alloc::{Allocator, Buffer};

use super::listing::ZoneLists;
use super::load::BusyShare;
use crate::store::events::Events;

/// A load counts for this long. Clients that are answered together start again from nothing.
const LOAD_MEMORY: Duration = Duration::from_secs(1);

/// Asks the allocator, and overrules it where its answer would break a limit.
pub struct Placer {
    pub(super) events: Events,
    pub(super) allocator: Box<dyn Allocator>,
    pub(super) rng: Xoshiro256PlusPlus,
    pub(super) busy_share: BusyShare,
    /// When more than a few small writes last waited for the drives.
    loaded_at: Option<Instant>,
    pub lists: ZoneLists,
}

impl Placer {
    pub fn new(allocator: Box<dyn Allocator>, seed: Option<u64>, events: Events) -> Self {
        Self {
            events,
            allocator,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed.unwrap_or_else(rand::random)),
            busy_share: BusyShare::new(),
            loaded_at: None,
            lists: ZoneLists::default(),
        }
    }

    /// Makes sure that a seeded store gets other nonces in each epoch.
    pub fn begin_epoch(&mut self, start: u64) {
        self.rng = Xoshiro256PlusPlus::seed_from_u64(self.rng.random::<u64>() ^ start);
    }

    /// Takes in whether little waits for the drives now. Returns whether that has been so for a while.
    pub fn is_lightly_loaded(&mut self, is_little: bool) -> bool {
        if !is_little {
            self.loaded_at = Some(Instant::now());
        }
        self.loaded_at.is_none_or(|at| at.elapsed() >= LOAD_MEMORY)
    }

    pub fn allocator_name(&self) -> &str {
        self.allocator.name()
    }

    /// Asks the allocator whether to write buffered bytes now.
    pub fn should_write(&mut self, buffer: &Buffer) -> bool {
        self.allocator.write_now(buffer)
    }
}
