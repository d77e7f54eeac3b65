//! Nodes that die, leave, move and lose shards.

use std::fs::File;
use std::os::unix::fs::FileExt;

use chunkserver::cluster::NodeState;
use chunkserver::{
    Chunks, Cluster, DeleteOptions, ErrorKind, GetOptions, Health, ListOptions, PutOptions,
};
use integration_tests::trial::{Trial, until};
use rustix::fs::{SeekFrom, seek};

use crate::ledger::{HASTY, Load, content, noise, put, verify};

async fn until_away(cluster: &Cluster, count: usize) {
    until("the nodes are missed", async || {
        let nodes = cluster.status().await.unwrap().nodes;
        nodes
            .iter()
            .filter(|node| node.state == NodeState::Away)
            .count()
            == count
    })
    .await;
}

async fn until_repaired(cluster: &Cluster) {
    until("all is repaired", async || {
        let status = cluster.status().await.unwrap();
        status.failures_tolerated == status.parity_shards && status.repairs == 0
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn two_nodes_may_die_under_load_and_after_the_repair_two_more() {
    let trial = Trial::start("data=4 parity=2 nodes=8 gateways=2", HASTY);
    let (cluster, gateways) = (
        trial.cluster().await,
        [
            trial.client("gateway-1").await,
            trial.client("gateway-2").await,
        ],
    );
    let mut load = Load::start(&gateways);
    load.advance(100).await;
    trial.control("kill KILL node-2 node-7");
    until_away(&cluster, 2).await;
    load.advance(50).await;
    until_repaired(&cluster).await;
    trial.control("kill KILL node-1 node-4");
    until_away(&cluster, 4).await;
    load.advance(50).await;
    let status = cluster.status().await.unwrap();
    assert_eq!(
        (status.health, status.failures_tolerated, status.lost_chunks),
        (Health::Degraded, 0, 0)
    );
    verify(&gateways[0], load.stop().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_upload_outlives_nodes_that_die_or_hang_under_it_and_gets_all_its_parity() {
    for signal in ["KILL", "STOP"] {
        let trial = Trial::start("data=2 parity=1 nodes=4 gateways=0", "");
        let (cluster, data) = (trial.cluster().await, noise(1, 20 << 20));
        let mut upload = cluster.put_stream("a", PutOptions::new()).await.unwrap();
        upload.write(data.slice(..1 << 20)).await.unwrap();
        until("the intent is recorded", async || {
            trial.sql("select count(*) from intents") == "1"
        })
        .await;
        let (first, second) = (
            trial.sql("select nodes[1] from intents"),
            trial.sql("select nodes[2] from intents"),
        );
        trial.control(&format!("kill {signal} node-{first}"));
        upload.write(data.slice(1 << 20..)).await.unwrap();
        upload.finish().await.unwrap();
        trial.control(&format!("kill {signal} node-{second}"));
        assert!(cluster.get("a", GetOptions::new()).await.unwrap() == data);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_drain_goes_on_when_its_gateway_dies() {
    let trial = Trial::start(
        "data=2 parity=1 nodes=4 gateways=2",
        &format!("{HASTY} --repair-rate 2MB"),
    );
    let cluster = trial.cluster().await;
    put(&cluster, 0..40).await;
    trial.control("kill KILL gateway-2");
    trial.ok("chunkserver cluster drain node-1");
    trial.refused("chunkserver cluster drain 2", "add a node first");
    until("a shard is on its way", async || {
        trial.sql("select count(*) from intents") != "0"
    })
    .await;
    trial.control("kill KILL gateway-1");
    assert!(cluster.status().await.unwrap().nodes[0].holds_shards);
    trial.control("up gateway-2");
    trial.ok("chunkserver cluster drain 1 --wait");
    until("the node has left", async || {
        cluster.status().await.unwrap().nodes.len() == 3
    })
    .await;
    assert!(trial.shards([1]).await.is_empty());

    // The node comes back empty, to replace one that fails.
    trial.control("kill KILL node-3");
    verify(&cluster, 0..40).await;
    trial.refused("chunkserver cluster fail 3 --wait", "cluster add");
    trial.ok(&format!(
        "chunkserver cluster add {}; chunkserver cluster fail 3 --wait",
        trial.address("node-1")
    ));
    trial.control("kill KILL node-2");
    verify(&cluster, 0..40).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_node_that_chunks_need_is_failed_only_if_their_loss_is_accepted() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
    let cluster = trial.cluster().await;
    put(&cluster, [1]).await;
    let state_of_2 = async || cluster.status().await.unwrap().nodes[1].state;
    let refused = || trial.refused("chunkserver cluster fail 2", "1 of them: \"1\"");

    trial.sql("update shards set is_lost = true where node = 3");
    refused();
    trial.sql("update shards set is_lost = false");
    trial.control("kill KILL node-1");
    refused();
    trial.ok("chunkserver cluster fail 1");
    let refusal = cluster.fail_node(2).await.unwrap_err();
    assert!(refusal.needs_accept_loss(), "{refusal}");
    assert_eq!(state_of_2().await, NodeState::Online);
    verify(&cluster, [1]).await;

    trial.ok("chunkserver cluster fail 2 --accept-loss");
    until("it has failed", async || {
        state_of_2().await == NodeState::Failed
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_least_protected_blobs_are_repaired_first() {
    let trial = Trial::start("data=3 parity=2 nodes=7 gateways=1", "--repair-rate 1MB");
    let cluster = trial.cluster().await;
    put(&cluster, (0..100).map(|number| 4 * number + 1)).await;
    trial.control("kill KILL gateway-1 node-1 node-2");
    trial.ok("chunkserver cluster fail 1; chunkserver cluster fail 2");
    let short_by = |count| {
        let sql = format!(
            "select count(*) from (select from shards where node < 3 group by blob having count(*) = {count}) short"
        );
        trial.sql(&sql).parse::<usize>().unwrap()
    };
    let before = short_by(1);
    trial.control("up gateway-1");
    until("the worst are repaired", async || short_by(2) == 0).await;
    assert!(short_by(1) > before / 2, "{before}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nodes_that_swap_addresses_are_not_taken_for_each_other() {
    let trial = Trial::start("data=3 parity=2 nodes=5 gateways=1", "");
    let (cluster, gateway, [one, two]) = (
        trial.cluster().await,
        trial.client("gateway-1").await,
        ["node-1", "node-2"].map(|name| trial.address(name)),
    );
    put(&gateway, 0..8).await;
    let before = trial.shards(1..=2).await.len();
    // The gateway has no chance to notice before its next write.
    trial.control("kill STOP gateway-1");
    trial.control("kill KILL node-1 node-2");
    trial.redefine("node-1", |command| command.replace(&one, &two));
    trial.redefine("node-2", |command| command.replace(&two, &one));
    trial.control("up node-1 node-2");
    trial.control("kill CONT gateway-1");
    until("a write succeeds", async || {
        gateway
            .put("9", content(9), PutOptions::new())
            .await
            .is_ok()
    })
    .await;
    verify(&gateway, (0..8).chain([9])).await;
    assert_eq!(trial.shards(1..=2).await.len(), before);
    assert!(
        trial
            .ok("chunkserver cluster status")
            .contains("serves another pool")
    );

    assert_eq!(cluster.add_node(&one, None).await.unwrap(), 2);
    assert_eq!(cluster.add_node(&two, None).await.unwrap(), 1);
    trial.refused(
        &format!("chunkserver cluster add {one} --domain other"),
        "its domain cannot change",
    );
    trial.refused("chunkserver cluster add $CHUNKSERVER_URL", "is a gateway");
    trial.control("kill KILL node-3 node-4");
    verify(&cluster, (0..8).chain([9])).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn shards_that_are_absent_or_wrong_are_repaired_and_spares_are_deleted() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
    let (cluster, node) = (trial.cluster().await, trial.client("node-1").await);
    let numbers = || (0..20).map(|number| 4 * number + 1);
    put(&cluster, numbers()).await;
    let keys = trial.shards([1]).await;
    for key in &keys[..5] {
        node.delete(key, DeleteOptions::new()).await.unwrap();
    }
    let spare = format!("{}-ffffff", keys[0].split_once('-').unwrap().0);
    node.put(&spare, "stray", PutOptions::new()).await.unwrap();
    node.put("not the cluster's", "kept", PutOptions::new())
        .await
        .unwrap();
    // It stays while its blob lacks a shard.
    until("the spare has gone", async || {
        trial.ok("chunkserver cluster scrub --wait");
        node.stat(&spare).await.is_err()
    })
    .await;
    assert_eq!(trial.shards([1]).await.len(), 20);
    node.stat("not the cluster's").await.unwrap();

    // Each shard gets another's bytes, which only the gateway's own check can tell.
    let keys = trial.shards([1]).await;
    for pair in keys.windows(2) {
        node.compose(&pair[0], chunkserver::Compose::new().source(&pair[1]))
            .await
            .unwrap();
    }
    verify(&cluster, numbers()).await;
    until("a read has led to a repair", async || {
        trial
            .shards([1])
            .await
            .iter()
            .any(|key| !keys.contains(key))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn chunks_with_too_few_shards_are_listed_until_a_host_returns() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
    let cluster = trial.cluster().await;
    put(&cluster, [3]).await;
    trial.control("kill KILL node-1 node-2");
    until("the loss is known", async || {
        cluster.status().await.unwrap().health == Health::DataLoss
    })
    .await;
    assert_eq!(trial.ok("chunkserver ls --lost"), "3");
    assert_eq!(
        cluster
            .get("3", GetOptions::new())
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Unavailable
    );
    trial.control("up node-1 node-2");
    until("all is well", async || {
        cluster.status().await.unwrap().health == Health::Ok
    })
    .await;
    assert!(
        cluster
            .list(ListOptions::new().lost_only(true))
            .await
            .unwrap()
            .chunks
            .is_empty()
    );
    verify(&cluster, [3]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn two_hosts_mirror_and_a_refused_write_leaves_the_old_version() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=1", "");
    let (cluster, gateway) = (trial.cluster().await, trial.client("gateway-1").await);
    put(&gateway, 0..4).await;
    let mut upload = gateway
        .put_stream("3", PutOptions::new().length_hint(15 << 30))
        .await
        .unwrap();
    let error = upload
        .write(content(7))
        .await
        .and(upload.finish().await)
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::PoolFull && error.to_string().contains("add a node"),
        "{error}"
    );
    for node in ["node-1", "node-2"] {
        trial.control(&format!("kill KILL {node}"));
        until("the cluster is read-only", async || {
            cluster.status().await.unwrap().health == Health::ReadOnly
        })
        .await;
        let error = cluster
            .put("3", content(7), PutOptions::new())
            .await
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("needs 2 hosts"),
            "{error}"
        );
        verify(&gateway, 0..4).await;
        trial.control(&format!("up {node}"));
        until_away(&cluster, 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn one_of_two_lost_shards_is_mended_when_only_its_domain_has_a_node() {
    let trial = Trial::start("data=3 parity=2 nodes=6 gateways=1", HASTY);
    let cluster = trial.cluster().await;
    cluster.drain_node(6).await.unwrap();
    put(&cluster, (0..12).map(|number| 4 * number + 1)).await;
    trial.control("kill KILL node-1 node-2");
    until("both are overdue", async || {
        trial.sql("select count(*) from nodes where is_overdue") == "2"
    })
    .await;
    cluster
        .add_node(&trial.address("node-6"), Some("node-2"))
        .await
        .unwrap();
    until("the second has been replaced", async || {
        cluster.status().await.unwrap().failures_tolerated == 1
    })
    .await;
    assert_eq!(
        trial.sql("select count(*) from shards where node = 6"),
        "12"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_shard_that_its_node_lists_as_lost_is_repaired() {
    const BLOCK: [u8; 4096] = [0xa5; 4096];
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=1", HASTY);
    let (cluster, data) = (trial.cluster().await, BLOCK.repeat(30));
    cluster
        .put("a", data.clone().into(), PutOptions::new())
        .await
        .unwrap();
    let before = trial.shards([1]).await;
    // After a crash, the node would take the damage for a write that was cut off.
    trial.control("stop");
    for drive in 0..4 {
        let file = File::options()
            .read(true)
            .write(true)
            .open(trial.path(&format!("node-1/drive{drive}")))
            .unwrap();
        let (mut offset, mut block) = (0, [0; 4096]);
        while let Ok(start) = seek(&file, SeekFrom::Data(offset)) {
            file.read_exact_at(&mut block, start).unwrap();
            if block == BLOCK {
                file.write_all_at(b"rot", start).unwrap();
            }
            offset = start + 4096;
        }
    }
    trial.control("up");
    trial.refused(
        &format!(
            "chunkserver scrub --wait --server {}",
            trial.address("node-1")
        ),
        "beyond repair",
    );
    until(
        "a new shard has replaced it",
        async || matches!(&trial.shards([1]).await[..], [only] if *only != before[0]),
    )
    .await;
    trial.control("kill KILL node-2");
    assert!(
        trial
            .cluster()
            .await
            .get("a", GetOptions::new())
            .await
            .unwrap()
            == data
    );
}
