//! Multiplying a vector of bytes by one element of GF(2^8), in each instruction set.

use std::arch::x86_64::*;

use super::tables::{MATRICES, NIBBLES};

/// Its functions are inlined into a caller that is compiled for the instruction set.
pub(super) trait Field {
    /// Plain bytes, for which all zeros are a valid value.
    type Vector: Copy;
    type Factor: Copy;

    fn factor(weight: u8) -> Self::Factor;

    /// `sum + factor * bytes`.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    unsafe fn multiply_add(
        sum: Self::Vector,
        factor: &Self::Factor,
        bytes: Self::Vector,
    ) -> Self::Vector;
}

/// Looks up the products of each byte's two nibbles.
macro_rules! by_nibbles {
    ($name:ident, $vector:ty, $widen:path, $splat:path, $and:path, $shift:ident, $shuffle:path, $xor:path) => {
        pub(super) struct $name;

        impl Field for $name {
            type Vector = $vector;
            type Factor = [[u8; 16]; 2];

            fn factor(weight: u8) -> Self::Factor {
                NIBBLES[usize::from(weight)]
            }

            #[inline(always)]
            unsafe fn multiply_add(sum: $vector, factor: &Self::Factor, bytes: $vector) -> $vector {
                // SAFETY: the caller vouches for the instructions, and each table has 16 bytes.
                unsafe {
                    let low = $widen(_mm_loadu_si128(factor[0].as_ptr().cast()));
                    let high = $widen(_mm_loadu_si128(factor[1].as_ptr().cast()));
                    let low = $shuffle(low, $and(bytes, $splat(15)));
                    let high = $shuffle(high, $and($shift::<4>(bytes), $splat(15)));
                    $xor(sum, $xor(low, high))
                }
            }
        }
    };
}

/// Applies a matrix of bits to each byte. `GF2P8MULB` would use another polynomial than ours.
macro_rules! by_matrix {
    ($name:ident, $vector:ty, $splat:path, $affine:ident, $xor:path) => {
        pub(super) struct $name;

        impl Field for $name {
            type Vector = $vector;
            type Factor = u64;

            fn factor(weight: u8) -> u64 {
                MATRICES[usize::from(weight)]
            }

            #[inline(always)]
            unsafe fn multiply_add(sum: $vector, factor: &u64, bytes: $vector) -> $vector {
                // SAFETY: the caller vouches for the instructions.
                unsafe { $xor(sum, $affine::<0>(bytes, $splat(*factor as i64))) }
            }
        }
    };
}

by_nibbles! {
    Ssse3, __m128i, std::convert::identity, _mm_set1_epi8,
    _mm_and_si128, _mm_srli_epi16, _mm_shuffle_epi8, _mm_xor_si128
}
by_nibbles! {
    Avx2, __m256i, _mm256_broadcastsi128_si256, _mm256_set1_epi8,
    _mm256_and_si256, _mm256_srli_epi16, _mm256_shuffle_epi8, _mm256_xor_si256
}
by_nibbles! {
    Avx512, __m512i, _mm512_broadcast_i32x4, _mm512_set1_epi8,
    _mm512_and_si512, _mm512_srli_epi16, _mm512_shuffle_epi8, _mm512_xor_si512
}
by_matrix! {
    GfniAvx2, __m256i, _mm256_set1_epi64x, _mm256_gf2p8affine_epi64_epi8, _mm256_xor_si256
}
by_matrix! {
    GfniAvx512, __m512i, _mm512_set1_epi64, _mm512_gf2p8affine_epi64_epi8, _mm512_xor_si512
}
