//! A client's TLS settings, and finding out why a handshake fails.

use std::io;
use std::sync::Arc;

use http::Uri;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, AlertDescription, CertificateError, ClientConfig, RootCertStore};
use tonic::transport::{ClientTlsConfig, Identity};

use super::options::ClientOptions;
use crate::Result;
use crate::runtime::credentials::{self, KEY_RULE};

pub(super) fn config(uri: &Uri, options: &ClientOptions) -> Result<ClientTlsConfig> {
    let tls = ClientTlsConfig::new()
        .domain_name(host(uri))
        .trust_anchors(authorities(options)?.roots)
        .timeout(options.connect_timeout);
    let Some((certificate, key)) = &options.identity_files else {
        return Ok(tls);
    };
    // Checked here first, because tonic's errors name neither the file nor the fault.
    credentials::read_identity(certificate, key)?;
    Ok(tls.identity(Identity::from_pem(
        credentials::read_text(certificate)?,
        credentials::read_secret(key)?,
    )))
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn authorities(options: &ClientOptions) -> Result<RootCertStore> {
    credentials::trusted(options.ca_file.as_deref())
}

/// Says why TLS fails with a server, and what to do. `None` if TLS is not the trouble.
///
/// It takes a handshake of its own. Under TLS 1.3 a server refuses a client's certificate after
/// the client has begun to send, so a call often sees no more than a closed connection.
pub(super) async fn diagnose(url: &str, options: &ClientOptions) -> Option<String> {
    let uri = url.parse().ok();
    let uri = uri.filter(|uri: &Uri| uri.scheme_str() == Some("https"))?;
    let builder = ClientConfig::builder_with_provider(credentials::provider())
        .with_safe_default_protocol_versions()
        .ok()?
        .with_root_certificates(authorities(options).ok()?);
    let mut config = match &options.identity_files {
        Some((certificate, key)) => {
            let (chain, key) = credentials::read_identity(certificate, key).ok()?;
            builder.with_client_auth_cert(chain, key).ok()?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec!["h2".into()];
    let greeting = tokio::time::timeout(options.connect_timeout, await_greeting(&uri, config));
    let error = greeting.await.ok()?.err()?;
    explain(error.get_ref()?.downcast_ref()?, host(&uri), options)
}

/// Connects, and waits for the first byte of HTTP/2. It sends nothing but the handshake.
async fn await_greeting(uri: &Uri, config: ClientConfig) -> io::Result<u8> {
    let name = ServerName::try_from(host(uri).to_owned()).map_err(io::Error::other)?;
    let socket = TcpStream::connect((host(uri), uri.port_u16().unwrap_or(443))).await?;
    let connector = TlsConnector::from(Arc::new(config));
    connector.connect(name, socket).await?.read_u8().await
}

fn explain(error: &rustls::Error, host: &str, options: &ClientOptions) -> Option<String> {
    use AlertDescription as Alert;
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let own = options
        .identity_files
        .as_ref()
        .map(|(certificate, _)| certificate.display());
    Some(match (error, own) {
        (InvalidCertificate(error), _) => format!("its certificate {}", fault(error, host, options)),
        (InvalidMessage(_), _) => "it does not use TLS; write http://, and leave out --tls-ca and --tls-cert".into(),
        (AlertReceived(Alert::CertificateRequired), None) => {
            "it needs a client certificate, and none was given; give one with --tls-cert and --tls-key".into()
        }
        (AlertReceived(Alert::CertificateExpired), Some(own)) => format!(
            "it refuses the certificate {own} as expired, or not valid yet; renew it, or correct \
             the server's clock"
        ),
        (
            AlertReceived(
                Alert::UnknownCA
                | Alert::DecryptError
                | Alert::BadCertificate
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate,
            ),
            Some(own),
        ) => format!(
            "it refuses the certificate {own}; give --tls-cert a client certificate from the \
             authority in the server's tls_client_ca, followed by any intermediate ones, and \
             none of them signed with a P-521 key"
        ),
        _ => return None,
    })
}

/// What is wrong with a server's certificate.
fn fault(error: &CertificateError, host: &str, options: &ClientOptions) -> String {
    use CertificateError::{
        BadSignature, Expired, ExpiredContext, NotValidForName, NotValidForNameContext,
        NotValidYet, NotValidYetContext, UnknownIssuer, UnsupportedSignatureAlgorithmContext,
        UnsupportedSignatureAlgorithmForPublicKeyContext,
    };

    match error {
        UnknownIssuer | BadSignature => {
            let trusted = options.ca_file.as_ref().map_or_else(
                || "that this system trusts".into(),
                |path| format!("in {}", path.display()),
            );
            format!(
                "is not from an authority {trusted}; give its authority with --tls-ca, and see \
                 that the server's tls_cert holds any intermediate certificates"
            )
        }
        NotValidForName | NotValidForNameContext { .. } => {
            format!(
                "is not for {host}; connect by a name in its subjectAltName, or issue it again with this one"
            )
        }
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
            "has expired, or is not valid yet; renew it, or correct this host's clock".into()
        }
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            format!("is signed in a way that is not supported; for the authority's key, {KEY_RULE}")
        }
        other => {
            format!("cannot be used ({other}); it must be a server's, and not an authority's own")
        }
    }
}
