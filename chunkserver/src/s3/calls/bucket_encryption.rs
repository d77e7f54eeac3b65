//! A bucket's default encryption.

use http::StatusCode;
use s3s::dto;

use super::{Call, encryption};
use crate::s3::error::{Refusal, Result};
use crate::s3::model::bucket::{DefaultEncryption, Settings};

pub(super) async fn get_bucket_encryption(
    call: &mut Call,
    input: dto::GetBucketEncryptionInput,
) -> Result<dto::GetBucketEncryptionOutput> {
    let absent = || {
        let code = "ServerSideEncryptionConfigurationNotFoundError";
        let message = "the bucket has no default encryption of its own";
        Refusal::custom(StatusCode::NOT_FOUND, code, message)
    };
    let settings = call.settings(&input.bucket).await?;
    let default = settings.encryption.ok_or_else(absent)?;
    let rule = dto::ServerSideEncryptionRule {
        apply_server_side_encryption_by_default: Some(dto::ServerSideEncryptionByDefault {
            kms_master_key_id: None,
            sse_algorithm: dto::ServerSideEncryption::from_static(encryption::AES256),
        }),
        bucket_key_enabled: Some(default.has_bucket_key),
    };
    let configuration = dto::ServerSideEncryptionConfiguration { rules: vec![rule] };
    Ok(dto::GetBucketEncryptionOutput {
        server_side_encryption_configuration: Some(configuration),
    })
}

pub(super) async fn put_bucket_encryption(
    call: &mut Call,
    input: dto::PutBucketEncryptionInput,
) -> Result<dto::PutBucketEncryptionOutput> {
    let malformed = || {
        refusal!(
            MalformedXML,
            "the configuration needs one Rule, with ApplyServerSideEncryptionByDefault"
        )
    };
    let [rule] = &input.server_side_encryption_configuration.rules[..] else {
        return Err(malformed());
    };
    let asked = rule.apply_server_side_encryption_by_default.as_ref();
    let asked = asked.ok_or_else(malformed)?;
    let kms_key = asked.kms_master_key_id.as_deref();
    let has_kms_key = kms_key.is_some_and(|id| !id.is_empty());
    encryption::check_method("SSEAlgorithm", asked.sse_algorithm.as_str(), has_kms_key)?;
    encryption::check_has_store_key(&call.context.vault.key_to_write().await?)?;
    let has_bucket_key = rule.bucket_key_enabled == Some(true);
    set(
        call,
        &input.bucket,
        Some(DefaultEncryption { has_bucket_key }),
    )
    .await?;
    Ok(Default::default())
}

pub(super) async fn delete_bucket_encryption(
    call: &mut Call,
    input: dto::DeleteBucketEncryptionInput,
) -> Result<dto::DeleteBucketEncryptionOutput> {
    set(call, &input.bucket, None).await?;
    Ok(Default::default())
}

async fn set(call: &Call, bucket: &str, default: Option<DefaultEncryption>) -> Result<()> {
    let change = |settings: &mut Settings| {
        settings.encryption = default;
        Ok(())
    };
    call.update_bucket(bucket, change).await
}
