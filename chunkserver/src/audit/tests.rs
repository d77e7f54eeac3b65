//! The audit log on disks that fail. A named pipe stands in for them: it hangs while nobody reads
//! it, and fails once its reader has left.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::queue::QUEUE_BYTES_MAX;
use super::{AuditLog, Origin};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn place() -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("audit");
    (directory, path)
}

/// Makes a pipe, and returns its reading end.
fn pipe(path: &Path) -> File {
    rustix::fs::mkfifoat(CWD, path, Mode::RWXU).unwrap();
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let reader = rustix::fs::open(path, flags, Mode::empty());
    reader.unwrap().into()
}

fn add(log: &AuditLog, number: u64) {
    log.add(&json!({ "number": number }), Origin::Authenticated);
}

fn numbers(text: &str) -> Vec<u64> {
    let number = |line| serde_json::from_str::<Value>(line).unwrap()["number"].as_u64();
    text.lines().filter_map(number).collect()
}

fn numbers_in(path: &Path) -> Vec<u64> {
    numbers(&fs::read_to_string(path).unwrap())
}

#[test]
fn lines_go_to_the_old_file_until_the_path_can_be_opened_again() {
    let (directory, path) = place();
    let rotated = directory.path().join("audit.1");
    let log = AuditLog::open(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    fs::rename(&path, &rotated).unwrap();
    fs::create_dir(&path).unwrap();
    log.reopen();
    add(&log, 1);
    assert!(log.flush(PATIENCE));
    assert!(log.trouble().unwrap().contains("cannot open"));

    fs::remove_dir(&path).unwrap();
    add(&log, 2);
    assert!(log.flush(PATIENCE));
    assert_eq!(numbers_in(&rotated), [1]);
    assert_eq!(numbers_in(&path), [2]);
    assert_eq!(log.trouble(), None);
}

#[test]
fn a_line_that_a_crash_has_torn_spoils_no_other() {
    let (_directory, path) = place();
    fs::write(&path, "{\"ti").unwrap();
    let log = AuditLog::open(&path).unwrap();
    add(&log, 1);
    assert!(log.flush(PATIENCE));
    let text = fs::read_to_string(&path).unwrap();
    assert_eq!(numbers(text.strip_prefix("{\"ti\n").unwrap()), [1]);
}

#[test]
fn lines_wait_while_writes_fail_and_a_new_file_gets_each_whole() {
    let (_directory, path) = place();
    let mut reader = pipe(&path);
    let log = AuditLog::open(&path).unwrap();
    let long = json!({ "number": 1, "text": "x".repeat(2 << 20) });
    log.add(&long, Origin::Authenticated);
    // The reader leaves in the middle of the line.
    while !matches!(reader.read(&mut [0]), Ok(1)) {
        std::thread::sleep(Duration::from_millis(5));
    }
    drop(reader);
    add(&log, 2);
    while log.trouble().is_none() {
        assert!(!log.flush(Duration::from_millis(20)));
    }
    assert!(log.trouble().unwrap().contains("cannot write to"));

    fs::remove_file(&path).unwrap();
    log.reopen();
    assert!(log.flush(PATIENCE));
    assert_eq!(numbers_in(&path), [1, 2]);
    assert_eq!(log.lost_lines(), 0);
}

#[test]
fn a_hung_disk_holds_up_nobody_and_the_lines_of_strangers_are_lost_first() {
    let (_directory, path) = place();
    let _unread = pipe(&path);
    let log = AuditLog::open(&path).unwrap();
    let line = format!("{{\"text\":\"{}\"}}\n", "x".repeat((1 << 20) - 100));
    let lines = QUEUE_BYTES_MAX >> 20;
    for _ in 0..lines {
        log.queue().push(line.as_bytes(), Origin::Stranger);
    }
    assert_eq!(log.lost_lines() as usize, lines - lines / 4);
    for _ in 0..lines {
        log.queue().push(line.as_bytes(), Origin::Authenticated);
    }
    assert_eq!(log.lost_lines() as usize, lines);
    assert!(!log.flush(Duration::from_millis(10)));

    let mut reader = File::open(&path).unwrap();
    drop(log);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    let (kept, notes): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.len() > 1000);
    assert_eq!(kept.len(), lines);
    let count = |note: &&str| serde_json::from_str::<Value>(note).unwrap()["lost_lines"].as_u64();
    assert_eq!(notes.iter().filter_map(count).sum::<u64>(), lines as u64);
}

#[test]
fn a_file_that_holds_something_else_is_refused() {
    let (_directory, path) = place();
    for other in ["0123abcd\n", "\0\0\0\0"] {
        fs::write(&path, other).unwrap();
        assert!(AuditLog::open(&path).is_err(), "{other:?}");
    }
    fs::write(&path, "the end of a torn line\"}\n").unwrap();
    assert!(AuditLog::open(&path).is_ok());
}
