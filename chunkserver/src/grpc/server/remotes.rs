//! The service for the servers that S3's buckets are replicated to.

use chunkserver_proto::v1 as pb;
use futures::{StreamExt, stream};
use pb::remotes_server::{Remotes, RemotesServer};
use tonic::Request;
use tonic::codegen::BoxStream;

use super::routes::{Reply, reply};
use super::service::Service;
use crate::s3::{RemoteAdmin, S3Access};

struct RemoteService(RemoteAdmin);

impl Service {
    /// Also answers the calls on remotes.
    pub fn with_remotes(mut self, admin: RemoteAdmin) -> Self {
        self.routes = self
            .routes
            .add_service(RemotesServer::new(RemoteService(admin)));
        self
    }
}

#[tonic::async_trait]
impl Remotes for RemoteService {
    async fn add_remote(
        &self,
        request: Request<pb::AddRemoteRequest>,
    ) -> Reply<pb::AddRemoteResponse> {
        let request = request.into_inner();
        let mut access = S3Access::new(request.url, request.access_key, request.secret_key);
        access.region = request.region;
        access.authorities = request.authorities;
        let added = self.0.add(&request.name, access, request.may_replace);
        reply(added.await, |()| pb::AddRemoteResponse {})
    }

    async fn list_remotes(
        &self,
        _: Request<pb::ListRemotesRequest>,
    ) -> Reply<BoxStream<pb::RemoteInfo>> {
        reply(self.0.list().await, |remotes| {
            stream::iter(remotes).map(Into::into).map(Ok).boxed()
        })
    }

    async fn remove_remote(
        &self,
        request: Request<pb::RemoveRemoteRequest>,
    ) -> Reply<pb::RemoveRemoteResponse> {
        reply(self.0.remove(&request.get_ref().name).await, |()| {
            pb::RemoveRemoteResponse {}
        })
    }
}
