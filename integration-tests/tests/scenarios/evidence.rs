//! An open drops a write only with evidence that it was never acknowledged.

use chunkserver::device::sim::{Fault, SimDrive};
use chunkserver::{Batch, Chunks, Compose, Condition, ErrorKind, PutOptions, ZoneUse, offline};
use futures::future::join_all;
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, assert_says, name, scenario, small_drive};

const BLOCK: u64 = 4096;

fn flip(drive: &SimDrive, zone: u32, offset: u64) {
    let byte = drive.contents(zone)[offset as usize];
    drive.overwrite(zone, offset, &[!byte]);
}

/// The offsets of the blocks of a zone that start with `magic`.
fn blocks_with(drive: &SimDrive, zone: u32, magic: &[u8]) -> Vec<u64> {
    let contents = drive.contents(zone);
    let blocks = (0..).zip(contents.chunks(BLOCK as usize));
    let found = blocks.filter(|(_, block)| block.starts_with(magic));
    found.map(|(index, _)| index * BLOCK).collect()
}

/// A pool of eight that has crashed `pause_s` seconds after some puts. Returns each drive's zone
/// of the last segment too.
async fn crashed_after_puts(forgets_pointers: bool, pause_s: u32) -> (Rig, Vec<u32>) {
    let rig = Rig::with(8, small_drive().forgets_pointers(forgets_pointers)).await;
    let store = rig.open().await;
    let keys: Vec<_> = (0..40).map(|number| format!("chunk{number}")).collect();
    join_all(keys.iter().map(|key| rig.put(&store, key, 5000))).await;
    let mut zones = Vec::new();
    for drive in 0..8 {
        zones.push(rig.zones(&store, drive, |zone| zone == ZoneUse::Open).await[0].0);
    }
    sleep(pause_s * SECOND).await;
    rig.crash(store).await;
    (rig, zones)
}

/// Starts once without some drives, whatever comes of that. With them, nothing must be gone.
async fn start_without_and_verify(rig: &Rig, away: &[usize]) -> chunkserver::Result<()> {
    away.iter().for_each(|&drive| rig.drive(drive).vanish());
    let outcome = rig.try_open().await.map(drop);
    sleep(SECOND).await;
    away.iter().for_each(|&drive| rig.drive(drive).reappear());
    rig.verify(&rig.open().await).await;
    outcome
}

#[test]
fn damage_to_the_last_stripes_beside_absent_drives_drops_no_acknowledged_write() {
    for forgets_pointers in [false, true] {
        scenario(async {
            let (pool, zones) = crashed_after_puts(forgets_pointers, 0).await;
            for stripe in blocks_with(&pool.drive(0), zones[0], b"CHNKSTRP") {
                // The header's magic, the rest of the header, and the shard.
                for offset in [stripe, stripe + 100, stripe + BLOCK] {
                    for (damaged, away) in [(0..1, &[6, 7][..]), (0..2, &[7])] {
                        let rig = pool.fork(1);
                        damaged.for_each(|drive| flip(&rig.drive(drive), zones[drive], offset));
                        let refusal = start_without_and_verify(&rig, away).await.unwrap_err();
                        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
                        assert_says(refusal, &["nothing was changed", "bay07"]);
                    }
                }
            }
        });
    }
}

/// Leaves nothing of the stripes of a zone in `offsets`, as if they had never been written.
fn wipe(drive: &SimDrive, zone: u32, offsets: std::ops::Range<u64>) {
    let zeros = vec![0; (offsets.end - offsets.start) as usize];
    drive.overwrite(zone, offsets.start, &zeros);
}

#[test]
fn a_wiped_stripe_is_damage_if_a_write_pointer_or_a_later_stripe_lies_beyond_it() {
    for forgets_pointers in [false, true] {
        scenario(async {
            let (rig, zones) = crashed_after_puts(forgets_pointers, 0).await;
            let stripes = blocks_with(&rig.drive(0), zones[0], b"CHNKSTRP");
            let [.., before_last, last] = stripes[..] else {
                panic!("too few stripes: {stripes:?}")
            };
            let end = if forgets_pointers { last } else { 1 << 20 };
            wipe(&rig.drive(0), zones[0], before_last..end);
            let refusal = start_without_and_verify(&rig, &[6, 7]).await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        });
    }
}

#[test]
fn a_stripe_that_never_reached_one_drive_does_not_refuse_an_open_without_two_others() {
    for (forgets_pointers, is_zeros) in [(false, false), (true, false), (true, true)] {
        scenario(async {
            let rig = Rig::with(8, small_drive().forgets_pointers(forgets_pointers)).await;
            let store = rig.open().await;
            rig.put(&store, "acknowledged", 5000).await;
            let before = rig.fork(1);
            rig.drive(0).hang();
            let data = match is_zeros {
                true => vec![0; 300_000].into(),
                false => rig.data(5000),
            };
            let put = store.put("cut off", data, PutOptions::new());
            assert!(tokio::time::timeout(SECOND / 2, put).await.is_err());
            rig.crash(store).await;
            rig.drive(0).resume();
            rig.drive(0).restore_from(&before.drive(0));
            start_without_and_verify(&rig, &[6, 7]).await.unwrap();
        });
    }
}

#[test]
fn a_zone_that_still_holds_an_older_segment_shows_that_a_stripe_never_reached_it() {
    scenario(async {
        let pool = Rig::new().await;
        // Each run leaves zones that are partly written, and the later runs use those again.
        for run in 0..30 {
            let store = pool.open().await;
            pool.put(&store, "acknowledged", 30_000).await;
            store.close().await.unwrap();

            let rig = pool.fork(run);
            let store = rig.open().await;
            let before = rig.fork(run);
            rig.drive(0).hang();
            let put = store.put("cut off", rig.data(5000), PutOptions::new());
            assert!(tokio::time::timeout(SECOND / 2, put).await.is_err());
            rig.crash(store).await;
            rig.drive(0).resume();
            rig.drive(0).restore_from(&before.drive(0));
            start_without_and_verify(&rig, &[6, 7]).await.unwrap();
        }
    });
}

#[test]
fn a_broken_stripe_that_holds_no_chunk_hinders_neither_a_replacement_nor_the_rebuild() {
    for replaces in [false, true] {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            let mut upload = store
                .put_stream("cut off", PutOptions::new())
                .await
                .unwrap();
            upload.write(rig.data(300_000)).await.unwrap();
            upload.flush_hint().await.unwrap();
            sleep(SECOND / 10).await;
            rig.put(&store, "acknowledged", 5000).await;
            let zone = rig.zones(&store, 0, |zone| zone == ZoneUse::Open).await[0].0;
            rig.rack.power_off();
            drop(upload);
            rig.crash(store).await;
            let stripe = blocks_with(&rig.drive(0), zone, b"CHNKSTRP")[1];
            flip(&rig.drive(0), zone, stripe + BLOCK);
            rig.drive(6).vanish();
            rig.drive(7).vanish();
            let report = offline::accept_loss(rig.rack.clone()).await.unwrap();
            assert_eq!(report.lost_chunks, [""; 0]);

            let store = rig.open().await;
            for drive in [6, 7] {
                match replaces {
                    true => rig.replace(&store, drive).await,
                    false => drop(store.add_drive(&rig.spare().await).await.unwrap()),
                }
            }
            sleep(3600 * SECOND).await;
            store.wait_for_rebuild().await.unwrap();
            rig.verify_fork_without([name(1), name(2)]).await;
        });
    }
}

#[test]
fn drives_that_a_last_stripe_never_reached_keep_the_stripes_before_it() {
    for first in 0..5 {
        scenario(async {
            let rig = Rig::new().await;
            let store = rig.open().await;
            rig.put(&store, "acknowledged", 5000).await;
            let before = rig.fork(0);
            let unreached = first..first + 3;
            unreached.clone().for_each(|drive| rig.drive(drive).hang());
            // The empty one takes effect if the shard with the log has arrived. The other fills the stripe.
            for (key, length) in [("cut off", 0), ("cut off too", 22_000)] {
                let put = store.put(key, rig.data(length), PutOptions::new().buffered(true));
                put.await.unwrap();
            }
            sleep(2 * SECOND).await;
            rig.crash(store).await;
            for drive in unreached {
                rig.drive(drive).resume();
                rig.drive(drive).restore_from(&before.drive(drive));
            }
            rig.drive(7).vanish();

            let store = rig.open().await;
            let events = store.status().await.unwrap().events;
            assert!(!events.contains_key("damage_found"), "{events:?}");
            rig.replace(&store, 7).await;
            store.wait_for_rebuild().await.unwrap();
            store.delete_prefix("cut off").await.unwrap();
            rig.verify_fork_without([name(1), name(2)]).await;
        });
    }
}

/// Puts a chunk into a pool of 24, and cuts the power. Returns the drives and zones of the chunk's
/// segment, first those that the checkpoint can do without.
async fn crash_after_one_put(rig: &Rig) -> Vec<(usize, u32)> {
    let store = rig.open().await;
    rig.put(&store, "acknowledged", 10_000).await;
    let (mut holders, mut needed) = (Vec::new(), Vec::new());
    for drive in 0..24 {
        let open = rig.zones(&store, drive, |zone| zone == ZoneUse::Open).await;
        holders.extend(open.iter().map(|&(zone, _)| (drive, zone)));
        let is_checkpoint = |zone| zone == ZoneUse::Checkpoint;
        needed.push(!rig.zones(&store, drive, is_checkpoint).await.is_empty());
    }
    holders.sort_by_key(|&(drive, _)| needed[drive]);
    rig.crash(store).await;
    holders
}

#[test]
fn with_more_than_m_members_absent_only_a_write_pointer_is_evidence() {
    scenario(async {
        let rig = Rig::with(24, small_drive().forgets_pointers(true)).await;
        let holders = crash_after_one_put(&rig).await;
        let (drive, zone) = holders[7];
        wipe(&rig.drive(drive), zone, 0..1 << 20);
        let away: Vec<_> = holders[..3].iter().map(|&(drive, _)| drive).collect();
        let refusal = start_without_and_verify(&rig, &away).await.unwrap_err();
        assert_says(refusal, &["which of the last writes were acknowledged"]);
    });
}

#[test]
fn an_old_copy_that_lacks_a_stripe_is_no_evidence() {
    scenario(async {
        let rig = Rig::with(24, small_drive()).await;
        let copy = rig.fork(1);
        let holders = crash_after_one_put(&rig).await;
        let [copied, first, second] = [0, 1, 2].map(|index| holders[index].0);
        rig.drive(copied).restore_from(&copy.drive(copied));
        let outcome = start_without_and_verify(&rig, &[first, second]).await;
        let words = "which of the last writes were acknowledged";
        assert_says(outcome.unwrap_err(), &[words]);
    });
}

#[test]
fn a_pool_that_has_gone_idle_records_its_writes_once_and_then_writes_nothing() {
    scenario(async {
        let rig = Rig::new().await;
        let store = rig.open().await;
        for round in 0..2 {
            let key = format!("chunk{round}");
            rig.put(&store, &key, 5000).await;
            let after_put = rig.changes();
            sleep(3 * SECOND).await;
            let recorded = rig.changes();
            assert!(recorded > after_put);
            sleep(3 * 3600 * SECOND).await;
            assert_eq!(rig.changes(), recorded);
        }
    });
}

#[test]
fn writes_before_a_pause_are_kept_whatever_happens_to_their_stripes() {
    scenario(async {
        let (rig, zones) = crashed_after_puts(true, 3).await;
        let (damaged, away) = (rig.fork(1), [6, 7]);
        wipe(&damaged.drive(0), zones[0], 0..1 << 20);
        start_without_and_verify(&damaged, &away).await.unwrap();

        // Beyond repair, the chunks are still listed, and reading them is an error.
        (0..3).for_each(|drive| wipe(&rig.drive(drive), zones[drive], 0..1 << 20));
        let store = rig.open().await;
        assert_eq!(store.status().await.unwrap().chunks, 40);
    });
}

#[test]
fn a_pool_that_torn_sectors_keep_shut_opens_whole_after_a_recovery() {
    scenario(async {
        let spec = small_drive().tears_sectors(true);
        let pool = Rig::coded_on(spec, 3, 2, 1).await;
        let store = pool.open().await;
        // Each put has the same bytes, so a power loss may keep it or not.
        let data = pool.data(5000);
        let put = || pool.try_put(&store, "chunk", data.clone());
        put().await.unwrap();
        let write = async {
            loop {
                put().await.unwrap();
                store.checkpoint().await.unwrap();
            }
        };
        let cut_power = async {
            for seed in 0..5000 {
                sleep(SECOND / 1000 * u32::from(seed % 4 == 0)).await;
                let rig = pool.fork(seed);
                rig.rack.power_loss();
                let is_torn = rig.rack.events().get("TornSector") > Some(&1);
                if is_torn && let Err(refusal) = rig.try_open().await {
                    return (rig, refusal);
                }
            }
            panic!("no power loss has kept the pool shut");
        };
        let (rig, refusal) = tokio::select! {
            biased;
            found = cut_power => found,
            never = write => never,
        };
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        let report = offline::accept_loss(rig.rack.clone()).await.unwrap();
        assert!(report.lost_chunks.is_empty() && !report.index_rebuilt);
        assert_eq!(report.lost_entries, 0);
        rig.verify(&rig.open().await).await;
    });
}

#[test]
fn a_damaged_first_header_beside_absent_drives_hides_no_narrow_segment() {
    scenario(async {
        let rig = Rig::coded(5, 3, 2).await;
        let store = rig.open().await;
        rig.put(&store, "deleted", 5000).await;
        store.close().await.unwrap();
        [3, 4].iter().for_each(|&drive| rig.drive(drive).vanish());
        let store = rig.open().await;
        rig.delete(&store, "deleted").await;
        let (zone, _) = rig.zones(&store, 0, |zone| zone == ZoneUse::Open).await[0];
        rig.crash(store).await;

        [3, 4].iter().for_each(|&drive| rig.drive(drive).reappear());
        flip(&rig.drive(0), zone, 100);
        let refusal = start_without_and_verify(&rig, &[1, 2]).await;
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Unavailable);
    });
}

/// The simulator found this with a buffered write.
#[test]
fn a_write_that_failed_never_comes_back_beside_one_that_required_its_absence() {
    scenario(async {
        let pool = Rig::new().await;
        let (mut came_back, mut committed) = (0, 0);
        for requests in 1..150 {
            let rig = pool.fork(requests);
            let store = rig.open().await;
            // The stripe falls, though every drive has it.
            (0..2).for_each(|drive| rig.drive(drive).inject(Fault::LandedWriteError, 1));
            let put = store.put("failed", rig.data(100), PutOptions::new()).await;
            assert_eq!(put.unwrap_err().kind(), ErrorKind::Unavailable);
            let batch = Batch::new()
                .delete("failed", Condition::IfAbsent)
                .compose("instead", Compose::new().zeros(1));
            // A slow checkpoint leaves the batch time to reach the drives first.
            (0..2).for_each(|drive| rig.drive(drive).slow_down(5.0));
            rig.rack.power_off_after(requests);
            tokio::select! {
                biased;
                () = rig.rack.powered_off() => {}
                _ = store.batch(batch) => {}
            }
            let store = rig.restart(store).await;
            let has_failed = store.stat("failed").await.is_ok();
            let has_instead = store.stat("instead").await.is_ok();
            assert!(!(has_failed && has_instead), "after {requests} requests");
            came_back += usize::from(has_failed);
            committed += usize::from(has_instead);
        }
        assert!(came_back > 0 && committed > 0, "{came_back}, {committed}");
    });
}

/// The zone and the offset of a drive's last root, in a pool that has been opened once.
fn newest_root(drive: &SimDrive) -> (u32, u64) {
    let roots = |zone| blocks_with(drive, zone, b"CHNKROOT");
    let zone = u32::from(roots(1).len() > roots(0).len());
    (zone, *roots(zone).last().unwrap())
}

#[test]
fn a_rotten_root_on_the_one_drive_that_two_quorums_share_refuses_the_open() {
    let damages: [fn(&SimDrive, u32, u64); 3] = [
        |drive, zone, offset| flip(drive, zone, offset),
        |drive, zone, offset| flip(drive, zone, offset + 100),
        |drive, zone, offset| drive.overwrite(zone, offset, &[0xff; 100]),
    ];
    for forgets_pointers in [false, true] {
        scenario(async {
            let pool = Rig::with(15, small_drive().forgets_pointers(forgets_pointers)).await;
            (8..15).for_each(|drive| pool.drive(drive).vanish());
            let store = pool.open().await;
            pool.put(&store, "acknowledged", 5000).await;
            pool.crash(store).await;
            (8..15).for_each(|drive| pool.drive(drive).reappear());
            for damage in damages {
                let rig = pool.fork(1);
                let (zone, offset) = newest_root(&rig.drive(7));
                damage(&rig.drive(7), zone, offset);
                let away: Vec<_> = (0..7).collect();
                let refusal = start_without_and_verify(&rig, &away).await.unwrap_err();
                assert_says(
                    refusal,
                    &["SIM-bay07), which is here without its newest root"],
                );
            }
        });
    }
}

#[test]
fn a_root_that_a_power_loss_tore_on_every_drive_does_not_refuse_the_open() {
    scenario(async {
        let (rig, _) = crashed_after_puts(false, 3).await;
        for drive in (0..8).map(|drive| rig.drive(drive)) {
            let (zone, offset) = newest_root(&drive);
            flip(&drive, zone, offset + 100);
        }
        start_without_and_verify(&rig, &[6, 7]).await.unwrap();
    });
}

#[test]
fn rot_in_an_old_root_does_not_cost_its_drive_a_vote_at_a_later_open() {
    scenario(async {
        let rig = Rig::coded(4, 2, 1).await;
        let store = rig.open().await;
        rig.put(&store, "chunk", 5000).await;
        store.close().await.unwrap();
        flip(&rig.drive(3), newest_root(&rig.drive(3)).0, 100);
        rig.open().await.close().await.unwrap();
        rig.drive(0).vanish();
        rig.verify(&rig.open().await).await;
    });
}
