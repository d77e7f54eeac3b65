//! The Reed-Solomon code.
//!
//! At each byte position, shard `i` holds the value at `i` of one polynomial of degree below k.
//! Any shard is therefore a weighted sum of any k others, and Lagrange's formula gives the
//! weights without inverting a matrix. Encoding is the case where the sources are shards 0 to k-1.

use reed_solomon_erasure::galois_8;

use crate::kernel::{Kernel, Sums, Weights};
use crate::{Error, Result};

/// The most data and parity shards in a stripe.
pub const SHARDS_MAX: usize = 32;

/// How much parity [`Codec::verify`] computes at a time.
const VERIFIED_BYTES: usize = 4096;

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
        common_length(data, parity.iter().map(|shard| shard.len()))?;
        Kernel::best().run(&mut Sums {
            rows: &self.parity_weights,
            sources: data,
            outputs: parity,
        });
        Ok(())
    }

    /// Says whether the last m of the k+m `shards` are the parity of the first k.
    pub fn verify(&self, shards: &[&[u8]]) -> Result<bool> {
        check_count(shards.len(), self.data_shards + self.parity_shards())?;
        let (data, parity) = shards.split_at(self.data_shards);
        let length = common_length(data, parity.iter().map(|shard| shard.len()))?;
        let mut scratch = vec![[0; VERIFIED_BYTES]; parity.len()];
        for start in (0..length).step_by(VERIFIED_BYTES) {
            let tile = start..length.min(start + VERIFIED_BYTES);
            let data: Vec<_> = data.iter().map(|shard| &shard[tile.clone()]).collect();
            let mut expected: Vec<_> = scratch.iter_mut().map(|s| &mut s[..tile.len()]).collect();
            self.encode(&data, &mut expected)?;
            let mut pairs = expected.iter().zip(parity);
            if pairs.any(|(expected, shard)| **expected != shard[tile.clone()]) {
                return Ok(false);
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
        common_length(&sources[..k], wanted.iter().map(|(_, shard)| shard.len()))?;
        let rows = wanted
            .iter()
            .map(|(index, _)| Ok(weights(&indices[..k], self.point(*index)?)))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs: Vec<_> = wanted.iter_mut().map(|(_, shard)| &mut **shard).collect();
        Kernel::best().run(&mut Sums {
            rows: &rows,
            sources: &sources[..k],
            outputs: &mut outputs,
        });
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

/// Names the instructions that compute parity on this processor, such as `AVX2`. It is for the benchmark.
#[doc(hidden)]
pub fn kernel_name() -> &'static str {
    Kernel::best().name()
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
