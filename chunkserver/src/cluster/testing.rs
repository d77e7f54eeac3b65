//! Running a cluster on a catalog in memory and on a network that a test provides.

use std::sync::Arc;
use std::time::SystemTime;

pub use super::catalog::memory::{Backup, MemoryCatalog, Wire};
use super::catalog::{Gate, Terms, suite};
pub use super::nodes::{Network, NodeLink};
use super::options::ClusterOptions;
use crate::runtime::clock::HostClock;
use crate::runtime::random::Random;

/// What a simulated gateway runs on.
pub struct Surroundings {
    /// The database.
    pub catalog: MemoryCatalog,
    /// What lies between the gateway and the database.
    pub wire: Arc<dyn Wire>,
    /// What lies between the gateway and the nodes.
    pub network: Arc<dyn Network>,
    /// The time of day on the gateway's host.
    pub host_clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
    /// For all of the gateway's random numbers. No two gateways may have the same.
    pub seed: u64,
}

impl Surroundings {
    /// The default options of a gateway in these surroundings.
    pub fn options(self) -> ClusterOptions {
        let Self { catalog, wire, .. } = self;
        let mut options = ClusterOptions::new("");
        options.open_catalog = Arc::new(move |_, terms, gate| {
            Ok(Arc::new(catalog.connect(wire.clone(), terms, gate)))
        });
        options.network = self.network;
        options.host_clock = HostClock(self.host_clock);
        options.random = Random::new(Some(self.seed));
        options
    }
}

/// Runs the catalog's suite, and panics at a failure. The database of `options` must be empty.
pub async fn check_catalog(options: ClusterOptions) {
    let gate = Arc::<Gate>::default();
    let connect = |terms: Terms| {
        options
            .open_catalog_on(terms, gate.clone())
            .expect("the URL is well formed")
    };
    suite::run(connect, gate.clone()).await;
}
