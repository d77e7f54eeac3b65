//! Get.
//!
//! The store's buffers go to the socket without a copy. A reader that stalls gives them back: its
//! unsent bytes are copied, or, when there is no memory for that, read again once it goes on.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use chunkserver_ec::crc32c;
use chunkserver_proto::v1 as pb;
use futures::TryStreamExt;
use prost::Message;
use tokio::time::timeout;

use super::Context;
use super::inbound::{Inbound, malformed};
use super::memory::Lease;
use super::outbound::{self, Outbound, Room};
use crate::wire::{FRAME_BYTES, chunk};
use crate::{Download, Error, ErrorKind, GetOptions, Result};

/// How long a reader may take nothing before it counts as stalled.
const STALL: Duration = Duration::from_millis(500);
/// A nearly closed window is overshot rather than filled with tiny messages.
const FRAME_BYTES_MIN: usize = 8 << 10;
/// More than a message's prefix, CRC, tags and lengths take.
const OVERHEAD_BYTES: usize = 32;
/// The first byte of `GetResponse.data`: the field's number, then wire type 2.
const RESPONSE_DATA_TAG: u8 = 3 << 3 | 2;

pub(super) async fn serve(
    context: &Context,
    mut inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<()> {
    let request = inbound.next_small().await?;
    let request = request.ok_or_else(|| malformed("it has no message"))?;
    let request = pb::GetRequest::decode(request).map_err(malformed)?;
    drop(inbound);

    let options = chunk::decode_get(&request);
    let download = context.store.get_stream(&request.key, options.clone());
    let download = outbound.unless_cancelled(download).await??;
    let chunk = download.chunk().clone();
    let reader = Reader {
        context,
        outbound,
        key: request.key,
        unsent: (options.clone())
            .length(chunk::range_length(&chunk, &options))
            .if_version(chunk.version),
        chunk: Some(chunk::encode_chunk(chunk)),
        download: Some(download),
        piece: Bytes::new(),
        piece_lease: None,
    };
    reader.run().await
}

struct Reader<'a> {
    context: &'a Context,
    outbound: &'a mut Outbound,
    key: String,
    /// The get that would bring the bytes not yet sent.
    unsent: GetOptions,
    /// Until the first message is sent.
    chunk: Option<pb::Chunk>,
    /// `None` after a stall that left no memory for `piece`.
    download: Option<Download>,
    /// Taken from `download`, and not yet sent.
    piece: Bytes,
    /// Present if `piece` is a copy.
    piece_lease: Option<Lease<'a>>,
}

impl Reader<'_> {
    async fn run(mut self) -> Result<()> {
        while self.fill().await? || self.chunk.is_some() {
            let window = self.context.memory.windows.current() as usize;
            let data_bytes = self.piece.len().min(window).min(FRAME_BYTES);
            let wanted_bytes = self.head_bytes() + data_bytes;
            let room = match timeout(STALL, self.outbound.room(wanted_bytes)).await {
                Ok(room) => room?,
                Err(_) => {
                    self.give_back();
                    self.outbound.room(wanted_bytes).await?
                }
            };
            match self.download {
                // A queued slice pins its whole buffer, which only a few streams can be allowed.
                Some(_) => self.send(room, data_bytes, window >= FRAME_BYTES)?,
                None => self.outbound.yield_room(),
            }
        }
        Ok(())
    }

    /// Waits until `piece` has bytes. False at the end of the range.
    async fn fill(&mut self) -> Result<bool> {
        while self.piece.is_empty() {
            (self.piece, self.piece_lease) = (Bytes::new(), None);
            let download = match self.download.take() {
                Some(download) => download,
                None => self.resume().await?,
            };
            let next = self.download.insert(download).try_next();
            match self.outbound.unless_cancelled(next).await?? {
                Some(piece) => self.piece = piece,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn give_back(&mut self) {
        if self.piece_lease.is_some() {
            return;
        }
        self.piece_lease = self.context.memory.leftovers.try_lease(self.piece.len());
        match self.piece_lease {
            Some(_) => self.piece = Bytes::copy_from_slice(&self.piece),
            None => (self.piece, self.download) = (Bytes::new(), None),
        }
    }

    async fn resume(&mut self) -> Result<Download> {
        let download = (self.context.store).get_stream(&self.key, self.unsent.clone());
        let download = self.outbound.unless_cancelled(download).await?;
        download.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConditionFailed | ErrorKind::OutOfRange => {
                let key = &self.key;
                let message = format!("{key:?} changed while its reader stalled; start again");
                Error::new(ErrorKind::Aborted, message)
            }
            _ => error,
        })
    }

    fn head_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.chunk.as_ref().map_or(0, Message::encoded_len)
    }

    /// Sends up to `data_bytes` of `piece`. They are lent only if they can leave at once.
    fn send(&mut self, room: Room, data_bytes: usize, may_lend: bool) -> Result<()> {
        let fitting_bytes = room.bytes.saturating_sub(self.head_bytes());
        let length = data_bytes.min(fitting_bytes.max(FRAME_BYTES_MIN));
        let mut data = self.piece.split_to(length);
        if !may_lend || length > fitting_bytes || self.piece_lease.is_some() {
            data = Bytes::copy_from_slice(&data);
        }
        self.unsent.offset += length as u64;
        self.unsent.length = (self.unsent.length).map(|unsent| unsent - length as u64);
        let head = head(self.chunk.take(), &data);
        self.outbound.send(room, head, data)
    }
}

/// All of a `GetResponse` that precedes the bytes of `data`, its last field.
fn head(chunk: Option<pb::Chunk>, data: &[u8]) -> Bytes {
    let fields = pb::GetResponse {
        chunk,
        crc32c: crc32c(data),
        data: Bytes::new(),
    };
    let head_bytes = fields.encoded_len() + 1 + prost::length_delimiter_len(data.len());
    let mut head = outbound::prefix(head_bytes + data.len(), head_bytes);
    fields.encode(&mut head).expect("a vector grows");
    head.put_u8(RESPONSE_DATA_TAG);
    prost::encode_length_delimiter(data.len(), &mut head).expect("a vector grows");
    head.into()
}
