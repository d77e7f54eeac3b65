//! What giving up a node would cost, and refusing that unless the operator accepts it.

use std::collections::BTreeSet;

use super::names::NodeId;
use super::shared::Shared;
use super::view::{Member, Role};
use crate::api::name_chunks;
use crate::{OnLoss, Result};

/// The search ends at this many chunks.
const COUNTED_MAX: usize = 100;

/// The chunks in those of the blobs `$candidates` that have a shard on the node $1, and too few
/// without the nodes $2.
macro_rules! at_stake_among {
    ($candidates:literal) => {
        concat!(
            "select key from (",
            $candidates,
            ") candidates join blobs on id = blob join uses using (blob)
            where dead_since is null
                and exists (select from shards where blob = blobs.id and node = $1 and not is_lost)
                and data_shards > (select count(*) from shards
                    where blob = blobs.id and node <> all($2) and not is_lost)
            limit $3"
        )
    };
}

const AMONG_ALL: &str = at_stake_among!("select blob from shards where node = $1");
const AMONG_DAMAGED: &str = at_stake_among!("select distinct blob from shards where is_lost");

/// Refuses to fail a node without which the nodes that answer cannot give some chunks.
pub(super) async fn check_can_fail(shared: &Shared, node: NodeId, on_loss: OnLoss) -> Result<()> {
    let view = shared.view();
    let is_failed = |member: &Member| member.role == Role::Failed;
    if view.members.get(&node).is_none_or(is_failed) {
        return Ok(());
    }
    let mut absent: Vec<&Member> = view.members.values().collect();
    absent.retain(|member| {
        member.node.id == node || is_failed(member) || member.node.sight().is_err()
    });
    let domains: BTreeSet<_> = absent.iter().map(|member| &member.domain).collect();
    // A blob has one shard in a domain, so its parity covers that many unless it has lost shards.
    let sql = if domains.len() > view.parity_shards {
        AMONG_ALL
    } else {
        AMONG_DAMAGED
    };
    let ids: Vec<NodeId> = absent.iter().map(|member| member.node.id).collect();
    let limit = COUNTED_MAX as i64;
    let cost = match shared.catalog.run(sql, &[&node, &ids, &limit]).await {
        Ok(rows) if rows.is_empty() => return Ok(()),
        Ok(rows) => {
            let keys = rows.iter().map(|row| String::from_utf8_lossy(row.get(0)));
            let keys: BTreeSet<_> = keys.collect();
            let is_cut_short = rows.len() == COUNTED_MAX;
            let at_least = if is_cut_short { "at least " } else { "" };
            format!(
                "failing node {node} would give up chunks of which the other nodes that answer \
                 hold too few shards, {at_least}{} of them: {}",
                keys.len(),
                name_chunks(keys.iter().map(|key| &**key))
            )
        }
        Err(error) => format!("it is not known what failing node {node} would give up: {error}"),
    };
    on_loss.permit(
        cost,
        "bring the nodes back that are away, or drain this one",
    )
}
