//! Setting and showing a bucket's lifecycle rules.

use std::collections::BTreeSet;

use bytes::Bytes;
use s3s::dto::{self, LifecycleRule, TransitionDefaultMinimumObjectSize as Minimum};

use super::Call;
use crate::api::Priority;
use crate::s3::error::Result;
use crate::s3::model::bucket;
use crate::s3::model::lifecycle::{self, Filter};
use crate::s3::model::record::{DAY, holding, micros_of, put_options};
use crate::{Batch, Compose};

const RULES_MAX: usize = 1000;
const RULES_BYTES_MAX: usize = 512 << 10;
/// The first is S3's default.
const MINIMUMS: [&str; 2] = [
    Minimum::ALL_STORAGE_CLASSES_128K,
    Minimum::VARIES_BY_STORAGE_CLASS,
];

fn shown_minimum(stored: Option<String>) -> Option<Minimum> {
    Some(stored.map_or(Minimum::from_static(MINIMUMS[0]), Into::into))
}

pub(super) async fn get_bucket_lifecycle_configuration(
    call: &mut Call,
    input: dto::GetBucketLifecycleConfigurationInput,
) -> Result<dto::GetBucketLifecycleConfigurationOutput> {
    let (rules, settings) = retrying!(async {
        let bucket = bucket::load(call.backend(), &input.bucket).await?;
        let rules = lifecycle::read(call.backend(), &bucket).await?;
        Ok((rules, bucket.value))
    })?;
    require!(
        !rules.is_empty(),
        NoSuchLifecycleConfiguration,
        "the bucket has no lifecycle rules"
    );
    Ok(dto::GetBucketLifecycleConfigurationOutput {
        rules: Some(rules),
        transition_default_minimum_object_size: shown_minimum(settings.transition_minimum),
    })
}

pub(super) async fn put_bucket_lifecycle_configuration(
    call: &mut Call,
    input: dto::PutBucketLifecycleConfigurationInput,
) -> Result<dto::PutBucketLifecycleConfigurationOutput> {
    let mut rules = input.lifecycle_configuration.unwrap_or_default().rules;
    let mut ids = BTreeSet::new();
    require!(
        (1..=RULES_MAX).contains(&rules.len()),
        MalformedXML,
        "there must be 1 to {RULES_MAX} rules"
    );
    for rule in &mut rules {
        let new_id = || format!("{:016x}", call.backend().random().draw::<u64>());
        let id = rule.id.get_or_insert_with(new_id).clone();
        require!(
            id.chars().count() <= 255 && ids.insert(id),
            InvalidArgument,
            "each rule's ID must be its own, of up to 255 characters"
        );
        let checked = check_filter(rule).and_then(|()| check_actions(rule));
        checked.map_err(|mut refusal| {
            let id = rule.id.as_deref().unwrap_or_default();
            let message = format!("rule {id:?}: {}", refusal.0.message().unwrap_or_default());
            refusal.0.set_message(message);
            refusal
        })?;
    }
    let bytes = lifecycle::encode(rules);
    require!(
        bytes.len() <= RULES_BYTES_MAX,
        InvalidRequest,
        "the rules have {} bytes; the limit is {RULES_BYTES_MAX}",
        bytes.len()
    );
    let minimum = input.transition_default_minimum_object_size;
    let minimum = minimum.as_ref().map(Minimum::as_str);
    require!(
        minimum.is_none_or(|minimum| MINIMUMS.contains(&minimum)),
        InvalidArgument,
        "x-amz-transition-default-minimum-object-size must be {}",
        MINIMUMS.join(" or ")
    );
    save(call, &input.bucket, bytes.into(), minimum).await?;
    Ok(dto::PutBucketLifecycleConfigurationOutput {
        transition_default_minimum_object_size: shown_minimum(minimum.map(Into::into)),
    })
}

pub(super) async fn delete_bucket_lifecycle(
    call: &mut Call,
    input: dto::DeleteBucketLifecycleInput,
) -> Result<dto::DeleteBucketLifecycleOutput> {
    save(call, &input.bucket, Bytes::new(), None).await?;
    Ok(Default::default())
}

async fn save(call: &Call, name: &str, rules: Bytes, minimum: Option<&str>) -> Result<()> {
    retrying!(try_save(call, name, rules.clone(), minimum).await)?;
    call.context.rules_changed.notify_one();
    Ok(())
}

/// Rules are the way out of a full pool, and a wrong one must be stopped even in a read-only pool.
async fn try_save(call: &Call, name: &str, rules: Bytes, minimum: Option<&str>) -> Result<()> {
    let backend = call.backend();
    let mut bucket = bucket::load(backend, name).await?;
    bucket.check_known()?;
    bucket.value.transition_minimum = minimum.map(Into::into);
    bucket.value.are_rules_disabled = false;
    let batch = Batch::new().priority(Priority::Freeing);
    let key = &bucket.chunk.key;
    if rules.is_empty() {
        let empty = holding(Compose::new().condition(bucket.condition()), &bucket.value);
        backend.batch(batch.compose(key, empty)).await?;
    } else {
        let options = put_options(&bucket.value).condition(bucket.condition());
        backend.put(key, rules, options.batch(batch)).await?;
    }
    Ok(())
}

/// A filter that could be read in two ways might expire more than was meant.
fn check_filter(rule: &LifecycleRule) -> Result<()> {
    let Some(filter) = &rule.filter else {
        return Ok(());
    };
    let given = [
        rule.prefix.is_some(),
        filter.and.is_some(),
        filter.prefix.is_some(),
        filter.tag.is_some(),
        filter.object_size_greater_than.is_some(),
        filter.object_size_less_than.is_some(),
    ];
    require!(
        given.into_iter().filter(|&is_given| is_given).count() <= 1,
        MalformedXML,
        "a rule has one prefix or one filter; join several conditions with And"
    );
    Ok(())
}

fn check_actions(rule: &LifecycleRule) -> Result<()> {
    require!(
        ["Enabled", "Disabled"].contains(&rule.status.as_str()),
        MalformedXML,
        "a rule's status is Enabled or Disabled"
    );
    let mut periods = Vec::new();
    let mut is_by_key_only = false;
    if let Some(dto::LifecycleExpiration {
        date,
        days,
        expired_object_delete_marker,
    }) = &rule.expiration
    {
        is_by_key_only = *expired_object_delete_marker == Some(true);
        let given =
            usize::from(date.is_some()) + usize::from(days.is_some()) + usize::from(is_by_key_only);
        require!(
            given <= 1 && (given == 1 || expired_object_delete_marker.is_some()),
            MalformedXML,
            "an expiration has one of Days, Date and ExpiredObjectDeleteMarker"
        );
        require!(
            date.clone().is_none_or(|date| micros_of(date) % DAY == 0),
            InvalidArgument,
            "a date must be at midnight in UTC"
        );
        periods.push(days.or(Some(1)));
    }
    if let Some(older) = &rule.noncurrent_version_expiration {
        let kept = older.newer_noncurrent_versions;
        require!(
            kept.is_none_or(|count| (1..=100).contains(&count)),
            InvalidArgument,
            "NewerNoncurrentVersions must be from 1 to 100"
        );
        periods.push(older.noncurrent_days);
    }
    if let Some(abort) = &rule.abort_incomplete_multipart_upload {
        is_by_key_only = true;
        periods.push(abort.days_after_initiation);
    }
    require!(
        !periods.is_empty(),
        InvalidRequest,
        "a rule needs an action"
    );
    require!(
        periods.iter().all(|days| days.is_some_and(|days| days > 0)),
        InvalidArgument,
        "an action needs a number of days above 0"
    );
    let filter = Filter::of(rule);
    let size_limit = filter.larger_than.or(filter.smaller_than);
    require!(
        !is_by_key_only || (filter.tags.is_empty() && size_limit.is_none()),
        InvalidRequest,
        "uploads and delete markers cannot be chosen by tag or by size"
    );
    Ok(())
}
