//! `kill -9` under load.

use std::fs;
use std::time::Duration;

use chunkserver::{Client, ClientOptions, ErrorKind, PutOptions};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rustix::process::Signal;

use crate::harness::{Pool, Process};
use crate::load::Load;

/// `KILL_ROUNDS=200` makes this a soak test.
#[test]
fn no_acknowledged_change_is_lost_to_kill_9() {
    let rounds = std::env::var("KILL_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let pool = Pool::new(8);
    let mut load = Load::new();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(9);
    let mut unanswered = 0;
    for round in 0..rounds {
        let allocator = ["fill", "spread"][round % 2];
        let flags = ["--allocator", allocator, "--checkpoint-interval", "2MiB"];
        let daemon = pool.serve(&flags);
        load.verify(&daemon);
        load.start(&daemon, Duration::ZERO);
        load.advance(random.random_range(1..60));
        daemon.kill();
        unanswered += load.stop().len();
        if round % 3 == 2 {
            // Cuts the recovery short too.
            let _opening = Process::start(&mut pool.serve_command(&flags));
            std::thread::sleep(Duration::from_millis(random.random_range(0..200)));
        }
    }
    let daemon = pool.serve(&[]);
    load.verify(&daemon);
    assert!(unanswered > 0, "no kill met a request in flight");
    let scrub = daemon.run(&["scrub", "--wait", "--json"]).ok().json();
    assert_eq!(scrub["lost_chunks"], serde_json::json!([]));
    daemon.stop();
    pool.offline(&["check"]).ok();
    let acknowledged = load.acknowledged();
    println!("{rounds} rounds: {acknowledged} changes acknowledged, {unanswered} unanswered");
}

#[test]
fn a_flush_without_a_token_does_not_vouch_for_a_run_that_was_killed() {
    let pool = Pool::new(8);
    let put = ["put", "k", "-", "--buffered", "--json"];
    let daemon = pool.serve(&[]);
    daemon.run(&["flush"]).ok();
    daemon.feed(&put, b"at risk").ok();
    daemon.kill();

    let daemon = pool.serve(&[]);
    let refused = daemon.run(&["flush", "--json"]).exits(1, "crash");
    assert_eq!(refused.text(), "");
    // Neither another caller's failure nor its new write settles the earlier ones.
    let receipt = daemon.feed(&put, b"new").ok().json();
    daemon.run(&["flush"]).exits(1, "crash");
    daemon.run(&["flush", "--current-run"]).ok();
    let token = receipt["token"].as_str().unwrap();
    daemon.run(&["flush", token]).ok();
    daemon.stop();

    let daemon = pool.serve(&[]);
    daemon.run(&["flush"]).ok();
    daemon.kill();
    pool.offline(&["recover", "--accept-loss"]).ok();
    pool.serve(&[]).run(&["flush"]).exits(1, "recovery");
}

#[test]
fn a_client_hears_of_the_loss_of_its_own_buffered_writes_and_of_no_others() {
    let pool = Pool::new(8);
    let daemon = pool.serve(&[]);
    let url = daemon.url.clone();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connect = || runtime.block_on(Client::connect(&url, ClientOptions::new()));
    let put = |client: &Client, key| {
        let put = client.put(key, "bytes", PutOptions::new().buffered(true));
        runtime.block_on(put).unwrap().token
    };
    let lucky = connect().unwrap();
    let unlucky = connect().unwrap();
    put(&lucky, "kept");
    daemon.run(&["flush"]).ok();
    // Putting the drives back loses the next write, however soon it reaches them.
    let copy_of = |drive| pool.path(&format!("{drive}.copy"));
    daemon.process.signal(Signal::STOP);
    for drive in &pool.drives {
        fs::copy(pool.path(drive), copy_of(drive)).unwrap();
    }
    daemon.process.signal(Signal::CONT);
    let token = put(&unlucky, "lost");
    daemon.kill();
    for drive in &pool.drives {
        fs::rename(copy_of(drive), pool.path(drive)).unwrap();
    }

    let mut serve = pool.command(&["serve", "--listen", url.trim_start_matches("http://")]);
    let _daemon = pool.start(serve.args(&pool.drives));
    put(&unlucky, "later");
    runtime.block_on(async {
        lucky.flush(None).await.unwrap();
        lucky.close().await.unwrap();
        let lost = Err(ErrorKind::BufferedWriteLost);
        assert_eq!(unlucky.close().await.map_err(|error| error.kind()), lost);
        assert_eq!(
            unlucky.flush(None).await.map_err(|error| error.kind()),
            lost
        );
        assert_eq!(
            unlucky.flush(token).await.map_err(|error| error.kind()),
            lost
        );
        unlucky.close().await.unwrap();
    });
}
