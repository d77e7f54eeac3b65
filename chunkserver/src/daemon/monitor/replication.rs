//! The backlogs of replication, in the metrics.

use prometheus::Registry;

use super::pool_metrics::{Family, Row};
use crate::s3::BucketReplication;

#[rustfmt::skip]
const BUCKET: [Row<BucketReplication>; 4] = [
    ("s3_replication_backlog", "Versions that wait to be replicated.", |b| b.backlog as f64),
    ("s3_replication_backlog_age_seconds", "How long the oldest of them has waited.", |b| b.backlog_age_seconds as f64),
    ("s3_replication_scanning", "1 while some versions from before the rules are not in the backlog yet.", |b| b.is_scanning.into()),
    ("s3_replication_failing", "1 if the remote cannot be used, or has refused some versions.", |b| b.error.is_some().into()),
];

pub(super) fn collect(registry: &Registry, buckets: &[BucketReplication]) {
    for (name, help, value) in BUCKET {
        let family = Family::new(registry, name, help, &["bucket", "remote"]);
        for bucket in buckets {
            family.add(&[&bucket.bucket, &bucket.remote], value(bucket));
        }
    }
}
