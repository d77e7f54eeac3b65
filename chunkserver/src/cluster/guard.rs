//! What giving up a node would cost, and refusing that unless the operator accepts it.

use std::collections::BTreeSet;

use super::catalog::NodeMode;
use super::format::names::NodeId;
use super::nodes::Member;
use super::shared::Shared;
use crate::naming::name_chunks;
use crate::{OnLoss, Result};

/// The search ends at this many chunks.
const COUNTED_MAX: usize = 100;

/// Refuses to fail a node without which the nodes that answer cannot give some chunks.
pub(super) async fn check_can_fail(shared: &Shared, node: NodeId, on_loss: OnLoss) -> Result<()> {
    let view = shared.view();
    let is_failed = |member: &Member| member.mode == NodeMode::Failed;
    if view.members.get(&node).is_none_or(is_failed) {
        return Ok(());
    }
    let mut absent: Vec<&Member> = view.members.values().collect();
    absent.retain(|member| {
        member.node.id == node || is_failed(member) || member.node.probe().is_err()
    });
    let domains: BTreeSet<_> = absent.iter().map(|member| &member.domain).collect();
    // A blob has one shard in a domain, so its parity covers that many unless it has lost shards.
    let only_damaged = domains.len() <= view.parity_shards;
    let ids: Vec<NodeId> = absent.iter().map(|member| member.node.id).collect();
    let cost = match shared
        .catalog
        .keys_at_stake(node, &ids, only_damaged, COUNTED_MAX)
        .await
    {
        Ok(uses) if uses.is_empty() => return Ok(()),
        Ok(uses) => {
            let is_cut_short = uses.len() == COUNTED_MAX;
            let keys = BTreeSet::from_iter(uses);
            let at_least = if is_cut_short { "at least " } else { "" };
            format!(
                "failing node {node} would give up chunks of which the other nodes that answer \
                 hold too few shards, {at_least}{} of them: {}",
                keys.len(),
                name_chunks(keys.iter().map(String::as_str))
            )
        }
        Err(error) => format!("it is not known what failing node {node} would give up: {error}"),
    };
    on_loss.permit(
        cost,
        "bring the nodes back that are away, or drain this one",
    )
}
