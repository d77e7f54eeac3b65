//! What a bucket's settings say about who may use it.

use std::sync::Arc;

use s3s::S3ErrorCode;
use tokio::sync::Semaphore;

use super::caller::Caller;
use super::policy::Policy;
use crate::private::PrivateChunks;
use crate::s3::error::Result;
use crate::s3::model::bucket::{self, Bucket};
use crate::s3::model::document::{Documents, Topic};
use crate::s3::model::public_access;

/// Anyone can send unsigned requests, so only this many of their lookups are under way at once.
const UNSIGNED_LOOKUPS_MAX: usize = 8;

/// The default is that of a bucket without a policy.
#[derive(Clone, Default)]
pub(in crate::s3) struct Sharing {
    /// The error says why the bucket's policy cannot be read.
    pub(super) policy: Option<Result<Arc<Policy>, Arc<str>>>,
    pub(super) is_public_blocked: bool,
    pub(super) has_default_retention: bool,
}

/// Where a front gets the policies of all buckets.
pub(in crate::s3) struct Policies {
    backend: Arc<dyn PrivateChunks>,
    documents: Documents<Policy>,
    unsigned_lookups: Semaphore,
}

impl Policies {
    pub fn new(backend: Arc<dyn PrivateChunks>) -> Self {
        Self {
            backend,
            documents: Documents::new(Topic::Policy, Policy::parse),
            unsigned_lookups: Semaphore::new(UNSIGNED_LOOKUPS_MAX),
        }
    }

    /// A bucket, if it exists, for a request that has yet to be let in.
    pub async fn find_bucket(&self, name: &str, is_signed: bool) -> Result<Option<Bucket>> {
        let _turn = match is_signed {
            true => None,
            false => self.unsigned_lookups.acquire().await.ok(),
        };
        match bucket::load(&*self.backend, name).await {
            Err(refusal) if *refusal.0.code() == S3ErrorCode::NoSuchBucket => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// A bucket that does not exist has no policy.
    pub async fn sharing(&self, bucket: &str, caller: &Caller) -> Result<Sharing> {
        retrying!(async {
            match self.find_bucket(bucket, caller.key.is_some()).await? {
                Some(bucket) => self.sharing_of(&bucket).await,
                None => Ok(Sharing::default()),
            }
        })
    }

    /// It is a race if the policy has changed since `bucket` was read.
    pub async fn policy_of(&self, bucket: &Bucket) -> Result<Option<Arc<Policy>>> {
        self.documents.get(&*self.backend, bucket).await
    }

    pub(super) async fn sharing_of(&self, bucket: &Bucket) -> Result<Sharing> {
        let policy = match self.policy_of(bucket).await {
            Ok(None) => return Ok(Sharing::default()),
            Ok(Some(policy)) => Ok(policy),
            Err(refusal) if *refusal.0.code() == S3ErrorCode::InternalError => {
                Err(refusal.to_string().into())
            }
            Err(refusal) => return Err(refusal),
        };
        let block = public_access::block(&*self.backend, &bucket.value);
        Ok(Sharing {
            policy: Some(policy),
            is_public_blocked: block.is_some_and(|block| block.restrict_public_buckets),
            has_default_retention: bucket.value.default_retention.is_some(),
        })
    }
}
