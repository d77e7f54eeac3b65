//! Get.
//!
//! While there are few streams, the store's buffers go to the socket without a copy. A slice keeps
//! its whole buffer from the store, so a reader that stalls, or is one of many, gets copies.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use chunkserver_ec::crc32c;
use chunkserver_proto::v1 as pb;
use futures::TryStreamExt;
use prost::Message;
use tokio::time::timeout;

use super::inbound::{Inbound, malformed};
use super::outbound::{self, Outbound, Room};
use super::service::Service;
use crate::api::Private;
use crate::grpc::messages::chunk;
use crate::runtime::sizes::FRAME_BYTES;
use crate::{Chunks, Result};

/// How long a reader may take nothing before it counts as stalled.
const STALL: Duration = Duration::from_millis(100);
/// Some clients open their window again only when it is nearly used up.
const WHOLE_PIECE_WAIT: Duration = Duration::from_millis(20);
/// A nearly closed window is overshot rather than filled with tiny messages.
const FRAME_BYTES_MIN: usize = 8 << 10;
/// More than a message's prefix, CRC, tags and lengths take.
const OVERHEAD_BYTES: usize = 32;
/// The first byte of `GetResponse.data`: the field's number, then wire type 2.
const RESPONSE_DATA_TAG: u8 = 3 << 3 | 2;

pub(super) async fn serve(
    service: &Service,
    chunks: &dyn Chunks,
    mut inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<()> {
    let request = inbound.next_small().await?;
    let request = request.ok_or_else(|| malformed("it has no message"))?;
    let request = pb::GetRequest::decode(request).map_err(malformed)?;
    drop(inbound);

    let download = chunks.get_stream(&request.key, chunk::decode_get(&request));
    let mut download = outbound.unless_cancelled(download).await??;
    let mut chunk = Some(chunk::encode_chunk(download.chunk().clone()));
    let mut client_window = ClientWindow::Unknown;
    loop {
        let window = service.memory.windows.current() as usize;
        download.limit_pieces(Private(()), window.min(FRAME_BYTES));
        let bytes = match outbound.unless_cancelled(download.try_next()).await?? {
            Some(bytes) => bytes,
            None if chunk.is_some() => Bytes::new(),
            None => return Ok(()),
        };
        let mut piece = Piece {
            bytes,
            crc: download.piece_crc(Private(())),
            lent: true,
        };
        if window < FRAME_BYTES {
            piece.give_back();
        }
        while chunk.is_some() || !piece.bytes.is_empty() {
            send_some(outbound, chunk.take(), &mut piece, &mut client_window).await?;
        }
    }
}

/// What the client's window has shown of itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientWindow {
    Unknown,
    /// It has taken a piece whole, so it is worth waiting for room for the next. A piece that is
    /// cut needs its CRC computed again.
    Wide,
    /// Such a wait has failed.
    Slow,
}

impl ClientWindow {
    async fn room(&mut self, outbound: &mut Outbound, wanted_bytes: usize) -> Result<Room> {
        if *self == Self::Wide {
            let whole = outbound.room_for_at_least(wanted_bytes, wanted_bytes);
            match timeout(WHOLE_PIECE_WAIT, whole).await {
                Ok(room) => return room,
                Err(_) => *self = Self::Slow,
            }
        }
        let room = outbound.room(wanted_bytes).await?;
        if *self == Self::Unknown && room.bytes > FRAME_BYTES {
            *self = Self::Wide;
        }
        Ok(room)
    }
}

/// Bytes that are taken from the store and not yet sent.
struct Piece {
    bytes: Bytes,
    /// Their CRC, if it is known.
    crc: Option<u32>,
    /// Whether they are a slice of the store's buffer.
    lent: bool,
}

impl Piece {
    fn give_back(&mut self) {
        if std::mem::take(&mut self.lent) {
            self.bytes = Bytes::copy_from_slice(&self.bytes);
        }
    }
}

/// Sends one message, with as much of `piece` as the client's window takes.
async fn send_some(
    outbound: &mut Outbound,
    chunk: Option<pb::Chunk>,
    piece: &mut Piece,
    window: &mut ClientWindow,
) -> Result<()> {
    let head_bytes = OVERHEAD_BYTES + chunk.as_ref().map_or(0, Message::encoded_len);
    let wanted_bytes = head_bytes + piece.bytes.len();
    let room = match timeout(STALL, window.room(outbound, wanted_bytes)).await {
        Ok(room) => room?,
        Err(_) => {
            piece.give_back();
            outbound.room(wanted_bytes).await?
        }
    };
    let fitting_bytes = room.bytes.saturating_sub(head_bytes);
    let length = piece.bytes.len().min(fitting_bytes.max(FRAME_BYTES_MIN));
    let mut data = piece.bytes.split_to(length);
    if length > fitting_bytes {
        // It may stay queued for as long as the client likes.
        data = Bytes::copy_from_slice(&data);
    }
    let known_crc = piece.crc.take().filter(|_| piece.bytes.is_empty());
    let crc = known_crc.unwrap_or_else(|| crc32c(&data));
    outbound.send(room, head(chunk, crc, &data), data)
}

/// All of a `GetResponse` that precedes the bytes of `data`, its last field.
fn head(chunk: Option<pb::Chunk>, crc32c: u32, data: &[u8]) -> Bytes {
    let fields = pb::GetResponse {
        chunk,
        crc32c,
        data: Bytes::new(),
    };
    let head_bytes = fields.encoded_len() + 1 + prost::length_delimiter_len(data.len());
    let mut head = outbound::prefix(head_bytes + data.len(), head_bytes);
    fields.encode(&mut head).expect("a vector grows");
    head.put_u8(RESPONSE_DATA_TAG);
    prost::encode_length_delimiter(data.len(), &mut head).expect("a vector grows");
    head.into()
}
