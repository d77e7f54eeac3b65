//! The headers and tags that `metadata=true` adds to a listing, in the form that MinIO gave it.
//!
//! `mc find` and `mc mirror` ask for them, and take an entry without them to have none.
//! An import asks for its own details in the same way.

use std::sync::Arc;

use s3s::xml::{SerResult, Serializer};

use super::describe::METADATA;
use super::{Call, import};
use crate::s3::access::{Action, Permission, Sharing};
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::import::{DETAILS_ELEMENT, DETAILS_PARAMETER, Details};
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::version::Stored;

/// Shows of each object only what the caller could also get by asking for it.
pub(super) struct Metadata {
    permission: Arc<Permission>,
    sharing: Sharing,
    is_for_import: bool,
}

impl Metadata {
    pub async fn if_asked(call: &Call) -> Result<Option<Self>> {
        let is_asked = |name| call.parameter(name).as_deref() == Some("true");
        let is_for_import = is_asked(DETAILS_PARAMETER);
        if is_for_import {
            import::check_right(call, KeyRole::Write)?;
        } else if !is_asked("metadata") {
            return Ok(None);
        }
        Ok(Some(Self {
            is_for_import,
            permission: call.permission.clone(),
            sharing: call.permission.confirm().await?,
        }))
    }

    pub fn write(&self, writer: &mut Serializer<&mut Vec<u8>>, stored: &Stored) -> SerResult {
        let version = &stored.value;
        let (kind, name, _) = ObjectName::parse(&stored.chunk.key).expect("the key of a version");
        let id = (kind != Kind::Current).then_some(version.id.as_str());
        let claim = &self.permission.claim;
        let may = |action| claim.may_read(&self.sharing, action, &name, id);
        if self.is_for_import {
            let tags = may(Action::GetObjectTagging).then(|| version.tags.clone());
            let details = Details {
                place: version.id.clone(),
                source: (version.origin.as_ref()).and_then(|origin| origin.source.clone()),
                retention: version
                    .retention
                    .filter(|_| may(Action::GetObjectRetention)),
                legal_hold: version
                    .legal_hold
                    .filter(|_| may(Action::GetObjectLegalHold)),
                tags: tags.unwrap_or_default(),
            };
            let text = serde_json::to_string(&details).expect("it has only text as keys");
            return writer.content(DETAILS_ELEMENT, &text);
        }
        if may(Action::GetObject) {
            writer.element("UserMetadata", |writer| {
                let mut headers = version.headers.iter().filter(|(name, _)| is_xml_name(name));
                headers.try_for_each(|(name, value)| writer.content(&as_mc_spells(name), value))
            })?;
        }
        if may(Action::GetObjectTagging) {
            let mut tags = form_urlencoded::Serializer::new(String::new());
            writer.content("UserTags", &tags.extend_pairs(&version.tags).finish())?;
        }
        Ok(())
    }
}

/// A header's name may hold characters that an element's may not. Such a header is left out.
fn is_xml_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    name.bytes().all(is_allowed)
}

/// In the name of user metadata, each word starts with a capital.
fn as_mc_spells(name: &str) -> String {
    if !name.starts_with(METADATA) {
        return name.into();
    }
    let words = name.split_inclusive('-');
    words
        .map(|word| word[..1].to_ascii_uppercase() + &word[1..])
        .collect()
}
