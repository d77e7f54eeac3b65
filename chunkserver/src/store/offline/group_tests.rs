//! A group of entries takes effect whole or not at all, in replay and in salvage alike.

use std::time::Duration;

use futures::TryStreamExt;

use super::Salvage;
use crate::device::sim::{SimRack, SimSpec};
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::engine::{Engine, WriteRun};
use crate::{
    FormatOptions, GetOptions, ListOptions, PutOptions, Salvageable, Store, StoreOptions, ZoneUse,
};

const DATA: &[u8] = b"the bytes of the chunk";

/// A pool that crashed just after a group that renames "old" to "new" had reached the drives.
struct Crashed {
    rack: SimRack,
    /// The drives' names, and their zones that hold the checkpoint.
    checkpoint_zones: Vec<(String, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Group {
    Whole,
    /// The new chunk's bytes lie in a stripe that never reached the drives.
    Torn,
}

/// Commits the delete of "old" and then a commit of "new", and sends them to the drives.
fn rename(engine: &mut Engine, group: Group) {
    let _pins = ["old", "new"].map(|key| engine.pin(key));
    let old = engine.index().get("old").unwrap();
    let mut new = Chunk {
        key: "new".into(),
        noted_in: None,
        ..old
    };
    if group == Group::Torn {
        new.extents[0].stripe_block += 8;
    }
    let changes = [Change::Delete("old".into()), Change::Commit(new)];
    let entries = changes.map(Entry::new).into();
    assert!(
        engine
            .commit(&mut WriteRun::for_deletes(), entries, false, 0)
            .is_ok()
    );
    engine.want_all_durable();
}

async fn crash_after(group: Group) -> Crashed {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(format!("bay{drive}"), SimSpec::new(32, 1 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new())
        .await
        .unwrap();
    let store = Store::open(rack.clone(), StoreOptions::new())
        .await
        .unwrap();
    store.put("old", DATA, PutOptions::new()).await.unwrap();
    store.shared().step(|engine| rename(engine, group));
    tokio::time::sleep(Duration::from_secs(1)).await;

    let mut checkpoint_zones = Vec::new();
    for drive in store.status().await.unwrap().drives {
        let name = drive.serial.strip_prefix("SIM-").unwrap();
        let zones = (0..).zip(store.zone_map(drive.id).await.unwrap());
        let zones = zones.filter(|&(_, zone)| zone == ZoneUse::Checkpoint);
        checkpoint_zones.extend(zones.map(|(zone, _)| (name.to_owned(), zone)));
    }
    rack.power_loss();
    store.shared().tasks.end().await;
    Crashed {
        rack,
        checkpoint_zones,
    }
}

const OUTCOMES: [(Group, &str); 2] = [(Group::Whole, "new"), (Group::Torn, "old")];

#[tokio::test(start_paused = true)]
async fn a_group_is_replayed_whole_or_not_at_all() {
    for (group, key) in OUTCOMES {
        let rack = crash_after(group).await.rack;
        let store = Store::open(rack, StoreOptions::new()).await.unwrap();
        let chunks = store.list(ListOptions::new()).await.unwrap().chunks;
        assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| &chunk.key)), [key]);
        assert_eq!(store.get(key, GetOptions::new()).await.unwrap(), DATA);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_is_salvaged_whole_or_not_at_all_without_a_checkpoint() {
    for (group, key) in OUTCOMES {
        let Crashed {
            rack,
            checkpoint_zones,
        } = crash_after(group).await;
        for (drive, zone) in checkpoint_zones {
            rack.drive(&drive).overwrite(zone, 0, &vec![0; 1 << 20]);
        }
        let salvage = Salvage::open(rack).await.unwrap();
        assert!(!salvage.is_exact(), "the checkpoint was read");
        let chunks = salvage.chunks_from("").await.unwrap();
        assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| &chunk.key)), [key]);
        let pieces: Vec<_> = salvage
            .read(key)
            .await
            .unwrap()
            .try_collect()
            .await
            .unwrap();
        assert_eq!(pieces.concat(), DATA);
    }
}
