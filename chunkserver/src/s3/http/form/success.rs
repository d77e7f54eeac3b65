//! The reply to a form whose file has been stored.

use http::header::{ETAG, LOCATION};
use http::{HeaderValue, Response, StatusCode};
use s3s::Body;
use s3s::xml::Serializer;

use super::parts::Fields;
use crate::s3::model::names::ObjectName;

/// Turns the reply of a PutObject into the one that the fields ask for. `location` is the
/// object's URL.
pub(super) fn adapt(
    response: &mut Response<Body>,
    fields: &Fields,
    name: &ObjectName,
    location: &str,
) {
    let etag = response
        .headers()
        .get(ETAG)
        .and_then(|etag| etag.to_str().ok());
    let etag = etag.unwrap_or_default().to_owned();
    let redirect = redirect(fields, name, &etag);
    let status = match fields.get("success_action_status").map(String::as_str) {
        _ if redirect.is_some() => StatusCode::SEE_OTHER,
        Some("200") => StatusCode::OK,
        Some("201") => StatusCode::CREATED,
        _ => StatusCode::NO_CONTENT,
    };
    *response.status_mut() = status;
    if let Some(url) = redirect.or_else(|| HeaderValue::from_str(location).ok()) {
        response.headers_mut().insert(LOCATION, url);
    }
    if status == StatusCode::CREATED {
        let mut xml = Vec::new();
        let written = Serializer::new(&mut xml).element("PostResponse", |writer| {
            writer.content("Location", location)?;
            writer.content("Bucket", &name.bucket)?;
            writer.content("Key", &name.key)?;
            writer.content("ETag", &etag)
        });
        written.expect("a vector takes any XML");
        *response.body_mut() = xml.into();
    }
}

/// As in S3, a URL that cannot be used is ignored.
fn redirect(fields: &Fields, name: &ObjectName, etag: &str) -> Option<HeaderValue> {
    let url = (fields
        .get("success_action_redirect")
        .or(fields.get("redirect")))
    .filter(|url| url.starts_with("https://") || url.starts_with("http://"))?;
    let (url, fragment) = url.split_at(url.find('#').unwrap_or(url.len()));
    let joint = if url.contains('?') { '&' } else { '?' };
    let bucket = &name.bucket;
    let key = urlencoding::encode(&name.key);
    let etag = urlencoding::encode(etag);
    let url = format!("{url}{joint}bucket={bucket}&key={key}&etag={etag}{fragment}");
    HeaderValue::try_from(url).ok()
}
