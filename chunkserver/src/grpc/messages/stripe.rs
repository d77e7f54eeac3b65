//! Stripes that the client encodes and the server verifies.

use bytes::{Bytes, BytesMut};
use chunkserver_ec::{Codec, crc32c, crc32c_append, crc32c_combine};
use chunkserver_proto::v1 as pb;

use super::{check_crc, invalid};
use crate::limits::SHARD_BYTES_MAX;
use crate::{PoolInfo, Result};

/// The longest message that a server takes: a full stripe of its own code, or of 6+2.
pub(crate) fn message_bytes_max(shards: usize) -> usize {
    shards.max(8) * SHARD_BYTES_MAX + 4096
}

pub(crate) fn codec(pool: &PoolInfo) -> Result<Codec> {
    Codec::new(pool.data_shards, pool.parity_shards).map_err(|error| invalid(error.to_string()))
}

/// Cuts `data`, of 1 byte to k full shards, into a stripe. Only a padded shard is copied.
pub(crate) fn encode(codec: &Codec, mut data: Bytes) -> pb::Stripe {
    let data_length = data.len() as u32;
    let shard_bytes = data.len().div_ceil(codec.data_shards());
    let mut shards: Vec<Bytes> = Vec::new();
    for _ in 0..codec.data_shards() {
        shards.push(if data.len() >= shard_bytes {
            data.split_to(shard_bytes)
        } else {
            let mut padded = BytesMut::from(&std::mem::take(&mut data)[..]);
            padded.resize(shard_bytes, 0);
            padded.freeze()
        });
    }

    let mut parity = vec![vec![0; shard_bytes]; codec.parity_shards()];
    let sources: Vec<&[u8]> = shards.iter().map(|shard| &shard[..]).collect();
    let mut targets: Vec<&mut [u8]> = parity.iter_mut().map(|shard| &mut shard[..]).collect();
    codec
        .encode(&sources, &mut targets)
        .expect("there are k and m shards of one length");
    shards.extend(parity.into_iter().map(Bytes::from));

    let shard = |data: Bytes| pb::Shard {
        crc32c: crc32c(&data),
        data,
    };
    pb::Stripe {
        data_length,
        shards: shards.into_iter().map(shard).collect(),
    }
}

/// The chunk bytes in a well-formed stripe, one piece for each shard that has any.
pub(crate) fn pieces(stripe: &pb::Stripe) -> impl Iterator<Item = Bytes> {
    let mut remaining = stripe.data_length as usize;
    stripe.shards.iter().map_while(move |shard| {
        let length = shard.data.len().min(remaining);
        remaining -= length;
        (length > 0).then(|| shard.data.slice(..length))
    })
}

/// Extends `crc` over the chunk bytes in a well-formed stripe.
pub(crate) fn append_crc(crc: u32, stripe: &pb::Stripe) -> u32 {
    let pieces = pieces(stripe).zip(&stripe.shards);
    pieces.fold(crc, |crc, (piece, shard)| {
        match piece.len() == shard.data.len() {
            true => crc32c_combine(crc, shard.crc32c, piece.len() as u64),
            false => crc32c_append(crc, &piece),
        }
    })
}

/// Takes a stripe with the codec's number of shards. Checks its shape, then its CRCs, then its
/// parity and padding, so that damage on the way is not taken for a client's mistake.
pub(crate) fn verify(codec: &Codec, stripe: &pb::Stripe) -> Result<()> {
    check_shape(codec, stripe)?;
    for (index, shard) in stripe.shards.iter().enumerate() {
        let what = format_args!("shard {index} of a stripe");
        check_crc(what, shard.crc32c, crc32c(&shard.data))?;
    }

    let shards: Vec<&[u8]> = stripe.shards.iter().map(|shard| &shard.data[..]).collect();
    if !codec.verify(&shards).is_ok_and(|matches| matches) {
        return Err(invalid(
            "the stripe's parity does not match its data; encode it with the systematic \
             Vandermonde Reed-Solomon code over GF(2^8)",
        ));
    }

    let mut remaining = stripe.data_length as usize;
    for shard in &shards[..codec.data_shards()] {
        let (data, padding) = shard.split_at(remaining.min(shard.len()));
        remaining -= data.len();
        if padding.iter().any(|&byte| byte != 0) {
            return Err(invalid(
                "the stripe has bytes other than zeros past its data length",
            ));
        }
    }
    Ok(())
}

fn check_shape(codec: &Codec, stripe: &pb::Stripe) -> Result<()> {
    let shard_bytes = stripe.shards[0].data.len();
    if !(1..=SHARD_BYTES_MAX).contains(&shard_bytes) {
        return Err(invalid(format!(
            "a shard has {shard_bytes} bytes; the limit is 1 byte to 1 MiB"
        )));
    }
    if stripe.shards.iter().any(|s| s.data.len() != shard_bytes) {
        return Err(invalid(
            "the stripe's shards differ in length; pad the data with zeros",
        ));
    }
    let length = stripe.data_length;
    let room = shard_bytes * codec.data_shards();
    // A length of 0 is what a client that forgot the field sends.
    if !(1..=room).contains(&(length as usize)) {
        return Err(invalid(format!(
            "the stripe's data length is {length}, but its data shards hold 1 to {room} bytes"
        )));
    }
    Ok(())
}
