//! A few seeds of the fault simulator. The `simulate` binary runs thousands.

use integration_tests::simulator::{run_seed, run_seeds};

/// A run of the simulator that never takes one of these paths proves nothing about it.
const RARE_PATHS: &[&str] = &[
    "drive.BitRot",
    "drive.FlushError",
    "drive.GarbledTail",
    "drive.Hang",
    "drive.LandedWriteError",
    "drive.LostWrite",
    "drive.MisdirectedWrite",
    "drive.OfflineZone",
    "drive.ReadError",
    "drive.TornTail",
    "drive.TornWrite",
    "drive.UndoneReset",
    "drive.Vanish",
    "run.add_drive",
    "run.bad_crc_let_open",
    "run.bad_crc_refused_open",
    "run.buffered_write_flushed",
    "run.buffered_write_lost",
    "run.controller_stall",
    "run.delete_prefix",
    "run.drain_drive",
    "run.overwrite",
    "run.rename",
    "run.splice",
    "run.truncate",
    "run.upload_with_batch",
    "store.chunk_defragmented",
    "store.edit_awaited_checkpoint",
    "store.edit_awaited_upkeep",
    "store.extents_coalesced",
    "run.fail_drive",
    "run.fork_checked",
    "run.fork_lost_domains",
    "run.power_loss_at_open",
    "run.quiet_spell",
    "run.recent_copy_recognised",
    "run.replace_drive",
    "run.rotten_root_refused_open",
    "run.scrub_repaired",
    "run.shelf_pulled",
    "run.slip_drive_given_up",
    "run.slip_failed_drive_read",
    "run.slip_recovery_refused",
    "run.slip_refused",
    "run.slip_survived",
    "run.upload_dropped",
    "run.write_failed.PoolFull",
    "run.write_failed.Unavailable",
    "store.checkpoint_merged",
    "store.checkpoint_written",
    "store.checkpoint_written_anew",
    "store.checkpoint_written_during_merge",
    "store.cleaned_in_parallel",
    "store.damage_found",
    "store.drive_erased",
    "store.drive_found_stale",
    "store.drive_returned",
    "store.drive_timed_out",
    "store.entry_replayed",
    "store.entry_voided",
    "store.member_ended",
    "store.member_rebuilt",
    "store.read_through_parity",
    "store.recovery_found_short_member",
    "store.segment_freed",
    "store.segment_narrowed",
    "store.state_recounted",
    "store.stripe_fell",
    "store.writer_paced",
];

#[test]
fn fixed_seeds_pass_and_take_every_rare_path() {
    let summary = run_seeds(1350..1400, 2, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    let mut missed = RARE_PATHS.to_vec();
    missed.retain(|path| summary.counters.get(*path).is_none_or(|count| *count == 0));
    assert_eq!(missed, [""; 0], "of {:#?}", summary.counters);
}

#[test]
fn a_seed_replays_exactly() {
    let hashes = |seeds: std::ops::Range<u64>| seeds.map(|seed| run_seed(seed).trace_hash);
    let first: Vec<_> = hashes(100..104).collect();
    let again = std::thread::spawn(move || hashes(100..104).collect::<Vec<_>>());
    assert_eq!(first, again.join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// A power loss tears a sector, and the open refuses until `recover` has run.
#[test]
fn a_pool_opens_after_a_recovery_over_torn_sectors() {
    let summary = run_seeds(69..70, 1, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    assert!(summary.counters["run.open_in_doubt_over_torn_sectors"] > 0);
}

/// A splice in a full pool waits for space, and its own read pins the zones that would give it.
#[test]
fn an_edit_does_not_wait_for_ever_for_zones_that_it_holds() {
    let summary = run_seeds(3037..3038, 1, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    assert!(summary.counters["store.edit_gave_way"] > 0);
}

/// Failed drives return during a loss check, and their members are rebuilt before it ends.
#[test]
fn chunks_stop_being_lost_even_if_the_rebuild_overtakes_their_review() {
    let summary = run_seeds(19364..19365, 1, |_, _| {});
    assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
    assert!(summary.counters["run.slip_failed_drive_read"] > 0);
}
