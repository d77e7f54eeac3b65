//! A block of the index: sorted entries with their common prefixes left out, and maybe a filter.

use std::ops::Range;
use std::sync::Arc;

use prost::encoding::{decode_varint, encode_varint};

use super::filter;

/// Every so many entries, one has its whole key. A search starts at one of those.
const RESTART_INTERVAL: usize = 8;
/// No block is larger before it is compressed.
const RAW_BYTES_MAX: usize = 16 << 20;
/// The length of the entries, the length of all that follows the frame, and how that is stored.
const FRAME_BYTES: usize = 9;
/// The three lengths before an entry take this much at most.
const ENTRY_FRAME_BYTES_MAX: usize = 9;
const STORED: u8 = 0;
const LZ4: u8 = 1;

/// Gathers entries, which must come in the order of their keys.
#[derive(Default)]
pub(crate) struct BlockBuilder {
    bytes: Vec<u8>,
    last_key: Vec<u8>,
    count: usize,
    hashes: Vec<u32>,
}

impl BlockBuilder {
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn last_key(&self) -> &[u8] {
        &self.last_key
    }

    /// The most that the block takes on the drives, with one more entry and one more filtered key.
    pub(crate) fn bytes_max_with(&self, entry_bytes: usize) -> usize {
        let filter_bytes = filter::bytes_for(self.hashes.len() + 1);
        FRAME_BYTES + self.bytes.len() + ENTRY_FRAME_BYTES_MAX + entry_bytes + filter_bytes
    }

    pub(crate) fn add(&mut self, key: &[u8], value: &[u8]) {
        debug_assert!(self.count == 0 || *key > *self.last_key);
        let shared = match self.count % RESTART_INTERVAL {
            0 => 0,
            _ => common_prefix_bytes(key, &self.last_key),
        };
        for length in [shared, key.len() - shared, value.len()] {
            encode_varint(length as u64, &mut self.bytes);
        }
        self.bytes.extend_from_slice(&key[shared..]);
        self.bytes.extend_from_slice(value);
        key.clone_into(&mut self.last_key);
        self.count += 1;
    }

    /// Makes the block's filter admit a key. The key need not be one of its entries.
    pub(crate) fn add_to_filter(&mut self, key: &[u8]) {
        self.hashes.push(filter::hash(key));
    }

    pub(crate) fn has_filter(&self) -> bool {
        !self.hashes.is_empty()
    }

    /// Returns the block as it lies on the drives, and begins the next.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        let entry_bytes = self.bytes.len() as u32;
        filter::write(&self.hashes, &mut self.bytes);
        let compressed = lz4_flex::block::compress(&self.bytes);
        let (method, body) = match compressed.len() < self.bytes.len() {
            true => (LZ4, &compressed),
            false => (STORED, &self.bytes),
        };
        let raw_bytes = self.bytes.len() as u32;
        let lengths = [entry_bytes, raw_bytes].map(u32::to_le_bytes);
        let block = [&lengths[0][..], &lengths[1], &[method], body].concat();
        self.bytes.clear();
        self.hashes.clear();
        self.count = 0;
        block
    }
}

fn common_prefix_bytes(a: &[u8], b: &[u8]) -> usize {
    let words = a.chunks_exact(8).zip(b.chunks_exact(8));
    let start = 8 * words.take_while(|(a, b)| a == b).count();
    let rest = a[start..].iter().zip(&b[start..]);
    start + rest.take_while(|(a, b)| a == b).count()
}

/// A block that has been read and checked. It has at least one entry.
pub(crate) struct Block {
    /// The entries, and then the filter.
    bytes: Box<[u8]>,
    entry_bytes: usize,
    /// Where the entries start that have their whole keys.
    restarts: Box<[u32]>,
}

/// Where the parts of one entry lie.
struct RawEntry {
    shared: usize,
    suffix: Range<usize>,
    value: Range<usize>,
}

fn entry_at(entries: &[u8], at: usize) -> Option<RawEntry> {
    let mut rest = entries.get(at..)?;
    let mut length = || u32::try_from(decode_varint(&mut rest).ok()?).ok();
    let shared = length()? as usize;
    let suffix_bytes = length()? as usize;
    let value_bytes = length()? as usize;
    let start = entries.len() - rest.len();
    let value = start + suffix_bytes..start + suffix_bytes + value_bytes;
    (value.end <= entries.len()).then_some(RawEntry {
        shared,
        suffix: start..value.start,
        value,
    })
}

impl Block {
    /// `None` if it is malformed.
    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        let (entry_bytes, rest) = stored.split_first_chunk()?;
        let (raw_bytes, rest) = rest.split_first_chunk()?;
        let entry_bytes = u32::from_le_bytes(*entry_bytes) as usize;
        let raw_bytes = u32::from_le_bytes(*raw_bytes) as usize;
        let bytes = match rest.split_first()? {
            (&STORED, body) => body.to_vec(),
            (&LZ4, body) if raw_bytes <= RAW_BYTES_MAX => {
                lz4_flex::block::decompress(body, raw_bytes).ok()?
            }
            _ => return None,
        };
        let entries = bytes.get(..entry_bytes)?;
        let mut restarts = Vec::new();
        let mut at = 0;
        let mut key_bytes = 0;
        while at == 0 || at < entry_bytes {
            let entry = entry_at(entries, at).filter(|entry| entry.shared <= key_bytes)?;
            restarts.extend((entry.shared == 0).then_some(at as u32));
            key_bytes = entry.shared + entry.suffix.len();
            at = entry.value.end;
        }
        (bytes.len() == raw_bytes).then(|| Self {
            bytes: bytes.into(),
            entry_bytes,
            restarts: restarts.into(),
        })
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + size_of_val(&*self.restarts)
    }

    /// False if the key was not added to the filter, except for about one key in 2,000.
    pub(crate) fn may_have(&self, key: &[u8]) -> bool {
        filter::admits(&self.bytes[self.entry_bytes..], filter::hash(key))
    }

    fn entry(&self, at: usize) -> Option<RawEntry> {
        entry_at(&self.bytes[..self.entry_bytes], at)
    }

    /// The first entry whose key is not less than `key`.
    pub(crate) fn seek(self: Arc<Self>, key: &[u8]) -> Option<BlockCursor> {
        let is_before = |&at: &u32| {
            let entry = self.entry(at as usize).expect("it was checked");
            self.bytes[entry.suffix] < *key
        };
        let restart = self.restarts.partition_point(is_before).saturating_sub(1);
        let at = self.restarts[restart] as usize;
        let mut cursor = BlockCursor {
            block: self,
            key: Vec::with_capacity(key.len()),
            value: at..at,
        };
        while cursor.advance() {
            if *cursor.key >= *key {
                return Some(cursor);
            }
        }
        None
    }
}

/// Points at one entry of a block.
pub(crate) struct BlockCursor {
    block: Arc<Block>,
    key: Vec<u8>,
    value: Range<usize>,
}

impl BlockCursor {
    pub(crate) fn key(&self) -> &[u8] {
        &self.key
    }

    pub(crate) fn value(&self) -> &[u8] {
        &self.block.bytes[self.value.clone()]
    }

    /// Goes to the next entry. Returns false, and stays, if there is none.
    pub(crate) fn advance(&mut self) -> bool {
        let Some(entry) = self.block.entry(self.value.end) else {
            return false;
        };
        self.key.truncate(entry.shared);
        self.key.extend_from_slice(&self.block.bytes[entry.suffix]);
        self.value = entry.value;
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::*;

    fn sample(rng: &mut Xoshiro256PlusPlus) -> (BTreeMap<Vec<u8>, Vec<u8>>, Vec<u8>) {
        let entries = BTreeMap::from_iter((0..rng.random_range(1..200)).map(|_| {
            let key = format!("a/long/prefix/{:x}", rng.random_range(0..5000));
            (key.into_bytes(), vec![rng.random(); rng.random_range(0..9)])
        }));
        let mut builder = BlockBuilder::default();
        let mut bytes_max = 0;
        for (key, value) in &entries {
            bytes_max = builder.bytes_max_with(key.len() + value.len());
            builder.add(key, value);
            builder.add_to_filter(key);
        }
        let stored = builder.finish();
        assert!(stored.len() <= bytes_max);
        (entries, stored)
    }

    #[test]
    fn a_search_finds_what_a_sorted_map_would() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..50 {
            let (entries, stored) = sample(&mut rng);
            let block = Arc::new(Block::decode(&stored).unwrap());
            assert!(entries.keys().all(|key| block.may_have(key)));
            for number in (0..5100).step_by(37) {
                let key = format!("a/long/prefix/{number:x}").into_bytes();
                let found = block.clone().seek(&key);
                let found = found.as_ref().map(|at| (at.key(), at.value()));
                let expected = entries.range(key..).next();
                assert_eq!(found, expected.map(|(key, value)| (&key[..], &value[..])));
            }
        }
    }

    #[test]
    fn a_garbled_block_is_refused_or_can_be_walked() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(2);
        let mut refused = 0;
        for _ in 0..1000 {
            let (_, mut stored) = sample(&mut rng);
            let at = rng.random_range(0..stored.len());
            stored[at] = rng.random();
            let Some(block) = Block::decode(&stored) else {
                refused += 1;
                continue;
            };
            let mut cursor = Arc::new(block).seek(b"").unwrap();
            while cursor.advance() {}
        }
        assert!(refused > 100, "{refused}");
    }
}
