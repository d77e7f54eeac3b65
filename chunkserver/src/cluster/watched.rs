//! A value that tasks can wait on.

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Wakes its waiters in the order in which they came. Tokio's `watch` wakes them in a random one, so
/// that a seed of the simulator would not replay.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub fn look<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.value.lock())
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.value.lock());
        self.changed.notify_waiters();
    }

    /// Returns the old value.
    pub fn replace(&self, new: T) -> T {
        let old = std::mem::replace(&mut *self.value.lock(), new);
        self.changed.notify_waiters();
        old
    }

    /// Resolves with the first change after this call, even if it is polled only later.
    pub fn changed(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    pub async fn until(&self, holds: impl Fn(&T) -> bool) {
        loop {
            let changed = self.changed();
            if self.look(&holds) {
                return;
            }
            changed.await;
        }
    }
}
