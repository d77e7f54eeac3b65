//! Where the S3 front listens, and for whom.

use std::path::PathBuf;

use s3s::region::Region;

use crate::Result;
use crate::grpc::messages::invalid;
use crate::s3::{KeyFile, Keys};

/// Options of [`ServerOptions::s3`](crate::server::ServerOptions::s3).
#[derive(Clone, Debug)]
pub struct S3Options {
    pub(in crate::daemon) listen: String,
    keys_file: Option<PathBuf>,
    pub(super) region: String,
    pub(super) domain: Option<String>,
    encryption_key_file: Option<PathBuf>,
}

impl S3Options {
    /// Like [`without_keys_file`](Self::without_keys_file), and also to the keys in a TOML file.
    pub fn new(listen: impl Into<String>, keys_file: impl Into<PathBuf>) -> Self {
        Self {
            keys_file: Some(keys_file.into()),
            ..Self::without_keys_file(listen)
        }
    }

    /// Serves S3 on `HOST:PORT` to the keys that [`Client::create_key`](crate::Client::create_key)
    /// has made. Port 0 picks a free one.
    pub fn without_keys_file(listen: impl Into<String>) -> Self {
        Self {
            listen: listen.into(),
            keys_file: None,
            region: "us-east-1".into(),
            domain: None,
            encryption_key_file: None,
        }
    }

    /// The region that buckets are said to be in. Default: `us-east-1`.
    pub fn region(mut self, region: &str) -> Self {
        self.region = region.trim().into();
        self
    }

    /// Also takes the bucket from a host name such as `BUCKET.domain`. Default: only from the path.
    pub fn domain(mut self, domain: &str) -> Self {
        self.domain = Some(domain.trim().trim_matches('.').to_ascii_lowercase());
        self
    }

    /// Encrypts all new objects under the master key in this file, which holds 64 hexadecimal
    /// digits. From then on, a server without that key takes no puts. Default: no encryption.
    pub fn encryption_key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.encryption_key_file = Some(path.into());
        self
    }

    pub(in crate::daemon) fn read_master_keys(&self) -> Result<KeyFile> {
        let file = self.encryption_key_file.as_deref().map(KeyFile::read);
        file.unwrap_or_else(|| Ok(KeyFile::default()))
    }

    pub(in crate::daemon) fn read_keys(&self) -> Result<Keys> {
        let keys = self.keys_file.as_deref().map(Keys::read);
        Ok(keys.transpose()?.unwrap_or_default())
    }

    pub(in crate::daemon) fn check(&self) -> Result<()> {
        if self.region.parse::<Region>().is_err() {
            return Err(invalid(format!(
                "no request could be signed for the S3 region {:?}; give it a name of small \
                 letters, digits and hyphens",
                self.region
            )));
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if let Some(domain) = &self.domain
            && (domain.is_empty() || !domain.chars().all(is_allowed))
        {
            return Err(invalid(format!(
                "the S3 domain {domain:?} must be a name of letters, digits and characters of -_."
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::S3Options;

    #[test]
    fn a_region_that_no_signature_can_name_is_refused() {
        for (region, is_refused) in [("DC1", true), ("dc_1", true), ("", true), ("dc-1", false)] {
            let options = S3Options::without_keys_file("127.0.0.1:0").region(region);
            let error = options.check().err().map(|error| error.to_string());
            let names_it = error.map(|error| error.contains("S3 region"));
            assert_eq!(names_it, is_refused.then_some(true), "{region}");
        }
    }
}
