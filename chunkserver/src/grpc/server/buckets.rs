//! The service for the usage and the quotas of S3's buckets.

use std::sync::Arc;

use chunkserver_proto::v1 as pb;
use tonic::{Request, Response};

use super::backend::Backend;
use crate::grpc::messages::error::to_status;
use crate::{S3Usage, s3};

/// So many with the longest names and patterns fit the reply to a listing.
const PAGE_BUCKETS: usize = 2000;

pub(super) struct BucketService(pub Arc<dyn Backend>);

impl BucketService {
    async fn usage(&self) -> tonic::Result<S3Usage> {
        s3::usage(&*self.0.private()).await.map_err(to_status)
    }
}

fn page(usage: S3Usage, start_after: &str) -> pb::ListBucketsResponse {
    let mut later = (usage.buckets.into_iter()).filter(|bucket| *bucket.name > *start_after);
    let buckets = Vec::from_iter(later.by_ref().take(PAGE_BUCKETS).map(pb::BucketUsage::from));
    let last = later.next().and(buckets.last());
    pb::ListBucketsResponse {
        next: last.map(|last| last.name.clone()).unwrap_or_default(),
        buckets,
        is_exact: usage.is_exact,
    }
}

#[tonic::async_trait]
impl pb::buckets_server::Buckets for BucketService {
    async fn list_buckets(
        &self,
        request: Request<pb::ListBucketsRequest>,
    ) -> tonic::Result<Response<pb::ListBucketsResponse>> {
        let usage = self.usage().await?;
        Ok(Response::new(page(usage, &request.get_ref().start_after)))
    }

    async fn list_quotas(
        &self,
        _: Request<pb::ListQuotasRequest>,
    ) -> tonic::Result<Response<pb::ListQuotasResponse>> {
        let quotas = self.usage().await?.quotas;
        let quotas = quotas.into_iter().map(Into::into).collect();
        Ok(Response::new(pb::ListQuotasResponse { quotas }))
    }

    async fn set_quota(
        &self,
        request: Request<pb::SetQuotaRequest>,
    ) -> tonic::Result<Response<pb::SetQuotaResponse>> {
        let request = request.into_inner();
        let backend = self.0.private();
        let old = s3::set_quota(&*backend, &request.pattern, request.quota_bytes).await;
        let old_quota_bytes = old.map_err(to_status)?;
        Ok(Response::new(pb::SetQuotaResponse { old_quota_bytes }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BucketUsage;

    #[test]
    fn pages_give_each_bucket_once_and_the_last_has_no_next() {
        let bucket = |number| BucketUsage {
            name: format!("b{number:05}"),
            ..BucketUsage::default()
        };
        let usage = S3Usage {
            buckets: (0..2 * PAGE_BUCKETS).map(bucket).collect(),
            ..S3Usage::default()
        };
        let first = page(usage.clone(), "");
        let second = page(usage.clone(), &first.next);
        assert_eq!(second.next, "");
        let listed = first.buckets.into_iter().chain(second.buckets);
        assert!(listed.map(BucketUsage::from).eq(usage.buckets));
    }
}
