//! The listings of objects, versions and uploads.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use s3s::dto::{self, CommonPrefix, EncodingType};
use s3s::xml::{SerializeContent, Serializer};

use super::acl::{initiator, owner};
use super::describe::storage_class;
use super::list_metadata::Metadata;
use super::{Call, MoreElements};
use crate::s3::error::Result;
use crate::s3::model::cursor::{Cursor, Entry, Scope};
use crate::s3::model::listing::Versions;
use crate::s3::model::names::{self, Kind};
use crate::s3::model::record::timestamp;
use crate::s3::model::upload::{self, Upload};
use crate::s3::model::version::Stored;

const PAGE_ENTRIES_MAX: i32 = 1000;
/// A page of long keys or metadata ends early, so that its reply fits the memory that is set aside for it.
const PAGE_KEY_BYTES_MAX: usize = 256 << 10;

pub(super) fn page_limit(asked: Option<i32>) -> Result<i32> {
    require!(
        asked.is_none_or(|limit| limit >= 0),
        InvalidArgument,
        "the size of a page cannot be negative"
    );
    Ok(asked.unwrap_or(PAGE_ENTRIES_MAX).min(PAGE_ENTRIES_MAX))
}

/// What all listings ask, and what one has found.
#[derive(Default)]
struct Listing {
    prefix: String,
    delimiter: String,
    encoding_type: Option<EncodingType>,
    /// Set if the entries are to have their headers and tags.
    metadata: Option<Metadata>,
    limit: i32,
    count: i32,
    key_bytes: usize,
    /// The XML of the objects, versions and delete markers. `s3s` would send all markers first, and a
    /// client that takes a key's first entry for its newest would then undo the wrong one.
    entries: Vec<u8>,
    prefixes: Vec<CommonPrefix>,
    is_truncated: bool,
}

/// Starts the listing that an `input` asks for. Its field `limit` gives the size of the page.
macro_rules! listing {
    ($call:ident, $input:ident, $limit:ident) => {
        Listing {
            prefix: $input.prefix.unwrap_or_default(),
            delimiter: $input.delimiter.unwrap_or_default(),
            encoding_type: $input.encoding_type,
            ..Listing::default()
        }
        .start($call, &$input.bucket, $input.$limit)
        .await?
    };
}

impl Listing {
    async fn start(mut self, call: &Call, bucket: &str, limit: Option<i32>) -> Result<Self> {
        let encoding = self.encoding_type.as_ref();
        require!(
            encoding.is_none_or(|encoding| encoding.as_str() == EncodingType::URL),
            InvalidArgument,
            "the only encoding-type is url"
        );
        names::check_delimiter(&self.delimiter)?;
        call.settings(bucket).await?;
        self.metadata = Metadata::if_asked(call).await?;
        self.limit = page_limit(limit)?;
        Ok(self)
    }

    fn scope(&self) -> Scope<'_> {
        Scope {
            prefix: &self.prefix,
            delimiter: &self.delimiter,
        }
    }

    /// Counts an entry that has been found, if the page has room for it.
    fn takes_another(&mut self, key: &str) -> bool {
        self.key_bytes += key.len();
        let has_room = self.count < self.limit && self.key_bytes <= PAGE_KEY_BYTES_MAX;
        self.count += i32::from(has_room);
        self.is_truncated = !has_room && self.limit > 0;
        has_room
    }

    fn encode(&self, text: &str) -> Option<String> {
        Some(match self.encoding_type {
            Some(_) => urlencoding::encode(text).replace("%2F", "/"),
            None => text.into(),
        })
    }

    /// In ListObjects, Java's SDK decodes the prefix and boto3 does not. So only the characters
    /// that decoding would change are encoded.
    fn lightly_encoded_prefix(&self) -> String {
        match self.encoding_type {
            Some(_) => self.prefix.replace('%', "%25").replace('+', "%2B"),
            None => self.prefix.clone(),
        }
    }

    fn add_entry(&mut self, name: &str, entry: &impl SerializeContent, stored: &Stored) {
        let start = self.entries.len();
        let written = Serializer::new(&mut self.entries).element(name, |writer| {
            entry.serialize_content(writer)?;
            match &self.metadata {
                Some(metadata) => metadata.write(writer, stored),
                None => Ok(()),
            }
        });
        written.expect("a vector takes any XML");
        if self.metadata.is_some() {
            self.key_bytes += self.entries.len() - start;
        }
    }

    fn add_prefix(&mut self, prefix: &str) {
        self.prefixes.push(CommonPrefix {
            prefix: self.encode(prefix),
        });
    }

    fn delimiter(&self) -> Option<String> {
        self.encode(&self.delimiter)
            .filter(|delimiter| !delimiter.is_empty())
    }

    /// Replies with the objects after the key `after`. Returns what the next page starts after.
    async fn objects(
        &mut self,
        call: &mut Call,
        bucket: &str,
        after: &str,
        with_owner: bool,
    ) -> Result<Option<String>> {
        let base = Kind::Current.prefix_in(bucket);
        let mut cursor = Cursor::new(call.backend(), base, self.scope(), after);
        let mut last = None;
        while let Some(Entry { name, chunk }) = cursor.next().await?
            && self.takes_another(&name)
        {
            match chunk.map(Stored::of).transpose()? {
                None => self.add_prefix(&name),
                Some(stored) => {
                    let object = dto::Object {
                        key: self.encode(&name),
                        e_tag: Some(stored.value.e_tag()),
                        size: Some(stored.size() as i64),
                        last_modified: Some(timestamp(stored.value.listed_date())),
                        owner: owner().filter(|_| with_owner),
                        storage_class: storage_class(&stored.value),
                        checksum_algorithm: algorithms(&stored),
                        checksum_type: stored.value.checksum_type(),
                        restore_status: None,
                    };
                    self.add_entry("Contents", &object, &stored);
                }
            }
            last = Some(name);
        }
        call.more_elements = Some(MoreElements(std::mem::take(&mut self.entries)));
        Ok(last.filter(|_| self.is_truncated))
    }
}

fn algorithms(stored: &Stored) -> Option<Vec<dto::ChecksumAlgorithm>> {
    let name = stored.value.checksum.as_ref()?.0.name();
    Some(vec![dto::ChecksumAlgorithm::from_static(name)])
}

pub(super) async fn list_objects(
    call: &mut Call,
    input: dto::ListObjectsInput,
) -> Result<dto::ListObjectsOutput> {
    let mut listing = listing!(call, input, max_keys);
    let marker = input.marker.unwrap_or_default();
    let last = listing.objects(call, &input.bucket, &marker, true).await?;
    Ok(dto::ListObjectsOutput {
        name: Some(input.bucket),
        marker: listing.encode(&marker),
        next_marker: last.and_then(|last| listing.encode(&last)),
        max_keys: Some(listing.limit),
        is_truncated: Some(listing.is_truncated),
        contents: None,
        delimiter: listing.delimiter(),
        prefix: Some(listing.lightly_encoded_prefix()),
        common_prefixes: Some(listing.prefixes),
        encoding_type: listing.encoding_type,
        request_charged: None,
    })
}

fn key_in_token(token: &str) -> Result<String> {
    let message = "the continuation token is not from a listing";
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok();
    let key = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    key.ok_or_else(|| refusal!(InvalidArgument, "{message}"))
}

pub(super) async fn list_objects_v2(
    call: &mut Call,
    input: dto::ListObjectsV2Input,
) -> Result<dto::ListObjectsV2Output> {
    let mut listing = listing!(call, input, max_keys);
    let after = match input.continuation_token.as_deref() {
        None | Some("") => input.start_after.clone().unwrap_or_default(),
        Some(token) => key_in_token(token)?,
    };
    let last = listing
        .objects(call, &input.bucket, &after, input.fetch_owner == Some(true))
        .await?;
    Ok(dto::ListObjectsV2Output {
        name: Some(input.bucket),
        prefix: listing.encode(&listing.prefix),
        start_after: input.start_after.and_then(|key| listing.encode(&key)),
        continuation_token: input.continuation_token,
        next_continuation_token: last.map(|last| BASE64_URL_SAFE_NO_PAD.encode(last)),
        max_keys: Some(listing.limit),
        key_count: Some(listing.count),
        is_truncated: Some(listing.is_truncated),
        contents: None,
        delimiter: listing.delimiter(),
        common_prefixes: Some(listing.prefixes),
        encoding_type: listing.encoding_type,
        request_charged: None,
    })
}

fn add_version(listing: &mut Listing, key: &str, stored: &Stored, is_latest: bool) {
    let key = listing.encode(key);
    let version_id = Some(stored.value.public_id().into());
    let last_modified = Some(timestamp(stored.value.listed_date()));
    if stored.value.is_marker {
        let marker = dto::DeleteMarkerEntry {
            is_latest: Some(is_latest),
            key,
            last_modified,
            owner: owner(),
            version_id,
        };
        listing.add_entry("DeleteMarker", &marker, stored);
    } else {
        let version = dto::ObjectVersion {
            is_latest: Some(is_latest),
            key,
            last_modified,
            owner: owner(),
            version_id,
            e_tag: Some(stored.value.e_tag()),
            size: Some(stored.size() as i64),
            storage_class: storage_class(&stored.value),
            checksum_algorithm: algorithms(stored),
            checksum_type: stored.value.checksum_type(),
            restore_status: None,
        };
        listing.add_entry("Version", &version, stored);
    }
}

pub(super) async fn list_object_versions(
    call: &mut Call,
    input: dto::ListObjectVersionsInput,
) -> Result<dto::ListObjectVersionsOutput> {
    let mut listing = listing!(call, input, max_keys);
    let after_key = input.key_marker.unwrap_or_default();
    let after_id = input.version_id_marker.filter(|id| !id.is_empty());
    require!(
        after_id.is_none() || !after_key.is_empty(),
        InvalidArgument,
        "a version-id-marker needs a key-marker"
    );
    let backend = call.backend();
    let scope = listing.scope();
    let id = after_id.as_deref();
    let mut cursor = retrying!(Versions::new(backend, &input.bucket, scope, &after_key, id).await)?;
    let mut last = None;
    while let Some(listed) = cursor.next().await?
        && listing.takes_another(&listed.key)
    {
        // The id of a null version would no longer say where to go on once it has been deleted.
        let id = listed.stored.as_ref().map(|stored| stored.value.id.clone());
        last = Some((listing.encode(&listed.key), id));
        match &listed.stored {
            None => listing.add_prefix(&listed.key),
            Some(stored) => add_version(&mut listing, &listed.key, stored, listed.is_latest),
        }
    }
    call.more_elements = Some(MoreElements(std::mem::take(&mut listing.entries)));
    let (next_key_marker, next_version_id_marker) =
        last.filter(|_| listing.is_truncated).unwrap_or_default();
    Ok(dto::ListObjectVersionsOutput {
        name: Some(input.bucket.clone()),
        prefix: listing.encode(&listing.prefix),
        key_marker: listing.encode(&after_key),
        version_id_marker: Some(after_id.unwrap_or_default()),
        next_key_marker,
        next_version_id_marker,
        max_keys: Some(listing.limit),
        is_truncated: Some(listing.is_truncated),
        versions: None,
        delete_markers: None,
        delimiter: listing.delimiter(),
        common_prefixes: Some(listing.prefixes),
        encoding_type: listing.encoding_type,
        request_charged: None,
    })
}

pub(super) async fn list_multipart_uploads(
    call: &mut Call,
    input: dto::ListMultipartUploadsInput,
) -> Result<dto::ListMultipartUploadsOutput> {
    let mut listing = listing!(call, input, max_uploads);
    let after_key = input.key_marker.unwrap_or_default();
    let after_id = input.upload_id_marker.unwrap_or_default();
    let after = if after_id.is_empty() {
        names::after_all_ids(&after_key)
    } else {
        names::with_id(&after_key, &after_id)
    };
    let base = Kind::Upload.prefix_in(&input.bucket);
    let mut cursor = Cursor::new(call.backend(), base, listing.scope(), &after);
    let mut uploads = Vec::new();
    let mut last = None;
    while let Some(Entry { name, chunk }) = cursor.next().await?
        && listing.takes_another(&name)
    {
        let (key, id) = names::split_id(&name);
        last = Some((listing.encode(key), Some(id.clone())));
        let upload = chunk.map(Upload::of).transpose()?;
        match upload.map(|upload| upload.value) {
            None => listing.add_prefix(key),
            Some(state) => uploads.push(dto::MultipartUpload {
                key: listing.encode(key),
                initiated: Some(timestamp(upload::initiated(&id))),
                upload_id: Some(id),
                initiator: initiator(&state),
                owner: owner(),
                storage_class: storage_class(&state.version),
                checksum_algorithm: state.algorithm(),
                checksum_type: state.checksum_type(),
            }),
        }
    }
    let (next_key_marker, next_upload_id_marker) = last.unwrap_or_default();
    Ok(dto::ListMultipartUploadsOutput {
        bucket: Some(input.bucket),
        prefix: listing.encode(&listing.prefix),
        key_marker: listing.encode(&after_key),
        upload_id_marker: Some(after_id),
        next_key_marker,
        next_upload_id_marker,
        max_uploads: Some(listing.limit),
        is_truncated: Some(listing.is_truncated),
        uploads: Some(uploads),
        delimiter: listing.delimiter(),
        common_prefixes: Some(listing.prefixes),
        encoding_type: listing.encoding_type,
        request_charged: None,
    })
}
