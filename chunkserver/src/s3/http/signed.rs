//! The step between checking a request's signature and decoding it.
//!
//! `s3s` refuses many headers that HTTP allows, such as `Expires: 0` or a list of ranges. They are
//! signed, so they cannot be taken out beforehand. A request therefore passes through `s3s` twice:
//! once for its signature, and then without those headers, which the calls read for themselves.

use std::sync::Arc;

use async_trait::async_trait;
use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap, Method, Request, Response, Uri};
use s3s::region::Region;
use s3s::route::S3Route;
use s3s::service::S3Service;
use s3s::{Body, S3Request, S3Response, S3Result};

use super::exchange::{Exchange, Link, Resources};
use crate::s3::calls::{CONTENT_HEADERS, Context, Received};
use crate::s3::error::Result;

/// The second pass sees no header whose name starts with one of these or of [`CONTENT_HEADERS`].
/// Keys for encryption are among them, because `s3s` quotes a header that it refuses.
const WITHHELD_HEADERS: [&str; 9] = [
    "authorization",
    "if-",
    "range",
    "x-amz-copy-source-if-",
    "x-amz-copy-source-server-side-encryption-customer-key",
    "x-amz-meta-",
    "x-amz-server-side-encryption-customer-key",
    "x-amz-tagging",
    "x-amz-website-",
];
const WITHHELD_PARAMETERS: [&str; 2] = ["X-Amz-Signature", "response-"];

/// Takes every request that has a right signature or none, and hands it to the `decoder`.
#[derive(Clone)]
pub(super) struct SecondPass {
    pub decoder: S3Service,
    pub context: Arc<Context>,
    pub resources: Arc<Resources>,
}

#[async_trait]
impl S3Route for SecondPass {
    fn is_match(&self, _: &Method, _: &Uri, _: &HeaderMap, _: &mut Extensions) -> bool {
        true
    }

    /// The second pass decides that, once it knows the operation.
    async fn check_access(&self, _: &mut S3Request<Body>) -> S3Result<()> {
        Ok(())
    }

    async fn call(&self, request: S3Request<Body>) -> S3Result<S3Response<Body>> {
        let response = self.decode(self.reduce(request).await?).await?;
        let (head, output) = response.into_parts();
        Ok(S3Response {
            output,
            status: Some(head.status),
            headers: head.headers,
            extensions: head.extensions,
        })
    }
}

impl SecondPass {
    /// The request for the second pass. It holds the whole one as a [`Received`].
    async fn reduce(&self, whole: S3Request<Body>) -> Result<Request<Body>> {
        let key = match &whole.credentials {
            Some(credentials) => Some(self.context.keyring.get(&credentials.access_key).await?),
            None => None,
        };
        let link = whole.extensions.get::<Link>().expect("the front adds it");
        let caller = link.caller(key);
        let exchange = whole.extensions.get::<Exchange>();
        let xml = exchange.map(|exchange| exchange.0.lock().kept_xml.clone());

        let mut request = Request::new(whole.input);
        *request.method_mut() = whole.method;
        *request.extensions_mut() = whole.extensions;
        let received = Received {
            caller,
            uri: whole.uri,
            headers: whole.headers,
            trailers: whole.trailing_headers,
            xml: xml.unwrap_or_default(),
            is_form: false,
        };
        reduced(request, received)
    }

    /// Answers a request that has been [`reduced`].
    pub async fn decode(&self, request: Request<Body>) -> Result<Response<Body>> {
        let response = self.decoder.call(request).await;
        response.map_err(|error| refusal!(InternalError, "{error:?}"))
    }
}

/// Gives a request what the second pass may see of the URL and the headers that were `received`.
pub(super) fn reduced(mut request: Request<Body>, received: Received) -> Result<Request<Body>> {
    for (name, value) in &received.headers {
        if !is_withheld(name.as_str(), request.method()) {
            request.headers_mut().append(name, value.clone());
        }
    }
    *request.uri_mut() = reduce_uri(&received.uri)?;
    request.extensions_mut().insert(Arc::new(received));
    Ok(request)
}

fn is_withheld(header: &str, method: &Method) -> bool {
    // DeleteObject shares its one ETag with DeleteObjects, which has it from `s3s`.
    let is_for_delete = method == Method::DELETE && header == "if-match";
    let mut starts = WITHHELD_HEADERS.iter().chain(&CONTENT_HEADERS);
    !is_for_delete && starts.any(|start| header.starts_with(start))
}

fn reduce_uri(uri: &Uri) -> Result<Uri> {
    let Some(query) = uri.query() else {
        return Ok(uri.clone());
    };
    let is_kept = |pair: &&str| {
        !WITHHELD_PARAMETERS
            .iter()
            .any(|start| pair.starts_with(start))
    };
    let kept = Vec::from_iter(query.split('&').filter(is_kept));
    let reduced = format!("{}?{}", uri.path(), kept.join("&")).parse();
    reduced.map_err(|error| refusal!(InvalidURI, "the URL cannot be read: {error}"))
}

/// A signature may name any region that `s3s` takes. For another, such as s3cmd's default `US`,
/// the reply names the server's, and the client signs again.
pub(super) fn check_region(headers: &HeaderMap, region: &str) -> Result<()> {
    let authorization = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    let named = authorization.and_then(|text| text.split_once("Credential=")?.1.split('/').nth(2));
    match named.filter(|named| !named.is_empty() && named.parse::<Region>().is_err()) {
        None => Ok(()),
        Some(named) => Err(refusal!(
            AuthorizationHeaderMalformed,
            "the request is signed for the region {named:?}; this server's is {region:?}"
        )
        .with_header("x-amz-bucket-region", region)),
    }
}
