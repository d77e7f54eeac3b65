//! Weighted sums on any processor, by `reed-solomon-erasure`.

use reed_solomon_erasure::galois_8;

use super::Sums;

/// All outputs are computed for this much of the sources before moving on, so that the
/// sources come from memory once and then from the first-level cache.
const TILE_BYTES: usize = 4096;

/// Computes the outputs from `done` on.
pub(super) fn finish(sums: &mut Sums<'_, '_>, done: usize) {
    let (sources, length) = (sums.sources, sums.sources[0].len());
    for start in (done..length).step_by(TILE_BYTES) {
        let tile = start..length.min(start + TILE_BYTES);
        for (weights, output) in sums.rows.iter().zip(sums.outputs.iter_mut()) {
            let output = &mut output[tile.clone()];
            galois_8::mul_slice(weights[0], &sources[0][tile.clone()], output);
            for (&weight, source) in weights.iter().zip(sources).skip(1) {
                galois_8::mul_slice_xor(weight, &source[tile.clone()], output);
            }
        }
    }
}
