//! CopyObject and UploadPartCopy. They share the bytes of their source, unless those must be
//! encrypted in another way.

use std::ops::Range;

use http::HeaderMap;
use s3s::dto::{self, CopySource};

use super::call::Located;
use super::conditions::Conditions;
use super::describe::{STORAGE_CLASS, describe, inherit_headers};
use super::intake::{Intake, Written};
use super::put::{BODY_BYTES_MAX, new_version_id};
use super::quota::{Allowance, stored_length};
use super::{Call, encryption, expiration, lock, multipart};
use crate::runtime::sizes::FRAME_BYTES;
use crate::s3::access::{Action, Sharing};
use crate::s3::checksum::{Algorithm, Digested, Digests, with_checksum};
use crate::s3::cipher::WrappingKey;
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::{Bucket, Versioning};
use crate::s3::model::garbage;
use crate::s3::model::history::{Content, History};
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::parts::PartDigests;
use crate::s3::model::reading::{Opened, part_failure};
use crate::s3::model::record::{self, holding};
use crate::s3::model::version::{Stored, Version, new_id};
use crate::{Batch, Compose, Condition};

/// So many parts with the longest keys still fit one batch.
const PARTS_AT_ONCE: usize = 32;
const BATCHES_AT_ONCE: usize = 32;

struct Origin {
    name: ObjectName,
    version_id: Option<Box<str>>,
    conditions: Conditions,
    /// Of the source's bucket.
    sharing: Sharing,
}

impl Origin {
    async fn new(call: &Call, source: CopySource) -> Result<Self> {
        let CopySource::Bucket {
            bucket,
            key,
            version_id,
        } = source
        else {
            return Err(refusal!(
                NotImplemented,
                "the source of a copy must be BUCKET/KEY"
            ));
        };
        let origin = Self {
            sharing: call.context.policies.sharing(&bucket, &call.caller).await?,
            name: ObjectName::new(bucket, key)?,
            version_id,
            conditions: Conditions::of_copy_source(call),
        };
        origin.check_may(call, Action::GetObject)?;
        Ok(origin)
    }

    /// The source is judged on its own, as if the caller had asked to read it.
    fn check_may(&self, call: &Call, action: Action) -> Result<()> {
        let action = action.with_version(self.version_id.as_deref());
        let claim = &call.permission.claim;
        claim.judge_object(&self.sharing, action, KeyRole::Read, &self.name)?;
        Ok(())
    }

    async fn open(&self, call: &Call) -> Result<(Located, Opened)> {
        let found = call.find(&self.name, self.version_id.as_deref()).await?;
        self.conditions.check(&found.stored.value)?;
        let mut opened = Opened::new(call.backend(), &self.name, found.stored.clone()).await?;
        opened.unlocked = encryption::to_copy(call, &found.stored.value).await?;
        Ok((found, opened))
    }
}

/// Reads a range to find its MD5 and its checksum, unless the version has them already.
async fn digest(
    call: &Call,
    opened: &Opened,
    range: Range<u64>,
    algorithm: Option<Algorithm>,
) -> Result<Digested> {
    let version = &opened.stored.value;
    let known = version.checksum_by(algorithm);
    if version.parts.is_none()
        && range == (0..opened.stored.size())
        && known.is_some() == algorithm.is_some()
    {
        return Ok(Digested {
            etag: version.own_etag().into(),
            size: range.end,
            checksums: known.into_iter().cloned().collect(),
        });
    }
    let mut digests = Digests::new(&call.context.md5_lanes, algorithm);
    let mut reading = opened.read(call.context.backend.clone(), range).await?;
    while let Some(piece) = reading.next(usize::MAX).await? {
        digests.add(&piece).await?;
    }
    digests.verify(&HeaderMap::new()).await
}

/// Whether a copy under `key` may share the bytes of its source. What a client's key protects is
/// never shared, so no other key opens it.
fn may_share(source: &Version, key: Option<&WrappingKey>) -> bool {
    match key {
        None => source.encryption.is_none(),
        Some(key) => key.is_of_store() && source.has_store_key(),
    }
}

/// Reads a range, and writes it under `key` to a chunk that has yet to be committed.
async fn rewrite(
    call: &Call,
    source: &Opened,
    range: Range<u64>,
    chunk_key: &str,
    algorithm: Option<Algorithm>,
    key: Option<&WrappingKey>,
) -> Result<Written> {
    let digests = Digests::new(&call.context.md5_lanes, algorithm);
    let mut intake = Intake::start(call, chunk_key, range.end - range.start, digests, key).await?;
    let mut reading = source.read(call.context.backend.clone(), range).await?;
    while let Some(piece) = reading.next(FRAME_BYTES).await? {
        intake.add(piece).await?;
    }
    intake.finish(&HeaderMap::new()).await
}

/// Whether a directive's header says to replace what the source has.
fn replaces(call: &Call, header: &str) -> Result<bool> {
    let directive = call.header(header).unwrap_or("COPY");
    require!(
        ["COPY", "REPLACE"].contains(&directive),
        InvalidArgument,
        "{header} must be COPY or REPLACE"
    );
    Ok(directive == "REPLACE")
}

pub(super) async fn copy_object(
    call: &mut Call,
    input: dto::CopyObjectInput,
) -> Result<dto::CopyObjectOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let origin = Origin::new(call, input.copy_source).await?;
    let conditions = Conditions::of_write(call);
    let algorithm = Algorithm::asked(input.checksum_algorithm)?;
    let (version, bucket, source) =
        retrying!(try_copy(call, &origin, &name, &conditions, algorithm).await)?;
    call.notes.new_version(&version);
    encryption::describe(call, &version)?;
    let result = dto::CopyObjectResult {
        e_tag: Some(version.e_tag()),
        last_modified: Some(version.last_modified()),
        checksum_type: version.checksum_type(),
        ..Default::default()
    };
    Ok(dto::CopyObjectOutput {
        expiration: expiration::header(call, &bucket, &name.key, &version, source.stored.size())
            .await,
        version_id: new_version_id(&version),
        copy_object_result: Some(with_checksum!(version.checksum, result)),
        copy_source_version_id: source.version_id(),
        ..Default::default()
    })
}

/// Returns the new version, its bucket, and its source.
async fn try_copy(
    call: &Call,
    origin: &Origin,
    name: &ObjectName,
    conditions: &Conditions,
    algorithm: Option<Algorithm>,
) -> Result<(Version, Bucket, Located)> {
    let (found, opened) = origin.open(call).await?;
    let source = &found.stored;
    let history = call.history(name).await?;
    conditions.check_write(call, &history)?;
    let mut version = Version {
        etag: source.value.etag.clone(),
        own_etag: source.value.own_etag.clone(),
        parts: source.value.parts.clone(),
        checksum: source.value.checksum.clone(),
        encryption: source.value.encryption.clone(),
        ..describe(call, &history.bucket.value)?
    };
    let key = encryption::for_object(call, &history.bucket.value).await?;
    if !replaces(call, "x-amz-tagging-directive")? {
        if !source.value.tags.is_empty() {
            origin.check_may(call, Action::GetObjectTagging)?;
            let action = Action::PutObjectTagging;
            (call.permission.judge_object(action, KeyRole::Append, name)).await?;
        }
        version.tags = source.value.tags.clone();
    }
    if !replaces(call, "x-amz-metadata-directive")? {
        require!(
            *name != origin.name
                || origin.version_id.is_some()
                || algorithm.is_some()
                || call.header(STORAGE_CLASS).is_some()
                || encryption::asks_for_store_key(call)?
                || !may_share(&source.value, key.as_ref()),
            InvalidRequest,
            "a copy of an object onto itself must replace its metadata, or give a storage class or an encryption"
        );
        inherit_headers(&mut version, &source.value);
    }
    let part_count = version.parts.as_ref().map_or(0, |_| opened.parts().count());
    let allowance = Allowance::for_version(call, &history, &version).await?;
    let allowance = allowance.with_parts(name, part_count);
    let stored_bytes = stored_length(source.size(), key.as_ref());
    allowance.check(call.backend(), stored_bytes).await?;
    if !may_share(&source.value, key.as_ref()) {
        let algorithm = algorithm.or(source.value.checksum.as_ref().map(|checksum| checksum.0));
        let (version, bucket) = copy_anew(
            call,
            &opened,
            name,
            conditions,
            version,
            algorithm,
            key.as_ref(),
        )
        .await?;
        return Ok((version, bucket, found));
    }
    if algorithm.is_some() && version.checksum_by(algorithm).is_none() {
        let mut digested = digest(call, &opened, 0..source.size(), algorithm).await?;
        version.checksum = digested.checksums.pop();
    }
    let backend = call.backend();
    let version = if source.chunk.key == name.current() && history.versioning() == Versioning::Never
    {
        // The version replaces its own source, so it can take over the parts.
        version.stamp(call.now(), Some(&source.value.id), backend.random());
        let mut replaced = source.clone();
        replaced.value = version;
        check_is_current(&history, source)?;
        let batch = history.bucket.check(Batch::new());
        backend.batch(replaced.save(batch)?).await?;
        replaced.value
    } else if version.parts.is_some() {
        copy_parts(call, &opened, &history, version).await?
    } else {
        let content = Content::Copy(source);
        history.add(backend, version, content, Batch::new()).await?
    };
    Ok((version, history.bucket, found))
}

/// A copy onto its own source must not undo a put that has come since.
fn check_is_current(history: &History, source: &Stored) -> Result<()> {
    let current = history.current.as_ref();
    require!(
        current.is_some_and(|current| current.chunk.version == source.chunk.version),
        OperationAborted,
        "the object keeps changing"
    );
    Ok(())
}

/// Writes all of the source again, as an object without parts. Returns that, and its bucket.
async fn copy_anew(
    call: &Call,
    source: &Opened,
    name: &ObjectName,
    conditions: &Conditions,
    described: Version,
    algorithm: Option<Algorithm>,
    key: Option<&WrappingKey>,
) -> Result<(Version, Bucket)> {
    let size = source.stored.size();
    require!(
        size <= BODY_BYTES_MAX,
        InvalidRequest,
        "this copy must encrypt or decrypt {size} bytes; the limit is 5 GiB, so use UploadPartCopy"
    );
    let chunk_key = name.current();
    let mut written = rewrite(call, source, 0..size, &chunk_key, algorithm, key).await?;
    let mut version = written.version(described);
    // That took long, and a lost race would have it done again.
    let history = call.history(name).await?;
    conditions.check_write(call, &history)?;
    if source.stored.chunk.key == chunk_key {
        check_is_current(&history, &source.stored)?;
    }
    lock::keep_up_with_default(call, &history.bucket.value, &mut version);
    let content = Content::Upload(&mut *written.upload);
    let added = history.add(call.backend(), version, content, Batch::new());
    Ok((added.await?, history.bucket))
}

/// The new parts are garbage and held until the copy commits, so a crash leaves none behind.
async fn copy_parts(
    call: &Call,
    source: &Opened,
    history: &History,
    mut version: Version,
) -> Result<Version> {
    let backend = call.backend();
    let name = &history.name;
    let id = new_id(call.now().later as u64, backend.random());
    let hold = backend.hold(&name.parts(&id)).await?;
    if let Some(parts) = &mut version.parts {
        parts.id = id.clone();
    }
    let copy = async {
        let marked = backend.batch(garbage::mark(Batch::new(), name, &id));
        let if_unclaimed = Condition::IfVersion(marked.await?[0].version);
        let record = name.with_id(Kind::Garbage, &id);
        let numbers: Vec<_> = source.parts().map(|(number, _)| number).collect();
        for numbers in numbers.chunks(PARTS_AT_ONCE * BATCHES_AT_ONCE) {
            let mut batches = Vec::new();
            for numbers in numbers.chunks(PARTS_AT_ONCE) {
                let mut batch = Batch::new().check(&record, if_unclaimed);
                for &number in numbers {
                    let part = Compose::new().source(source.part_key(number));
                    batch = batch.compose(name.part(&id, number), part);
                }
                batches.push(backend.batch(batch));
            }
            // All must have ended before the hold does.
            for outcome in futures::future::join_all(batches).await {
                outcome.map_err(|error| part_failure(error, "a part of the source"))?;
            }
        }
        let batch = Batch::new().delete(record, if_unclaimed);
        let content = Content::Copy(&source.stored);
        history.add(backend, version, content, batch).await
    };
    let outcome = copy.await;
    drop(hold);
    if outcome.is_err() {
        garbage::collect_soon(backend, name, &[id]).await;
    }
    outcome
}

fn parse_range(text: &str, size: u64) -> Result<Range<u64>> {
    let Ok(dto::Range::Int {
        first,
        last: Some(last),
    }) = dto::Range::parse(text)
    else {
        return Err(refusal!(
            InvalidArgument,
            "x-amz-copy-source-range must be bytes=FIRST-LAST"
        ));
    };
    require!(
        last < size,
        InvalidRange,
        "the range ends past the source, which has {size} bytes"
    );
    Ok(first..last + 1)
}

pub(super) async fn upload_part_copy(
    call: &mut Call,
    input: dto::UploadPartCopyInput,
) -> Result<dto::UploadPartCopyOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let origin = Origin::new(call, input.copy_source).await?;
    let id = &input.upload_id;
    let number = multipart::part_number(input.part_number)?;
    let (digested, upload, copy_source_version_id) = retrying!(async {
        let upload = multipart::load_own(call, &name, id, Some(number)).await?;
        let algorithm = upload.value.checksum.map(|(algorithm, _)| algorithm);
        let unlocked = encryption::for_part(call, &upload.value.version).await?;
        let (found, opened) = origin.open(call).await?;
        let size = found.stored.size();
        let asked = input.copy_source_range.as_deref();
        let range = asked.map_or(Ok(0..size), |text| parse_range(text, size))?;
        require!(
            range.end - range.start <= BODY_BYTES_MAX,
            EntityTooLarge,
            "a part may have 5 GiB; copy a range"
        );
        let key = unlocked.as_ref().map(|unlocked| &unlocked.key);
        let chunk_key = name.part(id, number);
        let allowance = Allowance::for_part(call, &name, &chunk_key).await?;
        let stored_bytes = stored_length(range.end - range.start, key);
        allowance.check(call.backend(), stored_bytes).await?;
        let data_key = opened.key_of_whole(call.backend(), range.clone()).await?;
        let is_shared = may_share(&found.stored.value, key) && data_key.is_some() == key.is_some();
        if !is_shared {
            let mut written = rewrite(call, &opened, range, &chunk_key, algorithm, key).await?;
            let digests = written.part(unlocked.as_ref(), number);
            multipart::commit_part(call, &name, id, number, &mut written, &digests).await?;
            return Ok((digests, upload.value.version, found.version_id()));
        }
        let digested = digest(call, &opened, range.clone(), algorithm).await?;
        let keys = unlocked.zip(data_key);
        let digests = PartDigests {
            etag: digested.etag,
            checksums: digested.checksums,
            encryption: keys.map(|(upload, data_key)| upload.wrap_part(&data_key, number)),
        };
        let compose = opened.sources(range).fold(Compose::new(), Compose::source);
        let compose = holding(compose, &digests);
        let again = multipart::load_own(call, &name, id, Some(number)).await?;
        let batch = again.part_batch()?.compose(chunk_key, compose);
        call.backend().batch(batch).await?;
        Ok((digests, upload.value.version, found.version_id()))
    })?;
    encryption::describe(call, &upload)?;
    let result = dto::CopyPartResult {
        e_tag: Some(dto::ETag::Strong(digested.etag)),
        last_modified: Some(record::timestamp(call.now().shown)),
        ..Default::default()
    };
    let checksum = digested.checksums.into_iter().next();
    Ok(dto::UploadPartCopyOutput {
        copy_part_result: Some(with_checksum!(checksum, result)),
        copy_source_version_id,
        ..Default::default()
    })
}
