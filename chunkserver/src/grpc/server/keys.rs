//! The service for the keys that sign S3 requests.

use std::time::Duration;

use chunkserver_proto::v1 as pb;
use futures::{StreamExt, stream};
use pb::keys_server::{Keys, KeysServer};
use tonic::Request;
use tonic::codegen::BoxStream;

use super::routes::{Reply, reply};
use super::service::Service;
use crate::grpc::messages::error::to_status;
use crate::grpc::messages::invalid;
use crate::grpc::messages::keys::{decode_terms, encode_key};
use crate::s3::KeyAdmin;

struct KeyService(KeyAdmin);

impl Service {
    /// Also answers the calls on keys.
    pub fn with_keys(mut self, admin: KeyAdmin) -> Self {
        self.routes = self.routes.add_service(KeysServer::new(KeyService(admin)));
        self
    }
}

#[tonic::async_trait]
impl Keys for KeyService {
    async fn create_key(
        &self,
        request: Request<pb::CreateKeyRequest>,
    ) -> Reply<pb::CreateKeyResponse> {
        let request = request.into_inner();
        let terms = decode_terms(request.terms.unwrap_or_default()).map_err(to_status)?;
        if terms.buckets.as_ref().is_some_and(Vec::is_empty) {
            let message = "the key could use no bucket; set all_buckets, or give patterns";
            return Err(to_status(invalid(message)));
        }
        let lifetime = request.lifetime_seconds.map(Duration::from_secs);
        reply(self.0.create(terms, lifetime).await, |key| {
            pb::CreateKeyResponse {
                key: Some(encode_key(key.info)),
                secret_key: key.secret_key,
                is_served: key.is_served,
            }
        })
    }

    async fn list_keys(&self, _: Request<pb::ListKeysRequest>) -> Reply<BoxStream<pb::KeyInfo>> {
        reply(self.0.list().await, |keys| {
            stream::iter(keys).map(encode_key).map(Ok).boxed()
        })
    }

    async fn revoke_key(&self, request: Request<pb::RevokeKeyRequest>) -> Reply<pb::KeyInfo> {
        let request = request.get_ref();
        let revoked = self.0.revoke(&request.access_key, request.may_be_unknown);
        reply(revoked.await, encode_key)
    }
}
