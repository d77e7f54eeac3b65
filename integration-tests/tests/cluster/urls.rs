//! How the catalog and the nodes are reached, and what a connection leaves behind.

use std::fs;
use std::time::Duration;

use chunkserver::Chunks;
use integration_tests::trial::{Trial, until};
use tokio::time::timeout;

use self::Outcome::{Encrypted, Plain, Refused};

/// A spelling of 127.0.0.1 that is not known for loopback, and so stands in for a remote host.
const FAR: &str = "127.1";

/// An authority, certificates from it, and a self-signed one as in PostgreSQL's manual.
const MAKE_CERTIFICATES: &str = "
    umask 077
    request() { openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout $1.key -subj /CN=$2 ${@:3}; }
    sign() { openssl x509 -req -CA root.crt -CAkey root.key -set_serial $RANDOM -out $1.crt -extfile <(echo $2); }
    request root root -x509 -out root.crt
    request own localhost -x509 -out own.crt
    request signed server | sign signed subjectAltName=DNS:localhost
    request client chunkserver | sign client extendedKeyUsage=clientAuth
    request bare localhost | openssl x509 -req -CA root.crt -CAkey root.key -set_serial 1 -out bare.crt
    mkdir -p home/.postgresql
    cp root.crt home/.postgresql";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Encrypted,
    Plain,
    Refused,
}

/// A catalog whose shell has `$port`, `$password`, `$login`, and the URLs `$by_name` and `$by_ip`.
fn start(nodes: usize) -> Trial {
    let trial = Trial::start(&format!("data=1 parity=1 nodes={nodes} gateways=0"), "");
    let variables = "
        login=${CHUNKSERVER_CATALOG%@*} password=${login##*:} port=${CHUNKSERVER_CATALOG//*:} port=${port%/*}
        by_name=$login@localhost:$port/chunkserver by_ip=$CHUNKSERVER_CATALOG
        export HOME=$PWD";
    let path = trial.path("env");
    fs::write(&path, fs::read_to_string(&path).unwrap() + variables).unwrap();
    trial
}

/// Restarts the catalog with this certificate, and with a socket and one rule of `pg_hba.conf`.
async fn serve(trial: &Trial, certificate: &str, kind: &str, method: &str) {
    trial.control("stop");
    trial.ok(&format!(
        "data=catalog/catalog-1
         install -m 600 {certificate}.crt $data/server.crt; install -m 600 {certificate}.key $data/server.key
         cp root.crt $data; chown --reference $data $data/server.* $data/root.crt
         printf '%s\\n' ssl=on log_connections=on \"ssl_ca_file='root.crt'\" >>$data/postgresql.conf
         printf '%s\\n' 'local all all scram-sha-256' '{kind} all all 127.0.0.1/32 {method}' >$data/pg_hba.conf
         sed -i \"s|-k ''|-k $PWD/catalog|\" run/catalog-1"
    ));
    bring_up(trial, "catalog-1").await;
}

async fn bring_up(trial: &Trial, name: &str) {
    trial.control(&format!("up {name}"));
    let ask = format!("pg_isready -d postgresql://{}", trial.address(name));
    until("the server is up", async || {
        trial.shell(&ask).status.success()
    })
    .await;
}

/// Runs a client, and reads in the server's log how it logged in.
fn outcome(trial: &Trial, variables: &str, command: &str) -> (Outcome, String) {
    let output = trial.shell(&format!("{variables} {command}"));
    let stderr = String::from_utf8_lossy(&output.stderr).into();
    let log = fs::read_to_string(trial.path("log/catalog-1")).unwrap();
    let login = log.lines().rfind(|line| line.contains("authorized:"));
    match output.status.success() {
        false => (Refused, stderr),
        true if login.unwrap().contains("SSL enabled") => (Encrypted, stderr),
        true => (Plain, stderr),
    }
}

/// Each case is some variables, a URL, and what both `psql` and chunkserver must make of them.
#[track_caller]
fn compare(trial: &Trial, cases: &[(&str, &str, Outcome)]) {
    for &(variables, url, expected) in cases {
        for client in ["psql -Xw -c '' -d", "chunkserver cluster status --catalog"] {
            let (found, stderr) = outcome(trial, variables, &format!("{client} \"{url}\""));
            assert_eq!(found, expected, "{variables} {client} {url}: {stderr}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
#[rustfmt::skip]
async fn tls_is_used_and_verified_as_psql_does_it() {
    let trial = start(0);
    trial.ok(MAKE_CERTIFICATES);
    serve(&trial, "signed", "host", "scram-sha-256").await;
    compare(&trial, &[
        ("", "$by_ip", Encrypted),
        ("", "$by_ip?sslmode=disable", Plain),
        ("", "$by_ip?sslmode=allow", Plain),
        ("", "$by_ip?sslmode=require&channel_binding=require", Encrypted),
        ("", "$by_ip?sslmode=disable&channel_binding=require", Refused),
        ("PGSSLMODE=disable", "$by_ip", Plain),
        ("PGSSLMODE=disable", "$by_ip?sslmode=prefer", Encrypted),
        ("", "$by_ip?sslrootcert=own.crt", Plain),
        ("", "$by_ip?sslmode=require&sslrootcert=own.crt", Refused),
        ("", "$by_ip?sslmode=verify-ca", Refused),
        ("", "$by_ip?sslmode=verify-ca&sslrootcert=root.crt", Encrypted),
        ("", "$by_ip?sslmode=verify-full&sslrootcert=root.crt", Refused),
        ("PGSSLROOTCERT=root.crt", "$by_name?sslmode=verify-full", Encrypted),
        ("HOME=$PWD/home", "$by_name?sslmode=verify-full&hostaddr=127.0.0.1", Encrypted),
        ("", "$login@:$port/chunkserver?host=$PWD/catalog&sslmode=verify-full", Plain),
    ]);
    // These are beyond the `psql` of PostgreSQL 15.
    for (variables, arguments, expected) in [
        ("SSL_CERT_FILE=root.crt", "$by_name?sslrootcert=system", Encrypted),
        ("SSL_CERT_FILE=root.crt", "$by_ip?sslrootcert=system", Refused),
        ("SSL_CERT_FILE=own.crt", "$by_name?sslrootcert=system", Refused),
        ("", "$by_name?sslmode=disable --catalog-tls-ca root.crt", Encrypted),
        ("", "$by_ip?sslmode=require --catalog-tls-ca root.crt", Refused),
    ] {
        let command = format!("chunkserver cluster status --catalog {arguments}");
        let (found, stderr) = outcome(&trial, variables, &command);
        assert_eq!(found, expected, "{variables} {arguments}: {stderr}");
    }

    serve(&trial, "own", "hostssl", "cert").await;
    compare(&trial, &[
        ("", "$by_ip", Refused),
        ("", "$by_ip?sslmode=allow&sslcert=client.crt&sslkey=client.key", Encrypted),
        ("PGSSLCERT=client.crt PGSSLKEY=client.key", "$by_name?sslmode=verify-full&sslrootcert=own.crt", Encrypted),
        ("PGSSLCERT=client.crt PGSSLKEY=client.key", "$by_ip?sslmode=verify-full&sslrootcert=own.crt", Refused),
    ]);
    serve(&trial, "bare", "hostssl", "scram-sha-256").await;
    compare(&trial, &[("PGSSLMODE=require", "$by_ip", Encrypted)]);
    serve(&trial, "signed", "hostnossl", "scram-sha-256").await;
    compare(&trial, &[("", "$by_ip", Plain), ("PGSSLMODE=require", "$by_ip", Refused)]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
#[rustfmt::skip]
async fn logins_and_servers_are_found_as_psql_finds_them() {
    let trial = start(0);
    trial.control("stop");
    trial.ok(
        "cp -a catalog/catalog-{1,2}; touch catalog/catalog-2/standby.signal
         sed \"s/catalog-1/catalog-2/; s/-p $port/-p $((port + 1))/\" run/catalog-1 >run/catalog-2
         echo log_connections=on >>catalog/catalog-1/postgresql.conf
         umask 077; mkdir home
         printf '%s\\n' \"*:$((port + 1)):*:*:wrong\" \"127.0.0.1:$port:chunkserver:*:$password\" >home/.pgpass
         install -m 644 home/.pgpass exposed",
    );
    bring_up(&trial, "catalog-1").await;
    bring_up(&trial, "catalog-2").await;
    let bare = "postgresql://chunkserver@127.0.0.1:$port";
    let standby = "$login@127.0.0.1:$((port + 1))";
    let all = format!("{standby},127.0.0.1:$((port + 2)),127.0.0.1:$port");
    compare(&trial, &[
        ("", bare, Refused),
        ("PGPASSWORD=$password", bare, Plain),
        ("PGPASSWORD=wrong", "$by_ip", Plain),
        ("HOME=$PWD/home", bare, Plain),
        ("HOME=$PWD/home PGPASSWORD=wrong", bare, Refused),
        ("PGPASSFILE=home/.pgpass", bare, Plain),
        ("PGPASSFILE=exposed", bare, Refused),
        ("PGHOST=localhost PGPORT=$port PGUSER=chunkserver PGDATABASE=chunkserver PGPASSWORD=$password", "postgresql://", Plain),
        ("PGDATABASE=absent PGPASSWORD=$password", bare, Refused),
        ("", "host=127.0.0.1 port=$port user = chunkserver password='$password' connect_timeout=9", Plain),
        ("", &format!("{all}?target_session_attrs=primary"), Plain),
        ("", &format!("{all}?target_session_attrs=read-write"), Plain),
        ("", &format!("{standby}?target_session_attrs=primary"), Refused),
    ]);
    trial.ok(&format!("chunkserver cluster scrub --catalog \"{all}?target_session_attrs=any\""));
    trial.refused(&format!("chunkserver cluster status --catalog {standby}"), "it is a standby");
    trial.refused(&format!("PGPASSFILE=exposed chunkserver cluster status --catalog {bare}"), "passfile");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn beyond_loopback_a_catalog_or_a_node_without_tls_needs_insecure() {
    let trial = start(2);
    for mode in ["disable", "allow", "prefer"] {
        let status = format!(
            "PGSSLMODE={mode} chunkserver cluster status --catalog $login@{FAR}:$port/chunkserver"
        );
        trial.refused(&status, "--insecure");
        trial.ok(&format!("{status} --insecure"));
    }
    let node = trial.address("node-1").replace("127.0.0.1", FAR);
    let add = format!("chunkserver cluster add {node} --domain node-1");
    trial.refused(&add, "--insecure");
    trial.ok(&format!("{add} --insecure"));

    let status = |flags| {
        trial
            .shell(&format!("chunkserver cluster status {flags}"))
            .stdout
    };
    let is_refused = |flags| {
        String::from_utf8(status(flags))
            .unwrap()
            .contains("--insecure")
    };
    assert!(is_refused(""));
    trial.ok("echo 'insecure = true' >gateway.toml");
    assert!(!is_refused("--config gateway.toml"));
    assert!(is_refused("--config gateway.toml --insecure=false"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn backends_that_wait_for_a_standby_end_when_nobody_waits_for_them() {
    let trial = start(2);
    let cluster = trial.cluster().await;
    trial.ok(
        "psql -X $superuser_url -c \"alter system set synchronous_standby_names = 'absent'\" -c 'select pg_reload_conf()'",
    );
    until("commits wait", async || {
        trial.sql("show synchronous_standby_names") == "absent"
    })
    .await;
    let waiting = || -> usize {
        let sql = "select count(*) from pg_stat_activity where wait_event = 'SyncRep'";
        trial.sql(sql).parse().unwrap()
    };
    // Each call is dropped while its commit waits.
    for _ in 0..40 {
        let call = timeout(Duration::from_millis(300), cluster.stat("absent"));
        assert!(call.await.is_err());
    }
    let count = waiting();
    assert!(count <= 16, "{count} backends wait, for 16 connections");
    drop(cluster);
    until("no backend waits", async || waiting() == 0).await;

    // A process that is killed cancels nothing, so later connections must.
    trial.shell("timeout -s KILL 5 $CHUNKSERVER cluster scrub");
    let waiters = "from pg_stat_activity where wait_event = 'SyncRep'";
    let left = trial.sql(&format!("select string_agg(pid::text, ',') {waiters}"));
    assert!(!left.is_empty());
    until("its backends have ended", async || {
        trial.ok("chunkserver cluster status");
        trial.sql(&format!("select count(*) {waiters} and pid in ({left})")) == "0"
    })
    .await;
}
