//! Protection, sweeps and freeing, on simulated drives that hold no data.

use std::iter::empty;
use std::sync::Arc;

use zone_alloc::{Fill, ZoneAddress};

use super::{Capacity, NotOpened, Placer, Space};
use crate::device::Access;
use crate::device::sim::{SimRack, SimSpec};
use crate::format::{DriveNote, DriveRecord, DriveRole, Root};
use crate::queue::QueueContext;
use crate::store::config::PoolConfig;
use crate::store::drives::probe::probe;
use crate::store::drives::{Drive, Drives};
use crate::store::events::Events;
use crate::store::ids::{CheckpointNumber, SegmentId};
use crate::store::options::StoreOptions;
use crate::store::segments::{Lane, Layout, RepairRoom, Segment, Segments};
use crate::store::task_set::TaskSet;
use crate::{DriveId, Lifetime};

const ZONES: u32 = 200;
const ZONE_BYTES: u64 = 64 << 10;

struct Pool {
    drives: Drives,
    segments: Segments,
    placer: Placer,
}

impl Pool {
    fn space(&self) -> Space {
        Capacity::new(&self.drives, &self.segments).space(1)
    }

    fn open_for(&mut self, lane: Lane) -> Result<SegmentId, NotOpened> {
        let space = self.space();
        self.placer
            .open_for(&mut self.drives, &mut self.segments, lane, None, &space)
    }
}

/// A 3+2 pool of writable drives.
async fn pool(drives: DriveId) -> Pool {
    let settings = StoreOptions::new().seed(1).settings;
    let root = Root {
        data_shards: 3,
        parity_shards: 2,
        ..Root::default()
    };
    let config = Arc::new(PoolConfig::new(&root, settings).unwrap());
    let queues = QueueContext::new(config.settings.commit_interval, 0.2, None);
    let rack = SimRack::new(1);
    let tasks = TaskSet::new();
    let mut all = Vec::new();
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
    let mut table = Drives::new(
        config.clone(),
        Events::default(),
        all,
        &Root {
            next_drive: drives,
            ..Root::default()
        },
    );
    (0..drives).for_each(|id| assert!(table.mark_writable(id, empty())));
    Pool {
        drives: table,
        segments: Segments::default(),
        placer: Placer::new(
            Box::new(Fill::default()),
            config.settings.seed,
            Events::default(),
        ),
    }
}

/// Adds a segment of one stripe on five drives from `first` on. The drives do not really hold it.
fn add_segment(pool: &mut Pool, first: DriveId) -> SegmentId {
    let id = SegmentId(pool.segments.count() as u64 + 1);
    let places: Vec<_> = (first..first + 5)
        .map(|drive| pool.drives.claim_zone(drive))
        .collect();
    pool.segments.add(
        &mut pool.drives,
        Segment::new(Layout::new(id, 0, 3, &places), Lifetime::Medium, 8192),
    );
    id
}

fn room(drives: &[DriveId]) -> RepairRoom {
    RepairRoom {
        drives: drives.into(),
        may_crowd: false,
    }
}

fn free_zones(pool: &Pool, drive: DriveId) -> u64 {
    pool.drives.get(drive).unwrap().free().count()
}

#[tokio::test]
async fn the_margin_is_never_overstated_while_a_lost_drive_is_swept_a_few_segments_at_a_time() {
    let mut pool = pool(10).await;
    let damaged = add_segment(&mut pool, 0);
    (0..100).for_each(|n| _ = add_segment(&mut pool, n % 2 * 5));
    pool.segments.end_member(&pool.drives, damaged, 4, 0);
    assert_eq!(pool.segments.margin(&pool.drives,), 1);

    pool.drives.mark_missing(0, false);
    let mut steps = 0;
    while pool.segments.is_sweeping(&pool.drives) {
        assert_eq!(pool.segments.margin(&pool.drives,), 0);
        pool.segments.sweep(&mut pool.drives, 10);
        steps += 1;
    }
    assert_eq!(
        (steps, pool.segments.margin(&pool.drives,)),
        (6, 0),
        "only the drive's own 51 segments are visited"
    );
    assert_eq!(
        pool.segments
            .needs()
            .iter()
            .next()
            .map(|worst| worst.segment),
        Some(damaged)
    );
    assert_eq!(pool.segments.needs().bytes(), 52 * 8192);
    pool.segments.assert_invariants(&pool.drives);
}

#[tokio::test]
async fn two_lost_drives_that_share_no_segment_cost_one_margin_once_they_are_swept() {
    let mut pool = pool(10).await;
    [0, 5]
        .into_iter()
        .for_each(|first| _ = add_segment(&mut pool, first));
    [0, 5]
        .into_iter()
        .for_each(|drive| pool.drives.mark_missing(drive, false));
    assert_eq!(pool.segments.margin(&pool.drives,), 0);
    pool.segments.sweep(&mut pool.drives, 100);
    assert_eq!(pool.segments.margin(&pool.drives,), 1);
}

#[tokio::test]
async fn a_drive_that_returns_without_its_stripes_is_not_counted_on() {
    let mut pool = pool(5).await;
    (0..30).for_each(|_| _ = add_segment(&mut pool, 0));
    pool.drives.mark_missing(2, false);
    assert!(pool.drives.mark_writable(2, empty()));
    let mut short = 0;
    while pool.segments.is_sweeping(&pool.drives) {
        assert!(pool.segments.margin(&pool.drives,) <= 1);
        for (layout, member) in pool.segments.sweep(&mut pool.drives, 7) {
            short += u64::from(
                pool.segments
                    .note_damage(&mut pool.drives, &layout, member, 0),
            );
        }
    }
    assert_eq!((short, pool.segments.margin(&pool.drives,)), (30, 1));
    pool.segments.assert_invariants(&pool.drives);
}

#[tokio::test]
async fn a_retired_zone_is_free_only_after_its_checkpoint_and_its_last_reader() {
    let mut pool = pool(5).await;
    let id = add_segment(&mut pool, 0);
    let reader = pool.segments.get(id).unwrap().layout().clone();
    pool.segments.end_member(&pool.drives, id, 0, 0);
    pool.segments
        .retire(&mut pool.drives, id, CheckpointNumber(2));
    assert_eq!(pool.segments.take_changed(9), [id]);
    pool.segments
        .release_retired(&mut pool.drives, CheckpointNumber(2));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES) - 1);
    drop(reader);
    pool.segments
        .release_retired(&mut pool.drives, CheckpointNumber(1));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES) - 1);
    pool.segments
        .release_retired(&mut pool.drives, CheckpointNumber(2));
    assert_eq!(free_zones(&pool, 1), u64::from(ZONES));
    pool.segments.assert_invariants(&pool.drives);
}

#[tokio::test]
async fn a_rebuilt_member_counts_only_once_a_checkpoint_has_it() {
    let mut pool = pool(6).await;
    let id = add_segment(&mut pool, 0);
    pool.drives.set_role(0, DriveRole::Failed);
    let place: ZoneAddress = pool.drives.claim_zone(5).unwrap();
    pool.segments
        .replace_member(&mut pool.drives, id, 0, place, CheckpointNumber(1));
    pool.segments.sweep(&mut pool.drives, 100);
    assert!(pool.segments.needs().is_empty() && pool.segments.margin(&pool.drives,) == 1);
    pool.segments
        .release_retired(&mut pool.drives, CheckpointNumber(1));
    assert_eq!(pool.segments.margin(&pool.drives,), 2);
    pool.segments.assert_invariants(&pool.drives);
}

#[tokio::test]
async fn a_segment_with_nowhere_to_go_comes_up_again_only_when_another_drive_has_room() {
    let mut pool = pool(6).await;
    let id = add_segment(&mut pool, 0);
    pool.segments.end_member(&pool.drives, id, 0, 0);
    let urgency = pool.segments.needs_mut().take_next(&room(&[1, 2])).unwrap();
    pool.segments
        .needs_mut()
        .park(urgency, [1, 2, 3, 4].into(), false);
    assert_eq!(pool.segments.needs_mut().take_next(&room(&[2, 3, 4])), None);
    assert_eq!(
        pool.segments.needs_mut().take_next(&room(&[2, 5])),
        Some(urgency)
    );
}

#[tokio::test]
async fn clients_open_only_listed_zones_and_leave_the_reserves_to_the_cleaner() {
    let mut pool = pool(5).await;
    let client = Lane::Client(Lifetime::Medium);
    assert!(matches!(pool.open_for(client), Err(NotOpened::Unlisted)));
    while pool.space().has_room_for_clients() {
        add_segment(&mut pool, 0);
    }
    let (lists, _) = pool
        .placer
        .lists
        .propose(&mut pool.drives, &pool.segments, 0, false);
    pool.placer.lists.adopt(&mut pool.drives, lists);
    pool.segments.begin_epoch(1000);
    assert!(matches!(pool.open_for(client), Err(NotOpened::NoSpace)));

    let cleaner = Lane::Cleaner {
        number: 0,
        lifetime: Lifetime::Medium,
    };
    let opened = std::iter::from_fn(|| pool.open_for(cleaner).ok()).count();
    let space = pool.space();
    assert_eq!(
        (opened as u64, space.free),
        (space.cleaner_reserve, space.checkpoint_reserve)
    );
    pool.segments.assert_invariants(&pool.drives);
}
