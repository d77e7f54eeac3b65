//! The tags of objects and of buckets.

use s3s::dto::{self, Tag};
use s3s::xml::Deserializer;

use super::Call;
use super::quota::Allowance;
use crate::s3::error::Result;
use crate::s3::model::bucket::Settings;
use crate::s3::model::names::ObjectName;
use crate::s3::model::version::{Tags, Version};

const OBJECT_TAGS_MAX: usize = 10;
const BUCKET_TAGS_MAX: usize = 50;

fn checked(pairs: impl Iterator<Item = (String, String)>, count_max: usize) -> Result<Tags> {
    let mut tags = Tags::new();
    for (name, value) in pairs {
        require!(
            (1..=128).contains(&name.chars().count()) && value.chars().count() <= 256,
            InvalidTag,
            "a tag has a key of 1 to 128 characters, and a value of up to 256"
        );
        require!(
            tags.insert(name.clone(), value).is_none(),
            InvalidTag,
            "the tag {name:?} is given twice"
        );
        require!(
            tags.len() <= count_max,
            InvalidTag,
            "the limit is {count_max} tags"
        );
    }
    Ok(tags)
}

/// The tags that a request gives a new object.
pub(super) fn of_header(call: &Call) -> Result<Tags> {
    let header = call.joined_header("x-amz-tagging");
    let pairs = form_urlencoded::parse(header.as_bytes());
    checked(pairs.into_owned(), OBJECT_TAGS_MAX)
}

/// The tags in the body of a CreateBucket.
pub(super) fn of_new_bucket(call: &Call) -> Result<Tags> {
    let Some(xml) = &call.xml else {
        return Ok(Tags::new());
    };
    let mut tag_set = Vec::new();
    let read = Deserializer::new(xml).element(|reader, _| {
        reader.for_each_element(|reader, name| {
            if name == b"Tags" {
                tag_set.extend(reader.list_content::<Tag>("Tag")?);
            }
            Ok(())
        })
    });
    read.map_err(|error| refusal!(MalformedXML, "the tags cannot be read: {error}"))?;
    of_xml(tag_set, BUCKET_TAGS_MAX)
}

fn of_xml(tag_set: Vec<Tag>, count_max: usize) -> Result<Tags> {
    let pair = |tag: Tag| (tag.key.unwrap_or_default(), tag.value.unwrap_or_default());
    checked(tag_set.into_iter().map(pair), count_max)
}

fn to_xml(tags: Tags) -> Vec<Tag> {
    tags.into_iter()
        .map(|(name, value)| Tag {
            key: Some(name),
            value: Some(value),
        })
        .collect()
}

async fn tag_bucket(call: &Call, bucket: &str, tags: Tags) -> Result<()> {
    if !tags.is_empty() {
        let allowance = Allowance::of_bucket(call, bucket).await?;
        if allowance.has_quota() {
            let old = call.settings(bucket).await?.tags;
            allowance.check_tags(call.backend(), &old, &tags).await?;
        }
    }
    let change = |settings: &mut Settings| {
        settings.tags = tags.clone();
        Ok(())
    };
    call.update_bucket(bucket, change).await
}

async fn tag_object(
    call: &Call,
    name: ObjectName,
    id: Option<String>,
    tags: Tags,
) -> Result<Option<String>> {
    if !tags.is_empty() {
        let allowance = Allowance::of_bucket(call, &name.bucket).await?;
        if allowance.has_quota() {
            let found = retrying!(call.find(&name, id.as_deref()).await)?;
            let old = &found.stored.value.tags;
            allowance.check_tags(call.backend(), old, &tags).await?;
        }
    }
    let change = |_: &Settings, version: &mut Version| {
        version.tags = tags.clone();
        Ok(())
    };
    call.update(&name, id.as_deref(), change).await
}

pub(super) async fn get_bucket_tagging(
    call: &mut Call,
    input: dto::GetBucketTaggingInput,
) -> Result<dto::GetBucketTaggingOutput> {
    let tags = call.settings(&input.bucket).await?.tags;
    require!(!tags.is_empty(), NoSuchTagSet, "the bucket has no tags");
    Ok(dto::GetBucketTaggingOutput {
        tag_set: to_xml(tags),
    })
}

pub(super) async fn put_bucket_tagging(
    call: &mut Call,
    input: dto::PutBucketTaggingInput,
) -> Result<dto::PutBucketTaggingOutput> {
    let tags = of_xml(input.tagging.tag_set, BUCKET_TAGS_MAX)?;
    tag_bucket(call, &input.bucket, tags).await?;
    Ok(Default::default())
}

pub(super) async fn delete_bucket_tagging(
    call: &mut Call,
    input: dto::DeleteBucketTaggingInput,
) -> Result<dto::DeleteBucketTaggingOutput> {
    tag_bucket(call, &input.bucket, Tags::new()).await?;
    Ok(Default::default())
}

pub(super) async fn get_object_tagging(
    call: &mut Call,
    input: dto::GetObjectTaggingInput,
) -> Result<dto::GetObjectTaggingOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let found = retrying!(call.find(&name, input.version_id.as_deref()).await)?;
    Ok(dto::GetObjectTaggingOutput {
        version_id: found.version_id(),
        tag_set: to_xml(found.stored.value.tags),
    })
}

pub(super) async fn put_object_tagging(
    call: &mut Call,
    input: dto::PutObjectTaggingInput,
) -> Result<dto::PutObjectTaggingOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    let tags = of_xml(input.tagging.tag_set, OBJECT_TAGS_MAX)?;
    Ok(dto::PutObjectTaggingOutput {
        version_id: tag_object(call, name, input.version_id, tags).await?,
    })
}

pub(super) async fn delete_object_tagging(
    call: &mut Call,
    input: dto::DeleteObjectTaggingInput,
) -> Result<dto::DeleteObjectTaggingOutput> {
    let name = ObjectName::new(input.bucket, input.key)?;
    Ok(dto::DeleteObjectTaggingOutput {
        version_id: tag_object(call, name, input.version_id, Tags::new()).await?,
    })
}
