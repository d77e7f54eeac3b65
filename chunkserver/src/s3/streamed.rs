//! The body of a request or a reply that is sent as it is read.

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::{Body, StdError};

/// A body of these pieces. Only a `Content-Length` tells how long it is.
pub(crate) fn streamed<E: Into<StdError> + 'static>(
    pieces: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> Body {
    let frames = pieces.map_ok(Frame::data).map_err(Into::<StdError>::into);
    Body::http_body_unsync(StreamBody::new(frames))
}
