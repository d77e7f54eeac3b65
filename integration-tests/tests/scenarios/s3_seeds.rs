//! A few seeds of S3 on one node. `simulate --world s3` runs thousands.

use integration_tests::simulator::{run_seeds_of, s3};

/// A run of the simulator that never takes one of these paths proves nothing about it.
const RARE_PATHS: &[&str] = &[
    "run.Close",
    "run.Kill",
    "run.PowerCut",
    "s3.add.NoSuchBucket",
    "s3.add.PreconditionFailed",
    "s3.add.unknown",
    "s3.add_part.NoSuchUpload",
    "s3.call_cut_off",
    "s3.clock_accepted",
    "s3.clock_refused",
    "s3.complete.NoSuchUpload",
    "s3.complete.unknown",
    "s3.delete_bucket.BucketNotEmpty",
    "s3.delete_version.AccessDenied",
    "s3.hold_outlasted_rules",
    "s3.host_set_ahead",
    "s3.host_set_back",
    "s3.listing_continued",
    "s3.marker_without_reply",
    "s3.part_copy",
    "s3.parts_copied",
    "s3.parts_read",
    "s3.quota_passed",
    "s3.quota_refused",
    "s3.retain.AccessDenied",
    "s3.upload_expired",
    "s3.version_expired",
    "s3.version_without_reply",
];

#[test]
fn fixed_s3_seeds_pass_and_take_every_rare_path() {
    let summary = run_seeds_of(s3::run, 0..30, 2, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    let is_taken = |path: &&str| summary.counters.contains_key(*path);
    assert!(RARE_PATHS.iter().all(is_taken), "{:#?}", summary.counters);
}

#[test]
fn an_s3_seed_replays_exactly() {
    let hashes = || [100, 101, 102].map(|seed| s3::run(seed).trace_hash);
    let elsewhere = std::thread::spawn(hashes);
    let here = hashes();
    assert_eq!(here, elsewhere.join().unwrap());
    assert_ne!(here[0], here[1]);
}
