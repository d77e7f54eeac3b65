//! The cluster's own row, its clock, and leases.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use uuid::Uuid;

use super::server::Connection;
use super::tables::{ClusterRow, Step};
use crate::api::{Namespace, invalid, ruled_out};
use crate::cluster::catalog::{
    Identity, Leased, Leases, Mark, SavedClock, Standing, Summary, WrongHost,
};
use crate::{Clocks, Result};

const EPOCH_TIME_MIN: Duration = Duration::from_secs(1);

impl Step<'_> {
    fn cluster(&self) -> Result<&ClusterRow> {
        (self.cluster.as_ref())
            .ok_or_else(|| invalid("the database holds no catalog; run `chunkserver cluster init`"))
    }

    fn cluster_mut(&mut self) -> &mut ClusterRow {
        self.edit().cluster.as_mut().expect("it has been read")
    }

    /// Moves the numbers past all that a lost catalog has given.
    fn skip_numbers(&mut self, mark: Mark) {
        self.edit().number = self.number.max(mark.number + (1 << 32));
    }
}

#[async_trait]
impl Standing for Connection {
    async fn create(&self, identity: Identity) -> Result<()> {
        self.call(false, |step| {
            if step.cluster.is_some() {
                return Err(ruled_out("the database holds a catalog already".into()));
            }
            step.edit().cluster = Some(ClusterRow {
                identity,
                mark: Mark::default(),
                epoch_began: step.now,
                compared_server: None,
                doubt: None,
            });
            Ok(())
        })
        .await
    }

    async fn migrate(&self) -> Result<()> {
        self.identity().await.map(drop)
    }

    async fn identity(&self) -> Result<Identity> {
        self.call(false, |step| Ok(step.cluster()?.identity)).await
    }

    async fn compare(&self, mark: Mark) -> Result<Mark> {
        let mark = mark.max(*self.mark.lock());
        *self.mark.lock() = mark;
        self.call(false, |step| {
            let cluster = step.cluster()?;
            if cluster.doubt.is_none() && cluster.mark.epoch < mark.epoch {
                step.cluster_mut().doubt =
                    Some(format!("the nodes have seen epoch {}", mark.epoch));
                step.skip_numbers(mark);
            }
            Ok(mark)
        })
        .await
    }

    async fn next_epoch(&self, mark: Mark, is_of_most_nodes: bool) -> Result<Option<Mark>> {
        self.call(false, |step| {
            let old = step.cluster()?;
            let has_cause = match old.compared_server == Some(step.server) {
                true => old.mark.number != step.number,
                false => is_of_most_nodes,
            };
            if !has_cause
                || old.doubt.is_some()
                || old.mark.epoch < mark.epoch
                || old.epoch_began + EPOCH_TIME_MIN >= step.now
            {
                return Ok(None);
            }
            let mark = Mark {
                epoch: old.mark.epoch + 1,
                number: step.number,
            };
            *step.cluster_mut() = ClusterRow {
                mark,
                epoch_began: step.now,
                compared_server: Some(step.server),
                ..old.clone()
            };
            Ok(Some(mark))
        })
        .await
    }

    async fn is_trusted(&self, mark: Mark) -> Result<bool> {
        self.call(false, |step| {
            let cluster = step.cluster()?;
            Ok(cluster.doubt.is_none() && cluster.mark.epoch >= mark.epoch)
        })
        .await
    }

    async fn accept(&self, mark: Mark) -> Result<bool> {
        self.call(false, |step| {
            if step.cluster()?.doubt.is_none() {
                return Ok(false);
            }
            let cluster = step.cluster_mut();
            cluster.doubt = None;
            cluster.mark.epoch = cluster.mark.epoch.max(mark.epoch) + (1 << 20);
            step.skip_numbers(mark);
            Ok(true)
        })
        .await
    }

    async fn summary(&self) -> Result<Summary> {
        self.call(false, |step| {
            let repairs = step.repairs.values();
            let has_lost_shard = step.shards().any(|(_, shard)| shard.is_lost);
            let spare = repairs
                .clone()
                .map(|repair| repair.spare.max(0) as usize)
                .min();
            let held = step.shards().filter(|(blob, _)| !blob.is_dead);
            let scrubbing = step
                .nodes
                .values()
                .filter(|node| node.scrub_due <= step.now);
            Ok(Summary {
                doubt: step.cluster()?.doubt.clone(),
                has_buckets: (step.chunks.keys().next())
                    .is_some_and(|key| Namespace::of(key) == Namespace::Private),
                chunks: step.totals.chunks as u64,
                live_bytes: step.totals.bytes as u64,
                lost_chunks: step.lost_keys().len() as u64,
                repairs: repairs.len() as u64,
                stuck_repairs: repairs.filter(|repair| repair.failures >= 3).count() as u64,
                spare_shards: spare.filter(|_| has_lost_shard),
                standbys_awaited: 1,
                has_fsync: true,
                holders: Vec::from_iter(BTreeSet::from_iter(held.map(|(_, shard)| shard.node))),
                scrubbing: scrubbing.map(|node| node.id).collect(),
            })
        })
        .await
    }

    async fn clock(&self) -> Result<SavedClock> {
        self.run(|step| SavedClock {
            time: step.clock,
            wrong_host: step.wrong_host.clone(),
        })
        .await
    }

    async fn advance_clock(&self, from: Option<SystemTime>, to: SystemTime) -> Result<bool> {
        self.run(|step| {
            (step.clock == from)
                .then(|| step.edit().clock = Some(to))
                .is_some()
        })
        .await
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.run(|step| {
            step.edit().clock = Some(time);
            step.edit().wrong_host = None;
        })
        .await
    }

    async fn note_wrong_clock(&self, host_name: &str, host: SystemTime) -> Result<()> {
        self.run(|step| {
            step.edit().wrong_host = step.clock.map(|store| WrongHost {
                name: host_name.into(),
                clocks: Clocks { host, store },
            });
        })
        .await
    }
}

#[async_trait]
impl Leases for Connection {
    async fn store_leases(&self, leases: &[(Leased, Uuid)]) -> Result<()> {
        self.run(|step| {
            let expires = step.now + step.terms.lease;
            (step.edit().leases).extend(leases.iter().map(|lease| (lease.clone(), expires)));
        })
        .await
    }

    async fn release_leases(&self, tokens: &[Uuid]) -> Result<()> {
        self.run(|step| (step.edit().leases).retain(|(_, token), _| !tokens.contains(token)))
            .await
    }

    async fn is_leased(&self, what: &Leased) -> Result<bool> {
        self.read(|step| step.is_leased(what)).await
    }
}
