//! Making, listing and deleting buckets, and their versioning.

use s3s::dto::{self, BucketVersioningStatus};

use super::acl::owner;
use super::quota::Allowance;
use super::{Call, replication, tags};
use crate::api::Priority;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::{self, Bucket, Settings, Versioning};
use crate::s3::model::cursor::{Cursor, Scope};
use crate::s3::model::document;
use crate::s3::model::import::{IDENTITY_HEADER, SERVER_HEADER, identity};
use crate::s3::model::names::Kind;
use crate::s3::model::record::{SECOND, holding, timestamp};
use crate::s3::model::replication::Progress;
use crate::s3::model::upload::Upload;
use crate::{Batch, Compose, Condition};

/// S3 names this region by no name, and lets a bucket in it be created twice.
const FIRST_REGION: &str = "us-east-1";
const PAGE_BUCKETS_MAX: i32 = 10_000;

pub(super) async fn list_buckets(
    call: &mut Call,
    input: dto::ListBucketsInput,
) -> Result<dto::ListBucketsOutput> {
    call.reply_with(SERVER_HEADER, true)?;
    let limit = input.max_buckets.unwrap_or(PAGE_BUCKETS_MAX);
    let region = &call.context.region;
    require!(
        (1..=PAGE_BUCKETS_MAX).contains(&limit),
        InvalidArgument,
        "max-buckets must be from 1 to {PAGE_BUCKETS_MAX}"
    );
    let scope = Scope {
        prefix: input.prefix.as_deref().unwrap_or_default(),
        delimiter: "",
    };
    let after = input.continuation_token.as_deref().unwrap_or_default();
    let mut cursor = Cursor::new(call.backend(), Kind::Bucket.prefix(), scope, after);
    let mut buckets = Vec::<dto::Bucket>::new();
    let mut continuation_token = None;
    let is_in_region = input.bucket_region.is_none_or(|wanted| wanted == *region);
    while is_in_region && let Some(entry) = cursor.next().await? {
        let Some(chunk) = entry
            .chunk
            .filter(|_| call.caller.own_role(&entry.name).is_some())
        else {
            continue;
        };
        if buckets.len() == limit as usize {
            continuation_token = buckets.last().and_then(|last| last.name.clone());
            break;
        }
        let created = Bucket::of(chunk)?.value.created;
        buckets.push(dto::Bucket {
            bucket_region: Some(region.clone()),
            creation_date: Some(timestamp(created / SECOND * SECOND)),
            name: Some(entry.name),
        });
    }
    Ok(dto::ListBucketsOutput {
        buckets: Some(buckets),
        continuation_token,
        owner: owner(),
        prefix: input.prefix,
    })
}

pub(super) async fn create_bucket(
    call: &mut Call,
    input: dto::CreateBucketInput,
) -> Result<dto::CreateBucketOutput> {
    let name = &input.bucket;
    let region = &call.context.region;
    let configuration = input.create_bucket_configuration.unwrap_or_default();
    let constraint = configuration.location_constraint.as_ref();
    let wanted = constraint.map_or("", |wanted| wanted.as_str());
    require!(
        wanted.is_empty() || wanted == region,
        InvalidLocationConstraint,
        "this server's region is {region:?}, not {wanted:?}"
    );
    let has_lock = input.object_lock_enabled_for_bucket == Some(true);
    if has_lock {
        call.check_role(KeyRole::Admin, "enabling object lock")?;
    }
    let versioning = if has_lock {
        Versioning::Enabled
    } else {
        Versioning::Never
    };
    let settings = Settings {
        created: call.now().shown,
        versioning,
        has_lock,
        tags: tags::of_new_bucket(call)?,
        ..Settings::default()
    };
    let allowance = Allowance::of_bucket(call, name).await?;
    allowance.check_new_bucket(call.backend()).await?;
    call.notes.changed_bucket(&Settings::default(), &settings);
    let compose = holding(Compose::new().condition(Condition::IfAbsent), &settings);
    let key = bucket::chunk_key(name);
    let created = call.backend().compose(&key, compose).await;
    match created.map_err(Refusal::from) {
        Err(refusal) if refusal.is_race() => {
            require!(
                region == FIRST_REGION && !has_lock && settings.tags.is_empty(),
                BucketAlreadyOwnedByYou,
                "the bucket {name:?} exists already"
            );
        }
        outcome => drop(outcome?),
    }
    Ok(dto::CreateBucketOutput {
        location: Some(format!("/{name}")),
    })
}

pub(super) async fn delete_bucket(
    call: &mut Call,
    input: dto::DeleteBucketInput,
) -> Result<dto::DeleteBucketOutput> {
    retrying!(try_delete(call, &input.bucket).await).map(|()| Default::default())
}

/// Unfinished uploads do not keep a bucket, and go with it.
async fn try_delete(call: &Call, name: &str) -> Result<()> {
    let backend = call.backend();
    let mut if_empty = Batch::new();
    let bucket = bucket::load(backend, name).await?;
    bucket.check_known()?;
    // Whoever made the bucket anew would be rid of these.
    if bucket.value.policy.is_some() || bucket.value.default_retention.is_some() {
        let what = "deleting a bucket that has a policy or a default retention";
        call.check_role(KeyRole::Admin, what)?;
    }
    if bucket.value.replication.is_some() {
        replication::check_may_set_rules(call, "deleting a bucket that is replicated")?;
    }
    for prefix in [Kind::Current, Kind::Version].map(|kind| kind.prefix_in(name)) {
        if_empty = if_empty.check_empty(&prefix);
        let is_empty = Cursor::all(backend, prefix).next().await?.is_none();
        require!(
            is_empty,
            BucketNotEmpty,
            "the bucket {name:?} still has objects, versions or delete markers"
        );
    }
    let mut uploads = Cursor::all(backend, Kind::Upload.prefix_in(name));
    while let Some(upload) = uploads.next_chunk().await? {
        Upload::of(upload)?.abort(backend, if_empty.clone()).await?;
    }
    let if_empty = if_empty.check_empty(Kind::Upload.prefix_in(name));
    let mut batch = document::delete_all(if_empty, name);
    if bucket.value.replication.is_some() {
        let ending = holding(Compose::new(), &Progress::at_start(None));
        batch = batch.compose(Progress::chunk_key(name), ending);
        batch = batch.priority(Priority::Freeing);
    }
    backend.batch(bucket.delete(batch)?).await?;
    Ok(())
}

pub(super) async fn head_bucket(
    call: &mut Call,
    input: dto::HeadBucketInput,
) -> Result<dto::HeadBucketOutput> {
    let settings = call.settings(&input.bucket).await?;
    call.reply_with(IDENTITY_HEADER, identity(call.backend(), &settings))?;
    Ok(dto::HeadBucketOutput {
        bucket_region: Some(call.context.region.clone()),
        ..Default::default()
    })
}

pub(super) async fn get_bucket_location(
    call: &mut Call,
    input: dto::GetBucketLocationInput,
) -> Result<dto::GetBucketLocationOutput> {
    call.settings(&input.bucket).await?;
    let region = Some(call.context.region.clone()).filter(|region| region != FIRST_REGION);
    Ok(dto::GetBucketLocationOutput {
        location_constraint: region.map(Into::into),
    })
}

pub(super) async fn get_bucket_versioning(
    call: &mut Call,
    input: dto::GetBucketVersioningInput,
) -> Result<dto::GetBucketVersioningOutput> {
    let status = match call.settings(&input.bucket).await?.versioning {
        Versioning::Never => None,
        Versioning::Enabled => Some(BucketVersioningStatus::ENABLED),
        Versioning::Suspended => Some(BucketVersioningStatus::SUSPENDED),
    };
    Ok(dto::GetBucketVersioningOutput {
        mfa_delete: None,
        status: status.map(BucketVersioningStatus::from_static),
    })
}

pub(super) async fn put_bucket_versioning(
    call: &mut Call,
    input: dto::PutBucketVersioningInput,
) -> Result<dto::PutBucketVersioningOutput> {
    let dto::VersioningConfiguration { mfa_delete, status } = input.versioning_configuration;
    require!(
        mfa_delete.is_none_or(|mfa| mfa.as_str() == dto::MFADelete::DISABLED),
        NotImplemented,
        "MFA delete is not supported"
    );
    let versioning = match status.as_ref().map(BucketVersioningStatus::as_str) {
        Some(BucketVersioningStatus::ENABLED) => Versioning::Enabled,
        Some(BucketVersioningStatus::SUSPENDED) => Versioning::Suspended,
        _ => {
            return Err(refusal!(
                MalformedXML,
                "the status must be Enabled or Suspended"
            ));
        }
    };
    let change = |settings: &mut Settings| {
        require!(
            !settings.has_lock || versioning == Versioning::Enabled,
            InvalidBucketState,
            "versioning cannot be suspended in a bucket with object lock"
        );
        require!(
            settings.replication.is_none() || versioning == Versioning::Enabled,
            InvalidBucketState,
            "versioning cannot be suspended in a bucket that is replicated"
        );
        settings.versioning = versioning;
        Ok(())
    };
    call.update_bucket(&input.bucket, change).await?;
    Ok(Default::default())
}
