//! The calls on the usage and the quotas of S3's buckets.

use chunkserver_proto::v1 as pb;

use super::Client;
use crate::{Result, S3Usage};

impl Client {
    /// What each S3 bucket holds, and all quotas. The server reads no object for this.
    pub async fn s3_usage(&self) -> Result<S3Usage> {
        let reply = self
            .link
            .buckets()
            .list_quotas(pb::ListQuotasRequest {})
            .await;
        let quotas = self.message(reply)?.quotas;
        let mut usage = S3Usage {
            buckets: Vec::new(),
            quotas: quotas.into_iter().map(Into::into).collect(),
            is_exact: true,
        };
        let mut start_after = String::new();
        loop {
            let request = pb::ListBucketsRequest { start_after };
            let page = self.message(self.link.buckets().list_buckets(request).await)?;
            (usage.buckets).extend(page.buckets.into_iter().map(Into::into));
            usage.is_exact &= page.is_exact;
            if page.next.is_empty() {
                return Ok(usage);
            }
            start_after = page.next;
        }
    }

    /// Sets the quota that all S3 buckets share whose names match `pattern`, later ones too.
    /// `None` removes it. Returns the limit that the pattern had.
    pub async fn set_quota(&self, pattern: &str, bytes: Option<u64>) -> Result<Option<u64>> {
        let request = pb::SetQuotaRequest {
            pattern: pattern.into(),
            quota_bytes: bytes,
        };
        let reply = self.link.buckets().set_quota(request).await;
        Ok(self.message(reply)?.old_quota_bytes)
    }
}
