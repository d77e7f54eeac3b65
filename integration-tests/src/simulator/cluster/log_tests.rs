//! The catalog's log on the nodes: when it is written, and what it protects.

use std::time::Duration;

use chunkserver::cluster::RestoreOptions;
use chunkserver::testing::s3::{S3Front, S3Request};
use chunkserver::{
    Chunks, Cluster, ErrorKind, Health, ListOptions, OnLoss, PutOptions, Salvageable, Store,
};
use futures::TryStreamExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::disasters::{await_log, restore};
use super::switchboard::{End, Trouble};
use super::testing::{
    SECOND, STRIPED_BYTES, advises_on, await_status, kill_gateways, put, shards_on, verify,
};
use super::world::World;
use crate::payload::payload;
use crate::simulator::s3::new_front;

async fn lose_catalog(world: &World) -> Cluster {
    kill_gateways(world);
    world.catalog.drop_database();
    restore(world).await.unwrap();
    world.start_gateway(&world.gateways[0]).await.unwrap();
    world.any_gateway().await.cluster
}

#[tokio::test(start_paused = true)]
async fn an_idle_cluster_writes_nothing_to_its_nodes_and_they_send_their_drives_nothing() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, 0..3, STRIPED_BYTES).await;
    sleep(30 * SECOND).await;
    let list = |store: Store| async move { store.list(ListOptions::new()).await };
    let contents = async || {
        let pages = join_all(world.hosts().iter().map(|host| host.call(list))).await;
        Vec::from_iter(pages.into_iter().map(Result::unwrap))
    };
    let requests = || {
        let drives = Vec::from_iter(world.hosts().iter().flat_map(|host| host.rack.drives()));
        drives
            .iter()
            .map(|drive| drive.counters().requests)
            .sum::<u64>()
    };
    let before = (contents().await, requests());
    sleep(300 * SECOND).await;
    assert_eq!((contents().await, requests()), before);
}

#[tokio::test(start_paused = true)]
async fn writes_stop_while_the_log_cannot_reach_the_nodes_and_reads_go_on() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0], 100).await;
    await_log(&world).await.unwrap();
    world.switchboard.refuse_records(true);
    put(&cluster, [1], 100).await;
    sleep(6 * SECOND).await;
    let started = Instant::now();
    let refusal = cluster.put("2", payload(2, 100), PutOptions::new()).await;
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(started.elapsed().as_secs(), 10);
    verify(&cluster, 0..2, 100).await;
    let status = cluster.status().await.unwrap();
    assert!(status.health == Health::ReadOnly && advises_on(&status, "log"));

    world.switchboard.refuse_records(false);
    put(&cluster, [2], 100).await;
}

#[tokio::test(start_paused = true)]
async fn a_row_that_was_removed_by_hand_is_noticed_and_comes_back_with_a_restore() {
    let (world, cluster) = World::sound_with(4).await.unwrap();
    put(&cluster, 0..3, 100).await;
    await_log(&world).await.unwrap();
    world.catalog.remove_row("1");
    // These make a snapshot due.
    for _ in 0..100 {
        put(&cluster, [2], 100).await;
        sleep(SECOND).await;
    }
    let status = cluster.status().await.unwrap();
    assert!(status.health == Health::Degraded && advises_on(&status, "catalog"));
    assert!(
        cluster
            .accept_catalog()
            .await
            .unwrap_err()
            .needs_accept_loss()
    );
    drop(cluster);
    verify(&lose_catalog(&world).await, 0..3, 100).await;
}

#[tokio::test(start_paused = true)]
async fn the_buckets_are_counted_again_once_the_loss_of_a_row_is_accepted() {
    let (world, cluster) = World::sound_with(4).await.unwrap();
    let front = new_front(&cluster, false).unwrap();
    let put_object = async |path: String| {
        let request = S3Request {
            method: "PUT",
            path,
            ..S3Request::default()
        };
        assert_eq!(front.send(request).await.status, 200);
    };
    put_object("/box".into()).await;
    // These take a snapshot several slices, and their puts make one due.
    for number in 0..100 {
        put_object(format!("/box/{}", number % 30)).await;
        if number == 30 {
            put_object("/box/removed".into()).await;
            world.catalog.remove_row("\u{1}o/box/removed");
        }
        sleep(SECOND).await;
    }
    assert!(front.check_usage().await.is_err());
    cluster.take_over(OnLoss::Accept).await.unwrap();
    for number in 0..20 {
        put_object(format!("/box/{number}-later")).await;
        sleep(SECOND / 2).await;
    }
    await_status(&cluster, 60, |status| !advises_on(status, "log")).await;
    front.check_usage().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_loss_of_a_row_is_accepted_while_a_gateway_writes_the_log() {
    for delay_ms in [0, 2, 5, 10, 20, 50] {
        let (world, cluster) = World::sound_with(4).await.unwrap();
        put(&cluster, 0..3, 100).await;
        await_log(&world).await.unwrap();
        world.catalog.remove_row("1");
        // These make a snapshot due.
        for _ in 0..100 {
            put(&cluster, [2], 100).await;
            sleep(SECOND).await;
        }
        await_log(&world).await.unwrap();
        let before = world.catalog.log_numbers();
        put(&cluster, [3], 100).await;
        while world.catalog.log_numbers() == before {
            sleep(Duration::from_millis(1)).await;
        }
        sleep(Duration::from_millis(delay_ms)).await;
        let outcome = cluster.take_over(OnLoss::Accept).await;
        assert!(outcome.is_ok(), "after {delay_ms} ms: {outcome:?}");
        put(&cluster, [4], 100).await;
        verify(&cluster, [0, 2, 3, 4], 100).await;
    }
}

/// The chunk 1 is unclaimed, and has a shard on each of the three hosts.
async fn with_lost_put() -> (World, Cluster) {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0], 100).await;
    await_log(&world).await.unwrap();
    world.switchboard.refuse_records(true);
    put(&cluster, [1], STRIPED_BYTES).await;
    kill_gateways(&world);
    world.switchboard.refuse_records(false);
    let cluster = lose_catalog(&world).await;
    let status = await_status(&cluster, 30, |status| status.unclaimed_blobs == 1).await;
    assert!(status.chunks == 1 && advises_on(&status, "unclaimed"));
    (world, cluster)
}

#[tokio::test(start_paused = true)]
async fn a_put_that_a_standby_lacks_is_unclaimed_right_after_the_failover() {
    for standby_has_intent in [false, true] {
        let (world, cluster) = World::sound().await.unwrap();
        put(&cluster, [0], 100).await;
        sleep(30 * SECOND).await;
        let mut standby = world.catalog.back_up();
        world.switchboard.refuse_records(true);
        let data = payload(1, 3 << 20);
        let mut upload = cluster.put_stream("1", PutOptions::new()).await.unwrap();
        upload.write(data.clone()).await.unwrap();
        if standby_has_intent {
            standby = world.catalog.back_up();
        }
        upload.finish().await.unwrap();
        kill_gateways(&world);
        world.switchboard.refuse_records(false);
        world.catalog.restore(standby, false);

        let operator = world.operator().await.unwrap();
        let unclaimed = operator.unclaimed().await.unwrap();
        let chunks = unclaimed.contents().chunks();
        assert!(unclaimed.contents().is_exact());
        assert_eq!(chunks.len(), 1, "intent: {standby_has_intent}");
        let pieces = unclaimed.contents().read(&chunks[0]).map_ok(Vec::from);
        assert!(pieces.try_concat().await.unwrap() == data);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_an_unclaimed_blob_needs_is_failed_only_if_its_loss_is_accepted() {
    let (world, cluster) = with_lost_put().await;
    let host = world.new_host("rack-3".into()).await.unwrap();
    cluster.add_node(&host.url, None).await.unwrap();
    cluster.fail_node(1).await.unwrap();
    await_status(&cluster, 60, |status| status.nodes.len() == 3).await;
    let refusal = cluster.fail_node(2).await.unwrap_err();
    assert!(refusal.needs_accept_loss() && refusal.to_string().contains("unclaimed"));
}

#[tokio::test(start_paused = true)]
async fn a_new_catalog_does_not_take_the_nodes_of_one_that_was_lost() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0], STRIPED_BYTES).await;
    await_log(&world).await.unwrap();
    kill_gateways(&world);
    world.catalog.drop_database();
    Cluster::init(world.operator_options(), 2, 1).await.unwrap();
    let operator = world.operator().await.unwrap();
    let refusal = operator.add_node(&world.hosts()[0].url, None).await;
    assert!(refusal.unwrap_err().to_string().contains("cluster restore"));
}

#[tokio::test(start_paused = true)]
async fn a_put_that_a_restore_has_lost_moves_off_a_node_that_drains() {
    let (world, cluster) = with_lost_put().await;
    let host = world.new_host("rack-3".into()).await.unwrap();
    cluster.add_node(&host.url, None).await.unwrap();
    cluster.drain_node(1).await.unwrap();
    await_status(&cluster, 120, |status| status.nodes.len() == 3).await;
    assert!(shards_on(&world, [0]).await.is_empty());
    world.hosts()[1].cut_power().await;
    sleep(2 * SECOND).await;
    let unclaimed = cluster.unclaimed().await.unwrap();
    let chunks = unclaimed.contents().chunks();
    let pieces = unclaimed.contents().read(&chunks[0]).map_ok(Vec::from);
    assert!(pieces.try_concat().await.unwrap() == payload(1, STRIPED_BYTES));
}

#[tokio::test(start_paused = true)]
async fn accepting_a_loss_gives_nothing_up_if_the_log_is_whole() {
    let (world, cluster) = World::sound().await.unwrap();
    put(&cluster, [0, 0], 100).await;
    await_log(&world).await.unwrap();
    kill_gateways(&world);
    world.catalog.drop_database();
    let options = RestoreOptions::new([&world.hosts()[0].url]).on_loss(OnLoss::Accept);
    let restored = Cluster::restore(world.operator_options(), options).await;
    assert!(restored.unwrap().doubts.is_empty());
    let operator = world.operator().await.unwrap();
    assert_eq!(operator.unclaimed().await.unwrap().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn no_rule_aborts_an_upload_that_was_open_at_a_restore() {
    let request = |method, path: &str, query| S3Request {
        method,
        path: format!("/box{path}"),
        query: [(query, String::new())].into(),
        ..S3Request::default()
    };
    let (world, cluster) = World::sound().await.unwrap();
    let front = S3Front::new(&cluster, 5 << 20).unwrap();
    let rules = S3Request {
        body: "<LifecycleConfiguration><Rule><Status>Enabled</Status><Filter/>\
               <AbortIncompleteMultipartUpload><DaysAfterInitiation>1</DaysAfterInitiation>\
               </AbortIncompleteMultipartUpload></Rule></LifecycleConfiguration>"
            .into(),
        ..request("PUT", "", "lifecycle")
    };
    let create = S3Request {
        query: Default::default(),
        ..request("PUT", "", "")
    };
    for request in [create, rules, request("POST", "/earlier", "uploads")] {
        assert_eq!(front.send(request).await.status, 200);
    }
    await_log(&world).await.unwrap();

    let front = S3Front::new(&lose_catalog(&world).await, 5 << 20).unwrap();
    let begun = front.send(request("POST", "/later", "uploads")).await;
    assert_eq!(begun.status, 200);
    *world.gateways[0].clock.start() += Duration::from_secs(5 * 86_400);
    front.accept_clock(OnLoss::Accept).await.unwrap();
    let _ = timeout(30 * SECOND, front.keep_up()).await;
    let listing = front.send(request("GET", "", "uploads")).await.body;
    let listing = String::from_utf8(listing.unwrap().into()).unwrap();
    assert!(
        listing.contains("earlier") && !listing.contains("later"),
        "{listing}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_restore_blocks_public_access_until_it_is_lifted_again() {
    let status = async |front: &S3Front, method, query: &[&'static str]| {
        let request = S3Request {
            method,
            path: "/box".into(),
            query: query.iter().map(|&name| (name, String::new())).collect(),
            ..S3Request::default()
        };
        front.send(request).await.status
    };
    let block = &["publicAccessBlock"];
    let (world, cluster) = World::sound().await.unwrap();
    let front = S3Front::new(&cluster, 5 << 20).unwrap();
    assert_eq!(status(&front, "PUT", &[]).await, 200);
    assert_eq!(status(&front, "DELETE", block).await, 204);
    await_log(&world).await.unwrap();
    assert_eq!(status(&front, "GET", block).await, 404);

    let front = S3Front::new(&lose_catalog(&world).await, 5 << 20).unwrap();
    // Another change of the bucket's record does not lift it.
    assert_eq!(status(&front, "DELETE", &["tagging"]).await, 204);
    await_log(&world).await.unwrap();
    assert_eq!(status(&front, "GET", block).await, 200);
    assert_eq!(status(&front, "DELETE", block).await, 204);
    assert_eq!(status(&front, "GET", block).await, 404);
}

#[tokio::test(start_paused = true)]
async fn uploads_go_on_while_the_catalog_is_away_for_52_seconds() {
    let (world, cluster) = World::sound().await.unwrap();
    let data = payload(0, 3 << 20);
    let mut uploads = Vec::new();
    // Their leases are due at different times.
    for key in 0..5 {
        let upload = cluster
            .put_stream(&key.to_string(), PutOptions::new())
            .await;
        let mut upload = upload.unwrap();
        upload.write(data.slice(..2 << 20)).await.unwrap();
        uploads.push(upload);
        sleep(4 * SECOND).await;
    }
    let away = world
        .switchboard
        .cause(Trouble::Refused, End::Catalog, None);
    sleep(52 * SECOND).await;
    drop(away);
    sleep(20 * SECOND).await;
    for mut upload in uploads {
        upload.write(data.slice(2 << 20..)).await.unwrap();
        upload.finish().await.unwrap();
    }
}
