//! The bytes of a request, read as gRPC messages.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::RecvStream;
use tokio::time::timeout;

use super::protocol::Compression;
use crate::grpc::messages::{PREFIX_BYTES, invalid};
use crate::runtime::memory::Permit;
use crate::{Error, ErrorKind, Result, limits};

/// The longest message that is assembled without a permit. Every valid message other than a
/// frame, a stripe or a batch is far shorter.
pub(super) const SMALL_BYTES_MAX: usize = 16 << 10;

pub(super) struct Inbound {
    stream: RecvStream,
    /// The unread end of the last HTTP/2 frame.
    rest: Bytes,
    /// That frame's size. The client may send as much again only once it has been dealt with.
    unreleased_bytes: usize,
    idle_timeout: Duration,
    compression: Compression,
}

impl Inbound {
    pub fn new(stream: RecvStream, idle_timeout: Duration, compression: Compression) -> Self {
        Self {
            stream,
            rest: Bytes::new(),
            unreleased_bytes: 0,
            idle_timeout,
            compression,
        }
    }

    /// The length of the next message, or `None` if the client has closed its side.
    pub async fn next_length(&mut self) -> Result<Option<usize>> {
        if !self.fill().await? {
            return Ok(None);
        }
        let mut prefix = self.exactly(PREFIX_BYTES).await?;
        self.compression.check(prefix.get_u8())?;
        Ok(Some(prefix.get_u32() as usize))
    }

    /// The next message, which must be a small one.
    pub async fn next_small(&mut self) -> Result<Option<Bytes>> {
        match self.next_length().await? {
            None => Ok(None),
            Some(length) if length > SMALL_BYTES_MAX => Err(not_small(length)),
            Some(length) => self.exactly(length).await.map(Some),
        }
    }

    /// From 1 to `bytes_max` bytes of the current message, without a copy.
    pub async fn some(&mut self, bytes_max: usize) -> Result<Bytes> {
        if !self.fill().await? {
            return Err(invalid("the stream ended within a message"));
        }
        Ok(self.rest.split_to(bytes_max.min(self.rest.len())))
    }

    pub async fn exactly(&mut self, length: usize) -> Result<Bytes> {
        if length <= self.rest.len() {
            return Ok(self.rest.split_to(length));
        }
        let mut bytes = BytesMut::with_capacity(length);
        while bytes.len() < length {
            bytes.extend_from_slice(&self.some(length - bytes.len()).await?);
        }
        Ok(bytes.freeze())
    }

    /// Completes a large message of `length`, whose memory has been taken from a budget.
    pub async fn assemble(
        &mut self,
        mut message: BytesMut,
        length: usize,
        permit: &Permit,
    ) -> Result<Bytes> {
        message.reserve(length - message.len());
        while message.len() < length {
            tokio::select! {
                biased;
                piece = self.some(length - message.len()) => message.extend_from_slice(&piece?),
                error = permit.forfeited(message.len()) => return Err(error),
            }
        }
        Ok(message.freeze())
    }

    /// Waits for unread bytes. False if none will come.
    async fn fill(&mut self) -> Result<bool> {
        while self.rest.is_empty() {
            // Even an empty slice keeps its buffer alive.
            self.rest = Bytes::new();
            let handled_bytes = std::mem::take(&mut self.unreleased_bytes);
            let flow = self.stream.flow_control();
            flow.release_capacity(handled_bytes).map_err(broken)?;
            let frame = timeout(self.idle_timeout, self.stream.data()).await;
            let Some(frame) = frame.map_err(|_| idle(self.idle_timeout))? else {
                return Ok(false);
            };
            self.rest = frame.map_err(broken)?;
            self.unreleased_bytes = self.rest.len();
        }
        Ok(true)
    }
}

pub(super) fn not_small(length: usize) -> Error {
    invalid(format!(
        "the request has {length} bytes; the limits are {} bytes for a key and {} bytes for a \
         chunk's attributes",
        limits::KEY_BYTES_MAX,
        limits::ATTRIBUTE_BYTES_MAX
    ))
}

pub(super) fn malformed(error: impl std::fmt::Display) -> Error {
    invalid(format!("the request is malformed: {error}"))
}

pub(super) fn idle(timeout: Duration) -> Error {
    let message = format!("the stream was idle for {timeout:?}, the limit; start it again");
    Error::new(ErrorKind::Aborted, message)
}

pub(super) fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Aborted, format!("the stream broke: {cause}"))
}
