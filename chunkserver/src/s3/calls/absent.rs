//! The settings that no bucket here can have. Tools read them all to show or to import a bucket,
//! and get what S3 answers for a bucket without them.

use http::StatusCode;
use s3s::dto;

use super::Call;
use crate::s3::error::{Refusal, Result};

fn not_found<T>(code: &'static str, setting: &str) -> Result<T> {
    let message = format!("the bucket has no {setting}; this server does not support that");
    Err(Refusal::custom(StatusCode::NOT_FOUND, code, message))
}

fn empty<T: Default>() -> Result<T> {
    Ok(T::default())
}

macro_rules! answers {
    ($($name:ident($input:ident) -> $output:ident = $answer:expr;)*) => {$(
        pub(super) async fn $name(call: &mut Call, input: dto::$input) -> Result<dto::$output> {
            call.settings(&input.bucket).await?;
            $answer
        }
    )*};
}

answers! {
    get_bucket_policy(GetBucketPolicyInput) -> GetBucketPolicyOutput =
        not_found("NoSuchBucketPolicy", "policy");
    get_bucket_policy_status(GetBucketPolicyStatusInput) -> GetBucketPolicyStatusOutput =
        not_found("NoSuchBucketPolicy", "policy");
    get_bucket_cors(GetBucketCorsInput) -> GetBucketCorsOutput =
        not_found("NoSuchCORSConfiguration", "CORS rules");
    get_bucket_website(GetBucketWebsiteInput) -> GetBucketWebsiteOutput =
        not_found("NoSuchWebsiteConfiguration", "website");
    get_bucket_encryption(GetBucketEncryptionInput) -> GetBucketEncryptionOutput =
        not_found("ServerSideEncryptionConfigurationNotFoundError", "encryption");
    get_bucket_replication(GetBucketReplicationInput) -> GetBucketReplicationOutput =
        not_found("ReplicationConfigurationNotFoundError", "replication");
    get_bucket_ownership_controls(GetBucketOwnershipControlsInput) -> GetBucketOwnershipControlsOutput =
        not_found("OwnershipControlsNotFoundError", "ownership controls");
    get_public_access_block(GetPublicAccessBlockInput) -> GetPublicAccessBlockOutput =
        not_found("NoSuchPublicAccessBlockConfiguration", "setting for public access");
    get_bucket_accelerate_configuration(GetBucketAccelerateConfigurationInput) -> GetBucketAccelerateConfigurationOutput =
        empty();
    get_bucket_logging(GetBucketLoggingInput) -> GetBucketLoggingOutput =
        empty();
    get_bucket_notification_configuration(GetBucketNotificationConfigurationInput) -> GetBucketNotificationConfigurationOutput =
        empty();
    get_bucket_request_payment(GetBucketRequestPaymentInput) -> GetBucketRequestPaymentOutput =
        Ok(dto::GetBucketRequestPaymentOutput { payer: Some(dto::Payer::from_static(dto::Payer::BUCKET_OWNER)) });
    get_bucket_analytics_configuration(GetBucketAnalyticsConfigurationInput) -> GetBucketAnalyticsConfigurationOutput =
        not_found("NoSuchConfiguration", "analytics configuration");
    list_bucket_analytics_configurations(ListBucketAnalyticsConfigurationsInput) -> ListBucketAnalyticsConfigurationsOutput =
        empty();
    get_bucket_intelligent_tiering_configuration(GetBucketIntelligentTieringConfigurationInput) -> GetBucketIntelligentTieringConfigurationOutput =
        not_found("NoSuchConfiguration", "intelligent-tiering configuration");
    list_bucket_intelligent_tiering_configurations(ListBucketIntelligentTieringConfigurationsInput) -> ListBucketIntelligentTieringConfigurationsOutput =
        empty();
    get_bucket_inventory_configuration(GetBucketInventoryConfigurationInput) -> GetBucketInventoryConfigurationOutput =
        not_found("NoSuchConfiguration", "inventory configuration");
    list_bucket_inventory_configurations(ListBucketInventoryConfigurationsInput) -> ListBucketInventoryConfigurationsOutput =
        empty();
    get_bucket_metrics_configuration(GetBucketMetricsConfigurationInput) -> GetBucketMetricsConfigurationOutput =
        not_found("NoSuchConfiguration", "metrics configuration");
    list_bucket_metrics_configurations(ListBucketMetricsConfigurationsInput) -> ListBucketMetricsConfigurationsOutput =
        empty();
}
