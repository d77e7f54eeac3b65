//! Protection, sweeps and freeing, on simulated drives that hold no data.

use std::sync::Arc;

use zone_alloc::{Fill, ZoneAddress};

use super::{Drive, Drives, Lane, Layout, NotOpened, Pool, RepairRoom, Segment};
use crate::device::Access;
use crate::device::sim::{SimRack, SimSpec};
use crate::format::{DriveNote, DriveRecord, Role, Root};
use crate::queue::QueueContext;
use crate::store::config::PoolConfig;
use crate::store::events::Events;
use crate::store::ids::{CheckpointNumber, SegmentId};
use crate::store::options::StoreOptions;
use crate::store::probe::probe;
use crate::store::task_set::TaskSet;
use crate::{DriveId, Lifetime};

const ZONES: u32 = 200;
const ZONE_BYTES: u64 = 64 << 10;

/// A 3+2 pool of writable drives.
async fn pool(drives: DriveId) -> Pool {
    let settings = StoreOptions::new().seed(1).settings;
    let config = Arc::new(PoolConfig::new(1, 3, 2, drives as usize, settings).unwrap());
    let queues = QueueContext::new(config.settings.commit_interval, 0.2, false);
    let (rack, tasks, mut all) = (SimRack::new(1), TaskSet::new(), Vec::new());
    for id in 0..drives {
        rack.add(id.to_string(), SimSpec::new(ZONES + 2, ZONE_BYTES));
        let found = probe(
            &rack,
            id.to_string(),
            Access::ReadWrite,
            config.settings.io_timeout,
        )
        .await;
        let (queue, label) = found.unwrap().start(&tasks, &queues);
        queue.prepare().await.unwrap();
        let record = DriveRecord {
            id,
            zones: ZONES,
            zone_bytes: ZONE_BYTES,
            ..DriveRecord::default()
        };
        all.push(Drive::new(record, DriveNote::default()).present(queue, label));
    }
    let table = Drives::new(
        config.clone(),
        all,
        &Root {
            next_drive: drives,
            ..Root::default()
        },
    );
    let mut pool = Pool::new(config, Events::default(), Box::new(Fill::default()), table);
    (0..drives).for_each(|id| assert!(pool.mark_writable(id)));
    pool
}

/// Adds a segment of one stripe on five drives from `first` on. The drives do not really hold it.
fn add_segment(pool: &mut Pool, first: DriveId) -> SegmentId {
    let id = SegmentId(pool.segment_count() as u64 + 1);
    let places: Vec<_> = (first..first + 5)
        .map(|drive| pool.claim_zone(drive))
        .collect();
    pool.add_segment(Segment::new(
        Layout::new(id, 0, 3, &places),
        Lifetime::Medium,
        8192,
    ));
    id
}

fn room(drives: &[DriveId]) -> RepairRoom {
    RepairRoom {
        drives: drives.into(),
        may_crowd: false,
    }
}

fn free_zones(pool: &Pool, drive: DriveId) -> u64 {
    pool.drives().get(drive).unwrap().free().count()
}

#[tokio::test]
async fn the_margin_is_never_overstated_while_a_lost_drive_is_swept_a_few_segments_at_a_time() {
    let mut pool = pool(10).await;
    let damaged = add_segment(&mut pool, 0);
    (0..100).for_each(|n| _ = add_segment(&mut pool, n % 2 * 5));
    pool.end_member(damaged, 4, 0);
    assert_eq!(pool.margin(), 1);

    pool.mark_missing(0, false);
    let mut steps = 0;
    while pool.is_sweeping() {
        assert_eq!(pool.margin(), 0);
        pool.sweep(10);
        steps += 1;
    }
    assert_eq!(
        (steps, pool.margin()),
        (6, 0),
        "only the drive's own 51 segments are visited"
    );
    assert_eq!(
        pool.needs().iter().next().map(|worst| worst.segment),
        Some(damaged)
    );
    assert_eq!(pool.needs().bytes(), 52 * 8192);
    pool.assert_invariants();
}

#[tokio::test]
async fn two_lost_drives_that_share_no_segment_cost_one_margin_once_they_are_swept() {
    let mut pool = pool(10).await;
    [0, 5]
        .into_iter()
        .for_each(|first| _ = add_segment(&mut pool, first));
    [0, 5]
        .into_iter()
        .for_each(|drive| pool.mark_missing(drive, false));
    assert_eq!(pool.margin(), 0);
    pool.sweep(100);
    assert_eq!(pool.margin(), 1);
}

#[tokio::test]
async fn a_drive_that_returns_without_its_stripes_is_not_counted_on() {
    let mut pool = pool(5).await;
    (0..30).for_each(|_| _ = add_segment(&mut pool, 0));
    pool.mark_missing(2, false);
    assert!(pool.mark_writable(2));
    let mut short = 0;
    while pool.is_sweeping() {
        assert!(pool.margin() <= 1);
        for (layout, member) in pool.sweep(7) {
            short += u64::from(pool.note_damage(&layout, member, 0));
        }
    }
    assert_eq!((short, pool.margin()), (30, 1));
    pool.assert_invariants();
}

#[tokio::test]
async fn a_retired_zone_is_free_only_after_its_checkpoint_and_its_last_reader() {
    let mut pool = pool(5).await;
    let id = add_segment(&mut pool, 0);
    let reader = pool.segment(id).unwrap().layout().clone();
    pool.end_member(id, 0, 0);
    pool.retire(id, CheckpointNumber(2));
    assert_eq!(pool.take_changed(9), [id]);
    pool.release_retired(CheckpointNumber(2));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES) - 1);
    drop(reader);
    pool.release_retired(CheckpointNumber(1));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES) - 1);
    pool.release_retired(CheckpointNumber(2));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES));
    pool.assert_invariants();
}

#[tokio::test]
async fn a_rebuilt_member_counts_only_once_a_checkpoint_has_it() {
    let mut pool = pool(6).await;
    let id = add_segment(&mut pool, 0);
    pool.set_role(0, Role::Failed);
    let place: ZoneAddress = pool.claim_zone(5).unwrap();
    pool.replace_member(id, 0, place, CheckpointNumber(1));
    pool.sweep(100);
    assert!(pool.needs().is_empty() && pool.margin() == 1);
    pool.release_retired(CheckpointNumber(1));
    assert_eq!(pool.margin(), 2);
    pool.assert_invariants();
}

#[tokio::test]
async fn a_segment_with_nowhere_to_go_comes_up_again_only_when_another_drive_has_room() {
    let mut pool = pool(6).await;
    let id = add_segment(&mut pool, 0);
    pool.end_member(id, 0, 0);
    let urgency = pool.next_needy(&room(&[1, 2])).unwrap();
    pool.park_needy(urgency, [1, 2, 3, 4].into(), false);
    assert_eq!(pool.next_needy(&room(&[2, 3, 4])), None);
    assert_eq!(pool.next_needy(&room(&[2, 5])), Some(urgency));
}

#[tokio::test]
async fn clients_open_only_listed_zones_and_leave_the_reserves_to_the_cleaner() {
    let mut pool = pool(5).await;
    let client = Lane::Client(Lifetime::Medium);
    assert!(matches!(
        pool.open_for(client, None, &pool.space(1)),
        Err(NotOpened::Unlisted)
    ));
    while pool.space(1).has_room_for_clients() {
        add_segment(&mut pool, 0);
    }
    let (lists, _) = pool.propose_lists(0, false);
    pool.adopt_lists(lists);
    pool.begin_epoch(1000);
    assert!(matches!(
        pool.open_for(client, None, &pool.space(1)),
        Err(NotOpened::NoSpace)
    ));

    let cleaner = Lane::Cleaner {
        number: 0,
        lifetime: Lifetime::Medium,
    };
    let opened = std::iter::from_fn(|| pool.open_for(cleaner, None, &pool.space(1)).ok()).count();
    let space = pool.space(1);
    assert_eq!(
        (opened as u64, space.free),
        (space.cleaner_reserve, space.checkpoint_reserve)
    );
    pool.assert_invariants();
}
