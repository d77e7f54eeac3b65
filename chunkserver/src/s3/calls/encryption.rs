//! The headers of server-side encryption: which key a request encrypts or decrypts with.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::StatusCode;
use s3s::crypto::{Checksum, Md5};

use super::Call;
use crate::s3::cipher::{Secret, WrappingKey};
use crate::s3::error::{Refusal, Result};
use crate::s3::model::bucket::Settings;
use crate::s3::model::data_keys::Unlocked;
use crate::s3::model::version::Version;

pub(super) const AES256: &str = "AES256";
const METHOD: &str = "x-amz-server-side-encryption";
const OF_KMS: [&str; 2] = [
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-server-side-encryption-context",
];
/// This only saves calls to a KMS, so it asks for nothing here.
const BUCKET_KEY: &str = "x-amz-server-side-encryption-bucket-key-enabled";

/// The headers with a client's algorithm, its key, and the MD5 of that.
type KeyHeaders = [&'static str; 3];
const OF_OBJECT: KeyHeaders = [
    "x-amz-server-side-encryption-customer-algorithm",
    "x-amz-server-side-encryption-customer-key",
    "x-amz-server-side-encryption-customer-key-md5",
];
const OF_SOURCE: KeyHeaders = [
    "x-amz-copy-source-server-side-encryption-customer-algorithm",
    "x-amz-copy-source-server-side-encryption-customer-key",
    "x-amz-copy-source-server-side-encryption-customer-key-md5",
];

/// Whether the calls on objects heed this header.
pub(in crate::s3) fn is_encryption_header(name: &str) -> bool {
    let lists: [&[&str]; 4] = [&[METHOD, BUCKET_KEY], &OF_KMS, &OF_OBJECT, &OF_SOURCE];
    lists.iter().any(|list| list.contains(&name))
}

fn has_any(call: &Call, names: &[&str]) -> bool {
    names.iter().any(|name| call.headers.contains_key(*name))
}

pub(super) fn has_client_key(call: &Call) -> bool {
    has_any(call, &OF_OBJECT)
}

fn client_key(call: &Call, headers: KeyHeaders) -> Result<Option<WrappingKey>> {
    if !has_any(call, &headers) {
        return Ok(None);
    }
    for name in headers {
        require!(
            has_any(call, &[name]),
            InvalidArgument,
            "a request with a client's encryption key also needs the header {name}"
        );
    }
    let [algorithm, key, md5] = headers;
    if call.joined_header(algorithm) != AES256 {
        let message = format!("{algorithm} must be {AES256}");
        let code = "InvalidEncryptionAlgorithmError";
        return Err(Refusal::custom(StatusCode::BAD_REQUEST, code, message));
    }
    let decoded = |name| (BASE64_STANDARD.decode(call.joined_header(name))).unwrap_or_default();
    let secret = Secret::from_bytes(&decoded(key));
    let secret =
        secret.ok_or_else(|| refusal!(InvalidArgument, "{key} must be 32 bytes in base64"))?;
    require!(
        decoded(md5) == Md5::checksum(secret.bytes()),
        InvalidArgument,
        "{md5} is not the MD5 of the key"
    );
    Ok(Some(WrappingKey::of_client(secret)))
}

/// Refuses any method but that of the server's own key. `name` says where the request gives it.
pub(super) fn check_method(name: &str, method: &str, has_kms_key: bool) -> Result<()> {
    require!(
        !["aws:kms", "aws:kms:dsse"].contains(&method),
        NotImplemented,
        "encryption with a KMS is not supported; ask for {AES256}, or send a key of your own"
    );
    require!(
        !has_kms_key,
        InvalidArgument,
        "a KMS key or context needs the method aws:kms, which is not supported"
    );
    require!(method == AES256, InvalidArgument, "{name} must be {AES256}");
    Ok(())
}

/// Whether a write asks for the server's own key.
pub(super) fn asks_for_store_key(call: &Call) -> Result<bool> {
    let has_kms_key = has_any(call, &OF_KMS);
    if !has_kms_key && !has_any(call, &[METHOD]) {
        return Ok(false);
    }
    require!(
        !has_any(call, &OF_OBJECT),
        InvalidArgument,
        "a request may have {METHOD} or a client's encryption key, and not both"
    );
    check_method(METHOD, &call.joined_header(METHOD), has_kms_key)?;
    Ok(true)
}

pub(super) fn check_has_store_key(key: &Option<WrappingKey>) -> Result<()> {
    require!(
        key.is_some(),
        NotImplemented,
        "encryption with the server's key is asked for, and this server has no encryption_key_file"
    );
    Ok(())
}

/// The key of a new object or upload, unless that is to be plain.
pub(super) async fn for_object(call: &Call, settings: &Settings) -> Result<Option<WrappingKey>> {
    let is_asked = asks_for_store_key(call)?;
    let of_client = client_key(call, OF_OBJECT)?;
    let of_store = call.context.vault.key_to_write().await?;
    if of_client.is_none() && (is_asked || settings.encryption.is_some()) {
        check_has_store_key(&of_store)?;
    }
    Ok(of_client.or(of_store))
}

/// The key of a new part, which is encrypted as its upload was begun.
pub(super) async fn for_part(call: &Call, upload: &Version) -> Result<Option<Unlocked>> {
    check_step(call, upload, false)?;
    call.context.vault.key_to_write().await?;
    unlock(call, upload, OF_OBJECT).await
}

/// Checks the headers of a later step of an upload. Unless it `needs_key`, it may leave out the
/// client's key that the upload was begun with.
pub(super) fn check_step(call: &Call, upload: &Version, needs_key: bool) -> Result<()> {
    require!(
        !asks_for_store_key(call)? || upload.has_store_key(),
        InvalidRequest,
        "the upload was not begun with this encryption; ask for it in CreateMultipartUpload"
    );
    if needs_key || has_any(call, &OF_OBJECT) {
        fitting_key(call, upload, OF_OBJECT)?;
    }
    Ok(())
}

/// Whether the checksums of an upload's parts must be withheld, for want of the client's key.
pub(super) fn hides_checksums(call: &Call, upload: &Version) -> bool {
    upload.has_client_key() && !has_any(call, &OF_OBJECT)
}

/// Checks the headers of a read. To describe a version takes no store key.
pub(super) fn check_read(call: &Call, version: &Version) -> Result<()> {
    require!(
        !has_any(call, &[METHOD]) && !has_any(call, &OF_KMS),
        InvalidArgument,
        "only a write may have {METHOD}; a read decrypts without it"
    );
    fitting_key(call, version, OF_OBJECT).map(drop)
}

pub(super) async fn to_read(call: &Call, version: &Version) -> Result<Option<Unlocked>> {
    unlock(call, version, OF_OBJECT).await
}

pub(super) async fn to_copy(call: &Call, source: &Version) -> Result<Option<Unlocked>> {
    unlock(call, source, OF_SOURCE).await
}

async fn unlock(call: &Call, version: &Version, headers: KeyHeaders) -> Result<Option<Unlocked>> {
    let mut key = fitting_key(call, version, headers)?;
    let Some(envelope) = version.encryption.clone() else {
        return Ok(None);
    };
    if let Some(fingerprint) = &envelope.store_key {
        key = Some(call.context.vault.key_to_read(fingerprint).await?);
    }
    Ok(key.map(|key| Unlocked { envelope, key }))
}

/// The client's key. The request must have one if, and only if, the version was encrypted with it.
fn fitting_key(call: &Call, version: &Version, headers: KeyHeaders) -> Result<Option<WrappingKey>> {
    let [_, name, _] = headers;
    let envelope = version.encryption.as_ref();
    let envelope = envelope.filter(|_| version.has_client_key());
    match (client_key(call, headers)?, envelope) {
        (None, None) => Ok(None),
        (Some(key), Some(envelope)) if key.opens(envelope) => Ok(Some(key)),
        (Some(_), Some(_)) => Err(refusal!(
            InvalidArgument,
            "{name} is not the key that the object is encrypted with"
        )),
        (Some(_), None) => Err(refusal!(
            InvalidRequest,
            "the object is not encrypted with a client's key, so the request may not have {name}"
        )),
        (None, Some(_)) => Err(refusal!(
            InvalidRequest,
            "the object is encrypted with a client's key; send that in {name}"
        )),
    }
}

/// Sets the headers that say how a version or an upload is encrypted.
pub(super) fn describe(call: &mut Call, version: &Version) -> Result<()> {
    let [algorithm, _, md5] = OF_OBJECT;
    if version.has_store_key() {
        call.reply_with(METHOD, AES256)?;
    } else if version.has_client_key() {
        call.reply_with(algorithm, AES256)?;
        if has_any(call, &[md5]) {
            call.reply_with(md5, call.joined_header(md5))?;
        }
    }
    Ok(())
}
