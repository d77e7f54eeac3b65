//! The settings that no bucket here can have. Tools read them all to show or to import a bucket,
//! and get what S3 answers for a bucket without them.

use http::StatusCode;
use s3s::dto;

use crate::s3::error::{Refusal, Result};

pub(super) fn not_found<T>(code: &'static str, setting: &str) -> Result<T> {
    let message = format!("the bucket has no {setting}; this server does not support that");
    Err(Refusal::custom(StatusCode::NOT_FOUND, code, message))
}

pub(super) fn empty<T: Default>() -> Result<T> {
    Ok(T::default())
}

pub(super) fn paid_by_owner() -> Result<dto::GetBucketRequestPaymentOutput> {
    let payer = Some(dto::Payer::from_static(dto::Payer::BUCKET_OWNER));
    Ok(dto::GetBucketRequestPaymentOutput { payer })
}
