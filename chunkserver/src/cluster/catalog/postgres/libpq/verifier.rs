//! Checks a server's certificate as far as `sslmode` asks.
//!
//! PostgreSQL's manual has operators make certificates that rustls alone refuses: a self-signed one
//! that is its own authority, and that names its host only in its common name.

use std::path::Path;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::ID_CE_SUBJECT_ALT_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::{Certificate, TbsCertificate, Version};

use crate::Result;
use crate::runtime::credentials;

/// Whom a server's certificate must come from.
#[derive(Debug)]
pub struct Trust {
    authorities: RootCertStore,
    /// The certificates in the file. A server may show one of them as its own.
    listed: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

impl Trust {
    pub fn file(path: &Path, checks_name: bool) -> Result<Self> {
        Ok(Self {
            authorities: credentials::read_authorities(path)?,
            listed: credentials::read_certificates(path)?,
            checks_name,
        })
    }

    /// Anyone can get a certificate from a public authority, so the name is always checked.
    pub fn system() -> Result<Self> {
        Ok(Self {
            authorities: credentials::trusted(None)?,
            listed: Vec::new(),
            checks_name: true,
        })
    }
}

#[derive(Debug)]
pub struct Verifier {
    /// Without it, any certificate will do.
    trust: Option<Trust>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(trust: Option<Trust>) -> Self {
        let algorithms = credentials::provider().signature_verification_algorithms;
        Self { trust, algorithms }
    }
}

fn fields(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, Error> {
    let parsed = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate)
}

fn check_dates(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// The common name counts only in a certificate without a `subjectAltName`.
fn has_common_name(fields: &TbsCertificate, host: &str) -> bool {
    let mut extensions = fields.extensions.iter().flatten();
    if extensions.any(|extension| extension.extn_id == ID_CE_SUBJECT_ALT_NAME) {
        return false;
    }
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    let name = attributes.find(|attribute| attribute.oid == COMMON_NAME);
    name.is_some_and(|name| name.value.value().eq_ignore_ascii_case(host.as_bytes()))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        let fields = fields(certificate)?;
        if trust.listed.iter().any(|listed| listed == certificate) {
            check_dates(&fields, now)?;
        } else if fields.version != Version::V3 {
            let cause = "its certificate is older than X.509 version 3, and cannot be verified; \
                         issue it again, with a subjectAltName";
            return Err(Error::General(cause.into()));
        } else {
            verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(certificate)?,
                &trust.authorities,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if trust.checks_name && !has_common_name(&fields, &host.to_str()) {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // Given the whole certificate, rustls would refuse one of X.509 version 1.
        let key = fields(certificate)?.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{CertificateParams, DnType, KeyPair, date_time_ymd};

    use super::*;

    /// Checks a listed certificate with the common name `common`, which is valid in the 2020s.
    fn accepts(alternatives: &[&str], host: &str, year: u64) -> bool {
        let alternatives = Vec::from_iter(alternatives.iter().map(ToString::to_string));
        let mut wanted = CertificateParams::new(alternatives).unwrap();
        wanted.distinguished_name.push(DnType::CommonName, "common");
        wanted.not_before = date_time_ymd(2020, 1, 1);
        wanted.not_after = date_time_ymd(2030, 1, 1);
        let made = wanted.self_signed(&KeyPair::generate().unwrap()).unwrap();
        let verifier = Verifier::new(Some(Trust {
            authorities: RootCertStore::empty(),
            listed: vec![made.der().clone()],
            checks_name: true,
        }));
        let now = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 365 * 86_400));
        let host = host.try_into().unwrap();
        let outcome = verifier.verify_server_cert(made.der(), &[], &host, &[], now);
        outcome.is_ok()
    }

    #[test]
    fn a_listed_certificate_still_needs_its_dates_and_its_name() {
        assert!(accepts(&[], "Common", 2025));
        assert!(!accepts(&[], "common", 2019));
        assert!(!accepts(&[], "common", 2031));
        assert!(!accepts(&[], "other", 2025));
        assert!(accepts(&["other"], "other", 2025));
        assert!(!accepts(&["other"], "common", 2025));
    }
}
