//! The calls on a bucket's CORS rules.

use http::HeaderName;
use s3s::dto::{self, CORSRule};

use super::Call;
use crate::s3::error::Result;
use crate::s3::model::bucket;
use crate::s3::model::cors::{CorsRule, CorsRules};
use crate::s3::model::document::{Document, Topic};

const RULES_MAX: usize = 100;
const METHODS: [&str; 5] = ["GET", "HEAD", "PUT", "POST", "DELETE"];

fn checked(rule: CORSRule) -> Result<CorsRule> {
    let rule = CorsRule {
        id: rule.id,
        origins: rule.allowed_origins,
        methods: rule.allowed_methods,
        headers: rule.allowed_headers.unwrap_or_default(),
        exposed_headers: rule.expose_headers.unwrap_or_default(),
        max_age_seconds: rule.max_age_seconds,
    };
    for method in &rule.methods {
        require!(
            METHODS.contains(&method.as_str()),
            InvalidRequest,
            "the method {method:?} is not one of {}",
            METHODS.join(", ")
        );
    }
    for pattern in rule.origins.iter().chain(&rule.headers) {
        require!(
            pattern.matches('*').count() <= 1,
            InvalidRequest,
            "{pattern:?} has more than one *"
        );
    }
    for origin in &rule.origins {
        let needs_no_scheme = origin.contains('*') || origin == "null";
        let whole = if needs_no_scheme { origin } else { "" };
        let host = origin.split_once("://").map_or(whole, |(_, host)| host);
        require!(
            !host.is_empty() && !host.contains('/'),
            InvalidRequest,
            "no browser sends the origin {origin:?}; write it as in https://example.com, without a path"
        );
    }
    for name in &rule.exposed_headers {
        require!(
            HeaderName::try_from(name).is_ok(),
            InvalidRequest,
            "the ExposeHeader {name:?} is not the name of one header"
        );
    }
    require!(
        rule.max_age_seconds.is_none_or(|seconds| seconds >= 0),
        InvalidRequest,
        "MaxAgeSeconds cannot be negative"
    );
    Ok(rule)
}

fn shown(rule: CorsRule) -> CORSRule {
    CORSRule {
        id: rule.id,
        allowed_origins: rule.origins,
        allowed_methods: rule.methods,
        allowed_headers: Some(rule.headers),
        expose_headers: Some(rule.exposed_headers),
        max_age_seconds: rule.max_age_seconds,
    }
}

pub(super) async fn get_bucket_cors(
    call: &mut Call,
    input: dto::GetBucketCorsInput,
) -> Result<dto::GetBucketCorsOutput> {
    let rules = retrying!(async {
        let bucket = bucket::load(call.backend(), &input.bucket).await?;
        call.context.cors_rules.get(call.backend(), &bucket).await
    })?;
    let rules =
        rules.ok_or_else(|| refusal!(NoSuchCORSConfiguration, "the bucket has no CORS rules"))?;
    Ok(dto::GetBucketCorsOutput {
        cors_rules: Some(rules.0.iter().cloned().map(shown).collect()),
    })
}

pub(super) async fn put_bucket_cors(
    call: &mut Call,
    input: dto::PutBucketCorsInput,
) -> Result<dto::PutBucketCorsOutput> {
    let given = input.cors_configuration.cors_rules;
    require!(
        (1..=RULES_MAX).contains(&given.len()),
        MalformedXML,
        "there must be 1 to {RULES_MAX} rules"
    );
    let rules = CorsRules(given.into_iter().map(checked).collect::<Result<_>>()?);
    let text = serde_json::to_string(&rules).expect("the rules are only text and numbers");
    let document = Document { text };
    require!(
        document.fits(),
        InvalidRequest,
        "the rules are too long; the limit is about 14 KB"
    );
    let written = Topic::Cors.write(call.backend(), &input.bucket, Some(&document), |_| Ok(()));
    written.await.map(|()| Default::default())
}

pub(super) async fn delete_bucket_cors(
    call: &mut Call,
    input: dto::DeleteBucketCorsInput,
) -> Result<dto::DeleteBucketCorsOutput> {
    Topic::Cors.delete(call.backend(), &input.bucket).await?;
    Ok(Default::default())
}
