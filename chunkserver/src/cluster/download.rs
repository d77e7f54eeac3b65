//! A download. A task reads ahead for it, and gives its memory back while the caller is slow.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, Stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::blobs::Reader;
use super::catalog::{Blob, Leased};
use super::format::extents::{Extent, Extents};
use super::format::layout::CELL_BYTES;
use super::nodes::unavailable;
use super::shared::Shared;
use crate::api::Private;
use crate::private::Location;
use crate::runtime::memory::Permit;
use crate::{ChunkDownload, ChunkInfo, Result};

/// How long a caller may take nothing while others wait for memory.
const PAUSE: Duration = Duration::from_millis(250);
/// Until the caller has said how much it takes at once.
const FIRST_PIECE_BYTES: usize = 16 << 10;
static ZEROS: [u8; CELL_BYTES] = [0; CELL_BYTES];

/// Where a chunk's bytes were when it was looked up.
pub struct ChunkLocation {
    pub shared: Arc<Shared>,
    pub extents: Extents,
    /// The catalog is asked for each blob that is not among these.
    pub blobs: Arc<[Blob]>,
}

struct Download {
    info: ChunkInfo,
    pieces: mpsc::Receiver<Bytes>,
    /// `None` once the stream has ended.
    task: Option<AbortOnDropHandle<Result<()>>>,
    /// 0 until it has been polled or limited.
    piece_bytes_max: Arc<AtomicUsize>,
}

struct Feeder {
    shared: Arc<Shared>,
    located: Arc<[Blob]>,
    pieces: mpsc::Sender<Bytes>,
    piece_bytes_max: Arc<AtomicUsize>,
}

impl Location for ChunkLocation {
    fn download(&self, chunk: &ChunkInfo, range: Range<u64>) -> Box<dyn ChunkDownload> {
        let extents = Extents::from_iter(self.extents.within(range).map(|(_, part)| part));
        let lease = self
            .shared
            .leases
            .take(extents.uses().into_keys().map(Leased::Blob));
        let (sender, pieces) = mpsc::channel(1);
        let piece_bytes_max = Arc::<AtomicUsize>::default();
        let feeder = Feeder {
            shared: self.shared.clone(),
            located: self.blobs.clone(),
            pieces: sender,
            piece_bytes_max: piece_bytes_max.clone(),
        };
        let task = tokio::spawn(async move {
            let _lease = lease;
            for &extent in extents.as_slice() {
                feeder.feed(extent).await?;
            }
            Ok(())
        });
        Box::new(Download {
            info: chunk.clone(),
            pieces,
            task: Some(AbortOnDropHandle::new(task)),
            piece_bytes_max,
        })
    }
}

impl Feeder {
    async fn feed(&self, extent: Extent) -> Result<()> {
        let mut left = extent.offset..extent.offset + extent.length;
        let mut located = self
            .located
            .iter()
            .find(|blob| Some(blob.layout.blob) == extent.blob);
        while !left.is_empty() {
            let Some(id) = extent.blob else {
                self.send(
                    Bytes::from_static(&ZEROS[..CELL_BYTES.min((left.end - left.start) as usize)]),
                    &mut left,
                    None,
                )
                .await?;
                continue;
            };
            let blob = match located.take() {
                Some(blob) => blob.clone(),
                None => self.shared.blob(id).await?,
            };
            self.feed_while_wanted(&blob, &mut left).await?;
            // It asks for memory again only once the caller is back.
            if !left.is_empty() {
                drop(self.pieces.reserve().await);
            }
        }
        Ok(())
    }

    /// Sends the start of `left`, and takes that off it.
    async fn feed_while_wanted(&self, blob: &Blob, left: &mut Range<u64>) -> Result<()> {
        let shared = &*self.shared;
        let start = left.start;
        // The stripes at both ends may have to be read whole.
        let memory = shared
            .memory_for(
                blob.layout
                    .length
                    .min(left.end - left.start + blob.layout.stripe_bytes()),
            )
            .await;
        let mut reader = Reader::of(shared, blob)?;
        while !left.is_empty() && (left.start == start || !memory.has_had_its_turn()) {
            let outcome = reader.read(left.clone()).await;
            reader.report_damage(shared).await;
            let pieces = match outcome {
                Ok(pieces) => pieces,
                // Streams may have broken since they were opened, and shards may have moved.
                Err(_) if left.start > start => break,
                Err(error) => {
                    let now = shared.blob(blob.layout.blob).await?;
                    let has_moved = now
                        .shards
                        .iter()
                        .zip(&blob.shards)
                        .any(|(new, old)| new.intent != old.intent);
                    return if has_moved { Ok(()) } else { Err(error) };
                }
            };
            for piece in pieces {
                if !self.send(piece, left, Some(&memory)).await? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Returns false if the caller has paused while others wait for `memory`.
    async fn send(
        &self,
        mut bytes: Bytes,
        left: &mut Range<u64>,
        memory: Option<&Permit>,
    ) -> Result<bool> {
        while !bytes.is_empty() {
            let permit = tokio::select! {
                biased;
                permit = self.pieces.reserve() => permit.map_err(|_| unavailable("the download was dropped".into()))?,
                Some(_) = async { Some(memory?.awaited_after(PAUSE).await) } => return Ok(false),
            };
            let limit = Some(self.piece_bytes_max.load(Ordering::Relaxed))
                .filter(|&limit| limit > 0)
                .unwrap_or(FIRST_PIECE_BYTES);
            let piece = bytes.split_to(limit.min(bytes.len()));
            left.start += piece.len() as u64;
            // A slice would keep its whole cell, outside the budget.
            permit.send(if limit < CELL_BYTES {
                Bytes::copy_from_slice(&piece)
            } else {
                piece
            });
        }
        Ok(true)
    }
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let _ = self.piece_bytes_max.compare_exchange(
            0,
            usize::MAX,
            Ordering::Relaxed,
            Ordering::Relaxed,
        );
        if let Some(piece) = ready!(self.pieces.poll_recv(context)) {
            return Poll::Ready(Some(Ok(piece)));
        }
        let Some(task) = &mut self.task else {
            return Poll::Ready(None);
        };
        let outcome = ready!(task.poll_unpin(context))
            .unwrap_or_else(|_| Err(unavailable("the download was cut short".into())));
        self.task = None;
        Poll::Ready(outcome.err().map(Err))
    }
}

impl ChunkDownload for Download {
    fn chunk(&self) -> &ChunkInfo {
        &self.info
    }

    fn limit_pieces(&mut self, _: Private, bytes: usize) {
        self.piece_bytes_max.store(bytes, Ordering::Relaxed);
    }
}
