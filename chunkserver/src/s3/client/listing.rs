//! Going through the versions in another server's bucket, key by key.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};

use http::Method;
use s3s::dto::{Timestamp, TimestampFormat};
use serde::Deserialize;

use super::{Failure, FarBucket, Outcome, insist};
use crate::s3::model::import::{DETAILS_PARAMETER, Details};
use crate::s3::model::record::{Micros, micros_of};

/// A version or a delete marker.
#[derive(Clone, Debug, Default)]
pub(in crate::s3) struct Entry {
    pub id: String,
    pub date: Micros,
    pub etag: String,
    pub size: u64,
    pub is_marker: bool,
    is_latest: bool,
    pub details: Option<Details>,
}

/// A key and its versions, the newest first.
pub(in crate::s3) type KeyVersions = (String, Vec<Entry>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::s3) enum Listing {
    /// For a bucket that has never had versioning. Every server has this call.
    Objects,
    Versions,
    /// With the details that only our servers give.
    Details,
}

#[derive(Deserialize)]
struct Page {
    #[serde(rename = "$value")]
    items: Vec<Item>,
}

#[derive(Deserialize)]
enum Item {
    Contents(Listed),
    Version(Listed),
    DeleteMarker(Listed),
    EncodingType(String),
    IsTruncated(bool),
    NextContinuationToken(String),
    NextKeyMarker(String),
    NextVersionIdMarker(String),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    #[serde(default)]
    version_id: String,
    #[serde(default)]
    is_latest: bool,
    last_modified: String,
    #[serde(default, rename = "ETag")]
    etag: String,
    #[serde(default)]
    size: u64,
    import: Option<String>,
}

pub(in crate::s3) struct Lister {
    bucket: FarBucket,
    listing: Listing,
    prefix: String,
    attempts_max: u32,
    /// The parameters that ask for the next page. `None` after the last.
    next: Option<Vec<(&'static str, String)>>,
    ahead: VecDeque<(String, Entry)>,
}

impl Listed {
    fn entry(self, is_marker: bool) -> Option<Entry> {
        let date = Timestamp::parse(TimestampFormat::DateTime, &self.last_modified).ok()?;
        let details = self.import.map(|text| serde_json::from_str(&text));
        Some(Entry {
            id: if self.version_id.is_empty() {
                "null".into()
            } else {
                self.version_id
            },
            // Our listings have no finer dates.
            date: micros_of(date) / 1000 * 1000,
            etag: if is_marker {
                ""
            } else {
                self.etag.trim_matches('"')
            }
            .into(),
            size: self.size,
            is_marker,
            is_latest: self.is_latest,
            details: details.transpose().ok()?,
        })
    }
}

impl Lister {
    pub fn new(bucket: &FarBucket, listing: Listing, prefix: &str, attempts_max: u32) -> Self {
        Self {
            bucket: bucket.clone(),
            listing,
            prefix: prefix.into(),
            attempts_max,
            next: Some(Vec::new()),
            ahead: VecDeque::new(),
        }
    }

    async fn fetch(&self, position: &[(&str, String)]) -> Outcome<Page> {
        let call = self.bucket.call(Method::GET);
        let mut call = match self.listing {
            Listing::Objects => call.with("list-type", 2),
            Listing::Versions => call.with("versions", ""),
            Listing::Details => call.with("versions", "").with(DETAILS_PARAMETER, true),
        };
        for (name, value) in position {
            call = call.with(name, value);
        }
        (call
            .with("encoding-type", "url")
            .with("prefix", &self.prefix))
        .read()
        .await
    }

    /// Takes in the page that was asked for at `position`. `None` if it makes no sense.
    fn take(&mut self, page: Page, position: &[(&str, String)]) -> Option<()> {
        let is_encoded = (page.items.iter())
            .any(|item| matches!(item, Item::EncodingType(name) if name == "url"));
        let decode = |text: &str| match is_encoded {
            true => Some(
                urlencoding::decode(&text.replace('+', " "))
                    .ok()?
                    .into_owned(),
            ),
            false => Some(text.into()),
        };
        let mut entries = Vec::new();
        let mut next = Vec::new();
        let mut is_truncated = None;
        for item in page.items {
            match item {
                Item::Contents(listed) | Item::Version(listed) => {
                    entries.push((decode(&listed.key)?, listed.entry(false)?));
                }
                Item::DeleteMarker(listed) => {
                    entries.push((decode(&listed.key)?, listed.entry(true)?))
                }
                Item::IsTruncated(value) => is_truncated = Some(value),
                Item::NextContinuationToken(token) => next.push(("continuation-token", token)),
                Item::NextKeyMarker(key) => next.push(("key-marker", decode(&key)?)),
                Item::NextVersionIdMarker(id) => next.push(("version-id-marker", id)),
                Item::EncodingType(_) | Item::Other => {}
            }
        }
        // Some servers list a page's delete markers apart from its versions. Only dates order those.
        if !entries.is_sorted_by_key(|(key, entry)| (key, !entry.is_latest)) {
            let order = |entry: &Entry| (!entry.is_latest, Reverse(entry.date));
            entries.sort_by(|a, b| (&a.0, order(&a.1)).cmp(&(&b.0, order(&b.1))));
        }
        self.ahead.extend(entries);
        next.retain(|(_, value)| !value.is_empty());
        let moves_on = !next.is_empty() && next != position;
        self.next = is_truncated?.then_some(next);
        (self.next.is_none() || moves_on).then_some(())
    }

    pub async fn peek_key(&mut self) -> Outcome<Option<&str>> {
        while self.ahead.is_empty()
            && let Some(position) = self.next.take()
        {
            let page = insist(self.attempts_max, |_| self.fetch(&position)).await?;
            self.take(page, &position).ok_or_else(|| {
                let url = &self.bucket.endpoint.url;
                Failure::lasting(format!(
                    "{url} gives a listing that cannot be read or followed"
                ))
            })?;
        }
        Ok(self.ahead.front().map(|(key, _)| key.as_str()))
    }

    pub async fn next_key(&mut self) -> Outcome<Option<KeyVersions>> {
        let Some(key) = self.peek_key().await?.map(String::from) else {
            return Ok(None);
        };
        let mut versions = Vec::new();
        let mut ids = HashSet::new();
        while self.peek_key().await? == Some(&key) {
            // A server whose marker has been deleted may start the key again.
            let entry = self.ahead.pop_front().map(|(_, entry)| entry);
            versions.extend(entry.filter(|entry| ids.insert(entry.id.clone())));
        }
        Ok(Some((key, versions)))
    }

    /// For a lister whose prefix is a key: the versions of that key.
    pub async fn only_key(mut self) -> Outcome<Vec<Entry>> {
        let first = self.next_key().await?;
        let own = first.filter(|(key, _)| *key == self.prefix);
        Ok(own.map(|(_, versions)| versions).unwrap_or_default())
    }
}
