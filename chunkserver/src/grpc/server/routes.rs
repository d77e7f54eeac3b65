//! The tonic services: everything but the calls that `write`, `batch` and `read` serve.

use std::convert::identity;
use std::sync::Arc;

use chunkserver_proto::v1 as pb;
use futures::{StreamExt, stream};
use pb::admin_server::{Admin, AdminServer};
use pb::change_drive_request::Change;
use pb::chunks_server::{self, ChunksServer};
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::backend::Backend;
use super::codes::Codes;
use crate::grpc::messages::error::to_status;
use crate::grpc::messages::{admin, chunk, edit, invalid};
use crate::{Chunks, DeleteOptions, DriveChange, OnLoss, Result, Store};

pub(super) type Reply<T> = tonic::Result<Response<T>>;

pub(super) fn routes(
    backend: Arc<dyn Backend>,
    codes: Arc<Codes>,
    health: &HealthReporter,
) -> Routes {
    const VALID: &str = "the descriptors were made by a protobuf compiler";
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let health = HealthService::from_health_reporter(health.clone());
    let chunks = ChunkService(backend.clone(), codes);
    let routes = Routes::new(ChunksServer::new(chunks));
    #[cfg(feature = "s3")]
    let routes = routes.add_service(pb::buckets_server::BucketsServer::new(
        super::buckets::BucketService(backend.clone()),
    ));
    routes
        .add_service(AdminServer::new(AdminService(backend)))
        .add_service(HealthServer::new(health))
        .add_service(reflection().build_v1().expect(VALID))
        .add_service(reflection().build_v1alpha().expect(VALID))
        .prepare()
}

pub(super) async fn report_health(health: &HealthReporter, status: ServingStatus) {
    let chunks = pb::chunks_server::SERVICE_NAME;
    for service in ["", chunks, pb::admin_server::SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}

struct ChunkService(Arc<dyn Backend>, Arc<Codes>);

struct AdminService(Arc<dyn Backend>);

impl AdminService {
    fn store(&self) -> tonic::Result<&Store> {
        self.0.store().map_err(to_status)
    }

    async fn change(&self, change: Option<Change>, on_loss: OnLoss) -> Result<pb::NewDrive> {
        let store = self.0.store()?;
        let mut change = admin::decode_change(change)?;
        if let DriveChange::Add(path) | DriveChange::Replace(_, path) = &mut change {
            *path = self.0.drive_name(path)?;
        }
        let drive = store.change_drive(change, on_loss).await?;
        Ok(pb::NewDrive { drive })
    }

    async fn change_safely(&self, change: Change) -> Result<pb::NewDrive> {
        self.change(Some(change), OnLoss::Refuse).await
    }
}

/// The chunks as the caller sees them.
fn chunks_of<T>(request: &Request<T>) -> Arc<dyn Chunks> {
    let chunks = request.extensions().get::<Arc<dyn Chunks>>();
    chunks.expect("the relay adds them to each request").clone()
}

pub(super) fn reply<T, M>(outcome: Result<T>, encode: impl FnOnce(T) -> M) -> Reply<M> {
    outcome.map(encode).map(Response::new).map_err(to_status)
}

fn done<T>(outcome: Result<T>) -> Reply<pb::Done> {
    reply(outcome, |_| pb::Done {})
}

#[tonic::async_trait]
impl chunks_server::Chunks for ChunkService {
    async fn stat(&self, request: Request<pb::StatRequest>) -> Reply<pb::Chunk> {
        let chunk = chunks_of(&request).stat(&request.get_ref().key).await;
        reply(chunk, chunk::encode_chunk)
    }

    async fn list(&self, request: Request<pb::ListRequest>) -> Reply<pb::ListResponse> {
        let chunks = chunks_of(&request);
        let options = chunk::decode_list(request.into_inner());
        let delimiter = options.delimiter.clone();
        let page = chunks.list(options).await;
        reply(page, |page| chunk::encode_page(page, delimiter))
    }

    async fn delete_prefix(
        &self,
        request: Request<pb::DeletePrefixRequest>,
    ) -> Reply<pb::DeletePrefixResponse> {
        let chunks = chunks_of(&request);
        let request = request.into_inner();
        if request.prefix.is_empty() && !request.all {
            return Err(to_status(invalid(
                "an empty prefix would delete every chunk; set `all` to do that",
            )));
        }
        let after = Some(request.start_after.as_str());
        let deletion = chunks.delete_some(&request.prefix, after).await;
        reply(deletion, edit::encode_deletion)
    }

    async fn delete(&self, request: Request<pb::DeleteRequest>) -> Reply<pb::DeleteResponse> {
        let chunks = chunks_of(&request);
        let request = request.into_inner();
        let if_version = request.if_version.map(Into::into);
        let options = DeleteOptions { if_version };
        let outcome = chunks.delete(&request.key, options);
        reply(outcome.await, |()| pb::DeleteResponse {})
    }

    async fn flush(&self, request: Request<pb::FlushRequest>) -> Reply<pb::FlushResponse> {
        let chunks = chunks_of(&request);
        let outcome = match request.get_ref().flush_token {
            Some(token) => chunks.flush(Some(token.into())).await,
            None => self.0.flush_all().await,
        };
        reply(outcome, |()| pb::FlushResponse {})
    }

    async fn flush_writes(
        &self,
        request: Request<pb::FlushWritesRequest>,
    ) -> Reply<pb::FlushResponse> {
        let chunks = chunks_of(&request);
        let mut request = request.into_inner();
        // Writes become durable in order, so only the flush of the newest has to wait.
        request.flush_tokens.sort_unstable();
        for &token in request.flush_tokens.iter().rev() {
            let outcome = chunks.flush(Some(token.into())).await;
            outcome.map_err(to_status)?;
        }
        if request.current_run {
            chunks.flush(None).await.map_err(to_status)?;
        }
        Ok(Response::new(pb::FlushResponse {}))
    }

    async fn info(&self, request: Request<pb::InfoRequest>) -> Reply<pb::InfoResponse> {
        let pool = chunks_of(&request).info().await;
        // The client may go on with this code after the pool has left it.
        let pool = pool.and_then(|pool| self.1.learn(&pool).map(|()| pool));
        reply(pool, chunk::encode_info)
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    async fn status(&self, _: Request<pb::StatusRequest>) -> Reply<pb::StatusResponse> {
        reply(self.0.status().await, admin::encode_status)
    }

    async fn zone_map(&self, request: Request<pb::DriveRequest>) -> Reply<pb::ZoneMapResponse> {
        let store = self.store()?;
        let drive = admin::required_drive(request.get_ref().drive).map_err(to_status)?;
        let zones = store.zone_map(drive).await;
        reply(zones, |zones| pb::ZoneMapResponse {
            zones: admin::encode_zones(&zones),
        })
    }

    async fn start_scrub(&self, _: Request<pb::ScrubRequest>) -> Reply<pb::Done> {
        done(self.store()?.start_scrub().await)
    }

    async fn scrub(&self, _: Request<pb::ScrubRequest>) -> Reply<BoxStream<pb::ScrubResponse>> {
        reply(self.store()?.scrub().await, |report| {
            stream::iter(admin::encode_scrub(report)).map(Ok).boxed()
        })
    }

    async fn change_drive(&self, request: Request<pb::ChangeDriveRequest>) -> Reply<pb::NewDrive> {
        let request = request.into_inner();
        let on_loss = OnLoss::accept_if(request.accept_loss);
        reply(self.change(request.change, on_loss).await, identity)
    }

    async fn add_drive(&self, request: Request<pb::AddDriveRequest>) -> Reply<pb::NewDrive> {
        let change = Change::Add(request.into_inner());
        reply(self.change_safely(change).await, identity)
    }

    async fn replace_drive(
        &self,
        request: Request<pb::ReplaceDriveRequest>,
    ) -> Reply<pb::NewDrive> {
        let change = Change::Replace(request.into_inner());
        reply(self.change_safely(change).await, identity)
    }

    async fn drain_drive(&self, request: Request<pb::DriveRequest>) -> Reply<pb::Done> {
        let change = Change::Drain(request.into_inner());
        done(self.change_safely(change).await)
    }

    async fn cancel_drain(&self, request: Request<pb::DriveRequest>) -> Reply<pb::Done> {
        let change = Change::Cancel(request.into_inner());
        done(self.change_safely(change).await)
    }

    async fn label_drive(&self, request: Request<pb::LabelDriveRequest>) -> Reply<pb::Done> {
        let change = Change::Label(request.into_inner());
        done(self.change_safely(change).await)
    }

    async fn fail_drive(&self, request: Request<pb::DriveRequest>) -> Reply<pb::Done> {
        let change = Change::Fail(request.into_inner());
        done(self.change_safely(change).await)
    }

    async fn wait_for_rebuild(&self, _: Request<pb::WaitForRebuildRequest>) -> Reply<pb::Done> {
        done(self.store()?.wait_for_rebuild().await)
    }

    async fn set_code(&self, request: Request<pb::SetCodeRequest>) -> Reply<pb::Done> {
        let request = request.into_inner();
        let on_loss = OnLoss::accept_if(request.accept_loss);
        let store = self.store()?;
        done(
            store
                .set_code(
                    request.data_shards as usize,
                    request.parity_shards as usize,
                    on_loss,
                )
                .await,
        )
    }

    async fn wait_for_conversion(
        &self,
        _: Request<pb::WaitForConversionRequest>,
    ) -> Reply<pb::Done> {
        done(self.store()?.wait_for_conversion().await)
    }

    async fn checkpoint(&self, _: Request<pb::CheckpointRequest>) -> Reply<pb::Done> {
        done(self.store()?.checkpoint().await)
    }

    async fn clock(&self, _: Request<pb::ClockRequest>) -> Reply<pb::Clocks> {
        reply(Ok(self.0.private().clocks()), admin::encode_clocks)
    }

    #[cfg(feature = "s3")]
    async fn accept_clock(&self, request: Request<pb::AcceptClockRequest>) -> Reply<pb::Clocks> {
        let on_loss = OnLoss::accept_if(request.get_ref().accept_loss);
        let clocks = crate::s3::accept_clock(&*self.0.private(), on_loss).await;
        reply(clocks, admin::encode_clocks)
    }
}
