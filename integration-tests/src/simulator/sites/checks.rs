//! What must hold once the faults have ended.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use chunkserver::s3::{BucketReplication, Pass};
use chunkserver::testing::line::importer;
use tokio::time::sleep;

use super::clients::{Clients, KEYS, Name, on_version, text};
use super::world::{Setup, World};
use crate::simulator::s3::reply::{Request, element};

/// Versions that have failed are tried again every 5 minutes.
const CATCH_UP_SECONDS_MAX: u64 = 900;
/// A session ends by asking for the destination's identity, and the last may wait 30 s to begin.
const LAST_SESSION_TIME: Duration = Duration::from_secs(35);
const IDLE_TIME: Duration = Duration::from_secs(90);

#[derive(Debug, PartialEq, Eq)]
struct Seen {
    name: Name,
    date: String,
    /// `None` for a delete marker.
    object: Option<Object>,
}

#[derive(Debug, PartialEq, Eq)]
struct Object {
    etag: String,
    content: Content,
}

/// What every kind of server keeps.
#[derive(Debug, PartialEq, Eq)]
struct Content {
    bytes: String,
    tags: String,
    headers: [Option<String>; 3],
}

/// All versions of a site, in the order of its listing.
async fn read_all(world: &World, site: usize) -> Result<Vec<Seen>> {
    let listing = world
        .call(site, Request::new("GET", "/box").parameter("versions", ""))
        .await?;
    let entries = text(&listing).replace("<DeleteMarker>", "<Version>");
    let mut all = Vec::new();
    for entry in entries.split("<Version>").skip(1) {
        let name = (
            element(entry, "Key")?.into(),
            element(entry, "VersionId")?.into(),
        );
        let mut object = None;
        if let Ok(etag) = element(entry, "ETag") {
            let got = world.call(site, on_version("GET", &name)).await?;
            let tags = world
                .call(site, on_version("GET", &name).parameter("tagging", ""))
                .await?;
            let headers = [
                "x-amz-meta-serial",
                "x-amz-object-lock-retain-until-date",
                "x-amz-server-side-encryption",
            ];
            let content = Content {
                bytes: text(&got).into(),
                tags: text(&tags).into(),
                headers: headers.map(|name| got.headers.get(name).cloned()),
            };
            object = Some(Object {
                etag: etag.into(),
                content,
            });
        }
        let date = element(entry, "LastModified")?.into();
        all.push(Seen { name, date, object });
    }
    Ok(all)
}

fn check_none_twice(versions: &[Seen]) -> Result<()> {
    let mut names = BTreeSet::new();
    let mut bodies = BTreeSet::new();
    for seen in versions {
        let has_new_bytes = (seen.object.iter()).all(|object| bodies.insert(&object.content.bytes));
        ensure!(
            names.insert(&seen.name) && has_new_bytes,
            "{seen:?} is there twice"
        );
    }
    Ok(())
}

fn check_same<'a>(
    a: impl Iterator<Item = &'a Seen>,
    b: impl Iterator<Item = &'a Seen>,
) -> Result<()> {
    let [a, b] = [Vec::from_iter(a), Vec::from_iter(b)];
    let differing = (0..a.len().max(b.len())).map(|index| [a.get(index), b.get(index)]);
    match differing.into_iter().find(|[a, b]| a != b) {
        Some([a, b]) => bail!("the first site has {a:?} where the second has {b:?}"),
        None => Ok(()),
    }
}

async fn wait_until_caught_up(world: &World) -> Result<()> {
    let is_done = |of: &BucketReplication| of.backlog == 0 && !of.is_scanning && of.error.is_none();
    let mut reports = Vec::new();
    for _ in 0..CATCH_UP_SECONDS_MAX {
        sleep(Duration::from_secs(1)).await;
        reports = [
            world.front(0)?.replication().await?,
            world.front(1)?.replication().await?,
        ]
        .concat();
        if reports.iter().all(is_done) {
            return Ok(());
        }
    }
    bail!("the replication does not catch up: {reports:?}")
}

pub(super) async fn of_replication(world: &World, clients: &Clients<'_>) -> Result<()> {
    wait_until_caught_up(world).await?;
    sleep(LAST_SESSION_TIME).await;
    let requests = world.requests();
    sleep(IDLE_TIME).await;
    ensure!(
        world.requests() == requests,
        "the sites go on sending though both have caught up"
    );
    let sides = [read_all(world, 0).await?, read_all(world, 1).await?];
    for (site, versions) in sides.iter().enumerate() {
        let deleted = clients.deleted[site].borrow();
        for name in clients.owed[site].borrow().difference(&deleted) {
            ensure!(
                versions.iter().any(|seen| seen.name == *name),
                "site {site} has lost {name:?}"
            );
        }
    }
    let [near, far] = &sides;
    if world.setup == Setup::ToPlain {
        return check_plain_copy(world, near, far);
    }
    sides
        .iter()
        .try_for_each(|versions| check_none_twice(versions))?;
    let is_kept = |seen: &&Seen| {
        !(clients.deleted.iter()).any(|deleted| deleted.borrow().contains(&seen.name))
    };
    check_same(near.iter().filter(is_kept), far.iter().filter(is_kept))
}

/// It has each version at least once, and the newest of each key on top.
fn check_plain_copy(world: &World, near: &[Seen], far: &[Seen]) -> Result<()> {
    fn content(seen: &Seen) -> (&str, Option<&Content>) {
        (
            &seen.name.0,
            seen.object.as_ref().map(|object| &object.content),
        )
    }
    for seen in near {
        ensure!(
            far.iter().any(|copy| content(copy) == content(seen)),
            "there is no copy of {seen:?}"
        );
    }
    if far.len() > near.len() {
        world.record.count("plain_version_twice", format_args!(""));
    }
    for key in KEYS {
        let [a, b] = [near, far].map(|side| side.iter().map(content).find(|(own, _)| *own == key));
        ensure!(a == b, "the newest version is {a:?}, and its copy {b:?}");
    }
    Ok(())
}

pub(super) async fn of_import(world: &World) -> Result<()> {
    let importer = importer(world.line_to(0), world.line_to(1))?.delete(true);
    let findings = Mutex::new(Vec::new());
    let note = |finding| {
        findings
            .lock()
            .expect("a push does not panic")
            .push(finding)
    };
    let imported = importer.pass(Pass::Last, &note).await?;
    let verified = importer.pass(Pass::Verify, &note).await?;
    let faults = imported.not_carried + imported.dropped + verified.differences;
    ensure!(faults == 0, "the last pass finds {findings:?}");
    let [near, far] = [read_all(world, 0).await?, read_all(world, 1).await?];
    check_none_twice(&far)?;
    check_same(near.iter(), far.iter())
}
