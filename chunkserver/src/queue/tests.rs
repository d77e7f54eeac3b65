//! One queue on one modelled drive, whose finishes pad.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{Class, Geometry, Queue, QueueContext, ZoneWriter};
use crate::device::sim::{SimDrive, SimRack, SimSpec, Timing};
use crate::device::{Access, DriveSource};

const SECOND: Duration = Duration::from_secs(1);

/// Finishing a nearly empty zone takes a little over a second.
fn spec() -> SimSpec {
    let spec = SimSpec::new(200, 256 << 20).timing(Timing::Epmr);
    spec.finish_pads(true)
}

fn rack_of(spec: SimSpec) -> (SimRack, SimDrive) {
    let rack = SimRack::new(1);
    let drive = rack.add("a", spec);
    (rack, drive)
}

async fn start(rack: &SimRack) -> Queue {
    let device = rack.open("a", Access::ReadWrite).await.unwrap();
    let geometry = Geometry::new(device.iter_zones().await.unwrap());
    let context = QueueContext::new(SECOND, 0.2, None);
    let (queue, task) = Queue::new("a".into(), device, geometry, context);
    tokio::spawn(task);
    queue.prepare().await.unwrap();
    queue
}

async fn write(queue: &Queue, zone: u32, bytes: u64) -> ZoneWriter {
    let writer = queue.open_zone(zone, Class::Client);
    let data = Bytes::from(vec![1; bytes as usize]);
    writer.write(0, vec![data]).await.unwrap();
    writer.sync(bytes).await.unwrap();
    writer
}

async fn active_zones(queue: &Queue) -> Vec<u32> {
    sleep(10 * SECOND).await;
    queue.report().await.unwrap().active.into_keys().collect()
}

#[tokio::test(start_paused = true)]
async fn an_smr_drive_never_finishes_a_zone_even_after_a_fault_or_a_crash() {
    let (rack, drive) = rack_of(spec().open_zones_max(8));
    let queue = start(&rack).await;
    for zone in 2..30 {
        write(&queue, zone, 4096).await;
    }
    let _open = write(&queue, 30, 4096).await;
    queue.end_writes();
    queue.prepare().await.unwrap();
    let _open = write(&queue, 31, 4096).await;
    rack.power_loss();
    write(&start(&rack).await, 32, 4096).await;
    assert_eq!(drive.counters().finishes, 0);
    assert_eq!(rack.violations(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_zone_is_finished_only_when_no_slot_can_be_had_otherwise() {
    let (rack, drive) = rack_of(spec().active_zones_max(3));
    let queue = start(&rack).await;
    for (zone, blocks) in [(2, 1), (3, 9), (4, 2)] {
        write(&queue, zone, blocks * 4096).await;
    }
    // A zone that is written again keeps its slot, and one that is free gives it up by its reset.
    write(&queue, 4, 4096).await;
    queue.discard(2);
    write(&queue, 5, 4096).await;
    assert_eq!(active_zones(&queue).await, [3, 4, 5]);
    assert_eq!(drive.counters().finishes, 0);

    write(&queue, 6, 4096).await;
    assert_eq!(active_zones(&queue).await, [4, 5, 6]);
    assert_eq!(drive.counters().finishes, 1);
    assert_eq!(rack.violations(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_zone_that_is_closed_a_few_blocks_short_is_filled_and_not_finished() {
    let (rack, drive) = rack_of(SimSpec::new(8, 4 << 20).active_zones_max(1));
    let queue = start(&rack).await;
    for zone in 2..5 {
        write(&queue, zone, (4 << 20) - 16_384).await;
    }
    assert_eq!(active_zones(&queue).await, [0; 0]);
    assert_eq!(drive.counters().finishes, 0);
    assert_eq!(rack.violations(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_drive_that_finishes_the_zones_of_a_crash_one_after_another_is_not_silent() {
    let (rack, drive) = rack_of(spec().active_zones_max(48));
    let queue = start(&rack).await;
    let _open = join_all((2..50).map(|zone| write(&queue, zone, 4096))).await;
    rack.power_loss();

    let queue = start(&rack).await;
    assert_eq!(drive.counters().finishes, 0);
    let watch = async {
        while queue.silence().is_none_or(|silence| silence < 2 * SECOND) {
            sleep(SECOND / 10).await;
        }
    };
    tokio::select! {
        _ = join_all((50..98).map(|zone| write(&queue, zone, 4096))) => {}
        () = watch => panic!("the drive counts as silent"),
    }
    assert_eq!(drive.counters().finishes, 48);
    assert_eq!(rack.violations(), [""; 0]);
}

/// How long a flush takes to come while writes of `bytes` follow each other without a gap.
async fn flush_time_beside_writes_of(bytes: u64) -> Duration {
    let (rack, _) = rack_of(spec().deduplicate(true));
    let queue = start(&rack).await;
    let writer = queue.open_zone(2, Class::Client);
    let data = Bytes::from(vec![1; bytes as usize]);
    let stream = async {
        for offset in (0..).step_by(bytes as usize) {
            writer.announce(offset + 2 * bytes);
            writer.write(offset, vec![data.clone()]).await.unwrap();
            sleep(SECOND / 200).await;
        }
    };
    let started = Instant::now();
    tokio::select! {
        biased;
        flushed = writer.sync(bytes) => flushed.unwrap(),
        () = stream => unreachable!(),
    }
    started.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_flush_waits_for_large_writes_to_share_it_but_not_for_a_trickle_of_small_ones() {
    let trickle = flush_time_beside_writes_of(4096).await;
    assert!(trickle < SECOND / 25, "{trickle:?}");
    let bulk = flush_time_beside_writes_of(256 << 10).await;
    assert!(bulk > SECOND / 2, "{bulk:?}");
}
