//! What S3's clients need of whatever serves them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use chunkserver::testing::HasPrivateKeys;
use chunkserver::testing::s3::{S3Front, seed_encryption};
use futures::future::LocalBoxFuture;

/// Hosts that serve S3 from one store. The world runs each front's [`keep_up`](S3Front::keep_up).
pub trait World {
    /// How many hosts there are. That never changes.
    fn hosts(&self) -> usize;

    /// The front on a host, unless none is running there.
    fn gateway(&self, host: usize) -> Option<Gateway>;

    /// A host's time of day. It runs with [`elapsed`](Self::elapsed), and only the workload sets it.
    fn host_clock(&self, host: usize) -> SystemTime;

    /// Makes a host's clock jump.
    fn set_host_clock(&self, host: usize, time: SystemTime);

    /// The virtual time since the world began. It never goes back, not even at a restart.
    fn elapsed(&self) -> Duration;

    /// How long after a call has failed or was cut off it may still take effect. Without faults,
    /// that is also enough for all hosts to learn of a new clock and to apply the lifecycle rules.
    fn delay_max(&self) -> Duration;

    /// Whether faults excuse a call that fails now.
    fn is_faulty(&self) -> bool;
}

/// A running front.
pub struct Gateway {
    /// Takes the requests.
    pub front: Arc<S3Front>,
    /// Resolves when its process ends. Calls that are under way are then cut off.
    pub ended: LocalBoxFuture<'static, ()>,
}

/// A front that takes the workload's small parts.
pub fn new_front(chunks: &dyn HasPrivateKeys, encrypts: bool) -> chunkserver::Result<Arc<S3Front>> {
    let new = if encrypts {
        S3Front::encrypting
    } else {
        S3Front::new
    };
    new(chunks, 1).map(Arc::new)
}

/// Whether the fronts of a seed have a master key. It also seeds the keys that they make.
pub fn prepare_encryption(seed: u64) -> bool {
    seed_encryption(seed);
    seed % 4 >= 2
}
