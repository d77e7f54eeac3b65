//! Which drives share the segments of a wide pool under load.

use std::collections::BTreeSet;

use chunkserver::alloc::{Allocator, Buffer, Placement, SegmentRequest};
use chunkserver::device::sim::{SimSpec, Timing};
use chunkserver::{PutOptions, Store, ZoneUse};
use futures::{StreamExt, stream};

use crate::rig::{KIB, MIB, Rig, id_of, scenario, wait_until_healthy};

#[test]
fn a_pool_that_was_never_idle_still_rebuilds_a_drive_from_most_others() {
    scenario(async {
        // Four segments cover these drives exactly, so none is left over to bring in variety.
        let spec = SimSpec::new(64, 512 * KIB as u64).timing(Timing::Hamr);
        let rig = Rig::with(32, spec).await;
        let options = rig.options().memory_budget(64 * MIB as u64);
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        let (store, data) = (&store, rig.data(380 * KIB));
        let put = |number: usize| {
            let (key, data) = (number.to_string(), data.clone());
            async move { drop(store.put(&key, data, PutOptions::new()).await.unwrap()) }
        };
        stream::iter(0..400).for_each_concurrent(32, put).await;

        let read_bytes = |drive: usize| rig.drive(drive).counters().read_bytes;
        let before: Vec<_> = (0..32).map(read_bytes).collect();
        let id = id_of(store, 0).await;
        rig.drive(0).vanish();
        store.fail_drive(id).await.unwrap();
        wait_until_healthy(store).await;
        let sources = (1..32).filter(|&drive| read_bytes(drive) > before[drive]);
        let sources = sources.count();
        assert!(sources > 20, "only {sources} drives were read");
    });
}

/// Opens every segment that it may, and otherwise writes to each in turn.
struct Eager(usize);

impl Allocator for Eager {
    fn name(&self) -> &str {
        "eager"
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        self.0 += 1;
        if request.can_open && request.drives_idle {
            Placement::NewSegment
        } else if request.can_overlap {
            Placement::Overlap
        } else {
            Placement::Segment(self.0 % request.segments.len())
        }
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        buffer.hinted || buffer.awaited
    }
}

#[test]
fn segments_overlap_on_one_small_group_of_drives_which_changes_over_time() {
    scenario(async {
        // Three segments leave six drives idle.
        let rig = Rig::with(30, SimSpec::new(256, 128 * KIB as u64)).await;
        let options = rig.options().allocator(Eager(0));
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        let (drives, data) = (store.status().await.unwrap().drives, rig.data(180 * KIB));
        let mut ever_shared = BTreeSet::new();
        for number in 0..600 {
            let put = store
                .put(&number.to_string(), data.clone(), PutOptions::new())
                .await;
            put.unwrap();
            let mut shared = Vec::new();
            for drive in &drives {
                let uses = store.zone_map(drive.id).await.unwrap();
                let open = uses.iter().filter(|zone| **zone == ZoneUse::Open).count();
                shared.extend((open > 1).then_some(drive.id));
            }
            assert!(shared.len() <= 14, "after {number} chunks: {shared:?}");
            ever_shared.extend(shared);
        }
        assert!(ever_shared.len() > 14, "only {ever_shared:?} were shared");
    });
}
