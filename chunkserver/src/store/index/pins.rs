//! Keys whose chunks are kept in memory, so that steps under the lock can read and change them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::record::Encoded;
use crate::store::chunk::Chunk;

/// The map is swept of unused keys whenever it has doubled, and has this many.
const SWEPT_MIN: usize = 64;

/// `None` until it is known whether the key has a chunk.
type Cell = Mutex<Option<Option<Encoded>>>;

/// Follows the durable chunk of one key through all changes, for as long as a clone lives.
#[derive(Clone)]
pub struct KeyPin(Arc<Cell>);

impl KeyPin {
    pub fn is_known(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Takes in what the runs have, unless the key has changed since they were asked.
    pub fn fill(&self, stored: Option<Encoded>) {
        self.0.lock().get_or_insert(stored);
    }

    pub(super) fn set(&self, record: Option<Encoded>) {
        *self.0.lock() = Some(record);
    }

    pub(super) fn record(&self) -> Option<Encoded> {
        self.0
            .lock()
            .clone()
            .expect("a pin is filled before it is used")
    }

    pub fn chunk(&self) -> Option<Chunk> {
        self.record().map(|record| record.decode())
    }
}

#[derive(Default)]
pub(super) struct Pins {
    cells: HashMap<Box<str>, Weak<Cell>>,
    sweep_at: usize,
}

impl Pins {
    pub fn get(&self, key: &str) -> Option<KeyPin> {
        self.cells.get(key)?.upgrade().map(KeyPin)
    }

    /// The key must have no pin.
    pub fn add(&mut self, key: &str) -> KeyPin {
        if self.cells.len() >= self.sweep_at {
            self.cells.retain(|_, cell| cell.strong_count() > 0);
            self.sweep_at = 2 * self.cells.len() + SWEPT_MIN;
            self.cells.shrink_to(self.sweep_at);
        }
        let cell = Arc::default();
        self.cells.insert(key.into(), Arc::downgrade(&cell));
        KeyPin(cell)
    }
}
