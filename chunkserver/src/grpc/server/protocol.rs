//! What the gRPC specification asks of a request's content type, time-out and compression.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use tonic::Status;

use crate::Result;
use crate::grpc::messages::invalid;

pub(super) fn check_content_type(headers: &HeaderMap) -> Result<()> {
    let value = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], HeaderValue::as_bytes);
    let base = value.split(|byte| b"+;".contains(byte)).next();
    if base.is_some_and(|base| base.trim_ascii().eq_ignore_ascii_case(b"application/grpc")) {
        return Ok(());
    }
    Err(invalid(
        "this port serves only gRPC, whose content type is application/grpc",
    ))
}

/// How long the client will wait, if it says.
pub(super) fn timeout(headers: &HeaderMap) -> Result<Option<Duration>> {
    let parse = |value: &HeaderValue| {
        let (unit, digits) = value.as_bytes().split_last()?;
        let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
        Some(match unit {
            b'H' => Duration::from_secs(count.saturating_mul(3600)),
            b'M' => Duration::from_secs(count.saturating_mul(60)),
            b'S' => Duration::from_secs(count),
            b'm' => Duration::from_millis(count),
            b'u' => Duration::from_micros(count),
            b'n' => Duration::from_nanos(count),
            _ => return None,
        })
    };
    let malformed = || invalid("grpc-timeout must be a number, followed by H, M, S, m, u or n");
    let timeout = headers.get("grpc-timeout").map(parse);
    timeout.map(|valid| valid.ok_or_else(malformed)).transpose()
}

/// Remembers that a call had a message with its compression flag set. The specification gives that
/// statuses which no [`ErrorKind`](crate::ErrorKind) has. Clones share what they have seen.
#[derive(Clone)]
pub(super) struct Compression {
    is_declared: bool,
    flag: Arc<OnceLock<u8>>,
}

impl Compression {
    /// A call may declare an encoding and still be served, if it compresses no message.
    pub fn of(headers: &HeaderMap) -> Self {
        let encoding = headers.get("grpc-encoding");
        Self {
            is_declared: encoding.is_some_and(|name| name != "identity"),
            flag: Arc::default(),
        }
    }

    /// Fails, and so ends the call, unless a message is uncompressed.
    pub fn check(&self, flag: u8) -> Result<()> {
        if flag == 0 {
            return Ok(());
        }
        let _ = self.flag.set(flag);
        Err(invalid("the message is compressed"))
    }

    /// The status of a call that [`check`](Self::check) has ended.
    pub fn refusal(&self) -> Option<Status> {
        Some(match self.flag.get()? {
            1 if self.is_declared => Status::unimplemented(
                "the message is compressed, and this server accepts only the identity encoding; \
                 turn compression off",
            ),
            1 => Status::internal(
                "a message has its Compressed-Flag set, but grpc-encoding names no compression",
            ),
            flag => Status::internal(format!("a message's Compressed-Flag is {flag}, not 0 or 1")),
        })
    }
}
