//! Who has sent a request, and how.

use std::net::IpAddr;
use std::sync::Arc;

use crate::s3::keys::{Key, KeyRole};

#[derive(Clone)]
pub(in crate::s3) struct Caller {
    /// `None` if the request is not signed.
    pub key: Option<Arc<Key>>,
    /// The other end of the connection. No header changes it.
    pub address: IpAddr,
    pub has_tls: bool,
}

impl Caller {
    /// Empty if the request is not signed.
    pub fn access_key(&self) -> &str {
        self.key.as_ref().map_or("", |key| &key.access_key)
    }

    /// The role that the caller has in a bucket without any policy.
    pub fn own_role(&self, bucket: &str) -> Option<KeyRole> {
        let key = self.key.as_ref()?;
        key.covers(bucket).then_some(key.role)
    }
}
