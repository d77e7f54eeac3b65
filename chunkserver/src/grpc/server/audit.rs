//! A call's line in the audit log.

use std::net::SocketAddr;
use std::time::Duration;

use chunkserver_proto::v1 as pb;
use prost::Message;
use serde::Serialize;
use serde_json::Value;
use tonic::Code;

use super::method::Method;
use super::role::Role;
use crate::audit::{AuditLog, Origin};

/// A call that has ended.
pub(super) struct EndedCall<'a> {
    pub method: &'a Method,
    pub peer: SocketAddr,
    /// Its first message, if it got that far.
    pub request: Option<&'a [u8]>,
    pub code: Code,
    /// Empty if it has succeeded.
    pub message: &'a str,
    pub duration: Duration,
}

#[derive(Serialize)]
struct Line<'a> {
    protocol: &'static str,
    peer: SocketAddr,
    operation: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<Value>,
    status: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    message: &'a str,
    duration_ms: u128,
}

impl EndedCall<'_> {
    /// Logs a call that needs the admin role, and any call that was refused for want of a role.
    pub fn add_to(&self, log: &AuditLog) {
        let is_refused = matches!(self.code, Code::Unauthenticated | Code::PermissionDenied);
        if self.method.role != Role::Admin && !is_refused {
            return;
        }
        let line = Line {
            protocol: "grpc",
            peer: self.peer,
            operation: self.method.name,
            request: self.arguments(),
            status: format!("{:?}", self.code),
            message: self.message,
            duration_ms: self.duration.as_millis(),
        };
        // A request is read only once its caller has been let in.
        let origin = (self.request).map_or(Origin::Stranger, |_| Origin::Authenticated);
        log.add(&line, origin);
    }

    /// Only the requests that are listed here are logged, so a new one cannot leak a secret.
    fn arguments(&self) -> Option<Value> {
        let bytes = self.request?;
        match self.method.name {
            "AcceptClock" => json::<pb::AcceptClockRequest>(bytes),
            "AddDrive" => json::<pb::AddDriveRequest>(bytes),
            // A URL that is refused may hold a secret.
            "AddRemote" if self.code != Code::InvalidArgument => new_remote(bytes),
            "CancelDrain" | "DrainDrive" | "FailDrive" => json::<pb::DriveRequest>(bytes),
            "ChangeDrive" => json::<pb::ChangeDriveRequest>(bytes),
            "CreateKey" => new_key(bytes),
            "LabelDrive" => json::<pb::LabelDriveRequest>(bytes),
            "RemoveRemote" => json::<pb::RemoveRemoteRequest>(bytes),
            "ReplaceDrive" => json::<pb::ReplaceDriveRequest>(bytes),
            // An access key that the server does not know may be a secret key, typed by mistake.
            "RevokeKey" if !matches!(self.code, Code::NotFound | Code::InvalidArgument) => {
                json::<pb::RevokeKeyRequest>(bytes)
            }
            "SetCode" => json::<pb::SetCodeRequest>(bytes),
            "SetQuota" => json::<pb::SetQuotaRequest>(bytes),
            _ => None,
        }
    }
}

fn json<T: Message + Default + Serialize>(bytes: &[u8]) -> Option<Value> {
    serde_json::to_value(T::decode(bytes).ok()?).ok()
}

/// Gives the role by its name, where the message has a number.
fn new_key(bytes: &[u8]) -> Option<Value> {
    let request = pb::CreateKeyRequest::decode(bytes).ok()?;
    let mut value = serde_json::to_value(&request).ok()?;
    if let Some(terms) = &request.terms {
        value["terms"]["role"] = format!("{:?}", terms.role()).to_lowercase().into();
    }
    Some(value)
}

/// Leaves the key out.
fn new_remote(bytes: &[u8]) -> Option<Value> {
    let pb::AddRemoteRequest {
        name,
        url,
        may_replace,
        ..
    } = Message::decode(bytes).ok()?;
    Some(serde_json::json!({ "name": name, "url": url, "may_replace": may_replace }))
}
