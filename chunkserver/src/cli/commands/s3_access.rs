//! The key for another S3 server, which comes from the environment so that `ps` does not show it.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};
use chunkserver::s3::S3Access;

use crate::cli::usage::Usage;

/// Reads the variables that start with `prefix`, as in `AWS_ACCESS_KEY_ID`. `whose` says what
/// they are for. Without `authorities`, the file in `CA_BUNDLE` is trusted if there is one.
pub(super) fn from_environment(
    url: &str,
    prefix: &str,
    whose: &str,
    authorities: Option<&Path>,
) -> Result<S3Access> {
    let variable = |name| {
        let value = env::var(format!("{prefix}_{name}")).ok()?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    };
    let key = variable("ACCESS_KEY_ID").zip(variable("SECRET_ACCESS_KEY"));
    let (access_key, secret_key) = key.ok_or_else(|| {
        Usage(format!(
            "set {prefix}_ACCESS_KEY_ID and {prefix}_SECRET_ACCESS_KEY to a key of {whose}"
        ))
    })?;
    let mut access = S3Access::new(url, access_key, secret_key);
    access.session_token = variable("SESSION_TOKEN");
    access.region = variable("REGION").or(variable("DEFAULT_REGION"));
    let is_plain = url.trim().to_ascii_lowercase().starts_with("http:");
    let bundle = variable("CA_BUNDLE").filter(|_| !is_plain);
    if let Some(path) = authorities.or(bundle.as_deref().map(Path::new)) {
        let text = std::fs::read_to_string(path);
        access.authorities = Some(text.with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok(access)
}
