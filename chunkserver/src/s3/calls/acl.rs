//! Access control lists. Everything has one owner and is private, and that cannot be changed.

use s3s::dto::{self, AccessControlPolicy, Grant, Grantee, Owner, Permission, Type};

use super::Call;
use crate::s3::error::Result;
use crate::s3::model::names::ObjectName;
use crate::s3::model::upload::UploadState;

pub(in crate::s3) const OWNER: &str = "chunkserver";
pub(in crate::s3) const ACLS_ARE_OFF: &str =
    "ACLs are off, and all is private; to share a bucket, give it a policy";
/// S3's name for a bucket whose ACLs are off.
const OWNERSHIP: &str = dto::ObjectOwnership::BUCKET_OWNER_ENFORCED;

pub(super) fn owner() -> Option<Owner> {
    Some(Owner {
        display_name: Some(OWNER.into()),
        id: Some(OWNER.into()),
    })
}

pub(super) fn initiator(upload: &UploadState) -> Option<dto::Initiator> {
    Some(dto::Initiator {
        display_name: Some(upload.creator.clone()),
        id: Some(upload.creator.clone()),
    })
}

fn grants() -> Option<Vec<Grant>> {
    let grantee = Grantee {
        display_name: Some(OWNER.into()),
        email_address: None,
        id: Some(OWNER.into()),
        type_: Type::from_static(Type::CANONICAL_USER),
        uri: None,
    };
    Some(vec![Grant {
        grantee: Some(grantee),
        permission: Some(Permission::from_static(Permission::FULL_CONTROL)),
    }])
}

/// A canned list has been checked with the headers.
fn check_private(policy: Option<AccessControlPolicy>) -> Result<()> {
    let is_private = |grant: &Grant| {
        let grantee = grant.grantee.as_ref();
        let permission = grant.permission.as_ref().map(Permission::as_str);
        grantee.is_some_and(|grantee| grantee.id.as_deref() == Some(OWNER))
            && permission == Some(Permission::FULL_CONTROL)
    };
    let grants = policy.map(|policy| policy.grants.unwrap_or_default());
    require!(
        grants.is_none_or(|grants| !grants.is_empty() && grants.iter().all(is_private)),
        AccessControlListNotSupported,
        "{ACLS_ARE_OFF}"
    );
    Ok(())
}

pub(super) async fn get_bucket_acl(
    call: &mut Call,
    input: dto::GetBucketAclInput,
) -> Result<dto::GetBucketAclOutput> {
    call.settings(&input.bucket).await?;
    Ok(dto::GetBucketAclOutput {
        grants: grants(),
        owner: owner(),
    })
}

pub(super) async fn put_bucket_acl(
    call: &mut Call,
    input: dto::PutBucketAclInput,
) -> Result<dto::PutBucketAclOutput> {
    call.settings(&input.bucket).await?;
    check_private(input.access_control_policy).map(|()| Default::default())
}

pub(super) async fn get_object_acl(
    call: &mut Call,
    input: dto::GetObjectAclInput,
) -> Result<dto::GetObjectAclOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    retrying!(call.find(&name, input.version_id.as_deref()).await)?;
    Ok(dto::GetObjectAclOutput {
        grants: grants(),
        owner: owner(),
        ..Default::default()
    })
}

pub(super) async fn put_object_acl(
    call: &mut Call,
    input: dto::PutObjectAclInput,
) -> Result<dto::PutObjectAclOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    retrying!(call.find(&name, input.version_id.as_deref()).await)?;
    check_private(input.access_control_policy).map(|()| Default::default())
}

pub(super) async fn get_bucket_ownership_controls(
    call: &mut Call,
    input: dto::GetBucketOwnershipControlsInput,
) -> Result<dto::GetBucketOwnershipControlsOutput> {
    call.settings(&input.bucket).await?;
    let object_ownership = dto::ObjectOwnership::from_static(OWNERSHIP);
    let rules = vec![dto::OwnershipControlsRule { object_ownership }];
    Ok(dto::GetBucketOwnershipControlsOutput {
        ownership_controls: Some(dto::OwnershipControls { rules }),
    })
}

pub(super) async fn put_bucket_ownership_controls(
    call: &mut Call,
    input: dto::PutBucketOwnershipControlsInput,
) -> Result<dto::PutBucketOwnershipControlsOutput> {
    call.settings(&input.bucket).await?;
    let mut rules = input.ownership_controls.rules.iter();
    require!(
        rules.all(|rule| rule.object_ownership.as_str() == OWNERSHIP),
        NotImplemented,
        "the only ownership is {OWNERSHIP}: {ACLS_ARE_OFF}"
    );
    Ok(Default::default())
}
