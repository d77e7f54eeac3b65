//! What is particular to emulated drives.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use chunkserver::device::{Access, DeviceError, DriveSource, Engine, Paths, ZoneState};

use crate::beds::{Bed, ZONE_BYTES, assert_rejected, emulation, noise, state};

const TABLE_START: u64 = 4096;
const DATA_START: u64 = 1 << 20;

fn edit(bed: &Bed) -> File {
    File::options().write(true).open(bed.path()).unwrap()
}

#[tokio::test]
async fn a_reset_gives_the_space_back_and_the_zone_reads_as_zeros() {
    let bed = Bed::file_in("/dev/shm", Engine::Auto).await;
    let allocated = || fs::metadata(bed.path()).unwrap().blocks() * 512;
    let blank = allocated();
    let drive = bed.open().await;
    drive.write(3, 0, vec![noise(1, 4 << 20)]).await.unwrap();
    assert!(allocated() >= blank + (4 << 20));
    drive.reset(3).await.unwrap();
    assert_eq!(allocated(), blank);
    assert!(drive.read(3, 0, 8192).await.unwrap() == vec![0; 8192]);
}

#[tokio::test]
async fn a_used_zone_is_full_after_reopening() {
    let bed = Bed::file(Engine::Auto).await;
    let drive = bed.open().await;
    drive.write(19, 0, vec![noise(1, 4096)]).await.unwrap();
    drop(drive);
    let drive = bed.open().await;
    assert_eq!(state(&drive, 19).await, ZoneState::Full);
    assert_rejected(drive.write(19, 4096, vec![noise(1, 4096)]).await);
}

#[tokio::test]
async fn a_change_to_one_entry_keeps_the_rest_of_a_table_of_several_blocks() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = directory.path().join("drive");
    let paths = Paths::new([&path]);
    let emulation = emulation().zones(2100).zone_bytes(64 << 10);
    paths.prepare(Some(emulation), false).await.unwrap();
    let name = paths.names().remove(0);
    let open = async || paths.open(&name, Access::ReadWrite).await.unwrap();
    for zones in [[0, 1023, 1024, 1500], [1, 1025, 2047, 2099]] {
        let drive = open().await;
        for zone in zones {
            drive.finish(zone).await.unwrap();
        }
        drive.reset(1500).await.unwrap();
        drive.reset(1).await.unwrap();
    }

    let used = [0, 1023, 1024, 1025, 2047, 2099];
    let mut expected = [*b"free"; 3072];
    used.iter().for_each(|&zone| expected[zone] = *b"USED");
    let mut table = [0; 3 * 4096];
    let file = File::open(&path).unwrap();
    file.read_exact_at(&mut table, TABLE_START).unwrap();
    assert!(table == expected.as_flattened());
    let report = open().await.report_zones().await.unwrap();
    let full = (0..2100).filter(|&zone| report[zone].state == ZoneState::Full);
    assert_eq!(full.collect::<Vec<_>>(), used);
}

#[tokio::test]
async fn bytes_that_outlived_their_mark_never_show() {
    let bed = Bed::file(Engine::Auto).await;
    let zone = DATA_START + 2 * ZONE_BYTES;
    edit(&bed).write_all_at(&noise(1, 8192), zone).unwrap();
    let drive = bed.open().await;
    assert!(drive.read(2, 0, 8192).await.unwrap() == vec![0; 8192]);
    drive.write(2, 0, vec![noise(2, 4096)]).await.unwrap();
    assert!(drive.read(2, 4096, 4096).await.unwrap() == vec![0; 4096]);
}

#[tokio::test]
async fn damage_to_the_table_hides_no_data() {
    for damage in [noise(1, 4096), vec![0; 4096].into()] {
        let bed = Bed::file(Engine::Auto).await;
        let (drive, data) = (bed.open().await, noise(2, 4096));
        drive.write(5, 0, vec![data.clone()]).await.unwrap();
        drop(drive);
        edit(&bed).write_all_at(&damage, TABLE_START).unwrap();
        assert!(bed.open().await.read(5, 0, 4096).await.unwrap() == data);
    }
}

#[tokio::test]
async fn a_file_that_is_overwritten_or_cut_short_is_refused_with_the_cause() {
    for (length, overwritten, cause) in [
        (None, 0..65_536, "overwritten"),
        (None, 16..65_536, "label is damaged"),
        (Some(0), 0..0, "holds no emulated drive"),
        (Some(100), 0..0, "holds no emulated drive"),
        (Some(4096), 0..0, "truncated"),
        (Some(20 * ZONE_BYTES), 0..0, "truncated"),
    ] {
        let bed = Bed::file(Engine::Auto).await;
        let (file, damage) = (edit(&bed), noise(1, overwritten.len()));
        file.write_all_at(&damage, overwritten.start as u64)
            .unwrap();
        if let Some(length) = length {
            file.set_len(length).unwrap();
        }
        let error = bed.try_open(Access::ReadWrite).await.err();
        let named = matches!(&error, Some(DeviceError::Unsuitable(text)) if text.contains(cause));
        assert!(named, "{cause}: {error:?}");
    }
}

#[tokio::test]
async fn a_file_that_goes_while_it_is_open_is_absent_for_good() {
    let deleted: fn(&Bed) = |bed| fs::remove_file(bed.path()).unwrap();
    let cut_short: fn(&Bed) = |bed| edit(bed).set_len(0).unwrap();
    for lose in [deleted, cut_short] {
        for parent in ["/dev/shm", env!("CARGO_TARGET_TMPDIR")] {
            let bed = Bed::file_in(parent, Engine::Auto).await;
            let drive = bed.open().await;
            drive.write(0, 0, vec![noise(1, 4096)]).await.unwrap();
            lose(&bed);
            assert!(matches!(drive.flush().await, Err(DeviceError::Absent)));
            let read = drive.read(0, 0, 4096).await;
            assert!(matches!(read, Err(DeviceError::Absent)));
        }
    }
}

#[tokio::test]
async fn a_file_that_is_overwritten_while_it_is_open_takes_no_new_zone() {
    let bed = Bed::file(Engine::Auto).await;
    let drive = bed.open().await;
    edit(&bed).write_all_at(&noise(1, 65_536), 0).unwrap();
    let write = drive.write(0, 0, vec![noise(2, 4096)]).await;
    assert!(matches!(write, Err(DeviceError::Absent)));
}

#[tokio::test]
async fn dropping_the_drive_frees_its_lock_at_once() {
    for engine in [Engine::Auto, Engine::Threads] {
        let bed = Bed::file(engine).await;
        for zone in 0..20 {
            let drive = bed.open().await;
            drive.write(zone, 0, vec![noise(1, 4096)]).await.unwrap();
            drive.read(zone, 0, 4096).await.unwrap();
            let other = edit(&bed);
            assert!(other.try_lock().is_err());
            drop(drive);
            other.try_lock().unwrap();
        }
    }
}

#[tokio::test]
async fn readers_share_a_file_and_leave_it_as_it_was() {
    let bed = Bed::file(Engine::Auto).await;
    let modified = || fs::metadata(bed.path()).unwrap().modified().unwrap();
    edit(&bed).set_modified(std::time::UNIX_EPOCH).unwrap();
    let first = bed.try_open(Access::ReadOnly).await.unwrap();
    let second = bed.try_open(Access::ReadOnly).await.unwrap();
    first.flush().await.unwrap();
    drop((first, second));
    assert_eq!(modified(), std::time::UNIX_EPOCH);
}

#[test]
fn engines_are_named_as_in_the_configuration() {
    for name in ["auto", "uring", "threads"] {
        assert_eq!(name.parse::<Engine>().unwrap().to_string(), name);
    }
    let error = "aio".parse::<Engine>().unwrap_err().to_string();
    assert!(
        error.contains("aio") && error.contains("threads"),
        "{error}"
    );
}
