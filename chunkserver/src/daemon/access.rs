//! Who may call what: TLS, tokens and roles, and their reloading.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use subtle::ConditionallySelectable;
use tokio::sync::watch;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::WebPkiClientVerifier;

use super::ServerOptions;
use crate::audit::AuditLog;
use crate::grpc::messages::invalid;
use crate::grpc::server::Role;
use crate::runtime::credentials::{self, Token};
use crate::{Error, ErrorKind, Result};

/// The contents of the access files at one time.
pub(super) struct Access {
    pub tls: Option<ServerConfig>,
    grants: Grants,
    #[cfg(feature = "s3")]
    pub s3_keys: Arc<crate::s3::Keys>,
    #[cfg(feature = "s3")]
    pub master_keys: Arc<crate::s3::KeyFile>,
}

enum Grants {
    /// To whoever gets a connection.
    Everyone(Role),
    /// The authority's certificates are for S3 clients, and none was said to be good for gRPC.
    Nobody,
    Tokens(Vec<(Token, Role)>),
}

impl Access {
    /// All but the master keys.
    fn read(options: &ServerOptions) -> Result<Self> {
        let mut tokens = Vec::new();
        for (role, path) in &options.token_files {
            let in_file = credentials::read_tokens(path)?;
            tokens.extend(in_file.into_iter().map(|token| (token, *role)));
        }
        let grants = match (&options.client_ca, options.client_role) {
            _ if !options.token_files.is_empty() => Grants::Tokens(tokens),
            (Some(_), Some(role)) => Grants::Everyone(role),
            (Some(_), None) if options.serves_s3() => Grants::Nobody,
            // Without any credentials, the connection has checked who its user is.
            _ => Grants::Everyone(Role::Admin),
        };
        let tls = (options.tls.as_ref())
            .map(|(certificate, key)| tls(certificate, key, options.client_ca.as_deref()))
            .transpose()?;
        Ok(Self {
            tls,
            grants,
            #[cfg(feature = "s3")]
            master_keys: Arc::default(),
            #[cfg(feature = "s3")]
            s3_keys: match &options.s3 {
                Some(s3) => Arc::new(s3.read_keys()?),
                None => Arc::default(),
            },
        })
    }

    pub fn authorize(&self, headers: &HeaderMap, action: &str, needed: Role) -> Result<()> {
        let role = match &self.grants {
            Grants::Everyone(role) => *role,
            Grants::Tokens(tokens) => authenticate(tokens, headers)?,
            Grants::Nobody => {
                let message = "this server also serves S3, so a client certificate alone gives no \
                               gRPC role; give the server token files, or set tls_client_role";
                return Err(Error::new(ErrorKind::PermissionDenied, message));
            }
        };
        if role < needed {
            let message = format!("{action} needs the {needed} role, but the caller has {role}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    /// Without token files, whoever gets a connection may see the metrics and the status page.
    pub fn authorize_monitoring(&self, headers: &HeaderMap) -> Result<()> {
        match &self.grants {
            Grants::Tokens(tokens) => authenticate(tokens, headers).map(drop),
            Grants::Everyone(_) | Grants::Nobody => Ok(()),
        }
    }
}

/// Compares with every token, so that the time taken does not say which one is near.
fn authenticate(tokens: &[(Token, Role)], headers: &HeaderMap) -> Result<Role> {
    let refuse = |message| Error::new(ErrorKind::Unauthenticated, message);
    let presented = presented_token(headers).ok_or_else(|| {
        refuse("this server needs a token; send it as \"authorization: Bearer TOKEN\"")
    })?;
    // 0 stands for no match.
    let level = |role: Role| role as u8 + 1;
    let granted = |(token, role): &(Token, Role)| {
        u8::conditional_select(&0, &level(*role), token.matches(&presented))
    };
    let highest = tokens.iter().map(granted).max();
    [Role::Monitor, Role::Read, Role::Write, Role::Admin]
        .into_iter()
        .find(|role| Some(level(*role)) == highest)
        .ok_or_else(|| refuse("the token is not in any of this server's token files"))
}

/// A bearer token, or the password of basic authentication, which is all that a browser can send.
fn presented_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let value = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, credential) = value.trim().split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credential.trim().into());
    }
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let pair = BASE64_STANDARD.decode(credential.trim()).ok()?;
    Some(pair.splitn(2, |&byte| byte == b':').nth(1)?.into())
}

fn tls(certificate: &Path, key: &Path, client_ca: Option<&Path>) -> Result<ServerConfig> {
    let provider = credentials::provider();
    let (chain, private_key) = credentials::read_identity(certificate, key)?;
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let authorities = Arc::new(credentials::read_authorities(path)?);
            WebPkiClientVerifier::builder_with_provider(authorities, provider.clone())
                .build()
                .map_err(|error| {
                    invalid(format!("cannot use {}: {error}", path.display())).caused_by(error)
                })?
        }
    };
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider supports TLS 1.2 or 1.3")
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, private_key)
        .map_err(|error| {
            let certificate = certificate.display();
            let key = key.display();
            let message =
                format!("cannot use the certificate {certificate} with the key {key}: {error}");
            invalid(message).caused_by(error)
        })
}

/// Makes a running server read its certificates, tokens and S3 keys again, and reopen its audit log.
#[derive(Clone)]
pub struct Reloader {
    options: Arc<ServerOptions>,
    access: watch::Sender<Access>,
    pub(super) audit_log: Option<AuditLog>,
}

impl Reloader {
    pub(super) fn new(options: Arc<ServerOptions>) -> Result<Self> {
        let access = Access::read(&options)?;
        // A reload may revoke every token, but to start with none is a mistake.
        if matches!(&access.grants, Grants::Tokens(tokens) if tokens.is_empty()) {
            let path = options.token_files[0].1.display();
            return Err(invalid(format!(
                "{path} holds no token, so no client could connect; write one a line"
            )));
        }
        let access = watch::Sender::new(access);
        let audit_log = options.audit_log.as_deref().map(AuditLog::open);
        let reloader = Self {
            audit_log: audit_log.transpose()?,
            options,
            access,
        };
        reloader.read_master_keys()?;
        Ok(reloader)
    }

    fn read_master_keys(&self) -> Result<()> {
        #[cfg(feature = "s3")]
        if let Some(s3) = &self.options.s3 {
            let keys = Arc::new(s3.read_master_keys()?);
            (self.access).send_modify(|access| access.master_keys = keys);
        }
        Ok(())
    }

    /// Reopens the audit log, and reads all the other files again. If any of those is unusable,
    /// the server keeps the old contents of all. Only the master keys are read, or kept, by themselves.
    ///
    /// New tokens and keys count from the next call. Under mutual TLS, clients are asked to connect
    /// again, so that their certificates are checked anew. Calls in progress go on.
    pub fn reload(&self) -> Result<()> {
        self.audit_log.iter().for_each(AuditLog::reopen);
        let keeping = |what: &str, error: Error| {
            Error::new(
                error.kind(),
                format!("{error}; the old {what} stay in force"),
            )
            .caused_by(error)
        };
        let master_keys = self
            .read_master_keys()
            .map_err(|error| keeping("master keys", error));
        let new = Access::read(&self.options)
            .map_err(|error| keeping("certificates, tokens and S3 keys", error))?;
        self.access.send_modify(|access| {
            *access = Access {
                #[cfg(feature = "s3")]
                master_keys: access.master_keys.clone(),
                ..new
            }
        });
        master_keys
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Access> {
        self.access.subscribe()
    }
}

impl fmt::Debug for Reloader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reloader").finish_non_exhaustive()
    }
}

#[cfg(all(test, feature = "s3"))]
mod tests {
    use std::fs;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::server::S3Options;

    #[test]
    fn an_unusable_master_key_file_keeps_no_removed_s3_key_in_force() {
        let [keys, master] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let key = |name| {
            format!(
                "[[key]]\naccess_key = '{name}'\nsecret_key = '0123456789abcdefghij'\nrole = 'read'"
            )
        };
        fs::write(&keys, key("removed")).unwrap();
        fs::write(&master, "0123456789abcdef".repeat(4)).unwrap();
        let s3 = S3Options::new("127.0.0.1:0", keys.path()).encryption_key_file(master.path());
        let reloader = Reloader::new(Arc::new(ServerOptions::new().s3(s3))).unwrap();
        let master_keys = reloader.access.borrow().master_keys.clone();
        let s3_keys = reloader.access.borrow().s3_keys.clone();

        fs::write(&keys, key("added")).unwrap();
        fs::write(&master, "oops").unwrap();
        assert!(reloader.reload().is_err());
        let access = reloader.access.borrow();
        assert!(!Arc::ptr_eq(&access.s3_keys, &s3_keys));
        assert!(Arc::ptr_eq(&access.master_keys, &master_keys));
    }
}
