//! A request's bytes as they come from the client.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use hyper::body::Body as _;
use s3s::Body;
use tokio::time::timeout;

use super::exchange::Exchange;
use crate::runtime::memory::Permit;
use crate::s3::error::Result;

pub(super) struct Raw {
    body: Body,
    rest: Bytes,
    idle_timeout: Duration,
    pub exchange: Exchange,
}

impl Raw {
    pub fn new(body: Body, idle_timeout: Duration, exchange: Exchange) -> Self {
        Self {
            body,
            rest: Bytes::new(),
            idle_timeout,
            exchange,
        }
    }

    /// From 1 to `bytes_max` bytes, or `None` at the end.
    pub async fn next(&mut self, bytes_max: usize) -> Result<Option<Bytes>> {
        while self.rest.is_empty() {
            // Even an empty slice keeps its buffer alive.
            self.rest = Bytes::new();
            let limit = self.idle_timeout;
            let idle = |_| refusal!(RequestTimeout, "the body was idle for {limit:?}, the limit");
            let piece = timeout(limit, self.body.next()).await.map_err(idle)?;
            self.exchange.0.lock().has_unread_body = piece.is_some() && !self.body.is_end_stream();
            let Some(piece) = piece else { return Ok(None) };
            self.rest =
                piece.map_err(|error| refusal!(IncompleteBody, "the body broke off: {error}"))?;
            self.exchange.0.lock().received_bytes += self.rest.len() as u64;
        }
        Ok(Some(self.rest.split_to(bytes_max.min(self.rest.len()))))
    }

    /// Like `next`, where the body may not end.
    pub async fn more(&mut self, bytes_max: usize) -> Result<Bytes> {
        self.next(bytes_max)
            .await?
            .ok_or_else(|| refusal!(IncompleteBody, "the body ends early"))
    }

    /// Adds to `bytes` until they have `length`. A client that stalls loses its `permit` to others.
    pub async fn assemble(
        &mut self,
        mut bytes: BytesMut,
        length: usize,
        permit: Option<&Permit>,
    ) -> Result<Bytes> {
        bytes.reserve(length - bytes.len());
        while bytes.len() < length {
            let more = self.more(length - bytes.len());
            let piece = match permit {
                None => more.await?,
                Some(permit) => tokio::select! {
                    biased;
                    piece = more => piece?,
                    error = permit.forfeited(bytes.len()) => return Err(error.into()),
                },
            };
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.freeze())
    }
}
