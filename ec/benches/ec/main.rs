//! The speed of 6+2 with 1 MiB shards, in data bytes, beside ISA-L where it is installed.

mod isal;

use std::hint::black_box;

use chunkserver_ec::{Codec, crc32c, crc32c_append, crc32c_combine};
use criterion::{Criterion, Throughput};
use isal::Isal;

const SHARD_BYTES: usize = 1 << 20;
const BLOCK_BYTES: usize = 64 << 10;

fn shard(seed: u32) -> Vec<u8> {
    let word = |index: usize| crc32c_append(seed, &index.to_le_bytes()).to_le_bytes();
    (0..SHARD_BYTES / 4).flat_map(word).collect()
}

/// The weights of the six `sources` in each of the two `targets`, row after row.
fn matrix(codec: &Codec, sources: [usize; 6], targets: [usize; 2]) -> Vec<u8> {
    let units = [0, 1, 2, 3, 4, 5].map(|row| [0, 1, 2, 3, 4, 5].map(|i| u8::from(i == row)));
    let present: Vec<_> = (0..6).map(|i| (sources[i], &units[i][..])).collect();
    let mut matrix = vec![0; 12];
    let mut rows: Vec<_> = targets.into_iter().zip(matrix.chunks_mut(6)).collect();
    codec.reconstruct(&present, &mut rows).unwrap();
    matrix
}

fn parity(criterion: &mut Criterion) {
    let codec = Codec::new(6, 2).unwrap();
    let mut shards: Vec<_> = (0..8).map(shard).collect();
    let (data, parity) = shards.split_at_mut(6);
    let data: Vec<_> = data.iter().map(Vec::as_slice).collect();
    let mut parity: Vec<_> = parity.iter_mut().map(Vec::as_mut_slice).collect();
    codec.encode(&data, &mut parity).unwrap();
    let shards: Vec<_> = shards.iter().map(Vec::as_slice).collect();
    let present: Vec<_> = shards.iter().copied().enumerate().skip(2).collect();
    let (mut first, mut second) = (shard(8), shard(9));

    let mut group = criterion.benchmark_group("6+2");
    group.throughput(Throughput::BytesDecimal(6 * SHARD_BYTES as u64));
    group.bench_function("encode", |bencher| {
        bencher.iter(|| codec.encode(&shards[..6], &mut [&mut first, &mut second]));
    });
    group.bench_function("verify", |bencher| bencher.iter(|| codec.verify(&shards)));
    group.bench_function("reconstruct two", |bencher| {
        bencher.iter(|| codec.reconstruct(&present, &mut [(0, &mut first), (1, &mut second)]));
    });
    for (name, sources, targets) in [
        ("ISA-L encode", [0, 1, 2, 3, 4, 5], [6, 7]),
        ("ISA-L reconstruct two", [2, 3, 4, 5, 6, 7], [0, 1]),
    ] {
        let isal = match Isal::load(&matrix(&codec, sources, targets)) {
            Ok(isal) => isal,
            Err(error) => return eprintln!("ISA-L is left out: {error}"),
        };
        let sources = sources.map(|index| shards[index]);
        isal.multiply(sources, [&mut first, &mut second]);
        assert!(first == shards[targets[0]] && second == shards[targets[1]]);
        group.bench_function(name, |bencher| {
            bencher.iter(|| isal.multiply(sources, [&mut first, &mut second]));
        });
    }
}

/// The CRC of each shard, for each block.
type BlockCrcs = [[u32; 8]; SHARD_BYTES / BLOCK_BYTES];

/// Encodes a span of a stripe's shards, takes the CRCs of its blocks, and goes on to the next.
fn by_spans(
    stripe: &mut [u8],
    span_bytes: usize,
    crc: impl Fn(&[u8]) -> u32,
    encode: impl Fn([&[u8]; 6], [&mut [u8]; 2]),
) -> BlockCrcs {
    let mut crcs = BlockCrcs::default();
    for (number, crcs) in crcs.chunks_mut(span_bytes / BLOCK_BYTES).enumerate() {
        let shards = stripe.chunks_mut(SHARD_BYTES);
        let mut spans = shards.map(|shard| &mut shard[number * span_bytes..][..span_bytes]);
        let data = [(); 6].map(|()| &*spans.next().unwrap());
        let [first, second] = [(); 2].map(|()| spans.next().unwrap());
        encode(data, [first, second]);
        for (index, span) in data.into_iter().chain([&*first, second]).enumerate() {
            for (crcs, block) in crcs.iter_mut().zip(span.chunks(BLOCK_BYTES)) {
                crcs[index] = crc(block);
            }
        }
    }
    crcs
}

/// What the store does to a stripe, which lies in one page-aligned buffer.
fn parity_and_crcs(criterion: &mut Criterion) {
    let codec = Codec::new(6, 2).unwrap();
    let mut memory: Vec<u8> = (0..9).flat_map(shard).collect();
    let start = memory.as_ptr().align_offset(4096);
    let stripe = &mut memory[start..][..8 * SHARD_BYTES];
    let ours = |stripe: &mut [u8]| {
        by_spans(stripe, BLOCK_BYTES, crc32c, |data, mut parity| {
            codec.encode(&data, &mut parity).unwrap();
        })
    };
    let mut group = criterion.benchmark_group("6+2 with block CRCs");
    group.throughput(Throughput::BytesDecimal(6 * SHARD_BYTES as u64));
    group.bench_function("block by block", |bencher| bencher.iter(|| ours(stripe)));

    let Ok(isal) = Isal::load(&matrix(&codec, [0, 1, 2, 3, 4, 5], [6, 7])) else {
        return;
    };
    let expected = ours(stripe);
    for (name, span_bytes) in [
        ("ISA-L encode, then CRCs", SHARD_BYTES),
        ("ISA-L block by block", BLOCK_BYTES),
    ] {
        let theirs = |stripe: &mut [u8]| {
            let crc = |block: &[u8]| isal.crc32c(block);
            by_spans(stripe, span_bytes, crc, |data, parity| {
                isal.multiply(data, parity)
            })
        };
        assert_eq!(theirs(stripe), expected);
        group.bench_function(name, |bencher| bencher.iter(|| theirs(stripe)));
    }
}

fn checksums(criterion: &mut Criterion) {
    criterion.bench_function("crc32c/combine", |bencher| {
        bencher.iter(|| crc32c_combine(black_box(1), 2, black_box(0x3_1234_5678)));
    });
    let block = &shard(0)[..BLOCK_BYTES];
    let mut group = criterion.benchmark_group("crc32c");
    group.throughput(Throughput::BytesDecimal(block.len() as u64));
    group.bench_function("64 KiB", |bencher| {
        bencher.iter(|| crc32c(black_box(block)));
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    eprintln!("Kernel: {}", chunkserver_ec::kernel_name());
    parity(&mut criterion);
    parity_and_crcs(&mut criterion);
    checksums(&mut criterion);
    criterion.final_summary();
}
