//! Clusters with the catalog in memory. The `simulate` binary runs thousands of seeds.

use std::time::Duration;

use chunkserver::testing::s3::{S3Front, S3Request};
use chunkserver::testing::{HasPrivateKeys, Purpose, check_catalog};
use chunkserver::{Batch, Chunks, Compose, Condition, ErrorKind, PutOptions, WorkerState};
use integration_tests::simulator::cluster::{World, run_seed};
use integration_tests::simulator::run_seeds_of;
use tokio::time::{sleep, timeout};

const KEY: &str = "\u{1}key";

/// A run of the simulator that never takes one of these paths proves nothing about it.
const RARE_PATHS: &[&str] = &[
    "run.catalog_failed_over",
    "run.catalog_restored",
    "run.copy_run",
    "run.gateway_killed",
    "run.gateway_paused",
    "run.link_cut",
    "run.link_lossy",
    "run.node_destroyed",
    "run.pool_killed",
    "run.power_cut",
    "run.race_lost",
    "run.read_without_hosts",
    "run.shards_removed",
    "run.write_in_doubt_happened",
    "run.write_in_doubt_void",
];

#[test]
fn some_seeds_of_clusters_pass_and_take_the_rare_paths() {
    let summary = run_seeds_of(run_seed, 46..58, 2, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    let mut missed = RARE_PATHS.to_vec();
    missed.retain(|path| !summary.counters.contains_key(*path));
    assert!(missed.is_empty(), "{missed:?}");
}

#[test]
fn the_same_seed_gives_a_cluster_the_same_trace() {
    let traces = || [20, 21, 22].map(|seed| run_seed(seed).trace_hash);
    let first = traces();
    assert_eq!(first, traces());
    assert_ne!(first[0], first[1]);
}

#[tokio::test(start_paused = true)]
async fn the_catalog_in_memory_passes_the_suite() {
    check_catalog(World::blank_options()).await;
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_prepared_from_what_a_failover_undid_is_refused() {
    let (world, cluster) = World::sound().await.unwrap();
    let private = cluster.private_keys();
    let make = |value| Batch::new().compose(KEY, Compose::new().attribute("value", value));
    world.catalog.stall_replication();
    assert!(
        timeout(Duration::from_secs(1), private.batch(make("undone")))
            .await
            .is_err()
    );
    let confirmed = private.look_up(&[KEY], Purpose::Describe).await;
    assert_eq!(confirmed.err().unwrap().kind(), ErrorKind::Unavailable);
    let mut prepared = private.look_up(&[KEY], Purpose::Prepare).await.unwrap();
    let undone = prepared.chunks.remove(0).unwrap().info.version;

    world.catalog.fail_over();
    sleep(Duration::from_secs(3)).await;
    let kept = private.batch(make("kept")).await.unwrap()[0].version;
    assert!(kept > undone);
    let delete = Batch::new().delete(KEY, Condition::Always);
    let refusal = private
        .batch(delete.based_on(prepared.basis))
        .await
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConditionFailed);
    assert_eq!(private.stat(KEY).await.unwrap().attributes["value"], "kept");
}

#[tokio::test(start_paused = true)]
async fn a_gateway_reports_the_workers_that_fail_and_why() {
    let (world, cluster) = World::sound().await.unwrap();
    let presence = async || {
        let workers = cluster.status().await.unwrap().workers;
        workers
            .into_iter()
            .find(|worker| worker.name == "presence")
            .unwrap()
    };
    cluster
        .put("a", "a".into(), PutOptions::new())
        .await
        .unwrap();
    assert_eq!(presence().await.failures, 0);
    world.catalog.stall_replication();
    let failing = loop {
        sleep(Duration::from_millis(100)).await;
        let worker = presence().await;
        if worker.failures > 0 {
            break worker;
        }
    };
    assert_eq!(failing.state, WorkerState::Failing);
    assert!(failing.error.unwrap().contains("confirms no commit"));
    world.catalog.resume_replication();
    sleep(Duration::from_secs(3)).await;
    assert_eq!(presence().await.error, None);
}

#[tokio::test(start_paused = true)]
async fn a_listing_has_each_version_once_while_versions_become_current_and_stop_being_so() {
    let (_world, cluster) = World::sound().await.unwrap();
    let front = S3Front::new(&cluster, 5 << 20).unwrap();
    let request = |method, path: &str| S3Request {
        method,
        path: format!("/box{path}"),
        ..S3Request::default()
    };
    let mut create = request("PUT", "");
    create
        .headers
        .insert("x-amz-bucket-object-lock-enabled", "true".into());
    assert_eq!(front.send(create).await.status, 200);
    // The versions of the second key are read in two goes.
    let mut ids = Vec::new();
    for key in ["/a"].into_iter().chain(["/b"; 260]).chain(["/c"]) {
        ids.push(front.send(request("PUT", key)).await.headers["x-amz-version-id"].clone());
    }
    let hide_and_show = async |key| loop {
        let marker = front.send(request("DELETE", key)).await.headers["x-amz-version-id"].clone();
        let mut remove = request("DELETE", key);
        remove.query.insert("versionId", marker);
        assert_eq!(front.send(remove).await.status, 204);
    };
    let listings = async {
        let mut list = request("GET", "");
        list.query.insert("versions", String::new());
        for _ in 0..40 {
            let xml = front.send(list.clone()).await.body.unwrap();
            let xml = String::from_utf8_lossy(&xml);
            for id in &ids {
                assert_eq!(xml.matches(id).count(), 1, "{id}");
            }
        }
    };
    tokio::select! {
        biased;
        () = listings => {}
        _ = futures::future::join_all(["/a", "/b", "/c"].map(hide_and_show)) => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_front_that_cannot_ask_the_catalog_lets_no_key_in_and_then_learns_of_a_revocation() {
    let (world, cluster) = World::sound().await.unwrap();
    let [one, other] = [(); 2].map(|()| S3Front::new(&cluster, 5 << 20).unwrap());
    // The answer to this call needs no record but those of the keys.
    let status = async || {
        let request = S3Request {
            method: "PUT",
            path: "/box".into(),
            query: [("website", String::new())].into(),
            ..S3Request::default()
        };
        other.send(request).await.status
    };
    assert_eq!(status().await, 501);
    world.catalog.stall_replication();
    sleep(Duration::from_secs(1)).await;
    assert_eq!(status().await, 503);
    world.catalog.resume_replication();
    sleep(Duration::from_secs(3)).await;
    assert_eq!(status().await, 501);

    one.revoke_key().await.unwrap();
    assert_eq!(status().await, 403);
    world.catalog.fail_over();
    sleep(Duration::from_secs(3)).await;
    assert_eq!(status().await, 403);
}
