//! Copying one version, and bringing its tags and locks up to date.

use std::ops::Range;

use futures::{StreamExt, TryStreamExt};
use http::Method;

use super::bucket::{ATTEMPTS_MAX, BucketPass};
use super::findings::FindingKind;
use super::pairs::Pair;
use crate::s3::client::{Call, Entry, Failure, Outcome, Outgoing, Piece, Reply, insist};
use crate::s3::model::import::Import;
use crate::s3::model::record::{Micros, micros_of};
use crate::s3::model::version::{Tags, Version};

/// The most that one put takes.
const WHOLE_BYTES_MAX: u64 = 5 << 30;
/// Of an object whose source does not tell its parts.
const PART_BYTES_MIN: u64 = 64 << 20;
const PARTS_MAX: u64 = 10_000;

#[allow(clippy::disallowed_methods, reason = "an import runs beside no store")]
fn now() -> Micros {
    micros_of(std::time::SystemTime::now().into())
}

/// The number of parts that an ETag tells of.
fn part_count(etag: &str) -> Option<u32> {
    let (_, count) = etag.rsplit_once('-')?;
    count
        .parse()
        .ok()
        .filter(|count| (1..=PARTS_MAX as u32).contains(count))
}

/// Whether two versions are locked alike. A lock that is over counts for nothing.
pub(super) fn are_locked_alike(a: &Version, b: &Version) -> bool {
    let now = now();
    let in_force = |of: &Version| of.retention.filter(|retention| retention.until > now);
    let has_same_retention = match (in_force(a), in_force(b)) {
        (Some(a), Some(b)) => a.is_like(b),
        (a, b) => a == b,
    };
    has_same_retention && (a.legal_hold == Some(true)) == (b.legal_hold == Some(true))
}

impl BucketPass<'_> {
    /// A get or a head of this very version.
    pub fn read(&self, method: Method, key: &str, entry: &Entry) -> Call<'_> {
        let call = self
            .source
            .call_on(method, key)
            .with_some("versionId", self.version_id(entry));
        call.header_if(
            "if-match",
            (entry.id == "null").then(|| format!("\"{}\"", entry.etag)),
        )
    }

    /// A key that may not ask for locks or tags is not told of them in a get either, and the
    /// import would lose them without a word.
    pub async fn check_rights(&self, pair: &Pair) -> Outcome<()> {
        let ask = || async {
            let entry = pair.theirs.iter().find(|entry| !entry.is_marker);
            for subject in ["retention", "legal-hold", "tagging"] {
                let call = |_| {
                    let call = self
                        .source
                        .call_on(Method::GET, &pair.key)
                        .with(subject, "");
                    call.with_some("versionId", entry.and_then(|entry| self.version_id(entry)))
                        .send()
                };
                if let Err(failure) = insist(ATTEMPTS_MAX, call).await
                    && failure.code == "AccessDenied"
                {
                    return Err(failure.within(format!(
                        "the source's key may not read an object's {subject}"
                    )));
                }
            }
            Ok(())
        };
        self.has_rights.get_or_try_init(ask).await.map(drop)
    }

    fn outgoing<'b>(
        &'b self,
        key: &'b str,
        entry: &Entry,
        place: &str,
        version: &'b Version,
    ) -> Outgoing<'b> {
        Outgoing {
            bucket: &self.destination,
            key,
            version,
            is_encrypted: false,
            import: Some(Import {
                id: entry.id.clone(),
                place: place.into(),
                date: entry.date,
                etag: entry.etag.clone(),
                is_marker: entry.is_marker,
                retention: version.retention,
                legal_hold: version.legal_hold,
                source: Some(self.source_id.clone()),
                ..Import::default()
            }),
        }
    }

    fn piece(&self, reply: Reply, md5: Option<String>) -> Outcome<Piece> {
        let length = reply.length()?;
        let totals = self.importer.totals.clone();
        let bytes = reply
            .pieces()
            .inspect_ok(move |piece| totals.lock().bytes += piece.len() as u64);
        Ok(Piece {
            length,
            md5,
            bytes: bytes.boxed(),
        })
    }

    /// If it `may_be_there`, the destination is asked before the bytes are sent.
    pub async fn copy(
        &self,
        key: &str,
        entry: &Entry,
        place: &str,
        may_be_there: bool,
    ) -> Outcome<()> {
        if entry.is_marker {
            self.outgoing(key, entry, place, &Version::marker())
                .put_marker()
                .await?;
        } else {
            self.copy_object(key, entry, place, may_be_there).await?;
        }
        self.importer.totals.lock().copied += 1;
        Ok(())
    }

    async fn copy_object(
        &self,
        key: &str,
        entry: &Entry,
        place: &str,
        may_be_there: bool,
    ) -> Outcome<()> {
        let count = part_count(&entry.etag);
        let is_whole = count.is_none() && entry.size <= WHOLE_BYTES_MAX;
        let read = self.read(
            if is_whole { Method::GET } else { Method::HEAD },
            key,
            entry,
        );
        let reply =
            read.header("x-amz-checksum-mode", "ENABLED")
                .send()
                .await
                .map_err(|failure| match failure.has_status(&[400]) {
                    true => failure
                        .within("it cannot be read, and may be encrypted with a client's key"),
                    false => failure,
                })?;
        if reply.length()? != entry.size {
            return Err(Failure::lasting(
                "the source gives it another size than it lists",
            ));
        }
        let mut version = reply.version();
        if reply.has_tags() || !is_whole {
            version.tags = match self.source.tags_of(key, self.version_id(entry)).await {
                Err(failure) if failure.has_status(&[501]) => Tags::new(),
                tags => tags?,
            };
        }
        let has_redirect = reply
            .headers
            .contains_key("x-amz-website-redirect-location");
        let is_encrypted = reply.is_encrypted();
        let outgoing = Outgoing {
            is_encrypted,
            ..self.outgoing(key, entry, place, &version)
        };
        // The ETag of an encrypted object may not be made of MD5s.
        let etag = Some(&entry.etag).filter(|_| !is_encrypted);
        if may_be_there && outgoing.update().await? {
            // An attempt has succeeded, and its reply was lost.
        } else if is_whole {
            outgoing
                .put_whole(self.piece(reply, etag.cloned())?)
                .await?;
        } else if let Some(count) = count
            && self.tells_parts(key, entry, count).await?
        {
            let open = |number| async move {
                self.piece(
                    self.read(Method::GET, key, entry)
                        .with("partNumber", number)
                        .send()
                        .await?,
                    None,
                )
            };
            outgoing
                .put_parts(count, etag.map(String::as_str), open)
                .await?;
        } else {
            self.copy_by_ranges(&outgoing, entry).await?;
        }
        if has_redirect {
            self.tell(
                FindingKind::NotCarried,
                Some(key),
                Some(&entry.id),
                "its redirect for websites is left out",
            );
        }
        Ok(())
    }

    async fn tells_parts(&self, key: &str, entry: &Entry, count: u32) -> Outcome<bool> {
        let first = self.read(Method::HEAD, key, entry).with("partNumber", 1);
        let first = first.send_expecting(&[400, 416, 501]).await?;
        Ok(match first.header("x-amz-mp-parts-count") {
            _ if !first.status.is_success() => false,
            Some(told) => told == count.to_string(),
            None => count == 1,
        })
    }

    /// The object gets parts of its own, and keeps its ETag all the same.
    async fn copy_by_ranges(&self, outgoing: &Outgoing<'_>, entry: &Entry) -> Outcome<()> {
        let part_bytes = PART_BYTES_MIN.max(entry.size.div_ceil(PARTS_MAX));
        let count = entry.size.div_ceil(part_bytes).max(1) as u32;
        let open = |number: u32| async move {
            let start = u64::from(number - 1) * part_bytes;
            let Range { start, end } = start..entry.size.min(start + part_bytes);
            let range = (count > 1).then(|| format!("bytes={start}-{}", end - 1));
            let reply = self
                .read(Method::GET, outgoing.key, entry)
                .header_if("range", range)
                .send()
                .await?;
            match reply.length()? == end - start {
                true => self.piece(reply, None),
                false => Err(Failure::lasting(
                    "the source does not give the range that is asked for",
                )),
            }
        };
        // A checksum of the source's parts does not fit these.
        let version = &Version {
            checksum: None,
            ..outgoing.version.clone()
        };
        let outgoing = Outgoing {
            version,
            import: outgoing.import.clone(),
            ..*outgoing
        };
        outgoing.put_parts(count, None, open).await.map(drop)
    }

    /// For a version that both sides have. No listing shows that a lock has been extended.
    pub async fn refresh(&self, key: &str, entry: &Entry, ours: &Entry) -> Outcome<()> {
        if (ours.is_marker, &ours.etag, ours.size) != (entry.is_marker, &entry.etag, entry.size) {
            return Err(Failure::lasting(
                "the destination has another version with this id",
            ));
        }
        let Some(details) = ours.details.as_ref().filter(|_| !entry.is_marker) else {
            return Ok(());
        };
        let head = self.read(Method::HEAD, key, entry).send().await?;
        let mut theirs = head.version();
        if head.has_tags() || !details.tags.is_empty() {
            theirs.tags = self.source.tags_of(key, self.version_id(entry)).await?;
        }
        if theirs.tags != details.tags && details.source.as_ref() != Some(&self.source_id) {
            theirs.tags = details.tags.clone();
            let message = "it has not come from this source, so it keeps its own tags";
            self.tell(FindingKind::NotCarried, Some(key), Some(&entry.id), message);
        }
        let before = Version {
            retention: details.retention,
            legal_hold: details.legal_hold,
            ..Version::default()
        };
        let mut after = before.clone();
        after.add_locks(&theirs, now());
        if theirs.tags != details.tags || !are_locked_alike(&before, &after) {
            if !self
                .outgoing(key, entry, &details.place, &theirs)
                .update()
                .await?
            {
                return Err(Failure::lasting(
                    "it has just been deleted at the destination",
                ));
            }
            self.importer.totals.lock().updated += 1;
        }
        if !are_locked_alike(&after, &theirs) {
            let message =
                "its lock at the source is shorter or weaker, and an import weakens no lock";
            self.tell(FindingKind::NotCarried, Some(key), Some(&entry.id), message);
        }
        Ok(())
    }
}
