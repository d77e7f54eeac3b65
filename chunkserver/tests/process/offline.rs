//! `check`, `salvage` and `recover`.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{MARK, MIB, Pool, noise, run};

fn manifest(pool: &Pool) -> BTreeMap<String, Value> {
    let text = fs::read_to_string(pool.path("out/manifest.jsonl")).unwrap();
    let entries = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries
        .map(|entry| (entry["key"].as_str().unwrap().into(), entry))
        .collect()
}

fn salvaged(pool: &Pool, entry: &Value) -> Vec<u8> {
    fs::read(pool.path("out").join(entry["file"].as_str().unwrap())).unwrap()
}

#[test]
fn check_finds_rot_and_changes_nothing() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let data = vec![MARK; 3 * MIB];
    daemon.put("k", &data);
    daemon.kill();
    let clean = pool.offline(&["check", "--json"]).ok().json();
    assert!(clean["checked_bytes"].as_u64().unwrap() >= 4 * MIB as u64);

    pool.rot(1);
    let before = pool.fingerprint();
    let report = pool
        .offline(&["check", "--json"])
        .exits(1, "no chunk is lost")
        .json();
    let expected = json!({
        "checked_bytes": report["checked_bytes"],
        "damaged_shards": report["damaged_shards"],
        "repaired_shards": 0,
        "lost_chunks": [],
        "missing_drives": [],
        "has_lost_pages": false,
    });
    assert_eq!(report, expected);
    assert!(report["damaged_shards"].as_u64().unwrap() > 0);
    assert_eq!(pool.fingerprint(), before);
}

#[test]
fn salvage_gives_every_key_a_file_of_its_own_and_overwrites_nothing() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let long = "x".repeat(1023);
    let longer = "x".repeat(1024);
    let keys = [
        "plain.txt",
        "PLAIN.TXT",
        "..",
        "../escape",
        "a",
        "a/b",
        "/",
        "-rf",
        "manifest.jsonl",
        "mine",
        &long,
        &longer,
    ];
    for key in keys {
        daemon.put(key, key.as_bytes());
    }
    daemon.put("deleted", b"gone");
    daemon.run(&["rm", "deleted"]).ok();
    daemon.kill();
    pool.delete_drive(0);
    pool.delete_drive(7);
    fs::create_dir(pool.path("out")).unwrap();
    fs::write(pool.path("out/mine"), "precious").unwrap();

    let before = (pool.fingerprint(), pool.files(""));
    let report = pool
        .offline(&["salvage", "--to", "out", "--json"])
        .ok()
        .json();
    assert_eq!(
        (&report["salvaged_chunks"], &report["exact"]),
        (&json!(keys.len()), &json!(true))
    );
    let manifest = manifest(&pool);
    for key in keys {
        assert_eq!(salvaged(&pool, &manifest[key]), key.as_bytes());
    }
    assert_eq!(pool.files("out").len(), keys.len() + 2);
    assert_eq!(fs::read(pool.path("out/mine")).unwrap(), b"precious");
    assert_eq!((pool.fingerprint(), pool.files("")), before);
    pool.offline(&["salvage", "--to", "out"])
        .exits(1, "already exists");
}

/// Damages three shards of the chunk `lost`, and returns the bytes of the chunk `kept`.
fn lose_a_chunk(pool: &Pool) -> Vec<u8> {
    let daemon = pool.serve(&[]);
    let lost = vec![MARK; 3 * MIB];
    let kept = noise(2, 3 * MIB);
    daemon.put("lost", &lost);
    daemon.put("kept", &kept);
    daemon.stop();
    pool.rot(3);
    kept
}

#[test]
fn a_chunk_beyond_repair_is_named_and_stops_nothing_else() {
    let pool = Pool::new(8);
    let kept = lose_a_chunk(&pool);
    let check = pool.offline(&["check", "--json"]).exits(1, "beyond repair");
    assert_eq!(check.json()["lost_chunks"], json!(["lost"]));
    let salvage = pool
        .offline(&["salvage", "--to", "out", "--json"])
        .exits(1, "manifest");
    assert_eq!(salvage.json()["lost_chunks"], json!(["lost"]));
    assert_eq!(pool.files("out"), ["kept", "manifest.jsonl"]);
    assert!(manifest(&pool)["lost"]["error"].is_string());
    assert!(salvaged(&pool, &manifest(&pool)["kept"]) == kept);

    let daemon = pool.serve(&[]);
    let scrub = daemon
        .run(&["scrub", "--wait", "--json"])
        .exits(1, "beyond repair");
    assert_eq!(scrub.json()["lost_chunks"], json!(["lost"]));
    assert_eq!(daemon.status()["health"], "data_loss");
    assert_eq!(daemon.run(&["ls", "--lost"]).ok().text(), "lost\n");
    daemon.assert_holds("kept", &kept);
    daemon.run(&["rm", "lost"]).ok();
    assert_eq!(daemon.run(&["ls", "--lost"]).ok().text(), "");
    assert_ne!(daemon.status()["health"], "data_loss");
}

#[test]
fn recover_gives_up_three_drives_at_the_cost_that_its_dry_run_names() {
    let pool = Pool::new(12);
    let daemon = pool.serve(&[]);
    let keys: Vec<String> = (0..12).map(|index| format!("k{index}")).collect();
    for (seed, key) in (0..).zip(&keys) {
        daemon.put(key, &noise(seed, 5 * MIB));
    }
    daemon.stop();
    [1, 5, 9]
        .into_iter()
        .for_each(|drive| pool.delete_drive(drive));
    let before = pool.fingerprint();
    let forecast = pool
        .offline(&["recover", "--dry-run", "--json"])
        .ok()
        .json();
    assert_eq!(pool.fingerprint(), before);

    let report = pool
        .offline(&["recover", "--accept-loss", "--json"])
        .ok()
        .json();
    assert_eq!(report["lost_drives"].as_array().unwrap().len(), 3);
    assert_eq!(report, forecast);
    let daemon = pool.serve(&[]);
    let listed = daemon.run(&["ls"]).ok();
    for (seed, key) in (0..).zip(&keys) {
        if report["lost_chunks"]
            .as_array()
            .unwrap()
            .contains(&json!(key))
        {
            daemon.run(&["get", key]).exits(1, key);
        } else if !listed.text().lines().any(|line| line == key) {
            // Members are drawn at random, so the three may have held the checkpoint and this record.
            assert_eq!(report["index_rebuilt"], true, "{key} has vanished");
        } else {
            daemon.assert_holds(key, &noise(seed, 5 * MIB));
        }
    }
    daemon.put("new", b"data");
}

#[test]
fn serve_names_the_absent_drives_that_it_cannot_do_without() {
    let pool = Pool::new(8);
    // After a clean stop, five drives may hold all of a small checkpoint, and the pool opens.
    let daemon = pool.serve(&[]);
    daemon.put("last", &noise(1, 300_000));
    daemon.kill();
    (0..3).for_each(|drive| pool.delete_drive(drive));
    let refused = run(&mut pool.serve_command(&[]), b"").exits(1, "recover --accept-loss");
    refused.exits(1, "drive2, serial");
}
