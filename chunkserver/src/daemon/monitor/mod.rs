//! The HTTP listener for people and Prometheus: `/` and `/metrics`.

mod buckets;
#[cfg(feature = "cluster")]
mod gateway;
mod metrics;
mod page;
mod pool_metrics;
#[cfg(feature = "s3")]
mod replication;
mod zone_map;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
pub(super) use metrics::Metrics;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Context;
use super::listener::{self, Peer};
use crate::grpc::server::Backend;
use crate::{DriveState, Health, WorkerState};

pub(super) const CONNECTIONS_MAX: usize = 256;
/// A connection carries one request, and lasts no longer than this.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const HEADER_BYTES_MAX: usize = 32 << 10;
/// The page has no script, and fetches nothing.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub(super) async fn serve(context: Arc<Context>, socket: TcpStream, peer: Peer) -> io::Result<()> {
    let exchange = async {
        let io = listener::secure(&context, socket, "http/1.1").await?;
        let service = service_fn(|request| answer(&context, &peer, request));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(HEADER_BYTES_MAX)
            .serve_connection(TokioIo::new(io), service);
        connection.await.map_err(io::Error::other)
    };
    tokio::select! {
        outcome = timeout(CONNECTION_TIMEOUT, exchange) => outcome?,
        () = context.stopping.cancelled() => Ok(()),
    }
}

async fn answer(
    context: &Context,
    peer: &Peer,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let _busy = peer.activity.begin_request();
    let response = Response::builder()
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    let (response, content_type, body) = match content(context, &request).await {
        Ok((content_type, body)) => (response, content_type, body),
        Err((code, message)) => {
            let response = match code {
                StatusCode::UNAUTHORIZED => {
                    response.header(header::WWW_AUTHENTICATE, "Basic realm=\"chunkserver\"")
                }
                StatusCode::METHOD_NOT_ALLOWED => response.header(header::ALLOW, "GET, HEAD"),
                _ => response,
            };
            (response.status(code), "text/plain", message + "\n")
        }
    };
    let content_type = format!("{content_type}; charset=utf-8");
    let response = response.header(header::CONTENT_TYPE, content_type);
    Ok(response.body(body).expect("the headers are constants"))
}

async fn content(
    context: &Context,
    request: &Request<Incoming>,
) -> Result<(&'static str, String), (StatusCode, String)> {
    (context.access.borrow())
        .authorize_monitoring(request.headers())
        .map_err(|error| (StatusCode::UNAUTHORIZED, error.to_string()))?;
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let message = "these pages are read-only".into();
        return Err((StatusCode::METHOD_NOT_ALLOWED, message));
    }
    #[cfg(feature = "cluster")]
    if let super::Storage::Cluster(cluster) = &context.storage {
        return gateway::content(context, cluster, request.uri().path()).await;
    }
    let status = context.storage.status().await;
    let status = status.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    let (usage, backlogs) = tokio::join!(buckets::read(context), buckets::backlogs(context));
    match request.uri().path() {
        "/metrics" => {
            let registry = pool_metrics::collect(&status);
            buckets::collect(&registry, usage.as_ref());
            backlogs(&registry);
            Ok((prometheus::TEXT_FORMAT, context.metrics.render(registry)))
        }
        "/" => {
            let mut maps = Vec::new();
            for drive in &status.drives {
                // A drive may have left the pool since the snapshot.
                let zones = async { context.storage.store()?.zone_map(drive.id).await }
                    .await
                    .unwrap_or_default();
                maps.push(zone_map::draw(&zones));
                tokio::task::yield_now().await;
            }
            let page = page::render(&status, &maps, buckets::render(usage.as_ref()));
            Ok(("text/html", page.into_string()))
        }
        _ => Err((StatusCode::NOT_FOUND, "there are / and /metrics".into())),
    }
}

/// The same word as in JSON.
fn health_name(health: Health) -> &'static str {
    match health {
        Health::Ok => "ok",
        Health::Degraded => "degraded",
        Health::ReadOnly => "read_only",
        Health::Unavailable => "unavailable",
        Health::DataLoss => "data_loss",
    }
}

/// The same word as in JSON.
fn state_name(state: DriveState) -> &'static str {
    match state {
        DriveState::Online => "online",
        DriveState::Slow => "slow",
        DriveState::Missing => "missing",
        DriveState::Draining => "draining",
        DriveState::Failed => "failed",
    }
}

/// The same word as in JSON.
fn worker_state_name(state: WorkerState) -> &'static str {
    match state {
        WorkerState::Idle => "idle",
        WorkerState::Busy => "busy",
        WorkerState::Failing => "failing",
    }
}
