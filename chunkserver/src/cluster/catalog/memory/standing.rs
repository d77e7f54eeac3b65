//! The cluster's own row, its clock, and leases.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use uuid::Uuid;

use super::server::Connection;
use super::tables::{Changed, Step};
use crate::api::Namespace;
use crate::cluster::catalog::{
    GATEWAY_TIME, GatewayReport, Identity, Leased, Leases, NodeMode, SavedClock, Standing, Start,
    StartKind, Summary, WrongHost, has_catalog,
};
use crate::cluster::format::log::LogState;
use crate::{Clocks, Result};

impl Step<'_> {
    fn running_gateways(&self) -> Vec<GatewayReport> {
        let running = (self.gateways.values()).filter(|(_, seen)| *seen + GATEWAY_TIME > self.now);
        running.map(|(report, _)| report.clone()).collect()
    }

    fn summary(&self) -> Summary {
        let repairs = self.repairs.values();
        let has_lost_shard = self.shards().any(|(_, shard)| shard.is_lost);
        let spare = repairs.clone().map(|repair| repair.spare.max(0) as usize);
        let held = self.live_blobs().flat_map(|blob| &blob.shards);
        let scrubbing = (self.nodes.values()).filter(|node| node.scrub_due <= self.now);
        let unfinished_drains = self.nodes.values().filter(|node| {
            node.mode == Some(NodeMode::Draining)
                && (node.scrub_due <= self.now
                    || self.has_unclaimed(node.id)
                    || self.has_intents(node.id))
        });
        Summary {
            has_buckets: (self.chunks.keys().next())
                .is_some_and(|key| Namespace::of(key) == Namespace::Private),
            lost_chunks: self.lost_keys().len() as u64,
            repairs: repairs.len() as u64,
            stuck_repairs: repairs.filter(|repair| repair.failures >= 3).count() as u64,
            spare_shards: spare.min().filter(|_| has_lost_shard),
            parity_shards_min: self
                .live_blobs()
                .map(|blob| blob.layout.parity_shards)
                .min(),
            conversions: self.unconverted().count() as u64,
            unclaimed_blobs: BTreeSet::from_iter(self.unclaimed.iter().map(|row| row.0)).len()
                as u64,
            standbys_awaited: 1,
            standbys_streaming: 1,
            idle_slots: Vec::new(),
            gateways: self.running_gateways(),
            has_fsync: true,
            holders: Vec::from_iter(BTreeSet::from_iter(held.map(|shard| shard.node))),
            scrubbing: scrubbing.map(|node| node.id).collect(),
            suspects: (self
                .nodes
                .values()
                .filter(|node| node.is_suspect)
                .map(|node| node.id))
            .collect(),
            unfinished_drains: unfinished_drains.map(|node| node.id).collect(),
        }
    }
}

#[async_trait]
impl Standing for Connection {
    async fn create(&self, identity: Identity) -> Result<()> {
        self.call_ungated(|step| {
            if step.identity.is_some() {
                return Err(has_catalog());
            }
            step.edit().identity = Some(identity);
            let start = Start {
                first_number: 0,
                kind: StartKind::Plain,
            };
            step.start(&LogState::of_new_cluster(), start);
            Ok(())
        })
        .await
    }

    async fn migration_bytes(&self) -> Result<Option<u64>> {
        self.identity().await.map(|_| None)
    }

    async fn migrate(&self) -> Result<()> {
        self.identity().await.map(drop)
    }

    async fn identity(&self) -> Result<Identity> {
        self.call_ungated(|step| step.identity()).await
    }

    async fn set_layout(&self, data_shards: usize, parity_shards: usize) -> Result<()> {
        self.call(false, |step| {
            step.edit().identity = Some(Identity {
                data_shards,
                parity_shards,
                ..step.identity()?
            });
            step.log_change(Changed::Setup);
            Ok(())
        })
        .await
    }

    async fn summary(&self) -> Result<Summary> {
        self.call_ungated(|step| step.identity().map(|_| step.summary()))
            .await
    }

    async fn confirm(&self) -> Result<()> {
        self.read(|_| ()).await
    }

    async fn take_turn(&self, name: &str, interval: Duration) -> Result<bool> {
        self.run(|step| {
            let now = step.now;
            let is_free = (step.turns.get(name)).is_none_or(|taken| *taken + interval <= now);
            if is_free {
                step.edit().turns.insert(name.into(), now);
            }
            is_free
        })
        .await
    }

    async fn note_gateway(&self, report: &GatewayReport) -> Result<Vec<GatewayReport>> {
        self.run(|step| {
            let now = step.now;
            step.edit()
                .gateways
                .insert(report.id, (report.clone(), now));
            let mut others = step.running_gateways();
            others.retain(|other| other.id != report.id);
            others
        })
        .await
    }

    async fn clock(&self) -> Result<SavedClock> {
        self.call_ungated(|step| {
            step.identity().map(|_| SavedClock {
                time: step.clock,
                wrong_host: step.wrong_host.clone(),
            })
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
            step.log_change(Changed::Setup);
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
