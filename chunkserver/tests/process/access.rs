//! Who gets in, and the files that hold secrets.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::harness::{Daemon, Pool, chunkserver, run};

const KEYS: &str = "[[key]]\naccess_key = 'key'\nsecret_key = 'secret'\nrole = 'admin'\n";
pub const S3: [&str; 2] = ["--s3-listen=127.0.0.1:0", "--s3-keys-file=keys.toml"];

fn set_mode(pool: &Pool, name: &str, mode: u32) {
    fs::set_permissions(pool.path(name), Permissions::from_mode(mode)).unwrap();
}

pub fn write_private(pool: &Pool, name: &str, text: &str) {
    fs::write(pool.path(name), text).unwrap();
    set_mode(pool, name, 0o600);
}

/// A pool with the keys file that the flags [`S3`] name.
pub fn pool_with_keys() -> Pool {
    let pool = Pool::new(8);
    write_private(&pool, "keys.toml", KEYS);
    pool
}

/// The `HOST:PORT` of the listener that the log calls `field`, such as `s3_url`.
pub fn address(daemon: &Daemon, field: &str) -> String {
    let log = daemon.log();
    let (_, rest) = log.split_once(&format!(" {field}=")).unwrap();
    rest.split(['/', '"']).nth(3).unwrap().into()
}

fn make_identity(pool: &Pool, name: &str) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(pool.path(&format!("{name}.pem")), identity.cert.pem()).unwrap();
    let key = identity.signing_key.serialize_pem();
    write_private(pool, &format!("{name}.key"), &key);
}

#[test]
#[ignore = "needs root, to run commands as other users"]
fn without_credentials_only_root_and_the_own_user_get_in_and_others_may_read_the_metrics() {
    const OWN: u32 = 60_001;
    const OTHER: u32 = 60_002;
    // Through a descriptor, because other users may not be able to reach the build directory.
    let binary = File::open(chunkserver().get_program()).unwrap();
    let program = format!("/proc/self/fd/{}", binary.as_raw_fd());
    let command_of = |user, program: &str| {
        let mut command = Command::new(program);
        command.env_clear().uid(user).gid(user).current_dir("/");
        command
    };
    let pool = pool_with_keys();
    for name in pool.files("").iter().map(String::as_str).chain([""]) {
        chown(pool.path(name), Some(OWN), None).unwrap();
    }
    // The flag that S3 needs beyond loopback must not open gRPC on loopback.
    for flag in ["--insecure=false", "--insecure"] {
        let mut serve = command_of(OWN, &program);
        serve.args(pool.serve_command(&S3).get_args());
        serve.args([flag, "--metrics-listen=127.0.0.1:0"]);
        let daemon = pool.start(serve.current_dir(pool.path("")));
        daemon.put("k", b"data");
        let call = |user, args: &[&str]| {
            let mut command = command_of(user, &program);
            run(command.args(args).args(["--server", &daemon.url]), b"")
        };
        assert_eq!(call(OWN, &["get", "k"]).ok().text(), "data");
        call(OTHER, &["get", "k"]).exits(1, "user id 60002");
        call(OTHER, &["drive", "replace", "0", "/tmp/mine"]).exits(1, "user id 60002");

        let metrics = address(&daemon, "metrics_url").replace(':', "/");
        let script = format!(
            "exec 3<>/dev/tcp/{metrics}; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
        );
        let scraped = run(command_of(OTHER, "/bin/bash").args(["-c", &script]), b"").ok();
        assert!(scraped.text().contains("\nchunkserver_chunks 1\n"));
        daemon.stop();
    }
}

#[test]
fn with_s3_on_a_certificate_gives_a_grpc_role_only_if_one_is_set() {
    let pool = pool_with_keys();
    make_identity(&pool, "server");
    make_identity(&pool, "client");
    let list = |flags: &[&str]| {
        let tls = [
            "--tls-cert=server.pem",
            "--tls-key=server.key",
            "--tls-client-ca=client.pem",
        ];
        let daemon = pool.serve(&[&tls, flags].concat());
        let ran = daemon.run(&[
            "ls",
            "--tls-ca=server.pem",
            "--tls-cert=client.pem",
            "--tls-key=client.key",
        ]);
        daemon.stop();
        ran
    };
    list(&S3).exits(1, "tls_client_role");
    list(&[S3[0], S3[1], "--tls-client-role=read"]).ok();
    list(&[]).ok();
}

#[test]
fn a_monitor_token_shows_the_status_and_no_chunk() {
    let pool = Pool::new(8);
    write_private(&pool, "monitor", "for-prometheus");
    let daemon = pool.serve(&["--monitor-token-file=monitor"]);
    daemon.run(&["status", "--token-file=monitor"]).ok();
    for args in [
        &["ls"][..],
        &["ls", "--lost"],
        &["get", "k"],
        &["stat", "k"],
    ] {
        run(daemon.command(args).arg("--token-file=monitor"), b"").exits(1, "needs the read role");
    }
}

#[test]
fn a_file_of_secrets_is_refused_if_it_is_open_to_all_users() {
    let pool = pool_with_keys();
    make_identity(&pool, "own");
    write_private(&pool, "tokens", "hush");
    // With no such drive, a server that accepts the file fails later, and does not stay running.
    let tls = ["--tls-cert=own.pem", "--tls-key=own.key"];
    let serve = ["serve", "--listen=127.0.0.1:0", "no-drive"];
    let list = ["ls", "--server=https://127.0.0.1:0", "--tls-ca=own.pem"];
    for (name, command, flags) in [
        ("keys.toml", serve, &S3[..]),
        ("tokens", serve, &["--admin-token-file=tokens"]),
        ("own.key", serve, &tls),
        ("tokens", list, &["--token-file=tokens"]),
        ("own.key", list, &tls),
    ] {
        for (mode, is_refused) in [(0o644, true), (0o602, true), (0o640, false), (0o600, false)] {
            set_mode(&pool, name, mode);
            let ran = run(pool.command(&command).args(flags), b"").exits(1, "error");
            let names_it = ran.stderr.contains(name) && ran.stderr.contains("chmod");
            assert_eq!(names_it, is_refused, "{name}, {mode:o}: {}", ran.stderr);
        }
    }
}

#[test]
fn a_configuration_must_be_private_if_it_holds_a_password() {
    let pool = Pool::unformatted(0);
    for (catalog, mode, is_refused) in [
        ("postgresql://me:hush@%2Fnowhere/db", 0o644, true),
        ("postgresql://me@%2Fnowhere/db?password=hush", 0o644, true),
        ("host=/nowhere user=me password = hush", 0o644, true),
        ("postgresql://me:hush@%2Fnowhere/db", 0o640, false),
        ("postgresql://me@%2Fnowhere:5432/db", 0o644, false),
    ] {
        fs::write(pool.path("c.toml"), format!("catalog = '{catalog}'")).unwrap();
        set_mode(&pool, "c.toml", mode);
        let mut status = pool.command(&["cluster", "status", "--config=c.toml"]);
        let ran = run(&mut status, b"").exits(1, "error");
        assert_eq!(ran.stderr.contains("chmod"), is_refused, "{}", ran.stderr);
    }
}

#[test]
fn no_mistake_in_a_configuration_shows_its_password() {
    let pool = Pool::unformatted(0);
    for (text, cause) in [
        ("catalog = postgresql://me:hush@h/db", "line 1"),
        ("\ncatalog = 'postgresql://me:hush@h/db", "line 2"),
        ("catalgo = 'postgresql://me:hush@h/db'", "catalgo"),
        ("listen = 1 # was postgresql://me:hush@h/db", "listen"),
        ("hush", "line 1"),
        ("catalog = 'postgress://me:hush@h/db?a=b'", "malformed"),
    ] {
        write_private(&pool, "c.toml", text);
        let mut gateway = pool.command(&["gateway", "--listen=127.0.0.1:0", "--config=c.toml"]);
        let ran = run(&mut gateway, b"").exits(1, cause);
        assert!(!ran.stderr.contains("hush"), "{}", ran.stderr);
    }
}

#[test]
fn a_new_key_makes_the_file_that_it_goes_to_private() {
    let pool = Pool::unformatted(0);
    for (before, after) in [(0o644, 0o600), (0o666, 0o600), (0o640, 0o640)] {
        let file = File::create(pool.path("keys.toml")).unwrap();
        set_mode(&pool, "keys.toml", before);
        let mut command = pool.command(&["s3-key", "--role=read"]);
        assert!(command.stdout(file).status().unwrap().success());
        let metadata = fs::metadata(pool.path("keys.toml")).unwrap();
        assert_eq!(metadata.mode() & 0o777, after);
        assert!(metadata.len() > 0);
    }
}
