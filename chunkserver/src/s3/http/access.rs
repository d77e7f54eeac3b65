//! Every operation that is served, with the role that it needs and the parameters that it takes.

use std::sync::Arc;

use async_trait::async_trait;
use http::header::HOST;
use http::request::Parts;
use s3s::S3Result;
use s3s::auth::{S3Auth, SecretKey};
use s3s::host::{S3Host, VirtualHost};
use s3s::path::{S3Path, parse_virtual_hosted_style};

use super::exchange::Resources;
use super::exchange::Shape::{self, Completion, Json, Listing, Plain, Upload};
use crate::s3::calls::Context;
use crate::s3::keys::KeyRole::{self, Admin, Append, Read, Write};

const READ_PARAMETERS: &str = "versionId partNumber response-cache-control response-content-disposition \
    response-content-encoding response-content-language response-content-type response-expires";

/// A name, the role that it needs, its shape and its parameters.
type Operation = (&'static str, KeyRole, Shape, &'static str);

/// The calls check the rest: what `append` may replace, and who may set a lock.
/// Each operation also needs an [`Action`](crate::s3::access::Action), for policies.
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
    (
        "GetBucketOwnershipControls",
        Read,
        Plain,
        "ownershipControls",
    ),
    (
        "PutBucketOwnershipControls",
        Write,
        Plain,
        "ownershipControls",
    ),
    ("GetBucketPolicy", Read, Plain, "policy"),
    ("PutBucketPolicy", Admin, Json, "policy"),
    ("DeleteBucketPolicy", Admin, Plain, "policy"),
    ("GetBucketPolicyStatus", Read, Plain, "policyStatus"),
    ("GetPublicAccessBlock", Read, Plain, "publicAccessBlock"),
    ("PutPublicAccessBlock", Admin, Plain, "publicAccessBlock"),
    ("DeletePublicAccessBlock", Admin, Plain, "publicAccessBlock"),
    ("GetBucketCors", Read, Plain, "cors"),
    ("PutBucketCors", Admin, Plain, "cors"),
    ("DeleteBucketCors", Admin, Plain, "cors"),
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
    ("GetBucketEncryption", Read, Plain, "encryption"),
    ("PutBucketEncryption", Admin, Plain, "encryption"),
    ("DeleteBucketEncryption", Admin, Plain, "encryption"),
    ("GetBucketReplication", Read, Plain, "replication"),
    ("PutBucketReplication", Admin, Plain, "replication"),
    ("DeleteBucketReplication", Admin, Plain, "replication"),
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
        "versions delimiter encoding-type import key-marker max-keys metadata prefix version-id-marker",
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
    ("GetBucketWebsite", "website"),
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
pub(super) struct Access(pub Arc<Resources>, pub Arc<Context>);

#[async_trait]
impl S3Auth for Access {
    async fn get_secret_key(&self, access_key: &str) -> S3Result<SecretKey> {
        Ok(self.1.keyring.get(access_key).await?.secret_key.clone())
    }
}

impl S3Host for Access {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> S3Result<VirtualHost<'a>> {
        Ok(match self.0.bucket_in_host(host) {
            Some(bucket) => VirtualHost::new(host).with_bucket(bucket),
            None => VirtualHost::new(host),
        })
    }
}

impl Access {
    /// The bucket and the key that `s3s` would find in a request.
    pub fn path_of(&self, head: &Parts) -> Option<S3Path> {
        let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
        let host = self.parse_host_header(host.unwrap_or_default()).ok()?;
        let path = urlencoding::decode(head.uri.path()).ok()?;
        parse_virtual_hosted_style(host.bucket(), &path).ok()
    }
}
