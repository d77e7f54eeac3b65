//! Serves a [`Store`] or a cluster over gRPC and S3, with metrics and a status page beside it.
//!
//! ```no_run
//! use chunkserver::server::{Server, ServerOptions};
//!
//! # async fn example(store: chunkserver::Store) -> chunkserver::Result<()> {
//! let server = Server::bind(ServerOptions::new().listen("127.0.0.1:0")).await?;
//! println!("listening on {}", server.url());
//! let shutdown = async { tokio::signal::ctrl_c().await.unwrap() };
//! server.serve(store.clone(), shutdown).await?;
//! store.close().await
//! # }
//! ```

mod access;
mod activity;
mod backend;
mod batch;
mod call;
mod connection;
mod inbound;
mod listener;
mod local_users;
mod memory;
mod method;
mod monitor;
mod options;
mod outbound;
mod protocol;
mod read;
mod relay;
#[cfg(feature = "s3")]
mod s3;
mod services;
mod write;

use std::net::SocketAddr;
use std::sync::Arc;

use access::Access;
pub use access::{Reloader, Role};
use backend::Backend;
use chunkserver_ec::Codec;
use listener::Listener;
use local_users::LocalUsers;
use memory::Memory;
use monitor::Metrics;
pub use options::ServerOptions;
#[cfg(feature = "s3")]
pub use s3::S3Options;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::grpc::messages::stripe;
use crate::{Chunks, Result, Store};

/// Where a server listens unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

/// Bound sockets and loaded credentials, ready to [`serve`](Self::serve) a store.
#[derive(Debug)]
pub struct Server {
    options: Arc<ServerOptions>,
    reloader: Reloader,
    grpc: Listener,
    local_users: Option<Arc<LocalUsers>>,
    monitor: Option<Listener>,
    #[cfg(feature = "s3")]
    s3: Option<Listener>,
}

/// What all connections and calls of a running server share.
struct Context {
    /// For the calls on chunks.
    chunks: Arc<dyn Chunks>,
    /// For the rest.
    backend: Backend,
    options: Arc<ServerOptions>,
    access: watch::Receiver<Access>,
    /// Set if gRPC callers are told apart by their user, for want of credentials.
    local_users: Option<Arc<LocalUsers>>,
    routes: Routes,
    codec: Codec,
    message_bytes_max: usize,
    memory: Memory,
    /// A permit for each call that may be in progress.
    streams: Semaphore,
    metrics: Metrics,
    stopping: CancellationToken,
}

impl Server {
    /// Reads the certificates, tokens and keys, and binds the addresses. It needs no store, so that a
    /// mistake shows before a pool is opened.
    ///
    /// An address beyond loopback is refused unless there is both TLS and authentication, or
    /// [`ServerOptions::insecure`] is set.
    pub async fn bind(options: ServerOptions) -> Result<Self> {
        options.check()?;
        let options = Arc::new(options);
        let reloader = Reloader::new(options.clone())?;
        let grpc = Listener::bind(&options.listen, &options, options.authenticates()).await?;
        let local_users = if options.authenticates() {
            None
        } else if grpc.address.ip().to_canonical().is_loopback() {
            Some(Arc::new(LocalUsers::new(grpc.address.port())?))
        } else {
            tracing::warn!(address = %grpc.address, "everyone who reaches gRPC is an admin");
            None
        };
        let monitor = match &options.metrics_listen {
            Some(address) => {
                Some(Listener::bind(address, &options, options.authenticates()).await?)
            }
            None => None,
        };
        Ok(Self {
            #[cfg(feature = "s3")]
            s3: match &options.s3 {
                // Every S3 request is signed.
                Some(s3) => Some(Listener::bind(&s3.listen, &options, true).await?),
                None => None,
            },
            options,
            reloader,
            grpc,
            local_users,
            monitor,
        })
    }

    /// The address that gRPC is served on.
    pub fn local_addr(&self) -> SocketAddr {
        self.grpc.address
    }

    /// That address as `http://HOST:PORT`, or `https://` with TLS.
    pub fn url(&self) -> String {
        self.url_of(&self.grpc)
    }

    /// The URL of the status page, if there is one. The metrics are at `/metrics` under it.
    pub fn metrics_url(&self) -> Option<String> {
        self.monitor.as_ref().map(|monitor| self.url_of(monitor))
    }

    /// The URL of the S3 front, if there is one.
    #[cfg(feature = "s3")]
    pub fn s3_url(&self) -> Option<String> {
        self.s3.as_ref().map(|s3| self.url_of(s3))
    }

    fn url_of(&self, listener: &Listener) -> String {
        let scheme = self.options.tls.as_ref().map_or("http", |_| "https");
        format!("{scheme}://{}", listener.address)
    }

    /// A handle that reloads the certificates, tokens and keys, also while the server runs.
    pub fn reloader(&self) -> Reloader {
        self.reloader.clone()
    }

    /// Serves until `shutdown` resolves. Calls in progress then have
    /// [`ServerOptions::shutdown_timeout`] to end, and are cut off after it.
    ///
    /// The store stays open: [`close`](Store::close) it afterwards.
    pub async fn serve(self, store: Store, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.run(Backend::Pool(store), shutdown).await
    }

    /// Like [`serve`](Self::serve), as a gateway to a cluster. The calls on drives are refused.
    #[cfg(feature = "cluster")]
    pub async fn serve_cluster(
        self,
        cluster: crate::Cluster,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        self.run(Backend::Cluster(cluster), shutdown).await
    }

    async fn run(self, backend: Backend, shutdown: impl Future<Output = ()>) -> Result<()> {
        let health = HealthReporter::new();
        services::report_health(&health, ServingStatus::Serving).await;
        let context = Arc::new(self.context(backend, &health).await?);

        let stop = async {
            tokio::select! {
                () = shutdown => {}
                () = context.memory.windows.regrow() => {}
            }
            services::report_health(&health, ServingStatus::NotServing).await;
            context.stopping.cancel();
        };
        let grpc = (self.grpc).run(&context, self.options.connections_max, connection::serve);
        let monitor = async {
            if let Some(listener) = self.monitor {
                (listener.run(&context, monitor::CONNECTIONS_MAX, monitor::serve)).await;
            }
        };
        #[cfg(feature = "s3")]
        let monitor = {
            let front = (self.options.s3.as_ref())
                .map(|options| s3::front(&context, options))
                .transpose()?;
            let s3 =
                (self.s3.zip(front)).map(|(listener, front)| s3::run(listener, &context, front));
            futures::future::join(monitor, futures::future::OptionFuture::from(s3))
        };
        tokio::join!(stop, grpc, monitor);
        Ok(())
    }

    async fn context(&self, backend: Backend, health: &HealthReporter) -> Result<Context> {
        let pool = backend.chunks().info().await?;
        let budget_bytes = backend.status().await?.memory_budget_bytes;
        let message_bytes_max = stripe::message_bytes_max(pool.data_shards + pool.parity_shards);
        Ok(Context {
            chunks: backend.chunks(),
            options: self.options.clone(),
            access: self.reloader.subscribe(),
            local_users: self.local_users.clone(),
            routes: services::routes(&backend, health),
            codec: stripe::codec(&pool)?,
            message_bytes_max,
            memory: Memory::new(budget_bytes, message_bytes_max),
            streams: Semaphore::new(self.options.streams_max),
            metrics: Metrics::new(),
            stopping: CancellationToken::new(),
            backend,
        })
    }
}
