//! The XML that is exchanged with other servers, besides listings.

use quick_xml::Reader;
pub(in crate::s3) use quick_xml::escape::escape;
use quick_xml::events::Event;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Failure, Outcome};
use crate::s3::model::version::Tags;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct ErrorDocument {
    pub code: String,
    pub message: String,
    pub region: Option<String>,
}

/// What is read of the small replies. Each has only some of this.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::s3) struct Document {
    pub status: String,
    pub upload_id: String,
    code: String,
    message: String,
    #[serde(rename = "ETag")]
    etag: String,
    pub is_truncated: bool,
    pub part: Vec<Part>,
    tag_set: TagSet,
    rule: Vec<LifecycleRule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct LifecycleRule {
    status: String,
    noncurrent_version_expiration: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(in crate::s3) struct Part {
    pub part_number: u32,
    #[serde(rename = "ETag")]
    pub etag: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TagSet {
    tag: Vec<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

impl Document {
    /// Of lifecycle rules.
    pub fn expires_old_versions(&self) -> bool {
        let mut enabled = self.rule.iter().filter(|rule| rule.status == "Enabled");
        enabled.any(|rule| rule.noncurrent_version_expiration.is_some())
    }

    /// A completion or a copy can fail after its status has been sent.
    pub fn check_is_stored(&self) -> Outcome<()> {
        match self.etag.is_empty() {
            true => Err(Failure::passing(format!(
                "storing the object failed with {:.100}: {:.500}",
                self.code, self.message
            ))),
            false => Ok(()),
        }
    }

    pub fn tags(self) -> Tags {
        (self.tag_set.tag.into_iter().map(|tag| (tag.key, tag.value))).collect()
    }
}

pub(in crate::s3) fn tags_document(tags: &Tags) -> String {
    let tag = |(key, value): (&String, &String)| {
        format!(
            "<Tag><Key>{}</Key><Value>{}</Value></Tag>",
            escape(key),
            escape(value)
        )
    };
    format!(
        "<Tagging><TagSet>{}</TagSet></Tagging>",
        String::from_iter(tags.iter().map(tag))
    )
}

/// What a document of settings says, in a form that is the same from any server: without the order
/// of its elements, the ids of rules, and what is empty or false. `None` if it is not XML.
pub(in crate::s3) fn outline(xml: &[u8]) -> Option<String> {
    let mut reader = Reader::from_reader(xml);
    // For each open element, its text and the outlines of its children.
    let mut open = Vec::<(String, Vec<String>)>::new();
    loop {
        match reader.read_event().ok()? {
            Event::Start(_) => open.push(Default::default()),
            Event::Empty(_) if open.is_empty() => return Some(String::new()),
            Event::Text(text) if !open.is_empty() => open.last_mut()?.0 += &text.decode().ok()?,
            Event::GeneralRef(name) => {
                let entity = format!("&{};", name.decode().ok()?);
                open.last_mut()?.0 += &quick_xml::escape::unescape(&entity).ok()?;
            }
            Event::End(end) => {
                let (text, mut children) = open.pop()?;
                children.sort();
                let is_leaf = children.is_empty() && !text.trim().is_empty();
                let content = if is_leaf {
                    escape(text).into()
                } else {
                    children.concat()
                };
                let Some((_, siblings)) = open.last_mut() else {
                    return Some(content);
                };
                let name = String::from_utf8_lossy(end.local_name().into_inner());
                if !content.is_empty() && content != "false" && name != "ID" {
                    // A date at midnight may be written with or without its milliseconds.
                    let content = content.replace(":00.000Z", ":00Z");
                    siblings.push(format!("<{name}>{content}</{name}>"));
                }
            }
            Event::Eof => return None,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outline_keeps_only_what_the_settings_mean() {
        let of = |xml: &str| outline(xml.as_bytes());
        let plain = of("<A><R><P>a&amp;</P><D>1</D></R><R><P>b</P><D>2</D></R></A>");
        let ornate = "<?xml version=\"1.0\"?>\n<A xmlns=\"x\">\n <R><ID>i</ID><D>2</D><P>b</P><F/></R>\
                      <R><D>1</D><P>a&#38;</P><E>false</E><G><H></H></G></R></A>";
        assert_eq!(of(ornate), plain);
        assert_ne!(
            of("<A><R><P>a&amp;</P><D>2</D></R><R><P>b</P><D>1</D></R></A>"),
            plain
        );
        assert_eq!(
            [of("<A/>"), of("<A> </A>")],
            [Some(String::new()), Some(String::new())]
        );
        assert_eq!(of("{}"), None);
    }

    #[test]
    fn tags_keep_their_spaces() {
        let tags = Tags::from([(" a<".into(), " ".into()), ("b".into(), String::new())]);
        let read: Document = quick_xml::de::from_str(&tags_document(&tags)).unwrap();
        assert_eq!(read.tags(), tags);
    }
}
