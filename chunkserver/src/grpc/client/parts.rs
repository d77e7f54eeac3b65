//! Cuts a write's bytes into frames or stripes.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use chunkserver_ec::{Codec, crc32c, crc32c_append, crc32c_combine};
use chunkserver_proto::v1 as pb;

use crate::Attributes;
use crate::grpc::messages::stripe;
use crate::limits::SHARD_BYTES_MAX;
use crate::runtime::sizes::FRAME_BYTES;

/// A message that follows the header.
pub(super) type Part = pb::write_request::Part;

pub(super) struct Cutter {
    /// Present if the parts are stripes.
    codec: Option<Arc<Codec>>,
    /// Bytes that do not fill a stripe yet.
    held: BytesMut,
    /// Of all bytes in the parts so far.
    crc: u32,
}

impl Cutter {
    pub fn new(codec: Option<Arc<Codec>>) -> Self {
        Self {
            codec,
            held: BytesMut::new(),
            crc: 0,
        }
    }

    /// Takes the next part off `data`. When there is none, `data` is empty.
    pub fn cut(&mut self, data: &mut Bytes) -> Option<Part> {
        let Some(codec) = &self.codec else {
            return (!data.is_empty()).then(|| self.frame(data));
        };
        let stripe_bytes = codec.data_shards() * SHARD_BYTES_MAX;
        let taken = data.split_to(data.len().min(stripe_bytes - self.held.len()));
        if taken.len() == stripe_bytes {
            return self.stripe(taken);
        }
        self.held.extend_from_slice(&taken);
        if self.held.len() < stripe_bytes {
            return None;
        }
        self.drain()
    }

    /// A short stripe of the bytes that are held, if any are.
    pub fn drain(&mut self) -> Option<Part> {
        let held = self.held.split().freeze();
        self.stripe(held)
    }

    pub fn crc32c(&self) -> u32 {
        crc32c_append(self.crc, &self.held)
    }

    pub fn end(&self, attributes: Attributes) -> Part {
        Part::End(pb::End {
            attributes,
            crc32c: Some(self.crc),
        })
    }

    fn frame(&mut self, data: &mut Bytes) -> Part {
        let data = data.split_to(data.len().min(FRAME_BYTES));
        let crc = crc32c(&data);
        self.crc = crc32c_combine(self.crc, crc, data.len() as u64);
        Part::Frame(pb::Frame {
            data,
            crc32c: Some(crc),
        })
    }

    fn stripe(&mut self, data: Bytes) -> Option<Part> {
        let codec = self.codec.as_ref().filter(|_| !data.is_empty())?;
        let stripe = stripe::encode(codec, data);
        self.crc = stripe::append_crc(self.crc, &stripe);
        Some(Part::Stripe(stripe))
    }
}
