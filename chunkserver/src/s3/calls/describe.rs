//! What the headers of a request say about its new object.

use std::collections::BTreeMap;

use super::{Call, lock, tags};
use crate::s3::error::Result;
use crate::s3::model::bucket::Settings;
use crate::s3::model::version::Version;

const METADATA_BYTES_MAX: usize = 2048;
pub(in crate::s3) const METADATA: &str = "x-amz-meta-";
pub(in crate::s3) const STORAGE_CLASS: &str = "x-amz-storage-class";
const STANDARD: &str = "STANDARD";
/// These are only labels. The classes of archives are left out, because clients that see one ask
/// for a restore before they read.
pub(in crate::s3) const STORAGE_CLASSES: [&str; 6] = [
    STANDARD,
    "GLACIER_IR",
    "INTELLIGENT_TIERING",
    "ONEZONE_IA",
    "REDUCED_REDUNDANCY",
    "STANDARD_IA",
];
/// The standard headers that are stored with an object.
pub(in crate::s3) const CONTENT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];

pub(super) fn describe(call: &Call, settings: &Settings) -> Result<Version> {
    let mut version = Version {
        headers: kept_headers(call)?,
        tags: tags::of_header(call)?,
        ..Version::default()
    };
    lock::apply_headers(call, settings, &mut version)?;
    Ok(version)
}

pub(super) fn kept_headers(call: &Call) -> Result<BTreeMap<String, String>> {
    let mut headers = BTreeMap::<String, String>::new();
    let mut metadata_bytes = 0;
    for name in call.headers.keys().map(|name| name.as_str()) {
        let own_name = name.strip_prefix(METADATA);
        if own_name.is_some() || name == STORAGE_CLASS || CONTENT_HEADERS.contains(&name) {
            let value = call.joined_header(name);
            metadata_bytes += own_name.map_or(0, |name| name.len() + value.len());
            headers.insert(name.into(), value);
        }
    }
    require!(
        metadata_bytes <= METADATA_BYTES_MAX,
        MetadataTooLarge,
        "the metadata has {metadata_bytes} bytes; the limit is {METADATA_BYTES_MAX}"
    );
    // That encoding is the request's, and not the object's.
    if let Some(encodings) = headers.remove("content-encoding") {
        let is_kept = |encoding: &&str| encoding.trim() != "aws-chunked";
        let kept = Vec::from_iter(encodings.split(',').filter(is_kept));
        headers.insert("content-encoding".into(), kept.join(",").trim().into());
    }
    headers.retain(|name, value| !value.is_empty() || name.starts_with(METADATA));
    if let Some(class) = headers.get(STORAGE_CLASS) {
        require!(
            STORAGE_CLASSES.contains(&class.as_str()),
            NotImplemented,
            "the storage class {class:?} is not supported; use one of {}",
            STORAGE_CLASSES.join(", ")
        );
    }
    headers.retain(|name, value| name != STORAGE_CLASS || value != STANDARD);
    Ok(headers)
}

/// Gives a copy the headers of its source, but for the storage class.
pub(super) fn inherit_headers(copy: &mut Version, source: &Version) {
    let class = copy.headers.remove_entry(STORAGE_CLASS);
    copy.headers = source.headers.clone();
    copy.headers.remove(STORAGE_CLASS);
    copy.headers.extend(class);
}

/// The storage class of a version, as any of the types that `s3s` has for one.
pub(super) fn storage_class<T: From<String>>(version: &Version) -> Option<T> {
    let class = version.headers.get(STORAGE_CLASS);
    Some(class.map_or(STANDARD, String::as_str).to_string().into())
}
