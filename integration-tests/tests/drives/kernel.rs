//! What only a kernel of our own can show. `real-kernel` runs these in its virtual machines.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use chunkserver::device::{Access, DeviceError, Engine, ZoneState};
use futures::future::try_join_all;

use crate::beds::{Bed, assert_rejected, noise, state};

const ENGINES: [Engine; 2] = [Engine::Uring, Engine::Threads];

fn sysfs(bed: &Bed) -> PathBuf {
    PathBuf::from("/sys/block").join(bed.path().file_name().unwrap())
}

#[tokio::test]
#[ignore = "erases a zoned block device"]
async fn a_zone_whose_write_failed_works_again_after_a_reset() {
    for engine in ENGINES {
        let bed = Bed::block_device(engine).await;
        let (drive, zones, _) = bed.blank().await;
        let (zone, data) = (zones[0], noise(1, 8192));
        // A write behind the drive's back moves the pointer, so the kernel fails the next one.
        let sectors = fs::read_to_string(sysfs(&bed).join("queue/chunk_sectors")).unwrap();
        let start = u64::from(zone) * sectors.trim().parse::<u64>().unwrap() * 512;
        let intruder = File::options().write(true).open(bed.path()).unwrap();
        intruder.write_all_at(&[1; 4096], start).unwrap();
        intruder.sync_all().unwrap();

        let failed = drive.write(zone, 0, vec![data.clone()]).await;
        assert!(matches!(failed, Err(DeviceError::Io(_))), "{failed:?}");
        assert_rejected(drive.write(zone, 0, vec![data.clone()]).await);
        drive.finish(zone).await.unwrap();
        drive.reset(zone).await.unwrap();
        drive.write(zone, 0, vec![data.clone()]).await.unwrap();
        assert!(drive.read(zone, 0, data.len()).await.unwrap() == data);
    }
}

#[tokio::test]
#[ignore = "erases and pulls a SCSI drive"]
async fn a_pulled_drive_is_absent_to_every_request_and_returns_with_its_data() {
    for (request, engine) in [0, 0, 1, 1, 2, 3, 4, 5]
        .into_iter()
        .zip(ENGINES.iter().cycle())
    {
        let bed = Bed::block_device(*engine).await;
        let (drive, zones, _) = bed.blank().await;
        let (zone, data) = (zones[0], noise(request, 4096));
        drive.write(zone, 0, vec![data.clone()]).await.unwrap();
        let device = sysfs(&bed).join("device").canonicalize().unwrap();
        let host = device.ancestors().nth(2).unwrap();
        fs::write(device.join("delete"), "1").unwrap();
        let error = match request {
            0 => drive.read(zone, 0, 4096).await.err(),
            1 => drive.write(zone, 4096, vec![data.clone()]).await.err(),
            2 => drive.flush().await.err(),
            3 => drive.reset(zone).await.err(),
            4 => drive.finish(zone).await.err(),
            _ => drive.report_zones().await.err(),
        };
        assert!(matches!(error, Some(DeviceError::Absent)), "{error:?}");
        drop(drive);
        let error = bed.try_open(Access::ReadWrite).await;
        assert!(matches!(error.err(), Some(DeviceError::Absent)));

        let scan = host.join("scsi_host").join(host.file_name().unwrap());
        fs::write(scan.join("scan"), "- - -").unwrap();
        while let Err(DeviceError::Absent) = bed.try_open(Access::ReadOnly).await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        assert!(bed.open().await.read(zone, 0, 4096).await.unwrap() == data);
    }
}

#[tokio::test]
#[ignore = "fills the filesystem at SMALL_FILESYSTEM"]
async fn a_full_host_is_named_and_a_reset_makes_room() {
    for engine in ENGINES {
        let bed = Bed::file_in(std::env::var("SMALL_FILESYSTEM").unwrap(), engine).await;
        let (drive, zones, capacity) = bed.blank().await;
        let data = noise(1, capacity);
        let mut zones = zones.into_iter();
        let (zone, error) = loop {
            let zone = zones.next().expect("the filesystem fills first");
            if let Err(error) = drive.write(zone, 0, vec![data.clone()]).await {
                break (zone, error);
            }
        };
        assert!(matches!(error, DeviceError::HostFull), "{error:?}");
        drive.finish(zone + 1).await.unwrap();
        drive.flush().await.unwrap();
        drop(drive);

        let drive = bed.open().await;
        assert_eq!(state(&drive, zone).await, ZoneState::Full);
        assert!(drive.read(0, 0, capacity).await.unwrap() == data);
        drive.reset(0).await.unwrap();
        drive.write(0, 0, vec![data]).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "freezes the filesystem at SMALL_FILESYSTEM"]
async fn a_hung_drive_holds_up_no_other_and_stays_locked_until_its_writes_end() {
    let mount = std::env::var("SMALL_FILESYSTEM").unwrap();
    let fsfreeze = |action| {
        let status = Command::new("fsfreeze").args([action, &*mount]).status();
        assert!(status.unwrap().success());
    };
    for engine in ENGINES {
        let hung_bed = Bed::file_in(&mount, engine).await;
        let (hung, zones, _) = hung_bed.blank().await;
        let write_all = |offset| {
            let write = |&zone| hung.write(zone, offset, vec![noise(1, 4096)]);
            try_join_all(zones.iter().map(write))
        };
        write_all(0).await.unwrap();
        fsfreeze("--freeze");
        let stuck = tokio::time::timeout(Duration::from_millis(300), write_all(4096)).await;
        assert!(stuck.is_err());
        drop(hung);

        let healthy_bed = Bed::file_in("/tmp", engine).await;
        let (healthy, data) = (healthy_bed.open().await, noise(2, 1 << 20));
        healthy.write(0, 0, vec![data.clone()]).await.unwrap();
        assert!(healthy.read(0, 0, data.len()).await.unwrap() == data);

        let error = hung_bed.try_open(Access::ReadOnly).await.err();
        assert!(matches!(error, Some(DeviceError::InUse(_))), "{error:?}");
        fsfreeze("--unfreeze");
        hung_bed.open().await;
    }
}

#[tokio::test]
#[ignore = "uses up the process's descriptors, so it must run alone"]
async fn a_process_without_a_free_descriptor_still_reads_and_writes() {
    let bed = Bed::file_in("/tmp", Engine::Uring).await;
    let (drive, data) = (bed.open().await, noise(1, 8192));
    let file = File::open(bed.path()).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| file.try_clone().ok()).collect();
    drive.write(0, 0, vec![data.clone()]).await.unwrap();
    assert!(drive.read(0, 0, data.len()).await.unwrap() == data);
    drop(hoard);
}
