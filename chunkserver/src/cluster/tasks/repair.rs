//! Rebuilding the shards that are lost, lie on nodes that are written off or draining, or are to move.

use std::sync::Arc;

use futures::FutureExt;

use super::jobs::Job;
use crate::Result;
use crate::cluster::blobs::{Reader, rebuild};
use crate::cluster::catalog::{Blob, Leased, Move};
use crate::cluster::format::names::{BlobId, NodeId};
use crate::cluster::nodes::unavailable;
use crate::cluster::shared::Shared;

pub async fn claim(shared: Arc<Shared>) -> Result<Option<Job>> {
    let claimed = shared.catalog.claim_repair().await?;
    Ok(claimed.map(|(id, wanted_move)| run(shared, id, wanted_move).boxed()))
}

async fn run(shared: Arc<Shared>, id: BlobId, wanted_move: Option<Move>) -> Result<()> {
    let catalog = &shared.catalog;
    let _lease = shared.leases.take([Leased::Repair(id)]);
    let Some(blob) = catalog.blob(id).await?.filter(|blob| !blob.is_dead) else {
        return catalog.finish_repair(id).await;
    };
    let unsound = catalog.unsound_shards(id).await?;
    // There may be millions of failures, and `cluster status` says what holds them up.
    if !unsound.is_empty() {
        let view = shared.view();
        let mut outcome = repair(&shared, &blob, unsound.clone()).await;
        // A node may have joined, or have begun to leave, since that view was made.
        if outcome.is_err() {
            shared.view_renewed(&view).await;
            outcome = repair(&shared, &blob, unsound).await;
        }
        if let Err(error) = outcome {
            tracing::debug!(blob = %id, cause = error.to_string(), "a repair has to wait");
            return catalog.postpone_repair(id).await;
        }
    } else if let Some(wanted) = wanted_move
        && let Err(error) = make_move(&shared, &blob, wanted).await
    {
        tracing::debug!(blob = %id, cause = error.to_string(), "a move is given up");
    }
    catalog.finish_repair(id).await
}

async fn repair(shared: &Shared, blob: &Blob, unsound: Vec<usize>) -> Result<()> {
    let indexes = placeable(shared, blob, unsound);
    if indexes.is_empty() {
        return Err(unavailable("no host can take a shard".into()));
    }
    replace(shared, blob, &indexes, &[]).await
}

async fn make_move(shared: &Shared, blob: &Blob, Move { from, to }: Move) -> Result<()> {
    let Some(shard) = blob.shards.iter().find(|shard| shard.node == from) else {
        return Ok(());
    };
    let others = Vec::from_iter(
        shared
            .view()
            .members
            .keys()
            .copied()
            .filter(|&node| node != to),
    );
    replace(shared, blob, &[shard.index], &others).await
}

async fn replace(
    shared: &Shared,
    blob: &Blob,
    indexes: &[usize],
    excluded: &[NodeId],
) -> Result<()> {
    let _memory = shared.memory_for(blob.layout.length).await;
    let mut reader = Reader::of(shared, blob)?;
    let written = rebuild(shared, blob, &mut reader, indexes, excluded, true).await;
    reader.report_damage(shared).await;
    let written = written?;
    if shared.catalog.replace_shards(blob, &written.shards).await? {
        written.note_committed();
    }
    Ok(())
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
