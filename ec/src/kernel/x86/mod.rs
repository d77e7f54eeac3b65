//! Weighted sums in vector registers, a cache line at a time.
#![allow(unsafe_code)]

mod tables;
mod vectors;

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use vectors::{Avx2, Avx512, Field, GfniAvx2, GfniAvx512, Ssse3};

use super::{Sums, Weights};
use crate::SHARDS_MAX;

const LINE_BYTES: usize = 64;
/// The processor's own prefetching stops at the end of each page.
const PREFETCH_BYTES: usize = 8 * LINE_BYTES;
/// The outputs whose sums stay in registers together. More take another pass.
const ROWS_MAX: usize = 4;

/// One that this processor can run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    name: &'static str,
    run: unsafe fn(&mut Sums<'_, '_>),
}

/// The kernel for a field whose vectors are `1 / $per_line` of a line, if it has its `$feature`s.
macro_rules! kernel {
    ($name:literal, $field:ty, $per_line:literal, $($feature:tt),+) => {{
        $(#[target_feature(enable = $feature)])+
        unsafe fn run(sums: &mut Sums<'_, '_>) {
            // SAFETY: the features are those of the field, and the caller has checked the shards.
            unsafe { in_passes::<$field, $per_line>(sums) }
        }
        ($(is_x86_feature_detected!($feature))&&+).then_some(Kernel { name: $name, run })
    }};
}

impl Kernel {
    /// The fastest first.
    pub(super) fn supported() -> impl Iterator<Item = Self> {
        let kernels = [
            kernel!("GFNI with AVX-512", GfniAvx512, 1, "avx512bw", "gfni"),
            kernel!("GFNI with AVX2", GfniAvx2, 2, "avx2", "gfni"),
            kernel!("AVX-512", Avx512, 1, "avx512bw"),
            kernel!("AVX2", Avx2, 2, "avx2"),
            kernel!("SSSE3", Ssse3, 4, "ssse3"),
        ];
        kernels.into_iter().flatten()
    }

    pub(super) fn name(self) -> &'static str {
        self.name
    }

    /// Does all whole lines, and says how many bytes those are.
    pub(super) fn run(self, sums: &mut Sums<'_, '_>) -> usize {
        let length = sums.sources[0].len();
        assert!(sums.sources.iter().all(|shard| shard.len() == length));
        assert!(sums.outputs.iter().all(|shard| shard.len() == length));
        // SAFETY: only `supported` makes kernels, and the shards are equally long.
        unsafe { (self.run)(sums) };
        length - length % LINE_BYTES
    }
}

/// # Safety
/// The processor must have the instructions of `F`, and all shards one length.
#[inline(always)]
unsafe fn in_passes<F: Field, const PER_LINE: usize>(sums: &mut Sums<'_, '_>) {
    let passes = sums.rows.chunks(ROWS_MAX);
    for (rows, outputs) in passes.zip(sums.outputs.chunks_mut(ROWS_MAX)) {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match outputs.len() {
                1 => pass::<F, PER_LINE, 1>(rows, sums.sources, outputs),
                2 => pass::<F, PER_LINE, 2>(rows, sums.sources, outputs),
                3 => pass::<F, PER_LINE, 3>(rows, sums.sources, outputs),
                _ => pass::<F, PER_LINE, ROWS_MAX>(rows, sums.sources, outputs),
            }
        }
    }
}

/// Reads each source once, and writes each of `ROWS` outputs once.
///
/// # Safety
/// As for [`in_passes`].
#[inline(always)]
unsafe fn pass<F: Field, const PER_LINE: usize, const ROWS: usize>(
    rows: &[Weights],
    sources: &[&[u8]],
    outputs: &mut [&mut [u8]],
) {
    const { assert!(size_of::<[F::Vector; PER_LINE]>() == LINE_BYTES) };
    let mut factors = [[F::factor(0); ROWS]; SHARDS_MAX];
    for (source, factors) in factors[..sources.len()].iter_mut().enumerate() {
        *factors = std::array::from_fn(|row| F::factor(rows[row][source]));
    }
    let outputs: [*mut u8; ROWS] = std::array::from_fn(|row| outputs[row].as_mut_ptr());
    for line in 0..sources[0].len() / LINE_BYTES {
        let at = line * LINE_BYTES;
        // SAFETY: every shard has a whole line at `at`, a prefetch may name any address, and the
        // caller vouches for the instructions.
        unsafe {
            let mut sums: [[F::Vector; PER_LINE]; ROWS] = std::mem::zeroed();
            for (source, factors) in sources.iter().zip(&factors) {
                let from = source.as_ptr().add(at);
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(PREFETCH_BYTES).cast());
                for part in 0..PER_LINE {
                    let bytes = from.cast::<F::Vector>().add(part).read_unaligned();
                    for (sum, factor) in sums.iter_mut().zip(factors) {
                        sum[part] = F::multiply_add(sum[part], factor, bytes);
                    }
                }
            }
            for (sum, output) in sums.into_iter().zip(outputs) {
                let to = output.add(at);
                _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(PREFETCH_BYTES).cast());
                to.cast::<[F::Vector; PER_LINE]>().write_unaligned(sum);
            }
        }
    }
}
