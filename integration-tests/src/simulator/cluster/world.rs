//! One cluster: its hosts, its gateways and its catalog, and the account of faults.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use chunkserver::testing::s3::S3Front;
use chunkserver::testing::{MemoryCatalog, Surroundings};
use chunkserver::{Cluster, ClusterOptions, ErrorKind};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::hosts::Host;
use super::links::{Hosts, Links};
use super::switchboard::{End, Switchboard, Trouble, Troubled};
use crate::simulator::dice::Dice;
use crate::simulator::record::Record;
use crate::simulator::s3::{new_front, prepare_encryption};

/// Where the hosts' clocks start: 2026-01-01.
const START: Duration = Duration::from_secs(1_767_225_600);

/// A cluster in virtual time.
pub struct World {
    pub(super) dice: Dice,
    pub(super) record: Record,
    pub(super) serves_s3: bool,
    encrypts: bool,
    pub(super) data_shards: usize,
    pub(super) parity_shards: usize,
    pub(super) garbage_grace: Duration,
    repair_grace: Duration,
    pub(super) switchboard: Switchboard,
    /// The database.
    pub catalog: MemoryCatalog,
    copies: Cell<u32>,
    hosts: Hosts,
    pub(super) gateways: Vec<GatewayHost>,
    gateways_started: Cell<u64>,
    /// Keeps the tasks of killed gateways from sending anything more.
    killed: RefCell<Vec<Troubled>>,
    /// The hosts that are to stay in the cluster.
    pub(super) members: RefCell<BTreeSet<usize>>,
    /// The domains that may have lost shards since the last heal.
    pub(super) harmed: RefCell<BTreeSet<String>>,
    /// Those of them whose loss only a read or a scrub may show.
    pub(super) unseen: RefCell<BTreeSet<String>>,
    /// The domains with wrong bytes in a shard, which only a read would notice.
    pub(super) garbled: RefCell<BTreeSet<String>>,
    /// No fault has struck since the last heal, so no call may fail.
    pub(super) is_calm: Cell<bool>,
    pub(super) started: Instant,
}

#[derive(Default)]
pub(super) struct GatewayHost {
    pub process: RefCell<Option<Gateway>>,
    pub clock: Clock,
    /// The S3 front's background work.
    upkeep: RefCell<JoinSet<()>>,
}

/// A host's time of day when the world began, if its clock has always run as it does now.
#[derive(Clone)]
pub(super) struct Clock(Arc<Mutex<SystemTime>>);

impl Default for Clock {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(SystemTime::UNIX_EPOCH + START)))
    }
}

impl Clock {
    pub fn start(&self) -> MutexGuard<'_, SystemTime> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

#[derive(Clone)]
pub(super) struct Gateway {
    pub end: End,
    pub cluster: Cluster,
    pub front: Option<Arc<S3Front>>,
}

impl World {
    /// It must be made on the runtime that runs it.
    pub(super) fn new(seed: u64) -> Self {
        let dice = Dice::new(seed);
        let (data_shards, parity_shards) =
            dice.pick(&[(1, 1), (2, 1), (2, 1), (2, 1), (3, 1), (1, 2), (3, 2)]);
        Self {
            record: Record::default(),
            serves_s3: seed % 2 == 1,
            encrypts: prepare_encryption(seed),
            data_shards,
            parity_shards,
            // The defaults of an hour would make each run idle for hours.
            garbage_grace: Duration::from_secs(dice.pick(&[3, 3, 4])),
            repair_grace: Duration::from_secs(dice.pick(&[2, 6, 3600])),
            switchboard: Switchboard::new(dice.seed()),
            catalog: MemoryCatalog::at(0),
            copies: Cell::default(),
            hosts: Hosts::default(),
            gateways: (0..dice.pick(&[2, 2, 3]))
                .map(|_| GatewayHost::default())
                .collect(),
            gateways_started: Cell::default(),
            killed: RefCell::default(),
            members: RefCell::default(),
            harmed: RefCell::default(),
            unseen: RefCell::default(),
            garbled: RefCell::default(),
            is_calm: Cell::new(true),
            started: Instant::now(),
            dice,
        }
    }

    /// A cluster of 2+1 with the default settings and no faults, and one of its gateways.
    pub async fn sound() -> Result<(Self, Cluster)> {
        Self::sound_with(3).await
    }

    /// The same with so many hosts, each in a domain of its own.
    pub(super) async fn sound_with(hosts: usize) -> Result<(Self, Cluster)> {
        let world = Self {
            data_shards: 2,
            parity_shards: 1,
            garbage_grace: Duration::from_secs(3600),
            repair_grace: Duration::from_secs(3600),
            ..Self::new(0)
        };
        world.start_with(0..hosts).await?;
        let cluster = world.any_gateway().await.cluster;
        Ok((world, cluster))
    }

    /// The options of a gateway whose database is empty.
    pub fn blank_options() -> ClusterOptions {
        Self::new(0).options(Clock::default()).1
    }

    /// A hash of every message, every request to a drive and every answer to a client.
    pub(super) fn trace_hash(&self) -> u64 {
        let racks = self.hosts().into_iter().map(|host| host.rack.trace_hash());
        racks.fold(self.switchboard.trace_hash(), |hash, rack| {
            hash.rotate_left(1) ^ rack
        }) ^ self.record.trace_hash()
    }

    pub(super) fn hosts(&self) -> Vec<Arc<Host>> {
        self.hosts
            .lock()
            .expect("nothing panics under this lock")
            .clone()
    }

    pub(super) fn member_hosts(&self) -> Vec<Arc<Host>> {
        let mut hosts = self.hosts();
        hosts.retain(|host| self.members.borrow().contains(&host.number));
        hosts
    }

    pub(super) async fn start(&self) -> Result<()> {
        let domains = self.data_shards + self.parity_shards + self.dice.below(2);
        let shared_domains = self.dice.pick(&[0, 0, 1]);
        self.start_with((0..domains).chain(0..shared_domains)).await
    }

    /// With a host in each of these domains.
    async fn start_with(&self, domains: impl IntoIterator<Item = usize>) -> Result<()> {
        let (_, options) = self.options(Clock::default());
        Cluster::init(options, self.data_shards, self.parity_shards).await?;
        let operator = self.operator().await?;
        for domain in domains {
            let host = self.new_host(format!("rack-{domain}")).await?;
            operator.add_node(&host.url, Some(&host.domain)).await?;
        }
        for gateway in &self.gateways {
            self.start_gateway(gateway).await?;
        }
        Ok(())
    }

    /// Starts a host that is to be a member, and leaves it to the caller to add its node.
    pub(super) async fn new_host(&self, domain: String) -> Result<Arc<Host>> {
        let number = self.hosts().len();
        let host = Arc::new(Host::format(number, domain, self.dice.seed()).await?);
        host.start(self.dice.seed()).await?;
        (self.hosts.lock().expect("nothing panics under this lock")).push(host.clone());
        self.members.borrow_mut().insert(number);
        Ok(host)
    }

    /// An empty database at an address of its own.
    pub(super) fn new_catalog(&self) -> MemoryCatalog {
        self.copies.update(|count| count + 1);
        MemoryCatalog::at(self.copies.get())
    }

    pub(super) fn options_at(&self, catalog: &MemoryCatalog) -> ClusterOptions {
        self.options_with(catalog, Clock::default()).1
    }

    pub(super) fn operator_options(&self) -> ClusterOptions {
        self.options_at(&self.catalog).upkeep(false)
    }

    pub(super) fn options(&self, clock: Clock) -> (End, ClusterOptions) {
        self.options_with(&self.catalog, clock)
    }

    fn options_with(&self, catalog: &MemoryCatalog, clock: Clock) -> (End, ClusterOptions) {
        let end = End::Gateway(
            self.gateways_started
                .replace(self.gateways_started.get() + 1),
        );
        let links = Arc::new(Links {
            switchboard: self.switchboard.clone(),
            gateway: end,
            hosts: self.hosts.clone(),
        });
        let started = self.started;
        let host_clock = move || *clock.start() + started.elapsed();
        let surroundings = Surroundings {
            catalog: catalog.clone(),
            wire: links.clone(),
            network: links,
            host_clock: Arc::new(host_clock),
            seed: self.dice.seed(),
        };
        let options = surroundings.options().garbage_grace(self.garbage_grace);
        (end, options.repair_grace(self.repair_grace))
    }

    /// Connects as the `cluster` commands do.
    pub(super) async fn operator(&self) -> chunkserver::Result<Cluster> {
        Cluster::connect(self.operator_options()).await
    }

    /// Tries until the catalog answers.
    pub(super) async fn start_gateway(&self, host: &GatewayHost) -> Result<()> {
        loop {
            let (end, options) = self.options(host.clock.clone());
            if let Some(cluster) = self
                .tolerate(Cluster::connect(options).await)
                .context("a gateway starts")?
            {
                let front = self
                    .serves_s3
                    .then(|| new_front(&cluster, self.encrypts))
                    .transpose()?;
                if let Some(front) = front.clone() {
                    (host.upkeep.borrow_mut()).spawn(async move { front.keep_up().await });
                }
                host.process.replace(Some(Gateway {
                    end,
                    cluster,
                    front,
                }));
                return Ok(());
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// False if it was not running.
    pub(super) fn kill_gateway(&self, host: &GatewayHost) -> bool {
        let gateway = host.process.take();
        host.upkeep.take();
        let silence =
            gateway.map(|gateway| self.switchboard.cause(Trouble::Refused, gateway.end, None));
        silence
            .map(|silence| self.killed.borrow_mut().push(silence))
            .is_some()
    }

    /// Ends the background work of all S3 fronts, and deletes the store key that it keeps.
    pub(super) async fn delete_store_key(&self) -> Result<()> {
        for host in &self.gateways {
            host.upkeep.take();
        }
        let front = self.any_gateway().await.front.context("a front")?;
        Ok(front.delete_store_key().await?)
    }

    /// Waits until some gateway runs.
    pub(super) async fn any_gateway(&self) -> Gateway {
        loop {
            let host = &self.gateways[self.dice.below(self.gateways.len())];
            if let Some(gateway) = host.process.borrow().clone() {
                return gateway;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// `None` for an error that the faults explain. Any other error fails the run.
    pub(super) fn tolerate<T>(&self, outcome: chunkserver::Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error)
                if !self.is_calm.get()
                    && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Aborted) =>
            {
                self.record.note(format_args!("failed: {error}"));
                Ok(None)
            }
            Err(error) => bail!("{:?} without cause: {error}", error.kind()),
        }
    }
}
