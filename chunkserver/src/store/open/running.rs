//! The owner of a store's tasks.

use std::sync::Arc;

use crate::Result;
use crate::store::shared::Shared;

/// A store's tasks end when this is dropped.
pub struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.tasks.stop.cancel();
    }
}

impl Running {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self(shared)
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.0
    }

    /// Passes on the outcome of opening. After a failure the drives are released first.
    pub async fn unless_failed<T>(self, outcome: Result<T>) -> Result<(Self, T)> {
        if outcome.is_err() {
            self.0.tasks.end().await;
        }
        Ok((self, outcome?))
    }
}
