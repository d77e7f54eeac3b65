//! A catalog that is away, newer or lost, and the credentials for it and the nodes.

use std::fs;

use chunkserver::{Chunks, DeleteOptions, ErrorKind, GetOptions, PutOptions};
use integration_tests::trial::{Trial, until};

use crate::ledger::{content, put, until_logged, verify};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn without_the_catalog_calls_are_unavailable_and_a_salvage_still_works() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
    let gateway = trial.client("gateway-1").await;
    put(&gateway, 0..4).await;
    gateway
        .append("1", content(1).len() as u64, "more", PutOptions::new())
        .await
        .unwrap();
    gateway.put("2", "newer", PutOptions::new()).await.unwrap();
    trial.ok("head -c 20M /dev/urandom >object; aws s3 mb s3://box; aws s3 cp object s3://box/a");
    let metrics = format!(
        "curl -fsS --noproxy '*' http://{}/metrics",
        trial.address("metrics-1")
    );
    trial.ok(&format!("{metrics} >metrics; promtool check metrics <metrics; grep -x 'chunkserver_cluster_failures_tolerated 1' metrics"));
    let rules = include_str!("../../../packaging/alerts.yml")
        .split_once("name: chunkserver-cluster")
        .unwrap()
        .1;
    for name in rules
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("chunkserver_"))
    {
        trial.ok(&format!(
            "grep -q '^# TYPE {name} ' metrics || {{ echo {name} >&2; false; }}"
        ));
    }
    trial.ok("chunkserver bench run --chunks 4 --chunk-size 1MiB");
    trial.refused("chunkserver scrub", "this is a gateway");

    until_logged(&trial).await;
    for signal in ["STOP", "KILL"] {
        trial.control(&format!("kill {signal} catalog-1"));
        let (stat, get, put) = tokio::join!(
            gateway.stat("1"),
            gateway.get("1", GetOptions::new()),
            gateway.put("1", "x", PutOptions::new())
        );
        for error in [stat.unwrap_err(), get.unwrap_err(), put.unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains("the catalog"),
                "{error}"
            );
        }
    }
    trial.ok(&format!(
        "{metrics} | grep -x 'chunkserver_cluster_catalog_up 0'"
    ));
    let salvage = format!(
        "unset CHUNKSERVER_CATALOG; chunkserver cluster salvage --to out {} {}",
        trial.address("node-1"),
        trial.address("node-3")
    );
    trial.refused(&salvage, "not exact");
    let saved = |name: &str| fs::read(trial.path(name)).unwrap();
    assert!(saved("out/1") == [&content(1)[..], b"more"].concat() && saved("out/3") == content(3));
    assert!(saved("out/2") == b"newer" && !trial.path("out/2~1").exists());
    assert!(saved("out/s3%3A%2F%2Fbox%2Fa") == saved("object"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_newer_schema_is_refused_untouched() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=1", "");
    let gateway = trial.client("gateway-1").await;
    trial.refused("chunkserver cluster init", "holds a catalog already");
    trial.refused(
        "chunkserver cluster init --data 2 --parity 2",
        "no layout for a cluster",
    );
    trial.refused(
        "chunkserver cluster status --catalog $superuser_url",
        "cluster init",
    );
    trial.sql("update cluster set schema_version = 99");
    until("the gateway has stopped using it", async || {
        gateway.stat("a").await.unwrap_err().kind() == ErrorKind::NewerFormat
    })
    .await;
    let dump = "pg_dump $CHUNKSERVER_CATALOG | grep -v restrict";
    let before = trial.ok(dump);
    for command in [
        "cluster status",
        "cluster fail 1",
        "gateway --listen 127.0.0.1:0",
    ] {
        trial.refused(&format!("chunkserver {command}"), "schema version 99");
    }
    assert_eq!(trial.ok(dump), before);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_catalog_and_the_nodes_are_reached_with_tls_and_tokens() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=1", "");
    for name in ["own", "other"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        fs::write(trial.path(&format!("{name}.crt")), made.cert.pem()).unwrap();
        fs::write(
            trial.path(&format!("{name}.key")),
            made.signing_key.serialize_pem(),
        )
        .unwrap();
    }
    trial.refused("chunkserver cluster status --catalog-tls-ca own.crt", "TLS");
    trial.ok(
        "echo hush >token; chmod 600 token own.key; data=catalog/catalog-1; for end in crt key; do install -m 600 own.$end $data/server.$end; done
         chown --reference $data $data/server.*; echo 'ssl = on' >>$data/postgresql.conf; sed -i 's/^host /hostssl /' $data/pg_hba.conf
         printf 'catalog_tls_ca = \"own.crt\"\\nnode_tls_ca = \"own.crt\"\\nnode_token_file = \"token\"\\n' >gateway.toml",
    );
    trial.control("stop");
    for node in ["node-1", "node-2"] {
        trial.redefine(node, |command| {
            command + "--tls-cert own.crt --tls-key own.key --write-token-file token"
        });
    }
    trial.control("up catalog-1 node-1 node-2");
    until("the catalog is up", async || {
        trial
            .shell("psql $CHUNKSERVER_CATALOG -c ''")
            .status
            .success()
    })
    .await;
    trial.refused(
        "PGSSLMODE=disable chunkserver cluster status",
        "no encryption",
    );
    trial.refused(
        "chunkserver cluster status --catalog-tls-ca other.crt",
        "certificate",
    );
    for node in ["node-1", "node-2"] {
        let add = format!("chunkserver cluster add https://{}", trial.address(node));
        trial.refused(
            &format!("{add} --catalog-tls-ca own.crt --node-tls-ca own.crt"),
            "needs a token",
        );
        trial.ok(&format!("{add} --config gateway.toml"));
    }
    trial.redefine("gateway-1", |command| {
        command + "--config gateway.toml --log-level trace"
    });
    trial.control("up gateway-1");
    let gateway = trial.client("gateway-1").await;
    put(&gateway, 0..4).await;
    verify(&gateway, 0..4).await;
    trial.ok("password=${CHUNKSERVER_CATALOG%@*}; test $(grep -c -e hush -e ${password##*:} log/gateway-1) = 0");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_is_not_replicated_is_neither_acknowledged_nor_read() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=0", "");
    let cluster = trial.cluster().await;
    put(&cluster, [0]).await;
    let as_superuser = |sql: &str| {
        trial.ok(&format!(
            "psql -XAt $superuser_url -c \"{sql}\" -c 'select pg_reload_conf()'"
        ))
    };
    as_superuser("alter system set synchronous_standby_names = 'absent'");
    until("commits wait", async || {
        trial.sql("show synchronous_standby_names") == "absent"
    })
    .await;
    let cancel = "select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'";
    let delete = tokio::spawn({
        let cluster = cluster.clone();
        async move { cluster.delete("0", DeleteOptions::new()).await }
    });
    until("the delete is visible", async || {
        as_superuser(cancel);
        trial.sql("select count(*) from chunks") == "0"
    })
    .await;
    let error = delete.await.unwrap().unwrap_err();
    assert!(
        error.to_string().contains("may not be replicated"),
        "{error}"
    );
    let (stat, again) = tokio::join!(cluster.stat("0"), cluster.delete("0", DeleteOptions::new()));
    assert_eq!(
        [stat.unwrap_err().kind(), again.unwrap_err().kind()],
        [ErrorKind::Unavailable; 2]
    );
    let status = trial.ok("chunkserver cluster status");
    assert!(
        status.contains("unavailable") && status.contains("0 are streaming"),
        "{status}"
    );
    as_superuser("alter system reset synchronous_standby_names");
    until("reads go on", async || {
        cluster.stat("0").await.unwrap_err().kind() == ErrorKind::NotFound
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_record_that_takes_longer_than_a_statement_may_is_sealed_in_the_end() {
    let trial = Trial::start("data=1 parity=1 nodes=2 gateways=1", "");
    let gateway = trial.client("gateway-1").await;
    until_logged(&trial).await;
    trial.sql(
        "create function slow() returns trigger language plpgsql as 'begin perform pg_sleep(11); return new; end';
         create trigger slow before insert on records for each row execute function slow()",
    );
    put(&gateway, [0]).await;
    until_logged(&trial).await;
}
