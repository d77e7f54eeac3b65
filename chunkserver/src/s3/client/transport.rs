//! How signed requests reach another server.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::{Request, Response};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use s3s::{Body, StdError};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::S3Access;
use crate::Result;
use crate::api::invalid;
use crate::runtime::credentials;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Servers close idle connections after about 20 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

#[async_trait]
pub(crate) trait Transport: Send + Sync {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, StdError>;
}

/// Makes the transport for a server. A simulation has one of its own.
pub(crate) type Connect = Arc<dyn Fn(&S3Access) -> Result<Arc<dyn Transport>> + Send + Sync>;

#[async_trait]
impl Transport for Client<HttpsConnector<HttpConnector>, Body> {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, StdError> {
        Ok(self.request(request).await?.map(Into::into))
    }
}

fn authorities(access: &S3Access) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    match &access.authorities {
        _ if access.origin()?.starts_with("http:") => {}
        None => return credentials::trusted(None),
        Some(pem) => {
            store.add_parsable_certificates(
                CertificateDer::pem_slice_iter(pem.as_bytes()).flatten(),
            );
            if store.is_empty() {
                return Err(invalid(
                    "the file of authorities holds no certificate in PEM form",
                ));
            }
        }
    }
    Ok(store)
}

/// HTTP/1.1, with TLS if the URL asks for that. It connects with its first request.
pub(crate) fn connect(access: &S3Access) -> Result<Arc<dyn Transport>> {
    let tls = ClientConfig::builder_with_provider(credentials::provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has the usual versions")
        .with_root_certificates(authorities(access)?)
        .with_no_client_auth();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls);
    let connector = connector.https_or_http().enable_http1().wrap_connector(tcp);
    let client: Client<_, Body> = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(connector);
    Ok(Arc::new(client))
}
