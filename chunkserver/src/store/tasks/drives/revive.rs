//! Making a drive writable again after an error, or when it has just been opened.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::DriveId;
use crate::queue::{Condition, Queue};
use crate::runtime::worker::Worker;
use crate::store::drives::Drive;
use crate::store::engine::{ERRORS_MAX, Engine};
use crate::store::shared::Shared;

/// A drive that keeps failing and cannot be spared sits out this long after each error. Every
/// segment that it joins ends at its first write, which wastes more space than the cleaner can win.
const REST: Duration = Duration::from_secs(5);

pub async fn revive_broken(shared: Arc<Shared>, worker: Worker) {
    let mut reviving = BTreeSet::new();
    let mut revivals = FuturesUnordered::new();
    loop {
        let next = |engine: &mut Engine| {
            let mut broken = engine
                .drives()
                .iter()
                .filter(|drive| !drive.is_writable() && !reviving.contains(&drive.id()));
            broken.find_map(|drive| Some((drive.id(), drive.queue()?.clone())))
        };
        tokio::select! {
            biased;
            Some(id) = revivals.next() => drop(reviving.remove(&id)),
            (id, queue) = shared.until(next) => {
                reviving.insert(id);
                revivals.push(revive(&shared, &worker, id, queue));
            }
        }
    }
}

async fn revive(shared: &Arc<Shared>, worker: &Worker, id: DriveId, queue: Queue) -> DriveId {
    let keeps_failing = |drive: &Drive| {
        drive.is_present()
            && drive.recent_errors() > ERRORS_MAX
            && drive.errors_within(2 * REST) > 1
    };
    if shared.look(|engine| engine.drives().get(id).is_some_and(keeps_failing)) {
        sleep(REST).await;
    }
    let _round = worker.begin();
    let mut failures = 0;
    while queue.condition() != Condition::Detached
        && let Err(fault) = queue.prepare().await
    {
        worker.fail(format_args!("drive {id} takes no writes: {fault}"));
        failures += 1;
        if failures >= 3 {
            shared.step(|engine| {
                engine.mark_missing(id);
                engine.end_return(id);
            });
        }
        sleep(Duration::from_millis(5 << failures.min(7))).await;
    }
    worker.clear_failure();
    shared.step(|engine| {
        engine.progress();
        engine.mark_writable(id);
        engine.give_up_hopeless_drive();
        engine.end_return(id);
    });
    id
}
