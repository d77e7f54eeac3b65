//! Connections, streams, idle time and shutdown are bounded.

use std::time::Duration;

use bytes::Bytes;
use chunkserver::server::ServerOptions;
use chunkserver::{ClientOptions, ErrorKind, GetOptions, PutOptions};
use futures::TryStreamExt;
use tokio::net::TcpStream;

use crate::harness::{MIB, Node, eventually, kind, noise};

#[tokio::test]
async fn streams_past_the_limit_are_refused_until_one_ends() {
    let node = Node::with(ServerOptions::new().streams_max(2)).await;
    let (client, other) = (node.client().await, node.client().await);
    let first = client.put_stream("a", PutOptions::new()).await.unwrap();
    let _second = client.put_stream("b", PutOptions::new()).await.unwrap();
    node.metric_reaches("chunkserver_grpc_streams 2").await;
    let error = other.info().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("limit of 2 streams"), "{error}");
    first.finish().await.unwrap();
    other.info().await.unwrap();
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_until_one_ends() {
    let node = Node::with(ServerOptions::new().connections_max(1)).await;
    let first = node.client().await;
    let second = node.connect(ClientOptions::new()).await;
    assert_eq!(kind(second), ErrorKind::Unavailable);
    first.info().await.unwrap();
    drop(first);
    node.metric_reaches("chunkserver_grpc_connections 0").await;
    node.client().await;
}

#[tokio::test]
async fn idle_streams_and_connections_are_ended() {
    let node = Node::with(ServerOptions::new().idle_timeout(Duration::from_secs(1))).await;
    node.seed("large", noise(1, 8 * MIB)).await;
    let client = node.client().await;
    let mut upload = client.put_stream("k", PutOptions::new()).await.unwrap();
    upload.write(Bytes::from("some")).await.unwrap();
    let download = client.get_stream("large", GetOptions::new()).await.unwrap();

    let streams_end = async {
        for method in ["Put", "Get"] {
            let labels = format!(r#"code="Aborted",method="{method}""#);
            let sample = format!("chunkserver_grpc_requests_total{{{labels}}} 1");
            node.metric_reaches(&sample).await;
        }
        assert_eq!(kind(upload.finish().await), ErrorKind::Aborted);
        let rest = download.try_for_each(async |_| Ok(())).await;
        assert_eq!(kind(rest), ErrorKind::Aborted);
    };
    tokio::select! {
        () = streams_end => {}
        () = async { while client.info().await.is_ok() {} } => panic!("a busy connection broke"),
    }

    node.metric_reaches("chunkserver_grpc_connections 0").await;
    assert_eq!(kind(client.stat("k").await), ErrorKind::NotFound);
}

#[tokio::test]
async fn paused_reader_keeps_its_version() {
    let node = Node::start().await;
    let (client, data) = (node.client().await, noise(2, 8 * MIB));
    node.seed("k", data.clone()).await;
    let download = client.get_stream("k", GetOptions::new()).await.unwrap();
    tokio::time::sleep(Duration::from_millis(1500)).await;
    client.put("k", "new", PutOptions::new()).await.unwrap();
    let pieces: Vec<Bytes> = download.try_collect().await.unwrap();
    assert!(pieces.concat() == data);
}

#[tokio::test]
async fn shutdown_lets_a_write_in_progress_finish() {
    let node = Node::with(ServerOptions::new().shutdown_timeout(Duration::MAX)).await;
    let (client, store, address) = (node.client().await, node.store.clone(), node.address);
    let mut upload = client.put_stream("k", PutOptions::new()).await.unwrap();
    node.metric_reaches("chunkserver_grpc_streams 1").await;

    let stopped = node.stop();
    eventually("the listener to close", async {
        while TcpStream::connect(address).await.is_ok() {}
    })
    .await;
    upload.write(Bytes::from("late")).await.unwrap();
    upload.finish().await.unwrap();
    eventually("shutdown", stopped).await.unwrap().unwrap();
    assert_eq!(store.get("k", GetOptions::new()).await.unwrap(), "late");
}

#[tokio::test]
async fn shutdown_does_not_wait_for_stalled_clients() {
    let options = ServerOptions::new().shutdown_timeout(Duration::from_millis(200));
    let node = Node::with(options.idle_timeout(Duration::MAX)).await;
    node.seed("large", noise(3, 8 * MIB)).await;
    let (client, store) = (node.client().await, node.store.clone());
    let upload = client.put_stream("k", PutOptions::new()).await.unwrap();
    let _download = client.get_stream("large", GetOptions::new()).await.unwrap();
    let _silent = TcpStream::connect(node.address).await.unwrap();
    node.metric_reaches("chunkserver_grpc_streams 2").await;

    eventually("shutdown", node.stop()).await.unwrap().unwrap();
    assert_eq!(kind(upload.finish().await), ErrorKind::Unavailable);
    assert_eq!(kind(store.stat("k").await), ErrorKind::NotFound);
    eventually("the store to close", store.close())
        .await
        .unwrap();
}
