//! Erasing the drives that have left the pool, so that they carry no data out of the building.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::device::{Access, DeviceError, DeviceFuture};
use crate::runtime::worker::Worker;
use crate::store::drives::Departure;
use crate::store::drives::probe::{Found, probe};
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// A drive stays locked for a moment after the store has let go of it, so it is sought this often,
const SEARCHES_MAX: usize = 5;
/// with this pause in between.
const PAUSE: Duration = Duration::from_millis(200);

pub async fn erase_departed(shared: Arc<Shared>, worker: Worker) {
    loop {
        let next = |engine: &mut Engine| {
            // Whether the rebuild has lost chunks is known once no segment is suspect.
            let is_judged = engine.segments().holes().suspects().is_empty();
            let departure = engine
                .drives()
                .departures
                .drive_to_erase()
                .filter(|_| is_judged)?;
            Some((departure.clone(), engine.needs_failed_drives()))
        };
        let (departure, lacks_shards) = shared.until(next).await;
        // An erasure is not tried again, so its failure goes to the advice and not to the worker.
        let _round = worker.begin();
        let outcome = if lacks_shards || !departure.is_superseded {
            Err("it may hold the only copy of data that the pool lacks".into())
        } else {
            Box::pin(erase(&shared, &departure)).await
        };
        let name = &departure.description;
        match &outcome {
            Ok(()) => {
                tracing::info!("{name} has been erased");
                shared.events.count("drive_erased");
            }
            Err(cause) => tracing::warn!(?cause, "{name} has left the pool, and was not erased"),
        }
        shared.step(|engine| engine.note_erasure(departure.id, outcome));
    }
}

/// Resets every written zone of a drive. An error says why the drive still holds data.
async fn erase(shared: &Shared, departure: &Departure) -> Result<(), String> {
    let found = find(shared, departure).await.ok_or("it is not attached")?;
    let Found {
        device, geometry, ..
    } = found;
    let in_time = async |request: DeviceFuture<'_, ()>| {
        let answer = timeout(shared.config.settings.io_timeout, request).await;
        let answer = answer.map_err(|_| "it does not answer")?;
        answer.map_err(|error| format!("a request failed: {error}"))
    };
    // The roots go last, so a drive that is only partly erased still says whose data it holds.
    for zone in (&geometry.written - &geometry.bad).iter().rev() {
        in_time(device.reset(zone)).await?;
    }
    in_time(device.flush()).await?;
    if !geometry.bad.is_empty() {
        Err("some of its zones are read-only or offline".into())
    } else if !device.reset_erases() {
        Err("its medium keeps the bytes of zones that are reset".into())
    } else {
        Ok(())
    }
}

/// Opens the drive at its last path, or else under any name that the store does not have open.
async fn find(shared: &Shared, departure: &Departure) -> Option<Found> {
    let _turn = shared.drive_changes.lock().await;
    let source = &*shared.source;
    let io_timeout = shared.config.settings.io_timeout;
    let open = shared.look(|engine| engine.drives().queues());
    let is_closed = |name: &String| open.iter().all(|queue| queue.name() != name);
    let is_departed = |found: &Found| {
        found.root().is_some_and(|root| {
            root.drive_uid == departure.uid && root.pool() == Some(shared.config.pool)
        })
    };
    let look = |name| probe(source, name, Access::ReadWrite, io_timeout);
    for _ in (0..SEARCHES_MAX).filter(|_| is_closed(&departure.path)) {
        match look(departure.path.clone()).await {
            Ok(found) if is_departed(&found) => return Some(found),
            Err((_, DeviceError::InUse(_))) => sleep(PAUSE).await,
            _ => break,
        }
    }
    let mut names = source.names();
    names.retain(|name| is_closed(name) && *name != departure.path);
    let outcomes = join_all(names.into_iter().map(look)).await;
    outcomes.into_iter().flatten().find(is_departed)
}
