//! A form's signature, and the policy that it signs.

use std::ops::RangeInclusive;

use hmac::{Hmac, KeyInit, Mac};
use s3s::post_policy::{PostPolicy, PostPolicyCondition as Condition};
use sha2::Sha256;

use super::parts::Fields;
use crate::s3::error::Result;
use crate::s3::http::gate::{SCHEME, old_signature};
use crate::s3::model::record::{Micros, micros_of};

/// A form has all of these, or none.
pub(super) const SIGNATURE_FIELDS: [&str; 5] = [
    "policy",
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-signature",
];

pub(super) struct Signature<'a> {
    pub access_key: &'a str,
    /// `DATE/REGION/s3/aws4_request`
    scope: &'a str,
    /// In base64, as it is signed.
    policy: &'a str,
    value: &'a str,
}

fn mac(key: &[u8], text: &str) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("a key may have any length");
    mac.chain_update(text)
}

impl<'a> Signature<'a> {
    /// `None` if the form is not signed.
    pub fn of(fields: &'a Fields) -> Result<Option<Self>> {
        if fields.contains_key("signature") || fields.contains_key("awsaccesskeyid") {
            return Err(old_signature());
        }
        let values = SIGNATURE_FIELDS.map(|name| fields.get(name));
        let [
            Some(policy),
            Some(algorithm),
            Some(credential),
            Some(date),
            Some(value),
        ] = values
        else {
            require!(
                values.iter().all(Option::is_none),
                InvalidArgument,
                "a signed form needs all of the fields {}",
                SIGNATURE_FIELDS.join(", ")
            );
            return Ok(None);
        };
        if algorithm != SCHEME {
            return Err(old_signature());
        }
        let (access_key, scope) = credential.split_once('/').unwrap_or_default();
        let steps = Vec::from_iter(scope.split('/'));
        require!(
            matches!(steps[..], [day, _, "s3", "aws4_request"] if date.get(..8) == Some(day)),
            InvalidArgument,
            "x-amz-credential must be ACCESS_KEY/DATE/REGION/s3/aws4_request, with the date of x-amz-date"
        );
        Ok(Some(Self {
            access_key,
            scope,
            policy,
            value,
        }))
    }

    /// Returns the policy, if the signature was made with this secret.
    pub fn verify(&self, secret: &str) -> Result<PostPolicy> {
        let derive = |key: Vec<u8>, step| mac(&key, step).finalize().into_bytes().to_vec();
        let key = (self.scope.split('/')).fold(format!("AWS4{secret}").into(), derive);
        let value = hex::decode(self.value).unwrap_or_default();
        require!(
            mac(&key, self.policy).verify_slice(&value).is_ok(),
            SignatureDoesNotMatch,
            "the signature does not match the form's policy; check the secret key"
        );
        PostPolicy::from_base64(self.policy)
            .map_err(|error| refusal!(InvalidPolicyDocument, "the form's policy: {error}"))
    }
}

fn needs_condition(field: &str) -> bool {
    !["policy", "x-amz-signature"].contains(&field) && !field.starts_with("x-ignore-")
}

fn starts_with(field: &str, value: &str, prefix: &str) -> bool {
    match field {
        // A browser goes by the last type of a list.
        "content-type" => value
            .split(',')
            .all(|one| one.trim_start().starts_with(prefix)),
        _ => value.starts_with(prefix),
    }
}

/// Checks that the fields meet each condition, and that each field has one. Returns the sizes
/// that the file may have.
pub(super) fn check(
    policy: &PostPolicy,
    fields: &Fields,
    now: Micros,
) -> Result<RangeInclusive<u64>> {
    require!(
        now < micros_of(policy.expiration.clone()),
        AccessDenied,
        "the form's policy has expired"
    );
    let value_of = |field: &str| fields.get(field).map_or("", String::as_str);
    let mut sizes = 0..=u64::MAX;
    let mut checked = Vec::new();
    for condition in &policy.conditions {
        let (field, holds) = match condition {
            Condition::Eq { field, value } => (field, value_of(field) == value),
            Condition::StartsWith { field, prefix } => {
                (field, starts_with(field, value_of(field), prefix))
            }
            Condition::ContentLengthRange { min, max } => {
                sizes = *min.max(sizes.start())..=*max.min(sizes.end());
                continue;
            }
        };
        // The values stay out of the message, because one may be a key for encryption.
        require!(
            holds,
            AccessDenied,
            "the field {field:?} does not meet its condition in the form's policy"
        );
        checked.push(field);
    }
    for field in fields.keys().filter(|field| needs_condition(field)) {
        require!(
            checked.contains(&field),
            AccessDenied,
            "the form's policy has no condition for the field {field:?}"
        );
    }
    Ok(sizes)
}
