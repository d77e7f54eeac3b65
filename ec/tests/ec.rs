//! The codec and the CRCs, against published values and the libraries' own slower paths.

use chunkserver_ec::{Codec, Error, crc32c, crc32c_append, crc32c_combine};
use proptest::prelude::{Just, ProptestConfig, Strategy, any};
use proptest::test_runner::RngSeed;
use reed_solomon_erasure::galois_8::ReedSolomon;

fn noise(seed: u32, length: usize) -> Vec<u8> {
    let word = |index: usize| crc32c_append(seed, &index.to_le_bytes());
    (0..length).map(|index| (word(index) % 257) as u8).collect()
}

fn slices(shards: &[Vec<u8>]) -> Vec<&[u8]> {
    shards.iter().map(Vec::as_slice).collect()
}

fn with_parity(codec: &Codec, mut shards: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let mut parity = vec![vec![0xa5; shards[0].len()]; codec.parity_shards()];
    let mut outputs: Vec<_> = parity.iter_mut().map(Vec::as_mut_slice).collect();
    codec.encode(&slices(&shards), &mut outputs).unwrap();
    shards.extend(parity);
    shards
}

fn stripe(codec: &Codec, length: usize) -> Vec<Vec<u8>> {
    let data = (0..codec.data_shards()).map(|index| noise(index as u32, length));
    with_parity(codec, data.collect())
}

/// The vector of `TestOneEncode` in klauspost/reedsolomon, a port of Backblaze's library.
#[test]
fn parity_matches_the_go_library() {
    let data = [[0, 1], [4, 5], [2, 3], [6, 7], [8, 9]];
    let shards = with_parity(&Codec::new(5, 5).unwrap(), data.map(Vec::from).into());
    let parity = [[12, 13], [10, 11], [14, 15], [90, 91], [94, 95]];
    assert_eq!(shards[5..], parity);
}

#[test]
fn parity_matches_reed_solomon_erasure_for_every_geometry() {
    for k in 1..32 {
        for m in 1..=32 - k {
            let shards = stripe(&Codec::new(k, m).unwrap(), 37);
            let library = ReedSolomon::new(k, m).unwrap();
            assert!(library.verify(&shards).unwrap(), "{k}+{m}");
        }
    }
}

#[test]
fn all_28_double_losses_are_reconstructed() {
    let codec = Codec::new(6, 2).unwrap();
    let shards = stripe(&codec, 10_001);
    let losses: Vec<_> = (0..8).flat_map(|a| (0..a).map(move |b| (a, b))).collect();
    assert_eq!(losses.len(), 28);
    for (a, b) in losses {
        let all = slices(&shards).into_iter().enumerate();
        let present: Vec<_> = all.filter(|(i, _)| ![a, b].contains(i)).collect();
        let (mut first, mut second) = (vec![1; 10_001], vec![2; 10_001]);
        let wanted = &mut [(a, &mut first[..]), (b, &mut second[..])];
        codec.reconstruct(&present, wanted).unwrap();
        assert!(first == shards[a] && second == shards[b], "lost {a}, {b}");
    }
}

#[test]
fn verify_notices_one_flipped_bit_in_any_shard_and_tile() {
    let codec = Codec::new(6, 2).unwrap();
    let mut shards = stripe(&codec, 9000);
    assert!(codec.verify(&slices(&shards)).unwrap());
    for index in 0..8 {
        for position in [0, 4095, 4096, 8999] {
            shards[index][position] ^= 1;
            assert!(!codec.verify(&slices(&shards)).unwrap());
            shards[index][position] ^= 1;
        }
    }
}

#[test]
fn bad_calls_are_refused_with_their_cause() {
    for (data, parity) in [(0, 1), (1, 0), (30, 3), (usize::MAX, 2)] {
        let error = Codec::new(data, parity).unwrap_err();
        assert_eq!(error, Error::Geometry { data, parity });
    }
    let codec = Codec::new(2, 1).unwrap();
    let refusal = |present: &[(usize, &[u8])], index| {
        let mut output = [7];
        let result = codec.reconstruct(present, &mut [(index, &mut output)]);
        assert_eq!(output, [7]);
        result.unwrap_err().to_string()
    };
    assert!(refusal(&[(0, b"a")], 1).contains("where 2 are needed"));
    assert!(refusal(&[(0, b"a"), (0, b"a")], 1).contains("twice"));
    assert!(refusal(&[(0, b"a"), (3, b"a")], 1).contains("no shard 3"));
    assert!(refusal(&[(0, b"a"), (1, b"a")], 256).contains("no shard 256"));
    assert!(refusal(&[(0, b"a"), (1, b"ab")], 2).contains("equally long"));
    assert!(codec.encode(&[b"a", b"b"], &mut []).is_err());
    assert!(codec.encode(&[b"a", b"b"], &mut [&mut [0; 2]]).is_err());
    assert!(codec.verify(&[b"a", b"b"]).is_err());
}

#[test]
fn crc_matches_the_catalogued_check_value() {
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    assert_eq!(crc32c_append(crc32c(b"1234"), b"56789"), 0xe306_9283);
    let combined = crc32c_combine(crc32c(b"1234"), crc32c(b"56789"), 5);
    assert_eq!(combined, 0xe306_9283);
    assert_eq!(crc32c_combine(0xe306_9283, crc32c(b""), 0), 0xe306_9283);
}

/// k, m, and the shards' indices in some order.
fn shuffled_geometry() -> impl Strategy<Value = (usize, usize, Vec<usize>)> {
    (1..=20usize, 1..=12usize).prop_flat_map(|(k, m)| {
        let order = Just((0..k + m).collect::<Vec<_>>()).prop_shuffle();
        (Just(k), Just(m), order)
    })
}

proptest::proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_k_shards_give_any_range_of_any_shard(
        (k, m, order) in shuffled_geometry(),
        start in 0..100usize,
        length in proptest::prop_oneof![0..3usize, 0..9000usize],
    ) {
        let codec = Codec::new(k, m).unwrap();
        let shards = stripe(&codec, start + length);
        let present: Vec<_> = order.iter().map(|&i| (i, &shards[i][start..])).collect();
        for (index, shard) in shards.iter().enumerate() {
            let mut output = vec![0x5a; length];
            codec.reconstruct(&present, &mut [(index, &mut output)]).unwrap();
            assert!(output == shard[start..], "shard {index}");
        }
    }

    #[test]
    fn the_crc_matches_the_crc32c_crate_at_any_length_and_alignment(
        before in any::<u32>(),
        start in 0..64usize,
        length in proptest::prop_oneof![8100..8300usize, 0..300_000usize],
    ) {
        let bytes = &noise(before, start + length)[start..];
        assert_eq!(crc32c_append(before, bytes), crc32c::crc32c_append(before, bytes));
    }

    #[test]
    fn combine_matches_the_crc32c_crate_at_any_length(
        (first, second, bits) in any::<(u32, u32, usize)>(),
        shift in 0..usize::BITS,
    ) {
        let length = (bits >> shift).max(1);
        let expected = crc32c::crc32c_combine(first, second, length);
        assert_eq!(crc32c_combine(first, second, length as u64), expected);
    }
}
