//! What goes wrong while the clients work.
//!
//! Any number of parts may be paused, cut off or restarted. At most m domains lose shards between
//! two heals.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use chunkserver::{Cluster, DeleteOptions, ErrorKind, GetOptions, ListOptions, PutOptions, Store};
use futures::future::{join_all, try_join_all};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::hosts::Host;
use super::switchboard::{End, Trouble};
use super::world::World;
use super::{disasters, harms};

/// So many faults strike at once, at most.
const LANES: usize = 3;

struct Faults<'a> {
    world: &'a World,
    are_over: Cell<bool>,
    /// Held while hosts are switched off, added or taken away.
    hosts: Mutex<()>,
    replication: Mutex<()>,
}

/// Returns once `work` has ended, and every fault that passes by itself too.
pub async fn strike_during(world: &World, work: impl Future<Output = Result<()>>) -> Result<()> {
    world.is_calm.set(false);
    let faults = Faults {
        world,
        are_over: Cell::new(false),
        hosts: Mutex::default(),
        replication: Mutex::default(),
    };
    let work = async {
        work.await?;
        faults.are_over.set(true);
        Ok(())
    };
    let lanes = (0..1 + world.dice.below(LANES)).map(|_| faults.lane());
    futures::try_join!(work, try_join_all(lanes)).map(drop)
}

/// The keys of the shards in a store.
pub async fn shard_keys(store: Store) -> chunkserver::Result<Vec<String>> {
    let page = store.list(ListOptions::new()).await?;
    let keys = page.chunks.into_iter().map(|chunk| chunk.key);
    Ok(keys.filter(|key| key.contains("/s/")).collect())
}

/// The number that the cluster has for a host's node.
pub async fn node_of(operator: &Cluster, host: &Host) -> chunkserver::Result<Option<i32>> {
    let nodes = operator.status().await?.nodes;
    Ok(nodes
        .iter()
        .find(|node| node.url == host.url)
        .map(|node| node.id))
}

impl Faults<'_> {
    async fn lane(&self) -> Result<()> {
        let World { dice, catalog, .. } = self.world;
        loop {
            sleep(dice.millis(1200)).await;
            catalog
                .audit()
                .map_err(|cause| anyhow!("in the catalog, {cause}"))?;
            match dice.below(25) {
                _ if self.are_over.get() => return Ok(()),
                0..3 => self.pause_gateway().await,
                3..9 => self.trouble_links().await,
                9..11 => self.kill_gateway().await?,
                11..13 => self.cut_power().await?,
                13..16 => self.stall_replication().await,
                16..18 => self.take_host_away().await?,
                18 => disasters::run_copy(self.world, self.duration()).await?,
                19 | 20 => self.roll_node_back().await?,
                21 => self.kill_pool().await?,
                22 => self.change_layout().await?,
                _ => self.damage_shards().await?,
            }
        }
    }

    /// The longest outlasts a lease and the grace after it.
    fn duration(&self) -> Duration {
        let World {
            dice,
            garbage_grace,
            ..
        } = self.world;
        match dice.below(6) {
            0 => 2 * *garbage_grace + dice.millis(3000),
            1 | 2 => dice.millis(2500),
            _ => dice.millis(300),
        }
    }

    async fn pause_gateway(&self) {
        let world = self.world;
        let gateway = world.any_gateway().await.end;
        let duration = self.duration().max(self.duration());
        world.record.count(
            "gateway_paused",
            format_args!("{gateway:?} for {duration:?}"),
        );
        let _paused = world.switchboard.cause(Trouble::Paused, gateway, None);
        sleep(duration).await;
    }

    async fn trouble_links(&self) {
        let World {
            dice,
            record,
            switchboard,
            ..
        } = self.world;
        let gateway = self.world.any_gateway().await.end;
        let node = End::Node(dice.pick(&self.world.member_hosts()).number);
        let (at, toward) = dice.pick(&[
            (node, None),
            (node, None),
            (End::Catalog, None),
            (gateway, None),
            (gateway, Some(node)),
            (gateway, Some(End::Catalog)),
        ]);
        let trouble = dice.pick(&[
            Trouble::Paused,
            Trouble::Cut,
            Trouble::Refused,
            Trouble::Lossy,
            Trouble::Lossy,
            Trouble::Slow,
        ]);
        let duration = self.duration();
        let name = format!("link_{trouble:?}").to_lowercase();
        record.count(&name, format_args!("{at:?} to {toward:?} for {duration:?}"));
        let _troubled = switchboard.cause(trouble, at, toward);
        sleep(duration).await;
    }

    async fn kill_gateway(&self) -> Result<()> {
        let world = self.world;
        let number = world.dice.below(world.gateways.len());
        if world.kill_gateway(&world.gateways[number]) {
            world
                .record
                .count("gateway_killed", format_args!("on host {number}"));
            sleep(self.duration()).await;
            world.start_gateway(&world.gateways[number]).await?;
        }
        Ok(())
    }

    async fn cut_power(&self) -> Result<()> {
        let world = self.world;
        let Ok(_turn) = self.hosts.try_lock() else {
            return Ok(());
        };
        let mut hosts = world.hosts();
        hosts.retain(|host| host.is_running());
        if world.dice.chance(0.5) {
            hosts = vec![world.dice.pick(&hosts)];
        }
        let numbers = Vec::from_iter(hosts.iter().map(|host| host.number));
        world
            .record
            .count("power_cut", format_args!("at nodes {numbers:?}"));
        join_all(hosts.iter().map(|host| host.cut_power())).await;
        sleep(self.duration()).await;
        try_join_all(hosts.iter().map(|host| host.start(world.dice.seed()))).await?;
        Ok(())
    }

    /// Meanwhile commits are visible, and their outcome is open.
    async fn stall_replication(&self) {
        let World {
            dice,
            record,
            catalog,
            ..
        } = self.world;
        let Ok(_turn) = self.replication.try_lock() else {
            return;
        };
        record.count("replication_stalled", format_args!(""));
        catalog.stall_replication();
        sleep(self.duration()).await;
        if dice.chance(0.3) {
            record.count("catalog_restarted", format_args!(""));
            catalog.restart();
            sleep(dice.millis(300)).await;
        }
        if dice.chance(0.6) {
            record.count("catalog_failed_over", format_args!(""));
            catalog.fail_over();
        }
        catalog.resume_replication();
    }

    /// A member that may lose shards, unless the promises are used up.
    fn host_to_harm(&self) -> Option<Arc<Host>> {
        let world = self.world;
        let host = world.dice.pick(&world.member_hosts());
        let mut harmed = world.harmed.borrow_mut();
        let garbled = world.garbled.borrow();
        let has_room = harmed.len() + garbled.len() < world.parity_shards;
        (host.is_running() && (has_room || harmed.contains(&host.domain))).then(|| {
            harmed.insert(host.domain.clone());
            host
        })
    }

    async fn roll_node_back(&self) -> Result<()> {
        let world = self.world;
        let Ok(_turn) = self.hosts.try_lock() else {
            return Ok(());
        };
        let Some(host) = self.host_to_harm() else {
            return Ok(());
        };
        // It may go back by less than a record.
        world.unseen.borrow_mut().insert(host.domain.clone());
        let copy = harms::copy_drives(world, &host);
        sleep(self.duration()).await;
        harms::roll_back(world, &host, &copy).await
    }

    async fn kill_pool(&self) -> Result<()> {
        let world = self.world;
        let Ok(_turn) = self.hosts.try_lock() else {
            return Ok(());
        };
        let host = world.dice.pick(&world.member_hosts());
        harms::kill_pool(world, &host).await;
        sleep(self.duration()).await;
        harms::revive_pool(world, &host).await
    }

    /// The parity stays, since the account of harms goes by it.
    async fn change_layout(&self) -> Result<()> {
        let world = self.world;
        let data_shards = world.dice.pick(&[1, world.data_shards]);
        world.record.count(
            "layout_changed",
            format_args!("to {data_shards} data shards"),
        );
        let command = async {
            world
                .operator()
                .await?
                .set_layout(data_shards, world.parity_shards)
                .await
        };
        self.judge_command(command.await)
    }

    /// A command may be refused, or fail.
    fn judge_command(&self, outcome: chunkserver::Result<()>) -> Result<()> {
        match outcome {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::ConditionFailed | ErrorKind::NotFound
                ) =>
            {
                self.world
                    .record
                    .count("command_refused", format_args!("{error}"));
                Ok(())
            }
            outcome => self.world.tolerate(outcome).map(drop),
        }
    }

    /// Replaces a host, which is destroyed, failed while it runs, or drained. The operator's
    /// commands may fail, and the heal then repeats them.
    async fn take_host_away(&self) -> Result<()> {
        let world = self.world;
        let Ok(_turn) = self.hosts.try_lock() else {
            return Ok(());
        };
        let way = world.dice.pick(&[
            "node_destroyed",
            "node_destroyed",
            "node_failed",
            "node_drained",
        ]);
        let host = match way {
            "node_drained" => Some(world.dice.pick(&world.member_hosts())),
            _ => self.host_to_harm(),
        };
        let Some(host) = host.filter(|_| world.hosts().len() < 10) else {
            return Ok(());
        };
        world.record.count(way, format_args!("{}", host.url));
        if way == "node_destroyed" {
            host.cut_power().await;
        }
        // One that is failed by mistake stays a member, so that the heal adds it again.
        let mut new = None;
        if way != "node_failed" {
            new = Some(world.new_host(host.domain.clone()).await?);
            world.members.borrow_mut().remove(&host.number);
        }
        let commands = async {
            let operator = world.operator().await?;
            if let Some(new) = new {
                operator.add_node(&new.url, Some(&new.domain)).await?;
            }
            match (node_of(&operator, &host).await?, way) {
                (Some(node), "node_drained") => operator.drain_node(node).await,
                (Some(node), _) if world.dice.chance(0.7) => operator.fail_node(node).await,
                _ => Ok(()),
            }
        };
        self.judge_command(commands.await)
    }

    /// Deletes some of a node's shards, or puts wrong bytes in them.
    async fn damage_shards(&self) -> Result<()> {
        let world = self.world;
        let Some(host) = self.host_to_harm() else {
            return Ok(());
        };
        let garbles = world.dice.chance(0.3);
        let name = if garbles {
            "shards_garbled"
        } else {
            "shards_removed"
        };
        world.record.count(name, format_args!("at {}", host.url));
        world.unseen.borrow_mut().insert(host.domain.clone());
        if garbles {
            world.garbled.borrow_mut().insert(host.domain.clone());
        }
        let place = world.dice.below(1 << 20);
        let damage = move |store: Store| async move {
            for key in shard_keys(store.clone()).await?.iter().step_by(2) {
                if garbles {
                    let mut bytes = store.get(key, GetOptions::new()).await?.to_vec();
                    let at = place % bytes.len();
                    bytes[at] ^= 1;
                    store.put(key, bytes, PutOptions::new()).await?;
                } else {
                    store.delete(key, DeleteOptions::new()).await?;
                }
            }
            Ok(())
        };
        // It ends early if a shard is collected meanwhile, or the power goes.
        let _ = host.call(damage).await;
        if world.dice.chance(0.5) {
            world.tolerate(world.any_gateway().await.cluster.start_scrub().await)?;
        }
        Ok(())
    }
}
