//! A request's line in the audit log. It has chosen fields only, and never the URL's query or the
//! headers as a whole, which hold signatures and keys for encryption.

use std::net::SocketAddr;
use std::ops::Not;
use std::sync::Arc;

use futures::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{HeaderMap, Method, Response};
use s3s::Body;
use s3s::dto::CopySource;
use serde::Serialize;
use tokio::time::Instant;

use super::exchange::{CLIENT_LEFT, Exchange, LogEntry};
use super::{gate, reply};
use crate::audit::{AuditLog, Origin};
use crate::s3::calls::{Context, Noted, Notes};
use crate::s3::streamed::streamed;

/// Text from a client is cut to this length, which is more than any object's key has.
const TEXT_BYTES_MAX: usize = 1100;

/// A field is left out if it is empty.
#[derive(Default, Serialize)]
struct Line {
    protocol: &'static str,
    request_id: String,
    peer: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    forwarded_for: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    access_key: Option<String>,
    authenticated: bool,
    method: String,
    operation: &'static str,
    #[serde(flatten)]
    object: Object,
    #[serde(skip_serializing_if = "Option::is_none")]
    upload_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    part_number: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    range: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefix: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<Object>,
    #[serde(skip_serializing_if = "Not::not")]
    bypass_governance: bool,
    #[serde(flatten)]
    noted: Noted,
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    bytes_received: u64,
    bytes_sent: u64,
    duration_ms: u64,
}

#[derive(Default, Serialize)]
struct Object {
    #[serde(skip_serializing_if = "String::is_empty")]
    bucket: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    version_id: Option<String>,
}

/// Adds the line when it is dropped: after the last byte of the reply, or when the client has left.
pub(super) struct AuditEntry {
    log: AuditLog,
    context: Arc<Context>,
    exchange: Exchange,
    notes: Notes,
    started: Instant,
    /// The length that a streamed reply should have.
    reply_bytes: u64,
    line: Line,
}

/// Makes text from a client fit for a log. A client that mangles a presigned URL may put its
/// signature anywhere.
pub(super) fn fit_for_log(text: &str) -> String {
    const MARK: &str = "signature=";
    let text = &text[..text.floor_char_boundary(TEXT_BYTES_MAX)];
    let mark = text.to_ascii_lowercase().find(MARK);
    text[..mark.map_or(text.len(), |start| start + MARK.len())].into()
}

fn header(headers: &HeaderMap, name: &str) -> Option<String> {
    let bytes = headers.get(name)?.as_bytes();
    Some(fit_for_log(&String::from_utf8_lossy(bytes)))
}

fn parameter(head: &Parts, name: &str) -> Option<String> {
    let (_, value) = gate::query(&head.uri).find(|pair| pair.0 == name)?;
    Some(fit_for_log(&value))
}

/// The access key that a request names, before its signature is checked.
fn claimed_access_key(head: &Parts) -> Option<String> {
    let in_header = header(&head.headers, AUTHORIZATION.as_str())
        .and_then(|text| Some(text.split_once("Credential=")?.1.to_owned()));
    let credential = in_header.or_else(|| parameter(head, "X-Amz-Credential"))?;
    credential.split('/').next().map(String::from)
}

/// An `x-amz-` header as it was sent. A presigned URL may have it as a parameter.
fn amz_header(head: &Parts, name: &str) -> Option<String> {
    if let Some(value) = head.headers.get(name) {
        return Some(String::from_utf8_lossy(value.as_bytes()).into());
    }
    let (_, value) = gate::query(&head.uri).find(|pair| pair.0.eq_ignore_ascii_case(name))?;
    Some(value.into())
}

fn copy_source(head: &Parts) -> Option<Object> {
    let text = amz_header(head, "x-amz-copy-source")?;
    let Ok(CopySource::Bucket {
        bucket,
        key,
        version_id,
    }) = CopySource::parse(&text)
    else {
        return None;
    };
    Some(Object {
        bucket: fit_for_log(&bucket),
        key: fit_for_log(&key),
        version_id: version_id.as_deref().map(fit_for_log),
    })
}

/// What the URL names. A request that is refused early is never decoded any further.
fn target(head: &Parts, entry: &LogEntry<'_>) -> Object {
    let path = urlencoding::decode_binary(head.uri.path().as_bytes());
    let path = String::from_utf8_lossy(&path);
    let path = path.strip_prefix('/').unwrap_or(&path);
    let host = header(&head.headers, HOST.as_str()).unwrap_or_default();
    let in_host = entry.resources.bucket_in_host(&host);
    let (bucket, key) = match &in_host {
        Some(bucket) => (bucket.as_str(), path),
        None => path.split_once('/').unwrap_or((path, "")),
    };
    Object {
        bucket: fit_for_log(bucket),
        key: fit_for_log(key),
        version_id: parameter(head, "versionId"),
    }
}

impl AuditEntry {
    /// `None` if the server has no audit log. Otherwise the request gets [`Notes`] for its call.
    pub fn begin(context: &Arc<Context>, entry: &LogEntry<'_>, head: &mut Parts) -> Option<Self> {
        let log = entry.resources.audit_log.clone()?;
        let notes = Notes::enabled();
        head.extensions.insert(notes.clone());
        let headers = &head.headers;
        let bypass = amz_header(head, "x-amz-bypass-governance-retention");
        let line = Line {
            protocol: "s3",
            request_id: entry.id.clone(),
            peer: Some(entry.peer),
            forwarded_for: header(headers, "x-forwarded-for"),
            user_agent: header(headers, "user-agent"),
            access_key: claimed_access_key(head),
            method: fit_for_log(head.method.as_str()),
            object: target(head, entry),
            upload_id: parameter(head, "uploadId"),
            part_number: parameter(head, "partNumber").and_then(|text| text.parse().ok()),
            range: header(headers, "range").or_else(|| header(headers, "x-amz-copy-source-range")),
            prefix: parameter(head, "prefix"),
            source: copy_source(head),
            bypass_governance: bypass.is_some_and(|value| value.eq_ignore_ascii_case("true")),
            status: CLIENT_LEFT,
            ..Line::default()
        };
        Some(Self {
            log,
            context: context.clone(),
            exchange: entry.exchange.clone(),
            notes,
            started: entry.started,
            reply_bytes: 0,
            line,
        })
    }

    /// Takes in the outcome. A reply that is streamed keeps the entry, and counts its bytes.
    pub fn end_with(mut self, response: &mut Response<Body>, message: Option<String>) {
        let line = &mut self.line;
        let headers = response.headers();
        line.status = response.status().as_u16();
        line.message = message;
        if let Some(id) = header(headers, "x-amz-version-id") {
            line.object.version_id = Some(id);
        }
        let source_id = header(headers, "x-amz-copy-source-version-id");
        if let Some((source, id)) = line.source.as_mut().zip(source_id) {
            source.version_id = Some(id);
        }
        if let Some(bytes) = response.body().bytes() {
            if line.message.is_some() {
                line.error = reply::text_of(&String::from_utf8_lossy(&bytes), "Code");
            }
            if line.method != Method::HEAD.as_str() {
                line.bytes_sent = bytes.len() as u64;
            }
            return;
        }
        let length = header(headers, CONTENT_LENGTH.as_str());
        self.reply_bytes = length.and_then(|text| text.parse().ok()).unwrap_or(0);
        let body = std::mem::take(response.body_mut());
        let counted = body.inspect_ok(move |piece| self.count_sent(piece.len()));
        *response.body_mut() = streamed(counted);
    }

    fn count_sent(&mut self, bytes: usize) {
        self.line.bytes_sent += bytes as u64;
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        let line = &mut self.line;
        let facts = self.exchange.0.lock();
        line.operation = facts.operation_name();
        line.bytes_received = facts.received_bytes;
        line.authenticated = !facts.access_key.is_empty();
        let origin = if line.authenticated {
            line.access_key = Some(facts.access_key.clone());
            line.key_name = facts.key_name.clone();
            line.object.key = facts.key.clone();
            Origin::Authenticated
        } else {
            // A form names its object and its key in its fields.
            if line.object.key.is_empty() {
                line.object.key = fit_for_log(&facts.key);
            }
            line.access_key = line.access_key.take().or(facts.access_key_of_form.clone());
            let keyring = &self.context.keyring;
            line.key_name = line
                .access_key
                .as_ref()
                .and_then(|key| keyring.name_of(key));
            // An unknown access key may be a secret key in the wrong place. A message may quote it.
            if line.key_name.is_none() && line.access_key.take().is_some() {
                line.message = None;
            }
            Origin::Stranger
        };
        drop(facts);
        if line.bytes_sent < self.reply_bytes {
            line.error = Some("IncompleteReply".into());
        }
        line.noted = self.notes.take();
        line.duration_ms = self.started.elapsed().as_millis() as u64;
        self.log.add(line, origin);
    }
}
