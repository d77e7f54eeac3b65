//! The headers and tags that `metadata=true` adds to a listing, in the form that MinIO gave it.
//!
//! `mc find` and `mc mirror` ask for them, and take an entry without them to have none.

use s3s::xml::{SerResult, Serializer};

use super::describe::METADATA;
use crate::s3::model::version::Version;

pub(super) fn write(writer: &mut Serializer<&mut Vec<u8>>, version: &Version) -> SerResult {
    writer.element("UserMetadata", |writer| {
        let mut headers = version.headers.iter().filter(|(name, _)| is_xml_name(name));
        headers.try_for_each(|(name, value)| writer.content(&as_mc_spells(name), value))
    })?;
    let mut tags = form_urlencoded::Serializer::new(String::new());
    writer.content("UserTags", &tags.extend_pairs(&version.tags).finish())
}

/// A header's name may hold characters that an element's may not. Such a header is left out.
fn is_xml_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    name.bytes().all(is_allowed)
}

/// In the name of user metadata, each word starts with a capital.
fn as_mc_spells(name: &str) -> String {
    if !name.starts_with(METADATA) {
        return name.into();
    }
    let words = name.split_inclusive('-');
    words
        .map(|word| word[..1].to_ascii_uppercase() + &word[1..])
        .collect()
}
