//! The S3 listener: its HTTP/1.1 connections, and what the front gets from the server.

mod continuing;
mod options;
#[cfg(feature = "cluster")]
mod unclaimed;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
pub use options::S3Options;
use s3s::StdError;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use self::continuing::Interim;
use super::Context;
use super::access::Access;
use super::activity::{Activity, Busy};
use super::listener::{self, Listener, Peer};
use crate::Result;
use crate::grpc::server::Backend;
use crate::grpc::server::Io;
use crate::s3::{FileKeys, Front, KeySource, Link, OnFieldsRead, Resources};

/// The bounds of a connection's buffer. The lower one is also sure to hold a request's headers.
const BUFFER_BYTES_MIN: usize = 32 << 10;
const BUFFER_BYTES_MAX: usize = 512 << 10;
/// How long a client may go on sending a body that has been refused, and how long it may pause.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn file_keys(access: watch::Receiver<Access>) -> FileKeys {
    Arc::new(move || access.borrow().s3_keys.clone())
}

pub(super) fn master_keys(access: watch::Receiver<Access>) -> KeySource {
    Arc::new(move || access.borrow().master_keys.clone())
}

pub(super) fn front(context: &Arc<Context>, options: &S3Options) -> Result<Front> {
    let windows = context.service.memory.windows.clone();
    let counting = context.clone();
    let resources = Resources {
        region: options.region.clone(),
        domain: options.domain.clone(),
        idle_timeout: context.options.idle_timeout,
        bodies: context.service.memory.stripes.clone(),
        documents: context.service.memory.batches.clone(),
        listings: context.service.memory.listings.clone(),
        keys: file_keys(context.access.clone()),
        master_keys: master_keys(context.access.clone()),
        connect: Arc::new(crate::s3::connect),
        audit_log: context.audit_log.clone(),
        window_bytes: Arc::new(move || windows.current() as usize),
        count: Box::new(move |operation, status, time| {
            (counting.metrics.s3.traffic).count(operation, status.as_str(), time)
        }),
    };
    Front::new(context.storage.private(), resources)
}

/// Serves until the server stops.
pub(super) async fn run(listener: Listener, context: &Arc<Context>, front: Front) {
    let front = Arc::new(front);
    let serve = |context, socket, peer| serve(front.clone(), context, socket, peer);
    tokio::join!(
        listener.run(context, context.options.connections_max, serve),
        context.stopping.run_until_cancelled(front.keep_up()),
    );
}

async fn serve(
    front: Arc<Front>,
    context: Arc<Context>,
    socket: TcpStream,
    peer: Peer,
) -> io::Result<()> {
    let _counted = context.metrics.s3.traffic.count_connection();
    if !listener::await_first_byte(&context, &socket, context.options.idle_timeout).await? {
        return Ok(());
    }
    let _share = context.service.memory.windows.share();
    // This ends a download whose client takes nothing.
    SockRef::from(&socket).set_tcp_user_timeout(Some(context.options.idle_timeout))?;
    // The connection is retired when the server stops, or its certificate has to be checked anew.
    let reloaded = context.certificates_reloaded();
    let retired = context.stopping.run_until_cancelled(reloaded);
    let handshake = Box::pin(listener::secure(&context, socket, "http/1.1"));
    let Some(io) = context.stopping.run_until_cancelled(handshake).await else {
        return Ok(());
    };
    let mut io = io?;
    let link = Link {
        peer: peer.address,
        has_tls: context.access.borrow().tls.is_some(),
        close: Default::default(),
    };
    let exchanges = exchange(&front, &context, &link, &peer.activity, &mut io, retired);
    let Some(outcome) = link.close.run_until_cancelled(exchanges).await else {
        return Ok(());
    };
    let linger = timeout(LINGER, drain(io));
    context.stopping.run_until_cancelled(linger).await;
    outcome.map_err(io::Error::other)
}

async fn exchange(
    front: &Front,
    context: &Context,
    link: &Link,
    activity: &Activity,
    io: &mut Box<dyn Io>,
    retired: impl Future,
) -> hyper::Result<()> {
    let interim = Interim::default();
    // Boxed, so that an idle connection does not pay for the state of a request.
    let service = service_fn(|mut request: http::Request<Incoming>| {
        Box::pin(async {
            let busy = begin(&mut request, activity);
            interim.send_if_expected(&request).await;
            let response = front.answer(request.map(Into::into), link).await;
            let ignored = Front::ignored(&response);
            let metrics = &context.metrics.s3;
            metrics.ignored_headers.inc_by(ignored.headers);
            metrics.ignored_parameters.inc_by(ignored.parameters);
            if Front::was_signed(&response) {
                activity.note_authenticated();
            }
            let is_download = Front::was_signed(&response) && response.body().bytes().is_none();
            let busy = is_download.then_some(busy);
            Ok::<_, Infallible>(response.map(|body| keeping_busy(body, busy)))
        })
    });
    let window = context.service.memory.windows.current() as usize;
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(context.options.idle_timeout)
            .max_buf_size(window.clamp(BUFFER_BYTES_MIN, BUFFER_BYTES_MAX))
            .serve_connection(TokioIo::new(interim.wrap(io)), service)
    );
    tokio::select! {
        outcome = &mut connection => return outcome,
        _ = retired => connection.as_mut().graceful_shutdown(),
    }
    connection.await
}

/// Counts a request as in progress. A form counts only once its fields have been read, or else
/// strangers who send them slowly could take all connections.
fn begin(request: &mut http::Request<Incoming>, activity: &Activity) -> Arc<OnceLock<Busy>> {
    if !Front::is_form(request) {
        return Arc::new(activity.begin_request().into());
    }
    let busy = Arc::new(OnceLock::new());
    let shared = busy.clone();
    let activity = activity.clone();
    let begin = move || {
        shared.get_or_init(|| activity.begin_request());
    };
    request
        .extensions_mut()
        .insert(OnFieldsRead(Arc::new(begin)));
    busy
}

/// A reply's body. A download's request lasts until that has been sent.
fn keeping_busy(
    body: s3s::Body,
    busy: Option<Arc<OnceLock<Busy>>>,
) -> impl Body<Data = Bytes, Error = StdError> {
    // The closure owns `busy`. Unlike `map_frame`, `map_err` keeps the body's known length.
    body.map_err(move |error| {
        let _busy = &busy;
        error
    })
}

/// Closing a socket with unread bytes resets it, and the client may then miss its last reply.
async fn drain(mut io: Box<dyn Io>) {
    let _ = io.shutdown().await;
    let mut bytes = vec![0; 8 << 10];
    while let Ok(Ok(1..)) = timeout(LINGER_PAUSE, io.read(&mut bytes)).await {}
}
