//! A cluster that gets another host, and another layout.

use chunkserver::{Client, ErrorKind, GetOptions, PutOptions};
use integration_tests::trial::{Trial, until};

use crate::ledger::{noise, put, verify};

const CHUNK_BYTES: usize = 2 << 20;

/// Puts chunks from the number `count` on, until one finds no room. Returns its number.
async fn fill(gateway: &Client, mut count: u64) -> u64 {
    loop {
        let key = count.to_string();
        let put = gateway.put(&key, noise(count, CHUNK_BYTES), PutOptions::new());
        match put.await {
            Ok(_) => count += 1,
            Err(error) if error.kind() == ErrorKind::PoolFull => return count,
            Err(error) => panic!("{error}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_empty_host_beside_three_full_ones_is_filled() {
    let trial = Trial::start("data=2 parity=1 nodes=4 gateways=1 zone_mib=1", "");
    let cluster = trial.cluster().await;
    let gateway = trial.client("gateway-1").await;
    trial.ok("chunkserver cluster drain 4 --wait");
    let old_count = fill(&gateway, 0).await;
    let add = format!("chunkserver cluster add {}", trial.address("node-4"));
    trial.ok(&format!("{add} --domain node-4"));

    let mut count = old_count;
    until("the cluster is 95% full", async || {
        count = fill(&gateway, count).await;
        let status = cluster.status().await.unwrap();
        count > old_count && status.live_bytes * 100 >= status.capacity_bytes * 95
    })
    .await;
    trial.control("kill KILL node-1");
    for number in 0..count {
        let found = gateway.get(&number.to_string(), GetOptions::new()).await;
        assert!(found.unwrap() == noise(number, CHUNK_BYTES), "{number}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_new_layout_reaches_every_blob() {
    let trial = Trial::start("data=2 parity=1 nodes=5 gateways=1", "");
    let gateway = trial.client("gateway-1").await;
    put(&gateway, 0..12).await;
    let before = gateway.list(Default::default()).await.unwrap();
    let layout = "chunkserver cluster layout --wait --parity 2 --data";
    trial.refused(&format!("{layout} 4"), "needs 6 hosts");
    trial.ok(&format!("{layout} 3"));
    let status = trial.ok("chunkserver cluster status");
    assert!(status.contains("host failures tolerated: 2"), "{status}");
    trial.control("kill KILL node-1 node-2");
    verify(&gateway, 0..12).await;
    assert_eq!(gateway.list(Default::default()).await.unwrap(), before);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn blobs_that_cannot_be_rewritten_hold_up_no_others() {
    let trial = Trial::start("data=2 parity=1 nodes=4 gateways=1", "");
    put(&trial.client("gateway-1").await, [1, 3]).await;
    trial.sql(
        "insert into blobs (id, length, data_shards, parity_shards, used_bytes, rewrite_due)
         select gen_random_uuid(), 200000, 1, 1, 200000, 'infinity' from generate_series(1, 2000)",
    );
    trial.ok("chunkserver cluster layout --data 3 --parity 1");
    until("both have been rewritten", async || {
        trial.sql("select count(*) from blobs where data_shards = 3") == "2"
    })
    .await;
}
