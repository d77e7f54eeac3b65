//! The headers with which a browser lets a page of another origin send a request, and read its
//! reply. They give no access: the request itself is judged like any other.

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, AUTHORIZATION, ORIGIN, VARY,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use s3s::Body;

use crate::s3::calls::Context;
use crate::s3::error::{Refusal, Result};
use crate::s3::model::cors::CorsRule;

pub(super) const OPERATION: &str = "Preflight";
/// Keeps a cache from giving one origin the reply that was meant for another, or for none.
const VARIES_BY: &str = "Origin, Access-Control-Request-Headers, Access-Control-Request-Method";

/// What a page wants to do.
struct Wish<'a> {
    origin: &'a str,
    method: &'a str,
    headers: Vec<&'a str>,
}

impl<'a> Wish<'a> {
    /// `None` unless the request has an origin and, if it is a preflight, names a method.
    fn of(head: &'a Parts) -> Option<Self> {
        let text = |name| head.headers.get(name)?.to_str().ok();
        let mut wish = Self {
            origin: text(ORIGIN)?,
            method: head.method.as_str(),
            headers: Vec::new(),
        };
        if head.method == Method::OPTIONS {
            wish.method = text(ACCESS_CONTROL_REQUEST_METHOD)?;
            let names = text(ACCESS_CONTROL_REQUEST_HEADERS).unwrap_or_default();
            let names = names.split(',').map(str::trim);
            wish.headers.extend(names.filter(|name| !name.is_empty()));
        }
        Some(wish)
    }

    /// The headers that allow it, if a rule of the bucket does.
    async fn allowance(&self, context: &Context, bucket: &str) -> Result<Option<HeaderMap>> {
        let rules = retrying!(async {
            match context.policies.find_bucket(bucket, false).await? {
                Some(bucket) => context.cors_rules.get(&*context.backend, &bucket).await,
                None => Ok(None),
            }
        })?;
        let rule =
            (rules.as_ref()).and_then(|rules| rules.find(self.origin, self.method, &self.headers));
        Ok(rule.map(|rule| self.headers_by(rule)))
    }

    fn headers_by(&self, rule: &CorsRule) -> HeaderMap {
        let is_for_all = rule.origins.iter().any(|origin| origin == "*");
        let origin = if is_for_all { "*" } else { self.origin };
        let credentials = if is_for_all { "" } else { "true" };
        let max_age = rule.max_age_seconds.map(|seconds| seconds.to_string());
        let mut headers = HeaderMap::new();
        for (name, text) in [
            (ACCESS_CONTROL_ALLOW_ORIGIN, origin.into()),
            (ACCESS_CONTROL_ALLOW_CREDENTIALS, credentials.into()),
            (ACCESS_CONTROL_ALLOW_METHODS, rule.methods.join(", ")),
            (ACCESS_CONTROL_ALLOW_HEADERS, self.headers.join(", ")),
            (
                ACCESS_CONTROL_EXPOSE_HEADERS,
                rule.exposed_headers.join(", "),
            ),
            (ACCESS_CONTROL_MAX_AGE, max_age.unwrap_or_default()),
        ] {
            if let Some(value) = HeaderValue::try_from(text).ok().filter(|v| !v.is_empty()) {
                headers.insert(name, value);
            }
        }
        headers
    }
}

/// Answers an OPTIONS, with which a browser asks before it sends a request. It has no signature.
pub(super) async fn preflight(
    context: &Context,
    head: &Parts,
    bucket: Option<&str>,
) -> Result<Response<Body>> {
    let (wish, bucket) = Wish::of(head).zip(bucket).ok_or_else(|| {
        let message = "an OPTIONS needs a bucket, an Origin and an Access-Control-Request-Method";
        Refusal::custom(StatusCode::BAD_REQUEST, "BadRequest", message)
    })?;
    let headers = wish.allowance(context, bucket).await?.ok_or_else(|| {
        let message = "no CORS rule of the bucket allows this origin, method and headers";
        Refusal::custom(StatusCode::FORBIDDEN, "AccessForbidden", message)
    })?;
    let mut response = Response::new(Body::empty());
    *response.headers_mut() = headers;
    Ok(response)
}

/// What to add to the reply to a request, also if that is a refusal. Only a request with an origin
/// costs a lookup.
pub(super) async fn reply_headers(
    context: &Context,
    head: &Parts,
    bucket: impl FnOnce() -> Option<String>,
) -> HeaderMap {
    let wish = Wish::of(head);
    let mut headers = HeaderMap::new();
    if let Some(wish) = wish.as_ref().filter(|_| head.method != Method::OPTIONS)
        && let Some(bucket) = bucket()
        // If the rules cannot be read, the browser keeps the reply from the page.
        && let Ok(Some(allowance)) = Box::pin(wish.allowance(context, &bucket)).await
    {
        headers = allowance;
    }
    // A link or an image has no origin, and its reply may be cached for a later script.
    if wish.is_some() || !head.headers.contains_key(AUTHORIZATION) {
        headers.insert(VARY, HeaderValue::from_static(VARIES_BY));
    }
    headers
}
