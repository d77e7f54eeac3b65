//! Comparing the versions of one key on both sides.

use futures::TryStreamExt;
use http::Method;
use ring::digest::{Context, SHA256};

use super::bucket::{ATTEMPTS_MAX, BucketPass, Matching};
use super::carrying::are_locked_alike;
use super::findings::FindingKind;
use super::pairs::Pair;
use crate::s3::calls::STORAGE_CLASS;
use crate::s3::client::{Entry, Outcome, Reply, insist};

/// What an object without a type of its own is served with.
const DEFAULT_TYPES: [&str; 2] = ["application/octet-stream", "binary/octet-stream"];

async fn digest(reply: Reply) -> Outcome<Vec<u8>> {
    let add = |mut context: Context, piece: bytes::Bytes| async move {
        context.update(&piece);
        Ok(context)
    };
    let context = reply.pieces().try_fold(Context::new(&SHA256), add).await?;
    Ok(context.finish().as_ref().into())
}

impl BucketPass<'_> {
    pub async fn verify_key(&self, mut pair: Pair) -> Outcome<()> {
        // The source may list the key later, out of order.
        if pair.theirs.is_empty() {
            pair = self.pair_of(pair.key).await?;
        }
        self.importer.totals.lock().versions += pair.theirs.len() as u64;
        let key = &pair.key;
        let tell = |entry: &Entry, message: &str| {
            self.tell(FindingKind::Differs, Some(key), Some(&entry.id), message)
        };
        let Matching { matched, strays } = pair.matching();
        if !pair.theirs.iter().all(|entry| entry.is_marker) {
            self.check_rights(&pair).await?;
        }
        // The matched entries lie in one list, so their addresses give their order.
        if !matched
            .iter()
            .flatten()
            .is_sorted_by_key(|ours| std::ptr::from_ref(*ours))
        {
            self.tell(
                FindingKind::Differs,
                Some(key),
                None,
                "its versions are in another order",
            );
        }
        for (theirs, ours) in pair.theirs.iter().zip(matched) {
            let Some(ours) = ours else {
                tell(theirs, "only the source has it");
                continue;
            };
            match insist(ATTEMPTS_MAX, |_| self.differences(key, theirs, ours)).await {
                Ok(names) if names.is_empty() => {}
                Ok(names) => tell(theirs, &format!("it differs in its {}", names.join(", "))),
                Err(failure) => {
                    self.tell_failure(key, theirs, failure.within("it cannot be compared"))
                        .await?
                }
            }
        }
        for stray in strays {
            tell(stray, "only the destination has it");
        }
        Ok(())
    }

    async fn differences(
        &self,
        key: &str,
        theirs: &Entry,
        ours: &Entry,
    ) -> Outcome<Vec<&'static str>> {
        let mut checks = vec![
            ("kind", theirs.is_marker == ours.is_marker),
            ("date", theirs.date == ours.date),
            ("ETag", theirs.etag == ours.etag),
            ("size", theirs.size == ours.size),
        ];
        if !theirs.is_marker && !ours.is_marker {
            let here = self
                .destination
                .call_on(Method::GET, key)
                .with("versionId", &ours.id);
            let (there, here) =
                tokio::try_join!(biased; self.read(Method::GET, key, theirs).send(), here.send())?;
            let [a, b] = [&there, &here].map(|reply| {
                let mut version = reply.version();
                let is_default = |name: &str, value: &str| {
                    name == "content-type" && DEFAULT_TYPES.contains(&value)
                };
                (version.headers)
                    .retain(|name, value| name != STORAGE_CLASS && !is_default(name, value));
                version
            });
            checks.extend([
                ("metadata", a.headers == b.headers),
                ("lock", are_locked_alike(&a, &b)),
            ]);
            let has_tags = there.has_tags() || here.has_tags();
            let (a, b) = tokio::try_join!(biased; digest(there), digest(here))?;
            checks.push(("bytes", a == b));
            if has_tags {
                let a = self.source.tags_of(key, self.version_id(theirs)).await?;
                checks.push((
                    "tags",
                    a == self.destination.tags_of(key, Some(&ours.id)).await?,
                ));
            }
            self.importer.totals.lock().bytes += theirs.size;
        }
        Ok((checks
            .into_iter()
            .filter(|(_, is_same)| !is_same)
            .map(|(name, _)| name))
        .collect())
    }
}
