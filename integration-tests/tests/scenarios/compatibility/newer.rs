//! Pools that a newer release has written to: refused untouched, unless it marked them compatible.

use std::fs;
use std::path::Path;

use chunkserver::device::Paths;
use chunkserver::{ErrorKind, FormatOptions, Store, StoreOptions, offline};

use super::fixtures::FORMAT_1;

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
        let (_directory, paths) = FORMAT_1.unpack();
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
    let (_directory, paths) = FORMAT_1.unpack();
    for path in &paths {
        rewrite_roots(path, |root, end| add_feature(root, end, 5));
    }
    let store = Store::open(Paths::new(&paths), StoreOptions::new()).await;
    FORMAT_1.verify(&store.unwrap()).await;
}
