//! The Reed-Solomon code.
//!
//! At each byte position, shard `i` holds the value at `i` of one polynomial of degree below k.
//! Any shard is therefore a weighted sum of any k others, and Lagrange's formula gives the
//! weights without inverting a matrix. Encoding is the case where the sources are shards 0 to k-1.

use reed_solomon_erasure::galois_8;

use crate::{Error, Result};

/// The most data and parity shards in a stripe.
pub const SHARDS_MAX: usize = 32;

/// All outputs are computed for this much of the sources before moving on, so that the sources
/// come from memory once and then from the first-level cache.
const TILE_BYTES: usize = 4096;

/// The factor of each source in one output shard.
type Weights = [u8; SHARDS_MAX];

/// A Reed-Solomon code with k data shards and m parity shards, numbered in that order.
#[derive(Clone, Debug)]
pub struct Codec {
    data_shards: usize,
    parity_weights: Vec<Weights>,
}

impl Codec {
    /// Makes the code for any k >= 1 and m >= 1 with k+m <= [`SHARDS_MAX`].
    pub fn new(data_shards: usize, parity_shards: usize) -> Result<Self> {
        let shards = data_shards.saturating_add(parity_shards);
        if data_shards == 0 || parity_shards == 0 || shards > SHARDS_MAX {
            return Err(Error::Geometry {
                data: data_shards,
                parity: parity_shards,
            });
        }
        check_cpu()?;
        let sources: Vec<u8> = (0..data_shards as u8).collect();
        let parity_weights = (data_shards..shards)
            .map(|target| weights(&sources, target as u8))
            .collect();
        Ok(Self {
            data_shards,
            parity_weights,
        })
    }

    /// k.
    pub fn data_shards(&self) -> usize {
        self.data_shards
    }

    /// m.
    pub fn parity_shards(&self) -> usize {
        self.parity_weights.len()
    }

    /// Overwrites the m `parity` shards with those of the k `data` shards.
    pub fn encode(&self, data: &[&[u8]], parity: &mut [&mut [u8]]) -> Result<()> {
        check_count(data.len(), self.data_shards)?;
        check_count(parity.len(), self.parity_shards())?;
        let length = common_length(data, parity.iter().map(|shard| shard.len()))?;
        for (start, end) in tiles(length) {
            for (weights, shard) in self.parity_weights.iter().zip(parity.iter_mut()) {
                weighted_sum(weights, data, start, &mut shard[start..end]);
            }
        }
        Ok(())
    }

    /// Says whether the last m of the k+m `shards` are the parity of the first k.
    pub fn verify(&self, shards: &[&[u8]]) -> Result<bool> {
        check_count(shards.len(), self.data_shards + self.parity_shards())?;
        let (data, parity) = shards.split_at(self.data_shards);
        let length = common_length(data, parity.iter().map(|shard| shard.len()))?;
        let mut scratch = [0; TILE_BYTES];
        for (start, end) in tiles(length) {
            let expected = &mut scratch[..end - start];
            for (weights, shard) in self.parity_weights.iter().zip(parity) {
                weighted_sum(weights, data, start, expected);
                if *expected != shard[start..end] {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Computes the `wanted` shards, data or parity, from the first k of `present`.
    ///
    /// Each slice comes with its shard's index, and all cover the same byte range of their shards.
    /// The sources are trusted: check their CRCs first.
    pub fn reconstruct(
        &self,
        present: &[(usize, &[u8])],
        wanted: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        let k = self.data_shards;
        check_count(present.len().min(k), k)?;
        let mut indices = [0; SHARDS_MAX];
        let mut sources: [&[u8]; SHARDS_MAX] = [&[]; SHARDS_MAX];
        for (slot, &(index, shard)) in present[..k].iter().enumerate() {
            let point = self.point(index)?;
            if indices[..slot].contains(&point) {
                return Err(Error::RepeatedShard(index));
            }
            (indices[slot], sources[slot]) = (point, shard);
        }
        let length = common_length(&sources[..k], wanted.iter().map(|(_, shard)| shard.len()))?;
        let rows = wanted
            .iter()
            .map(|(index, _)| Ok(weights(&indices[..k], self.point(*index)?)))
            .collect::<Result<Vec<_>>>()?;
        for (start, end) in tiles(length) {
            for (weights, (_, shard)) in rows.iter().zip(wanted.iter_mut()) {
                weighted_sum(weights, &sources[..k], start, &mut shard[start..end]);
            }
        }
        Ok(())
    }

    /// The field element at which shard `index` samples the polynomial.
    fn point(&self, index: usize) -> Result<u8> {
        let shards = self.data_shards + self.parity_shards();
        if index >= shards {
            return Err(Error::NoSuchShard { index, shards });
        }
        Ok(index as u8)
    }
}

/// Lagrange's weights for the value at `target`, given those at the distinct `sources`.
fn weights(sources: &[u8], target: u8) -> Weights {
    let mut weights = [0; SHARDS_MAX];
    for (weight, &source) in weights.iter_mut().zip(sources) {
        let (mut above, mut below) = (1, 1);
        for &other in sources.iter().filter(|&&other| other != source) {
            above = galois_8::mul(above, target ^ other);
            below = galois_8::mul(below, source ^ other);
        }
        *weight = galois_8::div(above, below);
    }
    weights
}

/// Fills `tile`, which is not empty, from the bytes at `start` of each source.
fn weighted_sum(weights: &Weights, sources: &[&[u8]], start: usize, tile: &mut [u8]) {
    let end = start + tile.len();
    galois_8::mul_slice(weights[0], &sources[0][start..end], tile);
    for (&weight, source) in weights.iter().zip(sources).skip(1) {
        galois_8::mul_slice_xor(weight, &source[start..end], tile);
    }
}

fn tiles(length: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..length)
        .step_by(TILE_BYTES)
        .map(move |start| (start, length.min(start + TILE_BYTES)))
}

fn check_count(given: usize, needed: usize) -> Result<()> {
    if given != needed {
        return Err(Error::ShardCount { given, needed });
    }
    Ok(())
}

fn common_length(sources: &[&[u8]], outputs: impl Iterator<Item = usize>) -> Result<usize> {
    let first = sources[0].len();
    let mut lengths = sources.iter().map(|shard| shard.len()).chain(outputs);
    match lengths.find(|&length| length != first) {
        Some(other) => Err(Error::ShardLength { first, other }),
        None => Ok(first),
    }
}

/// On x86-64, `simd-accel` compiles its C with `-march=haswell` and checks nothing at run time.
/// Elsewhere it uses only what the target always has.
fn check_cpu() -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    for (feature, present) in [
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("BMI1", is_x86_feature_detected!("bmi1")),
        ("BMI2", is_x86_feature_detected!("bmi2")),
    ] {
        if !present {
            return Err(Error::UnsupportedCpu(feature));
        }
    }
    Ok(())
}
