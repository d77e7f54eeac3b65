//! A gateway's writes beside slow hosts, slow clients and drains.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use chunkserver::testing::Surroundings;
use chunkserver::{Chunks, Cluster, ClusterOptions, ErrorKind, GetOptions, PutOptions, Result};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::faults::{node_of, shard_keys};
use super::links::Links;
use super::switchboard::{End, Trouble};
use super::testing::{SECOND, STRIPED_BYTES};
use super::world::World;
use crate::payload::payload;

const MIRRORED_BYTES: usize = 4 << 10;
/// The world numbers its own gateways from 0.
const GATEWAY: End = End::Gateway(1000);

/// A cluster with one gateway, and each host in a domain of its own.
struct Rig {
    world: World,
    options: ClusterOptions,
    gateway: Cluster,
    puts: Cell<u64>,
}

impl Rig {
    async fn start(data_shards: usize, parity_shards: usize, hosts: usize) -> Self {
        Self::start_in(World::new(0), data_shards, parity_shards, hosts).await
    }

    async fn start_in(
        world: World,
        data_shards: usize,
        parity_shards: usize,
        hosts: usize,
    ) -> Self {
        for number in 0..hosts {
            world.new_host(format!("rack-{number}")).await.unwrap();
        }
        let links = Arc::new(Links {
            switchboard: world.switchboard.clone(),
            gateway: GATEWAY,
            hosts: Arc::new(Mutex::new(world.hosts())),
        });
        let started = world.started;
        let surroundings = Surroundings {
            catalog: world.catalog.clone(),
            wire: links.clone(),
            network: links,
            host_clock: Arc::new(move || SystemTime::UNIX_EPOCH + started.elapsed()),
            seed: world.dice.seed(),
        };
        let options = surroundings.options();
        let init = Cluster::init(options.clone(), data_shards, parity_shards);
        init.await.unwrap();
        let gateway = Cluster::connect(options.clone()).await.unwrap();
        for host in world.hosts() {
            let domain = Some(host.domain.as_str());
            gateway.add_node(&host.url, domain).await.unwrap();
        }
        sleep(SECOND).await;
        Self {
            world,
            options,
            gateway,
            puts: Cell::default(),
        }
    }

    async fn with_memory(self, bytes: usize) -> Self {
        let options = self.options.clone().memory_budget(bytes as u64);
        let gateway = Cluster::connect(options).await.unwrap();
        Self { gateway, ..self }
    }

    /// Each host takes so many shards of `shard_bytes` a second.
    fn limit_hosts(&self, shard_bytes: usize, rates: &[f64]) {
        for (host, rate) in self.world.hosts().iter().zip(rates) {
            host.intake.limit(rate * shard_bytes as f64);
        }
    }

    async fn put(&self, length: usize) {
        let number = self.puts.replace(self.puts.get() + 1);
        let key = number.to_string();
        let put = (self.gateway).put(&key, payload(number, length), PutOptions::new());
        put.await.unwrap();
    }

    async fn puts_per_second(&self, length: usize, jobs: usize, seconds: u32) -> f64 {
        let started = Instant::now();
        let puts_before = self.puts.get();
        let job = async |_| {
            while started.elapsed() < seconds * SECOND {
                self.put(length).await;
            }
        };
        join_all((0..jobs).map(job)).await;
        (self.puts.get() - puts_before) as f64 / started.elapsed().as_secs_f64()
    }

    /// By host.
    async fn shards(&self) -> Vec<u64> {
        let mut counts = Vec::new();
        for host in self.world.hosts() {
            counts.push(host.call(shard_keys).await.unwrap().len() as u64);
        }
        counts
    }

    /// Sends `length` bytes in pieces of 16 KiB with a pause after each, and counts them in `sent`.
    async fn upload(&self, length: usize, pause: Duration, sent: &Cell<usize>) -> Result<()> {
        let number = self.puts.replace(self.puts.get() + 1);
        let key = number.to_string();
        let mut upload = self.gateway.put_stream(&key, PutOptions::new()).await?;
        let data = payload(number, length);
        for piece in data.chunks(16 << 10) {
            upload.write(data.slice_ref(piece)).await?;
            sent.set(sent.get() + piece.len());
            sleep(pause).await;
        }
        upload.finish().await.map(drop)
    }

    /// Reads the chunk of the first put.
    async fn assert_get_is_quick(&self, length: usize) {
        let get = self.gateway.get("0", GetOptions::new());
        let bytes = timeout(SECOND / 10, get).await.expect("the get waits");
        assert_eq!(bytes.unwrap(), payload(0, length));
    }
}

#[tokio::test(start_paused = true)]
async fn writes_go_around_a_host_for_as_long_as_it_limps() {
    for (length, shard_bytes, width) in [
        (MIRRORED_BYTES, MIRRORED_BYTES, 2),
        (STRIPED_BYTES, STRIPED_BYTES / 2, 3),
    ] {
        let rig = Rig::start(2, 1, 5).await;
        rig.limit_hosts(shard_bytes, &[5.0; 5]);
        let sound = rig.puts_per_second(length, 1, 10).await;
        rig.limit_hosts(shard_bytes, &[0.5]);
        // That is long enough for the host to be tried again.
        let limping = rig.puts_per_second(length, 1, 150).await;
        assert!(limping > 0.8 * sound, "{length}: {limping} of {sound}");
        let shards = rig.shards().await;
        assert_eq!(shards.iter().sum::<u64>(), width * rig.puts.get());

        rig.limit_hosts(shard_bytes, &[5.0]);
        sleep(30 * SECOND).await;
        rig.puts_per_second(length, 1, 10).await;
        assert!(rig.shards().await[0] > shards[0] + 10, "{length}");
    }
}

#[tokio::test(start_paused = true)]
async fn many_jobs_go_around_two_limping_hosts() {
    let rig = Rig::start(2, 1, 6).await;
    rig.limit_hosts(MIRRORED_BYTES, &[0.2, 0.2, 5.0, 5.0, 5.0, 5.0]);
    rig.puts_per_second(MIRRORED_BYTES, 8, 150).await;
    let rate = rig.puts_per_second(MIRRORED_BYTES, 8, 20).await;
    // The four sound hosts can take 10 a second.
    assert!(rate > 7.0, "{rate}");
}

#[tokio::test(start_paused = true)]
async fn without_a_spare_host_blobs_are_written_narrow_and_rewritten_later() {
    let rig = Rig::start(2, 1, 3).await;
    rig.limit_hosts(STRIPED_BYTES / 2, &[0.5, 10.0, 10.0]);
    rig.puts_per_second(STRIPED_BYTES, 1, 6).await;
    let rate = rig.puts_per_second(STRIPED_BYTES, 1, 5).await;
    // Each of the two sound hosts takes a whole copy, and can take 5 of those a second.
    assert!(rate > 4.0, "{rate}");
    let puts = rig.puts.get();
    let shards = rig.shards().await;
    assert!(shards[0] < 5 && shards[1..] == [puts; 2], "{shards:?}");

    sleep(400 * SECOND).await;
    assert_eq!(rig.shards().await[0], puts);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_about_as_busy_as_the_others_keeps_its_share() {
    // The queue at the slower host is long in some runs by chance, and writes then go around it for a while.
    let (mut own, mut all) = (0, 0);
    for seed in 0..4 {
        let rig = Rig::start_in(World::new(seed), 2, 1, 5).await;
        rig.limit_hosts(MIRRORED_BYTES, &[9.0, 10.0, 10.0, 10.0, 10.0]);
        rig.puts_per_second(MIRRORED_BYTES, 32, 40).await;
        let shards = rig.shards().await;
        own += shards[0];
        all += shards.iter().sum::<u64>();
    }
    assert!(own * 6 > all, "{own} of {all}");

    // Long uploads wait only for the slowest host, since the buffers for the others never fill.
    let rig = Rig::start(2, 1, 3).await;
    rig.limit_hosts(2 << 20, &[0.5, 0.7, 0.7]);
    rig.puts_per_second(4 << 20, 1, 40).await;
    let shards = rig.shards().await;
    assert!(shards[0] + 1 >= rig.puts.get(), "{shards:?}");
}

#[tokio::test(start_paused = true)]
async fn a_host_that_pauses_now_and_then_is_not_avoided() {
    let rig = Rig::start(2, 1, 3).await;
    rig.limit_hosts(STRIPED_BYTES / 2, &[10.0; 3]);
    let pauses = async {
        for _ in 0..3 {
            sleep(3 * SECOND).await;
            let _paused = (rig.world.switchboard).cause(Trouble::Paused, End::Node(0), None);
            sleep(3 * SECOND).await;
        }
    };
    tokio::join!(rig.puts_per_second(STRIPED_BYTES, 4, 20), pauses);
    assert_eq!(rig.shards().await, [rig.puts.get(); 3]);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_slow_uploads_hold_up_no_get_and_none_of_them_fails() {
    let rig = Rig::start(4, 2, 6).await;
    rig.put(1000).await;
    let sent = Cell::new(0);
    // That is 40 KB a second.
    let uploads = (0..100).map(|_| rig.upload(1_100_000, SECOND * 2 / 5, &sent));
    let gets = async {
        for _ in 0..25 {
            sleep(SECOND).await;
            rig.assert_get_is_quick(1000).await;
        }
    };
    let (outcomes, ()) = tokio::join!(join_all(uploads), gets);
    outcomes.into_iter().collect::<Result<()>>().unwrap();
}

#[tokio::test(start_paused = true)]
async fn uploads_that_want_more_than_the_budget_stay_within_it_and_all_end() {
    const UPLOADS: usize = 40;
    const BUDGET_BYTES: usize = 8 << 20;
    let rig = Rig::start(2, 1, 3).await.with_memory(BUDGET_BYTES).await;
    rig.put(1000).await;
    let sent = Cell::new(0);
    let uploads = (0..UPLOADS).map(|_| rig.upload(600_000, SECOND / 1000, &sent));
    let checks = async {
        // Meanwhile no stripe leaves the gateway.
        let pause = |host| (rig.world.switchboard).cause(Trouble::Paused, End::Node(host), None);
        let paused = [0, 1, 2].map(pause);
        sleep(3 * SECOND).await;
        let held_bytes = sent.get();
        drop(paused);
        held_bytes
    };
    let both = async { tokio::join!(join_all(uploads), checks) };
    let (outcomes, held_bytes) = timeout(600 * SECOND, both).await.expect("a deadlock");
    outcomes.into_iter().collect::<Result<()>>().unwrap();
    // Each upload has two of its caller's pieces besides.
    assert!(
        held_bytes <= BUDGET_BYTES + UPLOADS * (32 << 10),
        "{held_bytes}"
    );
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_leave_gets_alone_and_lose_their_memory_only_to_those_who_wait() {
    let rig = Rig::start(2, 1, 3).await.with_memory(8 << 20).await;
    rig.put(1000).await;
    let sent = Cell::new(0);
    let stalled = || rig.upload(20_000, 20 * SECOND, &sent);
    stalled().await.unwrap();

    let others = async {
        sleep(SECOND).await;
        rig.assert_get_is_quick(1000).await;
        let put = timeout(15 * SECOND, rig.put(STRIPED_BYTES));
        put.await.expect("the put waits");
    };
    let (outcomes, ()) = tokio::join!(join_all((0..30).map(|_| stalled())), others);
    let errors = outcomes.into_iter().filter_map(Result::err);
    let mut kinds = Vec::from_iter(errors.map(|error| error.kind()));
    kinds.dedup();
    assert_eq!(kinds, [ErrorKind::Aborted]);
}

#[tokio::test(start_paused = true)]
async fn puts_that_were_placed_on_a_node_whose_drain_has_begun_are_placed_again() {
    let rig = Rig::start(2, 1, 6).await;
    let operator = rig.world.operator().await.unwrap();
    for host in &rig.world.hosts()[..3] {
        let node = node_of(&operator, host).await.unwrap().unwrap();
        operator.drain_node(node).await.unwrap();
        join_all((0..8).map(|_| rig.put(STRIPED_BYTES))).await;
    }
    assert_eq!(rig.gateway.status().await.unwrap().lost_chunks, 0);
}
