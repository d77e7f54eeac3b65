//! Drives die and are replaced through the command line, while clients write.

use std::fs::{self, File};
use std::time::Duration;

use chunkserver::ErrorKind;
use serde_json::{Value, json};

use crate::harness::{Daemon, EMULATE, MARK, MIB, Pool, noise, run, wait_until};
use crate::load::Load;

const PAUSE: Duration = Duration::from_millis(50);

fn drive_at(daemon: &Daemon, name: &str) -> Option<Value> {
    let status = daemon.status();
    let mut drives = status["drives"].as_array().unwrap().iter();
    drives
        .find(|drive| drive["path"].as_str().unwrap().ends_with(name))
        .cloned()
}

fn id_of(daemon: &Daemon, name: &str) -> String {
    drive_at(daemon, name).expect(name)["id"].to_string()
}

fn make_spare(pool: &Pool, name: &str) {
    run(
        pool.command(&["format", "--spare", name]).args(EMULATE),
        b"",
    )
    .ok();
}

/// Takes the bytes from a server that has the file open, too.
fn destroy(pool: &Pool, index: usize) {
    File::create(pool.path(&pool.drives[index])).unwrap();
    pool.delete_drive(index);
}

fn await_healing(daemon: &Daemon) {
    wait_until("the pool has healed", || {
        let status = daemon.status();
        status["drives"].as_array().unwrap().len() == 8 && status["health"] == "ok"
    });
}

#[test]
fn ten_drives_lose_two_in_turn_without_a_client_error_heal_and_lose_two_others() {
    lose_two_heal_and_lose_two_others(|pool, daemon, load| {
        destroy(pool, 2);
        wait_until("the loss is noticed", || {
            drive_at(daemon, "drive2").is_none_or(|drive| drive["state"] == "missing")
        });
        load.advance(8);
        destroy(pool, 7);
        load.advance(20);
        await_healing(daemon);
    });
}

#[test]
fn ten_drives_lose_two_at_once_heal_and_lose_two_others() {
    lose_two_heal_and_lose_two_others(|pool, daemon, load| {
        destroy(pool, 2);
        destroy(pool, 7);
        await_healing(daemon);
        // A stripe that was bound for both drives misses `min_write_shards`, and its writes fail.
        for error in load.stop() {
            let kinds = [ErrorKind::Unavailable, ErrorKind::BufferedWriteLost];
            assert!(kinds.contains(&error.kind()), "{error:?}");
        }
        load.verify(daemon);
        load.start(daemon, PAUSE);
    });
}

fn lose_two_heal_and_lose_two_others(lose_and_heal: fn(&Pool, &Daemon, &mut Load)) {
    let pool = Pool::new(10);
    let daemon = pool.serve(&["--rebuild-grace", "1s"]);
    let old = noise(0, 30 * MIB);
    daemon.put("old", &old);
    let mut load = Load::new();
    load.start(&daemon, PAUSE);
    load.advance(20);
    lose_and_heal(&pool, &daemon, &mut load);
    load.advance(20);
    assert!(load.stop().is_empty());

    // Six drives are too few for new data, so the writers may be refused from here on.
    load.start(&daemon, PAUSE);
    destroy(&pool, 0);
    destroy(&pool, 9);
    daemon.assert_holds("old", &old);
    load.stop();
    daemon.kill();
    let daemon = pool.serve(&[]);
    daemon.assert_holds("old", &old);
    load.verify(&daemon);
}

#[test]
fn all_eight_drives_are_replaced_one_after_another() {
    let mut pool = Pool::new(8);
    let daemon = pool.serve(&["new*"]);
    let old = noise(0, 14 * MIB);
    daemon.put("old", &old);
    let mut load = Load::new();
    load.start(&daemon, PAUSE);
    for index in 0..8 {
        let id = id_of(&daemon, &pool.drives[index]);
        let spare = format!("new{index}");
        make_spare(&pool, &spare);
        // Every other drive dies before it is replaced.
        if index % 2 == 0 {
            destroy(&pool, index);
        }
        load.advance(4);
        let replaced = daemon
            .run(&["drive", "replace", &id, &spare, "--wait", "--json"])
            .ok();
        assert_eq!(replaced.json()["id"].to_string(), id_of(&daemon, &spare));
        if index % 2 == 1 {
            destroy(&pool, index);
        }
        pool.drives[index] = spare;
    }
    load.advance(4);
    assert!(load.stop().is_empty());
    let status = daemon.status();
    assert_eq!(status["health"], "ok");
    assert_eq!(status["drives"].as_array().unwrap().len(), 8);
    daemon.kill();

    pool.delete_drive(1);
    pool.delete_drive(6);
    let daemon = pool.serve(&[]);
    daemon.assert_holds("old", &old);
    load.verify(&daemon);
}

#[test]
fn only_spares_are_added_and_emptied_drives_leave() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&["new?", "absent", "note?", "foreig?"]);
    let data = noise(0, 8 * MIB);
    daemon.put("k", &data);
    let foreign = Pool::new(8);
    let before = foreign.fingerprint();
    fs::write(pool.path("notes"), "my notes").unwrap();
    std::os::unix::fs::symlink(foreign.path("drive0"), pool.path("foreign")).unwrap();
    for path in ["absent", "notes", "drive0", "foreign"] {
        daemon.run(&["drive", "add", path]).exits(1, path);
    }
    assert_eq!(fs::read(pool.path("notes")).unwrap(), b"my notes");
    assert_eq!(foreign.fingerprint(), before);
    daemon.run(&["drive", "fail", "99"]).exits(1, "99");
    daemon
        .run(&["drive", "drain", &id_of(&daemon, "drive0")])
        .exits(1, "drive");

    for (spare, verb, old) in [("new0", "drain", "drive0"), ("new1", "fail", "drive1")] {
        make_spare(&pool, spare);
        daemon.run(&["drive", "add", spare]).ok();
        daemon
            .run(&["drive", "--wait", verb, &id_of(&daemon, old)])
            .ok();
        assert_eq!(drive_at(&daemon, old), None);
    }
    (0..4).for_each(|index| destroy(&pool, index));
    daemon.assert_holds("k", &data);
}

#[test]
fn scrub_repairs_rot_once() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let data = vec![MARK; 8 * MIB];
    daemon.put("k", &data);
    daemon.stop();
    pool.rot(2);

    let daemon = pool.serve(&["--scrub-interval", "never"]);
    let first = daemon.run(&["scrub", "--wait", "--json"]).ok().json();
    assert!(first["checked_bytes"].as_u64().unwrap() > data.len() as u64);
    assert!(first["damaged_shards"].as_u64().unwrap() > 0);
    assert_eq!(first["repaired_shards"], first["damaged_shards"]);
    let second = daemon.run(&["scrub", "--wait", "--json"]).ok().json();
    let clean = json!({
        "checked_bytes": second["checked_bytes"],
        "damaged_shards": 0,
        "repaired_shards": 0,
        "lost_chunks": [],
        "missing_drives": [],
        "has_lost_pages": false,
    });
    assert_eq!(second, clean);
    daemon.assert_holds("k", &data);
}

#[test]
fn a_drive_is_named_by_id_serial_or_path_and_the_answer_says_whether_it_may_be_pulled() {
    let pool = Pool::new(9);
    let daemon = pool.serve(&[]);
    let data = noise(0, 8 * MIB);
    daemon.put("k", &data);
    let serial = drive_at(&daemon, "drive3").unwrap()["serial"].clone();
    let serial = serial.as_str().unwrap();
    for (name, domain) in [
        (&*id_of(&daemon, "drive3"), "a"),
        (serial, "b"),
        ("./drive3", "c"),
    ] {
        daemon.run(&["drive", "label", name, domain]).ok();
        assert_eq!(drive_at(&daemon, "drive3").unwrap()["domain"], domain);
    }
    daemon
        .run(&["drive", "drain", "nothing"])
        .exits(1, "no drive has");
    daemon.run(&["drive", "cancel", "drive3"]).ok();

    let drained = daemon.run(&["drive", "drain", serial, "--wait"]).ok();
    let verdict = format!("serial {serial}, domain c) has been erased, and may be pulled");
    assert!(drained.text().contains(&verdict), "{}", drained.text());
    assert!(daemon.log().contains(serial), "{}", daemon.log());
    destroy(&pool, 3);
    assert_eq!(daemon.status()["health"], "ok");
    daemon.assert_holds("k", &data);
}

#[test]
fn a_new_drive_must_be_covered_by_the_drives_of_the_server() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&["bay*"]);
    make_spare(&pool, "mine");
    let spare = fs::read(pool.path("mine")).unwrap();
    for command in [
        &["drive", "add", "mine"][..],
        &["drive", "replace", "0", "mine"],
    ] {
        daemon.run(command).exits(1, "`drives` do not cover it");
    }
    assert!(fs::read(pool.path("mine")).unwrap() == spare);

    std::os::unix::fs::symlink("mine", pool.path("bay0")).unwrap();
    daemon.run(&["drive", "add", "mine"]).ok();
    assert!(drive_at(&daemon, "bay0").is_some());
}

#[test]
fn adding_a_drive_warns_only_of_what_is_true() {
    let pool = Pool::new(8);
    let daemon = pool.start(&mut pool.command(&["serve", "--listen", "127.0.0.1:0", "drive*"]));
    make_spare(&pool, "drive8");
    assert_eq!(daemon.run(&["drive", "add", "drive8"]).ok().stderr, "");
    let large = ["--emulate", "--zones", "64", "--zone-size", "4MiB"];
    run(
        pool.command(&["format", "--spare", "drive9"]).args(large),
        b"",
    )
    .ok();
    daemon
        .run(&["drive", "add", "drive9"])
        .exits(0, "will be used");
}

#[test]
fn an_idle_pool_notices_that_a_drive_file_was_deleted() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    pool.delete_drive(4);
    wait_until("the loss is noticed", || {
        daemon.status()["health"] == "degraded"
    });
    assert_eq!(drive_at(&daemon, "drive4").unwrap()["state"], "missing");
    let status = daemon.run(&["status"]).ok();
    assert!(
        status.text().contains("`chunkserver drive fail 4`"),
        "{}",
        status.text()
    );
}
