//! Refusing changes of the nodes that would lose data, or hide it.

use std::collections::BTreeSet;

use super::catalog::NodeMode;
use super::format::names::{self, BlobId, NodeId};
use super::nodes::{Member, NodeLink, View};
use super::salvage::Salvage;
use super::shared::Shared;
use crate::api::ruled_out;
use crate::naming::name_chunks;
use crate::{ListOptions, OnLoss, Result};

/// The search ends at this many chunks.
const COUNTED_MAX: usize = 100;

/// Nodes that are away do not learn of a change of the hosts. If they are enough to pass for a quorum
/// of the old hosts, a restore from them alone would lose what was written since, and not know.
pub(super) fn check_quorum_answers(view: &View) -> Result<()> {
    if !view.is_spread(|_| true) || view.is_quorum(|id| view.members[&id].node.probe().is_ok()) {
        return Ok(());
    }
    Err(ruled_out(
        "more hosts are away than the parity covers, and would not learn of this change; bring them \
         back, or first give them up with `cluster fail --accept-loss`"
            .into(),
    ))
}

/// A new catalog on the nodes of a lost one would show none of their data, and look healthy.
pub(super) async fn check_holds_no_other_cluster(
    shared: &Shared,
    link: &dyn NodeLink,
) -> Result<()> {
    let options = ListOptions::new().prefix(names::ROOT).delimiter("/");
    let prefixes = link.list(options).await?.prefixes;
    let clusters = prefixes
        .iter()
        .filter_map(|prefix| names::parse_cluster(prefix));
    for other in clusters.filter(|names| *names != shared.names) {
        let shards = ListOptions::new().prefix(other.shards()).limit(1);
        if !link.list(shards).await?.chunks.is_empty() {
            return Err(ruled_out(format!(
                "{} holds data of the cluster {}. If that cluster's catalog is lost, drop this database, \
                 make an empty one, and run `chunkserver cluster restore`. If its data is not needed, \
                 format the node's pool anew",
                link.url(),
                other.id()
            )));
        }
    }
    Ok(())
}

/// Whether `node` has a shard of an unclaimed blob that the nodes which are not `absent` cannot give.
async fn is_needed_by_unclaimed(shared: &Shared, node: NodeId, absent: &[NodeId]) -> Result<bool> {
    let mut rest = (*shared.view()).clone();
    rest.members.retain(|id, _| !absent.contains(id));
    let mut after = BlobId::nil();
    loop {
        let blobs = shared.catalog.unclaimed(Some(node), after).await?;
        let Some(last) = blobs.last() else {
            return Ok(false);
        };
        after = last.id;
        let found = Salvage::of_unclaimed(&rest, shared.names, &blobs, false).await?;
        if blobs.iter().any(|blob| found.lacks_needed_shards(blob)) {
            return Ok(true);
        }
    }
}

/// Refuses to fail a node without which the nodes that answer cannot give some chunks.
pub(super) async fn check_can_fail(shared: &Shared, node: NodeId, on_loss: OnLoss) -> Result<()> {
    let view = shared.view();
    let is_failed = |member: &Member| member.mode == NodeMode::Failed;
    if view.members.get(&node).is_none_or(is_failed) {
        return Ok(());
    }
    let mut absent: Vec<&Member> = view.members.values().collect();
    absent.retain(|member| {
        member.node.id == node
            || is_failed(member)
            || member.is_suspect
            || member.readable().is_none()
    });
    let domains: BTreeSet<_> = absent.iter().map(|member| &member.domain).collect();
    // A blob has one shard in a domain, so its parity covers that many unless it has lost shards.
    let parity_shards = shared.catalog.summary().await?.parity_shards_min;
    let only_damaged = domains.len() <= parity_shards.unwrap_or(view.parity_shards);
    let ids: Vec<NodeId> = absent.iter().map(|member| member.node.id).collect();
    let catalog = &shared.catalog;
    let uses = catalog
        .keys_at_stake(node, &ids, only_damaged, COUNTED_MAX)
        .await?;
    let cost = if !uses.is_empty() {
        let at_least = if uses.len() == COUNTED_MAX {
            "at least "
        } else {
            ""
        };
        let keys = BTreeSet::from_iter(uses);
        format!(
            "failing node {node} would give up chunks of which the other nodes that answer \
             hold too few shards, {at_least}{} of them: {}",
            keys.len(),
            name_chunks(keys.iter().map(String::as_str))
        )
    } else if let Err(error) = check_quorum_answers(&view) {
        error.to_string()
    } else if is_needed_by_unclaimed(shared, node, &ids).await? {
        format!(
            "failing node {node} would give up unclaimed blobs, which may be acknowledged puts, and \
             which `chunkserver cluster unclaimed` saves and deletes"
        )
    } else {
        return Ok(());
    };
    on_loss.permit(
        cost,
        "bring the nodes back that are away, or drain this one",
    )
}
