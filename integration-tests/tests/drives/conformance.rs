//! What every kind of drive must do alike.

use bytes::Bytes;
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::device::{Access, DeviceError, Engine, ZoneState};
use futures::future::try_join_all;

use crate::beds::{Bed, ZONE_BYTES, assert_rejected, noise, state};

fn spec() -> SimSpec {
    SimSpec::new(20, ZONE_BYTES).timing(Timing::Epmr)
}

fn block() -> Vec<Bytes> {
    vec![noise(0, 4096)]
}

async fn appends_move_the_pointer_and_read_back_by_any_range(bed: Bed) {
    let (drive, zones, _) = bed.blank().await;
    let (zone, data) = (zones[1], noise(1, 40_960));
    let first = vec![data.slice(..4096), data.slice(4096..16_384)];
    drive.write(zone, 0, first).await.unwrap();
    let second = vec![data.slice(16_384..)];
    drive.write(zone, 16_384, second).await.unwrap();
    let write_pointer = 40_960;
    assert_eq!(
        state(&drive, zone).await,
        ZoneState::Active { write_pointer }
    );
    for range in [0..40_960, 4096..8192, 12_288..20_480] {
        let read = drive.read(zone, range.start as u64, range.len()).await;
        assert!(read.unwrap() == data[range]);
    }
    let past_the_pointer = drive.read(zone, write_pointer, 8192).await.unwrap();
    assert_eq!(past_the_pointer.len(), 8192);
    assert_eq!(state(&drive, zones[0]).await, ZoneState::Empty);
    assert_eq!(state(&drive, zones[2]).await, ZoneState::Empty);
}

/// Such writes pass the kernel's limits on a request's size, its segments and its vectors.
async fn one_write_of_one_part_or_of_many_fills_a_zone_in_order(bed: Bed) {
    let (drive, zones, capacity) = bed.blank().await;
    let (first, last) = (zones[0], *zones.last().unwrap());
    let data = noise(2, capacity + 1).slice(1..);
    drive.write(first, 0, vec![data.clone()]).await.unwrap();
    let aligned = drive.read(first, 0, capacity).await.unwrap();
    assert!(aligned == data);
    let starts = (0..capacity).step_by(4096).rev();
    let parts: Vec<_> = starts.map(|at| aligned.slice(at..at + 4096)).collect();
    drive.write(last, 0, parts.clone()).await.unwrap();
    assert!(drive.read(last, 0, capacity).await.unwrap() == parts.concat());
    for zone in [first, last] {
        assert_eq!(state(&drive, zone).await, ZoneState::Full);
        assert_rejected(drive.write(zone, capacity as u64, block()).await);
        assert_rejected(drive.write(zone, 0, block()).await);
    }
}

async fn a_request_that_breaks_a_rule_is_rejected_and_changes_nothing(bed: Bed) {
    let (drive, zones, capacity) = bed.blank().await;
    let (zone, beyond) = (zones[0], zones.last().unwrap() + 1);
    drive.write(zone, 0, block()).await.unwrap();
    let before = drive.report_zones().await.unwrap();
    for (zone, offset, length) in [
        (zone, 0, 4096),
        (zone, 8192, 4096),
        (zone, 4096, 512),
        (zone, 4096, 0),
        (zone, 4096, capacity),
        (zone, !4095, 4096),
        (zones[1], 4096, 4096),
        (beyond, 0, 4096),
    ] {
        assert_rejected(
            drive
                .write(zone, offset, vec![vec![1; length].into()])
                .await,
        );
    }
    assert_rejected(drive.write(zone, 4096, vec![noise(1, 2048); 2]).await);
    assert_rejected(drive.read(zone, 512, 4096).await);
    assert_rejected(drive.read(zone, 0, 100).await);
    assert_rejected(drive.read(zone, 4096, capacity).await);
    assert_rejected(drive.read(zone, 4096, !4095).await);
    assert_rejected(drive.read(beyond, 0, 4096).await);
    assert_rejected(drive.reset(beyond).await);
    assert_rejected(drive.finish(u32::MAX).await);
    for conventional in 0..zone {
        assert_rejected(drive.reset(conventional).await);
    }
    assert_eq!(drive.report_zones().await.unwrap(), before);
    drive.write(zone, 4096, block()).await.unwrap();
}

async fn a_zone_with_a_write_in_flight_takes_no_second_change(bed: Bed) {
    let (drive, zones, _) = bed.blank().await;
    for zone in zones {
        let mut first = drive.write(zone, 0, vec![noise(3, 1 << 20)]);
        if futures::poll!(&mut first).is_pending() {
            assert_rejected(drive.write(zone, 1 << 20, block()).await);
            assert_rejected(drive.reset(zone).await);
            assert_rejected(drive.finish(zone).await);
            return first.await.unwrap();
        }
    }
    panic!("no write was ever in flight");
}

async fn finishing_keeps_the_data_and_resetting_empties_only_that_zone(bed: Bed) {
    let (drive, zones, _) = bed.blank().await;
    for &zone in &zones[..3] {
        let data = noise(zone.into(), 8192);
        drive.write(zone, 0, vec![data]).await.unwrap();
    }
    // Each is done twice: a finish of a full zone and a reset of an empty one are allowed.
    for _ in 0..2 {
        drive.finish(zones[0]).await.unwrap();
        drive.reset(zones[1]).await.unwrap();
        drive.finish(zones[3]).await.unwrap();
    }
    assert_eq!(state(&drive, zones[0]).await, ZoneState::Full);
    assert_eq!(state(&drive, zones[1]).await, ZoneState::Empty);
    assert_eq!(state(&drive, zones[3]).await, ZoneState::Full);
    assert_rejected(drive.write(zones[0], 8192, block()).await);
    drive.write(zones[1], 0, block()).await.unwrap();
    assert!(drive.read(zones[1], 0, 4096).await.unwrap() == block()[0]);
    for zone in [zones[0], zones[2]] {
        assert!(drive.read(zone, 0, 8192).await.unwrap() == noise(zone.into(), 8192));
    }
}

async fn as_many_zones_as_may_be_active_are_written_at_once(bed: Bed) {
    let (drive, zones, _) = bed.blank().await;
    let limit = drive.info().active_zones_max.unwrap_or(16) as usize;
    let append = async |&zone: &u32| {
        let data = noise(zone.into(), 3 * 16_384);
        for at in (0..data.len()).step_by(16_384) {
            let part = data.slice(at..at + 16_384);
            drive.write(zone, at as u64, vec![part]).await?;
        }
        assert!(drive.read(zone, 0, data.len()).await? == data);
        Ok::<_, DeviceError>(())
    };
    let (active, next) = zones.split_at(limit);
    try_join_all(active.iter().map(append)).await.unwrap();
    // An SMR drive closes another zone by itself; a ZNS drive refuses, and changes nothing.
    match drive.write(next[0], 0, block()).await {
        Ok(()) => drive.reset(next[0]).await.unwrap(),
        refusal => assert_rejected(refusal),
    }
    drive.finish(active[0]).await.unwrap();
    drive.reset(active[1]).await.unwrap();
    try_join_all(next[..2].iter().map(append)).await.unwrap();
}

async fn flushed_writes_resets_and_finishes_outlive_the_handle(bed: Bed) {
    let (drive, zones, _) = bed.blank().await;
    let serial = drive.info().serial.clone();
    for &zone in &zones[..2] {
        drive.write(zone, 0, block()).await.unwrap();
    }
    drive.reset(zones[1]).await.unwrap();
    drive.finish(zones[2]).await.unwrap();
    drive.flush().await.unwrap();
    drop(drive);

    let drive = bed.open().await;
    assert!(!serial.is_empty() && drive.info().serial == serial);
    let active = ZoneState::Active {
        write_pointer: 4096,
    };
    assert!([active, ZoneState::Full].contains(&state(&drive, zones[0]).await));
    assert_eq!(state(&drive, zones[1]).await, ZoneState::Empty);
    assert_eq!(state(&drive, zones[2]).await, ZoneState::Full);
    assert!(drive.read(zones[0], 0, 4096).await.unwrap() == block()[0]);
}

async fn a_writer_has_the_drive_to_itself_and_a_reader_changes_nothing(bed: Bed) {
    let assert_in_use = async |access| {
        let error = bed.try_open(access).await.err();
        assert!(matches!(error, Some(DeviceError::InUse(_))), "{error:?}");
    };
    let (writer, zones, _) = bed.blank().await;
    writer.write(zones[0], 0, block()).await.unwrap();
    tokio::join!(
        assert_in_use(Access::ReadWrite),
        assert_in_use(Access::ReadOnly)
    );
    drop(writer);

    let reader = bed.try_open(Access::ReadOnly).await.unwrap();
    assert_in_use(Access::ReadWrite).await;
    let before = reader.report_zones().await.unwrap();
    assert_rejected(reader.write(zones[1], 0, block()).await);
    assert_rejected(reader.reset(zones[0]).await);
    assert_rejected(reader.finish(zones[1]).await);
    reader.flush().await.unwrap();
    assert_eq!(reader.report_zones().await.unwrap(), before);
    assert!(reader.read(zones[0], 0, 4096).await.unwrap() == block()[0]);
}

async fn an_abandoned_write_cannot_land_after_the_next_open(bed: Bed) {
    let (drive, zones, capacity) = bed.blank().await;
    drive.write(zones[0], 0, block()).await.unwrap();
    let rest = vec![vec![9; capacity - 4096].into()];
    let _ = futures::poll!(drive.write(zones[0], 4096, rest));
    drop(drive);

    let (drive, ..) = bed.blank().await;
    let data = noise(4, 1 << 20);
    drive.write(zones[0], 0, vec![data.clone()]).await.unwrap();
    drive.flush().await.unwrap();
    assert!(drive.read(zones[0], 0, data.len()).await.unwrap() == data);
}

macro_rules! suite {
    ($(#[$attribute:meta])? $name:ident, $bed:expr) => {
        mod $name {
            use super::*;

            suite!(@tests [$(#[$attribute])?] $bed;
                appends_move_the_pointer_and_read_back_by_any_range
                one_write_of_one_part_or_of_many_fills_a_zone_in_order
                a_request_that_breaks_a_rule_is_rejected_and_changes_nothing
                a_zone_with_a_write_in_flight_takes_no_second_change
                finishing_keeps_the_data_and_resetting_empties_only_that_zone
                as_many_zones_as_may_be_active_are_written_at_once
                flushed_writes_resets_and_finishes_outlive_the_handle
                a_writer_has_the_drive_to_itself_and_a_reader_changes_nothing
                an_abandoned_write_cannot_land_after_the_next_open
            );
        }
    };
    (@tests $attributes:tt $bed:expr; $($check:ident)*) => {
        $(suite!(@test $attributes $bed; $check);)*
    };
    (@test [$(#[$attribute:meta])?] $bed:expr; $check:ident) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $check() {
            super::$check($bed.await).await;
        }
    };
}

// `Auto` is io_uring here, unless the host forbids it. The virtual machines insist on it.
suite!(file_auto, Bed::file(Engine::Auto));
suite!(file_threads, Bed::file(Engine::Threads));
suite!(tmpfs_auto, Bed::file_in("/dev/shm", Engine::Auto));
suite!(
    simulated_smr,
    Bed::simulated(spec().conventional_zones(2).rotational(true))
);
suite!(simulated_zns, Bed::simulated(spec().active_zones_max(14)));
suite!(
    #[ignore = "needs io_uring: real-kernel runs it"]
    tmpfs_uring,
    Bed::file_in("/tmp", Engine::Uring)
);
suite!(
    #[ignore = "erases a block device: real-kernel runs it"]
    block_uring,
    Bed::block_device(Engine::Uring)
);
suite!(
    #[ignore = "erases a block device: real-kernel runs it"]
    block_threads,
    Bed::block_device(Engine::Threads)
);
