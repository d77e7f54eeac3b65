//! Setting and showing a bucket's replication rules.

use std::collections::BTreeSet;

use http::StatusCode;
use itertools::Itertools;
use s3s::dto::{self, ReplicationRule};
use s3s::path::check_bucket_name;

use super::Call;
use crate::Batch;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::{self, Versioning};
use crate::s3::model::record::{Record, unchanged};
use crate::s3::model::remote::Remote;
use crate::s3::model::replication::{Progress, Replication, Rule};

/// The rules are read with every request to their bucket.
const RULES_MAX: usize = 20;
const BUCKET_ARN: &str = "arn:aws:s3:::";

/// A rule writes to another site with a key that is not the caller's.
pub(super) fn check_may_set_rules(call: &Call, what: &str) -> Result<()> {
    call.check_role(KeyRole::Admin, what)?;
    let patterns = call
        .caller
        .key
        .as_ref()
        .and_then(|key| key.buckets.as_ref());
    require!(
        patterns.is_none_or(|patterns| patterns.iter().any(|pattern| pattern.trim() == "*")),
        AccessDenied,
        "{what} needs an admin key for all buckets"
    );
    Ok(())
}

fn status_name<T: From<String>>(is_enabled: bool) -> T {
    String::from(if is_enabled { "Enabled" } else { "Disabled" }).into()
}

fn is_enabled(status: &str) -> Result<bool> {
    require!(
        ["Enabled", "Disabled"].contains(&status),
        MalformedXML,
        "a status is Enabled or Disabled"
    );
    Ok(status == "Enabled")
}

fn checked(call: &Call, rule: ReplicationRule) -> Result<Rule> {
    let filter = rule.filter.unwrap_or_default();
    let and = filter.and.unwrap_or_default();
    require!(
        filter.tag.is_none() && and.tags.unwrap_or_default().is_empty(),
        NotImplemented,
        "a replication rule can choose objects only by a prefix, and not by tags"
    );
    let prefixes = [rule.prefix, filter.prefix, and.prefix]
        .into_iter()
        .flatten();
    let prefix =
        (prefixes.at_most_one()).map_err(|_| refusal!(MalformedXML, "a rule has one prefix"))?;
    let existing = rule.existing_object_replication;
    require!(
        existing.map_or(Ok(true), |existing| is_enabled(existing.status.as_str()))?,
        NotImplemented,
        "a rule always covers the objects that are there already"
    );
    let markers = rule
        .delete_marker_replication
        .and_then(|markers| markers.status);
    let new_id = || format!("{:016x}", call.backend().random().draw::<u64>());
    Ok(Rule {
        id: rule.id.unwrap_or_else(new_id),
        prefix: prefix.unwrap_or_default(),
        is_paused: !is_enabled(rule.status.as_str())?,
        sends_markers: markers.map_or(Ok(true), |status| is_enabled(status.as_str()))?,
        priority: rule.priority,
        storage_class: (rule.destination.storage_class).map(|class| class.as_str().into()),
    })
}

fn parse(call: &Call, given: dto::ReplicationConfiguration) -> Result<Replication> {
    require!(
        (1..=RULES_MAX).contains(&given.rules.len()),
        InvalidRequest,
        "there must be 1 to {RULES_MAX} rules"
    );
    let mut destinations = given
        .rules
        .iter()
        .map(|rule| rule.destination.bucket.trim());
    let destination = destinations.all_equal_value();
    let destination = destination.map_err(|_| {
        refusal!(
            NotImplemented,
            "all rules of a bucket must have one destination"
        )
    })?;
    let bucket = destination.strip_prefix(BUCKET_ARN);
    let bucket = bucket
        .filter(|name| check_bucket_name(name))
        .ok_or_else(|| {
            refusal!(
                InvalidArgument,
                "the destination must be {BUCKET_ARN} and the name of a bucket"
            )
        })?;
    let bucket = bucket.into();
    let rules = given.rules.into_iter().map(|rule| checked(call, rule));
    let rules = rules.collect::<Result<Vec<_>>>()?;
    let mut ids = BTreeSet::new();
    require!(
        (rules.iter()).all(|rule| rule.id.chars().count() <= 255 && ids.insert(&rule.id)),
        InvalidArgument,
        "each rule's ID must be its own, of up to 255 characters"
    );
    let prefixes = rules.iter().map(|rule| &rule.prefix).sorted();
    for (shorter, longer) in prefixes.tuple_windows() {
        require!(
            !longer.starts_with(shorter),
            InvalidRequest,
            "the prefixes {shorter:?} and {longer:?} overlap; an object may fall under one rule"
        );
    }
    Ok(Replication {
        remote: given.role.trim().into(),
        bucket,
        rules,
        generation: call.backend().random().draw(),
    })
}

fn shown(rule: Rule, bucket: &str) -> ReplicationRule {
    ReplicationRule {
        delete_marker_replication: Some(dto::DeleteMarkerReplication {
            status: Some(status_name(rule.sends_markers)),
        }),
        destination: dto::Destination {
            bucket: format!("{BUCKET_ARN}{bucket}"),
            storage_class: rule.storage_class.map(Into::into),
            ..Default::default()
        },
        existing_object_replication: None,
        filter: Some(dto::ReplicationRuleFilter {
            prefix: Some(rule.prefix),
            ..Default::default()
        }),
        id: Some(rule.id),
        prefix: None,
        priority: rule.priority,
        source_selection_criteria: None,
        status: status_name(!rule.is_paused),
    }
}

pub(super) async fn get_bucket_replication(
    call: &mut Call,
    input: dto::GetBucketReplicationInput,
) -> Result<dto::GetBucketReplicationOutput> {
    let replication = call.settings(&input.bucket).await?.replication;
    let Replication {
        remote,
        bucket,
        rules,
        ..
    } = replication.ok_or_else(|| {
        let code = "ReplicationConfigurationNotFoundError";
        Refusal::custom(StatusCode::NOT_FOUND, code, "the bucket is not replicated")
    })?;
    Ok(dto::GetBucketReplicationOutput {
        replication_configuration: Some(dto::ReplicationConfiguration {
            role: remote,
            rules: rules.into_iter().map(|rule| shown(rule, &bucket)).collect(),
        }),
    })
}

pub(super) async fn put_bucket_replication(
    call: &mut Call,
    input: dto::PutBucketReplicationInput,
) -> Result<dto::PutBucketReplicationOutput> {
    check_may_set_rules(call, "setting replication rules")?;
    let replication = parse(call, input.replication_configuration)?;
    retrying!(try_put(call, &input.bucket, replication.clone()).await)?;
    call.context.replication_changed.notify_one();
    Ok(Default::default())
}

async fn try_put(call: &Call, name: &str, mut new: Replication) -> Result<()> {
    let backend = call.backend();
    let mut bucket = bucket::load(backend, name).await?;
    require!(
        bucket.value.versioning == Versioning::Enabled,
        InvalidRequest,
        "replication needs versioning to be enabled in the bucket {name:?}"
    );
    let remote = Remote::read(backend, &new.remote).await?.ok_or_else(|| {
        refusal!(
            InvalidArgument,
            "the Role must be the name of a remote, and there is no remote {:?}; see \
             `chunkserver remote ls`",
            new.remote
        )
    })?;
    let key = Progress::chunk_key(name);
    let earlier = Record::<Progress>::read(backend, &key).await?;
    let mut progress = Progress::at_start(Some(&new));
    let old = bucket
        .value
        .replication
        .as_ref()
        .filter(|old| old.is_like(&new));
    if let Some((old, earlier)) = old.zip(earlier.as_ref()) {
        new.generation = old.generation;
        let revision = progress.revision;
        progress = Progress {
            revision,
            ..earlier.value.clone()
        };
        if std::mem::take(&mut progress.has_skipped) {
            progress.scanned_to = Some(String::new());
        }
    }
    bucket.value.replication = Some(new);
    // A new version of the remote's record keeps a `remote rm` from missing these rules.
    let batch = remote.save(Batch::new())?;
    (progress.save_with(backend, &bucket, unchanged(earlier.as_ref()), batch)).await
}

pub(super) async fn delete_bucket_replication(
    call: &mut Call,
    input: dto::DeleteBucketReplicationInput,
) -> Result<dto::DeleteBucketReplicationOutput> {
    check_may_set_rules(call, "deleting replication rules")?;
    retrying!(async {
        let backend = call.backend();
        let mut bucket = bucket::load(backend, &input.bucket).await?;
        if bucket.value.replication.take().is_none() {
            return Ok(());
        }
        let ending = Progress::at_start(None);
        (ending.save_with(backend, &bucket, crate::Condition::Always, Batch::new())).await
    })?;
    call.context.replication_changed.notify_one();
    Ok(Default::default())
}
