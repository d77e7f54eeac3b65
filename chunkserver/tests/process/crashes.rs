//! `kill -9` under load.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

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
