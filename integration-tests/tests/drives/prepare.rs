//! Naming drives, and readying them for formatting.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use chunkserver::ErrorKind;
use chunkserver::device::{Access, DeviceError, DriveSource, Emulation, Engine, Paths, ZoneState};

use crate::beds::{Bed, ZONE_BYTES, emulation, noise, state};

/// Prepares a missing file and then `paths`, expects a refusal, and sees that none was created.
async fn refusal(paths: &[&Path], force: bool) -> String {
    let directory = tempfile::tempdir().unwrap();
    let missing = directory.path().join("missing");
    let paths = Paths::new([&*missing].iter().chain(paths));
    let error = paths.prepare(Some(emulation()), force).await.unwrap_err();
    assert!(!missing.exists(), "{error}");
    error.to_string()
}

#[track_caller]
fn assert_says(message: String, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

async fn geometry(path: &Path, emulation: Emulation) -> (usize, u64) {
    let paths = Paths::new([path]);
    paths.prepare(Some(emulation), false).await.unwrap();
    let drive = paths.open(&paths.names()[0], Access::ReadOnly).await;
    let zones = drive.unwrap().report_zones().await.unwrap();
    (zones.len(), zones[0].capacity)
}

#[tokio::test]
async fn a_missing_file_becomes_a_sparse_drive_that_undo_removes() {
    let directory = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| directory.path().join(name));
    assert_eq!(geometry(&old, Emulation::new()).await, (256, 256 << 20));
    assert!(fs::metadata(&old).unwrap().blocks() * 512 < 4 << 20);
    let paths = Paths::new([&old, &new]);
    let prepared = paths.prepare(Some(emulation()), false).await.unwrap();
    assert!(new.exists());
    prepared.undo();
    assert!(old.exists() && !new.exists());
}

#[tokio::test]
async fn a_blank_file_keeps_its_size_and_a_blank_drive_what_is_not_set() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(OsStr::from_bytes(b"not \xff UTF-8"));
    let file = File::create(&path).unwrap();
    file.write_all_at(&[0; 5000], 0).unwrap();
    file.set_len(41 << 20).unwrap();
    let sized = |bytes| Emulation::new().zone_bytes(bytes);
    assert_eq!(geometry(&path, sized(1 << 20)).await, (40, 1 << 20));
    assert_eq!(geometry(&path, Emulation::new()).await, (40, 1 << 20));
    assert_eq!(geometry(&path, sized(1_000_000)).await, (40, 999_424));
}

#[tokio::test]
async fn a_drive_named_twice_is_refused_even_by_force() {
    let bed = Bed::file(Engine::Auto).await;
    let drive = bed.path();
    let [soft, hard, new, here] = ["soft", "hard", "new", "here"].map(|n| drive.with_file_name(n));
    symlink(&drive, &soft).unwrap();
    symlink(".", &here).unwrap();
    fs::hard_link(&drive, &hard).unwrap();
    for pair in [
        [&drive, &drive],
        [&drive, &soft],
        [&drive, &hard],
        [&drive, &drive.with_file_name("dri*")],
        [&new, &here.join("new")],
    ] {
        let message = refusal(&pair.map(PathBuf::as_path), true).await;
        assert_says(message, &["named twice", pair[0].to_str().unwrap()]);
    }
}

#[tokio::test]
async fn a_drive_in_use_is_refused_even_by_force() {
    let bed = Bed::file(Engine::Auto).await;
    let _held = bed.open().await;
    assert_says(refusal(&[&bed.path()], true).await, &["in use"]);
}

#[tokio::test]
async fn a_drive_with_used_zones_is_refused_unless_forced() {
    let bed = Bed::file(Engine::Auto).await;
    let drive = bed.open().await;
    drive.write(7, 0, vec![noise(1, 4096)]).await.unwrap();
    drop(drive);
    assert_says(refusal(&[&bed.path()], false).await, &["pool", "--force"]);
    assert_eq!(state(&bed.open().await, 7).await, ZoneState::Full);
    let (paths, larger) = (Paths::new([bed.path()]), emulation().zones(21));
    paths.prepare(Some(larger), true).await.unwrap();
    assert_eq!(geometry(&bed.path(), larger).await, (21, ZONE_BYTES));
}

#[tokio::test]
async fn one_byte_anywhere_in_a_file_is_other_data() {
    let directory = tempfile::tempdir().unwrap();
    for position in [0, 4097, 700 << 20] {
        let path = directory.path().join(format!("at-{position}"));
        let file = File::create(&path).unwrap();
        file.write_all_at(b"x", position).unwrap();
        let byte = format!("byte {position} ");
        assert_says(refusal(&[&path], false).await, &["other data", &byte]);
        assert_eq!(file.metadata().unwrap().len(), position + 1);
        let paths = Paths::new([&path]);
        paths.prepare(Some(emulation()), true).await.unwrap();
        assert_eq!(geometry(&path, Emulation::new()).await, (20, ZONE_BYTES));
    }
}

#[tokio::test]
async fn force_erases_nothing_when_a_later_drive_is_refused_or_cannot_be_created() {
    let directory = tempfile::tempdir().unwrap();
    let [data, link] = ["data", "link"].map(|name| directory.path().join(name));
    fs::write(&data, "precious").unwrap();
    symlink("nowhere", &link).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(directory.path().join("socket")).unwrap();
    for (path, cause) in [
        (directory.path().into(), "directory"),
        (directory.path().join("socket"), "neither"),
        (directory.path().join("no/such"), "create it first"),
        (directory.path().join("none*"), "matches no drive"),
        (directory.path().join("slash/"), "cannot prepare"),
        (link, "no such drive"),
    ] {
        assert_says(refusal(&[&data, &path], true).await, &[cause]);
        assert_eq!(fs::read(&data).unwrap(), b"precious");
    }
}

#[tokio::test]
async fn without_emulation_the_error_says_to_ask_for_it() {
    let directory = tempfile::tempdir().unwrap();
    File::create(directory.path().join("empty")).unwrap();
    for name in ["missing", "empty"] {
        let paths = Paths::new([directory.path().join(name)]);
        let error = paths.prepare(None, true).await.unwrap_err();
        assert_says(error.to_string(), &[name, "--emulate"]);
    }
}

#[tokio::test]
async fn a_geometry_past_a_limit_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let paths = Paths::new([directory.path().join("drive")]);
    for emulation in [
        emulation().zones(19),
        emulation().zones((1 << 20) + 1),
        emulation().zone_bytes(65_535),
        emulation().zone_bytes(u64::MAX),
    ] {
        let error = paths.prepare(Some(emulation), false).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_says(error.to_string(), &["limit"]);
    }
    let most = Emulation::new().zones(1 << 20).zone_bytes(65_536);
    let path = directory.path().join("drive");
    assert_eq!(geometry(&path, most).await, (1 << 20, 65_536));
}

#[tokio::test]
async fn patterns_are_expanded_each_time_and_what_exists_is_no_pattern() {
    let directory = tempfile::tempdir().unwrap();
    let shelf = directory.path().join("shelf [1]");
    fs::create_dir(&shelf).unwrap();
    let name = |file: &str| shelf.join(file).to_str().unwrap().to_owned();
    for file in ["d1", "odd?", "odd1"] {
        File::create(name(file)).unwrap();
    }
    let paths = Paths::new(["d[0-9]", "absent", "odd?", "d1"].map(name));
    assert_eq!(paths.names(), ["d1", "absent", "odd?"].map(name));
    File::create(name("d0")).unwrap();
    assert_eq!(paths.names(), ["d0", "d1", "absent", "odd?"].map(name));
    let error = paths.open(&name("absent"), Access::ReadWrite).await.err();
    assert!(matches!(error, Some(DeviceError::Absent)));
}
