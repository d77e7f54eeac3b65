//! While a cluster is upgraded, gateways and nodes of 0.2.0 meet those of this release.

use chunkserver::{Client, ClientOptions, ErrorKind, Health, ListOptions};
use chunkserver_proto::v1 as pb;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Request, Response};

use crate::harness::{Node, call};

/// Answers with only the fields that 0.2.0 knows.
struct OldNode;

#[tonic::async_trait]
impl pb::chunks_server::Chunks for OldNode {
    async fn info(&self, _: Request<pb::InfoRequest>) -> tonic::Result<Response<pb::InfoResponse>> {
        Ok(Response::new(pb::InfoResponse {
            pool_id: "ab".repeat(16),
            ..Default::default()
        }))
    }

    async fn list(&self, _: Request<pb::ListRequest>) -> tonic::Result<Response<pb::ListResponse>> {
        let chunk = pb::Chunk {
            key: "logs/1".into(),
            ..Default::default()
        };
        Ok(Response::new(pb::ListResponse {
            chunks: vec![chunk],
            truncated: true,
            ..Default::default()
        }))
    }
}

#[tonic::async_trait]
impl pb::admin_server::Admin for OldNode {
    async fn status(
        &self,
        _: Request<pb::StatusRequest>,
    ) -> tonic::Result<Response<pb::StatusResponse>> {
        Ok(Response::new(pb::StatusResponse {
            pool_id: "ab".repeat(16),
            health: pb::Health::Ok.into(),
            capacity_bytes: 7,
            ..Default::default()
        }))
    }
}

async fn client_of_an_old_node() -> Client {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let server = tonic::transport::Server::builder()
        .add_service(pb::chunks_server::ChunksServer::new(OldNode))
        .add_service(pb::admin_server::AdminServer::new(OldNode));
    tokio::spawn(server.serve_with_incoming(incoming));
    Client::connect(&url, ClientOptions::new()).await.unwrap()
}

#[tokio::test]
async fn status_of_an_old_node_has_what_a_gateway_needs_and_says_what_it_lacks() {
    let status = client_of_an_old_node().await.status().await.unwrap();
    assert_eq!((status.health, status.capacity_bytes), (Health::Ok, 7));
    assert_eq!(status.advice.len(), 1);
    assert!(status.advice[0].problem.contains("lacks its advice"));
}

#[tokio::test]
async fn an_old_node_is_listed_page_by_page_but_not_with_a_delimiter() {
    let client = client_of_an_old_node().await;
    let page = client.list(ListOptions::new()).await.unwrap();
    assert_eq!(page.next(), Some("logs/1"));

    let delimited = ListOptions::new().delimiter("/");
    let error = client.list(delimited).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("upgrade the server"), "{error}");
}

/// An old gateway calls `Status` only if `Report` is `UNIMPLEMENTED`, and pages by `truncated`.
#[tokio::test]
async fn an_old_gateway_is_sent_on_to_status_and_told_of_further_pages() {
    let node = Node::start().await;
    let path = "/chunkserver.v1.Admin/Report";
    let refusal = call(node.channel().await, path, None, ()).await;
    assert_eq!(refusal.unwrap_err().code(), Code::Unimplemented);

    node.seed("a", "").await;
    node.seed("b", "").await;
    let request = pb::ListRequest {
        limit: 1,
        ..Default::default()
    };
    let page = node.stubs().await.list(request).await.unwrap().into_inner();
    assert!(page.truncated);
    assert_eq!((&*page.chunks[0].key, &*page.next), ("a", "a"));
}
