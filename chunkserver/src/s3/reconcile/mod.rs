//! Making S3's records agree after a recovery.
//!
//! A recovery can bring back any record that was deleted, and can miss one or find an older state
//! of it. This module works out the repairs, and the store applies them before it serves anything.
//! A missing record proves nothing here: bytes are given up only if a newer record replaced them.

mod buckets;
mod quotas;
mod scan;
mod uploads;
mod versions;

use super::error::Result;
use super::model::records::Objects;
use crate::api::index::{Index, Repair, TurnedOff, Writes};
use buckets::Buckets;
use scan::Object;

/// Changes nothing if the records agree and all writes are known.
pub(crate) async fn repair(index: &dyn Index, writes: Writes) -> crate::Result<TurnedOff> {
    let mut buckets = Buckets::default();
    let mut objects = Objects::new(index);
    while let Some(records) = objects.next().await? {
        match repair_object(index, &records.into(), writes, &mut buckets).await {
            Ok(repairs) if repairs.is_empty() => {}
            Ok(repairs) => index.apply(repairs).await?,
            Err(error) => tracing::warn!(%error, "an S3 object's records are left as they are"),
        }
        tokio::task::consume_budget().await;
    }
    quotas::repair(index).await?;
    buckets.repair(index, writes).await
}

async fn repair_object(
    index: &dyn Index,
    object: &Object,
    writes: Writes,
    buckets: &mut Buckets,
) -> Result<Vec<Repair>> {
    object.check_known()?;
    let mut changes = Vec::new();
    let mut kept = versions::choose(object)?;
    let has_upload = uploads::repair(index, object, &mut kept, writes, &mut changes).await?;
    versions::repair(object, &kept, &mut changes)?;
    buckets.note(object, &kept, has_upload);
    Ok(changes)
}
