//! Batch, and the header of a Write. Either may be megabytes long, and far larger once decoded.

use bytes::{Bytes, BytesMut};
use chunkserver_proto::v1 as pb;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use prost::{DecodeError, Message};

use super::inbound::{Inbound, SMALL_BYTES_MAX, malformed};
use super::outbound::{self, Outbound};
use super::relay;
use super::service::Service;
use crate::api::Position;
use crate::grpc::messages::{edit, invalid};
use crate::limits::{BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX, BATCH_PARTS_MAX};
use crate::runtime::memory::Permit;
use crate::{Chunks, Error, PutOptions, Result};

/// The most that a batch within the limits takes on the wire, unless its names are tiny.
const MESSAGE_BYTES_MAX: usize = 2 * BATCH_BYTES_MAX;
/// A decoded operation, source or attribute takes up to this much besides its text.
const ITEM_BYTES: usize = 256;
const ATTRIBUTES_MAX: usize = 32 * BATCH_OPERATIONS_MAX;
/// A batch that needs no more memory than this needs no permit.
const UNBUDGETED_BYTES_MAX: usize = 32 << 10;

/// Paths of field numbers: in a `WriteRequest`, and then in a `BatchRequest`.
const HEADER_BATCH: &[u32] = &[1, 6];
const HEADER_ATTRIBUTES: &[u32] = &[1, 2, 5];
const OPERATIONS: &[u32] = &[1];
const SOURCES: &[u32] = &[1, 4, 2];
const SET_ATTRIBUTES: &[u32] = &[1, 4, 4];
const UNSET_ATTRIBUTES: &[u32] = &[1, 4, 5];

pub(super) type Header = (String, Position, PutOptions);

pub(super) async fn serve(
    service: &Service,
    chunks: &dyn Chunks,
    mut inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<()> {
    let work = async {
        let (message, _permit) = read(service, &mut inbound, &[]).await?;
        let batch = edit::decode_batch(pb::BatchRequest::decode(message).map_err(malformed)?)?;
        chunks.batch(batch).await
    };
    let composed = outbound.unless_cancelled(work).await??;
    reply(service, edit::encode_composed(composed), outbound).await
}

pub(super) fn no_header() -> Error {
    invalid("the stream must start with a header")
}

pub(super) async fn read_write_header(
    service: &Service,
    inbound: &mut Inbound,
) -> Result<(Header, Option<Permit>)> {
    let (message, permit) = read(service, inbound, HEADER_BATCH).await?;
    let header = FirstRequest::decode(message).map_err(malformed)?.header;
    let header = edit::decode_write_header(header.ok_or_else(no_header)?)?;
    Ok((header, permit))
}

/// Reads a message that holds a batch at the path `batch`, and takes the memory to decode it.
async fn read(
    service: &Service,
    inbound: &mut Inbound,
    batch: &[u32],
) -> Result<(Bytes, Option<Permit>)> {
    let length = inbound.next_length().await?;
    let length = length.ok_or_else(|| malformed("it has no message"))?;
    let (message, _arrived) = match length {
        0..=SMALL_BYTES_MAX => (inbound.exactly(length).await?, None),
        _ if length <= MESSAGE_BYTES_MAX => {
            let permit = service.memory.stripes.take_for_stream(length).await;
            let message = inbound.assemble(BytesMut::new(), length, &permit).await?;
            (message, Some(permit))
        }
        _ => {
            return Err(invalid(format!(
                "the batch has {length} bytes; the limit is {MESSAGE_BYTES_MAX} bytes"
            )));
        }
    };
    let within = |path: &[u32]| count(&message, &[batch, path].concat()).map_err(malformed);
    let mut attributes = within(SET_ATTRIBUTES)? + within(UNSET_ATTRIBUTES)?;
    if batch == HEADER_BATCH {
        attributes += count(&message, HEADER_ATTRIBUTES).map_err(malformed)?;
    }
    let counts = [
        (within(OPERATIONS)?, BATCH_OPERATIONS_MAX, "operations"),
        (within(SOURCES)?, BATCH_PARTS_MAX, "sources"),
        (attributes, ATTRIBUTES_MAX, "attributes"),
    ];
    if let Some((count, limit, what)) = counts.iter().find(|(count, limit, _)| count > limit) {
        return Err(invalid(format!(
            "the batch has {count} {what}; the limit is {limit}"
        )));
    }
    let bytes = 2 * length + ITEM_BYTES * counts.iter().map(|(count, ..)| count).sum::<usize>();
    let permit = match bytes {
        ..=UNBUDGETED_BYTES_MAX => None,
        _ => Some(service.memory.batches.take_for_stream(bytes).await),
    };
    Ok((message, permit))
}

/// Sends a call's one message.
pub(super) async fn reply(
    service: &Service,
    message: impl Message,
    outbound: &mut Outbound,
) -> Result<()> {
    let length = message.encoded_len();
    let mut bytes = outbound::prefix(length, length);
    message.encode(&mut bytes).expect("a vector grows");
    drop(message);
    let mut permit = None;
    if length > SMALL_BYTES_MAX {
        let wait = service.memory.listings.take_for_stream(length);
        permit = Some(outbound.unless_cancelled(wait).await?);
    }
    relay::send(service, bytes.into(), permit.as_ref(), &mut 0, outbound).await
}

/// A `WriteRequest` in which no other part is decoded.
#[derive(Message)]
struct FirstRequest {
    #[prost(message, optional, tag = "1")]
    header: Option<pb::WriteHeader>,
}

/// How often the field at a path of field numbers occurs. Nothing is allocated to find out.
fn count(mut message: &[u8], path: &[u32]) -> Result<usize, DecodeError> {
    let Some((&wanted, rest)) = path.split_first() else {
        return Ok(1);
    };
    let mut found = 0;
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message)?;
        let mut field = message;
        skip_field(wire_type, number, &mut message, DecodeContext::default())?;
        if (number, wire_type) == (wanted, WireType::LengthDelimited) {
            let length = prost::decode_length_delimiter(&mut field)?;
            found += count(&field[..length], rest)?;
        }
    }
    Ok(found)
}
