//! A few seeds of the simulator of two sites.

use integration_tests::simulator::{run_seeds_of, sites};

const RARE_PATHS: [&str; 11] = [
    "link.Broken",
    "link.ReplyLost",
    "link.Swallowed",
    "run.foreign_version",
    "run.import_killed",
    "run.link_cut",
    "run.plain_version_twice",
    "run.power_cut",
    "run.rules_paused",
    "run.rules_removed",
    "run.version_deleted",
];

#[test]
fn fixed_seeds_of_two_sites_pass_and_take_every_rare_path() {
    let summary = run_seeds_of(sites::run_seed, 0..12, 2, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    let is_taken = |path: &&str| summary.counters.contains_key(*path);
    assert!(RARE_PATHS.iter().all(is_taken), "{:#?}", summary.counters);
}

#[test]
fn a_seed_of_two_sites_replays_exactly() {
    let hashes = || [101, 102, 103].map(|seed| sites::run_seed(seed).trace_hash);
    let elsewhere = std::thread::spawn(hashes);
    assert_eq!(hashes(), elsewhere.join().unwrap());
}
