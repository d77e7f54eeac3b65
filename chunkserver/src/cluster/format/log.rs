//! The records of the catalog's log, a node's note of them, and the log's state in the catalog.

use std::collections::BTreeMap;

use bytes::BufMut;
use chunkserver_ec::crc32c;
use prost::Message;

pub use super::names::Position;
use super::rows::{GarbageRow, NodeRow, Rows};
use super::versioned::{self, VERSION, Versioned};
use crate::{ChunkInfo, Compose, Result};

/// What a node keeps about the log, in the attributes of an empty chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// How many takeovers there have been.
    pub home: u32,
    pub position: Position,
    /// No version and no id of an intent was higher then.
    pub highest: i64,
}

#[derive(Clone, Message)]
pub struct Record {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    #[prost(message, required, tag = "2")]
    pub head: Head,
    #[prost(message, repeated, tag = "3")]
    pub nodes: Vec<NodeRow>,
    /// The store's clock, if it has been started.
    #[prost(uint64, optional, tag = "4")]
    pub clock_micros: Option<u64>,
    /// By the clock of the gateway's host.
    #[prost(uint64, tag = "5")]
    pub sealed_micros: u64,
    /// The last record that was settled then.
    #[prost(uint64, tag = "6")]
    pub settled: u64,
    #[prost(message, required, tag = "7")]
    pub rows: Rows,
}

/// The log as of one record.
#[derive(Clone, PartialEq, Message)]
pub struct Head {
    #[prost(message, required, tag = "1")]
    pub position: Position,
    #[prost(message, required, tag = "2")]
    pub previous: Position,
    #[prost(uint32, tag = "3")]
    pub data_shards: u32,
    #[prost(uint32, tag = "4")]
    pub parity_shards: u32,
    /// As in a [`Note`].
    #[prost(int64, tag = "5")]
    pub highest: i64,
    /// The catalog's totals.
    #[prost(int64, tag = "6")]
    pub chunks: i64,
    #[prost(int64, tag = "7")]
    pub bytes: i64,
    /// The first and the last record of the last whole snapshot. 0 if there is none.
    #[prost(uint64, tag = "8")]
    pub base: u64,
    #[prost(uint64, tag = "9")]
    pub base_end: u64,
    /// The size of that snapshot, and of the changes since.
    #[prost(uint64, tag = "10")]
    pub snapshot_bytes: u64,
    #[prost(uint64, tag = "11")]
    pub change_bytes: u64,
    /// The snapshot that is under way.
    #[prost(message, optional, tag = "12")]
    pub snapshot: Option<Snapshot>,
    /// A snapshot has not matched the totals.
    #[prost(bool, tag = "13")]
    pub is_miscounted: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    /// Its first record.
    #[prost(uint64, tag = "1")]
    pub first: u64,
    #[prost(message, required, tag = "2")]
    pub cursor: Cursor,
    /// The totals of the chunks up to the cursor.
    #[prost(int64, tag = "3")]
    pub chunks: i64,
    #[prost(int64, tag = "4")]
    pub bytes: i64,
    #[prost(uint64, tag = "5")]
    pub slice_bytes: u64,
}

/// The last row of each table that a snapshot has taken.
#[derive(Clone, PartialEq, Message)]
pub struct Cursor {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "2")]
    pub blob: Vec<u8>,
    #[prost(message, required, tag = "3")]
    pub garbage: GarbageRow,
}

/// What the catalog keeps about its log. Each `u64` is the number of a record.
#[derive(Clone, PartialEq, Message)]
pub struct LogState {
    /// As in a [`Note`].
    #[prost(uint32, tag = "1")]
    pub home: u32,
    /// Of the last record that was sealed.
    #[prost(message, required, tag = "2")]
    pub head: Head,
    /// The last records that have been copied to nodes, that are on the nodes, and that are settled.
    #[prost(uint64, tag = "3")]
    pub copied: u64,
    #[prost(uint64, tag = "4")]
    pub published: u64,
    #[prost(uint64, tag = "5")]
    pub settled: u64,
    /// The base that a settled record names. No restore needs the records before it.
    #[prost(uint64, tag = "6")]
    pub settled_base: u64,
    /// A snapshot is due while the base is before this.
    #[prost(uint64, tag = "7")]
    pub wanted_base: u64,
    /// The first record of the server that was admitted last.
    #[prost(uint64, tag = "8")]
    pub start_record: u64,
    /// By node, the last record that it has noted, and the last that it has a copy of.
    #[prost(btree_map = "int32, uint64", tag = "9")]
    pub noted: BTreeMap<i32, u64>,
    #[prost(btree_map = "int32, uint64", tag = "10")]
    pub holders: BTreeMap<i32, u64>,
    /// The first version since the last takeover.
    #[prost(int64, tag = "11")]
    pub home_version: i64,
    /// The stored sums of the buckets are exact. Until then a count is under way. It covers the
    /// chunks up to `counted_key`, and the slices of a snapshot add the rest.
    #[prost(bool, tag = "12")]
    pub has_counted_buckets: bool,
    #[prost(string, tag = "13")]
    pub counted_key: String,
}

impl Versioned for Record {
    fn version(&self) -> u32 {
        self.version
    }
}

/// The number of the first record after a takeover.
pub fn first_of_home(home: u32) -> u64 {
    u64::from(home) << 32
}

impl Note {
    pub fn of(chunk: &ChunkInfo, url: &str) -> Result<Self> {
        let what = || format!("the chunk {:?} at {url}", chunk.key);
        let number = |name| chunk.attributes.get(name)?.parse::<u64>().ok();
        if number("version").is_some_and(|version| version > VERSION.into()) {
            return Err(versioned::newer(&what()));
        }
        let note = || {
            Some(Self {
                home: number("home")?.try_into().ok()?,
                position: Position {
                    number: number("number")?,
                    id: number("id")?,
                },
                highest: number("highest")?.try_into().ok()?,
            })
        };
        note().ok_or_else(|| versioned::damaged(&what()))
    }

    pub fn compose(self) -> Compose {
        Compose::new()
            .attribute("version", VERSION.to_string())
            .attribute("home", self.home.to_string())
            .attribute("number", self.position.number.to_string())
            .attribute("id", self.position.id.to_string())
            .attribute("highest", self.highest.to_string())
    }
}

impl Record {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.encode_to_vec();
        bytes.put_u32_le(crc32c(&bytes));
        bytes
    }

    /// Fails unless the bytes are the record at `position`.
    pub fn verify(bytes: &[u8], position: Position) -> Result<Self> {
        let what = || format!("record {} of the catalog's log", position.number);
        let (message, _) = (bytes.split_last_chunk())
            .filter(|(message, crc)| crc32c(message) == u32::from_le_bytes(**crc))
            .ok_or_else(|| versioned::damaged(&what()))?;
        let record: Self = versioned::decode(message, what)?;
        match record.head.position == position {
            true => Ok(record),
            false => Err(versioned::damaged(&what())),
        }
    }
}

impl LogState {
    pub fn of_new_cluster() -> Self {
        Self {
            has_counted_buckets: true,
            ..Self::default()
        }
    }

    pub fn next_number(&self) -> u64 {
        first_of_home(self.home).max(self.head.position.number + 1)
    }

    /// The garbage of the records up to this one may be deleted.
    pub fn collectable(&self) -> u64 {
        match self.settled_base {
            0 => 0,
            _ => self.settled,
        }
    }

    /// The nodes with a copy of a record that a restore may need.
    pub fn needed_nodes(&self) -> impl Iterator<Item = i32> {
        let needed = (self.holders.iter()).filter(|(_, last)| **last >= self.settled_base);
        needed.map(|(node, _)| *node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_record_that_is_changed_misnamed_or_newer_is_refused() {
        let position = Position { number: 3, id: 9 };
        let mut record = Record::default();
        record.head.position = position;
        record.rows.deleted_keys.push("key".into());
        let kind = |bytes: &[u8], position| Some(Record::verify(bytes, position).err()?.kind());
        let bytes = record.to_bytes();
        assert_eq!(kind(&bytes, position), None);
        assert_eq!(kind(&bytes, Position::default()), Some(ErrorKind::DataLoss));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert_eq!(kind(&changed, position), Some(ErrorKind::DataLoss));
            assert_eq!(kind(&bytes[..at], position), Some(ErrorKind::DataLoss));
        }
        record.version = VERSION + 1;
        assert_eq!(
            kind(&record.to_bytes(), position),
            Some(ErrorKind::NewerFormat)
        );
    }
}
