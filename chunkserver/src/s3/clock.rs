//! Setting the store's clock to the host's, which may end locks and expire objects.

use std::time::Duration;

use tokio::time::Instant;

use super::error::Result;
use super::model::Backend;
use super::model::bucket::Bucket;
use super::model::cursor::{Cursor, Scope};
use super::model::expiry::{IsEnough, count_due};
use super::model::listing::Versions;
use super::model::names::Kind;
use super::model::record::Micros;
use super::model::time::Now;
use crate::api::clock::date;
use crate::{Clocks, Error, ErrorKind, OnLoss};

/// Once a date is known to cost something, counting stops after this long.
const COUNTING_TIME_MAX: Duration = Duration::from_secs(5);

/// Sets the store's clock to the host's, in either direction. Returns both clocks afterwards.
pub(crate) async fn accept_clock(backend: &Backend, on_loss: OnLoss) -> crate::Result<Clocks> {
    let judged = backend.clocks();
    let started = Instant::now();
    if on_loss == OnLoss::Refuse && judged.host > judged.store {
        let cost = cost(backend, judged).await.map_err(|cause| {
            let message = format!("cannot tell what the host's date would cost: {cause}");
            Error::new(ErrorKind::Unavailable, message)
        })?;
        if let Some(cost) = cost {
            on_loss.permit(cost, "correct the host's clock if that date is wrong")?;
        }
    }
    // The host's clock may have been set during the count, and its new time was not judged.
    let time = judged.host + started.elapsed();
    backend.set_clock(time).await?;
    tracing::warn!(
        from = date(judged.store),
        to = date(time),
        "the store's clock has been set"
    );
    Ok(backend.clocks())
}

/// What would go if the store's clock caught up with the host's, as a sentence.
async fn cost(backend: &Backend, clocks: Clocks) -> Result<Option<String>> {
    let now = Now::from(clocks);
    let deadline = Instant::now() + COUNTING_TIME_MAX;
    let is_enough = |count| count > 0 && Instant::now() >= deadline;
    let locks = count_ending_locks(backend, now.earlier, now.host, &is_enough).await?;
    let is_enough_due = |due| is_enough(locks + due);
    let due = count_due(backend, now.earlier, now.host, &is_enough_due).await?;
    let at_least = if is_enough_due(due) { "at least " } else { "" };
    Ok((locks + due > 0).then(|| {
        format!(
            "moving the store's clock from {} to {} would end {at_least}{locks} locks, and \
             lifecycle rules would expire {at_least}{due} versions and uploads",
            date(clocks.store),
            date(clocks.host),
        )
    }))
}

/// How many versions are retained at the time `from`, and no longer at `to`.
async fn count_ending_locks(
    backend: &Backend,
    from: Micros,
    to: Micros,
    is_enough: &IsEnough<'_>,
) -> Result<u64> {
    let mut count = 0;
    let mut buckets = Cursor::all(backend, Kind::Bucket.prefix());
    while let Some(entry) = buckets.next().await? {
        let bucket = entry.chunk.map(Bucket::of).transpose()?;
        if !bucket.is_some_and(|bucket| bucket.value.has_lock) {
            continue;
        }
        let mut versions = Versions::new(backend, &entry.name, Scope::default(), "", None).await?;
        while !is_enough(count)
            && let Some(listed) = versions.next().await?
        {
            let retention = listed.stored.and_then(|stored| stored.value.retention);
            let ends = retention.is_some_and(|lock| from < lock.until && lock.until <= to);
            count += u64::from(ends);
        }
    }
    Ok(count)
}
