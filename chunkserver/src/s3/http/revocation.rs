//! Ending the requests of a key that is revoked or expires while they are under way. Otherwise a
//! thief could keep an overwrite or a delete open, and finish it at any later time.

use std::sync::Arc;

use futures::StreamExt;
use http::Response;
use s3s::Body;

use super::exchange::Exchange;
use crate::s3::calls::Context;
use crate::s3::error::{Refusal, Result};
use crate::s3::streamed::streamed;

async fn key_ended(context: Arc<Context>, exchange: Exchange) -> Refusal {
    let access_key = || Some(exchange.0.lock().access_key.clone()).filter(|key| !key.is_empty());
    context.keyring.ended(access_key).await
}

/// Gives `answer` up if the request's key ends meanwhile. A streamed reply then breaks off.
pub(super) async fn unless_key_ends(
    context: &Arc<Context>,
    exchange: &Exchange,
    answer: impl Future<Output = Result<Response<Body>>>,
) -> Result<Response<Body>> {
    let watch = || key_ended(context.clone(), exchange.clone());
    let response = tokio::select! {
        biased;
        refusal = watch() => return Err(refusal),
        response = answer => response?,
    };
    Ok(response.map(|body| match body.bytes() {
        Some(_) => body,
        None => streamed(body.take_until(watch())),
    }))
}
