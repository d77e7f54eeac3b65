//! Where the S3 front listens, and for whom.

use std::path::PathBuf;

use s3s::region::Region;

use crate::Result;
use crate::grpc::messages::invalid;
use crate::s3::Keys;

/// Options of [`ServerOptions::s3`](crate::server::ServerOptions::s3).
#[derive(Clone, Debug)]
pub struct S3Options {
    pub(in crate::daemon) listen: String,
    keys_file: PathBuf,
    pub(super) region: String,
    pub(super) domain: Option<String>,
}

impl S3Options {
    /// Serves S3 on `HOST:PORT` to the keys in a TOML file. Port 0 picks a free one.
    pub fn new(listen: impl Into<String>, keys_file: impl Into<PathBuf>) -> Self {
        Self {
            listen: listen.into(),
            keys_file: keys_file.into(),
            region: "us-east-1".into(),
            domain: None,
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

    pub(in crate::daemon) fn read_keys(&self) -> Result<Keys> {
        Keys::read(&self.keys_file)
    }

    /// A reload may revoke every key, but to start with none is a mistake.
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
        if self.read_keys()?.is_empty() {
            let path = self.keys_file.display();
            return Err(invalid(format!(
                "{path} holds no key, so no S3 client could connect; add what `chunkserver s3-key` prints"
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
            // The check of the keys comes later, and fails too.
            let options = S3Options::new("127.0.0.1:0", "").region(region);
            let error = options.check().unwrap_err().to_string();
            assert_eq!(error.contains("S3 region"), is_refused, "{error}");
        }
    }
}
