//! The codes in which a server takes clients' stripes.
//!
//! A stripe does not name its code, and only its data shards are kept. So it may have any code that
//! a client can have been told since the server started, or 6+2, which needs no asking.

use std::sync::Arc;

use chunkserver_ec::Codec;
use chunkserver_proto::v1 as pb;
use parking_lot::Mutex;

use crate::grpc::messages::{invalid, stripe};
use crate::{PoolInfo, Result};

/// The pool's present code comes first.
pub(super) struct Codes(Mutex<Vec<Arc<Codec>>>);

fn width(codec: &Codec) -> usize {
    codec.data_shards() + codec.parity_shards()
}

impl Codes {
    pub fn new(pool: &PoolInfo) -> Result<Self> {
        let common = Codec::new(6, 2).expect("6+2 is a code");
        let codes = Self(Mutex::new(vec![Arc::new(common)]));
        codes.learn(pool).map(|()| codes)
    }

    /// Takes in the pool's present code.
    pub fn learn(&self, pool: &PoolInfo) -> Result<()> {
        let code = (pool.data_shards, pool.parity_shards);
        let mut codecs = self.0.lock();
        let known = codecs
            .iter()
            .position(|codec| (codec.data_shards(), codec.parity_shards()) == code);
        let codec = match known {
            Some(index) => codecs.remove(index),
            None => Arc::new(stripe::codec(pool)?),
        };
        codecs.insert(0, codec);
        Ok(())
    }

    pub fn message_bytes_max(&self) -> usize {
        let widest = self.0.lock().iter().map(|codec| width(codec)).max();
        stripe::message_bytes_max(widest.unwrap_or(0))
    }

    pub fn check_length(&self, message_bytes: usize) -> Result<()> {
        let limit = self.message_bytes_max();
        if message_bytes > limit {
            return Err(invalid(format!(
                "a message has {message_bytes} bytes; the limit is {limit} bytes, and 1 MiB a shard"
            )));
        }
        Ok(())
    }

    /// The codes with so many shards. Fails if there is none.
    pub fn with_shards(&self, count: usize) -> Result<Vec<Arc<Codec>>> {
        let codecs = self.0.lock();
        let fitting = Vec::from_iter(codecs.iter().filter(|codec| width(codec) == count).cloned());
        if !fitting.is_empty() {
            return Ok(fitting);
        }
        let k = codecs[0].data_shards();
        let m = codecs[0].parity_shards();
        let common = if (k, m) == (6, 2) {
            ""
        } else {
            "; it takes 6+2 as well"
        };
        Err(invalid(format!(
            "the stripe has {count} shards, but this pool's stripes have {k}+{m}{common}"
        )))
    }

    pub fn verify(&self, stripe: &pb::Stripe) -> Result<()> {
        let codecs = self.with_shards(stripe.shards.len())?;
        let is_sound = |codec: &Arc<Codec>| stripe::verify(codec, stripe).is_ok();
        stripe::verify(&codecs[0], stripe)
            .or_else(|error| codecs[1..].iter().any(is_sound).then_some(()).ok_or(error))
    }
}
