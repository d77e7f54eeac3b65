//! The stream of a range of one version of a chunk.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::{FutureExt, Stream};
use tokio_util::task::AbortOnDropHandle;

use super::outlet::{Outlet, PIECE_BYTES_MAX};
use super::reader::{Purpose, Reader};
use crate::api::Private;
use crate::store::chunk::Chunk;
use crate::store::engine::Engine;
use crate::store::shared::Shared;
use crate::store::task_set::Failure;
use crate::{ChunkDownload, ChunkInfo, Result};

/// The bytes of a get, in pieces of at most 256 KiB. Each has been verified.
///
/// Pieces are slices of the store's buffers, so copy those that you keep for long.
pub struct Download {
    chunk: ChunkInfo,
    remaining: u64,
    piece_bytes_max: usize,
    piece_crc: Option<u32>,
    outlet: Arc<Outlet>,
    failure: Failure,
    task: Option<AbortOnDropHandle<Option<()>>>,
}

impl Download {
    /// Pins the segments of `range` at once, and starts to read.
    pub(in crate::store) fn start(
        shared: &Arc<Shared>,
        engine: &Engine,
        chunk: Chunk,
        range: Range<u64>,
        purpose: Purpose,
    ) -> Self {
        let info = chunk.without_extents().into_info();
        let remaining = range.end - range.start;
        let outlet = Arc::new(Outlet::default());
        let reader = Reader::new(shared, engine, outlet.clone(), chunk, range, purpose);
        let task =
            (remaining > 0).then(|| AbortOnDropHandle::new(shared.tasks.spawn(reader.run())));
        Self {
            chunk: info,
            remaining,
            piece_bytes_max: PIECE_BYTES_MAX,
            piece_crc: None,
            outlet,
            failure: shared.tasks.failure.clone(),
            task,
        }
    }

    /// The version that is being read.
    pub fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }

    pub(in crate::store) async fn into_bytes(mut self) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(self.remaining as usize);
        while let Some(piece) = futures::TryStreamExt::try_next(&mut self).await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }
}

impl ChunkDownload for Download {
    fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }

    fn limit_pieces(&mut self, _: Private, bytes: usize) {
        self.piece_bytes_max = bytes.max(1);
    }

    fn piece_crc(&self, _: Private) -> Option<u32> {
        self.piece_crc
    }
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.remaining == 0 {
            return Poll::Ready(None);
        }
        if let Err(error) = this.failure.check() {
            this.remaining = 0;
            return Poll::Ready(Some(Err(error)));
        }
        let mut ready = this.outlet.ready.lock();
        let Some((front, _)) = ready.pieces.front_mut() else {
            if let Some(error) = ready.error.clone() {
                drop(ready);
                // If the task is ending in a panic, the cause is known once it has ended.
                if let Some(task) = &mut this.task {
                    let _ = ready!(task.poll_unpin(cx));
                }
                this.remaining = 0;
                return Poll::Ready(Some(this.failure.check().and(Err(error))));
            }
            if ready.consumer.replace(cx.waker().clone()).is_none() {
                this.outlet.taken.notify_one();
            }
            return Poll::Pending;
        };
        let (piece, crc) = front.take(this.piece_bytes_max);
        this.piece_crc = crc;
        if front.bytes.is_empty() {
            let (_, permit) = ready.pieces.pop_front().expect("it was there");
            if ready
                .pieces
                .front()
                .is_none_or(|(_, next)| !Arc::ptr_eq(next, &permit))
            {
                this.outlet.taken.notify_one();
            }
        }
        ready.bytes -= piece.len() as u64;
        ready.taken += 1;
        this.remaining -= piece.len() as u64;
        Poll::Ready(Some(Ok(piece)))
    }
}
