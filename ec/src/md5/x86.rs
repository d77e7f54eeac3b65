//! The rounds of RFC 1321 in eight lanes of 32 bits.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Block, Kernel, LANES};

/// Step i adds the first 32 bits of |sin(i + 1)|.
const SINES: [u32; 64] = [
    0xd76a_a478,
    0xe8c7_b756,
    0x2420_70db,
    0xc1bd_ceee,
    0xf57c_0faf,
    0x4787_c62a,
    0xa830_4613,
    0xfd46_9501,
    0x6980_98d8,
    0x8b44_f7af,
    0xffff_5bb1,
    0x895c_d7be,
    0x6b90_1122,
    0xfd98_7193,
    0xa679_438e,
    0x49b4_0821,
    0xf61e_2562,
    0xc040_b340,
    0x265e_5a51,
    0xe9b6_c7aa,
    0xd62f_105d,
    0x0244_1453,
    0xd8a1_e681,
    0xe7d3_fbc8,
    0x21e1_cde6,
    0xc337_07d6,
    0xf4d5_0d87,
    0x455a_14ed,
    0xa9e3_e905,
    0xfcef_a3f8,
    0x676f_02d9,
    0x8d2a_4c8a,
    0xfffa_3942,
    0x8771_f681,
    0x6d9d_6122,
    0xfde5_380c,
    0xa4be_ea44,
    0x4bde_cfa9,
    0xf6bb_4b60,
    0xbebf_bc70,
    0x289b_7ec6,
    0xeaa1_27fa,
    0xd4ef_3085,
    0x0488_1d05,
    0xd9d4_d039,
    0xe6db_99e5,
    0x1fa2_7cf8,
    0xc4ac_5665,
    0xf429_2244,
    0x432a_ff97,
    0xab94_23a7,
    0xfc93_a039,
    0x655b_59c3,
    0x8f0c_cc92,
    0xffef_f47d,
    0x8584_5dd1,
    0x6fa8_7e4f,
    0xfe2c_e6e0,
    0xa301_4314,
    0x4e08_11a1,
    0xf753_7e82,
    0xbd3a_f235,
    0x2ad7_d2bb,
    0xeb86_d391,
];
/// By round, and by step within each four.
const ROTATIONS: [[i32; 4]; 4] = [
    [7, 12, 17, 22],
    [5, 9, 14, 20],
    [4, 11, 16, 23],
    [6, 10, 15, 21],
];

/// Compiles [`compress`] for `$feature`, and gives it if the processor has that.
macro_rules! kernel {
    ($feature:tt) => {{
        #[target_feature(enable = $feature)]
        fn compiled(words: &mut [[u32; 4]; LANES], blocks: [&[Block]; LANES]) {
            // SAFETY: the feature includes AVX2.
            unsafe { compress(words, blocks) }
        }
        // SAFETY: it is given out only if the processor has the feature.
        let kernel: Kernel = |words, blocks| unsafe { compiled(words, blocks) };
        is_x86_feature_detected!($feature).then_some(kernel)
    }};
}

/// The fastest first. With AVX-512 the compiler makes one instruction of each rotation and mix.
pub(super) fn supported() -> impl Iterator<Item = Kernel> {
    [kernel!("avx512vl"), kernel!("avx2")].into_iter().flatten()
}

/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn compress(words: &mut [[u32; 4]; LANES], blocks: [&[Block]; LANES]) {
    // SAFETY: the caller vouches for AVX2, and a vector is eight words.
    unsafe {
        let by_word: [[u32; LANES]; 4] = std::array::from_fn(|at| words.map(|lane| lane[at]));
        let mut state: [__m256i; 4] = std::mem::transmute(by_word);
        for index in 0..blocks[0].len() {
            let blocks = blocks.map(|lane| &lane[index]);
            let message = [transposed(blocks, 0), transposed(blocks, 32)];
            let mut next = state;
            macro_rules! steps {
                ($($first:literal)+) => {$(
                    step::<{ $first }>(&mut next, &message);
                    step::<{ $first + 1 }>(&mut next, &message);
                    step::<{ $first + 2 }>(&mut next, &message);
                    step::<{ $first + 3 }>(&mut next, &message);
                )+};
            }
            steps!(0 4 8 12 16 20 24 28 32 36 40 44 48 52 56 60);
            for (word, next) in state.iter_mut().zip(next) {
                *word = _mm256_add_epi32(*word, next);
            }
        }
        let by_word: [[u32; LANES]; 4] = std::mem::transmute(state);
        *words = std::array::from_fn(|lane| by_word.map(|word| word[lane]));
    }
}

/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn step<const STEP: usize>(state: &mut [__m256i; 4], message: &[[__m256i; 8]; 2]) {
    let ([a, b, c, d], round) = (*state, STEP / 16);
    let word = [STEP, 5 * STEP + 1, 3 * STEP + 5, 7 * STEP][round] % 16;
    let bits = ROTATIONS[round][STEP % 4];
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let mixed = match round {
            0 => _mm256_xor_si256(d, _mm256_and_si256(b, _mm256_xor_si256(c, d))),
            1 => _mm256_or_si256(_mm256_and_si256(b, d), _mm256_andnot_si256(d, c)),
            2 => _mm256_xor_si256(b, _mm256_xor_si256(c, d)),
            _ => {
                let not_d = _mm256_xor_si256(d, _mm256_set1_epi32(-1));
                _mm256_xor_si256(c, _mm256_or_si256(b, not_d))
            }
        };
        let sine = _mm256_set1_epi32(SINES[STEP] as i32);
        let early = _mm256_add_epi32(a, _mm256_add_epi32(message[word / 8][word % 8], sine));
        let sum = _mm256_add_epi32(opaque(early), mixed);
        let rotated = _mm256_or_si256(
            _mm256_sllv_epi32(sum, _mm256_set1_epi32(bits)),
            _mm256_srlv_epi32(sum, _mm256_set1_epi32(32 - bits)),
        );
        *state = [d, _mm256_add_epi32(b, rotated), b, c];
    }
}

/// Keeps the compiler from putting off this sum until after the step before has ended.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags))
    };
    sum
}

/// The eight words from byte `start` on, each from all lanes.
///
/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn transposed(blocks: [&Block; LANES], start: usize) -> [__m256i; 8] {
    // SAFETY: the caller vouches for AVX2, and each load has its 16 bytes.
    unsafe {
        let mut words = [_mm256_setzero_si256(); 8];
        for (half, words) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let at = |lane: usize| blocks[lane][start + 16 * half..][..16].as_ptr().cast();
            let (a, b) = (
                _mm256_loadu2_m128i(at(4), at(0)),
                _mm256_loadu2_m128i(at(5), at(1)),
            );
            let (c, d) = (
                _mm256_loadu2_m128i(at(6), at(2)),
                _mm256_loadu2_m128i(at(7), at(3)),
            );
            let (low_ab, low_cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let (high_ab, high_cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            *words = [
                _mm256_unpacklo_epi64(low_ab, low_cd),
                _mm256_unpackhi_epi64(low_ab, low_cd),
                _mm256_unpacklo_epi64(high_ab, high_cd),
                _mm256_unpackhi_epi64(high_ab, high_cd),
            ];
        }
        words
    }
}
