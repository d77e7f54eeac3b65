//! A panic within an embedded store fails every call with its cause, and harms no data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use chunkserver::alloc::{Allocator, Buffer, Placement, SegmentRequest};
use chunkserver::device::sim::SimRack;
use chunkserver::device::{Access, DeviceFuture, DeviceInfo, DriveSource, Zone, ZonedDevice};
use chunkserver::offline::{Salvage, accept_loss, check};
use chunkserver::{
    DeleteOptions, ErrorKind, Fill, GetOptions, ListOptions, PutOptions, Result, Store,
};
use futures::TryStreamExt;
use tokio::time::sleep;

use crate::rig::{MIB, Rig, SECOND, scenario};

const CAUSE: &str = "a bug in the embedder's code";

/// Panics once it has been armed. Clones share that.
#[derive(Clone, Default)]
struct Bug(Arc<AtomicBool>);

impl Bug {
    fn arm(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn strike(&self) {
        assert!(!self.0.load(Ordering::Relaxed), "{CAUSE}");
    }
}

struct Buggy<T>(T, Bug);

impl Allocator for Buggy<Fill> {
    fn name(&self) -> &str {
        "buggy"
    }

    fn choose_segment(&mut self, request: &SegmentRequest<'_>) -> Placement {
        self.1.strike();
        self.0.choose_segment(request)
    }

    fn write_now(&mut self, buffer: &Buffer) -> bool {
        self.0.write_now(buffer)
    }
}

impl DriveSource for Buggy<SimRack> {
    fn names(&self) -> Vec<String> {
        self.0.names()
    }

    fn open<'a>(&'a self, name: &'a str, access: Access) -> DeviceFuture<'a, Arc<dyn ZonedDevice>> {
        Box::pin(async move {
            let drive = Buggy(self.0.open(name, access).await?, self.1.clone());
            Ok(Arc::new(drive) as Arc<dyn ZonedDevice>)
        })
    }
}

/// The bug is in reading stripes, which only the store's own tasks do.
impl ZonedDevice for Buggy<Arc<dyn ZonedDevice>> {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn report_zones(&self) -> DeviceFuture<'_, Vec<Zone>> {
        self.0.report_zones()
    }

    fn read(&self, zone: u32, offset: u64, length: usize) -> DeviceFuture<'_, Bytes> {
        // The first two zones hold the roots.
        if zone >= 2 {
            self.1.strike();
        }
        self.0.read(zone, offset, length)
    }

    fn write(&self, zone: u32, offset: u64, parts: Vec<Bytes>) -> DeviceFuture<'_, ()> {
        self.0.write(zone, offset, parts)
    }

    fn flush(&self) -> DeviceFuture<'_, ()> {
        self.0.flush()
    }

    fn reset(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.0.reset(zone)
    }

    fn finish(&self, zone: u32) -> DeviceFuture<'_, ()> {
        self.0.finish(zone)
    }
}

#[track_caller]
fn assert_names_cause<T>(outcome: Result<T>) {
    let error = outcome.map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(error.to_string().contains(CAUSE), "{error}");
}

/// Ends with `close`, after which the pool must open with all that was acknowledged.
async fn assert_every_call_names_cause(rig: &Rig, store: &Store) {
    assert_names_cause(store.put("key", "bytes", PutOptions::new()).await);
    assert_names_cause(store.append("key", 0, "bytes", PutOptions::new()).await);
    assert_names_cause(store.get("kept", GetOptions::new()).await);
    assert_names_cause(store.stat("kept").await);
    assert_names_cause(store.list(ListOptions::new()).await);
    assert_names_cause(store.delete("kept", DeleteOptions::new()).await);
    assert_names_cause(store.flush(None).await);
    assert_names_cause(store.info().await);
    assert_names_cause(store.status().await);
    assert_names_cause(store.zone_map(0).await);
    assert_names_cause(store.start_scrub().await);
    assert_names_cause(store.scrub().await);
    assert_names_cause(store.add_drive("spare").await);
    assert_names_cause(store.replace_drive(0, "spare").await);
    assert_names_cause(store.drain_drive(0).await);
    assert_names_cause(store.fail_drive(0).await);
    assert_names_cause(store.wait_for_rebuild().await);
    assert_names_cause(store.checkpoint().await);
    assert_names_cause(store.close().await);
    sleep(SECOND).await;
    rig.verify(&rig.open().await).await;
}

#[test]
fn a_panic_in_the_allocator_fails_every_call() {
    scenario(async {
        let (rig, bug) = (Rig::new().await, Bug::default());
        let options = rig.options().allocator(Buggy(Fill::default(), bug.clone()));
        let store = Store::open(rig.rack.clone(), options).await.unwrap();
        rig.put(&store, "kept", MIB).await;
        let upload = store.put_stream("begun", PutOptions::new()).await.unwrap();
        let download = store.get_stream("kept", GetOptions::new()).await.unwrap();
        bug.arm();
        assert_names_cause(store.put("key", rig.data(MIB), PutOptions::new()).await);
        assert_names_cause(upload.finish().await);
        assert_names_cause(download.try_collect::<Vec<_>>().await);
        assert_every_call_names_cause(&rig, &store).await;
    });
}

#[test]
fn a_panic_in_a_background_task_ends_the_calls_that_wait_for_it() {
    scenario(async {
        let (rig, bug) = (Rig::new().await, Bug::default());
        let drives = Buggy(rig.rack.clone(), bug.clone());
        let store = Store::open(drives, rig.options()).await.unwrap();
        rig.put(&store, "kept", MIB).await;
        bug.arm();
        let (got, scrubbed) = tokio::join!(store.get("kept", GetOptions::new()), store.scrub());
        assert_names_cause(got);
        assert_names_cause(scrubbed);
        assert_every_call_names_cause(&rig, &store).await;
    });
}

#[test]
fn a_panic_during_recovery_fails_the_open_and_the_offline_tools() {
    scenario(async {
        let (rig, bug) = (Rig::new().await, Bug::default());
        let store = rig.open().await;
        rig.put(&store, "kept", MIB).await;
        rig.crash(store).await;
        bug.arm();
        let drives = || Buggy(rig.rack.clone(), bug.clone());
        assert_names_cause(Store::open(drives(), rig.options()).await);
        assert_names_cause(check(drives()).await);
        assert_names_cause(Salvage::open(drives()).await);
        assert_names_cause(accept_loss(drives()).await);
        rig.verify(&rig.open().await).await;
    });
}
