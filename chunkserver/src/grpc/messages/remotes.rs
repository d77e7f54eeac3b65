//! Remotes and the backlogs of their buckets, to and from their messages.

use chunkserver_proto::v1 as pb;

use super::buckets::same_fields;
use crate::s3::{BucketReplication, RemoteInfo};

same_fields!(BucketReplication: bucket, remote, backlog, backlog_age_seconds, is_scanning, error);

impl From<RemoteInfo> for pb::RemoteInfo {
    fn from(remote: RemoteInfo) -> Self {
        Self {
            name: remote.name,
            url: remote.url,
            access_key: remote.access_key,
            buckets: remote.buckets.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<pb::RemoteInfo> for RemoteInfo {
    fn from(message: pb::RemoteInfo) -> Self {
        Self {
            name: message.name,
            url: message.url,
            access_key: message.access_key,
            buckets: message.buckets.into_iter().map(Into::into).collect(),
        }
    }
}
