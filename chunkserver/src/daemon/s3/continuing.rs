//! `100 Continue` for a request with an empty body, for which hyper sends none. Without it,
//! botocore 1.34 gives the status of that reply to the next one on the connection, and hangs.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::header::EXPECT;
use http::{Request, Version};
use hyper::body::{Body, Incoming};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

struct Owed {
    unsent: &'static [u8],
    /// Dropped when all is sent.
    _waiter: oneshot::Sender<()>,
}

/// The interim reply that a connection owes its client, if any.
#[derive(Clone, Default)]
pub(super) struct Interim(Arc<Mutex<Option<Owed>>>);

/// Sends the interim reply when hyper flushes, since hyper has then written all earlier replies.
pub(super) struct Continuing<T> {
    io: T,
    interim: Interim,
}

impl Interim {
    pub fn wrap<T>(&self, io: T) -> Continuing<T> {
        let interim = self.clone();
        Continuing { io, interim }
    }

    /// Returns once the final reply to `request` may be written.
    pub async fn send_if_expected(&self, request: &Request<Incoming>) {
        let expectation = request.headers().get(EXPECT);
        let expects =
            expectation.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        if expects && request.version() == Version::HTTP_11 && request.body().is_end_stream() {
            let (_waiter, sent) = oneshot::channel();
            *self.0.lock() = Some(Owed {
                unsent: CONTINUE,
                _waiter,
            });
            let _ = sent.await;
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Continuing<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Continuing<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { io, interim } = self.get_mut();
        let mut owed = interim.0.lock();
        while let Some(Owed { unsent, .. }) = owed.as_mut().filter(|owed| !owed.unsent.is_empty()) {
            match ready!(Pin::new(&mut *io).poll_write(context, unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => *unsent = &unsent[written..],
            }
        }
        *owed = None;
        Pin::new(io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
