//! Any bytes give a value or an error: never a panic, and never a value far larger than they are.

use chunkserver_ec::crc32c;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use zone_alloc::ZoneAddress;

use super::*;

fn header() -> Header {
    Header {
        pool: 1,
        segment: 2,
        nonce: 3,
        offset: 8192,
        watermark: 5,
        shard_bytes: 1 << 20,
        payload_bytes: 900,
        log_bytes: 70,
        kind: Kind::Moved,
        lifetime: Lifetime::Long,
        data_shards: 24,
        rotation: 31,
        members: (0..32)
            .map(|drive| (drive != 4).then_some(ZoneAddress { drive, zone: 9 }))
            .collect(),
        crcs: (0..32 * 16).collect(),
    }
}

fn root() -> Root {
    Root {
        pool: vec![7; 16],
        data_shards: 2,
        parity_shards: 1,
        drives: (0..3)
            .map(|id| DriveRecord {
                id,
                zone_bytes: super::ZONE_BYTES_MIN,
                ..DriveRecord::default()
            })
            .collect(),
        ..Root::default()
    }
}

#[test]
fn a_root_with_zones_of_no_bytes_is_invalid() {
    let mut root = root();
    assert!(Root::from_blocks(&root.to_blocks()).is_ok());
    root.drives[1].zone_bytes = 0;
    assert_eq!(
        Root::from_blocks(&root.to_blocks()).err(),
        Some(RootError::Invalid)
    );
}

fn chunk() -> ChunkRecord {
    let extents = vec![
        ExtentRecord {
            length: 5,
            segment: 9,
            ..ExtentRecord::default()
        };
        3
    ];
    let attributes = [("a".into(), "b".into())].into();
    ChunkRecord {
        key: "k".repeat(200),
        version: 4,
        extents,
        attributes,
        ..ChunkRecord::default()
    }
}

/// Applies edits, so that the input is close enough to valid to reach the later checks.
fn edited(mut bytes: Vec<u8>, edits: &[(usize, u8)]) -> Vec<u8> {
    let length = bytes.len();
    edits
        .iter()
        .for_each(|&(at, byte)| bytes[at % length] = byte);
    bytes
}

fn reseal(bytes: &mut [u8], end: usize) {
    let crc = crc32c(&bytes[12..end]);
    bytes[8..12].copy_from_slice(&crc.to_le_bytes());
}

#[test]
fn the_widest_header_survives_a_round_trip_and_no_bit_flip() {
    let mut block = vec![0xff; HEADER_BYTES];
    header().encode(17, &mut block);
    assert_eq!(Header::decode(&block), Some((header(), 17)));
    for at in 0..HEADER_BYTES {
        block[at] ^= 1;
        assert_eq!(Header::decode(&block), None);
        block[at] ^= 1;
    }
}

#[test]
fn a_root_of_a_later_format_or_with_unknown_features_is_told_from_a_torn_one() {
    let mut blocks = root().to_blocks();
    assert_eq!(Root::from_blocks(&blocks), Ok(root()));
    blocks[16] = VERSION as u8 + 1;
    assert_eq!(Root::from_blocks(&blocks), Err(RootError::Invalid));
    reseal(&mut blocks, 20 + root().encoded_len());
    assert!(matches!(
        Root::from_blocks(&blocks),
        Err(RootError::Newer(_))
    ));
    let flagged = Root {
        incompatible_features: 4,
        ..root()
    };
    assert!(matches!(
        Root::from_blocks(&flagged.to_blocks()),
        Err(RootError::Newer(_))
    ));
    let harmless = Root {
        compatible_features: 4,
        ..root()
    };
    assert_eq!(Root::from_blocks(&harmless.to_blocks()), Ok(harmless));
}

#[test]
fn unknown_kinds_of_entry_are_skipped() {
    let log = Log::decode(&[0x0a, 5, 0x08, 7, 0x7a, 1, 0][..]).unwrap();
    assert_eq!(
        log.entries,
        [EntryRecord {
            number: 7,
            ..EntryRecord::default()
        }]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_header_that_decodes_is_safe_to_use(edits in vec((12..100usize, any::<u8>()), 0..4), cut in 0..9000usize) {
        let mut block = vec![0; HEADER_BYTES];
        header().encode(0, &mut block);
        let mut block = edited(block, &edits);
        reseal(&mut block, HEADER_BYTES);
        block.truncate(cut);
        if let Some((header, member)) = Header::decode(&block) {
            header.crc(header.shard_on(member), header.blocks_per_shard() - 1);
            prop_assert!(header.end() > header.offset && header.crcs.len() <= 512);
        }
    }

    #[test]
    fn a_root_that_decodes_has_a_usable_shape(edits in vec((12..70usize, any::<u8>()), 0..4), cut in 0..200usize) {
        let mut blocks = edited(root().to_blocks(), &edits);
        reseal(&mut blocks, 20 + root().encoded_len());
        blocks.truncate(cut);
        if let Ok(root) = Root::from_blocks(&blocks) && root.pool().is_some() {
            prop_assert!(root.data_shards > root.parity_shards);
            prop_assert!(root.drives.len() >= (root.data_shards + root.parity_shards) as usize);
        }
    }

    #[test]
    fn logs_and_chunks_hold_no_more_than_their_bytes_can(edits in vec(any::<(usize, u8)>(), 0..6), noise in vec(any::<u8>(), 0..64)) {
        let entry = EntryRecord { number: 3, change: Some(ChangeRecord::Commit(chunk())), ..EntryRecord::default() };
        let log = edited(Log { entries: vec![entry; 2] }.encode_to_vec(), &edits);
        for bytes in [log, edited(chunk().encode_to_vec(), &edits), noise] {
            let entries = Log::decode(&bytes[..]).map_or(0, |log| log.entries.len());
            let extents = ChunkRecord::decode(&bytes[..]).map_or(0, |chunk| chunk.extents.len());
            prop_assert!(entries.max(extents) <= bytes.len() / 2);
            prop_assert!(ChunkRecord::split_key(&bytes).is_none_or(|(key, _)| key.len() < bytes.len()));
        }
    }

    #[test]
    fn checkpoint_records_do_not_depend_on_how_the_bytes_arrive(edits in vec(any::<(usize, u8)>(), 0..3), step in 1..300usize) {
let chunk = chunk().encode_to_vec();
let mut bytes = Vec::new();
        let records = [Record::Item(Item::Summary(Summary::default())), Record::Keyed(Keyed::InBase, &chunk), Record::Keyed(Keyed::Removed, b"key"), Record::Item(Item::RemovedSegment(7))];
        for record in records.clone() {
            match record {
                Record::Item(item) => item.write(&mut bytes),
                Record::Keyed(kind, record) => kind.write(record, &mut bytes),
                Record::Unknown => unreachable!(),
            }
        }
        let bytes = edited(bytes, &edits);
        let read = |step| {
let mut reader = RecordReader::default();
let mut found = Vec::new();
            for piece in bytes.chunks(step) {
                reader.feed(piece);
                while let Some(record) = reader.next().ok()? {
                    found.push(format!("{record:?}"));
                }
            }
            reader.is_empty().then_some(found)
        };
        prop_assert_eq!(read(step), read(bytes.len()));
        let expected = records.map(|record| format!("{record:?}"));
        prop_assert!(!edits.is_empty() || read(step).unwrap() == expected);
    }
}
