//! The calls on a bucket's policy and its public-access block.

use s3s::dto::{self, PublicAccessBlockConfiguration};

use super::Call;
use crate::Batch;
use crate::api::Priority;
use crate::s3::access::Policy;
use crate::s3::error::{Refusal, Result};
use crate::s3::model::bucket::{self, PublicAccessBlock, Settings};
use crate::s3::model::document::{Document, Topic};
use crate::s3::model::public_access;

/// Of a policy as it is sent, with all its white space.
const SENT_BYTES_MAX: usize = 64 << 10;

pub(super) async fn get_bucket_policy(
    call: &mut Call,
    input: dto::GetBucketPolicyInput,
) -> Result<dto::GetBucketPolicyOutput> {
    let document = Topic::Policy.read(call.backend(), &input.bucket).await?;
    let document =
        document.ok_or_else(|| refusal!(NoSuchBucketPolicy, "the bucket has no policy"))?;
    call.reply_with("content-type", "application/json")?;
    Ok(dto::GetBucketPolicyOutput {
        policy: Some(document.text),
    })
}

fn too_long() -> Refusal {
    refusal!(
        MalformedPolicy,
        "the policy is too long; the limit is about 14 KB without white space"
    )
}

/// The policy as it was sent or, if that is too long, without its white space.
fn document_of(text: String) -> Result<Document> {
    let sent = Document { text };
    if sent.fits() {
        return Ok(sent);
    }
    let json = serde_json::from_str::<serde_json::Value>(&sent.text).ok();
    let compact = json.map(|json| Document {
        text: json.to_string(),
    });
    compact.filter(Document::fits).ok_or_else(too_long)
}

pub(super) async fn put_bucket_policy(
    call: &mut Call,
    input: dto::PutBucketPolicyInput,
) -> Result<dto::PutBucketPolicyOutput> {
    require!(
        input.confirm_remove_self_bucket_access != Some(true),
        NotImplemented,
        "no policy can keep an admin from changing it"
    );
    if input.policy.len() > SENT_BYTES_MAX {
        return Err(too_long());
    }
    let text = input.policy.trim_start_matches('\u{feff}');
    let policy = Policy::parse(&input.bucket, text)
        .map_err(|cause| refusal!(MalformedPolicy, "the policy cannot be used: {cause}"))?;
    for given in policy.key_names() {
        if let Some(name) = call
            .context
            .keyring
            .name_of(given)
            .filter(|name| name != given)
        {
            return Err(refusal!(
                MalformedPolicy,
                "{given} is an access key, and a policy names keys; write arn:aws:iam:::user/{name}"
            ));
        }
    }
    let document = document_of(text.into())?;
    let backend = call.backend();
    let check = |settings: &Settings| {
        let block = public_access::block(backend, settings);
        require!(
            !policy.is_public() || block.is_none_or(|block| !block.block_public_policy),
            AccessDenied,
            "the policy allows something to everyone, and the bucket's public-access block forbids \
             that; to lift the block, send DeletePublicAccessBlock"
        );
        Ok(())
    };
    let written = Topic::Policy.write(backend, &input.bucket, Some(&document), check);
    written.await.map(|()| Default::default())
}

pub(super) async fn delete_bucket_policy(
    call: &mut Call,
    input: dto::DeleteBucketPolicyInput,
) -> Result<dto::DeleteBucketPolicyOutput> {
    Topic::Policy.delete(call.backend(), &input.bucket).await?;
    Ok(Default::default())
}

pub(super) async fn get_bucket_policy_status(
    call: &mut Call,
    input: dto::GetBucketPolicyStatusInput,
) -> Result<dto::GetBucketPolicyStatusOutput> {
    let policy = retrying!(async {
        let bucket = bucket::load(call.backend(), &input.bucket).await?;
        call.context.policies.policy_of(&bucket).await
    })?;
    let is_public = Some(policy.is_some_and(|policy| policy.is_public()));
    Ok(dto::GetBucketPolicyStatusOutput {
        policy_status: Some(dto::PolicyStatus { is_public }),
    })
}

pub(super) async fn get_public_access_block(
    call: &mut Call,
    input: dto::GetPublicAccessBlockInput,
) -> Result<dto::GetPublicAccessBlockOutput> {
    let settings = call.settings(&input.bucket).await?;
    let block = public_access::block(call.backend(), &settings).ok_or_else(|| {
        let code = "NoSuchPublicAccessBlockConfiguration";
        let message = "the bucket's public-access block has been deleted";
        Refusal::custom(http::StatusCode::NOT_FOUND, code, message)
    })?;
    Ok(dto::GetPublicAccessBlockOutput {
        public_access_block_configuration: Some(PublicAccessBlockConfiguration {
            block_public_acls: Some(block.block_public_acls),
            block_public_policy: Some(block.block_public_policy),
            ignore_public_acls: Some(block.ignore_public_acls),
            restrict_public_buckets: Some(block.restrict_public_buckets),
        }),
    })
}

pub(super) async fn put_public_access_block(
    call: &mut Call,
    input: dto::PutPublicAccessBlockInput,
) -> Result<dto::PutPublicAccessBlockOutput> {
    let given = input.public_access_block_configuration;
    let block = PublicAccessBlock {
        block_public_acls: given.block_public_acls == Some(true),
        ignore_public_acls: given.ignore_public_acls == Some(true),
        block_public_policy: given.block_public_policy == Some(true),
        restrict_public_buckets: given.restrict_public_buckets == Some(true),
    };
    save_block(call, &input.bucket, Some(block)).await?;
    Ok(Default::default())
}

pub(super) async fn delete_public_access_block(
    call: &mut Call,
    input: dto::DeletePublicAccessBlockInput,
) -> Result<dto::DeletePublicAccessBlockOutput> {
    save_block(call, &input.bucket, None).await?;
    Ok(Default::default())
}

/// Strangers may be what has filled the pool, so this works in a full one too.
async fn save_block(call: &Call, name: &str, block: Option<PublicAccessBlock>) -> Result<()> {
    let backend = call.backend();
    retrying!(async {
        let mut bucket = bucket::load(backend, name).await?;
        public_access::set_block(backend, &mut bucket.value, block)?;
        let batch = Batch::new().priority(Priority::Freeing);
        backend.batch(bucket.save(batch)?).await?;
        Ok(())
    })
}
