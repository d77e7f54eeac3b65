//! What scripts rely on: output, JSON fields and exit statuses of the client commands.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use chunkserver::{Client, ClientOptions, PutOptions};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{MIB, Pool, Process, chunkserver, noise, run, wait_until};

#[test]
fn demo_verifies_a_degraded_pool_and_leaves_nothing_behind() {
    let scratch = Pool::unformatted(0);
    let mut demo = scratch.command(&["demo", "--json"]);
    let report = run(demo.env("TMPDIR", scratch.path("")), b"").ok().json();
    assert_eq!(report["missing_drives"], 2);
    assert!(report["verified_bytes"].as_u64().unwrap() > 100_000_000);
    assert_eq!(scratch.files(""), [""; 0]);
}

#[test]
fn an_interrupted_demo_leaves_nothing_behind() {
    let scratch = Pool::unformatted(0);
    let demo = Process::start(scratch.command(&["demo"]).env("TMPDIR", scratch.path("")));
    wait_until("the demo has drives", || {
        scratch
            .files("")
            .iter()
            .any(|name| !scratch.files(name).is_empty())
    });
    demo.signal(Signal::INT);
    demo.finish(b"").exits(1, "interrupted");
    assert_eq!(scratch.files(""), [""; 0]);
}

#[test]
fn wrong_usage_exits_2_and_prints_nothing_on_stdout() {
    let scratch = Pool::unformatted(0);
    for (args, cause) in [
        ("frobnicate", "frobnicate"),
        ("put key", "<FILE>"),
        ("put key - --attr colour", "NAME=VALUE"),
        (
            "put key - --if-absent --if-version 1",
            "cannot be used with",
        ),
        ("append key -", "--at"),
        ("get key --length 3parsecs", "write a size"),
        ("serve", "no drives"),
        ("serve --listen 7420 d", "HOST:PORT"),
        ("format --data 2 --parity 2 a b c d", "2+2"),
        ("format --zones 30 a", "--emulate"),
        ("recover d", "--accept-loss"),
    ] {
        let args: Vec<&str> = args.split(' ').collect();
        assert_eq!(
            run(&mut scratch.command(&args), b"").exits(2, cause).text(),
            ""
        );
    }
}

#[test]
fn completions_and_the_manual_page_cover_nested_commands() {
    for args in [
        &["completions", "bash"][..],
        &["completions", "zsh"],
        &["completions", "fish"],
        &["man"],
    ] {
        let ran = run(chunkserver().args(args), b"").ok();
        assert!(
            ["salvage", "drain", "parity"]
                .iter()
                .all(|word| ran.text().contains(word))
        );
    }
}

#[test]
fn put_append_stat_and_status_print_the_documented_json() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    fs::write(pool.path("file"), "1234").unwrap();
    let put = daemon
        .run(&["put", "k", "file", "--attr", "a=b=c", "--json"])
        .ok()
        .json();
    let appended = daemon
        .feed(&["append", "k", "-", "--at", "4", "--json"], b"56789")
        .ok()
        .json();
    let expected = json!({
        "key": "k",
        "length": 9,
        "version": appended["version"],
        "crc32c": 0xe306_9283_u32,
        "modified": appended["modified"],
        "attributes": { "a": "b=c" },
    });
    assert_eq!(appended, expected);
    assert_eq!(daemon.run(&["stat", "k", "--json"]).ok().json(), expected);
    assert_eq!(daemon.run(&["ls", "--json"]).ok().json(), json!([expected]));
    let version = |record: &Value| record["version"].as_str().unwrap().parse::<u64>().unwrap();
    assert!(version(&put) < version(&appended));
    let modified = humantime::parse_rfc3339(put["modified"].as_str().unwrap()).unwrap();
    assert!(SystemTime::now() < modified + Duration::from_secs(3600));

    let status = daemon.status();
    assert_eq!(status["health"], "ok");
    assert_eq!(
        (&status["chunks"], &status["live_bytes"]),
        (&json!(1), &json!(9))
    );
    assert!(status["capacity_bytes"].as_u64().unwrap() > 0);
    let drives = status["drives"].as_array().unwrap();
    assert_eq!(drives.len(), 8);
    for drive in drives {
        assert_eq!(drive["state"], "online");
        assert!(drive["path"].as_str().unwrap().contains("drive") && drive["serial"].is_string());
        for field in ["id", "write_ops", "write_bytes", "read_ops", "read_bytes"] {
            assert!(drive[field].is_u64(), "{field}");
        }
    }
    let watch = daemon
        .run(&["status", "--watch", "--count=2", "--interval=10ms"])
        .ok();
    assert_eq!(watch.text().matches("online").count(), 16);
}

#[test]
fn refused_requests_exit_1_and_leave_the_old_version() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let stale = daemon.put("k", b"first")["version"]
        .as_str()
        .unwrap()
        .to_owned();
    let current = daemon.put("k", b"second");
    File::create(pool.path("huge"))
        .unwrap()
        .set_len((16 << 30) + 1)
        .unwrap();
    let long_key = "x".repeat(1025);
    let long_attribute = format!("a={}", "x".repeat(2048));
    for (args, cause) in [
        (&["put", "k", "-", "--if-absent"][..], "exists"),
        (&["put", "k", "-", "--if-version", &stale], "version"),
        (&["append", "k", "-", "--at", "5"], "6"),
        (&["get", "k", "--if-version", &stale], "version"),
        (&["rm", "k", "--if-version", &stale], "version"),
        (&["get", "k", "--offset", "7"], "offset"),
        (&["stat", "absent"], "absent"),
        (&["put", "k", "no-such-file"], "no-such-file"),
        (&["put", "k", "."], "directory"),
        (&["put", "k", "huge"], "16 GiB"),
        (&["put", &long_key, "-"], "1024"),
        (&["put", "", "-"], "1024"),
        (&["put", "a\nb", "-"], "control"),
        (&["put", "k", "-", "--attr", &long_attribute], "2048"),
    ] {
        assert_eq!(daemon.feed(args, b"new").exits(1, cause).text(), "");
    }
    let mut broken_off = Process::start(&mut daemon.command(&["put", "k", "-"]));
    broken_off
        .0
        .stdin
        .as_mut()
        .unwrap()
        .write_all(&noise(0, 20 * MIB))
        .unwrap();
    drop(broken_off);
    assert_eq!(daemon.run(&["stat", "k", "--json"]).ok().json(), current);
    let version = current["version"].as_str().unwrap();
    daemon
        .feed(&["put", "k", "-", "--if-version", version], b"third")
        .ok();
    daemon.assert_holds("k", b"third");
}

#[test]
fn a_flushed_buffered_put_survives_kill_9() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let receipt = daemon
        .feed(&["put", "k", "-", "--buffered", "--json"], b"data")
        .ok()
        .json();
    daemon
        .run(&["flush", receipt["token"].as_str().unwrap()])
        .ok();
    daemon.kill();
    pool.serve(&[]).assert_holds("k", b"data");
}

#[test]
fn ls_pages_in_byte_order_and_rm_goes_on_past_an_absent_key() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    assert_eq!(daemon.run(&["ls", "--json"]).ok().json(), json!([]));
    let mut keys: Vec<String> = (0..1100).map(|index| format!("n/{index}")).collect();
    keys.extend(["-dash", "Z", "a b", "é"].map(String::from));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = Client::connect(&daemon.url, ClientOptions::new())
            .await
            .unwrap();
        for key in &keys {
            client
                .put(key, "", PutOptions::new().buffered(true))
                .await
                .unwrap();
        }
    });
    keys.sort();
    assert_eq!(daemon.run(&["ls"]).ok().text(), keys.join("\n") + "\n");
    assert_eq!(
        daemon
            .run(&["ls", "n/", "--json"])
            .ok()
            .json()
            .as_array()
            .unwrap()
            .len(),
        1100
    );
    assert_eq!(daemon.run(&["ls", "--lost"]).ok().text(), "");
    let removed = daemon
        .run(&["rm", "--json", "--", "absent", "-dash", "Z"])
        .exits(1, "absent");
    assert_eq!(
        removed.json(),
        json!({ "deleted": ["-dash", "Z"], "refused": ["absent"] })
    );
    assert!(daemon.run(&["ls"]).ok().text().starts_with("a b\n"));
}

#[test]
fn stored_control_characters_do_not_reach_the_terminal() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon
        .run(&["put", "k", "-", "--attr", "a=\x1b[2J\nb"])
        .ok();
    assert!(
        daemon
            .run(&["stat", "k"])
            .ok()
            .text()
            .ends_with("a=\\u{1b}[2J\\nb\n")
    );
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_device_is() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", &noise(0, MIB));
    for args in [
        &["get", "k"][..],
        &["ls"],
        &["stat", "k"],
        &["status", "--watch"],
        &["man"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = daemon.command(args).stdout(writer).output().unwrap();
        assert_eq!(
            (output.status.code(), &*output.stderr),
            (Some(0), &b""[..]),
            "{args:?}"
        );
        let full = File::options().write(true).open("/dev/full").unwrap();
        let output = daemon.command(args).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{args:?}");
    }
}

#[test]
fn a_closed_pipe_hides_no_failure() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", &noise(0, MIB));
    daemon.stop();
    (0..3).for_each(|drive| pool.garble_drive(drive));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut salvage = pool.command(&["salvage", "--to", "out"]);
    let output = salvage.args(&pool.drives).stdout(writer).output().unwrap();
    assert!(
        pool.path("out").exists(),
        "it has failed before its result: {output:?}"
    );
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn get_writes_through_links_fifos_and_stdout_without_replacing_them() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", b"data");

    let fifo = pool.path("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, 0o600.into()).unwrap();
    let get = Process::start(&mut daemon.command(&["get", "k", "fifo"]));
    assert_eq!(fs::read(&fifo).unwrap(), b"data");
    get.finish(b"").ok();
    assert!(fs::metadata(&fifo).unwrap().file_type().is_fifo());

    let private = pool.path("private");
    fs::write(&private, "a longer old text").unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("private", pool.path("link")).unwrap();
    daemon.run(&["get", "k", "link"]).ok();
    assert_eq!(fs::read(&private).unwrap(), b"data");
    assert_eq!(
        fs::metadata(&private).unwrap().permissions().mode() & 0o777,
        0o600
    );

    let appending = File::options().append(true).open(&private).unwrap();
    let mut get = daemon.command(&["get", "k", "/dev/stdout"]);
    assert!(get.stdout(appending).status().unwrap().success());
    assert_eq!(fs::read(&private).unwrap(), b"datadata");
}

#[test]
fn a_failed_get_leaves_no_partial_file_and_keeps_an_old_one() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", &noise(0, 8 * MIB));
    fs::create_dir(pool.path("out")).unwrap();
    fs::write(pool.path("out/old"), "old").unwrap();
    daemon.run(&["get", "absent", "out/new"]).exits(1, "absent");
    daemon.run(&["get", "k", "out"]).exits(1, "directory");

    daemon.process.signal(Signal::STOP);
    let get = Process::start(&mut daemon.command(&["get", "k", "out/old"]));
    wait_until("the get has begun", || pool.files("out").len() == 2);
    get.signal(Signal::INT);
    get.finish(b"").exits(1, "interrupted");
    daemon.process.signal(Signal::CONT);

    (0..3).for_each(|drive| pool.garble_drive(drive));
    daemon.run(&["get", "k", "out/old"]).exits(1, "error");
    assert_eq!(pool.files("out"), ["old"]);
    assert_eq!(fs::read(pool.path("out/old")).unwrap(), b"old");
}
