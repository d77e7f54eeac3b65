//! How to reach a cluster, and the pace of its background work.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::postgres::{Address, Postgres};
use super::catalog::{Catalog, Gate, Terms};
use super::nodes::{Grpc, Network, Protected};
use crate::api::invalid;
use crate::runtime::clock::HostClock;
use crate::runtime::random::Random;
use crate::{ClientOptions, Result};

/// A lease must be stored before the blobs that it keeps can go.
const GARBAGE_GRACE_MIN: Duration = Duration::from_secs(3);
const LEASE_TIME_MAX: Duration = Duration::from_secs(60);

type OpenCatalog =
    Arc<dyn Fn(&Address, Terms, Arc<Gate>) -> Result<Arc<dyn Catalog>> + Send + Sync>;

/// Options of [`Cluster::connect`](super::Cluster::connect).
#[derive(Clone)]
pub struct ClusterOptions {
    address: Address,
    node_options: ClientOptions,
    pub(super) open_catalog: OpenCatalog,
    pub(super) network: Arc<dyn Network>,
    pub(super) host_clock: HostClock,
    pub(super) random: Random,
    pub(super) memory_budget: u64,
    has_upkeep: bool,
    repair_grace: Duration,
    pub(super) repair_bytes_per_second: u64,
    garbage_grace: Duration,
}

impl ClusterOptions {
    /// The defaults, for the catalog at a URL such as `postgresql://user@host1,host2/database`.
    /// Of several hosts, the one that takes writes is used.
    ///
    /// The URL means what it means to `psql`, and may be `key=value` pairs. What it leaves out
    /// comes from the `PG*` variables, `~/.pgpass` and `~/.postgresql`.
    pub fn new(catalog: &str) -> Self {
        Self {
            address: Address::new(catalog),
            node_options: ClientOptions::new().as_gateway(),
            open_catalog: Arc::new(|address, terms, gate| {
                Ok(Arc::new(Postgres::new(address, terms, gate)?))
            }),
            network: Arc::new(Protected(Grpc(ClientOptions::new().as_gateway()))),
            host_clock: HostClock::new(false),
            random: Random::default(),
            memory_budget: 1 << 30,
            has_upkeep: true,
            repair_grace: Duration::from_secs(3600),
            repair_bytes_per_second: 1_000_000_000,
            garbage_grace: Duration::from_secs(3600),
        }
    }

    /// Demands TLS of the catalog, and trusts the certificates in this PEM file. It stands for
    /// `sslmode=verify-full` and `sslrootcert`, and overrides those in the URL.
    pub fn catalog_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.address.authorities = Some(path.into());
        self
    }

    /// The most connections to the catalog. Default: 16.
    pub fn catalog_connections(mut self, connections: usize) -> Self {
        self.address.connections = connections;
        self
    }

    /// The token and the certificates for the nodes. The token needs the write role.
    pub fn nodes(mut self, options: ClientOptions) -> Self {
        self.node_options = options.stripes(false).as_gateway();
        self.with_network()
    }

    /// Allows connections without TLS to a catalog and to nodes beyond loopback. Default: off.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.address.is_insecure = insecure;
        self.with_network()
    }

    fn with_network(mut self) -> Self {
        let grpc = Grpc(self.node_options.clone());
        self.network = match self.address.is_insecure {
            true => Arc::new(grpc),
            false => Arc::new(Protected(grpc)),
        };
        self
    }

    /// The most memory for uploads and downloads. Default: 1 GiB.
    pub fn memory_budget(mut self, bytes: u64) -> Self {
        self.memory_budget = bytes;
        self
    }

    /// Whether to share in repairs, scrubs and garbage collection. Some user of the cluster must.
    /// Default: on.
    pub fn upkeep(mut self, has_upkeep: bool) -> Self {
        self.has_upkeep = has_upkeep;
        self
    }

    /// Serves any copy of the catalog, and changes nothing in it or on the nodes. Default: off.
    pub fn read_only(mut self, is_read_only: bool) -> Self {
        self.address.is_read_only = is_read_only;
        self
    }

    /// How long a node may be away before its shards are rebuilt on others. Default: 1 hour.
    pub fn repair_grace(mut self, grace: Duration) -> Self {
        self.repair_grace = grace;
        self
    }

    /// The most bytes that repairs and rewrites read each second. Default: 1 GB.
    pub fn repair_rate(mut self, bytes_per_second: u64) -> Self {
        self.repair_bytes_per_second = bytes_per_second;
        self
    }

    /// How long shards stay once nothing needs them: 3 s or more. Default: 1 hour.
    pub fn garbage_grace(mut self, grace: Duration) -> Self {
        self.garbage_grace = grace;
        self
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.address.is_read_only
    }

    pub(super) fn has_upkeep(&self) -> bool {
        self.has_upkeep && !self.is_read_only()
    }

    pub(super) fn terms(&self) -> Terms {
        Terms {
            lease: self.garbage_grace.min(LEASE_TIME_MAX),
            garbage_grace: self.garbage_grace,
            repair_grace: self.repair_grace,
        }
    }

    pub(super) fn open_catalog(&self) -> Result<(Arc<dyn Catalog>, Arc<Gate>)> {
        let gate = Arc::new(Gate::new(self.is_read_only()));
        Ok((self.open_catalog_on(self.terms(), gate.clone())?, gate))
    }

    pub(super) fn open_catalog_on(
        &self,
        terms: Terms,
        gate: Arc<Gate>,
    ) -> Result<Arc<dyn Catalog>> {
        self.check()?;
        (self.open_catalog)(&self.address, terms, gate)
    }

    fn check(&self) -> Result<()> {
        let refusal = if self.garbage_grace < GARBAGE_GRACE_MIN {
            "the garbage grace must be 3 s or more"
        } else if !(1..=1024).contains(&self.address.connections) {
            "the connections to the catalog must be 1 to 1,024"
        } else if self.memory_budget == 0 || self.repair_bytes_per_second == 0 {
            "the memory budget and the repair rate must be above zero"
        } else {
            return Ok(());
        };
        Err(invalid(refusal))
    }
}

/// The URL may hold a password.
impl fmt::Debug for ClusterOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterOptions").finish_non_exhaustive()
    }
}
