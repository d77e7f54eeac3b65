//! Looking under any name for missing drives, and for failed ones that have what the others lack.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::device::Access;
use crate::runtime::worker::Worker;
use crate::store::drives::Drive;
use crate::store::drives::old_copy::check_last_writes;
use crate::store::drives::probe::{Found, probe};
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// How often missing drives are looked for.
const SEARCH_PERIOD: Duration = Duration::from_secs(2);
/// A drive that is not sought is left alone for this long. Opening one takes a zone report of
/// seconds, and locks `format --spare` out meanwhile.
const MEMORY: Duration = Duration::from_secs(600);
/// The same for a written drive that shows no root, which may be ours and have been misread.
const DOUBTFUL_MEMORY: Duration = Duration::from_secs(30);

/// What was found under a name.
struct Sighting {
    generation: u64,
    uid: Option<u64>,
    until: Instant,
}

type Sightings = BTreeMap<String, Sighting>;

fn is_sought(engine: &Engine, drive: &Drive) -> bool {
    let is_of_use =
        !drive.is_failed() || (drive.members().count() > 0 && engine.needs_failed_drives());
    drive.read_queue().is_none() && is_of_use
}

pub async fn search_for_missing(shared: Arc<Shared>, worker: Worker) {
    let is_needed = |engine: &Engine| {
        engine.drives().iter().any(|drive| {
            drive.may_return() || drive.last_resort().is_some() || is_sought(engine, drive)
        })
    };
    loop {
        shared.wait_for(is_needed).await;
        let mut sightings = Sightings::new();
        while shared.look(is_needed) {
            sleep(SEARCH_PERIOD).await;
            let _round = worker.begin();
            shared.step(Engine::release_last_resorts);
            Box::pin(search_beyond(&shared, &mut sightings)).await;
        }
    }
}

/// Looks for the missing drives among all that the store does not have open.
pub async fn search(shared: &Arc<Shared>) {
    search_beyond(shared, &mut Sightings::new()).await;
}

async fn search_beyond(shared: &Arc<Shared>, sightings: &mut Sightings) {
    let _turn = shared.drive_changes.lock().await;
    let (sought, open): (Vec<u64>, _) = shared.step(|engine| {
        engine.note_overdue_drives();
        let drives = engine.drives();
        let sought = drives.iter().filter(|drive| is_sought(engine, drive));
        (
            sought.map(|drive| drive.record().uid).collect(),
            drives.queues(),
        )
    });
    if sought.is_empty() {
        return;
    }
    let source = &*shared.source;
    let mut names = shared.source.names();
    names.retain(|name| open.iter().all(|queue| queue.name() != name));
    sightings.retain(|name, sighting| {
        names.contains(name)
            && sighting.generation == source.generation(name)
            && sighting.uid.is_none_or(|uid| !sought.contains(&uid))
            && sighting.until > Instant::now()
    });
    names.retain(|name| !sightings.contains_key(name));
    let probes = names.into_iter().map(|name| async {
        let generation = source.generation(&name);
        let io_timeout = shared.config.settings.io_timeout;
        let found = probe(source, name, Access::ReadWrite, io_timeout).await;
        Some((generation, found.ok()?))
    });
    for (generation, found) in join_all(probes).await.into_iter().flatten() {
        let uid = found.root().map(|root| root.drive_uid);
        let is_known = uid.is_some() || found.geometry.written.is_empty();
        let until = Instant::now() + if is_known { MEMORY } else { DOUBTFUL_MEMORY };
        sightings.insert(
            found.name.clone(),
            Sighting {
                generation,
                uid,
                until,
            },
        );
        if uid.is_some_and(|uid| sought.contains(&uid)) {
            take_back(shared, found).await;
        }
    }
}

fn sought_drive(engine: &Engine, uid: u64) -> Option<&Drive> {
    let mut drives = engine.drives().iter();
    drives.find(|drive| drive.record().uid == uid && is_sought(engine, drive))
}

async fn take_back(shared: &Arc<Shared>, mut found: Found) {
    let Some(uid) = found.root().map(|root| root.drive_uid) else {
        return;
    };
    let last_writes =
        |engine: &Engine| Some(engine.segments().last_writes(sought_drive(engine, uid)?));
    let Some(last_writes) = shared.look(last_writes) else {
        return;
    };
    check_last_writes(&mut found, &last_writes, shared.config.settings.io_timeout).await;
    shared.step(|engine| {
        if let Some(id) = sought_drive(engine, uid).map(Drive::id) {
            let (queue, label) = found.start(&shared.tasks, &shared.queues);
            engine.take_back(id, queue, label);
        }
    });
}
