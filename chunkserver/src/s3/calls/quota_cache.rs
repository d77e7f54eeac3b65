//! The quotas, for as long as their head has not changed.

use std::sync::Arc;

use crate::Version;
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::quota::{Quota, Quotas};

#[derive(Default)]
pub(in crate::s3) struct QuotaCache(tokio::sync::Mutex<Arc<Quotas>>);

impl QuotaCache {
    /// Those of a bucket. `head` is the version of their head that the request has just seen.
    pub(super) async fn of_bucket(
        &self,
        backend: &Backend,
        head: Option<Version>,
        bucket: &str,
    ) -> Result<Vec<Quota>> {
        if head.is_none() {
            return Ok(Vec::new());
        }
        let mut cached = self.0.lock().await;
        if cached.version() != head {
            *cached = Arc::new(Quotas::read(backend).await?);
        }
        let quotas = cached.clone();
        drop(cached);
        let own = quotas
            .all
            .iter()
            .filter(|quota| quota.pattern.matches(bucket));
        Ok(own.cloned().collect())
    }
}
