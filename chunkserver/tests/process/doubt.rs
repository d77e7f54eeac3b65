//! A command whose write fails as unavailable says that the write may have happened.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::{Daemon, Pool, Ran, run, wait_until};

const KEY: &str = "key-in-doubt";

/// Copies until either side closes. What `passes` refuses is dropped.
fn relay(mut from: &TcpStream, mut to: &TcpStream, mut passes: impl FnMut(&[u8]) -> bool) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if passes(&buffer[..length]) && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

/// Runs a command through a proxy that drops all replies once [`KEY`] has been sent. The
/// connection is cut when the command `has_happened`.
fn run_unanswered(daemon: &Daemon, args: &[&str], has_happened: impl Fn() -> bool) -> Ran {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = daemon.command(args);
    command.env("CHUNKSERVER_URL", proxy.local_addr().unwrap().to_string());
    let ran = std::thread::spawn(move || run(&mut command, b"data"));
    let client = proxy.accept().unwrap().0;
    let server = TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap();
    let is_sent = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut sent = Vec::new();
            relay(&client, &server, |bytes| {
                sent.extend_from_slice(bytes);
                is_sent.store(
                    String::from_utf8_lossy(&sent).contains(KEY),
                    Ordering::SeqCst,
                );
                true
            });
        });
        scope.spawn(|| relay(&server, &client, |_| !is_sent.load(Ordering::SeqCst)));
        wait_until("the command has happened", has_happened);
        client.shutdown(Shutdown::Both).unwrap();
    });
    ran.join().unwrap()
}

#[test]
fn put_append_and_rm_say_that_they_may_have_happened() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let holds = |data: &str| daemon.run(&["get", KEY]).text() == data;
    run_unanswered(&daemon, &["put", KEY, "-"], || holds("data"))
        .exits(1, "the put may still have happened")
        .exits(1, KEY);
    run_unanswered(&daemon, &["append", KEY, "-", "--at", "4"], || {
        holds("datadata")
    })
    .exits(1, "the append may still have happened");

    let refused = daemon.feed(&["append", KEY, "-", "--at", "1"], b"data");
    assert!(!refused.exits(1, "8 bytes").stderr.contains("may still"));

    let others: Vec<_> = (1..40).map(|number| format!("other{number}")).collect();
    let mut args = vec!["rm", KEY];
    args.extend(others.iter().map(String::as_str));
    run_unanswered(&daemon, &args, || {
        daemon.run(&["ls"]).ok().stdout.is_empty()
    })
    .exits(1, &format!("the delete of {KEY:?}, \"other1\""))
    .exits(1, "\"other31\" may still have happened")
    .exits(1, "from \"other32\" on were not tried");
}
