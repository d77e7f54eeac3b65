//! Every operation that is served, with the role that it needs and the parameters that it takes.

use std::sync::Arc;

use async_trait::async_trait;
use s3s::S3Result;
use s3s::access::{S3Access, S3AccessContext};
use s3s::auth::{S3Auth, SecretKey};
use s3s::host::{S3Host, VirtualHost};

use super::exchange::Shape::{self, Completion, Listing, Plain, Upload};
use super::exchange::{Exchange, Resources};
use super::rule::Rule;
use crate::runtime::sizes::LISTING_BYTES_MAX;
use crate::s3::calls::Received;
use crate::s3::error::Result;
use crate::s3::keys::KeyRole::{self, Admin, Append, Read, Write};

const READ_PARAMETERS: &str = "versionId partNumber response-cache-control response-content-disposition \
    response-content-encoding response-content-language response-content-type response-expires";

/// A name, the role that it needs, its shape and its parameters.
type Operation = (&'static str, KeyRole, Shape, &'static str);

/// The calls check the rest: what `append` may replace, and who may set a lock.
const OPERATIONS: &[Operation] = &[
    (
        "ListBuckets",
        Read,
        Listing,
        "bucket-region continuation-token max-buckets prefix",
    ),
    ("CreateBucket", Write, Plain, ""),
    ("DeleteBucket", Write, Plain, ""),
    ("HeadBucket", Read, Plain, ""),
    ("GetBucketLocation", Read, Plain, "location"),
    ("GetBucketAcl", Read, Plain, "acl"),
    ("PutBucketAcl", Write, Plain, "acl"),
    ("GetBucketTagging", Read, Plain, "tagging"),
    ("PutBucketTagging", Write, Plain, "tagging"),
    ("DeleteBucketTagging", Write, Plain, "tagging"),
    ("GetBucketVersioning", Read, Plain, "versioning"),
    ("PutBucketVersioning", Admin, Plain, "versioning"),
    ("GetObjectLockConfiguration", Read, Plain, "object-lock"),
    ("PutObjectLockConfiguration", Admin, Plain, "object-lock"),
    (
        "GetBucketLifecycleConfiguration",
        Read,
        Listing,
        "lifecycle",
    ),
    ("PutBucketLifecycleConfiguration", Admin, Plain, "lifecycle"),
    ("DeleteBucketLifecycle", Admin, Plain, "lifecycle"),
    (
        "ListObjects",
        Read,
        Listing,
        "delimiter encoding-type marker max-keys metadata prefix",
    ),
    (
        "ListObjectsV2",
        Read,
        Listing,
        "list-type continuation-token delimiter encoding-type fetch-owner max-keys metadata prefix start-after",
    ),
    (
        "ListObjectVersions",
        Read,
        Listing,
        "versions delimiter encoding-type key-marker max-keys metadata prefix version-id-marker",
    ),
    ("GetObject", Read, Plain, READ_PARAMETERS),
    ("HeadObject", Read, Plain, READ_PARAMETERS),
    ("GetObjectAttributes", Read, Listing, "attributes versionId"),
    ("PutObject", Append, Upload, ""),
    ("CopyObject", Append, Plain, ""),
    ("DeleteObject", Append, Plain, "versionId"),
    ("DeleteObjects", Append, Plain, "delete"),
    ("GetObjectAcl", Read, Plain, "acl versionId"),
    ("PutObjectAcl", Append, Plain, "acl versionId"),
    ("GetObjectTagging", Read, Plain, "tagging versionId"),
    ("PutObjectTagging", Write, Plain, "tagging versionId"),
    ("DeleteObjectTagging", Write, Plain, "tagging versionId"),
    ("GetObjectRetention", Read, Plain, "retention versionId"),
    ("PutObjectRetention", Append, Plain, "retention versionId"),
    ("GetObjectLegalHold", Read, Plain, "legal-hold versionId"),
    ("PutObjectLegalHold", Admin, Plain, "legal-hold versionId"),
    ("CreateMultipartUpload", Append, Plain, "uploads"),
    ("UploadPart", Append, Upload, "partNumber uploadId"),
    ("UploadPartCopy", Append, Plain, "partNumber uploadId"),
    ("CompleteMultipartUpload", Append, Completion, "uploadId"),
    ("AbortMultipartUpload", Append, Plain, "uploadId"),
    (
        "ListParts",
        Read,
        Listing,
        "uploadId max-parts part-number-marker",
    ),
    (
        "ListMultipartUploads",
        Read,
        Listing,
        "uploads delimiter encoding-type key-marker max-uploads prefix upload-id-marker",
    ),
];

/// The operations on settings that no bucket can have, and their parameters.
const ABSENT_SETTINGS: &[(&str, &str)] = &[
    ("GetBucketPolicy", "policy"),
    ("GetBucketPolicyStatus", "policyStatus"),
    ("GetBucketCors", "cors"),
    ("GetBucketWebsite", "website"),
    ("GetBucketEncryption", "encryption"),
    ("GetBucketReplication", "replication"),
    ("GetBucketOwnershipControls", "ownershipControls"),
    ("GetPublicAccessBlock", "publicAccessBlock"),
    ("GetBucketAccelerateConfiguration", "accelerate"),
    ("GetBucketLogging", "logging"),
    ("GetBucketNotificationConfiguration", "notification"),
    ("GetBucketRequestPayment", "requestPayment"),
    ("GetBucketAnalyticsConfiguration", "analytics id"),
    ("ListBucketAnalyticsConfigurations", "analytics"),
    (
        "GetBucketIntelligentTieringConfiguration",
        "intelligent-tiering id",
    ),
    (
        "ListBucketIntelligentTieringConfigurations",
        "intelligent-tiering",
    ),
    ("GetBucketInventoryConfiguration", "inventory id"),
    ("ListBucketInventoryConfigurations", "inventory"),
    ("GetBucketMetricsConfiguration", "metrics id"),
    ("ListBucketMetricsConfigurations", "metrics"),
];

pub(in crate::s3) fn operations() -> impl Iterator<Item = Operation> {
    let plain_read = |&(name, parameters)| (name, Read, Plain, parameters);
    let absent = ABSENT_SETTINGS.iter().map(plain_read);
    OPERATIONS.iter().copied().chain(absent)
}

#[derive(Clone)]
pub(super) struct Access(pub Arc<Resources>);

#[async_trait]
impl S3Auth for Access {
    async fn get_secret_key(&self, access_key: &str) -> S3Result<SecretKey> {
        Ok((self.0.keys)().get(access_key)?.secret_key.clone())
    }
}

#[async_trait]
impl S3Access for Access {
    async fn check(&self, context: &mut S3AccessContext<'_>) -> S3Result<()> {
        let exchange = context.extensions_mut().get::<Exchange>();
        let exchange = exchange.cloned().unwrap_or_default();
        if self.admit(context, &exchange)? == Listing {
            let permit = self.0.listings.take_for_stream(LISTING_BYTES_MAX).await;
            exchange.0.lock().permit = Some(permit);
        }
        Ok(())
    }
}

impl S3Host for Access {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> S3Result<VirtualHost<'a>> {
        let name = host.split(':').next().unwrap_or_default();
        let name = name.to_ascii_lowercase();
        let bucket = (self.0.domain.as_ref())
            .and_then(|domain| name.strip_suffix(domain)?.strip_suffix('.'));
        Ok(match bucket {
            Some(bucket) => VirtualHost::new(host).with_bucket(bucket.to_owned()),
            None => VirtualHost::new(host),
        })
    }
}

impl Access {
    fn admit(&self, context: &mut S3AccessContext<'_>, exchange: &Exchange) -> Result<Shape> {
        let received = context.extensions_mut().get::<Arc<Received>>().cloned();
        let received =
            received.ok_or_else(|| refusal!(AccessDenied, "the request is not signed"))?;
        let key = &received.caller;
        let path = context.s3_path();
        let mut facts = exchange.0.lock();
        facts.access_key = key.access_key.clone();
        facts.bucket = path.get_bucket_name().unwrap_or_default().into();
        facts.key = path.get_object_key().unwrap_or_default().into();
        path.get_bucket_name()
            .map_or(Ok(()), |bucket| key.check_covers(bucket))?;
        let name = context.s3_op().name();
        let found = operations().find(|operation| operation.0 == name);
        let (name, role, shape, parameters) =
            found.ok_or_else(|| refusal!(NotImplemented, "{name} is not supported"))?;
        facts.operation = name;
        facts.shape = shape;
        key.check_role(role, name)?;
        let rule = Rule {
            operation: name,
            method: context.method(),
        };
        facts.ignored.parameters = rule.check_parameters(&received.uri, parameters)?;
        facts.ignored.headers = rule.check_headers(&received.headers)?;
        Ok(shape)
    }
}
