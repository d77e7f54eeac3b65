//! Uploads, whole or streamed.

use std::{fmt, iter, mem};

use async_trait::async_trait;
use bytes::Bytes;
use chunkserver_proto::v1 as pb;
use futures::future::BoxFuture;
use futures::{Stream, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::parts::{Cutter, Part};
use super::{Client, requests};
use crate::api::{Namespace, Position};
use crate::grpc::messages::edit;
use crate::{Attributes, ChunkUpload, Error, ErrorKind, PutOptions, Receipt, Result};

/// A write in progress. Dropping it unfinished stores nothing.
///
/// It does not wait for the server, so a refusal, such as an unmet condition, comes from a later
/// call: [`finish`](Self::finish) at the latest. After one error, every call gives that error.
pub struct Upload {
    parts: mpsc::Sender<Part>,
    /// The call, or the error that ended it.
    call: Result<AbortOnDropHandle<Result<Receipt>>>,
    cutter: Cutter,
    attributes: Attributes,
}

impl Upload {
    pub(super) fn start(
        client: &Client,
        key: &str,
        position: Position,
        options: PutOptions,
    ) -> Result<Self> {
        let (parts, queue) = mpsc::channel(1);
        let call = call(client, key, position, options, ReceiverStream::new(queue))?;
        Ok(Self {
            parts,
            call: Ok(AbortOnDropHandle::new(tokio::spawn(call))),
            cutter: Cutter::new(client.codec.clone()),
            attributes: Attributes::new(),
        })
    }

    /// Adds bytes, and waits while the server is behind. If the future is dropped, an unknown part
    /// of `data` has been added, and the upload should be dropped too.
    pub async fn write(&mut self, mut data: Bytes) -> Result<()> {
        self.call.as_ref().map_err(Error::clone)?;
        while let Some(part) = self.cutter.cut(&mut data) {
            self.send(part).await?;
        }
        Ok(())
    }

    /// Says that nothing more is coming soon, so the server should write what it holds.
    pub async fn flush_hint(&mut self) -> Result<()> {
        self.drain().await?;
        self.send(Part::FlushHint(pb::FlushHint {})).await
    }

    /// Stores a name and value with the chunk, such as a digest that is known only at the end.
    pub fn set_attribute(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.attributes.insert(name.into(), value.into());
    }

    /// Commits the write.
    pub async fn finish(mut self) -> Result<Receipt> {
        Namespace::Public.check_attributes(&self.attributes)?;
        self.drain().await?;
        let end = self.cutter.end(mem::take(&mut self.attributes));
        self.send(end).await?;
        drop(self.parts);
        self.call?.await.unwrap_or_else(|_| Err(interrupted()))
    }

    async fn drain(&mut self) -> Result<()> {
        match self.cutter.drain() {
            Some(part) => self.send(part).await,
            None => Ok(()),
        }
    }

    async fn send(&mut self, part: Part) -> Result<()> {
        let call = self.call.as_mut().map_err(|error| error.clone())?;
        let outcome = tokio::select! {
            biased;
            outcome = &mut *call => outcome,
            sent = self.parts.send(part) => match sent {
                Ok(()) => return Ok(()),
                Err(_) => call.await,
            },
        };
        let error = (outcome.ok().and_then(Result::err)).unwrap_or_else(interrupted);
        self.call = Err(error.clone());
        Err(error)
    }
}

#[async_trait]
impl ChunkUpload for Upload {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        Upload::write(self, data).await
    }

    async fn flush_hint(&mut self) -> Result<()> {
        Upload::flush_hint(self).await
    }

    fn set_attribute(&mut self, name: &str, value: &str) {
        Upload::set_attribute(self, name, value);
    }

    fn crc32c(&self) -> u32 {
        self.cutter.crc32c()
    }

    async fn finish(self: Box<Self>) -> Result<Receipt> {
        Upload::finish(*self).await
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").finish_non_exhaustive()
    }
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Unavailable, "the upload was cut short")
}

/// Writes bytes that are all at hand. Parts are cut as the connection takes them, and a small
/// write's header, frame and end leave together.
pub(super) async fn whole(
    client: &Client,
    key: &str,
    position: Position,
    mut data: Bytes,
    options: PutOptions,
) -> Result<Receipt> {
    let options = options.length_hint(data.len() as u64);
    let mut cutter = Some(Cutter::new(client.codec.clone()));
    let parts = iter::from_fn(move || {
        let open = cutter.as_mut()?;
        let part = open.cut(&mut data).or_else(|| open.drain());
        part.or_else(|| Some(cutter.take()?.end(Attributes::new())))
    });
    call(client, key, position, options, stream::iter(parts))?.await
}

/// Checks the limits at once, and returns the call that sends the header and `parts`.
fn call(
    client: &Client,
    key: &str,
    position: Position,
    options: PutOptions,
    parts: impl Stream<Item = Part> + Send + 'static,
) -> Result<BoxFuture<'static, Result<Receipt>>> {
    options.check_limits(Namespace::Public, key, position)?;
    let header = edit::encode_write_header(key.into(), position, options);
    let part = Some(Part::Header(header));
    let body = requests::body(&pb::WriteRequest { part }, parts);
    let client = client.clone();
    Ok(Box::pin(async move {
        let receipt = edit::decode_written(client.link.exchange("Write", body).await?);
        if let Some(token) = receipt.token {
            client.remember(token).await;
        }
        Ok(receipt)
    }))
}
