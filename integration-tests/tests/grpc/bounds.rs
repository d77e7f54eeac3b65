//! Connections, streams, idle time and shutdown are bounded.

use std::time::Duration;

use bytes::Bytes;
use chunkserver::server::ServerOptions;
use chunkserver::{ClientOptions, ErrorKind, GetOptions, PutOptions};
use chunkserver_proto::v1 as pb;
use futures::TryStreamExt;
use pb::put_request::Part;
use prost::Message;
use tokio::net::TcpStream;

use crate::harness::{MIB, Node, eventually, header, kind, noise, request};

#[tokio::test]
async fn streams_past_the_limit_are_refused_until_one_ends() {
    let node = Node::with(ServerOptions::new().streams_max(2)).await;
    let client = node.client().await;
    let other = node.client().await;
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
    let node = Node::with(ServerOptions::new().idle_timeout(Duration::from_secs(3))).await;
    node.seed("large", noise(1, 8 * MIB)).await;
    let client = node.client().await;
    let mut upload = client.put_stream("k", PutOptions::new()).await.unwrap();
    upload.write(Bytes::from("some")).await.unwrap();
    let download = client.get_stream("large", GetOptions::new()).await.unwrap();

    let streams_end = async {
        for method in ["Write", "Get"] {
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

fn on_the_wire(part: Part) -> Bytes {
    let message = request(part).encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message]
        .concat()
        .into()
}

#[tokio::test]
async fn writers_that_stall_within_a_stripe_give_way() {
    let node = Node::start().await;
    let socket = TcpStream::connect(node.address).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let shard = pb::Shard {
        data: noise(1, MIB),
        crc32c: 0,
    };
    let stripe = on_the_wire(Part::Stripe(pb::Stripe {
        data_length: 1,
        shards: vec![shard; 8],
    }));

    // One more than the memory for stripes holds.
    let mut stalled = Vec::new();
    for _ in 0..8 {
        let put = http::Request::post(format!("{}/chunkserver.v1.Chunks/Put", node.url));
        let put = put.header("content-type", "application/grpc");
        sender = sender.ready().await.unwrap();
        let (reply, mut body) = sender.send_request(put.body(()).unwrap(), false).unwrap();
        body.send_data(on_the_wire(header("stalled")), false)
            .unwrap();
        body.send_data(stripe.slice(..1000), false).unwrap();
        stalled.push((reply, body));
    }
    let replies = futures::future::select_all(stalled.iter_mut().map(|(reply, _)| reply));
    let first = eventually("a stalled writer to be ended", replies)
        .await
        .0
        .unwrap();
    let status = tonic::Status::from_header_map(first.headers()).unwrap();
    assert_eq!(status.code(), tonic::Code::Aborted, "{status}");

    let client = node
        .connect(ClientOptions::new().stripes(true))
        .await
        .unwrap();
    let put = client.put("k", noise(2, 6 * MIB), PutOptions::new());
    eventually("the other writer", put).await.unwrap();
    assert_eq!(kind(client.stat("stalled").await), ErrorKind::NotFound);
}

#[tokio::test]
async fn paused_reader_keeps_its_version() {
    let node = Node::start().await;
    let client = node.client().await;
    let data = noise(2, 8 * MIB);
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
    let client = node.client().await;
    let store = node.store.clone();
    let address = node.address;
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
    let client = node.client().await;
    let store = node.store.clone();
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
