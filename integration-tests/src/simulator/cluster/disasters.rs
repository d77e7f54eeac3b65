//! Catalogs that are lost, set back or copied, and what the operator does then.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use chunkserver::cluster::RestoreOptions;
use chunkserver::testing::{Backup, MemoryCatalog};
use chunkserver::{Chunks, Cluster, ErrorKind, ListOptions, OnLoss, PutOptions, Salvageable};
use futures::TryStreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::chunks::ChunkClients;
use super::world::World;

/// A restore keeps all that was acknowledged this long before the last acknowledged write.
const LAG_MAX: Duration = Duration::from_secs(5);
/// By then every gateway has judged a server that has started.
const JUDGED: Duration = Duration::from_secs(3);

/// Lets the clients work, and then takes the catalog away in the middle of their calls. Returns
/// false if the operator has accepted a loss, after which the clients' model no longer holds.
pub async fn strike(world: &World, clients: &ChunkClients<'_>) -> Result<bool> {
    let World {
        dice,
        record,
        catalog,
        ..
    } = world;
    world.is_calm.set(false);
    let duration = dice.millis(dice.pick(&[1500, 4000, 10_000]));
    let backup = async {
        sleep(duration.saturating_sub(dice.millis(dice.pick(&[300, 1500, 10_000])))).await;
        (catalog.back_up(), catalog.log_numbers().0, Instant::now())
    };
    let block_log = async {
        sleep(dice.millis(2000).min(duration)).await;
        if dice.chance(0.5) {
            record.count("log_blocked", format_args!(""));
            world.switchboard.refuse_records(true);
        }
    };
    let work = timeout(duration, clients.run(usize::MAX));
    let (worked, (backup, last_record, backup_time), ()) = futures::join!(work, backup, block_log);
    worked.unwrap_or(Ok(()))?;
    world.switchboard.refuse_records(false);
    let last_write = clients.last_acknowledgement().unwrap_or(world.started);
    let mut sure_before = last_write.checked_sub(LAG_MAX).unwrap_or(world.started);

    if dice.chance(0.5) {
        record.count("catalog_lost", format_args!(""));
        catalog.drop_database();
        destroy_hosts(world).await?;
        restore(world).await?;
    } else if set_back(world, backup, last_record).await? {
        sure_before = backup_time;
    } else if dice.chance(0.7) {
        catalog.drop_database();
        restore(world).await?;
    } else if accept(world).await? {
        sure_before = backup_time;
    } else {
        return Ok(false);
    }
    let lost_puts = clients.rewind(sure_before).await?;
    find_unclaimed(world, lost_puts).await.map(|()| true)
}

/// Destroys as many domains as the parity covers, or fewer. New hosts await the heal.
async fn destroy_hosts(world: &World) -> Result<()> {
    let hosts = world.member_hosts();
    let count = world.parity_shards - world.garbled.borrow().len();
    let count = world.dice.pick(&[0, count, count]);
    let domains = BTreeSet::from_iter((0..count).map(|_| world.dice.pick(&hosts).domain.clone()));
    for host in hosts.iter().filter(|host| domains.contains(&host.domain)) {
        world
            .record
            .count("node_lost_with_catalog", format_args!("{}", host.url));
        host.cut_power().await;
        world.members.borrow_mut().remove(&host.number);
        world.harmed.borrow_mut().insert(host.domain.clone());
        world.new_host(host.domain.clone()).await?;
    }
    Ok(())
}

/// Fills the empty database, as an operator who names one node or all.
pub async fn restore(world: &World) -> Result<()> {
    let mut hosts = world.hosts();
    if world.dice.chance(0.5) {
        hosts = world.member_hosts();
        hosts.truncate(1);
    }
    let urls = hosts.iter().map(|host| &host.url);
    let restored = match Cluster::restore(world.operator_options(), RestoreOptions::new(urls)).await
    {
        // The one node may be new.
        Err(_) if hosts.len() == 1 => {
            let urls = world.hosts().into_iter().map(|host| host.url.clone());
            Cluster::restore(world.operator_options(), RestoreOptions::new(urls)).await
        }
        outcome => outcome,
    };
    let restored = restored.context("the restore")?;
    world.record.count(
        "catalog_restored",
        format_args!("with {} chunks", restored.chunks),
    );
    (world.catalog.audit()).map_err(|cause| anyhow!("in the restored catalog, {cause}"))
}

/// Starts the catalog on a backup, as a standby that lags would too. Says whether it is served.
async fn set_back(world: &World, backup: Backup, last_record: u64) -> Result<bool> {
    let is_behind = last_record < world.catalog.log_numbers().1;
    let is_dump = world.dice.chance(0.3);
    world.record.count(
        "catalog_set_back",
        format_args!("behind: {is_behind}, dump: {is_dump}"),
    );
    world.catalog.restore(backup, is_dump);
    let judged = Instant::now() + JUDGED;
    let mut is_served = false;
    while Instant::now() < judged {
        is_served = serves(&world.any_gateway().await.cluster).await?;
        ensure!(
            !(is_served && is_behind),
            "a catalog that is behind the log serves"
        );
        ensure!(!(is_served && is_dump), "a catalog from a dump serves");
        sleep(world.dice.millis(500)).await;
    }
    let status = world.operator().await?.status().await?;
    ensure!(
        status.is_catalog_in_doubt != is_served,
        "calls are served: {is_served}; {status:?}"
    );
    let name = if is_served {
        "lagging_catalog_served"
    } else {
        "old_catalog_refused"
    };
    world.record.count(name, format_args!(""));
    Ok(is_served)
}

async fn serves(cluster: &Cluster) -> Result<bool> {
    match cluster.list(ListOptions::new()).await {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(false),
        Err(error) => Err(error).context("a listing"),
    }
}

/// Accepts the catalog that is refused. Returns false if that took `OnLoss::Accept`.
async fn accept(world: &World) -> Result<bool> {
    let operator = world.operator().await?;
    match operator.accept_catalog().await {
        Ok(()) => {
            world.record.count("catalog_accepted", format_args!(""));
            Ok(true)
        }
        Err(error) if error.needs_accept_loss() => {
            world
                .record
                .count("catalog_accepted_with_loss", format_args!(""));
            operator
                .take_over(OnLoss::Accept)
                .await
                .context("accepting a loss")?;
            operator
                .delete_prefix("")
                .await
                .context("emptying the accepted catalog")?;
            Ok(false)
        }
        Err(error) => Err(error).context("accepting the catalog"),
    }
}

/// Every put that the catalog has lost must be among the unclaimed blobs, whole.
async fn find_unclaimed(world: &World, mut lost_puts: Vec<Bytes>) -> Result<()> {
    // A wrong delete needs its grace.
    let deadline = Instant::now() + 4 * world.garbage_grace + JUDGED;
    if !lost_puts.is_empty() {
        world
            .record
            .count("puts_lost", format_args!("{}", lost_puts.len()));
    }
    while !lost_puts.is_empty() {
        ensure!(
            Instant::now() < deadline,
            "{} lost puts are not unclaimed",
            lost_puts.len()
        );
        sleep(world.garbage_grace).await;
        let operator = world.operator().await?;
        let unclaimed = operator
            .unclaimed()
            .await
            .context("listing unclaimed blobs")?;
        for chunk in unclaimed.contents().chunks() {
            if let Ok(bytes) = unclaimed
                .contents()
                .read(&chunk)
                .map_ok(Vec::from)
                .try_concat()
                .await
            {
                lost_puts.retain(|lost| *lost != bytes);
            }
        }
    }
    Ok(())
}

/// Runs a gateway on a copy of the catalog at another address, for so long. It must serve nothing.
pub async fn run_copy(world: &World, duration: Duration) -> Result<()> {
    world.record.count("copy_run", format_args!(""));
    let copy = world.new_catalog();
    copy.restore(world.catalog.back_up(), world.dice.chance(0.3));
    let Some(gateway) = world.tolerate(Cluster::connect(world.options_at(&copy)).await)? else {
        return Ok(());
    };
    sleep(duration).await;
    let put = gateway
        .put("to the copy", "bytes".into(), PutOptions::new())
        .await;
    ensure!(
        put.is_err() && !serves(&gateway).await?,
        "a copy of the catalog serves"
    );
    Ok(())
}

/// A drill on a calm cluster: it reads everything from a restored copy, and cannot take the cluster over.
pub async fn drill(world: &World, clients: &ChunkClients<'_>) -> Result<()> {
    world.record.count("drill", format_args!(""));
    await_log(world).await?;
    let copy = world.new_catalog();
    let restore = RestoreOptions::new(world.member_hosts().iter().map(|host| &host.url));
    if world.dice.chance(0.3) {
        refused(
            Cluster::restore(world.options_at(&copy), restore.clone())
                .await
                .map(drop),
        )?;
    }
    restore_drill(world, &copy, restore).await?;
    let reader = Cluster::connect(world.options_at(&copy).read_only(true)).await?;
    clients.check_through(&reader).await.context("in a drill")?;
    let refusal = reader
        .delete_prefix("")
        .await
        .and(reader.put("a", Bytes::new(), PutOptions::new()).await);
    ensure!(
        refusal.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied),
        "a drill writes"
    );
    if world.dice.chance(0.3) {
        let operator = Cluster::connect(world.options_at(&copy).upkeep(false)).await?;
        refused(operator.take_over(OnLoss::Accept).await)?;
    }
    Ok(())
}

/// The gateways may delete old records while a drill is reading them.
async fn restore_drill(world: &World, copy: &MemoryCatalog, restore: RestoreOptions) -> Result<()> {
    let attempt =
        async || Cluster::restore(world.options_at(copy), restore.clone().drill(true)).await;
    if attempt().await.is_err() {
        world.record.count("drill_repeated", format_args!(""));
        attempt().await.context("the restore of a drill")?;
    }
    Ok(())
}

fn refused(takeover: chunkserver::Result<()>) -> Result<()> {
    match takeover {
        Err(error) if error.to_string().contains("another catalog is serving") => Ok(()),
        outcome => bail!("a takeover of a cluster that serves gives {outcome:?}"),
    }
}

/// Waits until all changes so far are on the nodes.
pub async fn await_log(world: &World) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !world.catalog.is_logged() {
        ensure!(Instant::now() < deadline, "the log does not catch up");
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
