//! The headers of a PutObject that the fields of a form stand for.

use http::{HeaderMap, HeaderName, HeaderValue};
use s3s::dto::Tagging;
use s3s::xml::{Deserialize, Deserializer};

use super::parts::Fields;
use super::policy::SIGNATURE_FIELDS;
use crate::s3::calls::CONTENT_HEADERS;
use crate::s3::error::Result;
use crate::s3::http::rule;

/// What may follow `x-amz-` in a field's name. Other headers could make the request another call,
/// or change how its body is read.
const AMZ_FIELD_STARTS: [&str; 8] = [
    "acl",
    "checksum-",
    "grant-",
    "meta-",
    "object-lock-",
    "server-side-encryption",
    "storage-class",
    "tagging",
];

/// Fields that stand for no header are left out. So are empty ones, which a page sends for inputs
/// that nobody has filled in.
pub(super) fn headers_of(fields: &Fields) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (field, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        let (name, value) = match field.as_str() {
            "acl" => ("x-amz-acl", value.clone()),
            "tagging" => ("x-amz-tagging", tagging_header(value)?),
            name if is_header(name)? => (name, value.clone()),
            _ => continue,
        };
        let unfit = || refusal!(InvalidArgument, "the field {field:?} cannot be a header");
        let name = HeaderName::try_from(name).map_err(|_| unfit())?;
        let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| unfit())?;
        headers.append(name, value);
    }
    Ok(headers)
}

fn is_header(field: &str) -> Result<bool> {
    let Some(rest) = field.strip_prefix("x-amz-") else {
        return Ok(CONTENT_HEADERS.contains(&field) || field == "content-md5");
    };
    let is_header = AMZ_FIELD_STARTS.iter().any(|start| rest.starts_with(start));
    require!(
        is_header || SIGNATURE_FIELDS.contains(&field),
        NotImplemented,
        "the field {field:?} is not supported"
    );
    Ok(is_header)
}

fn tagging_header(xml: &str) -> Result<String> {
    rule::check_elements(xml.as_bytes())?;
    let tagging = Tagging::deserialize(&mut Deserializer::new(xml.as_bytes()))
        .map_err(|error| refusal!(MalformedXML, "the field \"tagging\": {error}"))?;
    let tags = tagging.tag_set.into_iter();
    let pairs = tags.map(|tag| (tag.key.unwrap_or_default(), tag.value.unwrap_or_default()));
    let mut header = form_urlencoded::Serializer::new(String::new());
    Ok(header.extend_pairs(pairs).finish())
}
