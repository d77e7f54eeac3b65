//! What the tests of simulated clusters share.

use std::collections::BTreeSet;
use std::time::Duration;

use chunkserver::cluster::ClusterStatus;
use chunkserver::{Chunks, Cluster, GetOptions, PutOptions};
use tokio::time::{Instant, sleep};

use super::faults::shard_keys;
use super::world::World;
use crate::payload::payload;

pub const SECOND: Duration = Duration::from_secs(1);
/// Just too long to be mirrored.
pub const STRIPED_BYTES: usize = 140_000;

/// Each chunk's key is its number.
pub async fn put(cluster: &Cluster, numbers: impl IntoIterator<Item = u64>, length: usize) {
    for number in numbers {
        let key = number.to_string();
        let put = cluster.put(&key, payload(number, length), PutOptions::new());
        put.await.unwrap();
    }
}

pub async fn verify(cluster: &Cluster, numbers: impl IntoIterator<Item = u64>, length: usize) {
    for number in numbers {
        let found = cluster.get(&number.to_string(), GetOptions::new()).await;
        assert!(found.unwrap() == payload(number, length), "{number}");
    }
}

/// Waits for a status that is wanted, for so many seconds of virtual time at most.
pub async fn await_status(
    cluster: &Cluster,
    seconds: u32,
    is_wanted: impl Fn(&ClusterStatus) -> bool,
) -> ClusterStatus {
    let deadline = Instant::now() + seconds * SECOND;
    loop {
        let status = cluster.status().await.unwrap();
        if is_wanted(&status) {
            return status;
        }
        assert!(Instant::now() < deadline, "{status:#?}");
        sleep(SECOND).await;
    }
}

pub fn advises_on(status: &ClusterStatus, subject: &str) -> bool {
    (status.advice.iter()).any(|advice| advice.subject.starts_with(subject))
}

/// The keys of the shards on these hosts.
pub async fn shards_on(world: &World, hosts: impl IntoIterator<Item = usize>) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    for host in hosts {
        keys.extend(world.hosts()[host].call(shard_keys).await.unwrap());
    }
    keys
}

pub fn kill_gateways(world: &World) {
    for gateway in &world.gateways {
        world.kill_gateway(gateway);
    }
}
