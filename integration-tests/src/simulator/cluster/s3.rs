//! S3's clients and their model, through the gateways of a cluster.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::FutureExt;

use super::world::World;
use super::{disasters, faults, heal};
use crate::simulator::s3::{self, Workload};

/// Gateways take over a new clock twice a second, and their rules look at it once a second.
const DELAY_MAX: Duration = Duration::from_secs(3);

pub async fn run(world: &World) -> Result<()> {
    let workload = Workload::new(world.dice.seed());
    let life = async {
        workload.set_up(world).await?;
        let steps = 30 + world.dice.below(70);
        faults::strike_during(world, workload.run(world, steps)).await?;
        heal::heal(world).await?;
        if world.dice.chance(0.3) {
            disasters::await_log(world).await?;
            world.is_calm.set(false);
            world.catalog.drop_database();
            disasters::restore(world).await?;
            workload.note_restore();
            heal::heal(world).await?;
        }
        workload.check(world).await?;
        workload.empty(world).await?;
        world.delete_store_key().await
    };
    let outcome = life.await;
    world
        .record
        .note(format_args!("S3's trace is {:016x}", workload.trace_hash()));
    world
        .record
        .counters
        .borrow_mut()
        .extend(workload.counters());
    outcome
}

impl s3::World for World {
    fn hosts(&self) -> usize {
        self.gateways.len()
    }

    fn gateway(&self, host: usize) -> Option<s3::Gateway> {
        Some(s3::Gateway {
            front: self.gateways[host]
                .process
                .borrow()
                .as_ref()?
                .front
                .clone()?,
            // The links of a killed gateway carry nothing, so its calls fail.
            ended: std::future::pending().boxed_local(),
        })
    }

    fn host_clock(&self, host: usize) -> SystemTime {
        *self.gateways[host].clock.start() + self.elapsed()
    }

    fn set_host_clock(&self, host: usize, time: SystemTime) {
        *self.gateways[host].clock.start() = time - self.elapsed();
    }

    fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    fn delay_max(&self) -> Duration {
        DELAY_MAX
    }

    fn is_faulty(&self) -> bool {
        !self.is_calm.get()
    }
}
