//! Taking in a version with the id, date and place that it has at another server.

use s3s::dto;

use super::describe::kept_headers;
use super::lock::{SKEW, check_may_retain};
use super::put::{new_version_id, receive};
use super::quota::Allowance;
use super::{Call, encryption, tags};
use crate::Batch;
use crate::api::clock::date;
use crate::s3::access::{Action, check_role};
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::Bucket;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::history::{Content, History};
use crate::s3::model::import::{HEADER, Import};
use crate::s3::model::names::{Kind, ObjectName, split_id};
use crate::s3::model::origin::is_plain_word;
use crate::s3::model::record::{DAY, Micros, time_of};
use crate::s3::model::replication::Work;
use crate::s3::model::upload::{Upload, UploadState};
use crate::s3::model::version::{Stored, Version, is_place, time_in};

/// A clock that was once wrong leaves places in the future. This limit moves on, so the version
/// that follows any accepted one is accepted too.
const PLACE_LEAD_MAX: Micros = 365_000 * DAY;

/// An old date can make a lifecycle rule destroy the version before it. A replica's cannot.
pub(super) fn role_for(version: &Version) -> KeyRole {
    match version.is_replica() {
        true => KeyRole::Append,
        false => KeyRole::Write,
    }
}

/// No policy gives this right, so the key needs the `role` in the bucket by itself.
pub(super) fn check_right(call: &Call, role: KeyRole) -> Result<()> {
    let may_import = call.caller.key.as_ref().is_some_and(|key| key.may_import);
    let own = call.caller.own_role(&call.permission.claim.bucket);
    match own.filter(|own| may_import || *own == KeyRole::Admin) {
        Some(own) => check_role(own, role, "an import"),
        None => Err(refusal!(
            AccessDenied,
            "this key may not import or take replicas; make one with `chunkserver key create --import`"
        )),
    }
}

/// The import that a request asks for, if its key may make that.
pub(super) fn asked(call: &Call) -> Result<Option<Import>> {
    let Some(header) = call.headers.get(HEADER) else {
        return Ok(None);
    };
    let import: Import = serde_json::from_slice(header.as_bytes())
        .map_err(|error| refusal!(InvalidArgument, "{HEADER} cannot be read: {error}"))?;
    let now = call.now().later;
    check_right(call, role_for(&import.version(now)))?;
    require!(
        is_plain_word(&import.id) && import.source.as_deref().is_none_or(is_plain_word),
        InvalidArgument,
        "a version id is 1 to 256 visible ASCII characters, without quotes"
    );
    require!(
        is_place(&import.place)
            && time_in(&import.place) <= now + PLACE_LEAD_MAX
            && import.date >= 0,
        InvalidArgument,
        "the version's place or date is before 1970, or over 1,000 years ahead"
    );
    require!(
        import.date <= now + SKEW,
        InvalidArgument,
        "the version is dated after {}, which is the time here; check both clocks",
        date(time_of(now))
    );
    let has_lock = import.retention.is_some() || import.legal_hold.is_some();
    require!(
        match import.is_marker {
            true => import.etag.is_empty() && !has_lock,
            false => is_plain_word(&import.etag),
        },
        InvalidArgument,
        "an object needs an ETag, and a delete marker has neither an ETag nor a lock"
    );
    require!(
        !encryption::has_client_key(call) && !call.is_form,
        InvalidRequest,
        "an import takes neither a client's encryption key nor a form"
    );
    call.notes.import(&import);
    Ok(Some(import))
}

fn describe(call: &Call, import: &Import, history: &History) -> Result<Version> {
    let now = call.now();
    let mut version = import.version(now.later);
    if !import.is_marker {
        version.headers = kept_headers(call)?;
        version.tags = tags::of_header(call)?;
    }
    if !history.bucket.value.has_lock && version.check_not_locked(now.earlier, false).is_ok() {
        (version.retention, version.legal_hold) = (None, None);
    }
    Ok(version)
}

/// Judges what a version gets, as the calls that would otherwise give it that are judged.
async fn judge(call: &Call, history: &History, before: &Version, after: &Version) -> Result<()> {
    let settings = &history.bucket.value;
    let retention = after.retention.filter(|new| Some(*new) != before.retention);
    let has_new_hold = after.legal_hold != before.legal_hold;
    if retention.is_some() || has_new_hold {
        settings.check_has_lock()?;
    }
    if let Some(retention) = retention.filter(|retention| retention.until > call.now().earlier) {
        check_may_retain(call, settings, retention)?;
    }
    for (action, is_done) in [
        (Action::PutObjectRetention, retention.is_some()),
        (Action::PutObjectLegalHold, has_new_hold),
        (Action::PutObjectTagging, after.tags != before.tags),
        (Action::DeleteObject, after.is_marker && !before.is_marker),
    ] {
        if is_done {
            let permission = &call.permission;
            (permission.judge_object(action, KeyRole::Append, &history.name)).await?;
        }
    }
    Ok(())
}

/// Judges a version that is not there yet.
async fn admit(call: &Call, history: &History, version: &mut Version) -> Result<()> {
    judge(call, history, &Version::default(), version).await?;
    history.make_room(call.backend(), version).await.map(drop)
}

/// For a version whose bytes have come. Without a retention that is in force it gets the bucket's
/// default, unless an admin imports it.
fn arrived(call: &Call, history: &History, mut version: Version) -> Version {
    let now = call.now().later;
    version.arrive(now);
    if let Some(default) = history.bucket.value.default_retention
        && (version.is_replica() || call.permission.role() < KeyRole::Admin)
        && version.retention.is_none_or(|own| own.until <= now)
    {
        version.retention = Some(default.from(now));
    }
    version
}

/// Gives a version that is there already the tags and the stronger locks of `sent`.
async fn update(
    call: &Call,
    history: &History,
    mut stored: Stored,
    sent: &Version,
) -> Result<Version> {
    let backend = call.backend();
    let now = call.now();
    let before = stored.value.clone();
    let version = &mut stored.value;
    version.add_locks(sent, now.earlier);
    if version.tags != sent.tags {
        // A tag can bring a version under a lifecycle rule. So one that a replica brings starts the
        // periods anew, and reaches only a replica.
        if !sent.is_replica() || version.is_replica() {
            version.tags = sent.tags.clone();
        }
        if sent.is_replica() {
            version.arrive(now.later);
        }
    }
    // The other changes are stored all the same.
    let verdict = match sent.is_replica() {
        true => version.check_has_retention_of(sent, now.earlier),
        false => Ok(()),
    };
    let has_same_locks =
        (version.retention, version.legal_hold) == (before.retention, before.legal_hold);
    if has_same_locks && version.tags == before.tags {
        history.confirm(backend).await?;
        return verdict.map(|()| before);
    }
    if version.origin.is_none() && version.legal_hold != before.legal_hold {
        call.check_role(
            KeyRole::Admin,
            "a legal hold on a version that was put here",
        )?;
    }
    judge(call, history, &before, version).await?;
    let allowance = Allowance::of_bucket(call, &history.name.bucket).await?;
    (allowance.check_tags(backend, &before.tags, &version.tags)).await?;
    call.notes.changed_version(&before, version);
    let mut batch = history.bucket.check(Batch::new());
    if !sent.is_replica() {
        batch =
            Work::of_known(now.later).queue(&history.bucket.value, &history.name, version, batch);
    }
    backend.batch(stored.save(batch)?).await?;
    verdict.map(|()| stored.value)
}

async fn load(call: &Call, name: &ObjectName, id: &str) -> Result<History> {
    let history = History::load_to_insert(call.backend(), name, id).await?;
    call.permission.renew(&history.bucket).await?;
    Ok(history)
}

async fn allowance(call: &Call, history: &History, version: &Version) -> Result<Allowance> {
    match version.is_named {
        // The head and an alias count as two more records.
        true => {
            Ok((Allowance::for_record(call, history, version).await?).with_parts(&history.name, 2))
        }
        false => Allowance::for_version(call, history, version).await,
    }
}

enum Begun {
    Done(Version),
    NeedsBytes(Box<History>, Version),
}

async fn begin(call: &Call, name: &ObjectName, import: &Import) -> Result<Begun> {
    let backend = call.backend();
    let history = load(call, name, &import.id).await?;
    let mut version = describe(call, import, &history)?;
    if let Some(stored) = history.find_same(backend, &version).await? {
        return update(call, &history, stored, &version)
            .await
            .map(Begun::Done);
    }
    require!(
        !import.is_update,
        NoSuchVersion,
        "{:?} has no version {}",
        name.key,
        import.id
    );
    admit(call, &history, &mut version).await?;
    if !version.is_marker {
        return Ok(Begun::NeedsBytes(history.into(), version));
    }
    let allowance = allowance(call, &history, &version).await?;
    allowance.check(backend, 0).await?;
    let inserted = history.insert(backend, version, Content::None, Batch::new());
    inserted.await.map(Begun::Done)
}

async fn put_bytes(
    call: &Call,
    first: History,
    described: Version,
    body: Option<dto::StreamingBlob>,
    length: Option<i64>,
) -> Result<Version> {
    let backend = call.backend();
    let name = first.name.clone();
    let key = encryption::for_object(call, &first.bucket.value).await?;
    let chunk_key = first.chunk_key_for(&described);
    let allowance = allowance(call, &first, &described).await?;
    let mut written = receive(
        call,
        &chunk_key,
        body,
        length,
        None,
        key.as_ref(),
        &allowance,
    )
    .await?;
    let version = written.version(described);
    let mut first = Some(first);
    retrying!(async {
        let history = match first.take() {
            Some(history) => history,
            None => load(call, &name, version.public_id()).await?,
        };
        if let Some(stored) = history.find_same(backend, &version).await? {
            return update(call, &history, stored, &version).await;
        }
        require!(
            history.chunk_key_for(&version) == chunk_key,
            SlowDown,
            "the newest version of the key has changed meanwhile; send this one again"
        );
        judge(call, &history, &Version::default(), &version).await?;
        let content = Content::Upload(&mut *written.upload);
        let version = arrived(call, &history, version.clone());
        let inserted = history.insert(backend, version, content, Batch::new());
        let inserted = inserted.await?;
        call.notes.new_version(&inserted);
        Ok(inserted)
    })
}

pub(super) async fn put_object(
    call: &mut Call,
    import: Import,
    input: dto::PutObjectInput,
) -> Result<dto::PutObjectOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let version = match retrying!(begin(call, &name, &import).await)? {
        Begun::Done(version) => version,
        Begun::NeedsBytes(history, version) => {
            put_bytes(call, *history, version, input.body, input.content_length).await?
        }
    };
    Ok(dto::PutObjectOutput {
        e_tag: Some(version.e_tag()),
        version_id: new_version_id(&version),
        ..Default::default()
    })
}

/// The version that an upload is to make.
pub(super) async fn describe_upload(
    call: &Call,
    import: &Import,
    history: &History,
) -> Result<Version> {
    require!(
        !import.is_marker && !import.is_update,
        InvalidArgument,
        "a delete marker or an update has no parts"
    );
    let mut version = describe(call, import, history)?;
    admit(call, history, &mut version).await?;
    Ok(version)
}

/// If an upload of the same version was broken off, this gives it the `wanted` state and keeps its
/// parts. Returns its id and its version.
pub(super) async fn resume_upload(
    call: &Call,
    history: &History,
    wanted: &UploadState,
) -> Result<Option<(String, Version)>> {
    fn likeness(state: &UploadState) -> impl PartialEq {
        let version = &state.version;
        let kind = (
            version.origin.is_some(),
            version.is_replica(),
            version.has_store_key(),
        );
        (kind, version.public_id(), &version.etag, state.checksum)
    }
    let backend = call.backend();
    let mut uploads = Cursor::all(backend, history.name.with_id(Kind::Upload, ""));
    while let Some(chunk) = uploads.next_chunk().await? {
        let mut upload = Upload::of(chunk)?;
        if likeness(&upload.value) == likeness(wanted) {
            let encryption = upload.value.version.encryption.take();
            upload.value = wanted.clone();
            upload.value.version.encryption = encryption;
            (upload.rewrite(backend, history.bucket.check(Batch::new()))).await?;
            return Ok(Some((split_id(&upload.chunk.key).1, upload.value.version)));
        }
    }
    Ok(None)
}

/// Stores the `version` that an upload has made, with its `list` of parts. `batch` ends the upload.
pub(super) async fn complete(
    call: &Call,
    name: &ObjectName,
    upload: &Upload,
    version: Version,
    list: Vec<u8>,
    batch: Batch,
) -> Result<(Version, Bucket)> {
    let backend = call.backend();
    let history = load(call, name, version.public_id()).await?;
    if let Some(stored) = history.find_same(backend, &version).await? {
        upload.abort(backend, Batch::new()).await?;
        return Ok((stored.value, history.bucket));
    }
    let chunk_key = history.chunk_key_for(&version);
    let mut content = backend.start_put(&chunk_key, list.len() as u64).await?;
    content.write(list.into()).await?;
    let version = arrived(call, &history, version);
    let inserted = history.insert(backend, version, Content::Upload(&mut *content), batch);
    Ok((inserted.await?, history.bucket))
}
