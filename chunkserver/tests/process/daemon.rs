//! `serve` as a service: configuration, logs, signals and readiness.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::access::write_private;
use crate::harness::{MIB, Pool, Process, chunkserver, noise, run, wait_until};

#[test]
fn a_second_open_is_refused_and_the_first_serves_on() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", b"data");
    let others = [
        &["serve", "--listen", "127.0.0.1:0"][..],
        &["check"],
        &["salvage", "--to", "out"],
        &["recover", "--accept-loss"],
    ];
    let others = others.map(|args| Process::start(pool.command(args).args(&pool.drives)));
    for other in others {
        other.finish(b"").exits(1, "in use");
    }
    daemon.assert_holds("k", b"data");
}

#[test]
fn a_file_configures_the_server_and_sighup_reloads_tokens() {
    let pool = Pool::new(8);
    let config = "\u{feff}drives = ['../drive*']\r\nlisten = '127.0.0.1:0'\r\n\
        allocator = 'fill'\r\nmemory_budget = '300 MiB'\r\nwrite_token_file = 'tokens'\r\n\
        log_format = 'json'\r\nlog_level = 'trace'\r\n";
    fs::create_dir(pool.path("etc")).unwrap();
    let write = |name, text: &str| write_private(&pool, name, text);
    write("etc/c.toml", config);
    write("etc/tokens", "old-secret-0123456789\n");
    write("old", "old-secret-0123456789\n");
    write("new", "new-secret-0123456789\n");
    let serve = ["serve", "--config", "etc/c.toml", "--allocator", "spread"];
    let daemon = pool.start(&mut pool.command(&serve));
    daemon.run(&["ls"]).exits(1, "--token-file");
    daemon.run(&["ls", "--token-file", "new"]).exits(1, "token");
    let status = daemon
        .run(&["status", "--json", "--token-file", "old"])
        .ok()
        .json();
    assert_eq!(status["allocator"], "spread");
    assert_eq!(status["memory_budget_bytes"], 300 * MIB);

    write("etc/c.toml", &config.replace("300 MiB", "400 MiB"));
    write("etc/tokens", "new-secret-0123456789\n");
    daemon.process.signal(Signal::HUP);
    wait_until("the server reloads", || daemon.log().contains("reloaded"));
    assert!(daemon.log().contains(r#""keys":"memory_budget""#));
    daemon.run(&["ls", "--token-file", "old"]).exits(1, "token");

    write("etc/c.toml", "nonsense");
    fs::remove_file(pool.path("etc/tokens")).unwrap();
    daemon.process.signal(Signal::HUP);
    wait_until("the reload fails", || daemon.log().contains("kept the old"));
    daemon.run(&["ls", "--token-file", "new"]).ok();
    daemon.stop();
    for line in fs::read_to_string(pool.path("serve.log")).unwrap().lines() {
        assert!(serde_json::from_str::<Value>(line).expect(line)["level"].is_string());
        assert!(!line.contains("secret-0123"), "{line}");
    }
}

#[test]
fn sighup_changes_the_log_level() {
    let pool = Pool::new(8);
    fs::write(pool.path("c.toml"), "log_level = 'error'").unwrap();
    let daemon = pool.serve(&["--config", "c.toml"]);
    fs::write(pool.path("c.toml"), "log_level = 'info'").unwrap();
    daemon.process.signal(Signal::HUP);
    wait_until("the server reloads", || daemon.log().contains("reloaded"));
    let log = daemon.log();
    assert!(
        !log.contains("serving") && !log.contains("progress"),
        "{log}"
    );
}

#[test]
fn tls_settings_and_flags_give_mutual_tls_with_a_role() {
    let pool = Pool::new(8);
    for name in ["server", "client"] {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        fs::write(pool.path(&format!("{name}.pem")), identity.cert.pem()).unwrap();
        let key = identity.signing_key.serialize_pem();
        write_private(&pool, &format!("{name}.key"), &key);
    }
    let daemon = pool.serve(&[
        "--tls-cert=server.pem",
        "--tls-key=server.key",
        "--tls-client-ca=client.pem",
        "--tls-client-role=write",
    ]);
    assert!(daemon.url.starts_with("https://"));
    let identity = [
        "--tls-ca=server.pem",
        "--tls-cert=client.pem",
        "--tls-key=client.key",
    ];
    daemon.run(&["ls", identity[0]]).exits(1, "--tls-cert");
    run(daemon.command(&["put", "k", "-"]).args(identity), b"data").ok();
    run(daemon.command(&["scrub"]).args(identity), b"").exits(1, "admin");
}

#[test]
fn bad_settings_stop_the_start_before_any_drive_is_touched() {
    let pool = Pool::new(8);
    let before = pool.fingerprint();
    fs::write(pool.path("c.toml"), "\nalocator = 'fill'\n").unwrap();
    let serve = |flags| run(&mut pool.serve_command(flags), b"");
    serve(&["--config", "c.toml"])
        .exits(1, "line 2")
        .exits(1, "alocator");
    serve(&["--config", "absent.toml"]).exits(1, "absent.toml");
    serve(&["--tls-cert", "cert.pem"]).exits(1, "tls_key");
    serve(&["--read-token-file", "absent"]).exits(1, "absent");
    serve(&["--min-write-shards", "9"]).exits(1, "min_write_shards");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    pool.offline(&["serve", "--listen", &address])
        .exits(1, &address);
    assert_eq!(pool.fingerprint(), before);
}

/// The drives' tasks race the others to their end, so one stop proves little.
#[test]
fn a_clean_stop_reports_no_drive_as_missing() {
    let pool = Pool::new(8);
    for _ in 0..60 {
        pool.serve(&[]).stop();
        let log = std::fs::read_to_string(pool.path("serve.log")).unwrap();
        assert!(log.contains("stopped") && !log.contains("a drive"), "{log}");
    }
}

#[test]
fn sigterm_flushes_and_exits_0_despite_stalled_clients() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&["--shutdown-timeout", "200ms"]);
    daemon.put("big", &noise(0, 40 * MIB));
    let mut reader = Process::start(&mut daemon.command(&["get", "big"]));
    std::io::Read::read_exact(reader.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    reader.signal(Signal::STOP);
    let mut writer = Process::start(&mut daemon.command(&["put", "unfinished", "-"]));
    writer
        .0
        .stdin
        .as_mut()
        .unwrap()
        .write_all(&noise(1, 12 * MIB))
        .unwrap();
    let _silent = std::net::TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap();
    daemon
        .feed(&["put", "buffered", "-", "--buffered"], b"data")
        .ok();
    daemon.stop();
    writer.finish(b"").exits(1, "error");

    let daemon = pool.serve(&[]);
    assert_eq!(daemon.run(&["ls"]).ok().text(), "big\nbuffered\n");
    daemon.assert_holds("buffered", b"data");
}

#[test]
fn the_service_manager_hears_of_progress_readiness_reloads_and_the_stop() {
    let pool = Pool::new(8);
    let manager = UnixDatagram::bind(pool.path("notify")).unwrap();
    manager
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let hear = || {
        let mut message = [0; 256];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let extension = "EXTEND_TIMEOUT_USEC=300000000\n";
    let daemon = pool.start(
        pool.serve_command(&["--log-level", "error"])
            .env("NOTIFY_SOCKET", pool.path("notify")),
    );
    assert_eq!(hear(), extension);
    let after_opening = std::iter::repeat_with(hear).find(|message| message != extension);
    assert_eq!(after_opening.unwrap(), "READY=1\n");
    daemon.process.signal(Signal::HUP);
    assert!(hear().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(hear(), "READY=1\n");
    daemon.stop();
    assert_eq!(hear(), "STOPPING=1\n");
    assert_eq!(hear(), extension);
}

#[test]
fn a_client_names_the_server_that_it_cannot_reach() {
    // Holds a port without listening on it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    run(chunkserver().args(["ls", "--server", &address]), b"").exits(1, &address);
}
