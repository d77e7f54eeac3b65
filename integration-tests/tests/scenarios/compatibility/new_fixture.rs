//! Writes a fixture with this build.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use chunkserver::device::{Emulation, Paths};
use chunkserver::{DeleteOptions, FormatOptions, PutOptions, Store, StoreOptions};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::fixtures::{FORMAT_1, common_chunks, text};

async fn write_chunks(store: &Store) {
    let lengths = common_chunks();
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

/// When the format changes, this makes the fixture that goes beside the old ones. It has the
/// drives and the chunks of [`FORMAT_1`].
#[tokio::test]
#[ignore = "a tool: NEW_FIXTURE names the directory to write"]
async fn write_a_fixture_of_the_current_format() {
    let (scratch, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let output = std::env::var_os("NEW_FIXTURE").map_or(output.path().into(), PathBuf::from);
    let drives = Paths::new(FORMAT_1.names().map(|drive| scratch.path().join(drive)));
    let emulation = Emulation::new().zones(24).zone_bytes(64 << 10);
    drives.prepare(Some(emulation), false).await.unwrap();
    let format = Store::format(drives.clone(), FormatOptions::new().shards(3, 2));
    format.await.unwrap();
    let options = StoreOptions::new().index_limit(8 << 10);
    let store = Store::open(drives, options).await.unwrap();
    write_chunks(&store).await;
    FORMAT_1.verify(&store).await;
    assert!(store.status().await.unwrap().index_drive_bytes > 0);
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    fs::create_dir_all(&output).unwrap();
    for drive in FORMAT_1.names() {
        let file = File::create_new(output.join(format!("{drive}.gz"))).unwrap();
        let mut packer = GzEncoder::new(file, Compression::best());
        let bytes = fs::read(scratch.path().join(drive)).unwrap();
        packer.write_all(&bytes).unwrap();
        packer.finish().unwrap();
    }
}
