//! Shards that a node has, and that the catalog does not name.
//!
//! Most are garbage. But a restored catalog may name an old place of a shard that has moved since,
//! and then the stray is the only copy.

use futures::{FutureExt, TryFutureExt};

use super::survey::is_trusted;
use crate::cluster::blobs::{Reader, Source};
use crate::cluster::catalog::{Blob, Verdict};
use crate::cluster::format::names::ShardId;
use crate::cluster::nodes::Node;
use crate::cluster::shared::Shared;
use crate::{ErrorKind, Result};

/// The shards must have been listed before this call.
pub async fn settle(shared: &Shared, node: &Node, listed: &[ShardId]) -> Result<()> {
    if listed.is_empty() {
        return Ok(());
    }
    let strays = shared.catalog.strays(node.id, listed).await?;
    let may_delete = is_trusted(shared).await?;
    let mut discarded = Vec::new();
    for (stray, has_blob) in strays {
        if has_blob {
            adopt_or_discard(shared, node, stray, may_delete).await?;
        } else if may_delete {
            discarded.push(stray);
        }
    }
    shared.catalog.discard_strays(node.id, &discarded).await
}

/// The number of the shard that a stray could stand in for, unless the stray is damaged or that
/// shard is there.
async fn missing_twin(
    shared: &Shared,
    blob: &Blob,
    node: &Node,
    key: &str,
) -> Result<Option<usize>> {
    let view = shared.view();
    let member = view.members.get(&node.id);
    let source = member.map(|member| Source::new(0, member.node.clone(), key.into(), false));
    let twin = match Reader::new(blob.layout, Vec::from_iter(source))?
        .footer()
        .await
    {
        Ok(footer) if footer.layout() == blob.layout => blob.shards.get(footer.shard as usize),
        Err(error) if error.kind() != ErrorKind::DataLoss => return Err(error),
        _ => None,
    };
    let Some(twin) = twin else {
        return Ok(None);
    };
    let Some(member) = view.members.get(&twin.node) else {
        return Ok(Some(twin.index));
    };
    let holder = &member.node;
    let key = shared.names.shard(blob.layout.blob, twin.intent);
    let is_there = !twin.is_lost
        && !member.is_written_off
        && holder.probe().is_ok()
        && holder.watch(holder.link()?.stat(&key)).await.is_ok();
    Ok((!is_there).then_some(twin.index))
}

async fn adopt_or_discard(
    shared: &Shared,
    node: &Node,
    (id, intent): ShardId,
    may_delete: bool,
) -> Result<()> {
    let Some(blob) = shared.catalog.blob(id).await? else {
        return Ok(());
    };
    let key = shared.names.shard(id, intent);
    let verdict = match missing_twin(shared, &blob, node, &key).await? {
        // The stray may have been discarded and deleted since the listing.
        Some(index) => Verdict::Adopt(
            index,
            node.watch(node.link()?.stat(&key)).map_ok(drop).boxed(),
        ),
        None if may_delete => Verdict::Discard,
        None => return Ok(()),
    };
    shared
        .catalog
        .settle_stray(&blob, node.id, intent, verdict)
        .await
}
