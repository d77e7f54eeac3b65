//! The clients' listings of a bucket.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::history::{Action, ETag, Id, Listed, NULL, Outcome, Window};
use super::reply::{Reply, Request, element, elements, unquoted};
use super::session::Session;
use super::settings::{Bucket, Key};

pub type Versions = BTreeMap<Key, Vec<Listed>>;

/// The key of an entry of a listing.
fn key_of(bucket: Bucket, entry: &str) -> Result<Key> {
    let name = element(entry, "Key")?;
    let key = bucket.keys().find(|key| key.name == name);
    key.with_context(|| format!("no client has used the key of {entry}"))
}

impl Session<'_> {
    /// The ETag of an entry, once its size has been checked.
    fn etag_in(&self, entry: &str) -> Result<ETag> {
        let etag = unquoted(element(entry, "ETag")?);
        ensure!(
            element(entry, "Size")? == self.content(&etag)?.len().to_string(),
            "the size is wrong in {entry}"
        );
        Ok(etag)
    }

    /// Logs what a listing of one page says about each key of its bucket.
    fn record_page(
        &self,
        bucket: Bucket,
        reply: &Reply,
        name: &str,
        outcome: impl Fn(Key, Vec<&str>) -> Result<Outcome>,
    ) -> Result<()> {
        let mut by_key = BTreeMap::from_iter(bucket.keys().map(|key| (key, Vec::new())));
        for entry in elements(reply.xml(), name) {
            by_key
                .entry(key_of(bucket, entry)?)
                .or_default()
                .push(entry);
        }
        for (key, entries) in by_key {
            self.record(
                key,
                Action::List,
                reply.outcome(outcome(key, entries)?),
                reply.window,
            );
        }
        Ok(())
    }

    pub async fn list_objects(&self, bucket: Bucket) -> Result<Option<()>> {
        let request = Request::new("GET", bucket.path()).parameter("list-type", 2);
        let Some(reply) = self.send(request, &[]).await? else {
            return Ok(None);
        };
        let current = |_, entries: Vec<&str>| {
            ensure!(entries.len() <= 1, "a key is listed twice: {entries:?}");
            Ok(Outcome::Current(
                entries
                    .first()
                    .map(|entry| self.etag_in(entry))
                    .transpose()?,
            ))
        };
        self.record_page(bucket, &reply, "Contents", current)
            .map(Some)
    }

    pub async fn list_uploads(&self, bucket: Bucket) -> Result<Option<()>> {
        let request = Request::new("GET", bucket.path()).parameter("uploads", "");
        let Some(reply) = self.send(request, &[]).await? else {
            return Ok(None);
        };
        let uploads = |key, entries: Vec<&str>| {
            let ids = entries
                .iter()
                .map(|entry| element(entry, "UploadId").map(Id::from));
            let ids = ids.collect::<Result<Vec<_>>>()?;
            let known = &mut *self.known(key);
            for (id, _) in known.uploads.extract_if(.., |id, _| !ids.contains(id)) {
                if !known.targeted.contains(&id) && !self.is_erratic && bucket != Bucket::Passing {
                    self.count("upload_expired");
                }
            }
            Ok(Outcome::Uploads(ids))
        };
        self.record_page(bucket, &reply, "Upload", uploads)
            .map(Some)
    }

    /// Goes through all pages once. A bucket that is not there has no versions.
    async fn page_through(&self, bucket: Bucket) -> Result<Option<(Versions, Window)>> {
        let page_size = self.dice.pick(&[3, 1000, 1000, 1000]);
        let mut versions = Versions::from_iter(bucket.keys().map(|key| (key, Vec::new())));
        let mut markers = Vec::new();
        let mut start = None;
        let mut has_changed = false;
        loop {
            let mut request = Request::new("GET", bucket.path())
                .parameter("versions", "")
                .parameter("max-keys", page_size);
            request.0.query.extend(std::mem::take(&mut markers));
            let Some(reply) = self.send(request, &[]).await? else {
                return Ok(None);
            };
            let is_refused = reply
                .refusal
                .as_deref()
                .is_some_and(|code| bucket != Bucket::Passing || code != "NoSuchBucket");
            ensure!(!is_refused, "a listing was refused: {}", reply.xml());
            let xml = reply.xml().replace("DeleteMarker>", "Version>");
            for entry in elements(&xml, "Version") {
                let listed = versions.entry(key_of(bucket, entry)?).or_default();
                has_changed |= (element(entry, "IsLatest")? == "true") != listed.is_empty();
                let etag = entry
                    .contains("<ETag>")
                    .then(|| self.etag_in(entry))
                    .transpose()?;
                listed.push((element(entry, "VersionId")?.into(), etag));
            }
            let start = *start.get_or_insert(reply.window.start);
            if elements(&xml, "IsTruncated") != ["true"] {
                return Ok((!has_changed).then_some((
                    versions,
                    Window {
                        start,
                        ..reply.window
                    },
                )));
            }
            self.count("listing_continued");
            markers.push(("key-marker", element(&xml, "NextKeyMarker")?.to_owned()));
            markers.push((
                "version-id-marker",
                element(&xml, "NextVersionIdMarker")?.to_owned(),
            ));
        }
    }

    /// A listing of versions is no snapshot of a key that changes meanwhile. So this lists twice,
    /// and holds the server to each key that has come out the same. Returns all keys if all have.
    pub async fn list_versions(&self, bucket: Bucket) -> Result<Option<Versions>> {
        let Some((first, Window { start, .. })) = self.page_through(bucket).await? else {
            return Ok(None);
        };
        let Some((second, window)) = self.page_through(bucket).await? else {
            return Ok(None);
        };
        for (&key, listed) in &second {
            if first[&key] == *listed {
                self.learn(key, listed, window);
                self.record(
                    key,
                    Action::List,
                    Outcome::Versions(listed.clone()),
                    Window { start, ..window },
                );
            } else {
                self.count("listing_raced");
            }
        }
        Ok((first == second).then_some(second))
    }

    fn learn(&self, key: Key, listed: &[Listed], window: Window) {
        let known = &mut *self.known(key);
        let before = std::mem::replace(&mut known.versions, listed.iter().cloned().collect());
        // While clients are at work, a listing may be older or newer than what they know.
        if !self.is_erratic {
            for id in before.keys().filter(|id| &***id != NULL) {
                if !known.versions.contains_key(id) && !known.targeted.contains(id) {
                    self.count("version_expired");
                }
            }
            for (_, etag) in listed.iter().filter(|(id, _)| !before.contains_key(id)) {
                self.count(if etag.is_some() {
                    "version_without_reply"
                } else {
                    "marker_without_reply"
                });
            }
        }
        known.doubts.retain(|&end| end > window.start);
    }
}
