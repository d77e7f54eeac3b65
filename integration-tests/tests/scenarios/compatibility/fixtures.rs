//! The stored pools, and what each must hold. All are 3+2 on emulated drives. Never write one anew.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::device::{Access, DriveSource, Paths, ZoneState};
use chunkserver::{GetOptions, ListOptions, Store};
use flate2::read::GzDecoder;
use tempfile::TempDir;

use crate::rig::{SECOND, keys};

pub const FIXTURES: &[Fixture] = &[FORMAT_1, FORMAT_1_KILLED, FORMAT_1_FULL, FORMAT_2, FORMAT_3];

/// Copied while its store was running, but idle.
pub const FORMAT_1: Fixture = Fixture {
    name: "format-1",
    drives: &[("a", ""), ("b", ""), ("c", ""), ("d", ""), ("e", "")],
    acknowledged: common_chunks,
    in_doubt: Lengths::new,
};

/// Left by `serve` of release 0.1.0, which ran twice and was ended by `kill -9` both times.
///
/// The first run had all seven drives. Then the file of drive c was moved away, so c missed all
/// writes and roots of the second run. That run deleted and replaced chunks that c still holds.
/// Both runs appended to "appended", and overwrote "deleted" between the puts of the "moved"
/// chunks, which made the cleaner copy live data. After its last checkpoint the second run took an
/// append, a put and the delete of "deleted". Then four clients put "load" chunks until the kill,
/// which left a stripe on only some of its drives. Last, the old file of c was put back.
pub const FORMAT_1_KILLED: Fixture = Fixture {
    name: "format-1-killed",
    drives: &[
        ("a", "shelf-1"),
        ("b", "shelf-1"),
        ("c", "shelf-2"),
        ("d", "shelf-2"),
        ("e", "shelf-3"),
        ("f", "shelf-3"),
        ("g", "shelf-4"),
    ],
    acknowledged: || {
        let mut lengths = common_chunks();
        lengths.insert("replaced while away".to_owned(), 7000);
        for (client, puts) in PUTS_BEFORE_KILL.into_iter().enumerate() {
            lengths.extend((0..puts).map(|put| load_chunk(client, put)));
        }
        lengths
    },
    in_doubt: || {
        let clients = PUTS_BEFORE_KILL.into_iter().enumerate();
        clients
            .map(|(client, puts)| load_chunk(client, puts))
            .collect()
    },
};

/// Filled by release 0.1.0 until it refused a put. The domain limit would cost a quarter of its space.
pub const FORMAT_1_FULL: Fixture = Fixture {
    name: "format-1-full",
    drives: &[
        ("a", "left"),
        ("b", "left"),
        ("c", "left"),
        ("d", "right"),
        ("e", "right"),
        ("f", "right"),
        ("g", "small"),
    ],
    acknowledged: || {
        let fill = (0..FILL_CHUNKS).map(|number| (format!("fill {number}"), 20_000));
        fill.chain(common_chunks()).collect()
    },
    in_doubt: Lengths::new,
};

const FILL_CHUNKS: usize = 86;
/// What that release reported for [`FORMAT_1_FULL`].
pub const FULL_CAPACITY_BYTES: u64 = 2_554_675;

/// The chunks of [`FORMAT_1`], with a checkpoint of a base and increments.
pub const FORMAT_2: Fixture = Fixture {
    name: "format-2",
    ..FORMAT_1
};

/// The chunks of [`FORMAT_1`], most of them in runs.
const FORMAT_3: Fixture = Fixture {
    name: "format-3",
    ..FORMAT_1
};

/// How many puts of each client were acknowledged. The kill made its next one fail.
const PUTS_BEFORE_KILL: [usize; 4] = [2, 2, 2, 2];

fn load_chunk(client: usize, put: usize) -> (String, usize) {
    (format!("load {client} {put}"), 10_000)
}

/// The length of each chunk, by key. Its bytes are the [`text`] of its key.
type Lengths = BTreeMap<String, usize>;

/// The chunks that every fixture has.
pub fn common_chunks() -> Lengths {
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

/// Bytes that compress well, and differ from place to place.
pub fn text(key: &str, length: usize) -> Vec<u8> {
    const LINE_BYTES: usize = 512;
    let mut bytes = vec![b'.'; length.next_multiple_of(LINE_BYTES)];
    for (number, line) in bytes.chunks_mut(LINE_BYTES).enumerate() {
        let start = format!("{key} {number}");
        line[..start.len()].copy_from_slice(start.as_bytes());
        line[LINE_BYTES - 1] = b'\n';
    }
    bytes.truncate(length);
    bytes
}

/// A simulated drive with the zones of a fixture's drives.
pub fn fixture_drive() -> SimSpec {
    SimSpec::new(24, 64 << 10).timing(Timing::Random {
        min: SECOND / 1000,
        max: SECOND / 250,
    })
}

pub struct Fixture {
    /// Its directory in `tests/fixtures`, which has a gzipped file for each drive.
    pub name: &'static str,
    /// The name and the failure domain of each drive.
    pub drives: &'static [(&'static str, &'static str)],
    acknowledged: fn() -> Lengths,
    /// Puts that a kill cut off: each chunk is whole or absent.
    in_doubt: fn() -> Lengths,
}

impl Fixture {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.drives.iter().map(|&(name, _)| name)
    }

    pub fn unpack(&self) -> (TempDir, Vec<PathBuf>) {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let directory = tempfile::tempdir().unwrap();
        let unpack = |drive| {
            let packed = File::open(fixtures.join(format!("{}/{drive}.gz", self.name))).unwrap();
            let (path, mut bytes) = (directory.path().join(drive), Vec::new());
            GzDecoder::new(packed).read_to_end(&mut bytes).unwrap();
            fs::write(&path, bytes).unwrap();
            path
        };
        let paths = self.names().map(unpack).collect();
        (directory, paths)
    }

    /// Copies every used zone to simulated drives of the same names. It runs in real time, because
    /// it reads files, so call it outside a scenario.
    #[tokio::main(flavor = "current_thread")]
    pub async fn simulate(&self) -> SimRack {
        let (_directory, paths) = self.unpack();
        let (files, rack) = (Paths::new(&paths), SimRack::new(1));
        for (name, path) in self.names().zip(&paths) {
            rack.add(name, fixture_drive());
            let file = files.open(path.to_str().unwrap(), Access::ReadOnly);
            let file = file.await.unwrap();
            let copy = rack.open(name, Access::ReadWrite).await.unwrap();
            let zones = file.report_zones().await.unwrap();
            for (number, zone) in (0..).zip(&zones) {
                if zone.state != ZoneState::Empty {
                    let bytes = file.read(number, 0, zone.capacity as usize).await.unwrap();
                    copy.write(number, 0, vec![bytes]).await.unwrap();
                }
            }
            copy.flush().await.unwrap();
            assert_eq!(copy.report_zones().await.unwrap(), zones);
        }
        rack
    }

    /// Checks that the pool holds every acknowledged chunk, and no other but those in doubt.
    pub async fn verify(&self, store: &Store) {
        let listed = keys(store, ListOptions::new()).await;
        let mut lengths = (self.in_doubt)();
        lengths.retain(|key, _| listed.contains(key));
        lengths.extend((self.acknowledged)());
        assert!(listed.iter().eq(lengths.keys()), "listed {listed:?}");
        for (key, length) in lengths {
            let found = store.get(&key, GetOptions::new()).await;
            let found = found.unwrap_or_else(|error| panic!("get of {key}: {error:?}"));
            assert!(found == text(&key, length), "{key} has the wrong bytes");
            let info = store.stat(&key).await.unwrap();
            assert_eq!(info.crc32c, chunkserver_ec::crc32c(&found));
            assert_eq!(info.attributes["name"], key);
        }
        let appended = store.stat("appended").await.unwrap();
        assert_eq!(appended.attributes["until"], "70003");
    }
}
