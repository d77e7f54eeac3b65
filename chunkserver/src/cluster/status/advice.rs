//! What is wrong with a cluster, and what to do about it.

use std::collections::BTreeSet;

use super::facts::Facts;
use super::values::{ClusterStatus, NodeState};
use crate::cluster::log::admission::WAY_OUT;
use crate::cluster::log::writing::needs_repair;
use crate::cluster::log_watch::LAG_MAX;
use crate::{Advice, Health};

#[derive(Default)]
struct List(Vec<Advice>);

impl List {
    fn add(&mut self, subject: &str, problem: impl Into<String>, action: impl Into<String>) {
        self.0.push(Advice {
            subject: subject.into(),
            problem: problem.into(),
            action: action.into(),
        });
    }
}

/// The most urgent comes first.
pub fn advise(status: &ClusterStatus, facts: &Facts) -> Vec<Advice> {
    let mut list = List::default();
    if let Some(objection) = &facts.objection {
        list.add(
            "catalog",
            format!("it is refused, because {objection}"),
            WAY_OUT,
        );
        // All else that it says may be out of date.
        return list.0;
    }
    if let Some(error) = &facts.commit_failure {
        let summary = &facts.summary;
        let problem = format!(
            "calls fail: {error}. A commit waits for {} standbys, and {} are streaming",
            summary.standbys_awaited, summary.standbys_streaming
        );
        list.add(
            "catalog",
            problem,
            "bring a standby back, or look at PostgreSQL's log",
        );
    }
    on_chunks(&mut list, status, facts);
    on_gateways(&mut list, facts);
    on_nodes(&mut list, status, facts);
    on_hosts(&mut list, status, facts);
    on_log(&mut list, status, facts);
    on_postgres(&mut list, facts);
    if let count @ 1.. = status.unclaimed_blobs {
        list.add(
            "unclaimed blobs",
            format!("the nodes hold {count} that the catalog does not know; they may be puts that it has lost, and are not repaired"),
            "look at them with `chunkserver cluster unclaimed`, and then save or delete them",
        );
    }
    list.0
}

fn on_chunks(list: &mut List, status: &ClusterStatus, facts: &Facts) {
    if status.lost_chunks > 0 {
        list.add(
            "chunks",
            format!("{} lack too many shards to be read", status.lost_chunks),
            "bring back the nodes that are away, and take failed ones back with `cluster add`; otherwise list the chunks with `chunkserver ls --lost`, \
             and put them again or remove them",
        );
    } else if facts.lacks_too_many_hosts(&status.nodes) {
        list.add(
            "chunks",
            "more hosts are out than the parity covers, so some may not be readable",
            "bring nodes back",
        );
    }
}

fn on_gateways(list: &mut List, facts: &Facts) {
    let gateways = &facts.summary.gateways;
    if facts.lacks_gateway() {
        list.add(
            "gateways",
            "none runs, so nothing is served, repaired or freed",
            "start `chunkserver gateway`; if one is running, read its log and restart it",
        );
    }
    for sick in gateways.iter().filter(|gateway| gateway.is_sick(gateways)) {
        list.add(
            &format!("the gateway on {:?}", sick.host_name),
            format!(
                "it cannot use nodes that another gateway can, so it repairs nothing: {}",
                sick.problem
            ),
            "check its network, its `node_token_file` and its certificates, and restart it",
        );
    }
}

fn on_nodes(list: &mut List, status: &ClusterStatus, facts: &Facts) {
    for node in &status.nodes {
        let id = node.id;
        let subject = format!("node {id} ({})", node.url);
        let see_status = "run `chunkserver status` against it";
        match (node.state, &facts.probes[&id]) {
            (NodeState::Away, Err(error)) => {
                let action = format!("bring it back, or give it up with `cluster fail {id}`");
                list.add(&subject, error.to_string(), action);
            }
            (NodeState::Impaired, Ok(probe)) if probe.has_unreadable_data => list.add(
                &subject,
                "its pool lacks too many drives to read all its data, so it counts as a failed host",
                format!("{see_status}; if the drives are lost, give it up with `cluster fail {id}`"),
            ),
            (NodeState::Impaired, _) => list.add(
                &subject,
                "it or the catalog has been set back, so it may lack shards, and counts as a failed host",
                "keep a gateway running: a scrub finds what it lacks",
            ),
            (NodeState::Failed | NodeState::Draining, _) if node.holds_shards => {
                list.add(&subject, "its shards are still to move", "keep a gateway running");
            }
            (NodeState::Online, Ok(probe)) if probe.health != Health::Ok => {
                list.add(&subject, "its own pool is not healthy", see_status);
            }
            (NodeState::Online, Ok(probe)) if probe.writable_bytes < node.capacity_bytes / 10 => {
                list.add(&subject, "it is over 90% full", "add drives or nodes, or delete chunks");
            }
            _ => {}
        }
    }
}

fn on_hosts(list: &mut List, status: &ClusterStatus, facts: &Facts) {
    let view = &facts.view;
    let members = view.members.values().filter(|member| member.takes_shards());
    let domains = BTreeSet::from_iter(members.map(|member| &member.domain)).len();
    let width = view.data_shards + view.parity_shards;
    if domains < width {
        let effect = match domains > view.parity_shards {
            true => "new data takes more space, and repairs wait",
            false => "writes fail",
        };
        list.add(
            "hosts",
            format!("{domains} of the {width} that a blob needs are online, so {effect}"),
            "bring nodes back, or add some with `cluster add`",
        );
    } else if !view.wanted_moves().is_empty() {
        list.add(
            "space",
            format!(
                "the hosts are unevenly full, so only {} bytes can be placed until shards have moved",
                status.writable_bytes
            ),
            "keep a gateway running",
        );
    }
    if let stuck @ 1.. = facts.summary.stuck_repairs {
        list.add(
            "repairs",
            format!("those of {stuck} blobs keep failing"),
            "see that other hosts have room; a gateway logs each cause at the debug level",
        );
    }
}

fn on_log(list: &mut List, status: &ClusterStatus, facts: &Facts) {
    let state = &facts.report.state;
    if facts.report.lag > LAG_MAX && status.chunks > 0 {
        list.add(
            "log",
            format!(
                "changes of the last {:.0} s are not on the nodes, so writes wait or fail",
                status.log_lag_seconds
            ),
            format!(
                "see that a gateway runs, and that {} hosts are online and have room",
                status.parity_shards + 1
            ),
        );
    }
    if state.head.is_miscounted {
        list.add(
            "catalog",
            "its chunks do not add up to its totals, so rows were changed by hand or are damaged",
            "stop the gateways, and fill an empty database with `chunkserver cluster restore`; or keep it \
             as it is with `cluster accept-catalog --accept-loss`",
        );
    } else if status.chunks > 0 && needs_repair(&facts.view, state) {
        let problem = match state.head.base {
            0 => {
                "the nodes hold no whole snapshot of the catalog yet, so it cannot be restored, and nothing is freed"
            }
            _ => {
                "the copy of the catalog on the nodes is being renewed, and may tolerate fewer failures until then"
            }
        };
        list.add("log", problem, "keep a gateway running");
    }
}

fn on_postgres(list: &mut List, Facts { summary, .. }: &Facts) {
    if !summary.has_fsync {
        list.add(
            "catalog",
            "PostgreSQL runs without fsync, so a power loss can destroy it",
            "set fsync = on",
        );
    }
    if !summary.idle_slots.is_empty() {
        list.add(
            "catalog",
            format!(
                "the standbys of the slots {} are not streaming",
                summary.idle_slots.join(", ")
            ),
            "bring them back, or drop their replication slots",
        );
    }
}
