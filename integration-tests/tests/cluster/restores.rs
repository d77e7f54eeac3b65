//! Catalogs that are dropped, set back, copied and moved.

use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use chunkserver::{Chunks, Client, Condition, DeleteOptions, ErrorKind, PutOptions};
use integration_tests::trial::{Trial, until};
use tokio::time::{Instant, sleep};

use crate::ledger::{HASTY, content, put, until_logged, verify};

const DUMP: &str = "pg_dump -Fc -f catalog.dump $CHUNKSERVER_CATALOG";
const LOAD_DUMP: &str =
    "pg_restore --clean --if-exists --single-transaction -d $CHUNKSERVER_CATALOG catalog.dump";
/// Several times the garbage grace.
const LONG: Duration = Duration::from_secs(10);

fn stored(trial: &Trial, command: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/stored.py");
    trial.ok(&format!("python3 {script} {command}"))
}

fn addresses(trial: &Trial, nodes: RangeInclusive<u16>) -> String {
    let addresses = nodes.map(|node| trial.address(&format!("node-{node}")));
    Vec::from_iter(addresses).join(" ")
}

/// Drops the database, and fills a new one from some nodes.
fn restore(trial: &Trial, nodes: RangeInclusive<u16>) -> String {
    trial.ok(&format!(
        "psql -Xq $superuser_url -c 'drop database chunkserver with (force)' \
           -c 'create database chunkserver owner chunkserver'
         chunkserver cluster restore {}",
        addresses(trial, nodes)
    ))
}

/// Starts `catalog-2` on a base backup of `catalog-1`.
fn copy_catalog(trial: &Trial, backup_flags: &str) {
    trial.ok(&format!(
        "pg_basebackup -d $superuser_url -D catalog/catalog-2 -c fast {backup_flags}
         chown -R --reference catalog/catalog-1 catalog/catalog-2; cp run/catalog-{{1,2}}"
    ));
    let port = |name| trial.address(name).replace("127.0.0.1:", "-p ");
    trial.redefine("catalog-2", |command| {
        (command.replace("catalog-1", "catalog-2")).replace(&port("catalog-1"), &port("catalog-2"))
    });
    trial.control("up catalog-2");
    await_server(trial, "catalog-2");
}

fn await_server(trial: &Trial, name: &str) {
    let address = trial.address(name);
    trial.ok(&format!(
        "for _ in {{1..600}}; do pg_isready -d postgresql://{address} && exit; sleep 0.1; done; false"
    ));
}

/// Waits until the gateway serves, or refuses its catalog. Says whether it serves.
async fn await_verdict(gateway: &Client) -> bool {
    let mut serves = false;
    until("the gateway has judged its catalog", async || {
        let refusal = gateway.list(Default::default()).await.err();
        serves = refusal.is_none();
        refusal.is_none_or(|error| error.to_string().contains("the catalog is refused"))
    })
    .await;
    serves
}

async fn until_served(gateway: &Client) {
    until("the gateway serves", async || await_verdict(gateway).await).await;
}

/// The catalog must be refused, delete nothing, and be accepted only with a loss.
async fn assert_is_behind(trial: &Trial, gateway: &Client) {
    assert!(!await_verdict(gateway).await);
    let shards = trial.shards(1..=3).await;
    let status = trial.ok("chunkserver cluster status");
    assert!(
        status.contains("unavailable") && status.contains("behind the log"),
        "{status}"
    );
    trial.refused("chunkserver cluster scrub", "the catalog is refused");
    trial.refused("chunkserver cluster accept-catalog", "--accept-loss");
    sleep(LONG).await;
    assert_eq!(trial.shards(1..=3).await, shards);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_dropped_database_comes_back_exactly_without_two_hosts() {
    let trial = Trial::start("data=3 parity=2 nodes=6 gateways=1", HASTY);
    let gateway = trial.client("gateway-1").await;
    stored(&trial, "fill");
    put(&gateway, 0..8).await;
    let if_absent = PutOptions::new().condition(Condition::IfAbsent);
    assert!(gateway.put("3", content(7), if_absent).await.is_err());
    let append = gateway.append("1", 5, "refused", PutOptions::new());
    assert!(append.await.is_err());
    // The rest of its blob is dead, so it is rewritten.
    let cut = gateway.truncate("7", 200_000, Condition::Always);
    cut.await.unwrap();
    trial.control("kill KILL node-1");
    trial.ok("chunkserver cluster fail 1 --wait");
    stored(&trial, "fill-more");
    until("the blob has been rewritten", async || {
        trial.sql("select count(*) from blobs where length = 2200000") == "1"
    })
    .await;
    let before = stored(&trial, "describe");
    sleep(Duration::from_secs(5)).await;
    put(&gateway, [9]).await;
    trial.control("kill KILL gateway-1 node-2 node-3");

    restore(&trial, 4..=6);
    trial.control("up gateway-1");
    let gateway = trial.client("gateway-1").await;
    if gateway.stat("9").await.is_ok() {
        verify(&gateway, [9]).await;
        gateway.delete("9", DeleteOptions::new()).await.unwrap();
    } else {
        trial.ok("chunkserver cluster unclaimed --to out");
        assert!(fs::read(trial.path("out/9")).unwrap() == content(9));
    }
    assert_eq!(stored(&trial, "describe"), before);
    stored(&trial, "use");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_drill_on_a_base_backup_reads_and_leaves_production_alone() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=2", HASTY);
    let production = trial.client("gateway-1").await;
    put(&production, 0..4).await;
    until_logged(&trial).await;
    copy_catalog(&trial, "");
    let [original, copy] = ["catalog-1", "catalog-2"].map(|name| trial.address(name));
    trial.control("kill KILL gateway-2");
    trial.redefine("gateway-2", |command| command.replace(&original, &copy));
    trial.control("up gateway-2");
    assert!(!await_verdict(&trial.client("gateway-2").await).await);
    let on_copy = format!("--catalog ${{CHUNKSERVER_CATALOG/{original}/{copy}}}");
    let accept = format!("chunkserver cluster accept-catalog --accept-loss {on_copy}");
    trial.refused(&accept, "another catalog is serving");

    put(&production, 4..8).await;
    sleep(LONG).await;
    trial.control("kill KILL gateway-2");
    trial.redefine("gateway-2", |command| command + "--read-only");
    trial.control("up gateway-2");
    let drill = trial.client("gateway-2").await;
    verify(&drill, 0..4).await;
    let refusal = drill.delete("0", DeleteOptions::new()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);

    let restore = format!(
        "psql -Xq ${{superuser_url/{original}/{copy}}} -c 'drop database chunkserver with (force)' \
           -c 'create database chunkserver owner chunkserver'
         chunkserver cluster restore {} {on_copy}",
        addresses(&trial, 1..=3)
    );
    trial.refused(&restore, "another catalog is serving");
    trial.ok(&format!("{restore} --drill"));
    until_served(&drill).await;
    verify(&drill, 0..8).await;

    put(&production, [8]).await;
    verify(&production, 0..9).await;
    let status = trial.ok("chunkserver cluster status");
    assert!(
        status.contains("ok; host failures tolerated: 1"),
        "{status}"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_dump_from_before_a_rewrite_is_refused_and_a_restore_has_all() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
    let gateway = trial.client("gateway-1").await;
    trial.control("kill KILL node-1");
    until("a narrow write succeeds", async || {
        let put = gateway.put("3", content(3), PutOptions::new());
        put.await.is_ok()
    })
    .await;
    trial.ok(DUMP);
    trial.control("up node-1");
    until("the narrow blob has gone", async || {
        let blobs = trial.sql("select count(*), min(data_shards) from blobs");
        blobs == "1|2" && trial.shards(1..=3).await.len() == 3
    })
    .await;
    let version = gateway.stat("3").await.unwrap().version;

    trial.control("kill STOP gateway-1");
    trial.ok(LOAD_DUMP);
    trial.control("kill CONT gateway-1");
    assert_is_behind(&trial, &gateway).await;
    restore(&trial, 1..=3);
    until_served(&gateway).await;
    verify(&gateway, [3]).await;
    put(&gateway, [4]).await;
    assert_eq!(gateway.stat("3").await.unwrap().version, version);
    assert!(gateway.stat("4").await.unwrap().version > version);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn files_from_before_a_time_of_only_deletes_are_refused() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
    let gateway = trial.client("gateway-1").await;
    let while_stopped = |code| {
        trial.control("kill KILL catalog-1");
        trial.ok(code);
        trial.control("up catalog-1");
        await_server(&trial, "catalog-1");
    };
    put(&gateway, 0..4).await;
    while_stopped("cp -a catalog/catalog-1 backup");
    until_served(&gateway).await;
    gateway.delete("3", DeleteOptions::new()).await.unwrap();
    until("its shards have gone", async || {
        trial.shards(1..=3).await.len() == 7
    })
    .await;
    while_stopped("rm -r catalog/catalog-1; mv backup catalog/catalog-1");
    assert_is_behind(&trial, &gateway).await;

    trial.ok("chunkserver cluster accept-catalog --accept-loss");
    until_served(&gateway).await;
    verify(&gateway, 0..3).await;
    until("the loss is known", async || {
        trial.ok("chunkserver ls --lost") == "3"
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn no_put_is_lost_in_a_failover_to_a_standby_that_lags() {
    for lag in [Duration::from_millis(400), Duration::from_secs(3)] {
        let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", HASTY);
        copy_catalog(&trial, "--write-recovery-conf");
        let [primary, standby] = ["catalog-1", "catalog-2"].map(|name| trial.address(name));
        trial.control("kill KILL gateway-1");
        trial.redefine("gateway-1", |command| {
            command.replace(&primary, &format!("{primary},{standby}"))
        });
        trial.control("up gateway-1");
        let gateway = trial.client("gateway-1").await;
        put(&gateway, [0]).await;
        until_logged(&trial).await;
        until("the standby has caught up", async || {
            trial.sql("select replay_lsn = sent_lsn from pg_stat_replication") == "t"
        })
        .await;

        trial.control("kill KILL catalog-2");
        let started = Instant::now();
        let mut count = 1;
        while count == 1 || started.elapsed() < lag {
            put(&gateway, [count]).await;
            count += 1;
            sleep(lag / 10).await;
        }
        trial.control("kill KILL catalog-1");
        trial.ok(&format!(
            "rm catalog/catalog-2/standby.signal; sed -i s/{primary}/{standby}/ env"
        ));
        trial.control("up catalog-2");
        await_server(&trial, "catalog-2");
        if !await_verdict(&gateway).await {
            restore(&trial, 1..=3);
            until_served(&gateway).await;
        }
        sleep(LONG).await;
        trial.ok("chunkserver cluster unclaimed --to out");
        for number in 0..count {
            match fs::read(trial.path(&format!("out/{number}"))) {
                Ok(bytes) => assert!(bytes == content(number), "{number}"),
                Err(_) => verify(&gateway, [number]).await,
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_dump_that_lacks_nothing_is_accepted_without_a_loss() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
    put(&trial.client("gateway-1").await, 0..4).await;
    trial.refused("chunkserver cluster accept-catalog", "nothing to accept");
    trial.control("kill KILL gateway-1");
    trial.ok(&format!("{DUMP}; {LOAD_DUMP}"));
    trial.control("up gateway-1");
    let gateway = trial.client("gateway-1").await;
    assert!(!await_verdict(&gateway).await);
    trial.ok("chunkserver cluster accept-catalog");
    until_served(&gateway).await;
    put(&gateway, [4]).await;
    verify(&gateway, 0..5).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_accepted_dump_finds_the_shards_that_have_moved_since() {
    let trial = Trial::start("data=2 parity=1 nodes=6 gateways=1", HASTY);
    put(&trial.client("gateway-1").await, 0..20).await;
    trial.ok(DUMP);
    trial.ok("for node in 1 2 3; do chunkserver cluster drain $node --wait; done");
    until("the old nodes are empty", async || {
        trial.shards(1..=3).await.is_empty()
    })
    .await;
    let moved = trial.shards(4..=6).await;
    trial.control("kill KILL gateway-1");
    trial.ok(LOAD_DUMP);
    trial.ok("chunkserver cluster accept-catalog --accept-loss");
    trial.control("up gateway-1");
    let cluster = trial.cluster().await;
    until("the scrub and its repairs have ended", async || {
        let status = cluster.status().await.unwrap();
        status.repairs == 0 && status.nodes.iter().all(|node| !node.is_scrubbing)
    })
    .await;
    // A repair may have raced the scrub, and left a shard too many.
    until("no shard is left over", async || {
        trial.ok("chunkserver cluster scrub --wait");
        trial.shards(1..=6).await.len() <= moved.len()
    })
    .await;
    assert_eq!(trial.shards(1..=6).await.len(), moved.len());
    verify(&cluster, 0..20).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_restore_does_not_ask_for_nodes_that_a_drain_has_released() {
    let trial = Trial::start("data=2 parity=1 nodes=5 gateways=1", "");
    let gateway = trial.client("gateway-1").await;
    put(&gateway, 0..20).await;
    // Their shards stay for the grace.
    gateway.delete_prefix("1").await.unwrap();
    for node in ["node-4", "node-5"] {
        trial.ok(&format!("chunkserver cluster drain {node} --wait"));
        trial.control(&format!("kill KILL {node}"));
    }
    restore(&trial, 1..=3);
    until_served(&gateway).await;
    verify(&gateway, 2..10).await;
}
