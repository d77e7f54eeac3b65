//! Beginning and aborting a multipart upload, and adding and listing its parts.

use s3s::dto;

use super::acl::{initiator, owner};
use super::conditions::Conditions;
use super::describe::{describe, storage_class};
use super::intake::Written;
use super::list::page_limit;
use super::quota::Allowance;
use super::{Call, encryption, import, put};
use crate::s3::checksum::{Algorithm, type_name, with_checksum};
use crate::s3::cipher::WrappingKey;
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::cursor::{Cursor, Scope};
use crate::s3::model::names::{self, Kind, ObjectName};
use crate::s3::model::parts::{Part, PartDigests};
use crate::s3::model::record::{holding, put_options};
use crate::s3::model::upload::{self, Upload, UploadState};
use crate::s3::model::version::new_id;
use crate::{Batch, Compose};

const PARTS_MAX: i32 = 10_000;

pub(super) fn part_number(number: i32) -> Result<u32> {
    require!(
        (1..=PARTS_MAX).contains(&number),
        InvalidArgument,
        "a part's number must be from 1 to {PARTS_MAX}"
    );
    Ok(number as u32)
}

/// An upload that the caller may change, and whose `part` it may replace.
pub(super) async fn load_own(
    call: &Call,
    name: &ObjectName,
    id: &str,
    part: Option<u32>,
) -> Result<Upload> {
    let upload = upload::load(call.backend(), name, id, part).await?;
    upload.check_known()?;
    // Its parts become a version with an id and a date of another server.
    if upload.value.version.origin.is_some() && part.is_some() {
        import::check_right(call, KeyRole::Append)?;
    }
    if upload.value.creator != call.caller.access_key() {
        require!(
            call.caller.key.is_some(),
            AccessDenied,
            "a key has begun this upload, so a request to change it must be signed"
        );
        call.check_role(KeyRole::Write, "changing another key's upload")?;
    }
    Ok(upload)
}

/// Whether a checksum of parts is to be that of the whole object's bytes.
pub(super) fn is_whole(algorithm: Algorithm, asked: Option<&dto::ChecksumType>) -> Result<bool> {
    let allowed: &[bool] = match algorithm {
        Algorithm::Crc64Nvme => &[true],
        Algorithm::Crc32 | Algorithm::Crc32c => &[false, true],
        Algorithm::Sha1 | Algorithm::Sha256 => &[false],
    };
    let is_asked = |whole: &bool| asked.is_none_or(|asked| asked.as_str() == type_name(*whole));
    let found = allowed.iter().copied().find(is_asked);
    let name = algorithm.name();
    found.ok_or_else(|| refusal!(InvalidRequest, "{name} cannot have this checksum type"))
}

pub(super) async fn create_multipart_upload(
    call: &mut Call,
    input: dto::CreateMultipartUploadInput,
) -> Result<dto::CreateMultipartUploadOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let id = new_id(call.now().later as u64, call.backend().random());
    let asked_type = input.checksum_type.as_ref();
    let checksum = match Algorithm::asked(input.checksum_algorithm)? {
        Some(algorithm) => Some((algorithm, is_whole(algorithm, asked_type)?)),
        None => None,
    };
    require!(
        checksum.is_some() || asked_type.is_none(),
        InvalidRequest,
        "a checksum type needs an algorithm"
    );
    let import = import::asked(call)?;
    let (id, version) = retrying!(async {
        let history = call.history(&name).await?;
        Conditions::of_write(call).check_write(call, &history)?;
        let mut version = match &import {
            Some(import) => import::describe_upload(call, import, &history).await?,
            None => describe(call, &history.bucket.value)?,
        };
        let key = encryption::for_object(call, &history.bucket.value).await?;
        version.encryption = key.as_ref().map(WrappingKey::begin_upload);
        let state = UploadState {
            creator: call.caller.access_key().into(),
            version,
            checksum,
            is_frozen: false,
            conditions: Conditions::headers_of_write(call),
        };
        if import.is_some()
            && let Some(resumed) = import::resume_upload(call, &history, &state).await?
        {
            return Ok(resumed);
        }
        let allowance = Allowance::for_record(call, &history, &state).await?;
        allowance.check(call.backend(), 0).await?;
        let key = name.with_id(Kind::Upload, &id);
        let batch = history.bucket.check(Batch::new());
        let batch = batch.compose(key, holding(Compose::new(), &state));
        call.backend().batch(batch).await?;
        Ok((id.clone(), state.version))
    })?;
    encryption::describe(call, &version)?;
    Ok(dto::CreateMultipartUploadOutput {
        bucket: Some(name.bucket),
        key: Some(name.key),
        upload_id: Some(id),
        checksum_algorithm: checksum
            .map(|(algorithm, _)| dto::ChecksumAlgorithm::from_static(algorithm.name())),
        checksum_type: checksum.map(|(_, whole)| dto::ChecksumType::from_static(type_name(whole))),
        ..Default::default()
    })
}

/// Makes bytes that have been written the part `number` of the upload `id`.
pub(super) async fn commit_part(
    call: &Call,
    name: &ObjectName,
    id: &str,
    number: u32,
    written: &mut Written,
    digests: &PartDigests,
) -> Result<()> {
    retrying!(async {
        let upload = load_own(call, name, id, Some(number)).await?;
        let options = put_options(digests).batch(upload.part_batch()?);
        written.upload.try_finish(options).await?;
        Ok(())
    })
}

pub(super) async fn upload_part(
    call: &mut Call,
    input: dto::UploadPartInput,
) -> Result<dto::UploadPartOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let id = &input.upload_id;
    let number = part_number(input.part_number)?;
    let upload = load_own(call, &name, id, Some(number)).await?;
    let algorithm = upload.value.checksum.map(|(algorithm, _)| algorithm);
    let unlocked = encryption::for_part(call, &upload.value.version).await?;
    let key = unlocked.as_ref().map(|unlocked| &unlocked.key);
    let chunk_key = name.part(id, number);
    let allowance = Allowance::for_part(call, &name, &chunk_key).await?;
    let mut written = put::receive(
        call,
        &chunk_key,
        input.body,
        input.content_length,
        algorithm,
        key,
        &allowance,
    )
    .await?;
    let digests = written.part(unlocked.as_ref(), number);
    commit_part(call, &name, id, number, &mut written, &digests).await?;
    encryption::describe(call, &upload.value.version)?;
    let output = dto::UploadPartOutput {
        e_tag: Some(dto::ETag::Strong(digests.etag)),
        ..Default::default()
    };
    Ok(with_checksum!(digests.checksums, output))
}

pub(super) async fn abort_multipart_upload(
    call: &mut Call,
    input: dto::AbortMultipartUploadInput,
) -> Result<dto::AbortMultipartUploadOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    retrying!(async {
        let upload = load_own(call, &name, &input.upload_id, None).await?;
        upload.abort(call.backend(), Batch::new()).await
    })?;
    Ok(Default::default())
}

pub(super) async fn list_parts(
    call: &mut Call,
    input: dto::ListPartsInput,
) -> Result<dto::ListPartsOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let id = input.upload_id;
    let state = upload::load(call.backend(), &name, &id, None).await?.value;
    encryption::check_step(call, &state.version, false)?;
    let after = input.part_number_marker.unwrap_or(0).clamp(0, PARTS_MAX);
    let limit = page_limit(input.max_parts)?;
    let start = format!("{after:05}");
    let mut cursor = Cursor::new(call.backend(), name.parts(&id), Scope::default(), &start);
    let mut parts = Vec::new();
    while parts.len() < limit as usize
        && let Some(chunk) = cursor.next_chunk().await?
    {
        let last_modified = Some(chunk.modified.into());
        let mut part = Part::of(chunk)?;
        if encryption::hides_checksums(call, &state.version) {
            part.value.checksums.clear();
        }
        let listed = dto::Part {
            part_number: Some(names::part_number(&part.chunk.key) as i32),
            size: Some(state.version.size_in(part.chunk.length) as i64),
            e_tag: Some(dto::ETag::Strong(part.value.etag)),
            last_modified,
            ..Default::default()
        };
        parts.push(with_checksum!(part.value.checksums, listed));
    }
    Ok(dto::ListPartsOutput {
        is_truncated: Some(limit > 0 && cursor.peek().await?.is_some()),
        part_number_marker: Some(after),
        next_part_number_marker: parts.last().and_then(|part| part.part_number),
        max_parts: Some(limit),
        parts: Some(parts),
        bucket: Some(name.bucket),
        key: Some(name.key),
        upload_id: Some(id),
        initiator: initiator(&state),
        owner: owner(),
        storage_class: storage_class(&state.version),
        checksum_algorithm: state.algorithm(),
        checksum_type: state.checksum_type(),
        ..Default::default()
    })
}
