//! The connections to a server, and the errors of the way there.

use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use chunkserver_proto::v1::admin_client::AdminClient;
use chunkserver_proto::v1::buckets_client::BucketsClient;
use chunkserver_proto::v1::chunks_client::ChunksClient;
use chunkserver_proto::v1::chunks_server::SERVICE_NAME;
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Uri, Version};
use prost::Message;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tower::ServiceExt;

use super::options::{ClientOptions, TokenSource};
use super::replies::Replies;
use crate::grpc::messages::{self, CALLER_HEADER, GATEWAY_CALLER, invalid};
use crate::runtime::credentials;
use crate::{Error, ErrorKind, Result};

/// The most that a download which nobody reads holds.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that such downloads leave room for the others.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// A server that is silent for this long during a call is pinged, and has as long to answer.
const KEEPALIVE: Duration = Duration::from_secs(30);
const CONNECTIONS_MAX: usize = 1024;

type Transport = InterceptedService<Channel, CallerHeaders>;

/// Each connection is made when it is first used, and made again after it breaks.
#[derive(Debug)]
pub(super) struct Link {
    pub url: String,
    channels: Vec<Channel>,
    calls: AtomicUsize,
    caller: CallerHeaders,
}

impl Link {
    pub fn new(url: &str, options: &ClientOptions) -> Result<Self> {
        let connections = options.connections;
        if !(1..=CONNECTIONS_MAX).contains(&connections) {
            return Err(invalid(format!(
                "cannot make {connections} connections; the limit is 1 to {CONNECTIONS_MAX}"
            )));
        }
        let uri = super::url::complete(url, options.has_tls_files())?;
        let url = uri.to_string().trim_end_matches('/').to_owned();
        let endpoint = endpoint(uri, &url, options)?;
        Ok(Self {
            url,
            channels: (0..connections).map(|_| endpoint.connect_lazy()).collect(),
            calls: AtomicUsize::new(0),
            caller: CallerHeaders::new(options)?,
        })
    }

    pub fn chunks(&self) -> ChunksClient<Transport> {
        ChunksClient::new(self.next_transport())
    }

    pub fn admin(&self) -> AdminClient<Transport> {
        AdminClient::new(self.next_transport())
    }

    #[cfg(feature = "s3")]
    pub fn keys(&self) -> chunkserver_proto::v1::keys_client::KeysClient<Transport> {
        chunkserver_proto::v1::keys_client::KeysClient::new(self.next_transport())
    }

    #[cfg(feature = "s3")]
    pub fn remotes(&self) -> chunkserver_proto::v1::remotes_client::RemotesClient<Transport> {
        chunkserver_proto::v1::remotes_client::RemotesClient::new(self.next_transport())
    }

    pub fn buckets(&self) -> BucketsClient<Transport> {
        BucketsClient::new(self.next_transport())
    }

    fn next_transport(&self) -> Transport {
        InterceptedService::new(self.next_channel(), self.caller.clone())
    }

    fn next_channel(&self) -> Channel {
        let index = self.calls.fetch_add(1, Ordering::Relaxed) % self.channels.len();
        self.channels[index].clone()
    }

    /// Starts a call of the `Chunks` service whose messages are encoded already.
    pub async fn start(&self, method: &str, body: Body) -> Result<Replies> {
        let request = http::Request::post(format!("/{SERVICE_NAME}/{method}"))
            .version(Version::HTTP_2)
            .header(TE, HeaderValue::from_static("trailers"))
            .header(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        let mut request = request
            .body(body)
            .expect("the path and the headers are valid");
        self.caller.add_to(request.headers_mut());
        let response = self.next_channel().oneshot(request).await;
        let replies = response.map_err(|error| Status::from_error(error.into()));
        replies
            .and_then(Replies::new)
            .map_err(|status| self.error(status))
    }

    /// Makes such a call, if it has one reply.
    pub async fn exchange<T: Message + Default>(&self, method: &str, body: Body) -> Result<T> {
        let reply = self.start(method, body).await?.only().await;
        reply.map_err(|status| self.error(status))
    }

    /// The server's own error, or else one that says what happened on the way.
    pub fn error(&self, status: Status) -> Error {
        if let Some(error) = messages::error::from_status(&status) {
            if error.kind() == ErrorKind::Unauthenticated && self.caller.token.is_none() {
                let url = &self.url;
                let message =
                    format!("{url} needs a token, and none was given; give one with --token-file");
                return Error::new(error.kind(), message);
            }
            return error;
        }
        let cause = status
            .source()
            .map_or_else(|| status.message().to_owned(), root_cause);
        let kind = match status.code() {
            Code::InvalidArgument | Code::Unimplemented => ErrorKind::InvalidArgument,
            Code::Unauthenticated => ErrorKind::Unauthenticated,
            Code::PermissionDenied => ErrorKind::PermissionDenied,
            _ => ErrorKind::Unavailable,
        };
        let message = match status.code() {
            Code::Unimplemented => {
                format!("{} does not have this call; upgrade the server", self.url)
            }
            _ => format!("no answer from {}: {cause}", self.url),
        };
        Error::new(kind, message).caused_by(status)
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn endpoint(uri: Uri, url: &str, options: &ClientOptions) -> Result<Endpoint> {
    let tls = match uri.scheme_str() {
        Some("https") => Some(super::tls::config(&uri, options)?),
        _ if options.has_tls_files() => {
            return Err(invalid(format!(
                "certificates were given, but {url} does not use TLS; write https://"
            )));
        }
        _ => None,
    };
    let endpoint = Endpoint::from(uri)
        .connect_timeout(options.connect_timeout)
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(messages::HTTP2_FRAME_BYTES_MAX)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    let Some(tls) = tls else { return Ok(endpoint) };
    endpoint.tls_config(tls).map_err(|error| {
        let cause = root_cause(&error);
        invalid(format!("cannot set up TLS for {url}: {cause}")).caused_by(error)
    })
}

/// What each call says of its caller.
#[derive(Clone, Debug)]
pub(super) struct CallerHeaders {
    /// The value is marked sensitive, which keeps it out of `Debug`.
    token: Option<HeaderValue>,
    is_gateway: bool,
}

impl CallerHeaders {
    fn new(options: &ClientOptions) -> Result<Self> {
        Ok(Self {
            token: options.token.as_ref().map(authorization).transpose()?,
            is_gateway: options.is_gateway,
        })
    }

    fn add_to(&self, headers: &mut HeaderMap) {
        headers.extend(self.token.clone().map(|token| (AUTHORIZATION, token)));
        if self.is_gateway {
            headers.insert(CALLER_HEADER, HeaderValue::from_static(GATEWAY_CALLER));
        }
    }
}

fn authorization(source: &TokenSource) -> Result<HeaderValue> {
    let token = match source {
        TokenSource::Given(token) => token.clone(),
        TokenSource::File(path) => (credentials::read_tokens(path)?.into_iter().next())
            .ok_or_else(|| invalid(format!("{} holds no token", path.display())))?,
    };
    match token.authorization().parse::<HeaderValue>() {
        Ok(mut value) if token.is_well_formed() => {
            value.set_sensitive(true);
            Ok(value)
        }
        _ => Err(invalid(credentials::TOKEN_RULE)),
    }
}

impl Interceptor for CallerHeaders {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let (metadata, extensions, ()) = request.into_parts();
        let mut headers = metadata.into_headers();
        self.add_to(&mut headers);
        let metadata = MetadataMap::from_headers(headers);
        Ok(Request::from_parts(metadata, extensions, ()))
    }
}
