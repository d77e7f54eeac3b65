//! Requests for edits that the Rust client would not send, and the sources of errors.

use std::error::Error as _;

use chunkserver::device::Paths;
use chunkserver::server::{Role, Server, ServerOptions};
use chunkserver::{Client, ClientOptions, FormatOptions, Store};
use chunkserver_proto::v1 as pb;
use pb::operation::Kind;
use tonic::Code;
use tonic_types::StatusExt;

use crate::harness::Node;

fn batch(kinds: impl IntoIterator<Item = Option<Kind>>) -> pb::BatchRequest {
    let operations = kinds.into_iter().map(|kind| pb::Operation { kind });
    pb::BatchRequest {
        operations: operations.collect(),
    }
}

fn compose(change: impl FnOnce(&mut pb::Compose)) -> Option<Kind> {
    let mut compose = pb::Compose::default();
    compose.target.get_or_insert_default().key = "new".into();
    change(&mut compose);
    Some(Kind::Compose(compose))
}

#[tokio::test]
async fn malformed_and_oversized_batches_are_refused_by_name() {
    let node = Node::start().await;
    let mut stubs = node.stubs().await;
    let zeros = pb::Source {
        zeros: true,
        ..Default::default()
    };
    let both_conditions = |compose: &mut pb::Compose| {
        let target = compose.target.get_or_insert_default();
        target.if_absent = true;
        target.if_version = Some(1);
    };
    for (request, words) in [
        (batch([None]), "no kind"),
        (batch([compose(both_conditions)]), "both set"),
        (
            batch([compose(|compose| compose.sources.push(zeros))]),
            "has a length",
        ),
        (batch(vec![None; 200_000]), "200000 operations"),
        (
            batch([compose(|compose| {
                compose.sources = vec![pb::Source::default(); 200_000]
            })]),
            "200000 sources",
        ),
        (
            batch([compose(|compose| {
                compose.unset_attributes = vec![String::new(); 200_000]
            })]),
            "200000 attributes",
        ),
        (
            batch([Some(Kind::CheckEmpty("x".repeat(5 << 20)))]),
            "the limit is 4194304 bytes",
        ),
    ] {
        let status = stubs.batch(request).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(words),
            "{status}"
        );
    }
    assert_eq!(node.store.status().await.unwrap().chunks, 0);
}

#[tokio::test]
async fn the_failed_operation_is_in_the_error_info() {
    let node = Node::start().await;
    node.seed("a", "data").await;
    let request = batch([compose(|_| {}), Some(Kind::CheckEmpty("a".into()))]);
    let status = node.stubs().await.batch(request).await.unwrap_err();
    let info = status.get_details_error_info().unwrap();
    assert_eq!(
        (&*info.reason, &*info.metadata["operation"]),
        ("CONDITION_FAILED", "1")
    );
}

#[tokio::test]
async fn requests_that_leave_out_what_to_change_change_nothing() {
    let node = Node::start().await;
    node.seed("a", "data").await;
    let mut stubs = node.stubs().await;
    let status = stubs
        .delete_prefix(pb::DeletePrefixRequest::default())
        .await
        .unwrap_err();
    assert!(status.message().contains("set `all`"), "{status}");
    let header = pb::WriteHeader {
        key: "a".into(),
        ..Default::default()
    };
    let part = Some(pb::write_request::Part::Header(header));
    let request = pb::WriteRequest { part };
    let status = stubs
        .write(futures::stream::iter([request]))
        .await
        .unwrap_err();
    assert!(status.message().contains("must set at"), "{status}");
    assert_eq!(node.store.stat("a").await.unwrap().length, 4);
}

#[tokio::test]
async fn errors_keep_the_error_that_caused_them() {
    let directory = tempfile::tempdir().unwrap();
    let node = Node::start().await;
    let io_kind = |error: chunkserver::Error| {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        causes
            .find_map(|cause| cause.downcast_ref::<std::io::Error>())
            .map(std::io::Error::kind)
    };
    let absent = directory.path().join("absent");
    let unread = Server::bind(ServerOptions::new().token_file(Role::Read, &absent)).await;
    assert_eq!(
        io_kind(unread.unwrap_err()),
        Some(std::io::ErrorKind::NotFound)
    );
    let taken = Server::bind(ServerOptions::new().listen(node.address.to_string())).await;
    assert_eq!(
        io_kind(taken.unwrap_err()),
        Some(std::io::ErrorKind::AddrInUse)
    );
    let drives = Paths::new((0..8).map(|drive| absent.join(drive.to_string())));
    let unformatted = Store::format(drives, FormatOptions::new())
        .await
        .unwrap_err();
    assert!(
        unformatted
            .source()
            .unwrap()
            .is::<chunkserver::device::DeviceError>()
    );

    // Bound and not listening, so that no other program can have the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    let refused = Client::connect(&address, ClientOptions::new())
        .await
        .unwrap_err();
    assert_eq!(
        io_kind(refused),
        Some(std::io::ErrorKind::ConnectionRefused)
    );
}
