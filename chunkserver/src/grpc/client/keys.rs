//! The calls on the keys that sign S3 requests. They need the admin role.

use std::time::Duration;

use chunkserver_proto::v1 as pb;

use super::Client;
use crate::Result;
use crate::grpc::messages::keys::{decode_key, encode_period, encode_terms};
use crate::s3::{KeyInfo, KeyTerms, NewKey};

impl Client {
    /// Makes an S3 key, which the pool or cluster holds. Without a `lifetime` it works until it is
    /// revoked. No other key may have, or have had, its name.
    pub async fn create_key(&self, terms: KeyTerms, lifetime: Option<Duration>) -> Result<NewKey> {
        let request = pb::CreateKeyRequest {
            terms: Some(encode_terms(terms)),
            lifetime_seconds: lifetime.map(encode_period),
        };
        let reply = self.message(self.link.keys().create_key(request).await)?;
        Ok(NewKey {
            info: decode_key(reply.key.unwrap_or_default())?,
            secret_key: reply.secret_key,
            is_served: reply.is_served,
        })
    }

    /// The stored S3 keys, the revoked ones, and those in the server's keys file.
    pub async fn list_keys(&self) -> Result<Vec<KeyInfo>> {
        let reply = self.link.keys().list_keys(pb::ListKeysRequest {}).await;
        let mut stream = self.message(reply)?;
        let mut keys = Vec::new();
        while let Some(key) = (stream.message().await).map_err(|status| self.link.error(status))? {
            keys.push(decode_key(key)?);
        }
        Ok(keys)
    }

    /// Revokes an S3 key for good, and returns once every gateway refuses it.
    /// [`NotFound`](crate::ErrorKind::NotFound) if the server does not know it, unless
    /// `may_be_unknown` is set, as for a key that is only in another server's keys file.
    pub async fn revoke_key(&self, access_key: &str, may_be_unknown: bool) -> Result<KeyInfo> {
        let request = pb::RevokeKeyRequest {
            access_key: access_key.into(),
            may_be_unknown,
        };
        let reply = self.link.keys().revoke_key(request).await;
        decode_key(self.message(reply)?)
    }
}
