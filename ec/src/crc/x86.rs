//! CRC32C for processors that multiply without carry in 256-bit vectors, but lack AVX-512.
//!
//! There, as on AMD's Zen 3, `crc-fast` uses 128 bits and is half as fast. The vector units and the
//! `crc32` instruction each take half of a span, at the same time.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{ONE, times_x};

const SPAN_BYTES: usize = 16 << 10;
const VECTOR_BYTES: usize = 32;
/// Each half is worked on in this many independent chains, which hides the instructions' latency.
const CHAINS: usize = 4;
const ROUND_BYTES: usize = CHAINS * VECTOR_BYTES;
/// In the second half, each chain has a part to itself.
const PART_BYTES: usize = SPAN_BYTES / 2 / CHAINS;

/// x to the power of `bits`, modulo the generator.
const fn power(mut bits: usize) -> i64 {
    let mut value = ONE;
    while bits > 0 {
        (value, bits) = (times_x(value), bits - 1);
    }
    value as i64
}

/// Move the low and the high 64 bits of a lane on by one round.
const FOLD: [i64; 2] = [power(8 * ROUND_BYTES + 31), power(8 * ROUND_BYTES - 33)];
/// Moves a state on by one part. The multiplication and its reduction add the 33 bits.
const PAST_PART: i64 = power(8 * PART_BYTES - 33);

/// Appends the whole spans at the start of `data`, if this is such a processor. Returns the CRC,
/// and the bytes that are left.
pub(super) fn append_spans(crc: u32, data: &[u8]) -> (u32, &[u8]) {
    let is_suited = is_x86_feature_detected!("vpclmulqdq")
        && is_x86_feature_detected!("pclmulqdq")
        && is_x86_feature_detected!("avx2")
        && !is_x86_feature_detected!("avx512vl");
    if !is_suited {
        return (crc, data);
    }
    let (spans, rest) = data.as_chunks();
    // SAFETY: the processor has the features, as just checked.
    let append = |state, span| unsafe { append_span(state, span) };
    (!spans.iter().fold(!crc, append), rest)
}

#[target_feature(enable = "avx2,pclmulqdq,vpclmulqdq")]
fn append_span(state: u32, span: &[u8; SPAN_BYTES]) -> u32 {
    let (vectors, _) = span.as_chunks::<VECTOR_BYTES>();
    // SAFETY: any 32 bytes are a valid vector.
    let load = |index: usize| unsafe { std::mem::transmute::<_, __m256i>(vectors[index]) };
    let add_words = |state: u64, bytes: &[u8]| {
        let words = bytes.as_chunks().0.iter();
        words.fold(state, |state, &word| {
            _mm_crc32_u64(state, u64::from_le_bytes(word))
        })
    };
    let fold = _mm256_set_epi64x(FOLD[1], FOLD[0], FOLD[1], FOLD[0]);
    let (mut sums, mut parts) = ([_mm256_setzero_si256(); CHAINS], [0; CHAINS]);
    for round in 0..PART_BYTES / VECTOR_BYTES {
        for chain in 0..CHAINS {
            let low = _mm256_clmulepi64_epi128::<0x00>(sums[chain], fold);
            let high = _mm256_clmulepi64_epi128::<0x11>(sums[chain], fold);
            let next = load(round * CHAINS + chain);
            sums[chain] = _mm256_xor_si256(_mm256_xor_si256(low, next), high);
            let part = (CHAINS + chain) * PART_BYTES / VECTOR_BYTES;
            parts[chain] = add_words(parts[chain], &vectors[part + round]);
        }
    }
    let past_part = |state: u64| {
        let (state, factor) = (state as i64, _mm_cvtsi64_si128(PAST_PART));
        let product = _mm_clmulepi64_si128::<0>(_mm_cvtsi64_si128(state), factor);
        _mm_crc32_u64(0, _mm_cvtsi128_si64(product) as u64)
    };
    // SAFETY: any vectors are valid bytes.
    let folded: [u8; ROUND_BYTES] = unsafe { std::mem::transmute(sums) };
    // The folded bytes have the same CRC as the first half.
    let earlier = (0..CHAINS).fold(u64::from(state), |state, _| past_part(state));
    let first_half = earlier ^ add_words(0, &folded);
    (parts.into_iter()).fold(first_half, |state, part| past_part(state) ^ part) as u32
}
