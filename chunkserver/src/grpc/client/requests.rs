//! The body of an upload. The caller's bytes reach the socket without a copy, which tonic's own
//! encoder would make.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes, BytesMut};
use chunkserver_proto::v1 as pb;
use futures::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use tonic::body::Body;

use super::parts::Part;
use crate::grpc::messages::{FRAME_DATA_TAG, REQUEST_FRAME_TAG};

/// Fewer bytes than this are copied, so that they share an HTTP/2 frame with their neighbours.
const LENT_BYTES_MIN: usize = 16 << 10;

/// The `header`, and then the `parts` as the connection takes them.
pub(super) fn body(
    header: &impl Message,
    parts: impl Stream<Item = Part> + Send + 'static,
) -> Body {
    let mut encoder = Encoder::default();
    let mut parts = parts.fuse().boxed();
    encoder.copy(header);
    let pieces = stream::poll_fn(move |cx| encoder.poll_piece(&mut parts, cx));
    Body::new(StreamBody::new(
        pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece))),
    ))
}

#[derive(Default)]
struct Encoder {
    ready: VecDeque<Bytes>,
    /// What follows `ready`.
    copied: BytesMut,
}

impl Encoder {
    fn poll_piece(
        &mut self,
        parts: &mut (impl Stream<Item = Part> + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<Option<Bytes>> {
        while self.ready.is_empty() && self.copied.len() < LENT_BYTES_MIN {
            match parts.poll_next_unpin(cx) {
                Poll::Ready(Some(part)) => self.add(part),
                none if self.copied.is_empty() => return none.map(|_| None),
                _ => break,
            }
        }
        let piece = self.ready.pop_front();
        Poll::Ready(piece.or_else(|| Some(std::mem::take(&mut self.copied).freeze())))
    }

    /// On the wire, the parts after the header are the same in all three kinds of upload.
    fn add(&mut self, part: Part) {
        match part {
            Part::Frame(frame) if frame.data.len() >= LENT_BYTES_MIN => self.lend(frame),
            part => self.copy(&pb::WriteRequest { part: Some(part) }),
        }
    }

    fn prefix(&mut self, message_bytes: usize) {
        self.copied.put_u8(0);
        self.copied.put_u32(message_bytes as u32);
    }

    fn copy(&mut self, message: &impl Message) {
        self.prefix(message.encoded_len());
        message.encode(&mut self.copied).expect("the buffer grows");
    }

    /// Encodes a frame around its data.
    fn lend(&mut self, mut frame: pb::Frame) {
        let frame_bytes = frame.encoded_len();
        let data = std::mem::take(&mut frame.data);
        self.prefix(1 + prost::length_delimiter_len(frame_bytes) + frame_bytes);
        for (tag, length) in [
            (REQUEST_FRAME_TAG, frame_bytes),
            (FRAME_DATA_TAG, data.len()),
        ] {
            self.copied.put_u8(tag);
            prost::encode_length_delimiter(length, &mut self.copied).expect("the buffer grows");
        }
        self.ready.extend([self.copied.split().freeze(), data]);
        frame.encode(&mut self.copied).expect("the buffer grows");
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn the_body_is_what_prost_would_write_and_large_frames_are_not_copied() {
        let data = Bytes::from(vec![7; 300_000]);
        let frame = |length: usize| {
            let data = data.slice(..length);
            let crc32c = Some(length as u32);
            Part::Frame(pb::Frame { data, crc32c })
        };
        let lengths = [1, LENT_BYTES_MIN - 1, LENT_BYTES_MIN, 300_000, 9];
        let mut parts = Vec::from(lengths.map(frame));
        parts.push(Part::End(pb::End::default()));
        let mut expected = Encoder::default();
        expected.copy(&pb::WriteRequest::default());
        for part in parts.clone() {
            expected.copy(&pb::WriteRequest { part: Some(part) });
        }

        let body = body(&pb::WriteRequest::default(), stream::iter(parts));
        let pieces: Vec<Bytes> = body.into_data_stream().try_collect().await.unwrap();
        assert!(pieces.concat() == expected.copied);
        let lent = pieces
            .iter()
            .filter(|piece| piece.as_ptr() == data.as_ptr());
        assert_eq!(lent.count(), 2);
    }
}
