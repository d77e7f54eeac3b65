//! The gRPC listener: it sets each connection up, and admits and counts its calls.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::net::TcpStream;
use tonic::Code;

use super::Context;
use super::listener::{self, Peer};
use crate::audit::AuditLog;
use crate::grpc::server::{Caller, HANDSHAKE_TIMEOUT, Role, serve_connection};
use crate::{Error, Result};

struct RemoteCaller {
    context: Arc<Context>,
    peer: Peer,
    /// Set if the caller is a user of this host who may make no call.
    refusal: Option<Error>,
}

pub(super) async fn serve(context: Arc<Context>, socket: TcpStream, peer: Peer) -> io::Result<()> {
    let _counted = context.metrics.grpc.count_connection();
    if !listener::await_first_byte(&context, &socket, HANDSHAKE_TIMEOUT).await? {
        return Ok(());
    }
    let refusal = match &context.local_users {
        Some(users) => users.refusal(&socket).await?,
        None => None,
    };
    let _share = context.service.memory.windows.share();
    let reloaded = context.certificates_reloaded();
    let handshake = Box::pin(listener::secure(&context, socket, "h2"));
    let Some(io) = context.stopping.run_until_cancelled(handshake).await else {
        return Ok(());
    };
    let caller = Arc::new(RemoteCaller {
        context: context.clone(),
        peer,
        refusal,
    });
    serve_connection(context.service.clone(), io?, caller, reloaded).await
}

impl Caller for RemoteCaller {
    fn address(&self) -> SocketAddr {
        self.peer.address
    }

    fn admit(&self, headers: &HeaderMap, method: &str, needed: Role) -> Result<Box<dyn Send>> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        (self.context.access.borrow()).authorize(headers, method, needed)?;
        let busy = self.peer.activity.begin_request();
        self.peer.activity.note_authenticated();
        Ok(Box::new(busy))
    }

    fn audit_log(&self) -> Option<&AuditLog> {
        self.context.audit_log.as_ref()
    }

    fn call_began(&self) {
        self.context.metrics.begin_call();
    }

    fn call_ended(&self, method: &str, code: Code, time: Duration) {
        self.context.metrics.end_call(method, code, time);
    }
}
