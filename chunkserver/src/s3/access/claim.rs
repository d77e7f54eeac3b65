//! What one request asks for, in the terms of a policy.

use http::{HeaderMap, Uri};
use s3s::path::S3Path;

use super::action::{Action, Scope};
use super::caller::Caller;
use super::condition::Details;
use super::decision::{Need, decide, no_access};
use super::policy::{Question, Resource};
use super::sharing::Sharing;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::KeyRole;
use crate::s3::model::names::ObjectName;

/// The headers with which a new object gets what would otherwise take another action.
const HEADER_ACTIONS: [(&str, Action); 3] = [
    ("x-amz-object-lock-legal-hold", Action::PutObjectLegalHold),
    ("x-amz-object-lock-mode", Action::PutObjectRetention),
    ("x-amz-tagging", Action::PutObjectTagging),
];
const UPLOAD_CONTINUATIONS: [&str; 3] = ["UploadPart", "UploadPartCopy", "CompleteMultipartUpload"];

#[derive(Clone, Copy)]
pub(in crate::s3) struct Operation {
    pub name: &'static str,
    pub action: Action,
    /// The least role that may send it.
    pub role: KeyRole,
}

pub(in crate::s3) struct Claim {
    pub caller: Caller,
    /// Empty for ListBuckets.
    pub bucket: String,
    pub operation: Operation,
    key: Option<String>,
    /// What the request does beside the action of its operation.
    further_actions: Vec<Action>,
    details: Details,
}

impl Caller {
    /// The refusal of an operation that is not served. Only a key of the bucket is told so.
    pub fn unsupported(&self, operation: &str, path: &S3Path) -> Refusal {
        let bucket = path.get_bucket_name();
        let is_insider = bucket.is_none_or(|bucket| self.own_role(bucket).is_some());
        match is_insider && self.key.is_some() {
            true => refusal!(NotImplemented, "{operation} is not supported"),
            false => no_access(self, bucket.unwrap_or_default()),
        }
    }
}

impl Claim {
    pub fn new(
        caller: Caller,
        mut operation: Operation,
        path: &S3Path,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Self {
        let parameter = |wanted: &str| {
            let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
            Some(pairs.find(|(name, _)| name == wanted)?.1.into_owned())
        };
        let header = |name: &str| {
            let value = headers.get(name).filter(|value| !value.is_empty())?;
            Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let version_id = parameter("versionId");
        let mut details = Details {
            acl: header("x-amz-acl"),
            encryption: header("x-amz-server-side-encryption"),
            client_algorithm: header("x-amz-server-side-encryption-customer-algorithm"),
            continues_upload: UPLOAD_CONTINUATIONS.contains(&operation.name),
            ..Details::default()
        };
        // HeadBucket ignores these parameters, so they must not get it past a condition.
        if operation.action.is_listing() && operation.name != "HeadBucket" {
            details.prefix = parameter("prefix").unwrap_or_default();
            details.delimiter = parameter("delimiter");
        }
        let further_actions = match operation.action {
            Action::PutObject if !details.continues_upload => {
                let is_sent = |name: &str| headers.get_all(name).iter().any(|v| !v.is_empty());
                let sent = HEADER_ACTIONS.into_iter().filter(|(name, _)| is_sent(name));
                sent.map(|(_, action)| action).collect()
            }
            Action::GetObjectAttributes => {
                vec![Action::GetObject.with_version(version_id.as_deref())]
            }
            _ => Vec::new(),
        };
        operation.action = operation.action.with_version(version_id.as_deref());
        Self {
            caller,
            bucket: path.get_bucket_name().unwrap_or_default().into(),
            operation,
            key: path.get_object_key().map(String::from),
            further_actions,
            details,
        }
    }

    fn need(&self, action: Action) -> Need<'_> {
        let resource = match (&self.key, action.scope()) {
            (Some(key), _) => Resource::Object(key),
            (None, Scope::Object) => Resource::SomeObject,
            (None, _) => Resource::Bucket,
        };
        Need {
            question: Question {
                caller: &self.caller,
                details: &self.details,
                action,
                resource,
            },
            bucket: &self.bucket,
            role: self.operation.role,
            what: self.operation.name,
        }
    }

    /// Whether a policy could allow the request.
    pub fn can_be_granted(&self) -> bool {
        self.need(self.operation.action).can_be_granted()
    }

    /// Whether the bucket's policy has a say.
    pub fn has_bucket(&self) -> bool {
        self.operation.action.scope() != Scope::Service
    }

    /// Judges the request by the `sharing` of its bucket. Returns the role in which it acts.
    ///
    /// A DeleteObjects passes if some key might be deleted. Each is then
    /// [judged on its own](Self::judge_object).
    pub fn judge(&self, sharing: &Sharing) -> Result<KeyRole> {
        let judge = |action| decide(&self.need(action), sharing);
        let role = match judge(self.operation.action) {
            Err(_) if self.operation.name == "DeleteObjects" => judge(Action::DeleteObjectVersion),
            outcome => outcome,
        }?;
        for &action in &self.further_actions {
            judge(action)?;
        }
        Ok(role)
    }

    /// Judges something that the request does to an object, by the `sharing` of that object's
    /// bucket. Without a policy, it needs `role`.
    pub fn judge_object(
        &self,
        sharing: &Sharing,
        action: Action,
        role: KeyRole,
        name: &ObjectName,
    ) -> Result<KeyRole> {
        let mut need = self.need(action);
        need.question.resource = Resource::Object(&name.key);
        need.bucket = &name.bucket;
        need.role = role;
        decide(&need, sharing)
    }

    /// Whether the caller would be told what `action` reads, if it asked.
    pub fn may_read(
        &self,
        sharing: &Sharing,
        action: Action,
        name: &ObjectName,
        version_id: Option<&str>,
    ) -> bool {
        let action = action.with_version(version_id);
        (self.judge_object(sharing, action, KeyRole::Read, name)).is_ok()
    }
}
