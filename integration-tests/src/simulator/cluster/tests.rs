//! Cases that need the controls of a simulated cluster.

use chunkserver::{Chunks, ErrorKind, GetOptions, Health, PutOptions};

use tokio::time::sleep;

use super::harms;
use super::switchboard::{End, Trouble};
use super::testing::{SECOND, STRIPED_BYTES, advises_on, await_status, kill_gateways, put};
use super::world::World;
use crate::payload::payload;

#[tokio::test(start_paused = true)]
async fn shards_on_nodes_that_a_gateway_has_yet_to_learn_of_are_not_taken_for_lost() {
    let (world, _) = World::sound().await.unwrap();
    let gateway = world.any_gateway().await;
    let operator = world.operator().await.unwrap();
    let mut pauses = Vec::new();
    for domain in ["x", "y", "z"] {
        let host = world.new_host(domain.into()).await.unwrap();
        // A gateway takes a node into its view only after its first probe.
        let node = Some(End::Node(host.number));
        pauses.push(world.switchboard.cause(Trouble::Paused, gateway.end, node));
        operator.add_node(&host.url, Some(domain)).await.unwrap();
    }
    let mut refusals = Vec::new();
    for _ in 0..12 {
        operator
            .put("key", payload(1, 140_000), PutOptions::new())
            .await
            .unwrap();
        let outcome = gateway.cluster.get("key", GetOptions::new()).await;
        refusals.extend(outcome.err().map(|error| error.kind()));
    }
    refusals.dedup();
    assert_eq!(refusals, [ErrorKind::Unavailable]);
}

#[tokio::test(start_paused = true)]
async fn status_says_when_no_gateway_runs() {
    let (world, _) = World::sound().await.unwrap();
    let operator = world.operator().await.unwrap();
    await_status(&operator, 5, |status| status.health == Health::Ok).await;
    kill_gateways(&world);
    let status = await_status(&operator, 20, |status| status.gateways == 0).await;
    assert!(status.health == Health::Degraded && advises_on(&status, "gateways"));
}

#[tokio::test(start_paused = true)]
async fn a_cluster_is_unavailable_without_its_standby_or_with_too_many_hosts_away() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0], STRIPED_BYTES).await;
    world.catalog.stall_replication();
    let status = cluster.status().await.unwrap();
    assert!(status.health == Health::Unavailable && advises_on(&status, "catalog"));
    world.catalog.resume_replication();
    await_status(&cluster, 5, |status| status.health == Health::Ok).await;

    for host in &world.hosts()[..2] {
        host.cut_power().await;
    }
    let status = cluster.status().await.unwrap();
    assert!(status.health == Health::Unavailable && status.failures_tolerated == 0);
}

#[tokio::test(start_paused = true)]
async fn a_node_with_a_dead_pool_counts_as_failed_and_takes_writes_as_soon_as_it_is_whole() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0], STRIPED_BYTES).await;
    for hosts in world.hosts().windows(2) {
        for host in hosts {
            harms::kill_pool(&world, host).await;
        }
        let status = await_status(&cluster, 15, |status| status.writable_bytes == 0).await;
        assert_eq!(status.failures_tolerated, 0);
        // The gateway reads the whole status of these nodes meanwhile.
        sleep(11 * SECOND).await;
        for host in hosts {
            harms::revive_pool(&world, host).await.unwrap();
        }
        sleep(2 * SECOND).await;
        put(&cluster, [0], STRIPED_BYTES).await;
    }
}
