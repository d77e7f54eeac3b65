//! Tokens, roles, and the addresses that need them.

use chunkserver::server::{Role, Server, ServerOptions};
use chunkserver::{ClientOptions, ErrorKind, PutOptions};
use prost::Message;
use prost_types::FileDescriptorSet;
use tempfile::TempDir;
use tonic::Code;

use crate::harness::{Node, call, kind, write_private};

const ROLES: [Role; 4] = [Role::Monitor, Role::Read, Role::Write, Role::Admin];

/// A file for each role, named after it, with the token `ROLE-secret`.
fn tokens() -> (TempDir, ServerOptions) {
    let directory = TempDir::new().unwrap();
    let options = ROLES.iter().fold(ServerOptions::new(), |options, role| {
        let path = directory.path().join(role.to_string());
        write_private(&path, format!("{role}-secret\n"));
        options.token_file(*role, path)
    });
    (directory, options)
}

/// From the descriptors, so that a new method cannot be missed.
fn all_methods() -> Vec<String> {
    let sets = [
        chunkserver_proto::v1::FILE_DESCRIPTOR_SET,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let mut paths = Vec::new();
    for file in (sets.iter()).flat_map(|set| FileDescriptorSet::decode(*set).unwrap().file) {
        for service in &file.service {
            let prefix = format!("/{}.{}/", file.package(), service.name());
            paths.extend(service.method.iter().map(|m| prefix.clone() + m.name()));
        }
    }
    assert!(paths.len() >= 22);
    paths
}

/// A method that is not named here must need the admin role.
fn role_needed(path: &str) -> Role {
    match path.rsplit_once('/').unwrap().1 {
        _ if path.starts_with("/grpc.") => Role::Monitor,
        "Info" | "Status" | "ZoneMap" | "Clock" => Role::Monitor,
        "Get" | "Stat" | "List" => Role::Read,
        "Put" | "Append" | "Write" | "Batch" | "Delete" | "DeletePrefix" => Role::Write,
        "Flush" | "FlushWrites" => Role::Write,
        _ => Role::Admin,
    }
}

#[tokio::test]
async fn every_method_refuses_a_missing_or_wrong_token_and_a_low_role() {
    let (_directory, options) = tokens();
    let node = Node::with(options).await;
    let channel = node.channel().await;
    let code = async |path: &str, authorization: Option<&str>| {
        let outcome = call(channel.clone(), path, authorization, ()).await;
        outcome.map_or_else(|status| status.code(), |()| Code::Ok)
    };
    let wrong = [
        "Bearer ",
        "Bearer admin-secre",
        "Bearer admin-secrets",
        "admin-secret",
    ];
    let refusals = [
        Code::Unauthenticated,
        Code::PermissionDenied,
        Code::Unimplemented,
    ];
    for path in all_methods() {
        for authorization in wrong.map(Some).into_iter().chain([None]) {
            assert_eq!(
                code(&path, authorization).await,
                Code::Unauthenticated,
                "{path}"
            );
        }
        for role in ROLES {
            let code = code(&path, Some(&format!("bearer {role}-secret"))).await;
            if role < role_needed(&path) {
                assert_eq!(code, Code::PermissionDenied, "{path} as {role}");
            } else {
                assert!(!refusals.contains(&code), "{path} as {role}: {code:?}");
            }
        }
    }
    let unknown = code("/chunkserver.v1.Admin/Other", Some("Bearer admin-secret")).await;
    assert_eq!(unknown, Code::Unimplemented);
}

#[tokio::test]
async fn metrics_and_page_need_a_token_too() {
    let (_directory, options) = tokens();
    let node = Node::with(options).await;
    for request in ["GET /", "GET /metrics"] {
        for (headers, status) in [
            ("", "401"),
            ("authorization: Bearer other\r\n", "401"),
            ("authorization: Bearer monitor-secret\r\n", "200"),
            ("authorization: Bearer read-secret\r\n", "200"),
            // me:read-secret
            ("authorization: Basic bWU6cmVhZC1zZWNyZXQ=\r\n", "200"),
        ] {
            assert_eq!(&node.http(request, headers).await[9..12], status);
        }
    }
}

#[tokio::test]
async fn token_file_may_be_saved_by_any_editor() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tokens");
    write_private(
        &path,
        "\u{feff}first\r\n\r\n#comment\r\n  second \t\r\nlast",
    );
    let node = Node::with(ServerOptions::new().token_file(Role::Read, &path)).await;
    for token in ["first", "second", "last\n"] {
        node.connect(ClientOptions::new().token(token))
            .await
            .unwrap();
    }
    node.connect(ClientOptions::new().token_file(&path))
        .await
        .unwrap();
    let comment = node.connect(ClientOptions::new().token("#comment")).await;
    assert_eq!(kind(comment), ErrorKind::Unauthenticated);
}

#[tokio::test]
async fn reload_changes_tokens_on_open_connections_unless_a_file_is_bad() {
    let (directory, options) = tokens();
    let node = Node::with(options).await;
    let connect = async |token| node.connect(ClientOptions::new().token(token)).await;
    let writer = connect("write-secret").await.unwrap();

    write_private(directory.path().join("write"), "");
    write_private(directory.path().join("admin"), "new-secret\nbad secret\n");
    let error = node.reloader.reload().unwrap_err().to_string();
    assert!(
        error.contains("admin: line 2") && !error.contains("secret"),
        "{error}"
    );
    writer.put("k", "v", PutOptions::new()).await.unwrap();
    assert_eq!(
        kind(connect("new-secret").await),
        ErrorKind::Unauthenticated
    );

    write_private(directory.path().join("admin"), "new-secret\n");
    node.reloader.reload().unwrap();
    assert_eq!(kind(writer.stat("k").await), ErrorKind::Unauthenticated);
    connect("new-secret")
        .await
        .unwrap()
        .checkpoint()
        .await
        .unwrap();
}

#[tokio::test]
async fn debug_output_holds_no_token() {
    let (_directory, options) = tokens();
    let node = Node::with(options.clone()).await;
    let server = Server::bind(options.listen("127.0.0.1:0")).await.unwrap();
    let options = ClientOptions::new().token("read-secret");
    let client = node.connect(options.clone()).await.unwrap();
    let refused = node.connect(ClientOptions::new().token("no-secret")).await;
    let malformed = node.connect(ClientOptions::new().token("a secret")).await;
    let text = format!("{server:?} {options:?} {client:?} {refused:?} {malformed:?}");
    assert!(!text.contains("secret"), "{text}");
}

#[tokio::test]
async fn neither_listener_leaves_loopback_unprotected() {
    let options = || ServerOptions::new().listen("127.0.0.1:0");
    for options in [
        options().listen("0.0.0.0:0"),
        options().metrics_listen("0.0.0.0:0"),
    ] {
        let error = Server::bind(options).await.unwrap_err();
        assert!(error.to_string().contains("--insecure"), "{error}");
    }
}
