//! Put, Append and Write.
//!
//! A frame's bytes go to the store as they arrive, and its CRC is checked after them. That is safe
//! because nothing is committed before the end, and it means that a frame is never held whole.

use bytes::{Bytes, BytesMut};
use chunkserver_ec::crc32c_combine;
use chunkserver_proto::v1 as pb;
use pb::append_request::Part;
use prost::Message;

use super::batch::{self, Header};
use super::inbound::{Inbound, SMALL_BYTES_MAX, malformed, not_small};
use super::method::Handling;
use super::outbound::Outbound;
use super::service::Service;
use crate::api::Position;
use crate::grpc::messages::{
    FRAME_DATA_TAG, REQUEST_FRAME_TAG, check_crc, chunk, edit, invalid, stripe,
};
use crate::{ChunkUpload, Chunks, Receipt, Result};

/// The first byte of an upload's stripe: the field's number, then wire type 2.
const REQUEST_STRIPE_TAG: u8 = 3 << 3 | 2;
/// Enough for a tag and a length of up to 2^35.
const FIELD_START_BYTES_MAX: usize = 6;

pub(super) async fn serve(
    service: &Service,
    chunks: &dyn Chunks,
    handling: Handling,
    mut inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<()> {
    let work = async {
        let (header, permit) = match handling {
            Handling::Write => batch::read_write_header(service, &mut inbound).await?,
            _ => (read_header(handling, &mut inbound).await?, None),
        };
        match permit {
            // The batch stays in memory for as long as the upload takes.
            Some(permit) => tokio::select! {
                biased;
                receipt = receive(service, chunks, header, inbound) => receipt,
                error = permit.outstayed() => Err(error),
            },
            None => receive(service, chunks, header, inbound).await,
        }
    };
    let receipt = outbound.unless_cancelled(work).await??;
    match handling {
        Handling::Write => batch::reply(service, edit::encode_written(receipt), outbound).await,
        _ => batch::reply(service, chunk::encode_receipt(receipt), outbound).await,
    }
}

async fn read_header(handling: Handling, inbound: &mut Inbound) -> Result<Header> {
    let Some(Part::Header(header)) = inbound.next_small().await?.map(decode).transpose()? else {
        return Err(batch::no_header());
    };
    let position = match handling {
        Handling::Append => Position::Append(header.at),
        _ => Position::Replace,
    };
    let options = chunk::decode_write_options(header.options.unwrap_or_default());
    Ok((header.key, position, options))
}

async fn receive(
    service: &Service,
    chunks: &dyn Chunks,
    (key, position, options): Header,
    inbound: Inbound,
) -> Result<Receipt> {
    let upload = match position {
        Position::Replace => chunks.put_stream(&key, options).await?,
        Position::Append(at) => chunks.append_stream(&key, at, options).await?,
        Position::Overwrite(at) => chunks.write_stream(&key, at, options).await?,
    };
    let mut writer = Writer {
        service,
        inbound,
        upload,
    };
    loop {
        let Some(length) = writer.inbound.next_length().await? else {
            return Err(invalid(
                "the stream stopped without an end message, so nothing was stored",
            ));
        };
        if length > SMALL_BYTES_MAX {
            writer.take_large(length).await?;
            continue;
        }
        match decode(writer.inbound.exactly(length).await?)? {
            Part::End(end) => return writer.finish(end).await,
            part => writer.take(part).await?,
        }
    }
}

/// On the wire, a `PutRequest` is an `AppendRequest` whose header lacks `at`, and a
/// `WriteRequest` is one with another header.
fn decode(message: Bytes) -> Result<Part> {
    let request = pb::AppendRequest::decode(message).map_err(malformed)?;
    (request.part).ok_or_else(|| invalid("a message has no part that this server knows"))
}

struct Writer<'a> {
    service: &'a Service,
    inbound: Inbound,
    upload: Box<dyn ChunkUpload>,
}

impl Writer<'_> {
    async fn take(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Frame(frame) => {
                let crc_before = self.upload.crc32c();
                let length = frame.data.len();
                self.upload.write(frame.data).await?;
                self.check_frame(frame.crc32c, crc_before, length)
            }
            Part::Stripe(stripe) => {
                self.service
                    .check_codes(|codes| codes.verify(&stripe))
                    .await?;
                for piece in stripe::pieces(&stripe) {
                    self.upload.write(piece).await?;
                }
                Ok(())
            }
            Part::FlushHint(_) => self.upload.flush_hint().await,
            Part::Header(_) | Part::End(_) => Err(invalid("the stream has a second header")),
        }
    }

    /// The frame's CRC follows from the upload's before and after it, with no pass over its bytes.
    fn check_frame(&self, claimed: Option<u32>, crc_before: u32, length: usize) -> Result<()> {
        let crc = crc32c_combine(crc_before, self.upload.crc32c(), length as u64);
        check_crc("a frame", claimed.unwrap_or(crc), crc)
    }

    async fn finish(mut self, end: pb::End) -> Result<Receipt> {
        if self.inbound.next_length().await?.is_some() {
            return Err(invalid("a message follows the end, so nothing was stored"));
        }
        let crc = self.upload.crc32c();
        check_crc("the stream's data", end.crc32c.unwrap_or(crc), crc)?;
        for (name, value) in end.attributes {
            self.upload.set_attribute(&name, &value);
        }
        self.upload.finish().await
    }

    /// Passes a frame through if its data comes first, as every protobuf library writes it.
    /// Anything else is assembled.
    async fn take_large(&mut self, length: usize) -> Result<()> {
        let mut start = BytesMut::new();
        let (tag, part_bytes) = self.field_start(&mut start).await?;
        if tag != REQUEST_FRAME_TAG && tag != REQUEST_STRIPE_TAG {
            return Err(not_small(length));
        }
        self.service
            .check_codes(|codes| codes.check_length(length))
            .await?;
        if tag == REQUEST_FRAME_TAG && start.len() + part_bytes == length {
            let (tag, data_bytes) = self.field_start(&mut start).await?;
            let tail_bytes = length.checked_sub(start.len() + data_bytes);
            if let (FRAME_DATA_TAG, Some(tail_bytes @ ..=SMALL_BYTES_MAX)) = (tag, tail_bytes) {
                return self.pass_frame(data_bytes, tail_bytes).await;
            }
        }
        self.assemble(start, length).await
    }

    /// Reads a field's tag and what would be its length, and adds their bytes to `seen`.
    async fn field_start(&mut self, seen: &mut BytesMut) -> Result<(u8, usize)> {
        let at = seen.len();
        seen.extend_from_slice(&self.inbound.exactly(2).await?);
        while seen[seen.len() - 1] >= 0x80 && seen.len() - at < FIELD_START_BYTES_MAX {
            seen.extend_from_slice(&self.inbound.exactly(1).await?);
        }
        let length = prost::decode_length_delimiter(&seen[at + 1..]);
        Ok((seen[at], length.unwrap_or(u32::MAX as usize)))
    }

    async fn pass_frame(&mut self, data_bytes: usize, tail_bytes: usize) -> Result<()> {
        let mut remaining = data_bytes;
        let crc_before = self.upload.crc32c();
        while remaining > 0 {
            let piece = self.inbound.some(remaining).await?;
            remaining -= piece.len();
            self.upload.write(piece).await?;
        }
        let tail = self.inbound.exactly(tail_bytes).await?;
        let tail = pb::Frame::decode(tail).map_err(malformed)?;
        if !tail.data.is_empty() {
            return Err(malformed("a frame has its data twice"));
        }
        self.check_frame(tail.crc32c, crc_before, data_bytes)
    }

    async fn assemble(&mut self, message: BytesMut, length: usize) -> Result<()> {
        let permit = self.service.memory.stripes.take_for_stream(length).await;
        let message = self.inbound.assemble(message, length, &permit).await?;
        let outline = Outline::decode(message.clone()).map_err(malformed)?;
        if outline.header.is_some() || outline.end.is_some() {
            return Err(not_small(length));
        }
        if let Some(stripe) = outline.stripe {
            let count = stripe.shards.len();
            self.service
                .check_codes(|codes| codes.with_shards(count))
                .await?;
        }
        self.take(decode(message)?).await
    }
}

/// The parts of a request that allocate when decoded, counted without allocating. Millions of empty
/// shards or attributes would take twenty times the size of their message.
#[derive(Message)]
struct Outline {
    #[prost(message, optional, tag = "1")]
    header: Option<()>,
    #[prost(message, optional, tag = "3")]
    stripe: Option<StripeOutline>,
    #[prost(message, optional, tag = "5")]
    end: Option<()>,
}

#[derive(Message)]
struct StripeOutline {
    #[prost(message, repeated, tag = "2")]
    shards: Vec<()>,
}
