//! PutObject, and what it shares with the other calls that take bytes or make a version.

use futures::StreamExt;
use s3s::S3ErrorCode;
use s3s::dto::{self, StreamingBlob};

use super::conditions::Conditions;
use super::describe::describe;
use super::intake::{Intake, Written};
use super::quota::{Allowance, stored_length};
use super::{Call, encryption, expiration, import, lock};
use crate::Batch;
use crate::private::Purpose;
use crate::s3::checksum::{Algorithm, Digests, with_checksum};
use crate::s3::cipher::WrappingKey;
use crate::s3::error::{Refusal, Result};
use crate::s3::model::history::{Content, History};
use crate::s3::model::names::ObjectName;
use crate::s3::model::version::Version;

/// The most that one request may put, or copy into a part.
pub(super) const BODY_BYTES_MAX: u64 = 5 << 30;

/// Takes a body into an upload of `chunk_key`, and verifies it. Also computes the checksum `also`.
pub(super) async fn receive(
    call: &Call,
    chunk_key: &str,
    body: Option<StreamingBlob>,
    length: Option<i64>,
    also: Option<Algorithm>,
    key: Option<&WrappingKey>,
    allowance: &Allowance,
) -> Result<Written> {
    let decoded = call
        .trailers
        .as_ref()
        .and_then(|_| call.header("x-amz-decoded-content-length")?.parse().ok());
    let missing = || refusal!(MissingContentLength, "the request needs a Content-Length");
    let length = decoded.or(length).ok_or_else(missing)? as u64;
    require!(
        length <= BODY_BYTES_MAX,
        EntityTooLarge,
        "the body has {length} bytes; the limit is 5 GiB, so upload it in parts"
    );
    let digests = Digests::of_request(&call.context.md5_lanes, &call.headers, also)?;
    let stored_bytes = stored_length(length, key);
    allowance.check(call.backend(), stored_bytes).await?;
    let mut received = 0;
    let mut intake = Intake::start(call, chunk_key, length, digests, key).await?;
    let mut pieces = futures::stream::iter(body).flatten();
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| body_refusal(&error.to_string()))?;
        received += piece.len() as u64;
        require!(
            received <= length,
            InvalidRequest,
            "the body is longer than the {length} bytes that it declares"
        );
        intake.add(piece).await?;
    }
    require!(
        received == length || call.is_form,
        IncompleteBody,
        "the body has {received} of the {length} bytes that it declares"
    );
    allowance.check_again(call.backend(), stored_bytes).await?;
    let trailers = call.trailers.as_ref().and_then(s3s::TrailingHeaders::take);
    intake.finish(&trailers.unwrap_or_default()).await
}

/// The types of the errors with which `s3s` ends a body are private, so their text has to do.
fn body_refusal(cause: &str) -> Refusal {
    if cause.ends_with("Sha256Mismatch") {
        Refusal::payload_mismatch()
    } else if cause.ends_with("SignatureMismatch") {
        refusal!(
            SignatureDoesNotMatch,
            "a chunk of the body does not match its signature"
        )
    } else {
        refusal!(IncompleteBody, "the body is malformed: {cause}")
    }
}

/// The id that a write gives its caller.
pub(super) fn new_version_id(version: &Version) -> Option<String> {
    version.is_named.then(|| version.public_id().into())
}

/// Judges a put before its body. Returns what was read, what the headers say of the version, and
/// the key that encrypts it.
async fn admit(
    call: &Call,
    name: &ObjectName,
    conditions: &Conditions,
    purpose: Purpose,
) -> Result<(History, Version, Option<WrappingKey>)> {
    let history = call.history_for(name, purpose).await?;
    conditions.check_write(call, &history)?;
    let described = describe(call, &history.bucket.value)?;
    let key = encryption::for_object(call, &history.bucket.value).await?;
    Ok((history, described, key))
}

pub(super) async fn put_object(
    call: &mut Call,
    input: dto::PutObjectInput,
) -> Result<dto::PutObjectOutput> {
    if let Some(import) = import::asked(call)? {
        return Box::pin(import::put_object(call, import, input)).await;
    }
    call.context.pacer.note_put();
    let name = ObjectName::new(input.bucket, input.key)?;
    let conditions = Conditions::of_write(call);
    let (first, described, key) = match admit(call, &name, &conditions, Purpose::Prepare).await {
        // No client may be refused by what an unconfirmed lookup has found.
        Err(refusal) if *refusal.0.code() != S3ErrorCode::ServiceUnavailable => {
            retrying!(admit(call, &name, &conditions, Purpose::Describe).await)?
        }
        admitted => admitted?,
    };
    let chunk_key = name.current();
    let allowance = Allowance::for_version(call, &first, &described).await?;
    let mut written = receive(
        call,
        &chunk_key,
        input.body,
        input.content_length,
        None,
        key.as_ref(),
        &allowance,
    )
    .await?;
    let size = written.digested.size;
    let version = written.version(described);
    let first_basis = first.basis;
    let first_bucket = first.bucket.chunk.version;
    let mut first = Some(first);
    let (version, bucket) = retrying!(async {
        let history = match first.take() {
            Some(history) => history,
            None => call.history(&name).await?,
        };
        conditions.check_write(call, &history)?;
        // A failover may have undone the settings by which the headers were judged.
        if history.basis != first_basis && history.bucket.chunk.version != first_bucket {
            describe(call, &history.bucket.value)?;
        }
        let mut version = version.clone();
        lock::keep_up_with_default(call, &history.bucket.value, &mut version);
        let content = Content::Upload(&mut *written.upload);
        let added = history.add(call.backend(), version, content, Batch::new());
        Ok((added.await?, history.bucket))
    })?;
    call.notes.new_version(&version);
    encryption::describe(call, &version)?;
    let output = dto::PutObjectOutput {
        expiration: expiration::header(call, &bucket, &name.key, &version, size).await,
        e_tag: Some(version.e_tag()),
        version_id: new_version_id(&version),
        checksum_type: version.checksum_type(),
        ..Default::default()
    };
    Ok(with_checksum!(version.checksum, output))
}
