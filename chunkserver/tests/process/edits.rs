//! `write`, `truncate`, `mv`, `cp`, `attr`, and `ls` and `rm` by prefix.

use std::fs::{self, File};
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{MIB, Pool, Process, chunkserver, noise, run, wait_until};

#[test]
fn edits_last_through_a_kill_and_are_salvaged() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let version = daemon.put("a", b"hello world")["version"]
        .as_str()
        .unwrap()
        .to_owned();
    daemon
        .feed(
            &["write", "a", "-", "--at", "6", "--if-version", &version],
            b"W",
        )
        .ok();
    daemon
        .feed(
            &["write", "a", "-", "--at", "0", "--if-version", &version],
            b"H",
        )
        .exits(1, "is at version");
    let buffered = daemon
        .feed(
            &["write", "a", "-", "--at", "12", "--buffered", "--json"],
            b"!",
        )
        .ok()
        .json();
    daemon
        .run(&["flush", buffered["token"].as_str().unwrap()])
        .ok();
    daemon.assert_holds("a", b"hello World\0!");
    assert_eq!(
        daemon.run(&["truncate", "a", "1KiB", "--json"]).ok().json()["length"],
        1024
    );
    daemon.run(&["truncate", "a", "7"]).ok();
    daemon.run(&["attr", "a", "x=1", "y=a=b"]).ok();
    daemon.run(&["attr", "a", "z=", "--unset", "x"]).ok();
    daemon.run(&["cp", "a", "a", "b", "--if-absent"]).ok();
    daemon
        .run(&["cp", "a", "b", "--if-absent"])
        .exits(1, "error: \"b\" exists already");
    daemon
        .run(&["mv", "a", "b", "--if-absent"])
        .exits(1, "exists already");
    daemon
        .run(&["mv", "a", "c", "--if-source-version", &version])
        .exits(1, "is at version");
    daemon.run(&["mv", "a", "c"]).ok();
    daemon
        .run(&["mv", "a", "c"])
        .exits(1, "there is no chunk \"a\"");
    daemon.run(&["cp", "c"]).exits(2, "required");
    daemon.kill();

    let daemon = pool.serve(&[]);
    assert_eq!(daemon.run(&["ls"]).ok().text(), "b\nc\n");
    daemon.assert_holds("b", b"hello Whello W");
    assert_eq!(
        daemon.run(&["attr", "c", "--json"]).ok().json()["attributes"],
        json!({"y": "a=b", "z": ""})
    );
    daemon.run(&["truncate", "c", "9"]).ok();
    daemon.stop();
    pool.offline(&["salvage", "--to", "saved"]).ok();
    assert_eq!(fs::read(pool.path("saved/c")).unwrap(), b"hello W\0\0");
}

#[test]
fn prefixes_are_listed_like_directories_and_deleted_whole() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    for key in ["a", "d/1", "d/e/2", "d0", "f/3"] {
        daemon.put(key, b"x");
    }
    assert_eq!(
        daemon.run(&["ls", "--delimiter", "/"]).ok().text(),
        "a\nd/\nd0\nf/\n"
    );
    let listed = daemon
        .run(&["ls", "d/", "--delimiter", "/", "--json"])
        .ok()
        .json();
    assert_eq!(
        (&listed[0]["key"], &listed[1]),
        (&json!("d/1"), &json!({"prefix": "d/e/"}))
    );
    daemon.run(&["rm", "--prefix", ""]).exits(2, "--all");
    daemon
        .run(&["rm", "--prefix", "d/", "a"])
        .exits(2, "cannot be used with");
    assert_eq!(
        daemon.run(&["rm", "--prefix", "d/", "--json"]).ok().json()["deleted_chunks"],
        2
    );
    assert_eq!(daemon.run(&["ls"]).ok().text(), "a\nd0\nf/3\n");
    daemon.run(&["rm", "--prefix", "", "--all"]).ok();
    assert_eq!(daemon.status()["chunks"], 0);
}

#[test]
fn a_put_of_a_file_that_changes_meanwhile_stores_nothing() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    daemon.put("k", b"old");
    let changes: [fn(&File); 3] = [
        |file| file.set_len(MIB as u64).unwrap(),
        |file| file.write_all_at(b"more", 64 * MIB as u64).unwrap(),
        |file| file.write_all_at(b"other", 0).unwrap(),
    ];
    for change in changes {
        let mut file = File::create_new(pool.path("file")).unwrap();
        file.set_len(64 * MIB as u64).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        // The command shares the file's position, and cannot get far while the server is stopped.
        daemon.process.signal(Signal::STOP);
        let mut put = daemon.command(&["put", "k", "-"]);
        put.stdin(file.try_clone().unwrap()).stderr(Stdio::piped());
        let put = Process(put.spawn().unwrap());
        wait_until("it reads", || file.stream_position().unwrap() > 0);
        change(&file);
        daemon.process.signal(Signal::CONT);
        put.finish(b"").exits(1, "changed while");
        daemon.assert_holds("k", b"old");
        fs::remove_file(pool.path("file")).unwrap();
    }
}

#[test]
fn the_resumable_upload_of_the_manual_publishes_only_the_whole_file() {
    let manual = include_str!("../../../docs/edits.md");
    let (_, rest) = manual.split_once("```sh\n").unwrap();
    let (lines, _) = rest.split_once("```").unwrap();
    let script = format!("chunkserver() {{ \"$BINARY\" \"$@\"; }}\n{lines}");
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let upload = || {
        let mut shell = Command::new("bash");
        shell.args(["-c", &script]).current_dir(pool.path(""));
        shell.env("BINARY", chunkserver().get_program());
        run(shell.env("CHUNKSERVER_URL", &daemon.url), b"")
    };
    let data = noise(0, 5000);
    daemon.put("images/disk.img", b"old");
    daemon.put("tmp/disk.img", &data[..1000]);

    upload().exits(1, "disk.img");
    daemon.assert_holds("images/disk.img", b"old");
    for changed in [&data[..500], &noise(1, 1000), &noise(1, 3000)] {
        fs::write(pool.path("disk.img"), changed).unwrap();
        upload().exits(1, "differs");
        daemon.assert_holds("images/disk.img", b"old");
    }

    daemon.put("tmp/disk.img", &data[..1000]);
    fs::write(pool.path("disk.img"), &data).unwrap();
    upload().ok();
    daemon.assert_holds("images/disk.img", &data);
}
