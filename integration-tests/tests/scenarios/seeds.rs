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
    "run.clock_set_back",
    "run.clock_set_forward",
    "run.code_changed",
    "run.code_changed_back",
    "run.controller_stall",
    "run.delete_prefix",
    "run.drain_drive",
    "run.drive_in_standby",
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
    "run.false_witness_refused_open.OldCopy",
    "run.false_witness_refused_open.RecentCopy",
    "run.false_witness_refused_open.Wiped",
    "run.fork_checked",
    "run.fork_lost_domains",
    "run.long_code",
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
    "store.block_written",
    "store.index_merged",
    "store.index_read",
    "store.index_table_failed",
    "store.index_table_written",
    "store.member_ended",
    "store.member_rebuilt",
    "store.move_outdated",
    "store.read_through_parity",
    "store.recovery_found_short_member",
    "store.segment_freed",
    "store.segment_narrowed",
    "store.state_recounted",
    "store.stripe_fell",
    "store.writer_awaited_table",
    "store.writer_paced",
];

/// Any change of the store or the workload gives each seed another course, so this goes on until
/// it has seen every path.
#[test]
fn seeds_pass_and_take_every_rare_path() {
    let mut missed = RARE_PATHS.to_vec();
    for first in (0..1000).step_by(10) {
        let summary = run_seeds(first..first + 10, 2, |_, _| {});
        assert!(summary.failures.is_empty(), "{:#?}", summary.failures);
        missed.retain(|path| summary.counters.get(*path).is_none_or(|count| *count == 0));
        if missed.is_empty() {
            return;
        }
    }
    panic!("no seed has taken {missed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let hashes = |seeds: std::ops::Range<u64>| seeds.map(|seed| run_seed(seed).trace_hash);
    let first: Vec<_> = hashes(100..104).collect();
    let again = std::thread::spawn(move || hashes(100..104).collect::<Vec<_>>());
    assert_eq!(first, again.join().unwrap());
    assert_ne!(first[0], first[1]);
}
