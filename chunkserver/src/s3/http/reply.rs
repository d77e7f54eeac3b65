//! Mends the replies in which `s3s` departs from S3.

use std::fmt::Write;

use http::header::{CONTENT_RANGE, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use s3s::Body;
use s3s::xml::{Deserializer, Serializer};

use crate::s3::calls::MoreElements;
use crate::s3::error::Refusal;

pub(super) fn render(refusal: Refusal) -> Response<Body> {
    let response = refusal.0.to_http_response();
    response.expect("a vector takes any XML")
}

/// Returns the message of the reply, if that is an error.
pub(super) fn mend(
    response: &mut Response<Body>,
    operation: &str,
    request_id: &str,
) -> Option<String> {
    let status = response.status();
    if status == StatusCode::NOT_MODIFIED {
        *response.body_mut() = Body::empty();
    } else if status == StatusCode::OK && response.headers().contains_key(CONTENT_RANGE) {
        // A range of a HEAD gets the status of the whole.
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    let is_xml = !status.is_success() || !["GetObject", "GetBucketPolicy"].contains(&operation);
    let bytes = response.body().bytes();
    let bytes = bytes.filter(|bytes| is_xml && !bytes.is_empty())?;
    let mut xml = String::from_utf8_lossy(&bytes).into_owned();
    if let Some(MoreElements(elements)) = response.extensions_mut().remove() {
        append(&mut xml, &elements);
    }
    if operation == "GetObjectAttributes" {
        // This is the one reply whose ETag has no quotes.
        xml = xml
            .replace("<ETag>\"", "<ETag>")
            .replace("\"</ETag>", "</ETag>");
    }
    let message =
        (!status.is_success()).then(|| complete_error(&mut xml, response.headers(), request_id));
    let content_type = HeaderValue::from_static("application/xml");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    *response.body_mut() = escape_controls(xml).into();
    message
}

/// Replaces the message of a failure, which may name drives, nodes or the hosts of the catalog.
pub(super) fn hide_cause(response: &mut Response<Body>) {
    let status = response.status();
    if !status.is_server_error() || status == StatusCode::NOT_IMPLEMENTED {
        return;
    }
    let bytes = response.body().bytes().unwrap_or_default();
    let xml = String::from_utf8_lossy(&bytes);
    if let Some((start, rest)) = xml.split_once("<Message>")
        && let Some((_, end)) = rest.split_once("</Message>")
    {
        let message = "the request has failed; only a signed request is told the cause";
        *response.body_mut() = format!("{start}<Message>{message}</Message>{end}").into();
    }
}

/// Puts elements at the end of the document's root.
fn append(xml: &mut String, elements: &[u8]) {
    let end = xml.rfind("</").unwrap_or(xml.len());
    xml.insert_str(end, &String::from_utf8_lossy(elements));
}

pub(super) fn text_of(xml: &str, name: &str) -> Option<String> {
    let element = &xml.as_bytes()[xml.find(&format!("<{name}>"))?..];
    let text = Deserializer::new(element).named_element(name, Deserializer::content);
    text.ok()
}

/// Adds the elements that clients look for in an error, and returns its message.
fn complete_error(xml: &mut String, headers: &HeaderMap, request_id: &str) -> String {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let message = text_of(xml, "Message");
    let usual = usual_message(&text_of(xml, "Code").unwrap_or_default());
    let size = header("content-range").and_then(|range| range.strip_prefix("bytes */"));
    let mut elements = Vec::new();
    let mut writer = Serializer::new(&mut elements);
    for (name, text) in [
        ("Message", message.is_none().then_some(usual)),
        ("ActualObjectSize", size),
        ("Region", header("x-amz-bucket-region")),
        ("RequestId", Some(request_id)),
    ] {
        if let Some(text) = text {
            writer.content(name, text).expect("a vector takes any XML");
        }
    }
    append(xml, &elements);
    message.unwrap_or_else(|| usual.into())
}

/// For the errors that `s3s` raises with only a code.
fn usual_message(code: &str) -> &'static str {
    match code {
        "IncompleteBody" => "the body does not have the length that the request declares",
        "InvalidBucketName" => {
            "a bucket's name has 3 to 63 small letters, digits, dots and hyphens, and starts and \
            ends with a letter or a digit"
        }
        "InvalidURI" => "the URL cannot be read; it must be UTF-8, in percent-encoding",
        "KeyTooLongError" => "a key may have 1024 bytes",
        "MalformedXML" => {
            "the XML is not what this call takes: an element is missing, repeated, misplaced or has a wrong value"
        }
        "MissingContentLength" => "the request needs a Content-Length",
        "MissingRequestBodyError" => "this call needs a body of XML",
        "SignatureDoesNotMatch" => {
            "the signature does not match the request; check the secret key, and that no proxy \
            changes the URL or the headers"
        }
        _ => "the request has failed, for the reason that its code names",
    }
}

/// A parser reads a raw carriage return as a line feed, and so turns one key into another.
fn escape_controls(xml: String) -> String {
    let is_control = |byte: u8| byte < b' ' && byte != b'\t' && byte != b'\n';
    if !xml.bytes().any(is_control) {
        return xml;
    }
    let mut escaped = String::with_capacity(xml.len());
    for character in xml.chars() {
        match u8::try_from(character) {
            Ok(byte) if is_control(byte) => {
                write!(escaped, "&#{byte};").expect("a string takes any text")
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
