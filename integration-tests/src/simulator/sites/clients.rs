//! What users and the operator do at the two sites.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::testing::s3::S3Reply;
use tokio::time::sleep;

use super::world::{START, Setup, World};
use crate::simulator::s3::reply::{Request, element, elements};

pub(super) const KEYS: [&str; 3] = ["a", "b", "c"];

/// A version by its key and its id.
pub(super) type Name = (String, String);

pub(super) struct Clients<'a> {
    world: &'a World,
    /// Makes each object, id and date of a lock like no other.
    serial: Cell<u64>,
    /// For each site, the versions that it must have unless they are in its `deleted`.
    pub owed: [RefCell<BTreeSet<Name>>; 2],
    /// Those that a client has deleted there, or may have.
    pub deleted: [RefCell<BTreeSet<Name>>; 2],
}

pub(super) fn text(reply: &S3Reply) -> &str {
    str::from_utf8(reply.body.as_deref().unwrap_or_default()).unwrap_or_default()
}

pub(super) fn on_version(method: &'static str, (key, id): &Name) -> Request {
    Request::new(method, format!("/box/{key}")).parameter("versionId", id)
}

impl World {
    /// `None` if the site is down, or goes down meanwhile.
    pub(super) async fn send(&self, site: usize, request: Request) -> Result<Option<S3Reply>> {
        let Some((front, stopped)) = self.sites[site].running() else {
            return Ok(None);
        };
        let rack = self.sites[site].rack();
        let line = format!(
            "{site} {} {} {:?}",
            request.0.method, request.0.path, request.0.query
        );
        let reply = tokio::select! {
            biased;
            () = stopped.cancelled() => return Ok(None),
            reply = Box::pin(front.send(request.0)) => reply,
        };
        self.record.note(format_args!(
            "{line}: {} {:?}",
            reply.status,
            reply.headers.get("x-amz-version-id")
        ));
        match reply.status {
            _ if !rack.is_powered() => Ok(None),
            400 | 409 | 500.. if !text(&reply).contains("SlowDown") => {
                bail!("{line}: {}", text(&reply))
            }
            _ => Ok(Some(reply)),
        }
    }

    /// For a request that must succeed.
    pub(super) async fn call(&self, site: usize, request: Request) -> Result<S3Reply> {
        let reply = self
            .send(site, request)
            .await?
            .context("the site is down")?;
        ensure!(reply.status < 300, "{}", text(&reply));
        Ok(reply)
    }
}

impl<'a> Clients<'a> {
    pub fn new(world: &'a World) -> Self {
        Self {
            world,
            serial: Cell::default(),
            owed: Default::default(),
            deleted: Default::default(),
        }
    }

    fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    fn sources(&self) -> std::ops::Range<usize> {
        0..1 + usize::from(self.world.setup == Setup::BothWays)
    }

    /// The first site has some versions before it has versioning, and more before it has rules.
    pub async fn set_up(&self) -> Result<()> {
        let world = self.world;
        let bucket = |subject, xml| Request::new("PUT", "/box").parameter(subject, "").body(xml);
        for site in 0..if world.setup == Setup::Import { 1 } else { 2 } {
            world.call(site, Request::new("PUT", "/box")).await?;
            if site == 0 {
                self.put(site, world.dice.pick(&KEYS)).await?;
            }
            let versioning =
                "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
            world.call(site, bucket("versioning", versioning)).await?;
            let lock = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled></ObjectLockConfiguration>";
            world.call(site, bucket("object-lock", lock)).await?;
            world.front(site)?.add_remote("far").await?;
        }
        self.run(0, world.dice.below(8)).await?;
        match world.setup {
            Setup::Import => Ok(()),
            _ => self.enable_rules().await,
        }
    }

    fn rules(status: &str) -> Request {
        Request::new("PUT", "/box").parameter("replication", "").body(format!(
            "<ReplicationConfiguration><Role>far</Role><Rule><Status>{status}</Status><Destination>\
             <Bucket>arn:aws:s3:::box</Bucket></Destination></Rule></ReplicationConfiguration>"
        ))
    }

    pub async fn enable_rules(&self) -> Result<()> {
        for site in self.sources() {
            self.world.call(site, Self::rules("Enabled")).await?;
        }
        Ok(())
    }

    /// Pauses or removes the rules now and then. Never returns, but with an error.
    pub async fn change_rules(&self) -> Result<()> {
        let world = self.world;
        loop {
            sleep(world.dice.millis(40_000)).await;
            let site = world.dice.below(self.sources().end);
            let (name, request) = match world.dice.chance(0.5) {
                true => ("rules_paused", Self::rules("Disabled")),
                false => (
                    "rules_removed",
                    Request::new("DELETE", "/box").parameter("replication", ""),
                ),
            };
            world.record.count(name, format_args!("{site}"));
            world.send(site, request).await?;
            sleep(world.dice.millis(4000)).await;
            world.send(site, Self::rules("Enabled")).await?;
        }
    }

    pub async fn run(&self, site: usize, steps: usize) -> Result<()> {
        let dice = &self.world.dice;
        for _ in 0..steps {
            sleep(dice.pick(&[Duration::ZERO, dice.millis(6000)])).await;
            let key = dice.pick(&KEYS);
            match dice.below(10) {
                0..3 => self.put(site, key).await?,
                3 => self.put_parts(site, key).await?,
                4 => {
                    self.add(site, key, Request::new("DELETE", format!("/box/{key}")))
                        .await?
                }
                5 => self.import(site, key).await?,
                _ => self.change_version(site, key).await?,
            }
        }
        Ok(())
    }

    async fn add(&self, site: usize, key: &str, request: Request) -> Result<()> {
        if let Some(reply) = self
            .world
            .send(site, request)
            .await?
            .filter(|reply| reply.status < 300)
        {
            let id = reply
                .headers
                .get("x-amz-version-id")
                .map_or("null", String::as_str);
            self.owed[site].borrow_mut().insert((key.into(), id.into()));
        }
        Ok(())
    }

    fn object(&self, key: &str) -> Request {
        let serial = self.serial();
        let put = Request::new("PUT", format!("/box/{key}")).body(format!("object {serial}"));
        put.header("x-amz-meta-serial", serial)
            .header("x-amz-tagging", format!("serial={serial}"))
    }

    async fn put(&self, site: usize, key: &str) -> Result<()> {
        self.add(site, key, self.object(key)).await
    }

    /// A version with a foreign id, from any time before now.
    async fn import(&self, site: usize, key: &str) -> Result<()> {
        let serial = self.serial();
        let date = START.as_micros() as u64 + self.world.dice.below(100_000) as u64 * 1000;
        let is_marker = self.world.dice.chance(0.3);
        let request = if is_marker {
            Request::new("PUT", format!("/box/{key}"))
        } else {
            self.object(key)
        };
        let etag = if is_marker {
            String::new()
        } else {
            format!("foreign{serial}")
        };
        let import = serde_json::json!({
            "id": format!("from-another-server-{serial}"),
            "place": format!("{:016x}{serial:08x}", !date),
            "date": date,
            "etag": etag,
            "is_marker": is_marker,
        });
        // The date must not be in this site's future, or it would be replicated with another.
        let now = self.world.sites[site]
            .running()
            .map(|(front, _)| front.clocks().host);
        if now.is_some_and(|now| now > std::time::UNIX_EPOCH + Duration::from_micros(date)) {
            self.world
                .record
                .count("foreign_version", format_args!("{import}"));
            self.add(site, key, request.header("x-amz-import-if-absent", import))
                .await?;
        }
        Ok(())
    }

    async fn put_parts(&self, site: usize, key: &str) -> Result<()> {
        let request = |method| Request::new(method, format!("/box/{key}"));
        let Some(begun) = self
            .world
            .send(site, request("POST").parameter("uploads", ""))
            .await?
        else {
            return Ok(());
        };
        let id = element(text(&begun), "UploadId")?;
        let mut parts = String::new();
        for number in [1, 3, 4] {
            let part = request("PUT")
                .parameter("uploadId", id)
                .parameter("partNumber", number);
            let Some(reply) = self
                .world
                .send(site, part.body(format!("part {}", self.serial())))
                .await?
            else {
                return Ok(());
            };
            parts += &format!(
                "<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>",
                reply.headers["etag"]
            );
        }
        let xml = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        self.add(
            site,
            key,
            request("POST").parameter("uploadId", id).body(xml),
        )
        .await
    }

    /// Deletes any version, or changes the tags or the lock of one that is no replica.
    async fn change_version(&self, site: usize, key: &str) -> Result<()> {
        let world = self.world;
        let listing = Request::new("GET", "/box")
            .parameter("versions", "")
            .parameter("prefix", key);
        let Some(listing) = world.send(site, listing).await? else {
            return Ok(());
        };
        let ids = elements(text(&listing), "VersionId");
        if ids.is_empty() {
            return Ok(());
        }
        let name = (key.into(), world.dice.pick(&ids).into());
        let Some(head) = world.send(site, on_version("HEAD", &name)).await? else {
            return Ok(());
        };
        let status = head
            .headers
            .get("x-amz-replication-status")
            .map(String::as_str);
        if status == Some("COMPLETED") && world.setup == Setup::BothWays {
            self.owed[1 - site].borrow_mut().insert(name.clone());
        }
        let serial = self.serial();
        let request = match world.dice.below(3) {
            // At a plain server a deleted version may stay on top.
            0 if world.setup != Setup::ToPlain && !head.headers.contains_key("x-amz-object-lock-mode") => {
                world.record.count("version_deleted", format_args!("{name:?} {status:?}"));
                self.deleted[site].borrow_mut().insert(name.clone());
                on_version("DELETE", &name)
            }
            _ if head.status != 200 || status == Some("REPLICA") => return Ok(()),
            1 => on_version("PUT", &name).parameter("retention", "").body(format!(
                "<Retention><Mode>GOVERNANCE</Mode><RetainUntilDate>{}-01-01T00:00:00Z</RetainUntilDate></Retention>",
                2200 + serial
            )),
            _ => on_version("PUT", &name).parameter("tagging", "").body(format!(
                "<Tagging><TagSet><Tag><Key>changed</Key><Value>{serial}</Value></Tag></TagSet></Tagging>"
            )),
        };
        world.send(site, request).await.map(drop)
    }
}
