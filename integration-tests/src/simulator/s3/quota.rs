//! Puts that race for the room of a quota, in two buckets of their own, and the recount of usage.
//!
//! Each put has its own key, so the replies alone bound what the buckets held during a put.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::quota_objects::{Object, State};
use super::reply::Request;
use super::session::Session;
use crate::payload::payload;

const PATTERN: &str = "quota-*";
const BUCKETS: [&str; 2] = ["/quota-a", "/quota-b"];
const QUOTA_BYTES: usize = 12_000;
/// The least and the most that the record of an object or of a bucket counts for.
const RECORD_BYTES_MIN: usize = 512;
const RECORD_BYTES_MAX: usize = 2500;

impl Session<'_> {
    async fn set_quota(&self, bytes: Option<u64>) -> Result<()> {
        let attempt = async || {
            let Some(gateway) = self.world.gateway(self.dice.below(self.world.hosts())) else {
                return Ok(None);
            };
            match gateway.front.set_quota(PATTERN, bytes).await {
                Ok(()) => Ok(Some(())),
                Err(error) => self.excuse(&error.to_string()).map(|()| None),
            }
        };
        self.insist("setting a quota", attempt).await
    }

    /// Repeats a request without a body until it is answered. Only `excused` may be its refusal.
    async fn insist_on(&self, method: &'static str, path: &str, excused: &str) -> Result<()> {
        let attempt = async || self.send(Request::new(method, path), &[]).await;
        let reply = self.insist(path, attempt).await?;
        let code = reply.refusal.as_deref();
        ensure!(code.is_none_or(|code| code == excused), "{}", reply.xml());
        Ok(())
    }

    pub async fn set_up_quota(&self) -> Result<()> {
        self.set_quota(Some(QUOTA_BYTES as u64)).await?;
        for bucket in BUCKETS {
            self.insist_on("PUT", bucket, "BucketAlreadyOwnedByYou")
                .await?;
        }
        Ok(())
    }

    /// Starts a few puts at once, and at times a delete beside them.
    pub async fn race_for_quota(&self) -> Result<()> {
        let puts = (0..2 + self.dice.below(3)).map(|_| self.put_under_quota());
        futures::try_join!(try_join_all(puts), self.delete_under_quota()).map(drop)
    }

    async fn put_under_quota(&self) -> Result<()> {
        let objects = &self.memory.quota_objects;
        let earlier = objects.states();
        let number = earlier.len();
        let path = format!("{}/{number}", self.dice.pick(&BUCKETS));
        let length = self.dice.below(4000);
        objects.0.borrow_mut().push(Object {
            path: path.clone(),
            length,
            state: State::InDoubt,
            was_stored: false,
        });
        let request = Request::new("PUT", &path).body(payload(number as u64, length));
        let Some(reply) = self.send(request, &[]).await? else {
            return Ok(());
        };
        let Some(code) = &reply.refusal else {
            let stayed = |then, now| then == Some(State::Stored) && now == State::Stored;
            let least = objects.sum(&earlier, RECORD_BYTES_MIN, stayed);
            ensure!(
                least + length + RECORD_BYTES_MIN <= QUOTA_BYTES,
                "{path} has stored {length} bytes beside {least} that were there before it began"
            );
            objects.set(number, State::Stored);
            let is_stored = |_, now| now == State::Stored;
            if objects.sum(&[], RECORD_BYTES_MIN, is_stored) > QUOTA_BYTES {
                self.count("quota_passed");
            }
            return Ok(());
        };
        ensure!(code == "QuotaExceeded", "{}", reply.xml());
        let may_count = |then, _| then != Some(State::Absent);
        let most = objects.sum(&earlier, RECORD_BYTES_MAX, may_count);
        ensure!(
            most + BUCKETS.len() * RECORD_BYTES_MAX > QUOTA_BYTES,
            "{path} is refused with at most {most} bytes in objects, its own included: {}",
            reply.xml()
        );
        objects.set(number, State::Absent);
        self.count("quota_refused");
        Ok(())
    }

    async fn delete_under_quota(&self) -> Result<()> {
        let objects = &self.memory.quota_objects;
        let is_due = |object: &Object| object.was_stored && object.state != State::Absent;
        let oldest = objects.0.borrow().iter().position(is_due);
        let Some(number) = oldest.filter(|_| self.dice.chance(0.7)) else {
            return Ok(());
        };
        let path = objects.0.borrow()[number].path.clone();
        objects.set(number, State::InDoubt);
        if let Some(reply) = self.send(Request::new("DELETE", path), &[]).await? {
            ensure!(reply.refusal.is_none(), "{}", reply.xml());
            objects.set(number, State::Absent);
        }
        Ok(())
    }

    /// A refused put has stored nothing, so its key needs no delete for the bucket to be empty.
    pub async fn remove_quota(&self) -> Result<()> {
        let objects = &self.memory.quota_objects;
        for (number, state) in objects.states().into_iter().enumerate() {
            if state != State::Absent {
                let path = objects.0.borrow()[number].path.clone();
                self.insist_on("DELETE", &path, "").await?;
            }
        }
        for bucket in BUCKETS {
            self.insist_on("DELETE", bucket, "NoSuchBucket").await?;
        }
        self.set_quota(None).await
    }

    /// Background work may change a bucket during a recount. Sums that are wrong stay wrong.
    pub async fn check_usage(&self) -> Result<()> {
        let difference = RefCell::new(String::new());
        let attempt = async || {
            let Some(gateway) = self.world.gateway(self.dice.below(self.world.hosts())) else {
                return Ok(None);
            };
            let outcome = gateway.front.check_usage().await;
            Ok(outcome.map_err(|found| difference.replace(found)).ok())
        };
        let outcome = self.insist("a recount", attempt).await;
        self.count("usage_recounted");
        outcome.with_context(|| difference.take())
    }
}
