//! What the status says of the store's background loops.

use std::time::Duration;

use tokio::time::sleep;

use super::{FormatOptions, Store, StoreOptions};
use crate::device::sim::{SimRack, SimSpec};
use crate::{PutOptions, WorkerState, WorkerStatus};

/// Waits until a worker is in a state, for a minute at most.
async fn worker_in(store: &Store, name: &str, state: WorkerState) -> WorkerStatus {
    for _ in 0..6000 {
        let mut workers = store.status().await.unwrap().workers.into_iter();
        if let Some(found) = workers.find(|worker| worker.name == name && worker.state == state) {
            return found;
        }
        sleep(Duration::from_millis(10)).await;
    }
    panic!("{name} was never {state:?}");
}

#[tokio::test(start_paused = true)]
async fn the_status_shows_which_workers_are_busy_and_which_are_failing() {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(drive.to_string(), SimSpec::new(32, 1 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new())
        .await
        .unwrap();
    let store = Store::open(rack.clone(), StoreOptions::new())
        .await
        .unwrap();
    assert_eq!(store.status().await.unwrap().workers.len(), 14);
    store
        .put("key", vec![7; 100_000], PutOptions::new())
        .await
        .unwrap();
    sleep(Duration::from_secs(10)).await;
    let workers = store.status().await.unwrap().workers;
    let is_idle = |worker: &WorkerStatus| worker.state == WorkerState::Idle && worker.failures == 0;
    assert!(workers.iter().all(is_idle), "{workers:?}");

    let drives = rack.drives();
    drives[0].hang();
    let watch = async {
        worker_in(&store, "scrub", WorkerState::Busy).await;
        drives[0].resume();
    };
    let (report, ()) = tokio::join!(store.scrub(), watch);
    report.unwrap();
    worker_in(&store, "scrub", WorkerState::Idle).await;

    drives[..5].iter().for_each(|drive| drive.vanish());
    store.checkpoint().await.unwrap_err();
    let failing = worker_in(&store, "checkpoint", WorkerState::Failing).await;
    let error = failing.error.unwrap();
    assert!(error.contains("is missing"), "{error}");

    drives[..5].iter().for_each(|drive| drive.reappear());
    let mended = worker_in(&store, "checkpoint", WorkerState::Idle).await;
    assert!(mended.failures > 0 && mended.error.is_none(), "{mended:?}");
}
