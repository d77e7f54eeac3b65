//! The counters that `Status::events` shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// Clones share their counters.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<BTreeMap<&'static str, u64>>>);

impl Events {
    pub fn count(&self, event: &'static str) {
        self.add(event, 1);
    }

    pub fn add(&self, event: &'static str, times: u64) {
        tracing::trace!(event, times);
        *self.0.lock().entry(event).or_default() += times;
    }

    pub fn totals(&self) -> BTreeMap<String, u64> {
        let counts = self.0.lock();
        counts
            .iter()
            .map(|(&event, &count)| (event.into(), count))
            .collect()
    }
}
