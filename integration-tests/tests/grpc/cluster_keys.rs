//! A node keeps a cluster's keys from every caller but a gateway.

use bytes::Bytes;
use chunkserver::{
    Batch, Chunks, Client, ClientOptions, Compose, Condition, DeleteOptions, DriveChange, Error,
    ErrorKind, GetOptions, ListOptions, OnLoss, PutOptions,
};
use futures::future::join_all;

use crate::harness::{MIB, Node, eventually, kind, noise};

const PREFIX: &str = "cluster/0123456789abcdef/";
const MARKER: &str = "cluster/0123456789abcdef/n/log";
const SHARD: &str = "cluster/0123456789abcdef/s/1";
/// Keys of users, in order, on both sides of two clusters.
const OWN_KEYS: [&str; 9] = [
    "a",
    "cluster/0123456789ABCDEF/n/log",
    "cluster/0123456789abcde/n/log",
    "cluster/0123456789abcdef",
    "cluster/0123456789abcdef0",
    "cluster/0123456789abcdef0/n/log",
    "cluster/aaaaaaaaaaaaaaaa/s/1",
    "cluster/notes/1",
    "z",
];

async fn gateway(node: &Node) -> Client {
    let options = ClientOptions::new().as_gateway();
    node.connect(options).await.unwrap()
}

async fn put(client: &Client, key: &str) -> chunkserver::Result<()> {
    client.put(key, "bytes", PutOptions::new()).await.map(drop)
}

/// A node with two keys of each of two clusters.
async fn node_of_clusters() -> Node {
    let node = Node::start().await;
    let gateway = gateway(&node).await;
    for prefix in [PREFIX, "cluster/bbbbbbbbbbbbbbbb/"] {
        for name in ["n/log", "s/1"] {
            put(&gateway, &[prefix, name].concat()).await.unwrap();
        }
    }
    node
}

/// All keys and common prefixes, in pages of one.
async fn listed(chunks: &dyn Chunks, options: ListOptions) -> Vec<String> {
    let mut options = options.limit(1);
    let mut names = Vec::new();
    loop {
        let page = chunks.list(options.clone()).await.unwrap();
        names.extend(page.chunks.iter().map(|chunk| chunk.key.clone()));
        names.extend(page.prefixes.clone());
        assert_eq!(page.truncated, page.next().is_some());
        match page.next() {
            Some(last) => options = options.start_after(last),
            None => return names,
        }
    }
}

#[track_caller]
fn assert_guarded<T: std::fmt::Debug>(outcome: chunkserver::Result<T>) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
    let text = error.to_string();
    assert!(text.contains("belong to a cluster"), "{text}");
    assert!(text.contains("gateway"), "{text}");
    error
}

async fn assert_uploads_are_refused(node: &Node, key: &str, options: PutOptions) {
    for stripes in [false, true] {
        let client = node.connect(ClientOptions::new().stripes(stripes)).await;
        let client: &dyn Chunks = &client.unwrap();
        for data in [Bytes::from("x"), noise(1, 2 * MIB)] {
            assert_guarded(client.put(key, data.clone(), options.clone()).await);
            assert_guarded(client.append(key, 0, data.clone(), options.clone()).await);
            assert_guarded(client.write(key, 0, data, options.clone()).await);
        }
    }
}

#[tokio::test]
async fn every_call_that_names_a_key_of_a_cluster_is_refused() {
    let node = node_of_clusters().await;
    node.seed("own", "bytes").await;
    let before = node.store.list(ListOptions::new()).await.unwrap();
    let client = node.client().await;
    for key in [SHARD, MARKER, &format!("{PREFIX}absent")] {
        assert_guarded(client.get(key, GetOptions::new()).await);
        assert_guarded(client.stat(key).await);
        assert_guarded(client.delete(key, DeleteOptions::new()).await);
        assert_uploads_are_refused(&node, key, PutOptions::new()).await;
        let start = || Batch::new().delete("own", Condition::Always);
        for batch in [
            start().check(key, Condition::IfAbsent),
            start().check_empty(key),
            start().delete(key, Condition::Always),
            start().compose(key, Compose::new()),
            start().compose("copy", Compose::new().source("own").source(key)),
        ] {
            let error = assert_guarded(client.batch(batch.clone()).await);
            assert_eq!(error.operation(), Some(1));
            let options = PutOptions::new().batch(batch);
            assert_guarded(client.put("new", "bytes", options).await);
        }
    }
    assert_eq!(node.store.list(ListOptions::new()).await.unwrap(), before);
}

#[tokio::test]
async fn listings_are_those_of_a_pool_without_the_clusters() {
    let node = node_of_clusters().await;
    let client = node.client().await;
    let plain = Node::start().await;
    for key in OWN_KEYS {
        for prefix in ["", "clu", "cluster/", "cluster/0", PREFIX, SHARD] {
            for delimiter in ["", "/", "5", "s/"] {
                let options = ListOptions::new().prefix(prefix).delimiter(delimiter);
                let expected = listed(&plain.store, options.clone()).await;
                assert_eq!(listed(&client, options).await, expected);
            }
        }
        put(&client, key).await.unwrap();
        plain.seed(key, "bytes").await;
    }
    assert_eq!(listed(&client, ListOptions::new()).await, OWN_KEYS);
    let all = listed(&gateway(&node).await, ListOptions::new()).await;
    assert_eq!(all.len(), OWN_KEYS.len() + 4);
}

#[tokio::test]
async fn deleting_a_prefix_passes_over_the_keys_of_clusters() {
    let node = node_of_clusters().await;
    let client = node.client().await;
    let of_clusters = listed(&node.store, ListOptions::new()).await;
    for (prefix, own) in [(PREFIX, 0), (SHARD, 0), ("cluster/", 7), ("", 9)] {
        for key in OWN_KEYS {
            put(&client, key).await.unwrap();
        }
        assert_eq!(client.delete_prefix(prefix).await.unwrap(), own);
    }
    assert_eq!(listed(&node.store, ListOptions::new()).await, of_clusters);
    assert_eq!(gateway(&node).await.delete_prefix("").await.unwrap(), 4);
}

#[tokio::test]
async fn keys_of_clusters_do_not_count_as_left_to_delete() {
    const COUNT: u64 = 20_000;
    let node = node_of_clusters().await;
    for first in (0..COUNT).step_by(500) {
        let keys = (first..first + 500).map(|number| format!("a{number}"));
        let batch = keys.fold(Batch::new(), |batch, key| {
            batch.compose(key, Compose::new())
        });
        node.store.batch(batch).await.unwrap();
    }
    join_all(OWN_KEYS.map(|key| node.seed(key, ""))).await;
    let step = node.client().await.delete_some("", None).await.unwrap();
    assert!(step.next.is_some());
    assert_eq!(step.deleted + step.remaining, COUNT + OWN_KEYS.len() as u64);
}

#[tokio::test]
async fn keys_are_guarded_only_while_the_node_holds_the_marker() {
    let node = Node::start().await;
    let client = node.client().await;
    let gateway = gateway(&node).await;
    let clusters = async || client.status().await.unwrap().cluster_prefixes;
    put(&client, SHARD).await.unwrap();
    assert_eq!(listed(&client, ListOptions::new()).await, [SHARD]);
    assert!(clusters().await.is_empty());

    put(&gateway, MARKER).await.unwrap();
    assert_guarded(client.stat(SHARD).await);
    assert_eq!(clusters().await, [PREFIX]);
    let bytes = gateway.get(SHARD, GetOptions::new()).await.unwrap();
    assert_eq!(bytes, "bytes");

    gateway.delete(MARKER, DeleteOptions::new()).await.unwrap();
    client.delete(SHARD, DeleteOptions::new()).await.unwrap();
}

#[tokio::test]
async fn only_a_gateway_can_write_a_marker() {
    let node = Node::start().await;
    let client = node.client().await;
    put(&client, SHARD).await.unwrap();
    assert_uploads_are_refused(&node, MARKER, PutOptions::new()).await;
    assert_guarded(client.rename(SHARD.into(), MARKER, Condition::Always).await);
    let marking = PutOptions::new().batch(Batch::new().compose(MARKER, Compose::new()));
    assert_uploads_are_refused(&node, "own", marking).await;
    assert_eq!(kind(client.stat(MARKER).await), ErrorKind::NotFound);
    assert_eq!(listed(&client, ListOptions::new()).await, [SHARD]);
}

#[tokio::test]
async fn lost_shards_are_listed_as_lost_and_the_advice_says_who_replaces_them() {
    let node = node_of_clusters().await;
    let client = node.client().await;
    node.seed(SHARD, noise(1, 4 * MIB)).await;
    for drive in 0..3 {
        let change = DriveChange::Fail(drive);
        client.change_drive(change, OnLoss::Accept).await.unwrap();
        node.rack.drives()[drive as usize].vanish();
    }
    let lost = async || listed(&client, ListOptions::new().lost_only(true)).await;
    eventually("the shard to be lost", async {
        while !lost().await.contains(&SHARD.into()) {
            let _ = node.store.get(SHARD, GetOptions::new()).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    })
    .await;
    let action = &client.status().await.unwrap().advice[0].action;
    assert!(action.contains(PREFIX), "{action}");
    assert!(action.contains("gateways"), "{action}");
}
