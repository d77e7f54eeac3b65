//! Reads tokens, certificates and keys. No error here quotes a file's contents.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use subtle::{Choice, ConstantTimeEq};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{self, InconsistentKeys, RootCertStore};

use crate::api::invalid;
use crate::{Error, Result};

/// A bearer token. It has no `Display`, and its `Debug` hides it.
#[derive(Clone)]
pub(crate) struct Token(String);

impl Token {
    pub fn new(text: &str) -> Self {
        Self(text.trim().into())
    }

    /// Whether it can travel in an HTTP header as it is.
    pub fn is_well_formed(&self) -> bool {
        (1..=4096).contains(&self.0.len()) && self.0.bytes().all(|byte| byte.is_ascii_graphic())
    }

    /// Compares in a time that depends only on the lengths.
    pub fn matches(&self, candidate: &[u8]) -> Choice {
        self.0.as_bytes().ct_eq(candidate)
    }

    pub fn authorization(&self) -> String {
        format!("Bearer {}", self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

pub(crate) const TOKEN_RULE: &str =
    "a token is 1 to 4,096 visible ASCII characters, without spaces";

/// The kinds of key that the default provider can sign and verify with.
pub(crate) const KEY_RULE: &str =
    "use ECDSA P-256 or P-384 (not P-521), Ed25519, or RSA of 2,048 to 4,096 bits";

/// The one that an embedder has installed, or else ring, as in tonic.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds far faster"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    let installed = CryptoProvider::get_default().cloned();
    installed.unwrap_or_else(|| Arc::new(ring::default_provider()))
}

fn unusable(path: &Path, cause: impl fmt::Display) -> Error {
    invalid(format!("cannot use {}: {cause}", path.display()))
}

/// Reads a file that holds secrets. Refuses one that all users may read or write.
pub(crate) fn read_secret(path: &Path) -> Result<String> {
    let file = open(path)?;
    let metadata = file.metadata().map_err(|error| unreadable(path, error))?;
    if metadata.is_file() && metadata.mode() & 0o006 != 0 {
        let mode = metadata.mode() & 0o777;
        let cause = format!(
            "it holds secrets, and its mode {mode:04o} opens it to all users; chmod it to 600, \
             or to 640 with a group that is only for its reader"
        );
        return Err(unusable(path, cause));
    }
    read_all(path, file)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_all(path, open(path)?)
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    unusable(path, &error).caused_by(error)
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| unreadable(path, error))
}

fn read_all(path: &Path, mut file: File) -> Result<String> {
    let mut text = String::new();
    let read = file.read_to_string(&mut text);
    read.map_err(|error| unreadable(path, error))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// One token a line. Blank lines, and those that start with `#`, are skipped.
pub(crate) fn read_tokens(path: &Path) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(read_secret(path)?.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let token = Token::new(line);
        if !token.is_well_formed() {
            return Err(unusable(path, format_args!("line {number}: {TOKEN_RULE}")));
        }
        tokens.push(token);
    }
    Ok(tokens)
}

pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_text(path)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(unusable(path, "it holds no whole certificate in PEM form")),
    }
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_secret(path)?.as_bytes())
        .map_err(|_| unusable(path, "it holds no unencrypted private key in PEM form"))
}

/// A certificate chain, and the private key of its first certificate.
pub(crate) fn read_identity(
    chain_path: &Path,
    key_path: &Path,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let (chain, key) = (read_certificates(chain_path)?, read_key(key_path)?);
    let signer = provider().key_provider.load_private_key(key.clone_key());
    let signer = signer.map_err(|_| {
        unusable(
            key_path,
            format_args!("the key is damaged, or of a kind that is not supported; {KEY_RULE}"),
        )
    })?;
    let compare = |certificate: &CertificateDer<'static>| {
        CertifiedKey::new(vec![certificate.clone()], signer.clone()).keys_match()
    };
    let key_name = key_path.display();
    let cause = match (
        compare(&chain[0]),
        chain.iter().position(|one| compare(one).is_ok()),
    ) {
        // Some providers cannot tell a key's public half.
        (Ok(()) | Err(rustls::Error::InconsistentKeys(InconsistentKeys::Unknown)), _) => {
            return Ok((chain, key));
        }
        (_, Some(index)) => format!(
            "the chain is in the wrong order: the certificate for the key {key_name} is number {}; \
             put it first, and its issuers after it",
            index + 1
        ),
        (Err(rustls::Error::InconsistentKeys(_)), None) => format!(
            "none of its certificates is for the key {key_name}; give the key that the \
             certificate was issued for"
        ),
        (Err(error), None) => format!(
            "its first certificate is damaged, or older than X.509 version 3 ({error}); issue it \
             again, with a subjectAltName"
        ),
    };
    Err(unusable(chain_path, cause))
}

pub(crate) fn read_authorities(path: &Path) -> Result<RootCertStore> {
    let mut authorities = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        authorities
            .add(certificate)
            .map_err(|error| unusable(path, error))?;
    }
    Ok(authorities)
}

/// The authorities in a file, or else the system's.
pub(crate) fn trusted(file: Option<&Path>) -> Result<RootCertStore> {
    if let Some(path) = file {
        return read_authorities(path);
    }
    let mut system = RootCertStore::empty();
    system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(system)
}
