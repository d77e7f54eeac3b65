//! Every kernel that this processor has, against `reed-solomon-erasure`.

use reed_solomon_erasure::galois_8;

use super::{Kernel, Sums, Weights};
use crate::{SHARDS_MAX, crc32c_append};

fn noise(seed: usize, length: usize) -> Vec<u8> {
    let byte = |at: usize| (crc32c_append(seed as u32, &at.to_le_bytes()) % 257) as u8;
    (0..length).map(byte).collect()
}

fn check(kernel: Kernel, rows: &[Weights], k: usize, length: usize) {
    // Each shard starts at another distance from a cache line's start.
    let padded: Vec<_> = (0..k).map(|index| noise(index, index + length)).collect();
    let sources: Vec<_> = (0..k).map(|index| &padded[index][index..]).collect();
    let sum = |weights: &Weights, at: usize| {
        let terms = sources.iter().zip(weights);
        terms.fold(0, |sum, (source, &w)| sum ^ galois_8::mul(w, source[at]))
    };
    let row = |weights| (0..length).map(|at| sum(weights, at)).collect();
    let expected: Vec<Vec<u8>> = rows.iter().map(row).collect();

    let mut fenced = vec![vec![0xa5; length + 2]; rows.len()];
    let mut outputs: Vec<_> = fenced.iter_mut().map(|o| &mut o[1..=length]).collect();
    kernel.run(&mut Sums {
        rows,
        sources: &sources,
        outputs: &mut outputs,
    });
    for (output, expected) in fenced.iter().zip(&expected) {
        let is_right = *output == [&[0xa5], &expected[..], &[0xa5]].concat();
        assert!(is_right, "{kernel:?}, {k}+{}, {length} bytes", rows.len());
    }
}

#[test]
fn every_kernel_is_right_for_any_shape_length_and_alignment() {
    let rows: Vec<Weights> = (100..109)
        .map(|seed| noise(seed, SHARDS_MAX).try_into().unwrap())
        .collect();
    for kernel in Kernel::supported() {
        for k in [1, 2, 6, 17, 31] {
            for m in 1..=rows.len() {
                for length in [0, 1, 63, 64, 65, 200] {
                    check(kernel, &rows[..m], k, length);
                }
            }
        }
        check(kernel, &rows[..2], 6, 65_536 + 4099);
    }
}

#[test]
fn every_kernel_is_right_for_every_weight() {
    let rows: Vec<Weights> = (0..=255).map(|weight| [weight; SHARDS_MAX]).collect();
    for kernel in Kernel::supported() {
        check(kernel, &rows, 1, 2048);
    }
}

#[test]
fn the_fastest_kernel_is_the_one_in_use() {
    assert_eq!(Kernel::best().name(), Kernel::supported()[0].name());
}
