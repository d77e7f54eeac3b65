//! Clusters that get more hosts or another layout, or that lose a host.

use std::collections::BTreeSet;

use chunkserver::{Chunks, Cluster, ErrorKind, Health, PutOptions};
use tokio::time::{Instant, sleep};

use super::switchboard::{End, Trouble};
use super::testing::{SECOND, STRIPED_BYTES, advises_on, await_status, put, shards_on, verify};
use super::world::World;
use crate::payload::payload;

const LARGE_BYTES: usize = 1 << 20;

/// Puts chunks from the number `count` on, until one finds no room. Returns its number.
async fn fill(cluster: &Cluster, mut count: u64) -> u64 {
    loop {
        let key = count.to_string();
        let put = cluster.put(&key, payload(count, LARGE_BYTES), PutOptions::new());
        match put.await {
            Ok(_) => count += 1,
            Err(error) if error.kind() == ErrorKind::PoolFull => return count,
            Err(error) => panic!("{error}"),
        }
        sleep(SECOND / 5).await;
    }
}

fn blob_of(shard_key: &str) -> &str {
    shard_key.rsplit_once('-').unwrap().0
}

#[tokio::test(start_paused = true)]
async fn an_empty_host_beside_three_full_ones_gives_room_soon_and_with_few_moves() {
    let (world, cluster) = World::sound().await.unwrap();
    let old_count = fill(&cluster, 0).await;
    let old_shards = shards_on(&world, 0..3).await;
    let old_blobs = BTreeSet::from_iter(old_shards.iter().map(|key| blob_of(key)));
    let host = world.new_host("rack-3".into()).await.unwrap();
    cluster.add_node(&host.url, None).await.unwrap();

    let added = Instant::now();
    let mut count = old_count;
    let mut moved = BTreeSet::new();
    while added.elapsed() < 180 * SECOND {
        sleep(2 * SECOND).await;
        assert!(count > old_count || added.elapsed() < 60 * SECOND);
        count = fill(&cluster, count).await;
        let shards = &shards_on(&world, 0..4).await - &old_shards;
        moved.extend((shards.into_iter()).filter(|key| old_blobs.contains(blob_of(key))));
    }
    let status = cluster.status().await.unwrap();
    let share = status.live_bytes as f64 / status.capacity_bytes as f64;
    // The new host is to hold as many shards as an old one did, and new blobs give it a third of those.
    let excess = moved.len() as f64 / (old_count as f64 * 2.0 / 3.0);
    println!("{old_count} chunks became {count}, which is {share:.3}; moved {excess:.3}");
    assert!(share >= 0.95 && count * 100 >= old_count * 4 / 3 * 95);
    assert!(excess <= 1.2);

    world.hosts()[0].cut_power().await;
    verify(&cluster, 0..count, LARGE_BYTES).await;
}

#[tokio::test(start_paused = true)]
async fn more_parity_counts_only_once_every_blob_has_it() {
    let (world, cluster) = World::sound_with(5).await.unwrap();
    put(&cluster, 0..10, STRIPED_BYTES).await;
    put(&cluster, 10..20, 100).await;
    let refusal = cluster.set_layout(4, 2).await.unwrap_err();
    assert!(refusal.to_string().contains("needs 6 hosts"), "{refusal}");

    cluster.set_layout(3, 2).await.unwrap();
    let status = cluster.status().await.unwrap();
    assert_eq!(status.failures_tolerated, 1);
    assert!(status.conversions > 0);
    let status = await_status(&cluster, 60, |status| status.failures_tolerated == 2).await;
    assert_eq!(status.conversions, 0);
    for host in &world.hosts()[..2] {
        host.cut_power().await;
    }
    verify(&cluster, 0..10, STRIPED_BYTES).await;
    verify(&cluster, 10..20, 100).await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_an_upload_to_its_node() {
    let (world, cluster) = World::sound().await.unwrap();
    let data = payload(0, 4 * LARGE_BYTES);
    let mut upload = cluster.put_stream("0", PutOptions::new()).await.unwrap();
    upload.write(data.slice(..3 * LARGE_BYTES)).await.unwrap();
    let host = world.new_host("rack-3".into()).await.unwrap();
    cluster.add_node(&host.url, None).await.unwrap();
    cluster.drain_node(1).await.unwrap();
    let is_needed = |status: &chunkserver::cluster::ClusterStatus| {
        let mut nodes = status.nodes.iter();
        nodes.any(|node| node.id == 1 && node.holds_shards)
    };
    sleep(20 * SECOND).await;
    assert!(is_needed(&cluster.status().await.unwrap()));

    upload.write(data.slice(3 * LARGE_BYTES..)).await.unwrap();
    upload.finish().await.unwrap();
    await_status(&cluster, 60, |status| !is_needed(status)).await;
    for host in &world.hosts()[..2] {
        host.cut_power().await;
    }
    verify(&cluster, [0], data.len()).await;
}

#[tokio::test(start_paused = true)]
async fn a_gateway_that_cannot_use_some_nodes_is_named_and_leaves_repairs_to_the_others() {
    let (world, cluster) = World::sound_with(4).await.unwrap();
    put(&cluster, 0..40, STRIPED_BYTES).await;
    let sick = world.gateways[0].process.borrow().clone().unwrap().end;
    let refuse = |host| (world.switchboard).cause(Trouble::Refused, sick, Some(End::Node(host)));
    let _refusals = [1, 2].map(refuse);
    let operator = world.operator().await.unwrap();
    await_status(&operator, 15, |status| advises_on(status, "the gateway on")).await;

    world.hosts()[0].cut_power().await;
    operator.fail_node(1).await.unwrap();
    await_status(&operator, 10, |status| status.failures_tolerated == 1).await;
}

#[tokio::test(start_paused = true)]
async fn repairs_over_slow_links_run_side_by_side() {
    let (world, cluster) = World::sound_with(4).await.unwrap();
    put(&cluster, 0..160, STRIPED_BYTES).await;
    world.hosts()[0].cut_power().await;
    cluster.fail_node(1).await.unwrap();
    let _slow = [1, 2, 3].map(|host| {
        world
            .switchboard
            .cause(Trouble::Slow, End::Node(host), None)
    });
    // Each of about 120 repairs takes more than a second.
    let status = await_status(&cluster, 20, |status| status.failures_tolerated == 1).await;
    assert_eq!(status.health, Health::Ok);
}

#[tokio::test(start_paused = true)]
async fn drains_that_follow_each_other_at_once_do_not_stall() {
    let (world, cluster) = World::sound_with(7).await.unwrap();
    put(&cluster, 0..40, STRIPED_BYTES).await;
    let operator = world.operator().await.unwrap();
    for node in 1..=4 {
        operator.drain_node(node).await.unwrap();
        sleep(SECOND * 2 / 5).await;
    }
    await_status(&operator, 30, |status| status.nodes.len() == 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_would_stop_all_writes_is_refused() {
    let (world, cluster) = World::sound_with(4).await.unwrap();
    put(&cluster, [0], 100).await;
    for host in &world.hosts()[2..] {
        host.cut_power().await;
    }
    sleep(2 * SECOND).await;
    let refusal = cluster.drain_node(1).await.unwrap_err();
    assert!(refusal.to_string().contains("bring"), "{refusal}");
    put(&cluster, [0], 100).await;
}
