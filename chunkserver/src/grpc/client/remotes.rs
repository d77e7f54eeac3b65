//! The calls on the servers that S3's buckets are replicated to. They need the admin role.

use chunkserver_proto::v1 as pb;

use super::Client;
use crate::Result;
use crate::api::invalid;
use crate::s3::{RemoteInfo, S3Access};

impl Client {
    /// Stores the address of another S3 server and a key for it, under a name that replication
    /// rules can give. A name that is in use is refused, unless `may_replace` is set.
    pub async fn add_remote(&self, name: &str, access: S3Access, may_replace: bool) -> Result<()> {
        if access.session_token.is_some() {
            return Err(invalid(
                "a remote needs a key that lasts, and one with a session token does not",
            ));
        }
        let request = pb::AddRemoteRequest {
            name: name.into(),
            url: access.url,
            access_key: access.access_key,
            secret_key: access.secret_key,
            region: access.region,
            authorities: access.authorities,
            may_replace,
        };
        self.message(self.link.remotes().add_remote(request).await)
            .map(drop)
    }

    /// The remotes by name, each with the backlogs of its buckets.
    pub async fn list_remotes(&self) -> Result<Vec<RemoteInfo>> {
        let reply = self
            .link
            .remotes()
            .list_remotes(pb::ListRemotesRequest {})
            .await;
        let mut stream = self.message(reply)?;
        let mut remotes = Vec::new();
        while let Some(remote) =
            (stream.message().await).map_err(|status| self.link.error(status))?
        {
            remotes.push(remote.into());
        }
        Ok(remotes)
    }

    /// Forgets a remote and its key. One that some bucket is replicated to is refused.
    pub async fn remove_remote(&self, name: &str) -> Result<()> {
        let request = pb::RemoveRemoteRequest { name: name.into() };
        self.message(self.link.remotes().remove_remote(request).await)
            .map(drop)
    }
}
