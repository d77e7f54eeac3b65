//! Judging a request by its bucket's policy, with as few lookups as can be.
//!
//! A request is judged before its body is read. That takes a lookup of the bucket, which the most
//! frequent calls make anyway. If their key's role is enough, only a Deny could stop them, and they
//! are judged when they read the bucket. Each later read of the bucket judges a request again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::action::Action;
use super::claim::Claim;
use super::sharing::{Policies, Sharing};
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::{self, Bucket};
use crate::s3::model::names::ObjectName;

/// Each of these asks its [`Permission`] before it changes anything or tells of any object.
const JUDGED_BY_THEIR_CALLS: [&str; 9] = [
    "GetObject",
    "HeadObject",
    "PutObject",
    "DeleteObject",
    "DeleteObjects",
    "HeadBucket",
    "ListObjects",
    "ListObjectsV2",
    "ListObjectVersions",
];

/// That a request has been let in, and in which role.
pub(in crate::s3) struct Permission {
    policies: Arc<Policies>,
    pub claim: Claim,
    last: Mutex<Judgement>,
}

struct Judgement {
    role: KeyRole,
    /// `None` until the bucket has been read.
    sharing: Option<Sharing>,
}

impl Permission {
    pub async fn new(policies: Arc<Policies>, claim: Claim) -> Result<Self> {
        let is_left_to_call = JUDGED_BY_THEIR_CALLS.contains(&claim.operation.name);
        let judgement = match claim.judge(&Sharing::default()) {
            Err(refusal) if !claim.can_be_granted() => return Err(refusal),
            Ok(role) if !claim.has_bucket() => Judgement {
                role,
                sharing: Some(Sharing::default()),
            },
            Ok(role) if is_left_to_call => Judgement {
                role,
                sharing: None,
            },
            _ => {
                let sharing = Box::pin(policies.sharing(&claim.bucket, &claim.caller)).await?;
                Judgement {
                    role: claim.judge(&sharing)?,
                    sharing: Some(sharing),
                }
            }
        };
        Ok(Self {
            policies,
            claim,
            last: Mutex::new(judgement),
        })
    }

    /// The key's own role, or the one that a policy gives it for this request.
    pub fn role(&self) -> KeyRole {
        self.last.lock().role
    }

    /// Judges the request by a bucket that its call has read, unless that is another bucket.
    pub async fn renew(&self, bucket: &Bucket) -> Result<()> {
        if bucket::name_of(bucket) != self.claim.bucket {
            return Ok(());
        }
        self.judge(self.policies.sharing_of(bucket).await?)
    }

    /// What the request was last judged by. If it has yet to be judged, this does that.
    pub async fn confirm(&self) -> Result<Sharing> {
        if let Some(sharing) = &self.last.lock().sharing {
            return Ok(sharing.clone());
        }
        let Claim { bucket, caller, .. } = &self.claim;
        let sharing = Box::pin(self.policies.sharing(bucket, caller)).await?;
        self.judge(sharing.clone())?;
        Ok(sharing)
    }

    fn judge(&self, sharing: Sharing) -> Result<()> {
        let role = self.claim.judge(&sharing)?;
        let sharing = Some(sharing);
        *self.last.lock() = Judgement { role, sharing };
        Ok(())
    }

    /// Judges an action on one object of the request's own bucket. Without a policy, it needs `role`.
    pub async fn judge_object(
        &self,
        action: Action,
        role: KeyRole,
        name: &ObjectName,
    ) -> Result<KeyRole> {
        let sharing = self.confirm().await?;
        self.claim.judge_object(&sharing, action, role, name)
    }
}
