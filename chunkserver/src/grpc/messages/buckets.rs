//! The usage of buckets and quotas, to and from their messages.

use chunkserver_proto::v1 as pb;

use crate::{BucketUsage, Quota};

/// Converts both ways between a value and its message, whose fields have the same names.
macro_rules! same_fields {
    ($name:ident: $($field:ident),*) => {
        impl From<$name> for pb::$name {
            fn from(value: $name) -> Self {
                Self { $($field: value.$field),* }
            }
        }

        impl From<pb::$name> for $name {
            fn from(message: pb::$name) -> Self {
                Self { $($field: message.$field),* }
            }
        }
    };
}

#[cfg(feature = "s3")]
pub(super) use same_fields;

same_fields!(
    BucketUsage: name, objects, versions, delete_markers, uploads, bytes, record_bytes, locked_bytes,
    quota_pattern, quota_bytes, quota_used_bytes
);
same_fields!(Quota: pattern, quota_bytes, used_bytes, buckets);
