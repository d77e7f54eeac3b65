//! GetObject, HeadObject and GetObjectAttributes.

use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use s3s::dto::{self, TimestampFormat};

use super::call::Located;
use super::conditions::Conditions;
use super::describe::{CONTENT_HEADERS, storage_class};
use super::list::page_limit;
use super::lock::hold_name;
use super::veeam::{self, Generated};
use super::{Call, encryption, expiration, range};
use crate::private::Purpose;
use crate::runtime::sizes::FRAME_BYTES;
use crate::s3::access::Action;
use crate::s3::checksum::{Checksum, with_checksum};
use crate::s3::error::{Refusal, Result};
use crate::s3::model::names::ObjectName;
use crate::s3::model::parts::Part;
use crate::s3::model::reading::{Opened, Reading};
use crate::s3::model::record::{date_text, timestamp};
use crate::s3::model::replication;

/// What a get and a head both ask.
struct Read {
    name: ObjectName,
    version_id: Option<String>,
    conditions: Conditions,
    range: Option<dto::Range>,
    part_number: Option<i32>,
}

/// The headers of an object that a 304 repeats.
const NOT_MODIFIED_HEADERS: [&str; 3] = ["cache-control", "expires", "x-amz-version-id"];

macro_rules! read_of {
    ($call:ident, $input:ident) => {
        Read {
            name: ObjectName::new($input.bucket, $input.key)?,
            version_id: $input.version_id,
            conditions: Conditions::of_read($call),
            range: range::parse(&$call.joined_header("range")),
            part_number: $input.part_number,
        }
    };
}

pub(super) async fn head_object(
    call: &mut Call,
    input: dto::HeadObjectInput,
) -> Result<dto::HeadObjectOutput> {
    let read = read_of!(call, input);
    if read.generated(call).await?.is_some() {
        return Ok(Default::default());
    }
    retrying!(read.begin(call, false).await).map(|_| Default::default())
}

pub(super) async fn get_object(
    call: &mut Call,
    input: dto::GetObjectInput,
) -> Result<dto::GetObjectOutput> {
    let read = read_of!(call, input);
    if let Some(bytes) = read.generated(call).await? {
        return Ok(dto::GetObjectOutput {
            body: Some(s3s::Body::from(bytes).into()),
            ..Default::default()
        });
    }
    let Some(reading) = retrying!(read.begin(call, true).await)? else {
        return Ok(Default::default());
    };
    let window_bytes = call.context.window_bytes.clone();
    let name = read.name;
    let pieces = stream::try_unfold(reading, move |mut reading| {
        let window = window_bytes();
        async move {
            // A slice keeps its whole buffer from the store, so one reader of many gets copies.
            let own = |piece: Bytes| match window < FRAME_BYTES {
                true => Bytes::copy_from_slice(&piece),
                false => piece,
            };
            let piece = reading.next(window.min(FRAME_BYTES)).await?;
            Ok::<_, Refusal>(piece.map(|piece| (own(piece), reading)))
        }
    });
    // Once the reply has begun, a failure can only break the connection.
    let mut pieces = pieces.boxed();
    let first = pieces.try_next().await?;
    let rest = pieces.inspect_err(move |error| {
        tracing::warn!(
            bucket = name.bucket,
            key = name.key,
            error = error.to_string(),
            "an S3 download broke off"
        )
    });
    let frames = stream::iter(first.map(Ok)).chain(rest).map_ok(Frame::data);
    Ok(dto::GetObjectOutput {
        body: Some(s3s::Body::http_body_unsync(StreamBody::new(frames)).into()),
        ..Default::default()
    })
}

/// The bytes that a range asks for, of an object that has `size`.
fn check_range(range: dto::Range, size: u64) -> Result<Range<u64>> {
    let range = range.check(size).ok().filter(|range| !range.is_empty());
    range.ok_or_else(|| {
        refusal!(
            InvalidRange,
            "the range lies outside the object, which has {size} bytes"
        )
        .with_header("content-range", &format!("bytes */{size}"))
    })
}

/// Sets the headers that say which bytes a reply has, and returns those. `None` is all of them.
fn announce_range(call: &mut Call, range: Option<Range<u64>>, size: u64) -> Result<Range<u64>> {
    if let Some(Range { start, end }) = range.clone().filter(|range| !range.is_empty()) {
        call.reply_with("content-range", format!("bytes {start}-{}/{size}", end - 1))?;
    }
    let range = range.unwrap_or(0..size);
    call.reply_with("content-length", range.end - range.start)?;
    Ok(range)
}

impl Read {
    /// If the object is one of Veeam's: sets the headers of the reply, and returns its body.
    async fn generated(&self, call: &mut Call) -> Result<Option<Bytes>> {
        if self.version_id.is_some() {
            return Ok(None);
        }
        let Some(Generated { version, bytes }) = veeam::generate(call, &self.name).await? else {
            return Ok(None);
        };
        let etag = format!("\"{}\"", version.etag);
        if !self.conditions.is_wanted(&version)? {
            return Err(refusal!(NotModified, "Not Modified").with_header("etag", &etag));
        }
        let size = bytes.len() as u64;
        let range = self.range.map(|range| check_range(range, size));
        let range = announce_range(call, range.transpose()?, size)?;
        let modified = date_text(&version.last_modified(), TimestampFormat::HttpDate);
        call.reply_with("content-type", "application/xml")?;
        call.reply_with("etag", etag)?;
        call.reply_with("last-modified", modified)?;
        Ok(Some(bytes.slice(range.start as usize..range.end as usize)))
    }

    /// Sets the headers of the reply, and starts to read if it `has_body`.
    async fn begin(&self, call: &mut Call, has_body: bool) -> Result<Option<Reading>> {
        require!(
            self.range.is_none() || self.part_number.is_none(),
            InvalidRequest,
            "a request may have a range or a part number, and not both"
        );
        let purpose = if has_body {
            Purpose::Download
        } else {
            Purpose::Describe
        };
        let id = self.version_id.as_deref();
        let found = call.find_for(&self.name, id, purpose).await?;
        let version = &found.stored.value;
        let size = found.stored.size();
        let etag = format!("\"{}\"", version.etag);
        let modified = date_text(&version.last_modified(), TimestampFormat::HttpDate);
        call.reply.clear();
        self.describe(call, &found).await?;
        if !self.conditions.is_wanted(version)? {
            let mut refusal = refusal!(NotModified, "Not Modified")
                .with_header("etag", &etag)
                .with_header("last-modified", &modified);
            for name in NOT_MODIFIED_HEADERS {
                if let Some(value) = call.reply.get(name) {
                    refusal = refusal.with_header(name, &String::from_utf8_lossy(value.as_bytes()));
                }
            }
            return Err(refusal);
        }
        let opened = match has_body || self.part_number.is_some() {
            true => Some(Opened::new(call.backend(), &self.name, found.stored.clone()).await?),
            false => None,
        };
        let if_range = call.header("if-range");
        let is_same = if_range.is_none_or(|known| known == etag || known == modified);
        let part = self.part_number.zip(opened.as_ref());
        let (range, checksum) = match (self.range.filter(|_| is_same), part) {
            // The end of an empty object is all of it.
            (Some(dto::Range::Suffix { length: 1.. }), _) if size == 0 => (None, None),
            (Some(range), _) => (Some(check_range(range, size)?), None),
            (_, Some((number, opened))) => select_part(call, opened, number).await?,
            _ => (None, version.checksum.clone()),
        };
        encryption::check_read(call, version)?;
        encryption::describe(call, version)?;
        let range = announce_range(call, range, size)?;
        call.reply_with("etag", etag)?;
        call.reply_with("last-modified", modified)?;
        if let Some(checksum) =
            checksum.filter(|_| call.header("x-amz-checksum-mode") == Some("ENABLED"))
        {
            call.reply_with(checksum.0.header(), &checksum.1)?;
            let of_object = version.checksum.as_ref().unwrap_or(&checksum);
            call.reply_with("x-amz-checksum-type", of_object.type_name())?;
        }
        if found.stored.chunk.key == self.name.current()
            && let Some(text) =
                expiration::header(call, &found.history.bucket, &self.name.key, version, size).await
        {
            call.reply_with("x-amz-expiration", text)?;
        }
        let Some(mut opened) = opened.filter(|_| has_body) else {
            return Ok(None);
        };
        opened.unlocked = encryption::to_read(call, version).await?;
        let reading = opened.read(call.context.backend.clone(), range).await?;
        Ok(Some(reading))
    }

    /// Sets the headers that say what is known about a version, as far as the caller may know it.
    async fn describe(&self, call: &mut Call, found: &Located) -> Result<()> {
        let version = &found.stored.value;
        let permission = call.permission.clone();
        let sharing = permission.confirm().await?;
        let id = self.version_id.as_deref();
        let may = |action| permission.claim.may_read(&sharing, action, &self.name, id);
        call.reply_with("accept-ranges", "bytes")?;
        call.reply_with("content-type", "binary/octet-stream")?;
        (version.headers.iter()).try_for_each(|(name, value)| call.reply_with(name, value))?;
        if let Some(id) = found.version_id() {
            call.reply_with("x-amz-version-id", id)?;
        }
        if !version.tags.is_empty() && may(Action::GetObjectTagging) {
            call.reply_with("x-amz-tagging-count", version.tags.len())?;
        }
        if let Some(retention) = version
            .retention
            .filter(|_| may(Action::GetObjectRetention))
        {
            let until = date_text(&timestamp(retention.until), TimestampFormat::DateTime);
            call.reply_with("x-amz-object-lock-mode", retention.mode.name())?;
            call.reply_with("x-amz-object-lock-retain-until-date", until)?;
        }
        if let Some(is_on) = version
            .legal_hold
            .filter(|_| may(Action::GetObjectLegalHold))
        {
            call.reply_with("x-amz-object-lock-legal-hold", hold_name(is_on))?;
        }
        let settings = &found.history.bucket.value;
        if let Some(status) =
            replication::status(call.backend(), settings, &self.name, version).await?
        {
            call.reply_with("x-amz-replication-status", status.name())?;
        }
        for name in CONTENT_HEADERS {
            if let Some(value) = call.parameter(&format!("response-{name}")) {
                call.reply_with(name, value)?;
            }
        }
        Ok(())
    }
}

/// The range and the checksum of a part. An object that was put whole is its own first part.
async fn select_part(
    call: &mut Call,
    opened: &Opened,
    wanted: i32,
) -> Result<(Option<Range<u64>>, Option<Checksum>)> {
    let version = &opened.stored.value;
    if version.parts.is_none() && wanted == 1 {
        return Ok((None, version.checksum.clone()));
    }
    call.reply_with("x-amz-mp-parts-count", opened.parts().count())?;
    // Parts count from 1 here, even if their uploads left numbers out.
    let absent = || refusal!(InvalidPart, "the object has no part {wanted}");
    let index = usize::try_from(i64::from(wanted) - 1).map_err(|_| absent())?;
    let (number, size) = opened.parts().nth(index).ok_or_else(absent)?;
    let start: u64 = opened.parts().take(index).map(|(_, size)| size).sum();
    let checksum = part_checksum(call, opened, number).await?;
    Ok((Some(start..start + size), checksum))
}

async fn part_checksum(call: &Call, opened: &Opened, number: u32) -> Result<Option<Checksum>> {
    let Some(Checksum(algorithm, _)) = opened.stored.value.checksum else {
        return Ok(None);
    };
    let part = Part::read(call.backend(), &opened.part_key(number)).await?;
    Ok(part.and_then(|part| part.value.checksum(algorithm).cloned()))
}

pub(super) async fn get_object_attributes(
    call: &mut Call,
    input: dto::GetObjectAttributesInput,
) -> Result<dto::GetObjectAttributesOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let lists = input.object_attributes.iter();
    let names = lists.flat_map(|list| list.as_str().split(','));
    let asked: Vec<_> = names.map(str::trim).collect();
    let (found, opened) = retrying!(async {
        let found = call.find(&name, input.version_id.as_deref()).await?;
        let opened = Opened::new(call.backend(), &name, found.stored.clone()).await?;
        Ok((found, opened))
    })?;
    let stored = &found.stored;
    encryption::check_read(call, &stored.value)?;
    let mut object_parts = None;
    if asked.contains(&"ObjectParts") && stored.value.parts.is_some() {
        let after = input.part_number_marker.unwrap_or(0);
        let limit = page_limit(input.max_parts)?;
        object_parts = Some(describe_parts(call, &opened, after, limit).await?);
    }
    let mut checksum = None;
    if asked.contains(&"Checksum") && stored.value.checksum.is_some() {
        let typed = dto::Checksum {
            checksum_type: stored.value.checksum_type(),
            ..Default::default()
        };
        checksum = Some(with_checksum!(stored.value.checksum.clone(), typed));
    }
    Ok(dto::GetObjectAttributesOutput {
        checksum,
        e_tag: asked.contains(&"ETag").then(|| stored.value.e_tag()),
        object_size: asked.contains(&"ObjectSize").then(|| stored.size() as i64),
        storage_class: storage_class(&stored.value).filter(|_| asked.contains(&"StorageClass")),
        last_modified: Some(stored.value.last_modified()),
        version_id: found.version_id(),
        object_parts,
        ..Default::default()
    })
}

async fn describe_parts(
    call: &Call,
    opened: &Opened,
    after: i32,
    limit: i32,
) -> Result<dto::GetObjectAttributesParts> {
    let mut parts = Vec::new();
    let total = opened.parts().count() as i32;
    let later = opened.parts().zip(1..).skip(after.max(0) as usize);
    for ((number, size), place) in later.take(limit as usize) {
        let part = dto::ObjectPart {
            part_number: Some(place),
            size: Some(size as i64),
            ..Default::default()
        };
        let checksum = part_checksum(call, opened, number).await?;
        parts.push(with_checksum!(checksum, part));
    }
    let last = parts.last().and_then(|part| part.part_number);
    Ok(dto::GetObjectAttributesParts {
        is_truncated: Some(last.is_some_and(|last| last < total)),
        max_parts: Some(limit),
        next_part_number_marker: last,
        part_number_marker: Some(after),
        parts: Some(parts),
        total_parts_count: Some(total),
    })
}
