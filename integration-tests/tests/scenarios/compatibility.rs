//! Pools that other releases wrote: an old one must open, and a newer one must be left alone.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use chunkserver::device::{Emulation, Paths};
use chunkserver::{
    DeleteOptions, ErrorKind, FormatOptions, GetOptions, ListOptions, PutOptions, Store,
    StoreOptions, offline,
};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use crate::rig::keys;

/// The emulated drives of a 3+2 pool, copied while its store was running. Never write them anew.
const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
const DRIVES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Bytes that compress well, and differ from place to place.
fn text(key: &str, length: usize) -> Vec<u8> {
    let lines = (0..).flat_map(|line| format!("{:.<511}\n", format!("{key} {line}")).into_bytes());
    lines.take(length).collect()
}

/// The length of each chunk in the fixture. Its bytes are the `text` of its key.
fn lengths() -> BTreeMap<String, usize> {
    let named = [
        ("empty", 0),
        ("appended", 70_003),
        ("large", 400_000),
        ("ünïcode/键", 1),
        ("after the checkpoint", 9000),
    ];
    let named = named.map(|(key, length)| (key.to_owned(), length));
    let moved = (0..40).map(|number| (format!("moved {number}"), 5000 + number));
    moved.chain(named).collect()
}

fn unpack(fixture: &str) -> (TempDir, Vec<PathBuf>) {
    let directory = tempfile::tempdir().unwrap();
    let paths = DRIVES.map(|drive| {
        let packed = File::open(Path::new(fixture).join(format!("{drive}.gz"))).unwrap();
        let (path, mut bytes) = (directory.path().join(drive), Vec::new());
        GzDecoder::new(packed).read_to_end(&mut bytes).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    });
    (directory, paths.into())
}

async fn verify(store: &Store) {
    let lengths = lengths();
    assert!(
        keys(store, ListOptions::new())
            .await
            .iter()
            .eq(lengths.keys())
    );
    for (key, length) in lengths {
        let found = store.get(&key, GetOptions::new()).await.unwrap();
        assert!(found == text(&key, length), "{key} has the wrong bytes");
        let info = store.stat(&key).await.unwrap();
        assert_eq!(info.crc32c, chunkserver_ec::crc32c(&found));
        assert_eq!(info.attributes["name"], key);
    }
    let appended = store.stat("appended").await.unwrap();
    assert_eq!(appended.attributes["until"], "70003");
}

#[tokio::test]
async fn a_format_1_pool_opens_and_reads_whole_also_through_parity() {
    for absent in [0, 2] {
        let (_directory, paths) = unpack(FORMAT_1);
        let drives = Paths::new(&paths[absent..]);
        if absent == 0 {
            let report = offline::check(drives.clone()).await.unwrap();
            assert_eq!((report.damaged_shards, report.lost_chunks.len()), (0, 0));
        }
        for _ in 0..2 {
            let store = Store::open(drives.clone(), StoreOptions::new())
                .await
                .unwrap();
            verify(&store).await;
            store.close().await.unwrap();
        }
    }
}

/// Changes every root in a drive's file, and gives it a valid CRC again.
fn rewrite_roots(path: &Path, change: fn(&mut [u8], usize) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let roots = bytes
        .chunks_mut(4096)
        .filter(|b| b.starts_with(b"CHNKROOT"));
    for root in roots {
        let length = u32::from_le_bytes(root[12..16].try_into().unwrap());
        let end = change(root, 20 + length as usize);
        root[12..16].copy_from_slice(&(end as u32 - 20).to_le_bytes());
        let crc = chunkserver_ec::crc32c(&root[12..end]);
        root[8..12].copy_from_slice(&crc.to_le_bytes());
    }
    fs::write(path, bytes).unwrap();
}

/// Sets the top bit of the protobuf field `tag`, after the root's others.
fn add_feature(root: &mut [u8], end: usize, tag: u8) -> usize {
    let field = [&[tag << 3][..], &[0x80; 9], &[1]].concat();
    root[end..][..field.len()].copy_from_slice(&field);
    end + field.len()
}

#[tokio::test]
async fn a_newer_format_on_any_drive_is_refused_untouched() {
    let newer_version = |root: &mut [u8], end| {
        root[16..20].copy_from_slice(&1000u32.to_le_bytes());
        end
    };
    let incompatible_feature = |root: &mut [u8], end| add_feature(root, end, 6);
    for change in [newer_version, incompatible_feature] {
        let (_directory, paths) = unpack(FORMAT_1);
        rewrite_roots(&paths[3], change);
        let contents = || paths.iter().map(|path| fs::read(path).unwrap());
        let (before, drives) = (contents().collect::<Vec<_>>(), Paths::new(&paths));
        for refusal in [
            Store::open(drives.clone(), StoreOptions::new()).await.err(),
            offline::check(drives.clone()).await.err(),
            offline::accept_loss(drives.clone()).await.err(),
        ] {
            assert_eq!(refusal.expect("a refusal").kind(), ErrorKind::NewerFormat);
        }
        let format = Store::format(drives, FormatOptions::new().shards(3, 2));
        assert!(format.await.is_err());
        assert!(contents().eq(before));
    }
}

#[tokio::test]
async fn an_unknown_compatible_feature_is_ignored() {
    let (_directory, paths) = unpack(FORMAT_1);
    for path in &paths {
        rewrite_roots(path, |root, end| add_feature(root, end, 5));
    }
    let store = Store::open(Paths::new(&paths), StoreOptions::new()).await;
    verify(&store.unwrap()).await;
}

async fn write_chunks(store: &Store) {
    let lengths = lengths();
    let options = |key: &str| PutOptions::new().attribute("name", key);
    let put = async |key: &str, length| {
        store
            .put(key, text(key, length), options(key))
            .await
            .unwrap();
    };
    let append = async |at: usize, end: usize| {
        let options = options("appended").attribute("until", end.to_string());
        let data = text("appended", end).split_off(at);
        store
            .append("appended", at as u64, data, options)
            .await
            .unwrap();
    };
    append(0, 3).await;
    for (key, &length) in lengths.iter().filter(|(key, _)| !key.starts_with('a')) {
        put(key, length).await;
        put("deleted", 120_000).await;
    }
    assert!(store.status().await.unwrap().cleaned_bytes > 0);
    append(3, 60_000).await;
    store.checkpoint().await.unwrap();
    append(60_000, lengths["appended"]).await;
    put("after the checkpoint", lengths["after the checkpoint"]).await;
    store.delete("deleted", DeleteOptions::new()).await.unwrap();
}

/// When the format changes, this makes the fixture that goes beside the old ones.
#[tokio::test]
#[ignore = "a tool: NEW_FIXTURE names the directory to write"]
async fn write_a_fixture_of_the_current_format() {
    let (scratch, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let output = std::env::var_os("NEW_FIXTURE").map_or(output.path().into(), PathBuf::from);
    let drives = Paths::new(DRIVES.map(|drive| scratch.path().join(drive)));
    let emulation = Emulation::new().zones(24).zone_bytes(64 << 10);
    drives.prepare(Some(emulation), false).await.unwrap();
    let format = Store::format(drives.clone(), FormatOptions::new().shards(3, 2));
    format.await.unwrap();
    let store = Store::open(drives, StoreOptions::new()).await.unwrap();
    write_chunks(&store).await;
    verify(&store).await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    fs::create_dir_all(&output).unwrap();
    for drive in DRIVES {
        let file = File::create_new(output.join(format!("{drive}.gz"))).unwrap();
        let mut packer = GzEncoder::new(file, Compression::best());
        let bytes = fs::read(scratch.path().join(drive)).unwrap();
        packer.write_all(&bytes).unwrap();
        packer.finish().unwrap();
    }
}
