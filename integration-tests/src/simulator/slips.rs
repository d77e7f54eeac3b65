//! An operator who makes slips, on a copy of a sound pool: drives that are only unplugged are given
//! up, and a recovery is run without some. Once all drives are back, nothing may be gone.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use chunkserver::device::DriveSource;
use chunkserver::device::sim::SimRack;
use chunkserver::{
    DriveChange, DriveState, DriveStatus, ErrorKind, FormatOptions, GetOptions, OnLoss, PutOptions,
    Store,
};
use tokio::time::sleep;

use super::forks::open_fork;
use super::heal::RETURN_SECONDS_MAX;
use super::index_limit::tools;
use super::model::Floor;
use super::world::{World, in_time, name_of};
use crate::payload::payload;

/// The store's events that show how it has made up for a slip.
const REMEDIES: [&str; 3] = ["failed_drive_read", "segment_set_aside", "drive_erased"];

struct Operator<'a> {
    world: &'a World,
    rack: SimRack,
    /// The drives that the slip is about.
    victims: Vec<DriveStatus>,
    /// The puts that were acknowledged on the copy.
    puts: Vec<(String, Bytes)>,
}

/// Plays one slip on a copy of the rack, whose store is closed and had these `drives`.
pub(super) async fn make_slip(world: &World, drives: &[DriveStatus]) -> Result<()> {
    let dice = &world.dice;
    let mut others = drives.to_vec();
    let count = world.config.parity_shards + dice.pick(&[0, 1, 1, 1, 2]);
    let victims =
        (0..count.min(drives.len() - 1)).map(|_| others.swap_remove(dice.below(others.len())));
    let mut operator = Operator {
        world,
        victims: victims.collect(),
        rack: world.rack.fork(dice.seed()),
        puts: Vec::new(),
    };
    let names: Vec<_> = operator.victims.iter().map(name_of).collect();
    world.log(format_args!("SLIP about {names:?}"));
    match dice.below(8) {
        0 => operator.recover_with_drives_left_out().await,
        1 => operator.recover_with_drives_unplugged().await,
        2 | 3 => operator.give_up_unplugged_drives(OnLoss::Accept).await,
        _ => operator.give_up_unplugged_drives(OnLoss::Refuse).await,
    }?;
    let violations = operator.rack.violations();
    ensure!(violations.is_empty(), "zone rules broken: {violations:?}");
    Ok(())
}

impl Operator<'_> {
    async fn open(&self) -> Result<Store> {
        let options = self.world.options();
        let opened = in_time("open", Store::open(self.rack.clone(), options)).await?;
        opened.context("the open with all drives")
    }

    fn unplug(&self) {
        for victim in &self.victims {
            self.rack.drive(name_of(victim)).vanish();
        }
    }

    fn plug_in(&self) {
        for victim in &self.victims {
            self.rack.drive(name_of(victim)).reappear();
        }
    }

    fn changes(&self) -> u64 {
        let counters = self.rack.drives().into_iter().map(|drive| drive.counters());
        counters.map(|count| count.writes + count.resets).sum()
    }

    async fn give_up_unplugged_drives(&mut self, on_loss: OnLoss) -> Result<()> {
        let (world, dice) = (self.world, &self.world.dice);
        let mut store = self.open().await?;
        self.unplug();
        for victim in self.victims.clone() {
            sleep(Duration::from_secs(dice.pick(&[0, 0, 1, 60]))).await;
            self.give_up(&store, &victim, on_loss).await?;
            self.put(&store).await?;
        }
        sleep(Duration::from_secs(dice.pick(&[0, 5, 60]))).await;
        self.count_remedies(&store).await?;
        if dice.chance(0.3) && !world.config.tears_sectors {
            world.log(format_args!("the copy loses power"));
            self.rack.power_off();
            drop(store);
            sleep(Duration::from_secs(1)).await;
            self.rack.power_on();
            self.plug_in();
            store = open_fork(world, &self.rack).await?;
        } else {
            self.plug_in();
        }
        self.check_nothing_is_gone(&store).await
    }

    /// Fails or replaces a drive. The store may refuse that for any cause.
    async fn give_up(&self, store: &Store, victim: &DriveStatus, on_loss: OnLoss) -> Result<()> {
        let world = self.world;
        let change = if world.dice.chance(0.6) {
            DriveChange::Fail(victim.id)
        } else {
            DriveChange::Replace(victim.id, self.new_spare(victim).await?)
        };
        let outcome = in_time("a slip", store.change_drive(change.clone(), on_loss)).await?;
        world.log(format_args!("{change:?}, {on_loss:?}: {outcome:?}"));
        match outcome {
            Ok(_) => world.count("slip_drive_given_up"),
            Err(error) if error.needs_accept_loss() => {
                ensure!(on_loss == OnLoss::Refuse, "the loss was accepted: {error}");
                world.count("slip_refused");
            }
            Err(_) => {}
        }
        Ok(())
    }

    async fn new_spare(&self, victim: &DriveStatus) -> Result<String> {
        let (config, dice) = (&self.world.config, &self.world.dice);
        let name = format!("spare-for-{}", name_of(victim));
        self.rack.add(&name, config.spec(dice));
        let options = FormatOptions::new().seed(dice.seed());
        let format = Store::format_spare(self.rack.only([&name]), options);
        in_time("format_spare", format).await??;
        Ok(name)
    }

    /// Tries a put, which needs its bytes back later if it is acknowledged.
    async fn put(&mut self, store: &Store) -> Result<()> {
        let dice = &self.world.dice;
        let key = format!("slip{}", dice.seed());
        let data = payload(dice.seed(), dice.below(self.world.length_max.get()));
        let put = store.put(&key, data.clone(), PutOptions::new());
        if in_time("put", put).await?.is_ok() {
            self.puts.push((key, data));
        }
        Ok(())
    }

    async fn recover_with_drives_left_out(&self) -> Result<()> {
        let mut names = self.rack.names();
        names.retain(|name| self.victims.iter().all(|victim| name_of(victim) != name));
        let changes = self.changes();
        let outcome = in_time(
            "accept_loss",
            tools(self.world).accept_loss(self.rack.only(names)),
        )
        .await?;
        let refusal = outcome
            .err()
            .context("a recovery left attached drives out")?;
        let is_named = |victim| {
            refusal
                .to_string()
                .contains(&format!("{:?}", name_of(victim)))
        };
        ensure!(self.victims.iter().all(is_named), "{refusal}");
        ensure!(self.changes() == changes, "a refused recovery has written");
        self.world.count("slip_recovery_refused");
        self.check_nothing_is_gone(&self.open().await?).await
    }

    /// If the recovery has kept the index, the drives that it wrote off give everything back.
    async fn recover_with_drives_unplugged(&self) -> Result<()> {
        self.unplug();
        let foreseen = in_time(
            "assess_loss",
            tools(self.world).assess_loss(self.rack.clone()),
        )
        .await?;
        let report = in_time(
            "accept_loss",
            tools(self.world).accept_loss(self.rack.clone()),
        )
        .await?;
        self.world.log(format_args!("RECOVERED: {report:?}"));
        self.plug_in();
        if let Ok(report) = report {
            let foreseen = foreseen.context("the dry run")?;
            ensure!(
                format!("{foreseen:?}") == format!("{report:?}"),
                "the dry run gave {foreseen:?}, and the recovery {report:?}"
            );
            if report.index_rebuilt {
                return Ok(());
            }
            self.world.count("slip_recovered");
        }
        self.check_nothing_is_gone(&self.open().await?).await
    }

    async fn count_remedies(&self, store: &Store) -> Result<()> {
        let events = store.status().await?.events;
        for name in REMEDIES.iter().filter(|name| events.contains_key(**name)) {
            self.world.count(&format!("slip_{name}"));
        }
        Ok(())
    }

    /// Gives the store time to notice the drives, and reads all before and after its rebuild.
    async fn check_nothing_is_gone(&self, store: &Store) -> Result<()> {
        for _ in 0..RETURN_SECONDS_MAX / 5 {
            sleep(Duration::from_secs(5)).await;
            let mut drives = store.status().await?.drives.into_iter();
            if drives.all(|drive| drive.state != DriveState::Missing) {
                break;
            }
        }
        self.read_all(store).await?;
        // Too few drives may be left in use for the rebuild to end.
        let _ = in_time("the rebuild", store.wait_for_rebuild()).await?;
        self.read_all(store).await.context("after the rebuild")?;
        let status = store.status().await?;
        ensure!(status.lost_chunks == 0, "chunks count as lost: {status:?}");
        self.count_remedies(store).await?;
        self.world.count("slip_survived");
        Ok(())
    }

    async fn read_all(&self, store: &Store) -> Result<()> {
        let get = async |key: &str| match in_time("get", store.get(key, GetOptions::new())).await? {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some).with_context(|| format!("get of {key}")),
        };
        for key in 0..self.world.key_count() {
            let name = self.world.key_name(key);
            let found = get(&name).await?;
            let history = self.world.history(key);
            let states = history.candidates(history.marks(), Floor::Durable);
            let is_right = (states.into_iter()).any(|state| history.content(state) == found);
            ensure!(is_right, "{name} is wrong");
        }
        for (key, data) in &self.puts {
            ensure!(get(key).await?.as_ref() == Some(data), "{key} is wrong");
        }
        Ok(())
    }
}
