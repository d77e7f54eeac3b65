//! Queueing the versions that were there before the rules.
//!
//! The scan goes only as fast as they are sent, so a bucket of billions does not get as many work records.

use std::time::Duration;

use futures::future::try_join_all;
use itertools::Itertools;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::session::Session;
use super::sweep::{Job, Jobs};
use crate::Batch;
use crate::private::Purpose;
use crate::s3::client::Outcome;
use crate::s3::error::{Refusal, Result};
use crate::s3::model::cursor::Scope;
use crate::s3::model::history::History;
use crate::s3::model::listing::Versions;
use crate::s3::model::names::ObjectName;
use crate::s3::model::replication::{Rule, Work};
use crate::s3::model::time::Now;

/// The scan makes way for a sweep after this long, so that new versions do not wait for it.
const TURN: Duration = Duration::from_secs(5);
const VERSIONS_AT_ONCE: usize = 128;

/// Goes on from where the bucket's progress says, for one turn.
pub(super) async fn go_on(session: &Session<'_>, hand_out: &mpsc::Sender<Jobs>) -> Outcome<()> {
    let deadline = Instant::now() + TURN;
    let mut rules = Vec::from_iter(&session.rules.rules);
    rules.sort_by_key(|rule| &rule.prefix);
    for rule in rules {
        if rule.is_paused {
            session.progress.lock().has_skipped = true;
        } else if !scan_rule(session, hand_out, rule, deadline).await? {
            return Ok(());
        }
    }
    session.progress.lock().scanned_to = None;
    Ok(())
}

/// Returns whether it has reached the end of the rule's prefix.
async fn scan_rule(
    session: &Session<'_>,
    hand_out: &mpsc::Sender<Jobs>,
    rule: &Rule,
    deadline: Instant,
) -> Outcome<bool> {
    let after = session
        .progress
        .lock()
        .scanned_to
        .clone()
        .unwrap_or_default();
    let scope = Scope {
        prefix: &rule.prefix,
        delimiter: "",
    };
    let mut versions = Versions::new(session.backend(), session.name, scope, &after, None).await?;
    let mut unmarked = Vec::new();
    let mut last_key: Option<String> = None;
    loop {
        let next = versions.next().await?;
        let ended_key = last_key.take_if(|last| next.as_ref().is_none_or(|next| next.key != *last));
        let is_at_end = next.is_none();
        let stops = is_at_end || (ended_key.is_some() && Instant::now() >= deadline);
        if stops || (ended_key.is_some() && unmarked.len() >= VERSIONS_AT_ONCE) {
            queue_all(session, hand_out, std::mem::take(&mut unmarked)).await?;
            if ended_key.is_some() {
                session.progress.lock().scanned_to = ended_key;
            }
        }
        let Some(listed) = next.filter(|_| !stops) else {
            return Ok(is_at_end);
        };
        if let Some(version) = listed.stored.map(|stored| stored.value)
            && session.rules.covers(&listed.key, &version)
            && !session.rules.has_marked(&version)
        {
            unmarked.push((listed.key.clone(), version.id));
        }
        last_key = Some(listed.key);
    }
}

/// `versions` has the key and the id of each, in the order of a listing.
async fn queue_all(
    session: &Session<'_>,
    hand_out: &mpsc::Sender<Jobs>,
    versions: Vec<(String, String)>,
) -> Outcome<()> {
    let mut queued = Vec::new();
    for some in versions.chunks(VERSIONS_AT_ONCE) {
        let some = Vec::from_iter(some.iter().map(|(key, id)| queue(session, key, id)));
        queued.extend(try_join_all(some).await?);
    }
    let pairs = versions.into_iter().zip(queued);
    let pairs = pairs.filter_map(|((key, _), job)| Some((key, job?)));
    let by_key = Vec::from_iter(
        pairs
            .into_group_map()
            .into_iter()
            .sorted_by(|a, b| a.0.cmp(&b.0)),
    );
    for (key, jobs) in by_key {
        // A later sweep finds the records of a key that is under way.
        let is_busy = session.busy.lock().contains(&key);
        if !is_busy {
            session.hand_out(hand_out, Jobs { key, jobs }).await?;
        }
    }
    Ok(())
}

/// `None` if the version has gone, or has been queued meanwhile.
async fn queue(session: &Session<'_>, key: &str, id: &str) -> Result<Option<Job>> {
    let backend = session.backend();
    let name = ObjectName::new(session.name, key)?;
    retrying!(async {
        let history = History::load_to_read(backend, &name, Some(id), Purpose::Describe).await?;
        let stored = history.find(backend, id).await?;
        let rules = history.bucket.value.replication.as_ref();
        let is_unmarked = |version: &_| {
            rules.is_some_and(|rules| rules.covers(key, version) && !rules.has_marked(version))
        };
        let Some(mut stored) = stored.filter(|stored| is_unmarked(&stored.value)) else {
            return Ok(None);
        };
        let work = Work::of_known(Now::of(backend).later);
        let batch = history.bucket.check(Batch::new());
        let batch = work.queue(&history.bucket.value, &name, &mut stored.value, batch);
        let written = backend.batch(stored.save(batch)?).await?;
        let version = written.first().ok_or_else(Refusal::race)?.version;
        Ok(Some(Job {
            id: id.into(),
            version,
            work,
        }))
    })
}
