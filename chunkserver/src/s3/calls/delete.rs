//! DeleteObject and DeleteObjects.

use futures::future::join_all;
use s3s::dto::{self, DeletedObject, ETagCondition, Timestamp};

use super::Call;
use super::conditions::{check_met, matches};
use super::notes::NotedObject;
use super::quota::Allowance;
use crate::s3::access::{Action, check_role};
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::history::History;
use crate::s3::model::names::ObjectName;
use crate::s3::model::record::{SECOND, micros_of};
use crate::s3::model::removal::{Removal, duplicate};
use crate::s3::model::version::{Stored, Version};

const OBJECTS_MAX: usize = 1000;
/// This many keys are deleted together, and share their flushes.
const KEYS_AT_ONCE: usize = 250;

struct Target {
    key: String,
    version_id: Option<String>,
    if_match: Option<ETagCondition>,
    if_size: Option<i64>,
    if_modified_at: Option<Timestamp>,
}

impl Target {
    fn check(&self, stored: &Stored) -> Result<()> {
        let version = &stored.value;
        let is_its_second = |time| micros_of(time) / SECOND == version.modified() / SECOND;
        check_met(self.if_match.iter().all(|etag| matches(etag, version)))?;
        check_met(self.if_size.is_none_or(|size| size == stored.size() as i64))?;
        check_met(self.if_modified_at.clone().is_none_or(is_its_second))
    }

    /// `marker` is the delete marker that was added or removed, if any.
    fn deleted(&self, marker: Option<Version>) -> DeletedObject {
        DeletedObject {
            key: Some(self.key.clone()),
            version_id: self.version_id.clone(),
            delete_marker: marker.is_some().then_some(true),
            delete_marker_version_id: marker.map(|marker| marker.public_id().into()),
        }
    }

    /// For the audit log. The outcome is `None` until it is known.
    fn noted(&self, outcome: Option<&Result<DeletedObject>>) -> NotedObject {
        let deleted = outcome.and_then(|outcome| outcome.as_ref().ok());
        let refusal = outcome.and_then(|outcome| outcome.as_ref().err());
        NotedObject {
            key: self.key.clone(),
            version_id: self.version_id.clone(),
            marker_id: deleted.and_then(|deleted| deleted.delete_marker_version_id.clone()),
            error: refusal.map(|refusal| refusal.0.code().as_str().into()),
        }
    }

    /// For a target without a version id.
    async fn delete_current(&self, call: &Call, bucket: &str) -> Result<DeletedObject> {
        let name = ObjectName::new(bucket, &self.key)?;
        let history = call.history(&name).await?;
        let judged = (call.permission).judge_object(Action::DeleteObject, KeyRole::Append, &name);
        let role = judged.await?;
        if history.versioning() != Versioning::Enabled {
            check_may_destroy(role)?;
        }
        if let Some(current) = &history.current {
            self.check(current)?;
        }
        if is_spared_a_marker(call, &history).await? {
            history.confirm(call.backend()).await?;
            return Ok(self.deleted(None));
        }
        let marker = history.add_marker(call.backend()).await?;
        Ok(self.deleted((history.versioning() != Versioning::Never).then_some(marker)))
    }
}

/// Delete markers that hide nothing could be added without end. So a full quota takes none, and
/// such a delete succeeds without one.
async fn is_spared_a_marker(call: &Call, history: &History) -> Result<bool> {
    let only_adds = match history.versioning() {
        Versioning::Never => false,
        Versioning::Enabled => true,
        Versioning::Suspended => history.null_id().is_none(),
    };
    if history.current.is_some() || !only_adds {
        return Ok(false);
    }
    let allowance = Allowance::for_record(call, history, &Version::marker()).await?;
    Ok(allowance.objection(call.backend(), 0).await?.is_some())
}

fn check_may_destroy(role: KeyRole) -> Result<()> {
    let what = "deleting a version, or an object without versioning,";
    check_role(role, KeyRole::Write, what)
}

/// The object with this key, if the caller may delete its versions.
async fn with_deletable_versions(call: &Call, bucket: &str, key: &str) -> Result<ObjectName> {
    let name = ObjectName::new(bucket, key)?;
    let action = Action::DeleteObjectVersion;
    let judged = call.permission.judge_object(action, KeyRole::Append, &name);
    check_may_destroy(judged.await?)?;
    Ok(name)
}

/// Deletes the versions that the targets name, which are of one key, in a few commits.
async fn delete_versions(
    call: &Call,
    bucket: &str,
    targets: &[Target],
) -> Vec<Result<DeletedObject>> {
    let name = match with_deletable_versions(call, bucket, &targets[0].key).await {
        Ok(name) => name,
        Err(refusal) => return Vec::from_iter(targets.iter().map(|_| Err(duplicate(&refusal)))),
    };
    let bypasses_governance = call.bypasses_governance(&name).await;
    let ids = targets.iter().map(|target| target.version_id.as_deref());
    let ids = Vec::from_iter(ids.flatten());
    let removal = Removal {
        backend: call.backend(),
        name: &name,
        now: call.now().earlier,
        bypasses_governance,
        judge: &|index, _, stored| targets[index].check(stored).map(|()| true),
    };
    let outcomes = targets.iter().zip(removal.run(&ids).await);
    let deleted = outcomes
        .map(|(target, removed)| Ok(target.deleted(removed?.filter(|version| version.is_marker))));
    deleted.collect()
}

/// The targets of one key go in turn, or they would race each other.
async fn delete_in_turn(
    call: &Call,
    bucket: &str,
    targets: &[Target],
) -> Vec<Result<DeletedObject>> {
    let are_versions = |a: &Target, b: &Target| a.version_id.is_some() && b.version_id.is_some();
    let runs = Vec::from_iter(targets.chunk_by(are_versions));
    let mut outcomes = Vec::new();
    for run in runs {
        match run[0].version_id {
            Some(_) => outcomes.extend(delete_versions(call, bucket, run).await),
            None => outcomes.push(retrying!(run[0].delete_current(call, bucket).await)),
        }
    }
    outcomes
}

pub(super) async fn delete_object(
    call: &mut Call,
    input: dto::DeleteObjectInput,
) -> Result<dto::DeleteObjectOutput> {
    let target = Target {
        key: input.key,
        version_id: input.version_id,
        if_match: input.if_match,
        if_size: input.if_match_size,
        if_modified_at: input.if_match_last_modified_time,
    };
    let mut outcomes = delete_in_turn(call, &input.bucket, &[target]).await;
    let deleted = outcomes.remove(0)?;
    Ok(dto::DeleteObjectOutput {
        delete_marker: deleted.delete_marker,
        version_id: deleted.version_id.or(deleted.delete_marker_version_id),
        request_charged: None,
    })
}

pub(super) async fn delete_objects(
    call: &mut Call,
    input: dto::DeleteObjectsInput,
) -> Result<dto::DeleteObjectsOutput> {
    let call = &*call;
    let bucket = &input.bucket;
    require!(
        (1..=OBJECTS_MAX).contains(&input.delete.objects.len()),
        MalformedXML,
        "the request must name 1 to {OBJECTS_MAX} objects"
    );
    call.settings(bucket).await?;
    let mut targets = Vec::from_iter(input.delete.objects.into_iter().map(|object| Target {
        key: object.key,
        version_id: object.version_id,
        if_match: object.e_tag.map(ETagCondition::ETag),
        if_size: object.size,
        if_modified_at: object.last_modified_time,
    }));
    targets.sort_by(|a, b| a.key.cmp(&b.key));
    (call.notes).objects(targets.iter().map(|target| target.noted(None)));
    let keys: Vec<_> = targets.chunk_by(|a, b| a.key == b.key).collect();
    let mut outcomes = Vec::new();
    for keys in keys.chunks(KEYS_AT_ONCE) {
        let deletes = keys.iter().map(|run| delete_in_turn(call, bucket, run));
        let deletes = Vec::from_iter(deletes);
        outcomes.extend(join_all(deletes).await.into_iter().flatten());
    }
    let ended = targets.iter().zip(&outcomes);
    (call.notes).objects(ended.map(|(target, outcome)| target.noted(Some(outcome))));
    let mut deleted = Vec::new();
    let mut errors = Vec::new();
    for (target, outcome) in targets.into_iter().zip(outcomes) {
        match outcome {
            Ok(object) => deleted.push(object),
            Err(refusal) => errors.push(dto::Error {
                code: Some(refusal.0.code().as_str().into()),
                message: Some(refusal.to_string()),
                key: Some(target.key),
                version_id: target.version_id,
            }),
        }
    }
    let keys = deleted.iter().filter_map(|object| object.key.as_deref());
    let keys: Vec<_> = keys.collect();
    tracing::debug!(bucket, ?keys, "the keys that DeleteObjects has deleted");
    Ok(dto::DeleteObjectsOutput {
        deleted: (input.delete.quiet != Some(true)).then_some(deleted),
        errors: Some(errors),
        request_charged: None,
    })
}
