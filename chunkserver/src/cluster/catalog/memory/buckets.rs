//! The sums of S3's buckets.

use async_trait::async_trait;

use super::server::Connection;
use crate::Result;
use crate::cluster::catalog::{BucketUpdate, Buckets};
use crate::meta::{BucketReport, BucketSizes, BucketTotals};

/// The tables `bucket_totals` and `bucket_recount`.
#[derive(Clone, Default)]
pub struct StoredSums {
    pub totals: BucketTotals,
    recount: BucketTotals,
}

impl StoredSums {
    pub fn apply(&mut self, update: &BucketUpdate) {
        self.totals.extend(update.added.changes());
        let Some(step) = &update.recount else {
            return;
        };
        if step.is_first {
            self.recount = BucketTotals::default();
        }
        self.recount.extend(step.added.changes());
        if step.is_last {
            self.totals = std::mem::take(&mut self.recount);
        }
    }
}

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
