//! A listening socket with a bounded number of connections, and their TLS handshakes.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::activity::Activity;
use super::{Context, ServerOptions};
use crate::grpc::messages::invalid;
use crate::grpc::server::{HANDSHAKE_TIMEOUT, Io};
use crate::{Error, ErrorKind, Result};

const BACKLOG: u32 = 4096;
/// The pause after a failed accept, which is most often a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);
/// Finds peers that vanished during a call that has no idle timeout, such as a scrub.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// The other end of a connection.
pub(super) struct Peer {
    pub address: SocketAddr,
    pub activity: Activity,
}

/// The connections that count against a listener's limit.
#[derive(Default)]
struct Admitted(HashMap<task::Id, (Activity, AbortHandle)>);

impl Admitted {
    /// Closes the connection that is missed least, if there is one that may be closed.
    fn close_one(&mut self) -> bool {
        let now = Instant::now();
        let all = self.0.iter();
        let ranked = all.filter_map(|(id, (activity, _))| Some((activity.rank(now)?, *id)));
        let least = ranked.min_by(|(one, _), (other, _)| one.cmp(other));
        let removed = least.and_then(|(_, id)| self.0.remove(&id));
        removed.map(|(_, task)| task.abort()).is_some()
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    pub async fn bind(text: &str, options: &ServerOptions, authenticates: bool) -> Result<Self> {
        let address = resolve(text).await?;
        if !options.may_listen_on(address.ip(), authenticates) {
            return Err(invalid(format!(
                "refusing to listen on {address}, which other hosts can reach, without both TLS \
                 and authentication (tokens, S3 keys or client certificates); set them up, listen on \
                 127.0.0.1, or allow it with --insecure"
            )));
        }
        Self::listen(address).map_err(|error| {
            let message = format!("cannot listen on {address}: {error}");
            Error::new(ErrorKind::Io, message).caused_by(error)
        })
    }

    fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        let address = socket.local_addr()?;
        Ok(Self { socket, address })
    }

    /// Runs `serve` on each connection until the server stops, then gives them the shutdown
    /// timeout to end. At the limit, a new connection takes the place of an idle one.
    pub async fn run<F>(
        self,
        context: &Arc<Context>,
        connections_max: usize,
        serve: impl Fn(Arc<Context>, TcpStream, Peer) -> F,
    ) where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let mut connections = JoinSet::new();
        let mut admitted = Admitted::default();
        loop {
            let accepted = tokio::select! {
                biased;
                () = context.stopping.cancelled() => break,
                Some(ended) = connections.join_next_with_id() => {
                    admitted.0.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                    continue;
                }
                accepted = self.socket.accept() => accepted,
            };
            let (socket, address) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(address = %self.address, %error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            if admitted.0.len() >= connections_max {
                context.metrics.refused_connections.inc();
                if !admitted.close_one() {
                    continue;
                }
            }
            let activity = Activity::new();
            let peer = Peer {
                address,
                activity: activity.clone(),
            };
            let connection = serve(context.clone(), socket, peer);
            let task = connections.spawn(async move {
                if let Err(error) = connection.await {
                    tracing::debug!(peer = %address, %error, "a connection broke");
                }
            });
            admitted.0.insert(task.id(), (activity, task));
        }
        drop(self);
        let all_ended = async { while connections.join_next().await.is_some() {} };
        let _ = timeout(context.options.shutdown_timeout, all_ended).await;
        connections.shutdown().await;
    }
}

/// A name that has both kinds of address means its IPv4 one, as the client's default does.
async fn resolve(text: &str) -> Result<SocketAddr> {
    let refuse = |cause: &dyn std::fmt::Display| {
        invalid(format!(
            "cannot listen on {text:?}: {cause}; write HOST:PORT, such as 127.0.0.1:7420"
        ))
    };
    let bare = text.trim().trim_end_matches('/');
    let bare = bare.split_once("://").map_or(bare, |(_, rest)| rest);
    let addresses = tokio::net::lookup_host(bare).await;
    (addresses.map_err(|error| refuse(&error).caused_by(error))?)
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| refuse(&"the host has no address"))
}

/// Waits until the client has sent something. Until then its connection needs no share of the
/// memory. `false` if the server stops first.
pub(super) async fn await_first_byte(
    context: &Context,
    socket: &TcpStream,
    patience: Duration,
) -> io::Result<bool> {
    let readable = timeout(patience, socket.readable());
    match context.stopping.run_until_cancelled(readable).await {
        Some(outcome) => outcome?.map(|()| true),
        None => Ok(false),
    }
}

/// Sets a new connection up, with TLS for the application protocol `alpn` if the server has TLS.
pub(super) async fn secure(
    context: &Context,
    socket: TcpStream,
    alpn: &str,
) -> io::Result<Box<dyn Io>> {
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    let Some(mut tls) = context.access.borrow().tls.clone() else {
        return Ok(Box::new(socket));
    };
    tls.alpn_protocols = vec![alpn.into()];
    let handshake = TlsAcceptor::from(Arc::new(tls)).accept(socket);
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await?;
    let stream = stream.inspect_err(|_| context.metrics.failed_handshakes.inc())?;
    Ok(Box::new(stream))
}
