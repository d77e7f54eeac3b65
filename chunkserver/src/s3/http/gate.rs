//! What is refused before `s3s` sees a request: a weak signature, and what it would take for a form.

use std::borrow::Cow;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use crate::s3::error::{Refusal, Result};

pub(super) const SCHEME: &str = "AWS4-HMAC-SHA256";
/// The JavaScript SDK presigns a put before it knows the body, with the CRC32 of no bytes.
const EMPTY_CRC32: (&str, &str) = ("x-amz-checksum-crc32", "AAAAAA==");
const PARAMETERS_MAX: usize = 64;
const PRESIGNED_SECONDS_MAX: i64 = 7 * 24 * 3600;
/// The parameters of a presigned URL that are part of its signature.
const SIGNATURE_PARAMETERS: [&str; 7] = [
    "algorithm",
    "credential",
    "date",
    "expires",
    "signedheaders",
    "signature",
    "content-sha256",
];

pub(super) fn query(uri: &Uri) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
}

pub(super) fn has_type_of_form(headers: &HeaderMap) -> bool {
    headers.get_all(CONTENT_TYPE).iter().any(|value| {
        let content_type = value.as_bytes().trim_ascii().to_ascii_lowercase();
        content_type.starts_with(b"multipart/form-data")
    })
}

pub(super) fn old_signature() -> Refusal {
    refusal!(
        InvalidRequest,
        // s3cmd looks for these very words, which are those of S3.
        "The authorization mechanism you have provided is not supported. Please use {SCHEME}."
    )
}

/// Also turns the `x-amz-` parameters of the URL into the headers that they stand for.
pub(super) fn screen(head: &mut Parts) -> Result<()> {
    require!(
        query(&head.uri).nth(PARAMETERS_MAX).is_none(),
        InvalidArgument,
        "a URL may have {PARAMETERS_MAX} parameters"
    );
    let signed = signed_headers(head)?;
    let is_signed = |name: &str| {
        signed
            .iter()
            .any(|list| list.split(';').any(|signed| signed == name))
    };
    let names = head.headers.keys().map(HeaderName::as_str);
    // The hash of the payload is signed whether it is listed or not.
    let needs_signature =
        names.filter(|name| name.starts_with("x-amz-") && *name != "x-amz-content-sha256");
    for name in needs_signature.chain(["host"]) {
        require!(
            signed.is_none() || is_signed(name),
            AccessDenied,
            "the header {name} is not signed"
        );
    }
    require!(
        !(has_type_of_form(&head.headers) && head.method == Method::POST),
        NotImplemented,
        "only a form may be posted as multipart/form-data, and it has its signature in its fields"
    );
    for (name, value) in query(&head.uri) {
        let name = name.to_ascii_lowercase();
        if let Some(rest) = name.strip_prefix("x-amz-")
            && !SIGNATURE_PARAMETERS.contains(&rest)
            && !is_signed(&name)
            && (&*name, &*value) != EMPTY_CRC32
        {
            let unfit = || refusal!(InvalidArgument, "the parameter {name:?} cannot be a header");
            let header = HeaderName::try_from(&name).map_err(|_| unfit())?;
            let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| unfit())?;
            head.headers.append(header, value);
        }
    }
    Ok(())
}

/// The names that a signature of version 4 lists, if there is one. Any other signature is refused.
fn signed_headers(head: &Parts) -> Result<Option<String>> {
    let parameter = |wanted: &str| Some(query(&head.uri).find(|(name, _)| name == wanted)?.1);
    let authorization = head.headers.get(AUTHORIZATION);
    let authorization = authorization.map(|value| value.to_str().unwrap_or_default());
    let is_old = parameter("Signature").is_some()
        || authorization.is_some_and(|text| text.split(' ').next() != Some(SCHEME));
    if is_old {
        return Err(old_signature());
    }
    match (authorization, parameter("X-Amz-Signature")) {
        (Some(text), None) => {
            let listed = text.split_once("SignedHeaders=").unwrap_or_default().1;
            require!(
                !listed.contains("SignedHeaders="),
                InvalidArgument,
                "a signature has one list of headers"
            );
            Ok(listed.split(',').next().map(|names| names.trim().into()))
        }
        (None, Some(_)) => {
            let seconds = parameter("X-Amz-Expires").and_then(|seconds| seconds.parse().ok());
            require!(
                seconds.is_some_and(|seconds| (1..=PRESIGNED_SECONDS_MAX).contains(&seconds)),
                AccessDenied,
                "X-Amz-Expires must be from 1 second to 7 days"
            );
            Ok(Some(
                parameter("X-Amz-SignedHeaders").unwrap_or_default().into(),
            ))
        }
        (Some(_), Some(_)) => Err(refusal!(
            InvalidArgument,
            "a request may have one signature"
        )),
        (None, None) => Ok(None),
    }
}
