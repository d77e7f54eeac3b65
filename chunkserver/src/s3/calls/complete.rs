//! CompleteMultipartUpload. The parts stay where they are, and the object is a list of them.

use s3s::dto::{self, CompletedPart};

use super::conditions::Conditions;
use super::put::new_version_id;
use super::{Call, encryption, expiration, import, lock, multipart};
use crate::s3::checksum::{Algorithm, Checksum, etag_of_parts, type_name, with_checksum};
use crate::s3::error::Result;
use crate::s3::model::bucket::Bucket;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::history::Content;
use crate::s3::model::names::{self, ObjectName};
use crate::s3::model::parts::{Part, PartDigests, PartList};
use crate::s3::model::upload::Upload;
use crate::s3::model::version::{Parts, Version};
use crate::{Batch, Condition};

/// One batch deletes this many of the parts that the object leaves out.
const UNUSED_AT_ONCE: usize = 64;

struct Completion {
    name: ObjectName,
    id: String,
    conditions: Conditions,
    /// In ascending order of their numbers.
    wanted: Vec<CompletedPart>,
    size: Option<i64>,
    checksum_type: Option<dto::ChecksumType>,
}

/// The parts of an upload, sorted by whether the object takes them.
#[derive(Default)]
struct Chosen {
    list: PartList,
    used: Vec<(PartDigests, u64)>,
    unused: Vec<u32>,
}

pub(super) async fn complete_multipart_upload(
    call: &mut Call,
    input: dto::CompleteMultipartUploadInput,
) -> Result<dto::CompleteMultipartUploadOutput> {
    let listed = input.multipart_upload.unwrap_or_default();
    let wanted = listed.parts.unwrap_or_default();
    require!(
        !wanted.is_empty(),
        MalformedXML,
        "the request lists no part"
    );
    require!(
        wanted.is_sorted_by(|a, b| a.part_number < b.part_number),
        InvalidPartOrder,
        "the parts must be listed in ascending order, each once"
    );
    let completion = Completion {
        name: ObjectName::new(input.bucket, input.key)?,
        id: input.upload_id,
        conditions: Conditions::of_write(call),
        wanted,
        size: input.mpu_object_size,
        checksum_type: input.checksum_type,
    };
    let (version, bucket) = retrying!(completion.attempt(call).await)?;
    encryption::describe(call, &version)?;
    let size = version.parts.as_ref().map_or(0, |parts| parts.size);
    let expiration = expiration::header(call, &bucket, &completion.name.key, &version, size).await;
    let ObjectName { bucket, key } = completion.name;
    call.notes.new_version(&version);
    let output = dto::CompleteMultipartUploadOutput {
        location: Some(format!("/{bucket}/{}", urlencoding::encode(&key))),
        expiration,
        bucket: Some(bucket),
        key: Some(key),
        e_tag: Some(version.e_tag()),
        version_id: new_version_id(&version),
        checksum_type: version.checksum_type(),
        ..Default::default()
    };
    Ok(with_checksum!(version.checksum, output))
}

fn etag_of(part: &CompletedPart) -> Option<&str> {
    part.e_tag.as_ref().map(dto::ETag::value)
}

impl Completion {
    /// Returns the new version, and its bucket.
    async fn attempt(&self, call: &Call) -> Result<(Version, Bucket)> {
        let backend = call.backend();
        let upload = multipart::load_own(call, &self.name, &self.id, None).await;
        let history = call.history(&self.name).await?;
        // A client that has missed the reply asks again.
        if let Some(current) = &history.current
            && self.has_made(&current.value)
        {
            encryption::check_step(call, &current.value, current.value.checksum.is_some())?;
            history.confirm(backend).await?;
            return Ok((current.value.clone(), history.bucket));
        }
        let mut upload = upload?;
        if upload.value.version.origin.is_some() {
            import::check_right(call, import::role_for(&upload.value.version))?;
        }
        self.conditions.check_write(call, &history)?;
        Conditions::of_headers(&upload.value.conditions).check_write(call, &history)?;
        require!(
            !(upload.value.version).is_less_locked_than(&lock::of_headers(call)?),
            InvalidRequest,
            "the upload was not begun with this lock; ask for it in CreateMultipartUpload"
        );
        upload.freeze(backend).await?;
        let chosen = self.choose(call, &upload.value.version).await?;
        let mut version = self.version(call, &upload, &chosen)?;
        let delete = |batch: Batch, &number: &u32| {
            batch.delete(self.name.part(&self.id, number), Condition::Always)
        };
        let mut unused = chosen.unused.chunks(UNUSED_AT_ONCE);
        let last = unused.next().unwrap_or_default();
        for numbers in unused {
            // Another completion may have chosen these parts, and must fail its condition.
            let deletes = numbers.iter().fold(Batch::new(), delete);
            upload.rewrite(backend, deletes).await?;
        }
        let batch = last.iter().fold(upload.delete(Batch::new())?, delete);
        let list = chosen.list.encode();
        if version.origin.is_some() {
            return Box::pin(import::complete(
                call, &self.name, &upload, version, list, batch,
            ))
            .await;
        }
        lock::keep_up_with_default(call, &history.bucket.value, &mut version);
        let key = self.name.current();
        let mut content = backend.start_put(&key, list.len() as u64).await?;
        content.write(list.into()).await?;
        let added = history.add(backend, version, Content::Upload(&mut *content), batch);
        Ok((added.await?, history.bucket))
    }

    fn has_made(&self, version: &Version) -> bool {
        let etags = self.wanted.iter().map(|part| etag_of(part).unwrap_or(""));
        let parts = version.parts.as_ref();
        parts.is_some_and(|parts| parts.id == self.id) && version.own_etag() == etag_of_parts(etags)
    }

    async fn choose(&self, call: &Call, version: &Version) -> Result<Chosen> {
        let mut chosen = Chosen::default();
        let mut wanted = self.wanted.iter().peekable();
        let mut stored = Cursor::all(call.backend(), self.name.parts(&self.id));
        while let Some(chunk) = stored.next_chunk().await? {
            let number = names::part_number(&chunk.key);
            let part = Part::of(chunk)?;
            part.check_known()?;
            let Some(listed) = wanted.next_if(|listed| listed.part_number == Some(number as i32))
            else {
                chosen.unused.push(number);
                continue;
            };
            require!(
                etag_of(listed) == Some(&part.value.etag),
                InvalidPart,
                "part {number} has another ETag"
            );
            let upload_of_part = part.value.encryption.as_ref().map(|part| &part.upload);
            require!(
                upload_of_part == version.encryption.as_ref(),
                InvalidPart,
                "part {number} is not encrypted as its upload is; send it again"
            );
            // A checksum tells of the plaintext, so it is compared only for the holder of the key.
            encryption::check_step(call, version, !part.value.checksums.is_empty())?;
            let values = [
                &listed.checksum_crc32,
                &listed.checksum_crc32c,
                &listed.checksum_crc64nvme,
                &listed.checksum_sha1,
                &listed.checksum_sha256,
            ];
            for (algorithm, value) in Algorithm::ALL.into_iter().zip(values) {
                let value = value.clone().filter(|value| !value.is_empty());
                let given = value.map(|value| Checksum(algorithm, value));
                require!(
                    given.is_none_or(|given| part.value.checksums.contains(&given)),
                    InvalidPart,
                    "part {number} was not uploaded with this {}",
                    algorithm.name()
                );
            }
            let size = version.size_in(part.chunk.length);
            chosen.list.push(number, size);
            chosen.used.push((part.value, size));
        }
        if let Some(missing) = wanted.next() {
            let number = missing.part_number.unwrap_or(0);
            return Err(refusal!(InvalidPart, "part {number} has not been uploaded"));
        }
        Ok(chosen)
    }

    fn version(&self, call: &Call, upload: &Upload, chosen: &Chosen) -> Result<Version> {
        let used = &chosen.used;
        let mut before_last = used.iter().rev().skip(1);
        require!(
            before_last.all(|&(_, size)| size >= call.context.part_bytes_min),
            EntityTooSmall,
            "every part but the last needs 5 MiB or more"
        );
        let size: u64 = used.iter().map(|&(_, size)| size).sum();
        require!(
            self.size.is_none_or(|given| given == size as i64),
            InvalidRequest,
            "the parts have {size} bytes, and not what x-amz-mp-object-size gives"
        );
        let is_encrypted = upload.value.version.encryption.is_some();
        let etag = etag_of_parts(used.iter().map(|(digests, _)| digests.etag.as_str()));
        Ok(Version {
            parts: Some(Parts {
                id: self.id.clone(),
                size,
                digest: is_encrypted.then(|| chosen.list.digest()),
            }),
            checksum: self.checksum(call, upload, used)?,
            ..upload.value.version.clone().with_etag(etag)
        })
    }

    fn checksum(
        &self,
        call: &Call,
        upload: &Upload,
        parts: &[(PartDigests, u64)],
    ) -> Result<Option<Checksum>> {
        let declared = Checksum::of_headers(&call.headers)?;
        let (algorithm, whole) = match (upload.value.checksum, &declared) {
            (Some(chosen), _) => chosen,
            (None, Some(declared)) => (
                declared.0,
                declared.0.crc().is_some() && !declared.is_composite(),
            ),
            (None, None) => return Ok(None),
        };
        let given = self.checksum_type.as_ref();
        require!(
            given.is_none_or(|given| given.as_str() == type_name(whole)),
            BadDigest,
            "the upload's checksum type is {}",
            type_name(whole)
        );
        let name = algorithm.name();
        let lacking = || refusal!(InvalidRequest, "not every part was uploaded with a {name}");
        let mut values = Vec::new();
        for (digests, size) in parts {
            let Checksum(_, value) = digests.checksum(algorithm).ok_or_else(lacking)?;
            values.push((value.as_str(), *size));
        }
        let checksum = algorithm.of_parts(&values, whole);
        // Some clients leave out the number of parts.
        let is_it = |declared: Checksum| {
            declared.0 == algorithm
                && (declared == checksum || checksum.1.split('-').next() == Some(&declared.1))
        };
        require!(
            declared.is_none_or(is_it),
            BadDigest,
            "the parts do not have the checksum that the request gives"
        );
        Ok(Some(checksum))
    }
}
