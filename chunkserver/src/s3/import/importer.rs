//! The two servers, and which of the source's buckets a pass takes.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use glob::Pattern;
use http::Method;
use parking_lot::Mutex;
use s3s::crypto::{Checksum, Sha256};
use serde::Deserialize;

use super::bucket::BucketPass;
use super::findings::{Finding, ImportTotals};
use crate::api::invalid;
use crate::s3::bucket_pattern;
use crate::s3::client::{Endpoint, Failure, Outcome, S3Access, Transport, connect, insist};
use crate::s3::model::import::SERVER_HEADER;
use crate::{Error, Result};

const JOBS: usize = 32;
const SOURCE_DIGEST_BYTES: usize = 8;

/// Copies buckets from any S3 server to one of ours. It never changes the source.
pub struct Importer {
    pub(super) source: Endpoint,
    pub(super) destination: Endpoint,
    patterns: Vec<Pattern>,
    pub(super) deletes: bool,
    pub(super) jobs: usize,
    /// Shared with the bodies that count their bytes.
    pub(super) totals: Arc<Mutex<ImportTotals>>,
}

/// What a pass over the buckets does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// Copies what is missing. Another pass is to follow, so lifecycle rules are left out.
    Interim,
    /// Also gives each bucket that is whole its lifecycle rules.
    Last,
    /// Compares both sides, with all their bytes, and changes nothing.
    Verify,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BucketList {
    buckets: Buckets,
    #[serde(default)]
    continuation_token: String,
}

#[derive(Deserialize)]
struct Buckets {
    #[serde(default, rename = "Bucket")]
    all: Vec<Listed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    name: String,
    #[serde(default)]
    creation_date: String,
}

/// By name, the date of each bucket. `None` if the key may not list them.
async fn list_buckets(server: &Endpoint) -> Outcome<Option<BTreeMap<String, String>>> {
    let mut all = BTreeMap::new();
    let mut token = None::<String>;
    loop {
        let call = |_| {
            server
                .call(Method::GET, "/".into())
                .with_some("continuation-token", token.as_ref())
                .read()
        };
        let page: BucketList = match insist(2, call).await {
            Err(failure) if failure.code == "AccessDenied" => return Ok(None),
            page => page?,
        };
        let known = all.len();
        all.extend(
            page.buckets
                .all
                .into_iter()
                .map(|bucket| (bucket.name, bucket.creation_date)),
        );
        if page.continuation_token.is_empty() || all.len() == known {
            return Ok(Some(all));
        }
        token = Some(page.continuation_token);
    }
}

fn of_side(side: &'static str) -> impl Fn(Failure) -> Error {
    move |failure| {
        let is_link_at_fault =
            failure.code.is_empty() && (failure.is_passing || failure.status.is_some());
        let check = match is_link_at_fault {
            true => {
                " (check its port, http or https, and the certificates that are trusted for it)"
            }
            false => "",
        };
        failure
            .within(format!("the {side} cannot be used{check}"))
            .into()
    }
}

impl Importer {
    /// For all buckets that the source's key can list. It connects with its first pass.
    pub fn new(source: &S3Access, destination: &S3Access) -> Result<Self> {
        Self::over(source, connect(source)?, destination, connect(destination)?)
    }

    pub(crate) fn over(
        source: &S3Access,
        to_source: Arc<dyn Transport>,
        destination: &S3Access,
        to_destination: Arc<dyn Transport>,
    ) -> Result<Self> {
        if source.origin()? == destination.origin()? {
            return Err(invalid("the source and the destination have the same URL"));
        }
        Ok(Self {
            source: Endpoint::new(source, to_source)?,
            destination: Endpoint::new(destination, to_destination)?,
            patterns: Vec::new(),
            deletes: false,
            jobs: JOBS,
            totals: Arc::default(),
        })
    }

    /// Takes only the buckets that match this pattern, such as `backup-*`, or another that is given.
    pub fn bucket(mut self, pattern: &str) -> Result<Self> {
        self.patterns
            .push(bucket_pattern::parse(pattern).map_err(invalid)?);
        Ok(self)
    }

    /// Deletes the versions that came from the source and that it no longer has, unless they are locked.
    pub fn delete(mut self, deletes: bool) -> Self {
        self.deletes = deletes;
        self
    }

    /// How many keys are copied at once. The default is 32.
    pub fn jobs(mut self, jobs: NonZeroUsize) -> Self {
        self.jobs = jobs.get();
        self
    }

    /// Those of the pass that is under way, or of the last one.
    pub fn totals(&self) -> ImportTotals {
        *self.totals.lock()
    }

    /// By name, what tells each chosen bucket from any other, also from a later one with its name.
    async fn choose(&self) -> Result<BTreeMap<String, String>> {
        let is_name = |pattern: &Pattern| Pattern::escape(pattern.as_str()) == pattern.as_str();
        let mut buckets = match list_buckets(&self.source)
            .await
            .map_err(of_side("source"))?
        {
            Some(buckets) => buckets,
            None if !self.patterns.is_empty() && self.patterns.iter().all(is_name) => (self
                .patterns
                .iter()
                .map(|name| (name.to_string(), String::new())))
            .collect(),
            None => {
                return Err(invalid(
                    "the source's key may not list buckets; give each by its whole name",
                ));
            }
        };
        for pattern in &self.patterns {
            if !buckets.keys().any(|name| pattern.matches(name)) {
                return Err(invalid(format!(
                    "the source has no bucket that matches {:?}",
                    pattern.as_str()
                )));
            }
        }
        if buckets.is_empty() {
            return Err(invalid("the source has no bucket that its key may use"));
        }
        buckets.retain(|name, _| {
            self.patterns.is_empty() || self.patterns.iter().any(|pattern| pattern.matches(name))
        });
        for date in buckets.values_mut() {
            let digest = Sha256::checksum(format!("{} {date}", self.source.url).as_bytes());
            *date = hex::encode(&digest[..SOURCE_DIGEST_BYTES]);
        }
        Ok(buckets)
    }

    /// Nothing may be written to another kind of server, as it would be if the two were swapped.
    async fn check_destination(&self, pass: Pass) -> Outcome<()> {
        list_buckets(&self.destination).await?;
        let list = |_| {
            self.destination
                .call(Method::GET, "/".into())
                .with("max-buckets", 1)
                .send_expecting(&[403])
        };
        if pass != Pass::Verify && !insist(2, list).await?.headers.contains_key(SERVER_HEADER) {
            let url = &self.destination.url;
            return Err(Failure::lasting(format!(
                "{url} is not a chunkserver that takes imports; are --from and --to swapped?"
            )));
        }
        Ok(())
    }

    /// Goes through the buckets once. It fails only if it cannot begin. Whatever goes wrong after
    /// that is a finding, and holds up nothing else.
    pub async fn pass(
        &self,
        pass: Pass,
        report: &(dyn Fn(Finding) + Sync),
    ) -> Result<ImportTotals> {
        *self.totals.lock() = ImportTotals::default();
        let buckets = self.choose().await?;
        self.check_destination(pass)
            .await
            .map_err(of_side("destination"))?;
        for (name, source_id) in buckets {
            self.totals.lock().buckets += 1;
            BucketPass::run(self, pass, report, &name, source_id).await;
        }
        Ok(self.totals())
    }
}
