//! What a request may carry.
//!
//! SDKs add headers and parameters all the time, so most unknown ones are ignored. The exceptions
//! are those whose loss would do harm:
//!
//! - a header that asks for a protection, a condition or another meaning of the request;
//! - a parameter or an XML element of a request that changes something. `s3s` skips such elements,
//!   and takes `DELETE /bucket/key?other` for DeleteObject.

use http::{HeaderMap, HeaderValue, Method, Uri};
use s3s::xml::{DeError, DeResult, Deserializer};

use super::gate;
use crate::s3::calls::{ACLS_ARE_OFF, OWNER, is_encryption_header};
use crate::s3::checksum::Algorithm;
use crate::s3::error::Result;
use crate::s3::model::import;

/// An `x-amz-` header with one of these among its words is heeded or refused.
const GUARDED_WORDS: [&str; 12] = [
    "acl",
    "checksum",
    "copy-source",
    "encryption",
    "grant",
    "hold",
    "if",
    "lock",
    "mfa",
    "rename",
    "retention",
    "write-offset",
];

/// The other `x-amz-` headers that the calls heed, or that ask for nothing. They are not counted.
const KNOWN_HEADERS: &str = "api-version content-sha256 date decoded-content-length max-parts \
    metadata-directive mp-object-size object-attributes object-ownership \
    optional-object-attributes part-number-marker request-payer storage-class tagging \
    tagging-directive te trailer transition-default-minimum-object-size user-agent";

/// Clients repeat the headers of a put or a copy in any of these.
const UPLOAD_STEPS: [&str; 4] = [
    "CreateMultipartUpload",
    "UploadPart",
    "UploadPartCopy",
    "CompleteMultipartUpload",
];

/// Each XML element that holds others, and the ones that the calls heed in it.
const ELEMENTS: &[(&str, &str)] = &[
    ("AbortIncompleteMultipartUpload", "DaysAfterInitiation"),
    ("AccessControlList", "Grant"),
    ("AccessControlPolicy", "AccessControlList Owner"),
    ("And", "ObjectSizeGreaterThan ObjectSizeLessThan Prefix Tag"),
    (
        "ApplyServerSideEncryptionByDefault",
        "KMSMasterKeyID SSEAlgorithm",
    ),
    ("CORSConfiguration", "CORSRule"),
    (
        "CORSRule",
        "AllowedHeader AllowedMethod AllowedOrigin ExposeHeader ID MaxAgeSeconds",
    ),
    ("CompleteMultipartUpload", "Part"),
    ("CreateBucketConfiguration", "LocationConstraint Tags"),
    ("DefaultRetention", "Days Mode Years"),
    ("Delete", "Object Quiet"),
    ("DeleteMarkerReplication", "Status"),
    ("Destination", "Bucket StorageClass"),
    ("ExistingObjectReplication", "Status"),
    ("Expiration", "Date Days ExpiredObjectDeleteMarker"),
    (
        "Filter",
        "And ObjectSizeGreaterThan ObjectSizeLessThan Prefix Tag",
    ),
    ("Grant", "Grantee Permission"),
    ("Grantee", "DisplayName EmailAddress ID URI"),
    ("LegalHold", "Status"),
    ("LifecycleConfiguration", "Rule"),
    (
        "NoncurrentVersionExpiration",
        "NewerNoncurrentVersions NoncurrentDays",
    ),
    ("Object", "ETag Key LastModifiedTime Size VersionId"),
    ("ObjectLockConfiguration", "ObjectLockEnabled Rule"),
    ("Owner", "DisplayName ID"),
    ("OwnershipControls", "Rule"),
    (
        "Part",
        "ChecksumCRC32 ChecksumCRC32C ChecksumCRC64NVME ChecksumSHA1 ChecksumSHA256 ETag PartNumber",
    ),
    (
        "PublicAccessBlockConfiguration",
        "BlockPublicAcls BlockPublicPolicy IgnorePublicAcls RestrictPublicBuckets",
    ),
    ("ReplicationConfiguration", "Role Rule"),
    ("Retention", "Mode RetainUntilDate"),
    // Of lifecycle, object lock, ownership, encryption or replication. `s3s` refuses a mixture.
    (
        "Rule",
        "AbortIncompleteMultipartUpload ApplyServerSideEncryptionByDefault BucketKeyEnabled \
        DefaultRetention DeleteMarkerReplication Destination ExistingObjectReplication Expiration \
        Filter ID NoncurrentVersionExpiration ObjectOwnership Prefix Priority Status",
    ),
    ("ServerSideEncryptionConfiguration", "Rule"),
    ("Tag", "Key Value"),
    ("TagSet", "Tag"),
    ("Tagging", "TagSet"),
    ("Tags", "Tag"),
    ("VersioningConfiguration", "MfaDelete Status"),
];

/// The rule, as it applies to one request.
pub(super) struct Rule<'a> {
    pub operation: &'a str,
    pub method: &'a Method,
}

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

fn is_guarded(header: &str) -> bool {
    let Some(name) = header.strip_prefix("x-amz-") else {
        return header.starts_with("if-") || header == "content-range";
    };
    let has_word = |word: &str| {
        name.match_indices(word).any(|(start, _)| {
            let before = &name[..start];
            let after = &name[start + word.len()..];
            (before.is_empty() || before.ends_with('-'))
                && (after.is_empty() || after.starts_with('-'))
        })
    };
    GUARDED_WORDS.into_iter().any(has_word)
}

/// Answers as a new bucket of S3 does, which blocks public ACLs and takes no others.
fn check_acl(header: &str, value: &HeaderValue) -> Result<()> {
    let canned = value.to_str().ok().filter(|_| header == "x-amz-acl");
    match canned {
        Some("" | "private" | "bucket-owner-full-control") => Ok(()),
        Some("public-read" | "public-read-write" | "authenticated-read") => {
            Err(refusal!(AccessDenied, "{ACLS_ARE_OFF}"))
        }
        _ => Err(refusal!(AccessControlListNotSupported, "{ACLS_ARE_OFF}")),
    }
}

impl Rule<'_> {
    /// `known` lists the parameters of the operation. Returns how many others are ignored.
    pub fn check_parameters(&self, uri: &Uri, known: &str) -> Result<u64> {
        let mut ignored = 0;
        for (name, _) in gate::query(uri) {
            // Such a parameter is part of the signature, or has been checked as a header.
            let is_header = name.to_ascii_lowercase().starts_with("x-amz-");
            if is_header || name == "x-id" || lists(known, &name) {
                continue;
            }
            require!(
                self.method.is_safe(),
                NotImplemented,
                "{} does not take the parameter {name:?}",
                self.operation
            );
            self.log_ignored("parameter", &name);
            ignored += 1;
        }
        Ok(ignored)
    }

    /// Returns how many headers are ignored.
    pub fn check_headers(&self, headers: &HeaderMap) -> Result<u64> {
        let mut ignored = 0;
        for (header, value) in headers {
            let header = header.as_str();
            if header.starts_with("x-amz-meta-") {
                continue;
            } else if header.starts_with("x-amz-") && header.ends_with("-expected-bucket-owner") {
                require!(
                    value == OWNER,
                    AccessDenied,
                    "every bucket's owner is {OWNER:?}"
                );
            } else if header == "x-amz-acl" || header.starts_with("x-amz-grant-") {
                check_acl(header, value)?;
            } else if is_guarded(header) {
                require!(
                    self.heeds(header),
                    NotImplemented,
                    "the header {header} asks for something that {} does not support",
                    self.operation
                );
            } else if let Some(name) = header.strip_prefix("x-amz-")
                && !lists(KNOWN_HEADERS, name)
            {
                self.log_ignored("header", header);
                ignored += 1;
            }
        }
        Ok(ignored)
    }

    /// Whether the operation does what a guarded header asks, or the header means nothing to it.
    fn heeds(&self, header: &str) -> bool {
        let is_read_or_step = self.method.is_safe() || UPLOAD_STEPS.contains(&self.operation);
        let reads_or_puts =
            is_read_or_step || ["PutObject", "CopyObject"].contains(&self.operation);
        let deletes = self.operation == "DeleteObject";
        match header {
            // RFC 9110 gives the first two a meaning only in a read.
            "if-modified-since"
            | "if-range"
            | "x-amz-bypass-governance-retention"
            | "x-amz-checksum-algorithm"
            | "x-amz-checksum-mode"
            | "x-amz-checksum-type"
            | "x-amz-sdk-checksum-algorithm" => true,
            "if-match" => reads_or_puts || deletes,
            "if-none-match"
            | "if-unmodified-since"
            | "x-amz-copy-source"
            | "x-amz-copy-source-if-match"
            | "x-amz-copy-source-if-modified-since"
            | "x-amz-copy-source-if-none-match"
            | "x-amz-copy-source-if-unmodified-since"
            | "x-amz-object-lock-legal-hold"
            | "x-amz-object-lock-mode"
            | "x-amz-object-lock-retain-until-date" => reads_or_puts,
            "content-range" | "x-amz-copy-source-range" => is_read_or_step,
            "x-amz-if-match-last-modified-time" | "x-amz-if-match-size" => deletes,
            "x-amz-bucket-object-lock-enabled" => self.operation == "CreateBucket",
            import::HEADER => ["PutObject", "CreateMultipartUpload"].contains(&self.operation),
            _ if is_encryption_header(header) => reads_or_puts,
            _ => Algorithm::ALL
                .iter()
                .any(|algorithm| header == algorithm.header()),
        }
    }

    fn log_ignored(&self, kind: &str, name: &str) {
        tracing::debug!(
            operation = self.operation,
            kind,
            name,
            "an S3 request carries something that is ignored"
        );
    }
}

/// Refuses a document with an element that no call heeds.
pub(super) fn check_elements(xml: &[u8]) -> Result<()> {
    let mut unknown = None;
    let walked = Deserializer::new(xml).element(|reader, root| walk(reader, root, &mut unknown));
    match unknown {
        Some(place) => Err(refusal!(
            NotImplemented,
            "the XML element {place} is not supported"
        )),
        None => walked.map_err(|error| refusal!(MalformedXML, "the XML cannot be read: {error}")),
    }
}

/// Reads the content of the element `parent`, and stops at the first element that is `unknown`.
/// No element may hold itself, even indirectly, which bounds the depth.
fn walk(reader: &mut Deserializer<'_>, parent: &[u8], unknown: &mut Option<String>) -> DeResult {
    let parent = String::from_utf8_lossy(parent);
    let found = ELEMENTS.iter().find(|(name, _)| *name == parent);
    let children = found.map_or("", |(_, children)| children);
    reader.for_each_element(|reader, child| {
        let name = String::from_utf8_lossy(child);
        if name.is_empty() || !lists(children, &name) {
            *unknown = Some(format!("{name:.100} in {parent:.100}"));
            return Err(DeError::UnexpectedTagName);
        }
        walk(reader, child, unknown)
    })
}
