//! Telling the catalog that this gateway runs, and which nodes it can use.

use std::time::Duration;

use crate::Result;
use crate::cluster::catalog::GatewayReport;
use crate::cluster::clock::host_name;
use crate::cluster::nodes::Member;
use crate::cluster::shared::Shared;

pub const INTERVAL: Duration = Duration::from_secs(2);

pub async fn report(shared: &Shared) -> Result<()> {
    let view = shared.view();
    let mut report = GatewayReport {
        id: shared.gateway_id,
        host_name: host_name(),
        ..GatewayReport::default()
    };
    for (&id, member) in &view.members {
        match member.node.probe() {
            Ok(_) => report.reached.push(id),
            // A node that refuses a gateway says more than one that is down for all.
            Err(error)
                if report.problem.is_empty() || error.kind() != crate::ErrorKind::Unavailable =>
            {
                report.problem = format!("node {id}: {error}");
            }
            Err(_) => {}
        }
    }
    let is_sick = report.is_sick(&shared.catalog.note_gateway(&report).await?);
    shared.set_sick(is_sick);
    if is_sick {
        return Ok(());
    }
    // A node that cannot read its data is repaired around, like one that is away.
    let capacity = |member: &Member| Some(member.readable()?.capacity_bytes);
    let capacities = Vec::from_iter(
        view.members
            .iter()
            .map(|(id, member)| (*id, capacity(member))),
    );
    shared.catalog.note_probes(&capacities).await
}
