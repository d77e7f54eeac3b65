//! The `key` commands, and the audit log of a running server.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::access::{S3, address, write_private};
use crate::harness::{Daemon, Pool, Ran, run, wait_until};

/// Runs a client command whose arguments hold no spaces.
fn call(daemon: &Daemon, line: &str) -> Ran {
    daemon.run(&Vec::from_iter(line.split(' ')))
}

#[test]
fn keys_are_made_listed_and_revoked_with_or_without_a_keys_file() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[S3[0], "--log-level=trace"]);
    let create = "key create --json --name=team --role=append --bucket=backup-* --expires=30d \
        --retention-max=400d --import";
    let mut key = call(&daemon, create).ok().json();
    let secret = key.as_object_mut().unwrap().remove("secret_key").unwrap();
    assert_eq!(secret.as_str().unwrap().len(), 40);
    assert_eq!(call(&daemon, "key ls --json").ok().json(), json!([key]));
    assert_eq!(key["buckets"], json!(["backup-*"]));
    assert_eq!(key["retention_max"], "400 days");
    assert_eq!(key["import"], true);
    assert!(key["expires"].is_string());
    call(&daemon, create).exits(1, "has or had the name");
    call(&daemon, "key create --name=a/b --role=read").exits(2, "1 to 128 letters");
    call(&daemon, "key create --name=a --role=read --expires=0s").exits(2, "above zero");
    call(&daemon, "key revoke team").exits(1, "nothing was revoked");
    assert!(!daemon.log().contains(secret.as_str().unwrap()));
    daemon.kill();

    let flags = ["s3-key", "--name=filed", "--role=read", "--expires=1d"];
    let entry = run(&mut pool.command(&flags), b"").ok();
    write_private(&pool, "keys.toml", entry.text());
    let daemon = pool.serve(&S3);
    let listed = call(&daemon, "key ls --json").ok().json();
    assert_eq!(listed[0]["source"], "file");
    assert_eq!(listed[1], key);
    let access_key = listed[0]["access_key"].as_str().unwrap();
    let revoked = call(&daemon, &format!("key revoke {access_key}")).ok();
    assert_eq!(revoked.text(), "revoked filed\n");
    let listed = call(&daemon, "key ls --json").ok().json();
    assert_eq!(listed[0]["state"], "revoked");
    assert_eq!(listed[1]["state"], "active");
}

#[test]
fn the_audit_log_has_admin_calls_and_refusals_and_is_reopened_on_sighup() {
    let pool = Pool::new(8);
    write_private(&pool, "admin", "hush-admin");
    write_private(&pool, "read", "hush-read");
    let tokens = ["--admin-token-file=admin", "--read-token-file=read"];
    let daemon = pool.serve(&[S3[0], tokens[0], tokens[1], "--audit-log=audit"]);
    let lines_in = |name| {
        let text = fs::read_to_string(pool.path(name)).unwrap();
        let whole = text.split_inclusive('\n').filter(|l| l.ends_with('\n'));
        Vec::from_iter(whole.map(|line| serde_json::from_str::<Value>(line).unwrap()))
    };
    let create = "key create --json --name=team --role=read --token-file=admin";
    let key = call(&daemon, create).ok().json();
    let secret = key["secret_key"].as_str().unwrap();
    call(&daemon, "status --token-file=read").ok();
    call(&daemon, "key ls --token-file=read").exits(1, "needs the admin role");
    let mistake = format!("key revoke {secret} --token-file=admin");
    call(&daemon, &mistake).exits(1, "nothing was revoked");
    wait_until("the calls are logged", || lines_in("audit").len() >= 3);

    fs::rename(pool.path("audit"), pool.path("audit.1")).unwrap();
    // A file that cannot be reloaded does not keep the log from being reopened.
    write_private(&pool, "read", "not a token");
    daemon.process.signal(Signal::HUP);
    wait_until("the log is reopened", || pool.path("audit").exists());
    call(&daemon, "drive label 0 shelf --token-file=admin");
    let mut socket = TcpStream::connect(address(&daemon, "s3_url")).unwrap();
    let request = "GET /box/a HTTP/1.1\r\nHost: s3\r\nConnection: close\r\n\r\n";
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
    daemon.stop();

    let old = lines_in("audit.1");
    let summary = |line: &Value| format!("{} {}", line["operation"], line["status"]);
    assert_eq!(
        Vec::from_iter(old.iter().map(summary)),
        [
            r#""CreateKey" "Ok""#,
            r#""ListKeys" "PermissionDenied""#,
            r#""RevokeKey" "NotFound""#
        ]
    );
    assert_eq!(old[0]["request"]["terms"]["name"], "team");
    assert_eq!(old[0]["request"]["terms"]["role"], "read");
    let new = lines_in("audit");
    let label = json!({ "label": { "drive": 0, "domain": "shelf" } });
    assert_eq!(new[0]["request"]["change"], label);
    let last = new.last().unwrap();
    assert_eq!(last["peer"], socket.local_addr().unwrap().to_string());
    assert_eq!(last["key"], "a");
    let all = format!("{old:?}{new:?}");
    assert!(!all.contains(secret) && !all.contains("hush"), "{all}");
}
