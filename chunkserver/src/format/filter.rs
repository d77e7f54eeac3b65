//! A Bloom filter of keys.

const BITS_PER_KEY: usize = 16;
const PROBES: u64 = 11;
/// The odd number nearest to 2^64 divided by the golden ratio.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

pub(super) fn hash(key: &[u8]) -> u32 {
    chunkserver_ec::crc32c(key)
}

pub(super) fn bytes_for(keys: usize) -> usize {
    keys * BITS_PER_KEY / 8
}

/// The bits of a key, in a filter of `bytes`.
fn bits(hash: u32, bytes: usize) -> impl Iterator<Item = usize> {
    let mut state = u64::from(hash) + 1;
    (0..PROBES).map(move |_| {
        state = state.wrapping_mul(MULTIPLIER);
        state ^= state >> 32;
        (((state >> 32) * (8 * bytes as u64)) >> 32) as usize
    })
}

pub(super) fn write(hashes: &[u32], out: &mut Vec<u8>) {
    let start = out.len();
    let bytes = bytes_for(hashes.len());
    out.resize(start + bytes, 0);
    for bit in hashes.iter().flat_map(|&hash| bits(hash, bytes)) {
        out[start + bit / 8] |= 1 << (bit % 8);
    }
}

pub(super) fn admits(filter: &[u8], hash: u32) -> bool {
    !filter.is_empty() && bits(hash, filter.len()).all(|bit| filter[bit / 8] >> (bit % 8) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_one_absent_key_in_2000_is_admitted() {
        let key = |number: u32| hash(format!("photos/{number:08}").as_bytes());
        let mut filter = Vec::new();
        write(&Vec::from_iter((0..10_000).map(key)), &mut filter);
        let admitted = (10_000..410_000).filter(|&number| admits(&filter, key(number)));
        let admitted = admitted.count();
        assert!((100..300).contains(&admitted), "{admitted}");
    }
}
