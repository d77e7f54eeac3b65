//! A drive that seems never to have been sent the last write, on a copy of a sound pool.
//!
//! Such a drive is usually proof that the write was not acknowledged. Here it was, and so many of
//! its other drives are absent for one start that it cannot be decoded. That start may refuse. Once
//! all drives are back, the write must be there.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::{GetOptions, PutOptions, Store, ZoneUse};
use tokio::time::sleep;

use super::doubts::{crash, start_without};
use super::forks::{marks_of, open_fork, read_fork};
use super::world::{World, in_time, name_of};

/// A key that is not among the model's.
const OWN_KEY: &str = "written last";

/// Why the drive lacks the write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    /// It is a copy from before the last open, which the roots show.
    OldCopy,
    /// It is a copy from just before the last root, which they do not.
    RecentCopy,
    /// The stripe has turned into zeros.
    Wiped,
}

/// A member of the segment that took the last write.
struct Holder {
    name: String,
    zone: u32,
    /// Where the write begins in the zone.
    offset: usize,
    holds_checkpoint: bool,
}

/// Plays one case on a copy of the rack, whose store is closed.
pub(super) async fn bear_false_witness(world: &World) -> Result<()> {
    let dice = &world.dice;
    let rack = world.rack.fork(dice.seed());
    let store = open_fork(world, &rack).await?;
    in_time("the rebuild", store.wait_for_rebuild()).await?.ok();
    // The next root is to note that even the slowest drive has had a root of this run.
    sleep(Duration::from_secs(1)).await;
    let put = |data| in_time("put", store.put(OWN_KEY, data, PutOptions::new()));
    put("first").await?.ok();
    let before_root = rack.fork(0);
    in_time("checkpoint", store.checkpoint()).await??;
    let before_write = rack.fork(0);
    let is_written = put("last").await?.is_ok();
    let mut holders = find_holders(&store, &before_write, &rack).await?;
    let parity_shards = store.status().await?.parity_shards;
    crash(&rack, Some(store)).await;

    // A start that cannot read the checkpoint never comes to judge the write.
    holders.sort_by_cached_key(|holder| (holder.holds_checkpoint, dice.seed()));
    let cause = dice.pick(&[Cause::OldCopy, Cause::RecentCopy, Cause::Wiped]);
    // With only m absent, the store takes the word of a drive that it cannot know to be a copy.
    let absent = parity_shards + usize::from(cause != Cause::OldCopy);
    if !is_written || holders.len() <= absent {
        return Ok(());
    }
    let witness = holders.remove(absent);
    let drive = rack.drive(&witness.name);
    match cause {
        Cause::OldCopy => drive.restore_from(&world.rack.drive(&witness.name)),
        Cause::RecentCopy => drive.restore_from(&before_root.drive(&witness.name)),
        Cause::Wiped => {
            let zeros = vec![0; world.config.zone_bytes];
            drive.overwrite(witness.zone, witness.offset as u64, &zeros);
        }
    }
    let away: Vec<_> = holders[..absent].iter().map(|it| &*it.name).collect();
    let story = format!("{} is {cause:?}, and a start lacked {away:?}", witness.name);
    world.log(format_args!("FORK in which {story}"));
    if start_without(world, &rack, &away).await? {
        world.count(&format!("false_witness_refused_open.{cause:?}"));
    }
    check_nothing_is_gone(world, &rack).await.context(story)
}

/// The open zones that have grown since the rack was as in `before`.
async fn find_holders(store: &Store, before: &SimRack, rack: &SimRack) -> Result<Vec<Holder>> {
    let mut holders = Vec::new();
    for drive in store.status().await?.drives {
        let name = name_of(&drive);
        let map = store.zone_map(drive.id).await.unwrap_or_default();
        let length = |rack: &SimRack, zone| rack.drive(name).contents(zone).len();
        let grown = (0..).zip(&map).find(|&(zone, &usage)| {
            usage == ZoneUse::Open && length(rack, zone) > length(before, zone)
        });
        holders.extend(grown.map(|(zone, _)| Holder {
            name: name.into(),
            zone,
            offset: length(before, zone),
            holds_checkpoint: map.contains(&ZoneUse::Checkpoint),
        }));
    }
    Ok(holders)
}

async fn check_nothing_is_gone(world: &World, rack: &SimRack) -> Result<()> {
    let store = open_fork(world, rack).await?;
    let found = in_time("get", store.get(OWN_KEY, GetOptions::new())).await??;
    ensure!(found == "last", "the last write is gone");
    read_fork(world, &store, &marks_of(world)).await
}
