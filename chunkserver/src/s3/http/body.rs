//! A request's body on its way to `s3s`, which asks for it only once the caller has been let in.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use s3s::Body;
use s3s::crypto::{Checksum, Sha256};

use super::exchange::{Exchange, Resources, Shape};
use super::framing::Framing;
use super::raw::Raw;
use super::rule;
use crate::s3::checksum::{Algorithm, Digests};
use crate::s3::error::{Refusal, Result};
use crate::s3::md5::Md5Lanes;

const PAYLOAD_HASH: &str = "x-amz-content-sha256";
/// Enough to complete 10,000 parts with their checksums, or to delete 1,000 long keys.
const XML_BYTES_MAX: usize = 4 << 20;
const XML_TAGS_MAX: usize = 128_000;
/// What a decoded element may take, for each of its tags.
const TAG_BYTES: usize = 200;
const WITHOUT_PERMIT_BYTES_MAX: usize = 16 << 10;

/// Wraps a body so that it is read in bounded memory and time. A failure is left in the exchange.
pub(super) fn guard(
    body: Body,
    headers: &HeaderMap,
    resources: &Arc<Resources>,
    exchange: &Exchange,
) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    let raw = Raw::new(body, resources.idle_timeout, exchange.clone());
    let headers = headers.clone();
    let resources = resources.clone();
    let pieces = stream::once(async move {
        let (shape, is_admitted) = {
            let facts = raw.exchange.0.lock();
            (facts.shape, !facts.operation.is_empty())
        };
        if !is_admitted {
            // `s3s` would hash the body to check the signature.
            let message = "a request with a body needs x-amz-content-sha256";
            stream::iter([Err(refusal!(InvalidRequest, "{message}"))]).boxed()
        } else if shape != Shape::Upload {
            stream::once(read_xml(raw, headers, resources, shape)).boxed()
        } else if is_chunked(&headers) {
            let framing = Framing::new(raw, resources.bodies.clone());
            stream::try_unfold(framing, |mut framing| async move {
                Ok(framing.next().await?.map(|piece| (piece, framing)))
            })
            .boxed()
        } else {
            stream::try_unfold(raw, |mut raw| async move {
                Ok(raw.next(usize::MAX).await?.map(|piece| (piece, raw)))
            })
            .boxed()
        }
    });
    noting_failure(pieces.flatten(), exchange)
}

/// Makes a body that leaves its failure in the exchange.
pub(super) fn noting_failure(
    pieces: impl Stream<Item = Result<Bytes>> + Send + 'static,
    exchange: &Exchange,
) -> Body {
    let failures = exchange.clone();
    let note_failure = move |refusal: Refusal| {
        failures.0.lock().failure = Some(refusal);
        std::io::Error::other("the body could not be read")
    };
    let frames = pieces.map_ok(Frame::data).map_err(note_failure);
    Body::http_body_unsync(StreamBody::new(frames).boxed_unsync())
}

/// Whether the body is in `aws-chunked` encoding.
pub(super) fn is_chunked(headers: &HeaderMap) -> bool {
    let hash = headers.get(PAYLOAD_HASH);
    hash.is_some_and(|hash| hash.as_bytes().starts_with(b"STREAMING-"))
}

/// Reads a document whole, checks its digests, and permits the memory to decode it.
async fn read_xml(
    mut raw: Raw,
    mut headers: HeaderMap,
    resources: Arc<Resources>,
    shape: Shape,
) -> Result<Bytes> {
    require!(
        !is_chunked(&headers),
        NotImplemented,
        "only an object or a part may be sent in aws-chunked encoding"
    );
    let length = headers
        .get(CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let length: usize = length
        .ok_or_else(|| refusal!(MissingContentLength, "a body of XML needs a Content-Length"))?;
    require!(
        length <= XML_BYTES_MAX,
        MaxMessageLengthExceeded,
        "the XML has {length} bytes; the limit is {XML_BYTES_MAX}"
    );
    let permit = match length {
        ..=WITHOUT_PERMIT_BYTES_MAX => None,
        _ => Some(resources.bodies.take_for_stream(length).await),
    };
    let xml = raw
        .assemble(BytesMut::new(), length, permit.as_ref())
        .await?;
    if shape == Shape::Completion {
        for algorithm in Algorithm::ALL {
            headers.remove(algorithm.header());
        }
    }
    let mut digests = Digests::of_request(&Md5Lanes::default(), &headers, None)?;
    digests.add(&xml).await?;
    digests.verify(&HeaderMap::new()).await?;
    if let Some(Ok(signed)) = headers.get(PAYLOAD_HASH).map(hex::decode)
        && signed != Sha256::checksum(&xml)
    {
        return Err(Refusal::payload_mismatch());
    }
    if shape == Shape::Json {
        return Ok(xml);
    }
    // `s3s` would drop such text, and so turn one key or prefix into another.
    require!(
        !xml.windows(2).any(|pair| pair == b"<!"),
        MalformedXML,
        "the XML may not hold CDATA, comments or declarations"
    );
    let tags = xml.iter().filter(|&&byte| byte == b'<').count();
    require!(
        tags <= XML_TAGS_MAX,
        MalformedXML,
        "the XML has {tags} tags; the limit is {XML_TAGS_MAX}"
    );
    rule::check_elements(&xml)?;
    let bytes = 3 * length + TAG_BYTES * tags;
    if bytes > WITHOUT_PERMIT_BYTES_MAX {
        let permit = resources.documents.take_for_stream(bytes).await;
        raw.exchange.0.lock().permit = Some(permit);
    }
    let facts = raw.exchange.0.lock();
    if facts.operation == "CreateBucket" {
        facts.kept_xml.get_or_init(|| xml.clone());
    }
    Ok(xml)
}
