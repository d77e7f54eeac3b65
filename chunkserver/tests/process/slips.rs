//! Commands that would lose or leak data say so, and those that cannot vouch for a result exit 1.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{EMULATE, MARK, MIB, Pool, noise, run, wait_until};

/// A stopped pool of eight with 12 chunks, and its id.
fn stopped_pool() -> (Pool, String) {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    for seed in 0..12 {
        daemon.put(&format!("k{seed}"), &noise(seed, 300_000));
    }
    let id = daemon.status()["pool_id"].as_str().unwrap().to_owned();
    daemon.stop();
    (pool, id)
}

#[test]
fn drive_fail_names_what_it_would_lose_and_the_drive_gives_it_back_even_if_that_is_accepted() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let data = noise(0, 2 * MIB);
    daemon.put("precious", &data);
    daemon.run(&["drive", "fail", "drive0"]).ok();
    daemon.run(&["drive", "fail", "drive1"]).ok();
    let refused = daemon.run(&["drive", "fail", "drive2"]);
    refused.exits(1, "\"precious\"").exits(1, "--accept-loss");
    assert_eq!(daemon.status()["drives"][2]["state"], "online");

    let failed = daemon.run(&["drive", "fail", "drive2", "--accept-loss", "--json"]);
    assert_eq!(failed.ok().json()["may_pull"], false);
    wait_until("the failed drives are read", || {
        daemon.status()["events"]["failed_drive_read"] == 3
    });
    daemon.assert_holds("precious", &data);
    daemon.kill();
    pool.serve(&[]).assert_holds("precious", &data);
}

#[test]
fn a_failed_drive_that_works_is_erased_and_the_answer_says_whether_it_was() {
    let pool = Pool::new(10);
    let daemon = pool.serve(&[]);
    let data = vec![MARK; 30 * MIB];
    daemon.put("secret", &data);
    let holds_data = |name| {
        let bytes = fs::read(pool.path(name)).unwrap();
        (bytes.chunks(4096)).any(|block| block == [MARK; 4096])
    };
    assert!(holds_data("drive0"));
    let failed = daemon.run(&["drive", "fail", "drive0", "--wait"]).ok();
    assert!(!holds_data("drive0"));
    assert!(
        failed.text().contains("has been erased"),
        "{}",
        failed.text()
    );

    fs::rename(pool.path("drive1"), pool.path("pulled")).unwrap();
    let failed = daemon.run(&["drive", "fail", "1", "--wait"]).ok();
    assert!(
        failed.text().contains("was not erased"),
        "{}",
        failed.text()
    );
    daemon.assert_holds("secret", &data);
}

#[test]
fn nobody_is_told_to_wipe_the_path_at_which_a_replacement_has_joined() {
    let (pool, _) = stopped_pool();
    pool.delete_drive(3);
    let daemon = pool.serve(&[]);
    let format = [&["format", "--spare", "drive3"][..], &EMULATE].concat();
    run(&mut pool.command(&format), &[]).ok();
    let replace = ["drive", "replace", "3", "drive3", "--wait"];
    daemon.run(&replace).ok();
    let advice = daemon.status()["advice"].to_string();
    assert!(advice.contains("whose place drive 8 has taken"), "{advice}");
    assert!(!advice.contains("drive3"), "{advice}");
}

#[test]
fn waiting_for_a_rebuild_that_has_lost_chunks_exits_1() {
    let pool = Pool::new(9);
    let daemon = pool.serve(&[]);
    daemon.put("rotten", &vec![MARK; 3 * MIB]);
    daemon.stop();
    pool.rot(4);
    let daemon = pool.serve(&[]);
    daemon.run(&["scrub", "--wait"]).exits(1, "beyond repair");
    let drained = daemon.run(&["drive", "drain", "drive0", "--wait"]);
    drained.exits(1, "beyond repair");
}

#[test]
fn recover_names_the_drives_that_a_pattern_has_left_out() {
    let (pool, _) = stopped_pool();
    let before = pool.fingerprint();
    let pattern = pool.path("drive[0-4]");
    for (flag, directory) in [("--dry-run", pool.path("")), ("--accept-loss", "/".into())] {
        let mut recover = pool.command(&["recover", flag]);
        let refused = run(recover.arg(&pattern).current_dir(directory), b"");
        refused.exits(1, "drive5").exits(1, "drive7");
    }
    assert_eq!(pool.fingerprint(), before);
}

#[test]
fn salvage_that_may_have_missed_chunks_exits_1() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("small", b"data");
    daemon.stop();
    let mut missed = 0;
    for first in 0..8 {
        let directory = format!("out{first}");
        let five = (first..first + 5).map(|drive| &pool.drives[drive % 8]);
        let mut salvage = pool.command(&["salvage", "--json", "--to", &directory]);
        let salvaged = run(salvage.args(five), b"");
        if !pool.path(&directory).join("small").exists() {
            missed += 1;
            salvaged.exits(1, "");
        } else if salvaged.json()["exact"] == false {
            salvaged.exits(1, "not exact");
        }
    }
    assert!(missed > 0);
}

#[test]
fn salvaged_files_and_folders_are_private() {
    let (pool, _) = stopped_pool();
    pool.offline(&["salvage", "--to", "rescued/pool"]).ok();
    let mode = |name| fs::metadata(pool.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["rescued", "rescued/pool"].map(mode), [0o700; 2]);
    let files = ["rescued/pool/k0", "rescued/pool/manifest.jsonl"];
    assert_eq!(files.map(mode), [0o600; 2]);
}

#[test]
fn force_erases_a_stopped_pool_only_with_its_id_even_if_the_zones_change() {
    let (pool, id) = stopped_pool();
    let before = pool.fingerprint();
    let hint = format!("--erase-pool {id}");
    pool.format(&["--spare", "--force"]).exits(1, &hint);
    let relaid = ["format", "--force", "--emulate", "--zones", "32"];
    pool.offline(&relaid).exits(1, &hint);
    assert_eq!(pool.fingerprint(), before);

    let mut one = pool.command(&["format", "--spare", "--force", "drive0"]);
    run(one.args(EMULATE), b"").ok();
    pool.format(&["--force", "--erase-pool", &id]).ok();
    assert_eq!(pool.serve(&[]).status()["chunks"], 0);
}
