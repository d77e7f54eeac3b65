//! Cases that need the controls of a simulated cluster.

use chunkserver::{Chunks, ErrorKind, GetOptions, PutOptions};

use super::switchboard::{End, Trouble};
use super::world::World;
use crate::payload::payload;

#[tokio::test(start_paused = true)]
async fn shards_on_nodes_that_a_gateway_has_yet_to_learn_of_are_not_taken_for_lost() {
    let (world, _) = World::sound().await.unwrap();
    let gateway = world.any_gateway().await;
    let operator = world.operator().await.unwrap();
    let mut pauses = Vec::new();
    for domain in ["x", "y", "z"] {
        let host = world.new_host(domain.into()).await.unwrap();
        // A gateway takes a node into its view only after its first probe.
        let node = Some(End::Node(host.number));
        pauses.push(world.switchboard.cause(Trouble::Paused, gateway.end, node));
        operator.add_node(&host.url, Some(domain)).await.unwrap();
    }
    let mut refusals = Vec::new();
    for _ in 0..12 {
        operator
            .put("key", payload(1, 140_000), PutOptions::new())
            .await
            .unwrap();
        let outcome = gateway.cluster.get("key", GetOptions::new()).await;
        refusals.extend(outcome.err().map(|error| error.kind()));
    }
    refusals.dedup();
    assert_eq!(refusals, [ErrorKind::Unavailable]);
}
