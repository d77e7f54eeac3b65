//! The paths on which a load balancer asks, without a signature, whether requests would succeed.
//! No bucket can have their names.

use std::time::Duration;

use http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use s3s::Body;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::gate;
use crate::ListOptions;
use crate::private::PrivateChunks;
use crate::s3::calls::Context;

/// Anyone may ask, so the back end is probed no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the back end serves. Each includes the one before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Serving {
    Nothing,
    Reads,
    Writes,
}

#[derive(Default)]
pub(super) struct Health {
    last_probe: Mutex<Option<(Instant, Serving)>>,
}

impl Health {
    /// `None` for any request that is not a check of health.
    pub async fn answer(&self, head: &Parts, context: &Context) -> Option<Response<Body>> {
        let needed = match head.uri.path() {
            // A pool that takes no puts must stay within reach, for restores and deletes.
            "/_health" => Serving::Reads,
            "/_health/write" => Serving::Writes,
            _ => return None,
        };
        // With the bucket in the host name, a signed request means the object with this key.
        let is_signed = head.headers.contains_key(AUTHORIZATION)
            || gate::query(&head.uri).any(|(name, _)| name == "X-Amz-Signature");
        if is_signed || ![Method::GET, Method::HEAD, Method::OPTIONS].contains(&head.method) {
            return None;
        }
        let mut serving = self.serving(&*context.backend).await;
        if context.vault.is_locked_out() {
            serving = serving.min(Serving::Reads);
        }
        let (status, text) = match serving >= needed {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "unavailable\n"),
        };
        let response = Response::builder()
            .status(status)
            .header(CACHE_CONTROL, "no-store")
            .header(CONTENT_TYPE, "text/plain");
        response.body(String::from(text).into()).ok()
    }

    async fn serving(&self, backend: &dyn PrivateChunks) -> Serving {
        let mut last_probe = self.last_probe.lock().await;
        if let Some((_, serving)) = last_probe.filter(|(time, _)| time.elapsed() < FRESH_FOR) {
            return serving;
        }
        let serving = match timeout(PROBE_TIMEOUT, probe(backend)).await {
            Ok(Ok(serving)) => serving,
            _ => Serving::Nothing,
        };
        *last_probe = Some((Instant::now(), serving));
        serving
    }
}

async fn probe(backend: &dyn PrivateChunks) -> crate::Result<Serving> {
    backend.list(ListOptions::new().limit(1)).await?;
    Ok(match backend.info().await?.writable_bytes {
        0 => Serving::Reads,
        _ => Serving::Writes,
    })
}
