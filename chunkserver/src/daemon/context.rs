//! The state of a running server.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::access::Access;
use super::local_users::LocalUsers;
use super::monitor::Metrics;
use super::options::ServerOptions;
use super::storage::Storage;
use crate::audit::AuditLog;
use crate::grpc::server::Service;

/// What all connections of a running server share.
pub(super) struct Context {
    pub storage: Storage,
    pub options: Arc<ServerOptions>,
    pub access: watch::Receiver<Access>,
    pub audit_log: Option<AuditLog>,
    /// Set if gRPC callers are told apart by their user, for want of credentials.
    pub local_users: Option<Arc<LocalUsers>>,
    /// S3 connections draw on its memory too.
    pub service: Arc<Service>,
    pub metrics: Metrics,
    pub stopping: CancellationToken,
}

impl Context {
    /// Resolves at the next reload, if clients have certificates that must then be checked anew.
    pub fn certificates_reloaded(&self) -> impl Future<Output = ()> {
        let mut access = self.access.clone();
        access.mark_unchanged();
        async move {
            match self.options.client_ca {
                Some(_) => drop(access.changed().await),
                None => std::future::pending().await,
            }
        }
    }
}
