//! What is known about one request as it passes through `s3s`, and its line in the log.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::audit::AuditLog;
use crate::runtime::memory::{Budget, Permit};
use crate::s3::access::Caller;
use crate::s3::client::Connect;
use crate::s3::encryption::KeySource;
use crate::s3::error::Refusal;
use crate::s3::keys::{FileKeys, Key};

/// The status in the logs and metrics of a request whose client has left before the reply.
pub(super) const CLIENT_LEFT: u16 = 499;

/// What the front shares with the rest of its server.
pub(crate) struct Resources {
    pub region: String,
    pub domain: Option<String>,
    pub idle_timeout: Duration,
    /// Memory for parts of a body that can only be checked whole.
    pub bodies: Budget,
    /// Memory for decoded XML.
    pub documents: Budget,
    pub listings: Budget,
    pub keys: FileKeys,
    pub master_keys: KeySource,
    /// How remotes are reached.
    pub connect: Connect,
    pub audit_log: Option<AuditLog>,
    /// How many bytes a connection may hold now.
    pub window_bytes: Arc<dyn Fn() -> usize + Send + Sync>,
    /// Counts a request that has ended, by its operation, status and duration.
    pub count: Box<Count>,
}

impl Resources {
    /// The bucket that a host name such as `BUCKET.domain` names.
    pub(super) fn bucket_in_host(&self, host: &str) -> Option<String> {
        let domain = self.domain.as_ref()?;
        let name = host.split(':').next()?.to_ascii_lowercase();
        Some(name.strip_suffix(domain)?.strip_suffix('.')?.into())
    }
}

type Count = dyn Fn(&str, StatusCode, Duration) + Send + Sync;

/// A client's connection.
#[derive(Clone)]
pub(crate) struct Link {
    pub peer: SocketAddr,
    pub has_tls: bool,
    /// Cancelling this closes the connection.
    pub close: CancellationToken,
}

impl Link {
    /// Who sends a request with this key, or with none, on this connection.
    pub(super) fn caller(&self, key: Option<Arc<Key>>) -> Caller {
        Caller {
            key,
            address: self.peer.ip(),
            has_tls: self.has_tls,
        }
    }
}

/// How a call treats the body of its request, and how large its reply may be.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::s3) enum Shape {
    /// It may read XML, and its reply is small.
    #[default]
    Plain,
    /// It reads an object's bytes.
    Upload,
    /// Like `Plain`, but a checksum in its headers is of the object, and not of the XML.
    Completion,
    /// Like `Plain`, but its body is JSON.
    Json,
    /// Its reply may be large.
    Listing,
}

/// How many unknown things a request carried without being refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ignored {
    pub headers: u64,
    pub parameters: u64,
}

#[derive(Default)]
pub(super) struct Facts {
    /// Empty until any signature has been checked.
    pub operation: &'static str,
    pub shape: Shape,
    pub access_key: String,
    pub key_name: Option<String>,
    /// The access key that a form names, before its signature is checked.
    pub access_key_of_form: Option<String>,
    pub bucket: String,
    pub key: String,
    pub has_unread_body: bool,
    pub received_bytes: u64,
    pub ignored: Ignored,
    /// The body of a CreateBucket, whose tags `s3s` does not decode.
    pub kept_xml: Arc<OnceLock<Bytes>>,
    /// Why the body could not be read. `s3s` would call any such failure an internal error.
    pub failure: Option<Refusal>,
    /// Held until the reply has been sent.
    pub permit: Option<Permit>,
}

impl Facts {
    /// Whether the request has come as far as its operation without a right signature.
    pub fn is_unsigned(&self) -> bool {
        !self.operation.is_empty() && self.access_key.is_empty()
    }

    pub fn operation_name(&self) -> &'static str {
        match self.operation {
            "" => "Unknown",
            name => name,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Exchange(pub Arc<Mutex<Facts>>);

/// Counts and logs a request when dropped, also if its client has gone.
pub(super) struct LogEntry<'a> {
    pub resources: &'a Resources,
    pub exchange: Exchange,
    pub id: String,
    pub peer: SocketAddr,
    pub method: Method,
    pub started: Instant,
    pub status: Option<StatusCode>,
    pub version_id: Option<String>,
    pub error: Option<String>,
}

impl Drop for LogEntry<'_> {
    fn drop(&mut self) {
        let facts = self.exchange.0.lock();
        let client_left = StatusCode::from_u16(CLIENT_LEFT).expect("it has three digits");
        let status = self.status.unwrap_or(client_left);
        let operation = facts.operation_name();
        (self.resources.count)(operation, status, self.started.elapsed());
        macro_rules! log {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    operation,
                    access_key = facts.access_key,
                    bucket = facts.bucket,
                    key = facts.key,
                    version_id = self.version_id,
                    status = status.as_u16(),
                    error = self.error,
                    peer = %self.peer,
                    request_id = self.id,
                    $message
                )
            };
        }
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            log!(warn, "an S3 request failed");
        } else if self.method.is_safe() || facts.access_key.is_empty() {
            log!(debug, "an S3 request");
        } else {
            log!(info, "an S3 request");
        }
    }
}
