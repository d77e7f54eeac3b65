//! What is checked once the faults are over.

use anyhow::{Context, Result, bail, ensure};
use chunkserver::OnLoss;
use tokio::time::sleep;

use super::history::{DAY, Date, Outcome};
use super::listings::Versions;
use super::reply::Request;
use super::session::Session;
use super::settings::Bucket;

/// An object gets its delete marker in one round, and goes with that in the next. A pass that loses
/// a race leaves the rest to the next day.
const ROUNDS_MAX: usize = 4;
const WITH_SETTINGS: [Bucket; 3] = [Bucket::Plain, Bucket::Versioned, Bucket::Locked];

impl Session<'_> {
    /// Has the model judge all calls so far.
    async fn judge(&self) -> Result<()> {
        let is_in_doubt =
            |bucket: Bucket| bucket.keys().any(|key| !self.known(key).doubts.is_empty());
        if Bucket::ALL.into_iter().any(is_in_doubt) {
            sleep(self.world.delay_max()).await;
        }
        let now = self.now();
        let background = self.memory.background.borrow();
        background.settings.check_gets()?;
        let mut checkers = self.memory.checkers.borrow_mut();
        checkers
            .values_mut()
            .try_for_each(|checker| checker.check(&background, now))
    }

    async fn list_all(&self, buckets: &[Bucket]) -> Result<Versions> {
        let mut versions = Versions::new();
        for &bucket in buckets {
            self.insist("a listing", async || self.list_uploads(bucket).await)
                .await?;
            versions.extend(
                self.insist("a listing", async || self.list_versions(bucket).await)
                    .await?,
            );
        }
        Ok(versions)
    }

    async fn read_all(&self, versions: Versions) -> Result<()> {
        for (key, listed) in versions {
            for (id, _) in listed.into_iter().filter(|(_, etag)| etag.is_some()) {
                self.insist("a get", async || {
                    self.read(key, Some(id.clone()), "GET", None).await
                })
                .await?;
            }
            let uploads = Vec::from_iter(self.known(key).uploads.keys().cloned());
            for upload in uploads {
                self.insist("a listing", async || self.list_parts(key, &upload).await)
                    .await?;
            }
        }
        Ok(())
    }

    /// Moves all clocks on, and gives the lifecycle rules time.
    async fn let_pass(&self, seconds: Date) -> Result<()> {
        self.skip(seconds);
        self.insist("accepting the clock", async || {
            self.accept_clock(OnLoss::Accept).await
        })
        .await?;
        sleep(self.world.delay_max()).await;
        Ok(())
    }

    pub async fn check_everything(&self) -> Result<()> {
        sleep(self.world.delay_max()).await;
        self.check_usage().await?;
        self.read_all(self.list_all(&Bucket::ALL).await?).await?;
        for bucket in WITH_SETTINGS {
            self.insist("a listing", async || self.list_objects(bucket).await)
                .await?;
            let other = if bucket == Bucket::Locked {
                "object-lock"
            } else {
                "versioning"
            };
            for name in ["lifecycle", other] {
                self.insist("a get", async || self.get_setting(bucket, name).await)
                    .await?;
            }
        }
        self.judge().await?;
        self.check_expiry().await.context("as the days pass")
    }

    /// First some periods and locks end, and then all.
    async fn check_expiry(&self) -> Result<()> {
        for bucket in WITH_SETTINGS {
            // After an attempt that has failed, these may be put twice, but no others come back.
            let rules = self.some_rules(2);
            self.insist("a put of rules", async || {
                self.put_setting(bucket, rules.clone()).await
            })
            .await?;
        }
        self.let_pass(DAY + self.dice.below(3 * DAY as usize) as Date)
            .await?;
        self.list_all(&WITH_SETTINGS).await?;
        for _ in 0..ROUNDS_MAX {
            let highest = self
                .memory
                .background
                .borrow()
                .clocks
                .jumps
                .iter()
                .copied()
                .max();
            self.let_pass(highest.unwrap_or(0) + 30 * DAY - self.right_date())
                .await?;
            let versions = self.list_all(&WITH_SETTINGS).await?;
            self.judge().await?;
            let is_done = {
                let background = self.memory.background.borrow();
                let checkers = self.memory.checkers.borrow();
                checkers
                    .values()
                    .all(|checker| checker.has_nothing_due(&background))
            };
            if is_done {
                self.read_all(versions).await?;
                return self.judge().await;
            }
        }
        let left = self.list_all(&WITH_SETTINGS).await?;
        bail!("what is due has not expired in {ROUNDS_MAX} months: {left:?}")
    }

    /// Deletes the versions that a listing shows, and then tries to delete the bucket.
    async fn try_to_delete(&self, bucket: Bucket) -> Result<Option<()>> {
        let Some(versions) = self.list_versions(bucket).await? else {
            return Ok(None);
        };
        for (key, listed) in versions {
            for (id, _) in listed {
                if let Some(Outcome::Refused(_)) = self.delete_version(key, id.clone()).await? {
                    self.count("hold_outlasted_rules");
                    self.hold(key, Some(id.clone()), false).await?;
                    self.delete_version(key, id).await?;
                }
            }
        }
        self.judge().await?;
        // After a call without a reply the bucket may be gone, and so cannot be listed again.
        let delete = async || self.send(Request::new("DELETE", bucket.path()), &[]).await;
        let reply = self.insist("deleting a bucket", delete).await?;
        let code = reply.refusal.as_deref();
        ensure!(
            matches!(code, None | Some("NoSuchBucket" | "BucketNotEmpty")),
            "{}",
            reply.xml()
        );
        Ok((code != Some("BucketNotEmpty")).then_some(()))
    }

    pub async fn delete_everything(&self) -> Result<()> {
        self.check_usage().await?;
        self.remove_quota().await?;
        for bucket in Bucket::ALL {
            self.insist("deleting a bucket", async || {
                self.try_to_delete(bucket).await
            })
            .await?;
        }
        let left = std::cell::RefCell::new(Vec::new());
        let is_empty = async || {
            let Some(gateway) = self.world.gateway(self.dice.below(self.world.hosts())) else {
                return Ok(None);
            };
            match gateway.front.some_chunks().await {
                Ok(chunks) if chunks.is_empty() => return Ok(Some(())),
                Ok(chunks) => drop(left.replace(chunks)),
                Err(error) => self.excuse(&error.to_string())?,
            }
            Ok(None)
        };
        let outcome = self.insist("collecting the garbage", is_empty).await;
        outcome.with_context(|| format!("{:?} are left", left.borrow()))?;
        self.check_usage().await
    }
}
