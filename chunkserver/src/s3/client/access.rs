//! What it takes to reach another server.

use std::fmt;

use http::Uri;

use crate::api::invalid;

/// The address of an S3 server, and a key for it.
#[derive(Clone)]
#[non_exhaustive]
pub struct S3Access {
    /// Such as `https://storage-2:7422`, without a bucket.
    pub url: String,
    /// What requests name the key by.
    pub access_key: String,
    /// What requests are signed with.
    pub secret_key: String,
    /// For a temporary key.
    pub session_token: Option<String>,
    /// Needed only if the server does not name its region when it refuses another.
    pub region: Option<String>,
    /// The certificates to trust, as PEM. `None` trusts those of the system.
    pub authorities: Option<String>,
}

impl S3Access {
    /// With a key that needs no session token.
    pub fn new(
        url: impl Into<String>,
        access_key: impl Into<String>,
        secret_key: impl Into<String>,
    ) -> Self {
        Self {
            url: url.into(),
            access_key: access_key.into(),
            secret_key: secret_key.into(),
            session_token: None,
            region: None,
            authorities: None,
        }
    }

    /// The URL in the one form that names its server. No error quotes it, as it may hold a secret.
    pub(in crate::s3) fn origin(&self) -> crate::Result<String> {
        let form = || invalid("an S3 server's URL is https://HOST[:PORT] or http://HOST[:PORT]");
        let uri: Uri = self.url.trim().parse().map_err(|_| form())?;
        let (scheme, usual_port) = match uri.scheme_str() {
            Some("http") => ("http", ":80"),
            Some("https") => ("https", ":443"),
            _ => return Err(form()),
        };
        let authority = uri.authority().ok_or_else(form)?;
        if authority.as_str().contains('@') {
            return Err(invalid(
                "an S3 server's URL holds no key; that comes from the environment",
            ));
        }
        if authority.host().is_empty()
            || (authority.port().is_none() && authority.as_str() != authority.host())
        {
            return Err(form());
        }
        if !uri.path().trim_matches('/').is_empty() || uri.query().is_some() {
            return Err(invalid(
                "an S3 server's URL has no path; buckets are named apart from it",
            ));
        }
        let host = authority.as_str().to_ascii_lowercase();
        let host = host.strip_suffix(usual_port).unwrap_or(&host);
        Ok(format!("{scheme}://{host}"))
    }
}

impl fmt::Debug for S3Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("S3Access");
        fields
            .field("access_key", &self.access_key)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_has_one_form_and_a_wrong_one_is_not_quoted() {
        let origin = |url| S3Access::new(url, "", "").origin();
        for url in [" HTTPS://Site:443/ ", "https://site"] {
            assert_eq!(origin(url).unwrap(), "https://site");
        }
        assert_eq!(origin("http://[::1]:443").unwrap(), "http://[::1]:443");
        for url in [
            "site:7422",
            "s3://site",
            "http://site/box",
            "http://a:site@b",
            "http://site:99999",
        ] {
            assert!(
                !origin(url).unwrap_err().to_string().contains("site"),
                "{url}"
            );
        }
    }
}
