//! A running server: its listeners, who may call it, and its monitoring.

mod access;
mod activity;
mod audit;
mod context;
mod grpc;
mod listener;
mod local_users;
mod monitor;
mod options;
#[cfg(feature = "s3")]
mod s3;
mod storage;

use std::net::SocketAddr;
use std::sync::Arc;

pub use access::Reloader;
use context::Context;
use listener::Listener;
use local_users::LocalUsers;
use monitor::Metrics;
pub use options::{DEFAULT_ADDRESS, ServerOptions};
#[cfg(feature = "s3")]
pub use s3::S3Options;
use storage::Storage;
use tokio_util::sync::CancellationToken;

use crate::grpc::server::Service;
use crate::{Result, Store};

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

    /// A handle that reloads the certificates, tokens and keys, and reopens the audit log, also
    /// while the server runs.
    pub fn reloader(&self) -> Reloader {
        self.reloader.clone()
    }

    /// Serves until `shutdown` resolves. Calls in progress then have
    /// [`ServerOptions::shutdown_timeout`] to end, and are cut off after it.
    ///
    /// The store stays open: [`close`](Store::close) it afterwards.
    pub async fn serve(self, store: Store, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.run(Storage::Pool(store), shutdown).await
    }

    /// Like [`serve`](Self::serve), as a gateway to a cluster. The calls on drives are refused.
    #[cfg(feature = "cluster")]
    pub async fn serve_cluster(
        self,
        cluster: crate::Cluster,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        self.run(Storage::Cluster(cluster), shutdown).await
    }

    async fn run(self, storage: Storage, shutdown: impl Future<Output = ()>) -> Result<()> {
        let stopping = CancellationToken::new();
        let service = Service::new(
            Arc::new(storage.clone()),
            self.options.streams_max,
            self.options.idle_timeout,
            stopping.clone(),
        );
        let service = service.await?;
        #[cfg(feature = "s3")]
        let service = service.with_keys(crate::s3::KeyAdmin {
            backend: crate::grpc::server::Backend::private(&storage),
            file: s3::file_keys(self.reloader.subscribe()),
            master_keys: s3::master_keys(self.reloader.subscribe()),
            is_served: self.options.serves_s3(),
        });
        #[cfg(feature = "s3")]
        let service = service.with_remotes(crate::s3::RemoteAdmin {
            backend: crate::grpc::server::Backend::private(&storage),
            master_keys: s3::master_keys(self.reloader.subscribe()),
        });
        let context = Arc::new(Context {
            service: Arc::new(service),
            storage,
            options: self.options.clone(),
            access: self.reloader.subscribe(),
            audit_log: self.reloader.audit_log.clone(),
            local_users: self.local_users,
            metrics: Metrics::new(),
            stopping,
        });

        let stop = context.service.run_until(shutdown);
        let grpc = (self.grpc).run(&context, self.options.connections_max, grpc::serve);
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
        tokio::join!(stop, grpc, monitor, audit::watch(&context));
        audit::flush(&context).await;
        Ok(())
    }
}
