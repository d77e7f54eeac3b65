//! Metrics, the status page and the health service.

use chunkserver::{GetOptions, PutOptions};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::{Node, eventually};

#[tokio::test]
async fn metrics_count_what_happened() {
    let node = Node::start().await;
    let client = node.client().await;
    client.put("k", "hello", PutOptions::new()).await.unwrap();
    client.get("k", GetOptions::new()).await.unwrap();
    client.stat("absent").await.unwrap_err();
    for sample in [
        "chunkserver_live_bytes 5",
        "chunkserver_grpc_connections 1",
        r#"chunkserver_health{health="ok"} 1"#,
        r#"chunkserver_drive_state{drive="3",state="online"} 1"#,
        r#"chunkserver_requests_total{kind="write"} 1"#,
        r#"chunkserver_grpc_requests_total{code="Ok",method="Write"} 1"#,
        r#"chunkserver_grpc_requests_total{code="NotFound",method="Stat"} 1"#,
        r#"chunkserver_grpc_request_duration_seconds_count{method="Get"} 1"#,
    ] {
        node.metric_reaches(sample).await;
    }
}

#[tokio::test]
async fn alert_rules_use_only_metrics_that_exist() {
    let node = Node::start().await;
    let client = node.client().await;
    client.label_drive(0, "left").await.unwrap();
    client.set_quota("team-*", Some(1000)).await.unwrap();
    let metrics = node.http("GET /metrics", "").await;
    let rules = include_str!("../../../packaging/alerts.yml");
    // The tests of clusters check the rest against a gateway.
    let (rules, _) = rules.split_once("name: chunkserver-cluster").unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: Vec<_> = words.filter(|w| w.starts_with("chunkserver_")).collect();
    assert!(!names.is_empty());
    // Those of replication need a second server, so `integration-tests/moving` checks them.
    for name in names.iter().filter(|name| !name.contains("_replication_")) {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "{name}");
    }
}

#[tokio::test]
async fn page_shows_each_drive_and_changes_nothing() {
    let node = Node::start().await;
    let page = node.http("GET /", "").await;
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let title = format!("<title>chunkserver on {}: ok</title>", host.trim());
    assert!(page.contains(&title), "{page}");
    assert!(page.contains("drive-7"));
    assert_eq!(page.matches("<svg").count(), 8);
    assert!(node.http("POST /", "").await.starts_with("HTTP/1.1 405"));
    assert!(node.http("GET /x", "").await.starts_with("HTTP/1.1 404"));
}

#[tokio::test]
async fn health_watchers_hear_of_shutdown() {
    let node = Node::start().await;
    let mut health = HealthClient::new(node.channel().await);
    let watch = health.watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    let first = watch.message().await.unwrap().unwrap();
    assert_eq!(first.status(), ServingStatus::Serving);

    let stopped = node.stop();
    let last = watch.message().await.unwrap().unwrap();
    assert_eq!(last.status(), ServingStatus::NotServing);
    let end = watch.message().await.unwrap_err();
    assert!(end.message().contains("shutting down"), "{end}");
    eventually("shutdown", stopped).await.unwrap().unwrap();
}
