//! Rebuilding the shards that are lost, or lie on nodes that are written off or draining.

use std::sync::Arc;

use crate::Result;
use crate::cluster::blobs::{Reader, rebuild};
use crate::cluster::catalog::{Blob, Leased};
use crate::cluster::nodes::unavailable;
use crate::cluster::shared::Shared;

/// Repairs one blob, and says whether there was one.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let catalog = &shared.catalog;
    let Some(id) = catalog.claim_repair(shared.view().parity_shards).await? else {
        return Ok(false);
    };
    let _lease = shared.leases.take([Leased::Repair(id)]);
    if let Some(blob) = catalog.blob(id).await?.filter(|blob| !blob.is_dead)
        && let Err(error) = repair(&shared, &blob).await
    {
        // There may be millions, and `cluster status` says what holds them up.
        tracing::debug!(blob = %id, cause = error.to_string(), "a repair has to wait");
        return catalog.postpone_repair(id).await.map(|()| true);
    }
    catalog.finish_repair(id).await.map(|()| true)
}

async fn repair(shared: &Shared, blob: &Blob) -> Result<()> {
    let unsound = shared.catalog.unsound_shards(blob.layout.blob).await?;
    if unsound.is_empty() {
        return Ok(());
    }
    let indexes = placeable(shared, blob, unsound);
    if indexes.is_empty() {
        return Err(unavailable("no host can take a shard".into()));
    }
    let _memory = shared.memory_for(blob.layout.length).await;
    let mut reader = Reader::of(shared, blob)?;
    let written = rebuild(shared, blob, &mut reader, &indexes, &[], true).await;
    reader.report_damage(shared).await;
    let written = written?;
    shared.catalog.replace_shards(blob, &written.shards).await
}

/// As many of a blob's unsound shards as there are hosts for.
fn placeable(shared: &Shared, blob: &Blob, unsound: Vec<usize>) -> Vec<usize> {
    let view = shared.view();
    let shard_bytes = blob.layout.length / blob.layout.data_shards as u64;
    let fits = |indexes: &[usize]| {
        (view.place(indexes.len(), shard_bytes, &blob.nodes_beside(indexes), &[])).is_ok()
    };
    if fits(&unsound) {
        return unsound;
    }
    let mut chosen = Vec::new();
    for index in unsound {
        chosen.push(index);
        if !fits(&chosen) {
            chosen.pop();
        }
    }
    chosen
}
