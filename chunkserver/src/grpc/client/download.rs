//! Gets, verified frame by frame.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use chunkserver_ec::{crc32c, crc32c_combine};
use chunkserver_proto::v1 as pb;
use futures::{Stream, TryStreamExt, stream};

use super::link::Link;
use super::replies::Replies;
use super::requests;
use crate::grpc::messages::{check_crc, chunk};
use crate::{ChunkDownload, ChunkInfo, Error, ErrorKind, GetOptions, Result};

/// The bytes of one version of a chunk, as a stream of pieces of at most 1 MiB.
///
/// No piece is given out before its CRC is checked. When the range is the whole chunk, the last
/// piece is not given out before the chunk's own CRC is. The stream ends after an error.
pub struct Download {
    link: Arc<Link>,
    chunk: ChunkInfo,
    /// The message that brought `chunk`, until its bytes are given out.
    first: Option<pb::GetResponse>,
    /// `None` once the stream has ended.
    messages: Option<Replies>,
    remaining: u64,
    /// Of the bytes so far, if the range is the whole chunk.
    crc: Option<u32>,
}

impl Download {
    pub(super) async fn start(link: Arc<Link>, key: &str, options: &GetOptions) -> Result<Self> {
        let request = requests::body(&chunk::encode_get(key, options), stream::empty());
        let mut messages = link.start("Get", request).await?;
        let first = messages.next::<pb::GetResponse>().await;
        let mut first = first.map_err(|status| link.error(status))?;
        let chunk = (first.as_mut().and_then(|first| first.chunk.take()))
            .map(chunk::decode_chunk)
            .ok_or_else(|| wrong_length(key))?;
        let available = chunk.length.saturating_sub(options.offset);
        let remaining = available.min(options.length.unwrap_or(u64::MAX));
        Ok(Self {
            link,
            first,
            messages: Some(messages),
            remaining,
            crc: (remaining == chunk.length).then_some(0),
            chunk,
        })
    }

    /// The version that is being read.
    pub fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }

    pub(super) async fn into_bytes(mut self) -> Result<Bytes> {
        let first = self.try_next().await?.unwrap_or_default();
        if self.remaining == 0 {
            // Reading to the end lets the stream close without a reset.
            self.try_next().await?;
            return Ok(first);
        }
        let length = self.remaining as usize + first.len();
        let mut all = Vec::new();
        all.try_reserve_exact(length).map_err(|_| {
            let message = format!("{length} bytes do not fit in memory; use get_stream");
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        all.extend_from_slice(&first);
        while let Some(piece) = self.try_next().await? {
            all.extend_from_slice(&piece);
        }
        Ok(all.into())
    }

    fn verify(&mut self, message: pb::GetResponse) -> Result<Bytes> {
        let key = &self.chunk.key;
        let length = message.data.len() as u64;
        let what = format_args!("a frame of {key:?}");
        check_crc(what, message.crc32c, crc32c(&message.data))?;
        self.remaining = (self.remaining.checked_sub(length)).ok_or_else(|| wrong_length(key))?;
        if let Some(crc) = &mut self.crc {
            *crc = crc32c_combine(*crc, message.crc32c, length);
            if self.remaining == 0 {
                check_crc(format_args!("{key:?}"), self.chunk.crc32c, *crc)?;
            }
        }
        Ok(message.data)
    }
}

impl ChunkDownload for Download {
    fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while let Some(messages) = &mut this.messages {
            let message = match this.first.take() {
                Some(first) => Some(Ok(first)),
                None => ready!(messages.poll_next(cx)).transpose(),
            };
            let item = match message {
                Some(Ok(message)) => match this.verify(message) {
                    Ok(piece) if piece.is_empty() => continue,
                    outcome => Some(outcome),
                },
                Some(Err(status)) => Some(Err(this.link.error(status))),
                None => (this.remaining > 0).then(|| Err(wrong_length(&this.chunk.key))),
            };
            if !matches!(item, Some(Ok(_))) {
                this.messages = None;
            }
            return Poll::Ready(item);
        }
        Poll::Ready(None)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download")
            .field("chunk", &self.chunk)
            .finish_non_exhaustive()
    }
}

fn wrong_length(key: &str) -> Error {
    let message = format!("the wrong number of bytes of {key:?} arrived; try again");
    Error::new(ErrorKind::CorruptInTransit, message)
}
