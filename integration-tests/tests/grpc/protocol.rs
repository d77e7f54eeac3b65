//! Requests that only a raw HTTP/2 client makes get the answers of the gRPC specification.

use bytes::Bytes;
use chunkserver::ErrorKind;
use chunkserver_proto::v1 as pb;
use h2::SendStream;
use h2::client::ResponseFuture;
use http::StatusCode;
use http::response::Parts;
use prost::Message;
use tokio::net::TcpStream;
use tonic::{Code, Status};

use crate::harness::{Node, end, eventually, header, kind, request};

const GRPC: (&str, &str) = ("content-type", "application/grpc");

fn message(flag: u8, message: impl Message) -> Bytes {
    let bytes = message.encode_to_vec();
    [&[flag][..], &(bytes.len() as u32).to_be_bytes(), &bytes]
        .concat()
        .into()
}

async fn start(
    node: &Node,
    method: &str,
    headers: &[(&str, &str)],
) -> (ResponseFuture, SendStream<Bytes>) {
    let socket = TcpStream::connect(node.address).await.unwrap();
    let (sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let post = http::Request::post(format!("{}/chunkserver.v1.Chunks/{method}", node.url));
    let post = headers
        .iter()
        .fold(post, |post, &(name, value)| post.header(name, value));
    let mut sender = sender.ready().await.unwrap();
    sender.send_request(post.body(()).unwrap(), false).unwrap()
}

/// Sends a whole request. Gives the head of the reply, and its status.
async fn exchange(
    node: &Node,
    method: &str,
    headers: &[(&str, &str)],
    body: Bytes,
) -> (Parts, Status) {
    let (reply, mut stream) = start(node, method, headers).await;
    // A refusal may have closed the stream already.
    let _ = stream.send_data(body, true);
    let (head, mut body) = eventually("the reply", reply).await.unwrap().into_parts();
    if let Some(status) = Status::from_header_map(&head.headers) {
        return (head, status);
    }
    while body.data().await.transpose().unwrap().is_some() {}
    let trailers = body.trailers().await.unwrap().unwrap();
    (head, Status::from_header_map(&trailers).unwrap())
}

/// A put of the key "k", whose last message has this compression flag.
fn put(flag: u8) -> Bytes {
    [
        message(0, request(header("k"))),
        message(flag, request(end())),
    ]
    .concat()
    .into()
}

#[tokio::test]
async fn compressed_message_is_unimplemented_or_else_ill_formed() {
    let node = Node::start().await;
    let encoded = |name| vec![GRPC, ("grpc-encoding", name)];
    for (headers, flag, code, words) in [
        (encoded("gzip"), 1, Code::Unimplemented, "identity"),
        (encoded("identity"), 1, Code::Internal, "Compressed-Flag"),
        (vec![GRPC], 1, Code::Internal, "Compressed-Flag"),
        (encoded("gzip"), 2, Code::Internal, "Compressed-Flag"),
    ] {
        let key = || message(flag, pb::StatRequest { key: "k".into() });
        for (method, body) in [("Put", put(flag)), ("Get", key()), ("Stat", key())] {
            let (head, status) = exchange(&node, method, &headers, body).await;
            assert_eq!(status.code(), code, "{method}: {status}");
            assert!(status.message().contains(words), "{method}: {status}");
            assert_eq!(head.headers["grpc-accept-encoding"], "identity");
        }
    }
    assert_eq!(kind(node.store.stat("k").await), ErrorKind::NotFound);
    let (_, status) = exchange(&node, "Put", &encoded("gzip"), put(0)).await;
    assert_eq!(status.code(), Code::Ok, "{status}");
}

#[tokio::test]
async fn other_content_types_get_415() {
    let node = Node::start().await;
    for headers in [&[("content-type", "application/json")][..], &[]] {
        let (head, _) = exchange(&node, "Put", headers, put(0)).await;
        assert_eq!(head.status, StatusCode::UNSUPPORTED_MEDIA_TYPE);
    }
    assert_eq!(kind(node.store.stat("k").await), ErrorKind::NotFound);
    for name in ["application/grpc", "application/grpc+proto"] {
        let (head, status) = exchange(&node, "Put", &[("content-type", name)], put(0)).await;
        assert_eq!((head.status, status.code()), (StatusCode::OK, Code::Ok));
    }
}

#[tokio::test]
async fn call_that_outlasts_its_timeout_is_cancelled() {
    let node = Node::start().await;
    for timeout in ["1S", "50m", "50000u", "50000000n"] {
        let (reply, mut stream) = start(&node, "Put", &[GRPC, ("grpc-timeout", timeout)]).await;
        // The client never closes its side, so the put cannot commit.
        let _ = stream.send_data(put(0), false);
        let error = eventually("the reset", reply).await.unwrap_err();
        assert_eq!(error.reason(), Some(h2::Reason::CANCEL), "{error}");
    }
    node.metric_reaches("chunkserver_grpc_streams 0").await;
    assert_eq!(kind(node.store.stat("k").await), ErrorKind::NotFound);

    for (timeout, code) in [
        ("10M", Code::Ok),
        ("99999999H", Code::Ok),
        ("10", Code::InvalidArgument),
        ("S", Code::InvalidArgument),
    ] {
        let (_, status) = exchange(&node, "Put", &[GRPC, ("grpc-timeout", timeout)], put(0)).await;
        assert_eq!(status.code(), code, "{timeout}: {status}");
    }
}
