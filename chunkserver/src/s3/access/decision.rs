//! The one function that decides access.

use super::action::{Action, Grantee};
use super::caller::Caller;
use super::policy::Question;
use super::sharing::Sharing;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::KeyRole;

/// The role in which a caller acts by a policy's Allow. It can weaken no lock.
const GRANTED_ROLE: KeyRole = KeyRole::Write;

pub(super) struct Need<'a> {
    pub question: Question<'a>,
    pub bucket: &'a str,
    pub role: KeyRole,
    /// Names it in a refusal.
    pub what: &'a str,
}

/// Returns the role in which the caller acts, which is at least the one that is needed.
/// `sharing` must be that of the need's bucket.
pub(super) fn decide(need: &Need<'_>, sharing: &Sharing) -> Result<KeyRole> {
    let Question { caller, action, .. } = need.question;
    let own = match action {
        Action::ListAllMyBuckets => caller.key.as_ref().map(|key| key.role),
        _ => caller.own_role(need.bucket),
    };
    // No policy may keep itself from being corrected.
    if own == Some(KeyRole::Admin) && action.is_on_policy() {
        return Ok(KeyRole::Admin);
    }
    let policy = sharing.policy.as_ref();
    let is_granted = own < Some(GRANTED_ROLE)
        && need.can_be_granted()
        && (policy.and_then(|policy| policy.as_ref().ok()))
            .is_some_and(|policy| policy.allows(&need.question, sharing.is_public_blocked));
    let role = if is_granted { Some(GRANTED_ROLE) } else { own };
    let role = role.ok_or_else(|| no_access(caller, need.bucket))?;
    check_role(role, need.role, need.what)?;
    let Some(policy) = policy else {
        return Ok(role);
    };
    // A policy that cannot be read may have denied it.
    let policy = (policy.as_ref()).map_err(|cause| refusal!(InternalError, "{cause}"))?;
    if let Some(number) = policy.denial(&need.question) {
        return Err(refusal!(
            AccessDenied,
            "statement {number} of the bucket's policy denies {}",
            action.name()
        ));
    }
    require!(
        caller.key.is_some() || action != Action::PutObject || !sharing.has_default_retention,
        AccessDenied,
        "the bucket locks each new object, so it takes no unsigned uploads"
    );
    Ok(role)
}

impl Need<'_> {
    /// Whether any policy's Allow could meet this need.
    pub fn can_be_granted(&self) -> bool {
        let is_grantee = match self.question.action.grantee() {
            Grantee::Nobody => false,
            Grantee::Keys => self.question.caller.key.is_some(),
            Grantee::Anyone => true,
        };
        is_grantee && self.role <= GRANTED_ROLE
    }
}

/// The words are the same whether the bucket exists or not.
pub(super) fn no_access(caller: &Caller, bucket: &str) -> Refusal {
    match caller.key {
        Some(_) => refusal!(
            AccessDenied,
            "this key may not use the bucket {bucket:?}, and no policy allows it this request"
        ),
        None => refusal!(
            AccessDenied,
            "the request is not signed, and no public policy allows it"
        ),
    }
}

pub(in crate::s3) fn check_role(role: KeyRole, needed: KeyRole, what: &str) -> Result<()> {
    require!(
        role >= needed,
        AccessDenied,
        "{what} needs the {needed} role, but this key has {role}"
    );
    Ok(())
}
