//! The sums of S3's buckets.

use async_trait::async_trait;

use super::server::Connection;
use crate::Result;
use crate::cluster::catalog::Buckets;
use crate::meta::{BucketReport, BucketSizes};

#[async_trait]
impl Buckets for Connection {
    async fn bucket_totals(&self) -> Result<BucketReport> {
        self.run(|step| BucketReport {
            totals: step.bucket_totals(),
            is_exact: step.log.state.has_counted_buckets,
        })
        .await
    }

    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes> {
        self.run(|step| step.bucket_totals().sizes(prefix)).await
    }

    async fn bucket_backlogs(&self) -> Result<BucketSizes> {
        self.run(|step| step.bucket_totals().backlogs()).await
    }
}
