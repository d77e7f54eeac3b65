//! Letting a request in, once `s3s` has found its operation and before its body is read.

use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderMap;
use s3s::S3Result;
use s3s::access::{S3Access, S3AccessContext};

use super::access::operations;
use super::exchange::{Exchange, Resources, Shape};
use super::rule::Rule;
use crate::runtime::sizes::LISTING_BYTES_MAX;
use crate::s3::access::{Action, Claim, Operation, Permission, Policies};
use crate::s3::calls::Received;
use crate::s3::error::Result;

pub(super) struct Admission {
    pub policies: Arc<Policies>,
    pub resources: Arc<Resources>,
}

#[async_trait]
impl S3Access for Admission {
    async fn check(&self, request: &mut S3AccessContext<'_>) -> S3Result<()> {
        let exchange = request.extensions_mut().get::<Exchange>();
        let exchange = exchange.cloned().unwrap_or_default();
        if self.admit(request, &exchange).await? == Shape::Listing {
            let listings = &self.resources.listings;
            let permit = listings.take_for_stream(LISTING_BYTES_MAX).await;
            exchange.0.lock().permit = Some(permit);
        }
        Ok(())
    }
}

impl Admission {
    /// Leaves a [`Permission`] in the request. No call runs without one.
    async fn admit(&self, request: &mut S3AccessContext<'_>, exchange: &Exchange) -> Result<Shape> {
        let received = request.extensions_mut().get::<Arc<Received>>().cloned();
        let received = received.ok_or_else(|| refusal!(AccessDenied, "the caller is unknown"))?;
        let Received {
            caller,
            uri,
            headers,
            ..
        } = &*received;
        let path = request.s3_path();
        let name = request.s3_op().name();
        let found = operations().find(|operation| operation.0 == name);
        {
            let mut facts = exchange.0.lock();
            facts.access_key = caller.access_key().into();
            facts.key_name = caller.key.as_ref().map(|key| key.name.clone());
            facts.bucket = path.get_bucket_name().unwrap_or_default().into();
            facts.key = path.get_object_key().unwrap_or_default().into();
            if !received.is_form {
                facts.operation = found.map_or("", |operation| operation.0);
            }
        }
        let found = found.zip(Action::of_operation(name));
        let ((name, role, shape, parameters), action) =
            found.ok_or_else(|| caller.unsupported(name, path))?;
        let operation = Operation { name, action, role };
        let claim = Claim::new(caller.clone(), operation, path, uri, headers);
        let permission = Permission::new(self.policies.clone(), claim).await?;
        if caller.key.is_none() {
            check_unsigned(uri, headers)?;
        }
        let rule = Rule {
            operation: name,
            method: request.method(),
        };
        let mut facts = exchange.0.lock();
        facts.shape = shape;
        facts.ignored.parameters = rule.check_parameters(uri, parameters)?;
        facts.ignored.headers = rule.check_headers(headers)?;
        request.extensions_mut().insert(Arc::new(permission));
        Ok(shape)
    }
}

/// Refuses what only a signed request may carry.
fn check_unsigned(uri: &http::Uri, headers: &HeaderMap) -> Result<()> {
    // With these, a link could have a browser run any public object as a page.
    require!(
        !super::gate::query(uri).any(|(name, _)| name.starts_with("response-")),
        InvalidRequest,
        "only a signed request may set the headers of its reply"
    );
    // `s3s` decodes only a signed body, so the framing would be stored as part of the object.
    require!(
        !super::body::is_chunked(headers) && !headers.contains_key("x-amz-decoded-content-length"),
        NotImplemented,
        "only a signed request may be in aws-chunked encoding; with an AWS SDK, set \
         AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
    );
    Ok(())
}
