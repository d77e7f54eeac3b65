//! Chunks come back identical, whatever happened to the server and two of its drives.

use std::io::{Read, Write};

use crate::harness::{Daemon, MIB, Pool, Process, noise, run};

/// Around a block, and past a stripe and a segment.
const LENGTHS: [usize; 7] = [0, 1, 4095, 4097, 300_000, 6 * MIB, 13 * MIB + 7];

fn put_samples(daemon: &Daemon, prefix: &str, flags: &[&str]) {
    for length in LENGTHS {
        let key = format!("{prefix}/{length}");
        let args = [&["put", &key, "-"], flags].concat();
        daemon.feed(&args, &noise(length as u64, length)).ok();
    }
}

#[track_caller]
fn assert_samples(daemon: &Daemon, prefix: &str) {
    for length in LENGTHS {
        let key = format!("{prefix}/{length}");
        let data = noise(length as u64, length);
        daemon.assert_holds(&key, &data);
        let start = length / 3;
        let end = length - length / 4;
        let offset = start.to_string();
        let count = (end - start).to_string();
        let range = daemon.run(&["get", &key, "--offset", &offset, "--length", &count]);
        assert!(
            range.ok().stdout == data[start..end],
            "{key}: {start}..{end}"
        );
    }
}

fn survive_restarts_and_two_lost_drives(allocator: &str, lose: impl Fn(&Pool)) {
    let mut pool = Pool::new(8);
    let flags = ["--allocator", allocator];
    let daemon = pool.serve(&flags);
    assert_eq!(daemon.status()["allocator"], allocator);
    put_samples(&daemon, "buffered", &["--buffered"]);
    assert_samples(&daemon, "buffered");
    daemon.stop();

    let daemon = pool.serve(&flags);
    assert_samples(&daemon, "buffered");
    put_samples(&daemon, "durable", &[]);
    put_samples(&daemon, "stripes", &["--stripes"]);
    daemon.kill();

    pool.drives.reverse();
    pool.drives.swap(2, 6);
    let daemon = pool.serve(&flags);
    assert_samples(&daemon, "durable");
    assert_eq!(daemon.status()["health"], "ok");
    daemon.kill();

    lose(&pool);
    let daemon = pool.serve(&flags);
    for prefix in ["buffered", "durable", "stripes"] {
        assert_samples(&daemon, prefix);
    }
    let status = daemon.status();
    assert_eq!(status["health"], "read_only");
    assert_eq!(status["failures_tolerated"], 0);
    daemon.stop();
}

#[test]
fn fill_keeps_chunks_through_restarts_and_two_deleted_drives() {
    survive_restarts_and_two_lost_drives("fill", |pool| {
        pool.delete_drive(0);
        pool.delete_drive(5);
    });
}

#[test]
fn spread_keeps_chunks_through_restarts_and_two_drives_of_noise() {
    survive_restarts_and_two_lost_drives("spread", |pool| {
        pool.garble_drive(3);
        pool.garble_drive(7);
    });
}

#[test]
fn any_two_of_eight_drives_may_be_absent_after_a_crash() {
    let original = Pool::unformatted(8);
    original
        .offline(&["format", "--emulate", "--zones=40", "--zone-size=128KiB"])
        .ok();
    let data = noise(1, MIB + 1);
    let daemon = original.serve(&[]);
    daemon.put("chunk", &data);
    daemon.kill();
    for (first, second) in (0..8).flat_map(|first| (0..first).map(move |second| (first, second))) {
        let pool = Pool::unformatted(8);
        for drive in &pool.drives {
            std::fs::copy(original.path(drive), pool.path(drive)).unwrap();
        }
        pool.delete_drive(first);
        pool.garble_drive(second);
        pool.serve(&[]).assert_holds("chunk", &data);
    }
}

#[test]
fn drives_overwritten_under_a_running_server_are_read_around() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    put_samples(&daemon, "k", &[]);
    pool.garble_drive(1);
    pool.garble_drive(2);
    assert_samples(&daemon, "k");
    daemon.stop();
}

#[test]
fn three_absent_drives_are_named_and_nothing_is_changed() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let data = noise(3, MIB);
    daemon.put("chunk", &data);
    daemon.kill();
    let gone = ["drive1", "drive4", "drive6"];
    let away = |drive| pool.path(&format!("{drive}.away"));
    for drive in gone {
        std::fs::rename(pool.path(drive), away(drive)).unwrap();
    }
    let before = pool.fingerprint();
    let refusal = run(&mut pool.serve_command(&[]), b"").exits(1, "error: ");
    let error = refusal.stderr.rsplit("error: ").next().unwrap();
    assert!(gone.iter().all(|drive| error.contains(drive)), "{error}");
    assert_eq!(refusal.text(), "");
    assert_eq!(pool.fingerprint(), before);

    for drive in gone {
        std::fs::rename(away(drive), pool.path(drive)).unwrap();
    }
    pool.serve(&[]).assert_holds("chunk", &data);
}

#[test]
#[ignore = "writes 3 GB"]
fn two_gibibytes_pass_through_pipes_in_bounded_memory() {
    const PIECES: usize = 2048;
    const CLIENT_BYTES_MAX: usize = 128 * MIB;
    const SERVER_BYTES_MAX: usize = 400 * MIB;
    // Each MiB starts elsewhere in the noise, so no two are alike.
    let source = noise(0, MIB + PIECES);
    let mebibyte = |piece: usize| &source[piece..][..MIB];
    for allocator in ["fill", "spread"] {
        let pool = Pool::unformatted(8);
        pool.offline(&["format", "--emulate", "--zone-size", "64MiB"])
            .ok();
        let flags = ["--memory-budget", "320MiB", "--allocator", allocator];
        let daemon = pool.serve(&flags);
        let mut put = Process::start(&mut daemon.command(&["put", "big", "-", "--json"]));
        for piece in 0..PIECES {
            put.0
                .stdin
                .as_mut()
                .unwrap()
                .write_all(mebibyte(piece))
                .unwrap();
        }
        let mut clients = vec![put.memory_bytes("VmHWM")];
        assert_eq!(put.finish(b"").ok().json()["length"], 2u64 << 30);
        let mut servers = vec![daemon.process.memory_bytes("VmHWM")];
        daemon.kill();

        pool.delete_drive(2);
        pool.delete_drive(3);
        let daemon = pool.serve(&flags);
        let mut get = Process::start(&mut daemon.command(&["get", "big"]));
        let mut buffer = vec![0; MIB];
        for piece in 0..PIECES {
            if piece == PIECES - 1 {
                clients.push(get.memory_bytes("VmHWM"));
            }
            get.0
                .stdout
                .as_mut()
                .unwrap()
                .read_exact(&mut buffer)
                .unwrap();
            assert!(buffer == mebibyte(piece), "MiB {piece} differs");
        }
        assert_eq!(get.finish(b"").ok().stdout, b"");
        let tail = daemon.run(&["get", "big", "--offset", "2047MiB"]).ok();
        assert!(tail.stdout == buffer);
        servers.push(daemon.process.memory_bytes("VmHWM"));
        println!("{allocator}: peak bytes in put and get: client {clients:?}, server {servers:?}");
        assert!(clients.iter().all(|&peak| peak < CLIENT_BYTES_MAX));
        assert!(servers.iter().all(|&peak| peak < SERVER_BYTES_MAX));
    }
}
