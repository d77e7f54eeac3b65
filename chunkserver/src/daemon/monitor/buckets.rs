//! S3's buckets and quotas, in the metrics and on the status page.

use std::cmp::Reverse;

use maud::{Markup, html};
use prometheus::Registry;

use super::page::size;
use super::pool_metrics::{Family, Row};
use crate::daemon::Context;
use crate::{BucketUsage, Quota, S3Usage};

/// Any key that writes can create buckets, so only so many of the largest are shown.
const IN_METRICS_MAX: usize = 10_000;
const ON_PAGE_MAX: usize = 200;
const TIME_MAX: std::time::Duration = std::time::Duration::from_secs(3);

#[rustfmt::skip]
const BUCKET: [Row<BucketUsage>; 5] = [
    ("s3_bucket_objects", "Keys whose newest version is no delete marker.", |b| b.objects as f64),
    ("s3_bucket_versions", "Current and old versions, without delete markers.", |b| b.versions as f64),
    ("s3_bucket_uploads", "Unfinished multipart uploads.", |b| b.uploads as f64),
    ("s3_bucket_bytes", "The stored bytes of all versions and of the uploads' parts.", |b| b.bytes as f64),
    ("s3_bucket_locked_bytes", "The sizes of the versions under a legal hold or a retention.", |b| b.locked_bytes as f64),
];

#[rustfmt::skip]
const QUOTA: [Row<Quota>; 2] = [
    ("s3_quota_bytes", "The limit for all buckets that match the pattern.", |q| q.quota_bytes as f64),
    ("s3_quota_used_bytes", "What those buckets count against it.", |q| q.used_bytes as f64),
];

/// `None` if the usage cannot be read soon. That must not hide the health, which says why.
#[cfg(feature = "s3")]
pub(super) async fn read(context: &Context) -> Option<S3Usage> {
    use crate::grpc::server::Backend;

    let backend = context.storage.private();
    let usage = tokio::time::timeout(TIME_MAX, crate::s3::usage(&*backend));
    usage.await.ok()?.ok()
}

#[cfg(not(feature = "s3"))]
pub(super) async fn read(_: &Context) -> Option<S3Usage> {
    None
}

/// Reads the backlogs of replication, and returns what adds them to the metrics.
#[cfg(feature = "s3")]
pub(super) async fn backlogs(context: &Context) -> impl Fn(&Registry) + use<> {
    use crate::grpc::server::Backend;

    let backend = context.storage.private();
    let report = tokio::time::timeout(TIME_MAX, crate::s3::replication_report(&*backend)).await;
    let buckets = report.ok().and_then(Result::ok).unwrap_or_default();
    move |registry| super::replication::collect(registry, &buckets)
}

#[cfg(not(feature = "s3"))]
pub(super) async fn backlogs(_: &Context) -> impl Fn(&Registry) + use<> {
    |_| {}
}

fn largest(usage: &S3Usage, count: usize) -> Vec<&BucketUsage> {
    let mut buckets = Vec::from_iter(&usage.buckets);
    buckets.sort_by_key(|bucket| Reverse(bucket.bytes));
    buckets.truncate(count);
    buckets
}

pub(super) fn collect(registry: &Registry, usage: Option<&S3Usage>) {
    let help = "1 if the usage of the buckets could be read, and has all that they hold.";
    let is_exact = usage.is_some_and(|usage| usage.is_exact);
    Family::new(registry, "s3_usage_exact", help, &[]).add(&[], is_exact.into());
    let Some(usage) = usage else {
        return;
    };
    let buckets = largest(usage, IN_METRICS_MAX);
    for (name, help, value) in BUCKET {
        let family = Family::new(registry, name, help, &["bucket"]);
        for bucket in &buckets {
            family.add(&[&bucket.name], value(bucket));
        }
    }
    for (name, help, value) in QUOTA {
        let family = Family::new(registry, name, help, &["pattern"]);
        for quota in &usage.quotas {
            family.add(&[&quota.pattern], value(quota));
        }
    }
}

pub(super) fn render(usage: Option<&S3Usage>) -> Markup {
    let Some(usage) = usage else {
        return html! {};
    };
    html! {
        @if !usage.buckets.is_empty() {
            h2 { "Buckets" }
            @if !usage.is_exact {
                p { "These figures are not exact, because the cluster is still counting." }
            }
            @if usage.buckets.len() > ON_PAGE_MAX {
                p.dim { "The largest " (ON_PAGE_MAX) " of " (usage.buckets.len()) }
            }
            table {
                tr {
                    th.text { "Bucket" }
                    @for name in ["Objects", "Versions", "Uploads", "Size", "Locked", "Quota"] { th { (name) } }
                }
                @for bucket in largest(usage, ON_PAGE_MAX) {
                    tr {
                        td.name { (bucket.name) }
                        @for count in [bucket.objects, bucket.versions, bucket.uploads] { td { (count) } }
                        td { (size(bucket.bytes)) }
                        td { (size(bucket.locked_bytes)) }
                        td { (bucket.quota_bytes.map_or("none".into(), size)) }
                    }
                }
            }
        }
        @if !usage.quotas.is_empty() {
            h2 { "Quotas" }
            table {
                tr { th.text { "Pattern" } th { "Buckets" } th { "Used" } th { "Quota" } }
                @for quota in &usage.quotas {
                    tr {
                        td.name { (quota.pattern) }
                        td { (quota.buckets) }
                        td { span.badge[quota.room_bytes() == 0] { (size(quota.used_bytes)) } }
                        td { (size(quota.quota_bytes)) }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_has_the_largest_buckets_and_their_names_stay_text() {
        let bucket = |bytes| BucketUsage {
            name: format!("<img src={bytes}>"),
            bytes,
            ..BucketUsage::default()
        };
        let quota = Quota {
            pattern: "[<img a]".into(),
            ..Quota::default()
        };
        let usage = S3Usage {
            buckets: (0..=ON_PAGE_MAX as u64).map(bucket).collect(),
            quotas: vec![quota],
            is_exact: true,
        };
        let page = render(Some(&usage)).into_string();
        assert_eq!(page.matches("&lt;img").count(), ON_PAGE_MAX + 1);
        assert!(!page.contains("<img") && !page.contains("src=0&gt;"));
    }
}
