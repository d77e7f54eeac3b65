use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Fault, SimDrive, SimRack, SimSpec, Timing};
use crate::device::{Access, DeviceError, DriveSource, ZoneState, ZonedDevice};

const MIB: u64 = 1 << 20;

type Device = Arc<dyn ZonedDevice>;

fn small() -> SimSpec {
    SimSpec::new(8, 65536)
}

fn blocks(byte: u8, count: usize) -> Vec<Bytes> {
    vec![Bytes::from(vec![byte; count * 4096])]
}

async fn reopen(rack: &SimRack) -> Device {
    rack.open("a", Access::ReadWrite).await.unwrap()
}

async fn one_drive(seed: u64, spec: SimSpec) -> (SimRack, SimDrive, Device) {
    let rack = SimRack::new(seed);
    let drive = rack.add("a", spec);
    let device = reopen(&rack).await;
    (rack, drive, device)
}

async fn state(device: &Device, zone: usize) -> ZoneState {
    device.report_zones().await.unwrap()[zone].state
}

#[tokio::test(start_paused = true)]
async fn broken_zone_rules_are_rejected_and_recorded() {
    let spec = small().active_zones_max(2).conventional_zones(1);
    let (rack, drive, device) = one_drive(0, spec.last_zone_bytes(4096)).await;
    device.write(1, 0, blocks(1, 1)).await.unwrap();
    let in_flight = device.write(2, 0, blocks(2, 1));
    let refused = [
        (device.write(2, 4096, blocks(3, 1)), "in flight"),
        (device.reset(2), "in flight"),
        (device.finish(2), "in flight"),
        (device.write(3, 0, blocks(3, 1)), "too many"),
        (device.write(1, 0, blocks(3, 1)), "write pointer"),
        (device.write(1, 4096, vec!["a".into()]), "whole blocks"),
        (device.write(7, 0, blocks(3, 2)), "end of the zone"),
        (device.reset(0), "conventional"),
        (device.reset(8), "no such zone"),
    ];
    in_flight.await.unwrap();
    assert_eq!(rack.violations().len(), refused.len());
    for (request, rule) in refused {
        let error = request.await.unwrap_err();
        assert!(error.to_string().contains(rule), "{error}");
    }
    assert_eq!(drive.used_zones(), [(1, 4096), (2, 4096)]);
    device.finish(1).await.unwrap();
    device.write(3, 0, blocks(3, 1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_writer_excludes_everyone_and_readers_exclude_writers() {
    let (rack, _, device) = one_drive(0, small().forgets_pointers(true)).await;
    device.write(0, 0, blocks(1, 1)).await.unwrap();
    let refusal = rack.open("a", Access::ReadOnly).await;
    assert!(matches!(refusal, Err(DeviceError::InUse(_))));
    drop(device);
    let first = rack.open("a", Access::ReadOnly).await.unwrap();
    let second = rack.open("a", Access::ReadOnly).await.unwrap();
    assert_eq!(state(&second, 0).await, ZoneState::Full);
    assert!(first.reset(0).await.is_err());
    drop(first);
    assert!(rack.open("a", Access::ReadWrite).await.is_err());
    rack.power_loss();
    let _writer = reopen(&rack).await;
    assert!(matches!(second.flush().await, Err(DeviceError::Absent)));
    drop(second);
    assert!(rack.open("a", Access::ReadOnly).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn power_loss_keeps_what_was_flushed_and_does_anything_to_the_rest() {
    let mut tails = BTreeSet::new();
    let mut events = BTreeSet::new();
    for seed in 0..200 {
        let (rack, drive, device) = one_drive(seed, small()).await;
        for zone in 0..3 {
            device.write(zone, 0, blocks(1, 2)).await.unwrap();
        }
        // The write is in flight when the flush is sent, so the flush does not cover it.
        let write = device.write(0, 8192, blocks(2, 3));
        let flush = device.flush();
        write.await.and(flush.await).unwrap();
        device.reset(1).await.unwrap();
        device.finish(2).await.unwrap();
        rack.power_loss();
        let contents = drive.contents(0);
        assert_eq!(contents[..8192], [1; 8192]);
        assert!([vec![], vec![1; 8192]].contains(&drive.contents(1)));
        assert_eq!(drive.contents(2), [1; 8192]);
        let intact = contents[8192..].iter().all(|&byte| byte == 2);
        tails.insert((contents.len() / 4096 - 2, intact));
        events.extend(rack.events().into_keys());
    }
    assert_eq!(tails.len(), 7, "0 to 3 blocks, intact or not: {tails:?}");
    assert!(events.contains("UndoneReset") && events.contains("UndoneFinish"));
}

#[tokio::test(start_paused = true)]
async fn power_loss_tears_only_unflushed_sectors_and_only_if_the_spec_says_so() {
    for (tears, expected) in [(false, vec![]), (true, vec![2, 3])] {
        let mut torn = BTreeSet::new();
        for seed in 0..100 {
            let (rack, _, device) = one_drive(seed, small().tears_sectors(tears)).await;
            device.write(0, 0, blocks(1, 2)).await.unwrap();
            device.flush().await.unwrap();
            device.write(0, 8192, blocks(2, 2)).await.unwrap();
            rack.power_loss();
            let device = reopen(&rack).await;
            for block in 0..6 {
                if device.read(0, block * 4096, 4096).await.is_err() {
                    torn.insert(block);
                }
            }
        }
        assert_eq!(Vec::from_iter(torn), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drive_that_is_restored_from_a_fork_holds_what_it_did_then() {
    let (rack, drive, device) = one_drive(0, small()).await;
    device.write(0, 0, blocks(1, 1)).await.unwrap();
    let fork = rack.fork(1);
    device.reset(0).await.unwrap();
    device.write(1, 0, blocks(2, 1)).await.unwrap();
    drive.restore_from(&fork.drive("a"));
    assert!(matches!(device.flush().await, Err(DeviceError::Absent)));
    assert_eq!(drive.used_zones(), [(0, 4096)]);
    let read = reopen(&rack).await.read(0, 0, 4096).await;
    assert_eq!(read.unwrap(), vec![1; 4096]);
}

#[tokio::test(start_paused = true)]
async fn power_goes_at_the_chosen_request_and_a_fork_is_unharmed() {
    let (rack, _, device) = one_drive(0, small()).await;
    rack.power_off_after(2);
    device.write(0, 0, blocks(1, 1)).await.unwrap();
    let fork = rack.fork(1);
    assert!(matches!(device.flush().await, Err(DeviceError::Absent)));
    rack.powered_off().await;
    assert!(rack.open("a", Access::ReadWrite).await.is_err());
    rack.drive("a").overwrite(0, 0, &[9; 4096]);
    assert_eq!(fork.drive("a").contents(0), [1; 4096]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_may_land_and_closes_the_zone_until_a_reset() {
    for (fault, landed) in [
        (Fault::WriteError, 0),
        (Fault::TornWrite, 4096),
        (Fault::LandedWriteError, 8192),
    ] {
        let (rack, drive, device) = one_drive(0, small()).await;
        drive.inject(fault, 1);
        assert!(device.write(0, 0, blocks(1, 2)).await.is_err());
        assert_eq!(drive.contents(0), vec![1; landed]);
        assert!(device.write(0, landed as u64, blocks(1, 1)).await.is_err());
        assert_eq!(rack.violations().len(), 1);
        device.reset(0).await.unwrap();
        device.write(0, 0, blocks(1, 2)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_flush_moves_pointers_back_but_not_below_the_last_good_one() {
    let mut lengths = BTreeSet::new();
    for seed in 0..50 {
        let (rack, drive, device) = one_drive(seed, small()).await;
        device.write(0, 0, blocks(1, 1)).await.unwrap();
        device.flush().await.unwrap();
        device.write(0, 4096, blocks(2, 1)).await.unwrap();
        drive.inject(Fault::FlushError, 1);
        assert!(device.flush().await.is_err());
        assert!(device.write(0, 8192, blocks(3, 1)).await.is_err());
        assert!(rack.violations().is_empty());
        lengths.insert(drive.contents(0).len());
    }
    assert_eq!(lengths, [4096, 8192].into());
}

#[tokio::test(start_paused = true)]
async fn damage_shows_in_reads() {
    let (_, drive, device) = one_drive(0, small()).await;
    device.write(0, 0, blocks(1, 2)).await.unwrap();
    let (_, offset) = drive.rot().unwrap();
    assert_ne!(device.read(0, 0, 8192).await.unwrap()[offset as usize], 1);
    drive.inject(Fault::MisdirectedWrite, 1);
    device.write(1, 0, blocks(2, 2)).await.unwrap();
    assert_eq!(device.read(0, 0, 8192).await.unwrap(), vec![2; 8192]);
    assert_ne!(device.read(1, 0, 8192).await.unwrap(), vec![2; 8192]);
    drive.make_unreadable(0, 4096);
    assert!(device.read(0, 0, 8192).await.is_err());
    drive.make_zone_read_only(0);
    assert!(device.reset(0).await.is_err());
    assert!(device.read(0, 0, 4096).await.is_ok());
    drive.take_zone_offline(0);
    assert!(device.read(0, 0, 4096).await.is_err());
    assert_eq!(state(&device, 0).await, ZoneState::Offline);
}

#[tokio::test(start_paused = true)]
async fn writing_a_bad_block_mends_it() {
    let (_, drive, device) = one_drive(0, small()).await;
    drive.make_unreadable(0, 0);
    drive.make_unreadable(0, 4096);
    device.write(0, 0, blocks(1, 1)).await.unwrap();
    assert_eq!(device.read(0, 0, 4096).await.unwrap(), vec![1; 4096]);
    assert!(device.read(0, 4096, 4096).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn reads_past_the_pointer_give_stale_or_arbitrary_bytes() {
    let (_, _, device) = one_drive(0, small()).await;
    device.write(0, 0, blocks(7, 1)).await.unwrap();
    device.reset(0).await.unwrap();
    let reads = join_all((0..30).map(|_| device.read(0, 0, 4096))).await;
    let seen: BTreeSet<_> = reads.into_iter().map(|read| read.unwrap()[0]).collect();
    assert_eq!(seen, [0, 7, 0xff].into());
}

#[tokio::test(start_paused = true)]
async fn a_request_outlives_its_future_and_waits_out_a_hang() {
    let (rack, drive, device) = one_drive(0, small().timing(Timing::Epmr)).await;
    drive.hang();
    let write = device.write(0, 0, blocks(1, 1));
    assert!(timeout(Duration::from_secs(60), write).await.is_err());
    assert!(drive.used_zones().is_empty());
    let (flush, ()) = tokio::join!(device.flush(), async {
        sleep(Duration::from_secs(60)).await;
        drive.resume();
    });
    flush.and(device.flush().await).unwrap();
    drive.vanish();
    assert!(rack.open("a", Access::ReadWrite).await.is_err());
    drive.reappear();
    assert!(device.read(0, 0, 4096).await.is_err());
    let read = reopen(&rack).await.read(0, 0, 4096).await;
    assert_eq!(read.unwrap(), vec![1; 4096]);
}

/// MB/s of `jobs` writers that each append `size` bytes at a time to a zone near the middle.
async fn write_rate(timing: Timing, jobs: u32, size: u64) -> f64 {
    let spec = SimSpec::smr_30tb().timing(timing).deduplicate(true);
    let (_, _, device) = one_drive(0, spec).await;
    let device = &device;
    let data = &blocks(1, size as usize / 4096);
    let bytes_per_job = 128 * MIB / u64::from(jobs);
    let start = Instant::now();
    join_all((0..jobs).map(|job| async move {
        for offset in (0..bytes_per_job).step_by(size as usize) {
            let zone = 111_760 / 2 - jobs / 2 + job;
            device.write(zone, offset, data.clone()).await.unwrap();
        }
    }))
    .await;
    (128 * MIB) as f64 / 1e6 / start.elapsed().as_secs_f64()
}

/// The rates are from D. Gerstein, "Scaling 30TB+ SMR", MSST 2026.
#[tokio::test(start_paused = true)]
async fn raw_writes_give_the_published_single_drive_rates() {
    for (timing, jobs, published) in [
        (Timing::Epmr, 1, 215.0),
        (Timing::Epmr, 16, 112.0),
        (Timing::Hamr, 1, 231.0),
        (Timing::Hamr, 16, 192.0),
    ] {
        let rate = write_rate(timing, jobs, MIB).await;
        let error = (rate / published - 1.0_f64).abs();
        assert!(error < 0.05, "{timing:?}, {jobs} jobs: {rate} MB/s");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_shorter_than_a_tick_run_at_the_media_rate_and_no_faster() {
    let rate = write_rate(Timing::Epmr, 1, 16384).await;
    assert!((212.0..=215.0).contains(&rate), "{rate} MB/s");
}

#[tokio::test(start_paused = true)]
async fn each_request_costs_what_the_model_says() {
    let spec = SimSpec::new(101, 256 * MIB).finish_pads(true);
    let (_, drive, device) = one_drive(0, spec.timing(Timing::Epmr)).await;
    let mut before = Duration::ZERO;
    let mut assert_cost_ms = |expected: f64| {
        let busy = drive.counters().busy_time;
        let cost = (busy - std::mem::replace(&mut before, busy)).as_secs_f64() * 1e3;
        assert!((cost - expected).abs() < 0.01, "{cost} ms, not {expected}");
    };
    let first_ms = MIB as f64 / 260e3;
    let last_ms = MIB as f64 / 170e3;
    device.write(0, 0, blocks(1, 256)).await.unwrap();
    assert_cost_ms(4.5 + first_ms);
    device.flush().await.and(device.flush().await).unwrap();
    assert_cost_ms(8.33);
    device.write(0, MIB, blocks(1, 256)).await.unwrap();
    assert_cost_ms(first_ms);
    device.read(0, 3 * MIB, 1 << 20).await.unwrap();
    assert_cost_ms(2.0 * first_ms);
    device.read(100, 4 * MIB, 1 << 20).await.unwrap();
    assert_cost_ms(4.16 + 0.3 + 13.3 * (100.0_f64 / 101.0).sqrt() + last_ms);
    device.finish(0).await.unwrap();
    assert_cost_ms(254.0 * first_ms);
    device.finish(0).await.unwrap();
    assert_cost_ms(2.0);
    device.report_zones().await.unwrap();
    assert_cost_ms(101.0 * 0.025);
    drive.slow_down(10.0);
    device.reset(0).await.unwrap();
    assert_cost_ms(20.0);
    assert_eq!(drive.counters().seeks, 3);
}
