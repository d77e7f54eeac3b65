//! One pass over one bucket.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{FutureExt, TryStreamExt, stream};
use http::Method;
use tokio::sync::OnceCell;

use super::findings::{Finding, FindingKind};
use super::importer::{Importer, Pass};
use super::pairs::Pair;
use super::places::places;
use crate::s3::client::{Entry, Failure, FarBucket, Listing, Outcome, insist};

/// The pauses between so many attempts add up to about a minute, in which a server can restart.
pub(super) const ATTEMPTS_MAX: u32 = 9;
/// A key whose versions change while they are copied is listed this often.
const LISTINGS_MAX: usize = 3;

pub(super) struct BucketPass<'a> {
    pub importer: &'a Importer,
    pub pass: Pass,
    report: &'a (dyn Fn(Finding) + Sync),
    pub source: FarBucket,
    pub destination: FarBucket,
    /// Each version that is copied gets this as its source.
    pub source_id: String,
    pub source_listing: Listing,
    /// Set once the source's key has been seen to have the rights to read locks and tags.
    pub has_rights: OnceCell<()>,
    lacks_versions: AtomicBool,
}

/// The destination's versions of a key, sorted by whether the source has them too.
pub(super) struct Matching<'a> {
    /// One for each of the source's versions.
    pub matched: Vec<Option<&'a Entry>>,
    pub strays: Vec<&'a Entry>,
}

impl Pair {
    pub fn matching(&self) -> Matching<'_> {
        let mut by_id = HashMap::<_, _>::from_iter(self.ours.iter().map(|ours| (&ours.id, ours)));
        let mut take = |theirs: &Entry| {
            let ours = *by_id.get(&theirs.id)?;
            // Each put replaces the `null` version with another.
            let is_same =
                theirs.id != "null" || (ours.date, &ours.etag) == (theirs.date, &theirs.etag);
            is_same.then(|| by_id.remove(&theirs.id))?
        };
        let matched = Vec::from_iter(self.theirs.iter().map(&mut take));
        let strays = self.ours.iter().filter(|ours| by_id.contains_key(&ours.id));
        Matching {
            matched,
            strays: strays.collect(),
        }
    }
}

impl<'a> BucketPass<'a> {
    pub async fn run(
        importer: &'a Importer,
        pass: Pass,
        report: &'a (dyn Fn(Finding) + Sync),
        name: &str,
        source_id: String,
    ) {
        let mut this = Self {
            importer,
            pass,
            report,
            source: importer.source.bucket(name),
            destination: importer.destination.bucket(name),
            source_id,
            source_listing: Listing::Versions,
            has_rights: OnceCell::new(),
            lacks_versions: AtomicBool::new(false),
        };
        if let Err(failure) = this.try_to_run().await {
            let failure = failure.within("the pass over the bucket has stopped");
            this.tell(this.kind_of_failure(), None, None, failure);
        }
    }

    async fn try_to_run(&mut self) -> Outcome<()> {
        let versioning = insist(ATTEMPTS_MAX, |_| self.source.versioning()).await?;
        if versioning.is_empty() {
            self.source_listing = Listing::Objects;
        }
        let this = &*self;
        match this.pass {
            Pass::Verify => this.compare_settings(&versioning).await?,
            _ => this.carry_settings(&versioning).await?,
        }
        let pairs = stream::try_unfold(this.pairs(), |mut pairs| async move {
            Ok(pairs.next().await?.map(|pair| (pair, pairs)))
        });
        let each = |pair| async move {
            match this.pass {
                Pass::Verify => this.verify_key(pair).await,
                _ => this.import_key(pair).await,
            }
        };
        (pairs.try_for_each_concurrent(this.importer.jobs, each))
            .boxed()
            .await?;
        if this.pass == Pass::Last {
            this.carry_lifecycle(!this.lacks_versions.load(Ordering::Relaxed))
                .await;
        }
        Ok(())
    }

    pub fn destination_listing(&self) -> Listing {
        match self.pass {
            Pass::Verify => Listing::Versions,
            _ => Listing::Details,
        }
    }

    pub fn kind_of_failure(&self) -> FindingKind {
        match self.pass {
            Pass::Verify => FindingKind::Differs,
            _ => FindingKind::NotCarried,
        }
    }

    pub fn tell(
        &self,
        kind: FindingKind,
        key: Option<&str>,
        id: Option<&str>,
        message: impl ToString,
    ) {
        self.importer.totals.lock().count(kind);
        (self.report)(Finding {
            kind,
            bucket: self.source.name.clone(),
            key: key.map(Into::into),
            version_id: id.map(Into::into),
            message: message.to_string(),
        });
    }

    /// Reports that a version has failed. If a whole server has, this ends the pass instead.
    pub async fn tell_failure(&self, key: &str, entry: &Entry, failure: Failure) -> Outcome<()> {
        if failure.is_passing || failure.has_status(&[403]) {
            self.source.versioning().await?;
            self.destination.versioning().await?;
        }
        self.lacks_versions.store(true, Ordering::Relaxed);
        self.tell(self.kind_of_failure(), Some(key), Some(&entry.id), failure);
        Ok(())
    }

    /// The parameter that names one of the source's versions.
    pub fn version_id<'b>(&self, entry: &'b Entry) -> Option<&'b str> {
        (self.source_listing != Listing::Objects).then_some(&entry.id)
    }

    async fn import_key(&self, mut pair: Pair) -> Outcome<()> {
        self.importer.totals.lock().versions += pair.theirs.len() as u64;
        for listing in 1..=LISTINGS_MAX {
            if self.import_versions(&pair, listing < LISTINGS_MAX).await? {
                break;
            }
            pair = self.pair_of(pair.key).await?;
        }
        Ok(())
    }

    /// The newest goes first, so an old version is never the current one for a while. Returns
    /// false if it `may_list_again` and the source has changed since it was listed.
    async fn import_versions(&self, pair: &Pair, may_list_again: bool) -> Outcome<bool> {
        let Matching { matched, strays } = pair.matching();
        let key = &pair.key;
        let places = places(&pair.theirs, &matched, &strays);
        if !pair.theirs.iter().all(|entry| entry.is_marker) {
            self.check_rights(pair).await?;
        }
        for ((entry, ours), place) in pair.theirs.iter().zip(matched).zip(&places) {
            let outcome = match ours {
                Some(ours) => insist(ATTEMPTS_MAX, |_| self.refresh(key, entry, ours)).await,
                None => {
                    insist(ATTEMPTS_MAX, |failures| {
                        self.copy(key, entry, place, failures > 0)
                    })
                    .await
                }
            };
            match outcome {
                Ok(()) => {}
                Err(failure) if may_list_again && failure.has_status(&[404, 412]) => {
                    return Ok(false);
                }
                Err(failure) => self.tell_failure(key, entry, failure).await?,
            }
        }
        let has_null = pair.theirs.iter().any(|entry| entry.id == "null");
        // From the oldest on, for the same reason.
        for stray in strays
            .into_iter()
            .rev()
            .filter(|stray| !(has_null && stray.id == "null"))
        {
            if let Err(failure) = insist(ATTEMPTS_MAX, |_| self.drop_stray(key, stray)).await {
                self.tell_failure(key, stray, failure).await?;
            }
        }
        Ok(true)
    }

    /// For a version that the source has not listed.
    async fn drop_stray(&self, key: &str, stray: &Entry) -> Outcome<()> {
        let details = stray.details.as_ref();
        let Some(details) =
            details.filter(|details| details.source.as_ref() == Some(&self.source_id))
        else {
            return Ok(());
        };
        // A listing may miss a version, so only the source's own word counts.
        let head = self
            .source
            .call_on(Method::HEAD, key)
            .with_some("versionId", self.version_id(stray));
        let head = head.send_expecting(&[404, 405]).await?;
        if head.status != 404 || (stray.is_marker && head.is_marker()) {
            return Ok(());
        }
        let tell = |kind, message: &str| self.tell(kind, Some(key), Some(&stray.id), message);
        if !self.importer.deletes {
            tell(
                FindingKind::Dropped,
                "the source no longer has it; --delete removes it here too",
            );
            return Ok(());
        }
        // Its place names this very version, even if it is a `null` one that a put has replaced since.
        let delete = self
            .destination
            .call_on(Method::DELETE, key)
            .with("versionId", &details.place);
        match delete.send().await {
            Ok(_) => tell(FindingKind::Deleted, "the source no longer has it"),
            Err(failure) if failure.has_status(&[403]) => {
                tell(
                    FindingKind::Dropped,
                    &format!("the source no longer has it, but it stays: {failure}"),
                );
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}
